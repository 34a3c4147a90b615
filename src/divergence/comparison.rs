//! What ranks conclude from their reports.
//!
//! Two fingerprints agree if their `data` is equal. They also agree if their `inputs` are equal, and no inputs with one id have ever
//! differed by more than rounding.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::inputs::InputLog;
use super::log::{Cursor, Entry, Input, Scope, are_near};
use super::recent::Recent;
use super::report::Report;
use crate::Error;
use crate::fingerprint::{Digest, Fingerprint, mix};

const SAME_ORDER: &str = "All ranks must make the same calls in the same order: \
                          loop over variables(&vs) or a BTreeMap, never over a HashMap";
const SAME_TENSORS: &str = "A plain tensor counts as replicated, so all ranks must make it alike: seed or distribute() what \
                            is random, and give shard_batch one batch on all ranks. Pass rows that a rank loads for \
                            itself to join_batch or from_local";
const SAME_REPLICAS: &str = "Along an axis that replicates a DTensor, all ranks must have the same local values: \
                             place values that differ as Shard or Partial, or combine them with Mesh::all_reduce first";
const SAME_NUMBERS: &str = "A number must be equal on all ranks: combine those that differ with Mesh::all_reduce first";
const SAME_DRAWS: &str = "because they drew different random values.\nAll ranks must draw for DTensors in the same order \
                          and from one seed: loop over variables(&vs), never over a HashMap, and let no rank draw alone";
const TOO_MANY: &str = "because their plain tensors or numbers differ, and too many came between two collectives to tell \
                        whether only by rounding.\nAll ranks must make them alike to the last bit, or communicate more often";

/// How many bytes of inputs may wait for their counterparts.
const UNPAIRED_BYTES: usize = 4 << 20;

pub(crate) enum Verdict {
    /// Nothing differs, or floats by rounding only.
    Equal,
    /// The tensors differ by this discrepancy. They could still be terms of one sum that the ranks add up in different orders.
    Different(Error, Fingerprint),
    /// No later term can cancel the difference.
    Fatal(Error),
}

/// What some ranks have learnt from each other's reports. Ranks that see the same reports come to the same verdicts.
#[derive(Default)]
pub(crate) struct Comparison {
    /// How much of its log this rank has reported, or has found to be equal to theirs.
    pub cursor: Cursor,
    /// By id, the inputs that not all ranks have reported. A rank may have used one alone, or the others may come to it later.
    unpaired: Recent<Unpaired<'static>, UNPAIRED_BYTES>,
    /// How inputs last differed by more than rounding. It is no error in itself, since they may have been the ranks' own.
    difference: Option<String>,
    /// Whether some inputs could not be compared.
    has_gap: bool,
}

/// The first input that was reported under an id.
struct Unpaired<'a> {
    input: Input,
    digest: Option<Cow<'a, Digest>>,
    rank: usize,
    /// How many ranks have reported the id.
    count: usize,
}

/// How two inputs with one id relate.
enum Pair {
    Equal,
    Near,
    /// The log has dropped a digest.
    Unknown,
    /// With the reason and its remedy.
    Different(String),
}

impl Pair {
    fn of(entry: &Entry, digest: Option<&Digest>, first: &Unpaired) -> Self {
        let op = &entry.op;
        match (entry.input, first.input, digest.zip(first.digest.as_deref())) {
            (a, b, _) if a == b => Self::Equal,
            (Input::Number(a), Input::Number(b), _) if are_near(a, b) => Self::Near,
            (Input::Number(a), Input::Number(b), _) => {
                let [a, b] = [a, b].map(f64::from_bits);
                Self::Different(format!("because they gave {op} the numbers {a} and {b}.\n{SAME_NUMBERS}"))
            }
            (Input::Sources(a), Input::Sources(b), _) if !a.conflict(b) => Self::Equal,
            (Input::Sources(_), ..) => {
                Self::Different(format!("because they gave {op} values from different DTensors.\n{SAME_ORDER}"))
            }
            (Input::Draw(_), ..) => Self::Different(SAME_DRAWS.into()),
            (_, _, Some((a, b))) if a.is_near(b) => Self::Near,
            (_, _, Some((a, _))) => {
                let remedy = if matches!(entry.scope, Scope::Group(_)) { SAME_REPLICAS } else { SAME_TENSORS };
                Self::Different(format!(
                    "because they gave {op} different plain tensors of shape {:?}.\n{remedy}",
                    a.shape
                ))
            }
            (_, _, None) => Self::Unknown,
        }
    }
}

impl Comparison {
    pub(crate) fn starting_at(cursor: Cursor) -> Self {
        Self { cursor, ..Self::default() }
    }

    /// Judges reports with the inputs since the ranks' last reports.
    pub(crate) fn judge(&mut self, reports: &[Report], log: &InputLog) -> Verdict {
        match self.take_in(reports, log) {
            Ok(()) => self.verdict(reports, log.has_rounded() && !self.has_gap),
            Err(error) => Verdict::Fatal(error),
        }
    }

    /// As [`judge`](Self::judge), for ranks that are at one point of the program. A replica that only some of them have reported is
    /// then one that the others have not written.
    pub(crate) fn judge_in_step(&mut self, reports: &[Report], log: &InputLog) -> Verdict {
        let verdict = self.judge(reports, log);
        if !matches!(verdict, Verdict::Equal) || reports.iter().any(|it| it.inputs.has_gap) {
            return verdict;
        }
        for report in reports {
            let is_replica = |it: &&Entry| matches!((it.scope, it.input), (Scope::Group(_), Input::Tensor(_)));
            if let Some(entry) =
                report.inputs.entries.iter().filter(is_replica).find(|it| self.unpaired.get(it.id).is_some())
            {
                let cause = format!("had {} that another replica did not have.\n{SAME_REPLICAS}", entry.op);
                return Verdict::Fatal(Error::Rank { rank: report.rank, cause });
            }
        }
        verdict
    }

