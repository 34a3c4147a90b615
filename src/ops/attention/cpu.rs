//! The crate's own attention kernel, for AMD's CPUs. libtorch's multiplies small blocks in MKL, which is slow on those.
//!
//! It takes [`SIDE`] queries at a time, with all the keys that they see, and computes in f32. Backward computes the weights
//! `p = exp(q k - logsumexp)` again. The scores' gradient is then `p * (g v - g out)`, for the result's gradient `g`.
#![allow(unsafe_code)]

use std::ops::Range;

use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use tch::{Device, Kind, Tensor};

use super::blocks::{Block, SIDE};
use super::decoding;
use super::inputs::{Inputs, Results, softmax_terms};
use crate::Result;
use crate::ffi::{Op, Value, Values, on_local_tensors, parallel_for, values};
use crate::ops::cpu::CPU;
use crate::ops::faster::{common_kind, in_f32};
use crate::ops::simd::{Element, RowGradient, Rows};

/// Fewer queries would not pay for copying the keys, and take the [kernel for decoding](super::decoding).
const FEWEST_QUERIES: i64 = 16;

/// For the forward op and the backward op. An invalid call is left to libtorch, which raises its own error.
pub(super) fn attention(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let is_faster = |call: &Call| match call.query.size()[2] {
        FEWEST_QUERIES.. => CPU.own_attention,
        _ => CPU.own_gemv && call.saved.is_none() && call.query.kind() != Kind::Half,
    };
    // As with products, a program's plain f32 tensors keep libtorch's results.
    let is_ours = |call: &Call| is_faster(call) && (on_local_tensors() || call.query.kind() != Kind::Float);
    match Call::of(op, arguments).filter(is_ours) {
        Some(call) => call.run().map(|results| Some(values(results))),
        None => in_f32(op, arguments),
    }
}

struct Call {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Option<Tensor>,
    is_causal: bool,
    scale: f32,
    /// In backward: the result's gradient, the result and the logsumexp.
    saved: Option<[Tensor; 3]>,
}

impl Call {
    /// `None` unless the kernel can take the call.
    fn of(op: &Op, arguments: &[Value]) -> Option<Self> {
        let argument = |name| op.argument(arguments, name);
        let tensor = |name| argument(name)?.to_tensor();
        let (query, key, value, mask) = (tensor("query")?, tensor("key")?, tensor("value")?, tensor("attn_mask"));
        let saved = (|| Some([tensor("grad_out")?, tensor("out")?, tensor("logsumexp")?]))();
        let ((batch, heads, queries, width), (_, groups, keys, _)) = (query.size4().ok()?, key.size4().ok()?);
        let alike = [&query, &key, &value].into_iter().chain(saved.iter().flat_map(|it| &it[..2]));
        let kind = common_kind(&Vec::from_iter(alike.map(Tensor::shallow_clone)))?;
        let fits_mask = |mask: &Tensor| {
            let is_float = common_kind(&[mask.shallow_clone()]).is_some_and(|it| it == kind || it == Kind::Float);
            is_float && [2, 4].contains(&mask.dim()) && mask.f_expand([batch, heads, queries, keys], false).is_ok()
        };
        let fits_saved = |[grad, out, logsumexp]: &[Tensor; 3]| {
            [grad.size(), out.size()] == [query.size(), query.size()]
                && (logsumexp.size(), logsumexp.kind()) == (vec![batch, heads, queries], Kind::Float)
        };
        let fits = matches!(kind, Kind::Float | Kind::BFloat16 | Kind::Half)
            && query.numel() * key.numel() > 0
            && heads % groups == 0
            && [key.size(), value.size()] == [[batch, groups, keys, width]; 2]
            && mask.iter().all(fits_mask)
            && saved.iter().all(fits_saved)
            && argument("dropout_p")?.float() == Some(0.0);
        let is_causal = argument("is_causal")?.int() == Some(1);
        let scale = argument("scale")?.float().unwrap_or((width as f64).sqrt().recip()) as f32;
        fits.then_some(Self { query, key, value, mask, is_causal, scale, saved })
    }

    fn run(&self) -> Result<Vec<Tensor>> {
        match self.query.f_kind()? {
            Kind::BFloat16 => self.run_as::<bf16>(Some(decoding::forward)),
            Kind::Half => self.run_as::<f16>(None),
            _ => self.run_as::<f32>(Some(decoding::forward)),
        }
    }

