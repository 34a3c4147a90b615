//! Random values addressed by global position, so that they depend on neither the mesh nor the layout.
//!
//! Each op takes the next key from the world's stream. The value at row-major position `i` is made from the `i`th
//! output of SplitMix64 seeded with that key, which can be computed without the outputs before it. Each distribution
//! is written twice, for a number on the CPU and for a tensor on a GPU, and both give the same values. Dropout
//! has a [cheaper generator](coins) of the same kind.

mod bits;
mod coins;
mod draw;
mod multinomial;

use std::f64::consts::TAU;

use tch::{Kind, Tensor};

use self::bits::Bits;
use self::draw::{draw, draw_by_position};
use super::entry::Table;
use super::site::KernelCall;
use crate::Result;
use crate::ffi::devices::upload;
use crate::mesh::split_mix;
use crate::rules::{Call, KernelKind, Rule, When, sig};
use crate::tensor::deferred::Filler;

pub(super) fn register(table: &mut Table) {
    table.ops("rand").quirk(|it| it.filler = Some(Filler("uniform_", &[0.0, 1.0])));
    table.ops("randn").quirk(|it| it.filler = Some(Filler("normal_", &[0.0, 1.0])));
    table.ops("uniform_").rule(by_position).kernel(uniform).quirk(|it| it.is_deferrable = true);
    table.ops("normal_").rule(by_position).kernel(|site| Ok(vec![normal(site)?])).quirk(|it| it.is_deferrable = true);
    table.ops("log_normal_").rule(by_position).kernel(|site| Ok(vec![normal(site)?.f_exp_()?]));
    table.ops("exponential_").rule(by_position).kernel(exponential);
    table.ops("bernoulli_").rule(by_position).kernel(bernoulli);
    table.ops("random_.from random_.to").rule(by_position).kernel(integers);
    table.ops("multinomial").rewrite(multinomial::multinomial);
    table.ops("native_dropout").rule(by_position).kernel(dropout);
    table
        .ops(
            "exponential.default log_normal.default uniform.default normal_functional bernoulli.default bernoulli.p
             bernoulli.Tensor rand_like randn_like randint_like",
        )
        .decompose();
}

fn by_position(call: &Call) -> Option<Rule> {
    (!call.operands[0].complex).then(|| sig("* -> *").kernel(KernelKind::Everywhere, When::Always))
}

/// A number in `[0, 1)` with this many binary digits.
fn unit(bits: u64, digits: u32) -> f64 {
    (bits >> (64 - digits)) as f64 / (1u64 << digits) as f64
}

/// The number of significant binary digits in the dtype.
fn digits(kind: Kind) -> u32 {
    match kind {
        Kind::Bool => 1,
        Kind::Int8 => 7,
        Kind::BFloat16 | Kind::Uint8 => 8,
        Kind::Half => 11,
        Kind::Int16 => 15,
        Kind::Float => 24,
        Kind::Int => 31,
        Kind::Int64 => 63,
        _ => 53,
    }
}

fn number(site: &KernelCall, name: &str) -> f64 {
    site.float(name).unwrap_or(0.0)
}

/// New memory with the first operand's local shape.
fn fresh(site: &KernelCall, kind: Kind) -> Result<Tensor> {
    Ok(Tensor::f_empty(site.first().size(), (kind, site.first().device()))?)
}

/// The tensor to draw into, for an op that fills its first operand: the operand itself, if it is contiguous.
fn target(site: &KernelCall) -> Result<Tensor> {
    if site.first().is_contiguous() { Ok(site.first()) } else { fresh(site, site.kind) }
}

fn uniform(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (from, to, digits) = (number(site, "from"), number(site, "to"), digits(site.kind));
    let mut values = draw(
        site,
        target(site)?,
        |bits| from + (to - from) * unit(bits, digits),
        |bits| Ok(bits.unit(digits)?.f_mul_scalar_(to - from)?.f_add_scalar_(from)?),
    )?;
    // Rounding to the dtype can give `to`, which the range excludes.
    Ok(vec![values.f_masked_fill_(&values.f_eq(to)?, from)?])
}

