//! What recomputed layers and a sharded sequence keep in memory.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{Plan, World, recompute};

use crate::fsdp::resident;
use crate::job::{Job, Mode};
use crate::trial;

const LAYERS: usize = 6;
/// The hidden states take 3 MiB.
const SHAPE: [i64; 3] = [8, 512, 192];

pub fn trials() -> Vec<Trial> {
    let run = || drop(Job::start(Mode::Launched, "sequences: memory", &[]).succeeds());
    vec![trial("recomputation and a sharded sequence keep less for backward", run)]
}

fn block(path: nn::Path, heads: i64) -> impl Module + use<> {
    let scale = path.ones("scale", &[SHAPE[2]]);
    let [up, down] = ["up", "down"].map(|name| nn::linear(&path / name, SHAPE[2], SHAPE[2], Default::default()));
    nn::func(move |x| {
        let normed = x * (x.square().mean_dim(-1, true, None) + 1).rsqrt() * &scale;
        let q = normed.apply(&up).unflatten(-1, [heads, -1]).transpose(1, 2);
        let mixed =
            Tensor::scaled_dot_product_attention::<Tensor>(&q, &q.sin(), &q.cos(), None, 0.0, true, None, false);
        x + mixed.transpose(1, 2).flatten(2, -1).silu().apply(&down)
    })
}

pub fn run(world: &World) -> Result<()> {
    let (mesh, ranks) = (world.mesh(&[("cp", world.size())])?, world.size() as f64);
    let x = Tensor::ones(SHAPE, (Kind::Float, Device::Cpu));
    // The first DTensor also installs the allocator that gives freed memory back when it is told to.
    let shard = mesh.shard(&x, "cp", 1)?;
    // In hidden states per layer.
    let kept = |x: &Tensor, heads: i64, plan: Option<Plan>, in_scope: bool| -> Result<f64> {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layers = Vec::from_iter((0..LAYERS).map(|index| block(vs.root() / "layers" / index, heads)));
        plan.map_or(Ok(()), |plan| plan.apply(&mut vs, &mesh))?;
        let apply = |x: Tensor, layer| if in_scope { recompute(|| x.apply(layer)) } else { x.apply(layer) };
        let before = resident()?;
        let y = layers.iter().fold(x.shallow_clone(), apply);
        let kept = resident()? - before;
        drop(y);
        Ok(kept / 3.0 / LAYERS as f64)
    };
    // The first pass also fills the kernels' caches.
    let whole = kept(&x, 4, None, false).and_then(|_| kept(&x, 4, None, false))?;
    ensure!(whole > 7.0, "a layer keeps only {whole} hidden states");
    let scope = kept(&x, 4, None, true)?;
    ensure!(scope < 1.4, "in a scope, a plain layer keeps {scope} hidden states");
    // The last layer's region is still open, and keeps its normed input too.
    let planned = kept(&x, 4, Some(Plan::new("cp").recompute("layers.*")), false)?;
    ensure!(planned < 1.6, "by a plan, a layer keeps {planned} hidden states");
    for heads in [4, 3] {
        let sharded = kept(&shard, heads, Some(Plan::new("cp")), false)?;
        ensure!(sharded < 1.3 * whole / ranks, "with {heads} heads, a rank keeps {sharded} hidden states of {whole}");
    }
    Ok(())
}
