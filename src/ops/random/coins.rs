//! Bernoulli draws from 16 random bits each, which a GPU makes in a few passes over one word for every four values.
//!
//! The value at position `i` reads quarter `i % 4` of word `i / 4`. A word is the generator's state, mixed by two multiplications
//! between shifts of 32 bits. Such a shift is one pass over half of a tensor, where each of SplitMix64's takes three whole ones.

use std::ops::RangeInclusive;

use tch::{Kind, Tensor};

use super::draw::Positions;
use crate::Result;
use crate::mesh::SPLIT_MIX_STEP;

/// Rounding one of these probabilities to 16 bits changes it, and its complement, by less than a thousandth.
pub(super) const CHANCES: RangeInclusive<f64> = 0.01..=0.99;
const FACTOR: u64 = 0xd6e8_feb8_6659_fd93;

/// The i16 below which this share of all are.
fn threshold(chance: f64) -> i16 {
    ((chance * 65536.0).round() as i32 - 32768) as i16
}

pub(super) fn on_cpu(key: u64, position: u64, chance: f64) -> bool {
    let fold = |word: u64| word ^ (word >> 32);
    let state = key.wrapping_add((position / 4).wrapping_mul(SPLIT_MIX_STEP));
    let word = fold(fold(fold(state).wrapping_mul(FACTOR)).wrapping_mul(FACTOR));
    ((word >> (position % 4 * 16)) as i16) < threshold(chance)
}

pub(super) fn on_gpu(key: u64, positions: &Positions, chance: f64) -> Result<Tensor> {
    let quarters = match positions.in_groups_of(4) {
        Some(words) => mixed(words.linear(key, SPLIT_MIX_STEP)?)?.f_view_dtype(Kind::Int16)?,
        // The shard begins or ends inside a word, so each value computes its own.
        None => {
            let positions = positions.linear(0, 1)?;
            let states = positions
                .f_bitwise_right_shift_tensor_scalar(2)?
                .f_mul_scalar_(SPLIT_MIX_STEP as i64)?
                .f_add_scalar_(key as i64)?;
            mixed(states)?
                .f_bitwise_right_shift_(&positions.f_bitwise_and(3)?.f_mul_scalar_(16)?)?
                .f_to_kind(Kind::Int16)?
        }
    };
    Ok(quarters.f_lt(i64::from(threshold(chance)))?)
}

fn mixed(mut words: Tensor) -> Result<Tensor> {
    let halves = words.f_unsqueeze(-1)?.f_view_dtype(Kind::Int)?;
    let (mut low, high) = (halves.f_select(-1, 0)?, halves.f_select(-1, 1)?);
    for _ in 0..2 {
        low = low.f_bitwise_xor_tensor_(&high)?;
        words = words.f_mul_scalar_(FACTOR as i64)?;
    }
    let _ = low.f_bitwise_xor_tensor_(&high)?;
    Ok(words)
}

#[test]
fn draws_have_their_probability_and_neighbours_are_independent() {
    const COUNT: u64 = 1 << 20;
    for (key, chance) in [(0, 0.5), (1, 0.1), (u64::MAX / 3, 0.99)] {
        let draws = Vec::from_iter((0..COUNT + 4096).map(|position| f64::from(on_cpu(key, position, chance)) - chance));
        // Five standard deviations of a mean.
        let (variance, limit) = (chance * (1.0 - chance), 5.0 / (COUNT as f64).sqrt());
        let mean = |term: &dyn Fn(usize) -> f64| (0..COUNT as usize).map(term).sum::<f64>() / COUNT as f64;
        assert!(mean(&|at| draws[at]).abs() < limit * variance.sqrt());
        for lag in [1, 2, 3, 4, 5, 8, 768, 4096] {
            assert!(mean(&|at| draws[at] * draws[at + lag]).abs() < limit * variance, "{chance} at a lag of {lag}");
        }
    }
}
