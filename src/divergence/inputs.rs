//! A rank's log of the plain tensors and numbers that recently went into its fingerprints.
//!
//! A fingerprint only says that some bits differ. When it does, the ranks' logs tell which, and whether by more than
//! rounding.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::fingerprint::{Fingerprint, Sample};

const MOST_SAMPLES: usize = 1024;
const MOST_NUMBERS: usize = 8192;

/// A datum under the `calls` of the fingerprint that took it in, which ranks that make the same call share.
pub(super) type Keyed<T> = (u64, T);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scalar {
    pub op: Cow<'static, str>,
    pub bits: u64,
}

/// The last `MOST` items.
struct Recent<T, const MOST: usize> {
    items: VecDeque<Keyed<T>>,
    /// How many there have been.
    count: usize,
}

impl<T: Clone, const MOST: usize> Recent<T, MOST> {
    fn new() -> Mutex<Self> {
        Mutex::new(Self { items: VecDeque::new(), count: 0 })
    }

    #[inline]
    fn push(&mut self, key: u64, item: T) {
        if self.items.len() == MOST {
            self.items.pop_front();
        }
        self.items.push_back((key, item));
        self.count += 1;
    }

    /// Those after the first `seen`, which then counts them too.
    fn since(&self, seen: &mut usize) -> Vec<Keyed<T>> {
        let new = self.count - std::mem::replace(seen, self.count);
        self.items.range(self.items.len().saturating_sub(new)..).cloned().collect()
    }
}

/// How much of a log some ranks have already compared.
#[derive(Default)]
pub(crate) struct Cursor {
    samples: usize,
    numbers: usize,
}

pub(crate) struct InputLog {
    /// False if the user has turned the comparison off.
    pub enabled: bool,
    samples: Mutex<Recent<Sample, MOST_SAMPLES>>,
    numbers: Mutex<Recent<Scalar, MOST_NUMBERS>>,
    rounds_differently: AtomicBool,
    /// How many ops have failed on values that only some ranks hold, and the last one's error.
    faults: AtomicU64,
    last_fault: Mutex<String>,
    /// Why the ranks' data last differed. The comparison that found it may have ended in a pending mismatch, and not in an error.
    pub(super) last_cause: Mutex<Option<String>>,
}

impl InputLog {
    pub(crate) fn new(enabled: bool) -> Self {
        let (rounds_differently, faults, last_fault, last_cause) = Default::default();
        Self {
            enabled,
            samples: Recent::new(),
            numbers: Recent::new(),
            rounds_differently,
            faults,
            last_fault,
            last_cause,
        }
    }

    pub(super) fn add_sample(&self, key: u64, sample: Sample) {
        self.samples.lock().push(key, sample);
    }

    /// The fingerprint of a call that has also drawn random values with this key.
    pub(crate) fn with_draw(&self, call: Fingerprint, key: u64) -> Fingerprint {
        self.add_sample(call.calls, Sample::of_draw(key));
        call.with_data(key)
    }

    #[inline]
    pub(super) fn add_numbers(&self, key: u64, op: &'static str, numbers: &[f64]) {
        let mut recent = self.numbers.lock();
        for (position, number) in (0..).zip(numbers) {
            recent.push(key.wrapping_add(position), Scalar { op: op.into(), bits: number.to_bits() });
        }
    }

    pub(super) fn since(&self, cursor: &mut Cursor) -> (Vec<Keyed<Sample>>, Vec<Keyed<Scalar>>) {
        (self.samples.lock().since(&mut cursor.samples), self.numbers.lock().since(&mut cursor.numbers))
    }

    /// Whether some ranks' floats have been seen to differ by rounding. Their fingerprints' `data` then differs for good,
    /// and only the logs can tell a real difference.
    pub(crate) fn rounds_differently(&self) -> bool {
        self.rounds_differently.load(Relaxed)
    }

    pub(super) fn note_rounding(&self) {
        self.rounds_differently.store(true, Relaxed);
    }

    /// Notes an error that other ranks may not have had. The next collective tells them, even if this rank catches it.
    pub(crate) fn note_fault(&self, error: String) {
        *self.last_fault.lock() = error;
        self.faults.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub(super) fn last_fault(&self) -> String {
        self.last_fault.lock().clone()
    }
}
