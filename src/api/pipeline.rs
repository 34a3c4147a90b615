//! The method of a mesh that runs micro-batches through its stages.

use super::loss::IntoLoss;
use crate::parallel::pipeline;
use crate::{Mesh, Result, dispatch};

impl Mesh {
    /// Runs forward and backward of `count` micro-batches, while the stages along `axis` work on different ones. Returns their
    /// losses, on every rank.
    ///
    /// `loss` gives that of the micro-batch with this index, as one device would, and every rank calls it for each in turn. The
    /// gradients add up unscaled, as after a loop of `loss(index).backward()`. Under `no_grad` there is no backward.
    ///
    /// The schedule is 1F1B: stage `k` of `n` runs `n - k` forward passes, and then one backward for each further one. So it holds the activations of
    /// `n - k` micro-batches at most. With more [stages](crate::Plan::stages) than ranks, each rank interleaves the passes of its stages.
    ///
    /// An error in a micro-batch, such as one that `loss` [returns](IntoLoss), ends the job, and every
    /// rank gets its cause.
    ///
    /// `loss` may do whatever the body of that loop may, such as step an optimizer. The stages then take turns.
    ///
    /// ```
    /// use tch::{Device, Tensor, kind::FLOAT_CPU, nn};
    ///
    /// tch_dtensor::simulate(2, |world| {
    ///     let (mesh, mut vs) = (world.mesh(&[("pp", 2)])?, nn::VarStore::new(Device::Cpu));
    ///     let [first, second] = ["first", "second"].map(|name| vs.root().ones(name, &[3, 3]));
    ///     tch_dtensor::Plan::new("pp").stages(&["first", "second"]).apply(&mut vs, &mesh)?;
    ///     let batch = |index: usize| Tensor::full([1, 3], index as f64, FLOAT_CPU);
    ///     assert_eq!(mesh.pipeline("pp", 3, |index| batch(index).mm(&first).mm(&second).sum(None))?, [0.0, 27.0, 54.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn pipeline<L: IntoLoss>(
        &self,
        axis: &str,
        count: usize,
        mut loss: impl FnMut(usize) -> L,
    ) -> Result<Vec<f64>> {
        dispatch::install()?;
        Ok(pipeline::run(self, self.axis(axis)?, count, &mut |index| loss(index).into_loss(), &|| Ok(()))?.losses)
    }
}
