//! A rank's log of its inputs: the numbers, random draws and plain tensors that went into its fingerprints.
//!
//! A fingerprint's `data` only says that some bits differ. To find out which, and by how much, ranks pair their inputs by *id*. An id
//! is the call that took the input, and a serial number among that call's inputs. Let both ranks shard the batches `a` and `b`, which
//! differ between them by rounding. These get the serials 0 and 1, and each pair is near. If rank 1 then trains on `b` first, its loss
//! has serial 1 in the fingerprint where rank 0's has 0. If it had sharded `b` first, the pair with serial 0 would not be near.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tch::Tensor;

use super::recent::Recent;
use super::sources::Sources;
use crate::fingerprint::{Digest, TOLERANCE, checksum, mix};

/// How many inputs the log keeps, and how many bytes of digests.
const MOST_ENTRIES: usize = 1 << 15;
const DIGEST_BYTES: usize = 4 << 20;
/// How much of that a report has if its readers keep no cursor.
const TAIL_ENTRIES: usize = 1 << 13;
const TAIL_BYTES: usize = 1 << 19;
/// How many calls' serials are kept, and how many values of each.
const MOST_CALLS: usize = 1 << 14;
const MOST_VALUES: usize = 8;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Input {
    /// The bits of an f64.
    Number(u64),
    /// The key of a random op.
    Draw(u64),
    /// A plain tensor's checksum.
    Tensor(u64),
    Sources(Sources),
}

impl Input {
    fn bits(self) -> u64 {
        match self {
            Self::Number(bits) | Self::Draw(bits) | Self::Tensor(bits) => bits,
            Self::Sources(sources) => sources.bits(),
        }
    }
}

/// Whether two numbers, given by their bits, differ by rounding at most.
pub(super) fn are_near(a: u64, b: u64) -> bool {
    let [a, b] = [a, b].map(f64::from_bits);
    let is_near = (a - b).abs() <= TOLERANCE * a.abs().min(b.abs());
    // Whole numbers are counts, which do not round.
    a == b || a.is_nan() && b.is_nan() || is_near && (a.fract() != 0.0 || b.fract() != 0.0)
}

/// Who must have an input alike.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Scope {
    /// The ranks whose fingerprints it goes into. It may also be a rank's own.
    Fingerprint,
    /// All ranks, though no fingerprint has its values.
    World,
    /// Likewise the members of the group with this id.
    Group(u64),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub id: u64,
    pub op: Cow<'static, str>,
    pub input: Input,
    pub scope: Scope,
}

/// A part of a log, as a report has it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Excerpt {
    pub entries: Vec<Entry>,
    /// By checksum. Old ones may be missing.
    pub digests: BTreeMap<u64, Digest>,
    /// Whether the log has dropped entries that belong in it.
    pub has_gap: bool,
}

impl Excerpt {
    pub fn digest(&self, entry: &Entry) -> Option<&Digest> {
        if let Input::Tensor(checksum) = entry.input { self.digests.get(&checksum) } else { None }
    }
}

/// A place in a log.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    count: usize,
    /// The sum of the hashes of the earlier entries that one group compares.
    pub total: u64,
}

/// A value that is set once a GPU's tensors have reached the host.
pub(super) type Later<T> = Arc<OnceLock<T>>;

/// What waits for a GPU's tensor to reach the host. The log keeps the program's order, which all ranks share.
enum Waiting {
    /// An entry's id, op and scope, and the tensor's checksum.
    Tensor(u64, &'static str, Scope, Later<u64>),
    /// An entry that comes after such a tensor.
    Entry(Entry),
    /// The end of the log as this group sees it.
    End(u64, Later<Cursor>),
}

/// The serials of one call's inputs.
#[derive(Default)]
struct Serials {
    count: u64,
    /// The latest values' bits with their serials, the newest last.
    latest: SmallVec<[(u64, u64); 1]>,
}

/// A call that takes inputs.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub op: &'static str,
    /// Equal on the ranks that make this call.
    pub key: u64,
    /// Whether all its DTensors are replicated, so that a rank could be making it alone.
    pub may_be_alone: bool,
}

#[derive(Default)]
pub(super) struct Log {
    entries: VecDeque<Entry>,
    waiting: VecDeque<Waiting>,
    /// How many entries there have been.
    count: usize,
    /// The sums of the entries' hashes: of those with the scopes `Fingerprint` and `World`, and by group.
    total: u64,
    pub world_total: u64,
    group_totals: FxHashMap<u64, u64>,
    digests: Recent<Digest, DIGEST_BYTES>,
    /// By whether a rank may be alone. What a rank does alone then cannot make it forget other serials than its peers do.
    serials: [Recent<Serials, MOST_CALLS>; 2],
}

impl Log {
    /// A new id, for an input of `site`.
    pub fn next_id(&mut self, site: Site) -> u64 {
        let serials = self.serials(site);
        serials.count += 1;
        mix(site.key, serials.count)
    }

