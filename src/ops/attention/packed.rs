//! Attention over packed sequences on any mesh.
//!
//! The documents differ from sequence to sequence, so no op on a sharded batch can slice them. Each rank slices its own.

use tch::Tensor;

use super::documents::Documents;
use super::operands::{Attention, KEY, OP, QUERY, VALUE};
use crate::ffi::devices::{autocast_operand, without_autocast};
use crate::ffi::{Op, Value};
use crate::layout::Ranges;
use crate::parallel::{call_function, record_function};
use crate::tensor::Sharded;
use crate::{Error, Result};

const NAME: &str = "packed_attention";

/// Causal attention in which each sequence is several documents, and no document sees another. It is differentiable.
///
/// `query` is `[B, H, S, D]`. `key` and `value` may have fewer heads, which must divide `H`. `lengths` has, for each of the `B`
/// sequences, the lengths of its documents, which add up to `S`. With a `window`, a query sees only its own key and the
/// `window - 1` before it. `scale` is `1 / sqrt(D)` by default.
///
/// The result is that of `scaled_dot_product_attention` with a block-diagonal mask, but the scores between documents are never
/// computed. The operands may be plain, or sharded by batch, head and sequence.
///
/// ```
/// use tch::Tensor;
/// use tch_dtensor::{DTensor, packed_attention, simulate};
///
/// simulate(2, |world| {
///     let values = Tensor::from_slice(&[1.0, 3.0, 5.0, 1.0, 3.0, 5.0]).view([2, 1, 3, 1]);
///     let values = world.mesh(&[("dp", 2)])?.shard_batch(&values, "dp")?;
///     let zeros = values.zeros_like();
///     let means = packed_attention(&zeros, &zeros, &values, &[vec![2, 1], vec![1, 2]], None, None)?;
///     assert_eq!(means.full_tensor()?.view([2, 3]), Tensor::from_slice2(&[[1.0, 2.0, 5.0], [1.0, 3.0, 4.0]]));
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn packed_attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    lengths: &[Vec<i64>],
    window: Option<i64>,
    scale: Option<f64>,
) -> Result<Tensor> {
    let documents = Documents { lengths, window, scale };
    documents.check([query, key, value])?;
    let owned = lengths.to_vec();
    let again = move |all: &[Option<Tensor>]| {
        let [query, key, value] = [QUERY, KEY, VALUE].map(|index| all[index].as_ref().expect("it was defined"));
        packed_attention(query, key, value, &owned, window, scale)
    };
    if let Some(result) = record_function(NAME, &[Some(query), Some(key), Some(value)], again)? {
        return Ok(result);
    }
    call_function(NAME, (&[query, key, value], &[]), (documents.fingerprint(), scale.as_slice()), |operands, _| {
        let operands = operands.iter().map(autocast_operand).collect::<Result<Vec<_>>>()?;
        let kinds = operands.iter().map(Tensor::f_kind).collect::<Result<Vec<_>, _>>()?;
        if kinds.iter().any(|&kind| kind != kinds[QUERY]) {
            return Err(Error::invalid(NAME, format!("query, key and value need one dtype, but have {kinds:?}")));
        }
        without_autocast(query.device(), || documents.on_any_mesh(operands))
    })
}

impl Documents<'_> {
    fn check(&self, operands: [&Tensor; 3]) -> Result<()> {
        let invalid = |problem: String| Err(Error::invalid(NAME, problem));
        if !operands.into_iter().all(Tensor::defined) {
            return invalid("an operand is undefined".into());
        }
        let [query, key, value] = operands.map(Tensor::size);
        let fits = match (&query[..], &key[..], &value[..]) {
            (
                &[batch @ (1..), heads @ (1..), length @ (1..), width @ (1..)],
                &[_, groups @ (1..), _, _],
                &[.., (1..)],
            ) => key == [batch, groups, length, width] && value[..value.len() - 1] == key[..3] && heads % groups == 0,
            _ => false,
        };
        if !fits {
            return invalid(format!(
                "it takes a query [B, H, S, D], and a key and a value [B, G, S, D] whose G divides H, \
                 not {query:?}, {key:?} and {value:?}"
            ));
        }
        let (batch, length) = (query[0], query[2]);
        if self.lengths.len() as i64 != batch {
            return invalid(format!(
                "the batch has {batch} sequences, but there are lengths for {}",
                self.lengths.len()
            ));
        }
        for (sequence, lengths) in self.lengths.iter().enumerate() {
            if lengths.iter().any(|it| !(0..=length).contains(it)) || lengths.iter().sum::<i64>() != length {
                return invalid(format!(
                    "the lengths {lengths:?} do not divide sequence {sequence}'s {length} positions"
                ));
            }
        }
        match self.window {
            Some(window @ ..=0) => invalid(format!("the window must be positive, not {window}")),
            _ => Ok(()),
        }
    }

    fn on_any_mesh(self, operands: Vec<Tensor>) -> Result<Tensor> {
        let Some(sharded) = operands.iter().find_map(|it| Sharded::of(it).transpose()).transpose()? else {
            let (batch, _, length, _) = operands[QUERY].size4()?;
            let [sequences, positions] = [batch, length].map(|size| Ranges::from_elem(0..size, 1));
            return Ok(self
                .attend([QUERY, KEY, VALUE].map(|it| &operands[it]), &sequences, &positions)?
                .f_transpose(1, 2)?);
        };
        let options = [0.0.into(), true.into(), self.scale.map_or(Value::none(), Value::from), true.into()];
        let op = Op::find(OP).ok_or_else(|| Error::invalid(OP, "libtorch lacks this op"))?;
        Attention { op, mesh: sharded.mesh().clone(), operands, options: &options, documents: Some(self) }.attend()
    }
}
