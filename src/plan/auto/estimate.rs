//! A way to spread a step over ranks, and what it costs.

use std::fmt;

use crate::Plan;

/// A mesh with its plans, for a [`Workload`](crate::Workload). It prints as Rust.
///
/// Three names of axes mean something. `"dp"` shards dim 0 of each micro-batch, `"cp"` shards dim 1, and the micro-batches run
/// through [`Mesh::pipeline`](crate::Mesh::pipeline) along `"pp"`.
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
    /// With the batch in one part.
    pub fn new(axes: &[(&str, usize)], plans: impl IntoIterator<Item = Plan>) -> Self {
        let axes = axes.iter().map(|&(name, size)| (name.into(), size)).collect();
        Self { axes, plans: plans.into_iter().collect(), micro_batches: 1 }
    }

    /// With the batch in this many parts.
    #[must_use]
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "let mesh = world.mesh(&{:?})?;", self.axes)?;
        self.plans.iter().try_for_each(|plan| writeln!(f, "{plan}\n    .apply(&mut vs, &mesh)?;"))?;
        write!(f, "let micro_batches = {};", self.micro_batches)
    }
}

/// What a training step takes of a rank. It prints as a table.
///
/// Memory is the bytes of tensors on the rank with the highest peak. The parts are at their largest at different moments, and
/// kernels have results that soon go, so the peak is not their sum.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// This rank's part of the variables.
    pub weights: usize,
    /// Its part of their gradients.
    pub gradients: usize,
    /// AdamW's two moments.
    pub optimizer: usize,
    /// The most that forward passes have left for backward, with casts and gathered weights.
    pub activations: usize,
    /// The most at any moment.
    pub peak: usize,
    /// For each axis that has any, in the mesh's order, and then for `"world"`.
    pub traffic: Vec<Traffic>,
    pub(super) multiplications: f64,
}

/// A step's collectives along one axis, as a [`trace`](crate::trace) counts them on the stage that moves the most bytes there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The axis's name.
    pub axis: String,
    /// How many there are.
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
        self.traffic
            .iter()
            .try_for_each(|it| write!(f, "\n{:<12} {:>12} {:>12}", it.axis, in_units(it.bytes), it.collectives))
    }
}
