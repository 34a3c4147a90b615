//! Notices ranks of one machine that wait for each other in a cycle, without waiting for the timeout.

use std::sync::atomic::Ordering::SeqCst;

use super::segment::{IN_C10D, RankStatus};

/// What one waiting rank has seen of the others.
///
/// A cycle alone proves nothing: a rank may have its message, and not have been scheduled since. So each rank of the cycle must look
/// again, in the same wait, after all were seen in theirs.
#[derive(Default)]
pub(super) struct Deadlock {
    /// The ranks of the cycle, each with its `polls`.
    cycle: Vec<(usize, u64)>,
    /// How often all of them have looked again.
    rounds: u32,
}

impl Deadlock {
    /// Call it now and then while rank `me` waits.
    pub(super) fn is_certain(&mut self, statuses: &[RankStatus], me: usize) -> bool {
        let now = cycle_through(statuses, me).unwrap_or_default();
        let pairs = || self.cycle.iter().zip(&now);
        if now.is_empty() || now.len() != self.cycle.len() || pairs().any(|(a, b)| a.0 != b.0 || a.1 >> 32 != b.1 >> 32)
        {
            *self = Self { cycle: now, rounds: 0 };
        } else if pairs().all(|(before, now)| now.1 >= before.1 + 2) {
            *self = Self { cycle: now, rounds: self.rounds + 1 };
        }
        self.rounds == 2
    }
}

fn cycle_through(statuses: &[RankStatus], me: usize) -> Option<Vec<(usize, u64)>> {
    let (mut cycle, mut rank) = (Vec::new(), me);
    for _ in statuses {
        cycle.push((rank, statuses[rank].polls.load(SeqCst)));
        rank = match statuses[rank].waiting_for.load(SeqCst) {
            0 | IN_C10D => return None,
            next => next - 1,
        };
        if rank == me {
            return Some(cycle);
        }
    }
    None
}
