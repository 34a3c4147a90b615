//! The order in which each rank runs its forward and backward passes.
//!
//! A rank has one stage in each *chunk* of the model: stage `k` is chunk `k / ranks` of rank `k % ranks`. Forward passes come in
//! the closure's order, a micro-batch at a time. Backward passes come in Megatron's: one micro-batch for each rank goes through the
//! last chunk, and then those go through the chunk before. A simulation of equal stages merges the two, so that a rank runs a
//! backward pass where it would otherwise wait. An order that the simulation has run cannot deadlock.
//!
//! With one chunk this is 1F1B. With two ranks and two chunks, where `f1.2` is the forward pass of micro-batch 1 on stage 2:
//!
//! | Rank | Passes |
//! |---|---|
//! | 0 | `f0.0 f0.2 f1.0 f1.2 b0.2 f2.0 b1.2 f2.2 b0.0 ..` |
//! | 1 | `f0.1 f0.3 f1.1 b0.3 f1.3 b1.3 f2.1 b0.1 f2.3 ..` |

const FORWARD_TIME: usize = 1;
const BACKWARD_TIME: usize = 2;

/// The same on all ranks. It has no end, and is simulated as far as it is asked for.
pub(super) struct Order {
    chunks: usize,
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
    pub(super) fn new(ranks: usize, chunks: usize) -> Self {
        Self { chunks, time: 0, ranks: vec![Simulated::default(); ranks] }
    }

    pub(super) fn chunks(&self) -> usize {
        self.chunks
    }

    /// The micro-batch and the chunk of each rank's `k`th backward pass.
    pub(super) fn backward(&self, k: usize) -> (usize, usize) {
        let ranks = self.ranks.len();
        let (group, within) = (k / (ranks * self.chunks), k % (ranks * self.chunks));
        (group * ranks + within % ranks, self.chunks - 1 - within / ranks)
    }

    /// The inverse of [`backward`](Self::backward).
    pub(super) fn number_of_backward(&self, micro_batch: usize, chunk: usize) -> usize {
        let ranks = self.ranks.len();
        (micro_batch / ranks * self.chunks + self.chunks - 1 - chunk) * ranks + micro_batch % ranks
    }

    /// How many backward passes a rank runs before this forward pass.
    pub(super) fn backwards_before(&mut self, rank: usize, micro_batch: usize, chunk: usize) -> usize {
        let forward = micro_batch * self.chunks + chunk;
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
            let pass = self.ranks[stage % ranks].forwards.get(micro_batch * self.chunks + stage / ranks);
            pass.is_some_and(|&(end, _)| end <= now)
        };
        let has_run_backward = |micro_batch: usize, stage: usize| {
            let pass = self.ranks[stage % ranks].backwards.get(self.number_of_backward(micro_batch, stage / ranks));
            pass.is_some_and(|&end| end <= now)
        };
        let (forwards, backwards) = (own.forwards.len(), own.backwards.len());
        let (micro_batch, stage) = (forwards / self.chunks, forwards % self.chunks * ranks + rank);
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
    use super::Order;

    #[test]
    fn one_chunk_gives_1f1b() {
        for ranks in 1..10 {
            let mut order = Order::new(ranks, 1);
            for (rank, index) in (0..ranks).flat_map(|rank| (0..40usize).map(move |index| (rank, index))) {
                assert_eq!(order.backwards_before(rank, index, 0), index.saturating_sub(ranks - 1 - rank));
                assert_eq!(order.unfinished_before(index), index.min(ranks - 1));
            }
        }
    }

    #[test]
    fn several_chunks_go_on_and_leave_the_first_rank_a_backlog() {
        for (ranks, chunks) in (2..9).flat_map(|ranks| (2..6).map(move |chunks| (ranks, chunks))) {
            let mut order = Order::new(ranks, chunks);
            for index in 1..40 {
                assert!((1..2 * ranks).contains(&order.unfinished_before(index)), "{chunks} chunks on {ranks} ranks");
            }
        }
    }
}
