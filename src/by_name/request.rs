//! Parses and checks an op's name and arguments.

use tch::{Kind, Reduction};

use crate::layout::wrap_dim;
use crate::scopes::registry;
use crate::{Error, Result};

/// An argument that is not a tensor. `.into()` makes one from the matching Rust value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Argument {
    /// An integer.
    Int(i64),
    /// Several integers.
    Ints(Vec<i64>),
    /// A number.
    Float(f64),
    /// A flag.
    Bool(bool),
    /// A dtype.
    Kind(Kind),
    /// A word, such as the `reduction` `"none"`, `"sum"` or `"mean"`.
    Text(String),
}

macro_rules! convertible {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Argument {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
convertible!(i64 => Int, i32 => Int, Vec<i64> => Ints, f64 => Float, bool => Bool, Kind => Kind, &str => Text);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    CrossEntropy,
    NllLoss,
    NllLossForward,
    NllLossBackward,
    Softmax { log: bool },
    SoftmaxBackward { log: bool },
    Cumsum,
    Histc,
    Best { max: bool, values: bool },
}

impl Family {
    fn of(name: &str) -> Option<Self> {
        let bare = name.trim_start_matches("torch_").trim_start_matches("mint_nn_functional_");
        Some(match if registry::is_decomposed_ce_op(name) { bare } else { name } {
            _ if registry::is_loss_parallel_op(name) => Self::CrossEntropy,
            "nll_loss" | "NLLLoss" => Self::NllLoss,
            "nll_loss_forward" => Self::NllLossForward,
            "nll_loss_backward" => Self::NllLossBackward,
            "softmax" | "Softmax" => Self::Softmax { log: false },
            "log_softmax" | "LogSoftmax" => Self::Softmax { log: true },
            "softmax_backward" => Self::SoftmaxBackward { log: false },
            "log_softmax_backward" => Self::SoftmaxBackward { log: true },
            "cumsum" | "CumsumExt" => Self::Cumsum,
            "histc" | "HistcExt" => Self::Histc,
            "max_with_index" | "ArgMaxWithValue" => Self::Best { max: true, values: true },
            "min_with_index" => Self::Best { max: false, values: true },
            "argmax" => Self::Best { max: true, values: false },
            "argmin" => Self::Best { max: false, values: false },
            _ => return None,
        })
    }

    /// The name, in the table of ops, of the op that does the work.
    pub(super) fn op(self) -> &'static str {
        match self {
            Self::CrossEntropy => "cross_entropy_loss",
            Self::NllLoss | Self::NllLossForward => "nll_loss_forward",
            Self::NllLossBackward => "nll_loss_backward",
            Self::Softmax { log: false } => "_softmax",
            Self::Softmax { log: true } => "_log_softmax",
            Self::SoftmaxBackward { log: false } => "_softmax_backward_data",
            Self::SoftmaxBackward { log: true } => "_log_softmax_backward_data",
            Self::Cumsum => "cumsum",
            Self::Histc => "histc",
            Self::Best { max: true, values: true } => "max.dim",
            Self::Best { max: false, values: true } => "min.dim",
            Self::Best { max: true, values: false } => "argmax",
            Self::Best { max: false, values: false } => "argmin",
        }
    }

    /// The fewest and the most tensors that the family's ops take.
    pub(super) fn tensors(self) -> (usize, usize) {
        match self {
            Self::CrossEntropy | Self::NllLoss | Self::NllLossForward => (2, 3),
            Self::NllLossBackward => (4, 5),
            Self::SoftmaxBackward { .. } => (2, 2),
            _ => (1, 1),
        }
    }

    fn arguments(self) -> &'static [&'static str] {
        match self {
            Self::CrossEntropy => &["reduction", "ignore_index", "label_smoothing"],
            Self::NllLoss | Self::NllLossForward | Self::NllLossBackward => &["reduction", "ignore_index"],
            Self::Softmax { .. } | Self::Cumsum => &["dim", "dtype"],
            Self::SoftmaxBackward { .. } => &["dim"],
            Self::Histc => &["bins", "min", "max"],
            Self::Best { .. } => &["dim", "keepdim"],
        }
    }
}

