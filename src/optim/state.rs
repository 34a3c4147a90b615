//! What an optimizer keeps between steps.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tch::nn::{VarStore, Variables};
use tch::{Device, Kind, Tensor};

use super::roles::check_name;
use crate::ffi::{Geometry, Info, eagerly};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::{Axes, Layout};
use crate::parallel::overlap::Overlap;
use crate::tensor::Sharded;
use crate::tensor::convert::placed;
use crate::trace::{Label, Name};
use crate::variable::Variable;
use crate::{Error, Mesh, Result};

/// The part of an [`Optimizer`](super::Optimizer) that the crate manages: its variables, each group's rates, and each
/// variable's buffers and count of updates.
#[derive(Debug)]
pub struct State {
    pub(crate) name: &'static str,
    variables: Arc<Mutex<Variables>>,
    /// The rates of every group that `groups` lacks.
    rates: Rates,
    groups: BTreeMap<usize, Rates>,
    /// By the variables' first names.
    pub(crate) by_variable: BTreeMap<String, VariableState>,
    pub(super) overlap: Arc<Overlap>,
    /// Whether the buffers and the updates are on the CPU, wherever the variables are.
    pub(crate) is_offloaded: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rates {
    pub lr: f64,
    pub weight_decay: f64,
}

#[derive(Debug)]
pub(crate) struct VariableState {
    pub updates: Count,
    /// The buffers' [names in a checkpoint](super::roles()).
    pub roles: Vec<String>,
    /// DTensors, if the variable is one. Each has its own layout, and takes that of the gradient in the next step.
    pub buffers: Vec<Tensor>,
}

/// A number of updates. Only a GPU knows which of its clipped steps were skipped, so it counts those that were not.
#[derive(Debug)]
pub(crate) struct Count {
    on_host: u64,
    on_gpu: Option<Tensor>,
}

impl State {
    /// The state for the trainable variables of `vs`, later ones included.
    ///
    /// `name` stands for the optimizer in errors and traces. A checkpoint's state loads only under the name that saved it.
    pub fn new(name: &'static str, vs: &VarStore, lr: f64, weight_decay: f64) -> Result<Self> {
        check_name(name, name)?;
        let rates = Rates { lr, weight_decay }.checked(name)?;
        Ok(Self {
            name,
            variables: vs.variables_.clone(),
            rates,
            groups: BTreeMap::new(),
            by_variable: BTreeMap::new(),
            overlap: Arc::default(),
            is_offloaded: false,
        })
    }

    /// True if this state was made for `vs`.
    pub(crate) fn is_of(&self, vs: &VarStore) -> bool {
        Arc::ptr_eq(&self.variables, &vs.variables_)
    }

    /// The device of this variable's buffers and of its update.
    pub(crate) fn device_for(&self, variable: &Variable) -> Device {
        if self.is_offloaded { Device::Cpu } else { variable.tensor.device() }
    }

    /// Each trainable variable with its group.
    pub(super) fn trainable(&self) -> impl Iterator<Item = (Variable, usize)> {
        Variable::all(&self.variables).into_iter().filter_map(|variable| variable.group.map(|group| (variable, group)))
    }

    /// The axes that cut some variable past its first dim, as tensor parallelism does and experts and FSDP do not. Their ranks do not
    /// share updates: they replicate only small variables, such as norms and adapters, which are not worth an all-gather.
    pub(super) fn tensor_parallel_axes(&self) -> Vec<(Mesh, usize)> {
        let mut axes = Vec::new();
        for (mesh, layout, fsdp_axes) in Variable::all(&self.variables).iter().filter_map(|it| placed(&it.tensor)) {
            for (axis, _) in layout.cuts().filter(|&(axis, cut)| cut.dim > 0 && !fsdp_axes.contains(axis)) {
                if !axes.contains(&(mesh.clone(), axis)) {
                    axes.push((mesh.clone(), axis));
                }
            }
        }
        axes
    }

    pub(super) fn rates(&self, group: usize) -> Result<Rates> {
        self.groups.get(&group).unwrap_or(&self.rates).checked(self.name)
    }

    pub(super) fn rates_mut(&mut self, group: usize) -> &mut Rates {
        self.groups.entry(group).or_insert(self.rates)
    }

