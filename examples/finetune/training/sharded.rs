//! One rank's part of the run.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tch::{Tensor, nn};
use tch_dtensor::optim::Optimizer;
use tch_dtensor::{DTensor, Mesh, Setup, World, deferred, keep_gathered, trace};

use super::dpo::{Dpo, Rewards};
use super::job::Job;
use super::loss;
use super::optimizer::MOST_NORM;
use super::report::Progress;
use super::saves::{self, Saver};
use crate::data::batch::MicroBatch;
use crate::generation::decoding::generate;
use crate::models::lora;
use crate::models::model::Model;

/// Trains on a mesh with the axes "pp", "dp", "cp" and "tp". With no setup the variables stay plain, which checkpoints allow too.
pub fn run(job: &Job, world: &World, setup: Option<&Setup>) -> Result<()> {
    let (args, prints) = (&job.args, world.rank() == 0);
    let mut saver = Saver::new(job, world)?;
    // Only rank 0 writes the timeline, and another host need not have its folder.
    if let Some(path) = args.trace.as_ref().filter(|_| prints) {
        check_timeline(path, args.overwrite)?;
    }
    tch::manual_seed(args.seed as i64);
    let mut vs = nn::VarStore::new(world.device());
    let (model, mesh) = build(world, setup, &mut vs, |root| job.build(root))?;
    let mut trainer = Trainer { job, model, dpo: None, mesh: mesh.as_ref() };
    if args.only_generates() {
        if prints {
            job.pretrained.warn_of_ignored_keys();
        }
        load(job, &mut *trainer.model, &mut vs, None)?;
        return finish(job, &*trainer.model, &vs, &saver, prints);
    }
    let mut optimizer = args.build_optimizer(&vs)?;
    trainer.dpo = Dpo::new(job, &mut *trainer.model, || reference(job, world, setup))?;
    let first = load(job, &mut *trainer.model, &mut vs, Some(&mut *optimizer))?;

    let mut progress = Progress::new(job, first, prints)?;
    let (mut timeline, mut step) = (None, first);
    while step < args.steps && !saver.should_stop()? {
        if step > first && args.save_every.is_some_and(|every| step.is_multiple_of(every)) {
            saver.start(&vs, &*optimizer, step)?;
        }
        let batches = job.micro_batches(step)?;
        let mut train = || trainer.step(&mut *optimizer, &batches, args.lr_at(step));
        let (loss, norm) = if args.trace.is_some() && step + 1 == args.steps {
            let (result, trace) = trace(train);
            timeline = Some(trace);
            result?
        } else {
            train()?
        };
        if !norm.is_finite() {
            saver.wait()?;
            bail!("the gradients of step {step} are not finite; lower --lr");
        }
        progress.step(step, &batches, loss, norm, trainer.rewards()?)?;
        step += 1;
        if job.is_held_out_due(step) {
            trainer.measure_held_out(step, &saver, &mut progress)?;
        }
    }
    saver.write(&vs, &*optimizer, step)?;
    trainer.measure_held_out(step, &saver, &mut progress)?;
    progress.finish();
    if saver.should_stop()? {
        if prints {
            eprintln!("stopped and saved after {step} of {} steps; the same command carries on", args.steps);
        }
        return Ok(());
    }

    drop((optimizer, trainer.dpo));
    if let Some(exporter) = &job.exporter {
        exporter.write(&job.pretrained, &mut *trainer.model, &vs, world)?;
    }
    saver.mark_finished()?;
    if let Some(path) = args.trace.as_ref().filter(|_| prints) {
        let timeline = timeline.context("--trace: no step was left to run")?;
        timeline.save_timeline(path)?;
        eprintln!("{timeline}");
    }
    finish(job, &*trainer.model, &vs, &saver, prints)
}

/// Gives the variables their values, and returns the step to begin with.
fn load(job: &Job, model: &mut dyn Model, vs: &mut nn::VarStore, optimizer: Option<&mut dyn Optimizer>) -> Result<u64> {
    // A checkpoint holds only what is trained.
    if job.start.checkpoint.is_none() || job.pretrained.lora.is_some() {
        job.pretrained.load(vs)?;
    }
    match &job.start.checkpoint {
        Some(run) => saves::resume(&run.folder, &job.pretrained, vs, optimizer),
        None => job.pretrained.start_adapters(model, job.args.seed).map(|()| 0),
    }
}

