//! Tensors that one rank holds: those on a stage, and the rows of a sharded stack.

use tch::nn::{self, OptimizerConfig, RNN};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{Broadcast, Receive, Send};
use tch_dtensor::Placement::{At, Shard};
use tch_dtensor::{
    DTensor, LossOptions, Mesh, Plan, autocast, deferred, linear_cross_entropy, no_fallback, no_gather, strict, trace,
    variables,
};

use crate::support::{R, all_placements, assert_fails, assert_same, flat, on_mesh, place, values};

#[test]
fn only_the_owner_has_elements() {
    on_mesh(&[3], |mesh| {
        let is_owner = mesh.coordinate("a").unwrap() == 1;
        for shape in [&[][..], &[1], &[2, 3]] {
            let (full, elements) = (values(shape, 1), shape.iter().product::<i64>() as usize);
            let x = place(&full, mesh, &[At(1)]);
            let local = x.to_local().unwrap();
            assert_eq!((x.placements().unwrap(), local.numel()), (vec![At(1)], if is_owner { elements } else { 0 }));
            assert_same(&Tensor::from_local(&local, mesh, &[At(1)]).unwrap(), &full, "from_local");
            assert_same(&x.redistribute(&[At(2)]).unwrap(), &full, "another stage");
        }
        let x = place(&values(&[2, 3], 1), mesh, &[At(1)]);
        assert_eq!(x.describe(), "f64[2, 3] At(1)@a");
        assert!(x.draw().contains("nothing on ranks 0,2"), "{}", x.draw());
        assert_eq!(f64::try_from(x.sum(None)).unwrap(), values(&[2, 3], 1).sum(None).double_value(&[]));
        assert_fails(x.redistribute(&[At(3)]), &["At(3)", "has 3"]);
        assert_fails(Tensor::from_local(&values(&[2], 1), mesh, &[At(1)]), &["rank 0", "no elements"]);
    });
}

#[test]
fn every_layout_leads_to_an_owner_and_back() {
    on_mesh(&[2, 2], |mesh| {
        let full = values(&[4, 3], 2);
        for held in [[At(1), R], [At(1), Shard(0)], [Shard(1), At(1)], [At(1), At(0)]] {
            for other in all_placements(&[4, 3], 2) {
                for [from, to] in [[&held[..], &other], [&other, &held]] {
                    let moved = place(&full, mesh, from).redistribute(to).unwrap();
                    assert_eq!(moved.placements(), place(&full, mesh, to).placements());
                    assert_same(&moved, &full, &format!("{from:?} to {to:?}"));
                }
            }
        }
    });
}

#[test]
fn a_tensor_goes_to_the_next_stage_once_and_its_gradient_comes_back_once() {
    let run = |place: &dyn Fn(Tensor, usize) -> Tensor| {
        let [x, a, b] = [([2, 3], 0), ([3, 3], 1), ([3, 3], 1)]
            .map(|(shape, at)| place(values(&shape, 7), at).set_requires_grad(true));
        let hidden = x.sin();
        let pass = || (hidden.linear::<Tensor>(&a, None) * hidden.matmul(&b) + &hidden).sum(None).backward();
        let record = trace(|| no_gather(pass)).1;
        ([x, a, b].map(|it| it.grad()), record)
    };
    on_mesh(&[3], |mesh| {
        let ((ours, record), (expected, _)) = (run(&|it, at| place(&it, mesh, &[At(at)])), run(&|it, _| it));
        let moves = Vec::from_iter(record.collectives().iter().map(|it| (it.kind, it.backward)));
        // Every stage gets the sum, which is a single number.
        let sum = (Broadcast, false);
        let wanted: [&[_]; 3] =
            [&[(Send, false), sum, (Receive, true)], &[(Receive, false), sum, (Send, true)], &[sum]];
        assert_eq!(moves, wanted[mesh.coordinate("a").unwrap()], "{record}");
        assert_eq!(ours.each_ref().map(|it| it.placements().unwrap()), [[At(0)], [At(1)], [At(1)]]);
        ours.iter().zip(&expected).for_each(|(ours, expected)| assert_same(ours, expected, "a gradient"));
    });
}

