//! The loss's inner loops, written once for every instruction set and for both float widths.
//!
//! Everything here is `inline(always)`: code gets an instruction set only by being inlined into pulp's dispatch.

use std::f64::consts::{LN_2, LOG2_E};

use bytemuck::{Pod, Zeroable, cast};
use pulp::{Scalar, Simd};

/// A float that sums are kept in, with the vector operations that the loops need.
pub(super) trait Real: Pod + PartialOrd + Into<f64> + Send + Sync {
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
            simd.$select(simd.$less(x, simd.$splat(limit)), simd.$splat(0.0), value)
        }

        #[inline(always)]
        fn power_of_two<S: Simd>(simd: S, rounded: S::$vector) -> S::$vector {
            let rounded = if size_of::<Self>() == 8 {
                // pulp shifts only 32-bit lanes, so move the integer to the bottom of the upper one.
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
        less_than_f32s, select_f32s, reduce_sum_f32s, reduce_max_f32s
    }
}

impl Real for f64 {
    const UNDERFLOW: f64 = -708.0;
    const LN_2: [f64; 2] = split_ln_2(32);
    const ROUND: f64 = ((1u64 << 52) + 1023) as f64;
    const POLYNOMIAL: &'static [f64] = &taylor::<14>();

    operations! {
        f64s, 20, splat_f64s, add_f64s, sub_f64s, mul_f64s, max_f64s, mul_add_e_f64s,
        less_than_f64s, select_f64s, reduce_sum_f64s, reduce_max_f64s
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

/// Vectors in flight at once. `exp` is one long dependency chain, so a lone vector leaves the multipliers idle.
const UNROLL: usize = 4;

/// `exp(x) = 2^n exp(x - n ln 2)` for `x <= 0`. NaN stays NaN.
#[inline(always)]
fn exp<R: Real, S: Simd, const N: usize>(simd: S, x: [R::Vector<S>; N]) -> [R::Vector<S>; N] {
    let round = constant::<R, S>(simd, R::ROUND);
    let (mut rounded, mut rest, mut value) = (x, x, [constant::<R, S>(simd, R::POLYNOMIAL[0]); N]);
    for i in 0..N {
        rounded[i] = R::mul_add(simd, x[i], constant::<R, S>(simd, LOG2_E), round);
        let n = R::sub(simd, rounded[i], round);
        for part in R::LN_2 {
            rest[i] = R::mul_add(simd, n, constant::<R, S>(simd, -part), rest[i]);
        }
    }
    for &coefficient in &R::POLYNOMIAL[1..] {
        for i in 0..N {
            value[i] = R::mul_add(simd, value[i], rest[i], constant::<R, S>(simd, coefficient));
        }
    }
    for i in 0..N {
        let scaled = R::mul(simd, value[i], R::power_of_two(simd, rounded[i]));
        value[i] = R::zero_below(simd, x[i], R::from_f64(R::UNDERFLOW), scaled);
    }
    value
}

#[inline(always)]
fn constant<R: Real, S: Simd>(simd: S, value: f64) -> R::Vector<S> {
    R::splat(simd, R::from_f64(value))
}

/// The `index`th group of `N` vectors in `values`.
#[inline(always)]
fn load<R: Real, S: Simd, const N: usize>(values: &[R], index: usize) -> [R::Vector<S>; N] {
    let width = N * lanes::<R, S>();
    let mut vectors = [R::Vector::<S>::zeroed(); N];
    bytemuck::cast_slice_mut(&mut vectors).copy_from_slice(&values[index * width..][..width]);
    vectors
}

#[inline(always)]
const fn lanes<R: Real, S: Simd>() -> usize {
    size_of::<R::Vector<S>>() / size_of::<R>()
}

/// What one pass over some logits `x` finds, measured from a reference `m`.
pub(super) struct Scan<R> {
    /// `max(m, x)`. The sums mean nothing if it is above `m`.
    pub(super) max: R,
    /// `sum(exp(x - m))`.
    pub(super) sum: f64,
    /// `sum(q * (m - x))`, or zero without `q`.
    pub(super) gap: f64,
}

#[inline(always)]
pub(super) fn scan<R: Real, S: Simd>(simd: S, x: &[R], q: Option<&[R]>, reference: R) -> Scan<R> {
    let mut found = Scan { max: reference, sum: 0.0, gap: 0.0 };
    let done = scan_from::<R, S, UNROLL>(simd, x, q, 0, reference, &mut found);
    if done < x.len() {
        let done = scan_from::<R, S, 1>(simd, x, q, done, reference, &mut found);
        scan_from::<R, _, 1>(Scalar::new(), x, q, done, reference, &mut found);
    }
    found
}

/// Takes whole groups of `N` vectors from `start` on, and returns where it stopped.
#[inline(always)]
fn scan_from<R: Real, S: Simd, const N: usize>(
    simd: S,
    x: &[R],
    q: Option<&[R]>,
    start: usize,
    reference: R,
    found: &mut Scan<R>,
) -> usize {
    let width = N * lanes::<R, S>();
    let reference = R::splat(simd, reference);
    let (mut max, mut sum, mut gap) = (R::splat(simd, found.max), R::splat(simd, R::ZERO), R::splat(simd, R::ZERO));
    for group in start / width..x.len() / width {
        let mut below = load::<R, S, N>(x, group);
        for value in &mut below {
            max = R::max(simd, *value, max);
            *value = R::sub(simd, *value, reference);
        }
        if let Some(q) = q {
            let q = load::<R, S, N>(q, group);
            for i in 0..N {
                gap = R::mul_add(simd, q[i], below[i], gap);
            }
        }
        let mut terms = exp::<R, S, N>(simd, below);
        for i in 1..N {
            terms[0] = R::add(simd, terms[0], terms[i]);
        }
        sum = R::add(simd, sum, terms[0]);
    }
    found.max = R::greatest(simd, max);
    found.sum += R::total(simd, sum).into();
    found.gap -= R::total(simd, gap).into();
    x.len() / width * width
}

/// A row's gradient is `scale * exp(x - max) - upstream * q`.
#[derive(Clone, Copy)]
pub(super) struct Slope {
    pub(super) max: f64,
    pub(super) scale: f64,
    pub(super) upstream: f64,
}

impl Slope {
    #[inline(always)]
    pub(super) fn write<R: Real, S: Simd>(self, simd: S, x: &[R], q: Option<&[R]>, out: &mut [R]) {
        let done = self.write_from::<R, S, UNROLL>(simd, x, q, 0, out);
        let done = self.write_from::<R, S, 1>(simd, x, q, done, out);
        self.write_from::<R, _, 1>(Scalar::new(), x, q, done, out);
    }

    #[inline(always)]
    fn write_from<R: Real, S: Simd, const N: usize>(
        self,
        simd: S,
        x: &[R],
        q: Option<&[R]>,
        start: usize,
        out: &mut [R],
    ) -> usize {
        let width = N * lanes::<R, S>();
        let (max, scale) = (constant::<R, S>(simd, self.max), constant::<R, S>(simd, self.scale));
        let pull = constant::<R, S>(simd, -self.upstream);
        for group in start / width..x.len() / width {
            let mut values = load::<R, S, N>(x, group);
            for value in &mut values {
                *value = R::sub(simd, *value, max);
            }
            values = exp::<R, S, N>(simd, values);
            for value in &mut values {
                *value = R::mul(simd, *value, scale);
            }
            if let Some(q) = q {
                let q = load::<R, S, N>(q, group);
                for i in 0..N {
                    values[i] = R::mul_add(simd, q[i], pull, values[i]);
                }
            }
            out[group * width..][..width].copy_from_slice(bytemuck::cast_slice(&values));
        }
        x.len() / width * width
    }
}
