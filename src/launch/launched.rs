//! What the processes of a launched job share: the store keys that synchronize them, and how each runs its rank.
//!
//! The parent process is rank 0. The other ranks are its children, which run copies of the program. A child lasts from
//! the first job to the end of the program, so it runs each part of the program only once. The calls of `launch` are
//! numbered, and call `n` has these keys:
//!
//! | Key | Set by | Meaning |
//! |---|---|---|
//! | `thread/n` | the parent | The name of the calling thread, since nothing else identifies a thread in a child. |
//! | `arrived/n/rank` | a child | The child has reached the call. |
//! | `job/n` | the parent | The [`Job`], once all children have arrived; `null` if there will be none. |
//! | `returned/n/rank` | a child | The child's rank is done. The value says whether it has been asked to stop. |
//! | `outcome/n` | the parent | The call's result. It is withheld until the next job, so children run nothing after the last. |

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;

use serde::{Deserialize, Serialize};

use super::options::Options;
use super::rank::{self, Scope};
use super::watchdog;
use crate::comm::{Communicator, Endpoint, JobKind, JobStore, Monitor, Segment, Stopwatch, TICK};
use crate::ffi::c10d::Transport;
use crate::trace::Recorder;
use crate::{Result, World};

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    /// The number of the call of `launch` that started this job.
    pub number: usize,
    pub segment: String,
    pub size: usize,
    pub seed: u64,
    pub scope: Scope,
}

pub(super) fn thread_name() -> Option<String> {
    thread::current().name().map(String::from)
}

/// Sleeps between two polls, with backoff: briefly at first, and never so long that a job starts late.
pub(super) fn pause(waiting: Stopwatch) {
    thread::sleep((waiting.elapsed() / 8).min(TICK / 4));
}

impl Job {
    /// Every process calls this after the job, so that all draw the same random numbers until the next job, whatever
    /// their ranks have drawn.
    pub fn reseed(&self) {
        tch::manual_seed(self.seed.wrapping_add(1) as i64);
    }

    /// Runs `f` as this rank, and returns when all ranks have finished or with the first failure.
    pub fn run(
        &self,
        rank: usize,
        options: &Options,
        store: &JobStore,
        segment: Arc<Segment>,
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let size = self.size;
        let settings = options.process_settings(JobKind::Launched, rank, size)?;
        let endpoint = Endpoint::new(segment, (0..size).collect(), rank, settings.timeout);
        let communicator = Communicator {
            rank,
            size,
            settings,
            recorder: Recorder::new(rank),
            endpoint: endpoint.clone(),
            network: None,
        };
        if settings.force_c10d || settings.uses_nccl() {
            let store = store.with_prefix(&format!("c10d/{}", self.number), settings.timeout);
            let monitor = Monitor::new(store, endpoint, rank, size, settings.timeout);
            let gloo = Transport::GlooAddress(Ipv4Addr::LOCALHOST.into());
            return watchdog::run(communicator, monitor, gloo, None, self.seed, self.scope, f);
        }
        // The rank waits for the others inside its function, where it still catches signals. If a signal killed it now,
        // the ranks that are still saving would fail.
        rank::run_process(communicator, size, self.seed, self.scope, |world| {
            f(world.clone())?;
            world.compare_at_return()?;
            endpoint.finish();
            let waiting = Stopwatch::start();
            while !(0..size).all(|other| endpoint.has_finished(other)) {
                endpoint.check()?;
                pause(waiting);
            }
            Ok(())
        })
    }
}
