//! The collectives on c10d. A library's own reduction is used only where it is right for every input. Otherwise the
//! library moves bytes, and the reduction runs here.
//!
//! Gloo's reductions drop NaN, store 2 in a bool, round 16-bit floats at each step and refuse some dtypes. NCCL's max
//! and min drop NaN, and NCCL lacks int16. NCCL also rounds at each step, which is accepted so that 16-bit floats are
//! sent in 16 bits.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::coalesced;
use super::connection::C10d;
use super::flat::{bytes, flat, lengths, reduce};
use crate::comm::backend::{Backend, Channel, CoalescedItem, Completion, Envelope};
use crate::comm::call::{CollectiveCall, mismatch};
use crate::{Reduce, Result};

/// Up to this many bytes in all, one round trip that gathers everything beats two that move less.
const ONE_TRIP: usize = 64 << 10;
/// The size of the buffer in which a member sends the text of its call.
const TEXT_BYTES: usize = 2048;

impl Backend for C10d {
    fn device(&self) -> Device {
        self.device
    }

    fn compares_counts(&self) -> bool {
        self.settings.check
    }

    fn all_reduce(&self, call: &CollectiveCall, t: &Tensor, op: Reduce) -> Result<()> {
        self.compare(call)?;
        let (t, dtype, n) = (flat(t)?, t.f_kind()?, self.size);
        let small = t.numel() * dtype.elt_size_in_bytes() * n <= ONE_TRIP && self.device == Device::Cpu;
        if t.numel() == 0 {
            Ok(())
        } else if small {
            let all = t.f_new_empty([(t.numel() * n) as i64], (dtype, self.device))?;
            self.gather(call, &t, &vec![t.numel(); n], &all)?;
            reduce(&all, op, &t)
        } else if self.reduces(dtype, op) {
            self.run(call, |group| group.all_reduce(&t, op))
        } else {
            let counts: Vec<usize> = (0..n).map(|i| (t.numel() + i) / n).collect();
            let mine = t.f_new_empty([counts[self.index] as i64], (dtype, self.device))?;
            self.scatter(call, &t, &counts, op, &mine)?;
            self.gather(call, &mine, &counts, &t)
        }
    }

