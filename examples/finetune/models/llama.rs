//! Llama as ordinary tch code, with the variable names of transformers. Mistral and the Qwens differ only in their `Config`.

use tch::{Kind, Tensor, nn};

use super::context::{Context, Window};
use super::linear::{Linear, Order};
use super::model::{Activation, Model, linear};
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

/// The cosines and sines of each position's angles: `[seq, head_width]` or `[batch, 1, seq, head_width]`.
struct Rotation(Tensor, Tensor);

impl Rotation {
    /// The halves `[a, b]` of a head become `[a cos - b sin, b cos + a sin]`. The first half's angles carry the minus.
    fn apply(&self, x: &Tensor, head_width: i64) -> Tensor {
        (x * &self.0).addcmul(&x.roll(head_width / 2, -1), &self.1)
    }
}

/// What all blocks share in a forward pass.
struct Pass<'a, 'b> {
    context: &'a mut Context<'b>,
    rotation: Rotation,
    /// For the blocks that have one.
    window: Option<Window>,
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
    layer: usize,
    head_width: i64,
    has_window: bool,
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
            layer: layer as usize,
            head_width,
            has_window: config.window(layer).is_some(),
        }
    }

    fn attention(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        let Pass { context, rotation, window } = pass;
        let (batch, seq, _) = x.size3().expect("hidden states have three dims");
        let heads = |layer: &Linear| x.apply(layer).view([batch, seq, -1, self.head_width]).transpose(1, 2);
        let [q, k, v] = self.qkv.each_ref().map(heads);
        let [q, k] = [(q, &self.head_norms[0]), (k, &self.head_norms[1])]
            .map(|(x, norm)| rotation.apply(&x.apply_opt(norm), self.head_width));
        let mixed = context.attention(self.layer, [&q, &k, &v], window.as_ref().filter(|_| self.has_window), None);
        mixed.transpose(1, 2).reshape([batch, seq, -1]).apply(&self.out)
    }

    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Tensor {
        // If the matrices are held in bf16, one cast serves all their products, and the adapters save one copy.
        let kind = self.out.weight.kind();
        let x = x + self.attention(&x.apply(&self.attention_norm).to_kind(kind), pass);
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
    /// One for each feature of a head, negative in its first half.
    frequencies: Tensor,
    window: Option<i64>,
}

impl Llama {
    pub fn new(root: &nn::Path, config: &Config) -> Self {
        let path = root / "model";
        let (vocab, width) = (config.vocab_size, config.hidden_size);
        let lookup = nn::EmbeddingConfig { padding_idx: config.pad_token_id.unwrap_or(-1), ..Default::default() };
        let frequencies = config.rope.frequencies(config.head_dim);
        let signed = Vec::from_iter(frequencies.iter().map(|it| -it).chain(frequencies.iter().copied()));
        Self {
            embed_tokens: nn::embedding(&path / "embed_tokens", vocab, width, lookup),
            blocks: (0..config.num_hidden_layers)
                .map(|layer| Block::new(&path / "layers" / layer, config, layer))
                .collect(),
            norm: RmsNorm::new(&path / "norm", width, config),
            lm_head: (!config.tie_word_embeddings).then(|| linear(root / "lm_head", width, vocab, false)),
            frequencies: Tensor::from_slice(&signed).to_device(root.device()),
            window: (0..config.num_hidden_layers).find_map(|layer| config.window(layer)),
        }
    }
}

impl Model for Llama {
    fn forward(&self, tokens: &Tensor, context: &mut Context) -> Tensor {
        let positions = context.positions(tokens);
        let positions = if positions.dim() == 2 { positions.unsqueeze(1) } else { positions };
        let angles = positions.unsqueeze(-1) * &self.frequencies;
        let window = self.window.map(|size| context.window(size, tokens));
        let [cos, sin] = [angles.cos(), angles.sin()].map(|it| it.to_kind(self.embed_tokens.ws.kind()));
        let mut pass = Pass { context, rotation: Rotation(cos, sin), window };
        // A frozen embedding may be in bf16, but the sum that runs through the blocks is not.
        let x = tokens.apply(&self.embed_tokens).to_kind(Kind::Float);
        self.blocks.iter().fold(x, |x, block| block.forward(&x, &mut pass)).apply(&self.norm)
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
