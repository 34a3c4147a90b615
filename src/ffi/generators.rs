//! Draws on plain tensors that leave the program's generators as they are.

use std::ptr::null;

use tch::Tensor;

use super::devices::seeded;
use super::errors::check;
use super::sys::{TensorPtr, Value};
use crate::Result;

unsafe extern "C" {
    safe fn dt_enter_generator(outer: &mut Value, seed: u64);
    safe fn dt_leave_generator(outer: &Value);
    fn dt_has_drawn(like: TensorPtr, out: &mut bool) -> bool;
}

/// Runs `f` with this thread's draws on the CPU coming from a new generator with this seed.
pub(crate) fn with_cpu_generator<T>(seed: u64, f: impl FnOnce() -> T) -> T {
    let mut outer = Value::none();
    dt_enter_generator(&mut outer, seed);
    let _restore = scopeguard::guard(outer, |outer| dt_leave_generator(&outer));
    f()
}

/// As [`with_cpu_generator`], and on the device of `like` too. Also says whether `f` drew anything.
pub(crate) fn with_generators<T>(like: &Tensor, seed: u64, f: impl FnOnce() -> Result<T>) -> Result<(T, bool)> {
    with_cpu_generator(seed, || {
        let (result, drew) = match like.device().is_cuda() {
            true => seeded(like, seed, || Ok((f()?, has_drawn(Some(like))?)))?,
            false => (f()?, false),
        };
        Ok((result, drew || has_drawn(None)?))
    })
}

/// On the device of `like`, or else on the CPU.
fn has_drawn(like: Option<&Tensor>) -> Result<bool> {
    let mut has_drawn = false;
    // SAFETY: a live tensor or null.
    check(unsafe { dt_has_drawn(like.map_or(null(), Tensor::as_ptr), &mut has_drawn) })?;
    Ok(has_drawn)
}
