//! Views, and the ops that copy elements about without arithmetic.

use std::ops::Range;

use tch::Tensor;

use super::entry::Table;
use super::site::KernelCall;
use crate::Result;
use crate::layout::{Ranges, count, gcd, intersect, wrap_dim};
use crate::rules::Algebra;
use crate::rules::patterns::{along, dims, unary, without};
use crate::rules::{Call, KernelKind, Pattern, Rule, Size, Token, When, sig};

pub(super) fn register(table: &mut Table) {
    table.ops("alias detach").rule(|_| sig("* -> *").rearranging()).algebra(Algebra::Same);
    // `storage.rs` needs a view that broadcasts a tensor from its owner. Programs have no use for `lift_fresh`, so it
    // serves.
    table
        .ops("lift_fresh")
        .rule(|_| Rule { on_all_ranks: true, ..sig("* -> *").rearranging() })
        .algebra(Algebra::Same)
        .quirk(|it| it.prints = true);
    table.ops("_conj").rule(|_| sig("* -> *").linear_in(0)).quirk(|it| it.conjugates = true);
    table.ops("_neg_view").rule(|_| sig("* -> *").linear_in(0)).quirk(|it| it.negates = true);
    table.ops("view.dtype").rule(|_| sig("* _ -> * _"));
    table.ops("view_as_real").rule(|_| sig("* -> * _"));
    table.ops("view_as_complex").rule(|_| sig("* _ -> *"));
    table.ops("view").rule(reshape_to_size).quirk(|it| it.prints = true);
    table.ops("_unsafe_view").rule(reshape_to_size).quirk(|it| (it.view, it.prints) = (true, true));
    table.ops("squeeze unsqueeze").rule(reshape_by_kernel).kernel(view_as_result);
    table.ops("_reshape_alias").rule(reshape_by_kernel).kernel(view_as_result).quirk(|it| it.prints = true);
    table.ops("expand").rule(|_| sig("* -> *").rearranging().size("size", Size::Output));
    table.ops("t").rule(|call| swapped(call.ndim(), 0, call.ndim().saturating_sub(1)));
    table.ops("transpose").rule(|call| Some(swapped(call.ndim(), call.dim("dim0")?, call.dim("dim1")?)));
    table.ops("permute").rule(|call| Some(permuted(call.dims("dims")?, call.ndim())));

    table
        .ops("slice")
        .rule(|call| {
            let dim = call.dim("dim")?;
            let size = *call.shape().get(dim)?;
            Some(Rule { slices: vec![bounds(call, size)], ..slice(call, size, dim).rearranging() })
        })
        .quirk(|it| it.prints = true);
    table.ops("slice_backward").rule(|call| {
        let dim = call.dim("dim")?;
        Some(slice(call, *call.ints("input_sizes")?.get(dim)?, dim).linear_in(0).size("input_sizes", Size::Output))
    });
    table
        .ops("slice_scatter")
        .rule(|call| call.dim("dim").and_then(|dim| Some(slice(call, *call.shape().get(dim)?, dim))));
    table.ops("split").rule(|call| split(call, "split_size"));
    table.ops("unsafe_split").rule(|call| split(call, "split_size")).quirk(|it| it.view = true);
    table.ops("split_with_sizes").rule(|call| split(call, "split_sizes"));
    table.ops("unsafe_split_with_sizes").rule(|call| split(call, "split_sizes")).quirk(|it| it.view = true);
    table
        .ops("select")
        .rule(|call| Some(with_row(viewing(dropping(call, call.ndim())?), call, call.shape())))
        .kernel(|site| at_local_row(site, site.layout().owned(0, site.mesh.coords())))
        .algebra(Algebra::Pick)
        .quirk(|it| it.prints = true);
    table.ops("unbind").rule(|call| dropping(call, call.ndim()).map(viewing));
    table
        .ops("select_backward")
        .rule(|call| Some(with_row(view_backward(dropping(call, call.ndim() + 1)?), call, call.ints("input_sizes")?)))
        .kernel(|site| at_local_row(site, site.choice.outputs[0].owned(0, site.mesh.coords())));
    table
        .ops("select_scatter")
        .rule(|call| dropping(call, call.ndim()).map(|(base, part)| Rule::of(vec![base.clone(), part], vec![base])));
    table.ops("diagonal").rule(|call| diagonal(call, call.ndim()).map(viewing));
    table.ops("diagonal_backward").rule(|call| diagonal(call, call.ndim() + 1).map(view_backward));
    table
        .ops("diagonal_scatter")
        .rule(|call| diagonal(call, call.ndim()).map(|(base, part)| Rule::of(vec![base.clone(), part], vec![base])));
    table
        .ops("diag_embed")
        .rule(|call| diagonal(call, call.ndim() + 1).map(|(base, view)| unary(view, base).linear_in(0)));
    table.ops("unfold").rule(|call| Some(viewing(windows(call.ndim(), call.dim("dimension")?))));
    table.ops("unfold_backward").rule(|call| {
        let ndim = call.ints("input_sizes")?.len();
        Some(view_backward(windows(ndim, call.dim_among("dim", ndim)?)))
    });

    table
        .ops("cat")
        .rule(|call| {
            // libtorch skips a 1-D empty tensor, whatever the others' shapes.
            let ndim = call.operands.iter().map(|operand| operand.layout.shape.len()).max()?;
            let rule = along(ndim, &[]).periodic(call.dim_among("dim", ndim)?, 0).linear_in(0);
            // In backward, `cat` undoes a split, so the result keeps the operands' sections. In forward, the result
            // gets a cut that survives more reshapes.
            Some(Rule { joins_sections: call.joins_in_backward, ..rule })
        })
        .algebra(Algebra::Stack)
        .quirk(|it| (it.concatenates, it.prints) = (true, true));
    table
        .ops("stack")
        .rule(|call| dropping(call, call.ndim() + 1).map(|(stacked, each)| unary(each, stacked).linear_in(0)))
        .algebra(Algebra::Stack)
        .quirk(|it| it.prints = true);
    table.ops("repeat").rule(|call| {
        let rule = unary(dims(call.ndim(), &[]), [vec![Token::UnsplitRun], dims(call.ndim(), &[])].concat());
        (0..call.ndim()).fold(rule.linear_in(0), |rule, dim| rule.periodic(dim, 0))
    });
    table.ops("flip").rule(|call| {
        let flipped = call.ints("dims")?.iter().map(|&dim| wrap_dim(dim, call.ndim()).ok());
        Some(along(call.ndim(), &flipped.collect::<Option<Vec<_>>>()?).linear_in(0))
    });
    table.ops("roll").rule(|call| Some(along(call.ndim(), &call.dims("dims")?).linear_in(0)));
    table.ops("constant_pad_nd").rule(|call| {
        let padded = call.ints("pad")?.chunks(2).zip((0..call.ndim()).rev()).filter(|(pad, _)| pad != &[0, 0]);
        Some(along(call.ndim(), &padded.map(|(_, dim)| dim).collect::<Vec<_>>()))
    });
    table.ops("rot90").decompose();
}

