//! Weight, layer, RMS, group and batch norm. Across a split batch, ranks exchange a few statistics per channel.

use tch::{Kind, Tensor};

use super::backward::whole_if;
use super::entry::Table;
use super::site::{KernelCall, widened};
use crate::ffi::{Op, Value, Values};
use crate::layout::Cut;
use crate::rules::patterns::{along, dims};
use crate::rules::{Call, KernelKind, Rule, Size, Token, letter, sig};
use crate::tensor::Shard;
use crate::{Reduce, Result};

const STATISTICS: &[&str] = &["running_mean", "running_var"];

pub(super) fn register(table: &mut Table) {
    table.ops("_weight_norm_interface _weight_norm_interface_backward").rule(weight_norm);
    table.ops("native_layer_norm").rule(|call| trailing_norm(call, 1, 3));
    table.ops("native_layer_norm_backward").rule(|call| trailing_norm(call, 4, 1));
    table
        .ops("rms_norm")
        .rule(|call| trailing_norm(call, 1, 1))
        .whole_in_inference(|op, arguments| whole_if(!splits_normalized_dims(arguments), op, arguments))
        .faster(super::rms_norm::on_cpu);
    table.ops("_fused_rms_norm").rule(|call| trailing_norm(call, 1, 2)).redirect(unfused);
    table.ops("_fused_rms_norm_backward").rule(|call| trailing_norm(call, 3, 1));
    table.ops("native_group_norm").rule(|call| group_norm(call, "n ~, ~ -> n ~"));
    table.ops("native_group_norm_backward").rule(|call| group_norm(call, "n ~, n ~, n ~, n ~, ~ -> n ~, ~"));
    table
        .ops("native_batch_norm _native_batch_norm_legit")
        .rule(batch_norm_rule)
        .kernel(batch_norm)
        .quirk(|it| it.also_writes = STATISTICS);
    table.ops("cudnn_batch_norm miopen_batch_norm").redirect(as_native).quirk(|it| it.also_writes = STATISTICS);
    table.ops("batch_norm_update_stats").quirk(|it| it.also_writes = STATISTICS);
    // In a pipeline, the stages have updated the running statistics different numbers of times when they reach
    // backward.
    table
        .ops("native_batch_norm_backward")
        .rule(batch_norm_backward_rule)
        .kernel(batch_norm_backward)
        .quirk(|it| it.ignores_in_training = STATISTICS);
}

fn weight_norm(call: &Call) -> Option<Rule> {
    let kept = call.dim("dim")?;
    let alike = call.operands.iter().all(|operand| operand.layout.shape.len() == call.ndim());
    alike.then(|| along(call.ndim(), &(0..call.ndim()).filter(|&dim| dim != kept).collect::<Vec<_>>()))
}

/// A norm over trailing dims: the first `rows` operands and `row_results` results have the leading dims too.
fn trailing_norm(call: &Call, rows: usize, row_results: usize) -> Option<Rule> {
    let leading = call.ndim().checked_sub(call.ints("normalized_shape")?.len())?;
    let row = [dims(leading, &[]), vec![Token::UnsplitRun]].concat();
    let patterns = |count| [vec![row.clone(); count], vec![vec![Token::UnsplitRun]]].concat();
    Some(Rule::of(patterns(rows), patterns(row_results)))
}

/// Only CUDA has the fused kernel. It would also gather a normalized dim that is split, where libtorch's pieces reduce one number
/// per row.
fn unfused(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let is_fused =
        op.composite || op.tensor(arguments, "input")?.device().is_cuda() && !splits_normalized_dims(arguments);
    if is_fused { Ok(None) } else { op.decompose(arguments).map(Some) }
}

/// For an op whose arguments begin with the input and the normalized shape. A weight counts too, since all its dims are normalized.
fn splits_normalized_dims(arguments: &[Value]) -> bool {
    for tensor in arguments.iter().filter_map(Value::tensor) {
        let leading = tensor.dim().saturating_sub(arguments[1].items().len());
        let Some(shard) = tensor.info().payload::<Shard>() else { continue };
        let splits = |(axis, cut): (usize, Cut)| cut.dim >= leading && !shard.sharding.fsdp_axes.contains(axis);
        if !shard.sharding.unsplit && shard.layout(&tensor.size()).cuts().any(splits) {
            return true;
        }
    }
    false
}

fn group_norm(call: &Call, signature: &str) -> Option<Rule> {
    Some(sig(signature).size("N", Size::Scaled(call.ints("N")?.into(), 0)))
}

fn batch_norm_rule(call: &Call) -> Rule {
    let rule = Rule { combine: vec![None], ..sig("n c ~, c -> n c ~, c") };
    if call.flag("training") { rule.exchanging(KernelKind::Exchanging, &[letter('n')]) } else { rule }
}

