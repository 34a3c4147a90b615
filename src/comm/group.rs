//! Collectives on tensors of any dtype and strides, the same on every back end.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use super::backend::{Backend, Channel};
use super::buffers::{dense, in_place, reducible};
use super::call::{CollectiveCall, Detail, INTERNAL, mismatch};
use super::check_queue::CheckQueue;
use super::settings::Settings;
use super::shared::Endpoint;
use super::waits;
use crate::divergence::{Comparison, InputLog, Mark, PendingMismatch};
use crate::fingerprint::{Fingerprint, hash};
use crate::trace::CollectiveKind::{self, AllGather, AllReduce, AllToAll, Barrier, Broadcast, ReduceScatter};
use crate::trace::{Label, Name, Recorder};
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
    pub(super) gpu: Option<Arc<dyn Backend>>,
    pub(super) context: GroupContext,
    pub(super) this: Weak<Self>,
    /// Equal on all members.
    pub(crate) id: u64,
    /// The moment from which the members compare their inputs. The group of all ranks compares none, since ops move data along
    /// axes only.
    pub(super) created: Option<Mark>,
    /// How far they have compared them: in collectives, and in the messages on each of this rank's channels.
    pub(super) comparisons: Mutex<FxHashMap<Option<Channel>, Comparison>>,
    /// By op and variable, how often the members have had the same term in `all_reduce_term`; `None` once they have not.
    pub(super) equal_terms: Mutex<FxHashMap<(&'static str, Name), Option<u32>>>,
    /// The size of the last sum that `to_local()` has reduced here, until the members are seen not to sum it again.
    pub(super) sum_taken: Mutex<Option<usize>>,
}

/// What all groups of one rank share.
#[derive(Clone)]
pub(super) struct GroupContext {
    pub rank: usize,
    pub settings: Settings,
    pub endpoint: Arc<Endpoint>,
    pub recorder: Arc<Recorder>,
    pub inputs: Arc<InputLog>,
    /// Present if ranks communicate through NCCL.
    pub checks: Option<Arc<CheckQueue>>,
}

impl Group {
    pub(super) fn new(
        axis: &str,
        members: Vec<usize>,
        cpu: Arc<dyn Backend>,
        gpu: Option<Arc<dyn Backend>>,
        context: GroupContext,
        compares_inputs: bool,
    ) -> Arc<Self> {
        let index = members.iter().position(|&member| member == context.rank).expect("a rank belongs to its groups");
        let id = hash(&members);
        let created = (compares_inputs && context.inputs.enabled && members.len() > 1).then(|| context.inputs.mark(id));
        let (comparisons, equal_terms, sum_taken) = Default::default();
        Arc::new_cyclic(|this| Self {
            axis: axis.into(),
            members,
            index,
            cpu,
            gpu,
            context,
            this: this.clone(),
            id,
            created,
            comparisons,
            equal_terms,
            sum_taken,
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Reduces in place, to the same bits on every member. Max and min keep NaN, a sum of bools is `or`, and floats
    /// narrower than f32 are summed in f32, except by NCCL.
    pub(crate) fn all_reduce(&self, label: &Label, t: &Tensor, op: Reduce) -> Result<()> {
        self.reduce_in_place(label, t, op, false).map(drop)
    }

    /// As [`all_reduce`](Self::all_reduce), but a mismatch of the members' fingerprints is returned and does not end
    /// the job. The result may be only one term of a larger sum, which can still be right.
    pub(crate) fn all_reduce_term(&self, label: &Label, t: &Tensor, op: Reduce) -> Result<Option<PendingMismatch>> {
        let mismatch = self.reduce_in_place(label, t, op, true)?;
        Ok(mismatch.map(|it| PendingMismatch { reduce: Some(op), ..it }))
    }

    fn reduce_in_place(&self, label: &Label, t: &Tensor, op: Reduce, is_term: bool) -> Result<Option<PendingMismatch>> {
        if self.size() == 1 {
            return Ok(None);
        }
        let (shape, dtype, backend) = (t.size(), t.f_kind()?, self.backend(t));
        let call = self.call(label, AllReduce, Some(dtype), Detail::Reduce(&shape, op));
        let began = self.start_timer();
        let reduce = || in_place(t, reducible(dtype, op)?, backend.device(), |t| backend.all_reduce(&call, t, op));
        let mismatch = match is_term {
            true => self.compared_term(&call, backend.device(), reduce)?,
            false => self.compared(&call, backend.device(), reduce).map(|()| None)?,
        };
        self.record(&call, t.numel(), began);
        Ok(mismatch)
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
        self.traced(&call, backend.device(), t.numel(), || {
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
        self.traced(&call, Device::Cpu, 0, || self.cpu.barrier(&call))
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
        self.note_collective();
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
        let mark = self.context.inputs.mark(self.id);
        let fingerprint = match self.context.inputs.enabled {
            true => label.fingerprint + Fingerprint::of(mark.faults),
            false => Fingerprint::NONE,
        };
        let (words, diverged) = (fingerprint.bits().into(), false.into());
        CollectiveCall { kind, axis: &self.axis, members, dtype, detail, label, fingerprint, words, mark, diverged }
    }

    /// Records that member `waiter` waits for member `other`, even if this rank is neither of them.
    pub(crate) fn note_wait(&self, waiter: usize, other: usize) {
        waits::note_wait([self.members[waiter], self.members[other]]);
    }

    /// Records that all members wait for each other.
    pub(crate) fn note_collective(&self) {
        self.note_wait(0, self.size() - 1);
        self.note_wait(self.size() - 1, 0);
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
    pub(super) fn traced<T>(
        &self,
        call: &CollectiveCall,
        device: Device,
        elements: usize,
        f: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let began = self.start_timer();
        let value = self.compared(call, device, f)?;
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
        let backend = self.backend(t);
        self.traced(call, backend.device(), elements.max(t.numel()), || {
            let out = Tensor::f_empty([elements as i64], (dtype, backend.device()))?;
            f(&**backend, &dense(t, dtype, backend.device())?, &out)?;
            dense(&out, t.f_kind()?, t.device())
        })
    }

    pub(super) fn gather_numbers(&self, call: &CollectiveCall, numbers: &[i64]) -> Result<Vec<i64>> {
        self.wait_for_checks()?;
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
