//! The memory that the ranks of one machine share.
#![allow(unsafe_code)]

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

/// The most that a rank sends in one step: small enough to stay in cache between its writer and its readers.
pub(super) const SLOT: usize = 256 << 10;
/// Keeps a rank's share of a slot at three cache lines or more.
const MAX_RANKS: usize = 1024;

/// The value of `waiting_for` while a rank waits in c10d.
pub(super) const IN_C10D: usize = usize::MAX;

/// Text that is truncated at `N` bytes. Pages that are never written take no memory.
#[repr(C)]
pub(super) struct FixedText<const N: usize> {
    len: AtomicUsize,
    bytes: [AtomicU8; N],
}

impl<const N: usize> FixedText<N> {
    pub fn set(&self, text: &str) {
        for (cell, byte) in self.bytes.iter().zip(text.bytes()) {
            cell.store(byte, Relaxed);
        }
        self.len.store(text.len().min(N), SeqCst);
    }

    pub fn get(&self) -> String {
        let bytes: Vec<u8> = self.bytes[..self.len.load(SeqCst)].iter().map(|byte| byte.load(Relaxed)).collect();
        String::from_utf8_lossy(&bytes).into()
    }
}

#[repr(C)]
pub(super) struct SharedFingerprint([AtomicU64; 2]);

impl SharedFingerprint {
    pub fn get(&self) -> [u64; 2] {
        [self.0[0].load(Relaxed), self.0[1].load(Relaxed)]
    }

    pub fn set(&self, words: [u64; 2]) {
        self.0[0].store(words[0], Relaxed);
        self.0[1].store(words[1], Relaxed);
    }
}

/// How many topics a machine has room for. Pages that are never written take no memory.
const TOPICS: usize = 1 << 16;

/// An entry in the hash table of topics. It holds the first fingerprint that was posted under its topic.
#[repr(C)]
pub(super) struct Topic {
    /// 0 while the entry is free.
    pub topic: AtomicU64,
    pub fingerprint: SharedFingerprint,
    /// One more than the position of the rank that posted the fingerprint. Written last.
    pub author: AtomicUsize,
}

/// A value with cache lines of its own.
#[repr(C, align(128))]
pub(super) struct Padded<T>(pub T);

#[repr(C, align(128))]
struct SegmentHeader {
    /// The first failure: one more than the position of the `Failure` that holds it.
    failed: AtomicUsize,
    /// The length of the mapped part of the file.
    mapped: AtomicUsize,
    /// How many bytes after the mapped part have been allocated for messages.
    claimed: AtomicU64,
    topics: [Topic; TOPICS],
}

/// A process that reports a failure claims one of these records, and the header points to the record only once it is
/// filled. So a process that is killed while writing leaves no half-written report to be read.
#[repr(C, align(128))]
struct Failure {
    claimed: AtomicU32,
    /// One more than the rank to blame, if there is one.
    rank: AtomicUsize,
    cause: FixedText<{ 1 << 20 }>,
}

/// What a rank tells the others about itself.
#[repr(C, align(128))]
pub(super) struct RankStatus {
    finished: AtomicBool,
    /// The futex on which the rank sleeps. Each wake-up adds one to it.
    futex: AtomicU32,
    /// One more than the position of the rank that this rank sleeps waiting for, `IN_C10D` while it waits in c10d, or
    /// 0.
    pub waiting_for: AtomicUsize,
    /// The last step whose slots the rank has finished reading.
    pub done: Padded<AtomicU32>,
    /// The step that `digest` and `call` describe.
    pub described: AtomicU32,
    pub digest: AtomicU64,
    pub call: FixedText<2048>,
    /// The number of the rank's wait in the high half, and in the low half how often it has found that it must wait on.
    pub polls: AtomicU64,
    /// The topic and the report of the rank's last post. The topic is 0 while the report is being written.
    pub topic: AtomicU64,
    pub report: FixedText<{ 4 << 20 }>,
}

impl RankStatus {
    /// The digest and the text of the call in which the rank sleeps, if it waits for a rank of this machine.
    pub fn blocked_call(&self) -> Option<(u64, String)> {
        (!matches!(self.waiting_for.load(SeqCst), 0 | IN_C10D)).then(|| (self.digest.load(Relaxed), self.call.get()))
    }