fn reshape() -> Rule {
    Rule { reshape: true, ..sig("* -> ~").rearranging() }
}

fn reshape_to_size(_: &Call) -> Rule {
    reshape().size("size", Size::Output)
}

/// For a reshape whose arguments do not give the result's shape, or do not fit a shard.
fn reshape_by_kernel(_: &Call) -> Rule {
    reshape().kernel(KernelKind::Local, When::AnyCut)
}

fn view_as_result(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    Ok(vec![site.first().f_view(&site.result_shape()[..])?])
}

/// Lets `select` leave a row of a tensor of the shape `stack` on the rank that has it. An element of a 1-D tensor goes
/// to all ranks, as from any other op.
fn with_row(rule: Rule, call: &Call, stack: &[i64]) -> Rule {
    let is_row = stack.len() > 1 && call.dim_among("dim", stack.len()) == Some(0);
    let row = call.int("index").filter(|_| is_row).map(|index| if index < 0 { index + stack[0] } else { index });
    Rule { row, ..rule.kernel(KernelKind::Local, When::Cut(vec![])) }
}

/// Runs the op with its index counted among the rows that this rank owns.
fn at_local_row(site: &mut KernelCall, owned: Ranges) -> Result<Vec<Tensor>> {
    let rows = site
        .choice
        .inputs
        .iter()
        .chain(&site.choice.outputs)
        .max_by_key(|it| it.shape.len())
        .map_or(1, |it| it.shape[0]);
    let before = 0..site.int("index").unwrap_or(0).rem_euclid(rows);
    site.set("index", count(&intersect(&owned, &[before])));
    site.call()
}

