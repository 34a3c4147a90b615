//! A save that threads complete while training goes on.
//!
//! Those threads cannot use collectives, which belong to the training threads, so they signal through files. Each rank
//! leaves `rank-<n>.pending` there while it writes, and turns that into its receipt. Rank 0 commits when none is pending.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::disk::{read_json, write_json};
use super::draft::{Draft, Piece, Receipt, ShardFile, write_pieces};
use super::error::{At, problem};
use super::index::shard_file;
use super::ranks::Ranks;
use crate::Result;
use crate::comm::Stopwatch;

const PENDING: &str = "pending";
const RECEIPT: &str = "receipt";
const PAUSE: Duration = Duration::from_millis(10);

/// A save under way, from [`Save::start`](super::Save::start).
///
/// Dropping it waits for the disk too, and panics if the save has failed.
#[must_use = "dropping it waits for the disk; keep it, and call `finish` later"]
pub struct Saving {
    ranks: Ranks,
    folder: PathBuf,
    thread: Option<JoinHandle<Outcome>>,
}

struct Outcome {
    written: Result<()>,
    /// A failed commit may be only the consequence of another rank's failed write, so `written` is reported first.
    committed: Result<()>,
}

impl Saving {
    pub(super) fn start(
        ranks: Ranks,
        folder: &Path,
        file: ShardFile,
        pieces: Vec<Piece>,
        draft: Option<Draft>,
    ) -> Result<Self> {
        let (pending, timeout) =
            ranks.agree(folder, Pending::beside(&file.path).and_then(|it| Ok((it, ranks.timeout()?))))?;
        let (size, own_folder) = (ranks.size(), folder.to_owned());
        let complete = move || {
            let written = write_pieces(&file, pieces).and_then(|receipt| pending.post(&receipt));
            let committed = match draft {
                Some(draft) => commit_when_written(draft, &own_folder, size, timeout),
                None => Ok(()),
            };
            Outcome { written, committed }
        };
        Ok(Self { ranks, folder: folder.into(), thread: Some(thread::spawn(complete)) })
    }

    /// Waits until the checkpoint is on the disk. Every rank calls this, and all get the error if the save has failed.
    pub fn finish(mut self) -> Result<()> {
        let Outcome { written, committed } = self.wait();
        self.ranks.agree(&self.folder, written)?;
        self.ranks.agree(&self.folder, committed)
    }

    fn wait(&mut self) -> Outcome {
        let only = |written| Outcome { written, committed: Ok(()) };
        let Some(thread) = self.thread.take() else { return only(Ok(())) };
        thread.join().unwrap_or_else(|_| only(Err(problem(&self.folder, "the thread that was saving has panicked"))))
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        let Outcome { written, committed } = self.wait();
        if let Err(error) = written.and(committed) {
            assert!(thread::panicking(), "a save in the background has failed: {error}");
        }
    }
}

/// A marker file that says a rank is still writing. The file goes away however the write ends, even on a full disk.
struct Pending(PathBuf);

impl Pending {
    fn beside(file: &Path) -> Result<Self> {
        let path = file.with_extension(PENDING);
        File::create(&path).at(&path).map(|_| Self(path))
    }

    fn post(self, receipt: &Receipt) -> Result<()> {
        write_json(&self.0, &self.0, receipt)?;
        fs::rename(&self.0, self.0.with_extension(RECEIPT)).at(&self.0)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Rank 0's part: waits for the files of all `size` ranks, and commits the checkpoint.
fn commit_when_written(draft: Draft, folder: &Path, size: usize, timeout: Duration) -> Result<()> {
    let files = Vec::from_iter((0..size).map(|rank| shard_file(folder, draft.generation(), rank)));
    if let Err(error) = wait_for_writers(&files, timeout) {
        draft.abandon();
        return Err(error);
    }
    draft.commit(files.iter().map(|file| take_receipt(file)).collect::<Result<_>>()?)
}

fn wait_for_writers(files: &[PathBuf], timeout: Duration) -> Result<()> {
    let began = Stopwatch::start();
    for file in files {
        while file.with_extension(PENDING).exists() {
            if began.elapsed() > timeout {
                return Err(problem(file, format!("was still being written {timeout:?} after rank 0's file")));
            }
            thread::sleep(PAUSE);
        }
    }
    Ok(())
}

/// Takes the receipt for a rank's file out of the folder.
fn take_receipt(file: &Path) -> Result<Receipt> {
    let path = file.with_extension(RECEIPT);
    if !path.exists() {
        return Err(problem(file, "was not written: its rank failed, or sees another folder of this name"));
    }
    let receipt = read_json(&path)?;
    fs::remove_file(&path).at(&path)?;
    Ok(receipt)
}
