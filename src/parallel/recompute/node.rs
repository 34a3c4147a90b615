//! A tensor's values at one moment, and how to get them back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tch::Tensor;

use crate::ffi::{self, Info, Op, Value, WeakTensor};
use crate::fingerprint::checksum;
use crate::mesh::Stream;
use crate::parallel::fsdp;
use crate::tensor::{Memory, RecordedCall, Shard, Sharded, Stamp, dtype_name, flatten};
use crate::{Error, Result, World};

/// A node has a recipe or a saved tensor. It has both until its region has decided which of them backward will use.
pub(crate) struct Node {
    /// The number of the call that made it, or 0.
    pub(super) made_at: u64,
    pub(super) is_plain: bool,
    /// A call, and an index among its flattened results.
    recipe: Mutex<Option<(Arc<Call>, usize)>>,
    saved: Mutex<Option<SavedTensor>>,
    /// True if the next region can recompute this tensor from its saved inputs. Its slots then need no replay of their own region.
    is_remade_later: AtomicBool,
    writes: Mutex<Writes>,
}

pub(crate) struct Call {
    pub recorded: RecordedCall<Input>,
    /// Where the random stream stood, if the call drew from it.
    pub stream: Option<(World, Stream)>,
    /// Some kernels make what their backward needs only while this is set, as an LSTM's does its workspace.
    pub grad_enabled: bool,
}

pub(crate) struct Input {
    pub node: Arc<Node>,
    pub written: bool,
}

struct SavedTensor {
    /// It is in no graph, and shares the original's version counter.
    tensor: Value,
    version: i64,
    /// These two show the writes that autograd does not count, such as those through `data()`.
    stamp: Option<Stamp>,
    bits: Option<u64>,
}

/// What is known of writes to the tensor of a node with a recipe. A replay lacks them, and one device's backward would not.
#[derive(Default)]
enum Writes {
    #[default]
    None,
    /// Autograd has asked for this plain tensor, which is saved if it outlives its regions.
    Packed(WeakTensor),
    /// The DTensor has outlived its regions. Holding its `Memory` keeps the stamp valid, and none of its values.
    Since {
        stamp: Stamp,
        _memory: Arc<Memory>,
    },
    Overwritten,
}

/// A hash of this rank's elements. `None` where the crate itself may rewrite them, by a reduction or a refill.
fn bits_of(tensor: &Tensor) -> Option<u64> {
    let bits = |plain: &Tensor| (!ffi::is_fake_mode()).then(|| checksum(plain));
    let Some(shard) = Info::of(tensor)?.payload::<Shard>() else { return bits(tensor) };
    let may_be_evicted = shard.expression.is_some() && shard.sharding.fsdp_axes.is_empty();
    if shard.is_current() && shard.pending().is_empty() && !may_be_evicted { bits(&shard.local()) } else { None }
}

/// An alias in no graph that shares the tensor's version counter.
pub(super) fn detached(tensor: &Tensor) -> Result<Tensor> {
    // An alias of an FSDP-sharded variable finds its unit only by its expression.
    let of_fsdp = Sharded::of(tensor)?.filter(|it| fsdp::applies_to(&it.shard));
    let of_fsdp = of_fsdp.map(|it| fsdp::with_expression(it, tensor).into_tensor());
    ffi::alias(of_fsdp.as_ref().unwrap_or(tensor), Some(tensor))
}

/// The error for a tensor that has been written since a region read or made it.
pub(super) fn modified(tensor: &Tensor) -> Error {
    let name = Info::of(tensor).and_then(|info| info.payload::<Shard>()).map(|shard| shard.memory.name());
    let name = name.filter(|name| name.is_variable()).and_then(|name| name.text());
    let what = name.map_or_else(|| format!("{}{:?}", dtype_name(tensor), tensor.size()), str::to_owned);
    let reason =
        format!("{what}, which a recomputed region needs, was modified by an in-place operation before backward");
    Error::refused("recompute", reason, "Write to a copy() of it, or after backward")
}

impl SavedTensor {
    fn of(tensor: &Tensor) -> Result<Self> {
        let (stamp, alias) = (Sharded::of(tensor)?.map(|it| Stamp::of(&it.shard.memory)), detached(tensor)?);
        Ok(Self { version: ffi::version(&alias), stamp, bits: bits_of(&alias), tensor: alias.into() })
    }

    fn is_unchanged(&self, tensor: &Tensor, reader: Reader) -> bool {
        let has_same_bits = || self.bits.is_none_or(|then| bits_of(tensor).is_none_or(|now| now == then));
        ffi::version(tensor) == self.version
            && (reader == Reader::Backward || self.stamp.as_ref().is_none_or(Stamp::is_current) && has_same_bits())
    }
}

/// Who reads a saved tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// Backward is refused exactly what autograd would refuse.
    Backward,
    Replay,
}

impl Node {
    pub(super) fn saved(tensor: &Tensor) -> Result<Arc<Self>> {
        Ok(Self::new(tensor, 0, None, Some(SavedTensor::of(tensor)?)))
    }

    pub(super) fn made(tensor: &Tensor, made_at: u64, call: Arc<Call>, result: usize) -> Arc<Self> {
        Self::new(tensor, made_at, Some((call, result)), None)
    }

