//! The back end of a simulated rank, like PyTorch's `FakeProcessGroup`. A trace still shows what the rank would send.

use std::sync::Arc;

use tch::{Device, Tensor};

use super::backend::{Backend, Channel, Connector, Envelope, PostedFingerprint};
use super::call::CollectiveCall;
use crate::{Reduce, Result};

/// Moves nothing: reductions keep this rank's term, and whatever would arrive is zeros.
pub(super) struct FakeBackend;

fn fill_with_zeros(out: &Tensor) -> Result<()> {
    Ok(out.shallow_clone().f_zero_().map(drop)?)
}

impl Connector for FakeBackend {
    fn post(&self, _: u64, _: PostedFingerprint) -> Result<Option<PostedFingerprint>> {
        Ok(None)
    }

    fn backend(&self, _: &[usize], _: Device) -> Arc<dyn Backend> {
        Arc::new(FakeBackend)
    }
}

impl Backend for FakeBackend {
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
        fill_with_zeros(out)
    }

    fn reduce_scatter(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: Reduce, out: &Tensor) -> Result<()> {
        fill_with_zeros(out)
    }

    fn all_to_all(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: &[usize], out: &Tensor) -> Result<()> {
        fill_with_zeros(out)
    }

    fn broadcast(&self, _: &CollectiveCall, _: &Tensor, _: usize) -> Result<()> {
        Ok(())
    }

    fn barrier(&self, _: &CollectiveCall) -> Result<()> {
        Ok(())
    }

    fn send(&self, _: &CollectiveCall, _: Channel, _: &[u8], _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn receive(&self, call: &CollectiveCall, _: Channel, out: &Tensor) -> Result<Envelope> {
        fill_with_zeros(out)?;
        Ok(Envelope { digest: call.digest(), report: Vec::new() })
    }
}