    fn run_as<E: Element<Real = f32>>(&self, of_few: Option<decoding::Kernel<E>>) -> Result<Vec<Tensor>> {
        let ((batch, heads, queries, width), (_, groups, keys, _)) = (self.query.size4()?, self.key.size4()?);
        let mask = |mask: &Tensor| Rows::like(&mask.f_to_kind(Kind::Float)?, &[batch, heads, queries, keys]);
        let inputs = &Inputs::<E> {
            query: Rows::new(&self.query)?,
            key: Rows::new(&self.key)?,
            value: Rows::new(&self.value)?,
            mask: self.mask.as_ref().map(mask).transpose()?,
            is_causal: self.is_causal,
            scale: self.scale,
            heads_per_group: (heads / groups) as usize,
            queries: queries as usize,
            keys: keys as usize,
            width: width as usize,
        };
        let Some([grad, out, logsumexp]) = &self.saved else {
            let logsumexp = heads_inside(&[batch, queries, heads], Kind::Float)?;
            let mut out = self.query.f_empty_like()?;
            if out.stride()[3] != 1 {
                out = heads_inside(&[batch, queries, heads, width], E::KIND)?;
            }
            let results = &(Rows::new(&out)?, Rows::new(&logsumexp.f_unsqueeze(-1)?)?);
            let blocks = (batch * heads) as usize * inputs.queries.div_ceil(SIDE);
            match of_few.filter(|_| queries < FEWEST_QUERIES) {
                Some(forward) => parallel_for((batch * groups) as usize, 1, &|groups| forward(inputs, results, groups)),
                None => parallel_for(blocks, 1, &|blocks| CPU.simd.dispatch(Forward { inputs, results, blocks })),
            }
            return Ok(vec![out, logsumexp]);
        };
        let saved = &(Rows::new(grad)?, Rows::new(out)?, Rows::new(&logsumexp.f_unsqueeze(-1)?)?);
        let of_keys = || heads_inside(&[batch, keys, groups, width], E::KIND);
        let grads = [heads_inside(&[batch, queries, heads, width], E::KIND)?, of_keys()?, of_keys()?];
        let results = &[Rows::new(&grads[0])?, Rows::new(&grads[1])?, Rows::new(&grads[2])?];
        let backward = |groups| CPU.simd.dispatch(Backward { inputs, saved, results, groups });
        parallel_for((batch * groups) as usize, 1, &backward);
        Ok(grads.into())
    }
}

/// libtorch's results lie in memory as `[batch, positions, heads, ..]`, and have the two dims swapped.
fn heads_inside(in_memory: &[i64], kind: Kind) -> Result<Tensor> {
    Ok(Tensor::f_empty(in_memory, (kind, Device::Cpu))?.f_transpose(1, 2)?)
}

/// The `count` keys or values of a group, as the columns of `block`.
#[inline(always)]
fn load_columns<E: Element<Real = f32>>(block: &mut Block, from: &Rows<E>, group: usize, count: usize) {
    let mut wide = vec![0.0; from.width()];
    for key in 0..count {
        block.set_column(key, E::widen(from.row(group * count + key), &mut wide));
    }
}

/// Copies `count` rows from `first` on into `block`, times `factor`.
#[inline(always)]
fn load<E: Element<Real = f32>>(block: &mut Block, from: &Rows<E>, [first, count]: [usize; 2], factor: f32) {
    let mut wide = vec![0.0; from.row(first).len()];
    for row in 0..count {
        for (to, value) in block.row(row).iter_mut().zip(E::widen(from.row(first + row), &mut wide)) {
            *to = value * factor;
        }
    }
}

/// The reverse of [`load`].
///
/// # Safety
/// Nothing else may use those rows meanwhile.
#[inline(always)]
unsafe fn store<E: Element<Real = f32>>(block: &mut Block, to: &Rows<E>, [first, count]: [usize; 2], factor: f32) {
    let mut wide = vec![0.0; to.row(first).len()];
    for row in 0..count {
        // SAFETY: the caller's promise.
        let out = unsafe { to.row_mut(first + row) };
        for (to, value) in E::staging(out, &mut wide).iter_mut().zip(block.row(row)) {
            *to = *value * factor;
        }
        E::narrow(&wide, out);
    }
}

