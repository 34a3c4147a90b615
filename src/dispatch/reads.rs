//! Keeps a GPU's values from reaching the host before the ranks' calls that made them have been compared.

use parking_lot::Mutex;

use crate::ffi::devices::is_downloading;
use crate::ffi::{Op, Value};
use crate::{Result, World};

/// The rank whose comparisons a thread waits for if it runs no rank itself, as one that writes a log.
static RANK_OF_PROCESS: Mutex<Option<World>> = Mutex::new(None);

/// Runs `f`, the function of a rank that uses NCCL. `owns_process` says that the process's other threads belong to that rank.
pub(crate) fn guarding_reads<T>(world: &World, owns_process: bool, f: impl FnOnce() -> T) -> T {
    if !owns_process {
        return f();
    }
    *RANK_OF_PROCESS.lock() = Some(world.clone());
    let _clear = scopeguard::guard((), |()| *RANK_OF_PROCESS.lock() = None);
    f()
}

/// For an op that can give the host a tensor's values, on plain tensors.
pub(super) fn before_read(op: &Op, arguments: &[Value]) -> Result<()> {
    let on_gpu = || {
        let is_on_gpu = |value: &Value| value.tensor().is_some_and(|tensor| tensor.device().is_cuda());
        op.arguments.iter().zip(arguments).filter(move |(_, value)| is_on_gpu(value))
    };
    if on_gpu().next().is_none() || on_gpu().any(|(parameter, _)| parameter.written) || is_downloading() {
        return Ok(());
    }
    match World::of_this_thread().or_else(|| RANK_OF_PROCESS.lock().clone()) {
        Some(world) => world.group().wait_for_checks(),
        None => Ok(()),
    }
}
