//! Chooses the cuts of a graph's variables along one axis.
//!
//! A *seed* cuts one matrix. Backward then produces the gradients of neighbouring variables in the layouts that suit
//! that cut, and the seed and those layouts together are a *chain*. Cut an MLP's second matrix by its inputs
//! (row-parallel), and the gradients of the first matrix and of its bias arrive cut by their outputs (column-parallel).
//! Heads and fused parts come out right because the cut has passed through the model's own reshapes and splits.
//!
//! Layers that make the same calls share their placements. A chain is kept if it gathers nothing, the step's scopes
//! allow it, and the shares of memory and of multiplications that it saves outweigh its collectives. Moving as many
//! bytes as the forward pass produces costs as much as half of all the variables.

use std::collections::{BTreeMap, BTreeSet};

use tch::Tensor;

use super::repeats::shortened;
use super::simulation::simulate_rank;
use crate::ffi::{Geometry, Meter};
use crate::graph::{Graph, TensorMeta};
use crate::layout::{Axes, Cut, Layout, Part};
use crate::tensor::Sharded;
use crate::trace::Label;
use crate::{Mesh, Result, no_gather, trace};

/// The cost of moving as many bytes as the forward pass produces. Holding all variables costs 1, and so does running
/// all multiplications.
const PRICE_OF_BYTES: f64 = 0.5;
/// A collective's latency, as a share of the bytes of an average result.
const LATENCY: f64 = 0.05;
/// Cuts that save less than this share of the ideal saving in memory are not worth any communication.
const LEAST_SAVING: f64 = 0.25;

/// The cut of each representative variable, by its index; see [`shortened`].
type Cuts = BTreeMap<usize, Cut>;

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
    trains: &'a [bool],
    /// The variables that the shortened graph reads, in their order there.
    read: Vec<usize>,
    /// The sizes that the results' dims have. The numbers of heads are among them.
    sizes: BTreeSet<i64>,
    /// The approximate bytes of all results of the forward pass.
    result_bytes: f64,
    mesh: &'a Mesh,
    meter: &'a Meter,
}

/// Each variable's layout along an axis of this name and size. `trains` says which can have gradients.
pub(super) fn layouts(op: &str, full: &Graph, trains: &[bool], axis: (&str, usize)) -> Result<Vec<Layout>> {
    let (graph, representatives) = shortened(full);
    let mut seen = BTreeSet::new();
    let shapes = || graph.nodes.iter().flat_map(|it| &it.shapes);
    let read = graph.nodes.iter().flat_map(|it| it.variables()).filter(|&it| seen.insert(it)).collect();
    let result_bytes = shapes().map(|shape| 4.0 * shape.iter().product::<i64>() as f64).sum();
    let sizes = shapes().flatten().copied().filter(|&size| size > 1).collect();
    simulate_rank(op, &[axis], 0, |mesh, meter| {
        let search = Search { graph, representatives, trains, read, sizes, result_bytes, mesh, meter };
        let all = || 0..full.variables.len();
        let mut cuts = search.best()?;
        let saving = 1.0 - search.held(all(), &cuts) / search.held(all(), &Cuts::new());
        if saving < LEAST_SAVING * (1.0 - 1.0 / axis.1 as f64) {
            cuts.clear();
        }
        Ok(all().map(|variable| search.layout(variable, &cuts)).collect())
    })
}

