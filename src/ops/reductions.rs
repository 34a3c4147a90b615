//! Reductions. An op has a kernel if the ranks' results do not simply combine by a sum, maximum or minimum.

use tch::{Kind, TchError, Tensor};

use super::entry::Table;
use super::site::{KernelCall, accumulator};
use crate::ffi::Value;
use crate::rules::Algebra;
use crate::rules::patterns::{reduction, reduction_by};
use crate::rules::{Call, KernelKind, Rule, When, sig};
use crate::{Reduce, Result};

pub(super) fn register(table: &mut Table) {
    table.ops("sum").rule(|call| Some(reduction(call)?.linear_in(0))).algebra(Algebra::Total(Some(Reduce::Sum)));
    table.ops("nansum count_nonzero linalg__powsum").rule(reduction);
    table
        .ops("mean")
        .rule(|call| Some(reduction(call)?.linear_in(0).kernel(KernelKind::Local, When::Cut(call.dims("dim")?))))
        .kernel(mean)
        .algebra(Algebra::Total(Some(Reduce::Sum)));
    table
        .ops("amax max.default")
        .rule(|call| Some(reduction(call)?.combine(Reduce::Max)))
        .algebra(Algebra::Total(Some(Reduce::Max)));
    table
        .ops("amin min.default")
        .rule(|call| Some(reduction(call)?.combine(Reduce::Min)))
        .algebra(Algebra::Total(Some(Reduce::Min)));
    table
        .ops("aminmax")
        .rule(|call| Some(Rule { combine: vec![Some(Reduce::Min), Some(Reduce::Max)], ..reduction(call)? }));
    table.ops("any").rule(|call| logical(call, Reduce::Max));
    table.ops("all").rule(|call| logical(call, Reduce::Min));
    table.ops("prod").rule(combined).kernel(product);
    table
        .ops("logsumexp")
        .rule(combined)
        .kernel(|site| in_two_stages(site, f64::NEG_INFINITY, |all| all.f_logsumexp(0, false)));
    table.ops("norm linalg_vector_norm").rule(combined).kernel(norm).algebra(Algebra::Total(None));
    table.ops("var var_mean").rule(combined).kernel(|site| variance(site, Ok));
    table.ops("std std_mean").rule(combined).kernel(|site| variance(site, |variance| variance.f_sqrt()));
    table.ops("histc").rule(histc_rule).kernel(histc);
    table.ops("dist").decompose();
}

/// For `any` and `all` an empty list names no dim.
fn logical(call: &Call, op: Reduce) -> Option<Rule> {
    Some(if call.ints("dim") == Some(&[]) { sig("* -> *") } else { reduction(call)?.combine(op) })
}

fn combined(call: &Call) -> Option<Rule> {
    reduction_by(call, KernelKind::Reducing)
}

fn mean(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let dims = site.dims();
    let sum = site.first().f_to_kind(site.kind)?.f_sum_dim_intlist(&dims[..], true, accumulator(site.kind))?;
    Ok(vec![sum.f_div_scalar(site.count(&dims))?.f_reshape(&site.result_shape()[..])?])
}

/// Runs the op on this rank's part, and then `again` along dim 0 of all ranks' results: a product of products is the
/// product, and likewise for norms and logsumexp. A rank that holds nothing gives `neutral`.
fn in_two_stages(
    site: &KernelCall,
    neutral: f64,
    again: impl FnOnce(&Tensor) -> Result<Tensor, TchError>,
) -> Result<Vec<Tensor>> {
    let own = if site.first().numel() == 0 { site.filled(neutral)? } else { site.call_one()? };
    Ok(vec![again(&site.stack(&own)?)?])
}

/// A rank's product can leave the range of f16 where the whole product does not.
fn product(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    if site.kind == Kind::Half {
        site.set("self", site.first().f_to_kind(Kind::Half)?.f_to_kind(Kind::Float)?);
        site.set("dtype", Value::none());
        site.kind = Kind::Float;
    }
    in_two_stages(site, 1.0, |all| all.f_prod_dim_int(0, false, site.kind))
}

fn norm(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    match site.float("ord").or(site.float("p")).unwrap_or(2.0) {
        // The 0-norm counts the elements that are not zero.
        0.0 => in_two_stages(site, 0.0, |all| all.f_sum_dim_intlist(0, false, site.kind)),
        order => in_two_stages(site, if order < 0.0 { f64::INFINITY } else { 0.0 }, |all| {
            all.f_norm_scalaropt_dim(order, 0, false)
        }),
    }
}

/// Finds the global mean first, because a sum of squares about zero cancels badly. Like libtorch on a CPU, it works in
/// f64.
fn variance(site: &KernelCall, finish: fn(Tensor) -> Result<Tensor, TchError>) -> Result<Vec<Tensor>> {
    let (x, dims) = (site.first(), site.dims());
    let (count, wide) = (site.count(&dims), if x.f_is_complex()? { Kind::ComplexDouble } else { Kind::Double });
    let total = |terms: &Tensor| site.reduce(terms.f_sum_dim_intlist(&dims[..], true, None)?, Reduce::Sum);
    let mut x = x.f_to_dtype(wide, false, true)?;
    let mean = total(&x)?.f_div_scalar(count)?;
    let mut distances = if wide == Kind::Double { x.f_sub_(&mean)? } else { x.f_sub_(&mean)?.f_abs()? };
    let squares = total(&distances.f_square_()?)?;
    let variance = squares.f_div_scalar((count - site.float("correction").unwrap_or(1.0)).max(0.0))?;
    [finish(variance)?, mean].iter().map(|result| Ok(result.f_reshape(&site.result_shape()[..])?)).collect()
}

fn histc_rule(_: &Call) -> Rule {
    Rule { stays_partial: true, ..sig("* -> _").kernel(KernelKind::Everywhere, When::AnyCut) }
}

/// With no range given, the ranks first find the global one.
fn histc(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let x = site.first();
    if site.float("min") == site.float("max") && !site.layout().shape.contains(&0) {
        let ends = if x.numel() == 0 {
            Tensor::f_full([2], f64::NEG_INFINITY, (Kind::Double, x.device()))?
        } else {
            Tensor::f_stack(&[x.f_min()?.f_to_kind(Kind::Double)?.f_neg()?, x.f_max()?.f_to_kind(Kind::Double)?], 0)?
        };
        let ends = site.reduce(ends, Reduce::Max)?;
        site.set("min", -ends.f_double_value(&[0])?);
        site.set("max", ends.f_double_value(&[1])?);
        // If all values are equal, the op widens the range around the local values. So an empty shard borrows that
        // value.
        if site.float("min") == site.float("max") && x.numel() == 0 {
            site.set("self", ends.f_get(1)?.f_to_kind(site.kind)?);
            return Ok(vec![site.call_one()?.f_zeros_like()?]);
        }
    }
    site.call()
}
