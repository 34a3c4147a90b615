//! A run's inputs, fetched and checked before the ranks start.

use anyhow::{Context, Result, bail, ensure};
use chrono::Local;
use tch::nn;

use super::args::{Args, Hardware};
use super::inputs::Inputs;
use super::recipe::Recipe;
use super::start::{Saved, Start};
use crate::data::batch::MicroBatch;
use crate::models::export::Exporter;
use crate::models::model::Model;
use crate::models::pretrained::Pretrained;

pub struct Job {
    pub args: Args,
    pub pretrained: Pretrained,
    pub exporter: Option<Exporter>,
    pub inputs: Inputs,
    pub start: Start,
}

/// Reads the model's config, and checks that the step which the flags describe suits it.
pub fn open_model(args: &mut Args) -> Result<Pretrained> {
    let Args { batch, accumulate, pp, ref model, .. } = *args;
    ensure!(accumulate <= batch, "--accumulate {accumulate} is more than the {batch} sequences of --batch");
    let mut pretrained = Pretrained::open(model, args.revision.as_deref())?;
    pretrained.adapt(&args.lora)?;
    let (positions, layers) = (pretrained.config.positions(), pretrained.config.layers());
    if !args.data.is_empty() {
        args.seq = args.seq_of_rows(positions);
    } else if args.only_generates() {
        // It serves only to find plans.
        args.seq = args.seq.min(positions);
    }
    let seq = args.seq;
    ensure!(seq <= positions, "--seq {seq} is too long: {model} takes at most {positions} tokens");
    ensure!(i64::from(pp) <= layers + 1, "--pp {pp} is more than the {layers} blocks and the head of {model}");
    ensure!(!args.ep || pretrained.config.has_experts(), "--ep: {model} has no experts");
    Ok(pretrained)
}

impl Job {
    pub fn new(mut args: Args) -> Result<Self> {
        let saved = Saved::find(&mut args)?;
        for (flag, value) in [("--lr", args.lr), ("--weight-decay", args.weight_decay)] {
            ensure!(value.is_finite() && value >= 0.0, "{flag} {value} is not a finite number of at least 0");
        }
        ensure!(args.beta.is_finite() && args.beta > 0.0, "--beta {} is not a finite positive number", args.beta);
        args.generation.check()?;
        ensure!(args.device == Hardware::Cpu || tch::Cuda::is_available(), "--device cuda: libtorch finds no GPU");
        ensure!(args.device == Hardware::Cuda || !args.share_gpu, "--share-gpu needs --device cuda");
        // A mistyped path should not wait for a download.
        for path in args.data.iter().chain(&args.text).chain(&args.held_out).filter(|_| !args.only_generates()) {
            path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        }

        let mut pretrained = open_model(&mut args)?;
        // Check now that the folders are writable, so that no training is lost to a failed save.
        for folder in args.save.iter().chain(&args.export) {
            let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            probe.with_context(|| format!("cannot write into the folder {}", folder.display()))?;
        }
        let date = saved.date(&args)?.unwrap_or_else(|| Local::now().date_naive());
        let inputs = Inputs::open(&mut args, &pretrained, date)?;
        let start = saved.start(&args, Recipe::new(&args, &pretrained, &inputs, date)?)?;
        // A run that has begun with such a text may finish.
        if let Some(text) = args.text.as_ref().filter(|_| inputs.is_text_of_rows && start.checkpoint.is_none()) {
            bail!("{} holds rows of JSON, and --text would train on its braces; give it to --data", text.display());
        }
        pretrained.follow_stored_tensors(start.checkpoint.as_ref().map(|run| &run.variables[..]))?;
        let exporter = Exporter::new(&args, &pretrained, &start)?;
        Ok(Self { args, pretrained, exporter, inputs, start })
    }

    /// The model, yet without its values.
    pub fn build(&self, root: &nn::Path) -> Box<dyn Model> {
        match self.args.only_generates() {
            true => self.pretrained.build_frozen(root, self.args.precision.kind()),
            false => self.pretrained.build(root, self.args.precision.kind()),
        }
    }

    /// A step's micro-batches, each with the factor of its mean loss that gives all counted tokens, or pairs, the same weight.
    pub fn micro_batches(&self, step: u64) -> Result<Vec<(MicroBatch, f64)>> {
        let batches = self.inputs.training.as_ref().context("the run has no data")?.step(step)?;
        let terms: usize = batches.iter().map(|batch| batch.terms).sum();
        let with_share = |batch: MicroBatch| {
            let share = batch.terms as f64 / terms as f64;
            (batch, share)
        };
        Ok(batches.into_iter().map(with_share).collect())
    }

    /// Whether the held-out loss is measured after so many steps, while more are to come.
    pub fn is_held_out_due(&self, steps: u64) -> bool {
        steps < self.args.steps && self.args.held_out_every.is_some_and(|every| steps.is_multiple_of(every))
    }

    /// The mean loss of the held-out data, if there are any. `loss` gives a micro-batch's mean, or `None` to give up.
    pub fn held_out_loss(&self, mut loss: impl FnMut(&MicroBatch) -> Result<Option<f64>>) -> Result<Option<f64>> {
        let Some(held_out) = &self.inputs.held_out else { return Ok(None) };
        let (_guard, mut sum, mut terms) = (tch::no_grad_guard(), 0.0, 0);
        for batch in held_out.all() {
            let batch = batch?;
            let Some(mean) = loss(&batch)? else { return Ok(None) };
            sum += mean * batch.terms as f64;
            terms += batch.terms;
        }
        Ok(Some(sum / terms as f64))
    }
}
