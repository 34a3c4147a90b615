//! Collectives: shared memory within a machine, c10d between machines.

#[cfg(test)]
mod alone;
mod call;
mod group;
mod network;
mod shared;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tch::{Device, Tensor};

use call::Call;
pub(crate) use call::named;
pub(crate) use group::Group;
pub(crate) use network::{Board, Network, TICK};
pub(crate) use shared::{Anonymous, Endpoint, Segment, State};

use crate::trace::Recorder;
use crate::{Reduce, Result};

/// A way to move data among the members of a group.
///
/// Tensors are contiguous and lie on the back end's device. Counts are in elements and fit the
/// tensors. Reductions get a dtype for which [`Group`] knows that they are defined.
trait Backend: Send + Sync {
    fn device(&self) -> Device;
    /// Whether members that make different calls get an error.
    fn compares_calls(&self) -> bool;
    fn all_reduce(&self, call: &Call, t: &Tensor, op: Reduce) -> Result<()>;
    fn all_gather(&self, call: &Call, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()>;
    fn reduce_scatter(&self, call: &Call, t: &Tensor, counts: &[usize], op: Reduce, out: &Tensor) -> Result<()>;
    fn all_to_all(&self, call: &Call, t: &Tensor, send: &[usize], receive: &[usize], out: &Tensor) -> Result<()>;
    fn broadcast(&self, call: &Call, t: &Tensor, root: usize) -> Result<()>;
    fn barrier(&self, call: &Call) -> Result<()>;
}

/// What the user chose for a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub device: Device,
    pub timeout: Duration,
    pub force_c10d: bool,
    pub check: bool,
}

/// One rank's connections to the others.
pub(crate) struct Links {
    pub rank: usize,
    pub size: usize,
    pub settings: Settings,
    pub recorder: Arc<Recorder>,
    pub host: Arc<Endpoint>,
    /// Present in a joined job, and when ranks have GPUs of their own or c10d is forced.
    pub network: Option<Arc<Network>>,
}

impl Links {
    /// The group of these ranks, of which this rank is one. Making it does not communicate.
    pub(crate) fn group(&self, axis: &str, members: Vec<usize>) -> Group {
        let (network, device) = (self.network.as_ref(), self.settings.device);
        let cpu: Arc<dyn Backend> = match (self.host.backend(&members), network) {
            (Some(shared), _) if network.is_none() || !self.settings.force_c10d => Arc::new(shared),
            #[cfg(test)]
            (None, None) => Arc::new(alone::Alone),
            (_, network) => {
                network.expect("ranks on other machines come with a network").backend(&members, Device::Cpu)
            }
        };
        let gpu = network.filter(|_| device.is_cuda()).map(|network| network.backend(&members, device) as _);
        Group::new(self, axis, members, cpu, gpu)
    }
}