    #[inline]
    fn serials(&mut self, site: Site) -> &mut Serials {
        self.serials[usize::from(site.may_be_alone)].entry(site.key, Serials::default, |_| 1)
    }

    /// Logs an input, unless it repeats one of the call's latest. Returns its id, and the bits that were logged under that.
    ///
    /// So a constant keeps its id, however often a rank uses it alone or in whatever order.
    #[inline]
    pub fn add_once(&mut self, site: Site, input: Input, repeats: impl Fn(u64) -> bool) -> (u64, u64) {
        let Serials { count, latest } = self.serials(site);
        if let Some(index) = latest.iter().rposition(|&(bits, _)| repeats(bits)) {
            let (bits, serial) = latest[index];
            latest[index..].rotate_left(1);
            return (mix(site.key, serial), bits);
        }
        if latest.len() == MOST_VALUES {
            latest.remove(0);
        }
        *count += 1;
        latest.push((input.bits(), *count));
        let id = mix(site.key, *count);
        self.push(Entry { id, op: site.op.into(), input, scope: Scope::Fingerprint });
        (id, input.bits())
    }

    pub fn push(&mut self, entry: Entry) {
        if self.is_waiting() { self.waiting.push_back(Waiting::Entry(entry)) } else { self.append(entry) }
    }

    /// Logs a tensor that is on its way from a GPU.
    pub fn push_later(&mut self, id: u64, op: &'static str, scope: Scope, checksum: Later<u64>) {
        self.waiting.push_back(Waiting::Tensor(id, op, scope, checksum));
    }

    /// What [`end`](Self::end) would be if all that is waiting had arrived.
    pub fn end_later(&mut self, group: u64) -> Later<Cursor> {
        let end = Later::default();
        self.waiting.push_back(Waiting::End(group, Arc::clone(&end)));
        end
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Appends what is waiting, up to the first tensor that has not arrived.
    pub fn append_arrived(&mut self) {
        while let Some(first) = self.waiting.pop_front() {
            match first {
                Waiting::Tensor(id, op, scope, ref checksum) => match checksum.get() {
                    Some(&checksum) => self.append(Entry { id, op: op.into(), input: Input::Tensor(checksum), scope }),
                    None => return self.waiting.push_front(first),
                },
                Waiting::Entry(entry) => self.append(entry),
                Waiting::End(group, end) => _ = end.set(self.end(group)),
            }
        }
    }

    fn append(&mut self, entry: Entry) {
        let total = match entry.scope {
            Scope::Fingerprint => &mut self.total,
            Scope::World => &mut self.world_total,
            Scope::Group(group) => self.group_totals.entry(group).or_default(),
        };
        *total = total.wrapping_add(mix(entry.id, entry.input.bits()));
        if self.entries.len() == MOST_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back(entry);
        self.count += 1;
    }

    /// Reads a tensor that is on the host, and returns its checksum.
    pub fn read(&mut self, tensor: &Tensor) -> u64 {
        let checksum = checksum(tensor);
        self.digests.entry(checksum, || Digest::of(tensor), Digest::bytes);
        checksum
    }

    pub fn end(&self, group: u64) -> Cursor {
        let of_group = self.group_totals.get(&group).copied().unwrap_or(0);
        Cursor { count: self.count, total: self.total.wrapping_add(self.world_total).wrapping_add(of_group) }
    }

    /// What `group` has to compare between two places.
    pub fn between(&self, from: Cursor, to: Cursor, group: u64) -> Excerpt {
        self.excerpt(from.count.min(to.count)..to.count, Some(group), usize::MAX)
    }

    /// The latest entries before `end`.
    pub fn tail(&self, end: Cursor) -> Excerpt {
        self.excerpt(end.count.saturating_sub(TAIL_ENTRIES)..end.count, None, TAIL_BYTES)
    }

    /// Of the entries with these numbers, those that `group` compares, with the newest digests up to so many `bytes`.
    fn excerpt(&self, numbers: Range<usize>, group: Option<u64>, mut bytes: usize) -> Excerpt {
        let dropped = self.count - self.entries.len();
        let kept = self.entries.range(numbers.start.saturating_sub(dropped)..numbers.end.saturating_sub(dropped));
        let entries = kept.filter(|entry| !matches!(entry.scope, Scope::Group(other) if Some(other) != group));
        let mut excerpt = Excerpt { entries: entries.cloned().collect(), ..Excerpt::default() };
        excerpt.has_gap = numbers.start < dropped;
        for entry in excerpt.entries.iter().rev() {
            if let Input::Tensor(checksum) = entry.input
                && !excerpt.digests.contains_key(&checksum)
                && let Some(digest) = self.digests.get(checksum).filter(|it| it.bytes() <= bytes)
            {
                excerpt.digests.insert(checksum, digest.clone());
                bytes -= digest.bytes();
            }
        }
        excerpt
    }
}
