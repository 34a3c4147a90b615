//! The random stream that all ranks share.

/// This rank's copy of the world's random stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stream {
    pub seed: u64,
    pub offset: u64,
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
