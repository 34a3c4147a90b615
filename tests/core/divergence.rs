//! Ranks that diverge get an error on every rank.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::{At, Shard as S};
use tch_dtensor::{DTensor, Mesh, Plan, checkpoint, simulate, variables};

use crate::support::{AXES, R, assert_fails, assert_same, on_mesh, place, values};

/// Two layers of one shape, with equal values on all ranks.
pub fn model() -> (nn::VarStore, impl Module + use<>) {
    let vs = nn::VarStore::new(Device::Cpu);
    let linear = |name| nn::linear(vs.root() / name, 4, 4, Default::default());
    let model = nn::seq().add(linear("up")).add_fn(Tensor::tanh).add(linear("down"));
    for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
        tch::no_grad(|| variable.copy_(&values(&variable.size(), seed)));
    }
    (vs, model)
}

pub fn planned(plan: Plan, mesh: &Mesh) -> Result<(nn::VarStore, impl Module + use<>)> {
    let (mut vs, model) = model();
    plan.apply(&mut vs, mesh)?;
    Ok((vs, model))
}

pub fn tensor_parallel() -> Plan {
    Plan::new("a").colwise("up").colwise("down")
}

pub fn batch(seed: u64) -> Tensor {
    values(&[6, 4], 100 + seed).to_kind(Kind::Float)
}

pub fn rank(mesh: &Mesh) -> u64 {
    mesh.coordinate("a").unwrap() as u64
}

/// The items in an order of this rank's own, as a `HashMap` gives them.
pub fn shuffled<T>(mesh: &Mesh, items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    let by = items.len() / 2 * rank(mesh) as usize % items.len();
    items.rotate_left(by);
    items
}

pub fn train(vs: &nn::VarStore, model: &impl Module, x: &Tensor, steps: usize) -> Result<Vec<f64>> {
    let mut optimizer = nn::Sgd::default().build(vs, 0.05)?;
    let step = |_| {
        let loss = model.forward(x).square().mean(None);
        optimizer.backward_step(&loss);
        Ok(f64::try_from(&loss)?)
    };
    (0..steps).map(step).collect()
}

/// Checks that `f` fails on each rank of meshes of 2 and of 3, with all these parts in the message.
#[track_caller]
pub fn assert_all_fail<T>(parts: &[&str], f: impl Fn(&Mesh) -> Result<T> + Sync) {
    for ranks in [2, 3] {
        let seen = parking_lot::Mutex::new(Vec::new());
        let _ = simulate(ranks, |world| {
            let mesh = world.mesh(&[(AXES[0], ranks)])?;
            let outcome = match catch_unwind(AssertUnwindSafe(|| f(&mesh))) {
                Ok(result) => result.map(drop).map_err(|error| format!("{error:#}")),
                Err(panic) => Err(panic.downcast_ref::<String>().unwrap().replace("\\\"", "\"")),
            };
            seen.lock().push(outcome);
            Ok(())
        });
        assert_eq!(seen.lock().len(), ranks);
        seen.into_inner().into_iter().for_each(|outcome| assert_fails(outcome, parts));
    }
}

#[test]
fn norms_in_another_order_name_both_variables_and_the_remedy() {
    assert_all_fail(&["\"up.", "\"down.", "variables(&vs)"], |mesh| {
        let (vs, _) = planned(tensor_parallel(), mesh)?;
        for (_, mut v) in shuffled(mesh, variables(&vs)) {
            tch::no_grad(|| v /= v.norm().clamp_min(1.0));
        }
        Ok(())
    });
}

#[test]
fn gradients_of_different_variables_are_never_summed() {
    assert_all_fail(&["gradient of variable \"up.", "gradient of variable \"down.", "variables(&vs)"], |mesh| {
        let (vs, model) = planned(Plan::new("a"), mesh)?;
        model.forward(&mesh.shard_batch(&batch(0), "a")?).sum(None).backward();
        let norm = |(_, v): (String, Tensor)| Ok(f64::try_from(v.grad().f_norm()?)?);
        shuffled(mesh, variables(&vs)).into_iter().map(norm).collect::<Result<Vec<_>>>()
    });
}

