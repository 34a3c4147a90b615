//! Which memory a DTensor is in, whose it is, and whether it has been written.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use parking_lot::Mutex;
use tch::Tensor;

use super::spares::Spares;
use super::version::VersionCounter;
use crate::Result;
use crate::divergence::{History, Replica};
use crate::ffi::Info;
use crate::layout::Axes;
use crate::trace::{Label, Name};

/// The most version counters that a memory follows. Each `data()` has one of its own, and is soon dropped.
const MOST_COUNTERS: usize = 8;

// Each thread keeps some memories for its next results, which saves an allocation per call.
thread_local!(static SPARE: Spares<Memory> = const { Spares::new() });

/// The global memory of a DTensor. Its address is its identity.
///
/// All views of the DTensor share it, also those that alias a gathered copy or hold nothing on this rank. One thread of a rank uses
/// it at a time, so its atomics need no ordering.
pub(crate) struct Memory {
    /// How many calls have written it. All ranks count alike.
    writes: AtomicU64,
    name: AtomicU32,
    holds_variable: AtomicBool,
    /// Whether the details matter to a call that reads the memory.
    affects_reads: AtomicBool,
    /// Whether they matter to a call that writes it.
    affects_writes: AtomicBool,
    /// Whether it has replicas that the program can write through plain tensors.
    is_watched: AtomicBool,
    details: Mutex<Option<Box<Details>>>,
    /// Belongs to the divergence check.
    pub history: History,
}

/// The tensors that shared a variable's memory until the variable moved. They have its values until either side is written.
pub(crate) trait OldAliases: Send + Sync {
    /// Whether any of them is left. If one has been written, the error says why the variable can no longer be read.
    fn check(&self) -> Result<bool, String>;

    /// Makes reading them an error, since the variable has been written.
    fn retire(&self);
}

/// The tensor on another stage of which a memory is a copy. On one device autograd would have saved that very tensor.
pub(crate) trait Origin: Send + Sync {
    /// Call it before backward reads `copy`, which is in that memory. If the origin has been written since, it gives the copy the new
    /// values or fails.
    fn refresh(&self, copy: &Tensor) -> Result<()>;
}

/// What few memories have.
#[derive(Default)]
struct Details {
    range: Option<[i64; 2]>,
    retired: Option<String>,
    old_aliases: Vec<Arc<dyn OldAliases>>,
    origin: Option<Arc<dyn Origin>>,
    /// By its identity, the counter of each DTensor whose local tensor the program has had.
    counters: Vec<(usize, VersionCounter)>,
    /// The writes of the counters that are no longer followed.
    earlier_local_writes: i64,
    /// If it is watched: the counts of local writes and of calls' writes when they were last taken.
    taken: (i64, u64),
    terms: Terms,
    data_parallel_axes: Axes,
}

impl Details {
    fn local_writes(&self) -> i64 {
        self.earlier_local_writes + self.counters.iter().map(|(_, counter)| counter.writes()).sum::<i64>()
    }
}

/// What the program knows of a memory's pending reductions.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum Terms {
    /// An op left them, as it may or may not on another mesh.
    #[default]
    Hidden,
    /// `placements()` has shown them.
    Shown,
    /// The program has asked for `Partial`.
    Asked,
}

impl Memory {
    #[inline(always)]
    pub(crate) fn new(label: &Label) -> Arc<Self> {
        let (writes, holds_variable, affects_reads, affects_writes, is_watched, details) = Default::default();
        let (name, history) = (label.name.0.into(), History::new(label));
        let new = Self { writes, name, holds_variable, affects_reads, affects_writes, is_watched, details, history };
        if let Some(mut spare) = Spares::take(&SPARE)
            && let Some(memory) = Arc::get_mut(&mut spare)
        {
            *memory = new;
            return spare;
        }
        Arc::new(new)
    }

    /// Keeps a memory that has no details, and to which nothing else refers. Not even a stamp does, so its identity is free again.
    #[inline]
    pub(super) fn keep_spare(mut spare: Arc<Self>) {
        if Arc::get_mut(&mut spare).is_some_and(|memory| memory.details.get_mut().is_none()) {
            Spares::keep(&SPARE, spare);
        }
    }

    fn with_details<T>(&self, f: impl FnOnce(&mut Details) -> T) -> T {
        f(self.details.lock().get_or_insert_default())
    }

    /// The variable that this memory holds, is the gradient of, or was computed from.
    #[inline]
    pub(crate) fn name(&self) -> Name {
        Name(self.name.load(Relaxed))
    }

    #[inline]
    pub(crate) fn set_name(&self, name: Name) {
        self.name.store(name.0, Relaxed);
    }

    /// Whether the variable of its name has been placed in this very memory. A cast of the variable has only the name.
    pub(crate) fn holds_variable(&self) -> bool {
        self.holds_variable.load(Relaxed)
    }

    pub(super) fn set_variable(&self, name: &str) {
        self.set_name(Name::variable(name));
        self.holds_variable.store(true, Relaxed);
    }

    /// Whether it has a [range](Self::range) or [old aliases](OldAliases), or is [retired](Self::retire).
    #[inline]
    pub(crate) fn affects_reads(&self) -> bool {
        self.affects_reads.load(Relaxed)
    }

    /// The least and the greatest of its integers, if all ranks know such bounds. A write forgets them.
    #[inline]
    pub(crate) fn range(&self) -> Option<[i64; 2]> {
        if self.affects_reads() { self.with_details(|details| details.range) } else { None }
    }

