//! A job's settings, with the environment and the defaults applied.

use std::time::Duration;

use tch::Device;

/// What the user chose for a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub device: Device,
    /// Whether a GPU may serve several ranks, which then communicate through host memory.
    pub share_gpu: bool,
    pub timeout: Duration,
    pub force_c10d: bool,
    pub check: bool,
    /// Whether ranks compare their fingerprints.
    pub compare: bool,
    /// Whether FSDP's all-gathers and reduce-scatters on c10d overlap computation.
    pub overlap: bool,
    pub kind: JobKind,
}

/// How a job's ranks were started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobKind {
    /// The ranks are threads of one process.
    Simulated,
    /// Rank 0 started the others.
    Launched,
    /// Another program, such as torchrun, started the ranks.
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
