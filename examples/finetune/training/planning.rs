//! The mesh and the plans that the flags ask for, and what they would cost.

use anyhow::Result;
use tch::{Kind, Tensor};
use tch_dtensor::{Plan, Setup, Workload};

use super::args::{Args, Planner};
use super::loss;
use crate::models::model::Config;
use crate::models::plans;
use crate::models::pretrained::Pretrained;

pub fn axes(args: &Args, ranks: usize) -> [(&'static str, usize); 4] {
    let [dp, cp, pp] = [args.dp, args.cp, args.pp].map(usize::from);
    [("pp", pp), ("dp", dp), ("cp", cp), ("tp", ranks / pp / dp / cp)]
}

/// The plan along "tp", followed by the others.
pub fn with_others(args: &Args, config: &Config, tensor_parallel: Plan) -> Vec<Plan> {
    let plans = [
        Some(tensor_parallel),
        args.fsdp.then(|| Plan::new("dp").fully_shard("*")),
        (args.fsdp && args.cp > 1).then(|| Plan::new("cp").fully_shard("*")),
        args.ep.then(plans::expert_parallel),
        (args.pp > 1).then(|| plans::stages(config, args.pp.into(), args.seq)),
        args.recompute.then(|| plans::recomputed(config)),
    ];
    plans.into_iter().flatten().collect()
}

/// Prints the setup and its estimate. With `--memory` it chooses that setup too.
pub fn estimate(args: &Args, pretrained: &Pretrained, ranks: usize) -> Result<()> {
    let config = &pretrained.config;
    let tokens = (&[args.batch, args.seq][..], Kind::Int64);
    let workload = Workload::new(&[tokens, tokens], |root| {
        let model = pretrained.build(root, args.precision.kind());
        move |batch: &[Tensor]| loss::of_windows(args, &*model, &batch[0], &batch[1]).unwrap()
    });
    let (setup, estimate) = match args.memory {
        Some(gib) => workload.recommend(ranks, (gib * f64::from(1 << 30)) as usize)?,
        None => {
            let axes @ [.., (_, tp)] = axes(args, ranks);
            let tensor_parallel = match args.plan {
                Planner::Written => plans::tensor_parallel(config, tp as i64),
                Planner::Auto => workload.plan("tp", tp)?,
            };
            let setup =
                Setup::new(&axes, with_others(args, config, tensor_parallel)).micro_batches(args.accumulate as usize);
            let estimate = workload.estimate(&setup)?;
            (setup, estimate)
        }
    };
    println!("{setup}\n\nComputed, not measured:\n\n{estimate}");
    Ok(())
}
