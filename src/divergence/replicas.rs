//! Tracks a rank's variables, whose replicas can drift apart with no collective at all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::history::History;
use crate::fingerprint::{Fingerprint, hash};

/// The memory of a variable.
pub(crate) trait Replica: Send + Sync {
    fn variable_name(&self) -> Option<&'static str>;
    fn history(&self) -> &History;
}

/// It keeps no tensor's data alive.
#[derive(Default)]
pub(crate) struct Replicas {
    /// Each with its fingerprint when tracking began.
    live: Vec<(Arc<dyn Replica>, Fingerprint)>,
    /// The length of `live` at which the dropped variables are next removed from it.
    sweep_at: usize,
    /// By name, how the dropped variables had changed.
    dropped: BTreeMap<String, Fingerprint>,
    /// By a live replica's address: its `calls` at the last backward pass, and how often that has changed between passes.
    updates: FxHashMap<usize, (u64, u64)>,
    /// The greatest count of updates at which a variable has been compared.
    last_compared: u64,
}

fn address(replica: &Arc<dyn Replica>) -> usize {
    Arc::as_ptr(replica).addr()
}

/// Only changes count, since ranks may begin to track a variable at different times, or never.
fn add_change(changes: &mut BTreeMap<String, Fingerprint>, replica: &dyn Replica, first: Fingerprint) {
    let change = replica.history().fingerprint() - first;
    if let Some(name) = replica.variable_name().filter(|_| change != Fingerprint::NONE) {
        let total = changes.entry(name.into()).or_default();
        *total = *total + change;
    }
}

impl Replicas {
    /// Does nothing for a replica that is tracked already.
    pub(crate) fn track(&mut self, replica: &Arc<dyn Replica>) {
        if replica.history().is_tracked.swap(true, Relaxed) {
            return;
        }
        if self.live.len() >= self.sweep_at {
            for (replica, first) in self.live.extract_if(.., |(replica, _)| Arc::strong_count(replica) == 1) {
                add_change(&mut self.dropped, &*replica, first);
                self.updates.remove(&address(&replica));
            }
            self.sweep_at = 2 * self.live.len() + 64;
        }
        self.live.push((replica.clone(), replica.history().fingerprint()));
    }

    /// Stops tracking, and returns by name how each variable has changed. `None` if there were no variables.
    pub(crate) fn close(&mut self) -> Option<BTreeMap<String, Fingerprint>> {
        let Self { live, dropped: mut changes, .. } = std::mem::take(self);
        for (replica, first) in &live {
            add_change(&mut changes, &**replica, *first);
        }
        (!live.is_empty()).then_some(changes)
    }

    /// Records that a backward pass has reached this variable. Returns a topic under which to compare the variable now, if it is
    /// the first to have been updated 1, 2, 4, 8 or so many times between such passes.
    pub(crate) fn topic_if_due(&mut self, replica: &Arc<dyn Replica>) -> Option<u64> {
        let calls = replica.history().fingerprint().calls;
        let (last_calls, updates) = self.updates.entry(address(replica)).or_insert((calls, 0));
        *updates += u64::from(std::mem::replace(last_calls, calls) != calls);
        if *updates < (2 * self.last_compared).max(1) {
            return None;
        }
        self.last_compared = *updates;
        // Two stores can use one name, so the topic also has the variable's first fingerprint.
        let (_, first) = self.live.iter().find(|(other, _)| address(other) == address(replica))?;
        Some(hash((replica.variable_name(), first.calls, self.last_compared)))
    }
}
