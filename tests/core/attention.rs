//! Attention with a sharded sequence, with fewer groups than ranks, and behind a fused projection of unequal parts.

use tch::nn;
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{self, AllGather, AllReduce, AllToAll};
use tch_dtensor::Placement::{self, Blocks, Fused, Shard};
use tch_dtensor::{DTensor, Mesh, Plan, Trace, no_fallback, no_gather, recompute, simulate, strict, trace, variables};

use crate::support::{R, assert_fails, assert_same, on_mesh, place, values};

const WIDTH: i64 = 4;

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: i64,
    groups: i64,
    queries: i64,
    keys: i64,
    causal: bool,
    mask: Mask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    Padding,
    /// Causal too, as `[batch, 1, queries, keys]`.
    CausalPadding,
    /// Booleans for every query and key, which are plain.
    Full,
    /// Terms for every head, query and key, which take a gradient.
    Learned,
}

const CAUSAL: Case = Case { heads: 6, groups: 2, queries: 11, keys: 11, causal: true, mask: Mask::None };

impl Case {
    /// The result and the gradients. `place` is given the query, the key and the value, and then a mask of padding.
    fn run(
        self,
        place: impl Fn(usize, Tensor) -> Tensor,
        attend: impl FnOnce(&dyn Fn() -> Tensor) -> Tensor,
    ) -> Vec<Tensor> {
        let Self { heads, groups, queries, keys, causal, mask } = self;
        let operand = |(index, (heads, length)): (usize, (i64, i64))| {
            place(index, values(&[3, heads, length, WIDTH], index as u64)).detach().set_requires_grad(true)
        };
        let mut leaves =
            Vec::from_iter([(heads, queries), (groups, keys), (groups, keys)].into_iter().enumerate().map(operand));
        let positions = Tensor::arange(keys, (Kind::Int64, Device::Cpu));
        let mask = match mask {
            Mask::None => None,
            Mask::Padding | Mask::CausalPadding => {
                let lengths = Tensor::from_slice(&[keys, 1, (keys + 1) / 2]).view([3, 1, 1, 1]);
                let padding = place(3, positions.lt_tensor(&lengths).transpose(2, 3)).transpose(2, 3);
                let causal = Tensor::ones([queries, keys], (Kind::Bool, Device::Cpu)).tril(0);
                Some(if mask == Mask::Padding { padding } else { causal.logical_and(&padding) })
            }
            Mask::Full => Some(values(&[queries, keys], 5).gt(-1).logical_or(&positions.eq(0))),
            Mask::Learned => {
                leaves.push(values(&[heads, queries, keys], 6).set_requires_grad(true));
                Some(leaves[3].shallow_clone())
            }
        };
        let [q, k, v] = [&leaves[0], &leaves[1], &leaves[2]];
        let result =
            attend(&|| Tensor::scaled_dot_product_attention(&(q * 1), k, v, mask.as_ref(), 0.0, causal, 0.3, true));
        let grads =
            Tensor::run_backward(&[(&result + values(&result.size(), 7)).square().sum(None)], &leaves, false, false);
        [result].into_iter().chain(grads).collect()
    }

    /// Compares with one device, and returns the trace and the result's placements.
    fn check(self, mesh: &Mesh, of_query: &[Placement], of_keys: &[Placement]) -> (Trace, Vec<Placement>) {
        let place = |index: usize, whole: Tensor| {
            let placements = if index == 0 { of_query } else { of_keys };
            let fits = |it: &Placement| if index == 3 && ![Shard(0), Shard(2)].contains(it) { R } else { *it };
            mesh.shard_batch(&whole, "a").unwrap().redistribute(&Vec::from_iter(placements.iter().map(fits))).unwrap()
        };
        let inputs = [(self.heads, self.queries), (self.groups, self.keys), (self.groups, self.keys)];
        let placed =
            Vec::from_iter((0..).zip(inputs).map(|(at, (h, s))| place(at, values(&[3, h, s, WIDTH], at as u64))));
        let place = |index: usize, whole| placed.get(index).map_or_else(|| place(index, whole), Tensor::shallow_clone);
        let (ours, record) = trace(|| no_gather(|| no_fallback(|| self.run(place, |attend| attend()))));
        let what = format!("{self:?} on {mesh:?} as {of_query:?}, {of_keys:?}");
        let (again, expected) = (self.run(place, |attend| recompute(attend)), self.run(|_, it| it, |attend| attend()));
        ours.iter()
            .chain(&again)
            .zip(expected.iter().cycle())
            .for_each(|(ours, expected)| assert_same(ours, expected, &what));
        (record, ours[0].placements().unwrap())
    }
}

