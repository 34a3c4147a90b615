//! Calls the closure for each micro-batch, and collects the losses.

use std::time::Duration;

use tch::{Device, Kind, Tensor};

use super::hazards::{self, Access};
use super::running::{OP, Pipeline, Turn};
use super::timeline::{PassRecord, now};
use crate::comm::Waits;
use crate::ffi::autograd::grad_enabled;
use crate::layout::Part;
use crate::tensor::{Sharded, label_of};
use crate::trace::{Label, Pass};
use crate::{Error, Mesh, Result, context, ffi};

type Loss<'a> = &'a mut dyn FnMut(usize) -> Result<Tensor>;

/// The same on all ranks.
pub(crate) struct Outcome {
    pub losses: Vec<f64>,
    /// The micro-batches in which the stages took turns, in order.
    pub turns: Vec<Turn>,
}

/// Does the work of [`Mesh::pipeline`].
pub(crate) fn run(mesh: &Mesh, axis: usize, count: usize, loss: Loss) -> Result<Outcome> {
    if context::current::<Pipeline>().is_some() {
        return Err(Error::invalid(OP, "it was called inside another pipeline"));
    }
    let mut stage = Stage { mesh, axis, losses: Vec::new(), label: Label::unchecked(OP) };
    let pipeline = context::enter(Pipeline::new(mesh, axis));
    stage.run(&pipeline, count, loss).map_err(|error| pipeline.fail(&error))?;
    let (passes, turns) = (pipeline.timeline.take(), pipeline.turns.take());
    drop(pipeline);
    Ok(Outcome { losses: stage.gather_losses(&passes)?, turns })
}

/// One rank's part of a pipeline.
struct Stage<'a> {
    mesh: &'a Mesh,
    axis: usize,
    /// This rank's value of each loss, with a stage whose value counts.
    losses: Vec<(Tensor, usize)>,
    /// Of all the losses, so that ranks which were given different batches get an error.
    label: Label,
}

impl Stage<'_> {
    fn run(&mut self, pipeline: &Pipeline, count: usize, loss: Loss) -> Result<()> {
        self.mesh.group(self.axis).open_channels(false)?;
        for index in 0..count {
            let waits = context::enter(Waits::announced_to(hazards::before_wait));
            pipeline.begin_forward(index);
            let loss = ffi::observed::<hazards::Events, _>(|| {
                let loss = self.keep_value(loss(index)?)?;
                hazards::before_call(&[(&loss, Access::Read)]).map(|()| loss)
            })?;
            let loss = grad_enabled().then_some(loss);
            pipeline.end_forward(loss.as_ref())?;
            drop(waits);
            pipeline.add(loss, index + 1 == count)?;
        }
        pipeline.return_gradients()
    }

    /// Keeps the value of a loss, which stays on its stage.
    fn keep_value(&mut self, loss: Tensor) -> Result<Tensor> {
        if !loss.defined() || loss.numel() != 1 {
            let found = if loss.defined() { format!("has the shape {:?}", loss.size()) } else { "is undefined".into() };
            return Err(Error::invalid(
                OP,
                format!("the loss of micro-batch {} must be one number, but {found}", self.losses.len()),
            ));
        }
        let (sharded, own) = (Sharded::on(&loss, self.mesh, OP)?, label_of(self.mesh, OP, 0, &[&loss], &[])?);
        self.label = Label::new(OP, own.name, self.label.fingerprint.then(own.fingerprint));
        let layout =
            sharded.layout().map(|axis, part| if axis == self.axis { part.gathered() } else { Part::Replicate });
        let value = sharded.local_as(OP, &layout)?.f_sum(Kind::Double)?.f_to_device(self.mesh.device())?;
        self.losses.push((value, layout.first_coords()[self.axis]));
        Ok(loss)
    }

    /// All losses, in one collective. The stages' passes travel with them, for a trace that any rank may have open.
    fn gather_losses(self, passes: &[PassRecord]) -> Result<Vec<f64>> {
        let (count, group) = (self.losses.len(), self.mesh.group(self.axis));
        let values = Vec::from_iter(self.losses.iter().map(|(value, _)| value));
        let mut own = if count == 0 {
            Vec::new()
        } else {
            Vec::<f64>::try_from(Tensor::f_stack(&values, 0)?.f_to_device(Device::Cpu)?)?
        };
        own.extend(passes.as_flattened());
        let all = Vec::<f64>::try_from(group.all_gather(
            &self.label,
            &Tensor::f_from_slice(&own)?,
            &vec![own.len(); group.size()],
        )?)?;

        let (now, seconds) = (now(), |seconds: f64| Duration::from_secs_f64(seconds.max(0.0)));
        for (rank, of_rank) in all.chunks(own.len().max(1)).enumerate() {
            for &[index, chunk, backward, start, end] in of_rank[count..].as_chunks().0 {
                let (start, time) = (seconds(now - start), seconds(end - start));
                self.mesh.world().recorder().add_pass(Pass {
                    stage: chunk as usize * group.size() + rank,
                    micro_batch: index as usize,
                    backward: backward != 0.0,
                    start,
                    time,
                });
            }
        }
        Ok(self.losses.iter().enumerate().map(|(index, (_, stage))| all[stage * own.len() + index]).collect())
    }
}
