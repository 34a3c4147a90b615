//! The arithmetic of one mesh axis cutting one dim.
//!
//! A [`Layout`](super::Layout) stores each cut in its coarsest equivalent form, so that equal shards compare equal; see
//! [`Cut::simplified`].
//!
//! A cut with equal sections repeats with the period `size / outer`. A cut with unequal sections has no period. It
//! survives only the splits and slices that take whole sections, backward's `cat` of those pieces, and the reshapes
//! that leave its `outer` in one dim.

use std::ops::Range;

use super::ranges::{Ranges, append, count, intersect};

/// What one mesh axis does to one dim.
///
/// The dim is read as `outer x extent x rest`, so an index has three digits. The indices with the same middle digit are
/// one *unit*, and the axis splits the units among its ranks in ceiling-sized chunks. In a dim of 12, `outer: 2,
/// extent: 3` makes three units: `{0, 1, 6, 7}`, `{2, 3, 8, 9}` and `{4, 5, 10, 11}`.
///
/// The examples below write such a cut as `2x3`.
///
/// The cut `2x3` has two equal *sections*, `0..6` and `6..12`, and each section has a piece of all three units. With
/// [`Shares`], the `outer` blocks are grouped into fewer sections of unequal sizes, as in a fused query, key and value.
/// In a dim of 8, the shares 2, 1, 1 and `extent: 2` make the sections `0..4`, `4..6` and `6..8`, and the units
/// `{0, 1, 4, 6}` and `{2, 3, 5, 7}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cut {
    pub dim: usize,
    pub outer: i64,
    pub extent: i64,
    pub shares: Shares,
}

/// The number of `outer` blocks in each section, followed by zeros. The numbers add up to `outer`, and have no common
/// factor. All are zero if the sections are equal.
pub(crate) type Shares = [u16; 4];
const EQUAL: Shares = [0; 4];

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn chunk_size(units: i64, ranks: usize) -> i64 {
    (units as usize).div_ceil(ranks) as i64
}

/// The chunk of `units` that member `index` of `ranks` gets. The last members may get fewer units, or none.
fn chunk_of(units: Ranges, ranks: usize, index: usize) -> Ranges {
    let size = chunk_size(count(&units), ranks);
    let (mut skip, mut take, mut chunk) = (size * index as i64, size, Ranges::new());
    for range in units {
        let start = (range.start + skip).min(range.end);
        let end = (start + take).min(range.end);
        (skip, take) = (skip - (start - range.start), take - (end - start));
        append(&mut chunk, start..end);
    }
    chunk
}

impl Cut {
    pub(crate) fn new(dim: usize, outer: i64, extent: i64) -> Self {
        Self { dim, outer, extent, shares: EQUAL }
    }

    /// The cut of `Shard(dim)`.
    pub(super) fn plain(dim: usize, size: i64) -> Self {
        Self::new(dim, 1, size.max(1))
    }

    /// The cut whose sections have the proportions of `sizes`. `None` if a section is empty, or if the sections are
    /// unequal and too many for [`Shares`].
    pub(crate) fn of_sections(dim: usize, sizes: &[i64], extent: i64) -> Option<Self> {
        let block = sizes.iter().try_fold(0, |block, &size| (size > 0).then(|| gcd(block, size)))?;
        let mut cut = Self::new(dim, 0, extent);
        let is_equal = sizes.iter().all(|&size| size == block);
        for (section, size) in sizes.iter().enumerate() {
            if !is_equal {
                *cut.shares.get_mut(section)? = (size / block).try_into().ok()?;
            }
            cut.outer += size / block;
        }
        Some(cut).filter(|_| !sizes.is_empty())
    }

    pub(crate) fn has_equal_sections(self) -> bool {
        self.shares == EQUAL
    }

