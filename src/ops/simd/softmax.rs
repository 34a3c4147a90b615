//! The inner loops of a softmax, written once for every instruction set and for both float widths.
//!
//! Everything here is `inline(always)`: code gets an instruction set only by being inlined into pulp's dispatch.

use std::f64::consts::{LN_2, LOG2_E};

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

/// A float that sums are kept in, with the vector operations that the loops need.
pub(in crate::ops) trait Real: Pod + PartialOrd + Into<f64> + Send + Sync {
    type Vector<S: Simd>: Pod;

    const ZERO: Self;
    const LOWEST: Self;
    /// Below this, `exp` is flushed to zero.
    const UNDERFLOW: f64;
    /// `ln 2` in two parts, the first so short that its product with any exponent is exact.
    const LN_2: [f64; 2];
    /// Adding this rounds to an integer and leaves that integer, plus the exponent bias, in the low mantissa bits.
    const ROUND: f64;
    /// A polynomial for `exp` on `[-ln 2 / 2, ln 2 / 2]`, highest power first.
    const POLYNOMIAL: &'static [f64];

    fn from_f64(value: f64) -> Self;
    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    fn add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn sub<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn mul<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn max<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn mul_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;
    /// `value`, but zero where `x < limit`.
    fn zero_below<S: Simd>(simd: S, x: Self::Vector<S>, limit: Self, value: Self::Vector<S>) -> Self::Vector<S>;
    /// `2^n` from `n + ROUND`.
    fn power_of_two<S: Simd>(simd: S, rounded: Self::Vector<S>) -> Self::Vector<S>;
    fn total<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
    fn greatest<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
}

macro_rules! operations {
    (
        $vector:ident, $shift:literal, $splat:ident, $add:ident, $sub:ident, $mul:ident, $max:ident, $mul_add:ident,
        $less:ident, $select:ident, $total:ident, $greatest:ident
    ) => {
        type Vector<S: Simd> = S::$vector;

        const ZERO: Self = 0.0;
        const LOWEST: Self = Self::MIN;

        operations!(binary add $add, sub $sub, mul $mul, max $max);

        #[inline(always)]
        fn from_f64(value: f64) -> Self {
            value as Self
        }

        #[inline(always)]
        fn splat<S: Simd>(simd: S, value: Self) -> S::$vector {
            simd.$splat(value)
        }

        #[inline(always)]
        fn mul_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
            simd.$mul_add(a, b, c)
        }

        #[inline(always)]
        fn zero_below<S: Simd>(simd: S, x: S::$vector, limit: Self, value: S::$vector) -> S::$vector {
            // pulp's float select casts by pointer, whose debug checks would break up the loop.
            cast(simd.$select(simd.$less(x, simd.$splat(limit)), cast(simd.$splat(0.0)), cast(value)))
        }

        #[inline(always)]
        fn power_of_two<S: Simd>(simd: S, rounded: S::$vector) -> S::$vector {
            let rounded = if size_of::<Self>() == 8 {
                // pulp shifts only 32-bit lanes, so move the integer to the bottom of the upper lane.
                simd.$sub(rounded, simd.$splat(((1u64 << 52) - (1 << 20)) as Self))
            } else {
                rounded
            };
            if size_of::<S::$vector>() == size_of::<S::u32s>() {
                cast(simd.wrapping_dyn_shl_u32s(cast(rounded), simd.splat_u32s($shift)))
            } else {
                // One f64, without vectors.
                cast(cast::<_, u64>(rounded) << $shift)
            }
        }

        #[inline(always)]
        fn total<S: Simd>(simd: S, a: S::$vector) -> Self {
            simd.$total(a)
        }

        #[inline(always)]
        fn greatest<S: Simd>(simd: S, a: S::$vector) -> Self {
            simd.$greatest(a)
        }
    };
    (binary $($name:ident $method:ident),*) => {$(
        #[inline(always)]
        fn $name<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S> {
            simd.$method(a, b)
        }
    )*};
}

impl Real for f32 {
    const UNDERFLOW: f64 = -87.0;
    const LN_2: [f64; 2] = split_ln_2(9);
    const ROUND: f64 = ((1 << 23) + 127) as f64;
    // A minimax fit, with a relative error of 9e-8.
    const POLYNOMIAL: &'static [f64] = &[0.008290307, 0.041897975, 0.16667637, 0.4999915, 0.9999997, 1.0];

    operations! {
        f32s, 23, splat_f32s, add_f32s, sub_f32s, mul_f32s, max_f32s, mul_add_e_f32s,
        less_than_f32s, select_u32s, reduce_sum_f32s, reduce_max_f32s
    }
}

impl Real for f64 {
    const UNDERFLOW: f64 = -708.0;
    const LN_2: [f64; 2] = split_ln_2(32);
    const ROUND: f64 = ((1u64 << 52) + 1023) as f64;
    const POLYNOMIAL: &'static [f64] = &taylor::<14>();

    operations! {
        f64s, 20, splat_f64s, add_f64s, sub_f64s, mul_f64s, max_f64s, mul_add_e_f64s,
        less_than_f64s, select_u64s, reduce_sum_f64s, reduce_max_f64s
    }
}

