//! Copies between tensors on any two meshes of one world. Ranks send each other the overlaps of their regions and nothing else.
//!
//! Take `[8]` from `Shard(0)` on a mesh of 4 to `[Replicate, Shard(0)]` on a mesh of 2 x 2. Rank 0 holds `0..2` and wants `0..4`,
//! so it copies `0..2` itself and receives `2..4` from rank 1. Rank 2 holds `4..6` and wants `0..4`, so it receives from both.

use tch::{Kind, Tensor};

use super::coalesced::BUCKET;
use super::regions::{Region, overlap, put, shape, take, volume};
use crate::fingerprint::Fingerprint;
use crate::layout::{Layout, Part, count, part_of};
use crate::trace::{Label, Moved};
use crate::{Result, World};

/// This rank's memory of a tensor, and where all ranks have theirs.
pub(crate) struct Side {
    local: Tensor,
    layout: Layout,
    /// By rank, on this side's mesh.
    coords: Vec<Vec<usize>>,
}

impl Side {
    /// `layout` has no pending reduction.
    pub(crate) fn new(local: Tensor, layout: Layout) -> Self {
        Self { local, coords: layout.all_coords(), layout }
    }

    fn region(&self, rank: usize) -> Option<Region> {
        let (layout, coords) = (&self.layout, &self.coords[rank]);
        (!layout.is_absent(coords)).then(|| (0..layout.shape.len()).map(|dim| layout.owned(dim, coords)).collect())
    }

    fn replicated_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.layout.parts.len()).filter(|&axis| self.layout.parts[axis] == Part::Replicate)
    }
}

/// One tensor on its way into another of the same shape.
pub(crate) struct Reshard {
    pub source: Side,
    pub target: Side,
    /// That of the source.
    pub label: Label,
}

/// The `index`th of `count` slices of each overlap. A tensor that is larger than a bucket goes in several.
#[derive(Clone, Copy)]
struct Slice {
    index: i64,
    count: i64,
}

const ALL: Slice = Slice { index: 0, count: 1 };

impl Reshard {
    /// What rank `from` gives rank `to`. Of the source's replicas, each rank reads the one that it belongs to.
    fn piece(&self, from: usize, to: usize, slice: Slice) -> Option<Region> {
        let coords = &self.source.coords;
        if self.source.replicated_axes().any(|axis| coords[from][axis] != coords[to][axis]) {
            return None;
        }
        let mut piece = overlap(&self.source.region(from)?, &self.target.region(to)?);
        match piece.iter_mut().rev().max_by_key(|ranges| count(ranges)) {
            Some(longest) => {
                let border = |index: i64| count(longest) * index / slice.count;
                *longest = part_of(longest, border(slice.index)..border(slice.index + 1));
            }
            None if slice.index > 0 => return None,
            None => {}
        }
        Some(piece).filter(|piece| volume(piece) > 0)
    }

    fn read(&self, rank: usize, piece: &Region) -> Result<Tensor> {
        take(&self.source.local, &self.source.region(rank).expect("a sender holds its pieces"), piece)
    }

    fn write(&self, rank: usize, piece: &Region, values: &Tensor) -> Result<()> {
        let target = &self.target.local;
        let values = values.f_to_device(target.device())?.f_to_kind(target.f_kind()?)?;
        put(target, &self.target.region(rank).expect("a receiver holds its pieces"), piece, &values)
    }

    /// Whether some rank wants elements that it does not hold.
    fn communicates(&self) -> bool {
        (0..self.target.coords.len()).any(|rank| {
            let [wanted, held] = [self.target.region(rank), self.piece(rank, rank, ALL)];
            wanted.as_ref().map_or(0, volume) > held.as_ref().map_or(0, volume)
        })
    }

    /// The narrower of the two dtypes, in which the values travel.
    fn kind(&self) -> Result<Kind> {
        let (from, to) = (self.source.local.f_kind()?, self.target.local.f_kind()?);
        Ok(if from.elt_size_in_bytes() < to.elt_size_in_bytes() { from } else { to })
    }

    /// A bound on the elements that any rank sends or receives.
    fn most_elements(&self) -> usize {
        let Side { layout, .. } = &self.target;
        let replicas = self.target.replicated_axes().map(|axis| layout.mesh[axis]).product::<usize>();
        (self.source.layout.largest_shard() as usize * replicas).max(layout.largest_shard() as usize)
    }
}

/// Makes all these copies. The buckets follow from global facts, so all ranks fill them alike.
pub(crate) fn reshard_all(world: &World, all: &[Reshard]) -> Result<()> {
    let mut buckets = Vec::<(Kind, usize, Vec<(&Reshard, Slice)>)>::new();
    for it in all {
        if let Some(own) = it.piece(world.rank(), world.rank(), ALL) {
            it.write(world.rank(), &own, &it.read(world.rank(), &own)?)?;
        }
        if !it.communicates() {
            continue;
        }
        let kind = it.kind()?;
        let total = it.most_elements() * kind.elt_size_in_bytes();
        let count = total.div_ceil(BUCKET);
        for index in 0..count {
            let (member, bytes) = ((it, Slice { index: index as i64, count: count as i64 }), total / count);
            match buckets.iter_mut().find(|(other, filled, _)| *other == kind && filled + bytes <= BUCKET) {
                Some((_, filled, members)) => {
                    *filled += bytes;
                    members.push(member);
                }
                None => buckets.push((kind, bytes, vec![member])),
            }
        }
    }
    buckets.iter().try_for_each(|(kind, _, members)| exchange(world, *kind, members))
}

/// One all-to-all. Both its buffers are in the order of the ranks, and for each rank in the order of the bucket.
fn exchange(world: &World, kind: Kind, bucket: &[(&Reshard, Slice)]) -> Result<()> {
    let me = world.rank();
    let pieces = |from: usize, to: usize| {
        let between = bucket.iter().filter(|_| from != to);
        Vec::from_iter(between.filter_map(|&(it, slice)| Some((it, it.piece(from, to, slice)?))))
    };
    let outgoing = Vec::from_iter((0..world.size()).map(|to| pieces(me, to)));
    let incoming = Vec::from_iter((0..world.size()).map(|from| pieces(from, me)));
    let [send, receive] = [&outgoing, &incoming]
        .map(|by_rank| Vec::from_iter(by_rank.iter().map(|it| it.iter().map(|(_, piece)| volume(piece)).sum())));
    let next = |flat: &Tensor, start: &mut i64, piece: &Region| {
        let length = volume(piece) as i64;
        flat.f_narrow(0, std::mem::replace(start, *start + length), length)?.f_view(&shape(piece)[..])
    };

    let (sent, mut start) = (Tensor::f_empty([send.iter().sum::<usize>() as i64], (kind, world.device()))?, 0);
    for (it, piece) in outgoing.iter().flatten() {
        next(&sent, &mut start, piece)?.f_copy_(&it.read(me, piece)?)?;
    }
    let labels = || bucket.iter().map(|(it, _)| &it.label);
    let fingerprint = labels().fold(Fingerprint::NONE, |so_far, it| so_far.then(it.fingerprint));
    let label = Label { fingerprint, ..bucket[0].0.label.clone() };
    let label = world.recorder().describing(&label, || Moved::several(labels().map(|it| it.name)));
    let (arrived, mut start) = (world.group().all_to_all(&label, &sent, &send, &receive)?, 0);
    for (it, piece) in incoming.iter().flatten() {
        it.write(me, piece, &next(&arrived, &mut start, piece)?)?;
    }
    Ok(())
}
