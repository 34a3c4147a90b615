//! The one primitive on shared memory: every member of a group writes a slot, then reads all members' slots.
//!
//! Ranks count their steps pair by pair, not group by group. So a group needs no memory of its own, and two ranks
//! that enter collectives of different groups still meet and notice.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::mail::Mail;
use super::segment::{ELSEWHERE, RankStatus, SLOT, Segment, Topic};
use crate::comm::backend::{Channel, Notice};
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
    pub(super) mail: Mail,
}

struct Progress {
    step: u32,
    /// The number of steps shared with each rank.
    shared: Vec<u32>,
    /// For each of our two slots: the ranks that read it last, and their own step then.
    readers: [Vec<(usize, u32)>; 2],
}

impl Endpoint {
    pub(crate) fn new(segment: Arc<Segment>, ranks: Vec<usize>, rank: usize, timeout: Duration) -> Arc<Self> {
        let me = ranks.binary_search(&rank).expect("a rank is on its own machine");
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spin = if ranks.len() <= cores { SPIN } else { Duration::ZERO };
        let progress = Mutex::new(Progress { step: 0, shared: vec![0; ranks.len()], readers: <_>::default() });
        Arc::new(Self { mail: Mail::new(segment.clone()), segment, ranks, me, timeout, spin, progress })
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
    pub(crate) fn neighbours(&self) -> usize {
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

    /// Tells the ranks that wait for this one whether it waits in c10d, and so is not to blame.
    pub(in crate::comm) fn wait_elsewhere(&self, waits: bool) {
        self.status(self.me).sleeps_for.store(if waits { ELSEWHERE } else { 0 }, SeqCst);
    }

    /// The digest and the text of the call in which this rank sleeps, waiting for another on this machine.
    pub(in crate::comm) fn sleeps_in(&self) -> Option<(u64, String)> {
        self.status(self.me).sleeps_in()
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

    /// Posts a notice for the ranks of this machine, and returns the first under its topic if that is another rank's.
    /// The topic must not be 0.
    pub(in crate::comm) fn post(&self, topic: u64, notice: &Notice) -> Result<Option<Notice>> {
        let (status, topics) = (self.status(self.me), self.segment.topics());
        status.topic.store(0, SeqCst);
        status.account.set(&notice.account);
        status.topic.store(topic, SeqCst);
        let (before, after) = topics.split_at(topic as usize % topics.len());
        for place in after.iter().chain(before) {
            match place.topic.compare_exchange(0, topic, SeqCst, SeqCst) {
                Ok(_) => {
                    place.fingerprint.set(notice.fingerprint);
                    place.author.store(self.me + 1, SeqCst);
                    break;
                }
                Err(other) if other == topic => return self.first_notice(topic, place),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    fn first_notice(&self, topic: u64, place: &Topic) -> Result<Option<Notice>> {
        // Its author is between two stores, or was killed there, which ends the job.
        while place.author.load(SeqCst) == 0 {
            self.check()?;
            std::thread::sleep(Duration::from_micros(50));
        }
        let author = place.author.load(SeqCst) - 1;
        let (status, fingerprint) = (self.status(author), place.fingerprint.get());
        let is_there = || status.topic.load(SeqCst) == topic;
        let account = is_there().then(|| status.account.get()).filter(|_| is_there()).unwrap_or_default();
        Ok((author != self.me).then(|| Notice { rank: self.ranks[author], fingerprint, account }))
    }

    fn status(&self, rank: usize) -> &RankStatus {
        &self.segment.statuses()[rank]
    }

    pub(super) fn wake(&self, peer: usize) {
        if self.status(peer).sleeps_for.load(SeqCst) == self.me + 1 {
            self.status(peer).ring();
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
        status.sleeps_for.store(peer + 1, SeqCst);
        let waiting = Stopwatch::start();
        let result = loop {
            let (bell, finished) = (status.bell(), self.segment.has_finished(peer));
            if ready() {
                break Ok(());
            }
            if let Err(error) = self.check() {
                break Err(error);
            }
            let (waiter, timeout) = (self.ranks[self.me], self.timeout);
            // A rank that waits in c10d has a timeout of its own, and knows better whom to blame.
            let (culprit, cause) = match (waiting.elapsed() > timeout).then(|| self.culprit(peer)).flatten() {
                _ if finished => (peer, format!("returned early, while rank {waiter} waits in {call}")),
                Some(culprit) => {
                    let place = self.status(culprit).sleeps_in().map_or(String::new(), |its| format!(" in {}", its.1));
                    (culprit, format!("stalled{place}: rank {waiter} waited {timeout:?} in {call}"))
                }
                None => {
                    status.sleep(bell, TICK);
                    continue;
                }
            };
            break Err(self.fail(Error::Rank { rank: self.ranks[culprit], cause }));
        };
        status.sleeps_for.store(0, SeqCst);
        result
    }

    /// Waits until a message has arrived on a channel to this rank.
    pub(super) fn wait_for_mail(&self, call: &CollectiveCall, channel: Channel) -> Result<()> {
        self.admit(call)?;
        self.wait(call, channel.from, || self.mail.has_arrived(channel), || self.publish(call))
    }

    fn publish(&self, call: &CollectiveCall) {
        self.status(self.me).digest.store(call.digest(), Relaxed);
        self.status(self.me).call.set(&call.to_string());
    }

    /// The rank to blame for a wait on `peer`: follows who waits for whom, to the first rank that waits for no one.
    /// It is `peer` if the ranks wait in a circle, and `None` if the chain ends at a rank that waits in c10d.
    fn culprit(&self, peer: usize) -> Option<usize> {
        let mut rank = peer;
        for _ in &self.ranks {
            match self.status(rank).sleeps_for.load(SeqCst) {
                0 => return Some(rank),
                ELSEWHERE => return None,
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
            let letter = segment.letter(me, peer, number);
            letter.step.store(step, Relaxed);
            letter.digest.store(self.digest, Relaxed);
            letter.fingerprint.set(self.call.fingerprint);
            letter.number.store(number, SeqCst);
            endpoint.wake(peer);
        }

        self.progress.readers[this].clear();
        let mut slots = SmallVec::<[&[u8]; 16]>::new();
        for &member in self.members {
            let mut its_step = step;
            if member != me {
                let number = self.progress.shared[member];
                let letter = segment.letter(member, me, number);
                self.wait(member, || letter.number.load(SeqCst) == number)?;
                its_step = letter.step.load(Relaxed);
                if letter.digest.load(Relaxed) != self.digest {
                    return Err(self.disagree(member, its_step));
                }
                if letter.fingerprint.get() != self.call.fingerprint {
                    self.call.diverged.set(true);
                }
                self.progress.readers[this].push((member, its_step));
            }
            // SAFETY: the member has announced the slot, and does not write it again until we are done.
            slots.push(unsafe { std::slice::from_raw_parts(segment.slot(member, its_step), SLOT) });
        }
        let value = read(data, &slots);
        endpoint.status(me).done.0.store(step, SeqCst);
        peers.for_each(|peer| endpoint.wake(peer));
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
            self.members.iter().for_each(|&member| self.endpoint.wake(member));
        }
    }

    /// Ends the job with an error that shows our call and the peer's. The peer cannot finish its step either, so it
    /// will publish its call: when it sees the mismatch, or before it sleeps waiting for a third rank.
    fn disagree(&self, peer: usize, its_step: u32) -> Error {
        let (endpoint, theirs) = (self.endpoint, self.endpoint.status(peer));
        self.describe();
        self.wait(peer, || theirs.described.load(SeqCst) == its_step).err().unwrap_or_else(|| {
            let ours = (endpoint.ranks[endpoint.me], &*self.call.to_string());
            endpoint.fail(mismatch(ours, (endpoint.ranks[peer], &theirs.call.get())))
        })
    }
}