/// Generates what the job asks for.
fn finish(job: &Job, model: &dyn Model, vs: &nn::VarStore, saver: &Saver, prints: bool) -> Result<()> {
    if job.inputs.request.is_some() {
        lora::freeze(vs, job.args.precision.kind());
    }
    let run = || generate(job, model, prints, || saver.should_stop());
    // FSDP's units are gathered once for an answer. A mere sample must not need more memory than the training did, nor may a run
    // whose setup was chosen to fit.
    let was_fitted = job.args.is_planned() && !job.args.only_generates();
    if job.args.generation.prompt.is_some() && !was_fitted { keep_gathered(run) } else { run() }
}

/// The model that `make` builds in `vs`, yet without its values, and the mesh on which the `setup` has sharded it.
fn build(
    world: &World,
    setup: Option<&Setup>,
    vs: &mut nn::VarStore,
    make: impl FnOnce(&nn::Path) -> Box<dyn Model>,
) -> Result<(Box<dyn Model>, Option<Mesh>)> {
    let Some(setup) = setup else { return Ok((make(&vs.root()), None)) };
    let model = deferred(|| make(&vs.root()));
    Ok((model, Some(setup.apply(vs, world)?)))
}

/// The pretrained model once more, frozen, and sharded as the one that is trained.
fn reference(job: &Job, world: &World, setup: Option<&Setup>) -> Result<Box<dyn Model>> {
    let mut vs = nn::VarStore::new(world.device());
    let (model, _) = build(world, setup, &mut vs, |root| job.pretrained.build_reference(root))?;
    job.pretrained.load(&vs)?;
    Ok(model)
}

/// Fails unless the timeline can be written, and replaces at most an earlier one.
fn check_timeline(path: &Path, overwrites: bool) -> Result<()> {
    let name = path.display();
    Path::new(".").join(path).with_file_name("").read_dir().with_context(|| format!("cannot write {name}"))?;
    if path.is_file() && !overwrites {
        let old: Value = serde_json::from_reader(BufReader::new(File::open(path)?)).unwrap_or_default();
        let events = &old["traceEvents"];
        let is_timeline = events[0]["args"]["name"] == "rank 0" && events[1]["name"] == "trace";
        ensure!(
            is_timeline,
            "{name} is no timeline of this program's; --trace elsewhere, or replace it with --overwrite"
        );
    }
    Ok(())
}

struct Trainer<'a> {
    job: &'a Job,
    model: Box<dyn Model>,
    dpo: Option<Dpo>,
    mesh: Option<&'a Mesh>,
}

impl Trainer<'_> {
    fn loss(&mut self, batch: &MicroBatch) -> Result<Tensor> {
        loss::of_batch(&self.job.args, &mut *self.model, self.dpo.as_mut(), self.mesh, batch)
    }

    fn rewards(&mut self) -> Result<Option<Rewards>> {
        self.dpo.as_mut().map_or(Ok(None), Dpo::take_rewards)
    }

    /// Returns the loss and the gradients' norm. Without stages, the host waits for a GPU only once, to read those.
    fn step(&mut self, optimizer: &mut dyn Optimizer, batches: &[(MicroBatch, f64)], lr: f64) -> Result<(f64, f64)> {
        let staged = self.mesh.filter(|_| self.job.args.pp > 1);
        let mut weighted = |(batch, share): &(MicroBatch, f64)| anyhow::Ok(self.loss(batch)? * *share);
        let total = match staged {
            Some(mesh) => {
                let losses = mesh.pipeline("pp", batches.len(), |index| weighted(&batches[index]))?;
                Tensor::from(losses.iter().sum::<f64>()).f_to_device(mesh.device())?
            }
            None => {
                let mut total = Tensor::from(0.0);
                for batch in batches {
                    let loss = weighted(batch)?;
                    loss.f_backward()?;
                    total = total.f_add(&loss.detach().full_tensor()?)?;
                }
                total
            }
        };
        optimizer.set_lr(lr);
        let norm = optimizer.clip_and_step(MOST_NORM)?;
        optimizer.zero_grad();
        let both = Vec::<f64>::try_from(Tensor::f_stack(&[total, norm], 0)?)?;
        Ok((both[0], both[1]))
    }

    /// Reports the held-out loss after so many steps, unless the job is told to stop.
    fn measure_held_out(&mut self, steps: u64, saver: &Saver, progress: &mut Progress) -> Result<()> {
        let loss = self.job.held_out_loss(|batch| match saver.should_stop()? {
            true => Ok(None),
            false => Ok(Some(f64::try_from(self.loss(batch)?.full_tensor()?)?)),
        })?;
        progress.held_out(steps, loss, self.rewards()?)
    }
}
