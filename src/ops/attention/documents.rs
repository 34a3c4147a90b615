//! Causal attention within the documents of packed sequences, on plain tensors: one call of the kernel for each document.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::Result;
use crate::fingerprint::hash;
use crate::layout::{Ranges, count, intersect};

#[derive(Clone, Copy)]
pub(super) struct Documents<'a> {
    pub lengths: &'a [Vec<i64>],
    pub window: Option<i64>,
    pub scale: Option<f64>,
}

impl Documents<'_> {
    pub(super) fn fingerprint(&self) -> u64 {
        hash((self.lengths, self.window))
    }

    /// The result, as `[batch, sequence, heads, ..]`, for plain operands that hold these `sequences` of the batch. The query holds
    /// only these `positions`, and the key and the value hold all.
    pub(super) fn attend(
        &self,
        [query, key, value]: [&Tensor; 3],
        sequences: &Ranges,
        positions: &Ranges,
    ) -> Result<Tensor> {
        // A tile is a run of queries in one document: the document's index, and positions that count from its start.
        let (mut document_lengths, mut tiles) = (Vec::new(), Vec::new());
        for sequence in sequences.iter().cloned().flatten() {
            let mut start = 0;
            for &length in self.lengths[sequence as usize].iter().filter(|&&length| length > 0) {
                for run in intersect(positions, std::slice::from_ref(&(start..start + length))) {
                    tiles.push((document_lengths.len(), run.start - start..run.end - start));
                }
                document_lengths.push(length);
                start += length;
            }
        }
        // One `split` per operand lets backward build its gradient in one piece.
        let split = |operand: &Tensor, lengths: &[i64]| {
            operand.f_transpose(1, 2)?.f_flatten(0, 1)?.f_unsqueeze(0)?.f_split_with_sizes(lengths, 1)
        };
        let queries = split(query, &Vec::from_iter(tiles.iter().map(|(_, tile)| tile.end - tile.start)))?;
        let (keys, values) = (split(key, &document_lengths)?, split(value, &document_lengths)?);
        let mut results = Vec::new();
        for ((document, tile), query) in tiles.into_iter().zip(&queries) {
            results.push(self.attend_tile(tile, query, &keys[document], &values[document])?);
        }
        Ok(Tensor::f_cat(&results, 1)?.f_squeeze_dim(0)?.f_unflatten(0, [count(sequences), count(positions)])?)
    }

    /// The operands and the result are `[1, positions, heads, ..]`. The key and the value hold all of the tile's document.
    fn attend_tile(&self, tile: Range<i64>, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let window = self.window.unwrap_or(tile.end).min(tile.end);
        let mask = if tile.start == 0 && window == tile.end {
            None
        } else {
            let all = Tensor::f_ones([tile.end - tile.start, tile.end], (Kind::Bool, query.device()))?;
            Some(all.f_tril(tile.start)?.f_triu(tile.start + 1 - window)?)
        };
        let seen = |all: &Tensor| {
            let all = all.f_transpose(1, 2)?;
            // The backward of `narrow` copies, even if nothing is cut off.
            if all.size()[2] == tile.end { Ok(all) } else { all.f_narrow(2, 0, tile.end) }
        };
        let (query, key, value) = (query.f_transpose(1, 2)?, seen(key)?, seen(value)?);
        let (mask, is_causal) = (mask.as_ref(), mask.is_none());
        let result =
            Tensor::f_scaled_dot_product_attention(&query, &key, &value, mask, 0.0, is_causal, self.scale, true);
        Ok(result?.f_transpose(1, 2)?)
    }
}
