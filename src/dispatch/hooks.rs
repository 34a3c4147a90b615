//! The ops that are taken whole, above autograd, because the pieces that autograd makes of them would shard badly.

use tch::Tensor;

use super::{loss, scopes, substitutes};
use crate::Result;
use crate::ffi::autograd::grad_enabled;
use crate::ffi::{Handler, Op, Type, Value, Values, deliver, eagerly, values};
use crate::kernels::{embedding, recurrent, scan};
use crate::tensor::Sharded;

const HOOKED: [&str; 5] = ["embedding", "cumsum", "gather_backward", "lstm.input", "gru.input"];

/// Those, and every op that could be registered as a loss.
pub(super) fn hooked() -> Vec<&'static Op> {
    let loss = |op: &&Op| {
        let starts = op
            .arguments
            .iter()
            .take(2)
            .map(|it| (it.name.as_str(), it.ty))
            .eq([("self", Type::Tensor), ("target", Type::Tensor)]);
        starts && !op.name.contains("::") && !op.arguments.iter().any(|it| it.written)
    };
    HOOKED.into_iter().chain(substitutes::HOOKED).filter_map(Op::find).chain(Op::all().filter(loss)).collect()
}

pub(super) struct High;

impl Handler for High {
    fn handle(op: &'static Op, arguments: &[Value], returns: &mut [Value]) -> Result<bool> {
        Ok(deliver(eagerly(|| Self::results(op, arguments))?, returns))
    }
}

impl High {
    fn results(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
        let result = match op.name.as_str() {
            "cumsum" => differentiated(arguments, |input, sharded| {
                let Some(dim) = arguments[1].int().and_then(|dim| scan::cut_dim(&sharded, dim)) else {
                    return Ok(None);
                };
                let output = forward(op, arguments)?;
                // A sum in an integer dtype has no gradient.
                if !output.f_is_floating_point()? && !output.f_is_complex()? {
                    return Ok(Some(output));
                }
                scan::attach_backward(output, input, dim as i64).map(Some)
            }),
            "embedding" => differentiated(arguments, |weight, sharded| {
                let plain = arguments[3..].iter().all(|flag| flag.int() == Some(0));
                let (Some(rows), Some(indices), true) = (embedding::row_cuts(&sharded), arguments[1].tensor(), plain)
                else {
                    return Ok(None);
                };
                let (mesh, padding) = (sharded.mesh().clone(), arguments[2].int().unwrap_or(-1));
                embedding::attach_backward(forward(op, arguments)?, weight, &indices, rows, mesh, padding).map(Some)
            }),
            "gather_backward" => gather_backward(arguments),
            "lstm" | "gru" => return recurrent::run(op, arguments, scopes::current().strict),
            name if substitutes::takes(name) => return substitutes::run(op, arguments),
            _ => return loss::route(op, arguments),
        };
        Ok(result?.map(|tensor| values([tensor])))
    }
}

/// Calls `hook` if the first argument is a DTensor that needs a gradient.
#[inline]
pub(super) fn differentiated<T>(
    arguments: &[Value],
    hook: impl FnOnce(&Tensor, Sharded) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let Some(input) = arguments[0].tensor().filter(|input| input.requires_grad() && grad_enabled()) else {
        return Ok(None);
    };
    Sharded::of(&input)?.map_or(Ok(None), |sharded| hook(&input, sharded))
}

/// The op's result, in no graph.
fn forward(op: &Op, arguments: &[Value]) -> Result<Tensor> {
    let _guard = tch::no_grad_guard();
    Ok(op.call(arguments.iter().cloned().collect())?[0].to_tensor().unwrap_or_default())
}

/// libtorch scatters into new zeros, which would be whole on every rank. These are laid out as the input is.
fn gather_backward(arguments: &[Value]) -> Result<Option<Tensor>> {
    let [grad, input, dim, index, sparse] = arguments else { return Ok(None) };
    let (Some(grad), Some(input), Some(dim), Some(index), Some(0)) =
        (grad.tensor(), input.tensor(), dim.int(), index.tensor(), sparse.int())
    else {
        return Ok(None);
    };
    Ok(Some(input.f_zeros_like()?.f_to_kind(grad.f_kind()?)?.f_scatter_add(dim, &index, &grad)?))
}
