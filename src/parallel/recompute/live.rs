//! Finds the node of a live tensor, and notices when its memory is written.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tch::Tensor;

use super::node::Node;
use crate::Result;
use crate::ffi::{self, Geometry, Info, WeakStorage};
use crate::tensor::{Memory, Pending, Shard};

/// Tensors are known by their memory and their form, and not by their identity, which autograd and `detach` change.
#[derive(Default)]
pub(super) struct LiveTensors {
    /// By [`Views::identity`].
    memories: FxHashMap<usize, Views>,
    /// How many there were after the last [`sweep`](Self::sweep).
    swept: usize,
}

/// The live views of one memory. The weak references keep its identities from being used again.
struct Views {
    /// For a DTensor it is the local one, which plain tensors from `to_local()` share.
    storage: WeakStorage,
    /// `None` for a plain tensor.
    global: Option<Weak<Memory>>,
    /// By their form and their version. An alias from `data()` counts its versions apart.
    views: FxHashMap<(Form, i64), Entry>,
}

/// What tells views of one memory apart: their geometry, their dtype, and the marks of lazy conjugation and negation.
type Form = (Geometry, i8, [bool; 2]);

struct Entry {
    node: Weak<Node>,
    /// A node with a recipe lives as long as its tensor. A saved one lives only as long as something needs it.
    owned: Option<Arc<Node>>,
    pending: Pending,
}

impl Views {
    fn of(tensor: &Tensor) -> Self {
        let shard = Info::of(tensor).and_then(|info| info.payload::<Shard>());
        let storage = shard.map_or_else(|| WeakStorage::of(tensor), |shard| WeakStorage::of(&shard.local()));
        Self { storage, global: shard.map(|it| Arc::downgrade(&it.memory)), views: FxHashMap::default() }
    }

    fn identity(&self) -> usize {
        self.global.as_ref().map_or(self.storage.identity(), |global| global.as_ptr() as usize)
    }

    fn is_alive(&self) -> bool {
        self.global.as_ref().map_or_else(|| self.storage.is_held(), |global| global.strong_count() > 0)
    }
}

/// `None` unless it is strided.
fn form(tensor: &Tensor) -> Option<(Form, Pending)> {
    let info = Info::of(tensor).filter(Info::is_strided)?;
    let marks = [tensor.f_is_conj().ok()?, tensor.f_is_neg().ok()?];
    Some(((info.geometry(), info.dtype(), marks), info.payload().map_or(Pending::NONE, Shard::pending)))
}

impl LiveTensors {
    /// The node with the values that the tensor has now. If it has been reduced since it was made, the node saves it from now
    /// on, so that no replay repeats the reduction.
    pub(super) fn find(&mut self, tensor: &Tensor) -> Result<Option<Arc<Node>>> {
        let Some((form, pending)) = form(tensor) else { return Ok(None) };
        let memory = self.memories.get_mut(&Views::of(tensor).identity());
        let Some(entry) = memory.and_then(|it| it.views.get_mut(&(form, ffi::version(tensor)))) else {
            return Ok(None);
        };
        let Some(node) = entry.node.upgrade() else { return Ok(None) };
        if std::mem::replace(&mut entry.pending, pending) != pending && node.has_recipe() {
            node.save(tensor)?;
            node.forget_recipe();
            entry.owned = None;
        }
        Ok(Some(node))
    }

    /// Says that the tensor has the values of `node` while its version counter stands at `version`.
    pub(super) fn insert(&mut self, tensor: &Tensor, version: i64, node: &Arc<Node>) {
        let Some((form, pending)) = form(tensor) else { return };
        if self.memories.len() > 2 * self.swept {
            self.sweep();
        }
        let memory = Views::of(tensor);
        let views = &mut self.memories.entry(memory.identity()).or_insert(memory).views;
        // A node that is there already may keep less alive, and has the same values.
        let key = (form, version);
        if views.get(&key).is_none_or(|it| it.node.strong_count() == 0) {
            let (node, owned) = (Arc::downgrade(node), node.has_recipe().then(|| node.clone()));
            views.insert(key, Entry { node, owned, pending });
        }
    }

    /// Forgets the memory of a tensor that is about to be written. The nodes that have saved a view of it get copies.
    pub(super) fn before_write(&mut self, tensor: &Tensor) -> Result<()> {
        let Some(((geometry, ..), _)) = form(tensor) else { return Ok(()) };
        let written = Views::of(tensor);
        let overlaps = |&identity: &usize, memory: &mut Views| {
            identity == written.identity() || memory.storage.identity() == written.storage.identity()
        };
        let views = self.memories.extract_if(overlaps).flat_map(|(_, memory)| memory.views);
        // All entries go first, and with them the nodes that only they needed.
        let nodes: Vec<(Geometry, Weak<Node>)> =
            views.map(|(((geometry, ..), _), entry)| (geometry, entry.node)).collect();
        for (other, node) in nodes {
            let Some(node) = node.upgrade() else { continue };
            node.save_a_copy()?;
            // libtorch's recurrent cells write the chunks of their gates in turn, after autograd has asked for the first.
            if other.shape != geometry.shape || other.offset == geometry.offset {
                node.note_overwritten();
            }
        }
        Ok(())
    }

    /// Forgets how the views of a tensor's memory were made, so that their later readers save them.
    pub(super) fn forget_recipes(&mut self, tensor: &Tensor) {
        if let Some(memory) = form(tensor).and_then(|_| self.memories.get_mut(&Views::of(tensor).identity())) {
            memory.views.retain(|_, entry| entry.owned.is_none());
        }
    }

    /// Makes `node` that of a tensor whose memory has been written unseen.
    pub(super) fn replace(&mut self, tensor: &Tensor, node: &Arc<Node>) {
        if let Some(((form, _), memory)) = form(tensor).zip(self.memories.get_mut(&Views::of(tensor).identity())) {
            memory.views.remove(&(form, ffi::version(tensor)));
        }
        self.insert(tensor, ffi::version(tensor), node);
    }

    /// Call it when the last region has ended.
    pub(super) fn outlive_regions(self) -> Result<()> {
        for memory in self.memories.into_values() {
            for node in memory.views.into_values().filter_map(|entry| entry.owned) {
                node.outlive_regions(memory.global.as_ref().and_then(Weak::upgrade))?;
            }
        }
        Ok(())
    }

    /// Lets go of the nodes of tensors that are gone, and so of what only those kept alive.
    pub(super) fn sweep(&mut self) {
        self.memories.retain(|_, memory| {
            memory.views.retain(|_, entry| {
                entry.owned.take_if(|node| !node.has_recipe());
                entry.node.strong_count() > 0
            });
            memory.is_alive() && !memory.views.is_empty()
        });
        self.swept = self.memories.len();
    }
}
