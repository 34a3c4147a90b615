//! What a step costs with a setup.

use std::fmt;
use std::time::Duration;

/// What a training step costs a rank. It prints as a table.
///
/// Memory is the bytes of tensors on the rank with the highest peak. The parts are at their largest at different
/// moments, and kernels have short-lived results, so the peak is not the sum of the parts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// The rank's shards of the variables, a reference model's included.
    pub weights: usize,
    /// The rank's shards of the gradients.
    pub gradients: usize,
    /// The rank's parts of the optimizer's state, which data-parallel replicas share. Offloaded from a GPU, it counts as 0.
    pub optimizer: usize,
    /// The most that forward passes have saved for backward, including casts and gathered weights.
    pub activations: usize,
    /// The most at any moment.
    pub peak: usize,
    /// One entry for each axis that has collectives, in the mesh's order, and then one for `"world"`.
    pub traffic: Vec<Traffic>,
    /// The time of a step, by a table of prices for the kind of device and link. It serves to compare setups; a real machine may be
    /// several times faster or slower.
    pub time: Duration,
    /// What the step does that makes a pipeline's stages take turns, if anything. They then compute one at a time.
    pub turns: Option<&'static str>,
    pub(super) is_on_gpus: bool,
    pub(super) has_experts: bool,
    /// Whether stages are interleaved, and the step makes a call on them that a pipeline cannot record.
    pub(super) is_unrecorded: bool,
    /// A measure of how long the estimate took.
    pub(super) simulated_calls: f64,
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

/// `1.50 KiB` for 1536.
pub(super) fn in_units(bytes: usize) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) as usize {
        0 => format!("{bytes} B"),
        power => format!("{:.2} {}iB", bytes as f64 / 1024f64.powi(power as i32), &"KMGT"[power - 1..power]),
    }
}

/// `1.6s` for 1.647 seconds. More digits would claim too much.
fn in_two_digits(time: Duration) -> String {
    let unit = 10u128.pow(time.as_nanos().checked_ilog10().unwrap_or(0).saturating_sub(1));
    format!("{:?}", Duration::from_nanos(((time.as_nanos() + unit / 2) / unit * unit) as u64))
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
        let devices = if self.is_on_gpus { "GPUs" } else { "CPUs" };
        write!(f, "\n\n{:<12} {:>12} on {devices}", "step", in_two_digits(self.time))?;
        if self.has_experts {
            write!(f, "\nThe experts are taken to be evenly loaded.")?;
        }
        if self.is_unrecorded {
            write!(
                f,
                "\nInterleaving cannot put off this step's calls, so the time is that of one stage for each rank."
            )?;
        }
        if let Some(cause) = self.turns {
            write!(f, "\nThe stages take turns, because the step {cause}.")?;
        }
        Ok(())
    }
}
