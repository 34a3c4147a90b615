//! Traces a step, and writes the layouts that suit it as a plan.

use std::collections::{BTreeMap, BTreeSet};

use globset::{Glob, escape};
use tch::Tensor;
use tch::nn::VarStore;

use super::search::placements;
use crate::graph::{Graph, trace_step};
use crate::plan::layers::layers_of;
use crate::variable::Variable;
use crate::{IntoLoss, Mesh, Placement, Plan, Result, dispatch};

/// A plan says why variables stayed replicated if they, with their like in other layers, are this share of the model.
const LARGE: f64 = 0.01;

impl Plan {
    /// Finds a tensor-parallel plan along `axis` for the step whose forward pass is `loss`.
    ///
    /// It calls `loss` once, and every tensor that is computed from the variables is then fake: it has a shape but no
    /// values. So nothing is drawn or written, and a [`deferred`](crate::deferred) model stays deferred. Every rank gets
    /// the same plan. An op whose shapes depend on values is an error that names the op. Print the plan to get it as Rust,
    /// with the reason why each large variable stayed replicated.
    ///
    /// The call computes and communicates only if `loss` reads a number. That number is real: the calls before it run on
    /// the CPU, on whole copies of their operands. It is an error if the number follows from a deferred variable or from
    /// experts.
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
    pub fn auto<L: IntoLoss>(axis: &str, vs: &VarStore, mesh: &Mesh, loss: impl FnOnce() -> L) -> Result<Self> {
        let ranks = mesh.size(axis)?;
        TracedStep::of("Plan::auto", vs, || loss().into_loss())?.plan(axis, ranks)
    }
}

/// A step, with what a plan must know of its variables.
pub(super) struct TracedStep {
    pub op: &'static str,
    pub graph: Graph,
    /// Each variable's names. A tied variable has several.
    pub names: Vec<Vec<String>>,
    /// The name of each variable's layer.
    pub layers: Vec<String>,
    pub requires_grad: Vec<bool>,
    /// Whether each variable is one that a search may cut. Frozen weights are.
    is_weight: Vec<bool>,
}

impl TracedStep {
    pub(super) fn of(op: &'static str, vs: &VarStore, loss: impl FnOnce() -> Result<Tensor>) -> Result<Self> {
        dispatch::install_fake_mode()?;
        let variables = Variable::all(&vs.variables_);
        let graph = trace_step(op, &Vec::from_iter(variables.iter().map(|it| &it.tensor)), loss)?;
        let stacks = BTreeSet::from_iter(graph.stacks().flatten());
        let is_weight = |(index, it): (usize, &Variable)| {
            let is_frozen = (it.tensor.dim() == 2 || stacks.contains(&index)) && !graph.written[index];
            it.tensor.is_floating_point() && (it.group.is_some() || is_frozen)
        };
        let is_weight = variables.iter().enumerate().map(is_weight).collect();
        Ok(Self {
            op,
            graph,
            layers: layers_of(&variables),
            requires_grad: variables.iter().map(|it| it.tensor.requires_grad()).collect(),
            names: variables.iter().map(Variable::paths).collect(),
            is_weight,
        })
    }

    /// The tensor-parallel plan for an axis of this many ranks.
    pub(super) fn plan(&self, axis: &str, ranks: usize) -> Result<Plan> {
        if ranks == 1 {
            return Ok(Plan::new(axis));
        }
        let found = placements(self.op, &self.graph, &self.is_weight, (axis, ranks))?;
        let placements = Vec::from_iter(found.iter().map(|it| *it.as_ref().unwrap_or(&Placement::Replicate)));
        let mut plan = self.written_as_plan(axis, &placements);
        let bytes = |variable: usize| self.graph.variables[variable].bytes();
        let mut replicated = BTreeMap::<_, f64>::new();
        for (variable, (glob, outcome)) in self.globs(&placements).into_iter().zip(&found).enumerate() {
            if let Err(reason) = outcome {
                *replicated.entry((glob, reason)).or_default() += bytes(variable);
            }
        }
        let least = LARGE * (0..found.len()).map(bytes).sum::<f64>();
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for ((glob, reason), _) in replicated.into_iter().filter(|(_, bytes)| *bytes >= least) {
            by_reason.entry(reason).or_default().push(format!("  {glob}"));
        }
        for (reason, globs) in by_reason {
            plan.comments.push(format!("Replicated, because {reason}:"));
            plan.comments.extend(globs);
        }
        Ok(plan)
    }

    /// The plan that gives each rank along `axis` its own experts.
    pub(super) fn expert_plan(&self, axis: &str) -> Plan {
        let mut placements = vec![Placement::Replicate; self.names.len()];
        for stack in self.graph.stacks().flatten() {
            placements[stack] = Placement::Shard(0);
        }
        self.written_as_plan(axis, &placements)
    }

    fn written_as_plan(&self, axis: &str, placements: &[Placement]) -> Plan {
        let (mut plan, mut written) = (Plan::new(axis), BTreeSet::new());
        for (glob, &placement) in self.globs(placements).into_iter().zip(placements) {
            if !written.insert(glob.clone()) {
                continue;
            }
            plan = match placement {
                Placement::Replicate => plan,
                Placement::Blocks { dim, outer: 1, extent } => plan.place(&glob, Placement::Shard(dim)).heads(extent),
                Placement::Blocks { dim, outer, extent } => {
                    plan.place(&glob, Placement::Shard(dim)).heads(extent).fused(outer)
                }
                other => plan.place(&glob, other),
            };
        }
        plan
    }

    /// A glob for each variable. It has wildcards for the layer numbers, if all that it then matches has the same placement.
    fn globs(&self, placements: &[Placement]) -> Vec<String> {
        let all = || self.names.iter().zip(placements);
        let mut is_uniform = BTreeMap::new();
        let glob = |(names, placement): (&Vec<String>, &Placement)| {
            let wide = for_any_number(&names[0]);
            let is_alike = *is_uniform.entry(wide.clone()).or_insert_with(|| {
                let glob = Glob::new(&wide).expect("the name is escaped").compile_matcher();
                all().filter(|(names, _)| names.iter().any(|it| glob.is_match(it))).all(|(_, other)| other == placement)
            });
            if is_alike { wide } else { exactly(&names[0]) }
        };
        all().map(glob).collect()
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
