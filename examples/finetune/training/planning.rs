//! The mesh and the plans that the flags ask for or leave to the planner, and what they would cost.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use tch::{Device, Kind, Reduction, Tensor, nn};
use tch_dtensor::{Constraints, Plan, Setup, Workload, World};

use super::args::{Args, Hardware};
use super::dpo::Reference;
use super::job::Job;
use super::loss;
use crate::data::batch::padded;
use crate::data::rows::are_pairs;
use crate::models::model::Model;
use crate::models::pretrained::Pretrained;
use crate::models::{Packing, plans};

/// The run's setup. Where the planner has chosen it, the job's flags and batches now follow it.
pub fn setup(job: &mut Job, world: &World) -> Result<Setup> {
    let Job { args, pretrained, inputs, .. } = job;
    let workload = workload(args, pretrained, inputs.has_pairs);
    // The planner knows the costs of training, which say nothing of a run that only generates.
    if !args.is_planned() || args.only_generates() {
        return of_flags(args, pretrained, &workload, world.size());
    }
    let setup = workload.choose(world, &constraints(args))?;
    drop(workload);
    if world.rank() == 0 && !args.json {
        eprintln!("{setup}");
    }
    for (axis, size) in &setup.axes {
        match &**axis {
            "pp" => args.pp = u16::try_from(*size)?,
            "dp" => args.dp = u16::try_from(*size)?,
            "cp" => args.cp = u16::try_from(*size)?,
            _ => {}
        }
    }
    args.accumulate = setup.micro_batches as i64;
    for data in inputs.training.iter_mut().chain(&mut inputs.held_out) {
        let sizes = data.sizes_mut();
        (sizes.micro_batches, sizes.unit) = (setup.micro_batches, args.cp.into());
    }
    Ok(setup)
}

/// Prints the setup and its estimate.
pub fn estimate(args: &Args, pretrained: &Pretrained, ranks: usize) -> Result<()> {
    let workload = workload(args, pretrained, are_pairs(&args.data)?);
    let (setup, estimate) = if args.is_planned() {
        workload.recommend_with(ranks, &constraints(args))?
    } else {
        let setup = of_flags(args, pretrained, &workload, ranks)?;
        let estimate = workload.estimate(&setup)?;
        (setup, estimate)
    };
    println!("{setup}\n\nComputed, not measured:\n\n{estimate}");
    Ok(())
}

/// A step on full sequences. With pairs, each holds two rows of `--seq` tokens.
fn workload<'a>(args: &'a Args, pretrained: &'a Pretrained, has_pairs: bool) -> Workload<'a> {
    let (has_rows, rows) = (!args.data.is_empty(), if has_pairs { 2 } else { 1 });
    let length = if has_rows { padded(rows * args.seq as usize) as i64 } else { args.seq };
    let shape = [args.batch, length];
    let batch = [(&shape[..], Kind::Int64); 2];
    let build = |root: &nn::Path| pretrained.build(root, args.precision.kind());
    let loss = move |model: &dyn Model, batch: &[Tensor]| {
        let packing = has_rows.then(|| Packing::new(&vec![vec![args.seq; rows]; batch[0].size()[0] as usize], length));
        let of_tokens =
            |reduction| loss::of_all_tokens(args, model, [&batch[0], &batch[1]], packing.as_ref(), reduction);
        // DPO needs each token's loss, for which backward computes the logits again.
        if has_pairs { Ok(of_tokens(Reduction::None)?.f_mean(None)?) } else { of_tokens(Reduction::Mean) }
    };
    let workload = if has_pairs {
        Workload::with_reference(&batch, move |root, second_root| {
            let model = Rc::new(RefCell::new(build(root)));
            let reference = RefCell::new(Reference::unloaded(pretrained, &mut **model.borrow_mut(), second_root));
            let shared = model.clone();
            (
                move |batch: &[Tensor]| loss(&**model.borrow(), batch),
                move |batch: &[Tensor]| reference.borrow_mut().run(&mut **shared.borrow_mut(), |it| loss(it, batch)),
            )
        })
    } else {
        Workload::new(&batch, move |root| {
            let model = build(root);
            move |batch: &[Tensor]| loss(&*model, batch)
        })
    };
    let device = if args.device == Hardware::Cuda { Device::Cuda(0) } else { Device::Cpu };
    workload.optimizer(|vs| args.build_optimizer(vs)).saves_in_background(args.save_every.is_some()).device(device)
}

/// The flags that were given.
fn constraints(args: &Args) -> Constraints {
    let mut fixed = Constraints::new();
    for (axis, ranks) in [("pp", args.pp), ("dp", args.dp), ("cp", args.cp)] {
        if args.is_given(axis) {
            fixed = fixed.axis(axis, ranks.into());
        }
    }
    if args.is_given("accumulate") {
        fixed = fixed.micro_batches(args.accumulate as usize);
    }
    if args.fsdp {
        fixed = fixed.fsdp(true);
    }
    if args.ep {
        fixed = fixed.expert_parallel(true);
    }
    if args.recompute {
        fixed = fixed.recompute(true);
    }
    if let Some(gib) = args.memory {
        fixed = fixed.memory((gib * f64::from(1 << 30)) as usize);
    }
    fixed
}

/// What the flags and their defaults say. The ranks that they leave are tensor-parallel.
fn of_flags(args: &Args, pretrained: &Pretrained, workload: &Workload, ranks: usize) -> Result<Setup> {
    let (config, [pp, dp, cp]) = (&pretrained.config, [args.pp, args.dp, args.cp].map(usize::from));
    let tp = ranks / pp / dp / cp;
    let plans = [
        Some(if args.is_planned() { workload.plan("tp", tp)? } else { plans::tensor_parallel(config, tp as i64) }),
        args.fsdp.then(|| Plan::new("dp").fully_shard("*")),
        (args.fsdp && cp > 1).then(|| Plan::new("cp").fully_shard("*")),
        args.ep.then(plans::expert_parallel),
        (pp > 1).then(|| workload.stages("pp", pp * usize::from(args.interleave))).transpose()?,
        args.recompute.then(|| plans::recomputed(config)),
    ];
    let axes = [("pp", pp), ("dp", dp), ("cp", cp), ("tp", tp)];
    Ok(Setup::new(&axes, plans.into_iter().flatten()).micro_batches(args.accumulate as usize))
}
