//! Point-to-point messages between two members of a group. The sender does not wait, and the other members take no part.
//!
//! Two members may interleave their forward and backward passes differently. So they have two channels each way, one for either
//! kind of pass, and on each channel the messages come in the order of the program.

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
    /// Sends member `from`'s tensor, which has this shape, to member `to`, who alone gets a result. All members call it, with
    /// tensors of one dtype. A tensor on a GPU travels through the host.
    pub(crate) fn send_between(
        &self,
        label: &Label,
        t: &Tensor,
        shape: &[i64],
        [from, to]: [usize; 2],
    ) -> Result<Option<Tensor>> {
        let (began, dtype, ranks) = (Instant::now(), t.f_kind()?, [self.members[from], self.members[to]]);
        let call = self.call_among(&ranks, label, CollectiveKind::Send, Some(dtype), Detail::Shape(shape));
        let channel = Channel { from, to, backward: in_backward() };
        // Floats may differ by rounding, which only a collective can tell. The next one does.
        let header = [call.digest(), call.fingerprint.calls];
        let (kind, result) = match self.index {
            me if me == from => {
                ffi::eagerly(|| self.cpu.send(&call, channel, header, &dense(t, dtype, Device::Cpu)?))?;
                (CollectiveKind::Send, None)
            }
            me if me == to => {
                let received =
                    ffi::eagerly(|| dense(&self.receive(&call, channel, header, (shape, dtype))?, dtype, t.device()))?;
                waits::note_receiving(began.elapsed());
                (CollectiveKind::Receive, Some(received))
            }
            _ => return Ok(None),
        };
        let (recorder, bytes) =
            (&self.seat.recorder, shape.iter().product::<i64>() as usize * dtype.elt_size_in_bytes());
        if recorder.is_open() {
            recorder.add(recorder.collective(label, kind, &self.axis, bytes, began));
        }
        Ok(result)
    }

    fn receive(
        &self,
        call: &CollectiveCall,
        channel: Channel,
        header: [u64; 2],
        (shape, dtype): (&[i64], Kind),
    ) -> Result<Tensor> {
        let out = Tensor::f_empty(shape, (dtype, Device::Cpu))?;
        if self.cpu.receive(call, channel, header, &out)? {
            return Ok(out);
        }
        let cause = format!(
            "waited for a {call}, but rank {} sent another tensor; all ranks must make the same calls in the same order, so loop \
             over variables(&vs), never over a HashMap",
            call.members[0]
        );
        Err(self.seat.host.fail(Error::Rank { rank: self.seat.rank, cause }))
    }

    /// Connects the forward channels to later members and the backward channels to earlier ones. On Gloo a first message would
    /// otherwise wait for its receiver, who may be waiting for the sender elsewhere.
    pub(crate) fn open_channels(&self) -> Result<()> {
        // All members take their pairs in one order.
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

    /// Waits until the next member has made this call, and then lets the previous one go on.
    pub(crate) fn keep_pace(&self) -> Result<()> {
        let (nothing, back) =
            (Tensor::f_from_slice::<u8>(&[])?, |to: usize| Channel { from: to + 1, to, backward: true });
        if self.index + 1 < self.size() {
            let channel = back(self.index);
            drop(self.on_channel(channel, |call| self.receive(call, channel, [0; 2], (&[0], Kind::Uint8)))?);
        }
        let Some(channel) = self.index.checked_sub(1).map(back) else { return Ok(()) };
        self.on_channel(channel, |call| self.cpu.send(call, channel, [0; 2], &nothing))
    }

    /// Runs `f` with the call of a message without values.
    fn on_channel<T>(&self, channel: Channel, f: impl FnOnce(&CollectiveCall) -> Result<T>) -> Result<T> {
        let members = &[self.members[channel.from], self.members[channel.to]];
        ffi::eagerly(|| f(&self.call_among(members, INTERNAL, CollectiveKind::Send, None, Detail::Shape(&[0]))))
    }
}
