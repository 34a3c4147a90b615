//! Coalesced collectives, which move several tensors at once. All-gathers and reduce-scatters may be asynchronous.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::backend::{CoalescedItem, Completion};
use super::buffers::{dense, is_dense, reducible};
use super::call::Detail;
use super::group::Group;
use crate::fingerprint::hash;
use crate::trace::CollectiveKind::{self, AllGather, AllReduce};
use crate::trace::{Collective, Label};
use crate::{Reduce, Result, ffi};

/// An all-gather or a reduce-scatter that has been started, and that every member must [finish](Group::finish).
#[must_use]
pub(crate) struct Work {
    label: Label,
    kind: CollectiveKind,
    items: Vec<CoalescedItem>,
    /// The dtype and device of each result.
    forms: Vec<(Kind, Device)>,
    completion: Option<Completion>,
    /// The event to add to an open trace, and the time at which the collective began.
    event: Option<(Collective, Instant)>,
}

impl Group {
    /// All-reduces tensors of one dtype and device in place, by a sum, in one collective.
    pub(crate) fn sum_coalesced(&self, label: &Label, tensors: &[Tensor]) -> Result<()> {
        let [first, _, ..] = tensors else {
            return tensors.iter().try_for_each(|t| self.all_reduce(label, t, Reduce::Sum));
        };
        if self.size() == 1 {
            return Ok(());
        }
        let (dtype, backend) = (first.f_kind()?, self.backend(first));
        let sizes = tensors.iter().map(Tensor::numel);
        let detail = Detail::Coalesced(tensors.len(), hash(Vec::from_iter(sizes.clone())));
        let call = self.call(label, AllReduce, Some(dtype), detail);
        self.traced(&call, backend.device(), sizes.sum(), || {
            let dtype = reducible(dtype, Reduce::Sum)?;
            let sums = tensors.iter().map(|t| dense(t, dtype, backend.device())).collect::<Result<Vec<_>>>()?;
            backend.sum_coalesced(&call, &sums)?;
            for (t, sum) in tensors.iter().zip(&sums).filter(|(t, sum)| t.data_ptr() != sum.data_ptr()) {
                t.f_data()?.f_copy_(sum)?;
            }
            Ok(())
        })
    }

    /// An [`all_to_all`](Self::all_to_all) of each tensor with its counts to send, all in one collective. The tensors have one
    /// dtype and device, and `received` has each one's counts to receive.
    pub(crate) fn all_to_all_coalesced(
        &self,
        label: &Label,
        tensors: &[(Tensor, Vec<usize>)],
        received: &[Vec<usize>],
    ) -> Result<Vec<Tensor>> {
        let split = |t: &Tensor, counts: &[usize]| {
            t.f_reshape([-1])?.f_split_with_sizes(Vec::from_iter(counts.iter().map(|&count| count as i64)), 0)
        };
        let (members, count) = (0..self.size(), tensors.len());
        // Both buffers are in the order of the members, and for each member in the order of the tensors.
        let pieces = tensors.iter().map(|(t, counts)| split(t, counts)).collect::<Result<Vec<_>, _>>()?;
        let sent = Vec::from_iter(members.clone().flat_map(|member| pieces.iter().map(move |it| &it[member])));
        let arriving = Vec::from_iter(members.flat_map(|member| received.iter().map(move |it| it[member])));
        let send = Vec::from_iter(sent.chunks(count).map(|pieces| pieces.iter().map(|it| it.numel()).sum()));
        let receive = Vec::from_iter(arriving.chunks(count).map(|counts| counts.iter().sum()));
        let arrived = split(&self.all_to_all(label, &Tensor::f_cat(&sent, 0)?, &send, &receive)?, &arriving)?;
        let joined = |index| Ok(Tensor::f_cat(&Vec::from_iter(arrived[index..].iter().step_by(count)), 0)?);
        (0..count).map(joined).collect()
    }

    /// True if a collective on tensors like this one can overlap computation.
    pub(crate) fn overlaps(&self, like: &Tensor) -> bool {
        self.context.settings.overlap && self.backend(like).overlaps()
    }

