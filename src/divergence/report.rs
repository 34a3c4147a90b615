//! What ranks tell each other once their fingerprints differ, and what they conclude from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::inputs::{Cursor, InputLog, Keyed, Scalar};
use crate::Error;
use crate::fingerprint::{Fingerprint, Sample, TOLERANCE, hash};

const SAME_ORDER: &str = "All ranks must make the same calls in the same order: loop over variables(&vs) or a BTreeMap, \
                          never over a HashMap";
const SAME_TENSORS: &str = "A plain tensor counts as replicated, so all ranks must make it alike: seed or distribute() what \
                            is random, and give shard_batch one batch on all ranks. Pass rows that a rank loads for \
                            itself to join_batch or from_local";
const SAME_NUMBERS: &str = "A number must be equal on all ranks: combine those that differ with Mesh::all_reduce first";
const SAME_DRAWS: &str = "All ranks must draw for DTensors in the same order and from one seed: loop over variables(&vs), \
                          never over a HashMap, and let no rank draw alone";

/// One rank's side of a comparison.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub rank: usize,
    pub fingerprint: Fingerprint,
    /// What the rank did, worded to follow its number.
    action: String,
    /// The variables that are compared, if any.
    variables: BTreeMap<String, Fingerprint>,
    rounds_differently: bool,
    faults: (u64, String),
    samples: Vec<Keyed<Sample>>,
    numbers: Vec<Keyed<Scalar>>,
}

pub(crate) enum Verdict {
    /// Nothing differs, or floats by rounding only.
    Equal,
    /// The tensors differ. They could still be terms of one sum that the ranks add up in different orders.
    Different(Error),
    /// No later term can cancel the difference.
    Fatal(Error),
}

impl Report {
    /// `cursor` says how much of the log these ranks have compared before, and moves on.
    pub(crate) fn new(
        rank: usize,
        action: String,
        fingerprint: Fingerprint,
        inputs: &InputLog,
        cursor: &mut Cursor,
    ) -> Self {
        let ((samples, numbers), faults) = (inputs.since(cursor), (inputs.faults(), inputs.last_fault()));
        let rounds_differently = inputs.rounds_differently();
        Self { rank, fingerprint, action, variables: BTreeMap::new(), rounds_differently, faults, samples, numbers }
    }

    /// The fingerprint of some variables together.
    pub(crate) fn total(variables: &BTreeMap<String, Fingerprint>) -> Fingerprint {
        variables.iter().map(|(name, fingerprint)| fingerprint.with(hash(name))).sum()
    }

    #[must_use]
    pub(crate) fn about(self, variables: BTreeMap<String, Fingerprint>) -> Self {
        Self { variables, ..self }
    }

    /// Compares each report with the first. Ranks that have the same reports come to the same verdict.
    pub(crate) fn judge(reports: &[Self], inputs: &InputLog) -> Verdict {
        let (first, others) = reports.split_first().expect("a rank has its own report");
        if others.iter().any(|other| other.faults.0 != first.faults.0) {
            let Self { rank, faults: (_, error), .. } = reports.iter().max_by_key(|it| it.faults.0).unwrap_or(first);
            let cause = format!("failed on values that it holds, and the others went on without it: {error}");
            return Verdict::Fatal(Error::Rank { rank: *rank, cause });
        }
        let mut rounding = reports.iter().any(|report| report.rounds_differently);
        let others = others.iter().filter(|other| other.fingerprint != first.fingerprint);
        let findings: Vec<_> = others.map(|other| (other, first.other_data(other, &mut rounding))).collect();
        if rounding {
            inputs.note_rounding();
        }
        let mut verdict = Verdict::Equal;
        for (other, data) in findings {
            let same_calls = other.fingerprint.calls == first.fingerprint.calls;
            let error =
                |why: &str| Error::Rank { rank: other.rank, cause: format!("{}, {why}", first.contrast(other)) };
            let mut last_cause = inputs.last_cause.lock();
            if data.is_some() {
                last_cause.clone_from(&data);
            }
            match data.or(last_cause.clone().filter(|_| !rounding)) {
                // With rounding in play, no fingerprint will show this difference again.
                Some(why) if rounding => return Verdict::Fatal(error(&why)),
                None if rounding && same_calls => {}
                Some(why) if same_calls => verdict = Verdict::Different(error(&why)),
                _ => {
                    verdict =
                        Verdict::Different(error(&format!("because they computed them differently.\n{SAME_ORDER}")))
                }
            }
        }
        verdict
    }

