//! One AdamW step of a tensor-parallel decoder on two processes: forward, loss, backward, update.
//!
//! tch's AdamW is slower than ours because each of its ops makes a pass over each variable.

mod decoder;
mod support;

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use decoder::{MEDIUM, SMALL, Size};
use support::lazily;
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Tensor};
use tch_dtensor::{Mesh, Plan, optim, trace};

const SIZES: [(&str, Size); 2] = [("small", SMALL), ("medium", MEDIUM)];
const RANKS: usize = 2;
const LR: f64 = 1e-3;

/// Builds an optimizer, and returns what it does with a loss.
type Optimizer = fn(&nn::VarStore) -> Box<dyn FnMut(&Tensor)>;

const TCH_ADAMW: Optimizer = |vs| {
    let mut optimizer = nn::AdamW::default().build(vs, LR).unwrap();
    Box::new(move |loss| optimizer.backward_step(loss))
};
const OUR_ADAMW: Optimizer = |vs| {
    let mut optimizer = optim::AdamW::new(vs, nn::AdamW::default(), LR).unwrap();
    Box::new(move |loss| optimizer.backward_step(loss).unwrap())
};

/// A training step, sharded if there is a mesh. The first, which makes the optimizer's state, has been taken.
fn training(size: Size, optimizer: Optimizer, mesh: Option<&Mesh>) -> impl FnMut() + use<> {
    tch::manual_seed(0);
    let mut vs = nn::VarStore::new(Device::Cpu);
    let model = size.model(&vs.root());
    if let Some(mesh) = mesh {
        decoder::plan().apply(&mut vs, mesh).unwrap();
    }
    let (mut update, tokens, target) = (optimizer(&vs), size.tokens(), size.tokens());
    let mut step = move || update(&decoder::loss(&model, &tokens, &target));
    let ((), first) = trace(&mut step);
    assert!(first.fallbacks().is_empty(), "{first}");
    step
}

fn main() -> Result<()> {
    support::run(RANKS, |world, bench| {
        let mesh = world.mesh(&[("tp", RANKS)])?;
        for (label, size) in SIZES {
            for (name, optimizer) in [("tch_adamw", TCH_ADAMW), ("our_adamw", OUR_ADAMW)] {
                bench.time_slow(&format!("step/{label}/{name}"), lazily(|| training(size, optimizer, Some(&mesh))));
            }
        }
        Ok(())
    })?;

    // This process only started the ranks: it has made no DTensor, so its libtorch is as it comes.
    tch::set_num_threads(RANKS as i32);
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut group = criterion.benchmark_group("step");
    for (label, size) in SIZES {
        let mut step = lazily(|| training(size, TCH_ADAMW, None));
        group.sampling_mode(SamplingMode::Flat).bench_function(format!("{label}/plain"), |it| it.iter(&mut step));
    }
    Ok(())
}
