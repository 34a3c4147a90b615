//! Turns a signal to any process of a job into one answer on all its ranks.
//!
//! Each rank catches its own signals, and a collective tells all ranks whether any of them has caught one.

use std::thread;

use super::communicator::Communicator;
use super::group::Group;
use super::settings::JobKind;
use super::signals::{SignalGuard, adopt_stop_request, has_stop_request};
use super::stopwatch::TICK;
use crate::{Error, Result};

/// One rank's state for `World::should_stop`.
#[derive(Default)]
pub(crate) struct RankStop {
    /// Present from the first call of `should_stop` until the job ends.
    signal_guard: Option<SignalGuard>,
    agreed: bool,
    ended: bool,
}

impl RankStop {
    /// Whether any process of the job has been asked to stop. `world` is the group of all ranks.
    pub(crate) fn should_stop(&mut self, communicator: &Communicator, world: &Group) -> Result<bool> {
        communicator.endpoint.check()?;
        if self.agreed {
            return Ok(true);
        }
        if self.ended {
            return Err(Error::Job("should_stop was called after its job had ended".into()));
        }
        if self.signal_guard.is_none() {
            self.signal_guard = Some(start_catching(communicator)?);
        }
        self.agreed = world.any("should_stop", has_stop_request())?;
        // The hosts of a joined job may get the same request seconds apart, so each of its processes counts only its
        // own signals.
        if self.agreed && communicator.settings.kind == JobKind::Launched {
            adopt_stop_request();
        }
        Ok(self.agreed)
    }

    /// Restores the program's own handling of the signals.
    pub(crate) fn end(&mut self) {
        self.ended = true;
        self.signal_guard = None;
    }
}

fn start_catching(communicator: &Communicator) -> Result<SignalGuard> {
    let (endpoint, rank, kind) = (communicator.endpoint.clone(), communicator.rank, communicator.settings.kind);
    SignalGuard::start(move || {
        // Other hosts cannot see this process die, so give its watchdog the time to tell them.
        if kind == JobKind::Joined {
            endpoint.fail(Error::Rank { rank, cause: "was ended by a second signal".into() });
            thread::sleep(3 * TICK);
        }
    })
}