    /// Starts an [`all_gather`](Self::all_gather) or a summing [`reduce_scatter`](Self::reduce_scatter) of each tensor
    /// with its counts, all in one collective. The tensors are on one device, and those of a reduce-scatter have one
    /// dtype.
    ///
    /// `is_absent` says that all members are absent from the tensors. The results are then empty, and no collective
    /// runs.
    pub(crate) fn start(
        &self,
        label: &Label,
        kind: CollectiveKind,
        tensors: Vec<(Tensor, Vec<usize>)>,
        is_absent: bool,
    ) -> Result<Work> {
        let outputs = tensors.iter().map(|_| None).collect();
        self.start_into(label, kind, tensors, outputs, is_absent)
    }

    /// As [`start`](Self::start), with flat memory that each result may use. An all-gather's input may be its own part of that.
    pub(crate) fn start_into(
        &self,
        label: &Label,
        kind: CollectiveKind,
        tensors: Vec<(Tensor, Vec<usize>)>,
        outputs: Vec<Option<Tensor>>,
        is_absent: bool,
    ) -> Result<Work> {
        let began = Instant::now();
        let backend = self.backend(&tensors[0].0);
        let forms = tensors.iter().map(|(t, _)| Ok((t.f_kind()?, t.device()))).collect::<Result<Vec<_>>>()?;
        let bytes = |((_, counts), (dtype, _)): (&(Tensor, Vec<usize>), &(Kind, Device))| {
            counts.iter().sum::<usize>() * dtype.elt_size_in_bytes()
        };
        let bytes = tensors.iter().zip(&forms).map(bytes).sum();
        let sizes = Vec::from_iter(tensors.iter().zip(&forms).map(|((_, counts), (dtype, _))| (counts, dtype)));
        let call = self.call(label, kind, None, Detail::Coalesced(tensors.len(), hash(sizes)));
        let item = |((t, counts), output): ((Tensor, Vec<usize>), Option<Tensor>)| {
            let (mine, all) = (counts.get(self.index).copied().unwrap_or(0), counts.iter().sum());
            let (input_len, output_len, dtype) = match kind {
                AllGather => (mine, all, t.f_kind()?),
                _ => (all, mine, reducible(t.f_kind()?, Reduce::Sum)?),
            };
            self.check_counts(kind, &t, &counts, input_len)?;
            let output = match output {
                Some(given) if given.numel() == output_len && is_dense(&given, dtype, backend.device())? => given,
                _ => Tensor::f_empty([output_len as i64], (dtype, backend.device()))?,
            };
            Ok(CoalescedItem { input: dense(&t, dtype, backend.device())?, counts, output })
        };
        let mut items = ffi::eagerly(|| tensors.into_iter().zip(outputs).map(item).collect::<Result<Vec<_>>>())?;
        if is_absent {
            return Ok(Work { label: label.clone(), kind, items, forms, completion: None, event: None });
        }
        let mut completion = self.compared(&call, backend.device(), || backend.clone().start(&call, &items))?;
        for item in &mut items {
            item.input = Tensor::new();
        }
        if let Some(complete) = completion.take_if(|_| !self.context.settings.overlap) {
            ffi::eagerly(|| complete(&call, &items))?;
        }
        let recorder = &self.context.recorder;
        let mut event = None;
        if recorder.is_open() {
            let collective = recorder.collective(label, kind, &self.axis, bytes, began);
            if completion.is_some() {
                event = Some((collective, began));
            } else {
                recorder.add(collective);
            }
        }
        Ok(Work { label: label.clone(), kind, items, forms, completion, event })
    }

    /// Waits for the collective, and returns one flat result for each tensor.
    pub(crate) fn finish(&self, Work { label, kind, items, forms, completion, event }: Work) -> Result<Vec<Tensor>> {
        let wait_began = Instant::now();
        let call = self.call(&label, kind, None, Detail::Coalesced(items.len(), 0));
        ffi::eagerly(|| {
            if let Some(complete) = completion {
                complete(&call, &items)?;
            }
            if let Some((mut event, began)) = event {
                let now = Instant::now();
                event.time = now - began;
                event.waited += now - wait_began;
                self.context.recorder.add_overlapped(event, now - wait_began);
            }
            items.iter().zip(forms).map(|(item, (dtype, device))| dense(&item.output, dtype, device)).collect()
        })
    }
}