/// Writes `scale * exp(scores - max)`, and zeros for the other keys up to `keys`.
#[inline(always)]
fn write_weights<S: Simd>(simd: S, scores: &[f32], [max, scale]: [f64; 2], keys: usize, row: &mut [f32]) {
    let (seen, unseen) = row[..keys.next_multiple_of(SIDE)].split_at_mut(scores.len());
    RowGradient { max, scale, upstream: 0.0 }.write(simd, scores, &[], seen);
    unseen.fill(0.0);
}

struct Forward<'a, E> {
    inputs: &'a Inputs<E>,
    results: &'a Results<E>,
    /// The blocks of queries, numbered through all heads.
    blocks: Range<usize>,
}

impl<E: Element<Real = f32>> WithSimd for Forward<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (inputs, (result, logsumexp)) = (self.inputs, self.results);
        let &Inputs { queries, keys, width, .. } = inputs;
        let (mut key_columns, mut value, mut loaded) = (Block::zeros(width, keys), Block::zeros(keys, width), None);
        let [mut query, mut out, mut product, mut weights] =
            [width, width, keys, keys].map(|it| Block::zeros(SIDE, it));
        for block in self.blocks {
            let (head, start) = (block / queries.div_ceil(SIDE), block % queries.div_ceil(SIDE) * SIDE);
            let (group, count) = (head / inputs.heads_per_group, SIDE.min(queries - start));
            let (first, seen) = (head * queries + start, inputs.seen_by(start + count - 1));
            if loaded.replace(group) != Some(group) {
                load_columns(&mut key_columns, &inputs.key, group, keys);
                load(&mut value, &inputs.value, [group * keys, keys], 1.0);
            }
            load(&mut query, &inputs.query, [first, count], inputs.scale);
            product.multiply(simd, query.as_is(), &key_columns, [count, width, seen], false);
            for row in 0..count {
                let scores = inputs.masked(product.row(row), head, start + row);
                let (max, sum) = softmax_terms(simd, scores);
                write_weights(simd, scores, [max, sum.recip()], seen, weights.row(row));
                // SAFETY: the results are new, and this thread alone has these queries.
                unsafe { logsumexp.row_mut(first + row)[0] = (max + sum.ln()) as f32 };
            }
            out.multiply(simd, weights.as_is(), &value, [count, seen, width], false);
            // SAFETY: as above.
            unsafe { store(&mut out, result, [first, count], 1.0) };
        }
    }
}

struct Backward<'a, E> {
    inputs: &'a Inputs<E>,
    /// As in a [`Call`].
    saved: &'a (Rows<E>, Rows<E>, Rows<f32>),
    /// The gradients of the query, the key and the value.
    results: &'a [Rows<E>; 3],
    groups: Range<usize>,
}

impl<E: Element<Real = f32>> WithSimd for Backward<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (inputs, (result_grad, result, logsumexp)) = (self.inputs, self.saved);
        let &Inputs { queries, keys, width, heads_per_group, .. } = inputs;
        let [mut query, mut grad, mut out, mut query_grad] = [(); 4].map(|()| Block::zeros(SIDE, width));
        let [mut product, mut weights] = [(); 2].map(|()| Block::zeros(SIDE, keys));
        let [mut key_columns, mut value_columns] = [(); 2].map(|()| Block::zeros(width, keys));
        for group in self.groups {
            let [mut key, mut key_grad, mut value_grad] = [(); 3].map(|()| Block::zeros(keys, width));
            load(&mut key, &inputs.key, [group * keys, keys], 1.0);
            load_columns(&mut key_columns, &inputs.key, group, keys);
            load_columns(&mut value_columns, &inputs.value, group, keys);
            let heads = group * heads_per_group..(group + 1) * heads_per_group;
            for (head, start) in heads.flat_map(|head| (0..queries).step_by(SIDE).map(move |start| (head, start))) {
                let (first, count) = (head * queries + start, SIDE.min(queries - start));
                let seen = inputs.seen_by(start + count - 1);
                load(&mut query, &inputs.query, [first, count], inputs.scale);
                load(&mut grad, result_grad, [first, count], 1.0);
                load(&mut out, result, [first, count], 1.0);
                product.multiply(simd, query.as_is(), &key_columns, [count, width, seen], false);
                for row in 0..count {
                    let scores = inputs.masked(product.row(row), head, start + row);
                    write_weights(simd, scores, [logsumexp.row(first + row)[0].into(), 1.0], seen, weights.row(row));
                }
                value_grad.multiply(simd, weights.transposed(), &grad, [seen, count, width], true);

                // The weights become the scores' gradient.
                product.multiply(simd, grad.as_is(), &value_columns, [count, width, seen], false);
                for row in 0..count {
                    let mean = dot(simd, grad.row(row), out.row(row));
                    for (weight, of_weight) in weights.row(row).iter_mut().zip(&product.row(row)[..seen]) {
                        *weight *= of_weight - mean;
                    }
                }
                key_grad.multiply(simd, weights.transposed(), &query, [seen, count, width], true);
                query_grad.multiply(simd, weights.as_is(), &key, [count, seen, width], false);
                // SAFETY: the results are new, and this thread alone has this group and its heads.
                unsafe { store(&mut query_grad, &self.results[0], [first, count], inputs.scale) };
            }
            // SAFETY: as above.
            unsafe {
                store(&mut key_grad, &self.results[1], [group * keys, keys], 1.0);
                store(&mut value_grad, &self.results[2], [group * keys, keys], 1.0);
            }
        }
    }
}

