//! Embeddings, whose table may be split by rows or by columns.

use tch::Tensor;

use super::backward::{differentiated, forward};
use super::entry::{Table, one};
use super::locate::{Located, Negative, check_everywhere, locate, lookup};
use super::site::widened;
use crate::ffi::autograd::grad_enabled;
use crate::ffi::{Op, Value, Values};
use crate::layout::{Cut, Layout, Part, Reduce};
use crate::rules::{KernelKind, When, letter, sig};
use crate::tensor::{self, Sharded, attach};
use crate::trace::Label;
use crate::{Mesh, Result};

pub(super) fn register(table: &mut Table) {
    table
        .ops("embedding")
        .rule(|_| sig("v d, * -> * d").kernel(KernelKind::Everywhere, When::Cut(vec![letter('v')])))
        .kernel(|site| lookup(site, "indices", 0, |mask, _| Ok(mask.f_unsqueeze(-1)?)))
        .intercept(|op, arguments, _| {
            check_everywhere(op, &arguments[0], 0, &arguments[1], Negative::Refused)?;
            Ok(None)
        })
        .own_backward(with_own_rows);
    table
        .ops("embedding_dense_backward")
        .rule(|call| sig(if call.flag("scale_grad_by_freq") { "~ d, ~ -> _ d" } else { "* d, * -> _ d" }).linear_in(0));
}

/// Gives the lookup a backward that builds the gradient of only this rank's rows. libtorch's backward never sees the
/// weight, and would build the whole table's gradient on every rank.
fn with_own_rows(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    // A sparse gradient has no layout, so the table gets a dense one.
    if let [others @ .., sparse] = arguments
        && sparse.int() == Some(1)
    {
        return op.call(others.iter().cloned().chain([false.into()]).collect()).map(Some);
    }
    let Some((weight, sharded)) = differentiated(arguments)? else { return Ok(None) };
    let (rows, mesh) = (sharded.non_fsdp_cuts(|cut| cut.dim == 0), sharded.mesh().clone());
    let has_options = arguments[3..].iter().any(|flag| flag.int() != Some(0));
    let Some(indices) = arguments[1].tensor().filter(|_| rows.is_split() && !has_options) else { return Ok(None) };
    let output = forward(op, arguments)?[0].to_tensor().unwrap_or_default();
    let padding = arguments[2].int().unwrap_or(-1);
    one(attach(label, output, &[&weight], &[&indices], move |label, grad, saved, _| {
        Ok(vec![Some(if grad_enabled() {
            Tensor::f_embedding_backward(grad, &saved[0], rows.shape[0], padding, false, false)?
        } else {
            backward(label, grad, &saved[0], &rows, &mesh, padding)?
        })])
    })?)
}

/// `rows` is the table's layout with only its owners and the cuts of its rows.
fn backward(
    label: &Label,
    grad: &Tensor,
    indices: &Tensor,
    rows: &Layout,
    mesh: &Mesh,
    padding: i64,
) -> Result<Tensor> {
    let (grad, indices) = (Sharded::on(grad, mesh, label.op)?, Sharded::on(indices, mesh, label.op)?);
    grad.reduce(label.op)?;
    // Along the other axes the result follows `grad`: a cut of the columns stays, and a cut of the batch gives
    // `Partial(Sum)`.
    let columns = grad.geometry.shape.len() - 1;
    let of_grad = grad
        .layout()
        .map(|axis, part| if rows.parts[axis] == Part::Replicate { part } else { rows.parts[axis].gathered() });
    let batch = |&part: &Part| if part.cut().is_some_and(|cut| cut.dim < columns) { part } else { part.gathered() };
    let of_indices = Layout::new(&indices.geometry.shape, mesh.sizes(), of_grad.parts.iter().map(batch));
    let result = rows.map(|axis, part| match of_grad.parts[axis] {
        Part::Cut(cut) if cut.dim == columns => Part::Cut(Cut { dim: 1, ..cut }),
        Part::Cut(_) => Part::Partial(Reduce::Sum),
        held @ Part::At(_) => held,
        _ => part,
    });

    let grad = grad.local_as(label.op, &of_grad)?;
    let indices = indices.local_as(label.op, &of_indices)?.f_flatten(0, -1)?;
    let Located { position, remote } = locate(&indices, &result.owned(0, mesh.coords()))?;
    // Indices of other ranks' rows, and the padding index, point to one extra row, which libtorch is told to skip.
    let [held, width] = result.local_shape(mesh.coords())[..] else { unreachable!("a table has two dims") };
    let position = position.f_masked_fill(&remote.f_logical_or(&indices.f_eq(padding)?)?, held)?;
    // In a narrow dtype the sum would round at each of a token's occurrences.
    let terms = widened(&grad.f_reshape([indices.numel() as i64, width])?)?;
    let table = Tensor::f_embedding_dense_backward(&terms, &position, held + 1, held, false)?;
    tensor::wrap(&table.f_narrow(0, 0, held)?.f_to_kind(grad.f_kind()?)?, mesh, &result, label)
}
