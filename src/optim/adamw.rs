//! AdamW, by libtorch's fused kernel.

use tch::nn::{self, VarStore};
use tch::{Kind, Tensor};

use super::batch::{Batch, Update};
use super::clipping::Divisor;
use super::optimizer::{Optimizer, inherent_methods};
use super::parameter::as_reals;
use super::roles::{ADAMW, MOMENTS};
use super::state::{State, not_negative};
use crate::ffi::{Info, Op, Value};
use crate::tensor::label_of;
use crate::{Error, Result, variable};

/// AdamW, with the updates of tch's.
///
/// One fused kernel clips and updates all of a rank's parts. A complex variable is updated as the pairs of its real and
/// imaginary parts, as PyTorch does.
///
/// ```
/// use tch::{Device, Kind, nn};
/// use tch_dtensor::optim::AdamW;
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let weight = vs.root().ones("weight", &[4]);
/// let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 1e-3)?;
/// let norm = optimizer.backward_step_clip_norm(&weight.sum(Kind::Float), 1.0)?;
/// assert_eq!(norm, 2.0);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
#[derive(Debug)]
pub struct AdamW {
    state: State,
    config: nn::AdamW,
}

impl AdamW {
    /// An optimizer of the trainable variables of `vs`, later ones included.
    pub fn new(vs: &VarStore, config: nn::AdamW, lr: f64) -> Result<Self> {
        check(ADAMW, &config)?;
        Ok(Self { state: State::new(ADAMW, vs, lr, config.wd)?, config })
    }
}

inherent_methods!(AdamW);

impl Optimizer for AdamW {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
        moments(&self.config)
    }

    fn update(&self, update: &mut Update) -> Result<()> {
        fused(&self.config, &[update], None, None)
    }

    fn update_batch(&self, batch: &mut Batch) -> Result<()> {
        // The kernel takes the divisor in f32, which is too coarse for f64 gradients.
        if matches!(batch.updates[0].gradient.f_kind()?, Kind::Double | Kind::ComplexDouble) {
            batch.clip()?;
        }
        fused(&self.config, &Vec::from_iter(&batch.updates), batch.divisor, batch.skips.as_ref())
    }
}

pub(super) fn check(op: &str, config: &nn::AdamW) -> Result<()> {
    for (name, value) in [("beta1", config.beta1), ("beta2", config.beta2)] {
        if !(0.0..1.0).contains(&value) {
            return Err(Error::invalid(op, format!("{name} must be at least 0 and below 1, not {value}")));
        }
    }
    not_negative(op, "eps", config.eps)
}

pub(super) fn moments(config: &nn::AdamW) -> &'static [&'static str] {
    &MOMENTS[..2 + usize::from(config.amsgrad)]
}

/// Runs the kernel on the local tensors of some of a [`Batch`]'s updates. It first divides each gradient, in the same pass.
pub(super) fn fused(
    config: &nn::AdamW,
    updates: &[&Update],
    divisor: Option<&Divisor>,
    skips: Option<&Tensor>,
) -> Result<()> {
    let Some(&Update { lr, weight_decay, step, .. }) = updates.first() else { return Ok(()) };
    // The weights, the gradients, and each of the moments.
    let mut lists: [Vec<Tensor>; 5] = Default::default();
    let mut copies = Vec::new();
    for update in updates {
        let locals = operands(config, update)?;
        if locals[0].numel() == 0 {
            continue;
        }
        for (list, local) in lists.iter_mut().zip(locals) {
            let dense = local.f_contiguous()?;
            if !local.is_contiguous() {
                copies.push((local, dense.shallow_clone()));
            }
            list.push(dense);
        }
    }
    let numbers = [*lr, config.beta1, config.beta2, *weight_decay, config.eps];
    if let Some(first) = lists[0].first() {
        let in_f32 = |number: &Tensor| number.f_to_device(first.device())?.f_to_kind(Kind::Float);
        let step = in_f32(step)?;
        let steps = Value::tensor_list(lists[0].iter().map(|_| &step));
        let (grad_scale, found_inf) =
            (divisor.map(|it| in_f32(&it.value)).transpose()?, skips.map(in_f32).transpose()?);
        let (amsgrad, maximize) = (config.amsgrad, false);
        let options = [amsgrad.into(), maximize.into(), grad_scale.into(), found_inf.into()];
        let tensors = lists.iter().map(Value::tensor_list).chain([steps]);
        Op::call_named("_fused_adamw_", tensors.chain(numbers.map(Value::from)).chain(options))?;
    }
    for (mut local, dense) in copies {
        local.f_copy_(&dense)?;
    }
    for update in updates {
        if let Some(divisor) = divisor {
            divisor.record(&update.gradient)?;
        }
        for tensor in update.written() {
            variable::written(tensor, |mesh| label_of(mesh, ADAMW, 0, &[tensor, &update.gradient], &numbers))?;
        }
    }
    Ok(())
}

/// The local weight, gradient and moments, with their dims in the weight's order in memory.
fn operands(config: &nn::AdamW, update: &Update) -> Result<Vec<Tensor>> {
    let order = Info::of(&update.weight).map(|info| info.geometry().order()).unwrap_or_default();
    let local = |tensor| as_reals(&variable::local(tensor)?.f_permute(&order[..])?);
    let tensors = [&update.weight, &update.gradient].into_iter().chain(&update.buffers);
    let locals = tensors.map(local).collect::<Result<Vec<_>>>()?;
    // The kernel checks nothing, and another optimizer may pass on an update that it has changed.
    let form = |tensor: &Tensor| (tensor.size(), tensor.kind(), tensor.device());
    if update.buffers.len() != moments(config).len() || locals.iter().any(|it| form(it) != form(&locals[0])) {
        let problem = format!("{:?} needs {:?} and a gradient, all placed as its weight", update.name, moments(config));
        return Err(Error::invalid(ADAMW, problem));
    }
    Ok(locals)
}
