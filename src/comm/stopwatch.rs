//! The clock of timeouts. It stands still while the process is suspended, as a scheduler or Ctrl-Z does to a whole job.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How often a waiting rank, and its watchdog, look for failures and at the clock.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// c10d's own timeouts come this much after ours. They name no culprit, and their clock runs on while the job is suspended.
pub(crate) const MARGIN: Duration = Duration::from_secs(14 * 24 * 3600);

/// The most that the time between two looks counts for.
const LONGEST_GAP: Duration = TICK.saturating_mul(5);

/// The last look of any thread, and the time that has counted until then.
static CLOCK: Mutex<Option<(Instant, Duration)>> = Mutex::new(None);

/// Times a wait. The waiter must look at it every [`TICK`], or it runs slow.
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
