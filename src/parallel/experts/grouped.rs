//! Experts that are made of linear layers, so that one grouped product can serve a layer of all of a rank's experts.

use tch::{Kind, Tensor};

use crate::Result;
use crate::ffi::devices::{autocast_kind, autocast_operand, upload};
use crate::ffi::{Op, Value};

/// libtorch's kernel needs rows of whole 16-byte words.
const ALIGNMENT: i64 = 8;

/// Multiplies each row by the transpose of its expert's matrix in the stack with this index.
pub(super) type Linear<'a> = &'a dyn Fn(&Tensor, usize) -> Tensor;
pub(super) type LinearExpert<'a> = &'a dyn Fn(&Tensor, Linear) -> Tensor;

/// Whether libtorch's grouped kernel takes these rows and stacks. On the CPU it is only a loop.
pub(super) fn has_kernel(rows: &Tensor, stacks: &[Tensor]) -> bool {
    let is_bf16 = |it: &Tensor| match (autocast_kind(it.device()), it.kind()) {
        (Some(narrow), Kind::Float | Kind::Half | Kind::BFloat16) => narrow == Kind::BFloat16,
        (_, kind) => kind == Kind::BFloat16,
    };
    let fits = |stack: &Tensor| {
        let sides = stack.size3().is_ok_and(|(_, outputs, inputs)| outputs % ALIGNMENT == 0 && inputs % ALIGNMENT == 0);
        sides && is_bf16(stack)
    };
    rows.device().is_cuda() && is_bf16(rows) && stacks.iter().all(fits)
}

/// Calls `expert` once for all `rows`, of which each expert in the `stacks` gets its count.
pub(super) fn on_all_rows(expert: LinearExpert, rows: &Tensor, counts: &[i64], stacks: &[Tensor]) -> Result<Tensor> {
    let ends = upload(&Tensor::f_from_slice(counts)?.f_cumsum(0, Kind::Int)?, rows.device())?;
    let linear = |x: &Tensor, index: usize| -> Result<Tensor> {
        let (x, stack) = (autocast_operand(x)?.f_contiguous()?, autocast_operand(&stacks[index])?.f_contiguous()?);
        let arguments = [x.into(), stack.f_transpose(1, 2)?.into(), (&ends).into(), Value::none(), Value::none()];
        Ok(Op::call_named("_grouped_mm", arguments)?[0].to_tensor().unwrap_or_default())
    };
    // The closure's other calls are tch's, which panic too.
    Ok(expert(rows, &|x, index| linear(x, index).unwrap_or_else(|error| panic!("{error}"))))
}
