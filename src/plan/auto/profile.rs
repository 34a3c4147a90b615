//! Predicts the time and the memory of many candidates from one simulation, to say which are worth an estimate.
//!
//! A pass costs a fixed part, as for reading the weights, and a part for each sample. Two sizes of micro-batch tell them apart.
//! Whatever a prediction does not know it leaves out, so it errs towards too little.

use std::ops::{Add, Mul, Sub};

use super::constraints::Candidate;
use super::estimating::pipeline_seconds;
use super::hardware::{Cost, Hardware};
use super::rank::Rank;
use super::setup::Setup;
use super::simulation::simulate_rank;
use super::workload::Workload;
use crate::CollectiveKind::AllGather;
use crate::Result;
use crate::ffi::Work;

/// Recomputation adds at least this share to a pass.
const RECOMPUTED: f64 = 0.1;
/// A rank goes through the calls of the other stages too, which takes this share of their dispatch.
const SKIPPED_CALL: f64 = 0.5;

/// The costs of a step on the axes `"cp"` and `"tp"` alone.
pub(super) struct Profile {
    cp: usize,
    recomputes: bool,
    /// Of a micro-batch that adds to gradients which are there.
    pass: BySamples<Cost>,
    /// The bytes that such a micro-batch saves for backward, and that it adds at most.
    activations: BySamples<f64>,
    added: BySamples<f64>,
    /// Without its collectives.
    update: Cost,
    weights: f64,
    gradients: f64,
    /// With a background save's copy, which replicas share alike.
    moments: f64,
    /// The bytes that FSDP would gather, which under autocast are those of the casts.
    gathered: f64,
}

/// What a prediction must know of a step besides its profile.
pub(super) struct Facts {
    pub samples: usize,
    /// The experts' share of the variables.
    pub experts: f64,
    /// By the number of stages, the slowest one's share of a pass.
    pub slowest_stage: Vec<f64>,
    pub takes_turns: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Prediction {
    pub seconds: f64,
    pub bytes: f64,
}

/// A quantity for `few` samples and for twice as many.
struct BySamples<T> {
    few: f64,
    values: [T; 2],
}

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<f64, Output = T>> BySamples<T> {
    fn at(&self, samples: f64) -> T {
        self.values[0] + (self.values[1] - self.values[0]) * (samples / self.few - 1.0)
    }
}

impl Profile {
    /// `setup` is that of `base`, which has neither stages nor data parallelism.
    pub(super) fn of(
        op: &str,
        workload: &Workload,
        hardware: &Hardware,
        base: Candidate,
        setup: &Setup,
    ) -> Result<Self> {
        let few = workload.samples(op)?.min(2);
        simulate_rank(op, &setup.named_sizes(), 0, |mesh, meter| {
            let mut rank = Rank::new(workload, setup, hardware, (mesh, meter))?;
            // This makes the gradients, and runs the probes that new shapes need.
            rank.passes(&[few, 2 * few])?;
            let both = [rank.passes(&[few])?, rank.passes(&[2 * few])?];
            let (both, few, gradients) = (both.each_ref(), few as f64, rank.gradients()? as f64);
            let update = Cost { waits: 0.0, ..rank.update()?.0 };
            let (weights, moments) = (rank.weights()? as f64, (rank.moments()? + rank.being_saved()?) as f64);
            let is_narrow = meter.usage().work.narrow_multiplications > 0.0;
            Ok(Self {
                cp: base.sizes[2],
                recomputes: base.recomputes,
                pass: BySamples { few, values: both.map(|it| it.cost) },
                activations: BySamples { few, values: both.map(|it| it.activations as f64) },
                added: BySamples { few, values: both.map(|it| it.added as f64) },
                update,
                weights,
                gradients,
                moments,
                gathered: if is_narrow { weights / 2.0 } else { weights },
            })
        })
    }

    /// For a candidate with this profile's tensor parallelism. It may have context parallelism or recomputation that the profile
    /// lacks; both then count as ideal.
    pub(super) fn predict(&self, candidate: &Candidate, facts: &Facts, hardware: &Hardware) -> Prediction {
        let Candidate { sizes: [pp, dp, cp, tp], is_fsdp, is_expert_parallel, recomputes, micro_batches } = *candidate;
        let (stages, count, replicas) = (pp as f64, micro_batches as f64, dp * cp);
        let more_cp = (cp / self.cp) as f64;
        // A rank's samples in the smallest micro-batch, and in an average one: 2 and 7/3, if 7 are split in three.
        let fewest = (facts.samples / micro_batches).div_ceil(dp) as f64 / more_cp;
        let samples = fewest.max(facts.samples as f64 / count / dp as f64 / more_cp);
        let recomputes_more = recomputes && !self.recomputes;
        // The shares of the variables that replicas have in common, and that a rank computes with.
        let common = if is_expert_parallel { 1.0 - facts.experts } else { 1.0 };
        let used = common + (1.0 - common) / dp as f64;
        let held = if is_fsdp { 1.0 / replicas as f64 } else { used };

        let of_bytes = |bytes: f64| hardware.cost_of(Work { bytes, ..Work::default() });
        let among_replicas = |bytes: f64| hardware.collective(AllGather, common * bytes, replicas, replicas * tp);
        // Adding to a gradient reads two and writes one, which the first micro-batch need not do.
        let accumulation = of_bytes(3.0 * self.gradients);
        let of_weights = of_bytes(2.0 * self.weights + self.gradients) + accumulation;
        let mut pass = self.pass.at(samples) - of_weights * (1.0 - used) - accumulation * (used / count);
        // The smaller micro-batch may have taken a few more calls, and that is no trend.
        pass.dispatch = pass.dispatch.max(self.pass.values[1].dispatch);
        if recomputes_more {
            pass = pass * (1.0 + RECOMPUTED);
        }
        pass.dispatch *= 1.0 + SKIPPED_CALL * (stages - 1.0);
        let mut update = self.update * (1.0 / stages);
        update.kernels /= dp as f64 * more_cp;
        if is_fsdp {
            pass.prefetches += among_replicas(2.0 * self.gathered + self.gradients);
        } else {
            update.waits += among_replicas(2.0 * self.gradients / stages);
        }
        let pass = hardware.seconds(pass);
        let passes = pipeline_seconds(pass, pass * facts.slowest_stage[pp], micro_batches, 1, facts.takes_turns);

        let [activations, added] =
            [&self.activations, &self.added].map(|it| if recomputes_more { 0.0 } else { it.at(fewest) * used });
        // The first stage holds its share of as many micro-batches as there are stages.
        let of_passes = (activations * count.min(stages) / stages).max(added / stages);
        let gradients = held * self.gradients / stages;
        // One micro-batch frees its activations as it makes the gradients.
        let changing = if micro_batches == 1 { of_passes.max(gradients) } else { of_passes + gradients };
        let lasting = (held * self.weights + self.moments / dp as f64 / more_cp) / stages;
        Prediction { seconds: passes + hardware.seconds(update), bytes: lasting + changing }
    }
}
