//! Chooses a setup: estimates the candidates in the order of their predicted times, until none is left that could beat the best
//! one that fits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::constraints::{AXES, Candidate, Constraints, Extents};
use super::estimate::{Estimate, in_units};
use super::hardware::Hardware;
use super::layers::Layers;
use super::memory;
use super::profile::{Facts, Prediction, Profile};
use super::rank::Rank;
use super::setup::Setup;
use super::simulation::{ranks_of, simulate_rank};
use super::traced::TracedStep;
use super::workload::Workload;
use crate::error::without_cpp_stack;
use crate::graph::EXPERTS;
use crate::plan::balance::balanced_runs;
use crate::{Error, Plan, Result, World};

/// After so many simulated calls, which take some seconds, the search settles for the first setup that fits. Counting calls and not
/// seconds keeps the result the same on any machine.
const BUDGET: f64 = 1e6;
/// What a simulation costs besides its calls.
const CALLS_TO_START: f64 = 1e4;
/// A candidate is still estimated if its predicted time or memory, times this, would do.
const BENEFIT_OF_DOUBT: f64 = 0.95;
/// A collective of no more bytes carries a loss, a count or a range of indices.
const FEW_BYTES: usize = 32;

impl Workload<'_> {
    /// The setup that is likely to be the fastest on the ranks of `world`, among those that fit their memory. Every rank must call
    /// it, and all get the same setup.
    ///
    /// It chooses all that the `constraints` leave open: the sizes of the axes `"pp"`, `"dp"`, `"cp"` and `"tp"`, their plans, FSDP,
    /// expert parallelism, recomputation and the micro-batches. By default tensors may fill four fifths of a rank's GPU, or of its
    /// share of the host's or cgroup's memory. If nothing fits, the error says by how much.
    ///
    /// ```
    /// use tch::{Kind, Tensor, kind::FLOAT_CPU, nn};
    /// use tch_dtensor::{Constraints, Workload, simulate};
    ///
    /// let model = |root: &nn::Path| {
    ///     let [up, down] = [("up", 8, 32), ("down", 32, 8)].map(|(name, from, to)| root.ones(name, &[from, to]));
    ///     move |batch: &[Tensor]| batch[0].mm(&up).relu().mm(&down).mean(None)
    /// };
    /// simulate(2, |world| {
    ///     let setup = Workload::new(&[(&[64, 8], Kind::Float)], model).choose(&world, &Constraints::new())?;
    ///     let mut vs = nn::VarStore::new(world.device());
    ///     let loss = model(&vs.root());
    ///     let mesh = setup.apply(&mut vs, &world)?;
    ///     assert_eq!(f64::try_from(loss(&[mesh.shard_batch(&Tensor::ones([64, 8], FLOAT_CPU), "dp")?]))?, 256.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn choose(&self, world: &World, constraints: &Constraints) -> Result<Setup> {
        const OP: &str = "choose";
        let (limit, traced) = (memory::limit_of(world)?, self.traced(OP)?);
        let mut search = Search::new(self, &traced, Hardware::of(world))?;
        // Hosts may differ in their CPUs and cores, and so in their prices. One rank therefore decides for all.
        let own = (world.rank() == 0).then(|| {
            let found = search.best(world.size(), constraints, constraints.memory.unwrap_or(limit));
            found.map(|(choice, _)| choice).map_err(|error| error.to_string())
        });
        let first = world.group().exchange(own)?.swap_remove(0).expect("rank 0 has searched");
        search.setup_of(first.map_err(Error::Job)?)
    }

    /// What [`choose`](Self::choose) would find for this many ranks on the workload's [device](Self::device), with its estimate.
    /// Only the `constraints` limit the memory.
    pub fn recommend_with(&self, ranks: usize, constraints: &Constraints) -> Result<(Setup, Estimate)> {
        const OP: &str = "recommend";
        let (ranks, traced) = (ranks_of(OP, [ranks])?, self.traced(OP)?);
        let mut search = Search::new(self, &traced, self.hardware(ranks))?;
        let (choice, estimate) = search.best(ranks, constraints, constraints.memory.unwrap_or(usize::MAX))?;
        Ok((search.setup_of(choice)?, estimate))
    }

    /// [`recommend_with`](Self::recommend_with) for ranks that can each hold this many `bytes`.
    pub fn recommend(&self, ranks: usize, bytes: usize) -> Result<(Setup, Estimate)> {
        self.recommend_with(ranks, &Constraints::new().memory(bytes))
    }
}

