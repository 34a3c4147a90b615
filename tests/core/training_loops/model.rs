//! Small random models and their batches.

use fastrand::Rng;
use tch::nn::{self, RNN};
use tch::{Kind, Reduction, Tensor};
use tch_dtensor::{mixture_of_experts, variables};

use crate::support::values;

pub const IGNORED: i64 = -100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Block {
    Mlp {
        hidden: i64,
    },
    Attention {
        heads: i64,
        size: i64,
        is_fused: bool,
        is_written_out: bool,
    },
    LayerNorm,
    BatchNorm,
    Lstm,
    /// Tokens choose `top` experts among the first `popular`, so the others idle.
    Experts {
        count: i64,
        popular: i64,
        top: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// An embedding, and cross-entropy with some labels ignored.
    Tokens { vocabulary: i64, is_tied: bool },
    /// A linear layer, and the mean squared error.
    Regression { features: i64 },
}

/// The variables are `embed`, `positions`, `layers.0` and so on, `norm`, and `head` unless it is tied.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub kind: Kind,
    pub task: Task,
    pub width: i64,
    pub length: i64,
    pub blocks: Vec<Block>,
}

pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
    /// Added to attention's scores. Without one, attention is causal.
    pub mask: Option<Tensor>,
}

impl Block {
    fn draw(rng: &mut Rng, kind: Kind) -> Self {
        match rng.usize(..9) {
            0 | 1 => {
                let (heads, size) = (rng.i64(1..=4), rng.i64(2..=3));
                Self::Attention { heads, size, is_fused: rng.bool(), is_written_out: rng.usize(..3) == 0 }
            }
            2 => Self::LayerNorm,
            3 => Self::BatchNorm,
            4 => Self::Lstm,
            // In f32, rounding could change a token's choice.
            5 | 6 if kind == Kind::Double => {
                let count = rng.i64(2..=5);
                let popular = if rng.bool() { count } else { rng.i64(1..count) };
                Self::Experts { count, popular, top: rng.i64(1..=popular.min(2)) }
            }
            _ => Self::Mlp { hidden: rng.i64(3..=9) },
        }
    }
}

impl Architecture {
    pub fn draw(rng: &mut Rng) -> Self {
        let kind = if rng.usize(..8) == 0 { Kind::Float } else { Kind::Double };
        let task = match rng.usize(..3) {
            0 => Task::Regression { features: rng.i64(2..=5) },
            choice => Task::Tokens { vocabulary: rng.i64(5..=11), is_tied: choice == 1 },
        };
        let mut blocks = Vec::from_iter((0..rng.usize(1..=3)).map(|_| Block::draw(rng, kind)));
        let is_long = rng.usize(..40) == 0 && !blocks.contains(&Block::Lstm);
        blocks.truncate(if is_long { 1 } else { 3 });
        let length = if is_long { rng.i64(90..=100) } else { rng.i64(3..=6) };
        Self { kind, task, width: rng.i64(4..=7), length, blocks }
    }

    /// True if labels and masks have thousands of elements, so that a sample of them would miss a few.
    pub fn is_long(&self) -> bool {
        self.length > 64
    }

    pub fn has_tokens(&self) -> bool {
        matches!(self.task, Task::Tokens { .. })
    }

    pub fn has_head(&self) -> bool {
        !matches!(self.task, Task::Tokens { is_tied: true, .. })
    }

    pub fn has_attention(&self) -> bool {
        self.blocks.iter().any(|it| matches!(it, Block::Attention { .. }))
    }

    pub fn has_experts(&self) -> bool {
        self.blocks.iter().any(|it| matches!(it, Block::Experts { .. }))
    }

    /// Numbers in `[-0.6, 0.6]`, equal on all ranks.
    pub fn values(&self, shape: &[i64], seed: u64) -> Tensor {
        (values(shape, seed) * 0.3).to_kind(self.kind)
    }

