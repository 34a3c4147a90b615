//! A group's part of the [divergence check](crate::divergence): compares its members' fingerprints and values.

use std::collections::BTreeMap;

use parking_lot::{MappedMutexGuard, MutexGuard};
use tch::{Device, Tensor};

use super::backend::Channel;
use super::buffers::{bytes, dense, is_exact, is_near};
use super::call::{CollectiveCall, Detail};
use super::group::{Group, GroupContext};
use crate::divergence::{Comparison, Cursor, PendingMismatch, Report, Verdict};
use crate::fingerprint::{Fingerprint, checksum, hash};
use crate::trace::CollectiveKind::{AllGather, Barrier};
use crate::trace::{Label, Name};
use crate::{Error, Result, ffi};

impl Group {
    /// How far the members have compared their inputs, in collectives or on a channel. `None` if they compare none.
    pub(super) fn comparison(&self, channel: Option<Channel>) -> Option<MappedMutexGuard<'_, Comparison>> {
        let created = self.created.as_ref()?;
        let new = || Comparison::starting_at(created.end());
        Some(MutexGuard::map(self.comparisons.lock(), |all| all.entry(channel).or_insert_with(new)))
    }

    /// Adds a hash of the inputs that the members have not compared to the call's words.
    pub(super) fn add_new_inputs(&self, call: &CollectiveCall) {
        if let Some(comparison) = self.comparison(None) {
            call.add_to_data(call.mark.end().total.wrapping_sub(comparison.cursor.total));
        }
    }

    /// Has the members compare this plain tensor when they next communicate. It ends the job then if theirs differ by more than
    /// rounding. `key` tells the tensor from the others of `op`.
    pub(crate) fn expect_replicated(&self, op: &'static str, key: u64, tensor: &Tensor) -> Result<()> {
        if self.size() == 1 { Ok(()) } else { self.context.inputs.add_replica(self.id, op, key, tensor) }
    }

    /// Notes that `to_local()` has done a pending sum of so many elements along this axis.
    pub(crate) fn note_sum_taken(&self, elements: usize) {
        *self.sum_taken.lock() = Some(elements).filter(|_| self.created.is_some());
    }

    /// Fails if the program is about to sum again what `to_local()` has summed, as if that had given it terms. Equal terms on all
    /// members show that. With `is_any_size`, they may have fewer elements than that sum. The call is not traced.
    pub(crate) fn check_not_summed_twice(&self, op: &'static str, terms: &Tensor, is_any_size: bool) -> Result<()> {
        let may_be_the_sum =
            |elements: &mut usize| terms.numel() >= if is_any_size { 2.min(*elements) } else { *elements };
        if !terms.f_is_floating_point()? || self.sum_taken.lock().take_if(may_be_the_sum).is_none() {
            return Ok(());
        }
        let own = ffi::eagerly(|| terms.f_detach()?.f_to_device(Device::Cpu))?;
        let is_zero = ffi::eagerly(|| own.f_any()?.f_int64_value(&[]))? == 0;
        let checksums = self.exchange(checksum(&own))?;
        if is_zero || checksums.iter().any(|it| *it != checksums[0]) {
            return Ok(());
        }
        let reason = format!(
            "it would add up equal values along {:?}, where to_local() has already reduced a Partial",
            self.axis
        );
        Err(Error::refused(
            op,
            reason,
            "Leave out this sum, or call redistribute() with Partial before to_local() to get the terms",
        ))
    }

    /// Compares the members' inputs now. The call is not traced.
    pub(crate) fn compare_inputs(&self, op: &'static str) -> Result<()> {
        if self.created.is_none() {
            return Ok(());
        }
        let label = &Label::unchecked(op);
        let call = self.call(label, Barrier, None, Detail::None);
        self.compared(&call, Device::Cpu, || self.cpu.barrier(&call))
    }

    /// Fails on every member, naming `what`, unless all hold the same shape, dtype and bits. Floats on a GPU need only
    /// be close. The call is not traced, and the job may go on after its error.
    pub(crate) fn check_equal(&self, op: &'static str, t: &Tensor, what: &str) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let label = &Label::unchecked(op);
        let call = self.call(label, AllGather, None, Detail::Vote(what));
        let first_different = |digest: u64| {
            let digests = self.gather_numbers(&call, &[digest as i64])?;
            Ok::<_, Error>(digests.iter().position(|&digest| digest != digests[0]))
        };
        let metadata = (t.size(), t.f_kind()?, t.device().is_cuda());
        let is_nondeterministic = t.device().is_cuda() && !is_exact(t)?;
        let mut other = first_different(hash((&metadata, bytes(t)?)))?;
        if other.is_some() && first_different(hash(&metadata))?.is_none() && is_nondeterministic {
            let own = dense(t, t.f_kind()?, Device::Cpu)?;
            let first = own.copy();
            ffi::eagerly(|| self.cpu.broadcast(&call, &first, 0))?;
            other = first_different((self.index == 0 || is_near(&own, &first)?).into())?;
        }
        let Some(other) = other else { return Ok(()) };
        let cause =
            format!("holds other values than rank {} in {what}, which must be equal on all ranks", self.members[0]);
        Err(Error::Rank { rank: self.members[other], cause })
    }

    /// Ends the job unless all members have these fingerprints for these variables. `action` follows a rank's number in
    /// the error. The call is not traced.
    pub(crate) fn compare_variables(&self, action: &str, variables: BTreeMap<String, Fingerprint>) -> Result<()> {
        if self.size() == 1 || !self.context.inputs.enabled {
            return Ok(());
        }
        let label = &Label::new("", Name::NONE, Report::total(&variables));
        let call = self.call(label, Barrier, None, Detail::None);
        self.catch_up_to(&call.mark)?;
        call.add_to_data(self.context.inputs.gpu_total());
        ffi::eagerly(|| self.cpu.barrier(&call))?;
        if !call.diverged.get() {
            return Ok(());
        }
        self.fail_on_mismatch(self.exchange_reports(action.into(), &call, variables)?)
    }

    /// After `call` has run: the mismatch of the members' fingerprints, if they differ by more than rounding.
    pub(super) fn compare(&self, call: &CollectiveCall) -> Result<Option<PendingMismatch>> {
        if call.diverged.get() {
            return self.exchange_reports(format!("entered {call}"), call, BTreeMap::new());
        }
        if let Some(mut comparison) = self.comparison(None) {
            comparison.cursor = call.mark.end();
        }
        Ok(None)
    }

    /// Ends the job if there is a mismatch.
    pub(super) fn fail_on_mismatch(&self, mismatch: Option<PendingMismatch>) -> Result<()> {
        match mismatch {
            Some(mismatch) => Err(self.context.endpoint.fail(mismatch.error())),
            None => Ok(()),
        }
    }

    /// Finds out how the members differ. All members call this, and all get the same answer.
    #[cold]
    fn exchange_reports(
        &self,
        action: String,
        call: &CollectiveCall,
        variables: BTreeMap<String, Fingerprint>,
    ) -> Result<Option<PendingMismatch>> {
        let GroupContext { rank, inputs, .. } = &self.context;
        let report = |cursor: Option<(u64, &mut Cursor)>| {
            Report::new(*rank, action, call.fingerprint, inputs, &call.mark, cursor).about(variables)
        };
        let mine = report(self.comparison(None).as_deref_mut().map(|it| (self.id, &mut it.cursor)));
        let reports = self.exchange(mine)?;
        let verdict = match self.comparison(None) {
            Some(mut comparison) => comparison.judge_in_step(&reports, inputs),
            None => Comparison::judge_once(&reports, inputs),
        };
        match verdict {
            Verdict::Equal => Ok(None),
            Verdict::Different(error, discrepancy) => {
                Ok(Some(PendingMismatch { reduce: None, discrepancy, blame: error.blame() }))
            }
            Verdict::Fatal(error) => Err(self.context.endpoint.fail(error)),
        }
    }
}
