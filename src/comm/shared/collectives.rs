//! The collectives on shared memory. Tensors pass through fixed slots, piece by piece.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Tensor};

use super::endpoint::Endpoint;
use super::reduce::reduce;
use super::segment::SLOT;
use crate::comm::backend::{Backend, Channel, Envelope};
use crate::comm::call::CollectiveCall;
use crate::{Error, Reduce, Result};

/// A cache line, and a multiple of every element size.
const LINE: usize = 64;
/// Up to this many bytes, a second step costs more than having each rank reduce everything.
const ONE_STEP: usize = 8 << 10;

/// A group whose members are all on this machine.
pub(in crate::comm) struct Shared {
    endpoint: Arc<Endpoint>,
    /// The members' positions on this machine.
    members: Vec<usize>,
    /// This rank's position among the members.
    index: usize,
}

impl Shared {
    /// The back end for these ranks, if they are all on the endpoint's machine.
    pub fn new(endpoint: &Arc<Endpoint>, ranks: &[usize]) -> Option<Self> {
        let members: Vec<usize> = ranks.iter().map(|&rank| endpoint.position_of(rank)).collect::<Option<_>>()?;
        let index = members.iter().position(|&member| member == endpoint.position())?;
        Some(Self { endpoint: endpoint.clone(), members, index })
    }

    /// Translates a channel from indices in the group to positions on the machine.
    fn on_machine(&self, channel: Channel) -> Channel {
        Channel { from: self.members[channel.from], to: self.members[channel.to], ..channel }
    }

    /// How many bytes of a slot are meant for each member. The slot's last cache line stays free for a flag.
    fn stripe(&self) -> usize {
        (SLOT - LINE) / self.members.len() / LINE * LINE
    }
}

impl Backend for Shared {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn compares_counts(&self) -> bool {
        true
    }

    fn all_reduce(&self, call: &CollectiveCall, t: &Tensor, op: Reduce) -> Result<()> {
        let (dtype, n) = (t.f_kind()?, self.members.len());
        // SAFETY: the collective is in place, so its caller lends it the tensor.
        let data = unsafe { bytes_mut(t)? };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0..rounds(data.len(), SLOT) {
            let range = piece(0, data.len(), round, SLOT);
            let (chunk, len) = (&mut data[range.clone()], range.len());
            if n == 2 || len <= ONE_STEP {
                exchange.step(chunk, put, |chunk, slots| reduce(dtype, op, slots, 0, chunk))?;
                continue;
            }
            // Each member reduces one share of the chunk, and a second step gathers the shares.
            let share = |member| piece(0, len, member, len.div_ceil(n).next_multiple_of(LINE));
            let mine = share(self.index);
            exchange.step(chunk, put, |chunk, slots| reduce(dtype, op, slots, mine.start, &mut chunk[mine.clone()]))?;
            let collect = |chunk: &mut [u8], slots: &[&[u8]]| {
                for i in (0..n).filter(|&i| i != self.index) {
                    take(slots[i], &mut chunk[share(i)]);
                }
            };
            exchange.step(chunk, |chunk, slot| put(&chunk[mine.clone()], slot), collect)?;
        }
        Ok(())
    }

