//! The layout of a loss's logits, and the layouts that follow from it for the other operands and the results.

use tch::Tensor;

use crate::comm::Group;
use crate::ffi::autograd::in_backward;
use crate::layout::{Axes, Cut, Layout, Part};
use crate::parallel::fsdp;
use crate::rules::refusal::{Names, Refusal};
use crate::scopes::{self, Move};
use crate::tensor::{Sharded, dtype_name};
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

/// What all steps of one call of a loss share.
#[derive(Clone)]
pub(super) struct LossContext {
    /// The name for errors and scopes.
    pub op: &'static str,
    pub label: Label,
    /// The kind of move that the scopes are asked to allow when an operand has to be redistributed.
    pub moves: Move,
    /// `None` if all operands are plain.
    pub mesh: Option<Mesh>,
    /// The logits' layout, with no pending reduction.
    pub logits: Layout,
    /// The dim of the classes.
    pub dim: usize,
}

/// The mesh of the first DTensor among `tensors`.
pub(super) fn mesh_of(tensors: &[&Tensor]) -> Result<Option<Mesh>> {
    tensors.iter().find_map(|tensor| Sharded::of(tensor).transpose()).map(|it| Ok(it?.mesh().clone())).transpose()
}

/// How `tensor` is placed on `mesh`. A plain one is replicated.
pub(super) fn layout_of(op: &'static str, tensor: &Tensor, mesh: Option<&Mesh>) -> Result<Layout> {
    match mesh {
        Some(mesh) => Ok(Sharded::on(tensor, mesh, op)?.layout()),
        None => Ok(Layout::replicated(&tensor.size(), &[])),
    }
}

/// A layout of `shape` in which each cut of `layout` is on the dim that `moved` gives for the cut's dim. The result has
/// the same owners, and is replicated along all other axes.
pub(super) fn project(layout: &Layout, shape: &[i64], moved: impl Fn(usize) -> Option<usize>) -> Layout {
    let part = |part: &Part| part.cut().and_then(|cut| Some(Part::Cut(Cut { dim: moved(cut.dim)?, ..cut })));
    Layout::new(shape, &layout.mesh, layout.parts.iter().map(|it| part(it).unwrap_or(it.gathered())))
}

/// `layout` with the owners of the `others`, along the axes where it has no owner.
pub(super) fn with_owners_of(op: &'static str, layout: Layout, others: &[&Tensor]) -> Result<Layout> {
    let Some(mesh) = mesh_of(others)? else { return Ok(layout) };
    let mut layout = layout;
    for other in others {
        let theirs = layout_of(op, other, Some(&mesh))?;
        if theirs.mesh == layout.mesh {
            layout = layout.or_owned_as(&theirs);
        }
    }
    Ok(layout)
}

/// If the classes of `logits` are split, the refusal that a scope would give for that.
pub(super) fn split_classes(logits: &Tensor) -> Result<Option<Refusal>> {
    Ok(LossContext::of("", &Label::unchecked(""), logits, &[], Move::Allowed)?.split_classes(logits))
}

impl LossContext {
    /// The context for `logits` in their present layout, with the classes in the dim where libtorch's losses have them.
    pub(super) fn of(
        op: &'static str,
        label: &Label,
        logits: &Tensor,
        others: &[&Tensor],
        moves: Move,
    ) -> Result<Self> {
        let mesh = mesh_of(&[&[logits], others].concat())?;
        let layout = with_owners_of(op, layout_of(op, logits, mesh.as_ref())?.reduced(), others)?;
        Ok(Self { op, label: label.clone(), moves, mesh, dim: usize::from(layout.shape.len() > 1), logits: layout })
    }

    /// `like` has the logits' dtype.
    fn split_classes(&self, like: &Tensor) -> Option<Refusal> {
        let (axis, axes) = (self.logits.axes_cutting(self.dim).next()?, self.mesh.as_ref()?.names());
        let names = Names { operands: vec![self.logits.describe(&dtype_name(like), axes)], axes };
        Some(names.refusal(&names.fact(0, &self.logits, axis), 0, &self.with_unsplit_classes().logits))
    }

    /// Fails if a scope refuses the fused loss's collective. `like` has the logits' dtype.
    pub(super) fn check_scopes(&self, like: &Tensor) -> Result<()> {
        match self.split_classes(like) {
            Some(refusal) => scopes::check(self.op, Move::FusedLoss, &refusal),
            None => Ok(()),
        }
    }

