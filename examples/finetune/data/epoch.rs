//! Which rows share a sequence, and which sequences a step. It follows from the rows' lengths and the seed alone, so
//! every rank of any mesh finds the same, and so does a resumed run.

use std::collections::BTreeSet;

/// So many sequences wait for more rows. More would hardly fill them better.
const MOST_OPEN: usize = 256;

/// The rows of a sequence, by their numbers.
pub type Sequence = Vec<u32>;

/// One pass over all rows.
pub struct Epoch {
    /// Each row after the number of its sequence, in the order of training.
    rows: Vec<(u32, u32)>,
    /// Where in `rows` each step begins.
    steps: Vec<usize>,
}

impl Epoch {
    /// Shuffles the rows, and puts each into the sequence that it fills best.
    pub fn new(lengths: &[u32], batch: usize, seq: u32, seed: u64, number: u64) -> Self {
        let key = mix(mix(seed).wrapping_add(number));
        let mut rows = Vec::from_iter((0..lengths.len() as u32).map(|row| (0, row)));
        rows.sort_unstable_by_key(|&(_, row)| mix(key ^ u64::from(row)));
        // The room that is left in each open sequence, with its number.
        let (mut open, mut count) = (BTreeSet::new(), 0);
        for (sequence, row) in &mut rows {
            let length = lengths[*row as usize];
            let (room, best) = open.range((length, 0)..).next().copied().unwrap_or((seq, count));
            if !open.remove(&(room, best)) {
                count += 1;
            }
            open.insert((room - length, best));
            if open.len() > MOST_OPEN {
                open.pop_first();
            }
            *sequence = best;
        }
        // Short rows fill the gaps of early sequences, so the sequences are shuffled too.
        rows.sort_unstable_by_key(|&(sequence, row)| (mix(!key ^ u64::from(sequence)), row));
        let firsts = (0..rows.len()).filter(|&index| index == 0 || rows[index - 1].0 != rows[index].0);
        Self { steps: firsts.step_by(batch).collect(), rows }
    }

    pub fn steps(&self) -> u64 {
        self.steps.len() as u64
    }

    /// A step's sequences. The last step spreads its rows over up to `batch` of them, so that no rank idles.
    pub fn sequences(&self, step: u64, batch: usize, lengths: &[u32]) -> Vec<Sequence> {
        let end = self.steps.get(step as usize + 1).copied().unwrap_or(self.rows.len());
        let rows = &self.rows[self.steps[step as usize]..end];
        let numbers = |sequence: &[(u32, u32)]| Vec::from_iter(sequence.iter().map(|&(_, row)| row));
        let mut sequences = Vec::from_iter(rows.chunk_by(|a, b| a.0 == b.0).map(numbers));
        let tokens = |sequence: &Sequence| sequence.iter().map(|&row| lengths[row as usize]).sum::<u32>();
        while sequences.len() < batch {
            let Some(fullest) = sequences.iter_mut().filter(|it| it.len() > 1).max_by_key(|it| tokens(it)) else {
                break;
            };
            let mut halves = [Sequence::new(), Sequence::new()];
            fullest.sort_by_key(|&row| lengths[row as usize]);
            for &row in fullest.iter().rev() {
                halves[usize::from(tokens(&halves[1]) < tokens(&halves[0]))].push(row);
            }
            let [first, second] = halves;
            *fullest = first;
            sequences.push(second);
        }
        sequences
    }
}

/// SplitMix64's bijection. A library's generator may change between versions, and a resumed run must not.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
