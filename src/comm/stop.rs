//! Turns a signal to any process of a job into one answer on all its ranks.
//!
//! Each rank catches its own signals, and the ranks pool them in a collective. A launcher takes part in no collective, so it
//! talks with its ranks through the [`Relay`] in their shared memory.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{mem, thread};

use super::group::Group;
use super::links::Links;
use super::shared::Relay;
use super::signals::Catcher;
use super::stopwatch::TICK;
use crate::{Error, Result};

/// One rank's side.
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
        let catcher = match &self.catcher {
            Some(catcher) => catcher,
            None => self.catcher.insert(start_catching(links)?),
        };
        let relay = links.host.relay();
        self.agreed = world.any("should_stop", catcher.has_request() || relay.requested.load(SeqCst))?;
        // A joined job's hosts may get one request seconds apart, so there each process counts only its own signals.
        if self.agreed && relay.has_launcher.load(SeqCst) {
            relay.requested.store(true, SeqCst);
            catcher.adopt_request();
        }
        Ok(self.agreed)
    }

    /// Gives the signals back to the program.
    pub(crate) fn end(&mut self, links: &Links) {
        self.ended = true;
        let catcher = self.catcher.take();
        // A launched rank only exits from here on. To die of a signal meanwhile would fail the ranks that still work.
        let relay = links.host.relay();
        if relay.has_launcher.load(SeqCst) {
            relay.requested.fetch_or(catcher.as_ref().is_some_and(Catcher::has_request), SeqCst);
            mem::forget(catcher);
        }
    }
}

/// Returns when this process catches signals, and its launcher too if it has one.
fn start_catching(links: &Links) -> Result<Catcher> {
    let (host, rank, relay) = (links.host.clone(), links.rank, links.host.relay());
    let is_joined = links.network.is_some() && !relay.has_launcher.load(SeqCst);
    let catcher = Catcher::start(move || {
        // Other hosts cannot see this process die, so its watchdog gets the time to tell them.
        if is_joined {
            host.fail(Error::Rank { rank, cause: "was ended by a second signal".into() });
            thread::sleep(3 * TICK);
        }
    })?;
    relay.ranks_catch.store(true, SeqCst);
    while relay.has_launcher.load(SeqCst) && !relay.launcher_catches.load(SeqCst) {
        links.host.check()?;
        thread::sleep(Duration::from_millis(2));
    }
    Ok(catcher)
}

/// The launcher's side.
pub(crate) struct LauncherStop<'a> {
    relay: &'a Relay,
    catcher: Option<Catcher>,
}

impl<'a> LauncherStop<'a> {
    /// It must be made before the ranks start.
    pub(crate) fn new(relay: &'a Relay) -> Self {
        relay.has_launcher.store(true, SeqCst);
        Self { relay, catcher: None }
    }

    /// Catches signals once a rank does, and passes a request on in either direction. The launcher calls it again and again.
    pub(crate) fn attend(&mut self) -> Result<()> {
        match &self.catcher {
            None if self.relay.ranks_catch.load(SeqCst) => {
                // The kernel kills the ranks when their launcher dies.
                let catcher = self.catcher.insert(Catcher::start(|| {})?);
                // The ranks' first answer already tells of a request from an earlier job.
                self.relay.requested.fetch_or(catcher.has_request(), SeqCst);
                self.relay.launcher_catches.store(true, SeqCst);
            }
            Some(catcher) if catcher.has_request() => self.relay.requested.store(true, SeqCst),
            Some(catcher) if self.relay.requested.load(SeqCst) => catcher.adopt_request(),
            _ => {}
        }
        Ok(())
    }
}

impl Drop for LauncherStop<'_> {
    /// A rank's request stays with the launcher, for its later jobs.
    fn drop(&mut self) {
        if let Some(catcher) = self.catcher.as_ref().filter(|_| self.relay.requested.load(SeqCst)) {
            catcher.adopt_request();
        }
    }
}
