//! Ranks that differ harmlessly get no error.

use tch::nn::{self, Module};
use tch::{Device, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Mesh, Plan, checkpoint, simulate, trace, variables};

use crate::divergence::{assert_all_fail, batch, model, planned, rank, shuffled, tensor_parallel, train};
use crate::support::{assert_fails, assert_same, on_mesh, place, values};

#[test]
fn a_rank_may_compute_and_log_alone() {
    on_mesh(&[2], |mesh| {
        let (plain_vs, plain) = model();
        let (vs, model) = planned(Plan::new("a"), mesh).unwrap();
        for step in 0..5 {
            if rank(mesh) == step % 2 {
                let alone = tch::no_grad(|| model.forward(&batch(50 + step)).mean(None) * step as f64);
                assert_same(&alone, &(plain.forward(&batch(50 + step)).mean(None) * step as f64), "a rank's own");
                assert!(format!("{}", vs.variables()["up.bias"]).contains("Tensor[[4], Float]"));
            }
            let ours = train(&vs, &model, &mesh.shard_batch(&batch(step), "a").unwrap(), 1).unwrap();
            assert!((ours[0] - train(&plain_vs, &plain, &batch(step), 1).unwrap()[0]).abs() < 1e-4);
        }
    });
}

#[test]
fn ranks_may_update_variables_in_any_order() {
    for plan in [|| Plan::new("a"), tensor_parallel, || Plan::new("a").fully_shard("*")] {
        on_mesh(&[2], |mesh| {
            let (plain_vs, plain) = model();
            let (vs, model) = planned(plan(), mesh).unwrap();
            for step in 0..3 {
                for (vs, model) in [(&vs, &model as &dyn Module), (&plain_vs, &plain)] {
                    model.forward(&batch(step)).square().mean(None).backward();
                    for (_, mut v) in shuffled(mesh, variables(vs)) {
                        tch::no_grad(|| v -= v.grad() * 0.1 + &v * 0.01);
                        v.zero_grad();
                    }
                }
            }
            assert_same(&model.forward(&batch(9)), &plain.forward(&batch(9)), "the trained model");
        });
    }
}

#[test]
fn ranks_may_add_up_sums_in_any_order() {
    type Total = fn(Vec<Tensor>) -> Tensor;
    let totals: [Total; 6] = [
        |terms| terms.into_iter().reduce(|a, b| a + b).unwrap(),
        |terms| terms.into_iter().sum(),
        |terms| Tensor::stack(&terms, 0).sum(None).sqrt(),
        |terms| terms.into_iter().reduce(|a, b| a.maximum(&b)).unwrap(),
        |terms| terms.into_iter().map(|it| it * 0.5).reduce(|a, b| a + b).unwrap(),
        |terms| {
            let mut total = Tensor::from(0f32);
            terms.into_iter().for_each(|term| total += term);
            total
        },
    ];
    for ranks in [2, 3] {
        on_mesh(&[ranks], |mesh| {
            let (plain_vs, _) = model();
            let (vs, _) = planned(tensor_parallel(), mesh).unwrap();
            for (index, total) in totals.into_iter().enumerate() {
                let term = |(_, v): (String, Tensor)| if index == 3 { v.max() } else { v.square().sum(None) };
                let of = |vs| tch::no_grad(|| total(shuffled(mesh, variables(vs)).into_iter().map(term).collect()));
                assert_same(&of(&vs), &of(&plain_vs), &format!("total {index}"));
            }
            let terms = [1, 2, 3, 4].map(|seed| values(&[6, 2], seed));
            let sum = shuffled(mesh, terms.iter().map(|it| place(it, mesh, &[S(0)]))).into_iter().reduce(|a, b| a + b);
            assert_same(&sum.unwrap().relu(), &terms.iter().sum::<Tensor>().relu(), "a sum of shards");
        });
    }
}

#[test]
fn inputs_may_differ_in_their_last_bit_and_a_real_difference_still_shows() {
    let nudged = |mesh: &Mesh, x: Tensor| if rank(mesh) == 1 { x.nextafter(&(&x * 2)) } else { x };
    let steps = |mesh: &Mesh| {
        let (plain_vs, plain) = model();
        let (vs, model) = planned(tensor_parallel(), mesh).unwrap();
        for step in 0..4 {
            let scale = f64::from_bits(0.7f64.to_bits() + rank(mesh));
            let ours = train(&vs, &model, &(nudged(mesh, batch(step)) * scale), 1).unwrap();
            assert!((ours[0] - train(&plain_vs, &plain, &(batch(step) * 0.7), 1).unwrap()[0]).abs() < 1e-4);
            assert_same(&(&vs.variables()["up.bias"] * scale), &(&plain_vs.variables()["up.bias"] * 0.7), "a number");
        }
        (vs, model)
    };
    on_mesh(&[2], |mesh| drop(steps(mesh)));
    assert_all_fail(&["different plain tensors"], |mesh| {
        let (vs, model) = steps(mesh);
        train(&vs, &model, &batch(rank(mesh)), 1)
    });
}

