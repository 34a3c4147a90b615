//! Samples of pointwise and `_foreach_` ops, made from their schemas.

use tch::Tensor;

use super::programs::Sample;
use crate::ffi::{Op, Parameter, Type, Value, Values};
use crate::ops::{How, OpSpec, functional_name};

/// Ops that libtorch does not tag as pointwise, and whose samples can be made in the same way.
const UNTAGGED: [&str; 6] = ["__irshift__", "linalg__powsum", "floor_divide", "_add_relu", "complex", "polar"];

pub(super) fn all() -> Vec<Sample> {
    let wanted = |op: &&'static Op| {
        let name = functional_name(&op.name);
        let pointwise = UNTAGGED.contains(&name) || Op::named(name).iter().any(|it| it.pointwise);
        // In-place forms follow from the recorded calls, where there is a functional form.
        pointwise && name == op.name && matches!(OpSpec::of(op).how, How::Rule(_)) && name != "equal"
            || name.starts_with("_foreach_") && !op.arguments.iter().any(|it| it.out)
    };
    let mut ops: Vec<&'static Op> = Op::all().filter(wanted).collect();
    ops.sort_by_key(|op| (&op.name, &op.overload));
    // libtorch's own gradients of some `_foreach_` ops fail on one device.
    let kinds = |op: &Op| [if op.name.starts_with("_foreach_") { "k" } else { "p" }, "i4"];
    ops.into_iter().filter_map(|op| kinds(op).into_iter().find_map(|kind| sample(op, kind))).collect()
}

/// `None` if the op refuses such arguments on one device.
fn sample(op: &'static Op, kind: &'static str) -> Option<Sample> {
    let mut shapes = ["5@,2,4", "2,1", "4"].into_iter().cycle();
    let spelling = |it: &Parameter| match (it.name.as_str(), it.spelling.as_str()) {
        (_, "Tensor[]") => format!("{kind}:5@,4 {kind}:3"),
        ("mask" | "condition", _) => if op.name.ends_with("_backward") { "b:5@,4" } else { "b:5@,1,4" }.into(),
        // The gradient of `sgn` is libtorch's zero tensor, which has no memory.
        _ if op.name == "sgn" => format!("{kind}:5,4"),
        ("value" | "other" | "src", _) if op.name.starts_with("_foreach_") || op.name == "masked_fill" => {
            format!("{kind}:")
        }
        _ if op.name.ends_with("_backward") => format!("{kind}:5@,4"),
        _ => format!("{kind}:{}", shapes.next().unwrap()),
    };
    let inputs: Vec<String> = op.arguments.iter().filter(|it| it.ty == Type::Tensor).map(spelling).collect();
    let run = move |inputs: &[Tensor]| -> Option<Vec<Tensor>> {
        let (mut inputs, mut written) = (inputs.iter(), vec![]);
        let mut argument = |it: &Parameter| {
            let mut tensor = || {
                let tensor = inputs.next().unwrap();
                let tensor = if it.written { tensor.copy() } else { tensor.shallow_clone() };
                if it.written {
                    written.push(tensor.shallow_clone());
                }
                tensor
            };
            Some(match it.spelling.as_str() {
                "Tensor" | "Tensor?" => tensor().into(),
                "Tensor[]" => Value::tensor_list(&[tensor(), tensor()]),
                "Scalar" | "Scalar?" | "float" if kind != "i4" => {
                    if it.name.starts_with("max") { 0.7 } else { 0.4 }.into()
                }
                "Scalar" | "int" => 1i64.into(),
                "Scalar[]" => [2i64, 3][..].into(),
                "bool" => false.into(),
                optional if optional.ends_with('?') => Value::none(),
                _ => return None,
            })
        };
        let arguments = op.arguments.iter().map(&mut argument).collect::<Option<Values>>()?;
        let results = op.call(arguments).ok()?;
        Some(results.iter().flat_map(Value::items).filter_map(Value::to_tensor).chain(written).collect())
    };
    let label = format!("{}.{}", op.name, op.overload);
    let sample =
        Sample { label, inputs: inputs.join(" "), body: Box::new(move |inputs| run(inputs).expect("it runs")) };
    let inputs: Vec<Tensor> = sample.inputs().into_iter().map(|input| input.values).collect();
    run(&inputs).map(|_| sample)
}
