//! The same run on one device with tch alone, to compare with.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};

use super::job::{Job, MicroBatch};
use super::report;
use crate::models::pretrained::stored_name;

pub fn run(job: &Job, device: Device) -> Result<()> {
    let args = &job.args;
    let vs = nn::VarStore::new(device);
    let model = job.pretrained.config.build(&vs.root());
    load(job, &vs)?;
    let mut optimizer = nn::AdamW::default().build(&vs, args.lr)?;

    let loss = |(inputs, targets, share): MicroBatch| {
        let (inputs, targets) = (inputs.to_device(device), targets.to_device(device));
        let logits = args.precision.apply(|| model.logits(&inputs)).to_kind(Kind::Float);
        let (logits, targets) = (logits.flatten(0, 1), targets.flatten(0, 1));
        logits.cross_entropy_loss::<Tensor>(&targets, None, Reduction::Mean, -100, 0.0) * share
    };
    let measure = |progress: &mut report::Progress, steps| {
        let Some(batches) = job.held_out() else { return Ok(()) };
        let losses = batches.map(|batch| Ok(f64::try_from(tch::no_grad(|| batch.map(loss))?)?));
        progress.held_out(steps, losses.sum::<Result<f64>>()?)
    };

    job.pretrained.warn_of_ignored_keys();
    let mut progress = report::Progress::new(args, 0, true)?;
    for step in 0..args.steps {
        optimizer.zero_grad();
        optimizer.set_lr(args.lr_at(step));
        let mut total = 0.0;
        for batch in job.micro_batches(step)? {
            let loss = loss(batch);
            loss.backward();
            total += f64::try_from(loss)?;
        }
        ensure!(total.is_finite(), "the loss of step {step} is not finite; lower --lr");
        optimizer.clip_grad_norm(1.0);
        optimizer.step();
        progress.step(step, total)?;
        if job.is_held_out_due(step + 1) {
            measure(&mut progress, step + 1)?;
        }
    }
    measure(&mut progress, args.steps)?;
    progress.finish();
    report::sample(job, true, |tokens| Ok(model.last_logits(&tokens.to_device(device))))
}

fn load(job: &Job, vs: &nn::VarStore) -> Result<()> {
    let (path, files) = job.pretrained.weights()?;
    let mut stored = HashMap::new();
    for file in files {
        stored.extend(Tensor::read_safetensors(&file)?);
    }
    for (name, mut variable) in vs.variables() {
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
