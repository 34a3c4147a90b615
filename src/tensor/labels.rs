//! Makes the label of a call from its operands.

use std::ops::Range;

use tch::Tensor;

use super::shard::Shard;
use super::sharded::Sharded;
use crate::divergence::{CallHasher, Effect};
use crate::ffi::{Info, autograd};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::Part;
use crate::rules::Algebra;
use crate::trace::{Label, Name};
use crate::{Mesh, Result, World};

/// Takes a call's operands in order.
pub(crate) struct LabelBuilder<'a> {
    op: &'static str,
    /// The operands' name that is nearest to a variable.
    name: Name,
    target: Name,
    hasher: CallHasher<'a>,
}

impl<'a> LabelBuilder<'a> {
    #[inline]
    pub(crate) fn new(world: &'a World, op: &'static str) -> Self {
        Self { op, name: Name::NONE, target: Name::NONE, hasher: CallHasher::new(world.inputs(), op) }
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, shard: &Shard, fingerprint: Fingerprint) {
        self.name = self.name.or_nearer(shard.memory.name());
        self.hasher.note_placement(shard.is_replicated());
        self.hasher.add(fingerprint, shard.memory.history.unshared());
    }

    /// For an operand whose values the call overwrites.
    #[inline(always)]
    pub(crate) fn add_target(&mut self, shard: &Shard) {
        self.target = shard.memory.name();
        self.hasher.note_placement(shard.is_replicated());
    }

    #[inline(always)]
    pub(crate) fn add_plain(&mut self, tensor: &Tensor) {
        self.hasher.add_plain(tensor);
    }

    /// `options` is a hash of the op and of its arguments that are neither tensors nor `numbers`.
    #[inline(always)]
    pub(crate) fn finish(self, algebra: Algebra, options: u64, numbers: &[f64]) -> Result<(Label, Effect)> {
        let name = match algebra {
            Algebra::Cast => self.name,
            Algebra::Same => self.name.copied(),
            _ => self.name.derived(),
        };
        let (fingerprint, unshared, effect) =
            self.hasher.finish(algebra, options, numbers, self.target.or_nearer(self.name))?;
        Ok((Label { unshared, ..Label::new(self.op, name, fingerprint) }, effect))
    }
}

/// The label of a call that does not pass the dispatcher, on these tensors, plain or not, and numbers. `options` is a hash of its
/// other arguments.
pub(crate) fn label_of(
    mesh: &Mesh,
    op: &'static str,
    options: u64,
    tensors: &[&Tensor],
    numbers: &[f64],
) -> Result<Label> {
    let mut builder = LabelBuilder::new(mesh.world(), op);
    for tensor in tensors {
        if let Some(sharded) = Sharded::of(tensor)? {
            sharded.shard.check_readable()?;
            note_local_writes(&sharded.shard, || sharded.geometry.span())?;
            builder.add(&sharded.shard, sharded.fingerprint());
        } else {
            builder.add_plain(tensor);
        }
    }
    Ok(builder.finish(Algebra::Other, hash((op, options)), numbers)?.0)
}

/// Has the ranks compare a replicated tensor if the program has written its local tensor. Call it before a call reads the
/// tensor. `span` is that of [`Shard::fingerprint`].
#[inline]
pub(crate) fn note_local_writes(shard: &Shard, span: impl FnOnce() -> Range<i64>) -> Result<()> {
    if !shard.memory.is_watched() || !shard.is_current() || !shard.memory.take_local_writes() {
        return Ok(());
    }
    const OP: &str = "a write to local values";
    let (mesh, variable) = (&shard.sharding.mesh, hash(shard.memory.name().text()));
    if !shard.is_replicated() {
        // Ranks with other shards need not have written theirs, so the fingerprint stays.
        return expect_replicas(mesh, &shard.sharding.parts, OP, variable, &shard.local());
    }
    let mut builder = LabelBuilder::new(mesh.world(), OP);
    builder.add_target(shard);
    builder.add_plain(&shard.local());
    let (label, _) = builder.finish(Algebra::Other, variable, &[])?;
    shard.memory.history.write(&label, Effect::default(), shard.view, span);
    Ok(())
}

/// Has the ranks compare `local` along each axis that `parts` replicate, when they next communicate there.
pub(super) fn expect_replicas(mesh: &Mesh, parts: &[Part], op: &'static str, key: u64, local: &Tensor) -> Result<()> {
    for axis in (0..parts.len()).filter(|&axis| parts[axis] == Part::Replicate) {
        mesh.group(axis).expect_replicated(op, key, local)?;
    }
    Ok(())
}

/// As [`autograd::attach`], for the result of the call with this label. `backward` first gets its own label, which follows from
/// that one and from the gradient.
pub(crate) fn attach<F>(
    label: &Label,
    output: Tensor,
    inputs: &[&Tensor],
    saved: &[&Tensor],
    backward: F,
) -> Result<Tensor>
where
    F: Fn(&Label, &Tensor, &[Tensor], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + 'static,
{
    let shard = Info::of(&output).and_then(|info| info.payload::<Shard>());
    let (mesh, forward) = (shard.map(|it| it.sharding.mesh.clone()), label.clone());
    autograd::attach(output, inputs, saved, move |grad, saved, needed| {
        let of_grad = match &mesh {
            Some(mesh) => label_of(mesh, "backward", 0, &[grad], &[])?,
            None => Label::unchecked("backward"),
        };
        let name = forward.name.derived().or_nearer(of_grad.name);
        backward(&Label::new(forward.op, name, forward.fingerprint.then(of_grad.fingerprint)), grad, saved, needed)
    })
}