    /// What `other` did beside this rank, worded to follow its number.
    fn contrast(&self, other: &Self) -> String {
        let names = self.variables.keys().chain(other.variables.keys().filter(|it| !self.variables.contains_key(*it)));
        let names: Vec<&String> =
            names.filter(|name| self.variables.get(*name) != other.variables.get(*name)).collect();
        let more = if names.len() > 4 { format!(" and {} more", names.len() - 4) } else { String::new() };
        let (action, rank) = (&other.action, self.rank);
        match &names[..names.len().min(4)] {
            [] if *action == self.action => format!("{action} with other values than rank {rank}"),
            [] => format!("{action}, but rank {rank} {}. Their values differ", self.action),
            names => format!("{action} with other values than rank {rank} in the variables {names:?}{more}"),
        }
    }

    /// The first datum that differs by more than rounding, as a reason and its remedy. Sets `rounding` if one differs
    /// by less.
    fn other_data(&self, other: &Self, rounding: &mut bool) -> Option<String> {
        let samples = unmatched(&self.samples, &other.samples, |it| it.bits, Sample::is_near, rounding);
        let numbers = unmatched(&self.numbers, &other.numbers, |it| it.bits, is_near, rounding);
        let of_samples = samples.map(|(sample @ Sample { op, shape, .. }, _)| match sample.is_draw() {
            true => format!("because they drew different random values.\n{SAME_DRAWS}"),
            false => format!("because they gave {op} different plain tensors of shape {shape:?}.\n{SAME_TENSORS}"),
        });
        of_samples.or(numbers.map(|(ours, theirs)| {
            let [theirs_value, our_value] = [theirs, ours].map(|it| f64::from_bits(it.bits));
            format!("because they gave {} the numbers {theirs_value} and {our_value}.\n{SAME_NUMBERS}", ours.op)
        }))
    }
}

fn is_near(a: &Scalar, b: &Scalar) -> bool {
    let [a, b] = [a, b].map(|it| f64::from_bits(it.bits));
    let counts = a.fract() == 0.0 && b.fract() == 0.0 && a != b;
    a.is_nan() && b.is_nan() || !counts && (a - b).abs() <= TOLERANCE * a.abs().min(b.abs())
}

/// The first of our items that has no match, and one of theirs under the same key that has none either.
///
/// An item that only one rank has proves nothing, since a rank may compute alone.
fn unmatched<'a, T>(
    ours: &'a [Keyed<T>],
    theirs: &'a [Keyed<T>],
    bits: fn(&T) -> u64,
    is_near: fn(&T, &T) -> bool,
    rounding: &mut bool,
) -> Option<(&'a T, &'a T)> {
    let mut spare = BTreeMap::<u64, Vec<&T>>::new();
    for (key, item) in theirs.iter().rev() {
        spare.entry(*key).or_default().push(item);
    }
    let mut take = |(key, item): &Keyed<T>, fits: &dyn Fn(&T, &T) -> bool| {
        let Some(spare) = spare.get_mut(key) else { return false };
        spare.iter().rposition(|other| fits(item, other)).map(|at| spare.remove(at)).is_some()
    };
    let mut left: Vec<&Keyed<T>> = ours.iter().filter(|item| !take(item, &|a, b| bits(a) == bits(b))).collect();
    let inexact = left.len();
    left.retain(|item| !take(item, &is_near));
    *rounding |= left.len() < inexact;
    // Work that a rank did alone has pushed its oldest items out, so one that both ranks use may be spare on one.
    let is_foreign = |key: u64, item: &T, to: &[Keyed<T>]| {
        let matches = |other: &Keyed<T>| other.0 == key && (bits(item) == bits(&other.1) || is_near(item, &other.1));
        !*rounding || !to.iter().any(matches)
    };
    left.into_iter()
        .filter(|(key, item)| spare.contains_key(key) && is_foreign(*key, item, theirs))
        .find_map(|(key, item)| Some((item, *spare[key].iter().rfind(|other| is_foreign(*key, other, ours))?)))
}
