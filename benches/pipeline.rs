//! A training step of eight micro-batches on two stages, beside the same step data-parallel.
//!
//! The bubble of the 1F1B schedule alone makes the pipeline take 9/8 of the time. With four micro-batches, four interleaved stages
//! are timed beside two, and their bubble leaves them 9/10 of the time.
//!
//! `-- --footprint [ID]` times nothing and prints a JSON line per workload instead, with the peak memory that the passes add to the
//! largest rank.

mod decoder;
mod support;

use anyhow::Result;
use decoder::{MEDIUM, Size};
use support::{Wanted, lazily};
use tch::{Device, Tensor, nn};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Mesh, Plan, World, launch, release_memory};

/// With so few classes, the head leaves the stages even.
const MICRO_BATCH: Size = Size { vocab: 1024, batch: [2, 128], ..MEDIUM };
const COUNT: usize = 8;
const FOOTPRINTS: [(&str, usize); 3] = [("pipeline/1", 1), ("pipeline/2", 2), ("pipeline/8", COUNT)];

fn stages() -> Plan {
    Plan::new("all").stages(&["{embed,blocks.0,blocks.1}", "{blocks.2,blocks.3,norm,head}"])
}

fn interleaved() -> Plan {
    Plan::new("all").stages(&["{embed,blocks.0}", "blocks.1", "blocks.2", "{blocks.3,norm,head}"])
}

fn model(mesh: &Mesh, plan: &Plan) -> Result<(nn::Sequential, AdamW)> {
    tch::manual_seed(0);
    let mut vs = nn::VarStore::new(Device::Cpu);
    let model = MICRO_BATCH.model(&vs.root());
    plan.apply(&mut vs, mesh)?;
    Ok((model, AdamW::new(&vs, nn::AdamW::default(), 1e-3)?))
}

fn through_stages(mesh: &Mesh, model: &nn::Sequential, count: usize) {
    mesh.pipeline("all", count, |_| decoder::loss(model, &MICRO_BATCH.tokens(), &MICRO_BATCH.tokens())).unwrap();
}

/// Each rank takes whole micro-batches, so its products are as large as a stage's.
fn data_parallel(mesh: &Mesh, model: &nn::Sequential, count: usize) {
    let tokens = || mesh.shard_batch(&Tensor::cat(&[MICRO_BATCH.tokens(), MICRO_BATCH.tokens()], 0), "all").unwrap();
    (0..count / 2).for_each(|_| decoder::loss(model, &tokens(), &tokens()).backward());
}

/// A step, of which the first has been taken.
fn training(mesh: &Mesh, plan: Plan, count: usize, passes: fn(&Mesh, &nn::Sequential, usize)) -> impl FnMut() + use<> {
    let ((model, mut optimizer), mesh) = (model(mesh, &plan).unwrap(), mesh.clone());
    let mut step = move || {
        optimizer.zero_grad();
        passes(&mesh, &model, count);
        optimizer.step().unwrap();
    };
    step();
    step
}

fn footprint(world: &World, (id, count): (&str, usize)) -> Result<()> {
    tch::set_num_threads(1);
    let mesh = world.mesh(&[("all", 2)])?;
    let (model, _) = model(&mesh, &stages())?;
    // The gradients have their memory from here on.
    through_stages(&mesh, &model, 1);
    release_memory();
    let bytes = support::added_peak(world, || through_stages(&mesh, &model, count))?;
    if world.rank() == 0 {
        println!("{}", serde_json::json!({"name": id, "extra_bytes": bytes}));
    }
    Ok(())
}

fn main() -> Result<()> {
    match support::footprint_wanted(&FOOTPRINTS, |it| it.0)? {
        Wanted::One(&workload) => return Ok(launch(2, |world| footprint(&world, workload))?),
        Wanted::Done => return Ok(()),
        Wanted::Times => {}
    }
    support::run(2, |world, bench| {
        let mesh = world.mesh(&[("all", 2)])?;
        let staged = lazily(|| training(&mesh, stages(), COUNT, through_stages));
        bench.time_beside::<11>(
            "pipeline/step",
            staged,
            lazily(|| training(&mesh, Plan::new("all"), COUNT, data_parallel)),
        );
        let mesh = &mesh;
        let [four, two] = [interleaved, stages].map(|plan| lazily(move || training(mesh, plan(), 4, through_stages)));
        bench.time_beside::<21>("pipeline/interleaved", four, two);
        Ok(())
    })
}
