//! Mixtures of experts, by the crate's function and by a loop over the stack's rows.

use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::CollectiveKind::AllToAll;
use tch_dtensor::Placement::{At, Shard};
use tch_dtensor::{DTensor, Mesh, Placement, Plan, mixture_of_experts, no_gather, recompute, trace, variables};

use crate::support::{AXES, R, assert_fails, assert_same, on_mesh, place, values};

const WIDTH: i64 = 4;

/// Its result is wider than its rows.
fn expert(rows: &Tensor, weights: &[Tensor]) -> Tensor {
    (rows.mm(&weights[0]) + &weights[1]).tanh().mm(&weights[2])
}

/// The tokens, their choices, their gates and the stacks.
type Way = fn(&Tensor, &Tensor, &Tensor, &[&Tensor]) -> Tensor;

const BY_FUNCTION: Way =
    |tokens, chosen, gates, stacks| mixture_of_experts(tokens, chosen, gates, stacks, expert).unwrap();
/// Every expert on all tokens, as plain tch can.
const BY_LOOP: Way = |tokens, chosen, gates, stacks| {
    let term = |index: i64| {
        let share = (gates * chosen.eq(index)).sum_dim_intlist(1, true, None);
        expert(tokens, &Vec::from_iter(stacks.iter().map(|it| it.get(index)))) * share
    };
    (1..stacks[0].size()[0]).fold(term(0), |sum, index| sum + term(index))
};

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: i64,
    experts: i64,
    /// Only the experts below this are chosen.
    popular: i64,
}

impl Case {
    /// The result and all gradients. `tokens` says how they, the choices and the gates are placed.
    fn run(self, way: Way, on: Option<(&Mesh, &[Placement], &[Plan])>) -> Vec<Tensor> {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let shapes: [&[i64]; 3] = [&[self.experts, WIDTH, 3], &[self.experts, 3], &[self.experts, 3, 5]];
        let stacks = [0, 1, 2].map(|index| {
            (vs.root() / "layer0").add(&format!("stack{index}"), values(shapes[index], index as u64), true)
        });
        let chosen = (values(&[self.tokens, 2], 3) * 8).to_kind(Kind::Int64).remainder(self.popular);
        let mut inputs = [values(&[self.tokens, WIDTH], 4), chosen, values(&[self.tokens, 2], 5)];
        if let Some((mesh, tokens, plans)) = on {
            plans.iter().for_each(|plan| plan.apply(&mut vs, mesh).unwrap());
            inputs = inputs.map(|it| place(&it, mesh, tokens));
        }
        let [tokens, chosen, gates] = inputs.map(|it| it.set_requires_grad(it.is_floating_point()));
        let result = way(&tokens, &chosen, &gates, &stacks.each_ref());
        result.sin().sum(None).backward();
        [result.detach(), tokens.grad(), gates.grad()]
            .into_iter()
            .chain(variables(&vs).iter().map(|(_, it)| it.grad()))
            .collect()
    }

    #[track_caller]
    fn check(self, way: Way, on: Option<(&Mesh, &[Placement], &[Plan])>) {
        for (index, (ours, expected)) in self.run(way, on).iter().zip(self.run(BY_LOOP, None)).enumerate() {
            assert_same(ours, &expected, &format!("tensor {index} of {self:?} on {on:?}"));
        }
    }
}

const USUAL: Case = Case { tokens: 7, experts: 5, popular: 5 };

fn plans(stacks: &[Placement]) -> Vec<Plan> {
    AXES.into_iter().zip(stacks).map(|(axis, &placement)| Plan::new(axis).place("*", placement)).collect()
}

#[test]
fn any_placement_of_tokens_and_experts_gives_one_devices_results() {
    // Some experts get no tokens, some ranks have no experts, and some have no tokens.
    let cases =
        [USUAL, Case { popular: 1, ..USUAL }, Case { tokens: 1, experts: 2, popular: 2 }, Case { tokens: 0, ..USUAL }];
    cases.iter().for_each(|case| case.check(BY_FUNCTION, None));
    let striped = Placement::Blocks { dim: 0, outer: 2, extent: 3 };
    on_mesh(&[3], |mesh| {
        for (case, tokens) in cases.into_iter().flat_map(|case| [R, Shard(0), Shard(1), At(2)].map(|it| (case, it))) {
            [R, Shard(0), Shard(1), At(1)]
                .into_iter()
                .for_each(|it| case.check(BY_FUNCTION, Some((mesh, &[tokens], &plans(&[it])))));
        }
        Case { tokens: 6, experts: 6, popular: 6 }.check(BY_FUNCTION, Some((mesh, &[striped], &plans(&[striped]))));
    });
    on_mesh(&[2, 2], |mesh| {
        let layouts = [[Shard(0), R], [R, Shard(0)], [Shard(0), Shard(0)], [At(1), Shard(0)]];
        for (tokens, stacks) in layouts.into_iter().flat_map(|tokens| layouts.map(|it| (tokens, it))) {
            cases[..3].iter().for_each(|case| case.check(BY_FUNCTION, Some((mesh, &tokens, &plans(&stacks)))));
        }
    });
}

