//! What an optimizer says of itself, and what it gets from the crate.

use tch::Tensor;

use super::batch::{Batch, Update};
use super::clipping::Clipping;
use super::parameter::Parameter;
use super::roles::roles;
use super::state::State;
use super::step::Step;
use crate::Result;
use crate::ffi::autograd::set_grad;

/// An optimizer for sharded and plain variables.
///
/// An implementation names its [`buffers`](Self::buffers) and writes one [`update`](Self::update) in ordinary tch. The
/// other methods reduce and clip the gradients, and shard the state and the update among data-parallel replicas (ZeRO-1).
/// Clipping or a step leaves the gradients sharded among those replicas too.
///
/// As in tch, a variable's parameter group comes from [`set_group`](tch::nn::Path::set_group), and a variable with no
/// gradient is skipped.
///
/// ```
/// use tch::{Device, Tensor, nn};
/// use tch_dtensor::optim::{Optimizer, State, Update};
///
/// struct SignSgd(State);
///
/// impl Optimizer for SignSgd {
///     fn state(&self) -> &State {
///         &self.0
///     }
///
///     fn state_mut(&mut self) -> &mut State {
///         &mut self.0
///     }
///
///     fn buffers(&self, _name: &str, _variable: &Tensor) -> &[&str] {
///         &[]
///     }
///
///     fn update(&self, update: &mut Update) -> tch_dtensor::Result<()> {
///         update.weight -= update.gradient.sign() * update.lr;
///         Ok(())
///     }
/// }
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let weight = vs.root().ones("weight", &[1]);
/// let mut optimizer = SignSgd(State::new("SignSgd", &vs, 0.25, 0.0)?);
/// optimizer.backward_step(&(&weight * 3).sum(None))?;
/// assert_eq!(weight.double_value(&[0]), 0.75);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub trait Optimizer {
    /// The [`State`] that the optimizer was made with.
    fn state(&self) -> &State;

    /// The same state.
    fn state_mut(&mut self) -> &mut State;

    /// The names of the tensors to keep for this variable. Each has the variable's shape and dtype, and starts as zeros.
    fn buffers(&self, name: &str, variable: &Tensor) -> &[&str];

    /// Updates one variable and its buffers. It runs on every rank, with gradients off.
    fn update(&self, update: &mut Update) -> Result<()>;

    /// Updates several variables. The crate's optimizers replace this loop with fused kernels or shared collectives.
    #[doc(hidden)]
    fn update_batch(&self, batch: &mut Batch) -> Result<()> {
        batch.clip()?;
        for update in &mut batch.updates {
            update.run(batch.skips.as_ref(), |update| self.update(update))?;
        }
        Ok(())
    }

    /// Sets the learning rate of every group.
    fn set_lr(&mut self, lr: f64) {
        for rates in self.state_mut().all_rates() {
            rates.lr = lr;
        }
    }

    /// Sets the learning rate of one group.
    fn set_lr_group(&mut self, group: usize, lr: f64) {
        self.state_mut().rates_mut(group).lr = lr;
    }

    /// Sets the weight decay of every group.
    fn set_weight_decay(&mut self, weight_decay: f64) {
        for rates in self.state_mut().all_rates() {
            rates.weight_decay = weight_decay;
        }
    }

    /// Sets the weight decay of one group.
    fn set_weight_decay_group(&mut self, group: usize, weight_decay: f64) {
        self.state_mut().rates_mut(group).weight_decay = weight_decay;
    }

    /// Keeps the state in the host's memory and updates there, so that a GPU holds only the weights and their gradients.
    ///
    /// Each step then copies both to the host and the weights back, and waits for that. Call it before a checkpoint is loaded,
    /// or the state stays on the GPU until the next step.
    fn offload(&mut self) {
        self.state_mut().is_offloaded = true;
    }

    /// Drops the gradients, which frees their memory.
    fn zero_grad(&mut self) {
        for (variable, _) in self.state().trainable() {
            set_grad(&variable.tensor, None);
        }
    }

    /// Scales the gradients so that their joint L2 norm is at most `max`, and returns the norm that they had.
    ///
    /// The norm takes one collective, once the gradients are reduced. On a GPU, reading it makes the host wait.
    fn clip_grad_norm(&self, max: f64) -> Result<f64> {
        let (_guard, state) = (tch::no_grad_guard(), self.state());
        Clipping::check(state.name, max)?;
        let mut parameters = Parameter::all(state)?;
        Parameter::reduce_all(state, &mut parameters)?;
        Clipping::of(&parameters, max)?.apply(&parameters)
    }

    /// Updates each variable that has a gradient.
    fn step(&mut self) -> Result<()> {
        let _guard = tch::no_grad_guard();
        let step = begin(self)?;
        finish(self, &step)
    }

    /// Clips the gradients as [`clip_grad_norm`](Self::clip_grad_norm) does, and takes a step. If their norm is not
    /// finite, the variables and the state stay as they are.
    ///
    /// The norm comes back as one plain f64 on the gradients' device, so the host does not wait for a GPU.
    fn clip_and_step(&mut self, max: f64) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        Clipping::check(self.state().name, max)?;
        let mut step = begin(self)?;
        let norm = step.clip(self.state(), max)?;
        finish(self, &step).map(|()| norm)
    }

    /// Drops the gradients, runs the backward pass of `loss` and takes a step.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.zero_grad();
        loss.f_backward()?;
        self.step()
    }

    /// [`backward_step`](Self::backward_step), with [`clip_and_step`](Self::clip_and_step) as its step.
    fn backward_step_clip_norm(&mut self, loss: &Tensor, max: f64) -> Result<f64> {
        self.zero_grad();
        loss.f_backward()?;
        Ok(self.clip_and_step(max)?.try_into()?)
    }
}

