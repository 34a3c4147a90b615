//! The prices that turn counted work and collectives into time.
//!
//! They come from a table and never from a timing, so the same job always gets the same plan. The CPU's are fitted on an
//! AMD Zen 5 to the models of `benches/planning.rs`, at other sizes than it runs. The GPU's are those of an H100's data sheet, less
//! the usual losses, and have not been measured.

use std::ops::{Add, Mul, Sub};

use tch::Device;

use crate::ffi::Work;
use crate::{Collective, CollectiveKind, World};

/// What a rank does in a second.
#[derive(Clone, Copy)]
struct Rates {
    multiplications: f64,
    narrow_multiplications: f64,
    bytes: f64,
    calls: f64,
    /// Seconds that a convolution's kernel takes to set up, whatever its size.
    set_up: f64,
}

const CPU_THREAD: Rates =
    Rates { multiplications: 9e10, narrow_multiplications: 1.6e11, bytes: 1.7e10, calls: 6e5, set_up: 7e-5 };
const GPU: Rates =
    Rates { multiplications: 2e13, narrow_multiplications: 3e14, bytes: 2.5e12, calls: 2.5e5, set_up: 0.0 };
/// Memory's bandwidth stops growing at about this many threads of a rank.
const THREADS_THAT_FILL_MEMORY: f64 = 4.0;
/// Recomputation records each call and finds it again in backward, which makes dispatch take this many times as long.
pub(super) const RECORDING: f64 = 1.45;

#[derive(Clone, Copy)]
struct Link {
    bytes_per_second: f64,
    /// The seconds that each collective takes besides, with the wait for the slower rank.
    latency: f64,
}

const SHARED_MEMORY: Link = Link { bytes_per_second: 1e10, latency: 4e-5 };
const GLOO_WITHIN_A_HOST: Link = Link { bytes_per_second: 1e9, latency: 1e-3 };
const GLOO_BETWEEN_HOSTS: Link = Link { bytes_per_second: 5e8, latency: 1e-3 };
const NCCL_WITHIN_A_HOST: Link = Link { bytes_per_second: 2e11, latency: 2e-5 };
const NCCL_BETWEEN_HOSTS: Link = Link { bytes_per_second: 2.5e10, latency: 5e-5 };
const GPUS_PER_HOST: usize = 8;
/// The bytes a second between a GPU and its host's pageable memory.
pub(super) const GPU_TO_HOST: f64 = 1e10;

/// The devices of a job's ranks, and the links between them.
#[derive(Clone, Copy)]
pub(super) struct Hardware {
    pub is_gpu: bool,
    rates: Rates,
    ranks_per_host: usize,
    within_a_host: Link,
    between_hosts: Link,
}

/// Seconds, by what they are spent on. [`Hardware::seconds`] says which run side by side.
#[derive(Clone, Copy, Default, Debug)]
pub(super) struct Cost {
    pub dispatch: f64,
    pub kernels: f64,
    /// The collectives that FSDP starts ahead of their use.
    pub prefetches: f64,
    /// All other collectives.
    pub waits: f64,
}

impl Hardware {
    pub(super) fn of(world: &World) -> Self {
        let (settings, threads) = (world.settings(), tch::get_num_threads() as usize);
        let own = if world.device().is_cuda() { Self::gpus() } else { Self::cpus(threads) };
        let (within_a_host, between_hosts) = match (settings.uses_nccl(), settings.force_c10d) {
            (true, _) => (NCCL_WITHIN_A_HOST, NCCL_BETWEEN_HOSTS),
            (false, true) => (GLOO_WITHIN_A_HOST, GLOO_BETWEEN_HOSTS),
            (false, false) => (SHARED_MEMORY, GLOO_BETWEEN_HOSTS),
        };
        Self { ranks_per_host: world.local_size(), within_a_host, between_hosts, ..own }
    }

