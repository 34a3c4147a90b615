//! A map that keeps as many entries as a program comes back to.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::fingerprint::hash;

/// A model makes a few hundred distinct calls for each shape of batch, and in a pipeline for each stage.
const FIRST_CAPACITY: usize = 2048;
const LAST_CAPACITY: usize = 65_536;

/// It drops its oldest entry when it is full. A growing key/value cache adds entries for ever, and each new one then reuses an old
/// one's memory. But a step with more distinct calls than that would find none, so a dropped key that comes back makes room.
pub(super) struct Bounded<T> {
    entries: FxHashMap<Arc<[i64]>, T>,
    order: VecDeque<Arc<[i64]>>,
    capacity: usize,
    /// The hashes of recently dropped keys.
    dropped: FxHashSet<u64>,
}

impl<T> Default for Bounded<T> {
    fn default() -> Self {
        let (entries, order, dropped) = Default::default();
        Self { entries, order, capacity: FIRST_CAPACITY, dropped }
    }
}

impl<T: Clone> Bounded<T> {
    #[inline]
    pub(super) fn get(&self, key: &[i64]) -> Option<T> {
        self.entries.get(key).cloned()
    }

    pub(super) fn insert(&mut self, key: Arc<[i64]>, value: T) {
        if self.dropped.remove(&hash(&key)) {
            self.capacity = LAST_CAPACITY.min(self.capacity + 1);
        }
        if self.order.len() == self.capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.entries.remove(&oldest);
            if self.dropped.len() == LAST_CAPACITY {
                self.dropped.clear();
            }
            self.dropped.insert(hash(&oldest));
        }
        self.order.push_back(key.clone());
        self.entries.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn misses(map: &mut Bounded<()>, keys: std::ops::Range<i64>) -> usize {
        let mut misses = 0;
        for key in keys {
            if map.get(&[key]).is_none() {
                map.insert([key].into(), ());
                misses += 1;
            }
        }
        misses
    }

    #[test]
    fn it_grows_for_keys_that_come_back_and_not_for_new_ones() {
        let mut map = Bounded::default();
        assert_eq!(misses(&mut map, 0..100_000), 100_000);
        assert_eq!(map.entries.len(), FIRST_CAPACITY);
        let rounds = [(); 3].map(|()| misses(&mut map, -10_000..0));
        assert_eq!(rounds, [10_000, 10_000 - FIRST_CAPACITY, 0]);
    }
}