    fn all_gather(&self, call: &CollectiveCall, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()> {
        self.compare(call)?;
        self.gather(call, t, counts, out)
    }

    fn reduce_scatter(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        counts: &[usize],
        op: Reduce,
        out: &Tensor,
    ) -> Result<()> {
        self.compare(call)?;
        let longest = counts.iter().copied().fold(0, usize::max);
        // NCCL takes equal parts only. Padding them would be wasteful when few members get everything.
        if self.device == Device::Cpu || !self.reduces(t.f_kind()?, op) || longest * self.size > 2 * t.numel() {
            return self.scatter(call, t, counts, op, out);
        }
        let (t, mut out) = (flat(t)?, flat(out)?);
        if longest * self.size == t.numel() {
            return if longest == 0 { Ok(()) } else { self.run(call, |group| group.reduce_scatter(&t, &out, op)) };
        }
        let filler = t.f_narrow(0, 0, longest as i64)?.f_zeros_like()?;
        let counts = Vec::from_iter(counts.iter().map(|&it| it as i64));
        let mut padded = Vec::new();
        for part in t.f_split_with_sizes(&counts, 0)? {
            let gap = filler.f_narrow(0, 0, (longest - part.numel()) as i64)?;
            padded.extend([part, gap]);
        }
        let (padded, mine) = (Tensor::f_cat(&padded, 0)?, filler.f_empty_like()?);
        self.run(call, |group| group.reduce_scatter(&padded, &mine, op))?;
        Ok(out.f_copy_(&mine.f_narrow(0, 0, counts[self.index])?)?)
    }

    fn all_to_all(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        send: &[usize],
        receive: &[usize],
        out: &Tensor,
    ) -> Result<()> {
        self.compare(call)?;
        self.exchange(call, t, send, receive, out)
    }

    fn broadcast(&self, call: &CollectiveCall, t: &Tensor, root: usize) -> Result<()> {
        self.compare(call)?;
        if t.numel() == 0 { Ok(()) } else { self.run(call, |group| group.broadcast(&bytes(t)?, root)) }
    }

    fn barrier(&self, call: &CollectiveCall) -> Result<()> {
        if self.compares() { self.compare(call) } else { self.gather_bytes(call, &[0]).map(drop) }
    }

    // Gloo's own `send` and `recv` cannot be polled, so a message is a broadcast in a group of two.
    fn send(&self, call: &CollectiveCall, channel: Channel, report: &[u8], t: &Tensor) -> Result<()> {
        let channel_group = self.channel_group(call, channel);
        if self.device == Device::Cpu {
            channel_group
                .start_sending(call, Tensor::f_from_slice(&[call.digest().cast_signed(), report.len() as i64])?)?;
            channel_group.start_sending(call, Tensor::f_from_slice(report)?)?;
        }
        channel_group.start_sending(call, t.copy())
    }

    fn receive(&self, call: &CollectiveCall, channel: Channel, out: &Tensor) -> Result<Envelope> {
        let channel_group = self.channel_group(call, channel);
        let receive = |part: &Tensor| match part.numel() {
            0 => Ok(()),
            _ => channel_group.run(call, |group| group.broadcast(&bytes(part)?, 0)),
        };
        if self.device.is_cuda() {
            return receive(out).map(|()| Envelope { digest: call.digest(), report: Vec::new() });
        }
        let header = Tensor::f_from_slice(&[0i64; 2])?;
        receive(&header)?;
        let header = Vec::<i64>::try_from(header)?;
        let (digest, report) = (header[0].cast_unsigned(), Tensor::f_empty([header[1]], (Kind::Uint8, Device::Cpu))?);
        receive(&report)?;
        if digest == call.digest() {
            receive(out)?;
        }
        Ok(Envelope { digest, report: Vec::try_from(report)? })
    }

    fn open(&self, call: &CollectiveCall, channel: Channel) -> Result<()> {
        let channel_group = self.channel_group(call, channel);
        if self.device == Device::Cpu || channel_group.is_connected() {
            return channel_group.connected(call).map(drop);
        }
        // NCCL finishes connecting in a group's first collective.
        let byte = Tensor::f_zeros([1], (Kind::Uint8, self.device))?;
        channel_group.run(call, |group| group.broadcast(&byte, 0))
    }

    fn sum_coalesced(&self, call: &CollectiveCall, tensors: &[Tensor]) -> Result<()> {
        let parts = tensors.iter().map(flat).collect::<Result<Vec<_>>>()?;
        let joined = Tensor::f_cat(&parts, 0)?;
        let sizes = Vec::from_iter(parts.iter().map(|it| it.numel() as i64));
        self.all_reduce(call, &joined, Reduce::Sum)?;
        Ok(joined.f_split_with_sizes_copy_out(&parts, sizes, 0)?)
    }

    fn overlaps(&self) -> bool {
        true
    }

    fn start(self: Arc<Self>, call: &CollectiveCall, items: &[CoalescedItem]) -> Result<Option<Completion>> {
        self.compare(call)?;
        let native_sum = self.device.is_cuda() && self.reduces(items[0].input.f_kind()?, Reduce::Sum);
        coalesced::start(self.background.clone().unwrap_or(self), call, items, native_sum)
    }
}

impl C10d {
    /// True if the library's own reduction is right for this dtype and op.
    fn reduces(&self, dtype: Kind, op: Reduce) -> bool {
        match dtype {
            Kind::Float | Kind::Double => op == Reduce::Sum,
            Kind::Half | Kind::BFloat16 => op == Reduce::Sum && self.device.is_cuda(),
            Kind::Uint8 | Kind::Int8 | Kind::Int | Kind::Int64 => self.device.is_cuda(),
            _ => false,
        }
    }

    /// True if this group compares its members' calls. A GPU group leaves that to its CPU group, so that no host waits
    /// for its GPU.
    fn compares(&self) -> bool {
        self.settings.compares_calls() && self.device == Device::Cpu
    }

