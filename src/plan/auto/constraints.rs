//! The parts of a setup that a caller has fixed, and the candidates that are left.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The axes of a chosen mesh. The last is the likeliest to lie within a host.
pub(super) const AXES: [&str; 4] = ["pp", "dp", "cp", "tp"];
/// The most ranks along each of them that a search tries by itself. Tensor parallelism should stay within a host, and an estimate
/// simulates each stage with more micro-batches than there are stages.
const MOST_RANKS: [usize; 4] = [8, usize::MAX, 8, 8];

/// The parts of a [`Setup`](crate::Setup) that [`Workload::choose`](crate::Workload::choose) is not to choose. By default
/// nothing is fixed.
///
/// ```
/// let constraints = tch_dtensor::Constraints::new().axis("pp", 1).recompute(true).memory(40 << 30);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Constraints {
    axes: Vec<(String, usize)>,
    fsdp: Option<bool>,
    expert_parallel: Option<bool>,
    recompute: Option<bool>,
    pub(super) micro_batches: Option<usize>,
    pub(super) memory: Option<usize>,
}

/// One way to spread a step. Its plans follow from the step.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Candidate {
    /// Along the [`AXES`].
    pub sizes: [usize; 4],
    pub is_fsdp: bool,
    pub is_expert_parallel: bool,
    pub recomputes: bool,
    pub micro_batches: usize,
}

/// What a step offers to split.
pub(super) struct Extents {
    pub samples: usize,
    pub positions: usize,
    pub layers: usize,
    pub has_experts: bool,
    pub can_recompute: bool,
}

impl Constraints {
    /// Fixes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the number of ranks along `"pp"`, `"dp"`, `"cp"` or `"tp"`. With 1, that kind of parallelism is off.
    pub fn axis(mut self, name: &str, ranks: usize) -> Self {
        self.axes.push((name.into(), ranks));
        self
    }

    /// Says whether the variables are fully sharded along `"dp"` and `"cp"`.
    pub fn fsdp(self, is_on: bool) -> Self {
        Self { fsdp: Some(is_on), ..self }
    }

    /// Says whether each rank along `"dp"` has experts of its own.
    pub fn expert_parallel(self, is_on: bool) -> Self {
        Self { expert_parallel: Some(is_on), ..self }
    }

    /// Says whether the numbered layers are recomputed.
    pub fn recompute(self, is_on: bool) -> Self {
        Self { recompute: Some(is_on), ..self }
    }

