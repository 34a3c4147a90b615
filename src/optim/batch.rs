//! One call of libtorch's fused AdamW kernel.

use std::collections::{BTreeMap, BTreeSet};

use tch::{Device, Kind, Tensor, nn};

use super::parameter::as_reals;
use crate::Result;
use crate::ffi::{Op, Value};

/// Variables of one dtype and device, with the same learning rate and weight decay.
#[derive(Default)]
pub(super) struct Batch {
    /// The values, the gradients, and each of the moments.
    lists: [Vec<Tensor>; 5],
    /// The number of each variable's update, from 1.
    steps: Vec<u64>,
}

impl Batch {
    pub(super) fn add(&mut self, local: &Tensor, gradient: &Tensor, moments: &[Tensor], step: u64) -> Result<()> {
        for (list, tensor) in self.lists.iter_mut().zip([local, gradient].into_iter().chain(moments)) {
            list.push(as_reals(tensor)?);
        }
        self.steps.push(step);
        Ok(())
    }

    /// The kernel first divides each gradient by `divisor`, in the same pass.
    pub(super) fn run(self, config: &nn::AdamW, lr: f64, mut divisor: Option<&Tensor>) -> Result<()> {
        let (device, gradients) = (self.lists[0][0].device(), &self.lists[1]);
        // The kernel takes the divisor in f32, which is too coarse for f64 gradients.
        if let Some(divisor) = divisor.take_if(|_| gradients[0].kind() == Kind::Double) {
            for gradient in gradients {
                let _ = gradient.shallow_clone().f_div_(&divisor.to(device))?;
            }
        }
        let divisor = divisor.map(|it| it.f_to_device(device)?.f_to_kind(Kind::Float)).transpose()?;
        let contiguous = |list: &Vec<Tensor>| list.iter().map(Tensor::f_contiguous).collect::<Result<Vec<_>, _>>();
        let dense = self.lists.iter().map(contiguous).collect::<Result<Vec<_>, _>>()?;
        let steps = self.steps(device)?;
        let lists = dense.iter().chain([&steps]).map(Value::tensor_list);
        let numbers = [lr, config.beta1, config.beta2, config.wd, config.eps].map(Value::from);
        // The arguments `amsgrad`, `maximize`, `grad_scale` and `found_inf`.
        let options = [config.amsgrad.into(), false.into(), divisor.as_ref().into(), Value::none()];
        Op::call_named("_fused_adamw_", lists.chain(numbers).chain(options))?;
        // Copy back what the kernel wrote to contiguous copies: the values, and the gradients if it divided them.
        let written = self.lists.iter().zip(&dense).take(1 + usize::from(divisor.is_some()));
        for (target, copy) in written.flat_map(|(targets, copies)| targets.iter().zip(copies)) {
            if !target.is_contiguous() {
                target.shallow_clone().f_copy_(copy)?;
            }
        }
        Ok(())
    }

    /// The step counts as tensors, which the kernel only reads. They are made on the device, since copying them there
    /// would make the host wait.
    fn steps(&self, device: Device) -> Result<Vec<Tensor>> {
        let on_device = |&step: &u64| Ok((step, Tensor::f_full([0; 0], step as f64, (Kind::Float, device))?));
        let distinct = BTreeSet::from_iter(&self.steps).into_iter().map(on_device);
        let distinct = distinct.collect::<Result<BTreeMap<_, _>>>()?;
        Ok(self.steps.iter().map(|step| distinct[step].shallow_clone()).collect())
    }
}