/// All that another rank needs to make the same setup.
#[derive(Serialize, Deserialize)]
struct Choice {
    candidate: Candidate,
    layer_seconds: Vec<u64>,
    skipped: Vec<String>,
}

/// The context parallelism, the tensor parallelism and the recomputation of a profile.
type ProfileKey = (usize, usize, bool);

struct Search<'a, 'model> {
    workload: &'a Workload<'model>,
    traced: &'a TracedStep,
    layers: Layers<'a>,
    hardware: Hardware,
    facts: Facts,
    /// Each layer's time, if a candidate has stages.
    layer_seconds: Vec<f64>,
    /// By the number of tensor-parallel ranks.
    plans: BTreeMap<usize, Plan>,
    profiles: BTreeMap<ProfileKey, Profile>,
    skipped: Vec<String>,
    /// Of the [`BUDGET`].
    spent: f64,
}

impl<'a, 'model> Search<'a, 'model> {
    fn new(workload: &'a Workload<'model>, traced: &'a TracedStep, hardware: Hardware) -> Result<Self> {
        let (layers, variables) = (Layers::of(traced), &traced.graph.variables);
        let experts: f64 = traced.graph.stacks().flatten().map(|it| variables[it].bytes()).sum();
        let facts = Facts {
            samples: workload.samples(traced.op)?,
            experts: (experts / variables.iter().map(|it| it.bytes()).sum::<f64>()).min(1.0),
            slowest_stage: vec![1.0; 2],
            takes_turns: false,
        };
        let (layer_seconds, plans, profiles, skipped) = Default::default();
        Ok(Self { workload, traced, layers, hardware, facts, layer_seconds, plans, profiles, skipped, spent: 0.0 })
    }

    fn best(&mut self, ranks: usize, constraints: &Constraints, limit: usize) -> Result<(Choice, Estimate)> {
        let mut open = self.candidates(ranks, constraints)?;
        let (mut best, mut leanest) = (None::<(Candidate, Estimate)>, None::<(Candidate, usize)>);
        // The greatest ratio of an estimated peak to the predicted one, among those that did not fit.
        let mut worst_error = 1.0;
        while best.is_none() || self.spent < BUDGET {
            let margin = if self.spent < BUDGET { BENEFIT_OF_DOUBT } else { worst_error };
            let fitting = self.least(&mut open, |it| (it.bytes * margin <= limit as f64).then_some(it.seconds));
            let (candidate, prediction) = match (fitting, &best) {
                (Some((_, it)), Some((_, best))) if it.seconds * BENEFIT_OF_DOUBT >= best.time.as_secs_f64() => break,
                (Some(next), _) => next,
                (None, Some(_)) => break,
                // Nothing seems to fit. That may be wrong, and the error is to say by how much.
                (None, None) => {
                    let Some((candidate, it)) = self.least(&mut open, |it| Some(it.bytes)) else { break };
                    if it.bytes > limit as f64 && leanest.is_some_and(|(_, peak)| it.bytes * margin >= peak as f64) {
                        break;
                    }
                    (candidate, it)
                }
            };
            open.retain(|it| *it != candidate);
            let Some(estimate) = self.estimate(candidate) else { continue };
            if estimate.peak > limit {
                worst_error = f64::max(worst_error, estimate.peak as f64 / prediction.bytes);
                if leanest.is_none_or(|(_, peak)| estimate.peak < peak) {
                    leanest = Some((candidate, estimate.peak));
                }
                continue;
            }
            open.retain(|it| !it.is_slower_than(&candidate));
            if best.as_ref().is_none_or(|(other, its)| other.is_slower_than(&candidate) || estimate.time < its.time) {
                best = Some((candidate, estimate));
            }
        }
        let Some((candidate, estimate)) = best else { return Err(self.failure(limit, leanest)) };
        let layer_seconds = self.layer_seconds.iter().map(|it| it.to_bits()).collect();
        Ok((Choice { candidate, layer_seconds, skipped: self.skipped.clone() }, estimate))
    }

