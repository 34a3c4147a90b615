//! The description of a collective, on which all its members must agree.

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;
use tch::Kind;

use super::waits::STAGES_IN_STEP;
use crate::divergence::Mark;
use crate::fingerprint::Fingerprint;
use crate::trace::{CollectiveKind, Label};
use crate::{Error, Reduce};

/// The label of the crate's own control messages, which no trace shows.
pub(super) const INTERNAL: &Label = &Label::unchecked("");

/// What errors call an empty message that checks where two stages are in the program.
const MARKER: &str = "a marker";

/// A collective as one rank enters it.
pub(crate) struct CollectiveCall<'a> {
    pub kind: CollectiveKind,
    pub axis: &'a str,
    pub members: &'a [usize],
    pub dtype: Option<Kind>,
    pub detail: Detail<'a>,
    pub label: &'a Label,
    /// The label's fingerprint, combined with the rank's count of faults. Unlike the fields above, it may differ
    /// between members without keeping the collective from running.
    pub fingerprint: Fingerprint,
    /// What the members compare: the fingerprint's bits, with a hash of the inputs before `mark` that they have not compared yet.
    pub words: Cell<[u64; 2]>,
    pub mark: Mark,
    /// The back end sets this, on all members, if their words are not all equal.
    pub diverged: Cell<bool>,
}

/// The arguments that must be equal on all members.
#[derive(Clone, Copy, Hash)]
pub(crate) enum Detail<'a> {
    None,
    /// An all-reduce's shape and reduction.
    Reduce(&'a [i64], Reduce),
    /// The shape of a tensor that one rank sends to another.
    Shape(&'a [i64]),
    /// A broadcast's shape and the rank that sends.
    From(&'a [i64], usize),
    /// The number of elements that each member gives to an all-gather.
    Counts(&'a [usize]),
    /// The number of elements that each member gets from a reduce-scatter, and the reduction.
    ReduceCounts(&'a [usize], Reduce),
    /// The number of tensors that move together, and a hash of their dtypes and sizes.
    Coalesced(usize, u64),
    /// The name of the question on which each member gives its answer.
    Vote(&'a str),
    /// The digest and the text of a [`QueuedCall`].
    Queued(u64, &'a str),
}

/// A call that another thread is to compare. It borrows nothing.
pub(super) struct QueuedCall {
    kind: CollectiveKind,
    members: Vec<usize>,
    digest: u64,
    text: String,
    fingerprint: Fingerprint,
    mark: Mark,
}

impl QueuedCall {
    pub fn of(call: &CollectiveCall) -> Self {
        let &CollectiveCall { kind, members, fingerprint, ref mark, .. } = call;
        let (digest, text) = (call.digest(), call.to_string());
        Self { kind, members: members.into(), digest, text, fingerprint, mark: mark.clone() }
    }

    pub fn call(&self) -> CollectiveCall<'_> {
        CollectiveCall {
            kind: self.kind,
            axis: "",
            members: &self.members,
            dtype: None,
            detail: Detail::Queued(self.digest, &self.text),
            label: INTERNAL,
            fingerprint: self.fingerprint,
            words: self.fingerprint.bits().into(),
            mark: self.mark.clone(),
            diverged: false.into(),
        }
    }
}

impl CollectiveCall<'_> {
    /// Has the members compare this hash too.
    pub(super) fn add_to_data(&self, hash: u64) {
        let [calls, data] = self.words.get();
        self.words.set([calls, data.wrapping_add(hash)]);
    }

    /// A hash that is equal on ranks that make the same call. Comparing digests spares the fast path from formatting
    /// it.
    pub fn digest(&self) -> u64 {
        if let Detail::Queued(digest, _) = self.detail {
            return digest;
        }
        let mut hasher = FxHasher::default();
        (self.kind, self.axis, self.members, self.dtype, self.detail).hash(&mut hasher);
        // Hash the variable's name too. Ranks that move different variables then get an error rather than each other's
        // values, even with the divergence check off.
        if self.label.name.is_variable() {
            self.label.name.text().hash(&mut hasher);
        }
        // The two lowest bits say how the order of a loop may have led here: directly, through the graph that it has built, or not
        // at all, as to a barrier.
        let is_of_variable = self.label.name.is_variable() || self.label.name.is_gradient();
        let reached = match self.label.is_backward() {
            _ if self.label.op.is_empty() || matches!(self.detail, Detail::Vote(_)) => 0,
            false => 1,
            true => 2 * u64::from(is_of_variable),
        };
        hasher.finish() << 2 | reached
    }
}

impl fmt::Display for CollectiveCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Detail::Queued(_, text) = self.detail {
            return f.write_str(text);
        }
        write!(f, "{}", self.kind)?;
        if let Detail::Reduce(_, op) | Detail::ReduceCounts(_, op) = self.detail {
            write!(f, "({op:?})")?;
        }
        if let Some(dtype) = self.dtype {
            write!(f, " of {dtype:?}")?;
        }
        match self.detail {
            Detail::None | Detail::Queued(..) => {}
            Detail::Reduce(shape, _) | Detail::Shape(shape) => write!(f, "{shape:?}")?,
            Detail::From(shape, root) => write!(f, "{shape:?} from rank {root}")?,
            Detail::Counts(counts) | Detail::ReduceCounts(counts, _) => write!(f, " in parts of {counts:?}")?,
            Detail::Coalesced(1, _) => {}
            Detail::Coalesced(count, _) => write!(f, " in {count} tensors")?,
            Detail::Vote(point) if self.kind == CollectiveKind::Send => write!(f, " of {MARKER} where it {point}")?,
            Detail::Vote(function) => write!(f, " for {function}")?,
        }
        write!(f, "{}", self.label.name)?;
        let (op, backward) = (self.label.op, self.label.is_backward());
        if !op.is_empty() {
            write!(f, " in {op}{}", if backward { " (backward)" } else { "" })?;
        }
        write!(f, " along {:?}", self.axis)?;
        match self.members {
            [first, second, _, _, _, _, _, .., last] => write!(f, " (ranks [{first}, {second}, .., {last}])"),
            members => write!(f, " (ranks {members:?})"),
        }
    }
}

/// A rank, and the digest and the text of its call.
pub(super) type Entered<'a> = (usize, u64, &'a str);

/// The error for two ranks that entered different calls. Its text is the same whichever rank notices.
pub(super) fn mismatch(a: Entered, b: Entered) -> Error {
    let ((low, _, low_call), (rank, _, call)) = (a.min(b), a.max(b));
    let remedy = if [call, low_call].iter().any(|it| it.contains(MARKER)) { STAGES_IN_STEP } else { remedy(a.1, b.1) };
    Error::Rank { rank, cause: format!("entered {call}, but rank {low} entered {low_call}; {remedy}") }
}

/// For calls with these digests that should have been one.
pub(super) fn remedy(a: u64, b: u64) -> &'static str {
    match a & b & 3 {
        0 => "all ranks must make the same calls, on tensors of the same shapes",
        _ => {
            "all ranks must make the same calls in the same order, on tensors of the same shapes. If a loop makes them, let it run \
             over variables(&vs) or a BTreeMap, never over a HashMap"
        }
    }
}
