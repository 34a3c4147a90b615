//! Waits for c10d, and finds the rank to blame when a wait fails.
//!
//! c10d never names that rank. So the waiting rank starts a *roll call* in the job's store, and every rank's watchdog
//! answers with its rank's progress.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::job_store::JobStore;
use crate::comm::call::CollectiveCall;
use crate::comm::shared::Endpoint;
use crate::comm::stopwatch::{Stopwatch, TICK};
use crate::error::without_cpp_stack;
use crate::ffi::c10d::ProcessGroup;
use crate::ffi::devices::Event;
use crate::{Error, Result};

/// How long a rank has to answer before it counts as lost.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// A rank's answer to a roll call.
#[derive(Clone, Default, Serialize, Deserialize)]
struct RankProgress {
    /// The number of the last roll call that the rank has answered.
    roll: usize,
    /// How many collectives the rank has entered in each group.
    entered: HashMap<String, u64>,
    /// The digest and the text of the call in which the rank has been waiting for a while.
    waits_in: Option<(u64, String)>,
    /// Whether NCCL has yet to take its latest collective.
    is_enqueueing: bool,
}

impl RankProgress {
    fn has_entered(&self, group: &str, count: u64) -> bool {
        self.entered.get(group).is_some_and(|&entered| entered >= count)
    }
}

/// A group's name, and the number of a collective in it.
type Position<'a> = (&'a str, u64);

/// A collective that this rank has entered, as the `count`th of its group.
#[derive(Clone)]
struct EnteredCall {
    group: String,
    count: u64,
    members: Vec<usize>,
    digest: u64,
    text: String,
    began: Stopwatch,
}

impl EnteredCall {
    fn new(call: &CollectiveCall, (group, count): Position, began: Stopwatch) -> Self {
        let (members, digest, text) = (call.members.into(), call.digest(), call.to_string());
        Self { group: group.into(), count, members, digest, text, began }
    }
}

/// Detects failed and stalled ranks, for one rank of a job that uses c10d.
pub(crate) struct Monitor {
    pub store: Arc<JobStore>,
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) rank: usize,
    size: usize,
    pub(super) timeout: Duration,
    progress: Mutex<RankProgress>,
    /// The collectives that the GPU may not have finished, the oldest first, each with the event that marks its end, and its group.
    in_flight: Mutex<VecDeque<(EnteredCall, Event, Weak<ProcessGroup>)>>,
    /// The collective that the rank is giving to NCCL. That blocks if NCCL must connect first, as it does for each algorithm.
    enqueueing: Mutex<Option<EnteredCall>>,
}

