//! A traced step's layers in the order in which they run, and what each costs.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::hardware::{Cost, Hardware};
use super::simulation::simulate_rank;
use super::traced::{TracedStep, exactly, for_any_number};
use crate::ffi::Meter;
use crate::ffi::autograd::attach;
use crate::plan::layers::modules_of;
use crate::{Error, Plan, Result};

pub(super) struct Layers<'a> {
    step: &'a TracedStep,
    all: Vec<Layer>,
}

struct Layer {
    name: String,
    /// True if `name` is a module that holds exactly this layer's variables.
    is_module: bool,
    /// Matches exactly this layer's variables.
    glob: String,
    /// The first node that reads one of its variables. Its work lasts until the next layer's.
    start: usize,
}

impl<'a> Layers<'a> {
    pub(super) fn of(step: &'a TracedStep) -> Self {
        let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
        for (start, node) in step.graph.nodes.iter().enumerate() {
            for name in node.variables().map(|it| &step.layers[it]).filter(|&name| seen.insert(name)) {
                all.push(Layer::new(name, start, step));
            }
        }
        Self { step, all }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// The globs of the layers that are numbered, as a transformer's blocks are.
    pub(super) fn numbered(&self) -> BTreeSet<String> {
        let numbered =
            self.all.iter().filter(|it| it.is_module && it.name.ends_with(|last: char| last.is_ascii_digit()));
        numbered.map(|it| for_any_number(&it.name)).collect()
    }

    /// Each layer's time in forward and backward.
    ///
    /// Autograd runs its nodes from the last made to the first. So a node that is made just before a layer's forward runs just
    /// after the layer's backward, and can read the meter there.
    pub(super) fn seconds(&self, hardware: &Hardware) -> Result<Vec<f64>> {
        let (TracedStep { op, graph, requires_grad, .. }, hardware) = (self.step, *hardware);
        simulate_rank(op, &[(op, 1)], 0, |_, meter| {
            let spent = move |meter: &Meter| hardware.cost_of(meter.usage().work);
            let mut variables = Vec::new();
            for (meta, &requires_grad) in graph.variables.iter().zip(requires_grad) {
                variables.push(meta.make()?.f_set_requires_grad(requires_grad)?);
            }
            let inputs = graph.inputs.iter().map(|it| it.meta.make()).collect::<Result<Vec<_>>>()?;
            let (mut forward, backward) = (Vec::new(), Arc::new(Mutex::new(Vec::new())));
            let (leaf, mut markers) = (Tensor::from(0.0).f_set_requires_grad(true)?, Vec::new());
            let mut mark = || -> Result<()> {
                forward.push(spent(meter));
                let (backward, meter) = (backward.clone(), meter.clone());
                markers.push(attach(Tensor::from(0.0), &[&leaf], &[], move |_, _, _| {
                    backward.lock().insert(0, spent(&meter));
                    Ok(vec![None])
                })?);
                Ok(())
            };
            let starting_at = |node: usize| self.all.iter().filter(move |it| it.start == node);
            let loss = graph.replay(&variables, &inputs, |node| starting_at(node).try_for_each(|_| mark()))?;
            mark()?;
            markers.iter().try_fold(loss, |sum, marker| sum.f_add(marker))?.f_backward()?;
            let backward: &[Cost] = &backward.lock();
            let both = |it: usize| (forward[it + 1] - forward[it]) + (backward[it] - backward[it + 1]);
            Ok((0..self.len()).map(|layer| hardware.seconds(both(layer)).max(0.0)).collect())
        })
    }

    /// Balanced stages, for layers that take these `seconds`.
    pub(super) fn stages(&self, axis: &str, seconds: &[f64], count: usize) -> Result<Plan> {
        if count > self.len() {
            return Err(Error::invalid(self.step.op, format!("{} layers cannot make {count} stages", self.len())));
        }
        let costs = Vec::from_iter(self.all.iter().zip(seconds).map(|(layer, &seconds)| (&layer.glob, seconds)));
        Ok(Plan::new(axis).balanced_stages(&costs, count))
    }
}

impl Layer {
    fn new(name: &str, start: usize, TracedStep { names, layers, .. }: &TracedStep) -> Self {
        let variables = || names.iter().map(|names| &names[0]).zip(layers);
        let is_module =
            variables().all(|(variable, layer)| modules_of(variable).any(|it| it == name) == (layer == name));
        let own =
            Vec::from_iter(variables().filter(|(_, layer)| *layer == name).map(|(variable, _)| exactly(variable)));
        // A stage's globs are later put in braces, which makes these comma-separated names alternatives.
        let glob = if is_module { exactly(name) } else { own.join(",") };
        Self { name: name.into(), is_module, glob, start }
    }
}
