//! Several rows of data in one sequence, each computed as if it were alone.

use tch::{Kind, Tensor};
use tch_dtensor::packed_attention;

/// Where the rows are in a batch of sequences.
pub struct Packing {
    /// For each sequence, the lengths of its rows and then of its padding.
    lengths: Vec<Vec<i64>>,
}

impl Packing {
    /// `rows` has the lengths of the rows in each sequence of `seq` tokens. Any tokens after a sequence's rows are padding.
    pub fn new(rows: &[Vec<i64>], seq: i64) -> Self {
        let with_padding = |rows: &Vec<i64>| {
            let padding = seq - rows.iter().sum::<i64>();
            assert!(padding >= 0, "rows of {rows:?} tokens do not fit a sequence of {seq}");
            [&rows[..], &[padding]].concat()
        };
        Self { lengths: rows.iter().map(with_padding).collect() }
    }

    /// Each token's position in its row, `[batch, seq]`. Padding may outlast the model's positions, so it stays at 0.
    pub fn positions(&self, tokens: &Tensor) -> Tensor {
        let mut positions = Vec::new();
        for (&padding, rows) in self.lengths.iter().filter_map(|lengths| lengths.split_last()) {
            positions.extend(rows.iter().flat_map(|&length| 0..length));
            positions.resize(positions.len() + padding as usize, 0);
        }
        let positions = Tensor::from_slice(&positions).view([self.lengths.len() as i64, -1]);
        // The sum is sharded as the tokens are, so a rank computes only its own tokens' angles or embeddings.
        tokens.zeros_like() + positions.to_device_(tokens.device(), Kind::Int64, true, false)
    }

    /// Causal attention within each row, on `[batch, heads, seq, head_width]`.
    pub fn attention(&self, [q, k, v]: [&Tensor; 3], window: Option<i64>, scale: Option<f64>) -> Tensor {
        packed_attention(q, k, v, &self.lengths, window, scale).unwrap()
    }
}
