//! Pointwise ops, casts, factories and random fills.

use crate::rules::rule::{When, letter, sig};
use crate::rules::{Call, Kernel, Number, Rule, Size, Table};

/// The rule of every op that libtorch tags as pointwise.
pub(crate) fn pointwise(_: &Call) -> Option<Rule> {
    Some(sig("* -> *"))
}

/// A product is linear only in a finite number's other factor. A tensor factor could hold an infinity, which would
/// turn a zero term into NaN, and keeping its product Partial would give each branch of a graph its own all-reduce.
fn scaling(call: &Call) -> Rule {
    let factor = call.number("other").or_else(|| call.slot(1).next()?.number);
    let linear = factor == Some(Number::Finite) || factor == Some(Number::Zero) && call.name == "mul";
    if linear { sig("* -> *").linear_in(0) } else { sig("* -> *") }
}

/// `new_zeros` and its kin follow the layout of `self` where they have its shape, and are replicated otherwise.
fn new_like(call: &Call) -> Option<Rule> {
    let same = call.ints("size")? == call.shape();
    Some(Rule { unread: true, ..if same { sig("* -> *").size("size", Size::Output) } else { sig("~ -> ~") } })
}

pub(super) fn register(table: &mut Table) {
    // These lack the tag, the last two only in older versions of libtorch.
    table.rule(
        "fill complex polar floor_divide __irshift__ __ilshift__ hardswish hardswish_backward hardsigmoid_backward
         hardshrink_backward hardtanh_backward elu_backward leaky_relu_backward softplus_backward
         softshrink_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward _add_relu
         _masked_scale copy.default leaky_relu _conj_physical",
        pointwise,
    );
    table.rule("neg clone _to_copy zero", |_| sig("* -> *").linear_in(0));
    table.rule("add.Tensor sub.Tensor rsub.Tensor copy_", |call| match call.number("alpha") {
        Some(Number::Other) => sig("* -> *"),
        _ => sig("* -> *").linear_in_all(&[0, 1]),
    });
    table.rule("mul div.Tensor div.Scalar", scaling);
    table.rule("empty_like zeros_like ones_like full_like", |_| Rule { unread: true, ..sig("* -> *") });
    table.rule("new_empty new_zeros new_ones new_full", new_like);
    table.rule("new_empty_strided", |call| {
        let rule = new_like(call)?;
        Some(if rule.sizes.is_empty() { rule } else { rule.size("stride", Size::OutputStrides) })
    });
    table.rule("uniform_ normal_ log_normal_ exponential_ bernoulli_ random_.from random_.to native_dropout", |call| {
        (!call.operands[0].complex).then(|| sig("* -> *").kernel(Kernel::Random, When::Always))
    });
    table.rule("tril triu", |_| {
        sig("* r c -> * r c").linear_in(0).kernel(Kernel::Triangle, When::Cut(vec![letter('r'), letter('c')]))
    });
    table.rule("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor", |_| sig("*, ~ -> *"));
    table.rule("searchsorted.Tensor", |call| sig(if call.ndim() == 1 { "_, *, _ -> *" } else { "* _ -> * _" }));
    table.rule("_local_scalar_dense", |_| sig("~ -> ~"));
    table.decompose(
        "exponential.default log_normal.default masked_scatter_backward
         uniform.default normal_functional bernoulli.default bernoulli.p bernoulli.Tensor rand_like randn_like
         randint_like is_same_size _is_all_true _is_any_true _assert_tensor_metadata",
    );
}
