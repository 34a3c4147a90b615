//! Ops that libtorch decomposes, and that read sizes straight from a tensor's memory.

use super::entry::Table;
use crate::Result;
use crate::ffi::{Op, Value, Values};
use crate::rules::refusal::Refusal;
use crate::scopes::{self, Move};
use crate::tensor::Sharded;
use crate::tensor::convert::full_tensor;

/// The parameters that hold such sizes.
const SIZES: [&str; 5] = ["tensor_indices_or_sections", "batch_sizes", "shape", "input_lengths", "target_lengths"];

pub(super) fn register(table: &mut Table) {
    table
        .ops("tensor_split.tensor_indices_or_sections _reshape_from_tensor ctc_loss.Tensor")
        .redirect(with_plain_sizes);
    table.ops("_pad_packed_sequence lstm.data gru.data rnn_tanh.data rnn_relu.data").redirect(with_plain_sizes);
}

fn with_plain_sizes(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let mut arguments: Values = arguments.iter().cloned().collect();
    let mut replaced = false;
    for index in SIZES.iter().filter_map(|name| op.position(name)) {
        let sizes = arguments[index].to_tensor().unwrap_or_default();
        let Some(sharded) = Sharded::of(&sizes)? else { continue };
        if !sharded.layout().is_whole() {
            let fact = format!("every rank needs all of the sizes in {}", sharded.describe());
            scopes::check(&op.name, Move::Operand, &Refusal { fact, remedy: "Pass their full_tensor()".into() })?;
        }
        arguments[index] = full_tensor(&sizes)?.into();
        replaced = true;
    }
    if replaced { op.call(arguments).map(Some) } else { Ok(None) }
}