    /// The candidates that are worth a prediction. Also measures the layers, if one has stages.
    fn candidates(&mut self, ranks: usize, constraints: &Constraints) -> Result<Vec<Candidate>> {
        let (samples, layers, has_experts) = (self.facts.samples, self.layers.len(), self.facts.experts > 0.0);
        let (positions, can_recompute) = (self.workload.positions(), !self.layers.numbered().is_empty());
        let extents = Extents { samples, positions, layers, has_experts, can_recompute };
        let mut all = constraints.candidates(self.traced.op, ranks, &extents)?;
        if constraints.micro_batches.is_none()
            && all.iter().any(|it| it.micro_batches > 1)
            && let Some(reason) = self.why_batch_is_whole()
        {
            self.skipped.push(format!("micro-batches: they would change the result, because {reason}"));
            all.retain(|it| it.micro_batches == 1);
        }
        // Where the samples can be split as evenly, splitting their positions only adds collectives.
        let is_needless = |it: &Candidate| {
            let [_, dp, cp, _] = it.sizes;
            cp > 1 && samples.is_multiple_of(it.micro_batches * dp * cp) && all.contains(&it.without_cp())
        };
        let mut all = Vec::from_iter(all.iter().copied().filter(|it| !is_needless(it)));
        let most_stages = all.iter().map(|it| it.sizes[0]).max().unwrap_or(1);
        if most_stages > 1 {
            let measured = self.measure_layers(ranks, most_stages);
            if self.or_skipped(format_args!("pipelines"), measured).is_none() {
                all.retain(|it| it.sizes[0] == 1);
            }
        }
        Ok(all)
    }

    fn measure_layers(&mut self, ranks: usize, most_stages: usize) -> Result<()> {
        let traced = self.workload.traced_micro_batch(self.traced.op, ranks)?;
        self.layer_seconds = Layers::of(&traced).seconds(&self.hardware)?;
        let total: f64 = self.layer_seconds.iter().sum();
        let slowest = |stages| balanced_runs(&self.layer_seconds, stages).map_or(1.0, |(_, most)| most / total);
        self.facts.slowest_stage = (0..=most_stages).map(slowest).collect();
        Ok(())
    }

    /// Why the samples of a batch must meet in one pass, as they must for batch norm or a contrastive loss. Two data-parallel
    /// ranks then exchange more than a loss in forward.
    fn why_batch_is_whole(&self) -> Option<String> {
        let (setup, op) = (Setup::new(&[("dp", 2)], []), self.traced.op);
        let collectives = simulate_rank(op, &setup.named_sizes(), 0, |mesh, meter| {
            Rank::new(self.workload, &setup, &self.hardware, (mesh, meter))?.forward(self.facts.samples.min(4))
        });
        match collectives {
            Ok(all) => {
                let mixing = all.iter().find(|it| it.bytes > FEW_BYTES && it.op != EXPERTS)?;
                Some(format!("{} combines the samples of a batch", mixing.op))
            }
            Err(error) => Some(format!("the step fails on a part of its batch ({})", reason_of(&error))),
        }
    }

    /// The open candidate whose prediction has the least `key`. A candidate that leads gets a profile of its own first, which may
    /// put it behind another.
    fn least(
        &mut self,
        open: &mut Vec<Candidate>,
        key: impl Fn(Prediction) -> Option<f64>,
    ) -> Option<(Candidate, Prediction)> {
        let own_key = |it: &Candidate| (it.sizes[2], it.sizes[3], it.recomputes);
        loop {
            let profile = |it: &Candidate| {
                let (cp, tp, _) = own_key(it);
                [own_key(it), (cp, tp, false), (1, tp, false)].iter().find_map(|key| self.profiles.get(key))
            };
            let lacking = match open.iter().find(|it| profile(it).is_none()) {
                Some(unknown) => own_key(unknown),
                None => {
                    let predicted = open.iter().filter_map(|it| {
                        let prediction = profile(it)?.predict(it, &self.facts, &self.hardware);
                        Some((key(prediction)?, *it, prediction))
                    });
                    let (_, candidate, prediction) = predicted.min_by(|a, b| a.0.total_cmp(&b.0))?;
                    if self.profiles.contains_key(&own_key(&candidate)) {
                        return Some((candidate, prediction));
                    }
                    own_key(&candidate)
                }
            };
            if !self.add_profile(lacking) {
                open.retain(|it| own_key(it) != lacking);
            }
        }
    }

