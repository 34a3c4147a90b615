//! The learning rate of each step, as the schedulers of transformers give it.

use std::f64::consts::PI;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Decay {
    /// The rate stays at --lr
    None,
    /// It falls along a line
    Linear,
    /// It falls along half a cosine wave
    Cosine,
}

/// The share of the full rate at `step`. It rises from 0 during `warmup` steps, and a decay would reach 0 at `steps`.
pub fn share(step: u64, warmup: u64, decay: Decay, steps: u64) -> f64 {
    if step < warmup {
        return step as f64 / warmup as f64;
    }
    let progress = (step - warmup) as f64 / steps.saturating_sub(warmup).max(1) as f64;
    match decay {
        Decay::None => 1.0,
        Decay::Linear => 1.0 - progress,
        Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
    }
}
