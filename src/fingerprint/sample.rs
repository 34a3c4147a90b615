//! A checksum of a plain tensor's elements.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::arithmetic::Fingerprint;
use super::hash::{hash, mix};
use crate::ffi::{ElementSink, Info, read_elements};

/// A sample reads this many runs of this many elements, or all of a tensor that has no more.
const RUNS: i64 = 64;
const RUN: i64 = 16;
const SUMS: usize = 16;
/// The relative difference up to which floats of 32 or 64 bits count as equal: about a hundred of f32's last bits.
pub(crate) const TOLERANCE: f64 = 1e-5;

/// How much of a tensor to read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Coverage {
    Sampled,
    All,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// The op that read the tensor, for messages.
    pub(crate) op: Cow<'static, str>,
    pub(crate) shape: Vec<i64>,
    /// A hash of the bits that were read.
    pub bits: u64,
    /// For floats: some sums of the elements with fixed signs and weights, each with how far it may be off, as the bits
    /// of f32. Equal elements give equal sums, and a change in their last bits moves a sum by less than its margin.
    sums: Vec<[u32; 2]>,
    /// For integers that were all read: the least and the greatest.
    #[serde(skip)]
    pub range: Option<[i64; 2]>,
}

struct Reader {
    count: u64,
    bits: u64,
    sums: [f64; SUMS],
    squares: [f64; SUMS],
    range: [i64; 2],
}

impl ElementSink for Reader {
    #[inline]
    fn real(&mut self, value: f64) {
        // All NaNs are alike, whatever their bits.
        let bits = if value.is_nan() { u64::MAX } else { value.to_bits() };
        let (turn, sum) = (mix(self.count, 0), self.count as usize % SUMS);
        self.bits = self.bits.wrapping_add(mix(turn, bits));
        self.count += 1;
        // The weight is between -1 and 1. Infinities and NaN count as three different finite values.
        let weight = turn as i32 as f64 / f64::from(i32::MAX);
        let value = if value.is_finite() { value } else { (bits >> 51) as f64 };
        self.sums[sum] += weight * value;
        self.squares[sum] += value * value;
    }

    #[inline]
    fn integer(&mut self, value: i64) {
        self.bits = mix(self.bits, value as u64);
        self.range = [self.range[0].min(value), self.range[1].max(value)];
    }
}

impl Sample {
    /// Of a tensor on a GPU only the shape is taken, so that the host never waits.
    pub(crate) fn of(op: &'static str, tensor: &Tensor, coverage: Coverage) -> Self {
        let shape = Info::of(tensor).map_or(&[][..], |info| info.shape()).to_vec();
        let count: i64 = shape.iter().product();
        let all = coverage == Coverage::All || count <= RUNS * RUN;
        // Each run is in its own stretch of the tensor, at a place that follows no pattern of rows or columns.
        let run = |index: i64| {
            let (start, end) = (count / RUNS * index, count / RUNS * (index + 1));
            let start = start + (mix(index as u64, 0) % (end - start - RUN + 1) as u64) as i64;
            start..start + RUN
        };
        let runs = (0..if all { 1 } else { RUNS }).map(|index| if all { 0..count } else { run(index) });
        let mut reader =
            Reader { count: 0, bits: 0, sums: [0.0; SUMS], squares: [0.0; SUMS], range: [i64::MAX, i64::MIN] };
        let read = read_elements(tensor, runs, &mut reader);
        let tolerance = match tensor.f_kind() {
            Ok(Kind::BFloat16) => 1.0 / 32.0,
            Ok(Kind::Half) => 1.0 / 256.0,
            _ => TOLERANCE,
        };
        // An element that is the difference of two larger ones has their last bit, so the others' size counts a little.
        let typical = (reader.squares.iter().sum::<f64>() / reader.count as f64).sqrt();
        let sum = |index: usize| [reader.sums[index], tolerance * (reader.squares[index].sqrt() + typical / 16.0)];
        let sums = (0..SUMS.min(reader.count as usize)).map(|index| sum(index).map(|it| (it as f32).to_bits()));
        let range = (count == 0 || read && all && reader.count == 0).then_some(reader.range);
        Self { op: op.into(), bits: reader.bits, sums: sums.collect(), range, shape }
    }

    /// Stands for the key of a random op.
    pub(crate) fn of_draw(key: u64) -> Self {
        Self { bits: key, ..Self::default() }
    }

    pub(crate) fn is_draw(&self) -> bool {
        self.op.is_empty()
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(hash(&self.shape)).with_data(self.bits)
    }

    /// Whether both are of floats that differ by rounding at most.
    pub(crate) fn is_near(&self, other: &Self) -> bool {
        let near = |(a, b): (&[u32; 2], &[u32; 2])| {
            let ([a, margin_a], [b, margin_b]) = (a.map(f32::from_bits), b.map(f32::from_bits));
            (a - b).abs() <= margin_a.max(margin_b) && (margin_a + margin_b).is_finite()
        };
        !self.sums.is_empty() && self.sums.len() == other.sums.len() && self.sums.iter().zip(&other.sums).all(near)
    }
}
