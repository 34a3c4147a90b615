//! Chooses the cuts of a graph's variables along one axis.
//!
//! A *seed* cuts one matrix. Backward then produces the gradients of neighbouring variables in the layouts that suit
//! that cut, and the seed and those layouts together are a *chain*. Cut an MLP's second matrix by its inputs
//! (row-parallel), and the gradients of the first matrix and of its bias arrive cut by their outputs (column-parallel).
//! Heads and fused parts come out right because the cut has passed through the model's own reshapes and splits.
//!
//! Chains that fail alone may work together. A T5 adds one position bias to the scores of all layers, so each layer's chain cuts
//! the bias by heads, and the other layers then gather it. The search therefore also tries the union of the chains that share a cut.
//!
//! Layers that make the same calls share their placements. A chain is kept if it gathers nothing, the step's scopes
//! allow it, and the shares of memory and of multiplications that it saves outweigh its collectives. Moving as many
//! bytes as the forward pass produces costs as much as half of all the variables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use tch::Tensor;

use super::repeats::shortened;
use super::simulation::simulate_rank;
use crate::ffi::{Geometry, Meter, Work};
use crate::graph::{Graph, TensorMeta};
use crate::layout::{Axes, Cut, Layout, Part};
use crate::tensor::Sharded;
use crate::trace::Label;
use crate::{Error, Mesh, Placement, Result, no_gather, trace};

/// The cost of moving as many bytes as the forward pass produces. Holding all variables costs 1, and so does running
/// all multiplications.
const PRICE_OF_BYTES: f64 = 0.5;
/// A collective's latency, as a share of the bytes of an average result.
const LATENCY: f64 = 0.05;
/// Cuts that save less than this share of the ideal saving in memory are not worth any communication.
const LEAST_SAVING: f64 = 0.25;

/// The cut of each representative variable, by its index; see [`shortened`].
type Cuts = BTreeMap<usize, Cut>;

/// Why a variable has no cut. Of those that its seeds give, the greatest came closest to a plan, and is reported.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    Unread,
    NoMatrix,
    NoWeight,
    GathersGradient,
    /// With the first line of the error.
    Fails(String),
    CostsTooMuch,
    SavesTooLittle,
}

/// Worded to follow "because".
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unread => "the step does not read it, or only through a view that was taken before the step",
            Self::NoMatrix => "it is no matrix and no stack of experts, and no cut of those reaches it",
            Self::NoWeight => "it is no weight, but integers or a buffer that the step writes",
            Self::GathersGradient => "each cut of it makes backward gather a gradient",
            Self::Fails(error) => return write!(f, "a cut of it gathers or fails ({error})"),
            Self::CostsTooMuch => "its collectives would cost more than a cut saves",
            Self::SavesTooLittle => "all cuts together would save too little of the model's memory",
        })
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::Fails(error.first_line().trim_start_matches("Internal torch error: ").into())
    }
}

/// What a search has learnt.
#[derive(Default)]
struct Findings {
    /// The chains that have been tried.
    outcomes: FxHashMap<Cuts, Result<Cost, Reason>>,
    /// By representative, why it has no cut, unless it gets one.
    reasons: BTreeMap<usize, Reason>,
}

/// The cost of a step on the busiest rank.
#[derive(Clone, Copy)]
struct Cost {
    /// The bytes of the variables' shards.
    held: f64,
    multiplications: f64,
    /// The bytes that the collectives move, plus their latency expressed in bytes.
    moved: f64,
}

struct Search<'a> {
    graph: Graph,
    representatives: Vec<usize>,
    is_weight: &'a [bool],
    /// The variables that the shortened graph reads, in their order there.
    read: Vec<usize>,
    /// The sizes that the results' dims have. The numbers of heads are among them.
    sizes: BTreeSet<i64>,
    /// The approximate bytes of all results of the forward pass.
    result_bytes: f64,
    mesh: &'a Mesh,
    meter: &'a Meter,
}