#[test]
fn experts_can_be_fully_sharded_and_recomputed() {
    let recomputed: Way =
        |tokens, chosen, gates, stacks| recompute(|| BY_FUNCTION(&(tokens * 1), chosen, gates, stacks).clamp_max(1e9));
    on_mesh(&[2, 2], |mesh| {
        let own = || Plan::new("a").place("*", Shard(0));
        for plans in [vec![own()], vec![own(), Plan::new("b").fully_shard("*")], vec![Plan::new("b").fully_shard("*")]]
        {
            [BY_FUNCTION, recomputed]
                .into_iter()
                .for_each(|way| USUAL.check(way, Some((mesh, &[Shard(0), Shard(0)], &plans))));
        }
    });
}

#[test]
fn tokens_travel_once_each_way_and_experts_never() {
    on_mesh(&[2], |mesh| {
        let plans = plans(&[Shard(0)]);
        for (way, tokens, all_to_alls) in [(BY_FUNCTION, Shard(0), 4), (BY_FUNCTION, R, 0), (BY_LOOP, R, 0)] {
            let (results, record) = trace(|| no_gather(|| USUAL.run(way, Some((mesh, &[tokens], &plans)))));
            let of_pass = || record.collectives().iter().filter(|it| it.op != "distribute");
            assert_eq!(of_pass().filter(|it| it.kind == AllToAll).count(), all_to_alls, "{record}");
            assert!(of_pass().all(|it| it.variable.is_none()), "{record}");
            assert!(results[3..].iter().all(|it| it.placements().unwrap() == [Shard(0)]));
        }
    });
}

#[test]
fn a_loop_over_the_rows_leaves_each_expert_on_its_owner() {
    let by_index: Way = |tokens, chosen, gates, stacks| {
        let mut sum = tokens.new_zeros([tokens.size()[0], 5], (Kind::Double, Device::Cpu));
        for index in 0..stacks[0].size()[0] {
            let pairs = chosen.eq(index).nonzero().unbind(1);
            let rows =
                expert(&tokens.index_select(0, &pairs[0]), &Vec::from_iter(stacks.iter().map(|it| it.get(index))));
            let _ =
                sum.index_add_(0, &pairs[0], &(rows * gates.index(&[Some(&pairs[0]), Some(&pairs[1])]).unsqueeze(1)));
        }
        sum
    };
    on_mesh(&[3], |mesh| {
        for (way, tokens) in [BY_LOOP, by_index].into_iter().flat_map(|way| [(way, R), (way, Shard(0))]) {
            let on = Some((mesh, &[tokens][..], &plans(&[Shard(0)])[..]));
            USUAL.check(way, on);
            let record = trace(|| USUAL.run(way, on)).1;
            assert!(record.collectives().iter().all(|it| it.op == "distribute" || it.variable.is_none()), "{record}");
        }
    });
}

