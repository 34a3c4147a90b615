//! The arithmetic of fingerprints.

use std::ops::{Add, Mul, Sub};

use serde::{Deserialize, Serialize};

use super::hash::mix;

/// Equal on ranks that made a tensor in the same way. Fingerprints add up with wrapping, so a sum's has no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// Of the ops, their dims and options, and the variables' names.
    pub calls: u64,
    /// Of the bits of the numbers, plain tensors and random keys too. Floats may differ here and still be near enough.
    pub data: u64,
}

impl Fingerprint {
    pub(crate) const NONE: Self = Self { calls: 0, data: 0 };

    /// For a word that all ranks must have exactly.
    #[inline]
    pub(crate) fn of(word: u64) -> Self {
        Self { calls: word, data: word }
    }

    #[inline]
    #[must_use]
    pub(crate) fn then(self, next: Self) -> Self {
        Self { calls: mix(self.calls, next.calls), data: mix(self.data, next.data) }
    }

    #[inline]
    #[must_use]
    pub(crate) fn with(self, word: u64) -> Self {
        self.then(Self::of(word))
    }

    #[inline]
    #[must_use]
    pub(crate) fn with_data(self, bits: u64) -> Self {
        Self { data: mix(self.data, bits), ..self }
    }
}

impl Add for Fingerprint {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { calls: self.calls.wrapping_add(other.calls), data: self.data.wrapping_add(other.data) }
    }
}

impl Sub for Fingerprint {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self { calls: self.calls.wrapping_sub(other.calls), data: self.data.wrapping_sub(other.data) }
    }
}

impl Mul<u64> for Fingerprint {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self { calls: self.calls.wrapping_mul(factor), data: self.data.wrapping_mul(factor) }
    }
}

impl std::iter::Sum for Fingerprint {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::NONE, Add::add)
    }
}
