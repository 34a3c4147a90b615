//! A model and the shape of its batch.

use tch::nn::{self, VarStore};
use tch::{Device, Kind, Tensor};

use super::hardware::Hardware;
use super::layers::Layers;
use super::simulation::{ranks_of, simulate_rank};
use super::traced::TracedStep;
use crate::optim::{AdamW, Optimizer};
use crate::{Error, IntoLoss, Plan, Result};

pub(super) type Loss<'a> = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + 'a>;
/// Takes the roots of the model's store and of the reference's.
type MakeModel<'a> = Box<dyn Fn(&nn::Path, &nn::Path) -> Forward<'a> + Sync + 'a>;
type MakeOptimizer<'a> = Box<dyn Fn(&VarStore) -> Result<Box<dyn Optimizer>> + Sync + 'a>;

/// The forward passes of a micro-batch.
pub(super) struct Forward<'a> {
    pub loss: Loss<'a>,
    pub reference: Option<Loss<'a>>,
}

/// A model and the shape of its batch, for [choosing](Self::choose) how to spread a step over ranks, or estimating what it would
/// cost on a mesh of any size. No kernels run.
///
/// The step is forward and backward of each micro-batch, and then the [optimizer](Self::optimizer)'s `clip_and_step`.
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
    shapes: Vec<Vec<i64>>,
    kinds: Vec<Kind>,
    model: MakeModel<'a>,
    pub(super) optimizer: MakeOptimizer<'a>,
    pub(super) saves_in_background: bool,
    device: Device,
}

