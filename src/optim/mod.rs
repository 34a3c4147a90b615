//! An AdamW that works on local shards, and whose state a [checkpoint](crate::checkpoint) holds.

mod batch;
mod buckets;
mod clipping;
mod parameter;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tch::Tensor;
use tch::nn::{self, VarStore, Variables};

use self::batch::Batch;
use self::clipping::Clipping;
use self::parameter::{Parameter, not_negative};
use crate::ffi::{autograd, eagerly};
use crate::layout::Layout;
use crate::parallel::gradients::placed_like;
use crate::tensor::convert::{full_tensor, placed};
use crate::tensor::{Sharded, label_of};
use crate::variable::{self, Variable};
use crate::{Error, Result};

/// AdamW for sharded and plain variables, with the updates of tch's.
///
/// It runs libtorch's fused kernel on each rank's shards. Gradients that are `Partial` along an axis on which their
/// variable is replicated are all-reduced in buckets, once per step however many backward passes there were. As in tch,
/// a variable's parameter group comes from [`nn::Path::set_group`], and a variable with no gradient is skipped. A
/// complex variable is updated as the pairs of its real and imaginary parts, as PyTorch does.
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
    variables: Arc<Mutex<Variables>>,
    config: nn::AdamW,
    /// The rates of every group that `groups` lacks.
    rates: Rates,
    groups: BTreeMap<usize, Rates>,
    states: BTreeMap<String, State>,
}

#[derive(Clone, Copy, Debug)]
struct Rates {
    lr: f64,
    weight_decay: f64,
}

/// The optimizer's state for one variable. The moments are plain tensors, shaped like this rank's shard.
#[derive(Debug)]
pub(crate) struct State {
    pub updates: u64,
    pub moments: Vec<Tensor>,
    /// The variable's layout when the moments were made, or `None` if the variable was whole.
    layout: Option<Layout>,
}

impl State {
    /// The moments' names. Only AMSGrad has the last one.
    pub(crate) const MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];

    pub(crate) fn new(variable: &Variable, local: &Tensor, moments: usize, updates: u64) -> Result<Self> {
        let zeros = |_| Tensor::f_zeros(local.size(), (local.f_kind()?, local.device()));
        let moments = eagerly(|| (0..moments).map(zeros).collect::<Result<_, _>>())?;
        Ok(Self { updates, moments, layout: split_layout(variable) })
    }

    /// True if the variable is still placed as when this state was made, and its shard `local` has the moments' shape.
    pub(crate) fn fits(&self, variable: &Variable, local: &Tensor) -> bool {
        let same = |a: &Layout, b: &Layout| a.shape == b.shape && a.mesh == b.mesh && a.steps_to(b).is_empty();
        let placed_alike = match (&self.layout, split_layout(variable)) {
            (Some(then), Some(now)) => same(then, &now),
            (then, now) => then.is_none() && now.is_none(),
        };
        placed_alike && self.moments[0].size() == local.size()
    }
}

fn split_layout(variable: &Variable) -> Option<Layout> {
    placed(&variable.tensor).map(|(_, layout, _)| layout.reduced()).filter(|layout| !layout.is_whole())
}

impl AdamW {
    /// An optimizer of the trainable variables of `vs`, later ones included.
    pub fn new(vs: &VarStore, config: nn::AdamW, lr: f64) -> Result<Self> {
        for (name, value) in [("beta1", config.beta1), ("beta2", config.beta2)] {
            if !(0.0..1.0).contains(&value) {
                return Err(Error::invalid("AdamW", format!("{name} must be at least 0 and below 1, not {value}")));
            }
        }
        not_negative("eps", config.eps)?;
        let rates = Rates { lr, weight_decay: config.wd }.checked()?;
        Ok(Self { variables: vs.variables_.clone(), config, rates, groups: BTreeMap::new(), states: BTreeMap::new() })
    }

    /// Sets the learning rate of every group.
    pub fn set_lr(&mut self, lr: f64) {
        for rates in self.groups.values_mut().chain([&mut self.rates]) {
            rates.lr = lr;
        }
    }

    /// Sets the learning rate of one group.
    pub fn set_lr_group(&mut self, group: usize, lr: f64) {
        self.groups.entry(group).or_insert(self.rates).lr = lr;
    }

    /// Sets the weight decay of every group.
    pub fn set_weight_decay(&mut self, weight_decay: f64) {
        for rates in self.groups.values_mut().chain([&mut self.rates]) {
            rates.weight_decay = weight_decay;
        }
    }

    /// Sets the weight decay of one group.
    pub fn set_weight_decay_group(&mut self, group: usize, weight_decay: f64) {
        self.groups.entry(group).or_insert(self.rates).weight_decay = weight_decay;
    }

    /// Drops the gradients, which frees their memory.
    pub fn zero_grad(&mut self) {
        let trainable = Variable::all(&self.variables).into_iter().filter(|variable| variable.group.is_some());
        for variable in trainable {
            autograd::set_grad(&variable.tensor, None);
        }
    }

    /// Scales the gradients so that their joint L2 norm is at most `max`, and returns the norm that they had.
    ///
    /// The norm takes one collective, once the gradients are reduced. On a GPU, reading it makes the host wait.
    pub fn clip_grad_norm(&self, max: f64) -> Result<f64> {
        let _guard = tch::no_grad_guard();
        let parameters = self.parameters()?;
        let clipping = Clipping::of(&parameters, max)?;
        clipping.apply(&parameters)?;
        Ok(clipping.norm.try_into()?)
    }

    /// Updates each variable that has a gradient.
    pub fn step(&mut self) -> Result<()> {
        let _guard = tch::no_grad_guard();
        self.update(&self.parameters()?, None)
    }

