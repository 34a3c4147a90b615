//! Waits for c10d, and finds the rank to blame when a wait fails.
//!
//! c10d never names that rank. So the waiting rank starts a roll call, which every rank's watchdog answers with where
//! its rank is.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::board::Board;
use crate::comm::call::CollectiveCall;
use crate::comm::shared::Endpoint;
use crate::comm::stopwatch::{Stopwatch, TICK};
use crate::ffi::devices::Event;
use crate::{Error, Result};

/// How long a rank has to answer before it counts as lost.
const PATIENCE: Duration = Duration::from_secs(2);

/// A rank's answer to a roll call.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Whereabouts {
    /// The last roll call that this answers.
    roll: usize,
    /// How many times it has waited in each group.
    entered: HashMap<String, u64>,
    /// The digest and the text of the call that it has waited in for a while.
    waits_in: Option<(u64, String)>,
}

impl Whereabouts {
    fn has_entered(&self, group: &str, count: u64) -> bool {
        self.entered.get(group).is_some_and(|&entered| entered >= count)
    }
}

/// A collective that this rank has entered, as the `count`th of its group.
#[derive(Clone)]
struct Entered {
    group: String,
    count: u64,
    members: Vec<usize>,
    digest: u64,
    text: String,
    began: Stopwatch,
}

impl Entered {
    fn new(call: &CollectiveCall, group: &str, count: u64, began: Stopwatch) -> Self {
        let (members, digest, text) = (call.members.into(), call.digest(), call.to_string());
        Self { group: group.into(), count, members, digest, text, began }
    }
}

/// One rank's watch over the other ranks of a job that uses c10d.
pub(crate) struct Monitor {
    pub board: Arc<Board>,
    pub(super) host: Arc<Endpoint>,
    pub(super) rank: usize,
    size: usize,
    pub(super) timeout: Duration,
    whereabouts: Mutex<Whereabouts>,
    /// The collectives that the GPU may not have finished, the oldest first, each with its end.
    in_flight: Mutex<VecDeque<(Entered, Event)>>,
}