    fn new(tensor: &Tensor, made_at: u64, recipe: Option<(Arc<Call>, usize)>, saved: Option<SavedTensor>) -> Arc<Self> {
        let is_plain = Info::of(tensor).is_none_or(|info| !info.is_wrapper());
        let (is_remade_later, writes) = Default::default();
        Arc::new(Self { made_at, is_plain, recipe: recipe.into(), saved: saved.into(), is_remade_later, writes })
    }

    /// Equal for two references to the very same node.
    pub(super) fn identity(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub(super) fn recipe(&self) -> Option<(Arc<Call>, usize)> {
        self.recipe.lock().clone()
    }

    pub(crate) fn has_recipe(&self) -> bool {
        self.recipe.lock().is_some()
    }

    pub(super) fn is_saved(&self) -> bool {
        self.saved.lock().is_some()
    }

    pub(super) fn is_remade_later(&self) -> bool {
        self.is_remade_later.load(Relaxed)
    }

    /// Saves `tensor`, which has this node's values.
    pub(super) fn save(&self, tensor: &Tensor) -> Result<()> {
        *self.saved.lock() = Some(SavedTensor::of(tensor)?);
        Ok(())
    }

    /// Drops the recipe and all that it holds; backward will read the saved tensor.
    pub(super) fn forget_recipe(&self) {
        drop(self.recipe.lock().take());
    }

    /// Drops the saved tensor; backward will recompute it.
    pub(super) fn drop_saved(&self) {
        drop(self.saved.lock().take());
        self.is_remade_later.store(true, Relaxed);
    }

    /// Saves a copy in place of a tensor that is about to be written. A tensor that has already changed stays, and is an error later.
    pub(super) fn save_a_copy(&self) -> Result<()> {
        let Ok(Some(value)) = self.read_saved(Reader::Replay) else { return Ok(()) };
        self.save(&copy_of(&value)?.to_tensor().unwrap_or_default())
    }

    /// The saved tensor, if there is one. It is an error if that has been written since.
    pub(super) fn read_saved(&self, reader: Reader) -> Result<Option<Value>> {
        let saved = self.saved.lock();
        let Some((saved, tensor)) = saved.as_ref().and_then(|it| Some((it, it.tensor.tensor()?))) else {
            return Ok(None);
        };
        if saved.is_unchanged(&tensor, reader) { Ok(Some(saved.tensor.clone())) } else { Err(modified(&tensor)) }
    }

    /// Whether it has saved the elements that `tensor` has now.
    pub(super) fn has_bits_of(&self, tensor: &Tensor) -> bool {
        self.saved.lock().as_ref().is_some_and(|saved| saved.bits == bits_of(tensor))
    }

    /// Notes that autograd has asked for `tensor`, which has this node's values.
    pub(super) fn note_packed(&self, tensor: &Tensor) {
        if self.is_plain {
            *self.writes.lock() = Writes::Packed(WeakTensor::of(tensor));
        }
    }

    pub(super) fn note_overwritten(&self) {
        *self.writes.lock() = Writes::Overwritten;
    }

    /// Call it when no region is left to see the writes to its tensor, which is in `memory` if it is a DTensor.
    pub(super) fn outlive_regions(&self, memory: Option<Arc<Memory>>) -> Result<()> {
        let mut writes = self.writes.lock();
        if let Some(memory) = memory {
            *writes = Writes::Since { stamp: Stamp::of(&memory), _memory: memory };
        } else if let Writes::Packed(tensor) = &*writes
            && let Some(tensor) = tensor.get()
        {
            self.save(&tensor)?;
        }
        Ok(())
    }

    pub(super) fn is_overwritten(&self) -> bool {
        match &*self.writes.lock() {
            Writes::Since { stamp, .. } => !stamp.is_current(),
            other => matches!(other, Writes::Overwritten),
        }
    }
}

fn copy_of(tensor: &Value) -> Result<Value> {
    Ok(Op::call_named("clone", [tensor.clone(), Value::none()])?.swap_remove(0))
}

impl Call {
    /// Its flattened results, with the operands that `value` gives. It writes only to copies of those.
    pub(super) fn replay(&self, value: impl Fn(&Node) -> Value) -> Result<Vec<Value>> {
        let operand = |input: &Input| if input.written { copy_of(&value(&input.node)) } else { Ok(value(&input.node)) };
        let replay = || self.recorded.replay(operand);
        let replay = || if self.grad_enabled { tch::with_grad(replay) } else { tch::no_grad(replay) };
        let results = match &self.stream {
            Some((world, position)) => world.with_stream(*position, replay)?,
            None => replay()?,
        };
        Ok(flatten(&results))
    }
}

impl Drop for Call {
    /// In a loop, since a long chain of calls would overflow the stack.
    fn drop(&mut self) {
        while let Some(input) = self.recorded.inputs.pop() {
            let recipe = Arc::into_inner(input.node).and_then(|node| node.recipe.into_inner());
            if let Some(mut call) = recipe.and_then(|(call, _)| Arc::into_inner(call)) {
                self.recorded.inputs.append(&mut call.recorded.inputs);
            }
        }
    }
}
