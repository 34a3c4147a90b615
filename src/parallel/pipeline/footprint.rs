//! The memory that the waiting backward passes may read, and the gradients that they write.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tch::Tensor;

use crate::ffi::{Info, WeakStorage, WeakTensor};
use crate::tensor::{Memory, Shard};

/// A set of memories, by identity. Its weak references keep an identity from being used again, and hold no data.
#[derive(Default)]
pub(super) struct Footprint {
    global: FxHashMap<usize, Weak<Memory>>,
    /// Those of plain tensors and of local ones, which a plain tensor may alias.
    local: FxHashMap<usize, WeakStorage>,
}

/// The global memory of a tensor, if it is a DTensor, and the storage of its elements on this rank.
fn memories(tensor: &Tensor) -> (Option<&Arc<Memory>>, Option<WeakStorage>) {
    let Some(info) = Info::of(tensor).filter(|it| it.is_strided() && !it.is_number()) else { return (None, None) };
    match info.payload::<Shard>() {
        Some(shard) => (Some(&shard.memory), Some(WeakStorage::of(&shard.local()))),
        // It has no memory yet.
        None if info.is_wrapper() => (None, None),
        None => (None, Some(WeakStorage::of(tensor))),
    }
}

impl Footprint {
    pub(super) fn insert(&mut self, tensor: &Tensor) {
        let (global, local) = memories(tensor);
        self.global.extend(global.map(|it| (Arc::as_ptr(it).addr(), Arc::downgrade(it))));
        self.local.extend(local.map(|it| (it.identity(), it)));
    }

    pub(super) fn contains(&self, tensor: &Tensor) -> bool {
        let (global, local) = memories(tensor);
        global.is_some_and(|it| self.global.contains_key(&Arc::as_ptr(it).addr()))
            || local.is_some_and(|it| self.local.contains_key(&it.identity()))
    }
}

#[derive(Default)]
pub(super) struct Footprints {
    /// What each micro-batch has read whose backward pass some stage has put off.
    waiting: VecDeque<Footprint>,
    /// By identity, the leaves that the forward passes have used.
    leaves: FxHashMap<usize, WeakTensor>,
    /// Those of the leaves, as of the last forward pass's end. The program may have held one since before the pipeline.
    gradients: Footprint,
}

impl Footprints {
    pub(super) fn note_leaf(&mut self, identity: usize, leaf: &Tensor) {
        self.leaves.entry(identity).or_insert_with(|| WeakTensor::of(leaf));
    }

    /// No stage is to have more than the last `lead` micro-batches waiting.
    pub(super) fn end_micro_batch(&mut self, reads: Footprint, lead: usize) {
        self.waiting.push_back(reads);
        self.waiting.drain(..self.waiting.len().saturating_sub(lead));
        self.note_gradients();
    }

    pub(super) fn note_gradients(&mut self) {
        self.leaves.retain(|_, leaf| leaf.get().is_some());
        for leaf in self.leaves.values().filter_map(WeakTensor::get) {
            self.gradients.insert(&leaf.grad());
        }
    }

    pub(super) fn has_waiting_passes(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn clear_waiting_passes(&mut self) {
        self.waiting.clear();
    }

    pub(super) fn is_read_by_waiting_pass(&self, tensor: &Tensor) -> bool {
        self.waiting.iter().any(|it| it.contains(tensor))
    }

    pub(super) fn is_gradient(&self, tensor: &Tensor) -> bool {
        self.gradients.contains(tensor)
    }
}
