//! The steps from one layout to another, and their cost.
//!
//! A change of layout is a list of steps, each along one axis and with one collective at most. Steps that shrink the
//! shard come first, so that the later collectives move less.

use super::cut::Cut;
use super::placement::{Owner, Part, Reduce};
use super::tensor_layout::Layout;

/// A change along one mesh axis: one collective at most.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub axis: usize,
    pub from: Layout,
    pub to: Layout,
}

impl Step {
    pub(crate) fn communicates(&self) -> bool {
        !matches!(self.parts(), (Part::Replicate, _) | (Part::At(_), Part::Partial(_)))
    }

    /// The part of the step's axis, before and after.
    pub(crate) fn parts(&self) -> (Part, Part) {
        (self.from.parts[self.axis], self.to.parts[self.axis])
    }

    /// Whether the step gives all ranks elements that some did not have. Broadcasting a single number does not count.
    pub(crate) fn gathers(&self) -> bool {
        match self.parts() {
            (Part::Cut(_), to) => to.cut().is_none(),
            (Part::At(_), Part::Replicate) => self.from.shape.iter().any(|&size| size != 1),
            _ => false,
        }
    }

    /// Whether the rank at `coords` and all of its group are absent along another axis, and so have nothing to move.
    pub(crate) fn skips_rank(&self, coords: &[usize]) -> bool {
        self.from.owners().any(|(axis, owner)| axis != self.axis && owner.member != coords[axis])
    }

    /// The elements that the busiest rank receives.
    pub(crate) fn cost(&self) -> f64 {
        let ranks = self.from.mesh[self.axis] as f64;
        let share = (ranks - 1.0) / ranks;
        let (before, after) = (self.from.largest_shard() as f64, self.to.largest_shard() as f64);
        match self.parts() {
            (Part::Replicate, _) | (Part::At(_), Part::Partial(_)) => 0.0,
            (Part::At(_), _) => after,
            (Part::Cut(_), _) => after * share,
            (Part::Partial(_), Part::Cut(_)) => before * share,
            (Part::Partial(_), _) => 2.0 * before * share,
        }
    }
}

impl Layout {
    /// The steps to `target`: first those that shrink the shard, last those that grow it.
    ///
    /// On a 2 x 2 mesh, `[8, 8]` goes from `[Partial(Sum), Replicate]` to `[Replicate, Shard(0)]` in two steps. Axis 1
    /// slices first, so that axis 0 all-reduces 32 elements and not 64.
    ///
    /// Nested cuts come off from the last axis to the first, and go on from the first to the last. So `[8]` goes from
    /// `[Shard(0), Shard(0)]` to `[Replicate, Shard(0)]` in three: axis 1 gathers, axis 0 gathers, and axis 1 slices.
    pub(crate) fn steps_to(&self, target: &Layout) -> Vec<Step> {
        if self.parts == target.parts {
            return Vec::new();
        }
        let (mut now, target) = (self.for_movement(), target.for_movement());
        let mut steps = Vec::new();
        let mut take_step = |now: &mut Layout, axis: usize, part: Part| {
            let from = now.clone();
            now.parts[axis] = part;
            steps.push(Step { axis, from, to: now.clone() });
        };
        // Reductions of different kinds do not commute, so they all run first, in mesh order.
        if now != target && now.is_mixed() {
            for (axis, _) in self.partials() {
                take_step(&mut now, axis, Part::Replicate);
            }
        }
        let nested = NestedDims::between(&now, &target);
        while let Some((axis, part)) = next_step(&now, &target, &nested) {
            take_step(&mut now, axis, part);
        }
        steps
    }

    /// This layout without the details that move no data: the parts of axes that have one rank, and all of an owner but its member.
    fn for_movement(&self) -> Layout {
        let part = |(&part, &ranks): (&Part, &usize)| match part {
            _ if ranks == 1 => Part::Replicate,
            Part::At(owner) => Part::At(Owner::at(owner.member)),
            part => part,
        };
        Layout { parts: self.parts.iter().zip(&self.mesh).map(part).collect(), ..self.clone() }
    }
}

