//! A model and a batch, and the simulation of their training step.
//!
//! A pipeline is simulated until it is full, and then for one more micro-batch. The remaining micro-batches count as
//! multiples of that last one.

use std::ops::Range;

use tch::nn::{self, VarStore};
use tch::{Device, Kind, Tensor};

use super::estimate::{Estimate, Setup, Traffic};
use super::simulation::{ranks_of, simulate_rank};
use super::traced::TracedStep;
use crate::CollectiveKind::AllGather;
use crate::ffi::Meter;
use crate::optim::{AdamW, Optimizer};
use crate::tensor::{Sharded, deferred};
use crate::variable::Variable;
use crate::{Collective, Error, Mesh, Plan, Result, trace};

const OP: &str = "estimate";

type Loss<'a> = Box<dyn Fn(&[Tensor]) -> Tensor + 'a>;

/// A model and the shape of its batch, for estimating what a step would cost on a mesh of any size. No ranks and no
/// kernels run.
///
/// The step is forward and backward of each micro-batch, and then [`AdamW::clip_and_step`].
///
/// ```
/// use tch::{Kind, Tensor, nn};
/// use tch_dtensor::{Plan, Setup, Workload};
///
/// let workload = Workload::new(&[(&[4096, 8192], Kind::Float)], |root| {
///     let layer = nn::linear(root / "layer", 8192, 65536, nn::LinearConfig { bias: false, ..Default::default() });
///     move |batch: &[Tensor]| batch[0].apply(&layer).square().mean(None)
/// });
/// let estimate = workload.estimate(&Setup::new(&[("dp", 32), ("tp", 8)], [Plan::new("tp").colwise("layer")]))?;
/// assert_eq!(estimate.weights, 256 << 20);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub struct Workload<'a> {
    batch: Vec<(Vec<i64>, Kind)>,
    model: Box<dyn Fn(&nn::Path) -> Loss<'a> + Sync + 'a>,
}