#[test]
fn a_rank_may_evaluate_batch_norm_alone_and_go_on_alone_after_training() {
    on_mesh(&[2], |mesh| {
        let [(_, plain), (mut vs, norm)] = [(); 2].map(|()| {
            let vs = nn::VarStore::new(Device::Cpu);
            let config = nn::BatchNormConfig { ws_init: nn::Init::Const(1.5), ..Default::default() };
            let norm = nn::batch_norm1d(vs.root(), 4, config);
            (vs, norm)
        });
        Plan::new("a").apply(&mut vs, mesh).unwrap();
        for step in 0..3 {
            let ours = mesh.shard_batch(&batch(step), "a").unwrap().apply_t(&norm, true);
            assert_same(&ours, &batch(step).apply_t(&plain, true), "training");
            if rank(mesh) == 0 {
                assert_same(&batch(9).apply_t(&norm, false), &batch(9).apply_t(&plain, false), "evaluation");
            }
        }
        if rank(mesh) == 0 {
            norm.running_mean.shallow_clone().copy_(&batch(1).get(0));
        }
    });
}

#[test]
fn losses_may_be_stacked_in_any_order_and_a_ranks_own_gradients_cleared() {
    for total in [|it: Tensor| it.sum(None), |it: Tensor| it.mean(None)] {
        on_mesh(&[2], |mesh| {
            let ((plain_vs, plain), (vs, model)) = (model(), planned(Plan::new("a"), mesh).unwrap());
            for step in 0..3 {
                (0..=rank(mesh)).for_each(|_| model.forward(&batch(7)).sum(None).backward());
                let x = mesh.shard_batch(&batch(step), "a").unwrap();
                for (vs, y) in [(&vs, model.forward(&x)), (&plain_vs, plain.forward(&batch(step)))] {
                    let losses = [y.square().mean(None), y.abs().mean(None), y.sin().mean(None), y.mean(None)];
                    variables(vs).iter_mut().for_each(|(_, v)| v.zero_grad());
                    total(Tensor::stack(&shuffled(mesh, losses), 0)).backward();
                }
                for ((name, ours), (_, theirs)) in variables(&vs).into_iter().zip(variables(&plain_vs)) {
                    assert_same(&ours.grad(), &theirs.grad(), &name);
                }
            }
        });
    }
}

#[test]
fn plain_stores_may_be_exported_in_turns_and_saved_with_other_last_bits() {
    let folder = tempfile::tempdir().unwrap();
    let job = |nudge: f64| {
        simulate(2, |world| {
            let vs = nn::VarStore::new(Device::Cpu);
            let mut w = vs.root().add("w", values(&[4], 1) * (1.0 + nudge * world.rank() as f64), false);
            checkpoint::save(folder.path().join(nudge.to_string()), &vs, None, 0)?;
            for turn in 0..2 {
                w *= 2;
                (world.rank() == turn).then(|| checkpoint::export(folder.path(), &vs)).transpose()?;
                world.barrier()?;
            }
            Ok(())
        })
    };
    job(1e-15).unwrap();
    assert_fails(job(0.1), &["other plain variables"]);
}

#[test]
fn the_comparison_adds_no_collective_to_a_step() {
    on_mesh(&[2], |mesh| {
        let (vs, model) = planned(Plan::new("a"), mesh).unwrap();
        let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.01).unwrap();
        let x = mesh.shard_batch(&batch(0), "a").unwrap();
        for _ in 0..5 {
            let ((), log) = trace(|| optimizer.backward_step(&model.forward(&x).sum(None)).unwrap());
            // The loss, all gradients in one bucket, and all weights in one.
            assert_eq!(log.collectives().len(), 3, "{log}");
        }
    });
}

#[test]
fn ranks_may_write_thousands_of_rows_in_any_order() {
    const ROWS: i64 = 1500;
    on_mesh(&[2], |mesh| {
        let (rows, table) = (values(&[ROWS, 2], 0), place(&values(&[ROWS, 2], 1), mesh, &[S(1)]));
        let source = place(&rows, mesh, &[S(1)]);
        // Rank 0 writes one row behind the other, as a key/value cache is written.
        for row in (0..ROWS).map(|it| if rank(mesh) == 0 { it } else { it * 7 % ROWS }) {
            table.get(row).copy_(&source.get(row));
        }
        assert_same(&table.get(3), &rows.get(3), "a row");
        assert_same(&table, &rows, "the table");
    });
}
