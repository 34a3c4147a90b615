//! The folder in which the processes of a machine share their files of tokens.
//!
//! A key has two files. Whoever may write to `KEY.tokens` holds `KEY.lock`. Every reader holds a shared lock on
//! `KEY.tokens` itself, which keeps it from being removed. The system drops the locks of a process that is killed.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io};

/// Before a file is written, the others are cut down to this many bytes in all.
const CAPACITY: u64 = 4 << 30;

/// `None` for a user without a home.
pub fn folder() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tch-dtensor/tokens"))
}

/// The right to write a key's file, until this is dropped.
pub struct Entry {
    pub path: PathBuf,
    _lock: File,
}

impl Entry {
    /// Waits for any other writer. The file is empty if the key is new, and stays in the cache while it is open.
    pub fn open(folder: &Path, key: &str) -> io::Result<(Self, File)> {
        // Tokens give the text away, so they are private.
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let open = |path: &Path| File::options().read(true).write(true).create(true).truncate(false).open(path);
        let path = folder.join(key).with_extension("tokens");
        let lock = open(&path.with_extension("lock"))?;
        lock.lock()?;
        let file = open(&path)?;
        file.lock_shared()?;
        Ok((Self { path, _lock: lock }, file))
    }
}

/// Removes the files that were used longest ago, until the others fit.
pub fn make_room(folder: &Path) -> io::Result<()> {
    let describe = |path: PathBuf| -> Option<(SystemTime, u64, PathBuf)> {
        let metadata = path.metadata().ok().filter(|_| path.extension().is_some_and(|it| it == "tokens"))?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.filter_map(|entry| describe(entry.ok()?.path())).collect();
    files.sort();
    let mut total: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
    for (_, bytes, path) in files {
        if total > CAPACITY && remove_if_unused(&path) {
            total -= bytes;
        }
    }
    Ok(())
}

/// Whether the file was removed.
pub fn remove_if_unused(path: &Path) -> bool {
    let remove = || {
        let file = File::options().write(true).open(path)?;
        file.try_lock()?;
        fs::remove_file(path)?;
        fs::remove_file(path.with_extension("lock")).or(io::Result::Ok(()))
    };
    remove().is_ok()
}
