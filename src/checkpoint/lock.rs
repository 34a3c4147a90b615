//! The lock on a folder, which keeps a job from writing there while another reads or writes.
//!
//! It has two parts. The folder's own lock needs no right to write, but holds only within a host, even on NFS. The lock of a
//! file in it holds between hosts. The last job to unlock removes that file, and the system drops the locks of a killed process.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::{Duration, SystemTime};

use super::error::{At, problem};
use super::ranks::Ranks;
use crate::Result;
use crate::comm::Stopwatch;
use crate::files::is_at;

const FILE: &str = "dtensor.lock";
const PAUSE: Duration = Duration::from_millis(20);
/// On a file system without locks, the lock's owner renews the file's date, and a file that is older than this is a killed job's.
const LEASE: Duration = Duration::from_secs(120);

type TryLock = fn(&File) -> Result<(), TryLockError>;

/// Keeps the folder locked until it is dropped.
pub(super) struct Lock {
    /// This field is dropped first, so a job on this host never finds the file half removed.
    _file: Option<LockFile>,
    _folder: Option<File>,
}

impl Lock {
    /// Keeps other jobs from writing. Every rank gets a lock.
    pub fn to_read(ranks: &Ranks, folder: &Path) -> Result<Option<Self>> {
        Self::wait(ranks, folder, true, || {
            let Ok(handle) = lock_folder(folder, File::try_lock_shared) else { return Ok(None) };
            Ok(match LockFile::try_take(folder, File::try_lock_shared, false) {
                Ok(file) => file.map(|file| Self { _file: Some(file), _folder: handle }),
                // A reader may have to go without the file. It notices when weights are replaced, so nothing is lost.
                Err(_) => Some(Self { _file: None, _folder: handle }),
            })
        })
    }

    /// Makes the folder, and keeps other jobs from reading and writing. Rank 0 gets the lock.
    pub fn to_write(ranks: &Ranks, folder: &Path) -> Result<Option<Self>> {
        Self::wait(ranks, folder, ranks.rank() == 0, || {
            fs::create_dir_all(folder).at(folder)?;
            let Ok(handle) = lock_folder(folder, File::try_lock) else { return Ok(None) };
            let file = LockFile::try_take(folder, File::try_lock, true).at(folder)?;
            Ok(file.map(|file| Self { _file: Some(file), _folder: handle }))
        })
    }

    /// The ranks wait together, so that no rank reports another as stalled. `try_take` gives `None` while another job has the lock.
    fn wait(
        ranks: &Ranks,
        folder: &Path,
        takes_part: bool,
        try_take: impl Fn() -> Result<Option<Self>>,
    ) -> Result<Option<Self>> {
        let (timeout, began) = (ranks.timeout()?, Stopwatch::start());
        loop {
            // Each round starts afresh: ranks that kept their locks meanwhile could block a writer that blocks the others.
            let lock = ranks.agree(folder, if takes_part { try_take() } else { Ok(None) })?;
            if !ranks.exchange(takes_part && lock.is_none())?.contains(&true) {
                return Ok(lock);
            }
            drop(lock);
            if ranks.exchange(began.elapsed() >= timeout)?.contains(&true) {
                let remedy = "resume or end the job that is saving or loading it";
                return Err(problem(folder, format!("is still locked after {timeout:?}; {remedy}")));
            }
            thread::sleep(PAUSE);
        }
    }
}

/// Another job has the lock.
struct Taken;

/// `None` if the folder cannot be opened or locked at all.
fn lock_folder(folder: &Path, try_lock: TryLock) -> Result<Option<File>, Taken> {
    let Ok(handle) = File::open(folder) else { return Ok(None) };
    match try_lock(&handle) {
        Ok(()) => Ok(Some(handle)),
        Err(TryLockError::WouldBlock) => Err(Taken),
        Err(TryLockError::Error(_)) => Ok(None),
    }
}

struct LockFile {
    path: PathBuf,
    file: File,
    /// Dropping it ends the thread that renews the lease.
    _renewal: Option<mpsc::Sender<()>>,
}

impl LockFile {
    /// `None` while another job has the lock.
    fn try_take(folder: &Path, try_lock: TryLock, is_writer: bool) -> io::Result<Option<Self>> {
        let path = folder.join(FILE);
        // NFS locks only a file that is open for writing.
        let open = |create| File::options().read(true).write(true).create_new(create).open(&path);
        let (file, is_new) = match open(true) {
            Ok(file) => (file, true),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) => match open(false) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                file => (file?, false),
            },
        };
        if is_new {
            // The next job may be another user's.
            let _ = file.set_permissions(Permissions::from_mode(0o666));
        }
        let mut _renewal = None;
        let is_held = match try_lock(&file) {
            // The previous owner may have removed the file since it was opened.
            Ok(()) => is_at(&file, &path),
            Err(TryLockError::WouldBlock) => false,
            // On a file system without locks, having made the file is the lock. Readers cannot share that.
            Err(TryLockError::Error(_)) if is_writer => {
                if is_new {
                    _renewal = Some(renew_lease(file.try_clone()?));
                } else if file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > LEASE) && is_at(&file, &path) {
                    let _ = fs::remove_file(&path);
                }
                is_new
            }
            Err(TryLockError::Error(error)) => {
                if is_new {
                    fs::remove_file(&path)?;
                }
                return Err(error);
            }
        };
        Ok(is_held.then(|| Self { path, file, _renewal }))
    }
}

fn renew_lease(file: File) -> mpsc::Sender<()> {
    let (renewal, dropped) = mpsc::channel();
    thread::spawn(move || {
        while dropped.recv_timeout(LEASE / 10) == Err(Timeout) {
            let _ = file.set_modified(SystemTime::now());
        }
    });
    renewal
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = self.file.unlock();
        let has_other_owners = matches!(self.file.try_lock(), Err(TryLockError::WouldBlock));
        if !has_other_owners && is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[test]
fn on_a_file_system_without_locks_the_file_itself_keeps_others_out() -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    let unsupported: TryLock = |_| Err(TryLockError::Error(ErrorKind::Unsupported.into()));
    let take = |is_writer| LockFile::try_take(folder.path(), unsupported, is_writer);
    let first = take(true)?;
    assert!(first.is_some() && take(false).is_err() && take(true)?.is_none());
    drop(first);
    assert!(take(false).is_err() && take(true)?.is_some());
    File::create(folder.path().join(FILE))?.set_modified(SystemTime::now() - 2 * LEASE)?;
    assert!(take(true)?.is_none() && take(true)?.is_some(), "a killed job's file is removed");
    Ok(())
}
