//! What the processes of a launched job share: the keys by which they keep in step, and how each runs its rank.
//!
//! The original process is rank 0, and copies of the program are the others. The copies last from the first job to the end of
//! the program, so each runs any part of it once. The calls of `launch` are numbered, and call `n` has these keys:
//!
//! | Key | Set by | Meaning |
//! |---|---|---|
//! | `thread/n` | the original | The name of the calling thread, since nothing else identifies a thread in a copy. |
//! | `arrived/n/rank` | a copy | It has reached the call. |
//! | `job/n` | the original | The [`Job`], once all copies have arrived; `null` if there will be none. |
//! | `returned/n/rank` | a copy | Its part is done. The value says whether it has been asked to stop. |
//! | `outcome/n` | the original | What the call returned. It is withheld until the next job, so copies run nothing after the last. |

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;

use serde::{Deserialize, Serialize};

use super::options::Options;
use super::rank::{self, Scope};
use super::watchdog;
use crate::comm::{Board, Endpoint, JobKind, Links, Monitor, Segment, Stopwatch, TICK};
use crate::ffi::c10d::Transport;
use crate::trace::Recorder;
use crate::{Result, World};

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    /// The number of its call.
    pub number: usize,
    pub segment: String,
    pub size: usize,
    pub seed: u64,
    pub scope: Scope,
}

pub(super) fn thread_name() -> Option<String> {
    thread::current().name().map(String::from)
}

/// Sleeps between two polls of a wait: briefly at first, and never so long that a job starts late.
pub(super) fn pause(waiting: Stopwatch) {
    thread::sleep((waiting.elapsed() / 8).min(TICK / 4));
}

impl Job {
    /// Every process calls it after the job, so that their code draws alike until the next, whatever their ranks have drawn.
    pub fn reseed(&self) {
        tch::manual_seed(self.seed.wrapping_add(1) as i64);
    }

    /// Runs `f` as this rank, and returns when all ranks have finished or with the first failure.
    pub fn run(
        &self,
        rank: usize,
        options: &Options,
        board: &Board,
        segment: Arc<Segment>,
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let (size, settings) = (self.size, options.process_settings(JobKind::Launched, rank, self.size)?);
        let host = Endpoint::new(segment, (0..size).collect(), rank, settings.timeout);
        let links = Links { rank, size, settings, recorder: Recorder::new(rank), host: host.clone(), network: None };
        if settings.force_c10d || settings.uses_nccl() {
            let board = board.within(&format!("c10d/{}", self.number), settings.timeout);
            let monitor = Monitor::new(board, host, rank, size, settings.timeout);
            let gloo = Transport::GlooAddress(Ipv4Addr::LOCALHOST.into());
            return watchdog::run(links, monitor, gloo, None, self.seed, self.scope, f);
        }
        // The rank waits while it still catches signals. To die of one now would fail the ranks that are still saving.
        rank::run_process(links, size, self.seed, self.scope, |world| {
            f(world.clone())?;
            world.compare_at_return()?;
            host.finish();
            let waiting = Stopwatch::start();
            while !(0..size).all(|other| host.has_finished(other)) {
                host.check()?;
                pause(waiting);
            }
            Ok(())
        })
    }
}