impl<'a> Workload<'a> {
    /// `batch` has the shape and the dtype of each tensor of a whole step, over all ranks. They agree in dim 0, which counts the
    /// samples. `model` makes the variables, and returns the function from a micro-batch to its loss. It runs several times, on
    /// other threads, inside [`deferred`](crate::deferred). Its tensors hold zeros, and using one afterwards is an error.
    pub fn new<L: Fn(&[Tensor]) -> Tensor + 'a>(
        batch: &[(&[i64], Kind)],
        model: impl Fn(&nn::Path) -> L + Sync + 'a,
    ) -> Self {
        let batch = batch.iter().map(|&(shape, kind)| (shape.into(), kind)).collect();
        Self { batch, model: Box::new(move |root| Box::new(model(root))) }
    }

    /// What a step takes with this setup. An op whose shapes depend on values is an error that names it.
    pub fn estimate(&self, setup: &Setup) -> Result<Estimate> {
        self.estimate_for(self.samples(OP)?, setup)
    }

    /// The plan that [`Plan::auto`] finds for an axis of this many ranks.
    pub fn plan(&self, axis: &str, ranks: usize) -> Result<Plan> {
        self.traced("plan")?.plan(axis, ranks_of("plan", [ranks])?)
    }

    pub(super) fn samples(&self, op: &str) -> Result<usize> {
        let shapes = Vec::from_iter(self.batch.iter().map(|(shape, _)| shape));
        let first = shapes.first().and_then(|it| it.first());
        let is_sound = shapes.iter().all(|it| it.first() == first && it.iter().all(|&size| size > 0));
        let problem = || format!("a batch needs tensors with elements and the same size in dim 0, not {shapes:?}");
        match first {
            Some(&samples) if is_sound => Ok(samples as usize),
            _ => Err(Error::invalid(op, problem())),
        }
    }

    fn micro_batch(&self, samples: usize) -> Result<Vec<Tensor>> {
        let zeros = |(shape, kind): &(Vec<i64>, Kind)| {
            Tensor::f_zeros([&[samples as i64], &shape[1..]].concat(), (*kind, Device::Cpu))
        };
        Ok(self.batch.iter().map(zeros).collect::<Result<_, _>>()?)
    }

    fn build(&self) -> (VarStore, Loss<'a>) {
        let vs = VarStore::new(Device::Cpu);
        let loss = crate::deferred(|| (self.model)(&vs.root()));
        (vs, loss)
    }

    /// Traces a forward pass on the fewest samples that any model accepts. That is two, because of batch norm.
    pub(super) fn traced(&self, op: &'static str) -> Result<TracedStep> {
        let samples = self.samples(op)?.min(2);
        simulate_rank(op, &[(op, 1)], 0, |_, _| {
            let ((vs, loss), batch) = (self.build(), self.micro_batch(samples)?);
            TracedStep::of(op, &vs, || loss(&batch))
        })
    }

    /// As [`estimate`](Self::estimate), for a batch of this many samples.
    pub(super) fn estimate_for(&self, samples: usize, setup: &Setup) -> Result<Estimate> {
        let axes = Vec::from_iter(setup.axes.iter().map(|(name, size)| (&**name, *size)));
        let count = setup.micro_batches;
        if !(1..=samples).contains(&count) {
            return Err(Error::invalid(OP, format!("a batch of {samples} cannot be split into {count} micro-batches")));
        }
        ranks_of(OP, axes.iter().map(|&(_, size)| size))?;
        // Simulate one rank of each pipeline stage. Along every other axis the first rank has the largest shards.
        let from_stages = Vec::from_iter(axes.iter().skip_while(|(name, _)| *name != "pp").map(|&(_, size)| size));
        let (&stages, later) = from_stages.split_first().unwrap_or((&1, &[]));
        let of_stage = |stage: usize| {
            simulate_rank(OP, &axes, stage * later.iter().product::<usize>(), |mesh, meter| {
                Rank::new(self, setup, mesh, meter)?.estimate(samples, count, stages - stage)
            })
        };
        let of_half = |first: usize| (first..stages).step_by(2).map(of_stage).collect::<Result<Vec<_>>>();
        let all = std::thread::scope(|scope| {
            let odd = scope.spawn(|| of_half(1));
            Ok::<_, Error>([of_half(0)?, odd.join().expect("a simulation catches its panics")?].concat())
        })?;
        let busiest = |axis: &str| {
            all.iter()
                .flat_map(|it| &it.traffic)
                .filter(|it| it.axis == axis)
                .max_by_key(|it| (it.bytes, it.collectives))
        };
        let traffic = axes.iter().map(|&(name, _)| name).chain(["world"]).filter_map(busiest).cloned().collect();
        Ok(Estimate { traffic, ..all.into_iter().max_by_key(|it| it.peak).expect("a mesh has a stage") })
    }
}

/// One rank of a simulated job.
struct Rank<'a, 'model> {
    workload: &'a Workload<'model>,
    mesh: &'a Mesh,
    meter: &'a Meter,
    loss: Loss<'model>,
    variables: Vec<Variable>,
    optimizer: AdamW,
}

/// The measurements of one step.
#[derive(Default)]
struct Step {
    gradients: usize,
    /// The most bytes that were held at the end of a forward pass, without the gradients.
    after_forward: usize,
    /// The indices of the step's collectives between the starts of the last two forward passes.
    last_round: Range<usize>,
}

impl<'a, 'model> Rank<'a, 'model> {
    fn new(workload: &'a Workload<'model>, setup: &Setup, mesh: &'a Mesh, meter: &'a Meter) -> Result<Self> {
        let (mut vs, loss) = workload.build();
        if setup.plans.is_empty() {
            // An empty plan replicates every variable.
            Plan::new(&mesh.names()[0]).apply(&mut vs, mesh)?;
        }
        for plan in &setup.plans {
            plan.apply(&mut vs, mesh)?;
        }
        let variables = Variable::all(&vs.variables_);
        for variable in &variables {
            deferred::realize_empty(&variable.tensor)?;
        }
        Ok(Self { workload, mesh, meter, loss, variables, optimizer: AdamW::new(&vs, nn::AdamW::default(), 1e-3)? })
    }