    /// Fixes the number of micro-batches.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: Some(count), ..self }
    }

    /// Limits a rank's estimated [peak](crate::Estimate::peak), in place of what the devices have.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// All candidates for this many ranks, or an error if there is none.
    pub(super) fn candidates(&self, op: &str, ranks: usize, step: &Extents) -> Result<Vec<Candidate>> {
        let invalid = |problem: String| Err(Error::invalid(op, problem));
        if let Some(count) = self.micro_batches.filter(|count| !(1..=step.samples).contains(count)) {
            return invalid(format!("a batch of {} cannot be split into {count} micro-batches", step.samples));
        }
        if self.expert_parallel == Some(true) && !step.has_experts {
            return invalid("expert parallelism needs a step that calls mixture_of_experts on variables".into());
        }
        if self.recompute == Some(true) && !step.can_recompute {
            return invalid("recomputation needs numbered layers, as in \"blocks.0.weight\"".into());
        }
        let options = |fixed: Option<bool>, has_effect: bool| match fixed {
            Some(is_on) => vec![is_on],
            None if has_effect => vec![false, true],
            None => vec![false],
        };
        let mut candidates = Vec::new();
        for sizes @ [_, dp, cp, _] in self.meshes(op, ranks, step)? {
            for is_expert_parallel in options(self.expert_parallel, step.has_experts && dp > 1) {
                for is_fsdp in options(self.fsdp, dp * cp > 1) {
                    for recomputes in options(self.recompute, step.can_recompute) {
                        for micro_batches in self.counts((step.samples / dp).max(1)) {
                            candidates.push(Candidate {
                                sizes,
                                is_fsdp,
                                is_expert_parallel,
                                recomputes,
                                micro_batches,
                            });
                        }
                    }
                }
            }
        }
        Ok(candidates)
    }

    fn meshes(&self, op: &str, ranks: usize, step: &Extents) -> Result<Vec<[usize; 4]>> {
        let mut fixed = [None; 4];
        for (name, size) in &self.axes {
            let Some(axis) = AXES.iter().position(|it| it == name) else {
                return Err(Error::invalid(op, format!("there is no axis {name:?} among {AXES:?}")));
            };
            fixed[axis] = Some(*size);
        }
        let divisors = |of: usize| (1..=of).filter(move |&it| of.is_multiple_of(it));
        let mut meshes = Vec::new();
        for pp in divisors(ranks).filter(|&it| it <= step.layers) {
            for tp in divisors(ranks / pp) {
                meshes.extend(divisors(ranks / pp / tp).map(|cp| [pp, ranks / pp / tp / cp, cp, tp]));
            }
        }
        meshes.retain(|sizes| sizes.iter().zip(fixed).all(|(&size, fixed)| fixed.is_none_or(|it| it == size)));
        if meshes.is_empty() {
            let (axes, layers) = (&self.axes, step.layers);
            let problem = format!(
                "no mesh of {ranks} ranks has the axes {axes:?} and at most {layers} stages, one for each layer"
            );
            return Err(Error::invalid(op, problem));
        }
        // Each of these wishes gives way if the fixed axes leave no mesh that meets it.
        let mut prefer = |wish: &dyn Fn(&[usize; 4]) -> bool| {
            if meshes.iter().any(wish) {
                meshes.retain(wish);
            }
        };
        prefer(&|&[_, dp, _, _]| dp > 1 || self.expert_parallel != Some(true));
        prefer(&|&[_, dp, cp, _]| dp * cp > 1 || self.fsdp != Some(true));
        prefer(&|sizes| (0..4).all(|axis| fixed[axis].is_some() || sizes[axis] <= MOST_RANKS[axis]));
        prefer(&|&[_, _, cp, _]| cp <= step.positions);
        Ok(meshes)
    }

    /// The numbers of micro-batches worth trying, if each data-parallel rank has this many samples.
    fn counts(&self, samples: usize) -> Vec<usize> {
        let is_tried = |&count: &usize| count <= 8 || samples.is_multiple_of(count) || count.is_power_of_two();
        self.micro_batches.map_or_else(|| (1..=samples).filter(is_tried).collect(), |count| vec![count])
    }
}

impl Candidate {
    /// True if `self` is `other` with some more of what saves memory and costs time. That counts for more than two close estimates.
    pub(super) fn is_slower_than(&self, other: &Self) -> bool {
        let has_stages = self.sizes[0] > 1;
        (self.sizes, self.is_expert_parallel) == (other.sizes, other.is_expert_parallel)
            && self.is_fsdp >= other.is_fsdp
            && self.recomputes >= other.recomputes
            && (self.micro_batches == other.micro_batches || !has_stages && self.micro_batches > other.micro_batches)
    }

    /// The candidate that shards samples where this one shards positions.
    pub(super) fn without_cp(self) -> Self {
        let [pp, dp, cp, tp] = self.sizes;
        Self { sizes: [pp, dp * cp, 1, tp], ..self }
    }
}

/// As in `dp 4 x tp 2 with FSDP, 8 micro-batches`.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = AXES.iter().zip(self.sizes).filter(|&(_, size)| size > 1);
        let axes = Vec::from_iter(axes.map(|(name, size)| format!("{name} {size}")));
        f.write_str(&if axes.is_empty() { "one rank".into() } else { axes.join(" x ") })?;
        let count = format!("{} micro-batches", self.micro_batches);
        let options = [
            (self.is_fsdp, "FSDP"),
            (self.is_expert_parallel, "expert parallelism"),
            (self.recomputes, "recomputation"),
            (self.micro_batches > 1, &count),
        ];
        let options = Vec::from_iter(options.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)));
        if options.is_empty() { Ok(()) } else { write!(f, " with {}", options.join(", ")) }
    }
}
