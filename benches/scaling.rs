//! Resident memory over ten thousand training steps on two processes, as a JSON line per optimizer.
//!
//! The learning rate changes at every step and the sequence length goes round, as in real training.

mod decoder;

use anyhow::{Context, Result};
use decoder::TINY;
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Tensor};
use tch_dtensor::{Plan, Reduce, World, launch, optim};

const STEPS: i64 = 10_000;
/// Caches and allocators have filled by then.
const SETTLED: i64 = 1_000;

fn resident_bytes() -> Result<i64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS in /proc/self/status")?;
    Ok(line.trim_end_matches("kB").trim().parse::<i64>()? * 1024)
}

fn train(world: &World, ours: bool) -> Result<()> {
    tch::set_num_threads(1);
    let mesh = world.mesh(&[("tp", 2)])?;
    let mut vs = nn::VarStore::new(Device::Cpu);
    let model = TINY.model(&vs.root());
    decoder::plan().apply(&mut vs, &mesh)?;
    let mut our_adamw = optim::AdamW::new(&vs, nn::AdamW::default(), 0.0)?;
    let mut tch_adamw = nn::AdamW::default().build(&vs, 0.0)?;
    let mut settled = 0;
    for step in 0..STEPS {
        if step == SETTLED {
            settled = resident_bytes()?;
        }
        let size = decoder::Size { batch: [2, 2 + step % 7], ..TINY };
        let (loss, lr) = (decoder::loss(&model, &size.tokens(), &size.tokens()), 1e-3 / (1.0 + step as f64).sqrt());
        if ours {
            our_adamw.set_lr(lr);
            our_adamw.backward_step(&loss)?;
        } else {
            tch_adamw.set_lr(lr);
            tch_adamw.backward_step(&loss);
        }
    }
    let worst = Tensor::from_slice(&[settled, resident_bytes()? - settled]);
    mesh.all_reduce(&worst, "tp", Reduce::Max)?;
    if world.rank() == 0 {
        let name = if ours { "leak/our_adamw" } else { "leak/tch_adamw" };
        let [bytes, growth] = [0, 1].map(|index| worst.int64_value(&[index]));
        println!("{}", serde_json::json!({ "name": name, "bytes": bytes, "growth": growth }));
    }
    Ok(())
}

fn main() -> Result<()> {
    [false, true].into_iter().try_for_each(|ours| Ok(launch(2, |world| train(&world, ours))?))
}
