//! Models that the planner was not designed for, in ordinary tch. `benches/planning.rs` runs them at a larger size.

use tch::{Device, Kind, Reduction, Tensor, nn};
use tch_dtensor::{Mesh, Result, Workload, mixture_of_linear_experts};

pub type Loss = Box<dyn Fn(&[Tensor]) -> Tensor>;

const HEADS: i64 = 4;

#[derive(Clone, Copy)]
pub struct Size {
    pub width: i64,
    pub layers: usize,
    pub samples: i64,
    /// The side of an image in patches. A text has its square in tokens.
    pub side: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// A T5: the first block of each stack makes a position bias that all its blocks add, and each block looks for overflow.
    EncoderDecoder,
    VisionTransformer,
    UNet,
    /// A decoder whose weights are frozen, with low-rank adapters on its attention.
    Adapters,
    Experts,
}

impl Shape {
    pub const ALL: [Self; 5] =
        [Self::EncoderDecoder, Self::VisionTransformer, Self::UNet, Self::Adapters, Self::Experts];

    pub fn model(self, root: &nn::Path, size: Size) -> Loss {
        match self {
            Self::EncoderDecoder => encoder_decoder(root, size),
            Self::VisionTransformer => vision_transformer(root, size),
            Self::UNet => u_net(root, size),
            Self::Adapters | Self::Experts => decoder(root, size, self),
        }
    }

    pub fn batch(self, Size { width, samples, side, .. }: Size) -> Vec<Tensor> {
        let count =
            |shape: &[i64]| Tensor::arange(shape.iter().product::<i64>(), (Kind::Int64, Device::Cpu)).view(shape);
        let tokens = |shift: i64| (count(&[samples, side * side]).square() + shift).remainder(2 * width);
        let images = |shift: i64| (count(&[samples, 3, 4 * side, 4 * side]) + shift).to_kind(Kind::Float).sin();
        match self {
            Self::VisionTransformer => vec![images(0), count(&[samples]).remainder(10)],
            Self::UNet => vec![images(0), images(1)],
            _ => vec![tokens(0), tokens(5)],
        }
    }

    pub fn workload(self, size: Size) -> Workload<'static> {
        let forms = Vec::from_iter(self.batch(size).iter().map(|it| (it.size(), it.kind())));
        let forms = Vec::from_iter(forms.iter().map(|(shape, kind)| (&shape[..], *kind)));
        Workload::new(&forms, move |root| self.model(root, size))
    }
}

/// Forward and backward of a batch, whose mean loss it returns.
pub fn backward(mesh: &Mesh, micro_batches: usize, batch: &[Tensor], loss: &Loss) -> Result<f64> {
    let parts = Vec::from_iter(batch.iter().map(|it| it.tensor_split(micro_batches as i64, 0)));
    let shard = |part: &Tensor| {
        let rows = mesh.shard_batch(&part.to_device(mesh.device()), "dp")?;
        if rows.dim() > 1 { mesh.shard(&rows, "cp", 1) } else { Ok(rows) }
    };
    let losses = mesh.pipeline("pp", micro_batches, |index| -> Result<Tensor> {
        let part = parts.iter().map(|it| shard(&it[index])).collect::<Result<Vec<_>>>()?;
        Ok(loss(&part) * (part[0].size()[0] as f64 / batch[0].size()[0] as f64))
    })?;
    Ok(losses.iter().sum())
}

fn linear(path: nn::Path, inputs: i64, outputs: i64) -> nn::Linear {
    nn::linear(path, inputs, outputs, nn::LinearConfig { bias: false, ..Default::default() })
}

fn norm(path: nn::Path, width: i64) -> nn::LayerNorm {
    nn::layer_norm(path, vec![width], Default::default())
}

fn heads(x: Tensor) -> Tensor {
    let (samples, tokens, width) = x.size3().unwrap();
    x.view([samples, tokens, HEADS, width / HEADS]).transpose(1, 2)
}

fn attend([q, k, v]: [Tensor; 3], is_causal: bool) -> Tensor {
    let mixed = Tensor::scaled_dot_product_attention::<Tensor>(&q, &k, &v, None, 0.0, is_causal, None, false);
    mixed.transpose(1, 2).flatten(2, 3)
}

fn mlp(path: nn::Path, width: i64) -> impl Fn(&Tensor) -> Tensor + use<> {
    let (up, down) = (linear(&path / "up", width, 4 * width), linear(&path / "down", 4 * width, width));
    let norm = norm(&path / "norm", width);
    move |x| x + x.apply(&norm).apply(&up).gelu("none").apply(&down)
}

fn cross_entropy(logits: Tensor, targets: &Tensor) -> Tensor {
    logits.flatten(0, -2).cross_entropy_loss::<Tensor>(&targets.flatten(0, -1), None, Reduction::Mean, -100, 0.0)
}

