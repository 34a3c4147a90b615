//! The table of ops: a file per family, each with its entries and the code that they name.
//!
//! # Where does my op go?
//!
//! Into the file of its family, as one entry. The parts of an entry are the methods of [`entry::EntryBuilder`].
//!
//! | The op | Its entry gets | Like |
//! |---|---|---|
//! | is tagged pointwise, or libtorch decomposes it | nothing; it needs no entry | `sigmoid`, `layer_norm` |
//! | is right on each shard as it is | a `rule` | `mm` |
//! | needs its shard's offset, or a few numbers from other ranks | a `rule` and a `kernel` | `tril`, `cumsum` |
//! | is defined by ops that have rules, but only below autograd | `decompose` | `rot90` |
//! | has a result whose shape depends on the data, or that is not a tensor | a `rewrite` in other ops | `nonzero`, `equal` |
//! | must see a stale or lazy operand before it is refilled | an `intercept` | `nll_loss_forward` |
//! | has a backward that would gather | `own_backward` | `embedding` |
//! | would be decomposed into ops that gather | `above_autograd` | `cross_entropy_loss`, `lstm` |
//! | is a composite whose pieces cost more than its work, in decoding | a `rule` and `whole_in_inference` | `linear` |
//! | has a faster kernel for plain tensors than the one libtorch picks | `faster` | `mm` |
//! | is a product, whose work an estimate must count | `multiplications` | `mm`, `convolution` |
//! | has no meta kernel and no small probe | `fake`, for its results in fake mode | attention |
//! | must only be expressed in other ops, or given other arguments | `redirect` | `one_hot`, `tensor_split` |
//! | has an algebraic property, such as one result in any order of its operands | an `algebra` | `add`, `stack` |
//! | does something that its schema does not say | a `quirk` | `native_batch_norm` |
//!
//! In-place forms share the functional form's entry. `out=` and `_foreach_` forms call the functional form.
//!
//! # Adding an op
//!
//! 1. Give it an entry in its family's file. A kernel is defined beside its entry, and gets a [`KernelCall`] with the local
//!    operands and their layouts:
//!
//!    ```text
//!    table.ops("mm").rule(|_| product("m k, k n -> m n"));
//!    table.ops("tril").rule(triangle_rule).kernel(|site| triangle(site, Tensor::f_gt_tensor));
//!    ```
//!
//! 2. Add a sample to `src/validator/samples`. A rule without a sample fails the tests.
//! 3. Run `UPDATE_DOCS=1 cargo test --lib validator`, which also rewrites the list in `docs/ops.md`.

mod arguments;
mod attention;
mod backward;
mod convolution;
mod cpu;
mod elementwise;
mod embedding;
mod entry;
mod faster;
mod gemm;
mod gemv;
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
mod rms_norm;
mod scan;
mod selection;
mod shuffle;
mod simd;
mod site;
mod sizes;
mod softmax;
mod sort;
mod spec;
mod storage;
mod table;
#[cfg(test)]
mod tests;
mod views;

pub use attention::packed_attention;
pub(crate) use entry::{Override, Quirks};
pub(crate) use faster::fewest_elements;
pub use loss::{LossOptions, linear_cross_entropy};
pub(crate) use site::{KernelCall, accumulator, identity, widened};
pub use spec::ops_with_rules;
pub(crate) use spec::{How, OpSpec, overridden, reading_to_host, rule_of, with_fast_paths, with_faster_kernels};
pub(crate) use table::generation;
pub use table::register_rule;
#[cfg(test)]
pub(crate) use {entry::functional_name, table::builtin};