fn permuted(order: impl IntoIterator<Item = usize>, ndim: usize) -> Rule {
    unary(dims(ndim, &[]), order.into_iter().map(Token::Label).collect()).rearranging()
}

fn swapped(ndim: usize, a: usize, b: usize) -> Rule {
    let mut order: Vec<usize> = (0..ndim.max(1)).collect();
    order.swap(a, b);
    permuted(order.into_iter().take(ndim), ndim)
}

/// The range that a slice takes of a dim of `size`, ignoring its step.
fn bounds(call: &Call, size: i64) -> Range<i64> {
    let bound = |name, default| {
        call.int(name).map_or(default, |at| if at < 0 { at.saturating_add(size) } else { at }.clamp(0, size))
    };
    bound("start", 0)..bound("end", size)
}

/// A slice of a dim of `size` keeps the cuts whose periods it does not break.
fn slice(call: &Call, size: i64, dim: usize) -> Rule {
    let Range { start, end } = bounds(call, size);
    match call.int("step") {
        Some(1) if (start, end) == (0, size) => along(call.ndim(), &[]),
        Some(1) if start < end => along(call.ndim(), &[])
            .periodic(dim, gcd(start, end))
            .size("start", Size::Scaled([start][..].into(), dim))
            .size("end", Size::Scaled([end][..].into(), dim)),
        _ => along(call.ndim(), &[dim]),
    }
}

fn split(call: &Call, argument: &'static str) -> Option<Rule> {
    let (dim, sizes) = (call.dim("dim")?, call.ints(argument)?);
    let size = *call.shape().get(dim)?;
    let sizes: Vec<i64> = sizes.iter().map(|&piece| piece.min(size)).collect();
    let rule = along(call.ndim(), &[]).periodic(dim, sizes.iter().fold(0, |a, &b| gcd(a, b)));
    // A single size, as `split` has, repeats until the dim is covered.
    let pieces = sizes
        .iter()
        .cycle()
        .take_while(|&&piece| piece > 0)
        .scan(0, |end, piece| (*end < size).then(|| std::mem::replace(end, size.min(*end + piece))..*end));
    let rule = Rule { slices: pieces.collect(), ..rule };
    Some(rule.size(argument, Size::Scaled(sizes.into(), dim)).rearranging())
}

/// The patterns of a tensor of `ndim` dims and of its diagonal.
fn diagonal(call: &Call, ndim: usize) -> Option<(Pattern, Pattern)> {
    let taken = [call.dim_among("dim1", ndim)?, call.dim_among("dim2", ndim)?];
    Some((dims(ndim, &taken), [without(&dims(ndim, &[]), &taken), vec![Token::Unsplit]].concat()))
}

/// The patterns of a tensor of `ndim` dims and of what is left without the dim that the call names.
fn dropping(call: &Call, ndim: usize) -> Option<(Pattern, Pattern)> {
    let dim = [call.dim_among("dim", ndim)?];
    Some((dims(ndim, &dim), without(&dims(ndim, &[]), &dim)))
}

fn windows(ndim: usize, dim: usize) -> (Pattern, Pattern) {
    (dims(ndim, &[dim]), dims(ndim + 1, &[dim, ndim]))
}

/// The backward of a view puts the gradient into zeros of `input_sizes`.
fn view_backward((base, view): (Pattern, Pattern)) -> Rule {
    unary(view, base).linear_in(0).size("input_sizes", Size::Output)
}

fn viewing((base, view): (Pattern, Pattern)) -> Rule {
    unary(base, view).rearranging()
}
