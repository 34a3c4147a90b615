//! The optimizers that a run can take.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tch::nn::{self, VarStore};
use tch_dtensor::Result;
use tch_dtensor::optim::{AdamW, Muon, MuonConfig, Optimizer, Sgd};

pub const WEIGHT_DECAY: f64 = 0.01;
/// Each step's gradients are clipped to this norm.
pub const MOST_NORM: f64 = 1.0;
/// Muon is made for hidden layers, and leaves these to AdamW.
const EMBEDDINGS: [&str; 4] = ["transformer.wte.", "transformer.wpe.", "model.embed_tokens.", "lm_head."];

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    #[default]
    Adamw,
    /// With a momentum of 0.9
    Sgd,
    /// Scaled so that AdamW's --lr suits it; embeddings, the head and all but matrices take AdamW
    Muon,
}

pub fn adamw(wd: f64) -> nn::AdamW {
    nn::AdamW { wd, ..Default::default() }
}

pub fn sgd(wd: f64) -> nn::Sgd {
    nn::Sgd { momentum: 0.9, wd, ..Default::default() }
}

impl Method {
    pub fn build(self, vs: &VarStore, lr: f64, wd: f64) -> Result<Box<dyn Optimizer>> {
        Ok(match self {
            Self::Adamw => Box::new(AdamW::new(vs, adamw(wd), lr)?),
            Self::Sgd => Box::new(Sgd::new(vs, sgd(wd), lr)?),
            Self::Muon => {
                let muon = Muon::new(vs, MuonConfig { wd, match_rms_adamw: true, ..Default::default() }, lr)?;
                Box::new(muon.except(|name| EMBEDDINGS.iter().any(|prefix| name.starts_with(prefix))))
            }
        })
    }
}
