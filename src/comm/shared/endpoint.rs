//! The one primitive on shared memory, a *step*: every member of a group writes a slot, then reads all members' slots.
//!
//! Ranks count their steps for each pair of ranks, not for each group. So a group needs no memory of its own, and two
//! ranks that enter collectives of different groups still see each other's step and notice the mismatch.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::channels::Channels;
use super::deadlock::Deadlock;
use super::segment::{IN_C10D, RankStatus, SLOT, Segment, Topic};
use crate::comm::backend::{Channel, PostedFingerprint};
use crate::comm::call::{CollectiveCall, mismatch};
use crate::comm::stopwatch::{Stopwatch, TICK};
use crate::{Error, Result};

/// How long a rank that has a core to itself polls before it sleeps. Waking takes tens of microseconds.
const SPIN: Duration = Duration::from_micros(500);

/// One rank's use of its machine's segment.
pub(crate) struct Endpoint {
    segment: Arc<Segment>,
    /// The ranks on this machine, in ascending order. The segment knows them by their position here.
    ranks: Vec<usize>,
    me: usize,
    timeout: Duration,
    spin: Duration,
    progress: Mutex<Progress>,
    pub(super) channels: Channels,
}

struct Progress {
    step: u32,
    /// The number of steps shared with each rank.
    shared: Vec<u32>,
    /// For each of this rank's two slots: the ranks that read the slot last, each with its own step at that time.
    readers: [Vec<(usize, u32)>; 2],
}

impl Endpoint {
    pub(crate) fn new(segment: Arc<Segment>, ranks: Vec<usize>, rank: usize, timeout: Duration) -> Arc<Self> {
        let me = ranks.binary_search(&rank).expect("a rank is on its own machine");
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spin = if ranks.len() <= cores { SPIN } else { Duration::ZERO };
        let progress = Mutex::new(Progress { step: 0, shared: vec![0; ranks.len()], readers: <_>::default() });
        Arc::new(Self { channels: Channels::new(segment.clone()), segment, ranks, me, timeout, spin, progress })
    }

    /// This rank's position on its machine.
    pub(super) fn position(&self) -> usize {
        self.me
    }

    /// The position of `rank`, if it is on this machine.
    pub(super) fn position_of(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    /// The number of ranks on this machine, this one included.
    pub(crate) fn local_world_size(&self) -> usize {
        self.ranks.len()
    }

    /// Ends the job, and returns its first failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.segment.fail(error)
    }

    /// The job's first failure, if there has been one.
    pub(crate) fn check(&self) -> Result<()> {
        self.segment.check()
    }

    /// Tells the others that this rank will enter no more collectives.
    pub(crate) fn finish(&self) {
        self.segment.finish(self.me);
    }

    pub(crate) fn has_finished(&self, rank: usize) -> bool {
        self.position_of(rank).is_some_and(|at| self.segment.has_finished(at))
    }

    /// Publishes whether this rank is waiting in c10d. If it is, ranks that time out waiting for it do not blame it.
    pub(in crate::comm) fn set_waiting_in_c10d(&self, waits: bool) {
        self.status(self.me).waiting_for.store(if waits { IN_C10D } else { 0 }, SeqCst);
    }

    /// The digest and the text of the call in which this rank sleeps, waiting for another on this machine.
    pub(in crate::comm) fn blocked_call(&self) -> Option<(u64, String)> {
        self.status(self.me).blocked_call()
    }

    /// Refuses a call once the job has failed or this rank has finished.
    pub(in crate::comm) fn admit(&self, call: &CollectiveCall) -> Result<()> {
        self.check()?;
        if self.segment.has_finished(self.me) {
            return Err(Error::Job(format!("{call} was called after its job had ended")));
        }
        Ok(())
    }

