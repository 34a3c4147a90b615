//! Replacing a file atomically, and without opening it to more readers.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

const ACL: &str = "system.posix_acl_access";
const GROUP_BITS: u32 = 0o070;

/// Opens a new file for writing, which the same users can access as `old`, if that exists.
pub(crate) fn create_like(path: &Path, old: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).mode(first_mode(old)).open(path)?;
    if file.metadata()?.is_file() {
        copy_access(old, &file);
    }
    Ok(file)
}

/// A file is private until it has the old one's access, since a reader keeps a file that it has once opened.
fn first_mode(old: &Path) -> u32 {
    if old.exists() { 0o600 } else { 0o666 }
}

/// Gives `new` the owner, group, mode and ACL of `old`, if that exists. A step that the file system refuses is left out, and
/// never opens `new` to users whom `old` shuts out.
pub(crate) fn copy_access(old: &Path, new: &File) {
    use xattr::FileExt;

    let Ok(metadata) = fs::metadata(old) else { return };
    let _ = fchown(new, Some(metadata.uid()), None);
    // The folder's default ACL may have given it one.
    let _ = new.remove_xattr(ACL);
    let has_group = fchown(new, None, Some(metadata.gid())).is_ok();
    let is_copied = match xattr::get_deref(old, ACL) {
        Ok(Some(acl)) => has_group && new.set_xattr(ACL, &acl).is_ok(),
        _ => has_group,
    };
    let mode = if is_copied { metadata.mode() } else { metadata.mode() & !GROUP_BITS };
    let _ = new.set_permissions(Permissions::from_mode(mode));
}

/// A temporary file beside a target, which `commit` renames over that. Dropped, it leaves the target as it was.
pub(crate) struct Replacement {
    temporary: TempPath,
    target: PathBuf,
}

impl Replacement {
    /// Fails as creating the file at `path` would. `None` if that is no regular file, such as a pipe.
    pub(crate) fn begin(path: &Path) -> io::Result<Option<(Self, File)>> {
        if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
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
        let create = |path: &Path| File::options().write(true).create_new(true).mode(first_mode(&target)).open(path);
        let (file, temporary) = names.make_in(folder, create)?.into_parts();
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

    /// After an error the temporary file stays.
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
