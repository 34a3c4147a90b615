//! Coalesces several tensors into one asynchronous c10d collective.
//!
//! The tensors are packed into a *table* with a row for each member and some columns for each tensor. Let two members
//! gather `a` in parts of 2 and 2, and `b` in parts of 2 and 1. The rows are then `a0 a1 b0 b1` and `a2 a3 b2 _`.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::connection::C10d;
use super::flat::{bytes, flat, lengths, reduce};
use crate::comm::backend::{CoalescedItem, Completion};
use crate::comm::call::CollectiveCall;
use crate::trace::CollectiveKind;
use crate::{Reduce, Result};

/// Where one tensor is in a table.
struct Columns {
    start: i64,
    /// How much of each row the tensor fills.
    lengths: Vec<i64>,
}

impl Columns {
    /// Lays tensors with these lengths side by side. Returns each tensor's columns, and the table's width.
    fn side_by_side(lengths: Vec<Vec<i64>>) -> (Vec<Self>, i64) {
        let mut width = 0;
        let place = |lengths: Vec<i64>| {
            let start = width;
            width += lengths.iter().copied().fold(0, i64::max);
            Self { start, lengths }
        };
        let columns = lengths.into_iter().map(place).collect();
        (columns, width)
    }

    fn in_row(&self, row: &Tensor, member: usize) -> Result<Tensor> {
        Ok(row.f_narrow(0, self.start, self.lengths[member])?)
    }

    /// Pairs each block of `table` with the range of the flat tensor `all` that belongs there. Consecutive rows of
    /// equal length make one block.
    fn blocks(&self, table: &Tensor, all: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
        let (mut blocks, mut row, mut offset) = (Vec::new(), 0, 0);
        for run in self.lengths.chunk_by(i64::eq) {
            let (rows, length) = (run.len() as i64, run[0]);
            let range = all.f_narrow(0, offset, rows * length)?.f_view([rows, length])?;
            blocks.push((table.f_narrow(0, row, rows)?.f_narrow(1, self.start, length)?, range));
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
    let lengths = items.iter().map(|it| lengths(&it.counts, &it.input)).collect::<Result<_>>()?;
    let (columns, width) = Columns::side_by_side(lengths);
    let row = Tensor::f_empty([width], (Kind::Uint8, group.device))?;
    for (item, columns) in items.iter().zip(&columns) {
        columns.in_row(&row, group.index)?.f_copy_(&bytes(&item.input)?)?;
    }
    let table = Tensor::f_empty([group.size as i64, width], (Kind::Uint8, group.device))?;
    let work = group.begin(call, |it| it.all_gather(&row, &flat(&table)?))?;
    Ok(Box::new(move |call, items| {
        group.end(call, work)?;
        for (item, columns) in items.iter().zip(&columns) {
            for (block, mut range) in columns.blocks(&table, &bytes(&item.output)?)? {
                range.f_copy_(&block)?;
            }
        }
        Ok(())
    }))
}

fn scatter(group: Arc<C10d>, call: &CollectiveCall, items: &[CoalescedItem], native_sum: bool) -> Result<Completion> {
    let counts = |it: &CoalescedItem| it.counts.iter().map(|&count| count as i64).collect();
    let (columns, width) = Columns::side_by_side(items.iter().map(counts).collect());
    let options = (items[0].input.f_kind()?, group.device);
    let table = Tensor::f_empty([group.size as i64, width], options)?;
    for (item, columns) in items.iter().zip(&columns) {
        for (mut block, range) in columns.blocks(&table, &flat(&item.input)?)? {
            block.f_copy_(&range)?;
        }
    }
    let row = Tensor::f_empty([width], options)?;
    let terms = if native_sum { None } else { Some(table.f_empty_like()?) };
    let each = lengths(&vec![width as usize; group.size], &table)?;
    let work = group.begin(call, |it| match &terms {
        None => it.reduce_scatter(&flat(&table)?, &row, Reduce::Sum),
        Some(terms) => it.all_to_all(&bytes(&table)?, &each, &bytes(terms)?, &each),
    })?;
    Ok(Box::new(move |call, items| {
        group.end(call, work)?;
        if let Some(terms) = terms {
            reduce(&flat(&terms)?, Reduce::Sum, &row)?;
        }
        for (item, columns) in items.iter().zip(&columns) {
            flat(&item.output)?.f_copy_(&columns.in_row(&row, group.index)?)?;
        }
        Ok(())
    }))
}