    /// The index range of each section, in a dim of `size`.
    pub(crate) fn sections(self, size: i64) -> impl Iterator<Item = Range<i64>> {
        let equal = std::iter::repeat_n(1, if self.has_equal_sections() { self.outer as usize } else { 0 });
        let shares = equal.chain(self.shares.into_iter().filter(|&share| share > 0).map(i64::from));
        shares.scan(0, move |end, share| Some(std::mem::replace(end, *end + share * (size / self.outer))..*end))
    }

    /// The cut that the slice `range` of a dim of `size` inherits. `None` unless the slice consists of whole sections.
    pub(crate) fn within(self, range: &Range<i64>, size: i64) -> Option<Self> {
        let inside = self.sections(size).filter(|it| range.start <= it.start && it.end <= range.end);
        let sizes = Vec::from_iter(inside.map(|it| it.end - it.start));
        Self::of_sections(self.dim, &sizes, self.extent)
            .filter(|_| sizes.iter().sum::<i64>() == range.end - range.start)
    }

    pub(crate) fn fits(self, size: i64) -> bool {
        self.outer > 0 && self.extent > 0 && self.outer.checked_mul(self.extent).is_some_and(|units| size % units == 0)
    }

    /// Whether the two cuts read separate digits of an index, so that neither changes which units the other splits.
    ///
    /// In a dim of 24, `1x2` reads `index / 12` and `2x3` reads `index / 4 % 3`. Each half has all three units of
    /// `2x3`, so they are independent. `1x4` reads `index / 6`, and each half has only two of its units, so it depends
    /// on `1x2`.
    pub(super) fn independent_of(self, other: Cut) -> bool {
        self.dim != other.dim || self.is_above(other) || other.is_above(self)
    }

    /// Whether this cut's digit is within the `outer` digit of `other`, a cut of the same dim.
    fn is_above(self, other: Cut) -> bool {
        other.has_equal_sections() && other.outer % (self.outer * self.extent) == 0
    }

    /// What member `index` of `ranks` keeps of the indices `held`, in a dim of `size`.
    ///
    /// Only the units that have an index in `held` are split. Take `2x3` in a dim of 12, on two ranks:
    ///
    /// | `held` | Its units | Member 0 keeps | Member 1 keeps |
    /// |---|---|---|---|
    /// | `0..12` | 0, 1, 2 | `0..4`, `6..10` | `4..6`, `10..12` |
    /// | `0..4` | 0, 1 | `0..2` | `2..4` |
    pub(super) fn share_of(self, held: &[Range<i64>], size: i64, ranks: usize, index: usize) -> Ranges {
        if held.is_empty() {
            return Ranges::new();
        }
        let mine = chunk_of(self.units_in(held, size), ranks, index);
        let mut kept = Ranges::new();
        for Range { start, end } in self.sections(size) {
            let rest = (end - start) / self.extent;
            for units in &mine {
                append(&mut kept, start + units.start * rest..start + units.end * rest);
            }
        }
        intersect(held, &kept)
    }

    /// The units that have an index in `held`, in a dim of `size`.
    fn units_in(self, held: &[Range<i64>], size: i64) -> Ranges {
        let mut touched: Vec<Range<i64>> = Vec::new();
        // `range` counts from the start of a section, whose units have `rest` indices each.
        let mut touch = |range: Range<i64>, rest: i64| {
            let (first, end) = (range.start / rest, (range.end + rest - 1) / rest);
            let (start, length) = (first % self.extent, (end - first).min(self.extent));
            // A range that runs past the last unit wraps around to unit 0.
            touched.extend([start..(start + length).min(self.extent), 0..start + length - self.extent]);
        };
        if self.has_equal_sections() {
            for range in held {
                touch(range.clone(), size / self.outer / self.extent);
            }
        } else {
            for section @ Range { start, end } in self.sections(size) {
                for range in intersect(held, &[section]) {
                    touch(range.start - start..range.end - start, (end - start) / self.extent);
                }
            }
        }
        touched.sort_by_key(|range| range.start);
        let mut units = Ranges::new();
        for range in touched {
            append(&mut units, range);
        }
        units
    }

