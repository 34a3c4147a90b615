//! The one table of ops: a file per family, each with its entries and the code that they name.
//!
//! `docs/architecture.md` says which part of an entry an op needs.

mod arguments;
mod attention;
mod backward;
mod convolution;
mod cpu;
mod elementwise;
mod embedding;
mod entry;
mod faster;
mod indexing;
mod locate;
mod loss;
mod masks;
mod norms;
mod products;
mod queries;
mod random;
mod recurrent;
mod reductions;
mod scan;
mod selection;
mod site;
mod sizes;
mod softmax;
mod spec;
mod storage;
mod table;
#[cfg(test)]
mod tests;
mod views;

pub(crate) use entry::{Override, Quirks};
pub(crate) use faster::fewest_elements;
pub use loss::{LossOptions, linear_cross_entropy};
pub(crate) use site::{Site, accumulator, identity, widened};
pub use spec::ops_with_rules;
pub(crate) use spec::{How, OpSpec, overridden, rule_of, with_faster_kernels};
pub(crate) use table::generation;
pub use table::register_rule;
#[cfg(test)]
pub(crate) use {entry::functional_name, table::builtin};
