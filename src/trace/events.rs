//! The events that a trace holds.

use std::fmt;
use std::time::Duration;

/// One exchange among the ranks of a mesh axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Collective {
    /// Which collective it was.
    pub kind: CollectiveKind,
    /// The op or method that needed it, such as `relu` or `redistribute`. Empty for a collective that the program calls
    /// itself, such as a barrier.
    pub op: String,
    /// The mesh axis; `"world"` for all ranks.
    pub axis: String,
    /// The variable that moved, such as `up.weight`, or `up.weight.grad` for its gradient. `None` for any other tensor.
    /// Variables that move together are listed with commas.
    pub variable: Option<String>,
    /// The tensor's layouts before and after, as [`describe`](crate::DTensor::describe) words them. `None` where no one
    /// DTensor changes its layout, as when a kernel exchanges statistics.
    pub layouts: Option<(String, String)>,
    /// The size of this rank's input or output, whichever is larger.
    pub bytes: usize,
    /// Whether it was part of a backward pass.
    pub backward: bool,
    /// When it began, counted from the start of the trace.
    pub start: Duration,
    /// How long it took, including the wait for slower ranks. For a collective that overlaps computation, the time
    /// until its result was taken.
    pub time: Duration,
    /// How much of `time` the rank was blocked and did not compute. That is all of it, unless the collective overlaps
    /// computation.
    pub waited: Duration,
    /// For a collective that overlaps computation, the part of `waited` that was spent waiting for its end.
    pub(super) last_wait: Option<Duration>,
}

/// An op that had no rule and ran on gathered inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fallback {
    /// The op's name.
    pub op: String,
    /// The size of the collectives that it caused.
    pub bytes: usize,
    /// Whether it was part of a backward pass.
    pub backward: bool,
    /// When it began, counted from the start of the trace.
    pub start: Duration,
    /// How long it took, with its collectives.
    pub time: Duration,
}

/// The ways in which ranks exchange data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollectiveKind {
    /// Every rank gets the reduction of all ranks' values.
    AllReduce,
    /// Every rank gets all ranks' parts.
    AllGather,
    /// Every rank gets its part of the reduction.
    ReduceScatter,
    /// Every rank sends a different part to each rank.
    AllToAll,
    /// Every rank gets one rank's values.
    Broadcast,
    /// Every rank waits for the others.
    Barrier,
    /// This rank sends a tensor to one other rank, and does not wait for the receiver.
    Send,
    /// This rank receives a tensor that one other rank has sent.
    Receive,
}

/// The work of one stage of a pipeline on one micro-batch, in one direction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass {
    pub stage: usize,
    pub micro_batch: usize,
    pub backward: bool,
    pub start: Duration,
    pub time: Duration,
}

impl fmt::Display for CollectiveKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Broadcast => "broadcast",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Receive => "receive",
        })
    }
}
