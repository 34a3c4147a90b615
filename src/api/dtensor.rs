//! The methods that a tensor gains.

use tch::Tensor;

use crate::layout::{Axes, Layout};
use crate::parallel::gradients::shard_gradient;
use crate::parallel::recompute;
use crate::tensor::convert::{self, placed, required};
use crate::tensor::{Sharded, dtype_name, layout_for};
use crate::trace::Label;
use crate::{Error, Mesh, Placement, Reduce, Result, dispatch, ffi};

/// The methods that a [`Tensor`] gains. A DTensor *is* a `Tensor`, and all of tch works on it.
///
/// The methods that return a tensor may communicate, so every rank must call them, in the same order.
pub trait DTensor: sealed::Sealed {
    /// Lays rank 0's values out on `mesh`. The result is a leaf, and requires a gradient if `self` does.
    fn distribute(&self, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor>;

    /// The DTensor of which each rank's `local` is a part. It is differentiable.
    ///
    /// The ranks exchange their shapes to find the global one. Along a dim that one axis shards they may hold any number
    /// of rows, which are moved to the split that `chunk` gives; other shards must already be sized so. Unless rows move
    /// or a placement is `Partial`, the result shares the memory of a contiguous `local`. With `At`, the other ranks pass any
    /// tensor of that dtype with no elements.
    fn from_local(local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor>;

    /// The same values in another layout: a copy, or `self` if it already has that layout. It is differentiable.
    fn redistribute(&self, placements: &[Placement]) -> Result<Tensor>;

    /// This rank's part as a plain tensor. It is differentiable.
    ///
    /// It shares the memory of `self`, unless that is `Partial` or a view that had to be gathered. Its gradient is
    /// taken to be sharded as `self` is, and equal on all ranks along the other axes.
    fn to_local(&self) -> Result<Tensor>;

    /// As [`to_local`](Self::to_local), but with a gradient that is `Partial(Sum)` on the axes where `grad` says so.
    /// That is the case where ranks use a replicated tensor on different data.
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

/// As [`convert::to_local`], with no elements on an absent rank even if the tensor has no dims.
pub(super) fn own_part(tensor: &Tensor, grad: &Layout) -> Result<Tensor> {
    recompute::before_local_access(tensor);
    let local = convert::to_local(tensor, grad, false)?;
    let is_absent = required(tensor, "to_local")?.shard.sharding.is_absent;
    Ok(if is_absent && local.dim() == 0 { local.f_unsqueeze(0)?.f_narrow(0, 0, 0)? } else { local })
}

/// `label` says what `local` was computed from.
pub(super) fn from_local(label: &Label, local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
    require_plain("from_local", local)?;
    let tensor = ffi::eagerly(|| convert::from_locals(label, local, mesh, placements))?;
    if !tensor.requires_grad() {
        shard_gradient(&tensor)?;
    }
    Ok(tensor)
}

impl DTensor for Tensor {
    fn distribute(&self, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
        require_plain("distribute", self)?;
        let layout = |shape: &[i64]| layout_for("distribute", shape, mesh, placements);
        let leaf = ffi::eagerly(|| {
            convert::distribute(&Label::unchecked("distribute"), self, mesh, layout, Axes::NONE, false)
        })?
        .into_tensor();
        shard_gradient(&leaf)?;
        Ok(leaf.f_set_requires_grad(self.requires_grad())?)
    }

    fn from_local(local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
        from_local(&Label::unchecked("from_local"), local, mesh, placements)
    }

    fn redistribute(&self, placements: &[Placement]) -> Result<Tensor> {
        let source = required(self, "redistribute")?;
        let target = layout_for("redistribute", &source.geometry.shape, source.mesh(), placements)?;
        convert::redistribute(self, source.mesh(), &target)
    }

    fn to_local(&self) -> Result<Tensor> {
        own_part(self, &required(self, "to_local")?.layout().reduced())
    }

    fn to_local_with_grad(&self, grad: &[Placement]) -> Result<Tensor> {
        let source = required(self, "to_local_with_grad")?;
        let layout = layout_for("to_local_with_grad", &source.geometry.shape, source.mesh(), grad)?;
        if layout.reduced() != source.layout().reduced() || layout.partials().any(|(_, op)| op != Reduce::Sum) {
            let problem = format!("{grad:?} must shard as {} does, and may add only Partial(Sum)", source.describe());
            return Err(Error::invalid("to_local_with_grad", problem));
        }
        own_part(self, &layout)
    }

    fn full_tensor(&self) -> Result<Tensor> {
        convert::full_tensor(self, true)
    }

    fn placements(&self) -> Option<Vec<Placement>> {
        ffi::inspect(|| placed(self)).map(|(_, layout, _)| layout.placements())
    }

    fn mesh(&self) -> Option<Mesh> {
        ffi::inspect(|| placed(self)).map(|(mesh, ..)| mesh)
    }

    fn describe(&self) -> String {
        ffi::inspect(|| match placed(self) {
            Some((mesh, layout, _)) => layout.describe(&dtype_name(self), mesh.names()),
            None if self.defined() => format!("{}{:?} plain", dtype_name(self), self.size()),
            None => "undefined".into(),
        })
    }

    fn draw(&self) -> String {
        match ffi::inspect(|| placed(self)) {
            Some((_, layout, _)) => format!("{}\n{}", self.describe(), layout.draw()),
            None => self.describe(),
        }
    }
}
