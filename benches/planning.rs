//! Runs every setup of some models on two ranks, and prints the time of the chosen one over that of the fastest. It does so once
//! without a limit on memory, and once with a limit halfway between the chosen setup's peak and the least of all.
//!
//! `-- --all` also prints each setup's measured and estimated time, and `-- NAME` runs only the models whose names contain that.

#[path = "../tests/train/planning/shapes.rs"]
mod shapes;

use std::time::Instant;

use anyhow::{Context, Result};
use shapes::{Shape, Size};
use tch::{Device, Tensor, nn};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Constraints, Estimate, Reduce, Setup, World, launch};

/// Few tokens for their weights, and many.
const WIDE: Size = Size { width: 256, layers: 2, samples: 2, side: 5 };
const LONG: Size = Size { width: 96, layers: 2, samples: 4, side: 12 };
/// Data parallelism cannot share these evenly.
const ODD: Size = Size { width: 192, layers: 2, samples: 3, side: 8 };
/// After two steps of each setup, the chosen one and the fastest few run in turns.
const FINALISTS: usize = 4;
const TURNS: usize = 11;

struct Entry {
    name: String,
    setup: Setup,
    estimate: Estimate,
    seconds: f64,
}

/// A step that returns the slower rank's time. The first has been taken.
fn training(world: &World, (shape, size): (Shape, Size), setup: &Setup) -> Result<impl FnMut() -> Result<f64> + use<>> {
    tch::manual_seed(0);
    let mut vs = nn::VarStore::new(Device::Cpu);
    let (loss, batch) = (shape.model(&vs.root(), size), shape.batch(size));
    let (mesh, setup, all) = (setup.apply(&mut vs, world)?, setup.clone(), world.mesh(&[("all", 2)])?);
    let (mut optimizer, world) = (AdamW::new(&vs, nn::AdamW::default(), 1e-5)?, world.clone());
    let mut step = move || {
        world.barrier()?;
        let began = Instant::now();
        shapes::backward(&mesh, setup.micro_batches, &batch, &loss)?;
        drop(optimizer.clip_and_step(1.0)?);
        optimizer.zero_grad();
        let seconds = Tensor::from(began.elapsed().as_secs_f64());
        all.all_reduce(&seconds, "all", Reduce::Max)?;
        Ok(seconds.double_value(&[]))
    };
    step()?;
    Ok(step)
}

/// Each way to fix all parts of a setup but its micro-batches, with its name.
fn all_constraints(shape: Shape) -> Vec<(String, Constraints)> {
    let mut all = Vec::new();
    let options = |is_offered: bool| [false, true].into_iter().filter(move |&is_on| is_offered || !is_on);
    for axis in ["dp", "cp", "tp", "pp"] {
        for is_fsdp in options(["dp", "cp"].contains(&axis)) {
            for has_own_experts in options(axis == "dp" && shape == Shape::Experts) {
                for recomputes in options(true) {
                    let flags = [(is_fsdp, " fsdp"), (has_own_experts, " ep"), (recomputes, " recompute")];
                    let flags = String::from_iter(flags.iter().filter(|it| it.0).map(|it| it.1));
                    let fixed = Constraints::new().axis(axis, 2).fsdp(is_fsdp).expert_parallel(has_own_experts);
                    all.push((format!("{axis}{flags}"), fixed.recompute(recomputes).micro_batches(1)));
                }
            }
        }
    }
    all
}

/// From the fastest to the slowest.
fn run_all(world: &World, model @ (shape, size): (Shape, Size)) -> Result<Vec<Entry>> {
    let (workload, mut entries) = (shape.workload(size).device(Device::Cpu), Vec::new());
    for (name, constraints) in all_constraints(shape) {
        let setup = workload.choose(world, &constraints)?;
        let most = size.samples as usize / if name.starts_with("dp") { 2 } else { 1 };
        for count in 1..=most {
            let (name, setup) = (format!("{name} x{count}"), setup.clone().micro_batches(count));
            let (estimate, mut step) = (workload.estimate(&setup)?, training(world, model, &setup)?);
            let seconds = step()?.min(step()?);
            entries.push(Entry { name, setup, estimate, seconds });
        }
    }
    entries.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(entries)
}

/// Without the comments, which say how it was found.
fn code_of(setup: &Setup) -> String {
    setup.to_string().lines().filter(|line| !line.starts_with("//")).collect()
}

/// The chosen entry, the fastest that fits, and the ratio of their times. A shared machine's speed drifts, so that is the
/// median of the ratios within each turn.
fn compare<'a>(
    world: &World,
    model @ (shape, size): (Shape, Size),
    entries: &'a [Entry],
    limit: usize,
) -> Result<(&'a Entry, &'a Entry, f64)> {
    let setup = shape.workload(size).choose(world, &Constraints::new().memory(limit))?;
    let chosen = entries.iter().find(|it| code_of(&it.setup) == code_of(&setup));
    let chosen = chosen.with_context(|| format!("this setup was not run:\n{setup}"))?;
    let others = entries.iter().filter(|it| it.estimate.peak <= limit && it.name != chosen.name);
    let finalists = Vec::from_iter([chosen].into_iter().chain(others.take(FINALISTS)));
    let mut steps = finalists.iter().map(|it| training(world, model, &it.setup)).collect::<Result<Vec<_>>>()?;
    let mut ratios = vec![Vec::new(); steps.len()];
    for _ in 0..TURNS {
        // The first of two steps fills the caches, which the other setups have used meanwhile.
        let times = steps.iter_mut().map(|step| step().and_then(|_| step())).collect::<Result<Vec<_>>>()?;
        for (ratios, time) in ratios.iter_mut().zip(&times) {
            ratios.push(times[0] / time);
        }
    }
    let medians = ratios.iter_mut().map(|it| *it.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
    let (best, ratio) = finalists.into_iter().zip(medians).max_by(|a, b| a.1.total_cmp(&b.1)).expect("one was chosen");
    Ok((chosen, best, ratio))
}

fn main() -> Result<()> {
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it.starts_with("--"));
    Ok(launch(2, |world| {
        tch::set_num_threads(1);
        let print = |line: String| {
            if world.rank() == 0 {
                println!("{line}");
            }
        };
        for shape in Shape::ALL {
            for (size_name, size) in [("wide", WIDE), ("long", LONG), ("odd", ODD)] {
                let name = format!("{shape:?}/{size_name}");
                if !filters.iter().all(|it| name.contains(it)) {
                    continue;
                }
                let entries = run_all(&world, (shape, size))?;
                for Entry { name, estimate, seconds, .. } in entries.iter().filter(|_| flags.contains(&"--all".into()))
                {
                    let (estimated, mib) = (estimate.time.as_secs_f64(), estimate.peak as f64 / f64::from(1 << 20));
                    print(format!(
                        "  {name:24} {:7.1} ms, estimated {:7.1} ms and {mib:6.1} MiB",
                        1e3 * seconds,
                        1e3 * estimated
                    ));
                }
                let (leanest, mut limit) = (entries.iter().map(|it| it.estimate.peak).min().unwrap_or(0), usize::MAX);
                for memory in ["roomy", "tight"] {
                    let (chosen, best, ratio) = compare(&world, (shape, size), &entries, limit)?;
                    print(format!("{name:24} {memory}  {ratio:.2}  chosen: {:22} fastest: {}", chosen.name, best.name));
                    limit = leanest.midpoint(chosen.estimate.peak);
                }
            }
        }
        Ok(())
    })?)
}
