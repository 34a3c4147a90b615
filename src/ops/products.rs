//! Matrix products.

use super::backward::whole_if;
use super::entry::{Table, elements};
use super::faster::{in_f32, linear, matrix_product};
use crate::ffi::{Op, Value};
use crate::layout::wrap_dim;
use crate::rules::patterns::{dims, without};
use crate::rules::{Call, Rule, sig};

pub(super) fn register(table: &mut Table) {
    table.ops("mm").rule(|_| product("m k, k n -> m n")).faster(matrix_product).multiplications(of_last_two);
    table.ops("bmm").rule(|_| product("b m k, b k n -> b m n")).faster(matrix_product).multiplications(of_last_two);
    table.ops("mv").rule(|_| product("m k, k -> m")).faster(in_f32);
    table.ops("dot vdot").rule(|_| product("k, k ->"));
    table
        .ops("addmm")
        .rule(|call| biased_product(call, "m n, m k, k n -> m n"))
        .faster(matrix_product)
        .multiplications(of_last_two);
    table
        .ops("baddbmm")
        .rule(|call| biased_product(call, "b m n, b m k, b k n -> b m n"))
        .faster(in_f32)
        .multiplications(of_last_two);
    table
        .ops("addbmm")
        .rule(|call| biased_product(call, "m n, b m k, b k n -> m n"))
        .faster(in_f32)
        .quirk(|it| it.resizes_target = true);
    table.ops("addmv").rule(|call| biased_product(call, "m, m k, k -> m")).faster(in_f32);
    table.ops("addr").rule(|call| biased_product(call, "m n, m, n -> m n"));
    table.ops("matmul").quirk(|it| it.colocates = true);
    table
        .ops("linear")
        .rule(|_| sig("* k, n k, n -> * n").addend(2).linear_in(0).linear_in(1))
        .whole_in_inference(|op, arguments| {
            let ndim = |index: usize| arguments[index].tensor().map(|it| it.dim());
            whole_if(ndim(0) > Some(0) && ndim(1) == Some(2) && ndim(2).is_none_or(|it| it == 1), op, arguments)
        })
        .faster(linear)
        .quirk(|it| it.colocates = true);
    table.ops("_trilinear").rule(trilinear);
}

fn of_last_two(_: &Op, _: &[Value], shapes: &[&[i64]]) -> f64 {
    if let [.., left, [.., columns]] = shapes { elements(left) * *columns as f64 } else { 0.0 }
}

fn product(signature: &str) -> Rule {
    sig(signature).linear_in(0).linear_in(1)
}

/// In place, a bias that must be broadcast is an error or is resized, and the meta kernels do not say which.
fn biased_product(call: &Call, signature: &str) -> Option<Rule> {
    let rule = sig(signature).addend(0).linear_in(1).linear_in(2);
    if !call.in_place {
        return Some(rule);
    }
    let mut sizes = Vec::new();
    for slot in [1, 2] {
        let shape = call.shape_of(slot)?;
        sizes.extend(rule.input_labels(slot, shape.len())?.into_iter().zip(shape));
    }
    let size_of = |label| sizes.iter().find(|(other, _)| *other == label).map(|(_, size)| **size);
    let result = rule.output_labels(0, rule.outputs[0].len())?.into_iter().map(size_of).collect::<Option<Vec<_>>>()?;
    (result == call.shape()).then_some(rule)
}

/// A product of three tensors, summed over the dims `sumdim`. Each tensor lacks the dims in its `expand` argument.
fn trilinear(call: &Call) -> Option<Rule> {
    let ndim = call.ndim() + call.ints("expand1")?.len();
    let pattern = |name| {
        let lacking = call.ints(name)?.iter().map(|&dim| wrap_dim(dim, ndim).ok()).collect::<Option<Vec<_>>>()?;
        Some(without(&dims(ndim, &[]), &lacking))
    };
    Some(Rule::of(vec![pattern("expand1")?, pattern("expand2")?, pattern("expand3")?], vec![pattern("sumdim")?]))
}
