//! Ops whose result's shape depends on the data, which no rule can describe. They are rewritten with ops that have
//! rules, so only the mask is gathered, never the values.
//!
//! Each rewrite declines a call that one device would refuse, so that libtorch raises its own error.

use tch::{Kind, Tensor};

use super::entry::{Table, one, tensors};
use crate::Result;
use crate::ffi::{Op, Value, Values};
use crate::tensor::{Sharded, label_of};

pub(super) fn register(table: &mut Table) {
    table.ops("nonzero").rewrite(nonzero).quirk(|it| it.reads_to_host = true);
    // libtorch 2.11 lacks this tag.
    table.ops("_unique").quirk(|it| it.shaped_by_data = true);
    table.ops("repeat_interleave").rewrite(repeated_positions);
    table.ops("masked_select").rewrite(masked_select);
    table.ops("masked_scatter").rewrite(masked_scatter);
    table.ops("masked_scatter_backward").decompose();
    table.ops("take put").rewrite(by_flat_position);
}

/// `result`, written to the first argument if the op is in place.
fn finish(op: &Op, arguments: &[Value], result: &Tensor) -> Result<Option<Values>> {
    let [target] = tensors(arguments);
    let mut target = if op.arguments[0].written { target } else { target.f_empty_like()? };
    target.f_copy_(result)?;
    one(target)
}

/// The positions at which `mask` is not zero, as a plain matrix with one row each.
fn positions(mask: &Tensor) -> Result<Tensor> {
    let mut whole = Tensor::f_empty(mask.size(), (Kind::Bool, mask.device()))?;
    whole.f_copy_(&mask.f_ne(0)?)?;
    Ok(whole.f_nonzero()?)
}

fn nonzero(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [mask] = tensors(arguments);
    let Some(sharded) = Sharded::of(&mask)? else { return Ok(None) };
    let label = label_of(sharded.mesh(), &op.name, 0, &[&mask], &[])?;
    one(Sharded::labelled(&positions(&mask)?, sharded.mesh(), &label)?.into_tensor())
}

/// The indices that `repeat_interleave` selects. Every rank needs all the counts to know the number of indices.
fn repeated_positions(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [counts] = tensors(arguments);
    let Some(sharded) = Sharded::of(&counts)? else { return Ok(None) };
    let mut whole = Tensor::f_empty(counts.size(), (counts.f_kind()?, counts.device()))?;
    whole.f_copy_(&counts)?;
    let label = label_of(sharded.mesh(), &op.name, 0, &[&counts], &[])?;
    one(Sharded::labelled(&Tensor::f_repeat_interleave(&whole, arguments[1].int())?, sharded.mesh(), &label)?
        .into_tensor())
}

/// One index per dim of `mask`. If `mask` is a DTensor so are the indices, and so is what they select from a plain
/// tensor.
fn indices_of(mask: &Tensor) -> Result<Vec<Tensor>> {
    Ok(mask.f_nonzero()?.f_unbind(1)?)
}

/// Rewrites indexing by masks as indexing by the positions at which the masks are set.
pub(super) fn without_masks(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let as_mask = |index: &Value| index.to_tensor().filter(|it| matches!(it.f_kind(), Ok(Kind::Bool | Kind::Uint8)));
    let items = arguments[1].items();
    let one_value = arguments.get(2).and_then(Value::tensor).is_some_and(|values| values.numel() == 1);
    let fills = one_value && items.iter().filter_map(Value::tensor).count() == 1;
    if fills || !items.iter().any(|index| as_mask(index).is_some()) {
        return Ok(None);
    }
    let (shape, mut indices) = (tensors::<1>(arguments)[0].size(), Vec::new());
    for index in items {
        match as_mask(index) {
            None => indices.push(index.clone()),
            Some(mask)
                if mask.dim() > 0 && shape.get(indices.len()..).is_some_and(|rest| rest.starts_with(&mask.size())) =>
            {
                indices.extend(indices_of(&mask)?.iter().map(Value::from));
            }
            Some(_) => return Ok(None),
        }
    }
    let mut rewritten: Values = arguments.iter().cloned().collect();
    rewritten[1] = Value::list(Some(&arguments[1]), &indices);
    op.call(rewritten).map(Some)
}

/// The first argument and the indices of the second, a mask, once both are broadcast to at least one dim.
fn masked(arguments: &[Value]) -> Result<Option<(Tensor, Vec<Option<Tensor>>)>> {
    let [values, mask] = tensors(arguments);
    if mask.f_kind()? != Kind::Bool {
        return Ok(None);
    }
    let mut both = Tensor::f_broadcast_tensors(&[values.f_atleast_1d()?, mask])?;
    let indices = indices_of(&both[1])?.into_iter().map(Some).collect();
    Ok(Some((both.swap_remove(0), indices)))
}

fn masked_select(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let Some((values, indices)) = masked(arguments)? else { return Ok(None) };
    one(values.f_index(&indices)?)
}

fn masked_scatter(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let ([target, _, source], Some((values, indices))) = (tensors(arguments), masked(arguments)?) else {
        return Ok(None);
    };
    let count = indices.iter().flatten().next().map_or(0, Tensor::numel);
    if values.size() != target.size() || count > source.numel() {
        return Ok(None);
    }
    let result = values.f_index_put(&indices, &source.f_flatten(0, -1)?.f_narrow(0, 0, count as i64)?, false)?;
    if op.arguments[0].written { finish(op, arguments, &result) } else { one(result.f_contiguous()?) }
}

fn by_flat_position(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [values, index] = tensors(arguments);
    if index.f_kind()? != Kind::Int64 {
        return Ok(None);
    }
    let (flat, positions) = (values.f_flatten(0, -1)?, [Some(index.f_flatten(0, -1)?)]);
    let Some(source) = arguments.get(2).and_then(Value::to_tensor) else {
        return one(flat.f_index(&positions)?.f_reshape(index.size())?);
    };
    if source.numel() != index.numel() {
        return Ok(None);
    }
    let result = flat.f_index_put(&positions, &source.f_flatten(0, -1)?, arguments[3].int() == Some(1))?;
    finish(op, arguments, &result.f_reshape(values.size())?)
}
