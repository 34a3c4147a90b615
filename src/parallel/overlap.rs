//! Reduces data-parallel gradients while backward still runs, as DDP does, on back ends that can overlap.
//!
//! A gradient stays `Partial` until an optimizer's step, since another backward pass may add to it. So the reduction here is a
//! guess: a gradient that has arrived as often as it did before the last step is taken to be complete, and a copy of it is
//! reduce-scattered. The step uses that copy if the gradient has not changed since, and else reduces it again.
//!
//! All ranks see the same `Partial` gradients arrive, though perhaps in another order. So the buckets follow rank 0's order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tch::Tensor;

use super::pipeline;
use crate::ffi::autograd::{after_backward, backward_accumulates, backward_pass, grad_enabled};
use crate::ffi::{self, Geometry};
use crate::layout::Layout;
use crate::tensor::coalesced::{BUCKET, Redistribution, StartedBucket, next_steps};
use crate::tensor::{Sharded, Stamp};
use crate::{Result, World};

/// A model's gradients go in about so many buckets, if those are no smaller than this many bytes.
const BUCKETS: usize = 8;
const SMALLEST_BUCKET: usize = 1 << 20;
/// Each bucket in flight holds up to two copies of its gradients.
const MOST_IN_FLIGHT: usize = 2;

/// The early reductions for one optimizer.
#[derive(Default)]
pub(crate) struct Overlap(Mutex<State>);

// A panic can at worst lose an early reduction, which the step then makes again.
impl std::panic::RefUnwindSafe for Overlap {}

/// The extension of a variable whose gradient may be reduced early.
struct Member {
    overlap: Weak<Overlap>,
    name: String,
}

/// A variable whose gradient a step has reduced, and the layout in which the replicas then shared it.
pub(crate) struct Reduced<'a> {
    pub name: &'a str,
    pub variable: &'a Tensor,
    pub target: &'a Layout,
}

#[derive(Default)]
struct State {
    op: &'static str,
    /// How often each variable's gradient has arrived since the last step, and the number of its last arrival among all.
    arrivals: BTreeMap<String, (u32, usize)>,
    arrived: usize,
    /// The variables in the order in which rank 0 completes their gradients.
    order: Vec<String>,
    /// The buckets that have not been started since the last step.
    waiting: VecDeque<Vec<Expected>>,
    in_flight: VecDeque<InFlight>,
    finished: BTreeMap<String, (Source, Redistribution)>,
    /// The last backward pass that has been asked to finish the buckets at its end.
    pass: Option<i32>,
}

struct Expected {
    name: String,
    variable: Tensor,
    target: Layout,
    arrivals: u32,
}

/// A gradient as it was when its copy was taken, and the copy's layout.
struct Source {
    stamp: Stamp,
    form: (Geometry, Layout, Layout),
}

struct InFlight {
    sources: Vec<(String, Source)>,
    moves: Vec<Redistribution>,
    collectives: Vec<StartedBucket>,
}

/// Called before `gradient` is added to that of `leaf`. All earlier ones have been added by then.
pub(super) fn before_gradient(leaf: &Tensor, gradient: &Tensor) -> Result<()> {
    let Some(member) = ffi::extension::<Member>(leaf) else { return Ok(()) };
    let Some(overlap) = member.overlap.upgrade().filter(|_| backward_accumulates() && !grad_enabled()) else {
        return Ok(());
    };
    // A rank may compute any other gradient alone.
    if Sharded::of(gradient)?.is_none_or(|it| it.layout().partials().next().is_none()) {
        return Ok(());
    }
    let state = &mut *overlap.0.lock();
    ffi::eagerly(|| state.start_complete_buckets())?;
    state.arrived += 1;
    let (count, last) = state.arrivals.entry(member.name.clone()).or_default();
    (*count, *last) = (*count + 1, state.arrived);
    if !state.in_flight.is_empty() && std::mem::replace(&mut state.pass, backward_pass()) != backward_pass() {
        let overlap = overlap.clone();
        after_backward(move || overlap.0.lock().finish_all_but(0))?;
    }
    Ok(())
}

impl Overlap {
    /// The redistribution of a variable's `gradient` to `target`, with those steps done that backward has taken for it.
    pub(crate) fn redistribution(
        &self,
        op: &'static str,
        name: &str,
        gradient: &Sharded,
        target: &Layout,
    ) -> Result<Redistribution> {
        let state = &mut *self.0.lock();
        // A backward pass that fails does not finish its buckets.
        state.finish_all_but(0)?;
        let is_current = |source: &Source| {
            let form = (gradient.geometry.clone(), gradient.layout(), target.clone());
            source.stamp.is_of(&gradient.shard.memory) && source.stamp.is_current() && source.form == form
        };
        match state.finished.remove(name) {
            Some((source, begun)) if is_current(&source) => Ok(begun),
            _ => Redistribution::new(op, gradient, target),
        }
    }

