//! Checks a sample from end to end: its values, and its gradients of first and second order.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use tch::{Kind, Tensor};

use super::calls::{Recorded, seed};
use super::inputs::{
    Input, InputPlacements, MemoryFormat, describe, placement_cases, same_metadata, same_values, tolerance,
};
use super::{Policy, meshes, on_mesh, rng, set_policy, state};
use crate::ffi::Value;
use crate::tensor::Sharded;
use crate::{CollectiveKind, DTensor, Mesh, Placement, trace};

/// How many layouts per mesh a run that is not exhaustive takes. A generated sample gets one.
const LAYOUTS: usize = 3;

pub(super) type Body = Box<dyn Fn(&[Tensor]) -> Vec<Tensor> + Sync>;

pub(super) struct Sample {
    pub label: String,
    /// The inputs in the notation of [`Input`], with spaces between.
    pub inputs: String,
    pub body: Body,
}

/// The tensors of each order: the results, then the first gradients, then the second.
type Orders = Vec<Vec<Tensor>>;

/// A scalar that depends on each element of `tensors` with a different weight; `None` if no tensor requires a gradient.
fn objective(tensors: &[Tensor], squared: bool) -> Option<Tensor> {
    let term = |tensor: &Tensor| {
        let tensor = if tensor.is_complex() { tensor.resolve_conj().view_as_real() } else { tensor.shallow_clone() };
        let weights = (Tensor::arange(tensor.numel() as i64, (Kind::Double, tensor.device())) + 1.0).sin();
        let mut weights = weights.view(&tensor.size()[..]).to_kind(tensor.kind());
        // A gradient usually arrives sharded as the result is.
        if let Some(like) = Sharded::of(&tensor).unwrap() {
            weights = crate::tensor::convert::redistribute(&weights, like.mesh(), &like.layout().reduced()).unwrap();
        }
        (if squared { &tensor * &tensor } else { tensor } * weights).sum(Kind::Double)
    };
    tensors.iter().filter(|tensor| tensor.defined() && tensor.requires_grad()).map(term).reduce(|a, b| a + b)
}

impl Sample {
    pub(super) fn inputs(&self) -> Vec<Input> {
        let mut rng = rng(&self.label);
        self.inputs.split_whitespace().map(|spelling| Input::new(spelling, &mut rng)).collect()
    }

    pub(super) fn is_generated(&self) -> bool {
        !self.label.contains("=>")
    }

    fn leaves(&self, mut make: impl FnMut(usize, &Input) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let leaf = |(index, input): (usize, &Input)| Ok(make(index, input)?.set_requires_grad(input.differentiable));
        self.inputs().iter().enumerate().map(leaf).collect()
    }