const fn split_ln_2(bits: u32) -> [f64; 2] {
    /// What `LN_2` lacks of the true value.
    const REST: f64 = 2.3190468138462996e-17;
    let unit = (1u64 << bits) as f64;
    let head = (LN_2 * unit) as u64 as f64 / unit;
    [head, LN_2 - head + REST]
}

const fn taylor<const N: usize>() -> [f64; N] {
    let mut terms = [1.0; N];
    let mut power = 1;
    while power < N {
        terms[N - 1 - power] = terms[N - power] / power as f64;
        power += 1;
    }
    terms
}

/// Four vectors, processed in lockstep: `exp` is one long dependency chain, so one vector would leave the multipliers
/// idle.
type Bundle<R, S> = [<R as Real>::Vector<S>; 4];

/// Evaluates an expression for each vector of some bundles. A closure might not be inlined.
macro_rules! each {
    (|$($bundle:ident),*| $body:expr) => {
        [each!(0, $($bundle),*; $body), each!(1, $($bundle),*; $body), each!(2, $($bundle),*; $body), each!(3, $($bundle),*; $body)]
    };
    ($index:literal, $($bundle:ident),*; $body:expr) => {{
        $(let $bundle = $bundle[$index];)*
        $body
    }};
}

/// `exp(x - max) = 2^n exp(x - max - n ln 2)` for `x <= max`. NaN stays NaN.
#[inline(always)]
fn exp_below<R: Real, S: Simd>(simd: S, x: Bundle<R, S>, max: R::Vector<S>) -> Bundle<R, S> {
    let (x, round) = (each!(|x| R::sub(simd, x, max)), constant::<R, S>(simd, R::ROUND));
    let rounded = each!(|x| R::mul_add(simd, x, constant::<R, S>(simd, LOG2_E), round));
    let n = each!(|rounded| R::sub(simd, rounded, round));
    let rest = each!(|n, x| R::mul_add(simd, n, constant::<R, S>(simd, -R::LN_2[0]), x));
    let rest = each!(|n, rest| R::mul_add(simd, n, constant::<R, S>(simd, -R::LN_2[1]), rest));
    let mut value = [constant::<R, S>(simd, R::POLYNOMIAL[0]); 4];
    for &coefficient in &R::POLYNOMIAL[1..] {
        value = each!(|value, rest| R::mul_add(simd, value, rest, constant::<R, S>(simd, coefficient)));
    }
    each!(|x, value, rounded| {
        R::zero_below(simd, x, R::from_f64(R::UNDERFLOW), R::mul(simd, value, R::power_of_two(simd, rounded)))
    })
}

#[inline(always)]
fn constant<R: Real, S: Simd>(simd: S, value: f64) -> R::Vector<S> {
    R::splat(simd, R::from_f64(value))
}

/// How many of `count` values fill whole bundles.
#[inline(always)]
const fn whole<R: Real, S: Simd>(count: usize) -> usize {
    count - count % (size_of::<Bundle<R, S>>() / size_of::<R>())
}

/// One bundle that starts with `values`.
#[inline(always)]
fn padded<R: Real, S: Simd>(simd: S, values: &[R], padding: R) -> [Bundle<R, S>; 1] {
    let mut bundle = [[R::splat(simd, padding); 4]];
    cast_slice_mut(&mut bundle)[..values.len()].copy_from_slice(values);
    bundle
}

/// The statistics of one pass over some logits `x`, relative to a reference maximum `m`.
pub(in crate::ops) struct Scan<R> {
    /// `max(m, x)`. If this is above `m`, the sums are meaningless.
    pub(in crate::ops) max: R,
    /// `sum(exp(x - m))`.
    pub(in crate::ops) sum: f64,
    /// `sum(q * (m - x))`.
    pub(in crate::ops) gap: f64,
}

impl<R: Real> Scan<R> {
    /// `q` is as long as `x`, or empty for zeros.
    #[inline(always)]
    pub(in crate::ops) fn of<S: Simd>(simd: S, x: &[R], q: &[R], reference: R) -> Self {
        // pulp's vectors are aligned as their elements are, so the casts hold anywhere.
        let (head, tail) = x.split_at(whole::<R, S>(x.len()));
        let (m, zero) = (R::splat(simd, reference), R::splat(simd, R::ZERO));
        let (mut max, mut sum, mut gap) = (m, zero, [zero; 4]);
        for &x in cast_slice(head) {
            Self::add(simd, x, m, &mut max, &mut sum);
        }
        if !tail.is_empty() {
            Self::add(simd, padded(simd, tail, R::from_f64(f64::NEG_INFINITY))[0], m, &mut max, &mut sum);
        }
        let mut total = 0.0;
        if let Some((q_head, q_tail)) = q.split_at_checked(head.len()) {
            for (x, q) in std::iter::zip(cast_slice::<R, Bundle<R, S>>(head), cast_slice::<R, Bundle<R, S>>(q_head)) {
                gap = each!(|x, q, gap| R::mul_add(simd, q, R::sub(simd, m, x), gap));
            }
            total = R::total(simd, add_up::<R, S>(simd, gap)).into();
            for (&x, &q) in tail.iter().zip(q_tail) {
                total += q.into() * (reference.into() - x.into());
            }
        }
        Self { max: R::greatest(simd, max), sum: R::total(simd, sum).into(), gap: total }
    }

