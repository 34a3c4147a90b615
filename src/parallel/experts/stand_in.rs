//! What takes the place of an expert in a traced graph, which outlives the program's closure.

use tch::{Kind, Tensor};

use super::closure::{Expert, checked};
use crate::Result;

/// An expert with the result's width and dtype, that multiplies each row with each of its weights once.
#[derive(Clone, Copy)]
pub(super) struct StandIn {
    width: i64,
    kind: Kind,
}

impl StandIn {
    /// Calls `expert` once, on zeros.
    pub(super) fn of(expert: Expert, tokens: &Tensor, stacks: &[&Tensor]) -> Result<Self> {
        // The operands may be fake, and so on the CPU. The stacks say where the program's own tensors are.
        let one_of = |all: &Tensor| Tensor::f_zeros(&all.size()[1..], (all.f_kind()?, stacks[0].device()));
        let (row, weights) = (one_of(tokens)?.f_unsqueeze(0)?, stacks.iter().map(|it| one_of(it)));
        let result = checked(expert(&row, &weights.collect::<Result<Vec<_>, _>>()?), &row)?;
        Ok(Self { width: result.size()[1], kind: result.f_kind()? })
    }

    /// It panics as the program's expert would.
    pub(super) fn apply(self, rows: &Tensor, weights: &[Tensor]) -> Tensor {
        let mut column = rows.sum_dim_intlist(1, true, self.kind);
        for weight in weights {
            let inputs = weight.size().last().copied().unwrap_or(1);
            let matrix = weight.reshape([-1, inputs]).to_kind(self.kind);
            column = column.expand([-1, inputs], false).mm(&matrix.tr()).sum_dim_intlist(1, true, self.kind);
        }
        column.expand([-1, self.width], false)
    }
}
