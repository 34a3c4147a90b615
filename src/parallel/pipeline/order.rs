//! The order in which each rank runs its forward and backward passes.
//!
//! A rank has one stage in each *chunk* of the model: stage `k` is chunk `k / ranks` of rank `k % ranks`. As in Megatron, a group of
//! one micro-batch for each rank goes through the first chunk, and then through the next. Backward passes take the chunks in
//! reverse. A simulation of equal stages merges the two, so that a rank runs a backward pass where it would otherwise wait. An order
//! that the simulation has run cannot deadlock.
//!
//! With one chunk this is 1F1B. With two ranks and two chunks, where `f1.2` is the forward pass of micro-batch 1 on stage 2:
//!
//! | Rank | Passes |
//! |---|---|
//! | 0 | `f0.0 f1.0 f0.2 f1.2 b0.2 f2.0 b1.2 f3.0 b0.0 f2.2 ..` |
//! | 1 | `f0.1 f1.1 f0.3 b0.3 f1.3 b1.3 f2.1 b0.1 f3.1 b1.1 ..` |
//!
//! Forward passes that cannot be [recorded](super::recording) come in groups of one: `f0.0 f0.2 f1.0 f1.2 ..`.

const FORWARD_TIME: usize = 1;
const BACKWARD_TIME: usize = 2;

/// The same on all ranks. It has no end, and is simulated as far as it is asked for.
pub(super) struct Order {
    chunks: usize,
    /// How many micro-batches go through a chunk before the first of them goes on.
    group: usize,
    time: usize,
    ranks: Vec<Simulated>,
}

#[derive(Clone, Default)]
struct Simulated {
    busy_until: usize,
    /// When each of the rank's forward passes ends, and how many backward passes came before it.
    forwards: Vec<(usize, usize)>,
    /// When each of its backward passes ends.
    backwards: Vec<usize>,
}

impl Order {
    pub(super) fn new(ranks: usize, chunks: usize, group: usize) -> Self {
        Self { chunks, group, time: 0, ranks: vec![Simulated::default(); ranks] }
    }

    pub(super) fn chunks(&self) -> usize {
        self.chunks
    }

    /// The micro-batch and the chunk of the `k`th pass, if micro-batches go through the chunks in groups of this size.
    fn pass(&self, k: usize, group: usize) -> (usize, usize) {
        (k / (group * self.chunks) * group + k % group, k / group % self.chunks)
    }

    /// The inverse of [`pass`](Self::pass).
    fn number_of(&self, micro_batch: usize, chunk: usize, group: usize) -> usize {
        (micro_batch / group * self.chunks + chunk) * group + micro_batch % group
    }

    /// The micro-batch and the chunk of each rank's `k`th backward pass.
    pub(super) fn backward(&self, k: usize) -> (usize, usize) {
        let (micro_batch, from_last) = self.pass(k, self.ranks.len());
        (micro_batch, self.chunks - 1 - from_last)
    }

    /// The inverse of [`backward`](Self::backward).
    pub(super) fn number_of_backward(&self, micro_batch: usize, chunk: usize) -> usize {
        self.number_of(micro_batch, self.chunks - 1 - chunk, self.ranks.len())
    }

    /// How many backward passes a rank runs before this forward pass.
    pub(super) fn backwards_before(&mut self, rank: usize, micro_batch: usize, chunk: usize) -> usize {
        let forward = self.number_of(micro_batch, chunk, self.group);
        while self.ranks[rank].forwards.len() <= forward {
            for rank in 0..self.ranks.len() {
                self.start_next_pass(rank);
            }
            self.time += 1;
        }
        self.ranks[rank].forwards[forward].1
    }

    /// How many of the micro-batches before this one some rank has not finished when it begins this one.
    pub(super) fn unfinished_before(&mut self, micro_batch: usize) -> usize {
        let done = (0..self.ranks.len()).map(|rank| self.backwards_before(rank, micro_batch, 0)).min().unwrap_or(0);
        (0..micro_batch).rev().take_while(|&earlier| self.number_of_backward(earlier, 0) >= done).count()
    }

    /// A rank prefers a forward pass, unless it holds as many as there are stages from its first on.
    fn start_next_pass(&mut self, rank: usize) {
        let (ranks, now, own) = (self.ranks.len(), self.time, &self.ranks[rank]);
        if own.busy_until > now {
            return;
        }
        let stages = ranks * self.chunks;
        let has_run_forward = |micro_batch: usize, stage: usize| {
            let pass = self.ranks[stage % ranks].forwards.get(self.number_of(micro_batch, stage / ranks, self.group));
            pass.is_some_and(|&(end, _)| end <= now)
        };
        let has_run_backward = |micro_batch: usize, stage: usize| {
            let pass = self.ranks[stage % ranks].backwards.get(self.number_of_backward(micro_batch, stage / ranks));
            pass.is_some_and(|&end| end <= now)
        };
        let (forwards, backwards) = (own.forwards.len(), own.backwards.len());
        let (micro_batch, chunk) = self.pass(forwards, self.group);
        let stage = chunk * ranks + rank;
        let can_run_forward =
            forwards - backwards < stages - rank && (stage == 0 || has_run_forward(micro_batch, stage - 1));
        let (micro_batch, chunk) = self.backward(backwards);
        let can_run_backward = match chunk * ranks + rank {
            last if last + 1 == stages => has_run_forward(micro_batch, last),
            stage => has_run_backward(micro_batch, stage + 1),
        };
        let own = &mut self.ranks[rank];
        if can_run_forward {
            own.busy_until = now + FORWARD_TIME;
            own.forwards.push((own.busy_until, backwards));
        } else if can_run_backward {
            own.busy_until = now + BACKWARD_TIME;
            own.backwards.push(own.busy_until);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{BACKWARD_TIME, FORWARD_TIME, Order};

    #[test]
    fn one_chunk_gives_1f1b() {
        for ranks in 1..10 {
            let mut order = Order::new(ranks, 1, ranks);
            for (rank, index) in (0..ranks).flat_map(|rank| (0..40usize).map(move |index| (rank, index))) {
                assert_eq!(order.backwards_before(rank, index, 0), index.saturating_sub(ranks - 1 - rank));
                assert_eq!(order.unfinished_before(index), index.min(ranks - 1));
            }
        }
    }

    #[test]
    fn several_chunks_give_megatrons_warm_up_and_never_stall_after_it() {
        for (ranks, chunks) in (2..9).flat_map(|ranks| (2..6).map(move |chunks| (ranks, chunks))) {
            let mut order = Order::new(ranks, chunks, ranks);
            for (rank, forward) in (0..ranks).flat_map(|rank| (0..200).map(move |forward| (rank, forward))) {
                let ((micro_batch, chunk), warm_up) = (order.pass(forward, ranks), ranks * chunks - 1 - rank);
                assert_eq!(order.backwards_before(rank, micro_batch, chunk), forward.saturating_sub(warm_up));
            }
            let ends = &order.ranks[0].forwards[ranks * chunks..];
            assert!(ends.windows(2).all(|pair| pair[1].0 - pair[0].0 == FORWARD_TIME + BACKWARD_TIME));
        }
    }

    #[test]
    fn groups_of_one_go_on_and_leave_the_first_rank_a_backlog() {
        for (ranks, chunks) in (2..9).flat_map(|ranks| (2..6).map(move |chunks| (ranks, chunks))) {
            let mut order = Order::new(ranks, chunks, 1);
            for index in 1..40 {
                assert!((1..2 * ranks).contains(&order.unfinished_before(index)), "{chunks} chunks on {ranks} ranks");
            }
        }
    }
}
