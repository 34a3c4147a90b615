//! Reduce-scatters an FSDP unit's gradients together, and adds them to the variables'.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::unit::Unit;
use crate::comm::Work;
use crate::ffi::autograd::set_grad;
use crate::fingerprint::Fingerprint;
use crate::layout::{Axes, Layout, Part, Step};
use crate::tensor::Sharded;
use crate::tensor::convert::{moved, required};
use crate::tensor::movement::{Transfer, describe_move};
use crate::trace::{CollectiveKind, Label, Moved};
use crate::{Mesh, Reduce, Result};

const OP: &str = "redistribute";

/// Each variable with its gradient.
type Gradients = Vec<(Tensor, Sharded)>;

/// The gradients that a backward pass has yet to give to their variables.
#[derive(Default)]
pub(super) struct ReduceScatters {
    /// The unit whose gradients are coming in, and those so far.
    waiting: Option<(Arc<Unit>, Gradients)>,
    in_flight: Vec<InFlight>,
}

/// One reduce-scatter, of gradients of one dtype.
struct InFlight {
    axis: usize,
    work: Work,
    destinations: Vec<Destination>,
}

struct Destination {
    variable: Tensor,
    transfer: Transfer,
    layout: Layout,
    label: Label,
}

/// The reduce-scatter along `axis` that places `grad` as the variable is, if it takes no more than that.
pub(super) fn only_step(variable: &Sharded, grad: &Sharded, axis: usize) -> Option<Step> {
    let now = grad.layout();
    let [step] = now.steps_to(&variable.layout().for_leaf_gradient(&now)).try_into().ok()?;
    (step.axis == axis && now.parts[axis] == Part::Partial(Reduce::Sum) && step.to.parts[axis].cut().is_some())
        .then_some(step)
}

impl ReduceScatters {
    /// Takes a variable's gradient. The unit's are sent when all have come, or when another unit's begin.
    pub(super) fn add(&mut self, unit: Arc<Unit>, variable: &Tensor, grad: Sharded) -> Result<()> {
        let mesh = grad.mesh().clone();
        if self.waiting.as_ref().is_some_and(|(other, _)| !Arc::ptr_eq(other, &unit)) {
            self.send(&mesh)?;
        }
        let (unit, gradients) = self.waiting.get_or_insert((unit, Vec::new()));
        gradients.push((variable.shallow_clone(), grad));
        let trainable = unit.variables.iter().filter(|it| it.get().is_some_and(|it| it.requires_grad()));
        if gradients.len() == trainable.count() { self.send(&mesh) } else { Ok(()) }
    }

    pub(super) fn finish(&mut self, mesh: &Mesh) -> Result<()> {
        self.send(mesh)?;
        self.receive(mesh)
    }

    fn send(&mut self, mesh: &Mesh) -> Result<()> {
        let Some((unit, gradients)) = self.waiting.take() else { return Ok(()) };
        self.receive(mesh)?;
        let overlaps = mesh.group(unit.axis).overlaps(&gradients[0].1.shard.local());
        let mut by_kind = Vec::<(Kind, Vec<_>)>::new();
        for (variable, grad) in gradients {
            let (sharded, kind) = (required(&variable, "backward")?, variable.f_kind()?);
            let target = sharded.layout().for_leaf_gradient(&grad.layout());
            // Another reader of the gradient may have reduced it meanwhile.
            let Some(step) = only_step(&sharded, &grad, unit.axis) else {
                let placed = moved(&grad, &target, Axes::NONE)?;
                accumulate(&variable, &placed.terms(OP)?, &target, &label(&grad, &target))?;
                continue;
            };
            match by_kind.iter_mut().find(|(other, _)| *other == kind) {
                Some((_, alike)) => alike.push((variable, grad, step, target)),
                None => by_kind.push((kind, vec![(variable, grad, step, target)])),
            }
        }
        for (_, alike) in by_kind {
            self.in_flight.push(InFlight::start(mesh, unit.axis, &alike)?);
        }
        if overlaps { Ok(()) } else { self.receive(mesh) }
    }

    fn receive(&mut self, mesh: &Mesh) -> Result<()> {
        for InFlight { axis, work, destinations } in self.in_flight.drain(..) {
            for (destination, flat) in destinations.into_iter().zip(mesh.group(axis).finish(work)?) {
                accumulate(
                    &destination.variable,
                    &destination.transfer.end(&flat)?,
                    &destination.layout,
                    &destination.label,
                )?;
            }
        }
        Ok(())
    }
}

impl InFlight {
    /// Each variable comes with its gradient, the step that this takes and the layout that it gets.
    fn start(mesh: &Mesh, axis: usize, gradients: &[(Tensor, Sharded, Step, Layout)]) -> Result<Self> {
        let (mut inputs, mut destinations) = (Vec::new(), Vec::new());
        for (variable, grad, step, layout) in gradients {
            let (transfer, input) = Transfer::start(&grad.terms(OP)?, step, &grad.geometry.order(), mesh)?;
            let (variable, label) = (variable.shallow_clone(), label(grad, layout));
            destinations.push(Destination { variable, transfer, layout: layout.clone(), label });
            inputs.push(input);
        }
        let labels = || destinations.iter().map(|it| &it.label);
        let fingerprint = labels().fold(Fingerprint::NONE, |so_far, it| so_far.then(it.fingerprint));
        let label = Label { fingerprint, ends_backward: true, ..destinations[0].label.clone() };
        let label = mesh.world().recorder().describing(&label, || match gradients {
            [(variable, _, step, _)] => describe_move(label.name, variable, mesh, &step.from, &step.to),
            _ => Moved::several(labels().map(|it| it.name)),
        });
        let is_absent = destinations.iter().all(|it| it.layout.is_absent(mesh.coords()));
        let work = mesh.group(axis).start(&label, CollectiveKind::ReduceScatter, inputs, is_absent)?;
        Ok(Self { axis, work, destinations })
    }
}

/// The label of `grad` once it is placed as `target`.
fn label(grad: &Sharded, target: &Layout) -> Label {
    Label { name: grad.shard.memory.name(), ..grad.label_of_copy(OP, target) }
}

/// Does what autograd would have done with the gradient whose part under `layout` is `local`.
fn accumulate(variable: &Tensor, local: &Tensor, layout: &Layout, label: &Label) -> Result<()> {
    let sharded = required(variable, "backward")?;
    let rounded = local.f_to_kind(variable.f_kind()?)?;
    let grad = Sharded::new(&rounded, sharded.mesh(), layout, &sharded.geometry.order(), Axes::NONE, label)?;
    grad.shard.keep_wide_terms(local)?;
    let grad = grad.into_tensor();
    let mut total = variable.grad();
    if total.defined() {
        drop(tch::no_grad(|| total.f_add_(&grad))?);
    } else {
        set_grad(variable, Some(&grad));
    }
    Ok(())
}
