//! Point-to-point messages between the ranks of one machine. They are buffered in the job's file, so a sender never
//! waits.
//!
//! A message is a header, a report and then its bytes, in a block of the file that belongs to the sender. Each header has the
//! offset of the previous message, so a receiver finds the oldest by going back from the newest. The sender reuses a
//! block once its message has been received.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::segment::Segment;
use crate::comm::backend::{Channel, Envelope};

/// The message's number on its channel, the offset of the previous message, the call's digest and the report's length.
type Header = [u64; 4];
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

/// One rank's ends of its channels. Here a [`Channel`] names ranks by their positions on the machine.
pub(super) struct Channels {
    segment: Arc<Segment>,
    blocks: Mutex<Blocks>,
    /// For each channel to this rank, the offsets of the messages that have been found but not yet received.
    arrived: Mutex<FxHashMap<Channel, VecDeque<u64>>>,
}

#[derive(Default)]
struct Blocks {
    /// For each channel, the offsets and sizes of the blocks whose messages may not have been received, the oldest
    /// first.
    in_flight: FxHashMap<Channel, VecDeque<(u64, u64)>>,
    /// The offsets of the free blocks, by their size, which is a power of two.
    free: FxHashMap<u64, Vec<u64>>,
}

impl Channels {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, blocks: Mutex::default(), arrived: Mutex::default() }
    }

    pub fn send(&self, channel: Channel, digest: u64, report: &[u8], bytes: &[u8]) -> io::Result<()> {
        let state = self.segment.channel_state(channel.from, channel.to, channel.backward);
        let file = self.segment.file();
        let Blocks { in_flight, free } = &mut *self.blocks.lock();
        let in_flight = in_flight.entry(channel).or_default();
        let sent = state.sent.load(SeqCst);
        let reusable = in_flight.len() - (sent - state.received.load(SeqCst)) as usize;
        for (start, size) in in_flight.drain(..reusable) {
            free.entry(size).or_default().push(start);
        }

        let size = (HEADER_BYTES + (report.len() + bytes.len()) as u64).next_power_of_two();
        let start = free.entry(size).or_default().pop().unwrap_or_else(|| self.segment.claim(size));
        let header: Header = [sent + 1, state.newest.load(SeqCst), digest, report.len() as u64];
        file.write_all_at(&[bytemuck::bytes_of(&header), report].concat(), start)?;
        file.write_all_at(bytes, start + HEADER_BYTES + report.len() as u64)?;
        in_flight.push_back((start, size));
        state.newest.store(start, SeqCst);
        state.sent.store(sent + 1, SeqCst);
        Ok(())
    }

    pub fn has_arrived(&self, channel: Channel) -> bool {
        let state = self.segment.channel_state(channel.from, channel.to, channel.backward);
        state.sent.load(SeqCst) > state.received.load(SeqCst)
    }

    /// Receives the next message, which must have arrived. It fills `out` only if the message has this digest.
    pub fn receive(&self, channel: Channel, digest: u64, out: &mut [u8]) -> io::Result<Envelope> {
        let state = self.segment.channel_state(channel.from, channel.to, channel.backward);
        let mut all = self.arrived.lock();
        let wanted = state.received.load(SeqCst) + 1;
        let arrived = all.entry(channel).or_default();
        let mut start = arrived.pop_front().unwrap_or_else(|| state.newest.load(SeqCst));
        let [their_digest, length] = loop {
            let mut header = Header::default();
            self.segment.file().read_exact_at(bytemuck::bytes_of_mut(&mut header), start)?;
            let [number, before, theirs @ ..] = header;
            if number == wanted {
                break theirs;
            }
            arrived.push_front(std::mem::replace(&mut start, before));
        };
        let mut report = vec![0; length as usize];
        self.segment.file().read_exact_at(&mut report, start + HEADER_BYTES)?;
        if their_digest == digest {
            self.segment.file().read_exact_at(out, start + HEADER_BYTES + length)?;
        }
        state.received.store(wanted, SeqCst);
        Ok(Envelope { digest: their_digest, report })
    }
}