#[test]
fn one_rank_alone_reads_a_number_that_a_stage_computed() {
    let train = |mesh: Option<&Mesh>, reads: bool| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, seed)| vs.root().var_copy(name, &values(&[3, 3], seed)));
        let scale = vs.root().ones("scale", &[1]);
        let (mut x, targets) = (values(&[4, 3], 3), Tensor::from_slice(&[0i64, 2, 1, 1]));
        if let Some(mesh) = mesh {
            Plan::new("a").stages(&["a", "{b,scale}"]).apply(&mut vs, mesh).unwrap();
            x = mesh.shard_batch(&x, "b").unwrap();
        }
        vs.double();
        let (mut optimizer, mut seen) = (nn::Adam::default().build(&vs, 0.125).unwrap(), Vec::new());
        for _ in 0..3 {
            let hidden = x.mm(&a).tanh();
            let logits = hidden.mm(&b) * &scale;
            let loss = logits.cross_entropy_for_logits(&targets) + logits.square().mean(None) * &scale;
            let fused = linear_cross_entropy(&hidden, &b, None, &targets, &LossOptions::default()).unwrap();
            let numbers = [
                hidden.abs().max(),
                logits.sum_dim_intlist([0, 1].as_slice(), false, None),
                logits.argmax(None, false),
                fused,
            ];
            if reads {
                seen.extend(numbers.iter().map(|it| it.double_value(&[])).chain([loss.double_value(&[0])]));
            }
            optimizer.backward_step_clip_norm(&loss, 0.5);
            if reads {
                seen.push(f64::try_from(&loss).unwrap());
            }
        }
        assert_eq!(scale.placements().map(|it| it[0]), mesh.map(|_| At(1)));
        Tensor::from_slice(&seen)
    };
    for (sizes, reader) in [([2, 1], 0), ([3, 1], 2), ([2, 2], 0)] {
        on_mesh(&sizes, |mesh| {
            let reads = ["a", "b"].map(|axis| mesh.coordinate(axis).unwrap()) == [reader, 0];
            assert_same(&train(Some(mesh), reads), &train(None, reads), "the numbers");
        });
    }
}

#[test]
fn a_lone_read_of_a_number_that_stays_on_its_stage_ends_the_job_with_its_cause() {
    let reads: [fn(&Tensor) -> bool; 2] = [|it| it.f_double_value(&[]).is_ok(), |it| f64::try_from(it).is_ok()];
    for (reader, read) in reads.into_iter().enumerate() {
        let rank = |world: tch_dtensor::World| {
            let mesh = world.mesh(&[("a", 2)])?;
            let [x, y] = [0, 1].map(|at| place(&values(&[2], 1), &mesh, &[At(at)]));
            // The other stage goes on to wait for an activation, or for a gradient.
            let sum = x.set_requires_grad(true).f_sin()?.f_mul(&y)?.f_sum(None)?;
            let _ = world.rank() == reader && read(&y.get(0));
            sum.f_backward()?;
            Ok(x.f_sin()?.f_add(&y).map(drop)?)
        };
        assert_fails(tch_dtensor::simulate(2, rank), &["all ranks must read a number that is still on its stage"]);
    }
}

#[test]
fn backward_sees_a_write_to_the_source_of_a_copy_as_one_device_does() {
    let gradient = |mesh: Option<&Mesh>, write: fn(&Tensor)| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let [book, w] = [("book", 1), ("w", 2)].map(|(name, seed)| vs.root().var_copy(name, &values(&[3, 3], seed)));
        mesh.iter().for_each(|mesh| Plan::new("a").stages(&["book", "w"]).apply(&mut vs, mesh).unwrap());
        let loss = w.mm(&book).sum(None);
        tch::no_grad(|| write(&book));
        loss.f_backward().map(|()| w.grad())
    };
    on_mesh(&[2], |mesh| {
        let through_data = |it: &Tensor| drop(it.data().get(1).fill_(9));
        assert_same(&gradient(Some(mesh), through_data).unwrap(), &gradient(None, through_data).unwrap(), "data()");
        for mesh in [None, Some(mesh)] {
            assert_fails(gradient(mesh, |it| drop(it.get(1).fill_(9))), &["modified by an in"]);
        }
        let x = place(&values(&[3], 1), mesh, &[At(0)]);
        let loss = (&x * place(&values(&[3], 2), mesh, &[At(1)]).sin().set_requires_grad(true)).sum(None);
        through_data(&x);
        assert_fails(loss.f_backward(), &["f64[3] At(1)@a", "modified by an in-place operation"]);
    });
}

