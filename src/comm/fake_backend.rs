//! The back end of a simulated rank, like PyTorch's `FakeProcessGroup`. A trace still shows what the rank would send.

use std::sync::Arc;

use tch::{Device, Tensor};

use super::backend::{Backend, Channel, Connector, Envelope, PostedFingerprint};
use super::call::CollectiveCall;
use crate::{Error, Reduce, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FakeBackend {
    /// Moves nothing: reductions keep this rank's term, and whatever would arrive is zeros.
    Zeros,
    /// Every collective fails, so no kernel runs on values that another rank would have given.
    Refusing,
}

impl FakeBackend {
    fn enter(self) -> Result<()> {
        if self == Self::Refusing { Err(Error::Job("the other ranks do not exist".into())) } else { Ok(()) }
    }

    fn fill_with_zeros(self, out: &Tensor) -> Result<()> {
        self.enter()?;
        Ok(out.shallow_clone().f_zero_().map(drop)?)
    }
}

impl Connector for FakeBackend {
    fn post(&self, _: u64, _: PostedFingerprint) -> Result<Option<PostedFingerprint>> {
        Ok(None)
    }

    fn backend(&self, _: &[usize], _: Device) -> Arc<dyn Backend> {
        Arc::new(*self)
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
        self.enter()
    }

    fn all_gather(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], out: &Tensor) -> Result<()> {
        self.fill_with_zeros(out)
    }

    fn reduce_scatter(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: Reduce, out: &Tensor) -> Result<()> {
        self.fill_with_zeros(out)
    }

    fn all_to_all(&self, _: &CollectiveCall, _: &Tensor, _: &[usize], _: &[usize], out: &Tensor) -> Result<()> {
        self.fill_with_zeros(out)
    }

    fn broadcast(&self, _: &CollectiveCall, _: &Tensor, _: usize) -> Result<()> {
        self.enter()
    }

    fn barrier(&self, _: &CollectiveCall) -> Result<()> {
        self.enter()
    }

    fn send(&self, _: &CollectiveCall, _: Channel, _: &[u8], _: &Tensor) -> Result<()> {
        self.enter()
    }

    fn receive(&self, call: &CollectiveCall, _: Channel, out: &Tensor) -> Result<Envelope> {
        self.fill_with_zeros(out)?;
        Ok(Envelope { digest: call.digest(), report: Vec::new() })
    }
}