    /// Estimates a step of `count` micro-batches. This rank runs `ahead` forward passes before its first backward pass.
    fn estimate(mut self, samples: usize, count: usize, ahead: usize) -> Result<Estimate> {
        // Once the pipeline is full, each further micro-batch of one size repeats the last.
        let run = if samples.is_multiple_of(count) { count.min(ahead + 2) } else { count };
        let sizes = Vec::from_iter((0..run).map(|index| (samples + count - 1 - index) / count));
        // A warm-up step makes the optimizer's state, and lets FSDP learn its prefetch order.
        self.step(&sizes[..1])?;
        let mut usage = self.meter.usage();
        let before = usage.held;
        (usage.peak, usage.multiplications) = (before, 0.0);
        drop(usage);
        let (step, record) = trace(|| self.step(&sizes));
        let Step { gradients, after_forward, last_round } = step?;

        let mut traffic =
            Vec::from_iter(self.mesh.names().iter().map(String::as_str).chain(["world"]).map(Traffic::along));
        for (index, Collective { kind, op, axis, bytes, .. }) in record.collectives().iter().enumerate() {
            let times = if last_round.contains(&index) { 1 + count - run } else { 1 };
            // A pipeline ends by sharing a few numbers for each micro-batch.
            let bytes = if (*kind, &**op) == (AllGather, "pipeline") { bytes / run * count } else { *bytes };
            for total in traffic.iter_mut().filter(|it| it.axis == *axis) {
                total.collectives += times;
                total.bytes += times * bytes;
            }
        }
        traffic.retain(|it| it.collectives > 0);
        let states = self.optimizer.state().by_variable.values();
        let optimizer = bytes(states.flat_map(|it| &it.buffers).map(Tensor::shallow_clone))?;
        let weights = bytes(self.variables.iter().map(|it| it.tensor.shallow_clone()))?;
        let usage = self.meter.usage();
        let activations = after_forward.saturating_sub(before);
        Ok(Estimate {
            weights,
            gradients,
            optimizer,
            activations,
            peak: usage.peak,
            traffic,
            multiplications: usage.multiplications,
        })
    }

    /// Trains on micro-batches with these numbers of samples.
    fn step(&mut self, sizes: &[usize]) -> Result<Step> {
        let mesh = self.mesh;
        let mut step = Step::default();
        let is_split = |axis: &str| mesh.size(axis).is_ok_and(|ranks| ranks > 1);
        let shard = |tensor: Tensor| {
            let dims =
                [("dp", 0), ("cp", 1)].into_iter().filter(|&(axis, dim)| is_split(axis) && dim < tensor.dim() as i64);
            dims.into_iter().try_fold(tensor.shallow_clone(), |tensor, (axis, dim)| mesh.shard(&tensor, axis, dim))
        };
        let batch = |&samples: &usize| self.workload.micro_batch(samples)?.into_iter().map(shard).collect();
        let batches = sizes.iter().map(batch).collect::<Result<Vec<Vec<Tensor>>>>()?;
        let gradients = || bytes(self.variables.iter().map(|it| it.tensor.grad()));
        let mut forward = |index: usize| {
            step.last_round = step.last_round.end..mesh.world().recorder().collectives();
            let loss = (self.loss)(&batches[index]);
            let gradients = gradients().unwrap_or(0);
            step.after_forward = step.after_forward.max(self.meter.usage().held.saturating_sub(gradients));
            loss
        };
        if is_split("pp") {
            mesh.pipeline("pp", batches.len(), forward)?;
        } else {
            for index in 0..batches.len() {
                forward(index).f_backward()?;
            }
        }
        step.gradients = gradients()?;
        self.optimizer.clip_and_step(1.0).map(drop)?;
        self.optimizer.zero_grad();
        Ok(step)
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
