//! Takes a rank's inputs, from any of its threads, into its [log](super::log).

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Mutex, MutexGuard};
use tch::Tensor;

use super::gpu::GpuInputs;
use super::log::{Cursor, Entry, Excerpt, Input, Later, Log, Scope, Site, are_near};
use super::sources::Sources;
use crate::fingerprint::{Fingerprint, Unshared, mix};
use crate::{Result, ffi};

/// A moment in a rank's program, at which ranks compare their inputs. The comparison itself may come later.
#[derive(Clone, Default)]
pub(crate) struct Mark {
    /// The end of the log as one group sees it, if no input was on its way from a GPU.
    end: Cursor,
    /// Otherwise, that end once they have arrived.
    end_later: Option<Later<Cursor>>,
    /// How many ops had failed on values that only some ranks hold.
    pub faults: u64,
}

impl Mark {
    /// The end of the log at that moment, which [`InputLog::wait_for`] must have reached.
    pub(crate) fn end(&self) -> Cursor {
        self.end_later.as_ref().map_or(self.end, |later| *later.get().expect("the inputs have arrived"))
    }
}

pub(crate) struct InputLog {
    /// False if the user has turned the comparison off.
    pub enabled: bool,
    state: Mutex<(Log, GpuInputs)>,
    sources: Mutex<Sources>,
    has_rounded: AtomicBool,
    /// How many ops have failed on values that only some ranks hold, and the last one's error.
    faults: AtomicU64,
    last_fault: Mutex<String>,
}

impl InputLog {
    pub(crate) fn new(enabled: bool) -> Self {
        let (state, sources, has_rounded, faults, last_fault) = Default::default();
        Self { enabled, state, sources, has_rounded, faults, last_fault }
    }

    /// Locks the log, after taking in what has arrived from the GPU.
    #[inline]
    fn state(&self) -> MutexGuard<'_, (Log, GpuInputs)> {
        let mut state = self.state.lock();
        let (log, gpu) = &mut *state;
        if log.is_waiting() {
            gpu.poll(log);
        }
        state
    }

    /// Logs a number, and returns what it adds to a fingerprint.
    pub(super) fn add_number(&self, site: Site, number: f64) -> Fingerprint {
        let bits = number.to_bits();
        let repeats = |earlier: u64| earlier == bits || are_near(earlier, bits);
        let (id, logged) = self.state().0.add_once(site, Input::Number(bits), repeats);
        if logged != bits {
            self.note_rounding();
        }
        Fingerprint { calls: 0, data: bits, inputs: id }
    }

    /// Logs a plain tensor, and returns what it adds to a fingerprint. If a rank may be alone with one that is on a GPU, the tensor
    /// joins `unshared` instead.
    pub(super) fn add_tensor(&self, site: Site, tensor: &Tensor, unshared: &mut Unshared) -> Result<Fingerprint> {
        let (log, gpu) = &mut *self.state.lock();
        if tensor.device().is_cuda() {
            return gpu.add(log, site, tensor, unshared);
        }
        let checksum = log.read(tensor);
        let (id, _) = log.add_once(site, Input::Tensor(checksum), |earlier| site.may_be_alone && earlier == checksum);
        Ok(Fingerprint { calls: 0, data: checksum, inputs: id })
    }

    /// The fingerprint of a call that has also drawn random values with this key.
    pub(crate) fn with_draw(&self, call: Fingerprint, key: u64) -> Fingerprint {
        let site = Site { op: "", key: !call.calls, may_be_alone: false };
        // A draw in backward is a replay, which stages make at different times.
        if !ffi::autograd::in_backward() {
            self.state().0.add_once(site, Input::Draw(key), |_| false);
        }
        Fingerprint { calls: call.calls, ..call.with(key) }
    }

    /// Logs a plain tensor that the members of `group` must have alike, and other ranks need not. They compare it when they next
    /// communicate. `key` tells it from the others of `op`.
    pub(crate) fn add_replica(&self, group: u64, op: &'static str, key: u64, tensor: &Tensor) -> Result<()> {
        if !self.enabled || ffi::is_fake_mode() {
            return Ok(());
        }
        let (log, gpu) = &mut *self.state.lock();
        // The shape is not in the key, so that ranks with different shapes get an error.
        let (id, scope) = (log.next_id(Site { op, key: mix(key, group), may_be_alone: true }), Scope::Group(group));
        if tensor.device().is_cuda() {
            return gpu.add_entry(log, id, op, scope, tensor);
        }
        let input = Input::Tensor(log.read(tensor));
        log.push(Entry { id, op: op.into(), input, scope });
        Ok(())
    }

    /// Notes that the program has taken the local tensor of a sharded DTensor.
    pub(crate) fn note_source(&self, fingerprint: Fingerprint) {
        self.sources.lock().add(fingerprint.calls);
    }

    /// Logs the [`Sources`] of the local values that `op` combines with those of the other members of these groups.
    pub(crate) fn add_sources(&self, op: &'static str, groups: impl Iterator<Item = u64>) {
        let (sources, log) = (std::mem::take(&mut *self.sources.lock()), &mut self.state.lock().0);
        for group in groups.filter(|_| self.enabled) {
            let id = log.next_id(Site { op, key: group, may_be_alone: false });
            if sources != Sources::default() {
                log.push(Entry { id, op: op.into(), input: Input::Sources(sources), scope: Scope::Group(group) });
            }
        }
    }

    /// The GPU inputs of both.
    pub(super) fn join(&self, a: Unshared, b: Unshared) -> Unshared {
        self.state.lock().1.join(a, b)
    }

    /// Logs these GPU inputs, now that all ranks are known to use them.
    pub(crate) fn share(&self, unshared: Unshared) {
        if unshared != Unshared::NONE {
            let (log, gpu) = &mut *self.state.lock();
            gpu.share(log, unshared);
        }
    }

    /// The present moment, for `group`. It does not wait.
    pub(crate) fn mark(&self, group: u64) -> Mark {
        if !self.enabled {
            return Mark::default();
        }
        let log = &mut self.state().0;
        let end_later = log.is_waiting().then(|| log.end_later(group));
        Mark { end: log.end(group), end_later, faults: self.faults() }
    }

    /// Waits until the inputs before `mark` have arrived from the GPU, for as long as `check` passes.
    pub(crate) fn wait_for(&self, mark: &Mark, check: impl Fn() -> Result<()>) -> Result<()> {
        let Some(end) = &mark.end_later else { return Ok(()) };
        loop {
            drop(self.state());
            if end.get().is_some() {
                return Ok(());
            }
            check()?;
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }

    /// A hash of all GPU inputs that have arrived.
    pub(crate) fn gpu_total(&self) -> u64 {
        self.state().0.world_total
    }

    pub(super) fn between(&self, from: Cursor, to: Cursor, group: u64) -> Excerpt {
        self.state().0.between(from, to, group)
    }

    pub(super) fn tail(&self, end: Cursor) -> Excerpt {
        self.state().0.tail(end)
    }

    /// Whether floats have been seen to differ by rounding.
    pub(crate) fn has_rounded(&self) -> bool {
        self.has_rounded.load(Relaxed)
    }

    pub(super) fn note_rounding(&self) {
        self.has_rounded.store(true, Relaxed);
    }

    /// Notes an error that other ranks may not have had. The next collective tells them, even if this rank catches it.
    pub(crate) fn note_fault(&self, error: String) {
        *self.last_fault.lock() = error;
        self.faults.fetch_add(1, Relaxed);
    }

    #[inline]
    fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub(super) fn last_fault(&self) -> String {
        self.last_fault.lock().clone()
    }
}
