//! Convolution, pooling, padding and upsampling, whose spatial dims must not be split.

use super::entry::{Table, elements, one};
use super::faster::in_f32;
use crate::Result;
use crate::ffi::{Op, Value, Values, View};
use crate::rules::{Call, Rule, Size, sig};

pub(super) fn register(table: &mut Table) {
    table
        .ops("convolution")
        .rule(|call| convolution(call, "n ~, o ~, o -> n o ~"))
        .faster(in_f32)
        .quirk(|it| it.convolves = true)
        .multiplications(|op, arguments, shapes| multiplications(op, arguments, shapes[0], shapes[1]));
    table
        .ops("convolution_backward")
        .rule(|call| convolution(call, "n o ~, n ~, o ~ -> n ~, o ~, o"))
        .faster(in_f32)
        .quirk(|it| it.convolves = true)
        .multiplications(|op, arguments, shapes| 2.0 * multiplications(op, arguments, shapes[1], shapes[2]));
    for (names, signature) in [
        ("reflection_pad1d replication_pad1d", "* _ -> * _"),
        (
            "reflection_pad2d replication_pad2d avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d",
            "* _ _ -> * _ _",
        ),
        (
            "reflection_pad3d replication_pad3d avg_pool3d max_pool3d_with_indices _adaptive_avg_pool3d adaptive_max_pool3d",
            "* _ _ _ -> * _ _ _",
        ),
        ("grid_sampler_2d", "n ~ -> n ~"),
    ] {
        for name in names.split(' ') {
            table.ops(&format!("{name} {name}_backward")).rule(|_| sig(signature));
        }
    }
    for mode in ["nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"] {
        table.ops(&format!("upsample_{mode}.default")).rule(|_| sig("n c ~ -> n c ~"));
        table
            .ops(&format!("upsample_{mode}_backward"))
            .rule(|_| sig("n c ~ -> n c ~").size("input_size", Size::Output));
    }
    table.ops("pixel_shuffle pixel_unshuffle").rule(|_| sig("* _ _ _ -> * _ _ _"));
    table.ops("adaptive_avg_pool2d").redirect(|op, arguments| global_pool(op, arguments, 2));
    table.ops("adaptive_avg_pool3d").redirect(|op, arguments| global_pool(op, arguments, 3));
    table.ops("im2col").rule(|_| sig("* _ _ _ -> * _ _"));
    table.ops("col2im").rule(|_| sig("* _ _ -> * _ _ _"));
}

/// Output channels can be cut only if every output channel reads every input channel.
fn convolution(call: &Call, signature: &str) -> Rule {
    let dense = call.int("groups") == Some(1) && !call.flag("transposed");
    sig(&signature.replace('o', if dense { "o" } else { "_" }))
}

/// Pooling to one element is a mean. For a channels-last input, libtorch follows the mean with an op that sets the
/// strides of the dims of size 1. That op has no rule, so this override takes only the mean.
fn global_pool(op: &Op, arguments: &[Value], spatial: usize) -> Result<Option<Values>> {
    let (input, sizes) = (op.tensor(arguments, "self")?, arguments[1].items());
    let is_global = sizes.len() == spatial && sizes.iter().all(|size| size.int() == Some(1));
    if !is_global || input.dim() != spatial + 2 || input.numel() == 0 || input.is_contiguous() {
        return Ok(None);
    }
    one(input.f_mean_dim(&Vec::from_iter(2..input.dim() as i64)[..], true, None)?)
}

/// The whole weight is applied once for each stride of the input. A transposed convolution applies it at every position.
fn multiplications(op: &Op, arguments: &[Value], input: &[i64], weight: &[i64]) -> f64 {
    let argument = |name| op.argument(arguments, name).expect("a convolution has it");
    let is_transposed = matches!(argument("transposed").view(), View::Bool(true));
    // One number stands for all dims.
    let strides = argument("stride").items().iter().filter_map(Value::int).cycle();
    let positions = input.iter().skip(2).zip(strides).map(|(&size, stride)| match is_transposed {
        true => size as f64,
        false => (size as f64 / stride.max(1) as f64).ceil(),
    });
    elements(&input[..1.min(input.len())]) * positions.product::<f64>() * elements(weight)
}
