//! GPT-2 as ordinary tch code, with the variable names of transformers.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor, nn};

use super::context::Context;
use super::linear::{Linear, Order};
use super::model::{Activation, Model, linear};
use super::options::Options;

/// The fields of `config.json` that shape the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocab_size: i64,
    pub n_positions: i64,
    pub n_embd: i64,
    pub n_layer: i64,
    pub n_head: i64,
    pub n_inner: Option<i64>,
    pub activation_function: Activation,
    pub layer_norm_epsilon: f64,
    pub scale_attn_weights: bool,
    pub scale_attn_by_inverse_layer_idx: bool,
    pub tie_word_embeddings: bool,
    pub ignored_keys: Vec<String>,
}

impl Config {
    pub fn read(mut options: Options) -> Result<Self> {
        // Other families use this key for their activation.
        options.ignore("hidden_act");
        let config = Self {
            vocab_size: options.positive("vocab_size", 50257)?,
            n_positions: options.aliased("n_positions", "max_position_embeddings", 1024)?,
            n_embd: options.aliased("n_embd", "hidden_size", 768)?,
            n_layer: options.aliased("n_layer", "num_hidden_layers", 12)?,
            n_head: options.aliased("n_head", "num_attention_heads", 12)?,
            n_inner: options.positive_or_null("n_inner", None)?,
            activation_function: options.take("activation_function", Activation::GeluNew)?,
            layer_norm_epsilon: options.take("layer_norm_epsilon", 1e-5)?,
            scale_attn_weights: options.take("scale_attn_weights", true)?,
            scale_attn_by_inverse_layer_idx: options.take("scale_attn_by_inverse_layer_idx", false)?,
            tie_word_embeddings: options.take("tie_word_embeddings", true)?,
            ignored_keys: options.finish()?,
        };
        ensure!(config.n_embd % config.n_head == 0, "n_head, {}, must divide n_embd, {}", config.n_head, config.n_embd);
        Ok(config)
    }
}

const INIT: nn::Init = nn::Init::Randn { mean: 0.0, stdev: 0.02 };

fn layer_norm(path: nn::Path, config: &Config) -> nn::LayerNorm {
    let options = nn::LayerNormConfig { eps: config.layer_norm_epsilon, ..Default::default() };
    nn::layer_norm(path, vec![config.n_embd], options)
}

struct Block {
    ln_1: nn::LayerNorm,
    qkv: Linear,
    out: Linear,
    ln_2: nn::LayerNorm,
    up: Linear,
    down: Linear,
    activation: Activation,
    layer: usize,
    heads: i64,
    scale: f64,
}

impl Block {
    fn new(path: nn::Path, config: &Config, layer: i64) -> Self {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let by_width = if config.scale_attn_weights { ((width / config.n_head) as f64).sqrt() } else { 1.0 };
        let by_depth = if config.scale_attn_by_inverse_layer_idx { layer as f64 + 1.0 } else { 1.0 };
        let conv1d = |path, inputs, outputs| Linear::new(path, inputs, outputs, true, Order::InputsByOutputs);
        Self {
            ln_1: layer_norm(&path / "ln_1", config),
            qkv: conv1d(&path / "attn" / "c_attn", width, 3 * width),
            out: conv1d(&path / "attn" / "c_proj", width, width),
            ln_2: layer_norm(&path / "ln_2", config),
            up: conv1d(&path / "mlp" / "c_fc", width, inner),
            down: conv1d(&path / "mlp" / "c_proj", inner, width),
            activation: config.activation_function,
            layer: layer as usize,
            heads: config.n_head,
            scale: 1.0 / (by_width * by_depth),
        }
    }

    fn attention(&self, x: &Tensor, context: &mut Context) -> Tensor {
        let (batch, seq, width) = x.size3().expect("hidden states have three dims");
        let parts = x.apply(&self.qkv).split(width, 2);
        let [q, k, v] = [0, 1, 2].map(|i| parts[i].view([batch, seq, self.heads, width / self.heads]).transpose(1, 2));
        let mixed = context.attention(self.layer, [&q, &k, &v], None, Some(self.scale));
        mixed.transpose(1, 2).reshape([batch, seq, width]).apply(&self.out)
    }

    fn forward(&self, x: &Tensor, context: &mut Context) -> Tensor {
        let x = x + self.attention(&x.apply(&self.ln_1), context);
        &x + x.apply(&self.ln_2).apply(&self.up).apply(&self.activation).apply(&self.down)
    }
}

pub struct Gpt2 {
    wte: nn::Embedding,
    wpe: nn::Embedding,
    blocks: Vec<Block>,
    ln_f: nn::LayerNorm,
    lm_head: Option<nn::Linear>,
}

impl Gpt2 {
    pub fn new(root: &nn::Path, config: &Config) -> Self {
        let path = root / "transformer";
        let options = nn::EmbeddingConfig { ws_init: INIT, ..Default::default() };
        Self {
            wte: nn::embedding(&path / "wte", config.vocab_size, config.n_embd, options),
            wpe: nn::embedding(&path / "wpe", config.n_positions, config.n_embd, options),
            blocks: (0..config.n_layer).map(|layer| Block::new(&path / "h" / layer, config, layer)).collect(),
            ln_f: layer_norm(&path / "ln_f", config),
            lm_head: (!config.tie_word_embeddings)
                .then(|| linear(root / "lm_head", config.n_embd, config.vocab_size, false)),
        }
    }
}

impl Model for Gpt2 {
    fn forward(&self, tokens: &Tensor, context: &mut Context) -> Tensor {
        let positions = context.positions(tokens);
        // Frozen embeddings may be in bf16, but the sum that runs through the blocks is not.
        let x = tokens.apply(&self.wte).to_kind(Kind::Float) + positions.apply(&self.wpe);
        self.blocks.iter().fold(x, |x, block| block.forward(&x, context)).apply(&self.ln_f)
    }

    fn head(&self) -> &Tensor {
        self.lm_head.as_ref().map_or(&self.wte.ws, |head| &head.ws)
    }

    fn linears(&mut self) -> Vec<&mut Linear> {
        self.blocks.iter_mut().flat_map(|Block { qkv, out, up, down, .. }| [qkv, out, up, down]).collect()
    }
}
