//! Summaries of a plain tensor that every element enters: a checksum for equality, and a digest for equality up to rounding.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::hash::{hash, mix};
use crate::ffi::{Info, host_bytes};

/// The relative difference up to which floats of 32 or 64 bits count as equal: about a hundred of f32's last bits.
pub(crate) const TOLERANCE: f64 = 1e-5;
/// A digest has a sum for each element up to this many, and then as many sums as keep their terms below `MOST_TERMS`.
const SUMS: usize = 2048;
const MOST_TERMS: usize = 256;
/// How far two sums may be apart, in the units in which they are stored.
const MARGIN: u32 = 256;

/// A hash of a tensor's shape, dtype and order in memory. Results take that order, so ranks must agree on it too.
pub(crate) fn form(tensor: &Tensor) -> u64 {
    let Some(info) = Info::of(tensor) else { return 0 };
    let mut order = info.geometry().order();
    order.retain(|dim| info.shape()[*dim as usize] > 1);
    hash((info.shape(), info.dtype(), order))
}

/// A hash of the form and of every element's bits. Of a tensor on a GPU it has only the form.
pub(crate) fn checksum(tensor: &Tensor) -> u64 {
    mix(form(tensor), host_bytes(tensor).map_or(0, |bytes| crc32fast::hash(&bytes).into()))
}

/// Tells floats that differ by rounding from floats that differ by more.
///
/// Each element `x` counts as about `log2(1 + |x| / typical)`, with its sign. So a relative change moves it by the same amount
/// at any magnitude, and a mask of -1e9 counts as -30, which hides nothing beside it. Elements below the typical size are
/// allowed that size's rounding, since they may be differences of larger ones.
///
/// The elements are laid in rows, and each column is summed with a weight per row. Rounding errors then add up like noise, to
/// the square root of the number of rows, while one wrong element shifts its sum in full.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub shape: Vec<i64>,
    pub form: u64,
    /// Modulo 2^32, and empty unless the elements are floats. The last is the logarithm of the typical size.
    sums: Vec<u32>,
}

impl Digest {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let bytes = host_bytes(tensor).unwrap_or_default();
        let sums = match tensor.f_kind() {
            Ok(Kind::Float | Kind::ComplexFloat) => sums(&bytes, TOLERANCE, |it| f32::from_ne_bytes(it).into()),
            Ok(Kind::Double | Kind::ComplexDouble) => sums(&bytes, TOLERANCE, f64::from_ne_bytes),
            Ok(Kind::Half) => sums(&bytes, 1.0 / 256.0, |it| f16::from_ne_bytes(it).to_f64_const()),
            Ok(Kind::BFloat16) => sums(&bytes, 1.0 / 32.0, |it| bf16::from_ne_bytes(it).to_f32_const().into()),
            _ => Vec::new(),
        };
        Self { shape: Info::of(tensor).map_or(Vec::new(), |info| info.shape().into()), form: form(tensor), sums }
    }

    /// Whether both are of floats that differ by rounding at most.
    pub(crate) fn is_near(&self, other: &Self) -> bool {
        let is_near = |(a, b): (&u32, &u32)| a.wrapping_sub(*b).cast_signed().unsigned_abs() <= MARGIN;
        let are_alike = self.form == other.form && self.sums.len() == other.sums.len();
        are_alike && !self.sums.is_empty() && self.sums.iter().zip(&other.sums).all(is_near)
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.shape[..]) + size_of_val(&self.sums[..])
    }
}

fn sums<const N: usize>(bytes: &[u8], tolerance: f64, read: impl Fn([u8; N]) -> f64 + Copy) -> Vec<u32> {
    let elements = bytes.as_chunks::<N>().0;
    if elements.is_empty() {
        return Vec::new();
    }
    let mut sums = vec![0.0; elements.len().min(SUMS).max(elements.len() / MOST_TERMS)];
    let typical = pulp::Arch::new().dispatch(
        #[inline(always)]
        || add_up(elements, read, &mut sums),
    );
    let terms = elements.len().div_ceil(sums.len()) as f64;
    let in_units = |sum: f64| (sum / tolerance * f64::from(MARGIN)) as i64 as u32;
    sums.iter().map(|sum| sum / terms.sqrt()).chain([log2(typical)]).map(in_units).collect()
}

