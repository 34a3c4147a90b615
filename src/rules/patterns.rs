//! Patterns that are built by code, for rules that depend on a call's dims.

use super::call::Call;
use super::rule::{KernelKind, Pattern, Rule, Token};

/// Labels each dim by its number, except the `unsplit` dims: `dims(3, &[1])` is `0 _ 2`.
pub(crate) fn dims(ndim: usize, unsplit: &[usize]) -> Pattern {
    (0..ndim).map(|dim| if unsplit.contains(&dim) { Token::Unsplit } else { Token::Label(dim) }).collect()
}

/// A pattern without some of its dims.
pub(crate) fn without(pattern: &[Token], dropped: &[usize]) -> Pattern {
    pattern.iter().enumerate().filter(|(dim, _)| !dropped.contains(dim)).map(|(_, &token)| token).collect()
}

/// The rule for an op that works along the `unsplit` dims, and whose operands and results all have `ndim` dims.
pub(crate) fn along(ndim: usize, unsplit: &[usize]) -> Rule {
    unary(dims(ndim, unsplit), dims(ndim, unsplit))
}

pub(crate) fn unary(input: Pattern, output: Pattern) -> Rule {
    Rule::of(vec![input], vec![output])
}

/// A reduction over the `reduced` dims of a call's first operand. Those dims may be split if `splittable`.
pub(crate) fn over(call: &Call, reduced: &[usize], splittable: bool) -> Rule {
    let kept = dims(call.ndim(), reduced);
    let output = if call.flag("keepdim") { kept.clone() } else { without(&kept, reduced) };
    unary(if splittable { dims(call.ndim(), &[]) } else { kept }, output)
}

/// A reduction over the dims that `dim` names, which may be split.
pub(crate) fn reduction(call: &Call) -> Option<Rule> {
    Some(over(call, &call.dims("dim")?, true))
}

/// As [`reduction`], with a kernel that combines the ranks' results.
pub(crate) fn reduction_by(call: &Call, kernel: KernelKind) -> Option<Rule> {
    Some(reduction(call)?.exchanging(kernel, &call.dims("dim")?))
}
