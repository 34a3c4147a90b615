//! One simulated rank of a job, and the measurements of its passes and updates.

use std::cell::Cell;
use std::ops::Range;

use tch::Tensor;

use super::hardware::{Cost, GPU_TO_HOST, Hardware, RECORDING};
use super::setup::Setup;
use super::workload::{Forward, Workload};
use crate::ffi::{Meter, Work, unobserved};
use crate::optim::Optimizer;
use crate::parallel::pipeline::{self, Outcome};
use crate::tensor::{Sharded, deferred};
use crate::variable::Variable;
use crate::{Collective, CollectiveKind, Mesh, Result, trace};

pub(super) struct Rank<'a, 'model> {
    workload: &'a Workload<'model>,
    setup: &'a Setup,
    hardware: &'a Hardware,
    mesh: Mesh,
    meter: &'a Meter,
    forward: Forward<'model>,
    variables: Vec<Variable>,
    optimizer: Box<dyn Optimizer>,
}

/// The measurements of the forward and backward passes of some micro-batches.
pub(super) struct Passes {
    pub cost: Cost,
    pub collectives: Vec<Collective>,
    /// Between the starts of the last two forward passes: the cost, and the indices of the collectives.
    pub last_round: (Cost, Range<usize>),
    /// The most bytes that the passes had added at the end of a forward pass, without the gradients.
    pub activations: usize,
    /// The most bytes that they had added at any moment.
    pub added: usize,
    /// What the step does that makes the stages take turns, worded to follow "the closure".
    pub turns: Option<&'static str>,
    /// How many stages of each rank were interleaved in Megatron's order.
    pub chunks: usize,
}

/// A moment of a simulation: the work so far, and the number of collectives in the open trace.
type Moment = (Work, usize);