impl Search<'_> {
    fn best(&self) -> Result<Cuts> {
        let mut best = Cuts::new();
        let (whole, _) = self.step(&best)?;
        let saving = |it: Cost| 2.0 - it.held / whole.held - (1.0 + it.multiplications) / (1.0 + whole.multiplications);
        let price = |it: Cost| PRICE_OF_BYTES * (it.moved - whole.moved) / self.result_bytes;
        let mut gain = 0.0;
        let mut tried = Vec::new();
        // Try unfused seeds first. A fused matrix needs a seed of its own only if no neighbour's chain has found its
        // parts.
        for parts in [&[1][..], &[2, 3]] {
            let mut chains = Vec::new();
            for (variable, cut) in self.seeds(parts).into_iter().filter(|(it, _)| !best.contains_key(it)) {
                let Some(chain) = self.chain(variable, cut).filter(|it| !tried.contains(it)) else { continue };
                if let Some(cost) = self.cost(&chain).filter(|&it| saving(it) > 0.0) {
                    chains.push((price(cost) / saving(cost), chain.clone()));
                }
                tried.push(chain);
            }
            chains.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (_, chain) in chains {
                if chain.keys().any(|variable| best.contains_key(variable)) {
                    continue;
                }
                let both: Cuts = best.clone().into_iter().chain(chain).collect();
                if let Some(cost) = self.cost(&both).filter(|&it| saving(it) - price(it) > gain) {
                    (best, gain) = (both, saving(cost) - price(cost));
                }
            }
        }
        Ok(best)
    }

    /// The distinct cuts of each matrix, when it is read as each of these numbers of fused parts.
    fn seeds(&self, parts: &[i64]) -> Vec<(usize, Cut)> {
        let mut seeds = Vec::new();
        for variable in self.read.iter().map(|&it| self.representatives[it]).filter(|&it| self.trains[it]) {
            let shape = &self.graph.variables[variable].geometry.shape;
            let dims = if shape.len() == 2 { 0..2 } else { 0..0 };
            for (dim, outer) in dims.flat_map(|dim| parts.iter().map(move |&outer| (dim, outer))) {
                let extents = [shape[dim] / outer].into_iter().chain(self.sizes.iter().rev().copied());
                for cut in extents.map(|extent| Cut::new(dim, outer, extent)).filter(|it| it.fits(shape[dim])) {
                    let seed = self.layout(variable, &[(variable, cut)].into()).parts[0].cut().map(|it| (variable, it));
                    if let Some(seed) = seed.filter(|it| it.1.extent > 1 && !seeds.contains(it)) {
                        seeds.push(seed);
                    }
                }
            }
        }
        seeds
    }

    /// The chain that follows from one seed, or `None` if the step fails with that seed.
    fn chain(&self, seed: usize, cut: Cut) -> Option<Cuts> {
        let mut chain = Cuts::from([(seed, cut)]);
        for (variable, gradient) in self.step(&chain).ok()?.1 {
            if let Some(cut) = gradient.parts[0].cut() {
                chain.entry(self.representatives[variable]).or_insert(cut);
            }
        }
        Some(chain)
    }

    /// The cost of a step with these cuts. `None` if any tensor is gathered, since all ranks would then compute on all
    /// of it.
    fn cost(&self, cuts: &Cuts) -> Option<Cost> {
        let (cost, gradients) = no_gather(|| self.step(cuts)).ok()?;
        let gathers =
            |(variable, it): &(usize, Layout)| it.steps_to(&self.layout(*variable, cuts)).iter().any(|it| it.gathers());
        (!gradients.iter().any(gathers)).then_some(cost)
    }

    /// Simulates forward and backward. Also returns the layouts in which the gradients arrive; these variables have no
    /// hook that would redistribute them.
    fn step(&self, cuts: &Cuts) -> Result<(Cost, Vec<(usize, Layout)>)> {
        let Graph { variables: metas, inputs, nodes, .. } = &self.graph;
        let mut variables = Vec::from_iter(metas.iter().map(|_| Tensor::new()));
        for &it in &self.read {
            variables[it] = self.make(&metas[it], &self.layout(it, cuts))?.f_set_requires_grad(self.trains[it])?;
        }
        let inputs =
            inputs.iter().map(|input| match input.cuts.iter().find(|(axis, _)| *axis == self.mesh.names()[0]) {
                Some(&(_, cut)) => self.make(&input.meta, &self.cut_as(&input.meta, Some(cut))),
                None => input.meta.make(),
            });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let trained = Vec::from_iter(self.read.iter().copied().filter(|&it| self.trains[it]));
        self.meter.usage().multiplications = 0.0;
        let (gradients, record) = trace(|| -> Result<_> {
            let loss = self.graph.replay(&variables, &inputs)?;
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
        let multiplications = self.meter.usage().multiplications;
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
