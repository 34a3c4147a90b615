//! Sorting, and searching what is sorted. The sorted dim may be split, as a vocabulary is for top-p sampling.

use tch::{Kind, Tensor};

use super::entry::Table;
use super::selection::by_its_indices;
use super::shuffle::{Arrived, Shuffle, can_shuffle};
use super::site::KernelCall;
use crate::ffi::is_fake_mode;
use crate::rules::patterns::along;
use crate::rules::{Call, KernelKind, Rule, letter, sig};
use crate::{Reduce, Result};

/// The bits of a key that one all-reduce finds.
const DIGIT_BITS: i64 = 4;

pub(super) fn register(table: &mut Table) {
    table.ops("sort").rule(sort_rule).kernel(sort).own_backward(by_its_indices);
    // An element's place is the number of smaller ones, so the ranks' answers add up.
    table
        .ops("searchsorted.Tensor")
        .rule(search_rule)
        .kernel(|site| Ok(vec![site.reduce(site.call_one()?, Reduce::Sum)?]));
}

fn search_rule(call: &Call) -> Rule {
    let signature = match (call.ndim() == 1, call.shape_of(2).is_some()) {
        (true, false) => "s, * -> *",
        (false, false) => "* s, * _ -> * _",
        // A sorter holds global indices.
        (true, true) => "_, *, _ -> *",
        (false, true) => "* _ -> * _",
    };
    sig(signature).exchanging(KernelKind::Exchanging, &[letter('s')])
}

fn sort_rule(call: &Call) -> Option<Rule> {
    let dim = call.dim("dim")?;
    if !can_shuffle(&call.operands[0].layout, dim) {
        return Some(along(call.ndim(), &[dim]));
    }
    Some(along(call.ndim(), &[]).exchanging(KernelKind::Exchanging, &[dim]))
}

/// A stable sort whose results are split as its operand is. Each rank sorts its own elements, sends each to the rank that is
/// to hold it, and sorts what arrives.
fn sort(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    // Where the elements go depends on values, and the results' shapes do not.
    if is_fake_mode() {
        return site.call();
    }
    let (shuffle, descending) = (Shuffle::of(site), site.int("descending") == Some(1));
    let values = shuffle.matrix(&site.first())?;
    let (keys, bits) = integer_keys(&values)?;
    let (keys, order) = if descending { keys.f_bitwise_not()? } else { keys }.f_sort_stable(true, 1, false)?;

    let places = Tensor::f_arange(shuffle.width, (Kind::Int64, keys.device()))?.f_expand_as(&keys)?;
    let receivers = count_below(&split_points(site, &shuffle, &keys, bits)?, &places, true)?;
    let (columns, values) = (order.f_add_scalar(shuffle.start())?, values.f_gather(1, &order, false)?);
    let Arrived { rows, columns, values } = shuffle.send(&receivers, &columns, Some(&values))?;

    // Equal elements arrive in the order of their columns, and both sorts keep that.
    let by_row = rows.f_argsort_stable(true, 0, false)?;
    let in_rows = |flat: &Tensor| shuffle.matrix(&flat.f_index_select(0, &by_row)?);
    let (values, order) = in_rows(&values.expect("they were sent"))?.f_sort_stable(true, 1, descending)?;
    let (columns, shape) = (in_rows(&columns)?.f_gather(1, &order, false)?, site.result_shape());
    Ok(vec![values.f_reshape(&shape[..])?, columns.f_reshape(&shape[..])?])
}

/// Signed integers that compare as `sort` compares the values, and how many bits they have.
fn integer_keys(values: &Tensor) -> Result<(Tensor, i64)> {
    let is_wide = values.f_kind()?.elt_size_in_bytes() == 8;
    let (float, integer, bits) = if is_wide { (Kind::Double, Kind::Int64, 64) } else { (Kind::Float, Kind::Int, 32) };
    if !values.f_is_floating_point()? {
        return Ok((values.f_to_kind(Kind::Int64)?, bits));
    }
    // The bits of a positive float grow with it. NaN comes after all numbers, and -0 equals 0.
    let magnitudes = values.f_to_kind(float)?.f_abs()?.f_contiguous()?.f_view_dtype(integer)?.f_to_kind(Kind::Int64)?;
    let keys = magnitudes.f_neg()?.f_where_self(&values.f_lt(0)?, &magnitudes)?;
    Ok((keys.f_masked_fill(&values.f_isnan()?, i64::MAX >> (64 - bits))?, bits))
}

/// For each of the `probes`, how many elements of its row of `sorted` are smaller, or else smaller `or_equal`.
fn count_below(sorted: &Tensor, probes: &Tensor, or_equal: bool) -> Result<Tensor> {
    let side = if or_equal { "right" } else { "left" };
    Ok(probes.f_contiguous()?.f_searchsorted(&sorted.f_contiguous()?, false, or_equal, side, None::<Tensor>)?)
}

/// Per row and per boundary between two members, how many of this rank's sorted `keys` belong before the boundary.
///
/// Let two ranks hold `[1, 5, 5]` and `[2, 5, 9]`, so the boundary is at 3. A radix select finds the key at that place, 5: it
/// is the greatest that has at most 3 smaller keys. Two keys are smaller, so one 5 goes before the boundary, and that is the first
/// rank's. The ranks' answers are 2 and 1.
fn split_points(site: &KernelCall, shuffle: &Shuffle, keys: &Tensor, bits: i64) -> Result<Tensor> {
    let (boundaries, options) = (shuffle.boundaries()?, (Kind::Int64, keys.device()));
    let digits = Tensor::f_arange_start(1, 1 << DIGIT_BITS, options)?;
    let mut pivots = Tensor::f_full([shuffle.rows, boundaries.size1()?], i64::MIN >> (64 - bits), options)?;
    for shift in (0..bits / DIGIT_BITS).rev().map(|digit| digit * DIGIT_BITS) {
        let probes = pivots.f_unsqueeze(2)?.f_add(&digits.f_mul_scalar(1i64 << shift)?)?;
        let smaller = site.reduce(count_below(keys, &probes.f_flatten(1, 2)?, false)?, Reduce::Sum)?;
        let fitting = smaller.f_view_as(&probes)?.f_le_tensor(&boundaries.f_unsqueeze(1)?)?;
        pivots = pivots.f_add(&fitting.f_sum_dim_intlist(2, false, Kind::Int64)?.f_mul_scalar(1i64 << shift)?)?;
    }
    let smaller = count_below(keys, &pivots, false)?;
    let equal = count_below(keys, &pivots, true)?.f_sub(&smaller)?;
    let all = site.stack(&Tensor::f_stack(&[&smaller, &equal], 0)?)?;
    let all_smaller = all.f_select(1, 0)?.f_sum_dim_intlist(0, false, None)?;
    let earlier_equal = all.f_select(1, 1)?.f_narrow(0, 0, shuffle.member as i64)?.f_sum_dim_intlist(0, false, None)?;
    let room = boundaries.f_sub(&all_smaller)?.f_sub(&earlier_equal)?.f_clamp_min(0)?;
    Ok(smaller.f_add(&room.f_minimum(&equal)?)?)
}
