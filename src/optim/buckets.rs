//! All-reduces many gradients in few collectives, in buckets as DDP does.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tch::{Kind, Tensor};

use crate::ffi::Info;
use crate::fingerprint::Fingerprint;
use crate::tensor::{Buffer, Sharded};
use crate::trace::{Label, Moved, Name};
use crate::{Mesh, Reduce, Result};

/// Gradients are reduced together up to this many bytes; a larger one is reduced in its own memory.
const BUCKET: usize = 4 << 20;

/// The memories of gradients that are `Partial(Sum)` along the same axis.
struct Bucket {
    mesh: Mesh,
    axis: usize,
    kind: Kind,
    bytes: usize,
    members: Vec<(Arc<Buffer>, Tensor)>,
    /// The members' fingerprints, mixed in order, and their names.
    fingerprint: Fingerprint,
    names: Vec<Name>,
}

/// Reduces the gradients that are `Partial(Sum)`. The ranks along such an axis hold equal shapes, so they fill the same
/// buckets.
pub(super) fn reduce<'a>(op: &'static str, gradients: impl Iterator<Item = &'a Tensor>) -> Result<()> {
    let mut buckets = Vec::<Bucket>::new();
    let mut seen = FxHashSet::default();
    for gradient in gradients {
        let Some(sharded) = Sharded::of(gradient)? else { continue };
        let (mesh, layout) = (sharded.mesh(), sharded.layout());
        // A gradient that belongs to another pipeline stage has no data on this rank, and terms in f16 are not added in
        // their own memory.
        if sharded.shard.sharding.is_absent || sharded.shard.has_wide_terms() {
            sharded.reduce(op)?;
            continue;
        }
        let only_sums = layout.partials().all(|(_, reduce)| reduce == Reduce::Sum);
        // Gradients can be views of one memory.
        let buffer = sharded.shard.buffer.as_ref().filter(|buffer| only_sums && seen.insert(Arc::as_ptr(buffer)));
        let Some(buffer) = buffer else { continue };
        for (axis, _) in layout.partials() {
            sharded.shard.update(op)?;
            let memory = buffer.base();
            let order = Info::of(&memory).map(|info| info.geometry().order()).unwrap_or_default();
            let (memory, kind) = (memory.f_permute(&order[..])?, memory.f_kind()?);
            let bytes = memory.numel() * kind.elt_size_in_bytes();
            let fits = |it: &Bucket| (&it.mesh, it.axis, it.kind) == (mesh, axis, kind) && it.bytes + bytes <= BUCKET;
            let index = buckets.iter().position(fits).unwrap_or_else(|| {
                buckets.push(Bucket {
                    mesh: mesh.clone(),
                    axis,
                    kind,
                    bytes: 0,
                    members: Vec::new(),
                    fingerprint: Fingerprint::NONE,
                    names: Vec::new(),
                });
                buckets.len() - 1
            });
            let label = sharded.shard.memory_label(op);
            let bucket = &mut buckets[index];
            bucket.bytes += bytes;
            bucket.fingerprint = bucket.fingerprint.then(label.fingerprint);
            bucket.members.push((buffer.clone(), memory));
            bucket.names.push(label.name);
        }
    }
    // The shards' sizes, and so the buckets, differ between the groups along an axis. So all ranks finish one axis
    // before they start the next.
    buckets.sort_by_key(|bucket| (bucket.mesh.id(), bucket.axis));
    for bucket in buckets {
        bucket.reduce(op)?;
    }
    Ok(())
}

impl Bucket {
    fn reduce(self, op: &'static str) -> Result<()> {
        let label = Label::new(op, self.names[0], self.fingerprint);
        let label = self.mesh.world().recorder().describing(&label, || Moved::several(self.names.iter().copied()));
        let memories = Vec::from_iter(self.members.iter().map(|(_, memory)| memory.shallow_clone()));
        self.mesh.group(self.axis).sum_coalesced(&label, &memories)?;
        for (buffer, _) in &self.members {
            buffer.mark_reduced(self.axis);
        }
        Ok(())
    }
}
