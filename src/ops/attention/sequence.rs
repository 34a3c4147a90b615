//! Context parallelism by all-gather: the queries stay cut along the sequence, and each rank gathers the keys and
//! values. The gathered tensors are freed after forward, and gathered again in backward.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::heads::repeat_heads;
use super::operands::{Attention, HEADS, KEY, MASK, OP, QUERY, SEQUENCE, VALUE, empty_result, local_part};
use crate::Result;
use crate::layout::{Layout, Part, Ranges, append, count, part_of};
use crate::parallel::fsdp::Temporaries;
use crate::scopes::{self, Move};
use crate::tensor::convert::redistribute;
use crate::tensor::{Exchange, Sharded};
use crate::trace::Label;

/// The most causal queries in one call of the kernel. Each call reads only the keys up to its last query.
const TILE: i64 = 512;
/// The GPU's kernels read a mask in words of up to this many elements.
const WORD: i64 = 16;

impl Attention<'_> {
    /// Redistributes the keys, values and mask as [`by_queries`](Self::by_queries) does, for the ops of the unfused
    /// form.
    pub(super) fn gather_keys(&mut self) -> Result<()> {
        let query = self.query_cuts(|cut| cut.dim <= SEQUENCE)?;
        for operand in KEY..self.operands.len() {
            let (tensor, of_grad) = self.with_gradient_layout(operand, &query)?;
            self.operands[operand] = redistribute(&tensor, &self.mesh, &of_grad.reduced())?;
        }
        Ok(())
    }

    pub(super) fn by_queries(&self) -> Result<Tensor> {
        let (label, query) = (self.label()?, self.query_cuts(|cut| cut.dim <= SEQUENCE)?);
        let balance = self.load_balance(&label, &query);
        let mut temporaries = Temporaries::default();
        let own = query.local_shape(self.mesh.coords());
        let on_gpu = self.operands[QUERY].device().is_cuda();
        let mut local = |operand: usize| {
            let (tensor, of_grad) = self.with_gradient_layout(operand, &query)?;
            let moves = Sharded::on(&tensor, &self.mesh, OP)?.layout() != of_grad.reduced();
            let balance = balance.clone().filter(|_| operand == QUERY);
            // With a mask, a GPU has no fused kernel for grouped queries.
            let is_grouped = on_gpu && [KEY, VALUE].contains(&operand);
            let repeats =
                if is_grouped { own[HEADS] / of_grad.local_shape(self.mesh.coords())[HEADS].max(1) } else { 1 };
            let mesh = self.mesh.clone();
            let is_new = moves || balance.is_some() || repeats > 1;
            let make = move |tensor: &Tensor| match (local_part(tensor, &mesh, &of_grad)?, &balance) {
                (local, Some(balance)) => balance.apply(&local),
                (local, None) if repeats > 1 => Ok(repeat_heads(&local, repeats)?.f_contiguous()?),
                (local, None) => Ok(local),
            };
            if is_new && operand != MASK { temporaries.make(&tensor, make) } else { make(&tensor) }
        };
        let locals = (0..self.operands.len()).map(&mut local).collect::<Result<Vec<_>>>()?;
        let positions = match &balance {
            Some(balance) => balance.own().clone(),
            None => query.owned(SEQUENCE, self.mesh.coords()),
        };
        let result = if locals[QUERY].numel() == 0 {
            empty_result(&locals)?
        } else if let Some(documents) = &self.documents {
            let operands = [QUERY, KEY, VALUE].map(|operand| &locals[operand]);
            documents.attend(operands, &query.owned(0, self.mesh.coords()), &positions)?
        } else if self.is_causal() {
            self.tile_by_tile(&locals, &positions, &mut temporaries)?
        } else {
            self.call(&locals, false)?.f_transpose(1, 2)?
        };
        let result = temporaries.refill_before(result)?;
        temporaries.free();
        // Send each query's result back to the rank that the query came from.
        let restored = match balance {
            Some(balance) => Exchange { dim: 1, ..balance.reversed() }.apply(&result)?,
            None => result.shallow_clone(),
        };
        self.result(&label, &restored, &query)
    }

    /// The exchange of queries that balances causal attention among the ranks, since later queries attend to more keys.
    fn load_balance(&self, label: &Label, query: &Layout) -> Option<Exchange> {
        let axis = query.axes_cutting(SEQUENCE).last()?;
        if !self.is_causal() || self.documents.is_some() || !scopes::allows(OP, Move::Operand) {
            return None;
        }
        let (mesh, coords) = (self.mesh.clone(), self.mesh.coords());
        let all = query.map(|other, part| if other == axis { Part::Replicate } else { part }).owned(SEQUENCE, coords);
        let (held, wanted) = (query.owned_along(axis, SEQUENCE, coords), zigzag_shares(&all, mesh.sizes()[axis]));
        Some(Exchange { label: label.clone(), mesh, axis, dim: SEQUENCE as i64, held, wanted })
    }

    /// Causal attention for the queries at these `positions`, as `[batch, sequence, heads, ..]`.
    fn tile_by_tile(&self, locals: &[Tensor], positions: &Ranges, temporaries: &mut Temporaries) -> Result<Tensor> {
        let tiles =
            positions.iter().flat_map(|run| run.clone().step_by(TILE as usize).map(|at| at..run.end.min(at + TILE)));
        let tiles: Vec<Range<i64>> = tiles.collect();
        let lengths = Vec::from_iter(tiles.iter().map(|tile| tile.end - tile.start));
        let (kind, device, keys) = (locals[QUERY].f_kind()?, locals[QUERY].device(), self.size(KEY, SEQUENCE));
        let rows = lengths.iter().copied().max().unwrap_or(0);
        let shift = whole_words(tiles[tiles.len() - 1].start);
        let triangle = temporaries.make(&self.operands[QUERY], move |_| triangle(rows, shift, kind, device))?;
        let attend = |(tile, queries): (&Range<i64>, Tensor)| {
            let seen = tile.end.min(keys);
            let mut mask = triangle.f_narrow(0, 0, tile.end - tile.start)?.f_narrow(1, shift - tile.start, seen)?;
            if tile.start % WORD != 0 && device.is_cuda() {
                mask = mask.copy();
            }
            let [keys, values] = [KEY, VALUE].map(|operand| locals[operand].f_narrow(SEQUENCE as i64, 0, seen));
            Ok(self.call([queries, keys?, values?, mask], false)?.f_transpose(1, 2)?)
        };
        let queries = locals[QUERY].f_split_with_sizes(&lengths, SEQUENCE as i64)?;
        Ok(Tensor::f_cat(&tiles.iter().zip(queries).map(attend).collect::<Result<Vec<_>>>()?, 1)?)
    }
}