    pub fn batch(&self, rows: i64, seed: u64) -> Batch {
        let mut rng = Rng::with_seed(seed);
        match self.task {
            Task::Tokens { vocabulary, .. } => {
                let mut draw = |ignores: bool| {
                    // The first label counts, or the mean could be of no labels.
                    let one =
                        |at| if ignores && at > 0 && rng.usize(..5) == 0 { IGNORED } else { rng.i64(0..vocabulary) };
                    Tensor::from_slice(&Vec::from_iter((0..rows * self.length).map(one))).view([rows, self.length])
                };
                Batch { inputs: draw(false), targets: draw(true), mask: None }
            }
            Task::Regression { features } => {
                let [inputs, targets] = [(); 2].map(|()| self.values(&[rows, self.length, features], rng.u64(..)));
                Batch { inputs, targets, mask: None }
            }
        }
    }
}

enum Layer {
    Mlp { up: nn::Linear, down: nn::Linear },
    Attention { projections: Vec<nn::Linear>, out: nn::Linear, heads: i64, is_written_out: bool },
    LayerNorm(nn::LayerNorm),
    BatchNorm(nn::BatchNorm),
    Lstm(nn::LSTM),
    Experts { router: nn::Linear, stacks: [Tensor; 2], popular: i64, top: i64 },
}

/// One expert's work on its rows, given its part of each stack.
pub type Expert = Box<dyn Fn(&Tensor, &[Tensor]) -> Tensor>;

pub struct Model {
    embed: Box<dyn nn::Module>,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: nn::LayerNorm,
    head: nn::Linear,
    pub expert: Expert,
    pub is_training: bool,
    /// If not, the experts run in a loop that needs only tch.
    sends_to_experts: bool,
}

fn linear(path: nn::Path, from: i64, to: i64) -> nn::Linear {
    nn::linear(path, from, to, Default::default())
}

/// Replaces what tch's initialisers drew, since the threads of a simulation share tch's generator.
pub fn initialise(vs: &nn::VarStore, model: &Architecture, seed: u64) {
    for (index, (name, mut variable)) in (0..).zip(variables(vs)) {
        let is_scale = name.ends_with("norm.weight") || name.ends_with("running_var");
        tch::no_grad(|| variable.copy_(&(model.values(&variable.size(), seed + index) + f64::from(is_scale))));
    }
}

impl Layer {
    fn new(path: nn::Path, block: Block, width: i64) -> Self {
        match block {
            Block::Mlp { hidden } => {
                Self::Mlp { up: linear(&path / "up", width, hidden), down: linear(&path / "down", hidden, width) }
            }
            Block::Attention { heads, size, is_fused, is_written_out } => {
                let projections = match is_fused {
                    true => vec![linear(&path / "qkv", width, 3 * heads * size)],
                    false => ["q", "k", "v"].map(|name| linear(&path / name, width, heads * size)).into(),
                };
                Self::Attention { projections, out: linear(&path / "out", heads * size, width), heads, is_written_out }
            }
            Block::LayerNorm => Self::LayerNorm(nn::layer_norm(path / "norm", vec![width], Default::default())),
            Block::BatchNorm => Self::BatchNorm(nn::batch_norm1d(path / "norm", width, Default::default())),
            Block::Lstm => Self::Lstm(nn::lstm(path / "lstm", width, width, Default::default())),
            Block::Experts { count, popular, top } => {
                let stacks = ["up", "down"].map(|name| (&path / "experts").zeros(name, &[count, width, width]));
                Self::Experts { router: linear(&path / "router", width, count), stacks, popular, top }
            }
        }
    }
}

impl Model {
    pub fn new(vs: &nn::VarStore, model: &Architecture, seed: u64, sends_to_experts: bool) -> Self {
        let (mut root, width) = (vs.root(), model.width);
        let (embed, head): (Box<dyn nn::Module>, _) = match model.task {
            Task::Tokens { vocabulary, is_tied } => {
                let embed = nn::embedding(&root / "embed", vocabulary, width, Default::default());
                let tied = nn::Linear { ws: embed.ws.shallow_clone(), bs: None };
                (Box::new(embed), if is_tied { tied } else { linear(&root / "head", width, vocabulary) })
            }
            Task::Regression { features } => {
                (Box::new(linear(&root / "embed", features, width)), linear(&root / "head", width, features))
            }
        };
        let layer = |(index, &block): (usize, _)| Layer::new(&root / "layers" / index, block, width);
        let layers = model.blocks.iter().enumerate().map(layer).collect();
        let positions = root.zeros("positions", &[model.length, width]);
        let norm = nn::layer_norm(&root / "norm", vec![width], Default::default());
        // Afterwards, since tch makes batch norm's statistics in f32 whatever the store's kind.
        root.set_kind(model.kind);
        initialise(vs, model, seed);
        let expert = Box::new(|rows: &Tensor, weights: &[Tensor]| rows.mm(&weights[0]).tanh().mm(&weights[1]));
        Self { embed, positions, layers, norm, head, expert, is_training: true, sends_to_experts }
    }

