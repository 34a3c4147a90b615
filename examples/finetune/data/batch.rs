//! The tensors of one forward pass.

use anyhow::Result;
use tch::Tensor;

use super::epoch::Sequence;
use super::rows::Rows;

/// The target of a token that the loss leaves out, as in libtorch.
pub const IGNORED: i64 = -100;

/// Kernels are compiled and kept for each width, so there are only eight widths between two powers of two.
pub fn padded(tokens: usize) -> usize {
    tokens.next_multiple_of(tokens.next_power_of_two().div_ceil(16))
}

/// Sequences on the CPU.
pub struct MicroBatch {
    pub inputs: Tensor,
    pub targets: Tensor,
    /// The lengths of the rows in each sequence, which padding follows. `None` for windows of a text.
    pub rows: Option<Vec<Vec<i64>>>,
    /// The tokens that are not padding.
    pub tokens: usize,
    /// The targets that are not [`IGNORED`].
    pub counted: usize,
    /// For pairs, the number of each token's row. The rows `2n` and `2n + 1` have a chosen and a rejected answer.
    pub answers: Option<Tensor>,
    /// How many the loss is the mean of: counted targets, or pairs.
    pub terms: usize,
}

impl MicroBatch {
    pub fn of_windows([inputs, targets]: [Tensor; 2]) -> Self {
        let tokens = inputs.numel();
        Self { inputs, targets, rows: None, tokens, counted: tokens, answers: None, terms: tokens }
    }

    /// Pads the sequences to a little more than the longest, which is a multiple of `unit`.
    pub fn packed(rows: &Rows, sequences: &[Sequence], unit: usize) -> Result<Self> {
        let lengths_of =
            |sequence: &Sequence| Vec::from_iter(sequence.iter().map(|&row| rows.lengths[row as usize].into()));
        let lengths: Vec<Vec<i64>> = sequences.iter().map(lengths_of).collect();
        let totals = lengths.iter().map(|lengths| lengths.iter().sum::<i64>() as usize);
        let longest = totals.clone().max().unwrap_or_default();
        let width = padded(longest).next_multiple_of(unit);
        let (mut inputs, mut targets, mut numbers, mut number) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (sequence, count) in sequences.iter().zip(1..) {
            for &row in sequence {
                for pair in rows.tokens(row)?.windows(2) {
                    inputs.push(pair[0].id());
                    targets.push(if pair[1].counts() { pair[1].id() } else { IGNORED });
                }
                numbers.resize(inputs.len(), number);
                number += 1;
            }
            inputs.resize(count * width, 0);
            targets.resize(count * width, IGNORED);
            numbers.resize(count * width, IGNORED);
        }
        let counted = targets.iter().filter(|&&target| target != IGNORED).count();
        let [inputs, targets, numbers] =
            [inputs, targets, numbers].map(|it| Tensor::from_slice(&it).view([-1, width as i64]));
        let (answers, terms) = if rows.are_pairs { (Some(numbers), number as usize / 2) } else { (None, counted) };
        Ok(Self { inputs, targets, tokens: totals.sum(), rows: Some(lengths), counted, answers, terms })
    }
}
