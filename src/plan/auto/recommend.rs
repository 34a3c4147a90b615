//! Chooses a mesh. Simulates a few samples for each number of tensor-parallel ranks, and scales those costs to rank all
//! other setups.

use std::collections::BTreeSet;

use super::estimate::{Estimate, Setup, in_units};
use super::simulation::ranks_of;
use super::traced::{TracedStep, exactly, for_any_number};
use super::workload::Workload;
use crate::plan::balance::balanced_runs;
use crate::plan::layers::modules_of;
use crate::{Error, Plan, Result};

const OP: &str = "recommend";

// The cost model of a GPU cluster. Only the ratios of these numbers matter.
const RANKS_PER_HOST: usize = 8;
const MULTIPLICATIONS_PER_SECOND: f64 = 2e14;
const BYTES_PER_SECOND_IN_A_HOST: f64 = 2e11;
const BYTES_PER_SECOND_BETWEEN_HOSTS: f64 = 2.5e10;
const SECONDS_PER_COLLECTIVE: f64 = 2e-5;

/// Limits the time of an estimate, which simulates each stage with more micro-batches than there are stages.
const MOST_STAGES: usize = 8;
/// How many of the fastest setups are simulated in full before falling back to the one that takes the least memory.
const TRIES: usize = 3;

/// A setup, with its predicted time and peak memory.
struct Candidate {
    setup: Setup,
    seconds: f64,
    bytes: f64,
}

impl Workload<'_> {
    /// The setup for this many ranks that is likely to be the fastest, among those whose estimated peak is at most `bytes`.
    ///
    /// It chooses the sizes of the axes `"pp"`, `"dp"` and `"tp"`, their plans, the micro-batches, and whether to use
    /// FSDP and activation recomputation. If nothing fits, the error says by how much.
    pub fn recommend(&self, ranks: usize, bytes: usize) -> Result<(Setup, Estimate)> {
        let mut candidates = self.candidates(ranks_of(OP, [ranks])?)?;
        candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        // If a simulation shows more memory than was predicted, the next candidate is likely to be off by as much.
        let (mut error, mut tries) = (0.0, 0);
        for candidate in &candidates {
            if tries < TRIES && candidate.bytes + error <= bytes as f64 {
                let estimate = self.estimate(&candidate.setup)?;
                if estimate.peak <= bytes {
                    return Ok((candidate.setup.clone(), estimate));
                }
                error = estimate.peak as f64 - candidate.bytes;
                tries += 1;
            }
        }
        let Some(Candidate { setup, .. }) = candidates.into_iter().min_by(|a, b| a.bytes.total_cmp(&b.bytes)) else {
            let reason = format!("a batch of {} cannot keep {ranks} ranks busy", self.samples(OP)?);
            return Err(Error::refused(OP, reason, "Take a larger batch, or another number of ranks"));
        };
        let estimate = self.estimate(&setup)?;
        if estimate.peak <= bytes {
            return Ok((setup, estimate));
        }
        let [limit, least, excess] = [bytes, estimate.peak, estimate.peak - bytes].map(in_units);
        let reason = format!(
            "nothing fits in {limit}: the leanest setup, {:?}, takes {least}, which is {excess} too much",
            setup.axes
        );
        Err(Error::refused(OP, reason, "Take more ranks, more memory or smaller samples"))
    }

    fn candidates(&self, ranks: usize) -> Result<Vec<Candidate>> {
        let traced = self.traced(OP)?;
        let samples = self.samples(OP)?;
        let few = samples.min(2);
        let layers = layers(&traced);
        let mut candidates = Vec::new();
        let repeated = layers.iter().filter(|it| it.is_module && it.name.ends_with(|last: char| last.is_ascii_digit()));
        let repeated = BTreeSet::from_iter(repeated.map(|it| for_any_number(&it.name)));
        let sizes = || layers.iter().map(|it| it.elements);
        let largest = sizes().fold(0.0, f64::max) / sizes().sum::<f64>();
        let divisors = |of: usize, most: usize| (1..=most).filter(move |&it| of.is_multiple_of(it));
        for tp in divisors(ranks, RANKS_PER_HOST) {
            let kept = traced.plan("tp", tp)?;
            let recomputed = repeated.iter().fold(kept.clone(), |plan, glob| plan.recompute(glob));
            for plan in [kept].into_iter().chain((!repeated.is_empty()).then_some(recomputed)) {
                let estimate = self.estimate_for(few, &Setup::new(&[("tp", tp)], [plan.clone()]))?;
                let base = Base { estimate, samples: few as f64, layers: layers.len() as f64, largest };
                for pp in divisors(ranks / tp, MOST_STAGES) {
                    let dp = ranks / tp / pp;
                    if dp > samples || !can_balance(&layers, pp) {
                        continue;
                    }
                    let stages = Plan::new("pp")
                        .balanced_stages(&Vec::from_iter(layers.iter().map(|it| (&it.glob, it.multiplications))), pp);
                    // The numbers of micro-batches: from one sample per data-parallel rank in each, down to a single
                    // micro-batch.
                    let counts = std::iter::successors(Some(samples / dp), |count| (*count > 1).then_some(count / 2));
                    for (count, is_fsdp) in
                        counts.flat_map(|count| [(count, false), (count, true)]).filter(|it| dp > 1 || !it.1)
                    {
                        let others =
                            [is_fsdp.then(|| Plan::new("dp").fully_shard("*")), (pp > 1).then(|| stages.clone())];
                        let plans = [plan.clone()].into_iter().chain(others.into_iter().flatten());
                        let setup = Setup::new(&[("pp", pp), ("dp", dp), ("tp", tp)], plans).micro_batches(count);
                        candidates.push(base.scaled(setup, samples, is_fsdp));
                    }
                }
            }
        }
        Ok(candidates)
    }
}

