//! A call of `scaled_dot_product_attention`, and this rank's parts of its operands.

use tch::{Kind, Tensor};

use super::documents::Documents;
use crate::ffi::{self, Geometry, Op, Value};
use crate::fingerprint::hash;
use crate::layout::{Cut, Dims, Layout, Part, strides};
use crate::scopes::{self, Move};
use crate::tensor::convert::{from_local, redistribute, to_local};
use crate::tensor::{Sharded, label_of};
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

pub(super) const OP: &str = "scaled_dot_product_attention";
/// The dims of `[batch, heads, sequence, features]`.
pub(super) const HEADS: usize = 1;
pub(super) const SEQUENCE: usize = 2;
/// The positions of the operands.
pub(super) const QUERY: usize = 0;
pub(super) const KEY: usize = 1;
pub(super) const VALUE: usize = 2;
pub(super) const MASK: usize = 3;

pub(super) struct Attention<'a> {
    pub op: &'static Op,
    pub mesh: Mesh,
    /// The query, the key, the value, and the mask if there is one.
    pub operands: Vec<Tensor>,
    /// The arguments `dropout_p`, `is_causal`, `scale` and `enable_gqa`.
    pub options: &'a [Value],
    /// Set in a call of `packed_attention`.
    pub documents: Option<Documents<'a>>,
}

