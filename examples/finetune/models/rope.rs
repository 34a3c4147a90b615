//! The settings of the rotary position embedding, as transformers 4 and 5 write them.

use anyhow::{Result, bail};

use super::options::Options;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_positions: f64 },
}

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

impl Rope {
    /// `positions` is the model's `max_position_embeddings`.
    pub fn read(options: &mut Options, positions: i64) -> Result<Self> {
        // transformers 4 calls the object `rope_scaling`. Unless that is empty, it replaces all of `rope_parameters`.
        let key = if options.peek("rope_scaling").as_object().is_some_and(|it| !it.is_empty()) {
            options.ignore("rope_parameters");
            "rope_scaling"
        } else {
            options.within("rope_scaling", |_, _| Ok(()))?;
            "rope_parameters"
        };
        options.within(key, |outer, rope| {
            let theta = rope.positive("rope_theta", outer.positive("rope_theta", 10000.0)?)?;
            // Older files call `rope_type` `type`, and some have both.
            let older = rope.take("type", "default".to_owned())?;
            let scaling = match rope.take("rope_type", older)?.as_str() {
                "default" => Scaling::None,
                "linear" => Scaling::Linear { factor: required(rope, "factor")? },
                "llama3" => Scaling::Llama3 {
                    factor: required(rope, "factor")?,
                    low_freq_factor: required(rope, "low_freq_factor")?,
                    high_freq_factor: required(rope, "high_freq_factor")?,
                    original_positions: outer
                        .positive(ORIGINAL_POSITIONS, rope.positive(ORIGINAL_POSITIONS, positions as f64)?)?,
                },
                other => bail!("{key}: the rope_type {other:?} is not implemented, only default, linear and llama3"),
            };
            rope.ignore(ORIGINAL_POSITIONS);
            outer.ignore(ORIGINAL_POSITIONS);
            Ok(Self { theta, scaling })
        })
    }

    /// The angle by which each pair of a head's features turns from one position to the next.
    pub fn frequencies(&self, head_dim: i64) -> Vec<f32> {
        let scale = |frequency: f64| match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions } => {
                let turns = original_positions * frequency / std::f64::consts::TAU;
                let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        };
        let pairs = head_dim / 2;
        (0..pairs).map(|pair| scale(self.theta.powf(-pair as f64 / pairs as f64)) as f32).collect()
    }
}

/// A positive number that has no default.
fn required(rope: &mut Options, key: &str) -> Result<f64> {
    let value = rope.require(key)?;
    rope.positive(key, value)
}