    pub(super) fn all_rates(&mut self) -> impl Iterator<Item = &mut Rates> {
        self.groups.values_mut().chain([&mut self.rates])
    }
}

impl Rates {
    fn checked(self, op: &str) -> Result<Self> {
        not_negative(op, "the learning rate", self.lr)?;
        not_negative(op, "the weight decay", self.weight_decay)?;
        Ok(self)
    }
}

impl VariableState {
    /// Zeros with the shape, dtype and order in memory of `variable`, as DTensors if there is a `place`.
    pub(crate) fn new(
        variable: &Variable,
        place: Option<&(Mesh, Layout)>,
        device: Device,
        roles: Vec<String>,
        updates: u64,
    ) -> Result<Self> {
        let (order, options) = (variable.order(), (variable.tensor.f_kind()?, device));
        let zeros = |shape: &[i64]| {
            let strides = Geometry::dense(shape, &order).strides;
            Ok::<_, Error>(Tensor::f_empty_strided(shape, &strides[..], options)?.f_zero_()?)
        };
        let buffer = |role: &String| {
            let Some((mesh, layout)) = place else { return zeros(&variable.tensor.size()) };
            let label = Label::new("zeros", Name::NONE, Fingerprint::of(hash((role, variable.name(), updates))));
            let local = zeros(&layout.local_shape(mesh.coords()))?;
            Ok(Sharded::new(&local, mesh, layout, &order, Axes::NONE, &label)?.into_tensor())
        };
        let buffers = eagerly(|| roles.iter().map(buffer).collect::<Result<_>>())?;
        Ok(Self { updates: Count { on_host: updates, on_gpu: None }, roles, buffers })
    }

    /// Where a load puts the buffers of a variable that is a DTensor. No gradient has shown yet which axes are
    /// data-parallel, so all replicas take a part, and no rank holds more than it will in training.
    pub(crate) fn place_for_load(variable: &Variable) -> Option<(Mesh, Layout)> {
        let (mesh, layout, _) = placed(&variable.tensor)?;
        Some((mesh, layout.reduced().split_among(Axes::ALL, &variable.order())))
    }
}

impl Count {
    /// Waits for the GPU, if that has counted.
    pub(crate) fn read(&self) -> Result<u64> {
        let on_gpu = self.on_gpu.as_ref().map_or(Ok(0), i64::try_from)?;
        Ok(self.on_host + on_gpu as u64)
    }

    /// Equal for the counts of variables that were updated together.
    pub(super) fn key(&self) -> (u64, Option<usize>) {
        (self.on_host, self.on_gpu.as_ref().and_then(Info::of).map(|info| info.identity()))
    }

    /// The number of the next update, in f64. It is made on the device, since a copy would make the host wait.
    pub(super) fn next(&self, device: Device) -> Result<Tensor> {
        let on_host = Tensor::f_full([0; 0], (self.on_host + 1) as f64, (Kind::Double, device))?;
        match &self.on_gpu {
            Some(on_gpu) => Ok(on_host.f_add(&on_gpu.f_to_device(device)?)?),
            None => Ok(on_host),
        }
    }

    /// The count after a step that was taken unless `skips` is true.
    pub(super) fn after(&self, skips: Option<&Tensor>) -> Result<Self> {
        let Some(skips) = skips else { return Ok(Self { on_host: self.on_host + 1, ..self.clone() }) };
        let mut on_gpu = skips.f_logical_not()?.f_to_kind(Kind::Int64)?;
        if let Some(before) = &self.on_gpu {
            on_gpu = on_gpu.f_add_(before)?;
        }
        Ok(Self { on_host: self.on_host, on_gpu: Some(on_gpu) })
    }
}

impl Clone for Count {
    fn clone(&self) -> Self {
        Self { on_host: self.on_host, on_gpu: self.on_gpu.as_ref().map(Tensor::shallow_clone) }
    }
}

pub(super) fn not_negative(op: &str, name: &str, value: f64) -> Result<()> {
    if value >= 0.0 { Ok(()) } else { Err(Error::invalid(op, format!("{name} must be at least 0, not {value}"))) }
}
