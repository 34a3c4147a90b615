//! The order in which each rank runs its forward and backward passes.
//!
//! A rank has one stage in each *chunk* of the model: stage `k` is chunk `k / ranks` of rank `k % ranks`. In Megatron's order, a group of
//! one micro-batch for each rank goes through the first chunk, and then through the next. Backward passes take the chunks in
//! reverse. After a warm-up, a rank runs one of each in turn. With one chunk this is 1F1B. With two ranks and two chunks, where
//! `f1.2` is the forward pass of micro-batch 1 on stage 2:
//!
//! | Rank | Passes |
//! |---|---|
//! | 0 | `f0.0 f1.0 f0.2 f1.2 f2.0 b0.2 f3.0 b1.2 f2.2 b0.0 ..` |
//! | 1 | `f0.1 f1.1 f0.3 b0.3 f1.3 b1.3 f2.1 b0.1 f3.1 b1.1 ..` |
//!
//! Forward passes that cannot be [recorded](super::recording) come in the closure's order instead: `f0.0 f0.2 f1.0 f1.2 ..`. A
//! simulation of equal stages then puts the backward passes where a rank would otherwise wait. An order that it has run cannot deadlock.

const FORWARD_TIME: usize = 1;
const BACKWARD_TIME: usize = 2;

/// The same on all ranks. It has no end, and is simulated as far as it is asked for.
pub(super) struct Order {
    chunks: usize,
    is_recorded: bool,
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
    pub(super) fn new(ranks: usize, chunks: usize, is_recorded: bool) -> Self {
        Self { chunks, is_recorded, time: 0, ranks: vec![Simulated::default(); ranks] }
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
        let ranks = self.ranks.len();
        if self.is_recorded {
            // One pass for each later rank would fill the pipeline. The second hides slow sends.
            let warm_up = (self.chunks - 1) * ranks + 2 * (ranks - 1 - rank);
            return self.number_of_backward(micro_batch, self.chunks - 1 - chunk).saturating_sub(warm_up);
        }
        let forward = micro_batch * self.chunks + chunk;
        while self.ranks[rank].forwards.len() <= forward {
            for rank in 0..ranks {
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
    use std::collections::{HashMap, VecDeque};

    use super::{BACKWARD_TIME, FORWARD_TIME, Order};

    /// The time of a step in Megatron's order, or `None` if it deadlocks. A micro-batch's `n`th pass is the forward one on stage `n`,
    /// and then its backward ones follow.
    fn time_of_step(ranks: usize, chunks: usize, count: usize) -> Option<usize> {
        let (mut order, stages) = (Order::new(ranks, chunks, true), ranks * chunks);
        let passes = count.next_multiple_of(ranks) * chunks;
        let of_rank = |rank: usize| {
            let (mut own, mut done) = (VecDeque::new(), 0);
            for forward in 0..=passes {
                let (index, chunk) = (forward / stages * ranks + forward % ranks, forward / ranks % chunks);
                let due = if forward < passes { order.backwards_before(rank, index, chunk) } else { passes };
                let backwards = (std::mem::replace(&mut done, due)..due).map(|it| order.backward(it));
                own.extend(backwards.map(|(index, chunk)| (index, 2 * stages - 1 - chunk * ranks - rank)));
                own.push_back((index, chunk * ranks + rank));
            }
            own.retain(|&(index, _)| index < count);
            (own, 0)
        };
        let (mut all, mut ends) = (Vec::from_iter((0..ranks).map(of_rank)), HashMap::new());
        while all.iter().any(|(left, _)| !left.is_empty()) {
            let is_ready = |&(index, pass): &(usize, usize)| pass == 0 || ends.contains_key(&(index, pass - 1));
            let (left, now) = all.iter_mut().find(|(left, _)| left.front().is_some_and(is_ready))?;
            let (index, pass) = left.pop_front()?;
            let start = if pass == 0 { *now } else { ends[&(index, pass - 1)] }.max(*now);
            *now = start + if pass < stages { FORWARD_TIME } else { BACKWARD_TIME };
            ends.insert((index, pass), *now);
        }
        ends.into_values().max()
    }

    #[test]
    fn megatrons_order_divides_the_bubble_by_the_chunks_and_takes_any_count() {
        for (ranks, chunks) in (2..7).flat_map(|ranks| (2..5).map(move |chunks| (ranks, chunks))) {
            for count in 1..=3 * ranks {
                let time = time_of_step(ranks, chunks, count).expect("no deadlock");
                let ideal = (count * chunks + ranks - 1) * (FORWARD_TIME + BACKWARD_TIME);
                assert!(time == ideal || !count.is_multiple_of(ranks), "{count} on {ranks} x {chunks}: {time}");
            }
        }
    }

    #[test]
    fn one_chunk_gives_1f1b() {
        for ranks in 1..10 {
            let mut order = Order::new(ranks, 1, false);
            for (rank, index) in (0..ranks).flat_map(|rank| (0..40usize).map(move |index| (rank, index))) {
                assert_eq!(order.backwards_before(rank, index, 0), index.saturating_sub(ranks - 1 - rank));
                assert_eq!(order.unfinished_before(index), index.min(ranks - 1));
            }
        }
    }

    #[test]
    fn unrecorded_chunks_go_on_and_leave_the_first_rank_a_backlog() {
        for (ranks, chunks) in (2..9).flat_map(|ranks| (2..6).map(move |chunks| (ranks, chunks))) {
            let mut order = Order::new(ranks, chunks, false);
            for index in 1..40 {
                assert!((1..2 * ranks).contains(&order.unfinished_before(index)), "{chunks} chunks on {ranks} ranks");
            }
        }
    }
}
