//! A linear head and its loss in one call, a few rows of logits at a time.
//!
//! Computing the logits again in backward would add a fourth matrix product to three. So under a sum or a mean, whose
//! gradient is one number, forward computes the gradients while it has each chunk, and backward only scales them.

use parking_lot::Mutex;
use tch::{Device, Kind, Reduction, Tensor};

use super::fused::by_ops;
use super::loss_context::{LossContext, layout_of, mesh_of, project, with_owners_of};
use super::row_losses::RowLosses;
use super::rows::wide;
use super::targets::{LossOptions, Targets, width};
use crate::ffi::autograd::grad_enabled;
use crate::ffi::devices::{autocast_operand, gpu_memory};
use crate::ffi::is_fake_mode;
use crate::fingerprint::hash;
use crate::layout::{Axes, Cut, Layout, Part};
use crate::ops::cpu::CPU;
use crate::ops::faster::{Kernel, lacks_instructions, multiply_into};
use crate::parallel::{call_function, record_function};
use crate::scopes::Move;
use crate::tensor::{Sharded, attach};
use crate::trace::Label;
use crate::{Error, Reduce, Result};

const OP: &str = "linear_cross_entropy";
/// On a GPU, where each chunk costs dozens of small kernels, a chunk in f32 takes this fraction of the device's memory.
const GPU_CHUNK_DIVISOR: usize = 64;
/// Fewer rows would not pay for reading the weight.
const FEWEST_ROWS: i64 = 64;
/// More rows would make the products no faster.
const MOST_ROWS: i64 = 1024;
/// Matrix kernels are fastest on whole blocks of rows.
const ROW_BLOCK: i64 = 16;
/// Chunks of fewer logits would save too little memory to matter.
const FEWEST_LOGITS: i64 = 1 << 18;
/// Classes per matrix product for MKL on AMD's CPUs, where a slice of the weight that stays in cache is a third faster.
/// On Intel's CPUs MKL blocks the product better by itself.
const TILE: i64 = 512;

/// The hidden states, the weight and the bias, or their gradients.
type PerOperand<T> = [T; 3];

/// The cross-entropy of `hidden.linear(weight, bias)`, which holds only a chunk of those logits at a time.
///
/// `hidden` is `[.., H]` and `weight` is `[V, H]`. `target` holds class indices `[..]` or probabilities `[.., V]`. Each
/// may be plain or a DTensor: typically the weight is split by vocabulary and the rows on another mesh axis.
///
/// Under a sum or a mean the call already does the work of backward, unless gradients are off. With no reduction, and
/// in f16, backward computes the logits again. A second derivative, or a gradient for the target or the class weights,
/// does hold all of a rank's logits. Under [`autocast`](crate::autocast) the products run in its dtype, and the loss is f32.
///
/// ```
/// use tch::{Tensor, kind::FLOAT_CPU};
/// use tch_dtensor::{DTensor, LossOptions, Placement, linear_cross_entropy, simulate};
///
/// simulate(2, |world| {
///     let mesh = world.mesh(&[("tp", 2)])?;
///     let weight = Tensor::zeros([10, 4], FLOAT_CPU).distribute(&mesh, &[Placement::Shard(0)])?;
///     let (hidden, target) = (Tensor::ones([3, 4], FLOAT_CPU), Tensor::from_slice(&[1i64, 9, -100]));
///     let loss = linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default().label_smoothing(0.1))?;
///     assert!((f64::try_from(loss)? - 10f64.ln()).abs() < 1e-6);
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    target: &Tensor,
    options: &LossOptions,
) -> Result<Tensor> {
    if ![hidden, weight, target].into_iter().chain(bias).chain(&options.weight).all(Tensor::defined) {
        return Err(Error::invalid(OP, "an operand is undefined"));
    }
    let LossOptions { reduction, ignore_index, label_smoothing, .. } = *options;
    let again = move |all: &[Option<Tensor>]| {
        let [hidden, weight, target] = [0, 1, 2].map(|index| all[index].as_ref().expect("it was defined"));
        let options = LossOptions {
            weight: all[4].as_ref().map(Tensor::shallow_clone),
            reduction,
            ignore_index,
            label_smoothing,
        };
        linear_cross_entropy(hidden, weight, all[3].as_ref(), target, &options)
    };
    let operands = [Some(hidden), Some(weight), Some(target), bias, options.weight.as_ref()];
    if let Some(loss) = record_function(OP, &operands, again)? {
        return Ok(loss);
    }
    let head = Vec::from_iter([hidden, weight].into_iter().chain(bias));
    let others = Vec::from_iter([target].into_iter().chain(&options.weight));
    let hashed = hash((reduction.to_int(), ignore_index, head.len()));
    call_function(OP, (&head, &others), (hashed, &[label_smoothing]), |head, label| {
        let head = head.iter().map(autocast_operand).collect::<Result<Vec<_>>>()?;
        head_and_loss(label, &Vec::from_iter(&head), target, options)
    })
}

