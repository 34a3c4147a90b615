//! A copy of a tensor on another stage, and whether it can serve the next reader there.

use tch::Tensor;

use crate::ffi::autograd::grad_enabled;
use crate::ffi::{self, Geometry, Info, Value};
use crate::layout::{Layout, Parts};
use crate::scopes::{self, Move};
use crate::tensor::{Sharded, Staleness, Stamp};
use crate::{Error, Result};

/// What a reader asks for. All ranks ask for the same, so they agree on which copies serve without communicating.
#[derive(PartialEq)]
pub(super) struct Request {
    parts: Parts,
    geometry: Geometry,
    /// Tells apart views of one geometry: the dtype, and the marks of lazy conjugation and negation.
    reading: (Option<i8>, bool, bool),
    pub is_differentiated: bool,
}

impl Request {
    /// Fails if a scope refuses the move.
    pub(super) fn new(op: &str, tensor: &Tensor, source: &Sharded, target: &Layout) -> Result<Self> {
        scopes::check_steps(op, Move::Operand, source, target)?;
        scopes::check_change(op, source, target, ["to be on the stage of the other operands", "Place them alike"])?;
        if !source.shard.can_be_printed() && ffi::is_printing() {
            return Err(source.unprintable(op));
        }
        // A copy's own pending sums are done when it is read, whatever becomes of the source's.
        let parts = target
            .map(|axis, part| if source.layout().parts[axis].partial().is_some() { part.gathered() } else { part })
            .parts;
        let geometry = source.geometry.clone();
        let reading = (Info::of(tensor).map(|it| it.dtype()), tensor.f_is_conj()?, tensor.f_is_neg()?);
        Ok(Self { parts, geometry, reading, is_differentiated: grad_enabled() && tensor.requires_grad() })
    }
}

pub(super) struct StageCopy {
    request: Request,
    stamp: Stamp,
    copy: Value,
}

impl StageCopy {
    pub(super) fn new(request: Request, tensor: &Tensor, source: &Sharded, copy: &Tensor) -> Result<Self> {
        Ok(Self { request, stamp: Stamp::following(&source.shard.memory, tensor)?, copy: copy.into() })
    }

    /// Whether a new copy of `source` for `request` makes this one useless.
    pub(super) fn is_replaced_by(&self, request: &Request, source: &Sharded) -> bool {
        self.request.parts == request.parts || !self.stamp.is_of(&source.shard.memory) || self.is_outdated()
    }

    /// Whether a call has written the source. All ranks get the same answer.
    pub(super) fn is_outdated(&self) -> bool {
        self.stamp.staleness() == Staleness::Written
    }

    /// The copy, if it is what `request` asks for of `source` as that is now.
    pub(super) fn serve(&self, op: &str, request: &Request, source: &Sharded) -> Result<Option<Tensor>> {
        if self.request != *request || !self.stamp.is_of(&source.shard.memory) {
            return Ok(None);
        }
        match self.stamp.staleness() {
            Staleness::Current => Ok(self.copy.to_tensor()),
            // The receiving stage may not know of this write, and would not expect a new copy.
            Staleness::WrittenLocally if source.shard.buffer.as_ref().is_some_and(|it| it.is_aliased()) => {
                let reason =
                    format!("{} was written through to_local() after another stage had read it", source.describe());
                Err(Error::refused(op, reason, "Write to the DTensor itself, or give that stage a copy()"))
            }
            Staleness::Written | Staleness::WrittenLocally => Ok(None),
        }
    }
}