struct BiasedAttention {
    norm: nn::LayerNorm,
    projections: [nn::Linear; 4],
    distances: Option<nn::Embedding>,
}

impl BiasedAttention {
    fn new(path: nn::Path, width: i64, makes_bias: bool) -> Self {
        Self {
            norm: norm(&path / "norm", width),
            projections: ["q", "k", "v", "o"].map(|name| linear(&path / name, width, width)),
            distances: makes_bias.then(|| nn::embedding(&path / "distances", 8, HEADS, Default::default())),
        }
    }

    /// Without a `memory` it attends to `x`. It makes the `bias` if that is missing.
    fn forward(&self, x: &Tensor, memory: Option<&Tensor>, mask: &Tensor, bias: &mut Option<Tensor>) -> Tensor {
        let ([q, k, v, o], normed) = (&self.projections, x.apply(&self.norm));
        let source = memory.unwrap_or(&normed);
        let [q, k, v] = [normed.apply(q), source.apply(k), source.apply(v)].map(heads);
        let mut scores = Tensor::einsum("bnqd,bnkd->bnqk", &[q, k], None::<i64>);
        let (_, _, queries, keys) = scores.size4().unwrap();
        scores += &*bias.get_or_insert_with(|| {
            let positions = |count: i64| Tensor::arange(count, (Kind::Int64, x.device()));
            let distances = (positions(keys) - positions(queries).unsqueeze(1)).clamp(-4, 3) + 4;
            match &self.distances {
                Some(table) => distances.apply(table).permute([2, 0, 1]).unsqueeze(0) + mask,
                None => Tensor::zeros([1, HEADS, queries, keys], (Kind::Float, x.device())) + mask,
            }
        });
        x + scores.softmax(-1, None).matmul(&v).transpose(1, 2).contiguous().view_as(x).apply(o)
    }
}

fn encoder_decoder(root: &nn::Path, Size { width, layers, .. }: Size) -> Loss {
    let stack = |name: &str, is_decoder: bool| {
        let block = |index: usize| {
            let path = root / name / "block" / index;
            let cross = is_decoder.then(|| BiasedAttention::new(&path / "cross", width, false));
            (BiasedAttention::new(&path / "own", width, index == 0), cross, mlp(&path / "mlp", width))
        };
        let (blocks, norm) = (Vec::from_iter((0..layers).map(block)), norm(root / name / "norm", width));
        move |mut x: Tensor, memory: Option<&Tensor>| {
            let (samples, tokens, _) = x.size3().unwrap();
            let open = Tensor::zeros([samples, 1, tokens, tokens], (Kind::Float, x.device()));
            let mask = if is_decoder { open.full_like(-1e4).triu(1) } else { open.shallow_clone() };
            let (mut own_bias, mut cross_bias) = (None, None);
            for (own, cross, mlp) in &blocks {
                x = own.forward(&x, None, &mask, &mut own_bias);
                if let Some(cross) = cross {
                    x = cross.forward(&x, memory, &open, &mut cross_bias);
                }
                x = mlp(&x);
                if bool::try_from(x.isinf().any()).unwrap() {
                    x = x.clamp(-1e4, 1e4);
                }
            }
            x.apply(&norm)
        }
    };
    let (encoder, decoder) = (stack("encoder", false), stack("decoder", true));
    let shared = nn::embedding(root / "shared", 2 * width, width, Default::default());
    Box::new(move |batch| {
        let memory = encoder(batch[0].apply(&shared), None);
        let hidden = decoder(batch[1].apply(&shared), Some(&memory)) / (width as f64).sqrt();
        cross_entropy(hidden.linear(&shared.ws, None::<Tensor>), &batch[0])
    })
}

fn vision_transformer(root: &nn::Path, Size { width, layers, side, .. }: Size) -> Loss {
    let patches = nn::conv2d(root / "patches", 3, width, 4, nn::ConvConfig { stride: 4, ..Default::default() });
    let class = root.randn("class", &[1, 1, width], 0.0, 0.02);
    let positions = root.randn("positions", &[1, side * side + 1, width], 0.0, 0.02);
    let block = |index: usize| {
        let path = root / "blocks" / index;
        let [qkv, out] = [("qkv", 3 * width), ("out", width)]
            .map(|(name, to)| nn::linear(&path / name, width, to, Default::default()));
        let (norm, mlp) = (norm(&path / "norm", width), mlp(&path / "mlp", width));
        move |x: Tensor| {
            let all = x.apply(&norm).apply(&qkv).unflatten(-1, [3, HEADS, -1]).permute([2, 0, 3, 1, 4]);
            mlp(&(x + attend([0, 1, 2].map(|part| all.get(part)), false).apply(&out)))
        }
    };
    let (blocks, head) = (Vec::from_iter((0..layers).map(block)), linear(root / "head", width, 10));
    Box::new(move |batch| {
        let patches = batch[0].apply(&patches).flatten(2, 3).transpose(1, 2);
        let x = Tensor::cat(&[class.expand([patches.size()[0], 1, width], false), patches], 1) + &positions;
        cross_entropy(blocks.iter().fold(x, |x, block| block(x)).select(1, 0).apply(&head), &batch[1])
    })
}

