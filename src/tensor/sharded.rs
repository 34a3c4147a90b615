//! A DTensor taken apart, for code off the cached path.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::copies::{conform, copy_as, copy_into, dtype_name};
use super::movement;
use super::pending::Pending;
use super::shard::Shard;
use super::sharding::Sharding;
use crate::ffi::{self, Geometry, Info};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::{Axes, Cut, Layout, Step, strides};
use crate::trace::Label;
use crate::{Error, Mesh, Result};

/// A shard with the geometry of its wrapper.
#[derive(Clone)]
pub(crate) struct Sharded {
    pub shard: Shard,
    pub geometry: Geometry,
}

impl Sharded {
    /// `None` for a plain tensor. A deferred tensor is initialised first.
    pub(crate) fn of(tensor: &Tensor) -> Result<Option<Self>> {
        ffi::realize(tensor)?;
        Ok(Info::of(tensor).and_then(|info| Self::from_info(&info)))
    }

    pub(crate) fn from_info(info: &Info) -> Option<Self> {
        info.payload::<Shard>().map(|shard| Self { shard: shard.clone(), geometry: info.geometry() })
    }

    /// As [`Self::of`], with a plain tensor counting as replicated on `mesh`. Use it to read a tensor, and
    /// [`labelled`](Self::labelled) to make a DTensor of one.
    pub(crate) fn on(tensor: &Tensor, mesh: &Mesh, op: &'static str) -> Result<Self> {
        Self::labelled(tensor, mesh, &Label::unchecked(op))
    }

    /// As [`Self::on`]. A plain tensor gets this label.
    pub(crate) fn labelled(tensor: &Tensor, mesh: &Mesh, label: &Label) -> Result<Self> {
        let op = label.op;
        if let Some(sharded) = Self::of(tensor)? {
            return same_mesh(op, mesh, sharded.mesh()).map(|()| sharded);
        }
        let info = Info::of(tensor).filter(Info::is_strided);
        let geometry = info.ok_or_else(|| Error::invalid(op, "the tensor is undefined or not dense"))?.geometry();
        let sharding = Sharding::new(mesh, &Layout::replicated(&geometry.shape, mesh.sizes()), Axes::NONE);
        Ok(Self { shard: Shard::whole(ffi::alias(tensor, None)?.into(), sharding, label), geometry })
    }

    /// Takes `local` as this rank's part, copying it unless it is dense in `order`. If the layout has a pending
    /// reduction, nothing else may hold the memory of `local`.
    pub(crate) fn new(
        local: &Tensor,
        mesh: &Mesh,
        layout: &Layout,
        order: &[i64],
        fsdp_axes: Axes,
        label: &Label,
    ) -> Result<Self> {
        let shape = layout.local_shape(mesh.coords());
        assert_eq!(local.size(), shape.as_slice(), "the shard of {layout:?}");
        let offset = Info::of(local).map_or(0, |info| info.offset());
        let dense = Geometry::dense(&shape, order);
        let is_dense = Info::of(local).is_some_and(|info| strides::equivalent(&shape, info.strides(), &dense.strides));
        let local = ffi::alias(local, None)?;
        let (local, offset) = if is_dense { (local, offset) } else { (copy_as(&local, &dense)?, 0) };
        let offset = if layout.is_distributed() { 0 } else { offset };
        let geometry = Geometry { offset, ..Geometry::dense(&layout.shape, order) };
        let shard = Shard::fresh(
            local.into(),
            Sharding::new(mesh, layout, fsdp_axes),
            Pending::of(layout),
            geometry.elements(),
            label,
        );
        Ok(Self { shard, geometry })
    }

    /// A new DTensor that shares this one's memory and is in no graph.
    pub(crate) fn into_tensor(self) -> Tensor {
        self.shard.wrap(Some(&(&self.geometry).into())).to_tensor().unwrap_or_default()
    }

    /// Makes this the memory of the variable with this name, which the ranks are to compare.
    pub(crate) fn assign_to(&self, variable: &str) {
        self.shard.memory.set_variable(variable);
        self.mesh().world().track(self.shard.memory.clone());
    }

    /// Records a write to the local tensor that did not pass the dispatcher.
    pub(crate) fn record_write(&self, label: &Label) -> Result<()> {
        self.shard.record_write(label, Default::default(), || self.geometry.span())
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.shard.fingerprint(|| self.geometry.span())
    }

    /// The label under which `op` moves this tensor.
    pub(crate) fn label(&self, op: &'static str) -> Label {
        Label::new(op, self.shard.memory.name(), self.fingerprint())
    }

    /// The label of a copy of this tensor that `op` makes in the layout `target`.
    pub(crate) fn label_of_copy(&self, op: &'static str, target: &Layout) -> Label {
        let label = Label::new(op, self.shard.memory.name().copied(), self.fingerprint().with(hash(&target.parts)));
        let unshared = self.shard.memory.history.unshared();
        if !target.is_whole() {
            self.mesh().world().inputs().share(unshared);
        }
        Label { unshared, ..label }
    }

