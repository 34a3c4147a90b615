//! The vocabulary of rules.

use std::ops::Range;

use crate::layout::{Dims, Reduce};
use crate::{Error, Result};

/// Dims with one label are cut alike. Labels below [`LETTERS`] are dim numbers, for rules that are built by code.
pub(crate) type DimLabel = usize;
const LETTERS: DimLabel = 1 << 16;
const RUN: DimLabel = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Label(DimLabel),
    /// `_`
    Unsplit,
    /// `*`
    Run,
    /// `~`
    UnsplitRun,
}

pub(crate) type Pattern = Vec<Token>;

/// What the engine must know of a kernel: code that takes the place of the plain op on local tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelKind {
    /// The kernel only needs its shard's position. A rank that holds nothing skips the kernel.
    Local,
    /// The kernel runs on every rank, to check arguments, draw a random key or find histc's range. `strict` allows
    /// that.
    Everywhere,
    /// The kernel combines the ranks' results. `strict` allows that for a result of one element.
    Reducing,
    /// The kernel exchanges a few numbers per row or channel, which `strict` refuses.
    Exchanging,
}

/// When a call needs its op's kernel.
#[derive(Clone, Debug)]
pub(crate) enum When {
    Always,
    /// If any dim is split.
    AnyCut,
    /// If a dim with one of these labels is split.
    Cut(Vec<DimLabel>),
}

/// How to find the local value of an argument that holds sizes or positions.
#[derive(Clone, Debug)]
pub(crate) enum Size {
    /// The local shape of the first result.
    Output,
    /// The local strides of the first result.
    OutputStrides,
    /// These values, times the local size of this dim of the first operand, divided by its global size.
    Scaled(Dims, usize),
}

/// What an op allows to be sharded. It knows no mesh; see [`register_rule`](crate::register_rule).
#[derive(Clone, Debug)]
pub struct Rule {
    /// One pattern per tensor parameter and per result. The last pattern stands for all that follow.
    pub(crate) inputs: Vec<Pattern>,
    pub(crate) outputs: Vec<Pattern>,
    /// Per result, the reduction over a cut label that the result lacks; `None` if the result is equal on all ranks.
    /// The last item stands for all that follow.
    pub(crate) combine: Vec<Option<Reduce>>,
    /// The sets of tensor parameters in which the op is linear.
    pub(crate) linear: Vec<Vec<usize>>,
    /// The tensor parameter that is added to the result.
    pub(crate) addend: Option<usize>,
    /// The op reads only the first operand's metadata.
    pub(crate) unread: bool,
    /// The op only rearranges its first operand, so any pending reduction can stay.
    pub(crate) rearranges: bool,
    /// The result holds the first operand's elements in their order, and labels do not apply to it.
    pub(crate) reshape: bool,
    /// Labels whose dims may differ in length, each with a number that a cut's period must divide.
    ///
    /// A cut with `outer` 3 on a dim of 12 repeats with period 4. The slice `4..12` gives `gcd(4, 12) = 4`, so it
    /// keeps that cut, with `outer` 2. The slice `2..12` gives 2, and must gather.
    pub(crate) periodic: Vec<(DimLabel, i64)>,
    /// Per result, the range that the result takes of the operand's periodic dim. A cut with unequal sections has no
    /// period, and is kept if each range consists of whole sections.
    pub(crate) slices: Vec<Range<i64>>,
    /// The result may take the operands' cuts of their periodic dim as its sections, even if the sections are unequal.
    pub(crate) joins_sections: bool,
    /// The op takes this index of dim 0 as a view, or is the backward of such a view. The row is placed on the rank
    /// whose shard has it.
    pub(crate) row: Option<i64>,
    /// The op runs on all ranks, even if an operand has an owner.
    pub(crate) on_all_ranks: bool,
    /// The arguments that hold sizes or positions, by name.
    pub(crate) sizes: Vec<(&'static str, Size)>,
    pub(crate) kernel: Option<(KernelKind, When)>,
    /// `strict` requires all operands to be cut alike.
    pub(crate) alike: bool,
    /// A one-element result may stay Partial.
    pub(crate) stays_partial: bool,
}

/// A rule from a signature that is known to be well formed.
pub(crate) fn sig(signature: &str) -> Rule {
    Rule::new(signature).expect("a well-formed signature")
}

pub(crate) fn letter(letter: char) -> DimLabel {
    LETTERS + letter as DimLabel
}

impl Rule {
    /// A rule from a signature such as `"m k, k n -> m n"`, with one pattern per tensor argument and per result.
    ///
    /// | Token | Meaning |
    /// |---|---|
    /// | a letter | A dim that may be sharded. Dims with one letter are cut alike; a result that lacks it is a sum. |
    /// | `_` | A dim that must not be split. |
    /// | `*` | Any number of dims that may be sharded, matched from the right as in broadcasting. |
    /// | `~` | Any number of dims that must not be split. |
    ///
    /// The last pattern on each side stands for all that follow, so `"* -> *"` is any pointwise op. A tensor with fewer
    /// dims than its pattern lacks the leading ones, and a dim of size 1 broadcasts.
    pub fn new(signature: &str) -> Result<Self> {
        let invalid = |problem: &str| Error::invalid("Rule::new", format!("{signature:?} {problem}"));
        let token = |word: &str| match word.as_bytes() {
            b"_" => Ok(Token::Unsplit),
            b"*" => Ok(Token::Run),
            b"~" => Ok(Token::UnsplitRun),
            &[byte] if byte.is_ascii_alphabetic() => Ok(Token::Label(letter(byte.into()))),
            _ => Err(invalid(&format!("has the token {word:?}; write single letters, _, * or ~ with spaces between"))),
        };
        let pattern = |text: &str| {
            let pattern = text.split_whitespace().map(token).collect::<Result<Pattern>>()?;
            let runs = pattern.iter().filter(|token| matches!(token, Token::Run | Token::UnsplitRun)).count();
            let repeats = |(i, token): (usize, &Token)| *token != Token::Unsplit && pattern[..i].contains(token);
            if runs > 1 || pattern.iter().enumerate().any(repeats) {
                return Err(invalid("repeats a letter, or has more than one * or ~, within one tensor"));
            }
            Ok(pattern)
        };
        let side = |text: &str| text.split(',').map(pattern).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = signature.split_once("->").ok_or_else(|| invalid("has no ->"))?;
        Ok(Self::of(side(inputs)?, side(outputs)?))
    }

