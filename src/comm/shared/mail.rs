//! Messages between the ranks of one machine. They wait in the job's file, so a sender never does.
//!
//! A message is a header and then its bytes, in a block that belongs to its sender. Each header says where the one before is, so
//! a receiver finds the oldest by going back from the newest. The sender uses a block again once its message has been taken.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::segment::Segment;
use crate::comm::backend::Channel;

/// The message's number on its channel, where the one before is, and its label.
type Header = [u64; 4];
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

/// One rank's messages. Its channels name ranks by their positions on the machine.
pub(super) struct Mail {
    segment: Arc<Segment>,
    blocks: Mutex<Blocks>,
    /// By channel, where the next messages to this rank are.
    arrived: Mutex<FxHashMap<Channel, VecDeque<u64>>>,
}

#[derive(Default)]
struct Blocks {
    /// By channel, the starts and sizes of those whose messages may not have been taken, the oldest first.
    work: FxHashMap<Channel, VecDeque<(u64, u64)>>,
    /// By their size, which is a power of two.
    free: FxHashMap<u64, Vec<u64>>,
}

impl Mail {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, blocks: Mutex::default(), arrived: Mutex::default() }
    }

    pub fn send(&self, channel: Channel, label: [u64; 2], bytes: &[u8]) -> io::Result<()> {
        let (mailbox, file) = (self.segment.mailbox(channel.from, channel.to, channel.backward), self.segment.file());
        let Blocks { work, free } = &mut *self.blocks.lock();
        let (work, sent) = (work.entry(channel).or_default(), mailbox.sent.load(SeqCst));
        let taken = work.len() - (sent - mailbox.taken.load(SeqCst)) as usize;
        work.drain(..taken).for_each(|(start, size)| free.entry(size).or_default().push(start));

        let size = (HEADER_BYTES + bytes.len() as u64).next_power_of_two();
        let start = free.entry(size).or_default().pop().unwrap_or_else(|| self.segment.claim(size));
        let header: Header = [sent + 1, mailbox.newest.load(SeqCst), label[0], label[1]];
        file.write_all_at(bytemuck::bytes_of(&header), start)?;
        file.write_all_at(bytes, start + HEADER_BYTES)?;
        work.push_back((start, size));
        mailbox.newest.store(start, SeqCst);
        mailbox.sent.store(sent + 1, SeqCst);
        Ok(())
    }

    pub fn has_arrived(&self, channel: Channel) -> bool {
        let mailbox = self.segment.mailbox(channel.from, channel.to, channel.backward);
        mailbox.sent.load(SeqCst) > mailbox.taken.load(SeqCst)
    }

    /// Takes the next message, which must have arrived. False if it has another label.
    pub fn take(&self, channel: Channel, label: [u64; 2], out: &mut [u8]) -> io::Result<bool> {
        let mailbox = self.segment.mailbox(channel.from, channel.to, channel.backward);
        let (mut all, wanted) = (self.arrived.lock(), mailbox.taken.load(SeqCst) + 1);
        let arrived = all.entry(channel).or_default();
        let mut start = arrived.pop_front().unwrap_or_else(|| mailbox.newest.load(SeqCst));
        let theirs = loop {
            let mut header = Header::default();
            self.segment.file().read_exact_at(bytemuck::bytes_of_mut(&mut header), start)?;
            let [number, before, theirs @ ..] = header;
            if number == wanted {
                break theirs;
            }
            arrived.push_front(std::mem::replace(&mut start, before));
        };
        if theirs == label {
            self.segment.file().read_exact_at(out, start + HEADER_BYTES)?;
        }
        mailbox.taken.store(wanted, SeqCst);
        Ok(theirs == label)
    }
}
