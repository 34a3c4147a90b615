//! A way to spread a step over ranks.

use std::fmt;

use tch::nn::VarStore;

use crate::plan::printing::write_comments;
use crate::{Mesh, Plan, Result, World};

/// A mesh with its plans, for a [`Workload`](crate::Workload). It prints as Rust.
///
/// Three axis names are special. `"dp"` shards dim 0 of each micro-batch, `"cp"` shards dim 1, and the micro-batches
/// run through [`Mesh::pipeline`](crate::Mesh::pipeline) along `"pp"`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// As for [`World::mesh`](crate::World::mesh).
    pub axes: Vec<(String, usize)>,
    /// In the order in which they are applied.
    pub plans: Vec<Plan>,
    /// The number of parts into which the batch is split along dim 0.
    pub micro_batches: usize,
    /// What the search for this setup had to leave out, each with its reason. They print as comments.
    pub skipped: Vec<String>,
}

impl Setup {
    /// A setup with one micro-batch.
    pub fn new(axes: &[(&str, usize)], plans: impl IntoIterator<Item = Plan>) -> Self {
        let axes = axes.iter().map(|&(name, size)| (name.into(), size)).collect();
        Self { axes, plans: plans.into_iter().collect(), micro_batches: 1, skipped: Vec::new() }
    }

    /// Splits the batch into this many micro-batches.
    #[must_use]
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }

    /// Makes the mesh, and applies the plans to `vs`. Every rank must call it.
    pub fn apply(&self, vs: &mut VarStore, world: &World) -> Result<Mesh> {
        let mesh = world.mesh(&self.named_sizes())?;
        if self.plans.is_empty() {
            // An empty plan replicates every variable.
            Plan::new(&mesh.names()[0]).apply(vs, &mesh)?;
        }
        for plan in &self.plans {
            plan.apply(vs, &mesh)?;
        }
        Ok(mesh)
    }

    pub(super) fn named_sizes(&self) -> Vec<(&str, usize)> {
        self.axes.iter().map(|(name, size)| (&**name, *size)).collect()
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_comments(f, &Vec::from_iter(self.skipped.iter().map(|it| format!("Skipped {it}"))))?;
        writeln!(f, "let mesh = world.mesh(&{:?})?;", self.axes)?;
        for plan in &self.plans {
            writeln!(f, "{plan}\n    .apply(&mut vs, &mesh)?;")?;
        }
        write!(f, "let micro_batches = {};", self.micro_batches)
    }
}
