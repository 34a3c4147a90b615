//! Collectives that move several tensors at once. Some go on while the rank computes.

use std::time::Instant;

use tch::{Device, Kind, Tensor};

use super::backend::{Delivery, Parcel};
use super::buffers::{dense, reducible};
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
    parcels: Vec<Parcel>,
    /// The dtype and device of each result.
    forms: Vec<(Kind, Device)>,
    delivery: Option<Delivery>,
    /// For the trace, with the time at which it began.
    event: Option<(Collective, Instant)>,
}

impl Group {
    /// Sums tensors of one dtype and device in place, in one collective.
    pub(crate) fn sum_each(&self, label: &Label, tensors: &[Tensor]) -> Result<()> {
        let [first, _, ..] = tensors else {
            return tensors.iter().try_for_each(|t| self.all_reduce(label, t, Reduce::Sum));
        };
        if self.size() == 1 {
            return Ok(());
        }
        let (dtype, backend, sizes) = (first.f_kind()?, self.backend(first), tensors.iter().map(Tensor::numel));
        let call = self.call(
            label,
            AllReduce,
            Some(dtype),
            Detail::Several(tensors.len(), hash(Vec::from_iter(sizes.clone()))),
        );
        self.traced(&call, sizes.sum(), || {
            let dtype = reducible(dtype, Reduce::Sum)?;
            let sums = tensors.iter().map(|t| dense(t, dtype, backend.device())).collect::<Result<Vec<_>>>()?;
            backend.sum_each(&call, &sums)?;
            for (t, sum) in tensors.iter().zip(&sums).filter(|(t, sum)| t.data_ptr() != sum.data_ptr()) {
                t.f_data()?.f_copy_(sum)?;
            }
            Ok(())
        })
    }

    /// Whether tensors like this one can travel while the rank computes.
    pub(crate) fn overlaps(&self, like: &Tensor) -> bool {
        self.seat.settings.overlap && self.backend(like).overlaps()
    }

    /// Starts what [`all_gather`](Self::all_gather) or a summing [`reduce_scatter`](Self::reduce_scatter) does for each of
    /// these tensors and counts, as one collective. They are on one device, and for a reduce-scatter of one dtype.
    ///
    /// If the members are all absent from the tensors, their empty results need no collective.
    pub(crate) fn start(
        &self,
        label: &Label,
        kind: CollectiveKind,
        tensors: Vec<(Tensor, Vec<usize>)>,
        is_absent: bool,
    ) -> Result<Work> {
        let (began, backend) = (Instant::now(), self.backend(&tensors[0].0));
        let forms = tensors.iter().map(|(t, _)| Ok((t.f_kind()?, t.device()))).collect::<Result<Vec<_>>>()?;
        let bytes = |((_, counts), (dtype, _)): (&(Tensor, Vec<usize>), &(Kind, Device))| {
            counts.iter().sum::<usize>() * dtype.elt_size_in_bytes()
        };
        let bytes = tensors.iter().zip(&forms).map(bytes).sum();
        let sizes = Vec::from_iter(tensors.iter().zip(&forms).map(|((_, counts), (dtype, _))| (counts, dtype)));
        let call = self.call(label, kind, None, Detail::Several(tensors.len(), hash(sizes)));
        let parcel = |(t, counts): (Tensor, Vec<usize>)| {
            let (mine, all) = (counts.get(self.index).copied().unwrap_or(0), counts.iter().sum());
            let (given, taken, dtype) = match kind {
                AllGather => (mine, all, t.f_kind()?),
                _ => (all, mine, reducible(t.f_kind()?, Reduce::Sum)?),
            };
            self.expect(kind, &t, &counts, given)?;
            let output = Tensor::f_empty([taken as i64], (dtype, backend.device()))?;
            Ok(Parcel { input: dense(&t, dtype, backend.device())?, counts, output })
        };
        let mut parcels = ffi::eagerly(|| tensors.into_iter().map(parcel).collect::<Result<Vec<_>>>())?;
        if is_absent {
            return Ok(Work { label: label.clone(), kind, parcels, forms, delivery: None, event: None });
        }
        let mut delivery = self.compared(&call, || backend.clone().start(&call, &parcels))?;
        for parcel in &mut parcels {
            parcel.input = Tensor::new();
        }
        if let Some(deliver) = delivery.take_if(|_| !self.seat.settings.overlap) {
            ffi::eagerly(|| deliver(&call, &parcels))?;
        }
        let recorder = &self.seat.recorder;
        let mut event = recorder.is_open().then(|| (recorder.collective(label, kind, &self.axis, bytes, began), began));
        if let Some((finished, _)) = event.take_if(|_| delivery.is_none()) {
            recorder.add(finished);
        }
        Ok(Work { label: label.clone(), kind, parcels, forms, delivery, event })
    }

    /// The flat results.
    pub(crate) fn finish(&self, Work { label, kind, parcels, forms, delivery, event }: Work) -> Result<Vec<Tensor>> {
        let (asked, call) = (Instant::now(), self.call(&label, kind, None, Detail::Several(parcels.len(), 0)));
        ffi::eagerly(|| {
            if let Some(deliver) = delivery {
                deliver(&call, &parcels)?;
            }
            if let Some((mut event, began)) = event {
                let now = Instant::now();
                (event.time, event.waited) = (now - began, event.waited + (now - asked));
                self.seat.recorder.add_overlapped(event, now - asked);
            }
            parcels.iter().zip(forms).map(|(parcel, (dtype, device))| dense(&parcel.output, dtype, device)).collect()
        })
    }
}
