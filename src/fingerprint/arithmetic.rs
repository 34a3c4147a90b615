//! The arithmetic of fingerprints.

use std::ops::{Add, Mul, Sub};

use serde::{Deserialize, Serialize};

use super::hash::mix;

/// Equal on ranks that made a tensor in the same way. Fingerprints add up with wrapping, so a sum's has no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// Of the ops, their dims and options, and the variables' names.
    pub calls: u64,
    /// Of those, and of the bits of the inputs: numbers, plain tensors and random keys.
    pub data: u64,
    /// As `data`, with each input's id in place of its bits. It stays equal when floats differ by rounding.
    pub inputs: u64,
}

impl Fingerprint {
    pub(crate) const NONE: Self = Self { calls: 0, data: 0, inputs: 0 };

    /// For a word that all ranks must have exactly.
    #[inline]
    pub(crate) fn of(word: u64) -> Self {
        Self { calls: word, data: word, inputs: word }
    }

    #[inline]
    fn combine(self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        Self { calls: f(self.calls, other.calls), data: f(self.data, other.data), inputs: f(self.inputs, other.inputs) }
    }

    #[inline]
    #[must_use]
    pub(crate) fn then(self, next: Self) -> Self {
        self.combine(next, mix)
    }

    #[inline]
    #[must_use]
    pub(crate) fn with(self, word: u64) -> Self {
        self.then(Self::of(word))
    }

    #[must_use]
    pub(crate) fn rotated(self, by: u32) -> Self {
        self.combine(self, |word, _| word.rotate_left(by))
    }

    /// The part that is equal on ranks whose values are equal to the last bit.
    #[inline]
    pub(crate) fn bits(self) -> [u64; 2] {
        [self.calls, self.data]
    }

    /// For a difference of fingerprints: whether it comes from nothing, or from the bits of inputs with the same ids.
    pub(crate) fn is_negligible(self) -> bool {
        self.calls == 0 && (self.data == 0 || self.inputs == 0)
    }
}

impl Add for Fingerprint {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }
}

impl Sub for Fingerprint {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_sub)
    }
}

impl Mul<u64> for Fingerprint {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        self.combine(Self::of(factor), u64::wrapping_mul)
    }
}

impl std::iter::Sum for Fingerprint {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::NONE, Add::add)
    }
}
