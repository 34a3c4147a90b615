//! The variables that have gradients, and the reduction of those gradients.

use tch::Tensor;

use super::buckets;
use super::state::State;
use crate::ffi::Info;
use crate::ffi::autograd::set_grad;
use crate::layout::{Axes, Layout, Part};
use crate::parallel::gradients::placed_like;
use crate::parallel::overlap::Reduced;
use crate::tensor::Sharded;
use crate::tensor::convert::{full_tensor, placed};
use crate::tensor::gradient::redistribute_gradients;
use crate::variable::Variable;
use crate::{Error, Mesh, Reduce, Result};

pub(super) struct Parameter {
    pub variable: Variable,
    pub group: usize,
    /// The tensor that `variable.grad()` gives.
    pub gradient: Tensor,
}

impl Parameter {
    /// The trainable variables that have a gradient.
    pub(super) fn all(state: &State) -> Result<Vec<Self>> {
        let mut parameters = Vec::new();
        for (variable, group) in state.trainable() {
            let gradient = variable.tensor.grad();
            let Some(info) = Info::of(&gradient).filter(|_| gradient.defined()) else { continue };
            if !info.is_strided() && variable.world().is_none() {
                return Err(Error::invalid(state.name, format!("{:?} has a sparse gradient", variable.name())));
            }
            parameters.push(Self { variable, group, gradient });
        }
        Ok(parameters)
    }

    /// Leaves each data-parallel replica the sum of its own part of each gradient, as ZeRO does. A gradient that cannot
    /// be split is all-reduced.
    pub(super) fn reduce_all(state: &State, parameters: &mut [Self]) -> Result<()> {
        let op = state.name;
        let tensor_parallel = state.tensor_parallel_axes();
        let targets =
            parameters.iter_mut().map(|it| it.place_gradient(&tensor_parallel)).collect::<Result<Vec<_>>>()?;
        let (mut gradients, mut reduced) = (Vec::new(), Vec::new());
        for (Self { variable, gradient, .. }, target) in parameters.iter().zip(&targets) {
            let (name, mut redistribution) = (variable.name(), None);
            if let Some((terms, target)) = Sharded::of(gradient)?.zip(target.as_ref()) {
                redistribution = Some(state.overlap.redistribution(op, name, &terms, target)?);
                reduced.push(Reduced { name, variable: &variable.tensor, target });
            }
            gradients.push((gradient, redistribution));
        }
        if let Some(first) = reduced.first()
            && let Some((mesh, ..)) = placed(first.variable)
            && mesh.world().group().overlaps(first.variable)
        {
            state.overlap.expect_again(op, mesh.world(), &reduced)?;
        }
        redistribute_gradients(gradients)?;
        buckets::reduce(op, parameters.iter().map(|it| &it.gradient))?;
        // A plain variable is whole on every rank, so its gradient must be whole too.
        for parameter in parameters.iter_mut().filter(|it| it.variable.world().is_none()) {
            parameter.set_gradient(full_tensor(&parameter.gradient)?);
        }
        Ok(())
    }

    /// Places the gradient as the variable is, and returns the layout in which replicas are to share it. `None` if
    /// there are no replicas, or if they share it already.
    fn place_gradient(&mut self, tensor_parallel: &[(Mesh, usize)]) -> Result<Option<Layout>> {
        let Some(variable) = Sharded::of(&self.variable.tensor)? else { return Ok(None) };
        // No plan has been applied to a variable that was made from a DTensor. So it has no name yet, and its gradient
        // is still placed as backward produced it.
        if !variable.shard.memory.name().is_variable() {
            variable.assign_to(self.variable.name());
        }
        let (layout, order) = (variable.layout().reduced(), variable.geometry.order());
        let on_mesh = || tensor_parallel.iter().filter(|(mesh, _)| mesh == variable.mesh()).map(|&(_, axis)| axis);
        let shared = || {
            let axes = on_mesh().fold(variable.shard.memory.data_parallel_axes(), Axes::without);
            Some(layout.split_among(axes, &order)).filter(|it| *it != layout)
        };
        if Sharded::of(&self.gradient)?.is_some_and(|it| Some(it.layout()) == shared()) {
            return Ok(None);
        }
        // This may show that further axes are data-parallel.
        self.set_gradient(placed_like(&variable, &self.gradient)?);
        let Some((target, now)) = shared().zip(placed(&self.gradient).map(|(_, now, _)| now)) else { return Ok(None) };
        // Sums along a tensor-parallel axis stay pending, to be all-reduced in buckets.
        let stays = |axis: usize| on_mesh().any(|it| it == axis) && now.parts[axis] == Part::Partial(Reduce::Sum);
        Ok(Some(target.map(|axis, part| if stays(axis) { now.parts[axis] } else { part })))
    }

    fn set_gradient(&mut self, gradient: Tensor) {
        set_grad(&self.variable.tensor, Some(&gradient));
        self.gradient = gradient;
    }
}

/// Views a complex tensor as pairs of real and imaginary parts. Returns any other tensor as it is.
pub(super) fn as_reals(tensor: &Tensor) -> Result<Tensor> {
    Ok(if tensor.f_is_complex()? { tensor.f_resolve_conj()?.f_view_as_real()? } else { tensor.shallow_clone() })
}
