//! The matrix products of a training step and nothing else, by the fastest kernels that the crate has: what a step would
//! take if all its other work were free.
//!
//! That time bounds a step's speed-up wherever PyTorch uses the same kernels. On an Intel Skylake, the products take 9 ms of the
//! small step and 871 ms of the medium one. They take two thirds of a fine-tuning step, with MKL's packing of their operands;
//! the next largest costs are AdamW and copies, which are bound by memory bandwidth.

mod decoder;
mod support;

use anyhow::Result;
use decoder::{MEDIUM, SMALL, Size};
use support::lazily;
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Mesh, Placement, Plan};

const RANKS: i64 = 2;

/// A linear layer's tokens, inputs and outputs.
type Layer = [i64; 3];

/// One rank's linear layers in a Llama whose attention has `keys` features of keys, and whose MLP has `inner` features.
/// The features are split among `parts` ranks, and the tokens among the others.
fn layers(size: Size, keys: i64, inner: i64, parts: i64) -> Vec<Layer> {
    let (width, tokens) = (size.width, size.batch[0] * size.batch[1] * parts / RANKS);
    let up = |outputs: i64| [tokens, width, outputs / parts];
    let down = |inputs: i64| [tokens, inputs / parts, width];
    let block = [up(width), up(keys), up(keys), down(width), up(inner), up(inner), down(inner)];
    [block.repeat(size.layers), vec![up(size.vocab)]].concat()
}

/// One product forward and two backward for each layer.
fn products(layers: &[Layer], kind: Kind, mesh: &Mesh) -> impl FnMut() + use<> {
    let operands = |&[tokens, inputs, outputs]: &Layer| {
        let random = |shape| Tensor::randn(shape, (kind, Device::Cpu));
        let shapes = [[tokens, inputs], [outputs, inputs], [tokens, outputs]];
        (shapes.map(|shape| random(shape).distribute(mesh, &[Placement::Replicate]).unwrap()), None)
    };
    let mut layers = Vec::from_iter(layers.iter().map(operands));
    move || {
        for ([x, w, dy], results) in &mut layers {
            *results = None;
            *results = Some([x.mm(&w.tr()), dy.mm(w), dy.tr().mm(x)]);
        }
    }
}

fn main() -> Result<()> {
    const SMOLLM2: Size = Size { width: 576, layers: 30, vocab: 49_152, batch: [4, 128] };
    support::run(RANKS as usize, |world, bench| {
        let mesh = world.mesh(&[("all", world.size())])?;
        for (label, size) in [("small", SMALL), ("medium", MEDIUM)] {
            let layers = layers(size, size.width, 4 * size.width, RANKS);
            bench.time_slow(&format!("step/{label}/products"), lazily(|| products(&layers, Kind::Float, &mesh)));
        }
        for (precision, kind) in [("f32", Kind::Float), ("bf16", Kind::BFloat16)] {
            for (split, parts) in [("by_tokens", 1), ("by_features", RANKS)] {
                let (id, layers) =
                    (format!("finetune/{precision}/products/{split}"), layers(SMOLLM2, 192, 1536, parts));
                bench.time_slow(&id, lazily(|| products(&layers, kind, &mesh)));
            }
        }
        Ok(())
    })
}