#[test]
fn neither_a_view_of_a_copy_nor_a_recomputed_layer_misses_a_write_to_its_source() {
    type Read = fn(&Tensor, &Tensor) -> Tensor;
    let reads: [Read; 3] =
        [|w, book| w.linear(book, None::<Tensor>), |w, book| w.mm(book).sin(), |w, book| (w + book).sin().mm(w)];
    for (index, read) in reads.into_iter().enumerate() {
        let gradient = |mesh: Option<&Mesh>, through_data: bool| {
            let mut vs = nn::VarStore::new(Device::Cpu);
            let [book, w] =
                [("book", 1), ("w", 2)].map(|(name, seed)| vs.root().var_copy(name, &values(&[3, 3], seed)));
            mesh.iter().for_each(|mesh| Plan::new("a").stages(&["book", "w"]).apply(&mut vs, mesh).unwrap());
            let is_recomputed = mesh.is_some() && index > 0;
            let loss =
                if is_recomputed { tch_dtensor::recompute(|| read(&w, &book)) } else { read(&w, &book) }.sum(None);
            drop(tch::no_grad(|| if through_data { book.data() } else { book.shallow_clone() }.get(1).fill_(9)));
            loss.f_backward().map(|()| w.grad())
        };
        for through_data in [false, true] {
            on_mesh(&[2], |mesh| match gradient(Some(mesh), through_data) {
                Ok(ours) => {
                    let expected = gradient(None, through_data).expect("one device refuses this write");
                    assert_same(&ours, &expected, &format!("case {index}"));
                }
                error => assert_fails(error, &["modified by an in"]),
            });
        }
    }
}

#[test]
fn a_copy_on_another_stage_follows_writes() {
    on_mesh(&[2], |mesh| {
        let (full, other) = (values(&[3], 1), values(&[3], 2));
        let (mut x, y) = (place(&full, mesh, &[At(0)]), place(&other, mesh, &[At(1)]));
        assert_same(&(&x * &y), &(&full * &other), "at first");
        x += 1;
        let _ = x.data().narrow(0, 1, 1).fill_(5);
        let full = (full + 1).index_fill(0, &Tensor::from(1i64), 5);
        assert_same(&(&x * &y), &(&full * &other), "after writes");
        x *= &y;
        assert_eq!(x.placements().unwrap(), [At(0)]);
        assert_same(&(&x + &y), &(&full * &other + &other), "after a write from a later stage");
        let _ = x.to_local().unwrap().fill_(0);
        assert_fails(x.f_add(&y), &["to_local()", "another stage"]);
        assert_fails(strict(|| x.sin().f_add(&y)), &["strict", "is placed on rank 0"]);
    });
}

#[test]
fn a_copy_on_another_stage_follows_a_write_that_no_fingerprint_shows() {
    on_mesh(&[2], |mesh| {
        let full = values(&[100_000], 1);
        let (x, y) = (place(&full, mesh, &[At(0)]), place(&full, mesh, &[At(1)]));
        for index in [12_345, 12_347] {
            let new = full.index_fill(0, &Tensor::from(index as i64), 7);
            x.data().copy_(&new);
            assert_same(&(&x * &y), &(new * &full), "the product");
        }
    });
}

#[test]
fn an_op_without_a_rule_runs_on_its_stage_unless_its_shape_depends_on_the_data() {
    on_mesh(&[2], |mesh| {
        let full = values(&[2, 1, 3, 3], 1);
        let x = place(&full, mesh, &[At(1)]);
        let ops: [fn(&Tensor) -> Tensor; 2] = [|x| x.renorm(2, 0, 1), |x| x.linalg_matrix_exp()];
        for op in ops {
            let (ours, record) = trace(|| no_fallback(|| op(&x)));
            assert_eq!((ours.placements().unwrap(), record.collectives().len()), (vec![At(1)], 0));
            assert_same(&ours, &op(&full), "an op without a rule");
        }
        assert_same(&x.internal_unique(true, false).0, &full.internal_unique(true, false).0, "unique");
        assert_same(&x.masked_select(&x.gt(0)), &full.masked_select(&full.gt(0)), "masked_select");
    });
}

fn two_layers(vs: &nn::VarStore) -> impl Fn(&Tensor) -> Tensor + use<> {
    let config = nn::RNNConfig { bidirectional: true, num_layers: 2, ..Default::default() };
    let (lstm, gru) =
        (nn::lstm(vs.root() / "first", 3, 4, config), nn::gru(vs.root() / "second", 8, 2, Default::default()));
    for (seed, (_, mut variable)) in (0..).zip(variables(vs)) {
        tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed) / 4)));
    }
    move |x| gru.seq(&lstm.seq(x).0).0.square().mean(Kind::Float)
}

#[test]
fn recurrent_layers_train_on_stages_with_tchs_optimizer() {
    let train = |mesh: Option<&Mesh>, kind: Kind| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let (loss, mut x) = (two_layers(&vs), values(&[3, 5, 3], 1).to_kind(Kind::Float));
        if let Some(mesh) = mesh {
            Plan::new("a").stages(&["first", "second"]).apply(&mut vs, mesh).unwrap();
            x = mesh.shard_batch(&x, "b").unwrap();
        }
        let mut optimizer = nn::Adam::default().build(&vs, 0.05).unwrap();
        let step = |_| {
            let loss = no_gather(|| autocast(kind, || loss(&x)));
            optimizer.backward_step_clip_norm(&loss, 0.01);
            f64::try_from(loss).unwrap()
        };
        Tensor::from_slice(&Vec::from_iter((0..3).map(step)))
    };
    on_mesh(&[2, 2], |mesh| {
        for (kind, tolerance) in [(Kind::Float, 1e-4), (Kind::BFloat16, 0.1)] {
            let (ours, expected) = (train(Some(mesh), kind), train(None, kind));
            assert!(ours.allclose(&expected, tolerance, 0.0, false), "{kind:?}: {ours:?} for {expected:?}");
        }
    });
}

