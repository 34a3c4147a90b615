//! What becomes of the other tensors that share a variable's memory when a plan places that variable.
//!
//! A variable whose shards stay where they are keeps its memory, so its aliases go on following it. Any other gets new
//! memory. Its aliases keep the old values, which are right until the variable is written, and are an error from then on.

use std::ffi::CString;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tch::{Device, Kind, Tensor};

use crate::ffi::{self, Geometry, Info, WeakStorage};
use crate::layout::Layout;
use crate::tensor::{Memory, Sharded};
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

/// The memory that a variable is about to leave. This does not keep it alive.
pub(super) struct Vacated {
    storages: Vec<WeakStorage>,
    memory: Option<Arc<Memory>>,
}

impl Vacated {
    pub(super) fn by(tensor: &Tensor) -> Result<Self> {
        let shard = Sharded::of(tensor)?.map(|sharded| sharded.shard);
        let own = Info::of(tensor).filter(Info::is_strided).map(|_| WeakStorage::of(tensor));
        let storages = own.into_iter().chain(shard.as_ref().map(|shard| WeakStorage::of(&shard.local()))).collect();
        Ok(Self { storages, memory: shard.map(|shard| shard.memory) })
    }

    /// Makes the tensors that still hold the memory an error, from the next write to the `variable` of this `name`.
    pub(super) fn guard(self, name: &str, variable: &Memory) {
        let earlier = [self.memory.as_deref().and_then(Memory::take_on_write), variable.take_on_write()];
        if earlier.iter().all(Option::is_none) && !self.storages.iter().any(WeakStorage::is_held) {
            return;
        }
        let why = format!(
            "this tensor shared memory with the variable {name:?} until a plan sharded that, and has missed its updates \
             since; take views of a variable after Plan::apply or in forward, and make variables of copies"
        );
        variable.on_write(Box::new(move || {
            for action in earlier.into_iter().flatten() {
                action();
            }
            let text = CString::new(why.clone()).unwrap_or_default();
            for storage in &self.storages {
                storage.forbid(&text);
            }
            // A rank that holds none of the memory reads no storage, and must fail too.
            if let Some(memory) = self.memory {
                memory.retire(why);
            }
        }));
    }
}
