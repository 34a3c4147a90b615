//! Turns a signal to any process of a job into one answer on all its ranks.
//!
//! Each rank catches its own signals, and the ranks pool them in a collective.

use std::thread;

use super::group::Group;
use super::links::Links;
use super::settings::JobKind;
use super::signals::{Catcher, adopt_stop_request, has_stop_request};
use super::stopwatch::TICK;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct RankStop {
    /// From the first question until the job ends.
    catcher: Option<Catcher>,
    agreed: bool,
    ended: bool,
}

impl RankStop {
    /// Whether any process of the job has been asked to stop. `world` is the group of all ranks.
    pub(crate) fn ask(&mut self, links: &Links, world: &Group) -> Result<bool> {
        links.host.check()?;
        if self.agreed {
            return Ok(true);
        }
        if self.ended {
            return Err(Error::Job("should_stop was called after its job had ended".into()));
        }
        if self.catcher.is_none() {
            self.catcher = Some(start_catching(links)?);
        }
        self.agreed = world.any("should_stop", has_stop_request())?;
        // A joined job's hosts may get one request seconds apart, so there each process counts only its own signals.
        if self.agreed && links.settings.kind == JobKind::Launched {
            adopt_stop_request();
        }
        Ok(self.agreed)
    }

    /// Gives the signals back to the program.
    pub(crate) fn end(&mut self) {
        (self.ended, self.catcher) = (true, None);
    }
}

fn start_catching(links: &Links) -> Result<Catcher> {
    let (host, rank, kind) = (links.host.clone(), links.rank, links.settings.kind);
    Catcher::start(move || {
        // Other hosts cannot see this process die, so its watchdog gets the time to tell them.
        if kind == JobKind::Joined {
            host.fail(Error::Rank { rank, cause: "was ended by a second signal".into() });
            thread::sleep(3 * TICK);
        }
    })
}
