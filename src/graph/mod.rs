//! Traces a forward pass into a graph of calls, on fake tensors: the program's tensors stay untouched, and kernels
//! run only for a number that the step reads.

mod calls;
mod tracer;
mod values;

pub(crate) use calls::{CallModes, EXPERTS, Graph, Node, Source, TensorMeta};
pub(crate) use tracer::{check_shapes_known, trace_call, trace_step};