/// Each variable's placement along an axis of this name and size, or why it stays replicated. Those that `is_weight` marks get
/// gradients, even if they are frozen, since the search reads layouts off gradients.
pub(super) fn placements(
    op: &str,
    full: &Graph,
    is_weight: &[bool],
    axis: (&str, usize),
) -> Result<Vec<Result<Placement, Reason>>> {
    let (graph, representatives) = shortened(full);
    let mut seen = BTreeSet::new();
    let shapes = || graph.nodes.iter().flat_map(|it| &it.shapes);
    let read = graph.nodes.iter().flat_map(|it| it.variables()).filter(|&it| seen.insert(it)).collect();
    let result_bytes = shapes().map(|shape| 4.0 * shape.iter().product::<i64>() as f64).sum();
    let sizes = shapes().flatten().copied().filter(|&size| size > 1).collect();
    simulate_rank(op, &[axis], 0, |mesh, meter| {
        let search = Search { graph, representatives, is_weight, read, sizes, result_bytes, mesh, meter };
        let all = || 0..full.variables.len();
        let (mut cuts, mut reasons) = search.best()?;
        let saving = 1.0 - search.held(all(), &cuts) / search.held(all(), &Cuts::new());
        if saving < LEAST_SAVING * (1.0 - 1.0 / axis.1 as f64) {
            reasons.extend(std::mem::take(&mut cuts).into_keys().map(|it| (it, Reason::SavesTooLittle)));
        }
        let outcome = |variable: usize| {
            let representative = search.representatives[variable];
            match search.layout(variable, &cuts).placements()[0] {
                Placement::Replicate => {
                    Err(reasons.get(&representative).cloned().unwrap_or_else(|| search.why_no_seed(representative)))
                }
                placement => Ok(placement),
            }
        };
        Ok(all().map(outcome).collect())
    })
}

