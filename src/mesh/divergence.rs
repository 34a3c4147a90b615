//! The part of the divergence check that needs no collective. A rank posts a fingerprint under a topic, and waits for
//! no other rank. Whichever rank posts later under the same topic compares the two.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::world::World;
use crate::Result;
use crate::comm::PostedFingerprint;
use crate::divergence::{Replica, Report};
use crate::fingerprint::hash;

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
        let world = self.clone();
        self.group().in_order(self.inputs().mark(self.group().id), move |_, mark| {
            world.0.communicator.post_variables(topic, "began a backward pass", variables, 0, (world.inputs(), mark))
        })
    }

    /// Compares this rank's changes to the variables with those of the ranks that have already returned.
    pub(crate) fn compare_at_return(&self) -> Result<()> {
        let changes = self.0.replicas.lock().close();
        let mark = self.inputs().mark(self.group().id);
        self.group().catch_up_to(&mark)?;
        let on_gpu = self.inputs().gpu_total();
        let Some(changes) = changes.or((on_gpu != 0).then(BTreeMap::new)).filter(|_| self.compares()) else {
            return Ok(());
        };
        // Ranks that made different calls get different topics and are not compared. One rank may go on alone after
        // training, and load other weights.
        let topic = hash(("returned", Report::total(&changes).calls));
        self.0.communicator.post_variables(topic, "returned", changes, on_gpu, (self.inputs(), &mark))
    }

    /// Makes this rank's `n`th post under `topic`. Returns another rank's `n`th post if its words differ.
    pub(crate) fn post_and_compare(
        &self,
        topic: u64,
        words: [u64; 2],
        report: String,
    ) -> Result<Option<PostedFingerprint>> {
        if !self.compares() {
            return Ok(None);
        }
        self.0.communicator.post(self.next_serial(topic), words, report)
    }

    /// A hash of `key` and of how often this rank has asked with it. It tells apart the results of calls that all ranks make in one
    /// order, on values of their own.
    pub(crate) fn next_serial(&self, key: u64) -> u64 {
        hash((key, *self.0.serials.lock().entry(key).and_modify(|count| *count += 1).or_insert(0)))
    }

    fn compares(&self) -> bool {
        self.inputs().enabled && self.size() > 1
    }
}
