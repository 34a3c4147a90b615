//! Stochastic gradient descent.

use tch::Tensor;
use tch::nn::{self, VarStore};

use super::batch::Update;
use super::optimizer::{Optimizer, inherent_methods};
use super::state::{State, not_negative};
use crate::ffi::Op;
use crate::{Error, Result};

const NAME: &str = "Sgd";

/// SGD with momentum, with the updates of tch's.
#[derive(Debug)]
pub struct Sgd {
    state: State,
    config: nn::Sgd,
}

impl Sgd {
    /// An optimizer of the trainable variables of `vs`, later ones included.
    pub fn new(vs: &VarStore, config: nn::Sgd, lr: f64) -> Result<Self> {
        not_negative(NAME, "the momentum", config.momentum)?;
        if !config.dampening.is_finite() {
            return Err(Error::invalid(NAME, format!("the dampening must be finite, not {}", config.dampening)));
        }
        if config.nesterov && (config.momentum == 0.0 || config.dampening != 0.0) {
            return Err(Error::invalid(NAME, "nesterov needs a momentum above 0, and no dampening"));
        }
        Ok(Self { state: State::new(NAME, vs, lr, config.wd)?, config })
    }
}

inherent_methods!(Sgd);

impl Optimizer for Sgd {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
        if self.config.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }

    fn update(&self, update: &mut Update) -> Result<()> {
        let nn::Sgd { momentum, dampening, nesterov, .. } = self.config;
        let mut direction = update.gradient.shallow_clone();
        if update.weight_decay != 0.0 {
            direction = plus_multiple(&direction, &update.weight, update.weight_decay)?;
        }
        if let [velocity] = &mut update.buffers[..] {
            let mut term = direction.shallow_clone();
            if dampening != 0.0 {
                // The first gradient is not dampened.
                term = term.f_mul(&update.step.f_masked_fill(&update.step.f_gt(1)?, 1.0 - dampening)?)?;
            }
            let velocity = velocity.f_mul_scalar_(momentum)?.f_add_(&term)?;
            direction = if nesterov { plus_multiple(&direction, &velocity, momentum)? } else { velocity };
        }
        add_multiple(&update.weight, &direction, -update.lr)
    }
}

/// `a + factor * b`, in one pass. tch's `add` takes no factor.
fn plus_multiple(a: &Tensor, b: &Tensor, factor: f64) -> Result<Tensor> {
    Ok(Op::call_named("add.Tensor", [a.into(), b.into(), factor.into()])?[0].to_tensor().unwrap_or_default())
}

/// `a += factor * b`, in one pass.
pub(super) fn add_multiple(a: &Tensor, b: &Tensor, factor: f64) -> Result<()> {
    Op::call_named("add_.Tensor", [a.into(), b.into(), factor.into()]).map(drop)
}