pub(super) struct Request {
    pub family: Family,
    pub dims: Vec<usize>,
    pub keepdim: bool,
    pub dtype: Option<Kind>,
    pub bins: i64,
    pub range: (f64, f64),
    pub reduction: Reduction,
    pub ignore_index: i64,
    pub smoothing: f64,
}

impl Request {
    /// `ndim` is the first tensor's number of dims.
    pub(super) fn new(name: &str, tensors: usize, ndim: usize, arguments: &[(&str, Argument)]) -> Result<Self> {
        Self::parse(name, tensors, ndim, arguments).map_err(|problem| Error::invalid(name, problem))
    }

    fn parse(name: &str, tensors: usize, ndim: usize, arguments: &[(&str, Argument)]) -> Result<Self, String> {
        let family = Family::of(name).ok_or("no op has this name; names are case-sensitive")?;
        let (fewest, most) = family.tensors();
        if !(fewest..=most).contains(&tensors) {
            let expected = if fewest == most { most.to_string() } else { format!("{fewest} or {most}") };
            return Err(format!("got {tensors} tensors for {expected}"));
        }
        let softmax = matches!(family, Family::Softmax { .. });
        let mut dims = (softmax || matches!(family, Family::SoftmaxBackward { .. })).then(|| vec![-1]);
        let mut it = Self {
            family,
            dims: vec![],
            keepdim: false,
            dtype: None,
            bins: 100,
            range: (0.0, 0.0),
            reduction: Reduction::Mean,
            ignore_index: -100,
            smoothing: 0.0,
        };
        for (index, (key, value)) in arguments.iter().enumerate() {
            if !family.arguments().contains(key) || arguments[..index].iter().any(|(other, _)| other == key) {
                return Err(format!("{key:?} is repeated or is none of its arguments, {:?}", family.arguments()));
            }
            let wrong = |expected: &str| format!("{key} must be {expected}, not {value:?}");
            let integer = || if let Argument::Int(value) = value { Ok(*value) } else { Err(wrong("an integer")) };
            let number = || match value {
                Argument::Float(value) if !value.is_nan() => Ok(*value),
                _ => integer().map(|value| value as f64).map_err(|_| wrong("a number")),
            };
            match (*key, value) {
                ("dim", Argument::Ints(several)) if softmax && !several.is_empty() => dims = Some(several.clone()),
                ("dim", _) => dims = Some(vec![integer()?]),
                ("bins", _) => it.bins = integer()?,
                ("ignore_index", _) => it.ignore_index = integer()?,
                ("min", _) => it.range.0 = number()?,
                ("max", _) => it.range.1 = number()?,
                ("label_smoothing", _) => it.smoothing = number()?,
                ("keepdim", Argument::Bool(keepdim)) => it.keepdim = *keepdim,
                ("keepdim", _) => return Err(wrong("a bool")),
                ("dtype", Argument::Kind(kind)) => it.dtype = Some(*kind),
                ("dtype", _) => return Err(wrong("a Kind")),
                (_, Argument::Text(word)) if word == "none" => it.reduction = Reduction::None,
                (_, Argument::Text(word)) if word == "sum" => it.reduction = Reduction::Sum,
                (_, Argument::Text(word)) if word == "mean" => it.reduction = Reduction::Mean,
                _ => return Err(wrong(r#""none", "sum" or "mean""#)),
            }
        }
        if dims.is_none() && family.arguments().contains(&"dim") {
            return Err("dim is missing".into());
        }
        for dim in dims.unwrap_or_default() {
            let dim = wrap_dim(dim, ndim)?;
            if it.dims.contains(&dim) {
                return Err(format!("dim {dim} is named twice"));
            }
            it.dims.push(dim);
        }
        match it.range {
            _ if it.bins <= 0 => Err(format!("bins must be positive, not {}", it.bins)),
            (min, max) if min > max => Err(format!("min {min} exceeds max {max}")),
            _ => Ok(it),
        }
    }
}
