//! Clips gradients by their total norm, like PyTorch's `clip_grad_norm_`.

use rustc_hash::FxHashMap;
use tch::{Device, Kind, Tensor};

use super::parameter::{Parameter, as_reals};
use super::state::not_negative;
use crate::ffi::devices::upload;
use crate::ffi::{Op, Value};
use crate::fingerprint::Fingerprint;
use crate::ops::accumulator;
use crate::tensor::{Sharded, label_of};
use crate::trace::{Label, Name};
use crate::variable::{self, is_responsible};
use crate::{Reduce, Result};

/// What libtorch adds to the norm before it divides.
const EPSILON: f64 = 1e-6;

/// The total norm of some gradients, and the divisor that brings it down to a limit.
pub(super) struct Clipping {
    /// The norm before clipping, on the first gradient's device.
    pub norm: Tensor,
    /// `None` if the host knows that it is 1.
    pub divisor: Option<Divisor>,
}

pub(super) struct Divisor {
    /// In f64.
    pub value: Tensor,
    /// The number that goes into the gradients' fingerprints: the value, or the limit if only a GPU knows the value.
    number: f64,
}

impl Clipping {
    pub(super) fn check(op: &str, max: f64) -> Result<()> {
        not_negative(op, "the greatest norm", max)
    }

    /// The gradients must have been reduced.
    pub(super) fn of(parameters: &[Parameter], max: f64) -> Result<Self> {
        let norm = total_norm(parameters)?;
        let ratio = norm.f_add_scalar(EPSILON)?.f_div_scalar_(max)?;
        if norm.device() == Device::Cpu {
            let number = f64::try_from(&ratio)?;
            return Ok(Self { norm, divisor: (number > 1.0).then_some(Divisor { value: ratio, number }) });
        }
        Ok(Self { norm, divisor: Some(Divisor { value: ratio.f_where_scalarother(&ratio.f_gt(1)?, 1)?, number: max }) })
    }

    /// Divides the gradients, and reads the norm.
    pub(super) fn apply(self, parameters: &[Parameter]) -> Result<f64> {
        if let Some(divisor) = &self.divisor {
            divisor.divide(&Vec::from_iter(parameters.iter().map(|it| &it.gradient)))?;
        }
        Ok(self.norm.try_into()?)
    }
}

impl Divisor {
    /// Divides the gradients, in a pass of its own.
    pub(super) fn divide(&self, gradients: &[&Tensor]) -> Result<()> {
        for locals in by_device_and_kind(gradients.iter().map(|it| variable::local(it)))? {
            // A factor of the gradients' dtype lets one kernel scale them all. For 16-bit gradients that would be too
            // coarse, so the factor has their accumulator's dtype.
            let factor = self.value.f_reciprocal()?.f_to_device(locals[0].device())?;
            let factor = factor.f_to_kind(accumulator(locals[0].f_kind()?))?;
            Op::call_named("_foreach_mul_.Tensor", [Value::tensor_list(&locals), factor.into()])?;
        }
        gradients.iter().try_for_each(|gradient| self.record(gradient))
    }

    /// Records the division as a write to a gradient.
    pub(super) fn record(&self, gradient: &Tensor) -> Result<()> {
        variable::written(gradient, |mesh| label_of(mesh, "clip_grad_norm", 0, &[gradient], &[self.number]))
    }
}

/// The tensors that have elements, in lists of one device and dtype.
fn by_device_and_kind(tensors: impl Iterator<Item = Result<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
    let mut lists = FxHashMap::<_, Vec<Tensor>>::default();
    for tensor in tensors {
        let tensor = tensor?;
        if tensor.numel() > 0 {
            lists.entry((tensor.device(), tensor.f_kind()?)).or_default().push(tensor);
        }
    }
    Ok(lists.into_values().collect())
}

fn total_norm(parameters: &[Parameter]) -> Result<Tensor> {
    let world = parameters.iter().find_map(|parameter| parameter.variable.world());
    let device = parameters.first().map_or(Device::Cpu, |it| it.gradient.device());
    let mine =
        parameters.iter().enumerate().filter(|(number, it)| is_responsible(&it.gradient, *number, world.as_ref()));
    let mut total = Tensor::f_zeros([0; 0], (Kind::Double, device))?;
    for gradients in by_device_and_kind(mine.map(|(_, it)| as_reals(&variable::local(&it.gradient)?)))? {
        total = total.f_add_(&upload(&sum_of_squares(&gradients)?, device)?)?;
    }
    if let Some(world) = world {
        let mut fingerprint = Fingerprint::NONE;
        for parameter in parameters {
            if let Some(gradient) = Sharded::of(&parameter.gradient)? {
                fingerprint = fingerprint.then(gradient.fingerprint());
            }
        }
        world.group().all_reduce(&Label::new("clip_grad_norm", Name::NONE, fingerprint), &total, Reduce::Sum)?;
    }
    Ok(total.f_sqrt()?)
}

/// The sum of squares in f64, of tensors that have one device and dtype.
fn sum_of_squares(tensors: &[Tensor]) -> Result<Tensor> {
    let (kind, device) = (tensors[0].f_kind()?, tensors[0].device());
    let wide = accumulator(kind);
    if device.is_cuda() {
        let norms = Op::call_named("_foreach_norm.Scalar", [Value::tensor_list(tensors), 2.0.into(), wide.into()])?;
        let norms: Vec<Tensor> = norms[0].items().iter().filter_map(Value::to_tensor).collect();
        return Ok(Tensor::f_stack(&norms, 0)?.f_to_kind(Kind::Double)?.f_square_()?.f_sum(None)?);
    }
    let mut squares = Vec::new();
    for tensor in tensors {
        // Sum in pieces, because one long f32 sum on the CPU loses its small terms.
        for piece in tensor.f_reshape([-1])?.f_split(1 << 20, 0)? {
            let piece = piece.f_to_kind(wide)?;
            squares.push(piece.f_dot(&piece)?);
        }
    }
    Ok(Tensor::f_stack(&squares, 0)?.f_sum(Kind::Double)?)
}
