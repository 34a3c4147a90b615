//! The 1F1B schedule: after a warm-up, each stage alternates one forward pass with one backward pass.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use tch::{Device, Kind, Tensor};

use super::shared_variables::Pipeline;
use crate::comm::Waits;
use crate::ffi::autograd::grad_enabled;
use crate::layout::Part;
use crate::tensor::{Sharded, label_of};
use crate::trace::{Label, Pass};
use crate::{Error, Mesh, Result, context};

const OP: &str = "pipeline";

impl Mesh {
    /// Runs forward and backward of `count` micro-batches, while the stages along `axis` work on different ones. Returns their
    /// losses, on every rank.
    ///
    /// `loss` gives that of the micro-batch with this index, as one device would, and every rank calls it for each in turn. The
    /// gradients add up unscaled, as after a loop of `loss(index).backward()`. Under `no_grad` there is no backward.
    ///
    /// The schedule is 1F1B: stage `k` of `n` runs `n - k` forward passes, and then one backward for each further one. So it holds the activations of
    /// `n - k` micro-batches at most. An error in a micro-batch ends the job.
    ///
    /// ```
    /// use tch::{Device, Tensor, kind::FLOAT_CPU, nn};
    ///
    /// tch_dtensor::simulate(2, |world| {
    ///     let (mesh, mut vs) = (world.mesh(&[("pp", 2)])?, nn::VarStore::new(Device::Cpu));
    ///     let [first, second] = ["first", "second"].map(|name| vs.root().ones(name, &[3, 3]));
    ///     tch_dtensor::Plan::new("pp").stages(&["first", "second"]).apply(&mut vs, &mesh)?;
    ///     let batch = |index: usize| Tensor::full([1, 3], index as f64, FLOAT_CPU);
    ///     assert_eq!(mesh.pipeline("pp", 3, |index| batch(index).mm(&first).mm(&second).sum(None))?, [0.0, 27.0, 54.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn pipeline(&self, axis: &str, count: usize, loss: impl FnMut(usize) -> Tensor) -> Result<Vec<f64>> {
        let axis = self.axis(axis)?;
        if context::current::<Pipeline>().is_some() {
            return Err(Error::invalid(OP, "it was called inside another pipeline"));
        }
        let mut stage = Stage { mesh: self, axis, losses: Vec::new(), passes: Vec::new(), label: Label::unchecked(OP) };
        // The other stages have tensors on their way to this one, or wait for some.
        let fail = |error| {
            self.world()
                .fail(Error::Rank { rank: self.world().rank(), cause: format!("failed in a pipeline: {error}") })
        };
        stage.run(count, loss).map_err(fail)?;
        stage.gather_losses()
    }
}

/// One rank's part of a pipeline.
struct Stage<'a> {
    mesh: &'a Mesh,
    axis: usize,
    /// This rank's value of each loss, with a stage whose value counts.
    losses: Vec<(Tensor, usize)>,
    /// In this stage's order.
    passes: Vec<Record>,
    /// Of all the losses, so that ranks which were given different batches get an error.
    label: Label,
}

/// A pass as the stages tell each other of it: its micro-batch, 1 for backward, and its start and end on the wall clock.
type Record = [f64; 4];

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Stage<'_> {
    fn run(&mut self, count: usize, loss: impl FnMut(usize) -> Tensor) -> Result<()> {
        let pipeline = context::enter(Pipeline::new(self.mesh, self.axis));
        self.run_1f1b(count, loss)?;
        let shared = pipeline.take_shared();
        drop(pipeline);
        for variable in shared {
            variable.return_gradient()?;
        }
        Ok(())
    }

    fn run_1f1b(&mut self, count: usize, mut loss: impl FnMut(usize) -> Tensor) -> Result<()> {
        let later_stages = self.mesh.sizes()[self.axis] - 1 - self.mesh.coords()[self.axis];
        let (group, mut waiting) = (self.mesh.group(self.axis), VecDeque::new());
        group.open_channels()?;
        for index in 0..count {
            let (loss, waited_for_later) = self.pass(index, false, |stage| stage.keep_value(loss(index)))?;
            waiting.push_back((index, grad_enabled().then_some(loss)));
            // An earlier stage could wait for this one in its next forward pass, while this one waits for it in backward. So all stages
            // finish their backward passes first.
            if waited_for_later {
                self.warn_of_turns();
            }
            let ahead = if waited_for_later || index + 1 == count { 0 } else { later_stages };
            for (index, loss) in waiting.drain(..waiting.len().saturating_sub(ahead)) {
                if let Some(loss) = loss {
                    self.pass(index, true, |_| Ok(loss.f_backward()?))?;
                }
                // A stage that gets no gradients would run on, and its unread activations would pile up.
                group.wait_for_next_stage()?;
            }
        }
        Ok(())
    }

    /// Also says whether some stage had to wait for a later one. All ranks get the same answer.
    fn pass<T>(&mut self, index: usize, backward: bool, f: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, bool)> {
        let (began, waits) = (now(), context::enter(Waits::default()));
        let value = f(self)?;
        self.passes.push([index as f64, backward.into(), began + waits.receiving.get().as_secs_f64(), now()]);
        let stride: usize = self.mesh.sizes()[self.axis + 1..].iter().product();
        let stage_of = |rank: usize| rank / stride % self.mesh.sizes()[self.axis];
        let waited_for_later = waits.pairs.borrow().iter().any(|&[waiter, other]| stage_of(other) > stage_of(waiter));
        Ok((value, waited_for_later))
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

    fn warn_of_turns(&self) {
        let warning = "a stage waited for a later one in a forward pass, so the stages take turns. Give Plan::stages the layers in the \
                       order of the model, and inside the pipeline read no values and join no batches.";
        self.mesh.world().recorder().warn(OP, format_args!("{OP}: {warning}"));
    }

    /// All losses, in one collective. The stages' passes travel with them, for a trace that any rank may have open.
    fn gather_losses(self) -> Result<Vec<f64>> {
        let (count, group) = (self.losses.len(), self.mesh.group(self.axis));
        let values = Vec::from_iter(self.losses.iter().map(|(value, _)| value));
        let mut own = if count == 0 {
            Vec::new()
        } else {
            Vec::<f64>::try_from(Tensor::f_stack(&values, 0)?.f_to_device(Device::Cpu)?)?
        };
        own.extend(self.passes.as_flattened());
        let all = Vec::<f64>::try_from(group.all_gather(
            &self.label,
            &Tensor::f_from_slice(&own)?,
            &vec![own.len(); group.size()],
        )?)?;

        let (now, seconds) = (now(), |seconds: f64| Duration::from_secs_f64(seconds.max(0.0)));
        for (stage, of_stage) in all.chunks(own.len().max(1)).enumerate() {
            for &[index, backward, start, end] in of_stage[count..].as_chunks().0 {
                let (start, time) = (seconds(now - start), seconds(end - start));
                self.mesh.world().recorder().add_pass(Pass {
                    stage,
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
