//! The facts about a call that a rule may read. They are the same on every rank, and all are in the cache key.

use crate::layout::{Axes, Dims, Layout, wrap_dim};

/// What a rule may know of a number that can change from step to step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    Zero,
    Finite,
    /// Infinite, NaN or complex.
    Other,
}

impl Number {
    pub(crate) fn of(value: Option<f64>) -> Self {
        match value {
            Some(0.0) => Self::Zero,
            Some(value) if value.is_finite() => Self::Finite,
            _ => Self::Other,
        }
    }
}

/// An argument that is not a tensor. Booleans and enums are integers.
#[derive(Clone, Debug)]
pub(crate) enum Arg {
    Int(i64),
    Ints(Dims),
    Number(Number),
}

/// A tensor argument, or an item of a list of tensors.
#[derive(Clone, Debug)]
pub(crate) struct OperandFacts {
    /// The index of the operand's parameter among the op's tensor parameters.
    pub slot: usize,
    /// The operand's position in its list, or 0.
    pub item: usize,
    pub layout: Layout,
    /// The mesh axes along which the operand is FSDP-sharded.
    pub fsdp_axes: Axes,
    pub dtype: i8,
    pub itemsize: usize,
    /// Whether the dtype is a real float of two bytes or more.
    pub float: bool,
    /// Whether the dtype is bool or u8, so that as an index the operand is a mask.
    pub mask: bool,
    pub complex: bool,
    /// Set if the operand is a scalar that libtorch wrapped in a tensor.
    pub number: Option<Number>,
    /// Whether the op writes to the operand, which therefore cannot move.
    pub written: bool,
}

impl OperandFacts {
    /// An operand of which only the layout is known.
    pub(crate) fn new(slot: usize, layout: Layout) -> Self {
        Self {
            slot,
            item: 0,
            layout,
            fsdp_axes: Axes::NONE,
            dtype: 0,
            itemsize: 1,
            float: false,
            mask: false,
            complex: false,
            number: None,
            written: false,
        }
    }
}

/// A tensor result, or an item of a list of them.
#[derive(Clone, Debug)]
pub(crate) struct OutputFacts {
    /// The index among the op's results.
    pub slot: usize,
    pub shape: Dims,
    pub dtype: i8,
    pub itemsize: usize,
    /// Whether the dtype is a real float of two bytes or more.
    pub float: bool,
}

#[derive(Debug)]
pub(crate) struct Call<'a> {
    /// Absent arguments are left out.
    pub args: Vec<(&'a str, Arg)>,
    pub operands: Vec<OperandFacts>,
    /// Whether the results share the memory of the first operand.
    pub view: bool,
    /// Whether the first result is the first operand.
    pub in_place: bool,
    /// Whether the op is a concatenation that backward calls.
    pub joins_in_backward: bool,
}

impl Call<'_> {
    fn arg(&self, name: &str) -> Option<&Arg> {
        self.args.iter().find(|(other, _)| *other == name).map(|(_, arg)| arg)
    }

    pub(crate) fn int(&self, name: &str) -> Option<i64> {
        if let Arg::Int(value) = self.arg(name)? { Some(*value) } else { None }
    }

    pub(crate) fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    /// A list of integers, or one integer as a list.
    pub(crate) fn ints(&self, name: &str) -> Option<&[i64]> {
        match self.arg(name)? {
            Arg::Ints(values) => Some(values),
            Arg::Int(value) => Some(std::slice::from_ref(value)),
            Arg::Number(_) => None,
        }
    }

    pub(crate) fn number(&self, name: &str) -> Option<Number> {
        if let Arg::Number(number) = self.arg(name)? { Some(*number) } else { None }
    }

    /// The operands passed for one tensor parameter.
    pub(crate) fn slot(&self, slot: usize) -> impl Iterator<Item = &OperandFacts> {
        self.operands.iter().filter(move |operand| operand.slot == slot)
    }

    pub(crate) fn shape_of(&self, slot: usize) -> Option<&[i64]> {
        self.slot(slot).next().map(|operand| &operand.layout.shape[..])
    }

    /// The shape of the first operand.
    pub(crate) fn shape(&self) -> &[i64] {
        &self.operands[0].layout.shape
    }

    pub(crate) fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// An argument that names a dim of the first operand.
    pub(crate) fn dim(&self, name: &str) -> Option<usize> {
        self.dim_among(name, self.ndim())
    }

    pub(crate) fn dim_among(&self, name: &str, ndim: usize) -> Option<usize> {
        wrap_dim(self.int(name)?, ndim).ok()
    }

    /// An argument that names dims of the first operand: all of them if it is absent or empty.
    pub(crate) fn dims(&self, name: &str) -> Option<Vec<usize>> {
        match self.ints(name) {
            None | Some([]) => Some((0..self.ndim()).collect()),
            Some(dims) => dims.iter().map(|&dim| wrap_dim(dim, self.ndim()).ok()).collect(),
        }
    }
}
