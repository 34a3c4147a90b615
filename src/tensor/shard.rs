//! What a DTensor's wrapper carries.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;

use tch::{Kind, Tensor};

use super::buffer::Buffer;
use super::copies::{conform, copy_as};
use super::expression::Expression;
use super::memory::Memory;
use super::movement::describe_move;
use super::pending::Pending;
use super::sharding::Sharding;
use crate::divergence::{Effect, PendingMismatch};
use crate::ffi::{self, Info, Template, TensorRef, Value};
use crate::fingerprint::Fingerprint;
use crate::layout::{Axes, Layout, Part};
use crate::trace::Label;
use crate::{Error, Reduce, Result};

/// The payload of a wrapper.
///
/// The local tensor has its dims in the wrapper's order, so a view of the wrapper is the same view of the local tensor. A local
/// tensor that is whole has exactly the wrapper's strides and offset, so tch can read it through the data pointer.
#[derive(Clone)]
pub(crate) struct Shard {
    pub local: Value,
    pub sharding: Arc<Sharding>,
    /// `None` where the wrapper simply shares the local tensor's storage.
    pub buffer: Option<Arc<Buffer>>,
    pub memory: Arc<Memory>,
    /// A hash of the ops that lead from the memory's first tensor to this view of it, or 0 for that tensor.
    pub view: u64,
    pub expression: Option<Arc<Expression>>,
}

impl ffi::Payload for Shard {
    #[inline]
    fn release(self) {
        if let Some(buffer) = self.buffer {
            Buffer::keep_spare(buffer);
        }
        if self.view == 0 {
            Memory::keep_spare(self.memory);
        }
    }

    #[inline]
    fn goes_to_top(&self) -> bool {
        self.sharding.has_owner
    }
}

impl Shard {
    /// Takes a local tensor that is dense in its wrapper's order, and that nothing else will see if it is pending.
    /// The wrapper's storage holds `elements`.
    #[inline(always)]
    pub(crate) fn fresh(
        local: Value,
        sharding: Arc<Sharding>,
        pending: Pending,
        elements: usize,
        label: &Label,
    ) -> Self {
        let readable = sharding.unsplit && pending.is_empty();
        let buffer = (!readable).then(|| Buffer::shared(&local, elements, sharding.unsplit, pending));
        Self { local, sharding, buffer, memory: Memory::new(label), view: 0, expression: None }
    }

    /// For a local tensor that is whole, and shares its storage with the wrapper.
    #[inline(always)]
    pub(crate) fn whole(local: Value, sharding: Arc<Sharding>, label: &Label) -> Self {
        Self { local, sharding, buffer: None, memory: Memory::new(label), view: 0, expression: None }
    }

    /// For a view of this tensor, which a call with this effect has taken.
    #[inline(always)]
    pub(crate) fn view(&self, local: Value, sharding: Arc<Sharding>, effect: Effect) -> Self {
        let (buffer, memory, view) = (self.buffer.clone(), self.memory.clone(), effect.view_of(self.view));
        Self { local, sharding, buffer, memory, view, expression: None }
    }

    #[inline]
    pub(crate) fn is_view(&self) -> bool {
        self.view != 0
    }

    /// The DTensor, with the local tensor's geometry unless another is given.
    #[inline(always)]
    pub(crate) fn wrap(self, template: Option<&Template>) -> Value {
        ffi::wrap(self, |shard| (&shard.local, shard.buffer.as_ref().map(|buffer| &buffer.storage)), template)
    }

