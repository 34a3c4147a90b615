//! What a kernel is given, and the steps that kernels share.

use tch::{Kind, Tensor};

use crate::comm::Group;
use crate::ffi::{Op, Value, Values};
use crate::layout::{Dims, Layout, Ranges, wrap_dim};
use crate::rules::engine::Choice;
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

/// One call on one rank, after its operands have been redistributed as the choice says.
pub(crate) struct KernelCall<'a> {
    pub op: &'static Op,
    /// The arguments, with local tensors for the operands.
    pub arguments: Values,
    pub mesh: &'a Mesh,
    pub choice: &'a Choice,
    /// The dtype of the first result.
    pub kind: Kind,
    pub label: &'a mut Label,
}

impl KernelCall<'_> {
    pub(super) fn argument(&self, name: &str) -> Option<&Value> {
        self.op.argument(&self.arguments, name)
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Value>) {
        if let Some(index) = self.op.position(name) {
            self.arguments[index] = value.into();
        }
    }

    pub(super) fn optional(&self, name: &str) -> Option<Tensor> {
        self.argument(name)?.to_tensor()
    }

    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        self.op.tensor(&self.arguments, name)
    }

    pub(super) fn int(&self, name: &str) -> Option<i64> {
        self.argument(name)?.int()
    }

    pub(super) fn float(&self, name: &str) -> Option<f64> {
        self.argument(name)?.float()
    }

    /// The first operand.
    pub(super) fn first(&self) -> Tensor {
        self.arguments[0].to_tensor().unwrap_or_default()
    }

    /// The layout of the first operand.
    pub(super) fn layout(&self) -> &Layout {
        &self.choice.inputs[0]
    }

    pub(super) fn owned(&self, dim: usize) -> Ranges {
        self.layout().owned(dim, self.mesh.coords())
    }

    /// The dims that the `dim` argument names: all of them if it is absent or empty.
    pub(super) fn dims(&self) -> Vec<i64> {
        let ndim = self.layout().shape.len();
        let named = self.argument("dim").map_or(&[][..], Value::items).iter().filter_map(Value::int);
        let named: Vec<i64> = named.filter_map(|dim| Some(wrap_dim(dim, ndim).ok()? as i64)).collect();
        if named.is_empty() { (0..ndim as i64).collect() } else { named }
    }

    /// The global number of elements along `dims`.
    pub(super) fn count(&self, dims: &[i64]) -> f64 {
        dims.iter().map(|&dim| self.layout().shape[dim as usize] as f64).product()
    }

    /// The local shape of the first result.
    pub(super) fn result_shape(&self) -> Dims {
        self.choice.outputs[0].local_shape(self.mesh.coords())
    }

    pub(super) fn filled(&self, value: f64) -> Result<Tensor> {
        Ok(Tensor::f_full(&self.result_shape()[..], value, (self.kind, self.first().device()))?)
    }

    /// The plain op's tensor results for the arguments as they now are.
    pub(super) fn call(&self) -> Result<Vec<Tensor>> {
        Ok(self.op.call(self.arguments.clone())?.iter().filter_map(Value::to_tensor).collect())
    }

    pub(super) fn call_one(&self) -> Result<Tensor> {
        Ok(self.call()?.swap_remove(0))
    }

    /// All-reduces `tensor` in place over the ranks that split the dims that the kernel works along. `tensor` must be
    /// newly made.
    pub(super) fn reduce(&self, tensor: Tensor, op: Reduce) -> Result<Tensor> {
        for &axis in &self.choice.crossing {
            self.mesh.group(axis).all_reduce(self.label, &tensor, op)?;
        }
        Ok(tensor)
    }

    /// All-gathers `tensor` from the same ranks as [`Self::reduce`], stacked along a new first dim.
    pub(super) fn stack(&self, tensor: &Tensor) -> Result<Tensor> {
        stack(self.label, tensor, self.choice.crossing.iter().map(|&axis| self.mesh.group(axis)))
    }
}

/// `local` from every rank that these groups reach, along a new first dim.
pub(super) fn stack<'a>(label: &Label, local: &Tensor, groups: impl Iterator<Item = &'a Group>) -> Result<Tensor> {
    let mut stacked = local.f_unsqueeze(0)?;
    for group in groups {
        let mut shape = stacked.size();
        shape[0] *= group.size() as i64;
        stacked = group.all_gather(label, &stacked, &vec![stacked.numel(); group.size()])?.f_view(&shape[..])?;
    }
    Ok(stacked)
}

/// The dtype in which sums of `kind` are accumulated.
pub(crate) fn accumulator(kind: Kind) -> Kind {
    if matches!(kind, Kind::Half | Kind::BFloat16) { Kind::Float } else { kind }
}

/// `tensor` in its [`accumulator`].
pub(crate) fn widened(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(accumulator(tensor.f_kind()?))?)
}

/// What a rank that holds nothing contributes to a reduction.
pub(crate) fn identity(op: Reduce, shape: &[i64], kind: Kind, device: tch::Device) -> Result<Tensor> {
    let (least, most): (i64, i64) = match kind {
        _ if op == Reduce::Sum => (0, 0),
        Kind::Bool => (0, 1),
        Kind::Uint8 => (0, u8::MAX.into()),
        Kind::Int8 => (i8::MIN.into(), i8::MAX.into()),
        Kind::Int16 => (i16::MIN.into(), i16::MAX.into()),
        Kind::Int => (i32::MIN.into(), i32::MAX.into()),
        Kind::Int64 => (i64::MIN, i64::MAX),
        _ => {
            return Ok(Tensor::f_full(
                shape,
                if op == Reduce::Max { f64::NEG_INFINITY } else { f64::INFINITY },
                (kind, device),
            )?);
        }
    };
    Ok(Tensor::f_full(shape, if op == Reduce::Max { least } else { most }, (kind, device))?)
}
