//! The scope in which units stay gathered, and their gradients stay whole.
//!
//! Inside it a gradient is `Partial` along its FSDP axis, as a data-parallel one is. So backward passes add to it without
//! communicating, and whatever reads it meanwhile gets its sum.

use std::cell::RefCell;

use rustc_hash::FxHashSet;
use tch::Tensor;

use super::all_gather::KeptUnits;
use crate::Result;
use crate::context::{self, Mode};
use crate::ffi::autograd::set_grad;
use crate::ffi::{Info, eagerly};
use crate::layout::{Axes, Cut, Step};
use crate::tensor::Sharded;
use crate::tensor::coalesced::Redistribution;
use crate::tensor::gradient::{OldGradient, redistribute_gradients};
use crate::tensor::movement::Transfer;
use crate::trace::Label;

const OP: &str = "keep_gathered";

/// The variables whose gradients have been left whole, in the order in which backward first reached them.
#[derive(Default)]
struct KeptGradients {
    variables: RefCell<Vec<Tensor>>,
    identities: RefCell<FxHashSet<usize>>,
}

impl Mode for KeptGradients {}

/// Does the work of [`keep_gathered`](crate::keep_gathered).
pub(crate) fn keep_gathered<T>(f: impl FnOnce() -> T) -> T {
    if context::current::<KeptGradients>().is_some() {
        return f();
    }
    let (units, gradients) = (context::enter(KeptUnits::default()), context::enter(KeptGradients::default()));
    let value = f();
    let variables = gradients.variables.take();
    drop((units, gradients));
    if let Err(error) = scatter(&variables)
        && let Ok(Some(variable)) = Sharded::of(&variables[0])
    {
        // `value` may be the error that caused this one, so it must reach the caller.
        variable.mesh().world().fail(error);
    }
    value
}

fn scatter(variables: &[Tensor]) -> Result<()> {
    let gradients = Vec::from_iter(variables.iter().map(Tensor::grad));
    let mut targets = Vec::new();
    for (variable, gradient) in variables.iter().zip(&gradients).filter(|(_, gradient)| gradient.defined()) {
        let Some((variable, now)) = Sharded::of(variable)?.zip(Sharded::of(gradient)?) else { continue };
        // An optimizer's step inside the scope has already scattered it.
        let is_whole = |(axis, _): (usize, Cut)| now.layout().parts[axis].cut().is_none();
        let target = variable.layout().cuts().any(is_whole).then(|| variable.layout().for_leaf_gradient(&now.layout()));
        targets.push((gradient, target.map(|target| Redistribution::new(OP, &now, &target)).transpose()?));
    }
    tch::no_grad(|| redistribute_gradients(targets))
}

/// True if the scope is open, so that a new gradient of `variable` is not to take this reduce-scatter yet.
pub(super) fn keeps_gradient(variable: &Tensor, reduce_scatter: &Step) -> Result<bool> {
    let Some(kept) = context::current::<KeptGradients>() else { return Ok(false) };
    if kept.identities.borrow_mut().insert(Info::of(variable).map_or(0, |info| info.identity())) {
        kept.variables.borrow_mut().push(variable.shallow_clone());
    }
    let earlier = variable.grad();
    if earlier.defined()
        && let Some(earlier) = Sharded::of(&earlier)?
        && earlier.layout().cuts().any(|(axis, _)| axis == reduce_scatter.axis)
        && earlier.layout().steps_to(&reduce_scatter.to).is_empty()
    {
        let whole = eagerly(|| as_terms(&earlier, reduce_scatter))?;
        set_grad(variable, Some(&whole));
        OldGradient::of(&earlier.shard.memory).guard(&whole)?;
    }
    Ok(true)
}

/// What the reduce-scatter would turn into `scattered`: each rank's shard among zeros. Making it moves no data.
fn as_terms(scattered: &Sharded, reduce_scatter: &Step) -> Result<Tensor> {
    let (mesh, order, Step { axis, from, to }) = (scattered.mesh(), scattered.geometry.order(), reduce_scatter);
    let gather = Step { axis: *axis, from: to.clone(), to: from.reduced() };
    let (transfer, (shard, counts)) = Transfer::start(&scattered.local(OP)?, &gather, &order, mesh)?;
    let flat = shard.f_new_zeros([counts.iter().sum::<usize>() as i64], (shard.f_kind()?, shard.device()))?;
    let start: usize = counts[..mesh.coords()[*axis]].iter().sum();
    flat.f_narrow(0, start as i64, shard.numel() as i64)?.f_copy_(&shard.f_reshape([-1])?)?;
    let layout = scattered.layout().map(|other, part| if other == *axis { from.parts[other] } else { part });
    let label = Label { name: scattered.shard.memory.name(), ..scattered.label_of_copy(OP, &layout) };
    Ok(Sharded::new(&transfer.end(&flat)?, mesh, &layout, &order, Axes::NONE, &label)?.into_tensor())
}