    /// Expects the backward passes before the next step to be like those before this one. All ranks call this.
    pub(crate) fn expect_again(self: &Arc<Self>, op: &'static str, world: &World, reduced: &[Reduced]) -> Result<()> {
        let mut state = self.0.lock();
        let State { arrivals, mut order, .. } = std::mem::take(&mut *state);
        if order.iter().filter(|name| arrivals.contains_key(*name)).count() < arrivals.len() {
            order.retain(|name| !arrivals.contains_key(name));
            let mut arrived = Vec::from_iter(arrivals.keys().cloned());
            arrived.sort_by_key(|name| arrivals[name].1);
            order.extend(world.group().exchange(arrived)?.swap_remove(0));
        }
        for &Reduced { name, variable, .. } in reduced {
            ffi::set_extension(variable, Arc::new(Member { overlap: Arc::downgrade(self), name: name.into() }))?;
        }
        let reduced = BTreeMap::from_iter(reduced.iter().map(|it| (it.name, it)));
        let expected = order.iter().filter_map(|name| {
            let (Reduced { variable, target, .. }, &(arrivals, _)) = (reduced.get(&**name)?, arrivals.get(name)?);
            Some(Expected {
                name: name.clone(),
                variable: variable.shallow_clone(),
                target: (*target).clone(),
                arrivals,
            })
        });
        *state = State { op, waiting: in_buckets(expected.collect()), order, ..State::default() };
        Ok(())
    }
}

fn in_buckets(gradients: Vec<Expected>) -> VecDeque<Vec<Expected>> {
    let bytes = |it: &Expected| {
        let whole = Sharded::of(&it.variable).ok().flatten().map_or(0, |it| it.layout().largest_shard());
        whole as usize * it.variable.kind().elt_size_in_bytes()
    };
    let limit = (gradients.iter().map(bytes).sum::<usize>() / BUCKETS).clamp(SMALLEST_BUCKET, BUCKET);
    let (mut buckets, mut filled) = (VecDeque::<Vec<_>>::new(), 0);
    for gradient in gradients {
        filled += bytes(&gradient);
        match buckets.back_mut() {
            Some(last) if filled <= limit => last.push(gradient),
            _ => {
                filled = bytes(&gradient);
                buckets.push_back(vec![gradient]);
            }
        }
    }
    buckets
}

impl State {
    fn start_complete_buckets(&mut self) -> Result<()> {
        let is_complete = |it: &Expected, arrivals: &BTreeMap<String, (u32, usize)>| {
            arrivals.get(&it.name).is_some_and(|&(count, _)| count >= it.arrivals)
        };
        while self.waiting.front().is_some_and(|bucket| bucket.iter().all(|it| is_complete(it, &self.arrivals))) {
            self.finish_all_but(MOST_IN_FLIGHT - 1)?;
            let (mut sources, mut moves) = (Vec::new(), Vec::new());
            for Expected { name, variable, target, .. } in self.waiting.pop_front().into_iter().flatten() {
                let Some(gradient) = Sharded::of(&variable.grad())? else { continue };
                let layout = gradient.layout();
                // A stage that waited for another in backward could deadlock with it.
                let spans_stages = layout.partials().any(|(axis, _)| pipeline::runs_along(gradient.mesh(), axis));
                if layout.partials().next().is_some()
                    && !spans_stages
                    && (&layout.shape, &layout.mesh) == (&target.shape, &target.mesh)
                {
                    moves.push(Redistribution::new(self.op, &gradient, &target)?);
                    let stamp = Stamp::of(&gradient.shard.memory);
                    sources.push((name, Source { stamp, form: (gradient.geometry, layout, target) }));
                }
            }
            let collectives = next_steps(&mut moves)?.iter().map(|it| it.start(&mut moves)).collect::<Result<_>>()?;
            self.in_flight.push_back(InFlight { sources, moves, collectives });
        }
        Ok(())
    }

    /// Finishes the oldest buckets, until so many are left in flight.
    fn finish_all_but(&mut self, left: usize) -> Result<()> {
        let due = self.in_flight.len().saturating_sub(left);
        for InFlight { sources, mut moves, collectives } in self.in_flight.drain(..due) {
            for collective in collectives {
                ffi::eagerly(|| collective.finish(&mut moves))?;
            }
            self.finished.extend(sources.into_iter().zip(moves).map(|((name, source), it)| (name, (source, it))));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Overlap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Overlap").finish_non_exhaustive()
    }
}
