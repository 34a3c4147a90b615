//! Reductions, scans, sorts and the ops that normalise along dims.

use super::{along, dims, unary, without};
use crate::layout::Reduce;
use crate::rules::rule::{When, sig};
use crate::rules::{Call, Kernel, Rule, Table};

/// The patterns of a reduction over `reduced`, which may be cut unless they are to be `whole`.
fn over(call: &Call, reduced: &[usize], whole: bool) -> Rule {
    let kept = dims(call.ndim(), reduced);
    let output = if call.flag("keepdim") { kept.clone() } else { without(&kept, reduced) };
    unary(if whole { kept } else { dims(call.ndim(), &[]) }, output)
}

fn reduction(call: &Call) -> Option<Rule> {
    Some(over(call, &call.dims("dim")?, false))
}

fn exchanging(call: &Call, kernel: Kernel) -> Option<Rule> {
    Some(reduction(call)?.exchanging(kernel, &call.dims("dim")?))
}

/// For `any` and `all` an empty list names no dim.
fn logical(call: &Call, op: Reduce) -> Option<Rule> {
    Some(if call.ints("dim") == Some(&[]) { sig("* -> *") } else { reduction(call)?.combine(op) })
}

pub(crate) fn softmax(call: &Call) -> Option<Rule> {
    let kernel = if call.name.ends_with("backward_data") { Kernel::SoftmaxBackward } else { Kernel::Softmax };
    Some(Rule { alike: true, ..along(call.ndim(), &[]).exchanging(kernel, &call.dims("dim")?) })
}

pub(crate) fn cumsum(call: &Call) -> Option<Rule> {
    Some(along(call.ndim(), &[]).exchanging(Kernel::Cumsum, &[call.dim("dim")?]))
}

pub(crate) fn with_index(call: &Call) -> Option<Rule> {
    exchanging(call, Kernel::WithIndex)
}

pub(crate) fn histc(_: &Call) -> Option<Rule> {
    Some(Rule { stays_partial: true, ..sig("* -> _").kernel(Kernel::Histogram, When::AnyCut) })
}

/// Each rank offers `k` candidates, which beats a gather only where they are few.
fn top_k(call: &Call) -> Option<Rule> {
    let (dim, k) = (call.dim("dim")?, call.int("k")?);
    let few = call.shape().get(dim).is_some_and(|size| (1..=size / 2).contains(&k));
    let exchanging = || unary(dims(call.ndim(), &[]), dims(call.ndim(), &[dim])).exchanging(Kernel::TopK, &[dim]);
    Some(if few { exchanging() } else { along(call.ndim(), &[dim]) })
}

pub(super) fn register(table: &mut Table) {
    table.rule("sum", |call| Some(reduction(call)?.linear_in(0)));
    table.rule("nansum count_nonzero linalg__powsum", reduction);
    table.rule("mean", |call| Some(reduction(call)?.linear_in(0).kernel(Kernel::Mean, When::Cut(call.dims("dim")?))));
    table.rule("amax max.default", |call| Some(reduction(call)?.combine(Reduce::Max)));
    table.rule("amin min.default", |call| Some(reduction(call)?.combine(Reduce::Min)));
    table
        .rule("aminmax", |call| Some(Rule { combine: vec![Some(Reduce::Min), Some(Reduce::Max)], ..reduction(call)? }));
    table.rule("any", |call| logical(call, Reduce::Max));
    table.rule("all", |call| logical(call, Reduce::Min));
    table.rule("prod logsumexp norm linalg_vector_norm", |call| exchanging(call, Kernel::Twice));
    table.rule("var std var_mean std_mean", |call| exchanging(call, Kernel::Variance));
    table.rule("max.dim min.dim argmax argmin", with_index);
    table.rule("_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data", softmax);
    table.rule("cumsum", cumsum);
    table.rule("histc", histc);
    table.rule("kthvalue mode median.dim nanmedian.dim", |call| Some(over(call, &[call.dim("dim")?], true)));
    table.rule("sort cumprod cummax cummin logcumsumexp glu glu_backward linalg_cross", |call| {
        Some(along(call.ndim(), &[call.dim("dim")?]))
    });
    table.rule("topk", top_k);
    table.decompose("dist");
}
