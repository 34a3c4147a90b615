//! Collects one rank's events while a trace is open.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::events::{Collective, CollectiveKind, Fallback, Pass};
use super::label::{Label, Moved};
use super::report::Trace;
use crate::context::{self, Mode};

/// The recorder of the rank that this thread runs.
struct ThreadRank(Arc<Recorder>);

impl Mode for ThreadRank {}

static PROCESS_RANK: Mutex<Option<Arc<Recorder>>> = Mutex::new(None);

/// Runs `f` and returns what this rank communicated meanwhile, backward passes on other threads included.
///
/// Traces nest. Tracing does not communicate, so one rank may trace alone. Outside a rank the trace is empty.
///
/// ```
/// tch_dtensor::simulate(2, |world| {
///     let (result, trace) = tch_dtensor::trace(|| world.barrier());
///     assert_eq!(trace.collectives().len(), 1);
///     println!("{trace}");
///     Ok(result?)
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn trace<T>(f: impl FnOnce() -> T) -> (T, Trace) {
    match Recorder::current() {
        Some(recorder) => recorder.record(f),
        None => (f(), Trace::default()),
    }
}

/// The `log` crate does not say. Its stand-in for a logger has no size, which tells it from one that the program has silenced.
fn has_logger() -> bool {
    log::max_level() != log::LevelFilter::Off || size_of_val(log::logger()) > 0
}

/// One rank's events. It belongs to the rank and not to a thread, because backward can run on another thread.
pub(crate) struct Recorder {
    rank: usize,
    epoch: Instant,
    /// How many traces are open.
    open: AtomicUsize,
    events: Mutex<Trace>,
    /// The ops that have been warned of.
    logged: Mutex<FxHashSet<String>>,
}

impl Recorder {
    pub(crate) fn new(rank: usize) -> Arc<Self> {
        Arc::new(Self { rank, epoch: Instant::now(), open: 0.into(), events: <_>::default(), logged: <_>::default() })
    }

    /// Makes this the recorder of traces opened on this thread.
    pub(crate) fn adopt_thread(self: &Arc<Self>) {
        context::replace(Some(Rc::new(ThreadRank(self.clone()))));
    }

    /// Makes this the recorder of traces opened on threads that have none of their own.
    pub(crate) fn adopt_process(self: &Arc<Self>) {
        *PROCESS_RANK.lock() = Some(self.clone());
    }

    fn current() -> Option<Arc<Self>> {
        context::current::<ThreadRank>().map(|it| it.0.clone()).or_else(|| PROCESS_RANK.lock().clone())
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Relaxed) > 0
    }

    /// How many collectives the outermost open trace has so far.
    pub(crate) fn collectives(&self) -> usize {
        self.events.lock().collectives.len()
    }

    fn record<T>(&self, f: impl FnOnce() -> T) -> (T, Trace) {
        struct Open<'a>(&'a Recorder);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                let mut events = self.0.events.lock();
                if self.0.open.fetch_sub(1, Relaxed) == 1 {
                    *events = Trace::default();
                }
            }
        }
        let (collectives, fallbacks, passes, _open) = {
            let events = self.events.lock();
            self.open.fetch_add(1, Relaxed);
            (events.collectives.len(), events.fallbacks.len(), events.passes.len(), Open(self))
        };
        let start = self.epoch.elapsed();
        let value = f();
        let events = self.events.lock();
        let mut trace = Trace {
            rank: self.rank,
            time: self.epoch.elapsed() - start,
            collectives: events.collectives[collectives..].to_vec(),
            fallbacks: events.fallbacks[fallbacks..].to_vec(),
            passes: events.passes[passes..].to_vec(),
        };
        let starts = trace.collectives.iter_mut().map(|event| &mut event.start);
        let starts = starts.chain(trace.fallbacks.iter_mut().map(|event| &mut event.start));
        for at in starts.chain(trace.passes.iter_mut().map(|event| &mut event.start)) {
            *at = at.saturating_sub(start);
        }
        (value, trace)
    }

    /// The event of a collective that this thread has been in from `began` until now.
    pub(crate) fn collective(
        &self,
        label: &Label,
        kind: CollectiveKind,
        axis: &str,
        bytes: usize,
        began: Instant,
    ) -> Collective {
        let backward = label.is_backward();
        let Moved { variable, layouts } = label.moved.as_deref().cloned().unwrap_or_default();
        let (op, axis) = (label.op.into(), axis.into());
        let (start, time) = (began - self.epoch, began.elapsed());
        Collective { kind, op, axis, variable, layouts, bytes, backward, start, time, waited: time, last_wait: None }
    }

    pub(crate) fn add(&self, event: Collective) {
        let mut events = self.events.lock();
        if self.is_open() {
            events.collectives.push(event);
        }
    }

    /// Adds a collective that overlapped computation, and for whose end the rank has just waited `last_wait`.
    pub(crate) fn add_overlapped(&self, event: Collective, last_wait: Duration) {
        self.add(Collective { last_wait: Some(last_wait), ..event });
    }

    /// Adds a pipeline's pass. In the argument, `start` is how long ago the pass began.
    pub(crate) fn add_pass(&self, pass: Pass) {
        let mut events = self.events.lock();
        if self.is_open() {
            events.passes.push(Pass { start: self.epoch.elapsed().saturating_sub(pass.start), ..pass });
        }
    }

    /// `label` with a description of what moves. `describe` formats text, so it runs only while a trace is open.
    pub(crate) fn describing(&self, label: &Label, describe: impl FnOnce() -> Moved) -> Label {
        Label { moved: self.is_open().then(|| Arc::new(describe())), ..label.clone() }
    }

    /// Logs the first warning about an op, or prints it if the program has no logger. All ranks make the same calls, so only
    /// rank 0 warns.
    pub(crate) fn warn(&self, op: &str, warning: fmt::Arguments) {
        if self.rank != 0 || self.logged.lock().contains(op) || !self.logged.lock().insert(op.into()) {
            return;
        }
        if has_logger() {
            log::warn!(target: "tch_dtensor", "{warning}");
        } else {
            // A test's harness captures only this macro's output. It panics on a closed pipe, which must not end the job.
            let line = format!("tch-dtensor: warning: {warning}");
            let _ = std::panic::catch_unwind(|| eprintln!("{line}"));
        }
    }

    pub(crate) fn fallback(&self, op: &str, backward: bool, began: Instant) {
        let remedy = "Give it one with register_rule, or call it in local_map";
        self.warn(op, format_args!("{op} has no sharding rule, so it runs on gathered inputs. {remedy}."));
        if self.is_open() {
            let (start, time) = (began - self.epoch, began.elapsed());
            let mut events = self.events.lock();
            let caused = events.collectives.iter().rev().take_while(|event| event.start >= start);
            let bytes = caused.map(|event| event.bytes).sum();
            events.fallbacks.push(Fallback { op: op.into(), bytes, backward, start, time });
        }
    }
}
