//! A tensor as an expression of variables alone, such as `w.to_kind(BFloat16).tr()`.
//!
//! Evaluating the expression on the variables in another layout gives the tensor in that layout, without moving the tensor itself.

use std::sync::{Arc, Weak};

use tch::Kind;

use super::buffer::Buffer;
use super::record::RecordedCall;
use super::stamp::Stamp;
use super::variable::VariableInfo;
use crate::ffi::Geometry;
use crate::layout::{Axes, Layout};
use crate::trace::Label;

pub(crate) struct Expression {
    pub term: Term,
    /// The other fields say what the tensor was when it was made.
    pub buffer: Weak<Buffer>,
    pub geometry: Geometry,
    pub layout: Layout,
    pub fsdp_axes: Axes,
    pub kind: Option<Kind>,
    pub label: Label,
}

pub(crate) enum Term {
    Variable(Weak<VariableInfo>),
    /// A view of the call's first operand, which follows that operand's writes.
    View(CallResult),
    /// New memory, with its own stamp and those of the variables.
    Computed(CallResult, Vec<Stamp>),
}

pub(crate) struct CallResult {
    pub call: Arc<RecordedCall<Arc<Expression>>>,
    pub is_cast: bool,
    /// Among the call's [flattened](super::record::flatten) results.
    pub index: usize,
}

impl Expression {
    /// This expression and all that it is made of.
    pub(crate) fn parts(self: &Arc<Self>) -> Vec<&Arc<Self>> {
        let (mut parts, mut unvisited) = (Vec::new(), vec![self]);
        while let Some(part) = unvisited.pop() {
            if let Term::View(result) | Term::Computed(result, _) = &part.term {
                unvisited.extend(result.call.inputs.iter().rev());
            }
            parts.push(part);
        }
        parts
    }
}