    /// Judges reports with only the latest inputs. That suffices where no rank computes with another's values.
    pub(crate) fn judge_once(reports: &[Report], log: &InputLog) -> Verdict {
        let mut comparison = Self::default();
        match comparison.take_in(reports, log) {
            Ok(()) => comparison.verdict(reports, log.has_rounded()),
            Err(error) => Verdict::Fatal(error),
        }
    }

    /// Pairs the reports' inputs. Fails if a difference is an error whatever the fingerprints say.
    fn take_in(&mut self, reports: &[Report], log: &InputLog) -> Result<(), Error> {
        let Report { rank, faults: (most, error), .. } =
            reports.iter().max_by_key(|it| it.faults.0).expect("a rank has its own report");
        if reports.iter().any(|other| other.faults.0 != *most) {
            let cause = format!("failed on values that it holds, and the others went on without it: {error}");
            return Err(Error::Rank { rank: *rank, cause });
        }
        let (mut by_id, mut difference) = (BTreeMap::new(), None);
        for report @ &Report { rank, .. } in reports {
            self.has_gap |= report.inputs.has_gap;
            if report.has_rounded {
                log.note_rounding();
            }
            for entry in &report.inputs.entries {
                let digest = report.inputs.digest(entry);
                let first = by_id.entry(entry.id).or_insert_with(|| {
                    let new = Unpaired { input: entry.input, digest: digest.map(Cow::Borrowed), rank, count: 0 };
                    self.unpaired.remove(entry.id).unwrap_or(new)
                });
                first.count += 1;
                let fatal = |why: &str| Error::Rank {
                    rank,
                    cause: format!("has other values than rank {}, {why}", first.rank),
                };
                match Pair::of(entry, digest, first) {
                    // A rank that has forgotten a call's serials starts them again.
                    _ if first.rank == rank => {}
                    Pair::Equal => {}
                    Pair::Near => log.note_rounding(),
                    Pair::Unknown if entry.scope == Scope::Fingerprint => self.has_gap = true,
                    Pair::Unknown => return Err(fatal(TOO_MANY)),
                    Pair::Different(why) if entry.scope == Scope::Fingerprint => _ = difference.get_or_insert(why),
                    Pair::Different(why) => return Err(fatal(&why)),
                }
            }
        }
        self.difference = difference.or(self.difference.take());
        for (id, Unpaired { input, digest, rank, count }) in
            by_id.into_iter().filter(|(_, it)| it.count < reports.len())
        {
            let bytes = size_of::<Unpaired>() + digest.as_deref().map_or(0, Digest::bytes);
            let digest = digest.map(|it| Cow::Owned(it.into_owned()));
            self.unpaired.entry(id, || Unpaired { input, digest, rank, count }, |_| bytes);
        }
        Ok(())
    }

    /// Compares each fingerprint with the first.
    fn verdict(&self, reports: &[Report], may_round: bool) -> Verdict {
        let first = &reports[0];
        let may_round = may_round && self.difference.is_none();
        let difference = |other: &Report| {
            let difference = other.fingerprint - first.fingerprint;
            if may_round { difference } else { Fingerprint { inputs: difference.data, ..difference } }
        };
        let Some(other) = reports.iter().rfind(|other| !difference(other).is_negligible()) else {
            return Verdict::Equal;
        };
        let has_same = |part: fn(Fingerprint) -> u64| part(other.fingerprint) == part(first.fingerprint);
        let other_order = || format!("because they computed them differently.\n{SAME_ORDER}");
        let why = match &self.difference {
            _ if !has_same(|it| it.calls) => other_forms(first, other).unwrap_or_else(other_order),
            Some(why) => why.clone(),
            None if has_same(|it| it.inputs) => TOO_MANY.into(),
            None => other_order(),
        };
        let error = Error::Rank { rank: other.rank, cause: format!("{}, {why}", first.contrast(other)) };
        // Each rank has a weight of its own, so the discrepancies cancel only if they do for every rank.
        Verdict::Different(error, reports.iter().map(|it| difference(it) * (mix(it.rank as u64, 0) | 1)).sum())
    }
}

/// The reason and its remedy, if the ranks' first unpaired tensors went into one op in different forms.
fn other_forms(ours: &Report, theirs: &Report) -> Option<String> {
    fn first_unpaired<'a>(report: &'a Report, other: &Report) -> Option<(&'a str, &'a Digest)> {
        let paired: FxHashSet<u64> = other.inputs.entries.iter().map(|it| it.id).collect();
        let mut unpaired = report.inputs.entries.iter().filter(|it| !paired.contains(&it.id));
        unpaired.find_map(|entry| Some((&*entry.op, report.inputs.digest(entry)?)))
    }
    let ((op, a), (other_op, b)) = first_unpaired(theirs, ours).zip(first_unpaired(ours, theirs))?;
    if op != other_op || a.form == b.form {
        return None;
    }
    let what = match a.shape == b.shape {
        true => format!("of shape {:?} with different dtypes or strides", a.shape),
        false => format!("of the shapes {:?} and {:?}", a.shape, b.shape),
    };
    Some(format!("because they gave {op} plain tensors {what}.\n{SAME_TENSORS}"))
}
