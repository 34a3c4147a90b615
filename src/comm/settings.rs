//! A job's settings, with the environment and the defaults applied.

use std::time::Duration;

use tch::Device;

/// What the user chose for a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub device: Device,
    /// Whether a GPU may serve several ranks, whose tensors then travel through the host.
    pub share_gpu: bool,
    pub timeout: Duration,
    pub force_c10d: bool,
    pub check: bool,
    /// Whether ranks compare their fingerprints.
    pub compare: bool,
    /// Whether c10d moves fully sharded variables and their gradients while the rank computes.
    pub overlap: bool,
    pub kind: JobKind,
}

/// How a job's ranks were started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobKind {
    /// They are threads of one process.
    Simulated,
    /// Rank 0 started the others.
    Launched,
    /// Another program started them, as torchrun does.
    Joined,
}

impl Settings {
    /// Whether a rank that is a process needs NCCL.
    pub(crate) fn uses_nccl(self) -> bool {
        self.device.is_cuda() && !self.share_gpu
    }

    /// Whether the members of a c10d group compare their calls. On shared memory they always do.
    pub(super) fn compares_calls(self) -> bool {
        self.compare || self.check
    }
}
