//! The arithmetic of one mesh axis cutting one dim.

use std::ops::Range;

use smallvec::SmallVec;

/// Sorted index ranges that are neither empty nor adjacent.
pub(crate) type Ranges = SmallVec<[Range<i64>; 1]>;

/// `dim` is read as `outer x extent x rest`, and the units of `extent` that a rank still has are dealt out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cut {
    pub dim: usize,
    pub outer: i64,
    pub extent: i64,
}

pub(crate) fn count(ranges: &[Range<i64>]) -> i64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

pub(crate) fn intersect(a: &[Range<i64>], b: &[Range<i64>]) -> Ranges {
    let (mut i, mut j, mut common) = (0, 0, Ranges::new());
    while i < a.len() && j < b.len() {
        append(&mut common, a[i].start.max(b[j].start)..a[i].end.min(b[j].end));
        if a[i].end < b[j].end { i += 1 } else { j += 1 }
    }
    common
}

/// Adds a range that starts no earlier than the last one.
fn append(ranges: &mut Ranges, range: Range<i64>) {
    match ranges.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn chunk_size(units: i64, ranks: usize) -> i64 {
    (units as usize).div_ceil(ranks) as i64
}

impl Cut {
    /// The cut of `Shard(dim)`.
    pub(super) fn plain(dim: usize, size: i64) -> Self {
        Self { dim, outer: 1, extent: size.max(1) }
    }

    pub(crate) fn fits(self, size: i64) -> bool {
        self.outer > 0 && self.extent > 0 && self.outer.checked_mul(self.extent).is_some_and(|units| size % units == 0)
    }

    /// Whether the two read separate digits of an index, so that neither changes what the other deals.
    pub(super) fn independent_of(self, other: Cut) -> bool {
        let above = |a: Cut, b: Cut| b.outer % (a.outer * a.extent) == 0;
        self.dim != other.dim || above(self, other) || above(other, self)
    }

    /// What member `index` of `ranks` keeps of the indices `held`, in a dim of `size`.
    pub(super) fn deal(self, held: &[Range<i64>], size: i64, ranks: usize, index: usize) -> Ranges {
        if held.is_empty() {
            return Ranges::new();
        }
        let period = size / self.outer;
        let unit = period / self.extent;
        let mut touched: Vec<Range<i64>> = Vec::new();
        for range in held {
            let (first, end) = (range.start / unit, (range.end + unit - 1) / unit);
            let (start, length) = (first % self.extent, (end - first).min(self.extent));
            touched.extend([start..(start + length).min(self.extent), 0..start + length - self.extent]);
        }
        touched.sort_by_key(|range| range.start);
        let mut units = Ranges::new();
        touched.into_iter().for_each(|range| append(&mut units, range));

        let chunk = chunk_size(count(&units), ranks);
        let (mut skip, mut take, mut mine) = (chunk * index as i64, chunk, Ranges::new());
        for range in units {
            let start = (range.start + skip).min(range.end);
            let end = (start + take).min(range.end);
            (skip, take) = (skip - (start - range.start), take - (end - start));
            append(&mut mine, start..end);
        }
        let mut kept = Ranges::new();
        for base in (0..self.outer).map(|block| block * period) {
            mine.iter().for_each(|units| append(&mut kept, base + units.start * unit..base + units.end * unit));
        }
        intersect(held, &kept)
    }

    /// The coarsest cut with the same effect after the `earlier` cuts of this dim, each given with its rank count.
    pub(super) fn simplified(self, earlier: &[(Cut, usize)], ranks: usize) -> Cut {
        let mut cut = self;
        // A digit of which an earlier axis left each rank one value at most adds nothing to deal.
        while let Some((fixed, _)) = earlier.iter().find(|(other, ranks)| {
            let single = other.extent > 1 && other.extent <= *ranks as i64;
            single && other.outer == cut.outer && cut.extent % other.extent == 0
        }) {
            cut = Cut { outer: cut.outer * fixed.extent, extent: cut.extent / fixed.extent, ..cut };
        }
        let coarse = Cut { extent: cut.extent / gcd(cut.extent, chunk_size(cut.extent, ranks)), ..cut };
        let even = coarse.extent == ranks as i64;
        let regular = earlier.iter().enumerate().all(|(i, (other, _))| {
            earlier[..i].iter().all(|(before, _)| before.independent_of(*other))
                && (other.independent_of(cut) || even && other.outer % (coarse.outer * coarse.extent) == 0)
        });
        if regular { coarse } else { self }
    }

    /// The same cut of the same elements after a reshape, if it still lies within one dim.
    pub(crate) fn reshaped(self, from: &[i64], to: &[i64]) -> Option<Cut> {
        let before = from[..self.dim].iter().product::<i64>() * self.outer;
        if from.contains(&0) {
            return None;
        }
        let (mut start, mut found) = (1, None);
        for (dim, &size) in to.iter().enumerate() {
            // Only a cut of extent 1 can fit several dims; it takes the one that begins nearest to it, and the
            // first of those, so that a batch of one or a single head keeps its cut through a flattening and back.
            let nearer = found.is_none_or(|found: Cut| before / start < found.outer);
            if nearer && before % start == 0 && (start * size) % (before * self.extent) == 0 {
                found = Some(Cut { dim, outer: before / start, extent: self.extent });
            }
            start *= size;
        }
        found
    }
}
