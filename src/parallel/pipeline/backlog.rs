//! The backward passes that a rank has put off.

use tch::Tensor;

use super::order::Order;
use super::timeline::Timeline;
use crate::Result;
use crate::comm::Group;
use crate::ffi::autograd::split_backward;

/// A micro-batch whose forward passes have ended.
pub(super) struct Waiting {
    /// The loss, and later a number whose backward pass is what is left of the loss's. Under `no_grad` there is none.
    pub root: Option<Tensor>,
    /// The sequence numbers of autograd at which this rank's chunks from the second on began. Without any, backward runs at once.
    pub boundaries: Vec<u64>,
}

/// The micro-batches since all ranks last had none waiting.
pub(super) struct Backlog {
    rank: usize,
    ranks: usize,
    order: Order,
    /// The index of the first.
    first: usize,
    micro_batches: Vec<Waiting>,
    /// How many of the order's backward passes have run.
    done: usize,
}

impl Backlog {
    pub(super) fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, order: Order::new(ranks, 1, false), first: 0, micro_batches: Vec::new(), done: 0 }
    }

    /// Call it with no pass waiting. Unless forward passes are `recorded`, each micro-batch ends before the next begins.
    pub(super) fn set_chunks(&mut self, chunks: usize, recorded: bool) {
        self.order = Order::new(self.ranks, chunks, recorded);
    }

    pub(super) fn chunks(&self) -> usize {
        self.order.chunks()
    }

    pub(super) fn push(&mut self, micro_batch: Waiting) {
        self.micro_batches.push(micro_batch);
    }

    /// How many micro-batches some rank has waiting when it begins the next. All ranks get the same answer.
    pub(super) fn lead(&mut self) -> usize {
        self.order.unfinished_before(self.micro_batches.len())
    }

    /// Runs the backward passes that come before this chunk of the micro-batch with this index.
    pub(super) fn run_before(&mut self, index: usize, chunk: usize, group: &Group, timeline: &Timeline) -> Result<()> {
        let due = self.order.backwards_before(self.rank, index - self.first, chunk);
        self.run_until(due, group, timeline)
    }

    /// Runs all backward passes, and begins the order anew for unrecorded forward passes.
    pub(super) fn run_all(&mut self, group: &Group, timeline: &Timeline) -> Result<()> {
        if let Some(last) = self.micro_batches.len().checked_sub(1) {
            self.run_until(self.order.number_of_backward(last, 0) + 1, group, timeline)?;
        }
        self.first += std::mem::take(&mut self.micro_batches).len();
        self.done = 0;
        self.set_chunks(self.chunks(), false);
        Ok(())
    }

    fn run_until(&mut self, due: usize, group: &Group, timeline: &Timeline) -> Result<()> {
        for number in std::mem::replace(&mut self.done, due)..due {
            let (position, chunk) = self.order.backward(number);
            let Some(Waiting { root, boundaries }) = self.micro_batches.get_mut(position) else { continue };
            let index = self.first + position;
            if chunk == 0 {
                if let Some(root) = root.take() {
                    timeline.backward(index, chunk, || Ok(root.f_backward()?))?;
                }
                // A stage that gets no gradients would run on, and its unread activations would pile up.
                group.wait_for_next_stage()?;
            } else if let Some(&boundary) = boundaries.get(chunk - 1)
                && let Some(whole) = root.take()
            {
                *root = Some(timeline.backward(index, chunk, || split_backward(whole, boundary))?);
            }
        }
        Ok(())
    }
}
