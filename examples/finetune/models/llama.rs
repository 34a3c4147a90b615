//! Llama as ordinary tch code, with the variable names of transformers. Mistral and the Qwens differ only in their `Config`.

use tch::{Device, Kind, Tensor, nn};

use super::linear::{Linear, Order};
use super::model::{Activation, Model, linear};
use super::packing::Packing;
use super::qwen3_moe::Experts;

pub use super::llama_config::Config;

#[derive(Debug)]
struct RmsNorm {
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    fn new(path: nn::Path, width: i64, config: &Config) -> Self {
        Self { weight: path.ones("weight", &[width]), eps: config.rms_norm_eps }
    }
}

impl nn::Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.to_kind(self.weight.kind()).rms_norm(self.weight.size(), Some(&self.weight), self.eps)
    }
}

fn projection(path: nn::Path, inputs: i64, outputs: i64, bias: bool) -> Linear {
    Linear::new(path, inputs, outputs, bias, Order::OutputsByInputs)
}

/// The cosines and sines of each position's angles: `[seq, head_width]`, or with packing `[batch, 1, seq, head_width]`.
struct Rotation(Tensor, Tensor);

impl Rotation {
    fn apply(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        x * &self.0 + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * &self.1
    }
}

/// Which keys each query sees, `[seq, seq]`: its own and the `window - 1` before it.
fn window_mask(seq: i64, window: i64, device: Device) -> Tensor {
    Tensor::ones([seq, seq], (Kind::Bool, device)).tril(0).triu(1 - window)
}

/// What the blocks' attention needs to know of a batch.
struct Context<'a> {
    rotation: Rotation,
    packing: Option<&'a Packing>,
    /// For the blocks that have a sliding window, if there is no packing.
    window_mask: Option<Tensor>,
}

#[derive(Debug)]
struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    fn new(path: nn::Path, config: &Config) -> Self {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let [gate, up, down] = [("gate_proj", width, inner), ("up_proj", width, inner), ("down_proj", inner, width)]
            .map(|(name, inputs, outputs)| projection(&path / name, inputs, outputs, config.mlp_bias));
        Self { gate, up, down, activation: config.hidden_act }
    }
}

impl nn::Module for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        (x.apply(&self.gate).apply(&self.activation) * x.apply(&self.up)).apply(&self.down)
    }
}

enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Experts),
}

struct Block {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    /// For the queries and the keys.
    head_norms: [Option<RmsNorm>; 2],
    out: Linear,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
    head_width: i64,
    window: Option<i64>,
}

