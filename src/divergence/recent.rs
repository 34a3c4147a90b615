//! A map that forgets what has not been used for long.

use rustc_hash::FxHashMap;

/// Holds between `BUDGET` and twice `BUDGET`, in the unit of its items' weights. It drops the older half at once.
pub(super) struct Recent<T, const BUDGET: usize> {
    new: FxHashMap<u64, T>,
    old: FxHashMap<u64, T>,
    /// Of the items that have gone into `new`.
    weight: usize,
}

impl<T, const BUDGET: usize> Default for Recent<T, BUDGET> {
    fn default() -> Self {
        Self { new: FxHashMap::default(), old: FxHashMap::default(), weight: 0 }
    }
}

impl<T, const BUDGET: usize> Recent<T, BUDGET> {
    /// The item under `key`, which is made if it is missing and now counts as new.
    #[inline]
    pub fn entry(&mut self, key: u64, make: impl FnOnce() -> T, weight: impl FnOnce(&T) -> usize) -> &mut T {
        if self.weight >= BUDGET {
            std::mem::swap(&mut self.new, &mut self.old);
            self.new.clear();
            self.weight = 0;
        }
        self.new.entry(key).or_insert_with(|| {
            let item = self.old.remove(&key).unwrap_or_else(make);
            self.weight += weight(&item);
            item
        })
    }

    pub fn get(&self, key: u64) -> Option<&T> {
        self.new.get(&key).or_else(|| self.old.get(&key))
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.new.remove(&key).or_else(|| self.old.remove(&key))
    }
}