impl<'a> Workload<'a> {
    /// `batch` has the shape and the dtype of each tensor of a whole step, over all ranks. They agree in dim 0, which counts the
    /// samples. `model` makes the variables, and returns the function from a micro-batch to its loss. It runs several times, on
    /// other threads, inside [`deferred`](crate::deferred). Its tensors hold zeros, and using one afterwards is an error.
    pub fn new<F: Fn(&[Tensor]) -> L + 'a, L: IntoLoss>(
        batch: &[(&[i64], Kind)],
        model: impl Fn(&nn::Path) -> F + Sync + 'a,
    ) -> Self {
        Self::of(batch, move |root, _| Forward { loss: boxed(model(root)), reference: None })
    }

    /// As [`new`](Self::new), for a step that first runs each micro-batch through a reference model without gradients, as DPO does.
    ///
    /// `model` gets the roots of two stores, and returns the loss and the reference's forward pass. The second store is for the
    /// reference's own variables, if it has any, under the model's names. Plans are found for the loss alone, and applied to both.
    pub fn with_reference<F: Fn(&[Tensor]) -> L + 'a, R: Fn(&[Tensor]) -> L + 'a, L: IntoLoss>(
        batch: &[(&[i64], Kind)],
        model: impl Fn(&nn::Path, &nn::Path) -> (F, R) + Sync + 'a,
    ) -> Self {
        Self::of(batch, move |root, of_reference| {
            let (loss, reference) = model(root, of_reference);
            Forward { loss: boxed(loss), reference: Some(boxed(reference)) }
        })
    }

    fn of(batch: &[(&[i64], Kind)], model: impl Fn(&nn::Path, &nn::Path) -> Forward<'a> + Sync + 'a) -> Self {
        let (shapes, kinds) = batch.iter().map(|&(shape, kind)| (shape.to_vec(), kind)).unzip();
        let adamw = |vs: &VarStore| Ok(Box::new(AdamW::new(vs, nn::AdamW::default(), 1e-3)?) as Box<dyn Optimizer>);
        Self {
            shapes,
            kinds,
            model: Box::new(model),
            optimizer: Box::new(adamw),
            saves_in_background: false,
            device: Device::Cuda(0),
        }
    }

    /// Says how the step's optimizer is made, if it is not AdamW. If `make` [offloads](Optimizer::offload) it, its state takes
    /// none of a GPU's memory, and its update takes a CPU's time.
    #[must_use]
    pub fn optimizer(self, make: impl Fn(&VarStore) -> Result<Box<dyn Optimizer>> + Sync + 'a) -> Self {
        Self { optimizer: Box::new(make), ..self }
    }

    /// Says whether steps run beside [background saves](crate::checkpoint::Save::start). On CPUs the peak then includes a rank's
    /// copy of its share of the trained weights and of the optimizer's state.
    #[must_use]
    pub fn saves_in_background(self, is_on: bool) -> Self {
        Self { saves_in_background: is_on, ..self }
    }

    /// Says on which kind of device the step will run, for the calls that are given no [`World`](crate::World).
    ///
    /// By default they assume hosts of eight GPUs. With `Device::Cpu`, the ranks share this host's cores and memory bus.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The plan that [`Plan::auto`] finds for an axis of this many ranks.
    pub fn plan(&self, axis: &str, ranks: usize) -> Result<Plan> {
        self.traced("plan")?.plan(axis, ranks_of("plan", [ranks])?)
    }

    /// The plan of `count` [stages](Plan::stages) of whole layers, whose slowest is as fast as possible in forward and backward.
    pub fn stages(&self, axis: &str, count: usize) -> Result<Plan> {
        let traced = self.traced_micro_batch("stages", ranks_of("stages", [count])?)?;
        let layers = Layers::of(&traced);
        // Each rank of a job may call this, so the prices must not depend on its host's cores.
        layers.stages(axis, &layers.seconds(&self.hardware(usize::MAX))?, count)
    }

    pub(super) fn hardware(&self, ranks: usize) -> Hardware {
        Hardware::assumed(self.device, ranks)
    }

    pub(super) fn samples(&self, op: &str) -> Result<usize> {
        let (shapes, first) = (&self.shapes, self.shapes.first().and_then(|it| it.first()));
        let is_sound = shapes.iter().all(|it| it.first() == first && it.iter().all(|&size| size > 0));
        let problem = || format!("a batch needs tensors with elements and the same size in dim 0, not {shapes:?}");
        first.filter(|_| is_sound).map(|&it| it as usize).ok_or_else(|| Error::invalid(op, problem()))
    }

    /// The longest dim 1 in the batch, which context parallelism would shard.
    pub(super) fn positions(&self) -> usize {
        self.shapes.iter().filter_map(|it| it.get(1)).max().map_or(1, |&it| it as usize)
    }

    pub(super) fn micro_batch(&self, samples: usize) -> Result<Vec<Tensor>> {
        let zeros = |(shape, &kind): (&Vec<i64>, &Kind)| {
            Tensor::f_zeros([&[samples as i64], &shape[1..]].concat(), (kind, Device::Cpu))
        };
        Ok(self.shapes.iter().zip(&self.kinds).map(zeros).collect::<Result<_, _>>()?)
    }

    /// The stores are the model's and the reference's.
    pub(super) fn build(&self) -> ([VarStore; 2], Forward<'a>) {
        let stores = [Device::Cpu; 2].map(VarStore::new);
        let forward = crate::deferred(|| (self.model)(&stores[0].root(), &stores[1].root()));
        (stores, forward)
    }

    /// Traces a forward pass on the fewest samples that any model accepts. That is two, because of batch norm.
    pub(super) fn traced(&self, op: &'static str) -> Result<TracedStep> {
        self.traced_on(op, self.samples(op)?.min(2))
    }

    /// Traces about as many samples as each of these ranks would take at once in a pipeline, with four micro-batches for each stage.
    pub(super) fn traced_micro_batch(&self, op: &'static str, ranks: usize) -> Result<TracedStep> {
        let samples = self.samples(op)?;
        self.traced_on(op, (samples / (4 * ranks)).max(2).min(samples))
    }

    fn traced_on(&self, op: &'static str, samples: usize) -> Result<TracedStep> {
        simulate_rank(op, &[(op, 1)], 0, |_, _| {
            let (([vs, _], Forward { loss, .. }), batch) = (self.build(), self.micro_batch(samples)?);
            TracedStep::of(op, &vs, || loss(&batch))
        })
    }
}

fn boxed<'a, L: IntoLoss>(forward: impl Fn(&[Tensor]) -> L + 'a) -> Loss<'a> {
    Box::new(move |batch| forward(batch).into_loss())
}
