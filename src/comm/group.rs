//! Collectives on tensors of any dtype and strides, the same on every back end.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use super::backend::{Backend, Channel};
use super::buffers::{dense, in_place, reducible};
use super::call::{CollectiveCall, Detail, mismatch};
use super::settings::Settings;
use super::shared::Endpoint;
use super::waits;
use crate::divergence::{Comparison, Cursor, InputLog, PendingMismatch};
use crate::fingerprint::{Fingerprint, hash};
use crate::trace::CollectiveKind::{self, AllGather, AllReduce, AllToAll, Barrier, Broadcast, ReduceScatter};
use crate::trace::{Label, Recorder};
use crate::{Error, Reduce, Result, ffi};

/// The ranks along one mesh axis that this rank belongs to, or all ranks of the job.
///
/// All tensors are plain. No method takes part in autograd or bumps a version counter.
pub(crate) struct Group {
    pub(super) axis: String,
    pub(super) members: Vec<usize>,
    /// This rank's index in `members`, which c10d calls its group rank.
    pub(super) index: usize,
    pub(super) cpu: Arc<dyn Backend>,
    gpu: Option<Arc<dyn Backend>>,
    pub(super) context: GroupContext,
    /// Equal on all members.
    pub(crate) id: u64,
    /// How far the members have compared their inputs. The group of all ranks compares none, since ops move data along axes only.
    pub(super) comparison: Option<Mutex<Comparison>>,
    /// Where the log of inputs ended when the group was made.
    pub(super) created: Cursor,
    /// As `comparison`, for the messages on each of this rank's channels.
    pub(super) channels: Mutex<FxHashMap<Channel, Comparison>>,
    /// The size of the last sum that `to_local()` has reduced here, until the members are seen not to sum it again.
    pub(super) sum_taken: Mutex<Option<usize>>,
}

/// The label of the crate's own control messages, which no trace shows.
pub(super) const INTERNAL: &Label = &Label::unchecked("");

/// What all groups of one rank share.
pub(super) struct GroupContext {
    pub rank: usize,
    pub settings: Settings,
    pub endpoint: Arc<Endpoint>,
    pub recorder: Arc<Recorder>,
    pub inputs: Arc<InputLog>,
}