    /// Does all pending reductions, in place.
    pub(crate) fn reduce(&self, op: &'static str) -> Result<()> {
        self.shard.reduce(op, &self.geometry.shape, Axes::ALL)
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.shard.sharding.mesh
    }

    /// The layout now, with the reductions that are still pending.
    pub(crate) fn layout(&self) -> Layout {
        self.shard.layout(&self.geometry.shape)
    }

    /// This rank's memory, in no graph. It holds terms where the layout is `Partial`.
    pub(crate) fn local(&self, op: &'static str) -> Result<Tensor> {
        self.shard.check_readable()?;
        self.shard.update(op)?;
        Ok(self.shard.local().shallow_clone())
    }

    /// As [`Self::local`], for a caller that adds the ranks' terms: those of a sum in f16 come in f32.
    pub(crate) fn terms(&self, op: &'static str) -> Result<Tensor> {
        let local = self.local(op)?;
        Ok(self.shard.wide_terms()?.unwrap_or(local))
    }

    /// A tensor that was made of the [terms](Self::terms), in this one's dtype.
    pub(crate) fn rounded(&self, terms: &Tensor) -> Result<Tensor> {
        if !self.shard.has_wide_terms() {
            return Ok(terms.shallow_clone());
        }
        Ok(ffi::eagerly(|| terms.f_to_kind(Kind::Half))?)
    }

    /// This rank's part under `target`, which may share this tensor's memory. This tensor stays as it is.
    pub(crate) fn local_as(&self, op: &'static str, target: &Layout) -> Result<Tensor> {
        let _lock = self.mesh().world().lock();
        let steps = self.layout().steps_to(target);
        if steps.is_empty() { self.local(op) } else { self.rounded(&self.after(op, &steps)?) }
    }

    /// As [`Self::local_as`] for the [terms](Self::terms), in memory of its own that has this geometry.
    pub(crate) fn copied_as(&self, op: &'static str, target: &Layout, geometry: &Geometry) -> Result<Tensor> {
        let _lock = self.mesh().world().lock();
        let steps = self.layout().steps_to(target);
        let local = self.after(op, &steps)?;
        if steps.last().is_some_and(Step::communicates) { conform(&local, geometry) } else { copy_as(&local, geometry) }
    }

    fn after(&self, op: &'static str, steps: &[Step]) -> Result<Tensor> {
        movement::apply(&self.label(op), &self.terms(op)?, steps, &self.geometry.order(), self.mesh())
    }

    /// The layout with its owners, and only those cuts that pass `keep` and do not only save memory.
    pub(crate) fn non_fsdp_cuts(&self, keep: impl Fn(Cut) -> bool) -> Layout {
        let lasts = |axis: usize| !self.shard.sharding.fsdp_axes.contains(axis);
        self.layout()
            .map(|axis, part| if lasts(axis) && part.cut().is_some_and(&keep) { part } else { part.gathered() })
    }

    /// Overwrites this tensor, which must have nothing pending, with values that are placed as `layout`.
    pub(crate) fn store(&self, label: &Label, values: &Tensor, layout: &Layout) -> Result<()> {
        let steps = layout.steps_to(&self.layout());
        copy_into(&self.local(label.op)?, &movement::apply(label, values, &steps, &self.geometry.order(), self.mesh())?)
    }

    /// Whether any tensor but this one's wrapper views the same spread-out memory.
    pub(crate) fn has_other_views(&self) -> bool {
        // The wrapper and this value each hold the buffer once.
        self.shard.buffer.as_ref().is_some_and(|buffer| Arc::strong_count(buffer) > 2)
    }

    pub(crate) fn describe(&self) -> String {
        self.layout().describe(&dtype_name(&self.shard.local()), self.mesh().names())
    }

    /// The error for an op of tch's `Display` that would have to communicate.
    pub(crate) fn unprintable(&self, op: &str) -> Error {
        let reason = format!("{} is spread over the ranks, and printing cannot gather it", self.describe());
        Error::refused(op, reason, "Call full_tensor() on every rank and print that")
    }
}

/// A contiguous DTensor whose part on this rank is `local`; see [`Sharded::new`].
pub(crate) fn wrap(local: &Tensor, mesh: &Mesh, layout: &Layout, label: &Label) -> Result<Tensor> {
    let order: Vec<i64> = (0..layout.shape.len() as i64).collect();
    Ok(Sharded::new(local, mesh, layout, &order, Axes::NONE, label)?.into_tensor())
}

pub(crate) fn same_mesh(op: &str, a: &Mesh, b: &Mesh) -> Result<()> {
    if a == b {
        return Ok(());
    }
    let reason = format!("its operands are on different meshes, {a:?} and {b:?}");
    Err(Error::refused(op, reason, "Move one with full_tensor() and distribute(), or use one mesh with more axes"))
}