impl Monitor {
    pub(crate) fn new(
        store: Arc<JobStore>,
        endpoint: Arc<Endpoint>,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Arc<Self> {
        let (progress, in_flight, enqueueing) = Default::default();
        Arc::new(Self { store, endpoint, rank, size, timeout, progress, in_flight, enqueueing })
    }

    /// Polls `done`, which may block for a tick, until the other members have done their part. A failure ends the job.
    pub(super) fn wait(
        &self,
        call: &CollectiveCall,
        position: Position,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        log::trace!("the host waits for the network in {call}");
        let began = Stopwatch::start();
        let mut entered = None;
        let mut poll = || loop {
            let outcome = done();
            if let Ok(true) = outcome {
                return Ok(());
            }
            let entered = entered.get_or_insert_with(|| EnteredCall::new(call, position, began));
            self.progress.lock().waits_in.get_or_insert_with(|| (entered.digest, entered.text.clone()));
            self.endpoint.set_waiting_in_c10d(true);
            self.check_progress(entered, outcome.err())?;
        };
        let result = poll().map_err(|error| self.endpoint.fail(error));
        self.progress.lock().waits_in = None;
        self.endpoint.set_waiting_in_c10d(false);
        result
    }

    /// As [`wait`](Self::wait), for a collective that is queued on a GPU and finishes at `end`. The rank goes on, and
    /// would block in some later libtorch call, so its watchdog polls the event instead.
    pub(super) fn track_on_gpu(
        &self,
        call: &CollectiveCall,
        position: Position,
        end: Event,
        group: Weak<ProcessGroup>,
    ) {
        self.in_flight.lock().push_back((EnteredCall::new(call, position, Stopwatch::start()), end, group));
    }

    /// Runs `f`, which gives NCCL a collective, while the watchdog times it.
    pub(super) fn enqueueing<T>(&self, call: &CollectiveCall, position: Position, f: impl FnOnce() -> T) -> T {
        *self.enqueueing.lock() = Some(EnteredCall::new(call, position, Stopwatch::start()));
        let _clear = scopeguard::guard((), |()| *self.enqueueing.lock() = None);
        f()
    }

    /// Ends the job, because c10d has refused this rank's call.
    pub(super) fn fail_in(&self, call: &CollectiveCall, error: &Error) -> Error {
        let cause = format!("failed in {call}: {}", without_cpp_stack(&error.to_string()));
        self.endpoint.fail(Error::Rank { rank: self.rank, cause })
    }

    /// Counts one more collective of this group, and returns its number.
    pub(super) fn enter(&self, group: &str) -> u64 {
        *self.progress.lock().entered.entry(group.into()).and_modify(|count| *count += 1).or_insert(1)
    }

    /// Fails if an unfinished collective can never finish, has timed out, or has failed with `c10d_error`.
    fn check_progress(&self, entered: &EnteredCall, c10d_error: Option<Error>) -> Result<()> {
        self.endpoint.check()?;
        self.check_early_returns(entered)?;
        if c10d_error.is_some() || entered.began.elapsed() > self.timeout {
            return Err(self.blame(entered, c10d_error));
        }
        Ok(())
    }

    /// The oldest collective that the GPU has not finished, with NCCL's error if it never will. Fails if the GPU has, as after an
    /// assertion in a kernel.
    fn unfinished(&self) -> Result<Option<(EnteredCall, Option<Error>)>> {
        let mut in_flight = self.in_flight.lock();
        while let Some((entered, end, group)) = in_flight.front() {
            let has_passed = end.has_passed().map_err(|error| {
                let cause =
                    format!("failed on its GPU, near {}: {}", entered.text, without_cpp_stack(&error.to_string()));
                Error::Rank { rank: self.rank, cause }
            });
            if !has_passed? {
                return Ok(Some((entered.clone(), group.upgrade().and_then(|group| group.check().err()))));
            }
            in_flight.pop_front();
        }
        Ok(self.enqueueing.lock().clone().map(|entered| (entered, None)))
    }

    /// One round of the watchdog: passes failures between this machine and the others, answers roll calls, and checks
    /// the GPU's collectives.
    pub(crate) fn poll_failures(&self) -> Result<()> {
        self.endpoint.check()?;
        if let Some(error) = self.store.failure()? {
            return Err(error);
        }
        self.answer()?;
        if let Some((entered, nccl_error)) = self.unfinished()? {
            self.check_progress(&entered, nccl_error)?;
        }
        Ok(())
    }

    fn answer(&self) -> Result<()> {
        let roll = self.store.get("roll")?.unwrap_or(0);
        if roll > std::mem::replace(&mut self.progress.lock().roll, roll) {
            let mut answer = self.progress.lock().clone();
            let on_gpu = self.unfinished()?.map(|(entered, _)| (entered.digest, entered.text));
            answer.waits_in = on_gpu.or(answer.waits_in).or_else(|| self.endpoint.blocked_call());
            answer.is_enqueueing = self.enqueueing.lock().is_some();
            self.store.set(&format!("answer/{}", self.rank), &answer)?;
        }
        Ok(())
    }

    /// Waits until every rank and this rank's GPU have finished. Another rank may have more work to do, so the wait has
    /// no time limit as long as all ranks are alive.
    pub(crate) fn finish(&self) -> Result<()> {
        let progress = self.progress.lock().clone();
        self.store.set(&format!("finished/{}", self.rank), &progress)?;
        let mut since = Stopwatch::start();
        let mut all_finished = self.store.increment("finished")? == self.size;
        while !all_finished || self.unfinished()?.is_some() {
            thread::sleep((since.elapsed() / 4).min(TICK));
            self.endpoint.check()?;
            if since.elapsed() > self.timeout {
                let answers = self.roll_call()?;
                let lost = |&rank: &usize| answers[rank].is_none() && matches!(self.finished(rank), Ok(None));
                if let Some(rank) = (0..self.size).find(lost) {
                    return Err(Error::Rank { rank, cause: "was lost before it finished".into() });
                }
                since = Stopwatch::start();
            }
            all_finished = self.store.get("finished")? == Some(self.size);
        }
        Ok(())
    }

    fn finished(&self, rank: usize) -> Result<Option<RankProgress>> {
        self.store.get(&format!("finished/{rank}"))
    }

    /// Fails if a member has finished without entering the collective.
    fn check_early_returns(&self, EnteredCall { group, count, members, text: call, .. }: &EnteredCall) -> Result<()> {
        if self.store.get::<usize>("finished")?.is_none() {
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

    fn roll_call(&self) -> Result<Vec<Option<RankProgress>>> {
        let (roll, began) = (self.store.increment("roll")?, Stopwatch::start());
        let mut answers = vec![None; self.size];
        while answers.iter().any(Option::is_none) && began.elapsed() < ROLL_CALL_TIMEOUT {
            thread::sleep(TICK / 4);
            self.endpoint.check()?;
            // The caller may be the watchdog itself.
            self.answer()?;
            for (rank, answer) in answers.iter_mut().enumerate().filter(|(_, answer)| answer.is_none()) {
                *answer = self.store.get(&format!("answer/{rank}"))?.filter(|its: &RankProgress| its.roll >= roll);
            }
        }
        Ok(answers)
    }

    /// The error that says why the collective timed out, or failed with `c10d_error`.
    fn blame(
        &self,
        EnteredCall { group, count, members, text: call, .. }: &EnteredCall,
        c10d_error: Option<Error>,
    ) -> Error {
        let answers = match self.roll_call() {
            Ok(answers) => answers,
            Err(error) => return error,
        };
        let waited = format!("rank {} waited {:?} in {call}", self.rank, self.timeout);
        if let Some(rank) = answers.iter().position(Option::is_none) {
            let cause = match c10d_error {
                Some(_) => format!("was lost, while rank {} waits in {call}", self.rank),
                None => format!("stalled or was lost: {waited}"),
            };
            return Error::Rank { rank, cause };
        }
        if let Some(error) = c10d_error {
            return Error::Rank { rank: self.rank, cause: format!("failed in {call}: {error}") };
        }
        let answers: Vec<RankProgress> = answers.into_iter().flatten().collect();
        let absent = members.iter().copied().filter(|&rank| !answers[rank].has_entered(group, *count));
        // Blame a rank that is neither waiting nor finished, preferably a member that has not entered the collective. A
        // missing member that is itself waiting is held up by such a rank.
        let is_busy = |&rank: &usize| answers[rank].waits_in.is_none() && matches!(self.finished(rank), Ok(None));
        if let Some(rank) = absent.chain(0..self.size).find(is_busy) {
            return Error::Rank { rank, cause: format!("stalled: {waited}") };
        }
        let is_connecting = |&rank: &usize| answers[rank].is_enqueueing;
        let has_entered = |&rank: &usize| answers[rank].has_entered(group, *count);
        if let Some(rank) = members.iter().copied().find(is_connecting).filter(|_| members.iter().all(has_entered)) {
            let remedy = "NCCL_DEBUG=INFO shows where, and NCCL_SOCKET_IFNAME chooses its interface";
            return Error::Rank { rank, cause: format!("cannot connect through NCCL: {waited}; {remedy}") };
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