fn head_and_loss(label: &Label, head: &[&Tensor], target: &Tensor, options: &LossOptions) -> Result<Tensor> {
    let (hidden, weight) = (head[0], head[1]);
    let inputs: Vec<&Tensor> = head.iter().copied().chain([target]).chain(&options.weight).collect();
    let ctx = context_of(label, head, &inputs)?;
    ctx.check_scopes(hidden)?;
    let layouts = layouts(&ctx, width(weight));
    let targets = Targets::new(ctx, hidden.f_kind()?, target, options)?;
    // f16 has too little range for gradients that are scaled only afterwards.
    let eager = grad_enabled() && targets.reduction != Reduction::None && hidden.f_kind()? != Kind::Half;
    let wanted = std::array::from_fn(|index| eager && head.get(index).is_some_and(|it| it.requires_grad()));
    let pass = Pass::run(head, &targets, &Tensor::f_ones([0; 0], (Kind::Double, hidden.device()))?, wanted)?;
    let (loss, divisor) = targets.reduce(&pass.losses, &pass.weights)?;
    let ready = Mutex::new(eager.then_some(pass.grads));
    let count = head.len();
    attach(label, loss, &inputs, &inputs, move |label, grad, inputs, needed| {
        let targets = targets.for_backward(label)?;
        let (head, rest) = inputs.split_at(count);
        let ready = ready.lock().take();
        if grad_enabled() || needed[count..].contains(&true) {
            return with_whole_logits(&targets, &divisor, grad, head, rest, needed);
        }
        let upstream = targets.upstream(grad, &divisor)?;
        let grads = match ready {
            Some(grads) => {
                // With every target ignored a mean's factor is not finite, and the gradient is still zero.
                let factor = upstream
                    .f_masked_fill(&divisor.f_eq(0)?.f_logical_and(&upstream.f_isfinite()?.f_logical_not()?)?, 0)?;
                // The usual factor is 1, and the weight's gradient is large.
                let is_one = factor.device() == Device::Cpu && f64::try_from(&factor)? == 1.0;
                for grad in grads.iter().flatten().filter(|_| !is_one) {
                    let _ = grad.shallow_clone().f_mul_(&factor)?;
                }
                grads
            }
            None => {
                let wanted = std::array::from_fn(|index| index < count && needed[index]);
                Pass::run(&head.iter().collect::<Vec<_>>(), &targets, &upstream, wanted)?.grads
            }
        };
        let put = |(grad, layout): (Option<Tensor>, &Layout)| {
            // Each rank has summed over its own rows and classes only, so the gradient is Partial along the other cuts.
            let cut = |axis: usize| targets.ctx.logits.parts[axis] != Part::Replicate;
            let terms = layout
                .map(|axis, part| if part == Part::Replicate && cut(axis) { Part::Partial(Reduce::Sum) } else { part });
            grad.map(|grad| targets.ctx.put(&grad.f_to_kind(head[0].f_kind()?)?, &terms)).transpose()
        };
        grads.into_iter().zip(&layouts).take(count).map(put).collect()
    })
}

/// Checks the head's operands, and gives the context with the layout that the logits would have.
fn context_of(label: &Label, head: &[&Tensor], inputs: &[&Tensor]) -> Result<LossContext> {
    let (hidden, weight) = (head[0].size(), head[1].size());
    let (&[classes @ (1..), features], Some((&last, rows))) = (&weight[..], hidden.split_last()) else {
        let problem =
            format!("it takes hidden states [.., H] and a weight [V, H] with V > 0, not {hidden:?} and {weight:?}");
        return Err(Error::invalid(OP, problem));
    };
    if last != features {
        return Err(Error::invalid(OP, format!("hidden states {hidden:?} do not fit a weight {weight:?} of [V, H]")));
    }
    if let Some(bias) = head.get(2).map(|bias| bias.size()).filter(|bias| *bias != [classes]) {
        return Err(Error::invalid(OP, format!("a bias {bias:?} does not fit a weight {weight:?} of [V, H]")));
    }
    let kinds = head.iter().map(|tensor| tensor.f_kind()).collect::<Result<Vec<_>, _>>()?;
    if kinds.iter().any(|&kind| kind != kinds[0]) {
        return Err(Error::invalid(OP, format!("hidden states, weight and bias need one dtype, but have {kinds:?}")));
    }
    let (mesh, dim) = (mesh_of(inputs)?, rows.len());
    let (hidden, weight) = (layout_of(OP, head[0], mesh.as_ref())?, layout_of(OP, head[1], mesh.as_ref())?);
    let fsdp_axes = Sharded::of(head[1])?.map_or(Axes::NONE, |weight| weight.shard.sharding.fsdp_axes);
    let part = |axis: usize| {
        let of_rows = hidden.parts[axis].cut().filter(|cut| cut.dim < dim);
        let of_classes = weight.parts[axis].cut().filter(|cut| cut.dim == 0).map(|cut| Cut { dim, ..cut });
        if fsdp_axes.contains(axis) { of_rows.or(of_classes) } else { of_classes.or(of_rows) }
            .map_or(Part::Replicate, Part::Cut)
    };
    let logits = Layout::new(&[rows, &[classes]].concat(), &hidden.mesh, (0..hidden.mesh.len()).map(part));
    Ok(LossContext {
        op: OP,
        label: label.clone(),
        moves: Move::LossOperand,
        mesh,
        logits: with_owners_of(OP, logits, inputs)?,
        dim,
    })
}