    #[inline(always)]
    fn add<S: Simd>(simd: S, x: Bundle<R, S>, m: R::Vector<S>, max: &mut R::Vector<S>, sum: &mut R::Vector<S>) {
        *max = R::max(simd, R::max(simd, R::max(simd, x[0], x[1]), R::max(simd, x[2], x[3])), *max);
        *sum = R::add(simd, *sum, add_up::<R, S>(simd, exp_below::<R, S>(simd, x, m)));
    }
}

#[inline(always)]
fn add_up<R: Real, S: Simd>(simd: S, [a, b, c, d]: Bundle<R, S>) -> R::Vector<S> {
    R::add(simd, R::add(simd, a, b), R::add(simd, c, d))
}

/// A row's gradient is `scale * exp(x - max) - upstream * q`.
#[derive(Clone, Copy)]
pub(in crate::ops) struct RowGradient {
    pub(in crate::ops) max: f64,
    pub(in crate::ops) scale: f64,
    pub(in crate::ops) upstream: f64,
}

impl RowGradient {
    /// `q` is as long as `x`, or empty for zeros.
    #[inline(always)]
    pub(in crate::ops) fn write<R: Real, S: Simd>(self, simd: S, x: &[R], q: &[R], out: &mut [R]) {
        let (head, tail) = x.split_at(whole::<R, S>(x.len()));
        let (q_head, q_tail) = q.split_at(head.len().min(q.len()));
        let (out_head, out_tail) = out.split_at_mut(head.len());
        self.write_bundles::<R, S>(simd, cast_slice(head), cast_slice(q_head), cast_slice_mut(out_head));
        if !tail.is_empty() {
            let mut last = padded(simd, &[], R::ZERO);
            self.write_bundles::<R, S>(
                simd,
                &padded(simd, tail, R::LOWEST),
                &padded(simd, q_tail, R::ZERO)[..q_tail.len().min(1)],
                &mut last,
            );
            out_tail.copy_from_slice(&cast_slice(&last)[..tail.len()]);
        }
    }

    #[inline(always)]
    fn write_bundles<R: Real, S: Simd>(
        self,
        simd: S,
        x: &[Bundle<R, S>],
        q: &[Bundle<R, S>],
        out: &mut [Bundle<R, S>],
    ) {
        let (max, scale) = (constant::<R, S>(simd, self.max), constant::<R, S>(simd, self.scale));
        for (out, &x) in out.iter_mut().zip(x) {
            let p = exp_below::<R, S>(simd, x, max);
            *out = each!(|p| R::mul(simd, scale, p));
        }
        let minus_upstream = constant::<R, S>(simd, -self.upstream);
        for (out, q) in out.iter_mut().zip(q) {
            *out = each!(|out, q| R::mul_add(simd, q, minus_upstream, out));
        }
    }
}

#[cfg(test)]
mod tests {
    use pulp::{Arch, Scalar, Scalar128b, Scalar512b, WithSimd};

    use super::*;

    struct MatchesStd;

    impl WithSimd for MatchesStd {
        type Output = ();

        fn with_simd<S: Simd>(self, simd: S) {
            matches_std::<f32, S>(simd, 3e-7);
            matches_std::<f64, S>(simd, 1e-15);
        }
    }

    fn matches_std<R: Real, S: Simd>(simd: S, tolerance: f64) {
        let ramp = (0..1003).map(|step| R::UNDERFLOW * f64::from(step) / 1003.0);
        let x: Vec<R> = ramp.chain([f64::NEG_INFINITY, -1e30, R::UNDERFLOW - 1.0]).map(R::from_f64).collect();
        let expected: Vec<f64> = x.iter().map(|&x| x.into().exp()).collect();
        let mut p = x.clone();
        RowGradient { max: 0.0, scale: 1.0, upstream: 0.0 }.write(simd, &x, &[], &mut p);
        for (&p, expected) in p.iter().zip(&expected) {
            assert!(
                (p.into() - expected).abs() <= tolerance * expected || p == R::ZERO && *expected < R::UNDERFLOW.exp()
            );
        }
        let scan = Scan::of(simd, &x, &[], R::ZERO);
        assert!((scan.sum / expected.iter().sum::<f64>() - 1.0).abs() < 4.0 * tolerance);
        assert!(Scan::of(simd, &x, &[], R::LOWEST).max == R::ZERO);
        assert!(Scan::of(simd, &[R::ZERO, R::from_f64(f64::NAN)], &[], R::ZERO).sum.is_nan());
    }

    #[test]
    fn exp_matches_the_standard_librarys_at_every_vector_width() {
        Arch::new().dispatch(MatchesStd);
        MatchesStd.with_simd(Scalar::new());
        MatchesStd.with_simd(Scalar128b);
        MatchesStd.with_simd(Scalar512b);
    }
}
