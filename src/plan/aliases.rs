//! What becomes of the other tensors that share a variable's memory when a plan places that variable.
//!
//! A variable whose shards stay where they are keeps its memory, so its aliases go on following it. Any other gets new
//! memory. Its aliases keep the old values, which are right until either side is written. From then on, reading the other side is
//! an error.

use std::ffi::CString;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tch::{Device, Kind, Tensor};

use crate::ffi::{self, Geometry, Info, Snapshot, WeakStorage};
use crate::layout::Layout;
use crate::tensor::{Memory, OldAliases, Sharded};
use crate::{Error, Result};

/// A variable, and the layout that a plan gives it.
pub(super) struct Placed<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor,
    pub layout: &'a Layout,
}

/// The memory that a plan gives a variable.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    Same,
    New,
    /// The new memory of the earlier variable at this index, which it is tied to.
    SharedWith(usize),
}

/// The memory that each variable is to have. Fails for variables that are tied in a way that their layouts cannot keep.
pub(super) fn destinations(variables: &[Placed], device: Device) -> Result<Vec<Destination>> {
    let mut by_storage = FxHashMap::<usize, Vec<(usize, Geometry)>>::default();
    for (index, Placed { tensor, .. }) in
        variables.iter().enumerate().filter(|(_, it)| ffi::placeholder(it.tensor).is_none())
    {
        if let Some(info) = Info::of(tensor).filter(Info::is_strided) {
            by_storage.entry(WeakStorage::of(tensor).identity()).or_default().push((index, info.geometry()));
        }
    }
    let mut groups: Vec<_> = by_storage.into_values().collect();
    // So that all ranks report the same error.
    groups.sort_by_key(|group| group[0].0);
    let mut destinations = vec![Destination::New; variables.len()];
    for mut group in groups {
        if group.iter().all(|&(index, _)| stays(&variables[index], device)) {
            for (index, _) in group {
                destinations[index] = Destination::Same;
            }
            continue;
        }
        group.sort_by_key(|(_, geometry)| geometry.offset);
        for (at, (index, geometry)) in group.iter().enumerate() {
            let near = group[at + 1..].iter().take_while(|(_, other)| other.offset < geometry.span().end);
            for (other, its_geometry) in near {
                let (a, b) = (&variables[*index], &variables[*other]);
                if geometry == its_geometry && a.layout == b.layout && a.tensor.f_kind()? == b.tensor.f_kind()? {
                    destinations[*other] = Destination::SharedWith(*index);
                } else if overlap(geometry, its_geometry)? {
                    let reason =
                        format!("the variables {:?} and {:?} share memory, which sharding would part", a.name, b.name);
                    let remedy = "Make one variable and take the other from it in forward, or leave both replicated";
                    return Err(Error::refused("Plan", reason, remedy));
                }
            }
        }
    }
    Ok(destinations)
}

/// Whether every rank already holds the elements that the plan gives it.
fn stays(Placed { tensor, layout, .. }: &Placed, device: Device) -> bool {
    match Info::of(tensor).and_then(|info| Sharded::from_info(&info)) {
        Some(now) => now.layout().steps_to(layout).is_empty(),
        None => layout.is_whole() && tensor.device() == device,
    }
}

/// Whether two views of one storage have an element in common.
fn overlap(a: &Geometry, b: &Geometry) -> Result<bool> {
    let marks = Tensor::f_zeros([a.span().end.max(b.span().end)], (Kind::Bool, Device::Cpu))?;
    let view = |it: &Geometry| marks.f_as_strided(&it.shape[..], &it.strides[..], it.offset);
    drop(view(a)?.f_fill_(1)?);
    Ok(view(b)?.f_any()?.f_int64_value(&[])? != 0)
}

const REMEDY: &str = "take views of a variable after Plan::apply or in forward, and make variables of copies";

/// The memory that a variable or its gradient is about to leave.
pub(super) struct Vacated {
    name: String,
    /// The tensor's own storage, and then that of its local tensor.
    storages: Vec<WeakStorage>,
    /// A DTensor's memory, and how often that had been written.
    memory: Option<(Arc<Memory>, u64)>,
    /// Whether plain tensors can write the first storage.
    is_open: bool,
    snapshot: Mutex<Option<Snapshot>>,
}

impl Vacated {
    pub(super) fn by(tensor: &Tensor, name: String) -> Result<Self> {
        let shard = Sharded::of(tensor)?.map(|sharded| sharded.shard);
        let own = Info::of(tensor).filter(Info::is_strided).map(|_| WeakStorage::of(tensor));
        let is_open = own.is_some() && shard.as_ref().is_none_or(|it| it.buffer.is_none()) && !ffi::is_fake_mode();
        let storages = own.into_iter().chain(shard.as_ref().map(|shard| WeakStorage::of(&shard.local()))).collect();
        let memory = shard.map(|shard| (shard.memory.clone(), shard.memory.writes()));
        Ok(Self { name, storages, memory, is_open, snapshot: Mutex::default() })
    }
}

/// Ties each new memory to the tensors that still hold what it has replaced. Call it once all variables have moved, since
/// they may have been each other's aliases.
pub(super) fn guard(moves: Vec<(Vacated, Arc<Memory>)>) -> Result<()> {
    // Two snapshots of one storage would keep each other alive.
    let mut by_storage = FxHashMap::<usize, Arc<Vacated>>::default();
    for (vacated, new) in moves {
        for earlier in vacated.memory.iter().flat_map(|(old, _)| old.old_aliases()) {
            new.add_old_aliases(earlier);
        }
        if !vacated.storages.iter().any(WeakStorage::is_held) {
            continue;
        }
        let storage = vacated.storages[0].identity();
        if let Some(same) = by_storage.get(&storage) {
            new.add_old_aliases(same.clone());
        } else if vacated.is_open {
            *vacated.snapshot.lock() = Snapshot::of(&vacated.storages[0])?;
        }
        let vacated = Arc::new(vacated);
        by_storage.entry(storage).or_insert_with(|| vacated.clone());
        new.add_old_aliases(vacated);
    }
    Ok(())
}

impl OldAliases for Vacated {
    fn check(&self) -> Result<bool, String> {
        let mut snapshot = self.snapshot.lock();
        let is_written = self.memory.as_ref().is_some_and(|(memory, writes)| memory.writes() != *writes);
        // Bytes that a write to another store's variable has made unreadable cannot be written either.
        if is_written || snapshot.as_mut().is_some_and(|it| it.has_changed().unwrap_or(false)) {
            return Err(format!(
                "a tensor that shared memory with {} until a plan sharded that was written afterwards, and the write is \
                 lost; {REMEDY}",
                self.name
            ));
        }
        snapshot.take_if(|it| !it.is_shared());
        Ok(self.storages.iter().any(WeakStorage::is_held))
    }

    fn retire(&self) {
        let why = format!(
            "this tensor shared memory with {} until a plan sharded that, and has missed its updates since; {REMEDY}",
            self.name
        );
        let text = CString::new(why.clone()).unwrap_or_default();
        for storage in &self.storages {
            storage.forbid(&text);
        }
        self.snapshot.lock().take();
        // A rank that holds none of the memory reads no storage, and must fail too.
        if let Some((memory, _)) = &self.memory {
            memory.retire(why);
        }
    }
}