fn u_net(root: &nn::Path, Size { width, .. }: Size) -> Loss {
    let block = |path: nn::Path, inputs: i64, outputs: i64| {
        let same = nn::ConvConfig { padding: 1, ..Default::default() };
        let [first, second] = [("first", inputs), ("second", outputs)]
            .map(|(name, from)| nn::conv2d(&path / name, from, outputs, 3, same));
        let norm = nn::group_norm(&path / "norm", 2, outputs, Default::default());
        move |x: &Tensor| x.apply(&first).apply(&norm).silu().apply(&second).silu()
    };
    let [top, middle, bottom] = [8, 4, 2].map(|part| width / part);
    let down =
        [(0, 3, top), (1, top, middle), (2, middle, bottom)].map(|(it, from, to)| block(root / "down" / it, from, to));
    let up = [(0, bottom, middle), (1, middle, top)].map(|(it, from, to)| block(root / "up" / it, from + to, to));
    let out = nn::conv2d(root / "out", top, 3, 1, Default::default());
    Box::new(move |batch| {
        let mut skips = vec![down[0](&batch[0])];
        for block in &down[1..] {
            skips.push(block(&skips[skips.len() - 1].max_pool2d_default(2)));
        }
        let mut x = skips.pop().unwrap();
        for (block, skip) in up.iter().zip(skips.iter().rev()) {
            x = block(&Tensor::cat(&[&x.upsample_nearest2d(&skip.size()[2..], None, None), skip], 1));
        }
        x.apply(&out).mse_loss(&batch[1], Reduction::Mean)
    })
}

fn experts(path: nn::Path, width: i64) -> impl Fn(&Tensor) -> Tensor + use<> {
    let (router, norm) = (linear(&path / "router", width, 8), norm(&path / "norm", width));
    let [up, down] = [("up", [8, 2 * width, width]), ("down", [8, width, 2 * width])]
        .map(|(name, shape)| (&path / "experts").randn(name, &shape, 0.0, 0.02));
    move |x| {
        let tokens = x.apply(&norm).flatten(0, 1);
        let (gates, chosen) = tokens.apply(&router).softmax(-1, None).topk(2, -1, true, true);
        let mixed = mixture_of_linear_experts(&tokens, &chosen, &gates, &[&up, &down], |rows, linear| {
            linear(&linear(rows, 0).gelu("none"), 1)
        });
        x + mixed.unwrap().view_as(x)
    }
}

fn decoder(root: &nn::Path, Size { width, layers, .. }: Size, shape: Shape) -> Loss {
    let base = |layer: nn::Linear| nn::Linear { ws: layer.ws.set_requires_grad(shape != Shape::Adapters), bs: None };
    let embed = nn::embedding(root / "embed", 2 * width, width, Default::default());
    let _ = embed.ws.set_requires_grad(shape != Shape::Adapters);
    let block = |index: usize| {
        let path = root / "blocks" / index;
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| {
            let (path, base) = (&path / name, base(linear(&path / name, width, width)));
            let adapter = (shape == Shape::Adapters)
                .then(|| (linear(&path / "lora_a", width, 4), linear(&path / "lora_b", 4, width)));
            move |x: &Tensor| adapter.iter().fold(x.apply(&base), |y, (a, b)| y + x.apply(a).apply(b))
        });
        let norm = move |x: &Tensor| x.layer_norm::<Tensor>([width], None, None, 1e-5, false);
        let mlp: Box<dyn Fn(&Tensor) -> Tensor> = match shape {
            Shape::Experts => Box::new(experts(&path / "mlp", width)),
            _ => {
                let (up, down) =
                    (base(linear(&path / "up", width, 4 * width)), base(linear(&path / "down", 4 * width, width)));
                Box::new(move |x| x + norm(x).apply(&up).gelu("none").apply(&down))
            }
        };
        move |x: Tensor| {
            let normed = norm(&x);
            mlp(&(x + o(&attend([q(&normed), k(&normed), v(&normed)].map(heads), true))))
        }
    };
    let (blocks, head) = (Vec::from_iter((0..layers).map(block)), base(linear(root / "head", width, 2 * width)));
    Box::new(move |batch| {
        cross_entropy(blocks.iter().fold(batch[0].apply(&embed), |x, block| block(x)).apply(&head), &batch[1])
    })
}
