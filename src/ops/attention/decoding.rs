//! Attention of a few queries on the CPU. It reads a group's keys and values once for all its heads, and copies none.
#![allow(unsafe_code)]

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::inputs::{Inputs, Results, softmax_terms};
use crate::ops::cpu::CPU;
use crate::ops::simd::{Operand, RowGradient, dot_products, weighted_sums};

pub(super) type Kernel<E> = fn(&Inputs<E>, &Results<E>, Range<usize>);

/// Writes the results of these groups, which no other thread may use meanwhile.
pub(super) fn forward<E: Operand>(inputs: &Inputs<E>, results: &Results<E>, groups: Range<usize>) {
    for group in groups {
        CPU.simd.dispatch(Group { inputs, results, group });
    }
}

struct Group<'a, E> {
    inputs: &'a Inputs<E>,
    results: &'a Results<E>,
    group: usize,
}

impl<E: Operand> WithSimd for Group<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (inputs, (result, logsumexp)) = (self.inputs, self.results);
        let (rows, seen) = (inputs.heads_per_group * inputs.queries, inputs.seen_by(inputs.queries - 1));
        let (first_row, first_key) = (self.group * rows, self.group * inputs.keys);
        let queries = (rows, |row| inputs.query.row(first_row + row));
        let mut products = dot_products(simd, queries, (seen, |key| inputs.key.row(first_key + key)));
        for product in &mut products {
            *product *= inputs.scale;
        }
        let mut weights = vec![0.0; rows * seen];
        for (row, (products, weights)) in (first_row..).zip(products.chunks_mut(seen).zip(weights.chunks_mut(seen))) {
            let scores = inputs.masked(products, row / inputs.queries, row % inputs.queries);
            let (max, sum) = softmax_terms(simd, scores);
            RowGradient { max, scale: sum.recip(), upstream: 0.0 }.write(
                simd,
                scores,
                &[],
                &mut weights[..scores.len()],
            );
            // SAFETY: this thread alone has the group's rows.
            unsafe { logsumexp.row_mut(row)[0] = (max + sum.ln()) as f32 };
        }
        let values = (seen, |key| inputs.value.row(first_key + key));
        let sums = weighted_sums(simd, (rows, |row, key| weights[row * seen + key]), values);
        for (row, sums) in (first_row..).zip(sums.chunks(inputs.width)) {
            // SAFETY: as above.
            E::store(sums, unsafe { result.row_mut(row) });
        }
    }
}
