//! The model of scripts/pytorch_peer.py in ordinary tch: Llama blocks without rotary embeddings.
#![allow(dead_code, reason = "each benchmark uses a part of this")]

use tch::nn::{self, Module};
use tch::{Device, Kind, Reduction, Tensor};

use super::Plan;

const HEAD_WIDTH: i64 = 64;

#[derive(Clone, Copy)]
pub struct Size {
    pub width: i64,
    pub layers: usize,
    pub vocab: i64,
    /// Sequences, and tokens in each.
    pub batch: [i64; 2],
}

pub const TINY: Size = Size { width: 128, layers: 1, vocab: 256, batch: [2, 8] };
pub const SMALL: Size = Size { width: 128, layers: 4, vocab: 4096, batch: [2, 32] };
pub const MEDIUM: Size = Size { width: 512, layers: 4, vocab: 32_000, batch: [4, 128] };

impl Size {
    pub fn model(self, root: &nn::Path) -> nn::Sequential {
        let embed = nn::seq().add(nn::embedding(root / "embed", self.vocab, self.width, Default::default()));
        let blocks = (0..self.layers).fold(embed, |model, i| model.add(block(&(root / "blocks" / i), self.width)));
        blocks.add(norm(root / "norm", self.width)).add(linear(root / "head", self.width, self.vocab))
    }

    pub fn tokens(self) -> Tensor {
        Tensor::randint(self.vocab, self.batch, (Kind::Int64, Device::Cpu))
    }
}

pub fn plan() -> Plan {
    Plan::new("tp").vocab("embed").colwise("*.{q,k,v,gate,up}").rowwise("*.{o,down}").colwise("head")
}

pub fn loss(model: &impl Module, tokens: &Tensor, target: &Tensor) -> Tensor {
    let logits = model.forward(tokens).flatten(0, 1);
    logits.cross_entropy_loss::<Tensor>(&target.flatten(0, 1), None, Reduction::Mean, -100, 0.0)
}

fn block(path: &nn::Path, width: i64) -> impl Module + use<> {
    let [attention_norm, mlp_norm] = ["attention_norm", "mlp_norm"].map(|name| norm(path / name, width));
    let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| linear(path / name, width, width));
    let [gate, up] = ["gate", "up"].map(|name| linear(path / name, width, 4 * width));
    let down = linear(path / "down", 4 * width, width);
    nn::func(move |x| {
        let h = x.apply(&attention_norm);
        let [q, k, v] = [&q, &k, &v].map(|project| h.apply(project).unflatten(-1, [-1, HEAD_WIDTH]).transpose(1, 2));
        let mixed = Tensor::scaled_dot_product_attention::<Tensor>(&q, &k, &v, None, 0.0, true, None, false);
        let x = x + mixed.transpose(1, 2).flatten(2, -1).apply(&o);
        let h = x.apply(&mlp_norm);
        &x + (h.apply(&gate).silu() * h.apply(&up)).apply(&down)
    })
}

fn norm(path: nn::Path, width: i64) -> impl Module + use<> {
    let weight = path.ones("weight", &[width]);
    nn::func(move |x| x.rms_norm([width], Some(&weight), None))
}

/// Initialised as PyTorch does it.
fn linear(path: nn::Path, inputs: i64, outputs: i64) -> nn::Linear {
    let bound = (inputs as f64).sqrt().recip();
    let ws_init = nn::Init::Uniform { lo: -bound, up: bound };
    nn::linear(path, inputs, outputs, nn::LinearConfig { ws_init, bs_init: None, bias: false })
}