    /// Fails unless all members make the same call. This takes a round trip of its own, before the collective, because
    /// Gloo aborts a rank that receives more than it expects.
    fn compare(&self, call: &CollectiveCall) -> Result<()> {
        if !self.compares() {
            return Ok(());
        }
        let ([calls, data], digest) = (call.words.get(), call.digest());
        let mine = [digest, calls, data];
        let all: Vec<u64> = bytemuck::pod_collect_to_vec(&self.gather_bytes(call, bytemuck::cast_slice(&mine))?);
        call.diverged.set(all.chunks(mine.len()).any(|theirs| theirs != mine));
        let Some(other) = all.chunks(mine.len()).position(|theirs| theirs[0] != all[0]) else { return Ok(()) };
        let mut text = call.to_string().into_bytes();
        text.resize(TEXT_BYTES, b' ');
        let text = self.gather_bytes(call, &text)?;
        let [first, second] = [0, other].map(|i| String::from_utf8_lossy(&text[i * TEXT_BYTES..][..TEXT_BYTES]));
        let error = mismatch(
            (call.members[0], all[0], first.trim_end()),
            (call.members[other], all[other * mine.len()], second.trim_end()),
        );
        Err(self.monitor.endpoint.fail(error))
    }

    /// An all-gather by an all-to-all, which takes one hop. Gloo's own is a ring.
    fn gather_bytes(&self, call: &CollectiveCall, mine: &[u8]) -> Result<Vec<u8>> {
        let (copies, each) = (Tensor::f_from_slice(&mine.repeat(self.size))?, vec![mine.len(); self.size]);
        let all = copies.f_empty_like()?;
        self.exchange(call, &copies, &each, &each, &all)?;
        Ok(Vec::try_from(all)?)
    }

    fn gather(&self, call: &CollectiveCall, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()> {
        let (lengths, t, out) = (lengths(counts, t)?, bytes(t)?, bytes(out)?);
        let longest = lengths.iter().copied().fold(0, i64::max);
        if longest == 0 {
            return Ok(());
        }
        if lengths.iter().all(|&length| length == longest) {
            return self.run(call, |group| group.all_gather(&t, &out));
        }
        // c10d gathers equal parts only. Padding them would be wasteful when few members hold everything.
        if longest * self.size as i64 > 2 * out.numel() as i64 {
            let parts = out.f_split_with_sizes(&lengths, 0)?;
            parts[self.index].shallow_clone().f_copy_(&t)?;
            for (root, part) in parts.iter().enumerate().filter(|(_, part)| part.numel() > 0) {
                self.run(call, |group| group.broadcast(part, root))?;
            }
            return Ok(());
        }
        let padded = t.f_constant_pad_nd([0, longest - lengths[self.index]])?;
        let all = t.f_new_empty([longest * self.size as i64], (Kind::Uint8, self.device))?;
        self.run(call, |group| group.all_gather(&padded, &all))?;
        let parts = (0..).zip(&lengths).map(|(i, &length)| all.f_narrow(0, i * longest, length));
        let _ = Tensor::f_cat_out(&out, &parts.collect::<Result<Vec<_>, _>>()?, 0)?;
        Ok(())
    }

    /// Reduce-scatters by an all-to-all and a local reduction. That sends half of what Gloo's reduce-scatter does, and
    /// allows uneven parts.
    fn scatter(&self, call: &CollectiveCall, t: &Tensor, counts: &[usize], op: Reduce, out: &Tensor) -> Result<()> {
        let all = out.f_new_empty([(out.numel() * self.size) as i64], (out.f_kind()?, self.device))?;
        self.exchange(call, t, counts, &vec![out.numel(); self.size], &all)?;
        reduce(&all, op, out)
    }

    fn exchange(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        send: &[usize],
        receive: &[usize],
        out: &Tensor,
    ) -> Result<()> {
        self.run(call, |group| group.all_to_all(&bytes(t)?, &lengths(send, t)?, &bytes(out)?, &lengths(receive, t)?))
    }
}
