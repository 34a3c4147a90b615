//! What every optimizer gets from the crate: sharded state, skipped steps and checkpoints.

use anyhow::Result;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Kind, Tensor};
use tch_dtensor::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use tch_dtensor::Placement::{Blocks, Replicate, Shard};
use tch_dtensor::checkpoint::{load, save};
use tch_dtensor::optim::{AdamW, Muon, MuonConfig, Optimizer, Sgd, State, Update};
use tch_dtensor::{DTensor, Mesh, Plan, keep_gathered, simulate, trace, variables};
use tempfile::tempdir;

use crate::checkpoints::{filled, flat, lay_out};
use crate::common::*;

const LAYOUTS: [Layout; 5] = [
    ([3, 1], [Replicate, Replicate]),
    ([2, 2], [Replicate, Shard(0)]),
    ([2, 2], [Shard(0), Shard(0)]),
    ([2, 2], [Replicate, Blocks { dim: 1, outer: 3, extent: 2 }]),
    ([1, 2], [Replicate, Shard(1)]),
];
const MOMENTUM: nn::Sgd = nn::Sgd { momentum: 0.9, dampening: 0.2, wd: 0.01, nesterov: false };

/// LARS with bias correction. It reads norms of whole variables and the step, and assigns as well as writes.
fn lars(weight: &mut Tensor, gradient: &Tensor, average: &mut Tensor, lr: f64, step: &Tensor) {
    *average = &*average * 0.9 + gradient * 0.1;
    let direction = &*average / -(step * 0.9f64.ln()).expm1();
    *weight -= &direction * (weight.norm() * lr / (direction.norm() + 1.0));
}

struct Lars(State);

impl Optimizer for Lars {
    fn state(&self) -> &State {
        &self.0
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.0
    }

    fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
        &["exp_avg"]
    }

    fn update(&self, update: &mut Update) -> tch_dtensor::Result<()> {
        lars(&mut update.weight, &update.gradient, &mut update.buffers[0], update.lr, &update.step);
        Ok(())
    }
}

const NAMES: [&str; 3] = ["AdamW", "Sgd", "Lars"];

fn named(name: &str, vs: &VarStore) -> Result<Box<dyn Optimizer>> {
    Ok(match name {
        "AdamW" => Box::new(AdamW::new(vs, nn::AdamW::default(), 0.1)?),
        "Sgd" => Box::new(Sgd::new(vs, MOMENTUM, 0.1)?),
        "Muon" => Box::new(Muon::new(vs, MuonConfig::default(), 0.1)?),
        _ => Box::new(Lars(State::new("Lars", vs, 0.1, 0.0)?)),
    })
}

fn loss(vs: &VarStore, mesh: Option<&Mesh>) -> Tensor {
    let (all, batch) = (vs.variables(), values("batch", &[7, 5]));
    let batch = mesh.map_or(batch.copy(), |mesh| mesh.shard_batch(&batch, "dp").unwrap());
    ((batch.matmul(&all["w"]) + &all["bias"]).matmul(&all["wide"]) * &all["scale"]).sin().sum(None)
}

/// The variables after this many clipped steps in plain tch.
fn expected(name: &str, steps: usize) -> Result<Vec<f64>> {
    let vs = filled();
    let mut theirs = if name == "AdamW" { nn::AdamW::default().build(&vs, 0.1)? } else { MOMENTUM.build(&vs, 0.1)? };
    let mut averages = Vec::from_iter(variables(&vs).iter().map(|(_, it)| it.zeros_like()));
    for step in 1..=steps {
        theirs.zero_grad();
        loss(&vs, None).backward();
        theirs.clip_grad_norm(1.0);
        if name != "Lars" {
            theirs.step();
            continue;
        }
        for ((_, mut weight), average) in variables(&vs).into_iter().zip(&mut averages) {
            let gradient = weight.grad();
            tch::no_grad(|| lars(&mut weight, &gradient, average, 0.1, &Tensor::from(step as f64)));
        }
    }
    Ok(flat(&vs))
}

fn train(optimizer: &mut dyn Optimizer, vs: &VarStore, mesh: Option<&Mesh>, steps: usize) -> Result<()> {
    for _ in 0..steps {
        optimizer.backward_step_clip_norm(&loss(vs, mesh), 1.0)?;
    }
    Ok(())
}