fn count(record: &Trace, kind: CollectiveKind) -> usize {
    record.collectives().iter().filter(|it| it.kind == kind).count()
}

#[test]
fn a_sharded_sequence_stays_sharded_for_any_length_groups_and_mask() {
    let masks = [
        (true, Mask::None),
        (false, Mask::None),
        (false, Mask::Padding),
        (false, Mask::CausalPadding),
        (false, Mask::Full),
    ];
    for ranks in [2, 3, 4] {
        on_mesh(&[ranks], |mesh| {
            for (heads, groups) in [(4, 4), (6, 2), (9, 3), (4, 1), (1, 1)] {
                for ((causal, mask), (queries, keys)) in masks.into_iter().flat_map(|it| [(it, (11, 11)), (it, (2, 2))])
                {
                    let case = Case { heads, groups, queries, keys, causal, mask };
                    assert_eq!(case.check(mesh, &[Shard(2)], &[Shard(2)]).1, [Shard(2)], "{case:?}");
                }
            }
        });
    }
}

#[test]
fn keys_may_have_another_length_and_layout_and_a_mask_a_gradient() {
    let striped = Blocks { dim: 2, outer: 3, extent: 4 };
    on_mesh(&[2], |mesh| {
        for case in [CAUSAL, Case { heads: 3, groups: 3, ..CAUSAL }] {
            for (keys, of_keys) in [(5, Shard(2)), (17, Shard(2)), (12, R), (12, striped)] {
                Case { queries: 12, keys, ..case }.check(mesh, &[Shard(2)], &[of_keys]);
                Case { queries: 12, keys, ..case }.check(mesh, &[striped], &[of_keys]);
            }
            Case { causal: false, mask: Mask::Learned, ..case }.check(mesh, &[Shard(2)], &[Shard(2)]);
            Case { causal: false, mask: Mask::Full, ..case }.check(mesh, &[Shard(2)], &[Shard(2)]);
        }
        // Each rank has several tiles.
        Case { heads: 1, groups: 1, queries: 2101, keys: 2101, ..CAUSAL }.check(mesh, &[Shard(2)], &[Shard(2)]);
    });
}

#[test]
fn a_sharded_sequence_composes_with_the_batch_and_the_heads_in_any_order() {
    on_mesh(&[2, 2], |mesh| {
        for (heads, groups) in [(8, 4), (8, 2), (6, 2), (9, 3), (4, 1)] {
            let of_groups = Blocks { dim: 1, outer: 1, extent: groups };
            let others = [
                (Shard(0), Shard(0)),
                (of_groups, of_groups),
                (Shard(1), R),
                (Shard(1), Shard(1)),
                (Shard(2), Shard(2)),
            ];
            for ((query, keys), mask) in others.into_iter().flat_map(|it| [(it, Mask::None), (it, Mask::Padding)]) {
                let case = Case { heads, groups, mask, causal: mask == Mask::None, ..CAUSAL };
                case.check(mesh, &[query, Shard(2)], &[keys, Shard(2)]);
                case.check(mesh, &[Shard(2), query], &[Shard(2), keys]);
            }
        }
    });
}

#[test]
fn heads_that_divide_take_one_all_to_all_per_tensor_and_no_gather() {
    on_mesh(&[4], |mesh| {
        for groups in [8, 2, 1] {
            let (record, _) = Case { heads: 8, groups, ..CAUSAL }.check(mesh, &[Shard(2)], &[Shard(2)]);
            assert_eq!((count(&record, AllToAll), count(&record, AllGather)), (8, 0), "{record}");
        }
    });
}

