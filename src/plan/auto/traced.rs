//! Traces a step, and writes the layouts that suit it as a plan.

use std::collections::{BTreeMap, BTreeSet};

use globset::{Glob, escape};
use tch::Tensor;
use tch::nn::VarStore;

use super::search::layouts;
use crate::graph::{Graph, trace_step};
use crate::plan::layers::layers_of;
use crate::variable::Variable;
use crate::{Mesh, Placement, Plan, Result, dispatch};

impl Plan {
    /// Finds a tensor-parallel plan along `axis` for the step whose forward pass is `loss`.
    ///
    /// It calls `loss` once, and every tensor that is computed from the variables is then fake: it has a shape but no
    /// values. So nothing is drawn or written, and a [`deferred`](crate::deferred) model stays deferred. Every rank gets
    /// the same plan. An op whose shapes depend on values is an error that names the op. Print the plan to get it as Rust.
    ///
    /// The call computes and communicates only if `loss` reads a number. That number is real: the calls before it run on
    /// the CPU, on whole copies of their operands. It is an error if the number follows from a deferred variable.
    ///
    /// ```
    /// use tch::{Device, Tensor, kind::FLOAT_CPU, nn};
    /// use tch_dtensor::Plan;
    ///
    /// tch_dtensor::simulate(2, |world| {
    ///     let (mesh, mut vs) = (world.mesh(&[("tp", 2)])?, nn::VarStore::new(Device::Cpu));
    ///     let (up, down) = (vs.root().ones("up", &[8, 32]), vs.root().ones("down", &[32, 8]));
    ///     let plan = Plan::auto("tp", &vs, &mesh, || Tensor::ones([4, 8], FLOAT_CPU).mm(&up).relu().mm(&down).sin().sum(None))?;
    ///     assert!(plan.to_string().contains(r#".place("up", Placement::Shard(1))"#));
    ///     Ok(plan.apply(&mut vs, &mesh)?)
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn auto(axis: &str, vs: &VarStore, mesh: &Mesh, loss: impl FnOnce() -> Tensor) -> Result<Self> {
        let ranks = mesh.size(axis)?;
        TracedStep::of("Plan::auto", vs, loss)?.plan(axis, ranks)
    }
}

/// A step, with what a plan must know of its variables.
pub(super) struct TracedStep {
    op: &'static str,
    pub graph: Graph,
    /// Each variable's names. A tied variable has several.
    pub names: Vec<Vec<String>>,
    /// The name of each variable's layer.
    pub layers: Vec<String>,
    trains: Vec<bool>,
}

impl TracedStep {
    pub(super) fn of(op: &'static str, vs: &VarStore, loss: impl FnOnce() -> Tensor) -> Result<Self> {
        dispatch::install_fake_mode()?;
        let variables = Variable::all(&vs.variables_);
        let graph = trace_step(op, &Vec::from_iter(variables.iter().map(|it| &it.tensor)), loss)?;
        // Frozen weights get gradients too, since the search reads their layouts off their gradients.
        let is_weight = |it: &Variable, is_written: bool| it.group.is_some() || it.tensor.dim() == 2 && !is_written;
        let trains = variables
            .iter()
            .zip(&graph.written)
            .map(|(it, &is_written)| it.tensor.is_floating_point() && is_weight(it, is_written))
            .collect();
        Ok(Self {
            op,
            graph,
            layers: layers_of(&variables),
            names: variables.into_iter().map(|it| it.names).collect(),
            trains,
        })
    }

    pub(super) fn plan(&self, axis: &str, ranks: usize) -> Result<Plan> {
        let mut plan = Plan::new(axis);
        if ranks == 1 {
            return Ok(plan);
        }
        let layouts = layouts(self.op, &self.graph, &self.trains, (axis, ranks))?;
        let placements = Vec::from_iter(self.names.iter().zip(layouts).map(|(names, it)| (names, it.placements()[0])));
        let mut is_uniform = BTreeMap::new();
        let mut written = BTreeSet::new();
        for &(names, placement) in placements.iter().filter(|(_, it)| *it != Placement::Replicate) {
            // Use one wildcard entry for all layers, if all the variables that it matches have the same placement.
            let wide = for_any_number(&names[0]);
            let is_alike = *is_uniform.entry(wide.clone()).or_insert_with(|| {
                let glob = Glob::new(&wide).expect("the name is escaped").compile_matcher();
                let mut matched = placements.iter().filter(|(names, _)| names.iter().any(|it| glob.is_match(it)));
                matched.all(|(_, other)| *other == placement)
            });
            let glob = if is_alike { wide } else { exactly(&names[0]) };
            if written.insert(glob.clone()) {
                plan = match placement {
                    Placement::Blocks { dim, outer: 1, extent } => {
                        plan.place(&glob, Placement::Shard(dim)).heads(extent)
                    }
                    Placement::Blocks { dim, outer, extent } => {
                        plan.place(&glob, Placement::Shard(dim)).heads(extent).fused(outer)
                    }
                    other => plan.place(&glob, other),
                };
            }
        }
        Ok(plan)
    }
}

fn is_number(part: &str) -> bool {
    part.parse::<u64>().is_ok()
}

/// The glob that matches just this name, also as one of several in braces.
pub(super) fn exactly(name: &str) -> String {
    escape(name).replace('\\', r"\\").replace(',', r"\,")
}

/// `layers.*.up` for `layers.3.up`.
pub(super) fn for_any_number(name: &str) -> String {
    Vec::from_iter(name.split('.').map(|part| if is_number(part) { "*".into() } else { exactly(part) })).join(".")
}