#[test]
fn every_optimizer_resumes_on_any_mesh_with_one_devices_numbers_and_equal_replicas() -> Result<()> {
    let folder = tempdir()?;
    for name in NAMES {
        let expected = expected(name, 4)?;
        for (index, layout) in LAYOUTS.into_iter().enumerate() {
            simulate(ranks(layout), |world| {
                let mut vs = filled();
                let (mesh, mut optimizer) = (lay_out(&mut vs, &world, layout)?, named(name, &vs)?);
                train(&mut *optimizer, &vs, Some(&mesh), 2)?;
                Ok(save(&folder, &vs, Some(&*optimizer), 2)?)
            })?;
            let resume = |vs: &mut VarStore, mesh: Option<&Mesh>| {
                let mut optimizer = named(name, vs)?;
                load(&folder, vs, Some(&mut *optimizer))?;
                train(&mut *optimizer, vs, mesh, 2).map(|()| flat(vs))
            };
            assert_close(&resume(&mut filled(), None)?, &expected);
            let next = LAYOUTS[(index + 1) % LAYOUTS.len()];
            let replicas = simulate(ranks(next), |world| {
                let mut vs = filled();
                let mesh = lay_out(&mut vs, &world, next)?;
                resume(&mut vs, Some(&mesh))
            })?;
            assert_close(&replicas[0], &expected);
            assert!(replicas.iter().all(|it| *it == replicas[0]), "{name} on {next:?}");
        }
    }
    Ok(())
}

#[test]
fn sgd_matches_tchs_with_each_setting() -> Result<()> {
    let nesterov = nn::Sgd { dampening: 0.0, nesterov: true, ..MOMENTUM };
    for config in [nn::Sgd::default(), nn::Sgd { wd: 0.1, ..Default::default() }, MOMENTUM, nesterov] {
        let reference = filled();
        let mut theirs = config.build(&reference, 0.01)?;
        (0..3).for_each(|_| theirs.backward_step(&loss(&reference, None)));
        let expected = flat(&reference);
        simulate(4, |world| {
            let mut vs = filled();
            let (mesh, mut ours) = (lay_out(&mut vs, &world, LAYOUTS[1])?, Sgd::new(&vs, config, 0.01)?);
            (0..3).try_for_each(|_| ours.backward_step(&loss(&vs, Some(&mesh))))?;
            assert_close(&flat(&vs), &expected);
            Ok(())
        })?;
    }
    assert_names(Sgd::new(&filled(), nn::Sgd { nesterov: true, ..MOMENTUM }, 0.1), &["nesterov", "dampening"]);
    assert_names(Sgd::new(&filled(), nn::Sgd { momentum: -1.0, ..MOMENTUM }, 0.1), &["momentum", "-1"]);
    Ok(())
}

#[test]
fn a_step_whose_norm_is_not_finite_changes_nothing() -> Result<()> {
    for name in ["AdamW", "Sgd", "Lars", "Muon"] {
        let folder = tempdir()?;
        let run = |poisons: &[f64]| {
            simulate(4, |world| {
                let mut vs = filled();
                let (mesh, mut optimizer) = (lay_out(&mut vs, &world, LAYOUTS[1])?, named(name, &vs)?);
                for step in 0..2 {
                    if let Some(&poison) = poisons.get(step) {
                        let (before, bad) = (flat(&vs), loss(&vs, Some(&mesh)) + &vs.variables()["scale"] * poison);
                        assert!(!optimizer.backward_step_clip_norm(&bad, 1.0)?.is_finite());
                        assert_eq!(flat(&vs), before, "{name}");
                    }
                    train(&mut *optimizer, &vs, Some(&mesh), 1)?;
                }
                save(&folder, &vs, Some(&*optimizer), 2)?;
                Ok(flat(&vs))
            })
        };
        let undisturbed = if name == "Muon" { run(&[])?.swap_remove(0) } else { expected(name, 2)? };
        assert_close(&run(&[f64::NAN, f64::INFINITY])?[0], &undisturbed);
        let index: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.path().join("checkpoint.json"))?)?;
        assert_eq!(index["updates"]["w"], 2, "{name}");
    }
    Ok(())
}

/// Fails unless a rank holds this many elements of each tensor that it updates.
struct Holds(State, usize);

