//! What a way of moving data has to provide.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::call::CollectiveCall;
use crate::fingerprint::Fingerprint;
use crate::trace::CollectiveKind;
use crate::{Reduce, Result};

/// One of the tensors that move in one all-gather, or in one reduce-scatter that sums.
pub(crate) struct Parcel {
    pub input: Tensor,
    /// The elements that each member gives to the all-gather, or gets from the reduce-scatter.
    pub counts: Vec<usize>,
    pub output: Tensor,
}

/// Waits for parcels that are on their way, and fills their outputs.
pub(crate) type Delivery = Box<dyn FnOnce(&CollectiveCall, &[Parcel]) -> Result<()> + Send>;

/// The way from one member to another, on which messages keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Channel {
    pub from: usize,
    pub to: usize,
    pub backward: bool,
}

/// A way to move data among the members of a group.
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
    /// Does not wait for the receiver on an [`open`](Self::open) channel, and `t` may be written once it returns. The call's
    /// members are the channel's two ranks.
    fn send(&self, call: &CollectiveCall, channel: Channel, label: [u64; 2], t: &Tensor) -> Result<()>;
    /// Fills `out` with the channel's next message. False if that has another label.
    fn receive(&self, call: &CollectiveCall, channel: Channel, label: [u64; 2], out: &Tensor) -> Result<bool>;

    /// Both ranks of a channel call this so that its first `send` need not wait for a connection.
    fn open(&self, _: &CollectiveCall, _: Channel) -> Result<()> {
        Ok(())
    }

    /// Sums tensors of one dtype in place. By default they go one after another, which copies nothing.
    fn sum_each(&self, call: &CollectiveCall, tensors: &[Tensor]) -> Result<()> {
        tensors.iter().try_for_each(|t| self.all_reduce(call, t, Reduce::Sum))
    }

    /// Whether [`start`](Self::start) returns before its parcels have arrived.
    fn overlaps(&self) -> bool {
        false
    }

    /// Sends the parcels of an all-gather or a reduce-scatter, whose inputs may be written once it returns. Those of a
    /// reduce-scatter have one dtype. With `None` they have arrived.
    fn start(self: Arc<Self>, call: &CollectiveCall, parcels: &[Parcel]) -> Result<Option<Delivery>> {
        let send = |Parcel { input, counts, output }: &Parcel| match call.kind {
            CollectiveKind::AllGather => self.all_gather(call, input, counts, output),
            _ => self.reduce_scatter(call, input, counts, Reduce::Sum, output),
        };
        parcels.iter().try_for_each(send).map(|()| None)
    }
}

/// What a rank leaves for others to compare with when they get as far, so that nobody waits.
#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub rank: usize,
    pub fingerprint: Fingerprint,
    /// The rank's account as JSON, or nothing if a later notice has taken its room.
    pub account: String,
}

/// Supplies the back end of a group that shared memory does not serve.
pub(crate) trait Connector: Send + Sync {
    /// The back end for tensors on `device` among these ranks, of which this rank is one. It must not communicate yet.
    fn backend(&self, members: &[usize], device: Device) -> Arc<dyn Backend>;
    /// Posts a notice for all ranks of the job, and returns the first under its topic if that is another rank's.
    fn post(&self, topic: u64, notice: Notice) -> Result<Option<Notice>>;
}
