//! The fingerprint of a tensor's memory, which its views share and its writes change.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::call::Effect;
use crate::error::Blame;
use crate::fingerprint::{Fingerprint, Unshared};
use crate::trace::Label;
use crate::{Error, Reduce};

/// Marks a number that the ranks reduced from different tensors. It is wrong, unless later terms cancel the difference.
///
/// Let the fingerprints of `a` and `b` be 5 and 7. Rank 0 computes `a.sum() + b.sum()`, and rank 1 begins with `b`.
///
/// 1. The first all-reduce compares 5 and 7. Its result has the discrepancy 7 - 5 = 2, and cannot be read.
/// 2. The second compares 7 and 5, so its result has the discrepancy -2.
/// 3. Their sum has the discrepancy 0. It holds each rank's part of each tensor once, so it is right and loses the mark.
#[derive(Clone)]
pub(crate) struct PendingMismatch {
    /// The only way in which the value may be combined with others; `None` if nothing can cancel the difference.
    pub reduce: Option<Reduce>,
    pub discrepancy: Fingerprint,
    /// The error for any other use.
    pub blame: Blame,
}

impl PendingMismatch {
    pub(crate) fn error(&self) -> Error {
        Error::from_blame(self.blame.clone())
    }
}

/// What a reduction over `dim` of a stack reads in place of the stack, so that the order of the stacked tensors does not count.
#[derive(Clone)]
pub(crate) struct Stacked {
    pub dim: usize,
    pub terms: Fingerprint,
    pub mismatch: Option<PendingMismatch>,
}

/// What the check knows of a few tensors beyond their fingerprints. A write drops the notes.
#[derive(Clone, Default)]
pub(crate) struct Notes {
    pub mismatch: Option<PendingMismatch>,
    /// The tensor was plain until a term with a mismatch was added to it. It becomes plain again when the mismatch cancels.
    pub was_plain: bool,
    pub stacked: Option<Stacked>,
    /// All elements are one number.
    pub uniform: bool,
}

/// After so many spans that were written one behind the other, the next ones join the last. A key/value cache would otherwise add one
/// for every token.
const LONGEST_RUN: usize = 1024;

/// Memory that was written through a view.
#[derive(Clone, Copy)]
struct Span {
    end: i64,
    /// What it adds to the fingerprint.
    part: Fingerprint,
    /// How many spans were written before it, each ending where the next begins.
    run: usize,
}

#[derive(Default)]
struct Details {
    notes: Notes,
    /// By their starts. They do not overlap, so ranks may write different spans in any order.
    spans: BTreeMap<i64, Span>,
}

impl Details {
    fn overlapping(&self, range: &Range<i64>) -> impl Iterator<Item = (i64, Span)> {
        let before_end = self.spans.range(..range.end).rev();
        before_end.map(|(&start, &span)| (start, span)).take_while(|(_, span)| span.end > range.start)
    }

    fn insert(&mut self, range: Range<i64>, part: Fingerprint) {
        let previous = self.spans.range_mut(..range.start).next_back().map(|(_, span)| span);
        match previous.filter(|previous| previous.end == range.start) {
            Some(previous) if previous.run == LONGEST_RUN => {
                (previous.end, previous.part) = (range.end, previous.part + part)
            }
            previous => {
                let run = previous.map_or(0, |previous| previous.run + 1);
                self.spans.insert(range.start, Span { end: range.end, part, run });
            }
        }
    }
}

/// One thread of a rank uses it at a time, so its atomics need no ordering.
///
/// A `view` in its methods is the hash of the ops that lead from the memory's first tensor to a view, or 0 for that tensor. A `span`
/// gives the elements of the global memory that the view covers, and is seldom called.
pub(crate) struct History {
    calls: AtomicU64,
    data: AtomicU64,
    inputs: AtomicU64,
    unshared: AtomicU64,
    has_details: AtomicBool,
    /// Whether the rank's [`Replicas`](super::Replicas) hold the memory.
    pub(super) is_tracked: AtomicBool,
    details: Mutex<Option<Box<Details>>>,
}

impl History {
    #[inline]
    pub(crate) fn new(label: &Label) -> Self {
        let Fingerprint { calls, data, inputs } = label.fingerprint;
        let [calls, data, inputs, unshared] = [calls, data, inputs, label.unshared.0].map(AtomicU64::new);
        let (has_details, is_tracked, details) = Default::default();
        Self { calls, data, inputs, unshared, has_details, is_tracked, details }
    }

    #[inline]
    pub(crate) fn unshared(&self) -> Unshared {
        Unshared(self.unshared.load(Relaxed))
    }

    /// The fingerprint of all of the memory.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.fingerprint_of(0, || 0..i64::MAX)
    }

    #[inline]
    pub(crate) fn fingerprint_of(&self, view: u64, span: impl FnOnce() -> Range<i64>) -> Fingerprint {
        let mut memory = Fingerprint {
            calls: self.calls.load(Relaxed),
            data: self.data.load(Relaxed),
            inputs: self.inputs.load(Relaxed),
        };
        if self.has_details() {
            memory = memory + self.with_details(|details| details.overlapping(&span()).map(|(_, it)| it.part).sum());
        }
        if view == 0 { memory } else { memory.with(view) }
    }

    /// Whether the memory has notes, or has been written through a view.
    #[inline]
    pub(crate) fn has_details(&self) -> bool {
        self.has_details.load(Relaxed)
    }

    fn with_details<T>(&self, f: impl FnOnce(&mut Details) -> T) -> T {
        f(self.details.lock().get_or_insert_default())
    }

    pub(crate) fn notes(&self) -> Notes {
        if self.has_details() { self.with_details(|details| details.notes.clone()) } else { Notes::default() }
    }

    pub(crate) fn set_notes(&self, notes: Notes) {
        if notes.mismatch.is_some() || notes.stacked.is_some() || notes.uniform {
            self.with_details(|details| details.notes = notes);
            self.has_details.store(true, Relaxed);
        }
    }

    /// Records that a call with this label has written a view.
    #[inline]
    pub(crate) fn write(&self, label: &Label, effect: Effect, view: u64, span: impl FnOnce() -> Range<i64>) {
        let fingerprint = label.fingerprint;
        self.unshared.store(label.unshared.0, Relaxed);
        if view != 0 {
            return self.write_span(fingerprint, effect, view, span());
        }
        if self.has_details() {
            self.has_details.store(false, Relaxed);
            *self.details.lock() = None;
        }
        self.calls.store(fingerprint.calls, Relaxed);
        self.data.store(fingerprint.data, Relaxed);
        self.inputs.store(fingerprint.inputs, Relaxed);
    }

    #[cold]
    fn write_span(&self, fingerprint: Fingerprint, effect: Effect, view: u64, span: Range<i64>) {
        self.has_details.store(true, Relaxed);
        self.with_details(|details| {
            details.notes = Notes::default();
            let (mut merged, mut before) = (span.clone(), Fingerprint::NONE);
            for (start, Span { end, part, .. }) in details.overlapping(&span).collect::<Vec<_>>() {
                details.spans.remove(&start);
                (merged, before) = (merged.start.min(start)..merged.end.max(end), before + part);
            }
            let part = match effect.added {
                Some(added) => before + added.with(view),
                None => before.with(view).then(fingerprint),
            };
            if !merged.is_empty() {
                details.insert(merged, part);
            }
        });
    }
}
