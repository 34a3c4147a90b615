//! Makes tch's own writers replace a file atomically, or not at all.
//!
//! They empty the file first and read the tensors afterwards. So a tensor that cannot be read, as a sharded one, would cost
//! the old file, and ranks that save to one path would write through each other. The shim intercepts them:
//!
//! - libtorch writes `.ot` files and TorchScript modules. The shim replaces its two functions that take a path.
//! - tch writes safetensors, npy and npz through Rust's `File`, and `write_npy` calls nothing before `File::create`. So the
//!   shim also replaces the program's `open64`, `write` and `close`. Creating such a file opens a temporary one. Closing
//!   renames that over the path, unless a write has failed or tch has given up.
//!
//! The second kind cannot be told from the program's own `File::create` of such a file, which it may use while it is open. So
//! a thread's open files are committed when it does what tch's writers never do: it opens the path again, renames a file,
//! enters a barrier, or ends its rank or the process.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::{Mutex, MutexGuard};

use super::errors::{answer, check};
use super::sys::Outcome;
use crate::Error;
use crate::files::{Replacement, is_abandoned, is_at, is_tensor_file};

/// The flags of `File::create`.
const CREATE: c_int = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC | libc::O_CLOEXEC;

type Write = unsafe extern "C" fn(state: *const c_void, path: *const c_char) -> bool;

#[repr(C)]
struct Writers {
    open: unsafe extern "C" fn(*const c_char, c_int, &mut c_int) -> bool,
    close: extern "C" fn(c_int, &mut c_int) -> bool,
    write_failed: extern "C" fn(c_int),
    before_rename: extern "C" fn(),
    replace: unsafe extern "C" fn(*const c_char, *const c_void, Write) -> Outcome,
}

/// The shim finds this table by name. The table must work before any call of this crate's, since ranks may save before `launch` too.
#[unsafe(export_name = "dtensor_writers")]
static WRITERS: Writers = Writers { open, close, write_failed, before_rename: commit_open_files, replace };

/// A tensor file that is being written.
struct OpenFile {
    fd: c_int,
    thread: libc::pthread_t,
    target: PathBuf,
    /// `None` if the path had no file to keep, so that the new file is already at the path.
    replacement: Option<Replacement>,
    has_failed: bool,
}

static OPEN_FILES: Mutex<Vec<OpenFile>> = Mutex::new(Vec::new());
/// This process's id while it has open files, and 0 otherwise. A forked child closes files too, and must not take the lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Moves the tensor files that this thread has open into place. Later writes go to their paths.
pub(crate) extern "C" fn commit_open_files() {
    for file in take(OpenFile::is_own) {
        file.commit();
    }
}

/// Locks the list of open files. `None` if this process has no open file.
fn open_files() -> Option<MutexGuard<'static, Vec<OpenFile>>> {
    let owner = OWNER.load(SeqCst);
    (owner != 0 && owner == std::process::id()).then(|| OPEN_FILES.lock())
}

/// Removes the chosen files from the list.
fn take(is_chosen: impl Fn(&OpenFile) -> bool) -> Vec<OpenFile> {
    let Some(mut files) = open_files() else { return Vec::new() };
    let taken = files.extract_if(.., |file| is_chosen(file)).collect();
    if files.is_empty() {
        OWNER.store(0, SeqCst);
    }
    taken
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call takes no arguments.
    unsafe { libc::pthread_self() }
}

impl OpenFile {
    /// Returns the descriptor, or `None` if the path is no regular file.
    fn create(path: &Path) -> io::Result<Option<c_int>> {
        let Some((replacement, file)) = Replacement::begin(path)? else { return Ok(None) };
        let (fd, target) = (file.into_raw_fd(), replacement.target().to_owned());
        let replacement = replacement.commit_if_new().err();
        static AT_EXIT: Once = Once::new();
        // SAFETY: the function lives as long as the process, and does not unwind.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(commit_open_files) });
        let mut files = OPEN_FILES.lock();
        files.push(Self { fd, thread: this_thread(), target, replacement, has_failed: false });
        OWNER.store(std::process::id(), SeqCst);
        Ok(Some(fd))
    }