    pub(super) fn with_unsplit_classes(&self) -> Self {
        let logits = project(&self.logits, &self.logits.shape, |dim| (dim != self.dim).then_some(dim));
        Self { logits, ..self.clone() }
    }

    pub(super) fn classes(&self) -> i64 {
        self.logits.shape[self.dim]
    }

    /// The layout of a tensor with one value per row.
    pub(super) fn per_row(&self) -> Layout {
        let mut shape = self.logits.shape.clone();
        shape.remove(self.dim);
        project(&self.logits, &shape, |dim| (dim != self.dim).then(|| dim - usize::from(dim > self.dim)))
    }

    /// The layout of a tensor with one value per class.
    pub(super) fn per_class(&self) -> Layout {
        project(&self.logits, &[self.classes()], |dim| (dim == self.dim).then_some(0))
    }

    /// The layout of a tensor that is whole on every rank which takes part in the loss.
    pub(super) fn whole(&self, shape: &[i64]) -> Layout {
        self.logits.whole_with_owners(shape)
    }

    pub(super) fn coords(&self) -> &[usize] {
        self.mesh.as_ref().map_or(&[], Mesh::coords)
    }

    /// This rank's part of `tensor` under `layout`, detached from autograd.
    pub(super) fn take(&self, tensor: &Tensor, layout: &Layout) -> Result<Tensor> {
        let Some(mesh) = &self.mesh else { return Ok(tensor.f_detach()?) };
        let source = Sharded::on(tensor, mesh, self.op)?;
        scopes::check_steps(self.op, self.moves, &source, layout)?;
        if self.moves != Move::Allowed && !source.layout().is_whole() {
            scopes::check_change(
                self.op,
                &source,
                layout,
                ["to be placed as the logits are", "Shard it as the logits"],
            )?;
        }
        if mesh.world().checking() && !in_backward() && !source.shard.sharding.is_absent {
            let local = source.local(self.label.op)?;
            let what = format!("the operand {} of {}", source.describe(), self.op);
            for (axis, _) in source.layout().parts.iter().enumerate().filter(|(_, part)| **part == Part::Replicate) {
                mesh.group(axis).check_equal(self.label.op, &local, &what)?;
            }
        }
        fsdp::local_as(self.label.op, &fsdp::with_expression(source, tensor), layout)
    }

    /// The tensor whose part under `layout` is `local`. `local` must be dense, and share its memory with no other
    /// tensor.
    pub(super) fn put(&self, local: &Tensor, layout: &Layout) -> Result<Tensor> {
        match &self.mesh {
            Some(mesh) => crate::tensor::wrap(local, mesh, layout, &self.label),
            None => Ok(local.shallow_clone()),
        }
    }

    /// [`Self::take`] for a tensor shaped like the logits, with its classes moved last.
    pub(super) fn take_rows(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(self.take(tensor, &self.logits)?.f_movedim(self.dim as i64, -1)?)
    }

    /// The inverse of [`Self::take_rows`], for a contiguous `local`. It copies nothing.
    pub(super) fn put_rows(&self, local: &Tensor) -> Result<Tensor> {
        let (local, dim) = (local.f_movedim(-1, self.dim as i64)?, self.dim as i64);
        let Some(mesh) = &self.mesh else { return Ok(local) };
        let order: Vec<i64> = (0..local.dim() as i64).filter(|&other| other != dim).chain([dim]).collect();
        Ok(Sharded::new(&local, mesh, &self.logits, &order, Axes::NONE, &self.label)?.into_tensor())
    }

    /// The groups that split the classes if `classes` is set, and else those that split the rows. An absent rank has
    /// none.
    pub(super) fn groups(&self, classes: bool) -> impl Iterator<Item = &Group> {
        let is_present = !self.logits.is_absent(self.coords());
        let axes = self.logits.cuts().filter(move |(_, cut)| is_present && (cut.dim == self.dim) == classes);
        axes.filter_map(|(axis, _)| Some(self.mesh.as_ref()?.group(axis)))
    }

    /// `local` from every rank that holds other classes of the same rows, along a new first dim.
    pub(super) fn gather_classes(&self, local: &Tensor) -> Result<Tensor> {
        crate::ops::site::stack(&self.label, local, self.groups(true))
    }

    /// Sums `local` in place over the ranks that hold other classes if `classes` is set, and else over those that hold
    /// other rows.
    pub(super) fn sum_over(&self, classes: bool, local: &Tensor) -> Result<()> {
        for group in self.groups(classes) {
            group.all_reduce(&self.label, local, Reduce::Sum)?;
        }
        Ok(())
    }
}