impl Group {
    pub(super) fn new(
        axis: &str,
        members: Vec<usize>,
        cpu: Arc<dyn Backend>,
        gpu: Option<Arc<dyn Backend>>,
        context: GroupContext,
    ) -> Self {
        let index = members.iter().position(|&member| member == context.rank).expect("a rank belongs to its groups");
        let (id, (channels, sum_taken)) = (hash(&members), Default::default());
        Self {
            axis: axis.into(),
            members,
            index,
            cpu,
            gpu,
            context,
            id,
            comparison: None,
            created: Cursor::default(),
            channels,
            sum_taken,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Reduces in place, to the same bits on every member. Max and min keep NaN, a sum of bools is `or`, and floats
    /// narrower than f32 are summed in f32, except by NCCL.
    pub(crate) fn all_reduce(&self, label: &Label, t: &Tensor, op: Reduce) -> Result<()> {
        self.fail_on_mismatch(self.all_reduce_term(label, t, op)?)
    }

    /// As [`all_reduce`](Self::all_reduce), but a mismatch of the members' fingerprints is returned and does not end
    /// the job. The result may be only one term of a larger sum, which can still be right.
    pub(crate) fn all_reduce_term(&self, label: &Label, t: &Tensor, op: Reduce) -> Result<Option<PendingMismatch>> {
        if self.size() == 1 {
            return Ok(None);
        }
        let (shape, dtype, backend) = (t.size(), t.f_kind()?, self.backend(t));
        let call = self.call(label, AllReduce, Some(dtype), Detail::Reduce(&shape, op));
        let began = self.start_timer();
        self.run(&call, || in_place(t, reducible(dtype, op)?, backend.device(), |t| backend.all_reduce(&call, t, op)))?;
        let mismatch = self.compare(&call)?;
        self.record(&call, shape.iter().product::<i64>() as usize, began);
        Ok(mismatch.map(|it| PendingMismatch { reduce: Some(op), ..it }))
    }

    /// The flat concatenation of all members' tensors, where member `i` gives `counts[i]` elements.
    pub(crate) fn all_gather(&self, label: &Label, t: &Tensor, counts: &[usize]) -> Result<Tensor> {
        self.check_counts(AllGather, t, counts, counts.get(self.index).copied().unwrap_or(0))?;
        let call = self.call(label, AllGather, Some(t.f_kind()?), Detail::Counts(counts));
        self.produce(&call, t, t.f_kind()?, counts.iter().sum(), |backend, t, out| {
            backend.all_gather(&call, t, counts, out)
        })
    }

    /// Reduces `t`, read flat, and gives member `i` the next `counts[i]` elements.
    pub(crate) fn reduce_scatter(&self, label: &Label, t: &Tensor, counts: &[usize], op: Reduce) -> Result<Tensor> {
        self.check_counts(ReduceScatter, t, counts, counts.iter().sum())?;
        let call = self.call(label, ReduceScatter, Some(t.f_kind()?), Detail::ReduceCounts(counts, op));
        self.produce(&call, t, reducible(t.f_kind()?, op)?, counts[self.index], |backend, t, out| {
            backend.reduce_scatter(&call, t, counts, op, out)
        })
    }

    /// Sends member `i` the next `send[i]` elements of `t`, read flat, and concatenates what the members sent here.
    pub(crate) fn all_to_all(&self, label: &Label, t: &Tensor, send: &[usize], receive: &[usize]) -> Result<Tensor> {
        self.check_counts(AllToAll, t, send, send.iter().sum())?;
        self.check_counts(AllToAll, t, receive, t.numel())?;
        let call = self.call(label, AllToAll, Some(t.f_kind()?), Detail::None);
        self.produce(&call, t, t.f_kind()?, receive.iter().sum(), |backend, t, out| {
            if backend.compares_counts() {
                self.compare_counts(&call, send, receive)?;
            }
            backend.all_to_all(&call, t, send, receive, out)
        })
    }

    /// Overwrites `t` with the values of the member at position `root`.
    pub(crate) fn broadcast(&self, label: &Label, t: &Tensor, root: usize) -> Result<()> {
        let Some(&rank) = self.members.get(root) else {
            return Err(Error::invalid("broadcast", format!("a group of {} has no member {root}", self.size())));
        };
        if self.size() == 1 {
            return Ok(());
        }
        let (shape, dtype, backend) = (t.size(), t.f_kind()?, self.backend(t));
        let call = self.call(label, Broadcast, Some(dtype), Detail::From(&shape, rank));
        self.traced(&call, t.numel(), || {
            if root == self.index {
                backend.broadcast(&call, &dense(t, dtype, backend.device())?, root)
            } else {
                in_place(t, dtype, backend.device(), |t| backend.broadcast(&call, t, root))
            }
        })
    }

    pub(crate) fn barrier(&self, label: &Label) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let call = self.call(label, Barrier, None, Detail::None);
        self.traced(&call, 0, || self.cpu.barrier(&call))
    }

    /// All-gathers a value, like c10d's `all_gather_object`. The call is not traced, and compares no fingerprints.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        let garbled = |error| Error::Job(format!("the ranks made different calls: {error}"));
        let json = serde_json::to_vec(&value).map_err(garbled)?;
        let call = self.call(INTERNAL, AllGather, None, Detail::None);
        let lengths = self.gather_numbers(&call, &[json.len() as i64])?;
        let lengths: Vec<usize> = lengths.into_iter().map(|length| length as usize).collect();
        let all = ffi::eagerly(|| {
            let out = Tensor::f_empty([lengths.iter().sum::<usize>() as i64], (Kind::Uint8, Device::Cpu))?;
            self.cpu.all_gather(&call, &Tensor::f_from_slice(&json)?, &lengths, &out)?;
            Ok::<_, Error>(Vec::<u8>::try_from(out)?)
        })?;
        let mut rest = all.as_slice();
        let next = |length| serde_json::from_slice(rest.split_off(..length).unwrap_or_default()).map_err(garbled);
        lengths.into_iter().map(next).collect()
    }

    /// True if `yes` is true on any member. `function` names the call in errors. The call is not traced, and compares
    /// no fingerprints.
    pub(super) fn any(&self, function: &str, yes: bool) -> Result<bool> {
        if self.size() == 1 {
            return Ok(yes);
        }
        let call = self.call(INTERNAL, AllGather, None, Detail::Vote(function));
        Ok(self.gather_numbers(&call, &[yes.into()])?.contains(&1))
    }

