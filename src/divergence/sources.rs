//! Guesses from which DTensors a rank has computed the local values that it hands back, to `from_local` or `Mesh::all_reduce`.
//!
//! Such values may differ by rank, so they pair up by their order alone. A loop in `HashMap` order would add the norm of one variable's
//! shard to that of another's. The sharded DTensors whose local tensors the rank has taken since its last such call give that away.

use serde::{Deserialize, Serialize};

/// Bloom filters of the fingerprints of all those DTensors, and of the last.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sources {
    all: u32,
    last: u32,
}

impl Sources {
    pub(super) fn add(&mut self, fingerprint: u64) {
        self.last = (0..3).fold(0, |bits, index| bits | 1 << (fingerprint >> (5 * index) & 31));
        self.all |= self.last;
    }

    /// Whether each rank's last DTensor is one that the other has not taken. A rank may take more than its peers, as for a log, and
    /// may take the same ones in another order.
    pub(super) fn conflict(self, other: Self) -> bool {
        self.last & !other.all != 0 && other.last & !self.all != 0
    }

    pub(super) fn bits(self) -> u64 {
        u64::from(self.all) << 32 | u64::from(self.last)
    }
}