    pub fn embed(&self, batch: &Batch) -> Tensor {
        self.embed.forward(&batch.inputs) + &self.positions
    }

    /// Takes and returns `[rows, length, width]`.
    pub fn layer(&self, index: usize, x: &Tensor, batch: &Batch) -> Tensor {
        x + match &self.layers[index] {
            Layer::Mlp { up, down } => x.apply(up).gelu("none").apply(down),
            Layer::Attention { projections, out, heads, is_written_out } => {
                let parts = match &projections[..] {
                    [fused] => x.apply(fused).chunk(3, -1),
                    all => all.iter().map(|it| x.apply(it)).collect(),
                };
                let [q, k, v] = [0, 1, 2].map(|at| parts[at].unflatten(-1, [*heads, -1]).transpose(1, 2));
                attend(&q, &k, &v, batch.mask.as_ref(), *is_written_out).transpose(1, 2).flatten(2, 3).apply(out)
            }
            Layer::LayerNorm(norm) => x.apply(norm).sin(),
            Layer::BatchNorm(norm) => x.transpose(1, 2).apply_t(norm, self.is_training).transpose(1, 2).sin(),
            Layer::Lstm(lstm) => lstm.seq(x).0,
            Layer::Experts { router, stacks, popular, top } => {
                let tokens = x.flatten(0, 1);
                let shares = tokens.apply(router).softmax(-1, None);
                let (gates, chosen) = shares.narrow(1, 0, *popular).topk(*top, -1, true, true);
                self.mix(&tokens, &chosen, &gates, stacks).reshape_as(x)
            }
        }
    }

    fn mix(&self, tokens: &Tensor, chosen: &Tensor, gates: &Tensor, stacks: &[Tensor; 2]) -> Tensor {
        if self.sends_to_experts {
            return mixture_of_experts(tokens, chosen, gates, &stacks.each_ref(), &self.expert).unwrap();
        }
        let term = |index: i64| {
            let share = (gates * chosen.eq(index)).sum_dim_intlist(1, true, None);
            (self.expert)(tokens, &stacks.each_ref().map(|it| it.get(index))) * share
        };
        (1..stacks[0].size()[0]).fold(term(0), |sum, index| sum + term(index))
    }

    pub fn loss(&self, hidden: &Tensor, batch: &Batch) -> Tensor {
        let (output, targets) = (hidden.apply(&self.norm).apply(&self.head), &batch.targets);
        if targets.is_floating_point() {
            return output.mse_loss(targets, Reduction::Mean);
        }
        output.flatten(0, 1).cross_entropy_loss::<Tensor>(&targets.flatten(0, 1), None, Reduction::Mean, IGNORED, 0.0)
    }

    /// The whole forward pass, which no habit sees.
    pub fn forward(&self, batch: &Batch) -> Tensor {
        self.loss(&(0..self.layers.len()).fold(self.embed(batch), |x, index| self.layer(index, &x, batch)), batch)
    }
}

fn attend(q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<&Tensor>, is_written_out: bool) -> Tensor {
    if !is_written_out {
        return Tensor::scaled_dot_product_attention(q, k, v, mask, 0.0, mask.is_none(), None, false);
    }
    let length = q.size()[2];
    let causal = Tensor::full([length, length], f64::NEG_INFINITY, (q.kind(), q.device())).triu(1);
    (q.matmul(&k.transpose(2, 3)) * 0.5 + mask.unwrap_or(&causal)).softmax(-1, None).matmul(v)
}