    fn is_own(&self) -> bool {
        self.thread == this_thread()
    }

    fn commit(self) {
        let Some(replacement) = self.replacement.filter(|_| !self.has_failed) else { return };
        let temporary = replacement.temporary().to_owned();
        if let Err(error) = replacement.commit() {
            print_error(format_args!("cannot move {} to {}: {error}", temporary.display(), self.target.display()));
        }
    }
}

/// Rust's `File` ignores what `close` returns, so an error can only be printed. `eprintln!` would panic if stderr is a closed
/// pipe or on the full disk too, and a panic in these callbacks aborts.
fn print_error(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "error: {message}");
}

/// # Safety
/// `path` must be a C string that outlives the result.
unsafe fn as_path<'a>(path: *const c_char) -> &'a Path {
    // SAFETY: the caller's promise.
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
}

unsafe extern "C" fn open(path: *const c_char, flags: c_int, result: &mut c_int) -> bool {
    // SAFETY: the shim passes the C string that `open64` was given.
    let path = unsafe { as_path(path) };
    let is_opened_again = |file: &OpenFile| {
        fs::canonicalize(&file.target).is_ok_and(|target| fs::canonicalize(path).is_ok_and(|path| path == target))
    };
    for file in take(|file| file.is_own() && is_opened_again(file)) {
        file.commit();
    }
    if flags != CREATE || !is_tensor_file(path) {
        return false;
    }
    *result = match OpenFile::create(path) {
        Ok(Some(fd)) => fd,
        Ok(None) => return false,
        Err(error) => {
            // SAFETY: the C library gives each thread a place for its error number.
            unsafe { *libc::__errno_location() = error.raw_os_error().unwrap_or(libc::ENOENT) };
            -1
        }
    };
    true
}

extern "C" fn write_failed(fd: c_int) {
    for file in open_files().iter_mut().flat_map(|files| files.iter_mut()) {
        file.has_failed |= file.fd == fd;
    }
}

extern "C" fn close(fd: c_int, result: &mut c_int) -> bool {
    let Some(mut file) = take(|file| file.fd == fd).pop() else { return false };
    // SAFETY: the descriptor is open until the call below, and this value does not close it.
    let written = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
    file.has_failed |= is_abandoned(&written).unwrap_or(false);
    // Another rank may have replaced a new file with a complete one.
    if file.has_failed && is_at(&written, &file.target) {
        let _ = fs::remove_file(&file.target);
    }
    // SAFETY: the descriptor's owner is closing it. It is off the list, so this call reaches the C library.
    *result = unsafe { libc::close(fd) };
    if *result == 0 {
        file.commit();
    } else {
        // NFS reports a full disk only now.
        print_error(format_args!("cannot write {}: {}", file.target.display(), io::Error::last_os_error()));
    }
    true
}

/// Has libtorch `write` an archive beside `path`, and renames that into place.
unsafe extern "C" fn replace(path: *const c_char, state: *const c_void, write: Write) -> Outcome {
    answer(|| {
        // SAFETY: the shim passes a C string.
        let path = unsafe { as_path(path) };
        let named = |error: io::Error| Error::File { path: path.into(), problem: error.to_string() };
        let replacement = Replacement::begin(path).map_err(named)?.map(|(replacement, _)| replacement);
        let written = replacement.as_ref().map_or(path, Replacement::temporary);
        let written = CString::new(written.as_os_str().as_bytes()).map_err(|error| named(error.into()))?;
        // SAFETY: the shim passes a function with its state, and the C string outlives the call.
        check(unsafe { write(state, written.as_ptr()) })?;
        replacement.map_or(Ok(()), Replacement::commit).map_err(named)?;
        Ok(Outcome::Done)
    })
}
