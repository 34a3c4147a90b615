//! SplitMix64 on a device, from libtorch's i64 ops. Those ops wrap as u64's do, and only the right shift is signed.

use tch::{Kind, Tensor};

use crate::Result;
use crate::mesh::{SPLIT_MIX_ROUNDS, SPLIT_MIX_STEP};

/// Outputs of the generator, as i64.
pub(super) struct Bits(Tensor);

/// `z >> count` as for u64.
fn shifted(z: &Tensor, count: u32) -> Result<Tensor> {
    Ok(z.f_bitwise_right_shift_tensor_scalar(i64::from(count))?.f_bitwise_and_((u64::MAX >> count) as i64)?)
}

impl Bits {
    /// The generator's outputs for these states, computed in the memory of `states`.
    pub(super) fn of(mut states: Tensor) -> Result<Self> {
        for (shift, factor) in SPLIT_MIX_ROUNDS {
            states = states.f_bitwise_xor_tensor_(&shifted(&states, shift)?)?;
            if factor != 1 {
                states = states.f_mul_scalar_(factor as i64)?;
            }
        }
        Ok(Self(states))
    }

    /// The first output of a generator that is seeded with each of these values.
    pub(super) fn next(mut self) -> Result<Self> {
        Self::of(self.0.f_add_scalar_(SPLIT_MIX_STEP as i64)?)
    }

    /// Numbers in `[0, 1)` with this many binary digits, in f64.
    pub(super) fn unit(&self, digits: u32) -> Result<Tensor> {
        Ok(shifted(&self.0, 64 - digits)?.f_to_kind(Kind::Double)?.f_div_scalar_((1u64 << digits) as f64)?)
    }

    /// Whether `unit(53)` is below `bound`, found without floats.
    pub(super) fn unit_is_below(&self, bound: f64) -> Result<Tensor> {
        Ok(shifted(&self.0, 64 - 53)?.f_lt((bound * (1u64 << 53) as f64).ceil() as i64)?)
    }

    /// `bits * bound >> 64`, by long multiplication with digits of 32 bits.
    pub(super) fn below(&self, bound: u64) -> Result<Tensor> {
        let low = |z: &Tensor| z.f_bitwise_and(i64::from(u32::MAX));
        let (a, b, c, d) = (shifted(&self.0, 32)?, low(&self.0)?, (bound >> 32) as i64, i64::from(bound as u32));
        let first = a.f_mul_scalar(d)?.f_add_(&shifted(&b.f_mul_scalar(d)?, 32)?)?;
        let second = b.f_mul_scalar(c)?.f_add_(&low(&first)?)?;
        Ok(a.f_mul_scalar(c)?.f_add_(&shifted(&first, 32)?)?.f_add_(&shifted(&second, 32)?)?)
    }
}
