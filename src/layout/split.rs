//! Splits a shard among the ranks that hold replicas of it.

use super::axes::Axes;
use super::cut::Cut;
use super::placement::Part;
use super::tensor_layout::Layout;

/// A cut is even enough if its largest shard exceeds that of the best cut by at most this fraction.
const IMBALANCE_DIVISOR: i64 = 8;

impl Layout {
    /// This layout with a cut along each of `axes` that replicates it. Each rank keeps a slice of what it holds now.
    ///
    /// The cut is in the first dim of `order` that splits evenly enough, so that the slice is likely to be contiguous. On a
    /// mesh of 2 "dp" and 2 "tp" ranks:
    ///
    /// | Layout | Split along "dp" | Why |
    /// |---|---|---|
    /// | `[8, 4@tp]` | `[8@dp, 4@tp]` | |
    /// | `[8@tp, 4]` | `[8@dp(2x2)@tp, 4]` | A plain cut of dim 0 would come before that of "tp", and move its shards. |
    /// | `[3, 8@tp]` | `[3, 8@dp(2x2)@tp]` | Two of three rows is too uneven. |
    /// | `[]` | `[]` | There is nothing to split. |
    pub(crate) fn split_among(&self, axes: Axes, order: &[i64]) -> Self {
        let mut layout = self.clone();
        for axis in (0..self.mesh.len()).filter(|&axis| axes.contains(axis)) {
            if self.mesh[axis] == 1 || self.parts[axis] != Part::Replicate {
                continue;
            }
            let slices = Vec::from_iter(order.iter().filter_map(|&dim| layout.sliced(axis, dim as usize)));
            let Some(least) = slices.iter().map(Self::largest_shard).min() else { continue };
            let is_even = |it: &Self| it.largest_shard() <= least + least / IMBALANCE_DIVISOR;
            layout = slices.into_iter().find(is_even).expect("the least is even");
        }
        layout
    }

    /// `None` unless `axis` can cut `dim` into smaller shards with no data moving.
    fn sliced(&self, axis: usize, dim: usize) -> Option<Self> {
        let later = self.cuts().filter(|(other, cut)| *other > axis && cut.dim == dim);
        let outer = later.map(|(_, cut)| cut.outer * cut.extent).max().unwrap_or(1);
        let cut = Cut::new(dim, outer, self.shape[dim] / outer);
        if !cut.fits(self.shape[dim]) {
            return None;
        }
        let sliced = self.map(|other, part| if other == axis { Part::Cut(cut) } else { part });
        let is_local = self.steps_to(&sliced).iter().all(|step| !step.communicates());
        (is_local && sliced.largest_shard() < self.largest_shard()).then_some(sliced)
    }
}
