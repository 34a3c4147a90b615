//! When a group compares its members' calls: in the call, or for NCCL on the [`CheckQueue`](super::check_queue).

use tch::Device;

use super::call::{CollectiveCall, QueuedCall};
use super::group::Group;
use crate::divergence::{Mark, PendingMismatch};
use crate::trace::CollectiveKind::Barrier;
use crate::{Result, ffi};

/// Only a comparison in the call can let a later term cancel a mismatch. After so many equal terms of one op and variable, the
/// program is taken to keep one order, and a mismatch is an error. Two ranks in random order agree that often once in a million.
const TERMS_COMPARED_IN_THE_CALL: u32 = 20;

impl Group {
    /// Runs `f`, which enters `call` on the back end for `device`. Ends the job if the members make different calls, or their
    /// fingerprints differ by more than rounding.
    pub(super) fn compared<T>(
        &self,
        call: &CollectiveCall,
        device: Device,
        f: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if device == Device::Cpu {
            let (value, mismatch) = self.compared_now(call, f)?;
            return self.fail_on_mismatch(mismatch).map(|()| value);
        }
        if self.context.settings.compares_calls() {
            self.check_in_order(call, |group, call| group.fail_on_mismatch(group.compared_now(call, || Ok(()))?.1))?;
        }
        ffi::eagerly(f)
    }

    /// As [`compared`](Self::compared), but returns a mismatch of the fingerprints.
    pub(super) fn compared_term(
        &self,
        call: &CollectiveCall,
        device: Device,
        f: impl FnOnce() -> Result<()>,
    ) -> Result<Option<PendingMismatch>> {
        if device == Device::Cpu {
            return Ok(self.compared_now(call, f)?.1);
        }
        let key = (call.label.op, call.label.name);
        let equal = *self.equal_terms.lock().entry(key).or_insert(Some(0));
        if equal == Some(TERMS_COMPARED_IN_THE_CALL) || !self.context.inputs.enabled {
            return self.compared(call, device, f).map(|()| None);
        }
        let ((), mismatch) = self.compared_now(call, f)?;
        self.equal_terms.lock().insert(key, equal.filter(|_| mismatch.is_none()).map(|count| count + 1));
        Ok(mismatch)
    }

    fn compared_now<T>(
        &self,
        call: &CollectiveCall,
        f: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<PendingMismatch>)> {
        self.catch_up_to(&call.mark)?;
        self.add_new_inputs(call);
        // NCCL carries no comparison, so that takes a barrier on the CPU. Every call of such a group begins with one, since a
        // member cannot know on which device the others' tensors are.
        if self.gpu.is_some() && call.kind != Barrier && self.context.settings.compares_calls() {
            ffi::eagerly(|| self.cpu.barrier(call))?;
        }
        let value = ffi::eagerly(f)?;
        Ok((value, self.compare(call)?))
    }

    /// Runs `check` after all earlier ones, and after the inputs before `mark` have reached the host. With NCCL that is later,
    /// on another thread, and its error ends the job.
    pub(crate) fn in_order(
        &self,
        mark: Mark,
        check: impl FnOnce(&Self, &Mark) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let run = move |group: &Self| {
            group.catch_up_to(&mark)?;
            ffi::eagerly(|| check(group, &mark))
        };
        let Some(checks) = &self.context.checks else { return run(self) };
        let group = self.this.upgrade().expect("a group is in its Arc");
        checks.push(move || run(&group));
        self.context.endpoint.check()
    }

    /// As [`in_order`](Self::in_order), for a check of `call`.
    pub(super) fn check_in_order(
        &self,
        call: &CollectiveCall,
        check: impl FnOnce(&Self, &CollectiveCall) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.context.endpoint.admit(call)?;
        let queued = QueuedCall::of(call);
        self.in_order(call.mark.clone(), move |group, _| check(group, &queued.call()))
    }

    /// Waits until all of this rank's calls so far, in any group, have been compared.
    pub(crate) fn wait_for_checks(&self) -> Result<()> {
        self.context.checks.as_ref().map_or(Ok(()), |checks| checks.wait())
    }

    /// As [`wait_for_checks`](Self::wait_for_checks), and for the inputs before `mark` to reach the host.
    pub(crate) fn catch_up_to(&self, mark: &Mark) -> Result<()> {
        self.wait_for_checks()?;
        self.context.inputs.wait_for(mark, || self.context.endpoint.check())
    }
}