    /// The coarsest cut that leaves each of `ranks` the same indices, after the `earlier` cuts of this dim. Each
    /// earlier cut comes with its axis's number of ranks.
    ///
    /// | Cut | Ranks | Earlier cut | Result | Why |
    /// |---|---|---|---|---|
    /// | `1x12` | 4 | | `1x4` | Each chunk of 3 units becomes one unit. |
    /// | `1x10` | 3 | | `1x5` | Chunks of 4, 4 and 2 units are 2, 2 and 1 pairs. |
    /// | `1x8` | 2 | `1x2` on 2 ranks | `2x2` | A rank has one half, so this is `2x4`, in chunks of 2. |
    /// | `1x12` | 2 | `1x3` on 2 ranks | `1x12` | `1x2` would split `0..8` into 6 and 2, not 4 and 4. |
    pub(super) fn simplified(self, earlier: &[(Cut, usize)], ranks: usize) -> Cut {
        let mut cut = self;
        // An earlier cut with no more units than ranks leaves each rank at most one value of its digit. If this cut's
        // digit begins with the earlier cut's digit, that prefix is constant on a rank, and moves into `outer`.
        while let Some((fixed, _)) = earlier.iter().find(|(other, ranks)| {
            let one_unit_each = other.extent > 1 && other.extent <= *ranks as i64;
            let begins_alike = other.outer == cut.outer && other.has_equal_sections() && cut.has_equal_sections();
            one_unit_each && begins_alike && cut.extent % other.extent == 0
        }) {
            cut = Cut { outer: cut.outer * fixed.extent, extent: cut.extent / fixed.extent, ..cut };
        }
        // Units that no chunk boundary separates merge into one.
        let coarse = Cut { extent: cut.extent / gcd(cut.extent, chunk_size(cut.extent, ranks)), ..cut };
        // Merging is valid only if the chunks begin where they would without the earlier cuts. They do if the earlier
        // cuts are independent of each other, and each either leaves a rank all of this cut's units or takes the same
        // elements out of every one of its equal chunks.
        let chunks_are_equal = coarse.extent == ranks as i64;
        let keeps_boundaries = earlier.iter().enumerate().all(|(i, (other, _))| {
            earlier[..i].iter().all(|(before, _)| before.independent_of(*other))
                && (other.independent_of(cut) || chunks_are_equal && coarse.is_above(*other))
        });
        if keeps_boundaries { coarse } else { self }
    }

    /// The cut that splits the same elements after a reshape, if its digit still falls within one dim.
    ///
    /// Read flat, the tensor is `before x extent x after`, where `before` is `outer` times the sizes of the earlier
    /// dims. A new dim takes the cut if the product of the sizes before it divides `before`, and the product up to and
    /// including it is a multiple of `before x extent`. For `1x4` in dim 1 of `[8, 12]`, `before` is 8:
    ///
    /// | New shape | Cut |
    /// |---|---|
    /// | `[8, 4, 3]` | `1x4` in dim 1 |
    /// | `[96]` | `8x4` in dim 0 |
    /// | `[8, 2, 6]` | None: the four units span dims 1 and 2. |
    pub(crate) fn reshaped(self, from: &[i64], to: &[i64]) -> Option<Cut> {
        let before = from[..self.dim].iter().product::<i64>() * self.outer;
        if from.contains(&0) {
            return None;
        }
        let (mut start, mut found) = (1, None);
        for (dim, &size) in to.iter().enumerate() {
            // Only a cut of extent 1 can fit several dims. Such a cut takes the first dim that gives it the least
            // `outer`, so that a batch of one or a single head keeps its cut through a flattening and back.
            let nearer = found.is_none_or(|found: Cut| before / start < found.outer);
            let keeps_shares = self.has_equal_sections() || before == start * self.outer;
            if nearer && keeps_shares && before % start == 0 && (start * size) % (before * self.extent) == 0 {
                found = Some(Cut { dim, outer: before / start, ..self });
            }
            start *= size;
        }
        found
    }
}
