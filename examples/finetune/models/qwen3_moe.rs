//! What Qwen3's mixtures of experts have in place of Llama's MLP.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor, nn};
use tch_dtensor::mixture_of_linear_experts;

use super::model::{Activation, linear};
use super::options::Options;

/// The fields of `config.json` that a Llama lacks.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub num_experts: i64,
    pub num_experts_per_tok: i64,
    pub moe_intermediate_size: i64,
    norm_topk_prob: bool,
    decoder_sparse_step: i64,
    mlp_only_layers: Vec<i64>,
    /// Whether the weights are stored as transformers 5 holds them in memory. `config.json` does not say.
    pub is_fused: bool,
}

impl Config {
    pub fn read(options: &mut Options) -> Result<Self> {
        // This key weighs a loss that only `output_router_logits` adds, and that option is refused.
        options.take("router_aux_loss_coef", Some(0.0))?;
        let num_experts = options.take("num_experts", 128)?;
        let config = Self {
            // transformers 5 saves the number under this name.
            num_experts: options.take("num_local_experts", num_experts)?,
            num_experts_per_tok: options.take("num_experts_per_tok", 8)?,
            moe_intermediate_size: options.positive("moe_intermediate_size", 768)?,
            norm_topk_prob: options.take("norm_topk_prob", false)?,
            decoder_sparse_step: options.positive("decoder_sparse_step", 1)?,
            mlp_only_layers: options.take("mlp_only_layers", None)?.unwrap_or_default(),
            is_fused: false,
        };
        let Self { num_experts: experts, num_experts_per_tok: chosen, .. } = config;
        ensure!(
            experts == 0 || (1..=experts).contains(&chosen),
            "num_experts_per_tok must be from 1 to num_experts, {experts}"
        );
        Ok(config)
    }

    /// Whether this layer has experts. The others have Llama's MLP.
    pub fn is_sparse(&self, layer: i64) -> bool {
        let is_dense = self.mlp_only_layers.contains(&layer);
        self.num_experts > 0 && (layer + 1) % self.decoder_sparse_step == 0 && !is_dense
    }
}

#[derive(Debug)]
pub struct Experts {
    router: nn::Linear,
    /// The gate, up and down projections, each as one stack of all experts' weights. Fused, the first two are one.
    stacks: Vec<Tensor>,
    activation: Activation,
    chosen: i64,
    norms_gates: bool,
}

impl Experts {
    pub fn new(path: nn::Path, config: &Config, width: i64, activation: Activation) -> Self {
        let (experts, inner) = (config.num_experts, config.moe_intermediate_size);
        let stack = |(name, outputs, inputs)| {
            let (path, shape) = (&path / "experts", [experts, outputs, inputs]);
            let (path, name) = if config.is_fused { (path, name) } else { (path / name, "weight") };
            path.randn(name, &shape, 0.0, 0.02)
        };
        let projections = if config.is_fused {
            vec![("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)]
        } else {
            vec![("gate_proj", inner, width), ("up_proj", inner, width), ("down_proj", width, inner)]
        };
        Self {
            router: linear(&path / "gate", width, experts, false),
            stacks: projections.into_iter().map(stack).collect(),
            activation,
            chosen: config.num_experts_per_tok,
            norms_gates: config.norm_topk_prob,
        }
    }
}

impl nn::Module for Experts {
    fn forward(&self, x: &Tensor) -> Tensor {
        let tokens = x.flatten(0, 1);
        let (gates, chosen) = tokens.apply(&self.router).softmax(-1, Kind::Float).topk(self.chosen, -1, true, true);
        let gates = if self.norms_gates { &gates / gates.sum_dim_intlist(-1, true, None) } else { gates };
        let expert = |rows: &Tensor, project: &dyn Fn(&Tensor, usize) -> Tensor| {
            let down = self.stacks.len() - 1;
            let gate_and_up =
                if down == 1 { project(rows, 0).chunk(2, -1) } else { vec![project(rows, 0), project(rows, 1)] };
            project(&(gate_and_up[0].apply(&self.activation) * &gate_and_up[1]), down)
        };
        mixture_of_linear_experts(&tokens, &chosen, &gates, &Vec::from_iter(&self.stacks), expert).unwrap().view_as(x)
    }
}