impl Block {
    fn new(path: nn::Path, config: &Config, layer: i64) -> Self {
        let (width, head_width) = (config.hidden_size, config.head_dim);
        let (queries, keys) = (config.num_attention_heads * head_width, config.num_key_value_heads * head_width);
        let attention = &path / "self_attn";
        let head_norm = |name| config.norms_heads.then(|| RmsNorm::new(&attention / name, head_width, config));
        Self {
            attention_norm: RmsNorm::new(&path / "input_layernorm", width, config),
            qkv: [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
                .map(|(name, outputs)| projection(&attention / name, width, outputs, config.qkv_bias)),
            head_norms: ["q_norm", "k_norm"].map(head_norm),
            out: projection(&attention / "o_proj", queries, width, config.out_bias),
            mlp_norm: RmsNorm::new(&path / "post_attention_layernorm", width, config),
            mlp: match config.experts(layer) {
                Some(experts) => FeedForward::Sparse(Experts::new(&path / "mlp", experts, width, config.hidden_act)),
                None => FeedForward::Dense(Box::new(Mlp::new(&path / "mlp", config))),
            },
            head_width,
            window: config.window(layer),
        }
    }

    fn attention(&self, x: &Tensor, context: &Context) -> Tensor {
        let Context { rotation, packing, window_mask } = context;
        let (batch, seq, _) = x.size3().expect("hidden states have three dims");
        let heads = |layer: &Linear| x.apply(layer).view([batch, seq, -1, self.head_width]).transpose(1, 2);
        let [q, k, v] = self.qkv.each_ref().map(heads);
        let [q, k] =
            [(q, &self.head_norms[0]), (k, &self.head_norms[1])].map(|(x, norm)| rotation.apply(&x.apply_opt(norm)));
        let mask = window_mask.as_ref().filter(|_| self.window.is_some());
        let mixed = match packing {
            Some(packing) => packing.attention([&q, &k, &v], self.window, None),
            None => Tensor::scaled_dot_product_attention(&q, &k, &v, mask, 0.0, mask.is_none(), None, true),
        };
        mixed.transpose(1, 2).reshape([batch, seq, -1]).apply(&self.out)
    }

    fn forward(&self, x: &Tensor, context: &Context) -> Tensor {
        // If the matrices are held in bf16, one cast serves all their products, and the adapters save one copy.
        let kind = self.out.weight.kind();
        let x = x + self.attention(&x.apply(&self.attention_norm).to_kind(kind), context);
        let normed = x.apply(&self.mlp_norm).to_kind(kind);
        match &self.mlp {
            FeedForward::Dense(mlp) => x + normed.apply(&**mlp),
            FeedForward::Sparse(experts) => x + normed.apply(experts),
        }
    }
}

pub struct Llama {
    embed_tokens: nn::Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    lm_head: Option<nn::Linear>,
    /// One for each feature of a head.
    frequencies: Tensor,
    window: Option<i64>,
}

impl Llama {
    pub fn new(root: &nn::Path, config: &Config) -> Self {
        let path = root / "model";
        let (vocab, width) = (config.vocab_size, config.hidden_size);
        let lookup = nn::EmbeddingConfig { padding_idx: config.pad_token_id.unwrap_or(-1), ..Default::default() };
        Self {
            embed_tokens: nn::embedding(&path / "embed_tokens", vocab, width, lookup),
            blocks: (0..config.num_hidden_layers)
                .map(|layer| Block::new(&path / "layers" / layer, config, layer))
                .collect(),
            norm: RmsNorm::new(&path / "norm", width, config),
            lm_head: (!config.tie_word_embeddings).then(|| linear(root / "lm_head", width, vocab, false)),
            frequencies: Tensor::from_slice(&config.rope.frequencies(config.head_dim).repeat(2))
                .to_device(root.device()),
            window: (0..config.num_hidden_layers).find_map(|layer| config.window(layer)),
        }
    }
}

impl Model for Llama {
    fn hidden(&self, tokens: &Tensor, packing: Option<&Packing>) -> Tensor {
        let (seq, device) = (tokens.size()[1], tokens.device());
        let angles = match packing {
            Some(packing) => packing.positions(tokens).unsqueeze(1).unsqueeze(-1) * &self.frequencies,
            None => Tensor::arange(seq, (Kind::Float, device)).outer(&self.frequencies),
        };
        // A window that holds the whole sequence needs no mask, and attention is faster without one.
        let window = self.window.filter(|&window| window < seq && packing.is_none());
        let window_mask = window.map(|window| window_mask(seq, window, device));
        let [cos, sin] = [angles.cos(), angles.sin()].map(|it| it.to_kind(self.embed_tokens.ws.kind()));
        let context = Context { rotation: Rotation(cos, sin), packing, window_mask };
        // A frozen embedding may be in bf16, but the sum that runs through the blocks is not.
        let x = tokens.apply(&self.embed_tokens).to_kind(Kind::Float);
        self.blocks.iter().fold(x, |x, block| block.forward(&x, &context)).apply(&self.norm)
    }

    fn head(&self) -> &Tensor {
        self.lm_head.as_ref().map_or(&self.embed_tokens.ws, |head| &head.ws)
    }

    fn linears(&mut self) -> Vec<&mut Linear> {
        let mut linears = Vec::new();
        for block in &mut self.blocks {
            linears.extend(&mut block.qkv);
            linears.push(&mut block.out);
            if let FeedForward::Dense(mlp) = &mut block.mlp {
                linears.extend([&mut mlp.gate, &mut mlp.up, &mut mlp.down]);
            }
        }
        linears
    }
}