impl Attention<'_> {
    pub(super) fn has_dropout(&self) -> bool {
        self.options[0].float() != Some(0.0)
    }

    pub(super) fn is_causal(&self) -> bool {
        self.options[1].int() == Some(1)
    }

    pub(super) fn size(&self, operand: usize, dim: usize) -> i64 {
        self.operands[operand].size()[dim]
    }

    /// Whether the operands have the shapes, strides and dtypes that the fused kernels take. Any other call is left to libtorch.
    pub(super) fn is_regular(&self) -> bool {
        let shapes: Vec<Vec<i64>> = self.operands.iter().map(Tensor::size).collect();
        let (&[batch, heads, queries, width], &[rows, groups, keys, same_width], [of_values @ .., (1..)]) =
            (&shapes[QUERY][..], &shapes[KEY][..], &shapes[VALUE][..])
        else {
            return false;
        };
        let kind = |operand: usize| self.operands[operand].f_kind().ok();
        let mask_fits = |mask: &Vec<i64>| {
            let sizes = mask.iter().rev().zip([keys, queries, heads, batch]);
            let broadcasts = sizes.into_iter().all(|(&size, full)| size == 1 || size == full);
            // Only some versions of libtorch take a mask for a causal call.
            !self.is_causal()
                && broadcasts
                && mask.len() <= 4
                && [kind(QUERY), Some(Kind::Bool), Some(Kind::Float)].contains(&kind(MASK))
        };
        !shapes[..MASK].iter().any(|shape| shape.len() != 4 || shape.contains(&0))
            && self.operands[..MASK].iter().all(|it| it.stride()[3] == 1 || it.size()[3] == 1)
            && (rows, same_width, of_values) == (batch, width, &[rows, groups, keys][..])
            && (groups == heads || groups == 1 || self.options[3].int() == Some(1) && heads % groups == 0)
            && (kind(KEY), kind(VALUE)) == (kind(QUERY), kind(QUERY))
            && shapes.get(MASK).is_none_or(mask_fits)
    }

    pub(super) fn sharded(&self, operand: usize) -> Result<Sharded> {
        Sharded::on(&self.operands[operand], &self.mesh, OP)
    }

    /// The query's layout with only the cuts that pass `keep`.
    pub(super) fn query_cuts(&self, keep: impl Fn(Cut) -> bool) -> Result<Layout> {
        Ok(self.sharded(QUERY)?.non_fsdp_cuts(keep))
    }

    pub(super) fn cuts_sequence(&self) -> Result<bool> {
        Ok(self.query_cuts(|cut| cut.dim == SEQUENCE)?.is_split())
    }

    /// Whether there is a mask that differs from query to query.
    pub(super) fn mask_has_rows(&self) -> bool {
        self.operands.get(MASK).is_some_and(|mask| mask.size().iter().rev().nth(1) > Some(&1))
    }

    /// Whether a cut of the query's heads keeps each group on one rank, or there is only one group.
    pub(super) fn keeps_groups(&self, cut: Cut) -> bool {
        let groups = self.size(KEY, HEADS);
        groups == 1 || cut.fits(groups)
    }

    /// An operand, unsqueezed to four dims, and the layout of its gradient if the queries have the layout `query`. The
    /// gradient is `Partial(Sum)` along the axes whose ranks all read the same part of the operand.
    pub(super) fn with_gradient_layout(&self, operand: usize, query: &Layout) -> Result<(Tensor, Layout)> {
        let tensor = &self.operands[operand];
        let tensor = (tensor.dim()..4).try_fold(tensor.shallow_clone(), |it, _| it.f_unsqueeze(0))?;
        let shape = tensor.size();
        let is_shared = |dim: usize| match dim {
            SEQUENCE if [KEY, VALUE].contains(&operand) => true,
            _ => shape[dim] == 1 && query.shape[dim] > 1,
        };
        let part = |&part: &Part| {
            if part.cut().is_some_and(|cut| is_shared(cut.dim)) { Part::Partial(Reduce::Sum) } else { part }
        };
        let of_grad = Layout::new(&shape, self.mesh.sizes(), query.parts.iter().map(part));
        scopes::check_steps(OP, Move::Operand, &Sharded::on(&tensor, &self.mesh, OP)?, &of_grad.reduced())?;
        Ok((tensor, of_grad))
    }

    pub(super) fn label(&self) -> Result<Label> {
        let numbers = Vec::from_iter(self.options.iter().filter_map(Value::float));
        let options = hash((numbers.len(), self.is_causal(), self.documents.map(|it| it.fingerprint())));
        label_of(&self.mesh, OP, options, &Vec::from_iter(&self.operands), &numbers)
    }

    /// Calls the op on these operands, of which the mask may be left out.
    pub(super) fn call(&self, operands: impl IntoIterator<Item: Into<Value>>, is_causal: bool) -> Result<Tensor> {
        let operands = operands.into_iter().map(Into::into).chain([Value::none()]).take(MASK + 1);
        let options = [self.options[0].clone(), is_causal.into(), self.options[2].clone(), true.into()];
        Ok(self.op.call(operands.chain(options).collect())?[0].to_tensor().unwrap_or_default())
    }

    /// The result whose part on this rank is `local`, which is `[batch, sequence, heads, ..]`. It has one device's strides.
    pub(super) fn result(&self, label: &Label, local: &Tensor, query: &Layout) -> Result<Tensor> {
        let order = ffi::eagerly(|| self.order_of_result())?;
        let inverse = strides::inverse(&order);
        let permuted = |cut: Cut| Part::Cut(Cut { dim: inverse[cut.dim] as usize, ..cut });
        let shape = [query.shape[0], query.shape[HEADS], query.shape[SEQUENCE], self.size(VALUE, 3)];
        let shape = Vec::from_iter(order.iter().map(|&dim| shape[dim as usize]));
        let layout =
            Layout::new(&shape, self.mesh.sizes(), query.parts.iter().map(|it| it.cut().map_or(*it, permuted)));
        let local = local.f_transpose(1, 2)?.f_permute(&order[..])?;
        Ok(from_local(&local, &self.mesh, &layout, false, label)?.f_permute(&inverse[..])?)
    }

    /// The order in memory of the dims of one device's result. It depends on the kernel that libtorch chooses, so the op runs on a
    /// probe with at most two rows, heads and positions.
    fn order_of_result(&self) -> Result<Dims> {
        // A GPU is spared the probe's kernel, and gets the order of the memory-efficient kernel. Documents are joined in
        // that order too.
        if self.operands[QUERY].device().is_cuda() || self.documents.is_some() {
            return Ok([0, 2, 1, 3][..].into());
        }
        let probe = |(operand, tensor): (usize, &Tensor)| {
            let mut shape = Vec::from_iter(tensor.size().into_iter().map(|size| size.min(2)));
            if operand != MASK {
                shape[3] = self.size(operand, 3);
            }
            // The heads stay grouped.
            if [KEY, VALUE].contains(&operand) && self.size(KEY, HEADS) < self.size(QUERY, HEADS) {
                shape[HEADS] = 1;
            }
            let dense = Geometry::dense(&shape, &strides::order(&tensor.size(), &tensor.stride()));
            let memory = Tensor::f_empty_strided(&shape, &dense.strides[..], (tensor.f_kind()?, tensor.device()))?;
            Ok(memory.shallow_clone().f_fill_(1)?.f_set_requires_grad(tensor.requires_grad())?)
        };
        let probes = self.operands.iter().enumerate().map(probe).collect::<Result<Vec<_>>>()?;
        let result = self.call(&probes, self.is_causal())?;
        Ok(strides::order(&result.size(), &result.stride()))
    }
}

/// This rank's part of a tensor whose gradient is to be placed as `of_grad`.
pub(super) fn local_part(tensor: &Tensor, mesh: &Mesh, of_grad: &Layout) -> Result<Tensor> {
    to_local(&redistribute(tensor, mesh, &of_grad.reduced())?, of_grad, false)
}

/// The result, as `[batch, sequence, heads, ..]`, of a rank that holds no query. The result depends on all `locals`, so
/// that the rank still takes part in backward's collectives.
pub(super) fn empty_result(locals: &[Tensor]) -> Result<Tensor> {
    let ((batch, heads, queries, _), kind) = (locals[QUERY].size4()?, locals[QUERY].f_kind()?);
    let empty = Tensor::f_zeros([batch, queries, heads, locals[VALUE].size()[3]], (kind, locals[QUERY].device()))?;
    Ok(locals.iter().try_fold(empty, |empty, it| empty.f_add(&it.f_sum(kind)?))?)
}
