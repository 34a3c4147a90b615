//! Softmax, log-softmax and their backwards. Along a split dim, ranks exchange each row's maximum and sum.

use tch::Tensor;

use super::entry::Table;
use super::loss;
use super::site::{KernelCall, identity, widened};
use crate::rules::patterns::along;
use crate::rules::{Call, KernelKind, Rule};
use crate::{Reduce, Result};

pub(super) fn register(table: &mut Table) {
    table.ops("_softmax").rule(rule).kernel(softmax).quirk(|it| it.known_as = Some("softmax"));
    table.ops("_safe_softmax").rule(rule).kernel(safe_softmax).quirk(|it| it.known_as = Some("softmax"));
    table
        .ops("_log_softmax")
        .rule(rule)
        .kernel(log_softmax)
        .intercept(loss::postpone_log_softmax)
        .quirk(|it| it.known_as = Some("log_softmax"));
    table
        .ops("_softmax_backward_data")
        .rule(rule)
        .kernel(softmax_backward)
        .quirk(|it| it.known_as = Some("softmax_backward"));
    table
        .ops("_log_softmax_backward_data")
        .rule(rule)
        .kernel(log_softmax_backward)
        .intercept(loss::fuse_log_softmax_backward)
        .quirk(|it| it.known_as = Some("log_softmax_backward"));
}

fn rule(call: &Call) -> Option<Rule> {
    Some(Rule { alike: true, ..along(call.ndim(), &[]).exchanging(KernelKind::Exchanging, &call.dims("dim")?) })
}

/// This rank's `x - max`, and per row the global `max` and `sum(exp(x - max))`.
fn statistics(site: &KernelCall) -> Result<[Tensor; 3]> {
    let (x, dims) = (site.first().f_to_kind(site.kind)?, site.dims());
    let x = widened(&x)?;
    let max = if x.numel() == 0 {
        identity(Reduce::Max, &x.f_sum_dim_intlist(&dims[..], true, None)?.size(), x.f_kind()?, x.device())?
    } else {
        x.f_amax(&dims[..], true)?
    };
    // A shard that is all -inf must add nothing, not NaN.
    let shift = max.f_masked_fill(&max.f_isneginf()?, 0.0)?;
    let sum = x.f_sub(&shift)?.f_exp_()?.f_sum_dim_intlist(&dims[..], true, None)?;
    let all = site.stack(&Tensor::f_stack(&[max, sum], 0)?)?;
    let (maxima, sums) = (all.f_select(1, 0)?, all.f_select(1, 1)?);
    let max = maxima.f_amax(0, false)?;
    let sum = maxima.f_sub(&max)?.f_exp_()?.f_mul_(&sums)?.f_sum_dim_intlist(0, false, None)?;
    Ok([x.f_sub(&max)?, max, sum])
}

fn softmax(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let [mut shifted, _, sum] = statistics(site)?;
    Ok(vec![shifted.f_exp_()?.f_div_(&sum)?])
}

/// A row that is all -inf gives zeros.
fn safe_softmax(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let [mut shifted, max, sum] = statistics(site)?;
    Ok(vec![shifted.f_exp_()?.f_div_(&sum)?.f_masked_fill_(&max.f_isneginf()?, 0.0)?])
}

fn log_softmax(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let [mut shifted, _, sum] = statistics(site)?;
    Ok(vec![shifted.f_sub_(&sum.f_log()?)?])
}

fn row_sums(site: &KernelCall, terms: &Tensor) -> Result<Tensor> {
    site.reduce(terms.f_sum_dim_intlist(&site.dims()[..], true, None)?, Reduce::Sum)
}

fn softmax_backward(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (grad, output) = (widened(&site.first())?, widened(&site.tensor("output")?)?);
    Ok(vec![grad.f_sub(&row_sums(site, &grad.f_mul(&output)?)?)?.f_mul_(&output)?])
}

fn log_softmax_backward(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (grad, output) = (widened(&site.first())?, widened(&site.tensor("output")?)?);
    Ok(vec![output.f_exp()?.f_mul_(&row_sums(site, &grad)?.f_neg_()?)?.f_add_(&grad)?])
}
