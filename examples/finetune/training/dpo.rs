//! Direct preference optimization: the model learns to prefer each pair's chosen answer more than a reference does.
//!
//! An answer's reward is `beta` times the logarithm of its probability under the model over that under the reference. A
//! pair's loss is `-log sigmoid(chosen reward - rejected reward)`, which is ln 2 while the model equals the reference.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor, nn};
use tch_dtensor::DTensor;

use super::job::Job;
use crate::models::linear::Adapter;
use crate::models::model::Model;
use crate::models::pretrained::Pretrained;

pub const BETA: f64 = 0.1;

/// The model as the run began.
pub enum Reference {
    Model(Box<dyn Model>),
    /// What each linear layer had: no adapter, or a copy of the one from `--adapter`. The frozen base is the model's.
    Adapters(Vec<Option<Adapter>>),
}

impl Reference {
    /// A reference without values, for the planner. It leaves out the copy of an `--adapter`, which is small.
    pub fn unloaded(pretrained: &Pretrained, model: &mut dyn Model, root: &nn::Path) -> Self {
        match pretrained.lora {
            Some(_) => Self::without_adapters(model),
            None => Self::Model(pretrained.build_reference(root)),
        }
    }

    fn without_adapters(model: &mut dyn Model) -> Self {
        Self::Adapters(model.linears().iter().map(|_| None).collect())
    }

    /// Calls `forward` on the reference of this `model`, without gradients.
    pub fn run<T>(&mut self, model: &mut dyn Model, forward: impl FnOnce(&dyn Model) -> T) -> T {
        tch::no_grad(|| match self {
            Self::Model(reference) => forward(&**reference),
            Self::Adapters(adapters) => {
                swap_adapters(model, adapters);
                let found = forward(model);
                swap_adapters(model, adapters);
                found
            }
        })
    }
}

pub struct Dpo {
    beta: f64,
    reference: Reference,
    /// `[pairs, 2]` for each micro-batch since the last [`Dpo::take_rewards`].
    rewards: Vec<Tensor>,
}

/// Means over pairs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rewards {
    chosen_reward: f64,
    rejected_reward: f64,
    pub reward_margin: f64,
    /// The share of pairs whose chosen answer has the greater reward.
    pub reward_accuracy: f64,
}

impl Dpo {
    /// `None` unless the job takes the loss of pairs. It may overwrite the model's adapters. Without LoRA, `pretrained` is called
    /// for a frozen second model.
    pub fn new(
        job: &Job,
        model: &mut dyn Model,
        pretrained: impl FnOnce() -> Result<Box<dyn Model>>,
    ) -> Result<Option<Self>> {
        let first = job.start.checkpoint.as_ref().map_or(0, |run| run.step);
        if !job.inputs.has_pairs || first >= job.args.steps && job.inputs.held_out.is_none() {
            return Ok(None);
        }
        let copy = |Adapter { a, b, scale }: &Adapter| Adapter { a: a.copy(), b: b.copy(), scale: *scale };
        let reference = match (&job.pretrained.lora, &job.pretrained.adapter) {
            (None, _) => Reference::Model(pretrained()?),
            (Some(_), None) => Reference::without_adapters(model),
            (Some(_), Some(stored)) => {
                stored.load(model)?;
                let _guard = tch::no_grad_guard();
                Reference::Adapters(model.linears().iter().map(|layer| layer.adapter.as_ref().map(copy)).collect())
            }
        };
        Ok(Some(Self { beta: job.args.beta, reference, rewards: Vec::new() }))
    }

    /// The mean loss of some pairs. `log_probabilities` gives those of their answers, `[pairs, 2]`, under a model.
    pub fn loss(
        &mut self,
        model: &mut dyn Model,
        log_probabilities: impl Fn(&dyn Model) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let of_reference = self.reference.run(model, &log_probabilities)?;
        let rewards = log_probabilities(model)?.f_sub(&of_reference)?.f_mul_scalar(self.beta)?;
        self.rewards.push(rewards.f_detach()?);
        let margins = rewards.f_select(1, 0)?.f_sub(&rewards.f_select(1, 1)?)?;
        Ok(margins.f_log_sigmoid()?.f_mean(None)?.f_neg()?)
    }

    /// The rewards of the pairs since the last call, if there were any. Every rank calls this.
    pub fn take_rewards(&mut self) -> Result<Option<Rewards>> {
        if self.rewards.is_empty() {
            return Ok(None);
        }
        let pairs = Vec::<Vec<f64>>::try_from(Tensor::f_cat(&std::mem::take(&mut self.rewards), 0)?.full_tensor()?)?;
        let mean =
            |of: fn(f64, f64) -> f64| pairs.iter().map(|pair| of(pair[0], pair[1])).sum::<f64>() / pairs.len() as f64;
        Ok(Some(Rewards {
            chosen_reward: mean(|chosen, _| chosen),
            rejected_reward: mean(|_, rejected| rejected),
            reward_margin: mean(|chosen, rejected| chosen - rejected),
            reward_accuracy: mean(|chosen, rejected| f64::from(chosen > rejected)),
        }))
    }
}

fn swap_adapters(model: &mut dyn Model, adapters: &mut [Option<Adapter>]) {
    for (layer, adapter) in model.linears().into_iter().zip(adapters) {
        std::mem::swap(&mut layer.adapter, adapter);
    }
}

/// The answers' log-probabilities, `[pairs, 2]`, from each token's cross-entropy and the number of its answer.
pub fn log_probabilities(losses: &Tensor, answers: &Tensor, pairs: usize) -> Result<Tensor> {
    // A scatter would add in any order on a GPU, and replicas would drift apart.
    let numbers = Tensor::f_arange(2 * pairs as i64, (Kind::Int64, answers.device()))?;
    let is_in_answer = answers.f_unsqueeze(-1)?.f_eq_tensor(&numbers)?;
    let dims = Vec::from_iter(0..losses.dim() as i64);
    let sums = losses.f_unsqueeze(-1)?.f_mul(&is_in_answer)?.f_sum_dim_intlist(&dims[..], false, Kind::Float)?;
    Ok(sums.f_neg()?.f_view([-1, 2])?)
}
