//! What the arguments of a call mean, so that dispatch need not know any parameter's name.

use super::spec::OpSpec;
use crate::ffi::Value;

impl OpSpec {
    /// Whether the call draws random values.
    pub(crate) fn draws(&self, arguments: &[Value]) -> bool {
        self.op.random && self.op.argument(arguments, "dropout_p").is_none_or(|chance| chance.float() != Some(0.0))
    }

    /// Whether this call really writes the operands that are marked as written. Batch norm writes its running
    /// statistics only in training, so one rank may run an evaluation without the others.
    #[inline]
    pub(crate) fn writes(&self, arguments: &[Value]) -> bool {
        self.quirks.also_writes.is_empty() || self.op.argument(arguments, "training").and_then(Value::int) != Some(0)
    }

    /// Whether the call does not read the tensor parameter at `slot`.
    #[inline]
    pub(crate) fn ignores(&self, arguments: &[Value], slot: usize) -> bool {
        let name = || self.op.arguments[self.tensors[slot].0].name.as_str();
        self.quirks.ignores_in_training.iter().any(|&ignored| ignored == name())
            && self.op.argument(arguments, "train").and_then(Value::int) == Some(1)
    }

    /// The call's `dim` argument, with negative dims left negative.
    pub(crate) fn dims(&self, arguments: &[Value]) -> Vec<i64> {
        self.op.argument(arguments, "dim").map_or(&[][..], Value::items).iter().filter_map(Value::int).collect()
    }

    /// Makes a call that asks for f16 ask for f32.
    pub(crate) fn widen_dtype(&self, arguments: &mut [Value]) {
        // libtorch's numbers for the two.
        let (half, float): (i64, i64) = (5, 6);
        if let Some(index) = self.op.position("dtype").filter(|&index| arguments[index].int() == Some(half)) {
            arguments[index] = float.into();
        }
    }

    /// libtorch's number for the dtype that the call asks for.
    pub(crate) fn dtype(&self, arguments: &[Value]) -> Option<i64> {
        self.op.argument(arguments, "dtype")?.int()
    }
}
