//! Ops that can reach past a tensor into its storage. They have no rule, and a call that does so is refused if the
//! storage is distributed over the ranks.

use super::entry::{Table, one, tensors};
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{Geometry, Op, Value, Values, View};
use crate::layout::{Part, strides};
use crate::parallel::pipeline::Lazy;
use crate::tensor::{Shard, Sharded};
use crate::{Result, scopes};

/// libtorch's numbers for f16 and bf16.
const NARROW_DTYPES: [i64; 2] = [5, 15];

pub(super) fn register(table: &mut Table) {
    table.ops("as_strided").quirk(|it| it.reaches_storage = Some(leaves_its_elements));
    table.ops("set_").quirk(|it| it.reaches_storage = Some(|_, _| true));
    table.ops("resize_as_").quirk(|it| it.reaches_storage = Some(leaves_views_behind));
    table.ops("resize_ _resize_output_").quirk(|it| it.reaches_storage = Some(leaves_views_behind));
    table.ops("type_as").redirect(cast_at_owner).quirk(|it| it.takes_form_of_second = true);
    table.ops("to.other expand_as view_as reshape_as").quirk(|it| it.takes_form_of_second = true);
    // tch calls this just before it reads a tensor's memory.
    table.ops("to.dtype_layout").redirect(before_reading);
}

/// Makes the memory readable if that is possible, so that tch's conversions of a tensor to Rust's types work on all
/// ranks.
fn before_reading(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let Some(tensor) = arguments[0].tensor() else { return Ok(None) };
    let Some(shard) = tensor.info().payload::<Shard>() else { return Ok(None) };
    shard.refresh_access();
    if !shard.sharding.has_owner || in_backward() {
        return Ok(None);
    }
    let is_converted = match arguments[1].int() {
        // Before reading a single number, tch moves the tensor to the CPU.
        None => tensor.numel() == 1 && matches!(arguments[3].view(), View::Device(device) if device >> 8 == 0),
        // Before reading any other tensor, tch only casts it. A model casts too, so a cast counts as a conversion only
        // for a row of a `Shard(0)` tensor, and not for a tensor on a stage.
        Some(dtype) => {
            let is_for_products = tensor.requires_grad() && grad_enabled() && NARROW_DTYPES.contains(&dtype);
            !is_for_products && shard.layout(&tensor.size()).owners().all(|(_, owner)| !owner.is_stage)
        }
    };
    if !is_converted {
        return Ok(None);
    }
    if let Some(source) = Sharded::of(&tensor)? {
        let words = ["to be cast or converted", "Cast the stack before taking its rows"];
        scopes::check_change(
            "to_kind",
            &source,
            &source.layout().map(|_, part| part.owner().map_or(part, |_| Part::Replicate)),
            words,
        )?;
    }
    let everywhere = scopes::suspended(|| tensor.f_lift_fresh())?;
    op.call(std::iter::once(everywhere.into()).chain(arguments[1..].iter().cloned()).collect()).map(Some)
}

/// Casts a tensor that has an owner by an op that [`before_reading`] does not mistake for a conversion.
fn cast_at_owner(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [tensor, like] = tensors(arguments);
    let has_owner = Lazy::of(&tensor).is_some() || Sharded::of(&tensor)?.is_some_and(|it| it.shard.sharding.has_owner);
    if has_owner { one(tensor.f_to_other(&like, false, false)?) } else { Ok(None) }
}

fn ints(value: &Value) -> Vec<i64> {
    value.items().iter().filter_map(Value::int).collect()
}

/// Whether `as_strided` reaches beyond the tensor's own elements, which are all that a gathered copy holds.
fn leaves_its_elements(arguments: &[Value], tensor: &Sharded) -> bool {
    let Geometry { shape, strides, offset } = &tensor.geometry;
    let (new_shape, new_strides) = (ints(&arguments[1]), ints(&arguments[2]));
    let start = arguments[3].int().unwrap_or(*offset);
    let same = (&new_shape[..], &new_strides[..], start) == (&shape[..], &strides[..], *offset);
    let end = start + strides::span(&new_shape, &new_strides);
    let inside = start >= *offset && end <= offset + strides::span(shape, strides);
    !(tensor.layout().reduced().is_whole() || same || tensor.geometry.is_dense() && inside)
}

/// Whether a resize would separate the tensor from its views: a tensor of another shape gets new memory.
fn leaves_views_behind(arguments: &[Value], tensor: &Sharded) -> bool {
    let shape = arguments[1].tensor().map_or_else(|| ints(&arguments[1]), |like| like.size());
    shape != tensor.geometry.shape[..] && tensor.has_other_views()
}
