//! An optimizer's step, with the state and the update sharded among data-parallel replicas (ZeRO-1).
//!
//! Take a variable `f32[8, 4]` on two replicas, whose gradient is `Partial(Sum)@dp`:
//!
//! 1. The gradient is reduce-scattered to `f32[8@dp, 4]`. The buffers have that layout too.
//! 2. The weight of the update is the variable in that layout, which on each rank is four rows of the variable's own memory.
//! 3. After the update an all-gather fills in the other four rows, so the replicas have the same bits.
//!
//! That moves as much data as an all-reduce of the gradient. Without replicas, steps 1 and 3 move nothing.

use rustc_hash::{FxHashMap, FxHashSet};
use tch::{Device, Tensor};

use super::batch::{Batch, Update};
use super::clipping::{Clipping, Divisor};
use super::parameter::Parameter;
use super::state::{Count, Rates, State, VariableState};
use crate::ffi::{self, WeakStorage};
use crate::layout::Layout;
use crate::tensor::coalesced::{Redistribution, redistribute_all};
use crate::tensor::convert::{full_tensor, placed, redistribute_as};
use crate::tensor::{Sharded, label_of, note_local_writes};
use crate::variable::{self, Variable};
use crate::{Error, Mesh, Result};

/// A step whose gradients have been reduced.
pub(super) struct Step {
    parameters: Vec<Parameter>,
    /// Those of each parameter's buffers.
    roles: Vec<Vec<String>>,
    divisor: Option<Divisor>,
    /// As in a [`Batch`].
    skips: Option<Tensor>,
}

impl Step {
    /// Checks all that a step can refuse, and then reduces the gradients.
    pub(super) fn new(state: &State, roles_of: impl Fn(&Variable) -> Result<Vec<String>>) -> Result<Self> {
        let (mut parameters, mut all_roles) = (Parameter::all(state)?, Vec::new());
        for Parameter { variable, group, gradient } in &parameters {
            state.rates(*group)?;
            let (roles, known) = (roles_of(variable)?, state.by_variable.get(variable.name()));
            let form = |tensor: &Tensor| (tensor.size(), tensor.kind());
            let mut others = known.into_iter().flat_map(|it| &it.buffers).chain([gradient]);
            let has_changed = others.any(|other| form(other) != form(&variable.tensor))
                || gradient.device() != variable.tensor.device()
                || known.is_some_and(|it| it.roles != roles);
            if has_changed {
                let problem = "has changed its shape, dtype, device or buffers during training";
                return Err(Error::invalid(state.name, format!("{:?} {problem}", variable.name())));
            }
            all_roles.push(roles);
        }
        Parameter::reduce_all(state, &mut parameters)?;
        Ok(Self { parameters, roles: all_roles, divisor: None, skips: None })
    }

    /// Has the updates clip their gradients, and returns the norm. If that is not finite, they will change nothing.
    pub(super) fn clip(&mut self, state: &State, max: f64) -> Result<Tensor> {
        let Clipping { norm, divisor } = Clipping::of(&self.parameters, max)?;
        self.divisor = divisor;
        if norm.device() != Device::Cpu && !state.is_offloaded {
            self.skips = Some(norm.f_isfinite()?.f_logical_not()?);
        } else if !f64::try_from(&norm)?.is_finite() {
            self.parameters.clear();
        }
        // An offloaded update would clip only its copies of the gradients.
        if let Some(divisor) = self.divisor.take_if(|_| state.is_offloaded) {
            divisor.divide(&Vec::from_iter(self.parameters.iter().map(|it| &it.gradient)))?;
        }
        Ok(norm)
    }

    /// Makes each variable's buffers, or moves them if a load or a plan has left them in another layout than the gradient.
    pub(super) fn place_buffers(&self, state: &mut State) -> Result<()> {
        for (parameter, roles) in self.parameters.iter().zip(&self.roles) {
            let (variable, place) = (&parameter.variable, place_of(parameter));
            let device = state.device_for(variable);
            let Some(known) = state.by_variable.get_mut(variable.name()) else {
                let new = VariableState::new(variable, place.as_ref(), device, roles.clone(), 0)?;
                state.by_variable.insert(variable.name().into(), new);
                continue;
            };
            for buffer in &mut known.buffers {
                *buffer = match &place {
                    Some((mesh, layout)) => redistribute_as(state.name, buffer, mesh, layout)?,
                    None => full_tensor(buffer)?,
                };
                if buffer.device() != device {
                    *buffer = buffer.f_to_device(device)?;
                }
            }
        }
        Ok(())
    }

