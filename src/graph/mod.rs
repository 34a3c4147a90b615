//! Traces a forward pass into a graph of calls, on fake tensors: no kernel runs, and the program's tensors stay untouched.

mod calls;
mod tracer;

pub(crate) use calls::{Graph, Node, Source, TensorMeta};
pub(crate) use tracer::{check_shapes_known, need_values, trace_function, trace_op, trace_step};
