//! The vocabulary of rules, and the engine that chooses layouts by them. Nothing here knows libtorch or names an op.

mod algebra;
mod call;
pub(crate) mod engine;
pub(crate) mod patterns;
pub(crate) mod refusal;
mod rule;

pub(crate) use algebra::Algebra;
pub(crate) use call::{Arg, Call, Number, OperandFacts, OutputFacts};
pub use rule::Rule;
pub(crate) use rule::{DimLabel, KernelKind, Pattern, Size, Token, When, letter, sig};
