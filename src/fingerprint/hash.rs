//! Hashes of plain data.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

/// Hashes two words. Their order matters.
#[inline]
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ 0x243f_6a88_85a3_08d3) * u128::from(b ^ 0x9e37_79b9_7f4a_7c15);
    product as u64 ^ (product >> 64) as u64
}

/// Equal in all processes of one program.
pub(crate) fn hash(value: impl Hash) -> u64 {
    mix(FxBuildHasher.hash_one(value), 0)
}