/// The cost of a few samples on the tensor-parallel ranks alone.
struct Base {
    estimate: Estimate,
    samples: f64,
    layers: f64,
    /// The largest layer's share of the variables.
    largest: f64,
}

impl Base {
    fn scaled(&self, setup: Setup, samples: usize, is_fsdp: bool) -> Candidate {
        let Estimate { weights, gradients, optimizer, activations, multiplications, ref traffic, .. } = self.estimate;
        let [pp, dp, tp] = [0, 1, 2].map(|axis| setup.axes[axis].1 as f64);
        let count = setup.micro_batches as f64;
        let scale = (samples as f64 / count / dp).ceil() / self.samples;
        let bytes: f64 = traffic.iter().map(|it| it.bytes as f64).sum();
        let collectives: f64 = traffic.iter().map(|it| it.collectives as f64).sum();
        let pass = scale * (multiplications / MULTIPLICATIONS_PER_SECOND + 2.0 * bytes / BYTES_PER_SECOND_IN_A_HOST)
            + (collectives + self.layers) * SECONDS_PER_COLLECTIVE;
        // An all-reduce moves its bytes twice. FSDP moves the weights in each forward and backward pass, and the
        // gradients in each backward pass.
        let along_dp =
            if is_fsdp { count * (2 * weights + gradients) as f64 } else { 2.0 * gradients as f64 } * (1.0 - 1.0 / dp);
        let link =
            if dp * tp > RANKS_PER_HOST as f64 { BYTES_PER_SECOND_BETWEEN_HOSTS } else { BYTES_PER_SECOND_IN_A_HOST };
        let seconds = (pass * (count + pp - 1.0) + along_dp / link) / pp;
        // The first stage has its share of the activations of as many micro-batches as there are stages. It holds what
        // crosses to the next stage too, which is about as much as one more layer.
        let state = ((weights + gradients) as f64 / if is_fsdp { dp } else { 1.0 } + optimizer as f64 / dp) / pp;
        // A layer's weights are whole while it runs, and so are their casts, and their gradients until those are
        // reduced.
        let transient = self.largest * if is_fsdp { 3.0 } else { 1.5 } * weights as f64;
        Candidate {
            setup,
            seconds,
            bytes: state
                + transient
                + scale * activations as f64 * count.min(pp) * (1.0 / pp + f64::from(pp > 1.0) / self.layers),
        }
    }
}

struct Layer {
    name: String,
    /// True if `name` is a module that holds exactly this layer's variables.
    is_module: bool,
    /// Matches exactly this layer's variables.
    glob: String,
    elements: f64,
    /// The multiplications from this layer's first call until the next layer's.
    multiplications: f64,
}

/// The step's layers, in the order in which they first run.
fn layers(step: &TracedStep) -> Vec<Layer> {
    let mut layers = Vec::<Layer>::new();
    let mut seen = BTreeSet::new();
    for node in &step.graph.nodes {
        for variable in node.variables().filter(|&it| seen.insert(it)) {
            let name = &step.layers[variable];
            let at = layers.iter().rposition(|it| it.name == *name).unwrap_or_else(|| {
                layers.push(Layer::new(name, step));
                layers.len() - 1
            });
            layers[at].elements += step.graph.variables[variable].geometry.elements() as f64;
        }
        if let Some(current) = layers.last_mut() {
            current.multiplications += node.multiplications;
        }
    }
    layers
}

impl Layer {
    fn new(name: &str, TracedStep { names, layers, .. }: &TracedStep) -> Self {
        let variables = || names.iter().map(|names| &names[0]).zip(layers);
        let is_module =
            variables().all(|(variable, layer)| modules_of(variable).any(|it| it == name) == (layer == name));
        let own =
            Vec::from_iter(variables().filter(|(_, layer)| *layer == name).map(|(variable, _)| exactly(variable)));
        // A stage's globs are later put in braces, which makes these comma-separated names alternatives.
        let glob = if is_module { exactly(name) } else { own.join(",") };
        Self { name: name.into(), is_module, glob, elements: 0.0, multiplications: 0.0 }
    }
}

/// True if the layers can be split into this many stages, none of which has twice its share of the work.
fn can_balance(layers: &[Layer], stages: usize) -> bool {
    let costs = Vec::from_iter(layers.iter().map(|it| it.multiplications));
    let share = costs.iter().sum::<f64>() / stages as f64;
    balanced_runs(&costs, stages).is_some_and(|(_, greatest)| stages == 1 || greatest < 2.0 * share)
}
