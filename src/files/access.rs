//! Gives a new file the permissions of the one that it replaces.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use xattr::FileExt;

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
pub(super) fn first_mode(old: &Path) -> u32 {
    if old.exists() { 0o600 } else { 0o666 }
}

/// Gives `new` the owner, group, mode and ACL of `old`, if that exists. A step that the file system refuses is left out, and
/// never opens `new` to users whom `old` shuts out.
pub(crate) fn copy_access(old: &Path, new: &File) {
    let Ok(metadata) = fs::metadata(old) else { return };
    let _ = fchown(new, Some(metadata.uid()), None);
    // The new file may have inherited the folder's default ACL.
    let _ = new.remove_xattr(ACL);
    let has_group = fchown(new, None, Some(metadata.gid())).is_ok();
    let is_copied = match xattr::get_deref(old, ACL) {
        Ok(Some(acl)) => has_group && new.set_xattr(ACL, &acl).is_ok(),
        _ => has_group,
    };
    let mode = if is_copied { metadata.mode() } else { metadata.mode() & !GROUP_BITS };
    // A new folder is still to be filled, so its owner keeps full access.
    let _ = new.set_permissions(Permissions::from_mode(if metadata.is_dir() { mode | 0o700 } else { mode }));
}