    #[inline]
    pub(crate) fn local(&self) -> TensorRef<'_> {
        self.local.tensor().expect("a shard holds a tensor")
    }

    #[inline]
    pub(crate) fn pending(&self) -> Pending {
        self.buffer.as_ref().map_or(Pending::NONE, |buffer| buffer.pending())
    }

    pub(crate) fn layout(&self, shape: &[i64]) -> Layout {
        let pending = self.pending();
        let part = |(axis, &part): (usize, &Part)| pending.on(axis).map_or(part, Part::Partial);
        let parts = self.sharding.parts.iter().enumerate().map(part).collect();
        Layout { shape: shape.into(), mesh: self.sharding.mesh.sizes().into(), parts }
    }

    /// `span` gives the elements of the global memory that the wrapper covers, and is seldom called.
    #[inline]
    pub(crate) fn fingerprint(&self, span: impl FnOnce() -> Range<i64>) -> Fingerprint {
        self.memory.history.fingerprint_of(self.view, span)
    }

    /// The label under which `op` moves all of the memory, whichever view of it this is.
    pub(crate) fn memory_label(&self, op: &'static str) -> Label {
        Label::new(op, self.memory.name(), self.memory.history.fingerprint())
    }

    /// Brings the local tensor up to date, but for pending reductions. Call it before `op` reads or writes the tensor.
    #[inline]
    pub(crate) fn update(&self, op: &'static str) -> Result<()> {
        let Some(buffer) = self.buffer.as_ref().filter(|buffer| !buffer.is_current()) else { return Ok(()) };
        let _lock = self.sharding.mesh.world().lock();
        buffer.update(None, &self.memory_label(op))
    }

    /// Makes the memory of a gathered view readable exactly if it is up to date. This does not communicate.
    pub(crate) fn refresh_access(&self) {
        if let Some(buffer) = &self.buffer {
            buffer.refresh_access();
        }
    }

    /// Ends the job if the memory has been retired.
    #[inline]
    pub(crate) fn check_not_retired(&self) -> Result<()> {
        match self.memory.why_retired() {
            Some(why) => Err(self.sharding.mesh.world().fail(Error::Job(why))),
            None => Ok(()),
        }
    }

    /// Ends the job if the values are known to be wrong.
    pub(crate) fn check_readable(&self) -> Result<()> {
        match self.memory.history.notes().mismatch {
            Some(mismatch) => Err(self.sharding.mesh.world().fail(mismatch.error())),
            None => self.check_not_retired(),
        }
    }

    /// This whole tensor, with a data pointer that gives `error`. The wrapper's storage holds `elements`.
    pub(crate) fn withheld(self, elements: usize, error: &Error) -> Self {
        let why = CString::new(error.to_string()).unwrap_or_default();
        Self { buffer: Some(Buffer::withheld(&self.local, elements, &why)), ..self }
    }

    /// Whether the local tensor can be read and written without communication.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.buffer.as_ref().is_none_or(|buffer| buffer.is_current())
    }

    /// Whether every axis replicates the tensor, so that ops can run on the local tensor as on one device.
    #[inline]
    pub(crate) fn is_replicated(&self) -> bool {
        self.sharding.uncut && self.pending().is_empty()
    }

    /// Whether tch's `Display` may communicate to print the tensor. `Display` holds a lock, for which ranks that are threads would wait.
    pub(crate) fn can_be_printed(&self) -> bool {
        let is_whole_or_row = |part: &Part| *part == Part::Replicate || part.owner().is_some_and(|it| !it.is_stage);
        self.sharding.parts.iter().all(is_whole_or_row)
            && self.pending().is_empty()
            && !self.sharding.mesh.world().is_simulated()
    }

    /// Whether both are views of one memory that is spread over the ranks.
    #[inline]
    pub(crate) fn shares_buffer(&self, other: &Self) -> bool {
        self.buffer.as_ref().zip(other.buffer.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// Whether this is a pending sum in f16. Its terms can overflow where the sum would not, so they are kept and added in f32,
    /// as one device's kernels keep them.
    pub(crate) fn has_wide_terms(&self) -> bool {
        self.pending().has_sum() && self.local().f_kind().is_ok_and(|kind| kind == Kind::Half)
    }

    /// The local tensor in f32, if it [has wide terms](Self::has_wide_terms). Whoever writes it must write the local tensor too.
    pub(crate) fn wide_terms(&self) -> Result<Option<Tensor>> {
        let Some(all) = self.wide_base()? else { return Ok(None) };
        let local = self.local();
        let (info, offset) = (local.info(), local.info().offset());
        Ok(Some(ffi::eagerly(|| all.f_as_strided(info.shape(), info.strides(), offset))?))
    }

    /// As [`wide_terms`](Self::wide_terms), for all of the allocation.
    fn wide_base(&self) -> Result<Option<Tensor>> {
        let Some(buffer) = self.buffer.as_ref().filter(|_| self.has_wide_terms()) else { return Ok(None) };
        let mut terms = buffer.wide_terms.lock();
        if terms.is_none() {
            let base = buffer.base();
            let geometry = Info::of(&base).expect("a buffer holds a tensor").geometry();
            *terms = Some(ffi::eagerly(|| conform(&base.f_to_kind(Kind::Float)?, &geometry))?);
        }
        Ok(terms.as_ref().map(Tensor::shallow_clone))
    }

    /// Gives a new shard the f32 values of which its local tensor is the rounding, if it has wide terms.
    pub(crate) fn keep_wide_terms(&self, terms: &Tensor) -> Result<()> {
        if let Some(buffer) = self.buffer.as_ref().filter(|_| self.has_wide_terms()) {
            *buffer.wide_terms.lock() = Some(ffi::eagerly(|| copy_as(terms, &self.local().info().geometry()))?);
        }
        Ok(())
    }

    /// Does the pending reductions of these axes, in place and for every view of the same memory. `shape` is the wrapper's.
    pub(crate) fn reduce(&self, op: &'static str, shape: &[i64], axes: Axes) -> Result<()> {
        let mesh = &self.sharding.mesh;
        self.reduce_by(op, shape, axes, |axis, label, local, reduce| mesh.group(axis).all_reduce(label, local, reduce))
    }

    /// As [`reduce`](Self::reduce) on all axes, for a number that may be one term of a total. If the ranks have reduced different
    /// tensors, it returns the mismatch and the job goes on.
    pub(crate) fn reduce_term(&self, op: &'static str, shape: &[i64]) -> Result<Option<PendingMismatch>> {
        let mut total: Option<PendingMismatch> = None;
        self.reduce_by(op, shape, Axes::ALL, |axis, label, local, reduce| {
            // The other ranks of this axis must learn of a mismatch on an earlier one.
            let so_far = total.as_ref().map_or(Fingerprint::NONE, |it| it.discrepancy);
            let label = Label { fingerprint: label.fingerprint + so_far, ..label.clone() };
            if let Some(mismatch) = self.sharding.mesh.group(axis).all_reduce_term(&label, local, reduce)? {
                let discrepancy = so_far + mismatch.discrepancy;
                total.get_or_insert(mismatch).discrepancy = discrepancy;
            }
            Ok(())
        })?;
        Ok(total)
    }

    fn reduce_by(
        &self,
        op: &'static str,
        shape: &[i64],
        axes: Axes,
        mut all_reduce: impl FnMut(usize, &Label, &Tensor, Reduce) -> Result<()>,
    ) -> Result<()> {
        let Some(buffer) = self.buffer.as_ref().filter(|buffer| !buffer.pending().is_empty()) else { return Ok(()) };
        let mesh = &self.sharding.mesh;
        let (_lock, pending) = (mesh.world().lock(), buffer.pending());
        let reductions = || (0..mesh.sizes().len()).filter_map(|axis| Some((axis, pending.on(axis)?)));
        // Reductions of different kinds do not commute, so they are all done together, in mesh order.
        let mixed = Reduce::differ(reductions().map(|(_, reduce)| reduce));
        // A rank that is absent from one row may hold other rows of the same memory.
        let has_nothing = self.sharding.is_absent && buffer.base().size().iter().all(|&size| size == 0);
        for (axis, reduce) in reductions().filter(|&(axis, _)| mixed && !axes.is_empty() || axes.contains(axis)) {
            if !has_nothing {
                self.update(op)?;
                let label = mesh.world().recorder().describing(&self.memory_label(op), || {
                    let before = self.layout(shape);
                    let after = before.map(|other, part| if other == axis { Part::Replicate } else { part });
                    describe_move(self.memory.name(), &self.local(), mesh, &before, &after)
                });
                match self.wide_base()? {
                    None => all_reduce(axis, &label, &buffer.base(), reduce)?,
                    Some(terms) => {
                        all_reduce(axis, &label, &terms, reduce)?;
                        // Autograd must not count a reduction as a write.
                        ffi::eagerly(|| Ok::<_, Error>(ffi::alias(&buffer.base(), None)?.f_copy_(&terms)?))?;
                    }
                }
            }
            buffer.mark_reduced(axis);
        }
        Ok(())
    }

    /// Records that the call with this label and effect has written the local tensor. `span` is that of [`Self::fingerprint`].
    #[inline]
    pub(crate) fn record_write(&self, label: &Label, effect: Effect, span: impl FnOnce() -> Range<i64>) -> Result<()> {
        // Counting the write makes every gathered copy stale, so the values reach their parents first.
        if let Some(buffer) = &self.buffer {
            buffer.pass_on_write(None, label)?;
        }
        self.memory.count_write(label.name);
        self.memory.history.write(label, effect, self.view, span);
        match &self.buffer {
            Some(buffer) if buffer.is_gathered_copy() => buffer.restamp(),
            _ => Ok(()),
        }
    }
}
