//! The tokens that may not come next.

use anyhow::{Result, ensure};
use tch::Tensor;

#[derive(Default)]
pub struct Bans {
    /// No run of so many tokens may occur twice, the prompt included. 0 allows all.
    pub ngram_size: usize,
    /// No token may complete one of these.
    pub sequences: Vec<Vec<i64>>,
    /// Each token is banned while the text is shorter than its length.
    pub until: Vec<(i64, usize)>,
}

impl Bans {
    /// The `logits`, `[1, vocabulary]`, with minus infinity for each token that may not follow the `earlier` ones.
    pub fn apply(&self, logits: Tensor, earlier: &[i64]) -> Result<Tensor> {
        let mut banned = Vec::from_iter(self.until.iter().filter(|it| earlier.len() < it.1).map(|it| it.0));
        let mut sequences = Vec::from_iter(self.sequences.iter().map(Vec::as_slice));
        if self.ngram_size > 0 {
            sequences.extend(earlier.windows(self.ngram_size));
        }
        for (last, start) in sequences.into_iter().filter_map(<[i64]>::split_last) {
            if earlier.ends_with(start) {
                banned.push(*last);
            }
        }
        if banned.is_empty() {
            return Ok(logits);
        }
        let mut mask = vec![false; logits.size2()?.1 as usize];
        for token in banned {
            // As in transformers, a token that the model lacks bans nothing.
            if let Some(is_banned) = mask.get_mut(token as usize) {
                *is_banned = true;
            }
        }
        ensure!(
            mask.contains(&false),
            "the model's generation settings ban every token after {} tokens",
            earlier.len()
        );
        Ok(logits.f_masked_fill(&Tensor::from_slice(&mask).f_to_device(logits.device())?, f64::NEG_INFINITY)?)
    }
}
