//! Forward and backward of eight experts, of which each token chooses two: on two ranks, beside one rank with plain tensors.
//!
//! `-- --footprint` times nothing and prints how resident memory grows over a thousand steps whose counts all differ.

mod support;

use anyhow::Result;
use support::{Wanted, lazily};
use tch::{Device, Kind, Tensor, kind::FLOAT_CPU, nn};
use tch_dtensor::{Mesh, Placement, Plan, World, launch, mixture_of_experts};

const EXPERTS: i64 = 8;
const CHOICES: i64 = 2;
/// The steps in which caches and allocators fill, and the further steps over which growth is measured.
const STEPS: [usize; 2] = [200, 1000];

/// A pass with new choices each time, through experts that are twice as wide inside.
fn passes(tokens: i64, width: i64, mesh: Option<&Mesh>) -> Result<impl FnMut() + use<>> {
    let (mut vs, mesh) = (nn::VarStore::new(Device::Cpu), mesh.cloned());
    let stack = |(name, outputs, inputs)| vs.root().randn(name, &[EXPERTS, outputs, inputs], 0.0, 0.02);
    let mut stacks = [("gate", 2 * width, width), ("up", 2 * width, width), ("down", width, 2 * width)].map(stack);
    mesh.iter().try_for_each(|mesh| Plan::new("all").place("*", Placement::Shard(0)).apply(&mut vs, mesh))?;
    let shard =
        move |all: Tensor| mesh.as_ref().map_or(all.shallow_clone(), |mesh| mesh.shard_batch(&all, "all").unwrap());
    let (rows, mut rng) =
        (shard(Tensor::ones([tokens, width], FLOAT_CPU)).set_requires_grad(true), fastrand::Rng::with_seed(0));
    Ok(move || {
        let scores =
            Tensor::from_slice(&Vec::from_iter((0..tokens * EXPERTS).map(|_| rng.f32()))).view([tokens, EXPERTS]);
        let (gates, chosen) = shard(scores).set_requires_grad(true).topk(CHOICES, 1, true, true);
        let expert = |rows: &Tensor, weights: &[Tensor]| {
            let project = |x: &Tensor, index: usize| x.linear(&weights[index], None::<Tensor>);
            project(&(project(rows, 0).silu() * project(rows, 1)), 2)
        };
        stacks.iter_mut().for_each(Tensor::zero_grad);
        mixture_of_experts(&rows, &chosen, &gates, &stacks.each_ref(), expert).unwrap().sum(Kind::Float).backward();
    })
}

fn leak(world: &World) -> Result<()> {
    tch::set_num_threads(1);
    let mut pass = passes(1024, 256, Some(&world.mesh(&[("all", 2)])?))?;
    let [settled, last] = STEPS.map(|steps| {
        (0..steps).for_each(|_| pass());
        support::resident_bytes(world)
    });
    let (bytes, growth) = settled.and_then(|settled| Ok((settled, last? as i64 - settled as i64)))?;
    if world.rank() == 0 {
        println!("{}", serde_json::json!({"name": "experts/leak", "bytes": bytes, "growth": growth}));
    }
    Ok(())
}

fn main() -> Result<()> {
    match support::footprint_wanted(&["experts/leak"], |it| it)? {
        Wanted::One(_) => return Ok(launch(2, |world| leak(&world))?),
        Wanted::Done => return Ok(()),
        Wanted::Times => {}
    }
    support::run(2, |world, bench| {
        let mesh = world.mesh(&[("all", 2)])?;
        let [shared, mut alone] = [Some(&mesh), None].map(|mesh| lazily(move || passes(4096, 512, mesh).unwrap()));
        bench.time_beside::<11>("experts/pass", shared, || (world.rank() == 0).then(&mut alone).unwrap_or_default());
        Ok(())
    })
}
