//! Pointwise ops, casts and factories.

use tch::Tensor;

use super::entry::Table;
use super::site::KernelCall;
use crate::rules::Algebra;
use crate::rules::patterns::{dims, unary};
use crate::rules::{Call, KernelKind, Number, Rule, Size, Token, When, letter, sig};
use crate::tensor::deferred::Filler;
use crate::tensor::regions::index_tensor;
use crate::{Reduce, Result};

pub(super) fn register(table: &mut Table) {
    // These lack libtorch's pointwise tag, the last two only in its older versions.
    table
        .ops(
            "complex polar __irshift__ __ilshift__ hardswish hardswish_backward hardsigmoid_backward
             hardshrink_backward hardtanh_backward elu_backward leaky_relu_backward softplus_backward
             softshrink_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward
             _add_relu _masked_scale copy.default leaky_relu _conj_physical",
        )
        .rule(pointwise);
    table.ops("eq ne abs").quirk(|it| it.prints = true);
    table.ops("floor_divide").rule(pointwise).quirk(|it| it.divides = true);
    table.ops("fill").rule(pointwise).algebra(Algebra::Constant).quirk(|it| it.is_deferrable = true);
    table.ops("zero").rule(linear).algebra(Algebra::Constant).quirk(|it| it.is_deferrable = true);
    table.ops("neg").rule(linear).algebra(Algebra::Multiple);
    table.ops("clone").rule(linear).algebra(Algebra::Same);
    table.ops("_to_copy").rule(linear).algebra(Algebra::Cast).quirk(|it| (it.is_deferrable, it.prints) = (true, true));
    table.ops("add.Tensor").rule(sum).algebra(Algebra::Terms(Reduce::Sum));
    table.ops("add.Scalar").algebra(Algebra::Terms(Reduce::Sum));
    table.ops("sub.Tensor").rule(sum).algebra(Algebra::Difference);
    table.ops("sub.Scalar").algebra(Algebra::Difference);
    table.ops("rsub.Tensor").rule(sum);
    table.ops("maximum").algebra(Algebra::Terms(Reduce::Max));
    table.ops("minimum").algebra(Algebra::Terms(Reduce::Min));
    table
        .ops("copy_")
        .rule(sum)
        .algebra(Algebra::Same)
        .quirk(|it| (it.assigns, it.prints, it.reads_to_host) = (true, true, true));
    table.ops("mul").rule(|call| scaling(call, &[Number::Finite, Number::Zero])).algebra(Algebra::Multiple);
    table.ops("div.Tensor div.Scalar").rule(|call| scaling(call, &[Number::Finite])).algebra(Algebra::Multiple);

    table.ops("empty zeros").quirk(|it| it.filler = Some(Filler("zero_", &[])));
    table.ops("ones").quirk(|it| it.filler = Some(Filler("fill_.Scalar", &[1.0])));
    table
        .ops("empty_like zeros_like ones_like full_like")
        .rule(|_| Rule { unread: true, ..sig("* -> *") })
        .algebra(Algebra::Constant);
    table.ops("new_empty new_zeros new_ones new_full").rule(new_like).algebra(Algebra::Constant);
    table.ops("new_empty_strided").rule(|call| {
        let rule = new_like(call)?;
        Some(if rule.sizes.is_empty() { rule } else { rule.size("stride", Size::OutputStrides) })
    });

    table.ops("tril").rule(triangle_rule).kernel(|site| triangle(site, Tensor::f_gt_tensor));
    table.ops("triu").rule(triangle_rule).kernel(|site| triangle(site, Tensor::f_lt_tensor));
    table.ops("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor").rule(|_| sig("*, ~ -> *"));
}

/// The rule of every op that libtorch tags as pointwise.
pub(super) fn pointwise(_: &Call) -> Option<Rule> {
    Some(sig("* -> *"))
}

fn linear(_: &Call) -> Rule {
    sig("* -> *").linear_in(0)
}

fn sum(call: &Call) -> Rule {
    match call.number("alpha") {
        Some(Number::Other) => sig("* -> *"),
        _ => sig("* -> *").linear_in_all(&[0, 1]),
    }
}

/// A product or a quotient stays Partial only if its second operand is a scalar of one of the `harmless` classes.
///
/// A tensor factor could hold an infinity, which would turn a rank's zero term into NaN. Keeping a product of tensors
/// Partial would also give each branch of a graph an all-reduce of its own.
fn scaling(call: &Call, harmless: &[Number]) -> Rule {
    let factor = call.number("other").or_else(|| call.slot(1).next()?.number);
    if factor.is_some_and(|factor| harmless.contains(&factor)) { linear(call) } else { sig("* -> *") }
}

/// The result of `new_zeros` and the like keeps the cuts of `self` in the dims whose sizes agree, counted from the right. So
/// keys `[8@dp, 4@tp, 1, 64]` make a cache `[2, 8@dp, 4@tp, 512, 64]`.
fn new_like(call: &Call) -> Option<Rule> {
    let (source, size) = (call.shape(), call.ints("size")?);
    let Some(added) = size.len().checked_sub(source.len()) else {
        return Some(Rule { unread: true, ..sig("~ -> ~") });
    };
    let differing = Vec::from_iter((0..source.len()).filter(|&dim| source[dim] != size[added + dim]));
    let kept = dims(source.len(), &differing);
    let rule = unary(kept.clone(), [vec![Token::Unsplit; added], kept].concat());
    Some(Rule { unread: true, ..rule.size("size", Size::Output) })
}

fn triangle_rule(_: &Call) -> Rule {
    sig("* r c -> * r c").linear_in(0).kernel(KernelKind::Local, When::Cut(vec![letter('r'), letter('c')]))
}

/// Zeroes the elements whose global column is `outside` their row's place on the diagonal.
fn triangle(site: &KernelCall, outside: fn(&Tensor, &Tensor) -> Result<Tensor, tch::TchError>) -> Result<Vec<Tensor>> {
    let x = site.first();
    let (rows, columns) = (index_tensor(&site.owned(x.dim() - 2), &x)?, index_tensor(&site.owned(x.dim() - 1), &x)?);
    let diagonal = rows.f_unsqueeze(1)?.f_add_scalar(site.int("diagonal").unwrap_or(0).min(i64::MAX / 2))?;
    Ok(vec![x.f_masked_fill(&outside(&columns, &diagonal)?, 0)?])
}