#[test]
fn with_fewer_groups_than_ranks_all_share_the_queries_and_nothing_is_gathered() {
    for (ranks, heads, groups) in [(2, 9, 3), (4, 8, 2), (3, 4, 1), (5, 4, 2)] {
        on_mesh(&[ranks], |mesh| {
            for (of_keys, exchanges) in [(R, 0), (Shard(1), 4)] {
                let (record, placements) = Case { heads, groups, ..CAUSAL }.check(mesh, &[Shard(1)], &[of_keys]);
                assert_eq!(placements, [Shard(1)]);
                assert_eq!((count(&record, AllToAll), count(&record, AllGather)), (exchanges, 0), "{record}");
            }
        });
    }
}

#[test]
fn dropout_draws_the_same_mask_however_the_sequence_is_cut() {
    let on = |ranks: usize, heads: i64| {
        let run = |world: tch_dtensor::World| {
            let mesh = world.mesh(&[("a", ranks)])?;
            world.manual_seed(5);
            let x = mesh.shard(&values(&[2, heads, 7, WIDTH], 1), "a", 2)?.detach().set_requires_grad(true);
            let y =
                no_gather(|| Tensor::scaled_dot_product_attention(&x, &x, &x, None::<Tensor>, 0.3, true, None, false));
            no_gather(|| y.square().sum(None).backward());
            assert!(ranks == 1 || y.placements() == x.placements(), "{}", y.describe());
            Ok([y.full_tensor()?, x.grad().full_tensor()?])
        };
        simulate(ranks, run).unwrap().remove(0)
    };
    for heads in [2, 3] {
        on(2, heads).iter().zip(on(1, heads)).for_each(|(two, one)| assert_same(two, &one, "dropout"));
    }
}

#[test]
fn strict_refuses_the_moves_and_bad_operands_fail_on_every_rank() {
    on_mesh(&[2], |mesh| {
        for heads in [2, 3] {
            let x = mesh.shard(&values(&[1, heads, 1, WIDTH], 1), "a", 2).unwrap();
            let attend =
                |k: &Tensor| Tensor::f_scaled_dot_product_attention(&x, k, k, None::<Tensor>, 0.0, true, None, false);
            assert_fails(strict(|| attend(&x)), &["strict"]);
            assert_fails(attend(&x.to_kind(Kind::Float)), &["same dtype"]);
            assert!(attend(&x.narrow(3, 0, 2)).is_err());
        }
        assert_fails(mesh.shard(&values(&[2, 3], 1), "a", 2), &["shard", "2"]);
    });
}

/// One projection gives 4 query heads, 2 key heads and 2 value heads, and `parts` takes them apart.
fn fused_layer(mesh: Option<&Mesh>, parts: fn(&Tensor) -> Vec<Tensor>) -> (Vec<Tensor>, Trace) {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let qkv = nn::linear(vs.root() / "qkv", 6, 8 * WIDTH, Default::default());
    let out = nn::linear(vs.root() / "out", 4 * WIDTH, 6, Default::default());
    vs.double();
    for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
        tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed) / 4)));
    }
    let mut x = values(&[2, 5, 6], 9);
    if let Some(mesh) = mesh {
        Plan::new("b").colwise("qkv").fused_heads(&[4, 2, 2]).rowwise("out").heads(2).apply(&mut vs, mesh).unwrap();
        assert_eq!(qkv.ws.placements().unwrap()[1], Fused { dim: 0, shares: [2, 1, 1, 0], extent: 2 });
        assert_eq!(qkv.ws.describe(), "f64[32@b(2:1:1x2), 6]");
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        x = mesh.shard_batch(&x, "a").unwrap();
    }
    let pass = || {
        let heads = Vec::from_iter(parts(&x.apply(&qkv)).iter().map(|it| it.view([2, 5, -1, WIDTH]).transpose(1, 2)));
        let y = Tensor::scaled_dot_product_attention(
            &heads[0],
            &heads[1],
            &heads[2],
            None::<Tensor>,
            0.0,
            true,
            None,
            true,
        );
        y.transpose(1, 2).reshape([2, 5, -1]).apply(&out).square().mean(None).backward();
    };
    let record = trace(|| no_gather(pass)).1;
    (variables(&vs).into_iter().map(|(_, variable)| variable.grad()).collect(), record)
}

