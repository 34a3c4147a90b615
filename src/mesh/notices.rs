//! The part of the divergence check that needs no collective. A rank posts a fingerprint as a notice, and waits for no other rank.
//! Whichever rank posts later under the same topic compares the two.

use std::sync::Arc;

use super::world::World;
use crate::Result;
use crate::comm::Notice;
use crate::divergence::{Replica, Report};
use crate::fingerprint::{Fingerprint, hash};

impl World {
    /// Has the ranks compare this variable when their functions return.
    pub(crate) fn track(&self, variable: Arc<dyn Replica>) {
        self.0.replicas.lock().track(&variable);
    }

    /// Tracks a variable that a backward pass has reached, and now and then compares it with the other ranks'.
    pub(crate) fn compare_in_backward(&self, variable: Arc<dyn Replica>) -> Result<()> {
        self.track(variable.clone());
        let topic = self.0.replicas.lock().topic_if_due(&variable).filter(|_| self.compares());
        let Some((topic, name)) = topic.zip(variable.variable_name()) else { return Ok(()) };
        let variables = [(name.to_owned(), variable.history().fingerprint())].into();
        self.0.links.post_variables(topic, "began a backward pass", variables, self.inputs())
    }

    /// Compares how the variables have changed with the ranks that have returned before this one.
    pub(crate) fn compare_at_return(&self) -> Result<()> {
        let Some(changes) = self.0.replicas.lock().close().filter(|_| self.compares()) else { return Ok(()) };
        // Ranks that made other calls are not compared: one may go on alone after training, and load other weights.
        let topic = hash(("returned", Report::total(&changes).calls));
        self.0.links.post_variables(topic, "returned", changes, self.inputs())
    }

    /// Posts this rank's `n`th notice under `topic`, and returns another rank's `n`th if that has another fingerprint.
    pub(crate) fn conflicting_notice(
        &self,
        topic: u64,
        fingerprint: Fingerprint,
        report: String,
    ) -> Result<Option<Notice>> {
        if !self.compares() {
            return Ok(None);
        }
        let n = *self.0.notices_posted.lock().entry(topic).and_modify(|count| *count += 1).or_insert(0);
        self.0.links.post(hash((topic, n)), fingerprint, report)
    }

    fn compares(&self) -> bool {
        self.inputs().enabled && self.size() > 1
    }
}
