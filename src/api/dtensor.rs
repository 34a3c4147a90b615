//! The methods that a tensor gains.

use std::sync::Arc;

use tch::Tensor;

use crate::ffi::autograd::{grad_enabled, leaf_of};
use crate::layout::{Axes, Layout};
use crate::parallel::gradients::shard_gradient;
use crate::parallel::pipeline::{self, Lazy};
use crate::parallel::recompute;
use crate::tensor::convert::{self, placed, required};
use crate::tensor::local::{self, all_values, as_asked, reduce_unasked, watch_replicas};
use crate::tensor::{Shard, Sharded, Terms, dtype_name, layout_for};
use crate::trace::Label;
use crate::{Error, Mesh, Placement, Reduce, Result, dispatch, ffi};

/// The methods that a [`Tensor`] gains. A DTensor *is* a `Tensor`, and all of tch works on it.
///
/// The methods that return a tensor may communicate, so every rank must call them, in the same order.
pub trait DTensor: sealed::Sealed {
    /// Lays rank 0's values out on `mesh`. The result is a leaf, and requires a gradient if `self` does.
    ///
    /// It is an error if `self` is the result of differentiable ops, which would get no gradient.
    fn distribute(&self, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor>;

    /// The DTensor of which each rank's `local` is a part. It is differentiable.
    ///
    /// The ranks exchange their shapes to find the global one. Along a dim that one axis shards they may hold any number
    /// of rows, which are moved to the split that `chunk` gives; other shards must already be sized so. Unless rows move
    /// or a placement is `Partial`, the result shares the memory of a contiguous `local`. With `At`, the other ranks pass any
    /// tensor of that dtype with no elements. Along an axis that replicates the result, parts that differ are an error.
    fn from_local(local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor>;

    /// The same values in another layout: a copy, or `self` if it already has that layout. It is differentiable.
    fn redistribute(&self, placements: &[Placement]) -> Result<Tensor>;

    /// This rank's part as a plain tensor. It is differentiable.
    ///
    /// A `Partial` that an op has left is reduced first, in place. One that the program has asked for gives a copy of this rank's
    /// term. Otherwise the result shares the memory of `self`, unless that is a view that had to be gathered. Writes must keep
    /// replicas equal, which the ranks check.
    ///
    /// Along an axis that replicates `self`, the ranks' gradients are summed if the result went into a `from_local` that is not
    /// replicated there. Otherwise they must be equal, which the ranks check too.
    fn to_local(&self) -> Result<Tensor>;

    /// As [`to_local`](Self::to_local), but with a gradient that is `Partial(Sum)` on exactly the axes where `grad` says so.
    /// Use it where each rank calls backward on a plain loss of its own, and those losses are to be added.
    fn to_local_with_grad(&self, grad: &[Placement]) -> Result<Tensor>;

    /// A copy of all the values as a plain tensor, on every rank. It is differentiable. A plain tensor is returned as is.
    fn full_tensor(&self) -> Result<Tensor>;

    /// One placement per mesh axis, or `None` for a plain tensor.
    fn placements(&self) -> Option<Vec<Placement>>;

    /// The mesh, or `None` for a plain tensor.
    fn mesh(&self) -> Option<Mesh>;

    /// The dtype, global shape and layout in one line, such as `f32[8@dp, 16] Partial(Sum)@tp`.
    ///
    /// `@axis` marks a sharded dim, and `@axis(outer x extent)` one that is cut in [`Placement::Blocks`].
    /// [`Placement::Fused`] has its shares in place of `outer`, as in `@tp(2:1:1x2)`. [`Placement::At`] follows the shape, as in `At(1)@pp`.
    fn describe(&self) -> String;

    /// [`describe`](Self::describe), and then a table of which ranks hold which block.
    fn draw(&self) -> String;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for tch::Tensor {}
}

pub(super) fn require_plain(op: &str, tensor: &Tensor) -> Result<()> {
    dispatch::install()?;
    match Sharded::of(tensor)? {
        Some(it) => Err(Error::refused(
            op,
            format!("{} already is a DTensor", it.describe()),
            "Call redistribute() or full_tensor()",
        )),
        None => Ok(()),
    }
}

/// As [`local::own_part`], after telling the regions that the program may write the tensor.
pub(super) fn own_part(tensor: &Tensor, grad: Option<Layout>) -> Result<Tensor> {
    recompute::before_local_access(tensor);
    local::own_part(tensor, grad)
}

/// `label` says what `local` was computed from.
pub(super) fn from_local(label: &Label, local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
    require_plain("from_local", local)?;
    for (axis, _) in (0..mesh.sizes().len()).zip(placements).filter(|(_, it)| **it == Placement::Partial(Reduce::Sum)) {
        mesh.group(axis).check_not_summed_twice(label.op, local, true)?;
    }
    let tensor = as_asked(ffi::eagerly(|| convert::from_locals(label, local, mesh, placements))?)?;
    pipeline::after_from_local(&tensor);
    watch_replicas(&tensor)?;
    if !tensor.requires_grad() {
        shard_gradient(&tensor)?;
    }
    Ok(tensor)
}

impl DTensor for Tensor {
    fn distribute(&self, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
        require_plain("distribute", self)?;
        if self.requires_grad() && grad_enabled() && leaf_of(self).is_none() {
            let reason = "it makes a leaf, so what this tensor was computed from would get no gradient";
            return Err(Error::refused(
                "distribute",
                reason,
                "Call Mesh::shard or from_local, which are differentiable, or detach() first",
            ));
        }
        let layout = |shape: &[i64]| layout_for("distribute", shape, mesh, placements);
        let leaf = ffi::eagerly(|| {
            convert::distribute(&Label::unchecked("distribute"), self, mesh, layout, Axes::NONE, false)
        })?
        .into_tensor();
        shard_gradient(&leaf)?;
        as_asked(leaf.f_set_requires_grad(self.requires_grad())?)
    }

    fn from_local(local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
        from_local(&Label::unchecked("from_local"), local, mesh, placements)
    }

    fn redistribute(&self, placements: &[Placement]) -> Result<Tensor> {
        let source = required(self, "redistribute")?;
        let target = layout_for("redistribute", &source.geometry.shape, source.mesh(), placements)?;
        as_asked(convert::redistribute(self, source.mesh(), &target)?)
    }

    fn to_local(&self) -> Result<Tensor> {
        reduce_unasked(self)?;
        own_part(self, None)
    }

    fn to_local_with_grad(&self, grad: &[Placement]) -> Result<Tensor> {
        let source = required(self, "to_local_with_grad")?;
        let layout = layout_for("to_local_with_grad", &source.geometry.shape, source.mesh(), grad)?;
        if layout.reduced() != source.layout().reduced() || layout.partials().any(|(_, op)| op != Reduce::Sum) {
            let problem = format!("{grad:?} must shard as {} does, and may add only Partial(Sum)", source.describe());
            return Err(Error::invalid("to_local_with_grad", problem));
        }
        reduce_unasked(self)?;
        own_part(self, Some(layout))
    }

    fn full_tensor(&self) -> Result<Tensor> {
        all_values(self)
    }

    fn placements(&self) -> Option<Vec<Placement>> {
        // An error has ended the job, and the next call gives it.
        lazy(self).map_or(Ok(()), |_| pipeline::compute(self)).ok()?;
        ffi::inspect(|| {
            let shard = ffi::Info::of(self).and_then(|info| info.payload::<Shard>());
            if let Some(shard) = shard.filter(|it| !it.pending().is_empty()) {
                shard.memory.reveal_terms(Terms::Shown);
            }
            placed(self).map(|(_, layout, _)| layout.placements())
        })
    }

    fn mesh(&self) -> Option<Mesh> {
        lazy(self).map(|it| it.mesh.clone()).or_else(|| ffi::inspect(|| placed(self)).map(|(mesh, ..)| mesh))
    }

    fn describe(&self) -> String {
        let lazy = lazy(self);
        ffi::inspect(|| match placed(self) {
            Some((mesh, layout, _)) => layout.describe(&dtype_name(self), mesh.names()),
            None if self.defined() => {
                let place = lazy.map_or("plain".into(), |it| format!("lazy, on stage {}", it.stage));
                format!("{}{:?} {place}", dtype_name(self), self.size())
            }
            None => "undefined".into(),
        })
    }

    fn draw(&self) -> String {
        match (self.describe(), ffi::inspect(|| placed(self))) {
            (description, Some((_, layout, _))) => format!("{description}\n{}", layout.draw()),
            (description, None) => description,
        }
    }
}

/// The payload of a tensor that an interleaved pipeline has not computed yet.
fn lazy(tensor: &Tensor) -> Option<Arc<Lazy>> {
    ffi::inspect(|| Lazy::of(tensor))?;
    Lazy::waiting(tensor).ok()?
}
