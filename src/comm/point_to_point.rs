//! Point-to-point messages between two members of a group. The sender does not wait, and the other members take no part.
//!
//! Two pipeline stages may interleave their forward and backward passes differently. So they have two channels in each
//! direction, one for each kind of pass. On each channel the messages come in program order, so no message has to be
//! searched for by its tag.
//!
//! A message waits in the job's shared file, or is a broadcast in a Gloo group of two. Its tag holds the call's digest
//! and the `calls` half of its fingerprint, which the receiver checks.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::backend::Channel;
use super::buffers::dense;
use super::call::{CollectiveCall, Detail};
use super::group::{Group, INTERNAL};
use super::waits;
use crate::ffi::autograd::in_backward;
use crate::trace::{CollectiveKind, Label};
use crate::{Error, Result, ffi};

impl Group {
    /// Sends member `from`'s tensor, which has this shape, to member `to`. Only `to` gets a result. All members call
    /// this, with tensors of one dtype. A tensor on a GPU goes through host memory.
    pub(crate) fn send_between(
        &self,
        label: &Label,
        t: &Tensor,
        shape: &[i64],
        [from, to]: [usize; 2],
    ) -> Result<Option<Tensor>> {
        let began = Instant::now();
        let (dtype, ranks) = (t.f_kind()?, [self.members[from], self.members[to]]);
        let call = self.call_among(&ranks, label, CollectiveKind::Send, Some(dtype), Detail::Shape(shape));
        let channel = Channel { from, to, backward: in_backward() };
        // Leave out the fingerprint's `data`. It may differ by mere rounding, which only a collective can tell from
        // divergence, so the next collective compares it.
        let tag = [call.digest(), call.fingerprint.calls];
        let (kind, result) = match self.index {
            me if me == from => {
                ffi::eagerly(|| self.cpu.send(&call, channel, tag, &dense(t, dtype, Device::Cpu)?))?;
                (CollectiveKind::Send, None)
            }
            me if me == to => {
                let received =
                    ffi::eagerly(|| dense(&self.receive(&call, channel, tag, (shape, dtype))?, dtype, t.device()))?;
                waits::note_receiving(began.elapsed());
                (CollectiveKind::Receive, Some(received))
            }
            _ => return Ok(None),
        };
        let recorder = &self.context.recorder;
        let bytes = shape.iter().product::<i64>() as usize * dtype.elt_size_in_bytes();
        if recorder.is_open() {
            recorder.add(recorder.collective(label, kind, &self.axis, bytes, began));
        }
        Ok(result)
    }

    fn receive(
        &self,
        call: &CollectiveCall,
        channel: Channel,
        tag: [u64; 2],
        (shape, dtype): (&[i64], Kind),
    ) -> Result<Tensor> {
        let out = Tensor::f_empty(shape, (dtype, Device::Cpu))?;
        if self.cpu.receive(call, channel, tag, &out)? {
            return Ok(out);
        }
        let cause = format!(
            "waited for a {call}, but rank {} sent another tensor; all ranks must make the same calls in the same order, so loop \
             over variables(&vs), never over a HashMap. {}",
            call.members[0],
            waits::STAGES_IN_STEP
        );
        Err(self.context.endpoint.fail(Error::Rank { rank: self.context.rank, cause }))
    }

    /// Connects the forward channels to later members and the backward channels to earlier ones. On Gloo a first message would
    /// otherwise wait for its receiver, who may be waiting for the sender elsewhere.
    pub(crate) fn open_channels(&self) -> Result<()> {
        // All members connect their pairs in the same order, so they cannot deadlock.
        for other in (0..self.size()).filter(|&other| other != self.index) {
            let (earlier, later) = (other.min(self.index), other.max(self.index));
            for channel in [
                Channel { from: earlier, to: later, backward: false },
                Channel { from: later, to: earlier, backward: true },
            ] {
                self.on_channel(channel, |call| self.cpu.open(call, channel))?;
            }
        }
        Ok(())
    }

    /// Waits until the next member has made this call, and then releases the previous member with an empty message. A
    /// pipeline calls this after each backward pass, to bound how far a stage runs ahead when it waits for no gradient.
    pub(crate) fn wait_for_next_stage(&self) -> Result<()> {
        let empty = Tensor::f_from_slice::<u8>(&[])?;
        let back = |to: usize| Channel { from: to + 1, to, backward: true };
        if self.index + 1 < self.size() {
            let channel = back(self.index);
            drop(self.on_channel(channel, |call| self.receive(call, channel, [0; 2], (&[0], Kind::Uint8)))?);
        }
        let Some(channel) = self.index.checked_sub(1).map(back) else { return Ok(()) };
        self.on_channel(channel, |call| self.cpu.send(call, channel, [0; 2], &empty))
    }

    /// Runs `f` with the description of an empty message on this channel.
    pub(super) fn on_channel<T>(&self, channel: Channel, f: impl FnOnce(&CollectiveCall) -> Result<T>) -> Result<T> {
        let members = &[self.members[channel.from], self.members[channel.to]];
        ffi::eagerly(|| f(&self.call_among(members, INTERNAL, CollectiveKind::Send, None, Detail::Shape(&[0]))))
    }
}