/// Fills `sums`, and returns the typical size.
#[inline(always)]
fn add_up<T: Copy>(elements: &[T], read: impl Fn(T) -> f64, sums: &mut [f64]) -> f64 {
    // Beyond 100, the larger an element is the less it adds to the typical size. NaN adds nothing.
    for row in elements.chunks(sums.len()) {
        for (sum, &element) in sums.iter_mut().zip(row) {
            let size = read(element).abs();
            let size = if size > 100.0 { 1e4 / size } else { size };
            *sum += if size > 0.0 { size } else { 0.0 };
        }
    }
    let typical = sums.iter().sum::<f64>() / elements.len() as f64 + f64::MIN_POSITIVE;
    sums.fill(0.0);
    for (index, row) in elements.chunks(sums.len()).enumerate() {
        // The weights differ, so that swapped rows show, and alternate in sign, so that a bias in the rounding cancels.
        let weight = (1.0 - (index as f64 * 0.618_034).fract() / 2.0) * [1.0, -1.0][index % 2];
        for (sum, &element) in sums.iter_mut().zip(row) {
            let x = read(element);
            let compressed = (log2(x.abs() + typical) - log2(typical)).copysign(x);
            *sum += weight * if x.is_nan() { 4096.0 } else { compressed };
        }
    }
    typical
}

/// `log2(x) + 1023` of a positive `x`, with straight lines between the powers of two: its bits, read as a fixed-point number.
#[inline(always)]
fn log2(x: f64) -> f64 {
    // The mantissa of 4096 has 40 bits after the point. Unlike a cast from an integer, this vectorises without AVX-512.
    f64::from_bits(4096f64.to_bits() | x.to_bits() >> 12) - 4096.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn irregular(count: i64, kind: Kind) -> Tensor {
        (Tensor::arange(count, tch::kind::DOUBLE_CPU).square() * 0.37 + 1.0).sin().to_kind(kind)
    }

    fn are_near(a: &Tensor, b: &Tensor) -> bool {
        assert_ne!(checksum(a), checksum(b));
        Digest::of(a).is_near(&Digest::of(b))
    }

    #[test]
    fn last_bits_pass_and_one_changed_element_does_not() {
        for kind in [Kind::Double, Kind::Float, Kind::Half, Kind::BFloat16] {
            for count in [1, 7, 2049, 600_001] {
                let x = irregular(count, kind);
                assert!(are_near(&x, &x.nextafter(&(&x * 2))), "{kind:?} {count}");
                assert!(!are_near(&x, &(&x * 1.25)), "{kind:?} {count}");
                for position in [0, count / 3, count - 1] {
                    let changed = x.copy();
                    let _ = changed.get(position).g_add_scalar_(3);
                    assert!(!are_near(&x, &changed), "{kind:?} {count} {position}");
                }
            }
        }
    }

    #[test]
    fn a_mask_hides_nothing_beside_it() {
        for masked in [-1e4, -1e9, f32::MIN.into(), f64::NEG_INFINITY, f64::NAN] {
            let x = irregular(256, Kind::Float);
            let with_mask = |it: Tensor| it.masked_fill(&x.lt(0), masked);
            assert!(are_near(&with_mask(&x * 1), &with_mask(&x * 1.000_000_2)), "{masked}");
            assert!(!are_near(&with_mask(&x * 1), &with_mask(&x + 1e-4)), "{masked}");
        }
    }

    #[test]
    fn a_difference_of_larger_numbers_may_have_their_rounding() {
        for scale in [1e-12, 1.0, 300.0] {
            let x = irregular(5000, Kind::Float) * scale;
            assert!(are_near(&x, &(&x + scale * 3e-7)), "{scale}");
        }
    }

    #[test]
    fn gaps_do_not_count_and_the_order_in_memory_does() {
        let x = irregular(60, Kind::Float).view([3, 4, 5]);
        for view in [x.narrow(2, 1, 3), x.select(2, 2), x.narrow(1, 1, 2).permute([2, 0, 1])] {
            assert_eq!(checksum(&view), checksum(&(&view * 1)));
            assert_ne!(checksum(&view), checksum(&(&view + 1)));
        }
        assert_ne!(checksum(&x.get(0).tr()), checksum(&x.get(0).tr().contiguous()));
    }
}
