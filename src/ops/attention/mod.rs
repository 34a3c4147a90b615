//! Scaled dot-product attention, split by batch, by head and along the sequence.
//!
//! Key and value may have fewer heads than the query; the query heads that share a key head are a *group*. The kernels'
//! rules allow cuts of the batch, and cuts of the heads that keep each group on one rank. Any other call is
//! redistributed to that form above autograd, or else runs on local tensors.

mod blocks;
mod cpu;
mod decoding;
mod documents;
mod dropout;
mod heads;
mod inputs;
mod operands;
mod packed;
mod sequence;

use tch::Tensor;

use self::operands::{Attention, MASK};
pub use self::packed::packed_attention;
use super::entry::{Quirks, Table, elements, one};
use super::site::accumulator;
use crate::ffi::devices::{autocast_operand, without_autocast};
use crate::ffi::{Op, Value, Values, values};
use crate::rules::{Call, Number, Rule, sig};
use crate::tensor::Sharded;
use crate::trace::Label;
use crate::{Error, Result};

/// The efficient kernel reads a mask's rows in words of up to this many elements.
const ALIGNMENT: i64 = 8;

pub(super) fn register(table: &mut Table) {
    let forward = |call: &Call| attention(call, "b h _ _ -> b h ~, b h ~, ~", false);
    let backward = |signature: &'static str| move |call: &Call| attention(call, signature, true);
    let aligned = |it: &mut Quirks| it.arrange = Some(align_mask);
    let unseeded = |it: &mut Quirks| it.uninitialized = &["philox_seed", "philox_offset"];

    table.ops("scaled_dot_product_attention").redirect(for_any_mesh).quirk(|it| it.colocates = true);
    table
        .ops("_scaled_dot_product_flash_attention_for_cpu")
        .rule(forward)
        .faster(cpu::attention)
        .fake(fake_results)
        .multiplications(|_, _, shapes| 2.0 * product(shapes[0], shapes[1]));
    table
        .ops("_scaled_dot_product_flash_attention.default _scaled_dot_product_cudnn_attention")
        .rule(move |call| forward(call).filter(|_| !call.flag("return_debug_mask")))
        .intercept(refuse_dropout);
    table.ops("_scaled_dot_product_efficient_attention").rule(forward).intercept(refuse_dropout).quirk(aligned);
    table
        .ops("_scaled_dot_product_flash_attention_for_cpu_backward")
        .rule(backward("b h ~, b h ~, b h ~, b h ~, b h ~, b h ~, b h _ _ -> b h ~"))
        .faster(cpu::attention)
        .fake(|_, arguments| Ok(Some(values(like_each(&arguments[1..4])?))))
        .multiplications(|_, _, shapes| 5.0 * product(shapes[1], shapes[2]));
    table
        .ops("_scaled_dot_product_flash_attention_backward")
        .rule(backward("b h ~, b h ~, b h ~, b h ~, b h ~, b h ~, ~ -> b h ~"))
        .quirk(unseeded);
    table
        .ops("_scaled_dot_product_efficient_attention_backward")
        .rule(backward("b h ~, b h ~, b h ~, b h ~, b h _ _, b h ~, b h ~, ~ -> b h ~"))
        .quirk(aligned)
        .quirk(unseeded);
    table
        .ops("_scaled_dot_product_cudnn_attention_backward")
        .rule(backward("b h ~, b h ~, b h ~, b h ~, b h ~, b h ~, ~, ~, b h _ _, ~ -> b h ~"))
        .quirk(unseeded);
}