    /// The tensors of the first `count` orders. After an error, those of the orders before it, and the error.
    fn run(&self, inputs: &[Tensor], count: usize) -> (Orders, Result<()>) {
        let mut orders = Orders::new();
        let leaves: Vec<&Tensor> = inputs.iter().filter(|input| input.requires_grad()).collect();
        let gradients = |objective: Option<Tensor>, create_graph| match objective {
            Some(objective) => Tensor::f_run_backward(&[objective], &leaves, true, create_graph),
            None => Ok(vec![]),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            orders.push((self.body)(inputs));
            if count > 1 {
                orders.push(gradients(objective(&orders[0], false), false)?);
            }
            if count > 2 {
                let first = gradients(objective(&orders[0], true), true)?;
                orders.push(gradients(objective(&first, false), false)?);
            }
            Ok(())
        }));
        let panic = |panic: Box<dyn std::any::Any + Send>| Err(anyhow!("{:?}", panic.downcast_ref::<String>()));
        (orders, outcome.unwrap_or_else(panic))
    }

    /// The op calls that the sample makes on replicated DTensors.
    pub(super) fn record(&self) -> Vec<Recorded> {
        let record = |mesh: &Mesh| {
            let inputs = self.leaves(|_, input| Ok(input.values.distribute(mesh, &[Placement::Replicate])?))?;
            set_policy(Policy::Cheapest);
            state().record.replace(Some(vec![]));
            drop(self.run(&inputs, 2));
            Ok(state().record.take().unwrap_or_default())
        };
        on_mesh(&[1], record).unwrap()
    }

    /// The expected tensors of each order that libtorch implements. A random sample runs on a mesh of one rank.
    fn reference(&self, formats: &[MemoryFormat]) -> Result<Vec<Vec<Value>>> {
        let finish = |(orders, outcome): (Orders, Result<()>)| {
            let lacking =
                |error: &anyhow::Error| ["implemented", "support"].iter().any(|it| error.to_string().contains(it));
            outcome.or_else(|error| if !orders.is_empty() && lacking(&error) { Ok(()) } else { Err(error) })?;
            let plain = |it: &Tensor| Ok(if it.mesh().is_some() { it.to_local()?.into() } else { Value::from(it) });
            orders.iter().map(|tensors| tensors.iter().map(plain).collect()).collect()
        };
        if !self.label.contains("drawn(") {
            return finish(self.run(&self.leaves(|index, input| formats[index].plain(&input.values))?, 3));
        }
        on_mesh(&[1], |mesh| {
            let whole = Some(vec![Placement::Replicate]);
            let inputs = self.leaves(|index, input| formats[index].distribute(&input.values, mesh, &whole))?;
            seed(mesh);
            finish(self.run(&inputs, 3))
        })
    }

    /// The number of sharded runs, all of which agreed with one device. Every second run takes choices at random.
    pub(super) fn check(&self) -> Result<usize> {
        let (mut rng, mut runs) = (rng(&self.label), 0);
        let values: Vec<Tensor> = self.inputs().into_iter().map(|input| input.values).collect();
        for sizes in meshes(&mut rng) {
            let mut formats: Vec<MemoryFormat> = values.iter().map(|it| MemoryFormat::random(it, &mut rng)).collect();
            // libtorch's backward of a batch norm with channels last ignores the weight's stride, so one device is wrong.
            if self.label.contains("batch_norm") {
                for (format, values) in formats.iter_mut().zip(&values).filter(|(_, values)| values.dim() == 1) {
                    *format = MemoryFormat::of(values);
                }
            }
            let expected = self.reference(&formats).or_else(|_| {
                formats = values.iter().map(MemoryFormat::of).collect();
                self.reference(&formats).context("on one device")
            })?;
            let few = if self.is_generated() { 1 } else { LAYOUTS };
            let mut cases = placement_cases(&values, sizes.len(), few, &mut rng);
            let choices = rng.u64(..);
            if self.label.contains("drawn(") {
                // A plain tensor would draw from libtorch's generator.
                let whole = vec![Placement::Replicate; sizes.len()];
                for placements in cases.iter_mut().flatten() {
                    placements.get_or_insert(whole.clone());
                }
            }
            on_mesh(sizes, |mesh| {
                for (run, case) in (0..).zip(&cases) {
                    let inputs = self.leaves(|index, it| formats[index].distribute(&it.values, mesh, &case[index]))?;
                    let described = describe(&inputs);
                    set_policy(if run % 2 == 0 {
                        Policy::Cheapest
                    } else {
                        Policy::Random(Rng::with_seed(choices ^ run))
                    });
                    self.compare(&inputs, mesh, &expected)
                        .with_context(|| format!("run {run}, {described} on {sizes:?}"))?;
                }
                Ok(())
            })?;
            runs += cases.len();
        }
        Ok(runs)
    }

    fn compare(&self, inputs: &[Tensor], mesh: &Mesh, expected: &[Vec<Value>]) -> Result<()> {
        seed(mesh);
        let ((orders, outcome), record) = trace(|| self.run(inputs, expected.len()));
        outcome.with_context(|| format!("order {}", orders.len()))?;
        let tolerance = tolerance(inputs.iter().chain(&orders[0]));
        for (order, (ours, expected)) in orders.iter().zip(expected).enumerate() {
            ensure!(ours.len() == expected.len(), "order {order} has {} tensors for {}", ours.len(), expected.len());
            for (index, (ours, expected)) in ours.iter().zip(expected).enumerate() {
                let expected = expected.to_tensor().unwrap_or_default();
                // libtorch's formulas for tensor subclasses may leave a gradient in another order in memory.
                same_metadata(ours, &expected, order == 0)
                    .and_then(|()| same_values(ours, &expected, mesh, tolerance))
                    .with_context(|| format!("order {order}, tensor {index}"))?;
            }
        }
        // Autograd redoes the view of a plain tensor by its strides, on a gradient that may be a DTensor.
        let has_plain = inputs.iter().any(|it| it.mesh().is_none());
        let mut fallbacks = record.fallbacks().iter().filter(|it| !(has_plain && it.backward && it.op == "as_strided"));
        fallbacks.next().map_or(Ok(()), |it| Err(anyhow!("{} falls back", it.op)))
    }

    /// The number of layouts, in each of which the sample fails as it does on one device.
    pub(super) fn check_refused(&self) -> Result<usize> {
        let values: Vec<Tensor> = self.inputs().into_iter().map(|input| input.values).collect();
        ensure!(self.run(&values, 1).1.is_err(), "one device accepts it");
        let cases = placement_cases(&values, 1, 2 * LAYOUTS, &mut rng(&self.label));
        for case in &cases {
            let outcome = on_mesh(&[3], |mesh| {
                let inputs =
                    self.leaves(|index, it| MemoryFormat::of(&it.values).distribute(&it.values, mesh, &case[index]))?;
                self.run(&inputs, 1).1
            });
            let error = outcome.err().with_context(|| format!("{case:?} is accepted"))?;
            ensure!(!error.to_string().contains("tch-dtensor panicked"), "{case:?}: {error}");
        }
        Ok(cases.len())
    }

    /// Checks that with the marked dims sharded, only a kernel's statistics are gathered, and no gradient is built
    /// whole.
    pub(super) fn check_stays_sharded(&self) -> Result<usize> {
        on_mesh(&[2], |mesh| {
            let inputs = self.leaves(|_, input| {
                let placements: InputPlacements =
                    Some(vec![input.marked.map_or(Placement::Replicate, Placement::Shard)]);
                MemoryFormat::of(&input.values).distribute(&input.values, mesh, &placements)
            })?;
            set_policy(Policy::RecordingGathers);
            let ((orders, outcome), record) = trace(|| self.run(&inputs, 2));
            outcome.or_else(|error| if error.to_string().contains("implemented") { Ok(()) } else { Err(error) })?;
            ensure!(record.fallbacks().is_empty(), "{} falls back", record.fallbacks()[0].op);
            ensure!(state().gathering_ops.borrow().is_empty(), "{:?} gather", state().gathering_ops.take());
            let moved =
                record.collectives().iter().find(|it| it.kind == CollectiveKind::AllToAll || it.op == "redistribute");
            ensure!(moved.is_none(), "{moved:?}");
            let leaves = self.inputs().into_iter().filter(|input| input.differentiable);
            for (input, grad) in leaves.zip(orders.get(1).into_iter().flatten()).filter(|(_, grad)| grad.defined()) {
                let cut = Sharded::of(grad)?.is_some_and(|it| it.layout().cuts().next().is_some());
                ensure!(cut || input.marked.is_none(), "a gradient is {}", grad.describe());
            }
            Ok(1)
        })
    }
}