    pub(crate) fn of(inputs: Vec<Pattern>, outputs: Vec<Pattern>) -> Self {
        Self {
            inputs,
            outputs,
            combine: vec![Some(Reduce::Sum)],
            linear: vec![],
            addend: None,
            unread: false,
            rearranges: false,
            reshape: false,
            periodic: vec![],
            slices: vec![],
            joins_sections: false,
            row: None,
            on_all_ranks: false,
            sizes: vec![],
            kernel: None,
            alike: false,
            stays_partial: false,
        }
    }

    /// Says that the op is linear in this tensor argument, counted from 0, which may then stay `Partial`.
    #[must_use]
    pub fn linear_in(self, input: usize) -> Self {
        self.linear_in_all(&[input])
    }

    /// Combines the labels that the results lack with `op` instead of summing them.
    #[must_use]
    pub fn combine(self, op: Reduce) -> Self {
        Self { combine: vec![Some(op)], ..self }
    }

    /// Says that this tensor argument is added to the result, as a bias is, so that one rank adds it to a sum.
    #[must_use]
    pub fn addend(self, input: usize) -> Self {
        Self { addend: Some(input), ..self }
    }

    pub(crate) fn linear_in_all(mut self, inputs: &[usize]) -> Self {
        self.linear.push(inputs.into());
        self
    }

    pub(crate) fn rearranging(self) -> Self {
        Self { rearranges: true, ..self.linear_in(0) }
    }

    pub(crate) fn periodic(mut self, label: DimLabel, alignment: i64) -> Self {
        self.periodic.push((label, alignment));
        self
    }

    pub(crate) fn size(mut self, argument: &'static str, size: Size) -> Self {
        self.sizes.push((argument, size));
        self
    }

    pub(crate) fn kernel(self, kernel: KernelKind, when: When) -> Self {
        Self { kernel: Some((kernel, when)), ..self }
    }

    /// A kernel that itself combines the ranks' results when one of `labels` is cut.
    pub(crate) fn exchanging(self, kernel: KernelKind, labels: &[DimLabel]) -> Self {
        Self { combine: vec![None], ..self.kernel(kernel, When::Cut(labels.into())) }
    }

    /// The label of each dim of an operand; `None` if the operand's pattern is too short.
    pub(crate) fn input_labels(&self, slot: usize, ndim: usize) -> Option<Vec<Option<DimLabel>>> {
        labels(&nth(&self.inputs, slot)[..], ndim)
    }

    pub(crate) fn output_labels(&self, slot: usize, ndim: usize) -> Option<Vec<Option<DimLabel>>> {
        labels(&nth(&self.outputs, slot)[..], ndim)
    }
}

/// The item at `index`, or the last.
pub(super) fn nth<T>(items: &[T], index: usize) -> &T {
    &items[index.min(items.len() - 1)]
}

fn labels(pattern: &[Token], ndim: usize) -> Option<Vec<Option<DimLabel>>> {
    let run = (ndim + 1).saturating_sub(pattern.len());
    let all = pattern.iter().flat_map(|token| match *token {
        Token::Label(label) => vec![Some(label)],
        Token::Unsplit => vec![None],
        Token::Run => (0..run).rev().map(|from_right| Some(RUN + from_right)).collect(),
        Token::UnsplitRun => vec![None; run],
    });
    let mut all: Vec<_> = all.collect();
    Some(all.split_off(all.len().checked_sub(ndim)?))
}