#[test]
fn bad_operands_are_an_error_on_every_rank() {
    on_mesh(&[2, 2], |mesh| {
        let (tokens, gates) = (place(&values(&[4, 2], 1), mesh, &[Shard(0), Shard(0)]), values(&[4, 1], 2));
        let stack = place(&values(&[3, 2], 3), mesh, &[R, Shard(0)]);
        let mix = |chosen: &Tensor, stacks: &[&Tensor]| {
            mixture_of_experts(&tokens, chosen, &gates, stacks, |rows, it| rows * &it[0])
        };
        let ending_in = |last: i64| Tensor::from_slice(&[0, 1, 2, last]).view([4, 1]);
        for bad in [3, -1, i64::MIN] {
            assert_fails(mix(&ending_in(bad), &[&stack]), &[&format!("index {bad}"), "3 experts"]);
        }
        assert_fails(mix(&ending_in(0).to_kind(Kind::Float), &[&stack]), &["integers", "Float"]);
        assert_fails(mix(&ending_in(0).view([2, 2]), &[&stack]), &["[T, k]", "[2, 2]"]);
        assert_fails(mix(&ending_in(0), &[]), &["one or more stacks"]);
        assert_fails(mix(&ending_in(0), &[&stack, &gates]), &["same E", "[[3, 2], [4, 1]]"]);
        let [tokens, stack] = [values(&[4, 2], 1), values(&[3, 2], 3)];
        assert_fails(
            mixture_of_experts(&tokens, &ending_in(0), &gates, &[&stack], |rows, _| rows.sum(None)),
            &["shape []", "row"],
        );
        let _ = mix(&ending_in(0), &[&stack]).unwrap();
    });
}

#[test]
fn a_bad_index_on_a_stage_reaches_the_others() {
    let job = tch_dtensor::simulate(2, |world| {
        let stack = place(&values(&[3, 2], 3), &world.mesh(&[("a", 2)])?, &[Placement::At(1)]);
        let (tokens, chosen) = (values(&[1, 2], 1), Tensor::from_slice2(&[[3i64]]));
        let mixed = mixture_of_experts(&tokens, &chosen, &values(&[1, 1], 2), &[&stack], |rows, it| rows * &it[0]);
        assert_fails(mixed.and_then(|it| it.full_tensor()), &["index 3", "3 experts"]);
        Ok(())
    });
    assert_fails(job, &["rank 1 failed", "index 3"]);
}

type Expert<'a> = &'a dyn Fn(&Tensor, &[Tensor]) -> Tensor;

/// Three tokens, their gates, and two stacks of two experts, as leaves. A mesh places the tokens and the stacks.
fn leaves(on: Option<(&Mesh, [Placement; 2])>) -> [Tensor; 4] {
    let leaf = |(seed, shape): (usize, [i64; 2])| {
        let whole = values(&shape, seed as u64) + 0.0625;
        let placed = on.map(|(mesh, placements)| place(&whole, mesh, &[placements[seed / 2]]));
        placed.unwrap_or(whole).set_requires_grad(true)
    };
    [(0, [3, WIDTH]), (1, [3, 1]), (2, [2, WIDTH]), (3, [2, WIDTH])].map(leaf)
}

fn mixed(leaves: &[Tensor; 4], chosen: [i64; 3], expert: Expert) -> tch_dtensor::Result<Tensor> {
    let [tokens, gates, first, second] = leaves;
    mixture_of_experts(tokens, &Tensor::from_slice(&chosen).view([3, 1]), gates, &[first, second], expert)
}

/// What plain tch makes of [`mixed`], for choices that are sorted.
fn by_slices([tokens, gates, first, second]: &[Tensor; 4], chosen: [i64; 3], expert: Expert) -> Tensor {
    let runs = Vec::from_iter(chosen.chunk_by(i64::eq));
    let rows = tokens.split_with_sizes(Vec::from_iter(runs.iter().map(|it| it.len() as i64)), 0);
    let results = rows.iter().zip(runs).map(|(rows, run)| expert(rows, &[first.get(run[0]), second.get(run[0])]));
    Tensor::cat(&Vec::from_iter(results), 0) * gates
}

#[track_caller]
fn assert_same_gradients(ours: &[Tensor], expected: &[Tensor], what: &str) {
    for (index, (ours, expected)) in ours.iter().zip(expected).enumerate() {
        assert_eq!(ours.grad().defined(), expected.grad().defined(), "{what}: whether leaf {index} has a gradient");
        if expected.grad().defined() {
            assert_same(&ours.grad(), &expected.grad(), &format!("{what}: the gradient of leaf {index}"));
        }
    }
}

const SPREAD: [[Placement; 2]; 4] = [[Shard(0), Shard(0)], [R, Shard(0)], [Shard(0), R], [At(1), At(1)]];