    pub fn wake_count(&self) -> u32 {
        self.futex.load(SeqCst)
    }

    /// Sleeps for at most `limit`, unless the rank has been woken since [`wake_count`](Self::wake_count) returned
    /// `seen`.
    pub fn sleep(&self, seen: u32, limit: Duration) {
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
        // SAFETY: the futex word and the timespec outlive the call.
        unsafe { libc::syscall(libc::SYS_futex, self.futex.as_ptr(), libc::FUTEX_WAIT, seen, &raw const limit) };
    }

    pub fn wake(&self) {
        self.futex.fetch_add(1, SeqCst);
        // SAFETY: the futex word outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, self.futex.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

/// Tells one other rank that the sender has filled its slot for a step.
#[repr(C, align(64))]
pub(super) struct StepSignal {
    /// How many steps the two ranks have shared, this one included. Written last.
    pub number: AtomicU32,
    /// The sender's own count of steps, whose parity picks its slot.
    pub step: AtomicU32,
    pub digest: AtomicU64,
    pub fingerprint: SharedFingerprint,
}

/// The state of a channel from one rank to another.
#[repr(C)]
pub(super) struct ChannelState {
    /// The file offset of the newest message.
    pub newest: AtomicU64,
    /// How many messages have been sent, and how many of those received.
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// A `memfd`: a file in memory, which leaves no name behind and takes no space in `/dev/shm`.
pub(crate) struct Memfd(File);

impl Memfd {
    pub(crate) fn create() -> Result<Self> {
        let failed = |error| Error::Job(format!("cannot create shared memory: {error}"));
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"tch-dtensor".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(failed(io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is open and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_permissions(Permissions::from_mode(0o600)).map_err(failed)?;
        Ok(Self(file))
    }

    /// The path at which this user's other processes can open the file, for as long as this process holds it open.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

impl From<Memfd> for File {
    fn from(memfd: Memfd) -> Self {
        memfd.0
    }
}

/// The mapped memory of a job. Ranks are addressed by their position on this machine.
pub(crate) struct Segment {
    file: Memfd,
    map: MmapRaw,
    ranks: usize,
    /// The offsets of the failures, statuses, step signals, channel states and slots.
    starts: [usize; 5],
}

impl Segment {
    pub(crate) fn create(ranks: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::Job(format!("a machine runs from 1 to {MAX_RANKS} ranks, not {ranks}")));
        }
        let file = Memfd::create()?.0;
        let map = file.set_len(Self::layout(ranks).1 as u64).and_then(|()| Self::map(file, ranks));
        let segment = map.map_err(|error| Error::Job(format!("cannot map shared memory: {error}")))?;
        segment.header().mapped.store(segment.map.len(), SeqCst);
        Ok(segment)
    }

    pub(crate) fn path(&self) -> String {
        self.file.path()
    }

    pub(crate) fn open(path: &str, ranks: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path);
        let check_size = |segment: Self| {
            if segment.header().mapped.load(SeqCst) == segment.map.len() { Ok(segment) } else { Err(wrong_size()) }
        };
        file.and_then(|file| Self::map(file, ranks))
            .and_then(check_size)
            .map_err(|error| Error::Job(format!("cannot open the job's shared memory at {path}: {error}")))
    }

    fn layout(ranks: usize) -> ([usize; 5], usize) {
        let failures = size_of::<SegmentHeader>();
        let statuses = failures + (ranks + 1) * size_of::<Failure>();
        let step_signals = statuses + ranks * size_of::<RankStatus>();
        let channel_states = step_signals + 2 * ranks * ranks * size_of::<StepSignal>();
        let slots = (channel_states + 2 * ranks * ranks * size_of::<ChannelState>()).next_multiple_of(4096);
        ([failures, statuses, step_signals, channel_states, slots], slots + 2 * ranks * SLOT)
    }

    fn map(file: File, ranks: usize) -> io::Result<Self> {
        let (starts, len) = Self::layout(ranks);
        if file.metadata()?.len() < len as u64 {
            return Err(wrong_size());
        }
        Ok(Self { map: MmapOptions::new().len(len).map_raw(&file)?, file: Memfd(file), ranks, starts })
    }

    /// # Safety
    /// The layout must have `len` values of `T`, which is made of atomics, at `start`.
    unsafe fn array<T>(&self, start: usize, len: usize) -> &[T] {
        // SAFETY: the caller guarantees the offset and the length, and the file holds only zeros and what these atomics
        // have stored.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(start).cast(), len) }
    }

    fn header(&self) -> &SegmentHeader {
        // SAFETY: the header comes first.
        unsafe { &self.array(0, 1)[0] }
    }

    fn failures(&self) -> &[Failure] {
        // SAFETY: as in `layout`.
        unsafe { self.array(self.starts[0], self.ranks + 1) }
    }

    pub(super) fn topics(&self) -> &[Topic] {
        &self.header().topics
    }

    pub(super) fn statuses(&self) -> &[RankStatus] {
        // SAFETY: as in `layout`.
        unsafe { self.array(self.starts[1], self.ranks) }
    }

    /// The `number`th step signal from one rank to another. A sender is at most one signal ahead of its reader, so each
    /// pair of ranks alternates between two entries.
    pub(super) fn step_signal(&self, from: usize, to: usize, number: u32) -> &StepSignal {
        // SAFETY: as in `layout`.
        let step_signals = unsafe { self.array(self.starts[2], 2 * self.ranks * self.ranks) };
        &step_signals[2 * (from * self.ranks + to) + number as usize % 2]
    }

    pub(super) fn channel_state(&self, from: usize, to: usize, backward: bool) -> &ChannelState {
        // SAFETY: as in `layout`.
        let channel_states = unsafe { self.array(self.starts[3], 2 * self.ranks * self.ranks) };
        &channel_states[2 * (from * self.ranks + to) + usize::from(backward)]
    }

    /// The file, which holds the messages after its mapped part.
    pub(super) fn file(&self) -> &File {
        &self.file.0
    }

    /// Allocates this many bytes of the file, which are never freed, and returns their offset.
    pub(super) fn claim(&self, bytes: u64) -> u64 {
        self.map.len() as u64 + self.header().claimed.fetch_add(bytes, SeqCst)
    }

    /// The `SLOT` bytes that a rank writes in one of its steps.
    pub(super) fn slot(&self, rank: usize, step: u32) -> *mut u8 {
        assert!(rank < self.ranks);
        self.map.as_mut_ptr().wrapping_add(self.starts[4] + (2 * rank + step as usize % 2) * SLOT)
    }

    pub(super) fn has_finished(&self, rank: usize) -> bool {
        self.statuses()[rank].finished.load(SeqCst)
    }

    pub(super) fn finish(&self, rank: usize) {
        self.statuses()[rank].finished.store(true, SeqCst);
        for status in self.statuses() {
            if status.waiting_for.load(SeqCst) == rank + 1 {
                status.wake();
            }
        }
    }

    /// Ends the job, and returns its first failure: `error`, unless another came before.
    pub(crate) fn fail(&self, error: Error) -> Error {
        if let Err(first) = self.check() {
            return first;
        }
        let mut failures = self.failures().iter().enumerate();
        let Some((i, failure)) = failures.find(|(_, failure)| failure.claimed.swap(1, SeqCst) == 0) else {
            return self.check().err().unwrap_or(error);
        };
        let (rank, cause) = error.blame();
        failure.rank.store(rank.map_or(0, |rank| rank + 1), SeqCst);
        failure.cause.set(&cause);
        let _ = self.header().failed.compare_exchange(0, i + 1, SeqCst, SeqCst);
        for status in self.statuses() {
            status.wake();
        }
        self.check().err().unwrap_or(error)
    }

    /// The job's first failure, if there has been one.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(i) = self.header().failed.load(SeqCst).checked_sub(1) else { return Ok(()) };
        let failure = &self.failures()[i];
        Err(Error::from_blame((failure.rank.load(SeqCst).checked_sub(1), failure.cause.get())))
    }
}

fn wrong_size() -> io::Error {
    io::Error::other("it has another size than this program expects")
}