    /// For a job that is not running: hosts of eight GPUs, or ranks that share this thread's share of the host.
    pub(super) fn assumed(device: Device, ranks: usize) -> Self {
        if device == Device::Cpu { Self::cpus(tch::get_num_threads() as usize / ranks) } else { Self::gpus() }
    }

    /// The CPU on which a GPU's rank runs an offloaded update, which is bound by memory.
    pub(super) fn host() -> Self {
        Self::cpus(THREADS_THAT_FILL_MEMORY as usize)
    }

    fn cpus(threads: usize) -> Self {
        let (threads, one) = (threads.max(1) as f64, CPU_THREAD);
        let rates = Rates {
            multiplications: one.multiplications * threads,
            narrow_multiplications: one.narrow_multiplications * threads,
            bytes: one.bytes * threads.min(THREADS_THAT_FILL_MEMORY),
            ..one
        };
        let (within_a_host, between_hosts) = (SHARED_MEMORY, GLOO_BETWEEN_HOSTS);
        Self { is_gpu: false, rates, ranks_per_host: usize::MAX, within_a_host, between_hosts }
    }

    fn gpus() -> Self {
        let (within_a_host, between_hosts) = (NCCL_WITHIN_A_HOST, NCCL_BETWEEN_HOSTS);
        Self { is_gpu: true, rates: GPU, ranks_per_host: GPUS_PER_HOST, within_a_host, between_hosts }
    }

    /// A GPU runs its kernels and FSDP's collectives while the host dispatches. A CPU does one thing at a time.
    pub(super) fn seconds(&self, Cost { dispatch, kernels, prefetches, waits }: Cost) -> f64 {
        waits + if self.is_gpu { dispatch.max(kernels).max(prefetches) } else { dispatch + kernels + prefetches }
    }

    pub(super) fn cost_of(&self, work: Work) -> Cost {
        let Work { calls, bytes, multiplications, narrow_multiplications, convolutions } = work;
        let kernels = (multiplications - narrow_multiplications) / self.rates.multiplications
            + narrow_multiplications / self.rates.narrow_multiplications
            + bytes / self.rates.bytes
            + convolutions * self.rates.set_up;
        Cost { dispatch: calls / self.rates.calls, kernels, ..Cost::default() }
    }

    /// The seconds of a simulated rank's collective, on a mesh with these axes.
    pub(super) fn seconds_of(&self, collective: &Collective, axes: &[(&str, usize)]) -> f64 {
        let ranks_from = |axis: usize| axes[axis..].iter().map(|&(_, size)| size).product();
        let (members, span) = match axes.iter().position(|&(name, _)| name == collective.axis) {
            Some(axis) => (axes[axis].1, ranks_from(axis)),
            None => (ranks_from(0), ranks_from(0)),
        };
        self.collective(collective.kind, collective.bytes as f64, members, span)
    }

    /// The seconds of a collective among `members` ranks, which lie within `span` consecutive ones.
    pub(super) fn collective(&self, kind: CollectiveKind, bytes: f64, members: usize, span: usize) -> f64 {
        use CollectiveKind::{AllGather, AllReduce, AllToAll, Barrier, Broadcast, Receive, ReduceScatter, Send};
        if members == 1 {
            return 0.0;
        }
        let is_within_a_host = self.ranks_per_host == usize::MAX || self.ranks_per_host.is_multiple_of(span);
        let link = if is_within_a_host { self.within_a_host } else { self.between_hosts };
        let others = 1.0 - 1.0 / members as f64;
        let moved = match kind {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | AllToAll => others,
            Broadcast | Barrier => 1.0,
            // The two ends share the time.
            Send | Receive => 0.5,
        };
        link.latency + moved * bytes / link.bytes_per_second
    }
}

impl Cost {
    fn zip(self, other: Self, f: impl Fn(f64, f64) -> f64) -> Self {
        let (dispatch, kernels) = (f(self.dispatch, other.dispatch), f(self.kernels, other.kernels));
        Self { dispatch, kernels, prefetches: f(self.prefetches, other.prefetches), waits: f(self.waits, other.waits) }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.zip(self, |part, _| part * factor)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}
