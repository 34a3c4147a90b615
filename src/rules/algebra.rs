//! The algebraic properties of ops.

use crate::Reduce;

/// How an op's result relates to its operands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Algebra {
    #[default]
    Other,
    /// The result has the values of the last operand. Autograd chooses among such ops by reference counts.
    Same,
    /// The op is commutative and associative in its two operands. A trailing scalar, such as `alpha`, scales the
    /// second.
    Terms(Reduce),
    /// As a sum, with the second term negated.
    Difference,
    /// The result is the operand times a number.
    Multiple,
    /// The result is the operand in another dtype or on another device. tch replaces a variable by such a result.
    Cast,
    /// The op reads only the shape, dtype and layout of its first operand.
    Constant,
    /// The result is the operand at one index, as for `select`.
    Pick,
    /// The result holds the operands side by side, as for `cat` and `stack`.
    Stack,
    /// The op reduces dims, and the order of their elements does not matter. The field is the reduction, if [`Reduce`]
    /// has it.
    Total(Option<Reduce>),
}
