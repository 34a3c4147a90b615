//! What every rank does, however it was started.

use std::any::Any;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::os;
use crate::comm::Communicator;
use crate::context::{self, Mode};
use crate::error::without_cpp_stack;
use crate::ffi::{self, devices};
use crate::{Error, Result, World, dispatch};

/// How long the ranks of a joined job have to unwind after a failure before their processes are ended.
pub(super) const GRACE: Duration = Duration::from_millis(500);

/// How much of its process a rank owns, and so may configure.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Scope {
    Process,
    /// Only its thread, because other tests may be running in the process.
    Thread,
}

/// The mode of a thread whose panics are not printed. It holds the location of the last panic, and its backtrace if one
/// was captured.
#[derive(Default)]
struct QuietPanics(RefCell<(String, String)>);

impl Mode for QuietPanics {}

/// Drawn from tch's generator, so that seeding tch before a job makes the job repeatable.
pub(super) fn draw_seed() -> Result<u64> {
    Ok(Tensor::f_randint(i64::MAX, [1], (Kind::Int64, Device::Cpu))?.f_int64_value(&[0])? as u64)
}

/// One rank's share of the threads that a lone process would use.
pub(super) fn thread_share(ranks: usize) -> i32 {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores.min(tch::get_num_threads() as usize) / ranks).max(1) as i32
}

/// Runs `f` as this rank. An error or a panic in `f` ends the job, and the job's first failure is returned.
pub(super) fn run<T>(communicator: Communicator, seed: u64, f: impl FnOnce(World) -> anyhow::Result<T>) -> Result<T> {
    let (rank, endpoint) = (communicator.rank, communicator.endpoint.clone());
    // Keep a handle to the world beyond `f`, because the world holds this rank's connections. If they closed before the
    // outcome was recorded, the other ranks would report the closed connection as the cause.
    let world = World::new(communicator, seed);
    let as_rank = context::enter(world.clone());
    let work = || devices::working_on(world.device(), || world.agree_on_gpu_memory().map(|()| f(world.clone())))??;
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    ffi::commit_open_files();
    dispatch::forget();
    world.release_signals();
    drop(as_rank);
    let cause = match outcome {
        Ok(Ok(value)) => {
            world.compare_at_return().map_err(|error| endpoint.fail(error))?;
            endpoint.finish();
            return Ok(value);
        }
        Ok(Err(error)) => format!("failed: {}", without_cpp_stack(&format!("{error:#}"))),
        Err(payload) => {
            let (place, backtrace) = context::current::<QuietPanics>().map(|it| it.0.take()).unwrap_or_default();
            format!("panicked{place}: {}{backtrace}", cause_of(&*payload))
        }
    };
    Err(endpoint.fail(Error::Rank { rank, cause }))
}

/// Runs `f` as this process's rank. `ranks_on_cores` is the number of ranks that share this process's cores.
pub(super) fn run_process(
    communicator: Communicator,
    ranks_on_cores: usize,
    seed: u64,
    scope: Scope,
    f: impl FnOnce(World) -> anyhow::Result<()>,
) -> Result<()> {
    let threads = tch::get_num_threads();
    let device = communicator.settings.device;
    let set_threads = match scope {
        Scope::Process => tch::set_num_threads,
        Scope::Thread => os::limit_this_thread,
    };
    if std::env::var_os("OMP_NUM_THREADS").is_none() {
        set_threads(thread_share(ranks_on_cores));
    }
    communicator.recorder.adopt_process();
    communicator.recorder.adopt_thread();
    let run_seeded = || {
        tch::manual_seed(seed as i64);
        quietly(|| run(communicator, seed, f))
    };
    let result = match scope {
        Scope::Process => run_seeded(),
        Scope::Thread => {
            // Seed the global generator, which the threads that the rank starts will use.
            tch::manual_seed(!seed as i64);
            devices::with_own_generator(run_seeded)
        }
    };
    set_threads(threads);
    devices::release_gpu_memory(device);
    result
}

/// Runs `f` without printing this thread's panics. One failure makes every rank panic in some `unwrap`, and the job
/// reports only the first cause.
pub(crate) fn quietly<T>(f: impl FnOnce() -> T) -> T {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let outer = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let Some(quiet) = context::current::<QuietPanics>().filter(|_| !cfg!(panic = "abort")) else {
                return outer(info);
            };
            let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
            let backtrace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
            quiet.0.replace((place, backtrace.map(|trace| format!("\n{trace}")).unwrap_or_default()));
        }));
    });
    let _mode = context::enter(QuietPanics::default());
    f()
}

/// A panic's message.
pub(crate) fn cause_of(payload: &dyn Any) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    without_cpp_stack(text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)"))
}
