//! The random stream that all ranks share.

use std::rc::Rc;

use parking_lot::Mutex;

use crate::context::{self, Mode};

/// This rank's copy of the world's random stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stream {
    pub seed: u64,
    pub offset: u64,
    pub state: StreamState,
}

/// What the program has done with a stream. It decides whether a checkpoint may move the stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StreamState {
    Untouched,
    /// The program has chosen the seed, and has drawn nothing since.
    Seeded,
    Drawn,
}

/// The seed that this thread has last given to tch, until a stream takes it. A data loader's thread never draws for a
/// DTensor, so its seeds cannot race with the rank's draws.
struct PendingSeed(u64);

impl Mode for PendingSeed {}

pub(super) fn note_seed(seed: u64) {
    context::replace(Some(Rc::new(PendingSeed(seed))));
}

pub(super) fn take_seed() -> Option<u64> {
    context::replace::<PendingSeed>(None).map(|it| it.0)
}

/// Restarts `stream` if this thread has seeded tch since it last used a stream.
pub(super) fn follow_seed(stream: &Mutex<Stream>) {
    if let Some(seed) = take_seed() {
        *stream.lock() = Stream { seed, offset: 0, state: StreamState::Seeded };
    }
}

impl Stream {
    /// Sets one key aside, and returns the position from which to draw it later.
    pub(crate) fn reserve(&mut self) -> Self {
        let position = *self;
        self.offset += 1;
        position
    }

    /// Moves past this many keys, as if they had been drawn.
    pub(crate) fn skip(&mut self, keys: u64) {
        if keys > 0 {
            (self.offset, self.state) = (self.offset + keys, StreamState::Drawn);
        }
    }

    /// The next key.
    pub(super) fn draw(&mut self) -> u64 {
        (self.offset, self.state) = (self.offset + 1, StreamState::Drawn);
        split_mix(split_mix(self.seed, 0), self.offset)
    }

    /// Whether going on from a saved position with this seed would neither repeat a draw nor undo the program's own seed.
    pub(crate) fn can_continue(&self, seed: u64) -> bool {
        match self.state {
            StreamState::Untouched => true,
            StreamState::Seeded => self.seed == seed,
            StreamState::Drawn => false,
        }
    }
}

/// What SplitMix64 adds to its state for each output.
pub(crate) const SPLIT_MIX_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shift and the factor of each round that mixes the state into an output.
pub(crate) const SPLIT_MIX_ROUNDS: [(u32, u64); 3] =
    [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];

/// The output of SplitMix64 at `index`, which can be computed without those before it.
#[inline]
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(SPLIT_MIX_STEP));
    SPLIT_MIX_ROUNDS.iter().fold(state, |z, &(shift, factor)| (z ^ (z >> shift)).wrapping_mul(factor))
}
