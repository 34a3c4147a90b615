//! Runs the program's closure on this rank's rows, and keeps what it does there from setting the ranks apart.

use tch::{Kind, Tensor};

use super::grouped::{self, LinearExpert};
use super::placing::ExpertLayouts;
use super::route::OP;
use crate::ffi::autograd::{attach, dependence, grad_enabled};
use crate::ffi::{self, Info};
use crate::mesh::split_mix;
use crate::trace::Label;
use crate::{Error, Reduce, Result};

pub(super) type Expert<'a> = &'a dyn Fn(&Tensor, &[Tensor]) -> Tensor;

pub(super) struct Closure<'a> {
    pub expert: Expert<'a>,
    pub grouped: Option<LinearExpert<'a>>,
    pub placing: &'a ExpertLayouts,
    pub label: &'a Label,
}

impl Closure<'_> {
    /// `counts` says how many of the `rows` each expert in the `stacks` gets.
    pub(super) fn on_rows(&self, rows: &Tensor, counts: &[i64], stacks: &[Tensor]) -> Result<Tensor> {
        if let Some(expert) = self.grouped.filter(|_| grouped::has_kernel(rows, stacks)) {
            return checked(grouped::on_all_rows(expert, rows, counts, stacks)?, rows);
        }
        // Taken apart at once, a stack gets its gradient in one piece.
        let weights = stacks.iter().map(|it| it.f_unbind(0)).collect::<Result<Vec<_>, _>>()?;
        let pieces =
            rows.f_split_with_sizes(counts, 0)?.into_iter().enumerate().filter(|(index, _)| counts[*index] > 0);
        let run = |(index, rows): (usize, Tensor)| {
            self.call(&rows, &Vec::from_iter(weights.iter().map(|all| all[index].shallow_clone())))
        };
        Ok(Tensor::f_cat(&pieces.map(run).collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// No rows, with the width, the dtype and the graph of an expert's. Each of the `operands` is this rank's part of the rows or of
    /// a stack, with the whole tensor.
    ///
    /// The closure gets zeros. Only tensors without elements join those to the graph, so not even a NaN gets out of its backward.
    pub(super) fn on_no_rows<'a>(&self, operands: impl Iterator<Item = (&'a Tensor, &'a Tensor)>) -> Result<Tensor> {
        let one_of = |(own, whole): (&Tensor, &Tensor)| {
            let zeros = Tensor::f_zeros(&whole.size()[1..], (own.f_kind()?, own.device()))?;
            Ok(if own.requires_grad() { zeros.f_add(&own.f_narrow(0, 0, 0)?.f_sum(own.f_kind()?)?)? } else { zeros })
        };
        let zeros = operands.map(one_of).collect::<Result<Vec<_>>>()?;
        Ok(self.call(&zeros[0].f_unsqueeze(0)?, &zeros[1..])?.f_narrow(0, 0, 0)?)
    }

    fn call(&self, rows: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let versions = || Vec::from_iter(weights.iter().map(ffi::version));
        let before = versions();
        let result = (self.expert)(rows, weights);
        if self.placing.mesh.is_some() && versions() != before {
            let reason = "the expert writes to its weights, which may be one rank's copy";
            return Err(Error::refused(OP, reason, "Write to the stack before the call"));
        }
        checked(result, rows)
    }

    /// Runs `f` with generators that are seeded from the ranks' stream, and alike on the ranks that have the same `rows`. tch's own
    /// would fall out of step, since the ranks draw for different numbers of rows.
    pub(super) fn with_draws(&self, rows: &Tensor, f: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        let Some(mesh) = &self.placing.mesh else { return f() };
        let (world, mut label) = (mesh.world(), self.label.clone());
        let position = *world.stream().lock();
        let key = world.with_stream(position, || world.next_key(&mut label));
        let seed = self.placing.cut_axes().fold(key, |seed, axis| split_mix(seed, mesh.coords()[axis] as u64));
        let (results, has_drawn) = ffi::with_generators(rows, seed, f)?;
        if has_drawn {
            world.next_key(&mut label);
        }
        Ok(results)
    }

    /// `results` as a function of just those `inputs` that the experts have read on any rank. Backward then makes the same collectives
    /// on all ranks, and an input that no expert has read gets no gradient.
    pub(super) fn tied_to(&self, mut results: Tensor, inputs: &[&Tensor]) -> Result<Tensor> {
        let ExpertLayouts { mesh, tokens, experts } = self.placing;
        let is_spread = !(tokens.is_whole() && experts.is_whole());
        let Some(mesh) = mesh.as_ref().filter(|_| is_spread && grad_enabled()) else { return Ok(results) };
        let (read_here, reads_others) = dependence(&results, inputs)?;
        if reads_others {
            let reason =
                "the expert captures a tensor that needs a gradient, and would get only this rank's share of it";
            return Err(Error::refused(OP, reason, "Expand it to [E, ..] and pass it as a stack, or detach it"));
        }
        // The lowest bit says that an input was read. A rank with rows outvotes those that ran the closure on zeros.
        let has_rows = results.size()[0] > 0;
        let votes = Vec::from_iter(read_here.iter().map(|&is_read| 2 * i64::from(has_rows) + i64::from(is_read)));
        let votes = Tensor::f_from_slice(&votes)?;
        if !tokens.is_absent(mesh.coords()) && inputs.iter().any(|it| it.requires_grad()) {
            for axis in self.placing.cut_axes() {
                mesh.group(axis).all_reduce(self.label, &votes, Reduce::Max)?;
            }
        }
        let read = Vec::<bool>::try_from(votes.f_bitwise_and(1)?.f_to_kind(Kind::Bool)?)?;
        if read_here.iter().zip(&read).any(|(&here, &anywhere)| here && !anywhere) {
            results = results.f_detach()?;
        }
        let read = inputs.iter().zip(read).filter_map(|(&input, is_read)| is_read.then_some(input));
        // Autograd makes zeros of the gradients that are left out here.
        let all = Vec::from_iter([&results].into_iter().chain(read));
        attach(ffi::alias(&results, Some(&results))?, &all, &[], |grad, _, _| Ok(vec![Some(grad.shallow_clone())]))
    }
}

/// `result`, if it is a plain tensor with a row for each of the `rows`.
pub(super) fn checked(result: Tensor, rows: &Tensor) -> Result<Tensor> {
    let count = rows.size()[0];
    let problem = match Info::of(&result) {
        None => "an undefined tensor".into(),
        Some(info) if info.is_wrapper() => "a DTensor; it must take all its weights from the stacks".into(),
        Some(info) if matches!(info.shape(), [rows, _] if *rows == count) => return Ok(result),
        Some(info) => format!("the shape {:?}, and not one row for each", info.shape()),
    };
    Err(Error::invalid(OP, format!("for {count} rows the expert returned {problem}")))
}