    /// [`clip_grad_norm`](Self::clip_grad_norm) and [`step`](Self::step), in one pass over the variables.
    ///
    /// The norm comes back as one plain f64 on the gradients' device, so the host does not wait for a GPU.
    pub fn clip_and_step(&mut self, max: f64) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let parameters = self.parameters()?;
        let clipping = Clipping::of(&parameters, max)?;
        self.update(&parameters, Some(&clipping))?;
        Ok(clipping.norm)
    }

    /// Drops the gradients, runs the backward pass of `loss` and takes a step.
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.zero_grad();
        loss.f_backward()?;
        self.step()
    }

    /// [`backward_step`](Self::backward_step), with [`clip_and_step`](Self::clip_and_step) as its step.
    pub fn backward_step_clip_norm(&mut self, loss: &Tensor, max: f64) -> Result<f64> {
        self.zero_grad();
        loss.f_backward()?;
        Ok(self.clip_and_step(max)?.try_into()?)
    }

    /// True if this optimizer was made for `vs`.
    pub(crate) fn optimizes(&self, vs: &VarStore) -> bool {
        Arc::ptr_eq(&self.variables, &vs.variables_)
    }

    pub(crate) fn state(&self, variable: &str) -> Option<&State> {
        self.states.get(variable)
    }

    /// The state of each variable by name, for a checkpoint to fill.
    pub(crate) fn states(&mut self) -> &mut BTreeMap<String, State> {
        &mut self.states
    }

    pub(crate) fn moments(&self) -> &'static [&'static str] {
        &State::MOMENTS[..2 + usize::from(self.config.amsgrad)]
    }

    fn rates_of(&self, group: usize) -> Rates {
        *self.groups.get(&group).unwrap_or(&self.rates)
    }

    fn parameters(&self) -> Result<Vec<Parameter>> {
        let with_gradient = |variable: Variable| Some((variable.group?, variable.tensor.grad(), variable));
        let trainable = Variable::all(&self.variables).into_iter().filter_map(with_gradient);
        let mut trainable: Vec<_> = trainable.filter(|(_, gradient, _)| gradient.defined()).collect();
        // No plan has been applied to a variable that was made from a DTensor. So it has no name yet, and its gradient
        // is still placed as backward produced it.
        for (_, gradient, variable) in &mut trainable {
            let Some(sharded) = Sharded::of(&variable.tensor)? else { continue };
            if !sharded.shard.memory.name().is_variable() {
                sharded.assign_to(variable.name());
            }
            *gradient = placed_like(&sharded, gradient)?;
            autograd::set_grad(&variable.tensor, Some(gradient));
        }
        buckets::reduce(trainable.iter().map(|(_, gradient, _)| gradient))?;
        // A plain variable is whole on every rank, so its gradient must be whole too.
        for (_, gradient, variable) in trainable.iter_mut().filter(|(.., variable)| variable.world().is_none()) {
            *gradient = full_tensor(gradient)?;
            autograd::set_grad(&variable.tensor, Some(gradient));
        }
        let local =
            |(group, gradient, variable)| Ok(Parameter { group, gradient: variable::local(&gradient)?, variable });
        trainable.into_iter().map(local).collect()
    }

    fn update(&mut self, parameters: &[Parameter], clipping: Option<&Clipping>) -> Result<()> {
        let moments = self.moments().len();
        let mut batches = FxHashMap::<_, Batch>::default();
        for (index, Parameter { variable, group, gradient }) in parameters.iter().enumerate() {
            let (name, local) = (variable.name(), variable::local(&variable.tensor)?);
            self.rates_of(*group).checked()?;
            if !self.states.contains_key(name) {
                self.states.insert(name.into(), State::new(variable, &local, moments, 0)?);
            }
            let state = &self.states[name];
            // The kernel walks raw memory and checks nothing.
            let form = |tensor: &Tensor| (tensor.size(), tensor.kind(), tensor.device(), tensor.is_sparse());
            if [gradient, &state.moments[0]].into_iter().any(|other| form(other) != form(&local))
                || !state.fits(variable, &local)
            {
                let problem = "has a sparse gradient, or has changed its layout, dtype or device during training";
                return Err(Error::invalid("AdamW", format!("{name:?} {problem}")));
            }
            // A non-contiguous variable is updated in a copy. It gets a batch of its own, in case another variable
            // shares its memory.
            let key = (*group, local.f_kind()?, local.device(), (!local.is_contiguous()).then_some(index));
            if local.numel() > 0 {
                batches.entry(key).or_default().add(&local, gradient, &state.moments, state.updates + 1)?;
            }
        }
        for ((group, ..), batch) in batches {
            let Rates { lr, weight_decay } = self.rates_of(group);
            batch.run(&self.config.wd(weight_decay), lr, clipping.and_then(|it| it.divisor.as_ref()))?;
        }
        if let Some(clipping) = clipping {
            clipping.record(parameters)?;
        }
        for Parameter { variable, group, .. } in parameters {
            let Rates { lr, weight_decay } = self.rates_of(*group);
            let nn::AdamW { beta1, beta2, eps, .. } = self.config;
            let state = self.states.get_mut(variable.name()).expect("it was added above");
            state.updates += 1;
            let tensor = &variable.tensor;
            let numbers = [lr, weight_decay, beta1, beta2, eps];
            variable::written(tensor, |mesh| {
                label_of(mesh, "AdamW", state.updates, &[tensor, &tensor.grad()], &numbers)
            })?;
        }
        Ok(())
    }
}

impl Rates {
    fn checked(self) -> Result<Self> {
        not_negative("the learning rate", self.lr)?;
        not_negative("the weight decay", self.weight_decay)?;
        Ok(self)
    }
}
