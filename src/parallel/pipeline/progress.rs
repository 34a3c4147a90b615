//! How far a micro-batch has come through the stages.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tch::Tensor;

use crate::Result;
use crate::ffi::autograd::{next_sequence_number, set_tag, visit_nodes};

/// The tag of a send to an earlier rank of the axis. As a border's tag, it would name no mesh and no axes.
const WRAPS: u64 = u64::MAX << u32::BITS;

/// Marks the node of `copy`, which has just been sent to an earlier rank.
pub(super) fn mark_as_wrapping(copy: &Tensor) {
    set_tag(copy, WRAPS);
}

/// The same on all ranks, but for the values of autograd's sequence numbers.
pub(super) struct Progress {
    ranks: usize,
    /// The last stage that has been reached. The first chunk counts as reached from the start.
    stage: usize,
    /// The sequence numbers of its own calls. Other micro-batches have those between the ranges, and the last has no end.
    own: Vec<Range<u64>>,
    /// The sequence numbers at which it reached each stage after the first chunk.
    entries: Vec<u64>,
    /// The first rank to have read a value that needs a gradient, is on all ranks and is no variable; and whether another has.
    readers: Option<(usize, bool)>,
    /// Whether the backward pass may wait for an earlier stage, and so cannot be put off.
    pub has_reversed: bool,
    /// Whether it may do so if it runs a chunk at a time.
    pub is_unsplittable: bool,
    /// Whether it broadcasts a stage's gradient, for local values that all stages have.
    pub broadcasts: bool,
}

impl Progress {
    pub(super) fn new(ranks: usize) -> Self {
        Self {
            ranks,
            stage: ranks - 1,
            own: vec![Range { start: next_sequence_number(), end: u64::MAX }],
            entries: Vec::new(),
            readers: None,
            has_reversed: false,
            is_unsplittable: false,
            broadcasts: false,
        }
    }

    pub(super) fn stage(&self) -> usize {
        self.stage
    }

    pub(super) fn chunk(&self) -> usize {
        self.stage / self.ranks
    }

    pub(super) fn suspend(&mut self) {
        self.own.last_mut().expect("there is one from the start").end = next_sequence_number();
    }

    /// Ends a suspension. All ranks then count as being in their next stage.
    pub(super) fn enter_next_chunk(&mut self) {
        self.own.push(next_sequence_number()..u64::MAX);
        (0..self.ranks).for_each(|_| self.enter_next_stage());
    }

    pub(super) fn enter_next_stage(&mut self) {
        self.stage += 1;
        self.entries.push(next_sequence_number());
    }

    /// The stage that a rank is in: the last of its own that has been reached. The ranks go on through the other ranks' stages with
    /// no work, so on two ranks that have reached stage 2, rank 1 is still in stage 1.
    pub(super) fn stage_of(&self, rank: usize) -> usize {
        self.stage - (self.stage - rank) % self.ranks
    }

    /// The rank in the earliest stage.
    pub(super) fn earliest_rank(&self) -> usize {
        (self.stage + 1) % self.ranks
    }

    /// Where each of a rank's chunks from the second on began.
    pub(super) fn boundaries(&self, rank: usize) -> Vec<u64> {
        self.entries.iter().copied().skip(rank).step_by(self.ranks).collect()
    }

    /// Notes that a rank reads a value that needs a gradient, is on all ranks and is no variable. Backward adds the
    /// gradients from two ranks on the earlier stage. After the first chunk, the later stage's rank has other work to do first.
    pub(super) fn note_replicated_read(&mut self, rank: usize) {
        let (first, has_others) = self.readers.get_or_insert((rank, false));
        *has_others |= *first != rank;
        self.is_unsplittable |= *has_others && self.stage >= self.ranks;
    }

    /// Notes that a stage reads a plain tensor that needs a gradient. If it comes from `to_local`, all stages need that gradient.
    pub(super) fn note_plain_read(&mut self, plain: &Tensor) -> Result<()> {
        visit_nodes(Some(plain), |node| self.broadcasts |= node.tag != 0)
    }

    /// Whether all stages must run the backward pass of `loss` together, with this many chunks on each rank.
    pub(super) fn needs_turn(&self, loss: &Tensor, chunks: usize) -> Result<bool> {
        let is_joint =
            || Ok(self.broadcasts || chunks > 1 && self.is_unsplittable || self.has_unsplittable_graph(loss)?);
        if self.has_reversed { Ok(false) } else { is_joint() }
    }

    /// Whether the graph of `loss` has a part that cannot run a chunk at a time. That is a send to an earlier rank from outside this
    /// micro-batch. Or it is local values that differ by rank and live across the start of a stage, since `to_local` looks at all of
    /// their graph to place its gradient.
    fn has_unsplittable_graph(&self, loss: &Tensor) -> Result<bool> {
        let stage_at = |sequence_number: u64| self.entries.partition_point(|&entry| entry <= sequence_number);
        // By node, the last stage in which such values of its own become a DTensor.
        let (mut reentries, mut is_needed) = (FxHashMap::<usize, usize>::default(), false);
        visit_nodes(Some(loss), |node| {
            let mut reentry = reentries.remove(&node.identity);
            if node.tag != 0 {
                is_needed |= node.tag == WRAPS && !self.own.iter().any(|it| it.contains(&node.sequence_number));
                is_needed |= reentry.is_some_and(|stage| stage > stage_at(node.sequence_number));
                // The low bits of a border's tag are the axes along which the values differ.
                reentry = (node.tag as u32 != 0).then(|| stage_at(node.sequence_number));
            }
            for (&next, stage) in node.next.iter().zip(reentry.into_iter().cycle()) {
                reentries.entry(next).and_modify(|last| *last = stage.max(*last)).or_insert(stage);
            }
        })?;
        Ok(is_needed)
    }
}
