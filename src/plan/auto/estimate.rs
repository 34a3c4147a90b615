//! A way to spread a step over ranks, and what it costs.

use std::fmt;

use crate::Plan;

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
}

impl Setup {
    /// A setup with one micro-batch.
    pub fn new(axes: &[(&str, usize)], plans: impl IntoIterator<Item = Plan>) -> Self {
        let axes = axes.iter().map(|&(name, size)| (name.into(), size)).collect();
        Self { axes, plans: plans.into_iter().collect(), micro_batches: 1 }
    }

    /// Splits the batch into this many micro-batches.
    #[must_use]
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "let mesh = world.mesh(&{:?})?;", self.axes)?;
        for plan in &self.plans {
            writeln!(f, "{plan}\n    .apply(&mut vs, &mesh)?;")?;
        }
        write!(f, "let micro_batches = {};", self.micro_batches)
    }
}

/// What a training step costs a rank. It prints as a table.
///
/// Memory is the bytes of tensors on the rank with the highest peak. The parts are at their largest at different
/// moments, and kernels have short-lived results, so the peak is not the sum of the parts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// The rank's shards of the variables.
    pub weights: usize,
    /// The rank's shards of the gradients.
    pub gradients: usize,
    /// The rank's parts of AdamW's two moments, which data-parallel replicas share.
    pub optimizer: usize,
    /// The most that forward passes have saved for backward, including casts and gathered weights.
    pub activations: usize,
    /// The most at any moment.
    pub peak: usize,
    /// One entry for each axis that has collectives, in the mesh's order, and then one for `"world"`.
    pub traffic: Vec<Traffic>,
    pub(super) multiplications: f64,
}

/// A step's collectives along one axis, as a [`trace`](crate::trace) counts them on the stage that moves the most bytes there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The axis's name.
    pub axis: String,
    /// The number of collectives.
    pub collectives: usize,
    /// The sum of their [`bytes`](crate::Collective::bytes).
    pub bytes: usize,
}

impl Traffic {
    pub(super) fn along(axis: &str) -> Self {
        Self { axis: axis.into(), collectives: 0, bytes: 0 }
    }
}

/// `1.50 KiB` for 1536.
pub(super) fn in_units(bytes: usize) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) as usize {
        0 => format!("{bytes} B"),
        power => format!("{:.2} {}iB", bytes as f64 / 1024f64.powi(power as i32), &"KMGT"[power - 1..power]),
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, gradients, optimizer, activations, peak, .. } = *self;
        let names = ["weights", "gradients", "optimizer", "activations", "peak"];
        writeln!(f, "{:<12} {:>12}", "memory", "per rank")?;
        for (name, bytes) in names.into_iter().zip([weights, gradients, optimizer, activations, peak]) {
            writeln!(f, "{name:<12} {:>12}", in_units(bytes))?;
        }
        write!(f, "\n{:<12} {:>12} {:>12}", "axis", "bytes", "collectives")?;
        for Traffic { axis, collectives, bytes } in &self.traffic {
            write!(f, "\n{axis:<12} {:>12} {collectives:>12}", in_units(*bytes))?;
        }
        Ok(())
    }
}