fn begin(optimizer: &(impl Optimizer + ?Sized)) -> Result<Step> {
    let state = optimizer.state();
    Step::new(state, |variable| roles(state.name, optimizer.buffers(variable.name(), &variable.tensor)))
}

fn finish(optimizer: &mut (impl Optimizer + ?Sized), step: &Step) -> Result<()> {
    step.place_buffers(optimizer.state_mut())?;
    for members in step.batches(optimizer.state())? {
        let count = step.update(optimizer.state(), &members, |batch| optimizer.update_batch(batch))?;
        for member in members {
            let known = optimizer.state_mut().by_variable.get_mut(member.variable.name());
            known.expect("its buffers have been placed").updates = count.clone();
        }
    }
    Ok(())
}

/// Gives one of the crate's optimizers the trait's methods as its own, so that a program need not import the trait.
macro_rules! inherent_methods {
    ($optimizer:ident) => {
        impl $optimizer {
            inherent_methods! {
                set_lr(self: &mut Self, lr: f64);
                set_lr_group(self: &mut Self, group: usize, lr: f64);
                set_weight_decay(self: &mut Self, weight_decay: f64);
                set_weight_decay_group(self: &mut Self, group: usize, weight_decay: f64);
                offload(self: &mut Self);
                zero_grad(self: &mut Self);
                clip_grad_norm(self: &Self, max: f64) -> Result<f64>;
                step(self: &mut Self) -> Result<()>;
                clip_and_step(self: &mut Self, max: f64) -> Result<Tensor>;
                backward_step(self: &mut Self, loss: &Tensor) -> Result<()>;
                backward_step_clip_norm(self: &mut Self, loss: &Tensor, max: f64) -> Result<f64>;
            }
        }
    };
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[doc = concat!("See [`Optimizer::", stringify!($method), "`].")]
        pub fn $method($($argument: $type),*) $(-> $result)? {
            Optimizer::$method($($argument),*)
        }
    )*};
}

pub(super) use inherent_methods;
