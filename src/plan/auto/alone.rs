//! A back end for one rank of a job whose other ranks do not exist. It shows what that rank would send.

use std::sync::Arc;

use tch::{Device, Tensor};

use crate::comm::backend::{Backend, Channel, Connector, Notice};
use crate::comm::call::CollectiveCall;
use crate::{Reduce, Result};

/// Moves nothing: reductions keep this rank's term, and whatever would arrive is zeros.
pub(super) struct Alone;

fn receive(out: &Tensor) -> Result<()> {
    Ok(out.shallow_clone().f_zero_().map(drop)?)
}

impl Connector for Alone {
    fn post(&self, _: u64, _: Notice) -> Result<Option<Notice>> {
        Ok(None)
    }

    fn backend(&self, _: &[usize], _: Device) -> Arc<dyn Backend> {
        Arc::new(Alone)
    }
}

impl Backend for Alone {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn compares_counts(&self) -> bool {
        false
    }

    fn all_reduce(&self, _: &CollectiveCall, _: &Tensor, _: Reduce) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn reduce_scatter(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: Reduce, out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn all_to_all(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: &[usize], out: &Tensor) -> Result<()> {
        receive(out)
    }

    fn broadcast(&self, _: &CollectiveCall, _: &Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn barrier(&self, _: &CollectiveCall) -> Result<()> {
        Ok(())
    }

    fn send(&self, _: &CollectiveCall, _: Channel, _: [u64; 2], _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn receive(&self, _: &CollectiveCall, _: Channel, _: [u64; 2], out: &Tensor) -> Result<bool> {
        receive(out).map(|()| true)
    }
}