#[test]
fn draws_in_another_order_fail_under_every_plan() {
    for plan in [|| Plan::new("a"), tensor_parallel, || Plan::new("a").fully_shard("*")] {
        assert_all_fail(&["drew different random values", "variables(&vs)"], |mesh| {
            let (vs, model) = planned(plan(), mesh)?;
            for (_, mut v) in shuffled(mesh, variables(&vs)) {
                drop(tch::no_grad(|| v.normal_(0., 0.02)));
            }
            train(&vs, &model, &mesh.shard_batch(&batch(0), "a")?, 2)
        });
    }
}

#[test]
fn means_of_activations_in_another_order_cannot_be_read() {
    assert_all_fail(&["HashMap"], |mesh| {
        let x = mesh.shard_batch(&batch(0), "a")?;
        let means = shuffled(mesh, [x.relu(), x.tanh()]).into_iter().map(|it| f64::try_from(it.mean(None)));
        Ok(means.collect::<Result<Vec<_>, _>>()?)
    });
}

#[test]
fn augmentation_that_no_seed_reaches_is_noticed() {
    assert_all_fail(&["different plain tensors of shape [64, 4]", "seed"], |mesh| {
        let (vs, model) = planned(tensor_parallel(), mesh)?;
        let images = values(&[64, 1, 2, 2], 1).to_kind(Kind::Float);
        train(&vs, &model, &tch::vision::dataset::augmentation(&images, true, 1, 0).view([64, 4]), 1)
    });
}

#[test]
fn another_shuffle_of_a_large_batch_is_noticed() {
    assert_all_fail(&["different plain tensors of shape [5000, 4]"], |mesh| {
        let (vs, model) = planned(tensor_parallel(), mesh)?;
        let rows = values(&[5000, 4], 1).to_kind(Kind::Float);
        train(&vs, &model, &rows.roll(rank(mesh) as i64, 0), 1)
    });
}

#[test]
fn own_plain_batches_fail_although_no_collective_is_made() {
    assert_all_fail(&["different plain tensors of shape [6, 4]", "join_batch"], |mesh| {
        let (vs, model) = planned(Plan::new("a"), mesh)?;
        // The ranks do not wait for each other, so one collective stands in for the rest of a long run.
        train(&vs, &model, &batch(rank(mesh)), 4)?;
        Ok(mesh.all_reduce(&Tensor::from(0), "a", tch_dtensor::Reduce::Sum)?)
    });
}

#[test]
fn replicas_that_part_in_the_last_step_fail_the_job() {
    let job = simulate(2, |world| {
        let mesh = world.mesh(&[("a", 2)])?;
        let (vs, model) = planned(Plan::new("a"), &mesh)?;
        train(&vs, &model, &batch(rank(&mesh)), 1)
    });
    assert_fails(job, &["\"down.weight\"", "different plain tensors"]);
}

#[test]
fn shard_batch_notices_one_element_of_a_large_batch() {
    assert_all_fail(&["gave shard_batch different plain tensors", "join_batch"], |mesh| {
        let rows = values(&[5000, 4], 1);
        drop(rows.get(4321).get(2).fill_(rank(mesh) as i64 * 100));
        Ok(f64::try_from(mesh.shard_batch(&rows, "a")?.f_sum(None)?)?)
    });
}

#[test]
fn another_number_is_shown() {
    assert_all_fail(&["the numbers", "1.5", "all_reduce"], |mesh| {
        let x = place(&values(&[6], 1), mesh, &[S(0)]);
        Ok((x * (1.5 + rank(mesh).min(1) as f64)).full_tensor()?)
    });
}

#[test]
fn a_write_on_one_rank_alone_is_noticed() {
    for through_a_view in [false, true] {
        assert_all_fail(&["computed them differently"], |mesh| {
            let x = place(&values(&[6, 2], 1), mesh, &[S(0)]);
            if rank(mesh) == 1 {
                drop(if through_a_view { x.select(1, 1) } else { x.shallow_clone() }.neg_());
            }
            Ok(x.full_tensor()?)
        });
    }
}

