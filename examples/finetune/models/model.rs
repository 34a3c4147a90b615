//! What the model families have in common. Nothing here or in them knows of sharding.

use anyhow::Result;
use serde::Deserialize;
use tch::{Tensor, nn};

use super::cache::Cache;
use super::context::Context;
use super::linear::Linear;
use super::options::Options;
use super::packing::Packing;
use super::{gpt2, llama, python_json};

/// A causal language model.
pub trait Model {
    /// The last hidden states, `[batch, seq, width]`, of tokens `[batch, seq]`.
    fn forward(&self, tokens: &Tensor, context: &mut Context) -> Tensor;

    /// The `[vocabulary, width]` weight that turns hidden states into logits.
    fn head(&self) -> &Tensor;

    /// The layers that can take an adapter, in the model's order. The head, routers and experts are not among them.
    fn linears(&mut self) -> Vec<&mut Linear>;

    /// As `forward`. Without a `packing`, each sequence is one row.
    fn hidden(&self, tokens: &Tensor, packing: Option<&Packing>) -> Tensor {
        self.forward(tokens, &mut packing.map_or(Context::Whole, Context::Packed))
    }

    fn logits(&self, tokens: &Tensor) -> Tensor {
        self.hidden(tokens, None).linear(self.head(), None::<Tensor>)
    }

    /// The logits, `[batch, vocabulary]`, of the token that follows. It takes a prompt first, and then a token at a time.
    fn next_logits(&self, tokens: &Tensor, cache: &mut Cache) -> Tensor {
        let count = tokens.size()[1];
        assert!(cache.length == 0 || count == 1, "{count} tokens cannot follow those in a cache at once");
        let hidden = self.forward(tokens, &mut Context::Cached(cache));
        cache.length += count;
        hidden.select(1, -1).linear(self.head(), None::<Tensor>)
    }
}

/// The `model_type` of a `config.json`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    Gpt2,
    Llama,
    /// transformers saves a Mistral that has `layer_types` as a Ministral.
    #[serde(alias = "ministral")]
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

/// A model's `config.json`. Every family but GPT-2 is a Llama with other settings.
#[derive(Clone, Debug, PartialEq)]
pub enum Config {
    Gpt2(gpt2::Config),
    Llama(llama::Config),
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        let mut options = Options::new(python_json::parse(json)?, "");
        Ok(match options.require("model_type")? {
            Family::Gpt2 => Self::Gpt2(gpt2::Config::read(options)?),
            family => Self::Llama(llama::Config::read(family, options)?),
        })
    }

    /// The keys that had no effect, as in transformers, though they are not known to be harmless.
    pub fn ignored_keys(&self) -> &[String] {
        match self {
            Self::Gpt2(config) => &config.ignored_keys,
            Self::Llama(config) => &config.ignored_keys,
        }
    }

    /// Whether the embedding serves as the head too.
    pub fn is_tied(&self) -> bool {
        match self {
            Self::Gpt2(config) => config.tie_word_embeddings,
            Self::Llama(config) => config.tie_word_embeddings,
        }
    }

    /// Gives the head a weight of its own.
    pub fn untie(&mut self) {
        match self {
            Self::Gpt2(config) => config.tie_word_embeddings = false,
            Self::Llama(config) => config.tie_word_embeddings = false,
        }
    }

    /// A variable that the model has only after [`fuse_experts`](Self::fuse_experts), if it has experts.
    pub fn fused_experts_variable(&self) -> Option<String> {
        let Self::Llama(config) = self else { return None };
        let layer = (0..self.layers()).find(|&layer| config.experts(layer).is_some())?;
        Some(format!("model.layers.{layer}.mlp.experts.gate_up_proj"))
    }

    /// Keeps the experts' gate and up projections in one stack.
    pub fn fuse_experts(&mut self) {
        if let Self::Llama(llama::Config { experts: Some(experts), .. }) = self {
            experts.is_fused = true;
        }
    }

    pub fn build(&self, root: &nn::Path) -> Box<dyn Model> {
        match self {
            Self::Gpt2(config) => Box::new(gpt2::Gpt2::new(root, config)),
            Self::Llama(config) => Box::new(llama::Llama::new(root, config)),
        }
    }

    pub fn vocabulary(&self) -> i64 {
        match self {
            Self::Gpt2(config) => config.vocab_size,
            Self::Llama(config) => config.vocab_size,
        }
    }

    pub fn layers(&self) -> i64 {
        match self {
            Self::Gpt2(config) => config.n_layer,
            Self::Llama(config) => config.num_hidden_layers,
        }
    }

    pub fn has_experts(&self) -> bool {
        matches!(self, Self::Llama(config) if (0..self.layers()).any(|layer| config.experts(layer).is_some()))
    }

    /// Whether the model has an embedding for each position, and so none beyond [`positions`](Self::positions).
    pub fn has_learned_positions(&self) -> bool {
        matches!(self, Self::Gpt2(_))
    }

    /// The longest sequence that the model takes.
    pub fn positions(&self) -> i64 {
        match self {
            Self::Gpt2(config) => config.n_positions,
            Self::Llama(config) => config.max_position_embeddings,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Relu,
    #[serde(alias = "swish")]
    Silu,
}

impl nn::Module for Activation {
    fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Gelu => x.gelu("none"),
            Self::GeluNew => x.gelu("tanh"),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
        }
    }
}

pub fn linear(path: nn::Path, inputs: i64, outputs: i64, bias: bool) -> nn::Linear {
    nn::linear(path, inputs, outputs, nn::LinearConfig { bias, ..Default::default() })
}
