//! An FSDP unit and its variables.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::access::AccessPattern;
use crate::Result;
use crate::ffi::WeakTensor;
use crate::layout::{Layout, Part, Step};
use crate::tensor::Sharded;
use crate::trace::Name;

/// The variables own their unit.
pub(super) struct Unit {
    pub name: Name,
    pub axis: usize,
    pub variables: Vec<WeakTensor>,
    pub access: Mutex<AccessPattern<Self>>,
}

/// A variable that can be gathered with its unit, as it is now.
pub(super) struct Member {
    pub sharded: Sharded,
    /// Its layout once it is gathered, and the step that leads there.
    pub gathered: Layout,
    pub step: Step,
}

impl Unit {
    pub(super) fn new(name: &str, axis: usize, variables: &[&Tensor]) -> Arc<Self> {
        let (access, variables) =
            (AccessPattern::new(variables.len()).into(), variables.iter().map(|it| WeakTensor::of(it)));
        Arc::new(Self { name: Name::variable(name), axis, variables: variables.collect(), access })
    }

    pub(super) fn member(&self, index: usize) -> Result<Option<Member>> {
        let Some(variable) = self.variables[index].get() else { return Ok(None) };
        Ok(Sharded::of(&variable)?.and_then(|sharded| Member::of(sharded, self.axis)))
    }
}

impl Member {
    pub(super) fn of(sharded: Sharded, axis: usize) -> Option<Self> {
        let (layout, Sharded { shard, geometry }) = (sharded.layout(), &sharded);
        let gathered = layout.map(|other, part| if other == axis { Part::Replicate } else { part });
        let [step] = layout.steps_to(&gathered).try_into().ok()?;
        let is_simple = geometry.is_dense() && geometry.offset == 0 && shard.pending().is_empty() && shard.is_current();
        (is_simple && shard.sharding.fsdp_axes.contains(axis)).then_some(Self { sharded, gathered, step })
    }
}