    pub(crate) fn set_range(&self, range: Option<[i64; 2]>) {
        if range.is_some() {
            self.with_details(|details| details.range = range);
            self.affects_reads.store(true, Relaxed);
            self.affects_writes.store(true, Relaxed);
        }
    }

    /// Makes every later read an error with this message.
    pub(crate) fn retire(&self, why: String) {
        self.with_details(|details| details.retired = Some(why));
        self.affects_reads.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn why_retired(&self) -> Option<String> {
        if self.affects_reads() { self.check_details() } else { None }
    }

    #[cold]
    fn check_details(&self) -> Option<String> {
        // A check may run ops, so it runs without the lock.
        let mut live = Vec::new();
        for aliases in self.old_aliases() {
            match aliases.check() {
                Ok(true) => live.push(aliases),
                Ok(false) => {}
                Err(why) => self.retire(why),
            }
        }
        self.with_details(|details| {
            let affects_reads = details.retired.is_some() || details.range.is_some() || !live.is_empty();
            self.affects_reads.store(affects_reads, Relaxed);
            details.old_aliases = live;
            details.retired.clone()
        })
    }

    pub(crate) fn origin(&self) -> Option<Arc<dyn Origin>> {
        self.details.lock().as_ref()?.origin.clone()
    }

    pub(crate) fn set_origin(&self, origin: Arc<dyn Origin>) {
        self.with_details(|details| details.origin = Some(origin));
    }

    pub(crate) fn old_aliases(&self) -> Vec<Arc<dyn OldAliases>> {
        self.details.lock().as_ref().map_or_else(Vec::new, |details| details.old_aliases.clone())
    }

    pub(crate) fn add_old_aliases(&self, aliases: Arc<dyn OldAliases>) {
        self.with_details(|details| details.old_aliases.push(aliases));
        self.affects_reads.store(true, Relaxed);
        self.affects_writes.store(true, Relaxed);
    }

    /// Counts a write by a call whose results have this name. A variable and a gradient keep their names.
    #[inline]
    pub(super) fn count_write(&self, name: Name) {
        self.writes.store(self.writes() + 1, Relaxed);
        if !self.name().is_variable() && !self.name().is_gradient() {
            self.set_name(name);
        }
        if self.affects_writes.load(Relaxed) {
            self.write_details();
        }
    }

    #[cold]
    fn write_details(&self) {
        self.affects_writes.store(false, Relaxed);
        let old_aliases = self.with_details(|details| {
            details.range = None;
            self.affects_reads.store(details.retired.is_some(), Relaxed);
            std::mem::take(&mut details.old_aliases)
        });
        for aliases in old_aliases {
            aliases.retire();
        }
    }

    #[inline]
    pub(crate) fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    /// Call it when the program gets the local tensor of `wrapper`. Writes to that reach no handler, but they do advance the
    /// version counter of `wrapper`.
    pub(super) fn follow_local_writes(&self, wrapper: &Tensor) -> Result<()> {
        let (identity, counter) = (Info::of(wrapper).map_or(0, |it| it.identity()), VersionCounter::of(wrapper)?);
        self.with_details(|details| {
            let same = details.counters.iter().position(|(other, _)| *other == identity);
            let oldest = (details.counters.len() == MOST_COUNTERS).then_some(0);
            if let Some(replaced) = same.or(oldest) {
                details.earlier_local_writes += details.counters.remove(replaced).1.writes();
            }
            details.counters.push((identity, counter));
        });
        Ok(())
    }

    /// As [`follow_local_writes`](Self::follow_local_writes), for replicas, which such writes must keep equal.
    pub(super) fn watch_local_writes(&self, wrapper: &Tensor) -> Result<()> {
        self.follow_local_writes(wrapper)?;
        self.is_watched.store(true, Relaxed);
        self.take_local_writes();
        Ok(())
    }

    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    /// Whether it is watched, and has been written in any way since [`take_local_writes`](Self::take_local_writes).
    #[inline]
    pub(crate) fn has_untaken_writes(&self) -> bool {
        self.is_watched() && self.with_details(|details| details.taken != (details.local_writes(), self.writes()))
    }

    /// Whether a watched memory has been written through a plain tensor since the last call of this.
    pub(super) fn take_local_writes(&self) -> bool {
        self.with_details(|details| {
            let (local, by_calls) = (details.local_writes(), self.writes());
            let before = std::mem::replace(&mut details.taken, (local, by_calls));
            // A call's write advances the version counter too.
            local - before.0 > (by_calls - before.1) as i64
        })
    }

    pub(super) fn terms(&self) -> Terms {
        self.details.lock().as_ref().map_or(Terms::Hidden, |details| details.terms)
    }

    pub(crate) fn reveal_terms(&self, terms: Terms) {
        if terms > self.terms() {
            self.with_details(|details| details.terms = terms);
        }
    }

    /// For a variable: the axes along which a gradient has been `Partial`, so that its replicas see different data.
    pub(crate) fn data_parallel_axes(&self) -> Axes {
        self.details.lock().as_ref().map_or(Axes::NONE, |details| details.data_parallel_axes)
    }

    pub(crate) fn add_data_parallel_axis(&self, axis: usize) {
        self.with_details(|details| details.data_parallel_axes = details.data_parallel_axes.with(axis));
    }

    /// Grows with every write through `to_local()`, and perhaps with others. Each rank has its own count.
    pub(super) fn local_writes(&self) -> i64 {
        self.details.lock().as_ref().map_or(0, |details| details.local_writes())
    }
}

impl Replica for Memory {
    fn variable_name(&self) -> Option<&'static str> {
        self.name().text()
    }

    fn history(&self) -> &History {
        &self.history
    }
}
