//! Coalesces several tensors into one asynchronous c10d collective.
//!
//! The tensors are packed into a *table* with a row for each member and some columns for each tensor. Let two members
//! gather `a` in parts of 2 and 2, and `b` in parts of 2 and 1. The rows are then `a0 a1 b0 b1` and `a2 a3 b2 _`.
//!
//! One `cat` packs a table and one `split_with_sizes_copy` unpacks it. A tensor that leaves gaps, as `b` does, takes another copy.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::connection::C10d;
use super::flat::{bytes, flat, lengths, reduce};
use crate::comm::backend::{CoalescedItem, Completion};
use crate::comm::call::CollectiveCall;
use crate::trace::CollectiveKind;
use crate::{Reduce, Result};

/// A GPU copies fastest between addresses that are multiples of this many bytes.
const ALIGNMENT: usize = 16;

/// One tensor's part of a table.
struct Columns {
    width: i64,
    /// How much of each row the tensor fills.
    lengths: Vec<i64>,
}

impl Columns {
    /// For a table whose elements have this dtype.
    fn new(lengths: Vec<i64>, dtype: Kind) -> Self {
        let longest = lengths.iter().copied().fold(0, i64::max) as usize;
        Self { width: longest.next_multiple_of(ALIGNMENT / dtype.elt_size_in_bytes()) as i64, lengths }
    }

    fn has_gaps(&self) -> bool {
        self.lengths.iter().any(|&length| length != self.width)
    }

    /// A matrix of these columns for the flat tensor `all`: a view of that if there are no gaps, and else new memory.
    fn matrix_for(&self, all: &Tensor) -> Result<Tensor> {
        let shape = [self.lengths.len() as i64, self.width];
        Ok(if self.has_gaps() { all.f_new_empty(shape, (all.f_kind()?, all.device())) } else { all.f_view(shape) }?)
    }

    /// Pairs each block of such new memory with the range of `all` that belongs there. Consecutive rows of equal length make one
    /// block.
    fn blocks(&self, matrix: &Tensor, all: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
        let (mut blocks, mut row, mut offset) = (Vec::new(), 0, 0);
        for run in self.lengths.chunk_by(i64::eq).filter(|_| self.has_gaps()) {
            let (rows, length) = (run.len() as i64, run[0]);
            let range = all.f_narrow(0, offset, rows * length)?.f_view([rows, length])?;
            blocks.push((matrix.f_narrow(0, row, rows)?.f_narrow(1, 0, length)?, range));
            (row, offset) = (row + rows, offset + rows * length);
        }
        Ok(blocks)
    }
}

/// Implements `Backend::start`. With `native_sum` a reduce-scatter is the library's own; without it, an all-to-all and
/// a local sum.
pub(super) fn start(
    group: Arc<C10d>,
    call: &CollectiveCall,
    items: &[CoalescedItem],
    native_sum: bool,
) -> Result<Option<Completion>> {
    if items.iter().flat_map(|item| &item.counts).all(|&count| count == 0) {
        return Ok(None);
    }
    match call.kind {
        CollectiveKind::AllGather => gather(group, call, items).map(Some),
        _ => scatter(group, call, items, native_sum).map(Some),
    }
}

/// The table holds bytes, so the items' dtypes may differ.
fn gather(group: Arc<C10d>, call: &CollectiveCall, items: &[CoalescedItem]) -> Result<Completion> {
    let columns = items.iter().map(|it| Ok(Columns::new(lengths(&it.counts, &it.input)?, Kind::Uint8)));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let mut pieces = Vec::new();
    for (item, columns) in items.iter().zip(&columns) {
        let gap = Tensor::f_empty([columns.width - columns.lengths[group.index]], (Kind::Uint8, group.device))?;
        pieces.extend([bytes(&item.input)?, gap].into_iter().filter(|piece| piece.numel() > 0));
    }
    let row = Tensor::f_cat(&pieces, 0)?;
    let table = Tensor::f_empty([group.size as i64, row.numel() as i64], (Kind::Uint8, group.device))?;
    let work = group.begin(call, |it| it.all_gather(&row, &flat(&table)?))?;
    Ok(Box::new(move |call, items| {
        group.end(call, work)?;
        let outputs = items.iter().map(|item| bytes(&item.output)).collect::<Result<Vec<_>>>()?;
        let matrices = columns.iter().zip(&outputs).map(|(it, all)| it.matrix_for(all)).collect::<Result<Vec<_>>>()?;
        table.f_split_with_sizes_copy_out(&matrices, Vec::from_iter(columns.iter().map(|it| it.width)), 1)?;
        for ((columns, matrix), output) in columns.iter().zip(&matrices).zip(&outputs) {
            for (block, mut range) in columns.blocks(matrix, output)? {
                range.f_copy_(&block)?;
            }
        }
        Ok(())
    }))
}

fn scatter(group: Arc<C10d>, call: &CollectiveCall, items: &[CoalescedItem], native_sum: bool) -> Result<Completion> {
    let options = (items[0].input.f_kind()?, group.device);
    // The row that this rank gets is split into each item's output, and the gap after that.
    let (mut matrices, mut sizes) = (Vec::new(), Vec::new());
    for item in items {
        let columns = Columns::new(item.counts.iter().map(|&count| count as i64).collect(), options.0);
        let input = flat(&item.input)?;
        let matrix = columns.matrix_for(&input)?;
        for (mut block, range) in columns.blocks(&matrix, &input)? {
            block.f_copy_(&range)?;
        }
        matrices.push(matrix);
        sizes.extend([columns.lengths[group.index], columns.width - columns.lengths[group.index]]);
    }
    let table = Tensor::f_cat(&matrices, 1)?;
    let row = Tensor::f_empty([table.size2()?.1], options)?;
    let terms = if native_sum { None } else { Some(table.f_empty_like()?) };
    let each = lengths(&vec![row.numel(); group.size], &table)?;
    let work = group.begin(call, |it| match &terms {
        None => it.reduce_scatter(&flat(&table)?, &row, Reduce::Sum),
        Some(terms) => it.all_to_all(&bytes(&table)?, &each, &bytes(terms)?, &each),
    })?;
    Ok(Box::new(move |call, items| {
        group.end(call, work)?;
        if let Some(terms) = terms {
            reduce(&flat(&terms)?, Reduce::Sum, &row)?;
        }
        let mut outputs = Vec::new();
        for (item, gap) in items.iter().zip(sizes.iter().skip(1).step_by(2)) {
            outputs.extend([flat(&item.output)?, Tensor::f_empty([*gap], options)?]);
        }
        Ok(row.f_split_with_sizes_copy_out(&outputs, sizes, 0)?)
    }))
}