impl Optimizer for Holds {
    fn state(&self) -> &State {
        &self.0
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.0
    }

    fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
        &["buffer"]
    }

    fn update(&self, update: &mut Update) -> tch_dtensor::Result<()> {
        for tensor in [&update.weight, &update.gradient, &update.buffers[0]] {
            assert_eq!(tensor.to_local()?.numel(), self.1, "{} is {}", update.name, tensor.describe());
        }
        Ok(())
    }
}

#[test]
fn replicas_share_the_state_and_the_update_in_as_much_traffic_as_an_all_reduce() -> Result<()> {
    simulate(4, |world| {
        let (mut vs, mesh) =
            (zeros(&[("rows", &[8, 6]), ("columns", &[3, 16]), ("whole", &[24])]), mesh(&world, [2, 2])?);
        Plan::new("tp").place("rows", Shard(0)).place("columns", Shard(1)).apply(&mut vs, &mesh)?;
        let mut optimizer = Holds(State::new("Holds", &vs, 0.1, 0.0)?, 12);
        for is_read in [false, true] {
            optimizer.zero_grad();
            for (name, variable) in variables(&vs) {
                let batch = values(&name, &[&[2], &variable.size()[..]].concat());
                (mesh.shard_batch(&batch, "dp")? * &variable).sum(None).backward();
                if is_read {
                    drop(variable.grad().to_local()?);
                }
            }
            let (stepped, record) = trace(|| optimizer.clip_and_step(1.0));
            drop(stepped?);
            let found = Vec::from_iter(record.collectives().iter().map(|it| (it.kind, &*it.axis, it.bytes)));
            let expected = [(ReduceScatter, "dp", 72 * 4), (AllReduce, "world", 8), (AllGather, "dp", 72 * 4)];
            assert_eq!(found, expected[usize::from(is_read)..]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn gradients_go_on_accumulating_after_a_step_and_the_state_follows_a_new_plan() -> Result<()> {
    let reference = filled();
    let mut theirs = MOMENTUM.build(&reference, 0.01)?;
    for _ in 0..4 {
        loss(&reference, None).backward();
        theirs.step();
    }
    let expected = flat(&reference);
    simulate(4, |world| {
        let (mut vs, mesh) = (filled(), mesh(&world, [2, 2])?);
        let mut ours = Sgd::new(&vs, MOMENTUM, 0.01)?;
        for step in 0..4 {
            match step {
                1 => Plan::new("dp").apply(&mut vs, &mesh)?,
                3 => Plan::new("tp").place("{w,wide}", Shard(1)).apply(&mut vs, &mesh)?,
                _ => {}
            }
            loss(&vs, Some(&mesh)).backward();
            ours.step()?;
        }
        assert_close(&flat(&vs), &expected);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_handle_of_a_gradient_follows_the_step_and_a_view_that_misses_its_clipping_is_refused() -> Result<()> {
    let reference = filled();
    MOMENTUM.build(&reference, 0.1)?.backward_step_clip_norm(&loss(&reference, None), 1.0);
    let clipped = Vec::<f64>::try_from(reference.variables()["w"].grad().view(-1))?;
    let job = |max: f64| {
        simulate(3, |world| {
            let mut vs = filled();
            let mesh = lay_out(&mut vs, &world, LAYOUTS[0])?;
            loss(&vs, Some(&mesh)).backward();
            let (handle, view) = (vs.variables()["w"].grad(), vs.variables()["w"].grad().view(-1));
            drop(named("AdamW", &vs)?.clip_and_step(max)?);
            let values = Vec::<f64>::try_from(whole(&handle).view(-1))?;
            assert_close(&if max == 1.0 { clipped.clone() } else { Vec::try_from(whole(&view))? }, &values);
            Ok(view.f_sum(None).map(drop)?)
        })
    };
    // Only a CPU knows that a limit has not been reached, and that the gradient is as it was.
    if device().is_cuda() {
        assert_names(job(1e9), &["view of a gradient"])
    } else {
        drop(job(1e9)?)
    }
    assert_names(job(1.0), &["view of a gradient", "grad() again"]);
    Ok(())
}

#[test]
fn a_write_to_an_old_view_of_a_gradient_is_never_lost() {
    // The gradient is scattered along `tp` when the scope ends, and along `dp` in the step.
    let job = |sizes: [usize; 2], write: fn(&mut Tensor)| {
        simulate(sizes[0] * sizes[1], move |world| {
            let (mut vs, mesh) = (VarStore::new(device()), mesh(&world, sizes)?);
            let weight = vs.root().var_copy("w", &values("w", &[4, 4]));
            Plan::new("tp").fully_shard("w").apply(&mut vs, &mesh)?;
            let batch = mesh.shard_batch(&mesh.shard_batch(&values("batch", &[8, 4]), "dp")?, "tp")?;
            let mut view = keep_gathered(|| {
                batch.matmul(&weight).sin().sum(None).backward();
                weight.grad().tr()
            });
            named("Sgd", &vs)?.clip_grad_norm(1e-3)?;
            write(&mut view);
            Ok(())
        })
    };
    for sizes in [[2, 1], [1, 2], [2, 2]] {
        assert_names(job(sizes, |view| drop(view.zero_())), &["view of a gradient"]);
        assert_names(job(sizes, |view| view.copy_(&Tensor::from(1.0))), &["view of a gradient"]);
    }
}

struct Halving(State);

impl Optimizer for Halving {
    fn state(&self) -> &State {
        &self.0
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.0
    }

    fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
        &[]
    }

    fn update(&self, update: &mut Update) -> tch_dtensor::Result<()> {
        Ok(update.weight.f_set_data(&(&update.weight * 0.5))?)
    }
}

#[test]
fn an_update_may_replace_the_weights_data() -> Result<()> {
    let expected = Vec::from_iter(flat(&filled()).into_iter().map(|it| it / 2.0));
    let halved = |vs: &VarStore, mesh: Option<&Mesh>| {
        train(&mut Halving(State::new("Halving", vs, 0.1, 0.0)?), vs, mesh, 1).map(|()| flat(vs))
    };
    assert_close(&halved(&filled(), None)?, &expected);
    for layout in LAYOUTS {
        simulate(ranks(layout), |world| {
            let mut vs = filled();
            let mesh = lay_out(&mut vs, &world, layout)?;
            assert_close(&halved(&vs, Some(&mesh))?, &expected);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn variables_that_share_memory_or_have_gaps_get_every_update() -> Result<()> {
    let new = || {
        let (vs, memory) = (VarStore::new(device()), values("memory", &[4, 4]));
        for (name, view) in
            [("a", memory.detach()), ("b", memory.tr().detach()), ("c", memory.slice(1, 0, 4, 2).detach())]
        {
            drop(vs.root().add(name, view, true));
        }
        vs
    };
    let loss = |vs: &VarStore, batch: &Tensor| {
        variables(vs).iter().fold(batch.shallow_clone(), |x, (_, it)| x.matmul(it).sin()).sum(Kind::Float)
    };
    let reference = new();
    let mut theirs = nn::AdamW::default().build(&reference, 0.1)?;
    (0..3).for_each(|_| theirs.backward_step(&loss(&reference, &values("batch", &[4, 4]))));
    let expected = Vec::<f64>::try_from(variable(&reference, "a").view(-1))?;
    simulate(2, |world| {
        let (mut vs, mesh) = (new(), mesh(&world, [2, 1])?);
        Plan::new("dp").apply(&mut vs, &mesh)?;
        let (mut ours, batch) = (named("AdamW", &vs)?, mesh.shard_batch(&values("batch", &[4, 4]), "dp")?);
        (0..3).try_for_each(|_| ours.backward_step(&loss(&vs, &batch)))?;
        assert_close(&Vec::try_from(variable(&vs, "a").view(-1))?, &expected);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn one_optimizers_state_does_not_load_into_another() -> Result<()> {
    let (folder, mut vs) = (tempdir()?, filled());
    for saved in NAMES {
        let mut optimizer = named(saved, &vs)?;
        train(&mut *optimizer, &vs, None, 1)?;
        save(&folder, &vs, Some(&*optimizer), 1)?;
        for other in NAMES.into_iter().filter(|it| *it != saved) {
            let mut optimizer = named(other, &vs)?;
            assert_names(load(&folder, &mut vs, Some(&mut *optimizer)), &[saved, other, "None"]);
        }
    }
    assert_names(State::new("my/own", &vs, 0.1, 0.0), &["\"my/own\"", "slash"]);
    Ok(())
}