#[test]
fn a_checkpoint_takes_no_variables_that_ranks_disagree_on() {
    let folder = tempfile::tempdir().unwrap();
    assert_all_fail(&["\"up.bias\""], |mesh| {
        let (vs, _) = planned(Plan::new("a"), mesh)?;
        drop(tch::no_grad(|| vs.variables()["up.bias"].shallow_clone().fill_(rank(mesh) as i64)));
        Ok(checkpoint::save(folder.path(), &vs, None, 0)?)
    });
    let job = simulate(2, |world| {
        let vs = nn::VarStore::new(Device::Cpu);
        drop(vs.root().ones(["first", "second"][world.rank()], &[2]));
        Ok(checkpoint::save(folder.path(), &vs, None, 0)?)
    });
    assert_fails(job, &["rank 0", "rank 1"]);
}

#[test]
fn a_bad_index_in_a_sharded_batch_fails_on_every_rank_and_the_job_goes_on() {
    on_mesh(&[2], |mesh| {
        let (table, ids) = (values(&[4, 3], 1), Tensor::from_slice(&[0i64, 1, 2, 4]));
        let (weight, ids) = (place(&table, mesh, &[R]), mesh.shard_batch(&ids, "a").unwrap());
        assert_fails(Tensor::f_embedding(&weight, &ids, -1, false, false), &["4"]);
        assert_fails(weight.f_index_select(0, &ids), &["4"]);
        assert_fails(ids.f_one_hot(4), &["4"]);
        let logits = place(&values(&[4, 4], 2), mesh, &[S(0)]);
        assert_fails(logits.f_cross_entropy_loss::<Tensor>(&ids, None, tch::Reduction::Mean, -100, 0.0), &["4"]);
        assert_same(&logits.sum(None), &values(&[4, 4], 2).sum(None), "a later collective");
    });
}

#[test]
fn a_computed_bad_index_reaches_the_other_ranks_even_if_it_is_caught() {
    assert_all_fail(&["failed on values that it holds"], |mesh| {
        let ids = mesh.shard_batch(&Tensor::arange(6, tch::kind::INT64_CPU), "a")? * 2;
        drop(Tensor::f_embedding(&place(&values(&[10, 3], 1), mesh, &[R]), &ids, -1, false, false));
        Ok(ids.full_tensor()?)
    });
}

#[test]
fn different_views_of_one_tensor_are_never_joined() {
    assert_all_fail(&["HashMap"], |mesh| {
        let x = mesh.shard_batch(&batch(0), "a")?;
        Ok(shuffled(mesh, 0..2).into_iter().try_for_each(|column| x.select(1, column).full_tensor().map(drop))?)
    });
}

#[test]
fn ranks_that_wait_for_each_other_in_a_cycle_learn_what_each_waits_for() {
    let job = simulate(2, |world| {
        let mesh = world.mesh(&[("a", 2)])?;
        let theirs = [0, 1].map(|owner| place(&values(&[3], 1), &mesh, &[At(owner)]));
        Ok(theirs[1 - world.rank()].redistribute(&[At(world.rank())]).map(drop)?)
    });
    assert_fails(job, &["rank 1 entered send", "but rank 0 entered send"]);
}

#[test]
fn a_mismatch_reaches_ranks_that_share_no_axis_with_its_cause() {
    on_mesh(&[2, 2], |mesh| {
        let last = mesh.coordinate("a").unwrap() + mesh.coordinate("b").unwrap() == 2;
        let [a, b] = [1, 2].map(|seed| place(&values(&[4, 4], seed), mesh, &[S(0), S(1)]));
        let sums = if last { [&b, &a] } else { [&a, &b] }.map(|it| it.sum(None));
        assert_fails(f64::try_from(&sums[0]), &["HashMap"]);
        assert_same(&(&sums[0] + &sums[1]), &(values(&[4, 4], 1) + values(&[4, 4], 2)).sum(None), "the total");
    });
}