fn exponential(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let rate = number(site, "lambd");
    let on_gpu = |bits: Bits| Ok(bits.unit(53)?.f_neg_()?.f_log1p_()?.f_div_scalar_(-rate)?);
    Ok(vec![draw(site, target(site)?, |bits| -(-unit(bits, 53)).ln_1p() / rate, on_gpu)?])
}

fn normal(site: &mut KernelCall) -> Result<Tensor> {
    let (mean, deviation) = (number(site, "mean"), number(site, "std"));
    let gauss = |bits| (-2.0 * (1.0 - unit(bits, 53)).ln()).sqrt() * (TAU * unit(split_mix(bits, 0), 53)).cos();
    draw(
        site,
        target(site)?,
        |bits| mean + deviation * gauss(bits),
        |bits| {
            let mut radius = bits.unit(53)?.f_neg_()?.f_add_scalar_(1)?.f_log_()?.f_mul_scalar_(-2)?.f_sqrt_()?;
            let angle = bits.next()?.unit(53)?.f_mul_scalar_(TAU)?.f_cos_()?;
            Ok(radius.f_mul_(&angle)?.f_mul_scalar_(deviation)?.f_add_scalar_(mean)?)
        },
    )
}

fn integers(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (from, digits) = (i128::from(site.int("from").unwrap_or(0)), digits(site.kind));
    let range = (site.int("to").map_or(1 << digits, i128::from) - from) as u128;
    // Rounding to the nearest number of the dtype could leave the range.
    let floor = |value: i128| {
        let spare = (i128::BITS - value.unsigned_abs().leading_zeros()).saturating_sub(digits);
        value >> spare << spare
    };
    let least = -floor(-from);
    let value = |bits| floor(from + ((u128::from(bits) * range) >> 64) as i128).max(least) as i64;
    let on_gpu = |bits: Bits| {
        let values = bits.below(range as u64)?.f_add_scalar_(from as i64)?;
        // The number of low bits to clear is the number of powers of two, from `2^digits` up, that the value reaches.
        let exponents = Tensor::f_arange_start(i64::from(digits), 63, (Kind::Int64, values.device()))?;
        let powers = exponents.f_ones_like()?.f_bitwise_left_shift(&exponents)?;
        let spare = values.f_abs()?.f_contiguous()?.f_bucketize(&powers, false, true)?;
        Ok(values.f_bitwise_right_shift(&spare)?.f_bitwise_left_shift(&spare)?.f_clamp_min(least as i64)?)
    };
    Ok(vec![draw(site, target(site)?, value, on_gpu)?])
}

/// Fills `out` with ones with the probability `chance`, and else with zeros.
fn draw_bernoulli(site: &mut KernelCall, out: Tensor, chance: f64) -> Result<Tensor> {
    if coins::CHANCES.contains(&chance) {
        let on_cpu = |key, position| coins::on_cpu(key, position, chance);
        return draw_by_position(site, out, on_cpu, |key, positions| coins::on_gpu(key, positions, chance));
    }
    draw(site, out, |bits| unit(bits, 53) < chance, |bits| bits.unit_is_below(chance))
}

fn dropout(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let keep = if site.int("train") == Some(0) { 1.0 } else { 1.0 - number(site, "p") };
    let mask = draw_bernoulli(site, fresh(site, Kind::Bool)?, keep)?;
    // Backward is the same product, and libtorch has one kernel for it.
    Ok(vec![Tensor::f_native_dropout_backward(&site.first(), &mask, if keep == 0.0 { 0.0 } else { 1.0 / keep })?, mask])
}

fn bernoulli(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let chance = number(site, "p");
    Ok(vec![match site.optional("p") {
        Some(chances) => {
            let units = draw(site, fresh(site, Kind::Double)?, |bits| unit(bits, 53), |bits| bits.unit(53))?;
            units.f_lt_tensor(&upload(&chances, units.device())?)?
        }
        None => draw_bernoulli(site, target(site)?, chance)?,
    }])
}
