//! A back end for one rank of a job whose other ranks do not exist. It shows what that rank would send.

use tch::{Device, Tensor};

use super::{Backend, Call};
use crate::{Reduce, Result};

/// Moves nothing: reductions keep this rank's term, and whatever would arrive is zeros.
pub(super) struct Alone;

fn receive(out: &Tensor) -> Result<()> {
    Ok(out.shallow_clone().f_zero_().map(drop)?)
}

impl Backend for Alone {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn compares_calls(&self) -> bool {
        false
    }

    fn all_reduce(&self, _: &Call, _: &Tensor, _: Reduce) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, _: &Call, _: &Tensor, _: &[usize], out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn reduce_scatter(&self, _: &Call, _: &Tensor, _: &[usize], _: Reduce, out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn all_to_all(&self, _: &Call, _: &Tensor, _: &[usize], _: &[usize], out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn broadcast(&self, _: &Call, _: &Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn barrier(&self, _: &Call) -> Result<()> {
        Ok(())
    }
}