#[test]
fn a_deferred_model_gets_the_same_values_on_any_stages() {
    let build = |mesh: &Mesh, plan: Plan| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        deferred(|| ["x", "y", "z"].map(|name| nn::linear(vs.root() / name, 3, 2, Default::default())));
        plan.apply(&mut vs, mesh).unwrap();
        let held = variables(&vs).iter().map(|(_, it)| it.to_local().unwrap().numel()).sum::<usize>();
        (Vec::from_iter(variables(&vs).iter().map(|(_, it)| flat(it))), held)
    };
    let run = |ranks, plan: fn() -> Plan| {
        let rank = |world: tch_dtensor::World| {
            world.manual_seed(3);
            Ok(build(&world.mesh(&[("a", ranks)])?, plan()))
        };
        tch_dtensor::simulate(ranks, rank).unwrap()
    };
    let (expected, all) = run(1, || Plan::new("a")).remove(0);
    assert_eq!(
        run(3, || Plan::new("a").stages(&["x", "{y,z}"])),
        [all / 3, 2 * all / 3, 0].map(|held| (expected.clone(), held))
    );
}

#[test]
fn stages_that_overlap_or_name_nothing_are_refused() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layers = ["x", "y", "z"].map(|name| nn::linear(vs.root() / name, 3, 2, Default::default()));
        vs.variables_.lock().unwrap().named_variables.insert("y.tied".into(), layers[0].ws.shallow_clone());
        let mut apply = |globs: &[&str]| Plan::new("a").stages(globs).apply(&mut vs, mesh);
        assert_fails(apply(&["{x,y}.*", "{y,z}"]), &["y.tied", "\"{x,y}.*\" and \"{y,z}\" overlap"]);
        assert_fails(apply(&["x", "w"]), &["\"w\" matches no variable"]);
        assert_fails(apply(&[]), &["at least one glob"]);
        apply(&["x", "y"]).unwrap();
        let placed = [&layers[0].ws, layers[0].bs.as_ref().unwrap(), &layers[1].ws, &layers[2].ws];
        assert_eq!(placed.map(|it| it.placements().unwrap()[0]), [R, At(0), At(1), R]);
    });
}

#[test]
fn a_row_lies_at_its_owner_and_can_be_read_and_written_on_all_ranks() {
    on_mesh(&[3], |mesh| {
        let full = values(&[5, 2], 1);
        let stack = place(&full, mesh, &[Shard(0)]);
        for (index, owner) in [(0, 0), (2, 1), (-1, 2)] {
            let ((row, record), expected) = (trace(|| stack.get(index)), full.get(index));
            assert_eq!((row.placements().unwrap(), record.collectives().len()), (vec![At(owner)], 0));
            assert_eq!(Vec::<f64>::try_from(&row).unwrap(), flat(&expected));
            assert_eq!(Vec::<f32>::try_from(&row * 2).unwrap(), Vec::<f32>::try_from(&expected * 2).unwrap());
            assert_eq!(stack.double_value(&[index, 1]), expected.double_value(&[1]));
            assert_eq!(f64::try_from(row.get(0)).unwrap(), expected.double_value(&[0]));
            assert_eq!(format!("{row:?}"), format!("{expected:?}"));
            // One rank alone can read a number.
            let sum = row.sum(None) - row.get(0) + row.get(0);
            assert!(
                mesh.coordinate("a").unwrap() != 1 || sum.double_value(&[]) == expected.sum(None).double_value(&[])
            );
        }
        for x in [&stack, &full] {
            x.get(4).copy_(&(x.get(0) - x.get(2)));
            let _ = x.get(1).to_kind(Kind::Double).fill_(-0.0);
        }
        assert_same(&stack, &full, "after writes");
        assert_fails(no_gather(|| stack.get(0).f_to_kind(Kind::Float)), &["no_gather", "Cast the stack"]);
        let signs = |x: &Tensor| Tensor::stack(&[x.get(1), x.get(4)], 0).signbit();
        assert_same(&signs(&stack), &signs(&full), "the sign of a zero");
        assert_same(&(&stack - stack.get(3)), &(&full - full.get(3)), "a row beside its stack");
    });
}
