//! What the crate's own attention kernels read, and the steps that they share.

use pulp::Simd;

use crate::ops::simd::{Element, Rows, Scan};

/// The result and the logsumexp.
pub(super) type Results<E> = (Rows<E>, Rows<f32>);

/// Heads and groups are numbered through the whole batch.
pub(super) struct Inputs<E> {
    pub query: Rows<E>,
    pub key: Rows<E>,
    pub value: Rows<E>,
    pub mask: Option<Rows<f32>>,
    pub is_causal: bool,
    pub scale: f32,
    pub heads_per_group: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
}

impl<E: Element<Real = f32>> Inputs<E> {
    /// How many keys a query sees.
    #[inline(always)]
    pub(super) fn seen_by(&self, query: usize) -> usize {
        if self.is_causal { self.keys.min(query + 1) } else { self.keys }
    }

    /// The scores of one query, from its row of the product.
    #[inline(always)]
    pub(super) fn masked<'a>(&self, product: &'a mut [f32], head: usize, query: usize) -> &'a [f32] {
        let scores = &mut product[..self.seen_by(query)];
        if let Some(mask) = &self.mask {
            for (score, addend) in scores.iter_mut().zip(mask.row(head * self.queries + query)) {
                *score += addend;
            }
        }
        scores
    }
}

/// The greatest of a query's scores, and the sum of `exp(score - greatest)`. As in libtorch, a query that sees no key gets
/// weights of zero.
#[inline(always)]
pub(super) fn softmax_terms<S: Simd>(simd: S, scores: &[f32]) -> (f64, f64) {
    let max = Scan::of(simd, scores, &[], f32::MIN).max;
    match Scan::of(simd, scores, &[], max).sum {
        0.0 => (0.0, 1.0),
        sum => (f64::from(max), sum),
    }
}