    fn all_gather(&self, call: &CollectiveCall, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()> {
        let portions = Portions::new(counts, t)?;
        let mine = portions.of(self.index);
        let is_in_place = mine.is_empty() || t.data_ptr() == out.data_ptr().wrapping_byte_add(mine.start);
        // SAFETY: the caller lends `out`. `t` is either this member's part of it, and then not read, or other memory.
        let (data, out) = unsafe { (if is_in_place { None } else { Some(bytes(t)?) }, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0..portions.rounds(SLOT) {
            let (piece_of_data, own) = (piece(0, mine.len(), round, SLOT), piece(mine.start, mine.len(), round, SLOT));
            if let Some(data) = data {
                out[own.clone()].copy_from_slice(&data[piece_of_data]);
            }
            let read = |out: &mut [u8], slots: &[&[u8]]| {
                for (member, piece) in portions.pieces(round, SLOT).enumerate().filter(|(it, _)| *it != self.index) {
                    take(slots[member], &mut out[piece]);
                }
            };
            exchange.step(out, |out, slot| put(&out[own], slot), read)?;
        }
        Ok(())
    }

    fn reduce_scatter(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        counts: &[usize],
        op: Reduce,
        out: &Tensor,
    ) -> Result<()> {
        let (dtype, portions, stripe) = (t.f_kind()?, Portions::new(counts, t)?, self.stripe());
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let (data, out) = unsafe { (bytes(t)?, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0..portions.rounds(stripe) {
            let mine = piece(0, out.len(), round, stripe);
            let own_terms = &data[portions.of(self.index)][mine.clone()];
            // A member's own terms need not pass through its slot.
            let write = |_: &[u8], slot: &mut [u8]| portions.fill_stripes(data, round, stripe, slot, Some(self.index));
            let read = |out: &mut [u8], slots: &[&[u8]]| {
                let mut terms = Vec::from_iter(slots.iter().map(|slot| &slot[self.index * stripe..]));
                terms[self.index] = own_terms;
                reduce(dtype, op, &terms, 0, out);
            };
            exchange.step(&mut out[mine], write, read)?;
        }
        Ok(())
    }

    fn all_to_all(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        send: &[usize],
        receive: &[usize],
        out: &Tensor,
    ) -> Result<()> {
        let (send, receive, stripe) = (Portions::new(send, t)?, Portions::new(receive, t)?, self.stripe());
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let (data, out) = unsafe { (bytes(t)?, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0.. {
            // No member knows the longest portion of all, so each says in its last byte whether it has more to send.
            let write = |_: &[u8], slot: &mut [u8]| {
                send.fill_stripes(data, round, stripe, slot, None);
                slot[SLOT - 1] = u8::from(round + 1 < send.rounds(stripe));
            };
            let read = |out: &mut [u8], slots: &[&[u8]]| {
                for (piece, slot) in receive.pieces(round, stripe).zip(slots) {
                    take(&slot[self.index * stripe..], &mut out[piece]);
                }
                slots.iter().any(|slot| slot[SLOT - 1] != 0)
            };
            if !exchange.step(out, write, read)? {
                break;
            }
        }
        Ok(())
    }

    fn broadcast(&self, call: &CollectiveCall, t: &Tensor, root: usize) -> Result<()> {
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        let len = t.numel() * t.f_kind()?.elt_size_in_bytes();
        let pieces = (0..rounds(len, SLOT)).map(|round| piece(0, len, round, SLOT));
        if root == self.index {
            // SAFETY: the caller lends the tensor. The root's tensor may be shared among threads, so it is only read.
            let data = unsafe { bytes(t)? };
            for piece in pieces {
                exchange.step(&mut (), |_, slot| put(&data[piece], slot), |_, _| ())?;
            }
        } else {
            // SAFETY: the collective is in place, so its caller lends it the tensor.
            let data = unsafe { bytes_mut(t)? };
            for piece in pieces {
                exchange.step(&mut data[piece], |_, _| (), |out, slots| take(slots[root], out))?;
            }
        }
        Ok(())
    }

    fn barrier(&self, call: &CollectiveCall) -> Result<()> {
        self.endpoint.enter(call, &self.members)?.step(&mut (), |_, _| (), |_, _| ())
    }

    fn send(&self, call: &CollectiveCall, channel: Channel, report: &[u8], t: &Tensor) -> Result<()> {
        let (endpoint, channel) = (&self.endpoint, self.on_machine(channel));
        endpoint.admit(call)?;
        // SAFETY: the caller lends the tensor.
        let sent = endpoint.channels.send(channel, call.digest(), report, unsafe { bytes(t)? });
        sent.map_err(|error| endpoint.fail(Error::Job(format!("{call} failed: {error}"))))?;
        endpoint.wake(channel.to);
        Ok(())
    }

    fn receive(&self, call: &CollectiveCall, channel: Channel, out: &Tensor) -> Result<Envelope> {
        let (endpoint, channel) = (&self.endpoint, self.on_machine(channel));
        endpoint.wait_for_message(call, channel)?;
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let received = endpoint.channels.receive(channel, call.digest(), unsafe { bytes_mut(out)? });
        received.map_err(|error| endpoint.fail(Error::Job(format!("{call} failed: {error}"))))
    }
}

/// The division of a tensor's bytes into consecutive portions, one for each member.
struct Portions<'a> {
    counts: &'a [usize],
    /// The size of an element in bytes.
    element: usize,
}

impl<'a> Portions<'a> {
    fn new(counts: &'a [usize], t: &Tensor) -> Result<Self> {
        Ok(Self { counts, element: t.f_kind()?.elt_size_in_bytes() })
    }

    fn rounds(&self, width: usize) -> usize {
        rounds(self.counts.iter().fold(0, |most, &count| count.max(most)) * self.element, width)
    }

    /// The bytes of each portion that move in this round.
    fn pieces(&self, round: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
        let portions = offsets(self.counts).zip(self.counts);
        portions.map(move |(start, count)| piece(start * self.element, count * self.element, round, width))
    }

    /// All bytes of one member's portion.
    fn of(&self, member: usize) -> Range<usize> {
        let start = self.counts[..member].iter().sum::<usize>() * self.element;
        start..start + self.counts[member] * self.element
    }

    /// Puts each member's piece into its stripe, but for that of the member `except`.
    fn fill_stripes(&self, data: &[u8], round: usize, stripe: usize, slot: &mut [u8], except: Option<usize>) {
        for (member, (piece, stripe)) in self.pieces(round, stripe).zip(slot.chunks_mut(stripe)).enumerate() {
            if Some(member) != except {
                put(&data[piece], stripe);
            }
        }
    }
}

/// The rounds that move `len` bytes, `width` at a time. An empty tensor takes one too, so that the members compare
/// their calls.
fn rounds(len: usize, width: usize) -> usize {
    len.div_ceil(width).max(1)
}

/// The `i`th piece of `width` bytes among the `len` that begin at `start`. Those past the end are empty.
fn piece(start: usize, len: usize, i: usize, width: usize) -> Range<usize> {
    start + len.min(i * width)..start + len.min((i + 1) * width)
}

fn put(data: &[u8], slot: &mut [u8]) {
    slot[..data.len()].copy_from_slice(data);
}

fn take(slot: &[u8], out: &mut [u8]) {
    out.copy_from_slice(&slot[..out.len()]);
}

fn memory(t: &Tensor) -> Result<*mut [u8]> {
    let len = t.numel() * t.f_kind()?.elt_size_in_bytes();
    let start = if len == 0 { std::ptr::dangling_mut() } else { t.data_ptr().cast::<u8>() };
    if start.is_null() {
        return Err(Error::invalid("collective", "the tensor has no memory behind it"));
    }
    Ok(std::ptr::slice_from_raw_parts_mut(start, len))
}

/// # Safety
/// `t` must be contiguous and on the CPU, as a back end's tensors are, and not be written while the slice lives.
unsafe fn bytes(t: &Tensor) -> Result<&[u8]> {
    // SAFETY: a contiguous tensor owns this range; the caller vouches for the rest.
    Ok(unsafe { &*memory(t)? })
}

/// # Safety
/// As for [`bytes`], and nothing else may read `t` either.
#[expect(clippy::mut_from_ref, reason = "a tensor is a handle")]
unsafe fn bytes_mut(t: &Tensor) -> Result<&mut [u8]> {
    // SAFETY: a contiguous tensor owns this range; the caller vouches for the rest.
    Ok(unsafe { &mut *memory(t)? })
}

/// Where each portion starts when portions of these sizes are laid end to end.
fn offsets(counts: &[usize]) -> impl Iterator<Item = usize> {
    counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)))
}
