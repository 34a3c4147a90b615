//! One rank's part of the run.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::checkpoint::{self, Weights};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, Mesh, Plan, deferred, trace};

use crate::model::Model;
use crate::pretrained::{by_expert, stored_name};
use crate::{Job, Planner, planning, plans, report, text};

/// Trains on a mesh with the axes "pp", "dp", "cp" and "tp". With no mesh the variables stay plain, which checkpoints allow too.
pub fn run(job: &Job, device: Device, mesh: Option<&Mesh>, prints: bool) -> Result<()> {
    let (args, config) = (&job.args, &job.pretrained.config);
    let mut vs = nn::VarStore::new(device);
    let model = match mesh {
        Some(mesh) => {
            let model = deferred(|| config.build(&vs.root()));
            let tensor_parallel = match args.plan {
                Planner::Written => plans::tensor_parallel(config, mesh.size("tp")? as i64),
                Planner::Auto => {
                    let tokens = Tensor::f_zeros([1, args.seq], (Kind::Int64, device))?;
                    Plan::auto("tp", &vs, mesh, || planning::loss(args, &*model, &tokens, &tokens).unwrap())?
                }
            };
            planning::with_others(args, config, tensor_parallel).iter().try_for_each(|it| it.apply(&mut vs, mesh))?;
            model
        }
        None => config.build(&vs.root()),
    };
    let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), args.lr)?;
    let first = match &args.resume {
        Some(folder) => resume(folder, &mut vs, &mut optimizer)?,
        None => {
            let weights = Weights::open(job.pretrained.weights()?.0)?;
            weights.load_renamed(&mut vs, |name| stored_name(name, |name| weights.contains(name)))?;
            0
        }
    };

    if prints {
        job.pretrained.warn_of_ignored_keys();
    }
    let mut progress = report::Progress::new(args, first, prints)?;
    let mut timeline = None;
    for step in first..args.steps {
        let mut train = || train(job, &*model, &mut optimizer, mesh, step);
        let loss = if args.trace.is_some() && step + 1 == args.steps {
            let (loss, trace) = trace(train);
            timeline = Some(trace);
            loss
        } else {
            train()
        };
        progress.step(step, loss?)?;
    }
    progress.finish();

    if let Some(folder) = &args.save {
        checkpoint::save(folder, &vs, Some(&optimizer), first.max(args.steps))?;
    }
    drop(optimizer);
    if let Some(folder) = &args.export {
        checkpoint::Export::new(&vs).rename(by_expert).write(folder)?;
        if let Some(settings) = job.settings.as_ref().filter(|_| prints) {
            settings.copy_to(folder, "float32").with_context(|| format!("cannot export to {}", folder.display()))?;
        }
    }
    if let Some(path) = args.trace.as_ref().filter(|_| prints) {
        let timeline = timeline.context("--trace: no step was left to run")?;
        timeline.save_timeline(path)?;
        eprintln!("{timeline}");
    }
    report::sample(job, prints, |tokens| Ok(model.last_logits(&tokens.to_device(device)).full_tensor()?))
}

/// Returns the checkpoint's step. It refuses a checkpoint of a larger model, of which a save would keep only a part.
fn resume(folder: &Path, vs: &mut nn::VarStore, optimizer: &mut AdamW) -> Result<u64> {
    #[derive(serde::Deserialize)]
    struct Index {
        updates: BTreeMap<String, u64>,
    }
    let step = checkpoint::load(folder, vs, Some(optimizer))?;
    let Index { updates } = serde_json::from_str(&text::read(&folder.join("checkpoint.json"))?)?;
    let variables = vs.variables();
    match updates.keys().find(|name| !variables.contains_key(*name)) {
        Some(name) => bail!("{} holds {name:?}, which this model lacks; give the same --model", folder.display()),
        None => Ok(step),
    }
}

/// Takes one step and returns its loss. Without stages, the host waits for a GPU only once, to read that.
fn train(job: &Job, model: &dyn Model, optimizer: &mut AdamW, mesh: Option<&Mesh>, step: u64) -> Result<f64> {
    // Sharded while it is on the CPU, where the ranks can compare it. Each then uploads only its rows.
    let feed = |tokens: &Tensor| -> Result<Tensor> {
        let shard = |mesh: &Mesh| mesh.shard(&mesh.shard_batch(tokens, "dp")?, "cp", 1);
        let tokens = mesh.map_or(Ok(tokens.shallow_clone()), shard)?;
        Ok(tokens.f_to_device_(model.head().device(), Kind::Int64, true, false)?)
    };
    let batches = Vec::from_iter(job.micro_batches(step));
    let loss = |index: usize| -> Result<Tensor> {
        let (inputs, targets, share) = &batches[index];
        Ok(planning::loss(&job.args, model, &feed(inputs)?, &feed(targets)?)? * *share)
    };
    let total = match mesh.filter(|_| job.args.pp > 1) {
        Some(mesh) => {
            let losses = mesh.pipeline("pp", batches.len(), |index| loss(index).unwrap())?;
            Tensor::from(losses.iter().sum::<f64>()).f_to_device(mesh.device())?
        }
        None => (0..batches.len()).try_fold(Tensor::from(0.0), |total, index| {
            let loss = loss(index)?;
            loss.f_backward()?;
            anyhow::Ok(total.f_add(&loss.detach().full_tensor()?)?)
        })?,
    };
    let norm = optimizer.clip_and_step(1.0)?;
    optimizer.zero_grad();
    let both = Vec::<f64>::try_from(Tensor::f_stack(&[total, norm], 0)?)?;
    ensure!(both[1].is_finite(), "the gradients of step {step} are not finite; lower --lr");
    Ok(both[0])
}