impl<'a, 'model> Rank<'a, 'model> {
    /// Builds the model and applies the plans. `mesh` is the simulation's, with the axes of `setup`.
    pub(super) fn new(
        workload: &'a Workload<'model>,
        setup: &'a Setup,
        hardware: &'a Hardware,
        (mesh, meter): (&Mesh, &'a Meter),
    ) -> Result<Self> {
        let ([mut vs, mut reference], forward) = workload.build();
        let mesh = setup.apply(&mut vs, mesh.world())?;
        let mut variables = Variable::all(&vs.variables_);
        if !reference.is_empty() {
            setup.apply(&mut reference, mesh.world())?;
            variables.extend(Variable::all(&reference.variables_));
        }
        for variable in &variables {
            deferred::realize_empty(&variable.tensor)?;
        }
        let optimizer = (workload.optimizer)(&vs)?;
        Ok(Self { workload, setup, hardware, mesh, meter, forward, variables, optimizer })
    }

    /// Runs micro-batches with these numbers of samples: through a pipeline if the mesh has the axis `"pp"`, else in a plain loop.
    pub(super) fn passes(&self, sizes: &[usize]) -> Result<Passes> {
        let before = self.meter.usage().held;
        self.meter.usage().peak = before;
        let gradients_before = self.gradients()?;
        let batches = sizes.iter().map(|&samples| self.micro_batch(samples)).collect::<Result<Vec<_>>>()?;
        let (mut starts, after_forward) = (Vec::new(), Cell::new(0));
        let note_held = || {
            // A pipeline would take a look at the gradients as a reason for a turn.
            let gradients = unobserved(|| self.gradients())?;
            after_forward.update(|most| self.meter.usage().held.saturating_sub(gradients).max(most));
            Ok(())
        };
        let mut forward = |index: usize| {
            starts.push(self.now());
            let loss = self.loss(&batches[index])?;
            note_held().map(|()| loss)
        };
        let (outcome, record) = trace(|| -> Result<_> {
            if let Ok(axis) = self.mesh.axis("pp") {
                return pipeline::run(&self.mesh, axis, sizes.len(), &mut forward, &note_held);
            }
            for index in 0..sizes.len() {
                forward(index)?.f_backward()?;
            }
            Ok(Outcome { chunks: 1, ..Outcome::default() })
        });
        let (Outcome { turns, chunks, .. }, collectives) = (outcome?, record.collectives().to_vec());
        let slowdown = if self.setup.plans.iter().all(|it| it.recomputed.is_empty()) { 1.0 } else { RECORDING };
        let cost = |from: Moment, to: Moment| {
            let work = self.hardware.cost_of(to.0) - self.hardware.cost_of(from.0);
            Cost { dispatch: work.dispatch * slowdown, ..work } + self.cost_of(&collectives[from.1..to.1])
        };
        let (last_but_one, last) = (starts[starts.len().saturating_sub(2)], starts[starts.len() - 1]);
        Ok(Passes {
            cost: cost(starts[0], (self.now().0, collectives.len())),
            last_round: (cost(last_but_one, last), last_but_one.1..last.1),
            activations: (after_forward.get() + gradients_before).saturating_sub(before),
            added: self.meter.usage().peak - before,
            collectives,
            turns: turns.first().map(|it| it.cause),
            chunks,
        })
    }

    /// The collectives of one forward pass.
    pub(super) fn forward(&self, samples: usize) -> Result<Vec<Collective>> {
        let batch = self.micro_batch(samples)?;
        let (loss, record) = trace(|| self.loss(&batch));
        loss.map(|_| record.collectives().to_vec())
    }

    fn loss(&self, batch: &[Tensor]) -> Result<Tensor> {
        if let Some(reference) = &self.forward.reference {
            drop(tch::no_grad(|| reference(batch))?);
        }
        (self.forward.loss)(batch)
    }

    /// Clips, updates and drops the gradients.
    pub(super) fn update(&mut self) -> Result<(Cost, Vec<Collective>)> {
        let before = self.now().0;
        let (norm, record) = trace(|| self.optimizer.clip_and_step(1.0));
        drop(norm?);
        self.optimizer.zero_grad();
        // Nothing is left to compute beside these collectives.
        let Cost { prefetches, waits, .. } = self.cost_of(record.collectives());
        let hardware = if self.is_offloaded() { Hardware::host() } else { *self.hardware };
        let mut work = hardware.cost_of(self.now().0) - hardware.cost_of(before);
        if self.is_offloaded() {
            // A rank's part of each gradient and weight goes to the host, and the weight comes back.
            work.kernels += 3.0 * self.updated()? as f64 / GPU_TO_HOST;
        }
        Ok((Cost { waits: waits + prefetches, ..work }, record.collectives().to_vec()))
    }

    pub(super) fn weights(&self) -> Result<usize> {
        bytes(self.variables.iter().map(|it| it.tensor.shallow_clone()))
    }

    pub(super) fn gradients(&self) -> Result<usize> {
        bytes(self.variables.iter().map(|it| it.tensor.grad()))
    }

    /// The bytes of the optimizer's state on the rank's device.
    pub(super) fn moments(&self) -> Result<usize> {
        if self.is_offloaded() { Ok(0) } else { self.state() }
    }

    /// The most bytes on the rank's device since the last passes began. The optimizer must have had its state by then.
    pub(super) fn peak(&self) -> Result<usize> {
        let (on_host, being_saved) = (self.state()? - self.moments()?, self.being_saved()?);
        Ok(self.meter.usage().peak - on_host + being_saved)
    }

    /// The bytes that a background save holds on the rank's device. Replicas share the writing as they share the update.
    pub(super) fn being_saved(&self) -> Result<usize> {
        let holds_copy = self.workload.saves_in_background && !self.hardware.is_gpu;
        Ok(if holds_copy { self.updated()? + self.state()? } else { 0 })
    }

    /// The bytes of the parts of the weights that this rank updates, which are those of one buffer for each.
    fn updated(&self) -> Result<usize> {
        let states = self.optimizer.state().by_variable.values();
        bytes(states.filter_map(|it| it.buffers.first()).map(Tensor::shallow_clone))
    }

    fn is_offloaded(&self) -> bool {
        self.hardware.is_gpu && self.optimizer.state().is_offloaded
    }

    fn state(&self) -> Result<usize> {
        let states = self.optimizer.state().by_variable.values();
        bytes(states.flat_map(|it| &it.buffers).map(Tensor::shallow_clone))
    }

    fn micro_batch(&self, samples: usize) -> Result<Vec<Tensor>> {
        let mut batch = self.workload.micro_batch(samples)?;
        for (axis, dim) in [("dp", 0), ("cp", 1)].into_iter().filter(|(axis, _)| self.mesh.axis(axis).is_ok()) {
            for tensor in batch.iter_mut().filter(|it| dim < it.dim() as i64) {
                *tensor = self.mesh.shard(tensor, axis, dim)?;
            }
        }
        Ok(batch)
    }

    fn now(&self) -> Moment {
        (self.meter.usage().work, self.mesh.world().recorder().collectives())
    }

    fn cost_of(&self, collectives: &[Collective]) -> Cost {
        let (axes, mut cost) = (self.setup.named_sizes(), Cost::default());
        for it in collectives {
            let is_fsdp =
                it.variable.is_some() && matches!(it.kind, CollectiveKind::AllGather | CollectiveKind::ReduceScatter);
            *if is_fsdp { &mut cost.prefetches } else { &mut cost.waits } += self.hardware.seconds_of(it, &axes);
        }
        cost
    }
}

/// The total bytes of this rank's shards of these tensors, some of which may be undefined.
fn bytes(tensors: impl Iterator<Item = Tensor>) -> Result<usize> {
    let of = |tensor: Tensor| {
        let local = Sharded::of(&tensor)?.map_or(tensor, |it| it.shard.local().shallow_clone());
        Ok(local.numel() * local.f_kind()?.elt_size_in_bytes())
    };
    tensors.filter(Tensor::defined).map(of).sum()
}
