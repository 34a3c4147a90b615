//! The one test of whether a copy is stale.

use std::sync::{Arc, Weak};

use tch::Tensor;

use super::memory::Memory;
use super::version::VersionCounter;
use crate::Result;

/// The state of a memory when something was copied or computed from it. That copy is current for as long as the stamp is.
pub(crate) struct Stamp {
    memory: Weak<Memory>,
    writes: u64,
    local_writes: i64,
    counter: Option<VersionCounter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Staleness {
    Current,
    /// A call has written the memory, or the memory is gone. All ranks know that.
    Written,
    /// The program has written this rank's part through a plain tensor. Other ranks may not have.
    WrittenLocally,
}

impl Stamp {
    pub(crate) fn of(memory: &Arc<Memory>) -> Self {
        let (writes, local_writes) = (memory.writes(), memory.local_writes());
        Self { memory: Arc::downgrade(memory), writes, local_writes, counter: None }
    }

    /// Also sees the writes to every tensor that shares the version counter of `wrapper`, such as the plain tensor that was given
    /// to `from_local`.
    pub(crate) fn following(memory: &Arc<Memory>, wrapper: &Tensor) -> Result<Self> {
        Ok(Self { counter: Some(VersionCounter::of(wrapper)?), ..Self::of(memory) })
    }

    pub(crate) fn is_of(&self, memory: &Arc<Memory>) -> bool {
        self.memory.as_ptr() == Arc::as_ptr(memory)
    }

    pub(crate) fn staleness(&self) -> Staleness {
        let Some(memory) = self.memory.upgrade().filter(|memory| memory.writes() == self.writes) else {
            return Staleness::Written;
        };
        let is_counted = self.counter.as_ref().is_some_and(|counter| counter.writes() > 0);
        if is_counted || memory.local_writes() != self.local_writes {
            Staleness::WrittenLocally
        } else {
            Staleness::Current
        }
    }

    pub(crate) fn is_current(&self) -> bool {
        self.staleness() == Staleness::Current
    }
}
