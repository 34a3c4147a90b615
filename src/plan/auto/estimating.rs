//! Simulates a training step on one rank of each pipeline stage, and joins their costs.
//!
//! A pipeline is simulated until it is full, and then for one more micro-batch. The remaining micro-batches count as
//! multiples of that last one. Interleaved stages have a longer period, and are simulated to the end.

use std::time::Duration;

use super::estimate::{Estimate, Traffic};
use super::hardware::{Cost, Hardware};
use super::rank::{Passes, Rank};
use super::setup::Setup;
use super::simulation::{ranks_of, simulate_rank};
use super::workload::Workload;
use crate::CollectiveKind::AllGather;
use crate::ffi::Meter;
use crate::{Collective, Error, Result};

const OP: &str = "estimate";

/// One stage's part of a step.
struct Stage {
    /// Without a time.
    estimate: Estimate,
    /// The forward and the backward pass of an average micro-batch.
    pass: Cost,
    update: Cost,
    chunks: usize,
}

impl Workload<'_> {
    /// What a step takes with this setup, on the workload's [device](Self::device). An op whose shapes depend on values is an
    /// error that names it. Experts are taken to be evenly loaded.
    pub fn estimate(&self, setup: &Setup) -> Result<Estimate> {
        self.estimate_on(&self.hardware(ranks_of(OP, setup.axes.iter().map(|&(_, size)| size))?), setup)
    }

    pub(super) fn estimate_on(&self, hardware: &Hardware, setup: &Setup) -> Result<Estimate> {
        let (axes, samples, count) = (setup.named_sizes(), self.samples(OP)?, setup.micro_batches);
        if !(1..=samples).contains(&count) {
            return Err(Error::invalid(OP, format!("a batch of {samples} cannot be split into {count} micro-batches")));
        }
        // Simulate one rank of each pipeline stage. Along every other axis the first rank has the largest shards.
        let from_stages = Vec::from_iter(axes.iter().skip_while(|(name, _)| *name != "pp").map(|&(_, size)| size));
        let (&stages, later) = from_stages.split_first().unwrap_or((&1, &[]));
        let is_interleaved = setup.plans.iter().any(|it| it.axis == "pp" && it.stage_count() > stages) && stages > 1;
        // As `tensor_split` does: 3, 2 and 2 for 7 samples.
        let sizes = Vec::from_iter((0..count).map(|index| (samples + count - 1 - index) / count));
        let of_stage = |stage: usize| {
            simulate_rank(OP, &axes, stage * later.iter().product::<usize>(), |mesh, meter| {
                // Once the pipeline is full, each further micro-batch of one size repeats the last.
                let repeats = samples.is_multiple_of(count) && !is_interleaved;
                let run = if repeats { count.min(stages - stage + 2) } else { count };
                let rank = Rank::new(self, setup, hardware, (mesh, meter))?;
                Stage::of(rank, meter, &sizes[..run], count, hardware)
            })
        };
        let of_half = |first: usize| (first..stages).step_by(2).map(of_stage).collect::<Result<Vec<_>>>();
        let (even, odd) = std::thread::scope(|scope| {
            let odd = scope.spawn(|| of_half(1));
            (of_half(0), odd.join().expect("a simulation catches its panics"))
        });
        let stages = Vec::from_iter(even?.into_iter().chain(odd?));
        Ok(Estimate {
            is_unrecorded: is_interleaved && stages[0].chunks == 1,
            ..joined(&stages, &axes, count, hardware)
        })
    }
}

impl Stage {
    /// Measures micro-batches of these `sizes`, and extends that to `count` of them.
    fn of(mut rank: Rank, meter: &Meter, sizes: &[usize], count: usize, hardware: &Hardware) -> Result<Self> {
        // A warm-up step makes the optimizer's state, and lets FSDP learn its prefetch order. It has each size of
        // micro-batch, since the first call with new shapes may run probes, which would count as work.
        let mut distinct = sizes.to_vec();
        distinct.dedup();
        rank.passes(&distinct)?;
        rank.update()?;
        let Passes { cost, collectives, last_round: (round, repeated), activations, turns, chunks, .. } =
            rank.passes(sizes)?;
        let gradients = rank.gradients()?;
        let (update, of_update) = rank.update()?;

        let (mut traffic, run) = (Vec::<Traffic>::new(), sizes.len());
        for (index, Collective { kind, op, axis, bytes, .. }) in collectives.iter().chain(&of_update).enumerate() {
            let times = if repeated.contains(&index) { 1 + count - run } else { 1 };
            // A pipeline ends by sharing a few numbers for each micro-batch.
            let bytes = if (*kind, &**op) == (AllGather, "pipeline") { bytes / run * count } else { *bytes };
            let known = traffic.iter().position(|it| it.axis == *axis).unwrap_or_else(|| {
                traffic.push(Traffic { axis: axis.clone(), collectives: 0, bytes: 0 });
                traffic.len() - 1
            });
            traffic[known].collectives += times;
            traffic[known].bytes += times * bytes;
        }
        let (weights, optimizer, peak, usage) = (rank.weights()?, rank.moments()?, rank.peak()?, meter.usage());
        let estimate = Estimate {
            weights,
            gradients,
            optimizer,
            activations,
            peak,
            traffic,
            time: Duration::ZERO,
            turns,
            is_on_gpus: hardware.is_gpu,
            has_experts: usage.has_experts,
            is_unrecorded: false,
            simulated_calls: usage.work.calls,
        };
        Ok(Self { estimate, pass: (cost + round * (count - run) as f64) * (1.0 / count as f64), update, chunks })
    }
}

fn joined(stages: &[Stage], axes: &[(&str, usize)], count: usize, hardware: &Hardware) -> Estimate {
    let estimates = || stages.iter().map(|it| &it.estimate);
    let busiest = |axis: &str| {
        estimates().flat_map(|it| &it.traffic).filter(|it| it.axis == axis).max_by_key(|it| (it.bytes, it.collectives))
    };
    let turns = estimates().find_map(|it| it.turns);
    let seconds = |stage: &Stage| hardware.seconds(stage.pass);
    let (all, slowest) = (stages.iter().map(seconds).sum(), stages.iter().map(seconds).fold(0.0, f64::max));
    let update = stages.iter().map(|it| hardware.seconds(it.update)).fold(0.0, f64::max);
    Estimate {
        traffic: axes.iter().map(|&(name, _)| name).chain(["world"]).filter_map(busiest).cloned().collect(),
        time: Duration::from_secs_f64(
            pipeline_seconds(all, slowest, count, stages[0].chunks, turns.is_some()) + update,
        ),
        turns,
        simulated_calls: estimates().map(|it| it.simulated_calls).sum(),
        ..estimates().max_by_key(|it| it.peak).expect("a mesh has a stage").clone()
    }
}

/// The time of `count` micro-batches, if one takes `all` seconds on all ranks together and `slowest` on the slowest.
///
/// The first goes through all ranks, and the slowest sets the pace of the others. With ranks of 2 and 3 seconds, four
/// micro-batches take 2 + 4 x 3 seconds, and 4 x 5 if the stages take turns. Two interleaved `chunks` halve the wait of 2 seconds.
pub(super) fn pipeline_seconds(all: f64, slowest: f64, count: usize, chunks: usize, takes_turns: bool) -> f64 {
    let (count, chunks) = (count as f64, chunks as f64);
    // With fewer micro-batches than ranks, the slowest rank waits between its chunks.
    let of_few = all + (count - 1.0) * slowest / chunks;
    if takes_turns { count * all } else { of_few.max((all - slowest) / chunks + count * slowest) }
}
