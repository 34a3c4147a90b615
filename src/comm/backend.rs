//! The interface that a back end implements.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::call::CollectiveCall;
use crate::trace::CollectiveKind;
use crate::{Reduce, Result};

/// One tensor of a coalesced all-gather, or of a coalesced reduce-scatter that sums.
pub(crate) struct CoalescedItem {
    pub input: Tensor,
    /// The elements that each member gives to the all-gather, or gets from the reduce-scatter.
    pub counts: Vec<usize>,
    /// An all-gather's input may be this member's part of it.
    pub output: Tensor,
}

/// Waits for an asynchronous coalesced collective, and fills its items' outputs.
pub(crate) type Completion = Box<dyn FnOnce(&CollectiveCall, &[CoalescedItem]) -> Result<()> + Send>;

/// A one-way connection between two members, on which messages keep their order. Forward and backward passes use
/// separate channels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Channel {
    pub from: usize,
    pub to: usize,
    pub backward: bool,
}

/// What came with a message.
pub(crate) struct Envelope {
    /// The digest of the sender's call.
    pub digest: u64,
    pub report: Vec<u8>,
}

/// Moves data among the members of a group.
///
/// Tensors are contiguous and on the back end's device. Counts are in elements and fit the tensors. A reduction
/// is only asked for in a dtype for which it is defined.
pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> Device;
    /// Whether members that disagree on the counts of an all-to-all are to get an error.
    fn compares_counts(&self) -> bool;
    fn all_reduce(&self, call: &CollectiveCall, t: &Tensor, op: Reduce) -> Result<()>;
    fn all_gather(&self, call: &CollectiveCall, t: &Tensor, counts: &[usize], out: &Tensor) -> Result<()>;
    fn reduce_scatter(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        counts: &[usize],
        op: Reduce,
        out: &Tensor,
    ) -> Result<()>;
    fn all_to_all(
        &self,
        call: &CollectiveCall,
        t: &Tensor,
        send: &[usize],
        receive: &[usize],
        out: &Tensor,
    ) -> Result<()>;
    fn broadcast(&self, call: &CollectiveCall, t: &Tensor, root: usize) -> Result<()>;
    fn barrier(&self, call: &CollectiveCall) -> Result<()>;
    /// Sends `t` with the call's digest and some bytes of `report`. On an [`open`](Self::open) channel this does not wait for the
    /// receiver. `t` may be written once this returns. The call's members are the channel's two ranks. NCCL carries only `t`.
    fn send(&self, call: &CollectiveCall, channel: Channel, report: &[u8], t: &Tensor) -> Result<()>;
    /// Fills `out` with the channel's next message, unless that belongs to another call.
    fn receive(&self, call: &CollectiveCall, channel: Channel, out: &Tensor) -> Result<Envelope>;

    /// Both ranks of a channel call this so that its first `send` need not wait for a connection.
    fn open(&self, _: &CollectiveCall, _: Channel) -> Result<()> {
        Ok(())
    }

    /// All-reduces tensors of one dtype in place, by a sum. The default reduces one after another, which copies
    /// nothing.
    fn sum_coalesced(&self, call: &CollectiveCall, tensors: &[Tensor]) -> Result<()> {
        tensors.iter().try_for_each(|t| self.all_reduce(call, t, Reduce::Sum))
    }

    /// True if [`start`](Self::start) is asynchronous, so that its collective overlaps computation.
    fn overlaps(&self) -> bool {
        false
    }

    /// Starts a coalesced all-gather or reduce-scatter. The inputs may be written once this returns. The items of a
    /// reduce-scatter have one dtype. Returns `None` if the collective has already finished.
    fn start(self: Arc<Self>, call: &CollectiveCall, items: &[CoalescedItem]) -> Result<Option<Completion>> {
        for CoalescedItem { input, counts, output } in items {
            match call.kind {
                CollectiveKind::AllGather => self.all_gather(call, input, counts, output)?,
                _ => self.reduce_scatter(call, input, counts, Reduce::Sum, output)?,
            }
        }
        Ok(None)
    }
}

/// A fingerprint that a rank publishes under a topic. Ranks that reach the same topic later compare theirs with it, so
/// no rank waits.
#[derive(Serialize, Deserialize)]
pub(crate) struct PostedFingerprint {
    pub rank: usize,
    /// As those of a [`CollectiveCall`].
    pub words: [u64; 2],
    /// The rank's report as JSON, or empty if the rank's next post has overwritten it.
    pub report: String,
}

/// Supplies the back end of a group that shared memory does not serve.
pub(crate) trait Connector: Send + Sync {
    /// The back end for tensors on `device` among these ranks, which include this rank. Making it must not communicate.
    fn backend(&self, members: &[usize], device: Device) -> Arc<dyn Backend>;
    /// Posts a fingerprint for all ranks of the job. Returns the first post under `topic`, if another rank made it.
    fn post(&self, topic: u64, posted: PostedFingerprint) -> Result<Option<PostedFingerprint>>;
}
