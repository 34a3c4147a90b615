//! Gives gradients other layouts in place, so that a program's handles of them follow.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;
use tch::Tensor;

use super::coalesced::{Redistribution, redistribute_all};
use super::convert::required;
use super::memory::{Memory, OldAliases};
use super::sharded::Sharded;
use crate::Result;
use crate::ffi::Exclusive;

/// Turns each gradient that comes with a redistribution into the result of that, in few collectives. The others stay.
///
/// Each old allocation is freed as soon as its bucket is done. Call it outside any op.
pub(crate) fn redistribute_gradients(gradients: Vec<(&Tensor, Option<Redistribution>)>) -> Result<()> {
    let exclusive = Exclusive::gradients(&Vec::from_iter(gradients.iter().map(|(gradient, _)| *gradient)));
    let (mut moves, mut moved, mut staying) = (Vec::new(), Vec::new(), FxHashSet::default());
    for (gradient, redistribution) in gradients {
        let Some(old) = Sharded::of(gradient)? else { continue };
        match redistribution {
            Some(redistribution) => {
                moves.push(redistribution);
                moved.push((gradient, OldGradient::of(&old.shard.memory)));
            }
            None => drop(staying.insert(Arc::as_ptr(&old.shard.memory))),
        }
    }
    for (gradient, _) in &moved {
        exclusive.adopt(gradient, &Tensor::f_empty([0], (gradient.f_kind()?, gradient.device()))?)?;
    }
    redistribute_all(&mut moves)?;
    for (done, (gradient, old)) in moves.into_iter().zip(moved) {
        exclusive.adopt(gradient, &done.into_tensor()?)?;
        // Gradients can be views of one memory, and one that stays must remain usable.
        if !staying.contains(&old.memory.as_ptr()) {
            old.guard(gradient)?;
        }
    }
    Ok(())
}

/// The memory that a gradient has left. The program may still have views of it.
pub(crate) struct OldGradient {
    memory: Weak<Memory>,
    writes: u64,
    /// The views of the memories that the gradient had left before.
    earlier: Vec<Arc<dyn OldAliases>>,
}

const REMEDY: &str = "call grad() again, or take a copy()";

impl OldGradient {
    pub(crate) fn of(memory: &Arc<Memory>) -> Self {
        Self { memory: Arc::downgrade(memory), writes: memory.writes(), earlier: memory.old_aliases() }
    }

    /// Makes it an error to read the old views or the `new` gradient once the other side has been written.
    pub(crate) fn guard(mut self, new: &Tensor) -> Result<()> {
        let new = required(new, "grad")?;
        for aliases in self.earlier.drain(..) {
            new.shard.memory.add_old_aliases(aliases);
        }
        if self.memory.strong_count() > 0 {
            new.shard.memory.add_old_aliases(Arc::new(self));
        }
        Ok(())
    }
}

impl OldAliases for OldGradient {
    fn check(&self) -> Result<bool, String> {
        match self.memory.upgrade() {
            Some(memory) if memory.writes() != self.writes => {
                Err(format!("a view of a gradient was written after the gradient had changed its layout; {REMEDY}"))
            }
            memory => Ok(memory.is_some()),
        }
    }

    fn retire(&self) {
        if let Some(memory) = self.memory.upgrade() {
            memory
                .retire(format!("this view of a gradient has missed its writes since it changed its layout; {REMEDY}"));
        }
    }
}