impl Monitor {
    pub(crate) fn new(
        board: Arc<Board>,
        host: Arc<Endpoint>,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Arc<Self> {
        Arc::new(Self { board, host, rank, size, timeout, whereabouts: <_>::default(), in_flight: <_>::default() })
    }

    /// Polls `done`, which may block for a tick, until the other members have done their part. A failure ends the job.
    pub(super) fn wait(
        &self,
        call: &CollectiveCall,
        group: &str,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (count, began, mut entered) = (self.enter(group), Stopwatch::start(), None);
        let mut poll = || loop {
            let outcome = done();
            if let Ok(true) = outcome {
                return Ok(());
            }
            let entered = entered.get_or_insert_with(|| Entered::new(call, group, count, began));
            self.whereabouts.lock().waits_in.get_or_insert_with(|| (entered.digest, entered.text.clone()));
            self.host.wait_elsewhere(true);
            self.bear_with(entered, outcome.err())?;
        };
        let result = poll().map_err(|error| self.host.fail(error));
        self.whereabouts.lock().waits_in = None;
        self.host.wait_elsewhere(false);
        result
    }

    /// As [`wait`](Self::wait), for a collective that a GPU has been given and finishes at `end`. The rank goes on, and will
    /// block in some later call of libtorch's, so its watchdog does the looking.
    pub(super) fn follow(&self, call: &CollectiveCall, group: &str, end: Event) {
        let entered = Entered::new(call, group, self.enter(group), Stopwatch::start());
        self.in_flight.lock().push_back((entered, end));
    }

    /// Counts a collective of this group's, and returns its number.
    pub(super) fn enter(&self, group: &str) -> u64 {
        *self.whereabouts.lock().entered.entry(group.into()).and_modify(|count| *count += 1).or_insert(1)
    }

    /// Fails if a collective that has not ended never will, has taken too long, or `broke` with an error of c10d's.
    fn bear_with(&self, entered: &Entered, broke: Option<Error>) -> Result<()> {
        self.host.check()?;
        self.check_early_returns(entered)?;
        if broke.is_some() || entered.began.elapsed() > self.timeout {
            return Err(self.blame(entered, broke));
        }
        Ok(())
    }

    /// The collective that the GPU has reached, if it has any left to do.
    fn unfinished(&self) -> Option<Entered> {
        let mut in_flight = self.in_flight.lock();
        // A GPU that has failed has nothing left to do. The rank's own next call reports that, with its place.
        while in_flight.front().is_some_and(|(_, end)| end.has_passed().unwrap_or(true)) {
            in_flight.pop_front();
        }
        in_flight.front().map(|(entered, _)| entered.clone())
    }

    /// The watchdog's duty: passes failures between this machine and the others, answers roll calls, and watches the GPU.
    pub(crate) fn attend(&self) -> Result<()> {
        self.host.check()?;
        self.board.failure()?.map_or(Ok(()), Err)?;
        self.answer()?;
        self.unfinished().map_or(Ok(()), |entered| self.bear_with(&entered, None))
    }

    fn answer(&self) -> Result<()> {
        let roll = self.board.get("roll")?.unwrap_or(0);
        if roll > std::mem::replace(&mut self.whereabouts.lock().roll, roll) {
            let mut answer = self.whereabouts.lock().clone();
            let on_gpu = self.unfinished().map(|entered| (entered.digest, entered.text));
            answer.waits_in = on_gpu.or(answer.waits_in).or_else(|| self.host.sleeps_in());
            self.board.set(&format!("answer/{}", self.rank), &answer)?;
        }
        Ok(())
    }

    /// Waits until every rank and this one's GPU have finished, for as long as all are alive: one may have more to do.
    pub(crate) fn finish(&self) -> Result<()> {
        let whereabouts = self.whereabouts.lock().clone();
        self.board.set(&format!("finished/{}", self.rank), &whereabouts)?;
        let (mut since, mut all) = (Stopwatch::start(), self.board.increment("finished")? == self.size);
        while !all || self.unfinished().is_some() {
            thread::sleep((since.elapsed() / 4).min(TICK));
            self.host.check()?;
            if since.elapsed() > self.timeout {
                let answers = self.roll_call()?;
                let lost = |&rank: &usize| answers[rank].is_none() && matches!(self.finished(rank), Ok(None));
                if let Some(rank) = (0..self.size).find(lost) {
                    return Err(Error::Rank { rank, cause: "was lost before it finished".into() });
                }
                since = Stopwatch::start();
            }
            all = self.board.get("finished")? == Some(self.size);
        }
        Ok(())
    }

    fn finished(&self, rank: usize) -> Result<Option<Whereabouts>> {
        self.board.get(&format!("finished/{rank}"))
    }

    /// Fails if a member has finished without entering the collective.
    fn check_early_returns(&self, Entered { group, count, members, text: call, .. }: &Entered) -> Result<()> {
        if self.board.get::<usize>("finished")?.is_none() {
            return Ok(());
        }
        for &rank in members {
            if self.finished(rank)?.is_some_and(|its| !its.has_entered(group, *count)) {
                return Err(Error::Rank {
                    rank,
                    cause: format!("returned early, while rank {} waits in {call}", self.rank),
                });
            }
        }
        Ok(())
    }

    fn roll_call(&self) -> Result<Vec<Option<Whereabouts>>> {
        let (roll, began) = (self.board.increment("roll")?, Stopwatch::start());
        let mut answers = vec![None; self.size];
        while answers.iter().any(Option::is_none) && began.elapsed() < PATIENCE {
            thread::sleep(TICK / 4);
            self.host.check()?;
            // The caller may be the watchdog itself.
            self.answer()?;
            for (rank, answer) in answers.iter_mut().enumerate().filter(|(_, answer)| answer.is_none()) {
                *answer = self.board.get(&format!("answer/{rank}"))?.filter(|its: &Whereabouts| its.roll >= roll);
            }
        }
        Ok(answers)
    }

    /// Why the collective timed out, or `broke` with an error of c10d's.
    fn blame(&self, Entered { group, count, members, text: call, .. }: &Entered, broke: Option<Error>) -> Error {
        let answers = match self.roll_call() {
            Ok(answers) => answers,
            Err(error) => return error,
        };
        let waited = format!("rank {} waited {:?} in {call}", self.rank, self.timeout);
        if let Some(rank) = answers.iter().position(Option::is_none) {
            let cause = match broke {
                Some(_) => format!("was lost, while rank {} waits in {call}", self.rank),
                None => format!("stalled or was lost: {waited}"),
            };
            return Error::Rank { rank, cause };
        }
        if let Some(error) = broke {
            return Error::Job(format!("{call} failed on rank {}: {error}", self.rank));
        }
        let answers: Vec<Whereabouts> = answers.into_iter().flatten().collect();
        let absent = members.iter().copied().filter(|&rank| !answers[rank].has_entered(group, *count));
        // Blame a rank that neither waits nor has finished, an absent member first. An absent member that is itself
        // waiting is held up by such a rank.
        let is_busy = |&rank: &usize| answers[rank].waits_in.is_none() && matches!(self.finished(rank), Ok(None));
        if let Some(rank) = absent.chain(0..self.size).find(is_busy) {
            return Error::Rank { rank, cause: format!("stalled: {waited}") };
        }
        let mut digests = HashSet::new();
        let waits = answers.iter().enumerate().filter_map(|(rank, answer)| Some((rank, answer.waits_in.as_ref()?)));
        let different = waits.filter(|(_, (digest, _))| digests.insert(*digest)).take(8);
        let calls: Vec<String> = different.map(|(rank, (_, call))| format!("rank {rank} entered {call}")).collect();
        Error::Job(match calls.len() {
            0 | 1 => format!("the network is stuck or too slow: {waited}, which all its ranks have entered"),
            _ => format!("the ranks wait for each other: {}; all ranks must make the same calls", calls.join(", ")),
        })
    }
}