fn layouts(ctx: &LossContext, features: i64) -> PerOperand<Layout> {
    let mut hidden = ctx.logits.shape.clone();
    hidden[ctx.dim] = features;
    [
        project(&ctx.logits, &hidden, |dim| (dim != ctx.dim).then_some(dim)),
        project(&ctx.logits, &[ctx.classes(), features], |dim| (dim == ctx.dim).then_some(0)),
        ctx.per_class(),
    ]
}

/// One sweep over this rank's rows.
struct Pass {
    losses: Tensor,
    weights: Tensor,
    /// The `wanted` gradients, summed over this rank's rows and classes only.
    grads: PerOperand<Option<Tensor>>,
}

impl Pass {
    fn run(head: &[&Tensor], targets: &Targets, upstream: &Tensor, wanted: PerOperand<bool>) -> Result<Self> {
        // Each pass takes the local operands anew, so that a gathered weight does not outlive its use.
        let head = head.iter().zip(layouts(&targets.ctx, width(head[1]))).map(|(it, at)| targets.ctx.take(it, &at));
        let head = head.map(|it| it.and_then(as_multiplied)).collect::<Result<Vec<_>>>()?;
        let (weight, bias) = (&head[1], head.get(2));
        let (kind, device, (classes, features)) = (weight.f_kind()?, weight.device(), weight.size2()?);
        let shape = targets.ctx.per_row().local_shape(targets.ctx.coords());
        let rows: i64 = shape.iter().product();
        let flat = |tensor: &Tensor, tail: usize| -> Result<Tensor> {
            Ok(tensor.f_reshape([&[rows], &tensor.size()[tensor.dim() - tail..]].concat())?)
        };
        let (hidden, targets) = (flat(&head[0], 1)?, targets.of_rows(flat)?);
        let upstream = flat(&upstream.f_expand(&shape[..], false)?, 0)?;

        let step = rows_per_chunk(&targets.ctx, features, device);
        // A single chunk writes the weight's gradient. Several chunks accumulate it, in a dtype wide enough for sums.
        let sum_kind = if rows > step { wide(kind) } else { kind };
        let empty = |shape: &[i64], kind| Tensor::f_empty(shape, (kind, device));
        let zeros = |shape: &[i64], kind| Tensor::f_zeros(shape, (kind, device));
        let (losses, weights) = (zeros(&[rows], Kind::Double)?, zeros(&[rows], Kind::Double)?);
        let of_hidden = wanted[0].then(|| empty(&[rows, features], kind)).transpose()?;
        let accumulator = |shape: &[i64]| if rows == 0 { zeros(shape, sum_kind) } else { empty(shape, sum_kind) };
        let of_weight = wanted[1].then(|| accumulator(&[classes, features])).transpose()?;
        let mut of_bias = wanted[2].then(|| zeros(&[classes], wide(kind))).transpose()?;
        let chunk = empty(&[step.min(rows), classes], kind)?;
        let tiled = device == Device::Cpu
            && CPU.is_amd
            && !is_fake_mode()
            && Kernel::of(kind, device, [step.min(rows), features, classes]).is_none();
        let tile = if tiled { TILE } else { classes.max(1) };

        for (start, count) in pieces(rows, step) {
            let some = |tensor: &Tensor| tensor.f_narrow(0, start, count);
            let (hidden, logits) = (some(&hidden)?, chunk.f_narrow(0, 0, count)?);
            let targets = targets.of_rows(|tensor, _| Ok(some(tensor)?))?;
            for (first, count) in pieces(classes, tile) {
                let (weight, mut out) = (weight.f_narrow(0, first, count)?.f_tr()?, logits.f_narrow(1, first, count)?);
                if let Some(bias) = bias {
                    out.f_copy_(&bias.f_narrow(0, first, count)?)?;
                }
                multiply_into(&out, &hidden, &weight, bias.is_some())?;
            }
            let row_losses = RowLosses::of(&logits, &targets)?;
            some(&losses)?.f_copy_(&row_losses.loss)?;
            some(&weights)?.f_copy_(&row_losses.weight)?;
            if !wanted.contains(&true) {
                continue;
            }
            row_losses.gradient(&logits, &targets, &some(&upstream)?, &logits)?;
            if let Some(grad) = &of_hidden {
                multiply_into(&some(grad)?, &logits, weight, false)?;
            }
            if let Some(grad) = &of_weight {
                for (first, count) in pieces(classes, tile) {
                    let mut grad = grad.f_narrow(0, first, count)?;
                    let logits_grad = logits.f_narrow(1, first, count)?.f_tr()?;
                    match (kind == sum_kind, start > 0) {
                        (true, add) => multiply_into(&grad, &logits_grad, &hidden, add)?,
                        (false, false) => grad.f_copy_(&logits_grad.f_mm(&hidden)?)?,
                        (false, true) => drop(grad.f_add_(&logits_grad.f_mm(&hidden)?)?),
                    }
                }
            }
            if let Some(grad) = &mut of_bias {
                let _ = grad.f_add_(&logits.f_sum_dim_intlist(0, false, wide(kind))?)?;
            }
        }
        let of_hidden = of_hidden.map(|grad| grad.f_view(&head[0].size()[..])).transpose()?;
        Ok(Self { losses: losses.f_view(&shape[..])?, weights, grads: [of_hidden, of_weight, of_bias] })
    }
}

