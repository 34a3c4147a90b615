//! What each step reads, from a text or from rows.

use anyhow::Result;
use parking_lot::Mutex;

use super::batch::MicroBatch;
use super::epoch::{Epoch, Sequence};
use super::rows::Rows;
use super::tokens::Tokens;

/// A sample continues this many tokens of a text.
const PROMPT_TOKENS: usize = 8;

#[derive(Clone, Copy)]
pub struct Sizes {
    /// The sequences in a step, and the most tokens in each.
    pub batch: usize,
    pub seq: usize,
    pub micro_batches: usize,
    /// Packed sequences are padded to a multiple of this.
    pub unit: usize,
}

pub type Batches<'a> = Box<dyn Iterator<Item = Result<MicroBatch>> + 'a>;

pub trait Dataset: Sync {
    /// A step's sequences, in at most so many micro-batches as the sizes say.
    fn step(&self, step: u64) -> Result<Vec<MicroBatch>>;

    /// Everything once, to measure a loss.
    fn all(&self) -> Batches<'_>;

    /// What a sample continues.
    fn prompt(&self) -> Result<Vec<i64>>;

    /// The greatest id of a token.
    fn greatest(&self) -> i64;

    /// How a step is split and padded may change once the mesh is known. What a step reads does not depend on either.
    fn sizes_mut(&mut self) -> &mut Sizes;
}

/// Consecutive windows of a text.
pub struct Windows {
    pub tokens: Tokens,
    pub sizes: Sizes,
}

impl Dataset for Windows {
    fn step(&self, step: u64) -> Result<Vec<MicroBatch>> {
        let Sizes { batch, seq, micro_batches, .. } = self.sizes;
        let windows = self.tokens.windows(step * batch as u64, batch as i64, seq as i64)?;
        let [inputs, targets] = windows.map(|tokens| tokens.tensor_split(micro_batches as i64, 0));
        Ok(inputs.into_iter().zip(targets).map(|pair| MicroBatch::of_windows(pair.into())).collect())
    }

    fn all(&self) -> Batches<'_> {
        let Sizes { batch, seq, micro_batches, .. } = self.sizes;
        let (windows, at_once) = ((self.tokens.len() - 1) / seq, batch.div_ceil(micro_batches));
        Box::new((0..windows).step_by(at_once).map(move |first| {
            let count = at_once.min(windows - first);
            Ok(MicroBatch::of_windows(self.tokens.windows(first as u64, count as i64, seq as i64)?))
        }))
    }

    fn prompt(&self) -> Result<Vec<i64>> {
        self.tokens.first(PROMPT_TOKENS)
    }

    fn greatest(&self) -> i64 {
        self.tokens.greatest()
    }

    fn sizes_mut(&mut self) -> &mut Sizes {
        &mut self.sizes
    }
}

/// Rows, shuffled anew for each epoch and packed into sequences. A pair stays in one sequence, which is twice as long.
pub struct Packed {
    pub rows: Rows,
    /// The length of each pair, if the rows are pairs.
    of_pairs: Vec<u32>,
    sizes: Sizes,
    seed: u64,
    current: Mutex<Option<Current>>,
}

/// The epoch of the last step that was asked for.
struct Current {
    epoch: Epoch,
    number: u64,
    first_step: u64,
}

impl Packed {
    pub fn new(rows: Rows, sizes: Sizes, seed: u64) -> Self {
        let pairs = if rows.are_pairs { &rows.lengths[..] } else { &[] };
        let of_pairs = pairs.chunks(2).map(|pair| pair[0] + pair[1]).collect();
        Self { rows, of_pairs, sizes, seed, current: Mutex::new(None) }
    }

    /// The steps of the first so many epochs, or `most` if that is fewer. Each epoch packs its rows otherwise.
    pub fn steps_of(&self, epochs: u64, most: u64) -> u64 {
        let mut steps = 0;
        for number in 0..epochs {
            if steps >= most {
                break;
            }
            steps += self.epoch(number, self.sizes.batch).steps();
        }
        steps.min(most)
    }

    fn epoch(&self, number: u64, batch: usize) -> Epoch {
        Epoch::new(self.lengths(), batch, (self.rows.per_item() * self.sizes.seq) as u32, self.seed, number)
    }

    /// Of what an epoch shuffles: rows, or pairs.
    fn lengths(&self) -> &[u32] {
        if self.rows.are_pairs { &self.of_pairs } else { &self.rows.lengths }
    }

    /// The rows in each sequence of an epoch's step.
    fn sequences(&self, epoch: &Epoch, step: u64, batch: usize) -> Vec<Sequence> {
        let count = self.rows.per_item() as u32;
        let rows_of = |items: Sequence| items.into_iter().flat_map(|item| count * item..count * (item + 1)).collect();
        epoch.sequences(step, batch, self.lengths()).into_iter().map(rows_of).collect()
    }
}

impl Dataset for Packed {
    fn step(&self, step: u64) -> Result<Vec<MicroBatch>> {
        let Sizes { batch, micro_batches, unit, .. } = self.sizes;
        let begin = |number, first_step| Current { epoch: self.epoch(number, batch), number, first_step };
        let mut kept = self.current.lock();
        let mut current = kept.take().filter(|it| it.first_step <= step).unwrap_or_else(|| begin(0, 0));
        while step >= current.first_step + current.epoch.steps() {
            let (number, first_step) = (current.number + 1, current.first_step + current.epoch.steps());
            drop(current);
            current = begin(number, first_step);
        }
        let sequences = self.sequences(&current.epoch, step - current.first_step, batch);
        *kept = Some(current);
        let parts = micro_batches.min(sequences.len());
        let bound = |part: usize| (part * sequences.len()).div_ceil(parts);
        (0..parts).map(|part| MicroBatch::packed(&self.rows, &sequences[bound(part)..bound(part + 1)], unit)).collect()
    }

    fn all(&self) -> Batches<'_> {
        let at_once = self.sizes.batch.div_ceil(self.sizes.micro_batches);
        let epoch = self.epoch(0, at_once);
        Box::new(
            (0..epoch.steps()).map(move |step| {
                MicroBatch::packed(&self.rows, &self.sequences(&epoch, step, at_once), self.sizes.unit)
            }),
        )
    }

    /// The shortest row up to its first answer.
    fn prompt(&self) -> Result<Vec<i64>> {
        let shortest = self.rows.lengths.iter().zip(0..).min().map_or(0, |(_, row)| row);
        let tokens = self.rows.tokens(shortest)?;
        let count = match tokens.iter().position(|token| token.counts()) {
            Some(answer @ 2..) => answer,
            _ => PROMPT_TOKENS.min(tokens.len() - 1),
        };
        Ok(tokens[..count].iter().map(|token| token.id()).collect())
    }

    fn greatest(&self) -> i64 {
        self.rows.greatest
    }

    fn sizes_mut(&mut self) -> &mut Sizes {
        &mut self.sizes
    }
}
