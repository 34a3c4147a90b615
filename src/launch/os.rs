//! The system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Has the kernel kill the command's process when the thread that starts it ends, however it ends.
pub(super) fn die_with_parent(command: &mut Command) {
    let parent = std::process::id();
    let arm = move || {
        // SAFETY: the call takes no pointers.
        let armed = unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } == 0;
        // The parent may have died before the signal was armed.
        if armed && std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
    };
    // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arm) };
}

/// Limits the threads of the ops that this thread runs. `tch::set_num_threads` would also limit all later threads.
pub(crate) fn limit_this_thread(threads: i32) {
    // libtorch applies its default count on a thread's first use. Trigger that now, so that it does not undo the limit.
    tch::get_num_threads();
    for name in [c"omp_set_num_threads", c"MKL_Set_Num_Threads_Local"] {
        // SAFETY: the name is a C string, and both functions take one int. MKL's result may be ignored.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            if let Some(set) = std::mem::transmute::<*mut c_void, Option<extern "C" fn(c_int)>>(address) {
                set(threads);
            }
        }
    }
}

/// A dead process stays in `/proc` as a zombie until its parent reaps it, so this reads its state.
pub(super) fn is_alive(pid: u32) -> bool {
    match std::fs::read_to_string(format!("/proc/{pid}/stat")) {
        Ok(stat) => !stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['Z', 'X'])),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

/// The list of the cores on which a process may run.
pub(super) fn cores_of(pid: u32) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).map(String::from)
}

/// Exits without running libtorch's destructors, which would free state that other threads still compute with.
pub(super) fn exit_now(status: i32) -> ! {
    // SAFETY: the call takes no pointers and does not return.
    unsafe { libc::_exit(status) }
}

/// Has the program's exit call `function` with its status.
pub(super) fn at_exit(function: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the function lives as long as the process, and a panic in it aborts.
    unsafe { on_exit(function, std::ptr::null_mut()) };
}

/// Flushes what libtorch has printed into the C library's buffers.
pub(super) fn flush_c_streams() {
    // SAFETY: a null stream means all of them.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Makes the program's exit an [`exit_now`], with the status that it gives.
pub(super) fn skip_destructors_at_exit() {
    extern "C" fn leave(status: c_int, _: *mut c_void) {
        crate::ffi::commit_open_files();
        flush_c_streams();
        exit_now(status);
    }
    at_exit(leave);
}

/// The UUID of this process's GPU with this index, if CUDA's driver gives one. libtorch must have counted the GPUs.
pub(super) fn gpu_uuid(index: usize) -> Option<[u8; 16]> {
    type GetUuid = unsafe extern "C" fn(&mut [u8; 16], c_int) -> c_int;
    let mut uuid = [0; 16];
    // SAFETY: the names are C strings, and the driver declares the function so. Without the library the handle is null, which
    // stands for the libraries that are loaded.
    unsafe {
        let address =
            libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY), c"cuDeviceGetUuid_v2".as_ptr());
        let get = std::mem::transmute::<*mut c_void, Option<GetUuid>>(address)?;
        (get(&mut uuid, index as c_int) == 0).then_some(uuid)
    }
}
