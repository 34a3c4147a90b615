//! The slots that are filled together, and the replay that fills them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::node::{Call, Node, Reader};
use crate::Result;
use crate::ffi::Value;

#[derive(Default)]
pub(super) struct Region {
    slots: Mutex<Vec<Weak<Slot>>>,
    /// By its node, each input that the enclosing region makes. The enclosing region treats this one as a reader in backward.
    inputs: Mutex<FxHashMap<usize, Arc<Slot>>>,
}

/// Stands for a tensor that backward will read.
pub(super) struct Slot {
    pub node: Arc<Node>,
    region: Arc<Region>,
    /// From the replay until it is read.
    value: Mutex<Option<Value>>,
}

impl Region {
    pub(super) fn slot(self: &Arc<Self>, node: Arc<Node>) -> Arc<Slot> {
        let slot = Arc::new(Slot { node, region: self.clone(), value: Mutex::default() });
        self.slots.lock().push(Arc::downgrade(&slot));
        slot
    }

    pub(super) fn take_input_from(&self, outer: &Arc<Self>, node: &Arc<Node>) {
        self.inputs.lock().entry(node.identity()).or_insert_with(|| outer.slot(node.clone()));
    }

    /// The values of these nodes. Every other value is dropped after the last call that reads it.
    fn replay(&self, wanted: &[Arc<Node>]) -> Result<Vec<Value>> {
        let (mut values, mut readers) = (FxHashMap::default(), FxHashMap::<usize, usize>::default());
        // In their order, the calls to make, each with the nodes of the results that are needed.
        let mut calls = BTreeMap::<u64, (Arc<Call>, Vec<(usize, usize)>)>::new();
        let mut unvisited = wanted.to_vec();
        while let Some(node) = unvisited.pop() {
            let identity = node.identity();
            if *readers.entry(identity).and_modify(|count| *count += 1).or_insert(1) > 1 {
                continue;
            }
            let input = self.inputs.lock().get(&identity).cloned();
            match (node.read_saved(Reader::Replay)?, input) {
                (Some(value), _) => drop(values.insert(identity, value)),
                (None, Some(slot)) => drop(values.insert(identity, slot.read()?)),
                (None, None) => {
                    let (call, result) = node.recipe().expect("a node that is not saved has a recipe");
                    let (_, results) = calls.entry(node.made_at).or_insert_with(|| {
                        unvisited.extend(call.recorded.inputs.iter().map(|input| input.node.clone()));
                        (call, Vec::new())
                    });
                    results.push((result, identity));
                }
            }
        }
        for (call, needed) in calls.values() {
            let inputs = || call.recorded.inputs.iter().map(|input| input.node.identity());
            let results = call.replay(|node| values[&node.identity()].clone())?;
            values.extend(needed.iter().map(|&(result, identity)| (identity, results[result].clone())));
            for identity in inputs() {
                if *readers.entry(identity).and_modify(|count| *count -= 1).or_default() == 0 {
                    values.remove(&identity);
                }
            }
        }
        Ok(wanted.iter().map(|node| values[&node.identity()].clone()).collect())
    }

    /// Fills the empty slots of plain tensors, or else those of DTensors.
    ///
    /// Ranks may differ in the plain tensors that they save, and only a replay of DTensors can gather a weight. So a replay
    /// of plain tensors must not start one of DTensors.
    fn fill(&self, is_plain: bool) -> Result<()> {
        let is_wanted = |slot: &Arc<Slot>| {
            let Slot { node, value, .. } = &**slot;
            node.is_plain == is_plain && !node.is_saved() && !node.is_remade_later() && value.lock().is_none()
        };
        let slots: Vec<Arc<Slot>> = self.slots.lock().iter().filter_map(Weak::upgrade).filter(is_wanted).collect();
        let values = self.replay(&Vec::from_iter(slots.iter().map(|slot| slot.node.clone())))?;
        for (slot, value) in slots.iter().zip(values) {
            *slot.value.lock() = Some(value);
        }
        Ok(())
    }
}

impl Slot {
    /// The slot keeps nothing for a second backward pass, which replays again.
    pub(super) fn read(&self) -> Result<Value> {
        if let Some(value) = self.node.read_saved(Reader::Backward)? {
            return Ok(value);
        }
        if !self.node.is_remade_later() && self.value.lock().is_none() {
            self.region.fill(self.node.is_plain)?;
        }
        let filled = self.value.lock().take();
        match filled {
            Some(value) => Ok(value),
            None => Ok(self.region.replay(std::slice::from_ref(&self.node))?.swap_remove(0)),
        }
    }
}
