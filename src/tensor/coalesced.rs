//! Changes the layouts of many tensors in few collectives.

use tch::Tensor;

use super::copies::copy_into;
use super::movement::{self, Transfer};
use super::sharded::Sharded;
use crate::comm::Work;
use crate::ffi::eagerly;
use crate::fingerprint::Fingerprint;
use crate::layout::{Axes, Dims, Layout, Owner, Part, Step};
use crate::trace::CollectiveKind::{self, AllGather, AllToAll, ReduceScatter};
use crate::trace::{Label, Moved};
use crate::{Mesh, Reduce, Result};

/// Tensors share a collective up to this many bytes on a rank, as in DDP's buckets. c10d's back ends copy them once more.
pub(crate) const BUCKET: usize = 25 << 20;

/// One tensor on its way to another layout.
pub(crate) struct Redistribution {
    mesh: Mesh,
    order: Dims,
    target: Layout,
    /// The steps that are left, last first.
    steps: Vec<Step>,
    /// This rank's part so far. It may share the source's memory, which is never written.
    local: Tensor,
    kind: tch::Kind,
    /// The labels of the collectives, and of the result.
    labels: [Label; 2],
    destination: Option<Tensor>,
}

impl Redistribution {
    pub(crate) fn new(op: &'static str, source: &Sharded, target: &Layout) -> Result<Self> {
        let mut steps = source.layout().steps_to(target);
        steps.reverse();
        let of_result = Label { name: source.shard.memory.name(), ..source.label_of_copy(op, target) };
        Ok(Self {
            mesh: source.mesh().clone(),
            order: source.geometry.order(),
            target: target.clone(),
            steps,
            local: source.terms(op)?,
            kind: source.shard.local().f_kind()?,
            labels: [source.label(op), of_result],
            destination: None,
        })
    }

    /// Has the result written to this local tensor. The source may be the part of it that this rank gives to an all-gather.
    #[must_use]
    pub(crate) fn into_memory(self, destination: Tensor) -> Self {
        Self { destination: Some(destination), ..self }
    }

    /// The result of [`redistribute_all`], in no graph. A dense slice of the source shares its memory.
    pub(crate) fn into_tensor(self) -> Result<Tensor> {
        let local = eagerly(|| self.local.f_to_kind(self.kind))?;
        Ok(Sharded::new(&local, &self.mesh, &self.target, &self.order, Axes::NONE, &self.labels[1])?.into_tensor())
    }

    /// Takes the steps that share no collective, up to the next that can.
    fn advance(&mut self) -> Result<Option<(CollectiveKind, &Step)>> {
        while let Some(step) = self.steps.pop_if(|step| shared_collective(step).is_none()) {
            self.local = movement::apply(&self.labels[0], &self.local, &[step], &self.order, &self.mesh)?;
        }
        Ok(self.steps.last().and_then(|step| Some((shared_collective(step)?, step))))
    }
}

fn shared_collective(step: &Step) -> Option<CollectiveKind> {
    match step.parts() {
        (Part::Partial(Reduce::Sum), Part::Cut(_)) => Some(ReduceScatter),
        (Part::Cut(_), Part::Replicate) => Some(AllGather),
        (Part::Cut(_), Part::At(_)) | (Part::At(_), Part::Cut(_)) => Some(AllToAll),
        _ => None,
    }
}

/// Takes all steps of these redistributions. The buckets follow from global facts, so all ranks fill them alike.
pub(crate) fn redistribute_all(all: &mut [Redistribution]) -> Result<()> {
    eagerly(|| {
        while let buckets @ [_, ..] = &next_steps(all)?[..] {
            for bucket in buckets {
                bucket.start(all)?.finish(all)?;
            }
        }
        for Redistribution { local, destination, .. } in all {
            let is_elsewhere = |it: &Tensor| (it.data_ptr(), it.stride()) != (local.data_ptr(), local.stride());
            if let Some(destination) = destination.take().filter(is_elsewhere) {
                copy_into(&destination, local)?;
            }
        }
        Ok(())
    })
}

/// Redistributions whose next steps share a collective.
pub(crate) struct Bucket {
    collective: CollectiveKind,
    axis: usize,
    /// Their indices.
    members: Vec<usize>,
}

/// A bucket's collective, which every rank must finish.
#[must_use]
pub(crate) struct StartedBucket {
    axis: usize,
    members: Vec<usize>,
    transfers: Vec<Transfer>,
    results: Results,
}

enum Results {
    Ready(Vec<Tensor>),
    InFlight(Box<Work>),
}

