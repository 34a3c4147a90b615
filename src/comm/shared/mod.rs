//! The back end for ranks on one machine, processes or threads. Tensors pass through fixed slots, piece by piece.
#![allow(unsafe_code)]

mod endpoint;
mod reduce;
mod segment;

use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Tensor};

pub(crate) use endpoint::Endpoint;
use reduce::reduce;
use segment::SLOT;
pub(crate) use segment::{Anonymous, Segment, State};

use super::{Backend, Call};
use crate::{Error, Reduce, Result};

/// A cache line, and a multiple of every element size.
const LINE: usize = 64;
/// Up to this many bytes, a second step costs more than having each rank reduce everything.
const ONE_STEP: usize = 8 << 10;

pub(super) struct Shared {
    endpoint: Arc<Endpoint>,
    /// The members' positions on this machine.
    members: Vec<usize>,
    index: usize,
}

impl Shared {
    /// The bytes of a slot that are meant for one member, leaving a line at the slot's end.
    fn lane(&self) -> usize {
        (SLOT - LINE) / self.members.len() / LINE * LINE
    }
}

impl Backend for Shared {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn compares_calls(&self) -> bool {
        true
    }

    fn all_reduce(&self, call: &Call, t: &Tensor, op: Reduce) -> Result<()> {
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
            let share = |member| piece(0, len, member, len.div_ceil(n).next_multiple_of(LINE));
            let mine = share(self.index);
            exchange.step(chunk, put, |chunk, slots| reduce(dtype, op, slots, mine.start, &mut chunk[mine.clone()]))?;
            let collect = |chunk: &mut [u8], slots: &[&[u8]]| {
                (0..n).filter(|&i| i != self.index).for_each(|i| take(slots[i], &mut chunk[share(i)]));
            };
            exchange.step(chunk, |chunk, slot| put(&chunk[mine.clone()], slot), collect)?;
        }
        Ok(())
    }

    fn all_gather(&self, call: &Call, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()> {
        let parts = Parts::new(counts, t)?;
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let (data, out) = unsafe { (bytes(t)?, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0..parts.rounds(SLOT) {
            exchange.step(
                out,
                |_, slot| put(&data[piece(0, data.len(), round, SLOT)], slot),
                |out, slots| parts.pieces(round, SLOT).zip(slots).for_each(|(piece, slot)| take(slot, &mut out[piece])),
            )?;
        }
        Ok(())
    }

    fn reduce_scatter(&self, call: &Call, t: &Tensor, counts: &[usize], op: Reduce, out: &Tensor) -> Result<()> {
        let (dtype, parts, lane) = (t.f_kind()?, Parts::new(counts, t)?, self.lane());
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let (data, out) = unsafe { (bytes(t)?, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0..parts.rounds(lane) {
            let mine = piece(0, out.len(), round, lane);
            exchange.step(
                &mut out[mine],
                |_, slot| parts.deal(data, round, lane, slot),
                |out, slots| reduce(dtype, op, slots, self.index * lane, out),
            )?;
        }
        Ok(())
    }

    fn all_to_all(&self, call: &Call, t: &Tensor, send: &[usize], receive: &[usize], out: &Tensor) -> Result<()> {
        let (send, receive, lane) = (Parts::new(send, t)?, Parts::new(receive, t)?, self.lane());
        // SAFETY: `out` is new, so nothing else refers to its memory.
        let (data, out) = unsafe { (bytes(t)?, bytes_mut(out)?) };
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        for round in 0.. {
            // No member knows the longest part of all, so each says in its last byte whether it has more to send.
            let write = |_: &[u8], slot: &mut [u8]| {
                send.deal(data, round, lane, slot);
                slot[SLOT - 1] = u8::from(round + 1 < send.rounds(lane));
            };
            let read = |out: &mut [u8], slots: &[&[u8]]| {
                for (piece, slot) in receive.pieces(round, lane).zip(slots) {
                    take(&slot[self.index * lane..], &mut out[piece]);
                }
                slots.iter().any(|slot| slot[SLOT - 1] != 0)
            };
            if !exchange.step(out, write, read)? {
                break;
            }
        }
        Ok(())
    }

    fn broadcast(&self, call: &Call, t: &Tensor, root: usize) -> Result<()> {
        let mut exchange = self.endpoint.enter(call, &self.members)?;
        let len = t.numel() * t.f_kind()?.elt_size_in_bytes();
        let mut pieces = (0..rounds(len, SLOT)).map(|round| piece(0, len, round, SLOT));
        if root == self.index {
            // SAFETY: the caller lends the tensor. The root's may be shared among threads, so it is only read.
            let data = unsafe { bytes(t)? };
            pieces.try_for_each(|piece| exchange.step(&mut (), |_, slot| put(&data[piece], slot), |_, _| ()))
        } else {
            // SAFETY: the collective is in place, so its caller lends it the tensor.
            let data = unsafe { bytes_mut(t)? };
            pieces.try_for_each(|piece| exchange.step(&mut data[piece], |_, _| (), |out, slots| take(slots[root], out)))
        }
    }

    fn barrier(&self, call: &Call) -> Result<()> {
        self.endpoint.enter(call, &self.members)?.step(&mut (), |_, _| (), |_, _| ())
    }
}

/// A buffer that is cut into one part for each member.
struct Parts<'a> {
    counts: &'a [usize],
    element: usize,
}

impl<'a> Parts<'a> {
    fn new(counts: &'a [usize], t: &Tensor) -> Result<Self> {
        Ok(Self { counts, element: t.f_kind()?.elt_size_in_bytes() })
    }

    fn rounds(&self, width: usize) -> usize {
        rounds(self.counts.iter().fold(0, |most, &count| count.max(most)) * self.element, width)
    }

    /// The bytes of each part that move in this round.
    fn pieces(&self, round: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
        let parts = offsets(self.counts).zip(self.counts);
        parts.map(move |(start, count)| piece(start * self.element, count * self.element, round, width))
    }

    /// Puts each member's piece into its lane.
    fn deal(&self, data: &[u8], round: usize, lane: usize, slot: &mut [u8]) {
        self.pieces(round, lane).zip(slot.chunks_mut(lane)).for_each(|(piece, lane)| put(&data[piece], lane));
    }
}

/// An empty tensor takes a round too, in which the members compare their calls.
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

/// Where each part starts when parts of these sizes are laid end to end.
fn offsets(counts: &[usize]) -> impl Iterator<Item = usize> {
    counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)))
}