    /// The parameters of each [`Batch`], in an order that all ranks share.
    pub(super) fn batches(&self, state: &State) -> Result<Vec<Vec<&Parameter>>> {
        let (mut batches, mut by_key) = (Vec::<Vec<_>>::new(), FxHashMap::default());
        let mut storages = FxHashSet::default();
        for parameter @ Parameter { variable, group, .. } in &self.parameters {
            let tensor = &variable.tensor;
            // One device updates variables that share memory one after the other.
            if tensor.numel() > 0 && !storages.insert(WeakStorage::of(tensor).identity()) {
                batches.push(vec![parameter]);
                continue;
            }
            let key = (*group, tensor.f_kind()?, tensor.device(), state.by_variable[variable.name()].updates.key());
            let index = *by_key.entry(key).or_insert(batches.len());
            if index == batches.len() {
                batches.push(Vec::new());
            }
            batches[index].push(parameter);
        }
        Ok(batches)
    }

    /// Has `update` update one of the [`batches`](Self::batches), and returns its members' new count.
    pub(super) fn update(
        &self,
        state: &State,
        members: &[&Parameter],
        update: impl FnOnce(&mut Batch) -> Result<()>,
    ) -> Result<Count> {
        let first = &members[0].variable;
        let (device, count) = (state.device_for(first), &state.by_variable[first.name()].updates);
        let (step, skips) = (count.next(device)?, self.skips.as_ref().map(|it| it.f_to_device(device)).transpose()?);
        let mut updates = members.iter().map(|it| update_of(state, it, &step)).collect::<Result<Vec<_>>>()?;
        // An offloaded update works on copies of these weights.
        let mut on_gpu = Vec::new();
        for Update { weight, gradient, .. } in updates.iter_mut().filter(|it| it.weight.device() != device) {
            *gradient = gradient.f_to_device(device)?;
            let on_host = weight.f_to_device(device)?;
            on_gpu.push(std::mem::replace(weight, on_host));
        }
        let mut batch = Batch { updates, divisor: self.divisor.as_ref(), skips };
        let updated = update(&mut batch);
        for (update, mut weight) in batch.updates.iter_mut().zip(on_gpu) {
            weight.f_copy_(&update.weight)?;
            update.weight = weight;
        }
        // Even a failed update may have written some parts, which the other replicas must get.
        write_weights(state.name, members, &batch.updates)?;
        updated?;
        count.after(batch.skips.as_ref())
    }
}

/// The mesh and the layout in which a parameter is updated, if it is a DTensor.
fn place_of(parameter: &Parameter) -> Option<(Mesh, Layout)> {
    placed(&parameter.gradient).map(|(mesh, layout, _)| (mesh, layout))
}

fn update_of(state: &State, parameter: &Parameter, step: &Tensor) -> Result<Update> {
    let Parameter { variable, group, gradient } = parameter;
    let weight = match (Sharded::of(&variable.tensor)?, place_of(parameter)) {
        (Some(whole), Some((_, layout))) => {
            whole.reduce(state.name)?;
            note_local_writes(&whole.shard, || whole.geometry.span())?;
            let mut part = [Redistribution::new(state.name, &whole, &layout)?];
            redistribute_all(&mut part)?;
            let [part] = part;
            part.into_tensor()?
        }
        _ => ffi::alias(&variable.tensor, None)?,
    };
    let Rates { lr, weight_decay } = state.rates(*group)?;
    Ok(Update {
        name: variable.name().into(),
        weight,
        gradient: gradient.shallow_clone(),
        buffers: state.by_variable[variable.name()].buffers.iter().map(Tensor::shallow_clone).collect(),
        lr,
        weight_decay,
        step: step.shallow_clone(),
    })
}

/// All-gathers the updated parts into their variables.
fn write_weights(op: &'static str, parameters: &[&Parameter], updates: &[Update]) -> Result<()> {
    let mut moves = Vec::new();
    for (Parameter { variable, .. }, update) in parameters.iter().zip(updates) {
        if let Some((whole, part)) = Sharded::of(&variable.tensor)?.zip(Sharded::of(&update.weight)?) {
            moves.push(Redistribution::new(op, &part, &whole.layout())?.into_memory(whole.local(op)?));
        } else if !variable.tensor.f_is_set_to(&update.weight)? {
            // The update has called `set_data`.
            variable.tensor.shallow_clone().f_copy_(&update.weight)?;
        }
    }
    redistribute_all(&mut moves)?;
    for (Parameter { variable, .. }, update) in parameters.iter().zip(updates) {
        variable::written(&variable.tensor, |mesh| label_of(mesh, op, 0, &[&update.weight], &[]))?;
    }
    Ok(())
}
