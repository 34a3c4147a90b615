//! What the user can choose about a job, in code or in the environment.

use std::env::{self, VarError};
use std::time::Duration;

use tch::{Cuda, Device};

use crate::comm::Settings;
use crate::ffi::c10d::HAS_NCCL;
use crate::{Error, Result};

/// [`launch`](super::launch) and [`simulate`](super::simulate) with options.
///
/// An option that is not set here is read from its environment variable.
///
/// ```
/// use std::time::Duration;
///
/// let launcher = tch_dtensor::Launcher::new().timeout(Duration::from_secs(30)).check(true);
/// assert_eq!(launcher.simulate(2, |world| Ok(world.rank()))?, [0, 1]);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Launcher {
    cuda: Option<bool>,
    timeout: Option<Duration>,
    force_c10d: Option<bool>,
    check: Option<bool>,
}

impl Launcher {
    /// A launcher with no option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each rank computes on the GPU of its local rank, and not on the CPU. Without such a GPU the job fails.
    ///
    /// The variable is `TCH_DTENSOR_DEVICE`: `cpu`, the default, or `cuda`.
    pub fn cuda(self, cuda: bool) -> Self {
        Self { cuda: Some(cuda), ..self }
    }

    /// How long a rank waits for another before it ends the job.
    ///
    /// The variable is `TCH_DTENSOR_TIMEOUT`, in seconds. The default is ten minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether processes that share a machine use c10d too, in place of shared memory. Simulated ranks never do.
    ///
    /// The variable is `TCH_DTENSOR_FORCE_C10D`: `0`, the default, or `1`.
    pub fn force_c10d(self, force: bool) -> Self {
        Self { force_c10d: Some(force), ..self }
    }

    /// Whether ranks compare their plain and replicated operands, and their calls on c10d. This is slow.
    ///
    /// The variable is `TCH_DTENSOR_CHECK`: `0`, the default, or `1`.
    pub fn check(self, check: bool) -> Self {
        Self { check: Some(check), ..self }
    }

    /// The settings of a rank that is a process, which needs NCCL to use a GPU.
    pub(super) fn process_settings(&self, local_rank: usize) -> Result<Settings> {
        match self.settings(local_rank)? {
            Settings { device: Device::Cuda(_), .. } if !HAS_NCCL => Err(Error::Job(
                "CUDA was asked for, but this program was built without NCCL; set CUDA_HOME and build again".into(),
            )),
            settings => Ok(settings),
        }
    }

    pub(super) fn settings(&self, local_rank: usize) -> Result<Settings> {
        let switch = |chosen: Option<bool>, name, [off, on]: [&str; 2]| match chosen {
            Some(chosen) => Ok(chosen),
            None => variable(name, &format!("{off} or {on}"), |text| (text == on || text == off).then_some(text == on))
                .map(|value| value.unwrap_or(false)),
        };
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|time| !time.is_zero());
        let timeout = match self.timeout {
            Some(Duration::ZERO) => return Err(Error::invalid("launch", "the timeout must be positive")),
            Some(timeout) => timeout,
            None => variable("TCH_DTENSOR_TIMEOUT", "a positive number of seconds", seconds)?
                .unwrap_or(Duration::from_secs(600)),
        };
        let cuda = switch(self.cuda, "TCH_DTENSOR_DEVICE", ["cpu", "cuda"])?;
        Ok(Settings {
            device: if cuda { gpu(local_rank)? } else { Device::Cpu },
            // Deadlines are computed from it, here and in libtorch, and must not overflow.
            timeout: timeout.min(Duration::from_secs(365 * 24 * 3600)),
            force_c10d: switch(self.force_c10d, "TCH_DTENSOR_FORCE_C10D", ["0", "1"])?,
            check: switch(self.check, "TCH_DTENSOR_CHECK", ["0", "1"])?,
        })
    }
}

fn gpu(index: usize) -> Result<Device> {
    match Cuda::device_count() as usize {
        0 => Err(Error::Job("CUDA was asked for, but this libtorch has no CUDA or finds no GPU".into())),
        gpus if index >= gpus => Err(Error::Job(format!("local rank {index} needs its own GPU, but there are {gpus}"))),
        _ => Ok(Device::Cuda(index)),
    }
}

/// An environment variable's value, or `None` if it is unset or empty.
pub(super) fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let malformed = |text: &dyn std::fmt::Debug| Error::Job(format!("{name} is {text:?}, but must be {expected}"));
    match env::var(name) {
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(text)) => Err(malformed(&text)),
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => parse(text.trim()).map(Some).ok_or_else(|| malformed(&text)),
    }
}
