//! What the user can choose about a job, in code or in the environment.

use std::env::{self, VarError};
use std::time::Duration;

use tch::{Cuda, Device};

use crate::comm::{JobKind, Settings};
use crate::ffi::c10d::require_nccl;
use crate::{Error, Result};

/// The options that were set in code. One that is `None` is read from its environment variable.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub cuda: Option<bool>,
    pub share_gpu: Option<bool>,
    pub timeout: Option<Duration>,
    pub force_c10d: Option<bool>,
    pub check: Option<bool>,
    pub compare: Option<bool>,
}

impl Options {
    /// The settings of a rank that is a process. With a GPU of its own such a rank needs NCCL, unless it is the only
    /// rank.
    pub(super) fn process_settings(&self, kind: JobKind, local_rank: usize, ranks: usize) -> Result<Settings> {
        let settings = self.settings(kind, local_rank)?;
        if settings.uses_nccl() && ranks > 1 {
            require_nccl().map_err(|why| Error::Job(format!("CUDA was asked for, but {why}, or use share_gpu")))?;
        }
        Ok(settings)
    }

    pub(super) fn settings(&self, kind: JobKind, local_rank: usize) -> Result<Settings> {
        let switch = |chosen: Option<bool>, name, [off, on]: [&str; 2], default| match chosen {
            Some(chosen) => Ok(chosen),
            None => variable(name, &format!("{off} or {on}"), |text| (text == on || text == off).then_some(text == on))
                .map(|value| value.unwrap_or(default)),
        };
        let timeout = self.timeout()?;
        let cuda = switch(self.cuda, "TCH_DTENSOR_DEVICE", ["cpu", "cuda"], false)?;
        let share_gpu = switch(self.share_gpu, "TCH_DTENSOR_SHARE_GPU", ["0", "1"], false)? && cuda;
        Ok(Settings {
            device: if cuda { gpu(local_rank, share_gpu)? } else { Device::Cpu },
            share_gpu,
            timeout,
            force_c10d: switch(self.force_c10d, "TCH_DTENSOR_FORCE_C10D", ["0", "1"], false)?,
            check: switch(self.check, "TCH_DTENSOR_CHECK", ["0", "1"], false)?,
            compare: switch(self.compare, "TCH_DTENSOR_COMPARE", ["0", "1"], true)?,
            overlap: switch(None, "TCH_DTENSOR_OVERLAP", ["0", "1"], true)?,
            kind,
        })
    }

    pub(super) fn timeout(&self) -> Result<Duration> {
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|time| !time.is_zero());
        let timeout = match self.timeout {
            Some(Duration::ZERO) => return Err(Error::invalid("launch", "the timeout must be positive")),
            Some(timeout) => timeout,
            None => variable("TCH_DTENSOR_TIMEOUT", "a positive number of seconds", seconds)?
                .unwrap_or(Duration::from_secs(600)),
        };
        // Deadlines are computed from the timeout, here and in libtorch, and must not overflow.
        Ok(timeout.min(Duration::from_secs(365 * 24 * 3600)))
    }
}

/// The timeout of a process that is in no job.
pub(crate) fn default_timeout() -> Result<Duration> {
    Options::default().timeout()
}

fn gpu(local_rank: usize, shared: bool) -> Result<Device> {
    match Cuda::device_count() as usize {
        0 => Err(Error::Job("CUDA was asked for, but this libtorch has no CUDA or finds no GPU".into())),
        gpus if local_rank >= gpus && !shared => Err(Error::Job(format!(
            "local rank {local_rank} needs its own GPU, but there are {gpus}; to share them, set TCH_DTENSOR_SHARE_GPU=1"
        ))),
        gpus => Ok(Device::Cuda(local_rank % gpus)),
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

pub(super) fn number(name: &str) -> Result<Option<usize>> {
    variable(name, "a whole number", |text| text.parse().ok())
}

pub(super) fn text(name: &str) -> Result<Option<String>> {
    variable(name, "text", |text| Some(text.into()))
}

pub(super) fn address_in(name: &str) -> Result<Option<String>> {
    variable(name, "a host", |text| Some(text.trim_matches(['[', ']']).to_owned()))
}

pub(super) fn port_in(name: &str) -> Result<Option<u16>> {
    variable(name, "a port from 1 to 65535", |text| text.parse().ok().filter(|&port| port > 0))
}
