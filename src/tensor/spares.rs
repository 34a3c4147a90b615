//! Dropped allocations that a thread keeps for its next results.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::LocalKey;

const MOST: usize = 1024;

pub(super) struct Spares<T>(RefCell<Vec<Arc<T>>>);

impl<T> Spares<T> {
    pub(super) const fn new() -> Self {
        Self(RefCell::new(Vec::new()))
    }

    #[inline]
    pub(super) fn take(of_thread: &'static LocalKey<Self>) -> Option<Arc<T>> {
        of_thread.try_with(|spares| spares.0.borrow_mut().pop()).ok()?
    }

    /// Drops `spare` if the thread has enough, or is exiting.
    #[inline]
    pub(super) fn keep(of_thread: &'static LocalKey<Self>, spare: Arc<T>) {
        let _ = of_thread.try_with(|spares| {
            let mut spares = spares.0.borrow_mut();
            if spares.len() < MOST {
                spares.push(spare);
            }
        });
    }
}