fn whole_words(elements: i64) -> i64 {
    (elements + WORD - 1) / WORD * WORD
}

/// An additive mask that lets row `i` attend to the columns up to `shift + i`. Its columns from `shift - start` on are
/// the causal mask of the tile that begins at `start`, so all tiles share this memory.
fn triangle(rows: i64, shift: i64, kind: Kind, device: Device) -> Result<Tensor> {
    Ok(Tensor::f_full([rows, shift + whole_words(rows)], f64::NEG_INFINITY, (kind, device))?.f_triu_(shift + 1)?)
}

/// Each member's share of the positions `all`. Tiles are assigned in zigzag order, so that the members' positions have
/// equal sums.
///
/// Two members get 8 tiles as 0, 3, 4, 7 and 1, 2, 5, 6.
fn zigzag_shares(all: &Ranges, members: usize) -> Vec<Ranges> {
    let (total, round) = (count(all), 2 * members as i64);
    let tiles = (total + round * TILE - 1) / (round * TILE) * round;
    // Long tiles begin at whole words.
    let grain = if total >= 8 * WORD * tiles { WORD } else { 1 };
    let start = |tile: i64| if tile == tiles { total } else { (total * tile / tiles + grain / 2) / grain * grain };
    let mut shares = vec![Ranges::new(); members];
    for tile in 0..tiles {
        let share = &mut shares[(tile % round).min(round - 1 - tile % round) as usize];
        for run in part_of(all, start(tile)..start(tile + 1)) {
            append(share, run);
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_query_is_assigned_once_and_causal_work_is_even() {
        for (length, members) in [(97, 2), (97, 3), (1031, 4), (4099, 2), (8192, 3), (100_003, 8), (3, 4)] {
            let shares = zigzag_shares(&Ranges::from_elem(0..length, 1), members);
            let mut all = Vec::from_iter(shares.iter().flatten().cloned().flatten());
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..length));
            let keys_seen = |share: &Ranges| share.iter().cloned().flatten().map(|at| at + 1).sum::<i64>();
            let (most, fair) =
                (shares.iter().map(keys_seen).max().unwrap(), length * (length + 1) / 2 / members as i64);
            assert!(length < 10 || most * 100 <= fair * 106, "{length} on {members}: {most} for {fair}");
        }
    }
}
