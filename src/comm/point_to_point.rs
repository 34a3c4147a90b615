//! Point-to-point messages between two members of a group. The sender does not wait, and the other members take no part.
//!
//! Two pipeline stages may interleave their forward and backward passes differently. So they have two channels in each
//! direction, one for each kind of pass. On each channel the messages come in program order, so no message has to be
//! searched for.
//!
//! A message waits in the job's shared file, or is a broadcast in a Gloo group of two. It comes with an envelope: the call's digest
//! and the sender's report for the divergence check, which the receiver judges before it uses the values.
//!
//! Between neighbours, a GPU's tensor is a broadcast in an NCCL group of two, and neither host waits. Its envelope then travels
//! alone, from one [check queue](super::check_queue) to the other.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::backend::{Backend, Channel, Envelope};
use super::buffers::dense;
use super::call::{CollectiveCall, Detail, INTERNAL, remedy};
use super::group::{Group, GroupContext};
use super::waits;
use crate::divergence::{Report, Verdict};
use crate::ffi::autograd::in_backward;
use crate::trace::{CollectiveKind, Label};
use crate::{Error, Result, ffi};

impl Group {
    /// Sends member `from`'s tensor, which has this shape, to member `to`. Only `to` gets a result. All members call
    /// this, with tensors of one dtype.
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
        let (kind, result) = match self.index {
            me if me == from => {
                ffi::eagerly(|| self.send(&call, channel, t, true))?;
                (CollectiveKind::Send, None)
            }
            me if me == to => {
                let received = ffi::eagerly(|| self.receive(&call, channel, shape, (dtype, t.device())))?;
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

    /// NCCL's back end, if it carries tensors of this device on the channel. An NCCL group takes GPU memory, so only the channels
    /// to the next stage and back have one, and those between the first and the last, which often share an embedding.
    fn nccl_of(&self, channel: Channel, device: Device) -> Option<&dyn Backend> {
        let (earlier, later) = if channel.backward { (channel.to, channel.from) } else { (channel.from, channel.to) };
        let are_neighbours = later == (earlier + 1) % self.size() || (earlier, later) == (0, self.size() - 1);
        self.gpu.as_deref().filter(|_| are_neighbours && device.is_cuda())
    }

    /// `reports` says whether the envelope has a report for the divergence check.
    fn send(&self, call: &CollectiveCall, channel: Channel, t: &Tensor, reports: bool) -> Result<()> {
        let Some(nccl) = self.nccl_of(channel, t.device()) else {
            return self.send_on_host(call, channel, &dense(t, t.f_kind()?, Device::Cpu)?, reports);
        };
        self.check_in_order(call, move |group, call| group.send_on_host(call, channel, &empty()?, reports))?;
        nccl.send(call, channel, &[], &dense(t, t.f_kind()?, nccl.device())?)
    }

    fn receive(
        &self,
        call: &CollectiveCall,
        channel: Channel,
        shape: &[i64],
        (dtype, device): (Kind, Device),
    ) -> Result<Tensor> {
        let nccl = self.nccl_of(channel, device);
        let out = Tensor::f_empty(shape, (dtype, nccl.map_or(Device::Cpu, Backend::device)))?;
        if let Some(nccl) = nccl {
            self.check_in_order(call, move |group, call| group.receive_on_host(call, channel, &empty()?))?;
            nccl.receive(call, channel, &out)?;
        } else {
            self.receive_on_host(call, channel, &out)?;
        }
        dense(&out, dtype, device)
    }

    fn send_on_host(&self, call: &CollectiveCall, channel: Channel, t: &Tensor, reports: bool) -> Result<()> {
        if !reports {
            return self.cpu.send(call, channel, &[], t);
        }
        self.catch_up_to(&call.mark)?;
        let report = self.report_on(call, channel).map(|it| serde_json::to_vec(&it).expect("plain data serializes"));
        self.cpu.send(call, channel, &report.unwrap_or_default(), t)
    }

    fn receive_on_host(&self, call: &CollectiveCall, channel: Channel, out: &Tensor) -> Result<()> {
        self.catch_up_to(&call.mark)?;
        let Envelope { digest, report } = self.cpu.receive(call, channel, out)?;
        let fail = |error| Err(self.context.endpoint.fail(error));
        if digest != call.digest() {
            let (sender, remedy) = (call.members[0], remedy(digest, call.digest()));
            let cause = format!(
                "waited for a {call}, but rank {sender} sent another tensor; {remedy}. Also, {}",
                waits::STAGES_IN_STEP
            );
            return fail(Error::Rank { rank: self.context.rank, cause });
        }
        if let Ok(theirs) = serde_json::from_slice(&report)
            && let Some(mine) = self.report_on(call, channel)
            && let Some(mut comparison) = self.comparison(Some(channel))
            && let Verdict::Different(error, _) | Verdict::Fatal(error) =
                comparison.judge(&[theirs, mine], &self.context.inputs)
        {
            return fail(error);
        }
        Ok(())
    }

    /// With the inputs since the channel's last message. `None` if the divergence check is off.
    fn report_on(&self, call: &CollectiveCall, channel: Channel) -> Option<Report> {
        let GroupContext { rank, inputs, .. } = &self.context;
        let cursor = &mut self.comparison(Some(channel))?.cursor;
        Some(Report::new(
            *rank,
            format!("entered {call}"),
            call.fingerprint,
            inputs,
            &call.mark,
            Some((self.id, cursor)),
        ))
    }

    /// Connects the forward channels to later members and the backward channels to earlier ones, or if `wrapping` the other way
    /// round, for the stages that follow the last member's. On c10d a first message would otherwise wait for its receiver, who may
    /// be waiting for the sender elsewhere.
    pub(crate) fn open_channels(&self, wrapping: bool) -> Result<()> {
        // All members connect their pairs in the same order, so they cannot deadlock.
        for other in (0..self.size()).filter(|&other| other != self.index) {
            let (earlier, later) = (other.min(self.index), other.max(self.index));
            for channel in [
                Channel { from: earlier, to: later, backward: wrapping },
                Channel { from: later, to: earlier, backward: !wrapping },
            ] {
                self.on_channel(channel, Detail::None, |call| {
                    self.check_in_order(call, move |group, call| group.cpu.open(call, channel))?;
                    self.nccl_of(channel, self.context.settings.device).map_or(Ok(()), |nccl| nccl.open(call, channel))
                })?;
            }
        }
        Ok(())
    }

    /// Waits until the next member has made this call, and then releases the previous member with a message of one byte. A
    /// pipeline calls this after each backward pass, to bound how far a stage runs ahead when it waits for no gradient. With
    /// NCCL it is the GPU that waits.
    pub(crate) fn wait_for_next_stage(&self) -> Result<()> {
        let options = (Kind::Uint8, self.gpu.as_ref().map_or(Device::Cpu, |nccl| nccl.device()));
        let back = |to: usize| Channel { from: to + 1, to, backward: true };
        if self.index + 1 < self.size() {
            let channel = back(self.index);
            drop(self.on_channel(channel, Detail::None, |call| self.receive(call, channel, &[1], options))?);
        }
        let Some(channel) = self.index.checked_sub(1).map(back) else { return Ok(()) };
        // No report goes with the byte, since the stages are at different points of the program.
        self.on_channel(channel, Detail::None, |call| self.send(call, channel, &Tensor::f_zeros([1], options)?, false))
    }

    /// Runs `f` with the description of an empty message on this channel.
    pub(super) fn on_channel<T>(
        &self,
        channel: Channel,
        detail: Detail,
        f: impl FnOnce(&CollectiveCall) -> Result<T>,
    ) -> Result<T> {
        let members = &[self.members[channel.from], self.members[channel.to]];
        ffi::eagerly(|| f(&self.call_among(members, INTERNAL, CollectiveKind::Send, None, detail)))
    }
}

pub(super) fn empty() -> Result<Tensor> {
    Ok(Tensor::f_from_slice::<u8>(&[])?)
}
