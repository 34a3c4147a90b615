//! The clock for timeouts. It stops while the process is suspended, as a whole job is by a scheduler or by Ctrl-Z.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How often a waiting rank and its watchdog check for failures and timeouts.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// c10d's own timeouts come this much after ours. They name no culprit, and their clock runs on while the job is suspended.
pub(crate) const MARGIN: Duration = Duration::from_secs(14 * 24 * 3600);

/// A longer gap between two readings of the clock counts as this long, since the process was probably suspended.
const LONGEST_GAP: Duration = TICK.saturating_mul(5);

/// When any thread last read the clock, and the total time counted until then.
static CLOCK: Mutex<Option<(Instant, Duration)>> = Mutex::new(None);

/// Times a wait. The waiter must read the stopwatch every [`TICK`], or it runs slow.
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch(Duration);

impl Stopwatch {
    pub(crate) fn start() -> Self {
        let mut clock = CLOCK.lock();
        let now = Instant::now();
        let counted = clock.map_or(Duration::ZERO, |(last, counted)| counted + (now - last).min(LONGEST_GAP));
        *clock = Some((now, counted));
        Self(counted)
    }

    pub(crate) fn elapsed(self) -> Duration {
        Self::start().0 - self.0
    }
}
