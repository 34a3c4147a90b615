//! The same run on one device with tch alone, to compare with.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};

use super::dpo::{self, Dpo, Rewards};
use super::job::Job;
use super::optimizer::{MOST_NORM, Method, adamw, sgd};
use super::report;
use crate::data::batch::{IGNORED, MicroBatch};
use crate::generation::decoding::generate;
use crate::models::Packing;
use crate::models::lora::{freeze, is_adapter};
use crate::models::model::Model;
use crate::models::pretrained::stored_name;

pub fn run(job: &Job, device: Device) -> Result<()> {
    let args = &job.args;
    tch::manual_seed(args.seed as i64);
    let vs = nn::VarStore::new(device);
    let mut model = job.build(&vs.root());
    load(job, &vs)?;
    job.pretrained.start_adapters(&mut *model, args.seed)?;
    if args.only_generates() {
        job.pretrained.warn_of_ignored_keys();
    } else {
        train(job, &mut *model, &vs)?;
    }
    freeze(&vs, args.precision.kind());
    generate(job, &*model, true, || Ok(false))
}

fn train(job: &Job, model: &mut dyn Model, vs: &nn::VarStore) -> Result<()> {
    let (args, device) = (&job.args, vs.device());
    let mut optimizer = match args.optimizer {
        Method::Adamw => adamw(args.weight_decay).build(vs, args.lr)?,
        Method::Sgd => sgd(args.weight_decay).build(vs, args.lr)?,
        Method::Muon => bail!("tch has no Muon"),
    };

    let dpo = Dpo::new(job, model, || {
        let vs = nn::VarStore::new(device);
        let reference = job.pretrained.build_reference(&vs.root());
        load(job, &vs).map(|()| reference)
    })?;
    let mut objective = Objective { job, model, dpo };

    let mut progress = report::Progress::new(job, 0, true)?;
    for step in 0..args.steps {
        optimizer.zero_grad();
        optimizer.set_lr(args.lr_at(step));
        let (batches, mut total) = (job.micro_batches(step)?, 0.0);
        for (batch, share) in &batches {
            let loss = objective.loss(batch)? * *share;
            loss.backward();
            total += f64::try_from(loss)?;
        }
        ensure!(total.is_finite(), "the loss of step {step} is not finite; lower --lr");
        let norm = gradient_norm(vs)?;
        optimizer.clip_grad_norm(MOST_NORM);
        optimizer.step();
        progress.step(step, &batches, total, norm, objective.rewards()?)?;
        if job.is_held_out_due(step + 1) {
            objective.measure_held_out(&mut progress, step + 1)?;
        }
    }
    objective.measure_held_out(&mut progress, args.steps)?;
    progress.finish();
    Ok(())
}

struct Objective<'a> {
    job: &'a Job,
    model: &'a mut dyn Model,
    dpo: Option<Dpo>,
}

impl Objective<'_> {
    fn loss(&mut self, batch: &MicroBatch) -> Result<Tensor> {
        let (precision, device) = (self.job.args.precision, self.model.head().device());
        let (inputs, targets) = (batch.inputs.to_device(device), batch.targets.to_device(device).flatten(0, 1));
        let packing = batch.rows.as_ref().map(|rows| Packing::new(rows, inputs.size()[1]));
        let loss = |model: &dyn Model, reduction| {
            let logits = precision.apply(|| match &packing {
                Some(packing) => model.hidden(&inputs, Some(packing)).linear(model.head(), None::<Tensor>),
                None => model.logits(&inputs),
            });
            logits
                .to_kind(Kind::Float)
                .flatten(0, 1)
                .cross_entropy_loss::<Tensor>(&targets, None, reduction, IGNORED, 0.0)
        };
        let Some((dpo, answers)) = self.dpo.as_mut().zip(batch.answers.as_ref()) else {
            return Ok(loss(self.model, Reduction::Mean));
        };
        let answers = answers.to_device(device).flatten(0, 1);
        dpo.loss(self.model, |model| dpo::log_probabilities(&loss(model, Reduction::None), &answers, batch.terms))
    }

    fn rewards(&mut self) -> Result<Option<Rewards>> {
        self.dpo.as_mut().map_or(Ok(None), Dpo::take_rewards)
    }

    fn measure_held_out(&mut self, progress: &mut report::Progress, steps: u64) -> Result<()> {
        let loss = self.job.held_out_loss(|batch| Ok(Some(f64::try_from(self.loss(batch)?)?)))?;
        progress.held_out(steps, loss, self.rewards()?)
    }
}

fn gradient_norm(vs: &nn::VarStore) -> Result<f64> {
    let gradients = vs.trainable_variables().into_iter().map(|variable| variable.grad()).filter(Tensor::defined);
    let norms = Vec::from_iter(gradients.map(|gradient| gradient.norm()));
    Ok(f64::try_from(Tensor::f_stack(&norms, 0)?.norm())?)
}

fn load(job: &Job, vs: &nn::VarStore) -> Result<()> {
    let (path, files) = job.pretrained.weights()?;
    let mut stored = HashMap::new();
    for file in files {
        stored.extend(Tensor::read_safetensors(&file)?);
    }
    for (name, mut variable) in vs.variables().into_iter().filter(|(name, _)| !is_adapter(name)) {
        let key = stored_name(&name, |name| stored.contains_key(name));
        let rows = (0..).map_while(|row| stored.get(&key.replace('*', &row.to_string())).filter(|_| key.contains('*')));
        let tensor =
            stored.get(&key).map(Tensor::shallow_clone).or_else(|| Tensor::f_stack(&Vec::from_iter(rows), 0).ok());
        let tensor = tensor.with_context(|| format!("{}: has no tensor {name:?}", path.display()))?;
        let (found, wanted) = (tensor.size(), variable.size());
        ensure!(found == wanted, "{}: {name:?} has the shape {found:?}, not {wanted:?}", path.display());
        tch::no_grad(|| variable.f_copy_(&tensor))?;
    }
    Ok(())
}
