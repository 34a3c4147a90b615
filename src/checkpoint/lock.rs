//! The lock on a folder, which keeps two jobs from getting in each other's way.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::error::{At, problem};
use super::ranks::Ranks;
use crate::Result;
use crate::comm::Stopwatch;

const PAUSE: Duration = Duration::from_millis(20);

/// Holds the folder while it lives, on file systems that have locks.
pub(super) struct Lock {
    _folder: File,
}

impl Lock {
    /// Keeps other jobs from writing. Every rank gets a lock.
    pub fn to_read(ranks: &Ranks, folder: &Path) -> Result<Option<Self>> {
        Self::take(ranks, folder, Some(ranks.agree(folder, File::open(folder).at(folder))?), File::try_lock_shared)
    }

    /// Makes the folder, and keeps other jobs from reading and writing. Rank 0 gets the lock.
    pub fn to_write(ranks: &Ranks, folder: &Path) -> Result<Option<Self>> {
        let open = || fs::create_dir_all(folder).and_then(|()| File::open(folder)).at(folder);
        Self::take(ranks, folder, ranks.on_first(folder, open)?, File::try_lock)
    }

    /// The ranks wait together, so that none takes another for stalled.
    fn take(
        ranks: &Ranks,
        folder: &Path,
        handle: Option<File>,
        try_lock: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<Option<Self>> {
        let (timeout, began) = (ranks.timeout()?, Stopwatch::start());
        loop {
            let is_taken = handle.as_ref().is_some_and(|it| matches!(try_lock(it), Err(TryLockError::WouldBlock)));
            if !ranks.exchange(is_taken)?.contains(&true) {
                return Ok(handle.map(|handle| Self { _folder: handle }));
            }
            if ranks.exchange(began.elapsed() >= timeout)?.contains(&true) {
                let remedy = "resume or end the job that is saving or loading it";
                return Err(problem(folder, format!("is still locked after {timeout:?}; {remedy}")));
            }
            thread::sleep(PAUSE);
        }
    }
}
