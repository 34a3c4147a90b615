//! Attention with dropout, whose mask must not depend on the mesh.
//!
//! A fused kernel draws the dropout mask by an element's position in the call, so a call may hold only one head of one
//! sequence. So many calls pay only for long sequences. Shorter ones take the unfused form, which draws the mask as a
//! DTensor.

use tch::{Kind, Tensor};

use super::operands::{Attention, HEADS, KEY, MASK, OP, QUERY, SEQUENCE, empty_result, local_part};
use crate::Result;
use crate::ffi::devices::seeded;
use crate::ffi::{Op, Value};
use crate::mesh::split_mix;
use crate::scopes;
use crate::tensor::Sharded;

/// A head with at least this many scores gets a kernel call to itself. The unfused form saves about 16 bytes per score.
const LONG: i64 = 1 << 20;

impl Attention<'_> {
    /// Whether these are long sequences on a GPU, in the shapes that the fused kernels take.
    pub(super) fn draws_by_head(&self) -> bool {
        self.has_dropout()
            && self.operands[QUERY].device().is_cuda()
            && self.is_regular()
            && self.size(QUERY, SEQUENCE) * self.size(KEY, SEQUENCE) >= LONG
    }

    pub(super) fn with_dropout(&self) -> Result<Tensor> {
        if self.draws_by_head() { self.head_by_head() } else { self.unfused() }
    }

    fn unfused(&self) -> Result<Tensor> {
        let mask = match self.operands.get(MASK) {
            Some(allowed) if allowed.f_kind()? == Kind::Bool => {
                allowed.f_to_kind(self.operands[QUERY].f_kind()?)?.f_log()?.into()
            }
            mask => mask.into(),
        };
        let (first, last) = self.options.split_at(2);
        let options = first.iter().cloned().chain([Value::none()]).chain(last.iter().cloned());
        let arguments = self.operands[..MASK].iter().map(Value::from).chain([mask]).chain(options);
        Ok(Op::call_named("_scaled_dot_product_attention_math", arguments)?[0].to_tensor().unwrap_or_default())
    }

    /// Runs libtorch's own choice of kernel on each local head, under autograd, with a seed from the head's global
    /// position.
    fn head_by_head(&self) -> Result<Tensor> {
        let mesh = &self.mesh;
        let query = self.query_cuts(|cut| cut.dim < HEADS || cut.dim == HEADS && self.keeps_groups(cut))?;
        let local = |operand: usize| {
            let (tensor, of_grad) = self.with_gradient_layout(operand, &query)?;
            let words = ["because only the batch and the heads can be split", "Shard only those"];
            scopes::check_change(OP, &Sharded::on(&tensor, mesh, OP)?, &of_grad.reduced(), words)?;
            local_part(&tensor, mesh, &of_grad)
        };
        let locals = (0..self.operands.len()).map(local).collect::<Result<Vec<_>>>()?;

        let mut label = self.label()?;
        let key = mesh.world().next_key(&mut label);
        let [rows, heads] = [0, HEADS].map(|dim| Vec::from_iter(query.owned(dim, mesh.coords()).into_iter().flatten()));
        if rows.is_empty() || heads.is_empty() {
            return self.result(&label, &empty_result(&locals)?, &query);
        }
        // Indexed by operand, row and head. One `split` per operand lets backward build its gradient in one piece.
        let split = |it: &Tensor| it.f_split(1, 0)?.iter().map(|row| row.f_split(1, HEADS as i64)).collect();
        let slices: Vec<Vec<Vec<Tensor>>> = locals.iter().map(split).collect::<Result<_, _>>()?;
        let attend = |row: usize, head: usize| {
            // If an operand has fewer rows or heads than the query, consecutive rows or heads of the query share one of
            // them.
            let slice = |all: &Vec<Vec<Tensor>>| {
                let of_row = &all[row * all.len() / rows.len()];
                Value::from(&of_row[head * of_row.len() / heads.len()])
            };
            let seed = split_mix(key, (rows[row] * query.shape[HEADS] + heads[head]) as u64);
            Ok(seeded(&locals[0], seed, || self.call(slices.iter().map(slice), self.is_causal()))?.f_transpose(1, 2)?)
        };
        let of_row =
            |row| Ok(Tensor::f_cat(&(0..heads.len()).map(|head| attend(row, head)).collect::<Result<Vec<_>>>()?, 2)?);
        self.result(&label, &Tensor::f_cat(&(0..rows.len()).map(of_row).collect::<Result<Vec<_>>>()?, 0)?, &query)
    }
}