    /// False if the simulation fails.
    fn add_profile(&mut self, key @ (cp, tp, recomputes): ProfileKey) -> bool {
        let sizes = [1, 1, cp, tp];
        let base = Candidate { sizes, is_fsdp: false, is_expert_parallel: false, recomputes, micro_batches: 1 };
        let profile =
            self.setup(base).and_then(|setup| Profile::of(self.traced.op, self.workload, &self.hardware, base, &setup));
        let Some(profile) = self.or_skipped(format_args!("all that extends {base}"), profile) else { return false };
        self.profiles.insert(key, profile);
        true
    }

    /// `None` if the simulation fails.
    fn estimate(&mut self, candidate: Candidate) -> Option<Estimate> {
        let estimate = self.setup(candidate).and_then(|setup| self.workload.estimate_on(&self.hardware, &setup));
        self.spent += CALLS_TO_START;
        let estimate = self.or_skipped(format_args!("{candidate}"), estimate)?;
        self.spent += estimate.simulated_calls;
        self.facts.takes_turns |= estimate.turns.is_some();
        Some(estimate)
    }

    fn or_skipped<T>(&mut self, what: std::fmt::Arguments, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.skipped.push(format!("{what}: {}", reason_of(&error)))).ok()
    }

    fn setup_of(&mut self, Choice { candidate, layer_seconds, skipped }: Choice) -> Result<Setup> {
        self.layer_seconds = layer_seconds.into_iter().map(f64::from_bits).collect();
        Ok(Setup { skipped, ..self.setup(candidate)? })
    }

    fn setup(&mut self, candidate: Candidate) -> Result<Setup> {
        let Candidate { sizes: sizes @ [pp, dp, cp, tp], is_fsdp, is_expert_parallel, recomputes, micro_batches } =
            candidate;
        if !self.plans.contains_key(&tp) {
            self.plans.insert(tp, self.traced.plan("tp", tp)?);
        }
        let mut first = self.plans[&tp].clone();
        if recomputes {
            first = self.layers.numbered().iter().fold(first, |plan, glob| plan.recompute(glob));
        }
        let mut plans = vec![first];
        for (axis, ranks) in [("dp", dp), ("cp", cp)] {
            if is_fsdp && ranks > 1 {
                plans.push(Plan::new(axis).fully_shard("*"));
            }
        }
        if is_expert_parallel {
            plans.push(self.traced.expert_plan("dp"));
        }
        if pp > 1 {
            plans.push(self.layers.stages("pp", &self.layer_seconds, pp)?);
        }
        Ok(Setup::new(&Vec::from_iter(AXES.into_iter().zip(sizes)), plans).micro_batches(micro_batches))
    }

    /// `leanest` is the candidate with the least estimated peak.
    fn failure(&self, limit: usize, leanest: Option<(Candidate, usize)>) -> Error {
        let skipped = String::from_iter(self.skipped.iter().map(|it| format!("\nSkipped {it}")));
        let Some((candidate, peak)) = leanest else {
            return Error::invalid(self.traced.op, format!("no setup could be estimated.{skipped}"));
        };
        let [limit, least, excess] = [limit, peak, peak - limit].map(in_units);
        let reason = format!(
            "nothing fits in {limit}: the leanest setup, {candidate}, takes {least}, which is {excess} too much"
        );
        Error::refused(self.traced.op, reason + &skipped, "Take more ranks, more memory or smaller samples")
    }
}

/// Every candidate runs through a pipeline, so the reason leaves that out.
fn reason_of(error: &Error) -> String {
    let line = error.first_line();
    without_cpp_stack(line.split_once("failed in a pipeline: ").map_or(&line, |(_, cause)| cause)).into()
}
