//! The methods of a mesh that shard batches and run local code.

use tch::Tensor;

use super::dtensor::{from_local, own_part, require_plain};
use crate::ffi::autograd::{advance_version, grad_enabled, leaf_of, reaches_untagged_leaf};
use crate::layout::Part;
use crate::parallel::pipeline::{self, Access};
use crate::parallel::recompute;
use crate::tensor::local::{check_terms_are_meant, differentiate_all_reduce};
use crate::tensor::{Sharded, convert, label_of, layout_for};
use crate::trace::Label;
use crate::{Error, Mesh, Placement, Reduce, Result, dispatch, ffi};

impl Mesh {
    /// [`shard`](Self::shard) along dim 0, as data parallelism does with a batch.
    pub fn shard_batch(&self, batch: &Tensor, axis: &str) -> Result<Tensor> {
        self.shard_as("shard_batch", batch, axis, 0)
    }

    /// A tensor that every rank holds in full, as a DTensor whose `dim` is sharded over `axis`. Nothing is sent.
    ///
    /// A DTensor keeps its placements on the other axes. Sharding tokens along their sequence is context parallelism:
    ///
    /// ```
    /// use tch::{Tensor, kind::INT64_CPU};
    /// use tch_dtensor::DTensor;
    ///
    /// tch_dtensor::simulate(4, |world| {
    ///     let mesh = world.mesh(&[("dp", 2), ("cp", 2)])?;
    ///     let tokens = mesh.shard(&mesh.shard_batch(&Tensor::ones([4, 101], INT64_CPU), "dp")?, "cp", 1)?;
    ///     assert_eq!(tokens.describe(), "i64[4@dp, 101@cp]");
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn shard(&self, tensor: &Tensor, axis: &str, dim: i64) -> Result<Tensor> {
        self.shard_as("shard", tensor, axis, dim)
    }

    fn shard_as(&self, op: &'static str, tensor: &Tensor, axis: &str, dim: i64) -> Result<Tensor> {
        dispatch::install()?;
        let axis = self.axis(axis)?;
        let source = Sharded::on(tensor, self, op)?.layout();
        let mut placements = source.placements();
        placements[axis] = Placement::Shard(dim);
        let target = layout_for(op, &source.shape, self, &placements)?;
        convert::redistribute_as(op, tensor, self, &target)
    }

    /// The batch that consists of each rank's own `rows`, as a DTensor whose dim 0 is sharded over `axis`.
    ///
    /// Ranks may have different numbers of rows, and different lengths: every other dim is filled up at its end with
    /// `padding`, to the longest of any rank. Along the mesh's other axes, ranks must pass the same rows.
    ///
    /// ```
    /// use tch::{Tensor, kind::INT64_CPU};
    ///
    /// tch_dtensor::simulate(2, |world| {
    ///     let tokens = Tensor::ones([2, [20, 27][world.rank()]], INT64_CPU);
    ///     let batch = world.mesh(&[("dp", 2)])?.join_batch(&tokens, "dp", 0.0)?;
    ///     assert_eq!((batch.size(), i64::try_from(batch.sum(None))?), (vec![4, 27], 2 * 20 + 2 * 27));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn join_batch(&self, rows: &Tensor, axis: &str, padding: f64) -> Result<Tensor> {
        require_plain("join_batch", rows)?;
        ffi::eagerly(|| convert::join_batch(rows, self, self.axis(axis)?, padding))
    }

    /// Combines a plain tensor with those of the other ranks along an axis, in place.
    ///
    /// Every rank gets the same bits. Use it for values that differ by rank, such as a count of tokens. As after any
    /// write, it is an error if backward needs the earlier values. A sum of local results is differentiable once.
    pub fn all_reduce(&self, tensor: &Tensor, axis: &str, op: Reduce) -> Result<()> {
        if ffi::Info::of(tensor).is_none_or(|info| info.is_wrapper()) {
            return Err(Error::invalid("all_reduce", "it takes a plain tensor; for a DTensor call redistribute()"));
        }
        pipeline::before_call(&[(tensor, Access::Write)])?;
        recompute::before_raw_write(tensor)?;
        let axis = self.axis(axis)?;
        let group = self.group(axis);
        if group.size() == 1 {
            return Ok(());
        }
        if op == Reduce::Sum {
            group.check_not_summed_twice("all_reduce", tensor, false)?;
        }
        self.world().inputs().add_sources("all_reduce", [group.id].into_iter());
        group.all_reduce(&Label::unchecked(""), tensor, op)?;
        if grad_enabled() && tensor.requires_grad() && leaf_of(tensor).is_none() {
            return ffi::eagerly(|| differentiate_all_reduce(tensor, self, axis, op));
        }
        advance_version(tensor)
    }

    /// Runs `f` on this rank's parts of `inputs`, and takes what it returns as this rank's part of a DTensor.
    ///
    /// Each input is first laid out as its placements say; a plain one counts as replicated. `f` sees plain tensors,
    /// and autograd follows it. Along an axis on which `output` is not replicated, the gradients of replicated inputs
    /// are summed. It is then an error for `f` to capture a plain tensor that needs a gradient.
    pub fn local_map(
        &self,
        inputs: &[(&Tensor, &[Placement])],
        output: &[Placement],
        f: impl FnOnce(&[Tensor]) -> anyhow::Result<Tensor>,
    ) -> anyhow::Result<Tensor> {
        dispatch::install()?;
        let local = |&(tensor, placements): &(&Tensor, &[Placement])| {
            let layout = layout_for("local_map", &tensor.size(), self, placements)?;
            let grad = layout.map(|axis, part| match part {
                Part::Replicate if output.get(axis) != Some(&Placement::Replicate) => Part::Partial(Reduce::Sum),
                Part::Partial(_) => Part::Replicate,
                part => part,
            });
            check_terms_are_meant(tensor, &layout)?;
            own_part(&convert::redistribute(tensor, self, &layout)?, Some(grad))
        };
        let result = f(&inputs.iter().map(local).collect::<Result<Vec<_>>>()?)?;
        if output.iter().any(|it| *it != Placement::Replicate) && reaches_untagged_leaf(&result)? {
            let reason =
                "the closure captures a plain tensor that needs a gradient, and would give it only this rank's share";
            return Err(Error::refused("local_map", reason, "Pass it as an input, or detach it").into());
        }
        let read: Vec<&Tensor> = inputs.iter().map(|&(tensor, _)| tensor).collect();
        Ok(from_local(&label_of(self, "local_map", 0, &read, &[])?.with_op("from_local"), &result, self, output)?)
    }
}
