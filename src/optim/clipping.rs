//! Scales gradients by their joint norm.

use rustc_hash::FxHashMap;
use tch::{Device, Kind, Tensor};

use super::parameter::{Parameter, as_reals, not_negative};
use crate::ffi::devices::upload;
use crate::ffi::{Op, Value};
use crate::fingerprint::Fingerprint;
use crate::ops::accumulator;
use crate::tensor::{Sharded, label_of};
use crate::trace::{Label, Name};
use crate::{Reduce, Result, variable};

/// What libtorch adds to the norm before it divides.
const EPSILON: f64 = 1e-6;

/// What brings some gradients' joint norm down to a limit.
pub(super) struct Clipping {
    /// The norm that they have, on the first one's device.
    pub norm: Tensor,
    /// What to divide them by, in f64. `None` where the host knows that it is 1.
    pub divisor: Option<Tensor>,
    /// The number that goes into their fingerprints: the divisor, or the limit where only a GPU knows that.
    number: f64,
}

impl Clipping {
    pub(super) fn of(parameters: &[Parameter], max: f64) -> Result<Self> {
        not_negative("the greatest norm", max)?;
        let norm = joint_norm(parameters)?;
        let divisor = norm.f_add_scalar(EPSILON)?.f_div_scalar_(max)?;
        if norm.device() == Device::Cpu {
            let number = f64::try_from(&divisor)?;
            return Ok(Self { norm, divisor: (number > 1.0).then_some(divisor), number });
        }
        Ok(Self { norm, divisor: Some(divisor.f_where_scalarother(&divisor.f_gt(1)?, 1)?), number: max })
    }

    /// Divides the gradients, in a pass of its own.
    pub(super) fn apply(&self, parameters: &[Parameter]) -> Result<()> {
        let Some(divisor) = &self.divisor else { return Ok(()) };
        for gradients in alike(parameters.iter().map(|it| Ok(it.gradient.shallow_clone())))? {
            // A factor of the gradients' dtype lets one kernel scale them all. A narrow one would be too coarse.
            let factor = divisor.f_reciprocal()?.f_to_device(gradients[0].device())?;
            let factor = factor.f_to_kind(accumulator(gradients[0].f_kind()?))?;
            Op::call_named("_foreach_mul_.Tensor", [Value::tensor_list(&gradients), factor.into()])?;
        }
        self.record(parameters)
    }

    /// Notes that the gradients have been divided.
    pub(super) fn record(&self, parameters: &[Parameter]) -> Result<()> {
        for Parameter { variable, .. } in parameters.iter().filter(|_| self.divisor.is_some()) {
            let grad = variable.tensor.grad();
            variable::written(&grad, |mesh| label_of(mesh, "clip_grad_norm", 0, &[&grad], &[self.number]))?;
        }
        Ok(())
    }
}

/// The tensors that have elements, in lists of one device and dtype.
fn alike(tensors: impl Iterator<Item = Result<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
    let mut lists = FxHashMap::<_, Vec<Tensor>>::default();
    for tensor in tensors.filter(|it| it.as_ref().map_or(true, |it| it.numel() > 0)) {
        let tensor = tensor?;
        lists.entry((tensor.device(), tensor.f_kind()?)).or_default().push(tensor);
    }
    Ok(lists.into_values().collect())
}

fn joint_norm(parameters: &[Parameter]) -> Result<Tensor> {
    let world = parameters.iter().find_map(|parameter| parameter.variable.world());
    let device = parameters.first().map_or(Device::Cpu, |it| it.gradient.device());
    let mine = parameters.iter().enumerate().filter(|(number, it)| it.variable.is_mine(*number, world.as_ref()));
    let mut total = Tensor::f_zeros([0; 0], (Kind::Double, device))?;
    for gradients in alike(mine.map(|(_, it)| as_reals(&it.gradient)))? {
        total = total.f_add_(&upload(&sum_of_squares(&gradients)?, device)?)?;
    }
    if let Some(world) = world {
        let of_gradient = |it: &Parameter| Sharded::of(&it.variable.tensor.grad()).transpose();
        let mix = |so_far: Fingerprint, next: Result<Sharded>| next.map(|it| so_far.then(it.fingerprint()));
        let fingerprint = parameters.iter().filter_map(of_gradient).try_fold(Fingerprint::NONE, mix)?;
        world.group().all_reduce(&Label::new("clip_grad_norm", Name::NONE, fingerprint), &total, Reduce::Sum)?;
    }
    Ok(total.f_sqrt()?)
}

/// Of tensors that are [`alike`], in f64.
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
        // In pieces, because the CPU's one long f32 sum loses its small terms.
        for piece in tensor.f_reshape([-1])?.f_split(1 << 20, 0)? {
            let piece = piece.f_to_kind(wide)?;
            squares.push(piece.f_dot(&piece)?);
        }
    }
    Ok(Tensor::f_stack(&squares, 0)?.f_sum(Kind::Double)?)
}
