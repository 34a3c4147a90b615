//! Point-to-point messages between two members of a group. The sender does not wait, and the other members take no part.
//!
//! Two pipeline stages may interleave their forward and backward passes differently. So they have two channels in each
//! direction, one for each kind of pass. On each channel the messages come in program order, so no message has to be
//! searched for.
//!
//! A message waits in the job's shared file, or is a broadcast in a Gloo group of two. It comes with the call's digest and
//! the sender's report for the divergence check, which the receiver judges before it uses the values.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::backend::{Channel, Envelope};
use super::buffers::dense;
use super::call::{CollectiveCall, Detail, remedy};
use super::group::{Group, INTERNAL};
use super::waits;
use crate::divergence::{Comparison, Report, Verdict};
use crate::ffi::autograd::in_backward;
use crate::trace::{CollectiveKind, Label};
use crate::{Error, Result, ffi};

const EMPTY: Detail = Detail::Shape(&[0]);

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
        let (kind, result) = match self.index {
            me if me == from => {
                let report =
                    self.report_on(&call, channel).map(|it| serde_json::to_vec(&it).expect("plain data serializes"));
                ffi::eagerly(|| {
                    self.cpu.send(&call, channel, &report.unwrap_or_default(), &dense(t, dtype, Device::Cpu)?)
                })?;
                (CollectiveKind::Send, None)
            }
            me if me == to => {
                let received =
                    ffi::eagerly(|| dense(&self.receive(&call, channel, (shape, dtype))?, dtype, t.device()))?;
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

    fn receive(&self, call: &CollectiveCall, channel: Channel, (shape, dtype): (&[i64], Kind)) -> Result<Tensor> {
        let out = Tensor::f_empty(shape, (dtype, Device::Cpu))?;
        let Envelope { digest, report } = self.cpu.receive(call, channel, &out)?;
        let fail = |error| Err(self.context.endpoint.fail(error));
        if digest != call.digest() {
            let (sender, remedy) = (call.members[0], remedy(digest, call.digest()));
            let cause = format!(
                "waited for a {call}, but rank {sender} sent another tensor; {remedy}. {}",
                waits::STAGES_IN_STEP
            );
            return fail(Error::Rank { rank: self.context.rank, cause });
        }
        // An empty message has no report.
        if let Ok(theirs) = serde_json::from_slice(&report)
            && let Some(mine) = self.report_on(call, channel)
            && let Some(comparison) = self.channels.lock().get_mut(&channel)
            && let Verdict::Different(error, _) | Verdict::Fatal(error) =
                comparison.judge(&[theirs, mine], &self.context.inputs)
        {
            return fail(error);
        }
        Ok(out)
    }

    /// With the inputs since the channel's last message. `None` if the divergence check is off.
    fn report_on(&self, call: &CollectiveCall, channel: Channel) -> Option<Report> {
        let (mut channels, inputs) = (self.channels.lock(), Some(&self.context.inputs).filter(|it| it.enabled)?);
        let Comparison { cursor, .. } =
            channels.entry(channel).or_insert_with(|| Comparison::starting_at(self.created));
        Some(Report::new(
            self.context.rank,
            format!("entered {call}"),
            call.fingerprint,
            inputs,
            Some((self.id, cursor)),
        ))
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
                self.on_channel(channel, EMPTY, |call| self.cpu.open(call, channel))?;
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
            drop(self.on_channel(channel, EMPTY, |call| self.receive(call, channel, (&[0], Kind::Uint8)))?);
        }
        let Some(channel) = self.index.checked_sub(1).map(back) else { return Ok(()) };
        self.on_channel(channel, EMPTY, |call| self.cpu.send(call, channel, &[], &empty))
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