fn for_any_mesh(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let (operands, options) = arguments.split_at(MASK + 1);
    let operands: Vec<Tensor> = operands.iter().map_while(Value::to_tensor).collect();
    let sharded = operands.iter().find_map(|it| Sharded::of(it).transpose()).transpose()?;
    let Some(mesh) = sharded.filter(|_| operands.len() >= MASK).map(|it| it.mesh().clone()) else { return Ok(None) };
    let mut call = Attention { op, mesh, operands, options, documents: None };
    let have_four_dims = call.operands[..MASK].iter().all(|it| it.dim() == 4);
    if !(call.has_dropout() || have_four_dims && (call.cuts_sequence()? || call.splits_groups()?)) {
        return Ok(None);
    }
    call.operands = call.operands.iter().map(autocast_operand).collect::<Result<_>>()?;
    without_autocast(call.operands[0].device(), || {
        if call.is_regular() {
            one(call.attend()?)
        } else if call.has_dropout() {
            one(call.with_dropout()?)
        } else {
            Ok(None)
        }
    })
}

impl Attention<'_> {
    /// Runs a call that [is regular](Attention::is_regular).
    fn attend(mut self) -> Result<Tensor> {
        if self.splits_groups()? {
            self.ungroup()?;
        }
        if let Some(head_cut) = self.head_cut_for_sequence()? {
            return self.by_heads(head_cut, Self::attend);
        }
        if self.documents.is_some() {
            return self.by_queries();
        }
        match (self.cuts_sequence()?, self.has_dropout()) {
            (true, false) => self.by_queries(),
            (true, true) => {
                self.gather_keys()?;
                self.with_dropout()
            }
            (false, true) => self.with_dropout(),
            (false, false) => self.call(&self.operands, self.is_causal()),
        }
    }
}

fn attention(call: &Call, signature: &str, combined: bool) -> Option<Rule> {
    let rule = if combined { sig(signature) } else { Rule { combine: vec![None], ..sig(signature) } };
    (call.number("dropout_p")? == Number::Zero).then_some(rule)
}

fn refuse_dropout(op: &'static Op, arguments: &[Value], _: &Label) -> Result<Option<Values>> {
    if op.argument(arguments, "dropout_p").and_then(Value::float) == Some(0.0) {
        return Ok(None);
    }
    let reason = "it draws its dropout mask from each rank's own generator";
    Err(Error::refused(&op.name, reason, "Call scaled_dot_product_attention"))
}

/// Pads the mask's rows as libtorch does before it calls the kernel. A mask of `[.., 15]` gets the stride 16.
fn align_mask(op: &Op, arguments: &mut [Value]) -> Result<()> {
    let Some(index) = op.position("attn_bias") else { return Ok(()) };
    let Some(mask) = arguments[index].to_tensor() else { return Ok(()) };
    let (shape, strides) = (mask.size(), mask.stride());
    let Some(((&width, _), (&last, others))) = shape.split_last().zip(strides.split_last()) else { return Ok(()) };
    if last == 1 && others.iter().all(|stride| stride % ALIGNMENT == 0) {
        return Ok(());
    }
    let mut repeated = (0..).zip(others).filter(|&(dim, &stride)| stride == 0 && shape[dim as usize] > 0);
    let distinct = repeated.try_fold(mask, |mask, (dim, _)| mask.f_narrow(dim, 0, 1))?;
    let padded = distinct.f_constant_pad_nd([0, -width & (ALIGNMENT - 1)])?.f_contiguous()?;
    arguments[index] = padded.f_narrow(-1, 0, width)?.f_expand(&shape, false)?.into();
    Ok(())
}

/// The number of multiplications in the product of the queries and the keys.
fn product(query: &[i64], key: &[i64]) -> f64 {
    elements(query) * key.get(2).map_or(0.0, |&length| length as f64)
}

fn like_each(tensors: &[Value]) -> Result<Vec<Tensor>> {
    Ok(tensors.iter().filter_map(Value::tensor).map(|it| it.f_empty_like()).collect::<Result<_, _>>()?)
}

/// Fake tensors for the result and for each query's logsumexp.
fn fake_results(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let query = op.tensor(arguments, "query")?;
    let (batch, heads, length, _) = query.size4()?;
    let statistics = Tensor::f_empty([batch, length, heads], (accumulator(query.f_kind()?), query.device()))?;
    Ok(Some(values([query.f_empty_like()?, statistics.f_transpose(1, 2)?])))
}
