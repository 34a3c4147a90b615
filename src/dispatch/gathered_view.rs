//! Views that need other ranks' data.
//!
//! Such a view cannot alias its base. It aliases a gathered copy instead, which passes writes on to the base, and is gathered
//! again when it is read after the base has changed. Views that are alive together share one copy.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use crate::ffi::autograd::grad_enabled;
use crate::ffi::{self, Geometry, Value, WeakStorage};
use crate::fingerprint::hash;
use crate::layout::Layout;
use crate::parallel::fsdp;
use crate::tensor::{Buffer, Derived, Refill, Shard, Sharded, Sharding, Stamp, copy_as, marked_like};
use crate::trace::Label;
use crate::{Reduce, Result};

/// How often the same gather comes in a row before the ranks ask each other whether they still have its result.
const GATHERS_BEFORE_ASKING: u32 = 4;

struct Gather {
    base: Sharded,
    /// The copy's layout.
    layout: Layout,
    /// Shares the version counter of the base's wrapper.
    version_alias: Value,
    /// The storage in a gathered FSDP unit from which the copy was last filled.
    unit_storage: Mutex<Option<WeakStorage>>,
}

impl Refill for Gather {
    fn values(&self, _: &Tensor, gathered: Option<&Tensor>, label: &Label) -> Result<Option<Tensor>> {
        match gathered {
            Some(values) => Ok(Some(values.shallow_clone())),
            None => fsdp::local_as(label.op, &self.base, &self.layout).map(Some),
        }
    }

    fn stamp(&self) -> Result<Option<Stamp>> {
        Stamp::following(&self.base.shard.memory, &self.version_alias.to_tensor().unwrap_or_default()).map(Some)
    }

    fn write_back(&self, copy: &Tensor, label: &Label) -> Result<()> {
        self.base.store(label, copy, &self.layout)
    }
}

impl Gather {
    fn is_of(&self, base: &Sharded, layout: &Layout) -> bool {
        self.base.shard.local().info().identity() == base.shard.local().info().identity() && self.layout == *layout
    }

    /// Whether the unit has been gathered anew since it last filled the copy. Its variable is now in `values`.
    fn unit_has_changed(&self, values: &Tensor) -> bool {
        let now = WeakStorage::of(values);
        let identity = now.identity();
        self.unit_storage.lock().replace(now).is_none_or(|last| last.identity() != identity)
    }
}

/// `base` with fewer cuts, as a gathered copy for the views that `op` takes. `wrapper` is the base's own tensor.
pub(super) fn gathered_base(op: &'static str, base: &Sharded, wrapper: &Tensor, layout: &Layout) -> Result<Shard> {
    base.reduce(op)?;
    let base = &fsdp::with_expression(base.clone(), wrapper);
    let sharding = Sharding::new(base.mesh(), layout, base.shard.sharding.fsdp_axes);
    let Some(parent) = &base.shard.buffer else { return Ok(Shard { sharding, ..base.shard.clone() }) };
    let earlier = parent.copies().into_iter().find(|copy| with_gather(copy, |it| it.is_of(base, layout)));
    // In training a unit stays gathered for as long as it is read, so the ranks need not ask each other what they have.
    let from_unit = if grad_enabled() { fsdp::from_unit(op, base, layout)? } else { None };
    let is_current = earlier.as_ref().is_some_and(|it| !it.is_stale());
    let all_are_current = from_unit.is_none() && all_ranks_agree(op, base, parent, layout, is_current)?;
    let copy = match earlier {
        Some(copy) => {
            // Views share one copy. Unless all ranks still have theirs, all must gather, since some may have dropped it.
            let must_refill = match &from_unit {
                Some(values) => with_gather(&copy, |it| it.unit_has_changed(values)) || !is_current,
                None => !all_are_current,
            };
            if must_refill {
                copy.derived().expect("a gathered copy is derived").invalidate();
            }
            copy.update(from_unit.as_ref(), &base.label(op))?;
            copy
        }
        None => new_copy(op, base, wrapper, layout, from_unit)?,
    };
    Ok(Shard { local: copy.base.clone(), sharding, buffer: Some(copy), expression: None, ..base.shard.clone() })
}

fn with_gather(copy: &Buffer, test: impl FnOnce(&Gather) -> bool) -> bool {
    copy.derived().is_some_and(|derived| derived.refill().is_some_and(test))
}

fn new_copy(
    op: &'static str,
    base: &Sharded,
    wrapper: &Tensor,
    layout: &Layout,
    from_unit: Option<Tensor>,
) -> Result<Arc<Buffer>> {
    let dense = Geometry::dense(&layout.local_shape(base.mesh().coords()), &base.geometry.order());
    let geometry = if layout.is_whole() { &base.geometry } else { &dense };
    let from_unit = if from_unit.is_some() { from_unit } else { fsdp::from_unit(op, base, layout)? };
    let local = match &from_unit {
        Some(values) => copy_as(values, geometry)?,
        None => base.copied_as(op, layout, geometry)?,
    };
    let local = marked_like(local, &base.shard.local())?;
    let gather = Gather {
        base: base.clone(),
        layout: layout.clone(),
        version_alias: ffi::alias(&base.shard.local(), Some(wrapper))?.into(),
        unit_storage: from_unit.as_ref().map(WeakStorage::of).into(),
    };
    let parent = base.shard.buffer.as_ref().expect("a tensor that must be gathered has a buffer");
    Ok(parent.add_copy(&local.into(), base.geometry.elements(), layout.is_whole(), Derived::filled(gather)?))
}

/// Whether all ranks that would gather `base` to `layout` still have a current copy of it. `is_current` is this rank's answer.
///
/// Asking is a collective too, so the answer is no until the same gather has come several times in a row.
fn all_ranks_agree(
    op: &'static str,
    base: &Sharded,
    parent: &Buffer,
    layout: &Layout,
    is_current: bool,
) -> Result<bool> {
    let gather = hash((base.shard.memory.writes(), &layout.parts));
    let (last, count) = *parent.repeated_gathers.lock();
    let count = if last == gather { count } else { 0 };
    *parent.repeated_gathers.lock() = (gather, count + 1);
    if count < GATHERS_BEFORE_ASKING {
        return Ok(false);
    }
    let (all, label) = (Tensor::from(i64::from(is_current)), base.label(op));
    for step in base.layout().steps_to(layout).iter().filter(|step| step.communicates()) {
        base.mesh().group(step.axis).all_reduce(&label, &all, Reduce::Min)?;
    }
    let all = all.f_int64_value(&[])? == 1;
    parent.repeated_gathers.lock().1 = if all { GATHERS_BEFORE_ASKING } else { 0 };
    Ok(all)
}
