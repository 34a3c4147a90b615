//! What ranks tell each other once they may differ.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::inputs::{InputLog, Mark};
use super::log::{Cursor, Excerpt};
use crate::fingerprint::{Fingerprint, hash};

/// One rank's side of a comparison.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub rank: usize,
    pub fingerprint: Fingerprint,
    /// What the rank did, worded to follow its number.
    action: String,
    /// The variables that are compared, if any.
    variables: BTreeMap<String, Fingerprint>,
    pub(super) has_rounded: bool,
    pub(super) faults: (u64, String),
    pub(super) inputs: Excerpt,
}

impl Report {
    /// With the inputs that the members of a group have not compared before `mark`. `cursor` is that group's id with its place in the
    /// log, which moves on to the mark. Without one, the report has the latest inputs before the mark.
    pub(crate) fn new(
        rank: usize,
        action: String,
        fingerprint: Fingerprint,
        log: &InputLog,
        mark: &Mark,
        cursor: Option<(u64, &mut Cursor)>,
    ) -> Self {
        let inputs = match cursor {
            Some((group, cursor)) => log.between(std::mem::replace(cursor, mark.end()), mark.end(), group),
            None => log.tail(mark.end()),
        };
        let (has_rounded, faults) = (log.has_rounded(), (mark.faults, log.last_fault()));
        Self { rank, fingerprint, action, variables: BTreeMap::new(), has_rounded, faults, inputs }
    }

    /// The fingerprint of some variables together.
    pub(crate) fn total(variables: &BTreeMap<String, Fingerprint>) -> Fingerprint {
        variables.iter().map(|(name, fingerprint)| fingerprint.with(hash(name))).sum()
    }

    #[must_use]
    pub(crate) fn about(self, variables: BTreeMap<String, Fingerprint>) -> Self {
        Self { variables, ..self }
    }

    /// What `other` did beside this rank, worded to follow its number.
    pub(super) fn contrast(&self, other: &Self) -> String {
        let names = self.variables.keys().chain(other.variables.keys().filter(|it| !self.variables.contains_key(*it)));
        let bits = |report: &Self, name: &String| report.variables.get(name).map(|it| it.bits());
        let names: Vec<&String> = names.filter(|name| bits(self, name) != bits(other, name)).collect();
        let more = if names.len() > 4 { format!(" and {} more", names.len() - 4) } else { String::new() };
        let (action, rank) = (&other.action, self.rank);
        match &names[..names.len().min(4)] {
            [] if *action == self.action => format!("{action} with other values than rank {rank}"),
            [] => format!("{action}, but rank {rank} {}. Their values differ", self.action),
            names => format!("{action} with other values than rank {rank} in the variables {names:?}{more}"),
        }
    }
}
