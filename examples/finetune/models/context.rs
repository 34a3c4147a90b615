//! Where the tokens of a forward pass stand, and which others each of them attends to.

use tch::{Kind, Tensor};

use super::cache::Cache;
use super::packing::Packing;

pub enum Context<'a> {
    /// Each sequence is one row.
    Whole,
    /// Each sequence holds several rows.
    Packed(&'a Packing),
    /// The tokens are a prompt and the cache is empty, or they are the one token that follows those in the cache.
    Cached(&'a mut Cache),
}

/// A sliding window: each query sees its own key and the `size - 1` before it.
pub struct Window {
    size: i64,
    /// `[seq, seq]`, if attention needs it. All layers share it.
    mask: Option<Tensor>,
}

impl Context<'_> {
    /// Each token's position: `[seq]` if all sequences have the same, or else `[batch, seq]`.
    pub fn positions(&self, tokens: &Tensor) -> Tensor {
        match self {
            Self::Packed(packing) => packing.positions(tokens),
            Self::Cached(cache) if cache.length > 0 => tokens.full_like(cache.length),
            _ => Tensor::arange(tokens.size()[1], (Kind::Int64, tokens.device())),
        }
    }

    pub fn window(&self, size: i64, tokens: &Tensor) -> Window {
        // A window that holds the whole sequence needs no mask, and attention is faster without one.
        let seq = tokens.size()[1];
        let needs_mask = size < seq && !matches!(self, Self::Packed(_));
        let mask = needs_mask.then(|| Tensor::ones([seq, seq], (Kind::Bool, tokens.device())).tril(0).triu(1 - size));
        Window { size, mask }
    }

    /// Causal attention on `[batch, heads, seq, head_width]`. The keys and values may have fewer heads.
    pub fn attention(
        &mut self,
        layer: usize,
        qkv: [&Tensor; 3],
        window: Option<&Window>,
        scale: Option<f64>,
    ) -> Tensor {
        let ([q, k, v], size) = (qkv, window.map(|window| window.size));
        match self {
            Self::Whole => {}
            Self::Packed(packing) => return packing.attention(qkv, size, scale),
            Self::Cached(cache) => {
                let [keys, values] = cache.append(layer, [k, v], size);
                if cache.length > 0 {
                    return Tensor::scaled_dot_product_attention(
                        q,
                        &keys,
                        &values,
                        None::<Tensor>,
                        0.0,
                        false,
                        scale,
                        true,
                    );
                }
            }
        }
        let mask = window.and_then(|window| window.mask.as_ref());
        Tensor::scaled_dot_product_attention(q, k, v, mask, 0.0, mask.is_none(), scale, true)
    }
}