/// The axis to change next and the part that it gets, or `None` once `now` has reached `target`.
fn next_step(now: &Layout, target: &Layout, nested: &NestedDims) -> Option<(usize, Part)> {
    let axes = 0..now.mesh.len();
    // Whether `part` nests with the cut that the axis `earlier` has, or with the one that it is to get.
    let depends_on = |part: Part, earlier: usize| {
        nested.are_nested(now.parts[earlier], part) || nested.are_nested(target.parts[earlier], part)
    };
    // An axis is done when it has its target part, and no earlier axis that this part depends on has yet to change.
    let mut done = vec![false; axes.len()];
    for axis in axes.clone() {
        done[axis] = now.parts[axis] == target.parts[axis]
            && (0..axis).all(|earlier| done[earlier] || !depends_on(now.parts[axis], earlier));
    }
    // `At` becomes `Partial(Sum)` directly, with the owner's values as the only nonzero term. Every other change to
    // `Partial`, and the change from `Partial` to `At`, goes through `Replicate`.
    let next_part = |axis: usize| match (now.parts[axis], target.parts[axis]) {
        (Part::At(_), sum @ Part::Partial(Reduce::Sum)) => sum,
        (Part::Cut(_) | Part::Partial(_) | Part::At(_), Part::Partial(_)) | (Part::Partial(_), Part::At(_)) => {
            Part::Replicate
        }
        (_, part) => part,
    };
    let can_change = |&axis: &usize| {
        let (old, new) = (now.parts[axis], next_part(axis));
        let is_under_later_cut =
            now.parts[axis + 1..].iter().any(|&later| nested.are_nested(later, old) || nested.are_nested(later, new));
        let waits_for_earlier_axis = (0..axis).any(|earlier| !done[earlier] && depends_on(new, earlier));
        !done[axis] && !is_under_later_cut && !waits_for_earlier_axis
    };
    let kind = |&axis: &usize| StepKind::between(now.parts[axis], next_part(axis));
    // If no axis can change, the last unfinished cut blocks an earlier axis that it is nested in. That cut is gathered
    // now, and made again later. Such a gather also comes before making an axis `Partial`.
    let last_unfinished_cut = axes.clone().rev().find(|&axis| !done[axis] && now.parts[axis].cut().is_some());
    match axes.filter(can_change).min_by_key(kind) {
        Some(axis) if kind(&axis) != StepKind::MakePartial || last_unfinished_cut.is_none() => {
            Some((axis, next_part(axis)))
        }
        _ => last_unfinished_cut.map(|axis| (axis, Part::Replicate)),
    }
}

/// The kinds of step, in the order in which they are preferred: a smaller shard makes every later collective cheaper.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StepKind {
    Slice,
    ReduceScatter,
    AllReduce,
    AllToAll,
    AllGather,
    MakePartial,
}

impl StepKind {
    fn between(from: Part, to: Part) -> Self {
        match (from, to) {
            (_, Part::Partial(_)) => Self::MakePartial,
            (Part::Replicate, _) => Self::Slice,
            (Part::Partial(_), Part::Cut(_)) => Self::ReduceScatter,
            (Part::Partial(_), _) => Self::AllReduce,
            (_, Part::Cut(_) | Part::At(_)) => Self::AllToAll,
            (_, Part::Replicate) => Self::AllGather,
        }
    }
}

/// The dims whose cuts nest: which units one axis splits depends on what an earlier axis left the rank.
struct NestedDims(Vec<usize>);

impl NestedDims {
    /// The dims on which two axes have cuts that are not independent, taking the cuts of both layouts together.
    fn between(from: &Layout, to: &Layout) -> Self {
        let cuts: Vec<(usize, Cut)> = from.cuts().chain(to.cuts()).collect();
        let nests = |(axis, cut): &&(usize, Cut)| {
            cuts.iter().any(|(other_axis, other)| other_axis != axis && !other.independent_of(*cut))
        };
        Self(cuts.iter().filter(nests).map(|(_, cut)| cut.dim).collect())
    }

    /// Whether both parts cut the same dim, and the cuts of that dim nest.
    fn are_nested(&self, a: Part, b: Part) -> bool {
        a.cut().zip(b.cut()).is_some_and(|(a, b)| a.dim == b.dim && self.0.contains(&a.dim))
    }
}