#[test]
fn what_no_expert_reads_gets_no_gradient() {
    on_mesh(&[2], |mesh| {
        let check = |placements, chosen, expert: Expert| {
            let (ours, expected) = (leaves(Some((mesh, placements))), leaves(None));
            mixed(&ours, chosen, expert).unwrap().sin().sum(None).backward();
            by_slices(&expected, chosen, expert).sin().sum(None).backward();
            assert_same_gradients(&ours, &expected, &format!("{chosen:?} on {placements:?}"));
        };
        for chosen in [[0, 0, 0], [0, 0, 1]] {
            for placements in SPREAD {
                check(placements, chosen, &|rows, weights| rows * &weights[0]);
                check(placements, chosen, &|rows, weights| rows.detach() * &weights[1]);
            }
            // The ranks read different stacks.
            check(SPREAD[0], chosen, &|rows, weights| rows * &weights[usize::from(rows.size()[0] == 1)]);
        }
    });
}

#[test]
fn a_second_derivative_passes_through_an_idle_rank() {
    // The norm's slope is infinite at a row of zeros.
    let experts: [fn(&Tensor, &[Tensor]) -> Tensor; 2] = [
        |rows, weights| rows * &weights[0],
        |rows, weights| (rows * &weights[0] / rows.square().sum_dim_intlist(1, true, None).sqrt() + &weights[1]).tanh(),
    ];
    let penalise = |leaves: &[Tensor; 4], result: Tensor| {
        let slopes = Tensor::run_backward(&[result.sin().sum(None)], &[&leaves[0], &leaves[2]], true, true);
        (slopes[0].square().sum(None) + slopes[1].square().sum(None)).backward();
    };
    on_mesh(&[2], |mesh| {
        for (placements, expert) in SPREAD.into_iter().flat_map(|it| experts.map(|expert| (it, expert))) {
            let (ours, expected) = (leaves(Some((mesh, placements))), leaves(None));
            penalise(&ours, mixed(&ours, [0; 3], &expert).unwrap());
            penalise(&expected, by_slices(&expected, [0; 3], &expert));
            assert_same_gradients(&ours, &expected, &format!("{placements:?}"));
        }
    });
}

#[test]
fn an_expert_may_not_train_a_captured_tensor_or_write_its_weights() {
    on_mesh(&[2], |mesh| {
        let scale = values(&[WIDTH], 7).set_requires_grad(true);
        for placements in SPREAD {
            let ours = leaves(Some((mesh, placements)));
            for captured in [scale.shallow_clone(), scale.exp()] {
                let result = mixed(&ours, [0; 3], &|rows, weights| rows * &weights[0] * &captured);
                assert_fails(result, &["captures", "gradient", "stack"]);
            }
            let clamped: Expert = &|rows, weights| rows * weights[0].detach().clamp_(0, 1);
            assert_fails(mixed(&leaves(Some((mesh, placements))), [0; 3], clamped), &["writes", "weights"]);
            let constant: Expert = &|rows, weights| rows * &weights[0] * scale.detach();
            let expected = by_slices(&leaves(None), [0; 3], constant);
            assert_same(&mixed(&ours, [0; 3], constant).unwrap(), &expected, "a captured constant");
        }
    });
}

#[test]
fn experts_draw_alike_on_replicas_and_anew_for_other_rows() {
    let rank = |world: tch_dtensor::World| {
        let mesh = &world.mesh(&[("a", 2), ("b", 2)])?;
        let ones = |shape: [i64; 2]| place(&values(&shape, 0).ones_like(), mesh, &[Shard(0), R]);
        let (tokens, gates, stack) = (ones([2, 64]), ones([2, 1]), ones([2, 64]));
        let chosen = Tensor::from_slice2(&[[0i64], [1]]);
        let dropped = |chance: f64| {
            let expert = |rows: &Tensor, weights: &[Tensor]| (rows * &weights[0]).dropout(chance, true);
            mixture_of_experts(&tokens, &chosen, &gates, &[&stack], expert).unwrap()
        };
        let [first, second] = [0.5; 2].map(dropped).map(|it| it.full_tensor().unwrap());
        assert!(first != second && first.get(0) != first.get(1));
        let greatest = first.copy();
        mesh.all_reduce(&greatest, "b", tch_dtensor::Reduce::Max).unwrap();
        assert_eq!(first, greatest);

        // An expert that draws nothing leaves the stream where it was.
        let next = |before: &dyn Fn()| {
            world.manual_seed(1);
            before();
            tokens.rand_like().full_tensor().unwrap()
        };
        assert_eq!(next(&|| _ = dropped(0.0)), next(&|| ()));
        Ok(())
    };
    tch_dtensor::simulate(4, rank).unwrap();
}