    pub(super) fn enter<'a>(&'a self, call: &'a CollectiveCall, members: &'a [usize]) -> Result<Exchange<'a>> {
        self.admit(call)?;
        Ok(Exchange { endpoint: self, call, digest: call.digest(), members, progress: self.progress.lock() })
    }

    /// Posts a fingerprint for the ranks of this machine. Returns the first post under `topic`, if another rank made
    /// it. The topic must not be 0.
    pub(in crate::comm) fn post(&self, topic: u64, posted: &PostedFingerprint) -> Result<Option<PostedFingerprint>> {
        let (status, topics) = (self.status(self.me), self.segment.topics());
        status.topic.store(0, SeqCst);
        status.report.set(&posted.report);
        status.topic.store(topic, SeqCst);
        let (before, after) = topics.split_at(topic as usize % topics.len());
        for entry in after.iter().chain(before) {
            match entry.topic.compare_exchange(0, topic, SeqCst, SeqCst) {
                Ok(_) => {
                    entry.fingerprint.set(posted.words);
                    entry.author.store(self.me + 1, SeqCst);
                    break;
                }
                Err(other) if other == topic => return self.first_post(topic, entry),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    fn first_post(&self, topic: u64, entry: &Topic) -> Result<Option<PostedFingerprint>> {
        // The author has claimed the entry but not yet filled it. If it was killed in between, the job fails.
        while entry.author.load(SeqCst) == 0 {
            self.check()?;
            std::thread::sleep(Duration::from_micros(50));
        }
        let author = entry.author.load(SeqCst) - 1;
        let (status, words) = (self.status(author), entry.fingerprint.get());
        // The author's next post overwrites its report, so check the topic both before and after reading.
        let is_current = || status.topic.load(SeqCst) == topic;
        let report = is_current().then(|| status.report.get()).filter(|_| is_current()).unwrap_or_default();
        Ok((author != self.me).then(|| PostedFingerprint { rank: self.ranks[author], words, report }))
    }

    fn status(&self, rank: usize) -> &RankStatus {
        &self.segment.statuses()[rank]
    }

    pub(super) fn wake(&self, peer: usize) {
        if self.status(peer).waiting_for.load(SeqCst) == self.me + 1 {
            self.status(peer).wake();
        }
    }

    /// Waits until `peer` has made `ready` true. Before this rank sleeps, `describe` publishes its call.
    fn wait(
        &self,
        call: &CollectiveCall,
        peer: usize,
        ready: impl Fn() -> bool,
        describe: impl FnOnce(),
    ) -> Result<()> {
        if ready() {
            return Ok(());
        }
        let began = Instant::now();
        while began.elapsed() < self.spin {
            for _ in 0..64 {
                if ready() {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            // The peer may be queued on this very core.
            std::thread::yield_now();
        }
        describe();
        let status = self.status(self.me);
        status.polls.store((status.polls.load(SeqCst) | u64::from(u32::MAX)).wrapping_add(1), SeqCst);
        status.waiting_for.store(peer + 1, SeqCst);
        let (waiting, mut deadlock) = (Stopwatch::start(), Deadlock::default());
        let result = loop {
            let wake_count = status.wake_count();
            let finished = self.segment.has_finished(peer);
            if ready() {
                break Ok(());
            }
            if let Err(error) = self.check() {
                break Err(error);
            }
            status.polls.fetch_add(1, SeqCst);
            if waiting.elapsed() > TICK
                && deadlock.is_certain(self.segment.statuses(), self.me)
                && let Some((digest, its_call)) = self.status(peer).blocked_call()
            {
                let ours = (self.ranks[self.me], call.digest(), &*call.to_string());
                break Err(self.fail(mismatch(ours, (self.ranks[peer], digest, &its_call))));
            }
            let (waiter, timeout) = (self.ranks[self.me], self.timeout);
            // There is no culprit if the wait leads to a rank in c10d, whose own timeout can better tell whom to blame.
            let stalled = if waiting.elapsed() > timeout { self.culprit(peer) } else { None };
            let (culprit, cause) = if finished {
                (peer, format!("returned early, while rank {waiter} waits in {call}"))
            } else if let Some(culprit) = stalled {
                let its_call =
                    self.status(culprit).blocked_call().map_or(String::new(), |its| format!(" in {}", its.1));
                (culprit, format!("stalled{its_call}: rank {waiter} waited {timeout:?} in {call}"))
            } else {
                status.sleep(wake_count, TICK);
                continue;
            };
            break Err(self.fail(Error::Rank { rank: self.ranks[culprit], cause }));
        };
        status.waiting_for.store(0, SeqCst);
        result
    }

    /// Waits until a message has arrived on a channel to this rank.
    pub(super) fn wait_for_message(&self, call: &CollectiveCall, channel: Channel) -> Result<()> {
        self.admit(call)?;
        self.wait(call, channel.from, || self.channels.has_arrived(channel), || self.publish(call))
    }

    fn publish(&self, call: &CollectiveCall) {
        self.status(self.me).digest.store(call.digest(), Relaxed);
        self.status(self.me).call.set(&call.to_string());
    }

    /// The rank to blame for a wait on `peer`: follows the chain of waits to the first rank that waits for no one.
    /// Returns `peer` if the ranks wait in a cycle, and `None` if the chain ends at a rank that waits in c10d.
    fn culprit(&self, peer: usize) -> Option<usize> {
        let mut rank = peer;
        for _ in &self.ranks {
            match self.status(rank).waiting_for.load(SeqCst) {
                0 => return Some(rank),
                IN_C10D => return None,
                next => rank = next - 1,
            }
        }
        Some(peer)
    }
}

/// One collective in progress.
pub(super) struct Exchange<'a> {
    endpoint: &'a Endpoint,
    call: &'a CollectiveCall<'a>,
    digest: u64,
    members: &'a [usize],
    progress: MutexGuard<'a, Progress>,
}

impl Exchange<'_> {
    /// Lets `write` fill this rank's slot, waits for the other members, and lets `read` see all slots in their order.
    /// `data` is passed to each in turn, since two closures cannot both capture it when one of them writes it.
    pub fn step<D: ?Sized, T>(
        &mut self,
        data: &mut D,
        write: impl FnOnce(&D, &mut [u8]),
        read: impl FnOnce(&mut D, &[&[u8]]) -> T,
    ) -> Result<T> {
        let (endpoint, me) = (self.endpoint, self.endpoint.me);
        let segment = &*endpoint.segment;
        let peers = self.members.iter().copied().filter(|&member| member != me);
        let step = self.progress.step.wrapping_add(1);
        let (this, last) = (step as usize % 2, (step as usize + 1) % 2);
        self.progress.step = step;

        // This slot was last used two steps ago, and its readers must be done with it. A reader that also took part
        // in the step between is known to be done, so only the others are waited for.
        for (i, &(reader, its_step)) in self.progress.readers[this].iter().enumerate() {
            if self.progress.readers[last].get(i).is_none_or(|&(other, _)| other != reader) {
                self.wait(reader, || endpoint.status(reader).done.0.load(SeqCst) != its_step.wrapping_sub(1))?;
            }
        }
        // SAFETY: only this rank writes the slot, under its lock, and all readers of its last contents are done.
        write(data, unsafe { std::slice::from_raw_parts_mut(segment.slot(me, step), SLOT) });
        for peer in peers.clone() {
            let number = self.progress.shared[peer].wrapping_add(1);
            self.progress.shared[peer] = number;
            let signal = segment.step_signal(me, peer, number);
            signal.step.store(step, Relaxed);
            signal.digest.store(self.digest, Relaxed);
            signal.fingerprint.set(self.call.words.get());
            signal.number.store(number, SeqCst);
            endpoint.wake(peer);
        }

        self.progress.readers[this].clear();
        let mut slots = SmallVec::<[&[u8]; 16]>::new();
        for &member in self.members {
            let mut its_step = step;
            if member != me {
                let number = self.progress.shared[member];
                let signal = segment.step_signal(member, me, number);
                self.wait(member, || signal.number.load(SeqCst) == number)?;
                its_step = signal.step.load(Relaxed);
                if signal.digest.load(Relaxed) != self.digest {
                    return Err(self.report_mismatch(member, its_step));
                }
                if signal.fingerprint.get() != self.call.words.get() {
                    self.call.diverged.set(true);
                }
                self.progress.readers[this].push((member, its_step));
            }
            // SAFETY: the member has announced the slot, and does not write it again until we are done.
            slots.push(unsafe { std::slice::from_raw_parts(segment.slot(member, its_step), SLOT) });
        }
        let value = read(data, &slots);
        endpoint.status(me).done.0.store(step, SeqCst);
        for peer in peers {
            endpoint.wake(peer);
        }
        Ok(value)
    }

    fn wait(&self, peer: usize, ready: impl Fn() -> bool) -> Result<()> {
        self.endpoint.wait(self.call, peer, ready, || self.describe())
    }

    /// Publishes our call as text, for a peer that disagrees with it.
    fn describe(&self) {
        let status = self.endpoint.status(self.endpoint.me);
        if status.described.load(Relaxed) != self.progress.step {
            self.endpoint.publish(self.call);
            status.described.store(self.progress.step, SeqCst);
            for &member in self.members {
                self.endpoint.wake(member);
            }
        }
    }

    /// Ends the job with an error that shows our call and the peer's. The peer cannot finish its step either, so it
    /// will publish its call: when it sees the mismatch, or before it sleeps waiting for a third rank.
    fn report_mismatch(&self, peer: usize, its_step: u32) -> Error {
        let (endpoint, theirs) = (self.endpoint, self.endpoint.status(peer));
        self.describe();
        if let Err(error) = self.wait(peer, || theirs.described.load(SeqCst) == its_step) {
            return error;
        }
        let ours = (endpoint.ranks[endpoint.me], self.digest, &*self.call.to_string());
        endpoint.fail(mismatch(ours, (endpoint.ranks[peer], theirs.digest.load(Relaxed), &theirs.call.get())))
    }
}