/// The buckets for the next step of each redistribution that has one left.
pub(crate) fn next_steps(all: &mut [Redistribution]) -> Result<Vec<Bucket>> {
    let mut buckets = Vec::<(_, usize, Vec<usize>)>::new();
    for (index, it) in all.iter_mut().enumerate() {
        let (mesh, kind, is_cuda) = (it.mesh.id(), it.local.f_kind()?, it.local.device().is_cuda());
        let Some((collective, step)) = it.advance()? else { continue };
        let (before, after) = (step.from.largest_shard(), step.to.largest_shard());
        // The owners of an all-to-all's tensors differ, so no rank holds all of them whole.
        let elements = if collective == AllToAll { before.min(after) } else { before.max(after) };
        let (key, bytes) = ((collective, step.axis, mesh, kind, is_cuda), elements as usize * kind.elt_size_in_bytes());
        match buckets.iter_mut().find(|(other, filled, _)| *other == key && filled + bytes <= BUCKET) {
            Some((_, filled, members)) => {
                *filled += bytes;
                members.push(index);
            }
            None => buckets.push((key, bytes, vec![index])),
        }
    }
    Ok(buckets.into_iter().map(|((collective, axis, ..), _, members)| Bucket { collective, axis, members }).collect())
}

impl Bucket {
    pub(crate) fn start(&self, all: &mut [Redistribution]) -> Result<StartedBucket> {
        let &Self { collective, axis, ref members } = self;
        let (mut transfers, mut inputs, mut outputs, mut is_absent) = (Vec::new(), Vec::new(), Vec::new(), true);
        for &member in members {
            let it = &mut all[member];
            let step = it.steps.pop().expect("a bucket's members have a step left");
            let (transfer, input) = Transfer::start(&it.local, &step, &it.order, &it.mesh)?;
            let destination = it.destination.as_ref().filter(|_| it.steps.is_empty());
            outputs.push(destination.map(|it| transfer.output_in(it)).transpose()?.flatten());
            is_absent &= step.skips_rank(it.mesh.coords());
            transfers.push(transfer);
            inputs.push(input);
        }
        let (first, labels) = (&all[members[0]], || members.iter().map(|&member| &all[member].labels[0]));
        let fingerprint = labels().fold(Fingerprint::NONE, |so_far, it| so_far.then(it.fingerprint));
        let label = Label { fingerprint, ..first.labels[0].clone() };
        let label = first.mesh.world().recorder().describing(&label, || Moved::several(labels().map(|it| it.name)));
        let group = first.mesh.group(axis);
        let results = if collective != AllToAll {
            Results::InFlight(group.start_into(&label, collective, inputs, outputs, is_absent)?.into())
        } else if is_absent {
            Results::Ready(inputs.into_iter().map(|(nothing, _)| nothing).collect())
        } else {
            let received = Vec::from_iter(transfers.iter().map(Transfer::received));
            Results::Ready(group.all_to_all_coalesced(&label, &inputs, &received)?)
        };
        Ok(StartedBucket { axis, members: members.clone(), transfers, results })
    }
}

impl StartedBucket {
    pub(crate) fn finish(self, all: &mut [Redistribution]) -> Result<()> {
        let results = match self.results {
            Results::Ready(results) => results,
            Results::InFlight(work) => all[self.members[0]].mesh.group(self.axis).finish(*work)?,
        };
        for ((member, transfer), flat) in self.members.into_iter().zip(self.transfers).zip(results) {
            all[member].local = transfer.end(&flat)?;
        }
        Ok(())
    }
}

/// `f` of each tensor, placed as that tensor is. `f` takes a whole plain tensor, and keeps its shape and dtype.
///
/// Along each axis that cuts a tensor, one rank gets all of it and calls `f`. The ranks take turns, in the order of the
/// tensors' sizes, so they have about the same work.
pub(crate) fn map_whole(
    op: &'static str,
    tensors: Vec<Tensor>,
    f: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let (mut results, mut sharded) = (Vec::new(), Vec::new());
    for (index, tensor) in tensors.into_iter().enumerate() {
        match Sharded::of(&tensor)? {
            Some(it) => sharded.push((index, it)),
            None => results.push((index, f(&tensor)?)),
        }
    }
    let stages = |it: &Sharded| Vec::from_iter(it.layout().owners().map(|(axis, owner)| (axis, owner.member)));
    sharded.sort_by_cached_key(|(_, it)| (stages(it), it.geometry.elements()));
    let (mut places, mut moves) = (Vec::new(), Vec::new());
    for (turn, (index, it)) in sharded.into_iter().enumerate() {
        moves.push(Redistribution::new(op, &it, &on_one_rank(&it.layout(), turn))?);
        places.push((index, it.layout()));
    }
    redistribute_all(&mut moves)?;
    for (it, (_, layout)) in moves.iter_mut().zip(&places) {
        if !it.target.is_absent(it.mesh.coords()) {
            it.local = f(&it.local)?;
        }
        it.steps = it.target.steps_to(layout).into_iter().rev().collect();
        it.target = layout.clone();
    }
    redistribute_all(&mut moves)?;
    for (it, (index, _)) in moves.into_iter().zip(places) {
        results.push((index, it.into_tensor()?));
    }
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// `layout` with an owner in place of each cut. On a 2 x 3 mesh, the turns 0, 1, 2 and 3 give (0, 0), (1, 0), (0, 1) and (1, 1).
fn on_one_rank(layout: &Layout, mut turn: usize) -> Layout {
    layout.map(|axis, part| {
        if part.cut().is_none() {
            return part;
        }
        let member = turn % layout.mesh[axis];
        turn /= layout.mesh[axis];
        Part::At(Owner::at(member))
    })
}