fn batch_norm_backward_rule(call: &Call) -> Rule {
    let rule = sig("n c ~, n c ~, c -> n c ~, c");
    if call.flag("train") { rule.exchanging(KernelKind::Exchanging, &[letter('n')]) } else { rule }
}

/// cuDNN's and MIOpen's kernels see only their own rank's batch. They take the same arguments as `native_batch_norm`,
/// which has a rule.
fn as_native(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let mut results = Op::call_named("native_batch_norm", arguments.iter().cloned())?;
    let reserve = Tensor::f_empty([0], (Kind::Uint8, results[0].to_tensor().unwrap_or_default().device()))?;
    results.resize(op.returns.len(), reserve.into());
    Ok(Some(results))
}

/// The dims that batch norm reduces, and the shape that broadcasts one value per channel.
fn channels(x: &Tensor) -> (Vec<i64>, Vec<i64>) {
    let shape = x.size().iter().enumerate().map(|(dim, &size)| if dim == 1 { size } else { 1 }).collect();
    ((0..x.dim() as i64).filter(|&dim| dim != 1).collect(), shape)
}

/// Each channel's mean and variance over the whole batch, in f64.
fn moments(site: &KernelCall, x: &Tensor, dims: &[i64]) -> Result<[Tensor; 2]> {
    let (channels, exact) = (x.size()[1], x.f_kind()? == Kind::Double);
    let zeros = || Tensor::f_zeros([channels], (Kind::Double, x.device()));
    let (variance, mean) = if x.numel() == 0 { (zeros()?, zeros()?) } else { x.f_var_mean_dim(dims, false, false)? };
    let share = x.numel() as f64 / (channels as f64 * site.count(dims)).max(1.0);
    let average = |terms: &Tensor| site.reduce(terms.f_mul_scalar(share)?, Reduce::Sum);
    // E[x²] - E[x]² loses digits. f64 has enough to spare for narrower input, and f64 input is centred first.
    let origin = if exact { average(&mean)? } else { zeros()? };
    let (variance, shift) = (variance.f_to_kind(Kind::Double)?, mean.f_sub(&origin)?);
    let both = average(&Tensor::f_stack(&[&shift, &variance.f_addcmul(&shift, &shift)?], 0)?)?;
    let shift = both.f_get(0)?;
    Ok([origin.f_add(&shift)?, both.f_get(1)?.f_sub(&shift.f_square()?)?.f_clamp_min(0.0)?])
}

fn batch_norm(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let x = widened(&site.first())?;
    let (dims, shape) = channels(&x);
    let count = site.count(&dims);
    let [mean, variance] = moments(site, &x, &dims)?;
    for (name, value) in [("running_mean", &mean), ("running_var", &variance.f_mul_scalar(count / (count - 1.0))?)] {
        if let Some(mut running) = site.optional(name) {
            let _ = running.f_lerp_(&value.f_to_kind(running.f_kind()?)?, site.float("momentum").unwrap_or(0.0))?;
        }
    }
    let inverse = variance.f_add_scalar(site.float("eps").unwrap_or(0.0))?.f_rsqrt()?;
    let per_channel = |values: &Tensor| values.f_to_kind(x.f_kind()?)?.f_reshape(&shape[..]);
    let scale = site.optional("weight").map_or(Ok(inverse.shallow_clone()), |weight| inverse.f_mul(&weight))?;
    let mut y = x.f_sub(&per_channel(&mean)?)?.f_mul_(&per_channel(&scale)?)?;
    if let Some(bias) = site.optional("bias") {
        y = y.f_add_(&per_channel(&bias)?)?;
    }
    Ok(vec![y, mean, inverse])
}

fn batch_norm_backward(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (grad, x) = (widened(&site.first())?, widened(&site.tensor("input")?)?);
    let (dims, shape) = channels(&x);
    let per_channel = |values: &Tensor| values.f_to_kind(x.f_kind()?)?.f_reshape(&shape[..]);
    let inverse = per_channel(&site.tensor("save_invstd")?)?;
    let normal = x.f_sub(&per_channel(&site.tensor("save_mean")?)?)?.f_mul_(&inverse)?;
    let sum = |terms: &Tensor| terms.f_sum_dim_intlist(&dims[..], false, None);
    let sums = site.reduce(Tensor::f_stack(&[sum(&grad.f_mul(&normal)?)?, sum(&grad)?], 0)?, Reduce::Sum)?;
    let (for_weight, for_bias) = (sums.f_get(0)?, sums.f_get(1)?);
    let mean = |sum: &Tensor| per_channel(sum)?.f_div_scalar(site.count(&dims));
    let scale =
        site.optional("weight").map_or(Ok(inverse.shallow_clone()), |weight| inverse.f_mul(&per_channel(&weight)?))?;
    let for_input = grad.f_sub(&mean(&for_bias)?)?.f_sub_(&normal.f_mul(&mean(&for_weight)?)?)?.f_mul_(&scale)?;
    Ok(vec![for_input, for_weight.copy(), for_bias.copy()])
}