#[test]
fn a_fused_projection_of_unequal_parts_keeps_its_groups_together() {
    type Parts = fn(&Tensor) -> Vec<Tensor>;
    let splits: [Parts; 3] = [
        |x| x.split_with_sizes([4 * WIDTH, 2 * WIDTH, 2 * WIDTH], -1),
        |x| x.view([2, 5, 8, WIDTH]).split_with_sizes([4, 2, 2], 2),
        |x| {
            let halves = x.chunk(2, -1);
            [halves[0].shallow_clone()].into_iter().chain(halves[1].chunk(2, -1)).collect()
        },
    ];
    let narrowed: Parts =
        |x| Vec::from_iter([(0, 4), (4, 2), (6, 2)].map(|(at, n)| x.narrow(2, at * WIDTH, n * WIDTH)));
    for sizes in [[1, 2], [2, 2], [1, 3]] {
        on_mesh(&sizes, |mesh| {
            for (index, parts) in splits.into_iter().chain([narrowed]).enumerate() {
                let ((ours, record), (expected, _)) = (fused_layer(Some(mesh), parts), fused_layer(None, parts));
                ours.iter().zip(&expected).for_each(|(ours, expected)| assert_same(ours, expected, "a gradient"));
                let along_b = record.collectives().iter().filter(|it| it.axis == "b");
                let moves = along_b.filter(|it| index < splits.len() || !it.backward).map(|it| it.kind);
                assert_eq!(Vec::from_iter(moves), [AllReduce], "{index} on {sizes:?}:\n{record}");
            }
        });
    }
}

#[test]
fn head_counts_that_do_not_fit_are_refused() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let _ = nn::linear(vs.root() / "qkv", 2, 24, Default::default());
        let mut apply = |counts: &[i64]| Plan::new("a").colwise("qkv").fused_heads(counts).apply(&mut vs, mesh);
        assert_fails(apply(&[]), &["fused_heads([])", "positive"]);
        assert_fails(apply(&[4, 0, 2]), &["fused_heads([4, 0, 2])", "positive"]);
        assert_fails(apply(&[4, 3, 3]), &["qkv", "24", "[4, 3, 3]"]);
        assert_fails(apply(&[i64::MAX, 2]), &["qkv", "24"]);
        assert_fails(apply(&[4, 2, 2, 2, 2]), &["four unequal parts"]);
    });
}

#[test]
fn the_result_has_one_devices_strides() {
    let orders = [[0, 1, 2, 3], [0, 2, 1, 3], [2, 1, 0, 3]];
    let cases = orders.into_iter().flat_map(|order| [(order, 4, false), (order, 4, true), (order, 2, false)]);
    for (order, width, is_causal) in cases {
        on_mesh(&[2], |mesh| {
            let operand = |width, seed| values(&[2, 3, 5, width], seed).permute(order).contiguous().permute(order);
            let plain = [operand(4, 1), operand(4, 2), operand(width, 3)];
            let attend = |[q, k, v]: &[Tensor; 3]| {
                Tensor::scaled_dot_product_attention(q, k, v, None::<Tensor>, 0.0, is_causal, None, false)
            };
            for dims in [[2, 1, 2], [2, 2, 2]] {
                let ours = attend(&std::array::from_fn(|it| place(&plain[it], mesh, &[Shard(dims[it])])));
                let what = format!("{order:?} and {width} on {dims:?}");
                assert_eq!(ours.stride(), attend(&plain).stride(), "{what}");
                assert_same(&ours, &attend(&plain), &what);
            }
        });
    }
}
