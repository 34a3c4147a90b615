//! Makes tch's own writers replace a file atomically, or not at all.
//!
//! They empty the file first and read the tensors afterwards. So a tensor that cannot be read, as a sharded one, would cost
//! the old file, and ranks that save to one path would write through each other. The shim intercepts them:
//!
//! - libtorch writes `.ot` files and TorchScript modules. The shim replaces its two functions that take a path.
//! - tch writes safetensors, npy and npz through Rust's `File`, and `write_npy` calls nothing before `File::create`. So the
//!   shim also replaces the program's `open64`, `write` and `close`. Creating a tensor file opens a temporary file, and
//!   closing renames that over the path.
//!
//! The second kind cannot be told from the program's own `File::create` of such a file. A program may keep its file open
//! while it is read, so [`commit_open_files`] runs where it shows that it is no writer of tch's.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::Mutex;

use super::callers::is_copying_data;
use super::errors::{answer, check};
use super::keys::on_local_tensors;
use super::sys::Outcome;
use crate::Error;
use crate::files::Replacement;

const EXTENSIONS: [&str; 5] = ["safetensors", "npy", "npz", "ot", "pt"];
/// The flags of `File::create`.
const CREATE: c_int = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC | libc::O_CLOEXEC;

type Write = unsafe extern "C" fn(state: *const c_void, path: *const c_char) -> bool;

#[repr(C)]
struct Writers {
    open: unsafe extern "C" fn(*const c_char, c_int, &mut c_int) -> bool,
    close: extern "C" fn(c_int, &mut c_int) -> bool,
    write_failed: extern "C" fn(c_int),
    read_refused: extern "C" fn(),
    op_failed: extern "C" fn(),
    replace: unsafe extern "C" fn(*const c_char, *const c_void, Write) -> Outcome,
}

unsafe extern "C" {
    safe fn dt_install_writers(writers: &'static Writers);
}

/// A tensor file that is being written.
struct OpenFile {
    fd: c_int,
    thread: libc::pthread_t,
    target: PathBuf,
    /// `None` if the path had no file to keep, and shows this one already.
    replacement: Option<Replacement>,
}

static OPEN_FILES: Mutex<Vec<OpenFile>> = Mutex::new(Vec::new());
/// This process's id while it has open files, and 0 otherwise. A forked child closes files too, and must not take the lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// It lasts as long as the process, and may be called again.
pub(crate) fn protect_writers() {
    static INSTALLED: Once = Once::new();
    extern "C" fn at_exit() {
        commit_open_files();
    }
    INSTALLED.call_once(|| {
        dt_install_writers(&Writers { open, close, write_failed, read_refused, op_failed, replace });
        // SAFETY: the function lives as long as the process, and does not unwind.
        unsafe { libc::atexit(at_exit) };
    });
}

/// Moves the tensor files that this thread has open into place. Later writes go to their paths.
pub(crate) fn commit_open_files() {
    take(OpenFile::is_own).into_iter().for_each(OpenFile::commit);
}

/// A tensor's memory has refused to be read. Inside an op that is the op's failure.
extern "C" fn read_refused() {
    if on_local_tensors() {
        return;
    }
    for mut file in take(OpenFile::is_own) {
        // libtorch's archive ends itself in a destructor, where a write that fails would abort the process.
        if is_copying_data() { file.refuse() } else { file.discard() }
    }
}

/// tch's writers call ops too, to make a tensor contiguous and move it to the CPU.
extern "C" fn op_failed() {
    if has_open_files() && is_copying_data() {
        take(OpenFile::is_own).into_iter().for_each(OpenFile::refuse);
    }
}

extern "C" fn write_failed(fd: c_int) {
    take(|file| file.fd == fd && file.replacement.is_some()).into_iter().for_each(OpenFile::refuse);
}

fn has_open_files() -> bool {
    let owner = OWNER.load(SeqCst);
    owner != 0 && owner == std::process::id()
}

/// Removes the chosen files from the list.
fn take(is_chosen: impl Fn(&OpenFile) -> bool) -> Vec<OpenFile> {
    if !has_open_files() {
        return Vec::new();
    }
    let mut files = OPEN_FILES.lock();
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
        let mut files = OPEN_FILES.lock();
        files.push(Self { fd, thread: this_thread(), target, replacement });
        OWNER.store(std::process::id(), SeqCst);
        Ok(Some(fd))
    }

    fn is_own(&self) -> bool {
        self.thread == this_thread()
    }

    /// Rust's `File` ignores what `close` returns, so an error can only be printed.
    fn commit(self) {
        let Some(replacement) = self.replacement else { return };
        let temporary = replacement.temporary().to_owned();
        if let Err(error) = replacement.commit() {
            eprintln!("error: cannot move {} to {}: {error}", temporary.display(), self.target.display());
        }
    }

    /// Leaves the path as it was. Later writes go nowhere.
    fn discard(&mut self) {
        // Another rank may have replaced the new file with a complete one. The link then ends in " (deleted)".
        let is_at_target = fs::read_link(format!("/proc/self/fd/{}", self.fd)).is_ok_and(|path| path.exists());
        if self.replacement.take().is_none() && is_at_target {
            let _ = fs::remove_file(&self.target);
        }
    }

    /// As [`Self::discard`], and later writes fail, so that a program which goes on does not take them for saved.
    fn refuse(mut self) {
        self.discard();
        if let Ok(read_only) = File::open("/dev/null") {
            // SAFETY: both descriptors are open, and the file's owner keeps a valid one under its number.
            unsafe { libc::dup3(read_only.as_raw_fd(), self.fd, libc::O_CLOEXEC) };
        }
    }
}

/// Whether the path has the extension of a tensor file, or holds one under another name.
fn is_tensor_file(path: &Path) -> bool {
    if path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known)) {
        return true;
    }
    let mut start = [0; 10];
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    // npy; a zip archive, as npz and ot are; and safetensors, whose JSON follows its length.
    is_read && matches!(&start, [0x93, b'N', b'U', b'M', b'P', b'Y', ..] | [b'P', b'K', 3, 4, ..] | [.., 0, b'{', b'"'])
}

/// # Safety
/// `path` must be a C string that outlives the result.
unsafe fn as_path<'a>(path: *const c_char) -> &'a Path {
    // SAFETY: the caller vouches for it.
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()))
}

unsafe extern "C" fn open(path: *const c_char, flags: c_int, result: &mut c_int) -> bool {
    // SAFETY: the shim passes the C string that `open64` was given.
    let path = unsafe { as_path(path) };
    if has_open_files()
        && let Ok(opened) = fs::canonicalize(path)
    {
        let is_opened_again = |file: &OpenFile| fs::canonicalize(&file.target).is_ok_and(|target| target == opened);
        take(|file| file.is_own() && is_opened_again(file)).into_iter().for_each(OpenFile::commit);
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

extern "C" fn close(fd: c_int, result: &mut c_int) -> bool {
    let Some(file) = take(|file| file.fd == fd).pop() else { return false };
    // SAFETY: the descriptor's owner is closing it. It is off the list, so this call reaches the C library.
    *result = unsafe { libc::close(fd) };
    if *result == 0 {
        file.commit();
    } else {
        // NFS reports a full disk only now.
        eprintln!("error: cannot write {}: {}", file.target.display(), io::Error::last_os_error());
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