/// Of two rows of blocks, which are whole vectors.
#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for (&a, &b) in S::as_simd_f32s(a).0.iter().zip(S::as_simd_f32s(b).0) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    simd.reduce_sum_f32s(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(rng: &mut fastrand::Rng, shape: [i64; 4]) -> Tensor {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_| 4.0 * rng.f32() - 2.0));
        let other = rng.usize(1..4);
        let mut stored = shape;
        stored.swap(2, other);
        Tensor::from_slice(&values).view(stored).transpose(2, other as i64)
    }

    #[test]
    fn any_shape_mask_and_dtype_give_libtorchs_result_and_gradients() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(0);
        for case in 0..90 {
            let sizes: [&[i64]; 6] =
                [&[1, 2], &[1, 2], &[1, 3], &[1, 3, 17, 32, 70], &[1, 33, 64, 150], &[1, 8, 40, 64]];
            let [batch, groups, per_group, queries, keys, width] = sizes.map(|it| it[rng.usize(..it.len())]);
            let (kind, tolerance) = [(Kind::Float, 2e-5), (Kind::BFloat16, 4e-2), (Kind::Half, 5e-3)][case % 3];
            let (of_query, of_key) = ([batch, groups * per_group, queries, width], [batch, groups, keys, width]);
            let [query, key, value, grad] =
                [of_query, of_key, of_key, of_query].map(|it| random(&mut rng, it).to_kind(kind));
            let (is_causal, scale) = (case % 5 < 2, rng.f32() / 4.0);
            let mask = (case % 5 > 2).then(|| random(&mut rng, [batch, 1, queries, keys]));
            // Some queries then see no key.
            let mask = mask.map(|it| it.masked_fill(&it.lt(-1.0), f64::NEG_INFINITY));

            let exact = [&query, &key, &value].map(|it| it.to_kind(Kind::Double).contiguous().set_requires_grad(true));
            let (added, factor) = (mask.as_ref().map(|it| it.to_kind(Kind::Double)), f64::from(scale));
            let expected = Tensor::scaled_dot_product_attention(
                &exact[0],
                &exact[1],
                &exact[2],
                added.as_ref(),
                0.0,
                is_causal,
                factor,
                true,
            );
            (&expected * &grad).sum(None).backward();

            let forward = Call { query, key, value, mask, is_causal, scale, saved: None };
            let [out, logsumexp] = forward.run()?.try_into().unwrap();
            let grads = Call { saved: Some([grad, out.shallow_clone(), logsumexp]), ..forward }.run()?;
            for (found, expected) in
                [out].into_iter().chain(grads).zip([expected].into_iter().chain(exact.map(|it| it.grad())))
            {
                assert!(
                    found.to_kind(Kind::Double).allclose(&expected, tolerance, tolerance, false),
                    "{of_query:?} {of_key:?} {case}"
                );
            }
        }
        Ok(())
    }
}
