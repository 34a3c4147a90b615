//! A group's part of the [divergence check](crate::divergence): compares its members' fingerprints and values.

use std::collections::BTreeMap;

use tch::{Device, Tensor};

use super::buffers::{bytes, dense, is_exact, is_near};
use super::call::{CollectiveCall, Detail};
use super::group::Group;
use crate::divergence::{PendingMismatch, Report, Verdict};
use crate::fingerprint::{Fingerprint, hash, mix};
use crate::trace::CollectiveKind::{AllGather, Barrier};
use crate::trace::{Label, Name};
use crate::{Error, Result, ffi};

impl Group {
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
        ffi::eagerly(|| self.cpu.barrier(&call))?;
        if !call.diverged.get() {
            return Ok(());
        }
        self.fail_on_mismatch(self.exchange_reports(self.report(action.into(), call.fingerprint).about(variables))?)
    }

    /// After `call` has run: the mismatch of the members' fingerprints, if they differ by more than rounding.
    pub(super) fn compare(&self, call: &CollectiveCall) -> Result<Option<PendingMismatch>> {
        if !call.diverged.get() {
            return Ok(None);
        }
        self.exchange_reports(self.report(format!("entered {call}"), call.fingerprint))
    }

    /// Ends the job if there is a mismatch.
    pub(super) fn fail_on_mismatch(&self, mismatch: Option<PendingMismatch>) -> Result<()> {
        match mismatch {
            Some(mismatch) => Err(self.context.endpoint.fail(mismatch.error())),
            None => Ok(()),
        }
    }

    fn report(&self, action: String, fingerprint: Fingerprint) -> Report {
        Report::new(self.context.rank, action, fingerprint, &self.context.inputs, &mut self.input_cursor.lock())
    }

    /// Finds out why the members' fingerprints differ. All members call this, and all get the same answer.
    #[cold]
    fn exchange_reports(&self, mine: Report) -> Result<Option<PendingMismatch>> {
        let reports = self.exchange(mine)?;
        // Each member has a weight of its own, so the discrepancies cancel only if they do for every member.
        let discrepancy = |it: &Report| (it.fingerprint - reports[0].fingerprint) * (mix(it.rank as u64, 0) | 1);
        match Report::judge(&reports, &self.context.inputs) {
            Verdict::Equal => Ok(None),
            Verdict::Different(error) => {
                let discrepancy = reports.iter().map(discrepancy).sum();
                Ok(Some(PendingMismatch { reduce: None, discrepancy, blame: error.blame() }))
            }
            Verdict::Fatal(error) => Err(self.context.endpoint.fail(error)),
        }
    }
}
