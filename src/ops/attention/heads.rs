//! Redistributes attention's operands by head: for grouped-query attention whose groups span ranks, and for
//! Ulysses-style context parallelism.

use tch::{Kind, Tensor};

use super::operands::{Attention, HEADS, KEY, OP, SEQUENCE, VALUE, local_part};
use crate::ffi::devices::upload;
use crate::ffi::{self, autograd};
use crate::layout::{Axes, Cut, Layout, Part, Ranges, append, gcd};
use crate::scopes::{self, Move};
use crate::tensor::convert::{from_local, redistribute};
use crate::tensor::{Exchange, Sharded};
use crate::trace::Label;
use crate::{Mesh, Result};

impl Attention<'_> {
    /// Whether the cut of the query's heads splits a group, so that a rank needs a key head that the same cut would not
    /// give it.
    pub(super) fn splits_groups(&self) -> Result<bool> {
        let keys = self.sharded(KEY)?.non_fsdp_cuts(|cut| cut.dim == HEADS);
        let groups = self.size(KEY, HEADS);
        let splits = |(axis, cut): (usize, Cut)| !cut.fits(groups) && (groups > 1 || keys.parts[axis].cut().is_some());
        Ok(self.query_cuts(|cut| cut.dim == HEADS)?.cuts().any(splits))
    }

    /// Gives each query head a key and a value of its own, which only the rank of that head holds.
    ///
    /// Take nine heads in three groups on two ranks. The first rank has five query heads, and takes the key and value
    /// heads 0, 0, 0, 1, 1 for them.
    pub(super) fn ungroup(&mut self) -> Result<()> {
        let (label, query) = (self.label()?, self.query_cuts(|cut| cut.dim == HEADS)?);
        for operand in [KEY, VALUE] {
            self.operands[operand] = self.ungrouped(&label, operand, &query)?;
        }
        Ok(())
    }

    fn ungrouped(&self, label: &Label, operand: usize, query: &Layout) -> Result<Tensor> {
        let (mesh, tensor, source) = (&self.mesh, &self.operands[operand], self.sharded(operand)?);
        let (heads, held) = (query.shape[HEADS], source.non_fsdp_cuts(|cut| cut.dim <= SEQUENCE));
        let held = held.map(|_, part| if part.owner().is_some() { Part::Replicate } else { part }).or_owned_as(query);
        let per_group = heads / held.shape[HEADS];
        let is_of_heads =
            |axis: usize| [query, &held].iter().any(|it| it.parts[axis].cut().is_some_and(|it| it.dim == HEADS));
        let with_all_heads = held.map(|axis, part| if is_of_heads(axis) { Part::Replicate } else { part });
        scopes::check_steps(OP, Move::Operand, &source, &with_all_heads)?;

        let axes: Vec<usize> = query.axes_cutting(HEADS).collect();
        if axes.len() > 1 || !held.axes_cutting(HEADS).eq(axes.iter().copied()) {
            let words = ["because the queries' heads are cut along other axes", "Replicate the keys and values"];
            scopes::check_change(OP, &source, &with_all_heads, words)?;
            let groups = Tensor::f_arange(heads, (Kind::Int64, tensor.device()))?.f_floor_divide_scalar(per_group)?;
            let parts = query.parts.iter().map(|it| it.cut().map_or(*it, |cut| Part::Cut(Cut { dim: 0, ..cut })));
            let groups = redistribute(&groups, mesh, &Layout::new(&[heads], mesh.sizes(), parts))?;
            let all = redistribute(&summing_gradient(tensor, mesh, axes)?, mesh, &with_all_heads)?;
            return Ok(all.f_index_select(HEADS as i64, &groups)?);
        }

        // The rank that holds a group's key or value head sends it to the ranks that have the group's queries.
        let axis = axes[0];
        let needed = |heads: &Ranges| {
            let mut groups = Ranges::new();
            for run in heads {
                append(&mut groups, run.start / per_group..(run.end - 1) / per_group + 1);
            }
            groups
        };
        let wanted = query.owned_along(axis, HEADS, mesh.coords()).iter().map(needed).collect();
        let (dim, before) = (HEADS as i64, held.owned_along(axis, HEADS, mesh.coords()));
        let exchange = Exchange { label: label.clone(), mesh: mesh.clone(), axis, dim, held: before, wanted };
        let own = Vec::from_iter(exchange.own().iter().cloned().flatten());
        let position = |head: i64| own.partition_point(|&group| group < head / per_group) as i64;
        let positions = Vec::from_iter(query.owned(HEADS, mesh.coords()).into_iter().flatten().map(position));
        let positions = upload(&Tensor::f_from_slice(&positions)?, tensor.device())?;
        let local = exchange.apply(&local_part(tensor, mesh, &held)?)?.f_index_select(dim, &positions)?;
        let parts = (0..).zip(&held.parts).map(|(other, &part)| if other == axis { query.parts[axis] } else { part });
        let shape = [held.shape[0], heads, held.shape[SEQUENCE], held.shape[3]];
        from_local(&local, mesh, &Layout::new(&shape, mesh.sizes(), parts), false, label)
    }

    /// An axis that cuts the sequence, and the cut of the heads that it could have instead.
    ///
    /// The new cut reads its own digit of the head index, so the other axes stay as they are. If `tp` splits 12 heads
    /// into halves, three ranks along `cp` get `2x3`: a third of each half.
    pub(super) fn head_cut_for_sequence(&self) -> Result<Option<(usize, Cut)>> {
        let query = self.query_cuts(|cut| cut.dim <= SEQUENCE)?;
        let units = query.cuts().filter(|(_, cut)| cut.dim == HEADS).map(|(_, cut)| cut.outer * cut.extent);
        let (outer, heads) = (units.fold(1, lcm), query.shape[HEADS]);
        let cut = |axis: usize| {
            let even = Cut::new(HEADS, outer, self.mesh.sizes()[axis] as i64);
            let any = self.draws_by_head().then_some(Cut { extent: heads / outer, ..even });
            // With a cut of the heads, every rank needs all rows of a mask. With a cut of the sequence it needs only
            // its own.
            any.or((even.fits(heads) && !self.mask_has_rows()).then_some(even)).map(|cut| (axis, cut))
        };
        Ok(query.axes_cutting(SEQUENCE).collect::<Vec<_>>().into_iter().rev().find_map(cut))
    }

    /// Runs `attend` with `axis` cutting the heads and not the sequence: one all-to-all for each operand and for the result.
    pub(super) fn by_heads(
        mut self,
        (axis, cut): (usize, Cut),
        attend: impl FnOnce(Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let before = self.query_cuts(|cut| cut.dim <= SEQUENCE)?;
        let query = before.map(|other, part| if other == axis { Part::Cut(cut) } else { part });
        // If there are too few groups for the cut, each is repeated: 2 groups on 4 ranks become 0, 0, 1, 1.
        let (groups, mesh) = (self.size(KEY, HEADS), self.mesh.clone());
        let repeats = lcm(groups, cut.outer * cut.extent) / groups;
        if repeats > 1 {
            for operand in [KEY, VALUE] {
                self.operands[operand] = repeat_heads(&self.operands[operand], repeats)?;
            }
        }
        for operand in 0..self.operands.len() {
            let (tensor, of_grad) = self.with_gradient_layout(operand, &query)?;
            // Other axes may go on cutting the sequence.
            let now = Sharded::on(&tensor, &mesh, OP)?.non_fsdp_cuts(|cut| cut.dim >= SEQUENCE);
            let stays = |other: usize| other != axis && query.parts[other].cut().is_some_and(|it| it.dim == SEQUENCE);
            let target = of_grad.reduced().map(|other, part| if stays(other) { now.parts[other] } else { part });
            self.operands[operand] = redistribute(&tensor, &mesh, &target)?;
        }
        let result = attend(self)?;
        redistribute(&result, &mesh, &Layout::new(&result.size(), mesh.sizes(), before.parts))
    }
}

/// An alias of `tensor` whose backward all-reduces the gradient along `axes`. Left Partial, the gradient would be
/// reduced later in a larger tensor, such as that of the hidden states.
fn summing_gradient(tensor: &Tensor, mesh: &Mesh, axes: Vec<usize>) -> Result<Tensor> {
    let (source, mesh) = (Sharded::on(tensor, mesh, OP)?, mesh.clone());
    let axes: Axes = axes.into_iter().filter(|&axis| source.layout().parts[axis] == Part::Replicate).collect();
    autograd::attach(ffi::alias(tensor, Some(tensor))?, &[tensor], &[], move |grad, _, _| {
        let now = Sharded::on(grad, &mesh, OP)?.layout();
        let summed = now.map(|axis, part| if axes.contains(axis) { Part::Replicate } else { part });
        Ok(vec![Some(redistribute(grad, &mesh, &summed)?)])
    })
}

fn lcm(a: i64, b: i64) -> i64 {
    a / gcd(a, b) * b
}

pub(super) fn repeat_heads(tensor: &Tensor, repeats: i64) -> Result<Tensor> {
    Ok(tensor.f_unsqueeze(2)?.f_expand([-1, -1, repeats, -1, -1], false)?.f_flatten(1, 2)?)
}