    /// Describes a collective in which all members wait for each other.
    pub(super) fn call<'a>(
        &'a self,
        label: &'a Label,
        kind: CollectiveKind,
        dtype: Option<Kind>,
        detail: Detail<'a>,
    ) -> CollectiveCall<'a> {
        self.note_wait(0, self.size() - 1);
        self.call_among(&self.members, label, kind, dtype, detail)
    }

    pub(super) fn call_among<'a>(
        &'a self,
        members: &'a [usize],
        label: &'a Label,
        kind: CollectiveKind,
        dtype: Option<Kind>,
        detail: Detail<'a>,
    ) -> CollectiveCall<'a> {
        let inputs = &self.context.inputs;
        let fingerprint =
            if inputs.enabled { label.fingerprint + Fingerprint::of(inputs.faults()) } else { Fingerprint::NONE };
        let (inputs_end, new_inputs) = self.new_inputs();
        let (words, diverged) = ([fingerprint.calls, fingerprint.data.wrapping_add(new_inputs)], false.into());
        CollectiveCall {
            kind,
            axis: &self.axis,
            members,
            dtype,
            detail,
            label,
            fingerprint,
            words,
            inputs_end,
            diverged,
        }
    }

    /// Records that member `waiter` waits for member `other`, even if this rank is neither of them.
    pub(crate) fn note_wait(&self, waiter: usize, other: usize) {
        waits::note_wait([self.members[waiter], self.members[other]]);
    }

    pub(super) fn backend(&self, t: &Tensor) -> &Arc<dyn Backend> {
        self.gpu.as_ref().filter(|_| t.device().is_cuda()).unwrap_or(&self.cpu)
    }

    /// Fails unless there is one count for each member, and `t` has this many elements.
    pub(super) fn check_counts(
        &self,
        kind: CollectiveKind,
        t: &Tensor,
        counts: &[usize],
        elements: usize,
    ) -> Result<()> {
        if counts.len() == self.size() && t.numel() == elements {
            return Ok(());
        }
        let problem = format!("parts of {counts:?} do not fit {} ranks and a tensor of {:?}", self.size(), t.size());
        Err(Error::invalid(&kind.to_string(), problem))
    }

    /// As [`compared`](Self::compared), and adds the collective to an open trace.
    pub(super) fn traced<T>(&self, call: &CollectiveCall, elements: usize, f: impl FnOnce() -> Result<T>) -> Result<T> {
        let began = self.start_timer();
        let value = self.compared(call, f)?;
        self.record(call, elements, began);
        Ok(value)
    }

    /// `None` unless a trace is open.
    fn start_timer(&self) -> Option<Instant> {
        self.context.recorder.is_open().then(Instant::now)
    }

    fn record(&self, call: &CollectiveCall, elements: usize, began: Option<Instant>) {
        if let Some(began) = began {
            let recorder = &self.context.recorder;
            let bytes = elements * call.dtype.map_or(0, Kind::elt_size_in_bytes);
            recorder.add(recorder.collective(call.label, call.kind, &self.axis, bytes, began));
        }
    }

    /// Runs `f`, which enters `call`, and ends the job if the members' fingerprints differ by more than rounding.
    pub(super) fn compared<T>(&self, call: &CollectiveCall, f: impl FnOnce() -> Result<T>) -> Result<T> {
        let value = self.run(call, f)?;
        self.fail_on_mismatch(self.compare(call)?)?;
        Ok(value)
    }

    fn run<T>(&self, call: &CollectiveCall, f: impl FnOnce() -> Result<T>) -> Result<T> {
        // The members of a GPU group compare their calls in a barrier on the CPU, so that no host waits for its GPU.
        if self.gpu.is_some() && call.kind != Barrier && self.context.settings.compares_calls() {
            ffi::eagerly(|| self.cpu.barrier(call))?;
        }
        ffi::eagerly(f)
    }

    /// Runs a collective that fills a new flat tensor, working in `dtype`.
    fn produce(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        dtype: Kind,
        elements: usize,
        f: impl FnOnce(&dyn Backend, &Tensor, &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        if self.size() == 1 {
            return Ok(dense(&t.f_data()?, t.f_kind()?, t.device())?.f_view([-1])?);
        }
        self.traced(call, elements.max(t.numel()), || {
            let backend = self.backend(t);
            let out = Tensor::f_empty([elements as i64], (dtype, backend.device()))?;
            f(&**backend, &dense(t, dtype, backend.device())?, &out)?;
            dense(&out, t.f_kind()?, t.device())
        })
    }

    pub(super) fn gather_numbers(&self, call: &CollectiveCall, numbers: &[i64]) -> Result<Vec<i64>> {
        ffi::eagerly(|| {
            let out = Tensor::f_empty([(numbers.len() * self.size()) as i64], (Kind::Int64, Device::Cpu))?;
            self.cpu.all_gather(call, &Tensor::f_from_slice(numbers)?, &vec![numbers.len(); self.size()], &out)?;
            Ok(Vec::try_from(out)?)
        })
    }

    /// Fails unless each member expects as many elements as are sent to it. The counts of an all-to-all differ by
    /// member, so they cannot be part of the call that all members compare.
    fn compare_counts(&self, call: &CollectiveCall, send: &[usize], receive: &[usize]) -> Result<()> {
        let mine: Vec<i64> = send.iter().chain(receive).map(|&count| count as i64).collect();
        let (all, n) = (self.gather_numbers(call, &mine)?, self.size());
        for (from, to) in (0..n).flat_map(|from| (0..n).map(move |to| (from, to))) {
            let (sent, expected) = (all[2 * n * from + to], all[2 * n * to + n + from]);
            if sent != expected {
                let (from, to) = (self.members[from], self.members[to]);
                let sender = format!("{call} with {sent} elements for rank {to}");
                let receiver = format!("{call} expecting {expected} elements from rank {from}");
                return Err(self.context.endpoint.fail(mismatch((from, 0, &sender), (to, 0, &receiver))));
            }
        }
        Ok(())
    }
}
