//! Replaces a file atomically.

use std::env;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::access::{copy_access, first_mode};

const READ_ONLY: [ErrorKind; 2] = [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];

/// A temporary file beside a target, which `commit` renames over the target. Dropping it leaves the target as it was.
pub(crate) struct Replacement {
    temporary: TempPath,
    target: PathBuf,
}

impl Replacement {
    /// Fails as creating the file at `path` would. `None` if a rename cannot replace what is at `path`, such as a pipe.
    pub(crate) fn begin(path: &Path) -> io::Result<Option<(Self, File)>> {
        // A file with no name is reached through /proc.
        if fs::metadata(path).is_ok_and(|old| !old.is_file() || path.is_symlink() && path.canonicalize().is_err()) {
            return Ok(None);
        }
        // A rename would ignore that the file is read-only.
        if let Err(error) = File::options().write(true).open(path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
        let mut target = std::path::absolute(path)?;
        while let Ok(linked) = fs::read_link(&target) {
            target.pop();
            target.push(linked);
        }
        let folder = target.parent().ok_or(ErrorKind::NotFound)?;
        let mut names = tempfile::Builder::new();
        names.prefix(".tch-dtensor-").suffix(".partial");
        let create =
            |path: &Path| File::options().read(true).write(true).create_new(true).mode(first_mode(&target)).open(path);
        let temporary = match names.make_in(folder, create) {
            // The folder takes no new file, so `commit` will copy.
            Err(error) if target.exists() && READ_ONLY.contains(&error.kind()) => {
                names.make_in(env::temp_dir(), create)
            }
            temporary => temporary,
        };
        let (file, temporary) = temporary?.into_parts();
        copy_access(&target, &file);
        Ok(Some((Self { temporary, target }, file)))
    }

    pub(crate) fn temporary(&self) -> &Path {
        &self.temporary
    }

    /// The file that is replaced, with symbolic links followed.
    pub(crate) fn target(&self) -> &Path {
        &self.target
    }

    /// Commits at once if there is no file to replace. Otherwise the replacement comes back.
    pub(crate) fn commit_if_new(self) -> Result<(), Self> {
        let Self { temporary, target } = self;
        temporary.persist_noclobber(&target).map_err(|error| Self { temporary: error.path, target })
    }

    /// Moves the temporary file over the target. After an error the temporary file stays.
    pub(crate) fn commit(self) -> io::Result<()> {
        let Err(refused) = self.temporary.persist(&self.target) else { return Ok(()) };
        // A file that is mounted into a container cannot be renamed over, and neither can another user's in /tmp.
        let temporary = refused.path.keep()?;
        let mut target = File::options().write(true).open(&self.target)?;
        let length = io::copy(&mut File::open(&temporary)?, &mut target)?;
        target.set_len(length)?;
        fs::remove_file(temporary)
    }
}

/// Whether `path` still names this open file.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    // Opening the path again makes NFS ask the server.
    let named = File::open(path).and_then(|named| named.metadata());
    file.metadata().is_ok_and(|own| named.is_ok_and(|named| (own.dev(), own.ino()) == (named.dev(), named.ino())))
}
