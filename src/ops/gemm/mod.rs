//! The crate's own matrix product, for AMD's CPUs without AVX-512. MKL takes about a quarter longer on those.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod kernel;
#[cfg(target_arch = "x86_64")]
mod tensors;

#[cfg(target_arch = "x86_64")]
pub(super) use tensors::{is_available, multiply};

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn is_available() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn multiply(_: &tch::Tensor, _: &tch::Tensor, _: &tch::Tensor, _: bool) -> crate::Result<()> {
    unreachable!("it is not available")
}
