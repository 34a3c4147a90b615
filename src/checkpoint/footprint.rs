//! Which elements of a tensor a shard holds.

use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::Mesh;
use crate::layout::Layout;
use crate::tensor::convert::placed;

/// For each dim, the ascending `[start, end)` ranges of global indices. The shard is their product, packed densely.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Footprint(pub Vec<Vec<[i64; 2]>>);

/// Consecutive indices along one dim that two shards share, as offsets into each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Run {
    pub source: i64,
    pub target: i64,
    pub length: i64,
}

impl Footprint {
    /// Every element of a tensor of this shape.
    pub fn full(shape: &[i64]) -> Self {
        Self(shape.iter().map(|&size| vec![[0, size]]).collect())
    }

    /// The elements of a tensor that this rank holds. A deferred tensor stays deferred.
    pub fn held(tensor: &Tensor) -> Self {
        placed(tensor).map_or_else(|| Self::full(&tensor.size()), |(mesh, layout, _)| Self::of(&layout, &mesh))
    }

    /// The elements that this rank holds under `layout`.
    pub fn of(layout: &Layout, mesh: &Mesh) -> Self {
        let along = |dim| layout.owned(dim, mesh.coords()).iter().map(|range| [range.start, range.end]).collect();
        Self((0..layout.shape.len()).map(along).collect())
    }

    pub fn shape(&self) -> Vec<i64> {
        self.0.iter().map(|ranges| ranges.iter().map(|[start, end]| end - start).sum()).collect()
    }

    /// Whether each dim's ranges ascend and stay within `shape`.
    pub fn fits(&self, shape: &[i64]) -> bool {
        let ascend = |(ranges, size): (&Vec<[i64; 2]>, _)| {
            [&0].into_iter().chain(ranges.as_flattened()).chain([size]).is_sorted()
        };
        self.0.len() == shape.len() && self.0.iter().zip(shape).all(ascend)
    }

    /// For each dim, the runs that this shard shares with `target`; `None` if they share no element.
    ///
    /// A shard of `[4, 8)` and a target of `[6, 12)` share one run of length 2, at offset 2 here and 0 in the target.
    pub fn overlap(&self, target: &Self) -> Option<Vec<Vec<Run>>> {
        self.0.iter().zip(&target.0).map(|(a, b)| Some(runs(a, b)).filter(|runs| !runs.is_empty())).collect()
    }
}

fn runs(mut source: &[[i64; 2]], mut target: &[[i64; 2]]) -> Vec<Run> {
    let (mut runs, mut source_offset, mut target_offset) = (Vec::new(), 0, 0);
    while let ([a, source_rest @ ..], [b, target_rest @ ..]) = (source, target) {
        let (start, end) = (a[0].max(b[0]), a[1].min(b[1]));
        if start < end {
            runs.push(Run {
                source: source_offset + start - a[0],
                target: target_offset + start - b[0],
                length: end - start,
            });
        }
        if a[1] <= b[1] {
            (source, source_offset) = (source_rest, source_offset + a[1] - a[0]);
        } else {
            (target, target_offset) = (target_rest, target_offset + b[1] - b[0]);
        }
    }
    runs
}