/// An operand in the dtype in which its device multiplies it.
fn as_multiplied(operand: Tensor) -> Result<Tensor> {
    Ok(if lacks_instructions(operand.f_kind()?, operand.device()) { operand.f_to_kind(Kind::Float)? } else { operand })
}

/// Ranks that share rows must agree on the chunks, so their size comes from global facts.
///
/// With a row for each feature, a chunk is as large as the weight. Each chunk reads the weight twice and adds to all of
/// its gradient, so smaller chunks are slower.
fn rows_per_chunk(ctx: &LossContext, features: i64, device: Device) -> i64 {
    let memory = || ctx.mesh.as_ref().and_then(|mesh| mesh.world().gpu_memory()).unwrap_or_else(|| gpu_memory(device));
    let logits =
        if device.is_cuda() { (memory() / GPU_CHUNK_DIVISOR / size_of::<f32>()) as i64 } else { FEWEST_LOGITS };
    let rows = features.clamp(FEWEST_ROWS, MOST_ROWS) + ROW_BLOCK - 1;
    rows.max(logits / ctx.per_class().largest_shard()) / ROW_BLOCK * ROW_BLOCK
}

/// The start and length of each piece of `0..total`.
fn pieces(total: i64, step: i64) -> impl Iterator<Item = (i64, i64)> {
    (0..total).step_by(step as usize).map(move |start| (start, step.min(total - start)))
}

/// The gradients by ordinary ops, for a second derivative or for a target that needs a gradient of the logits' size.
fn with_whole_logits(
    targets: &Targets,
    divisor: &Tensor,
    grad: &Tensor,
    head: &[Tensor],
    rest: &[Tensor],
    needed: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let (hidden, weight) = (&head[0], &head[1]);
    let inputs: Vec<_> =
        [hidden.f_linear(weight, head.get(2))?].into_iter().chain(rest.iter().map(Tensor::shallow_clone)).collect();
    let mut grads = by_ops(targets, divisor, grad, &inputs, &[&[true], &needed[head.len()..]].concat())?;
    let logits_grad = grads.remove(0).expect("it was asked for");
    let rows = targets.ctx.per_row().shape.iter().product();
    let flat = |tensor: &Tensor| tensor.f_reshape([rows, width(tensor)]);
    let of_head = |index| match index {
        0 => logits_grad.f_matmul(weight),
        1 => flat(&logits_grad)?.f_tr()?.f_mm(&flat(hidden)?),
        _ => flat(&logits_grad)?.f_sum_dim_intlist(0, false, None),
    };
    let of_head = (0..head.len()).map(|index| Ok(needed[index].then(|| of_head(index)).transpose()?));
    of_head.chain(grads.into_iter().map(Ok)).collect()
}
