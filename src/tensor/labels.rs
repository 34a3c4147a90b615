//! Makes the label of a call from its operands.

use tch::Tensor;

use super::shard::Shard;
use super::sharded::Sharded;
use crate::divergence::{CallHasher, Effect};
use crate::ffi::{Info, autograd};
use crate::fingerprint::{Fingerprint, Sample, hash};
use crate::rules::Algebra;
use crate::trace::{Label, Name};
use crate::{Mesh, Result, World};

/// Takes a call's operands in order.
pub(crate) struct LabelBuilder<'a> {
    op: &'static str,
    /// The operands' name that is nearest to a variable.
    name: Name,
    hasher: CallHasher<'a>,
}

impl<'a> LabelBuilder<'a> {
    #[inline]
    pub(crate) fn new(world: &'a World, op: &'static str) -> Self {
        Self { op, name: Name::NONE, hasher: CallHasher::new(world.inputs(), op) }
    }

    #[inline]
    pub(crate) fn add(&mut self, shard: &Shard, fingerprint: Fingerprint) {
        self.name = self.name.or_nearer(shard.memory.name());
        self.hasher.add(fingerprint);
    }

    /// Returns the tensor's fingerprint.
    #[inline]
    pub(crate) fn add_plain(&mut self, tensor: &Tensor) -> Fingerprint {
        self.hasher.add_plain(tensor)
    }

    pub(crate) fn add_sample(&mut self, sample: Sample) {
        self.hasher.add_sample(sample);
    }

    /// `options` is a hash of the op and of its arguments that are neither tensors nor `numbers`.
    #[inline]
    pub(crate) fn finish(self, algebra: Algebra, options: u64, numbers: &[f64]) -> (Label, Effect) {
        let name = match algebra {
            Algebra::Cast => self.name,
            Algebra::Same => self.name.copied(),
            _ => self.name.derived(),
        };
        let (fingerprint, effect) = self.hasher.finish(algebra, options, numbers);
        (Label::new(self.op, name, fingerprint), effect)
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
            builder.add(&sharded.shard, sharded.fingerprint());
        } else {
            builder.add_plain(tensor);
        }
    }
    Ok(builder.finish(Algebra::Other, hash((op, options)), numbers).0)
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