impl Search<'_> {
    fn best(&self) -> Result<(Cuts, BTreeMap<usize, Reason>)> {
        let (mut best, mut findings) = (Cuts::new(), Findings::default());
        let (whole, _) = self.step(&best)?;
        let saving = |it: Cost| 2.0 - it.held / whole.held - (1.0 + it.multiplications) / (1.0 + whole.multiplications);
        let price = |it: Cost| PRICE_OF_BYTES * (it.moved - whole.moved) / self.result_bytes;
        let mut gain = 0.0;
        // Try unfused seeds first. A fused matrix needs a seed of its own only if no neighbour's chain has found its
        // parts.
        for parts in [&[1][..], &[2, 3]] {
            let seeds = self.seeds(parts).into_iter().filter(|seed| !seed.keys().any(|it| best.contains_key(it)));
            let mut chains = self.new_chains(seeds, &mut findings);
            chains.retain(|&(_, cost)| saving(cost) > 0.0);
            chains.sort_by(|(_, a), (_, b)| (price(*a) / saving(*a)).total_cmp(&(price(*b) / saving(*b))));
            for (chain, _) in chains {
                let Some(both) = joined(&best, &chain).filter(|it| it.len() > best.len()) else { continue };
                if let Some(cost) = self.cost(&both).ok().filter(|&it| saving(it) - price(it) > gain) {
                    (best, gain) = (both, saving(cost) - price(cost));
                }
            }
        }
        Ok((best, findings.reasons))
    }

    /// The chains of these seeds that gather nothing and have not been tried before, with their costs.
    fn new_chains(
        &self,
        seeds: impl Iterator<Item = Cuts>,
        Findings { outcomes, reasons }: &mut Findings,
    ) -> Vec<(Cuts, Cost)> {
        let mut good = Vec::new();
        let mut outcome_of = |chain: &Cuts| {
            let outcome = outcomes
                .entry(chain.clone())
                .or_insert_with(|| self.cost(chain).inspect(|&cost| good.push((chain.clone(), cost))));
            outcome.clone()
        };
        let mut note = |variables: &Cuts, outcome: Result<Cost, Reason>| {
            let reason = outcome.err().unwrap_or(Reason::CostsTooMuch);
            for &variable in variables.keys() {
                if reasons.get(&variable).is_none_or(|earlier| reason > *earlier) {
                    reasons.insert(variable, reason.clone());
                }
            }
        };
        let mut failed = Vec::new();
        for seed in seeds {
            match self.chain(&seed) {
                Ok(chain) => {
                    let outcome = outcome_of(&chain);
                    failed.extend(outcome.is_err().then_some(chain));
                    note(&seed, outcome);
                }
                Err(error) => note(&seed, Err(error.into())),
            }
        }
        for union in unions(&failed) {
            if let Ok(cost) = outcome_of(&union) {
                note(&union, Ok(cost));
            }
        }
        good
    }

    fn why_no_seed(&self, variable: usize) -> Reason {
        if !self.read.contains(&variable) {
            Reason::Unread
        } else if self.graph.variables[variable].geometry.shape.len() != 2 {
            Reason::NoMatrix
        } else if !self.is_weight[variable] {
            Reason::NoWeight
        } else {
            Reason::CostsTooMuch
        }
    }

    /// The distinct cuts of each matrix, when it is read as each of these numbers of fused parts; and for each layer of
    /// experts, the cuts that split them among the ranks.
    fn seeds(&self, parts: &[i64]) -> Vec<Cuts> {
        let mut seeds = Vec::new();
        let shape_of = |variable: usize| &self.graph.variables[variable].geometry.shape;
        let cut_of = |variable: usize, cut: Cut| self.cut_as(&self.graph.variables[variable], Some(cut)).parts[0].cut();
        for variable in self.read.iter().map(|&it| self.representatives[it]).filter(|&it| self.is_weight[it]) {
            let shape = shape_of(variable);
            let dims = if shape.len() == 2 { 0..2 } else { 0..0 };
            for (dim, outer) in dims.flat_map(|dim| parts.iter().map(move |&outer| (dim, outer))) {
                let extents = [shape[dim] / outer].into_iter().chain(self.sizes.iter().rev().copied());
                let cuts = extents.map(|extent| Cut::new(dim, outer, extent)).filter(|it| it.fits(shape[dim]));
                for cut in cuts.filter_map(|it| cut_of(variable, it)).filter(|it| it.extent > 1) {
                    seeds.push(Cuts::from([(variable, cut)]));
                }
            }
        }
        for stacks in self.graph.stacks() {
            let by_expert = |it: usize| Some((self.representatives[it], cut_of(it, Cut::new(0, 1, shape_of(it)[0]))?));
            seeds.push(stacks.into_iter().filter_map(by_expert).collect());
        }
        let mut seen = FxHashSet::default();
        seeds.retain(|it| seen.insert(it.clone()));
        seeds
    }

    /// The chain that follows from a seed.
    fn chain(&self, seed: &Cuts) -> Result<Cuts> {
        let mut chain = seed.clone();
        for (variable, gradient) in self.step(seed)?.1 {
            if let Some(cut) = gradient.parts[0].cut() {
                chain.entry(self.representatives[variable]).or_insert(cut);
            }
        }
        Ok(chain)
    }

    /// The cost of a step with these cuts, or why they are of no use. No tensor may be gathered, since all ranks would then
    /// compute on all of it.
    fn cost(&self, cuts: &Cuts) -> Result<Cost, Reason> {
        let (cost, gradients) = no_gather(|| self.step(cuts))?;
        let gathers =
            |(variable, it): &(usize, Layout)| it.steps_to(&self.layout(*variable, cuts)).iter().any(|it| it.gathers());
        if gradients.iter().any(gathers) { Err(Reason::GathersGradient) } else { Ok(cost) }
    }

    /// Simulates forward and backward. Also returns the layouts in which the gradients arrive; these variables have no
    /// hook that would redistribute them.
    fn step(&self, cuts: &Cuts) -> Result<(Cost, Vec<(usize, Layout)>)> {
        let Graph { variables: metas, inputs, nodes, .. } = &self.graph;
        let mut variables = Vec::from_iter(metas.iter().map(|_| Tensor::new()));
        for &it in &self.read {
            variables[it] = self.make(&metas[it], &self.layout(it, cuts))?.f_set_requires_grad(self.is_weight[it])?;
        }
        let inputs =
            inputs.iter().map(|input| match input.cuts.iter().find(|(axis, _)| *axis == self.mesh.names()[0]) {
                Some(&(_, cut)) => self.make(&input.meta, &self.cut_as(&input.meta, Some(cut))),
                None => input.meta.make(),
            });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let trained = Vec::from_iter(self.read.iter().copied().filter(|&it| self.is_weight[it]));
        self.meter.usage().work = Work::default();
        let (gradients, record) = trace(|| -> Result<_> {
            let loss = self.graph.replay(&variables, &inputs, |_| Ok(()))?;
            let leaves = Vec::from_iter(trained.iter().map(|&it| &variables[it]));
            Ok(if loss.requires_grad() { Tensor::f_run_backward(&[loss], &leaves, false, false)? } else { Vec::new() })
        });
        let mut arrived = Vec::new();
        let mut moved = Vec::from_iter(record.collectives().iter().map(|it| it.bytes as f64));
        for (variable, gradient) in trained.into_iter().zip(gradients?) {
            let Some(layout) = Sharded::of(&gradient)?.map(|it| it.layout()) else { continue };
            let steps = layout.steps_to(&self.layout(variable, cuts));
            moved.extend(steps.iter().filter(|it| it.communicates()).map(|_| self.held([variable], &Cuts::new())));
            arrived.push((variable, layout));
        }
        let moved = moved.iter().map(|bytes| bytes + LATENCY * self.result_bytes / nodes.len() as f64).sum();
        let multiplications = self.meter.usage().work.multiplications;
        Ok((Cost { held: self.held(self.read.iter().copied(), cuts), multiplications, moved }, arrived))
    }

    fn held(&self, variables: impl IntoIterator<Item = usize>, cuts: &Cuts) -> f64 {
        let bytes = |it: usize| self.layout(it, cuts).largest_shard() as f64 * self.graph.variables[it].itemsize as f64;
        variables.into_iter().map(bytes).sum()
    }

    fn layout(&self, variable: usize, cuts: &Cuts) -> Layout {
        self.cut_as(&self.graph.variables[variable], cuts.get(&self.representatives[variable]).copied())
    }

    fn cut_as(&self, meta: &TensorMeta, cut: Option<Cut>) -> Layout {
        Layout::new(&meta.geometry.shape, self.mesh.sizes(), [cut.map_or(Part::Replicate, Part::Cut)])
    }

    fn make(&self, meta: &TensorMeta, layout: &Layout) -> Result<Tensor> {
        let order = meta.geometry.order();
        let mut local = meta.clone();
        local.geometry = Geometry::dense(&layout.local_shape(self.mesh.coords()), &order);
        Ok(Sharded::new(&local.make()?, self.mesh, layout, &order, Axes::NONE, &Label::unchecked(""))?.into_tensor())
    }
}

/// The cuts of both, unless they cut a variable in two ways.
fn joined(first: &Cuts, second: &Cuts) -> Option<Cuts> {
    let mut both = first.clone();
    second.iter().all(|(&variable, &cut)| *both.entry(variable).or_insert(cut) == cut).then_some(both)
}

/// For each cut that one of the chains has, those chains that have it, joined as far as they agree.
fn unions(chains: &[Cuts]) -> Vec<Cuts> {
    let union = |(variable, cut): (&usize, &Cut)| {
        let sharing = chains.iter().filter(|it| it.get(variable) == Some(cut));
        sharing.fold(Cuts::new(), |union, chain| joined(&union, chain).unwrap_or(union))
    };
    let mut seen = FxHashSet::default();
    chains.iter().flatten().filter(|&it| seen.insert(it)).map(union).collect()
}
