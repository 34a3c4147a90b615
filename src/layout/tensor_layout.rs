//! A tensor's placements on all axes of a mesh, and what they leave each rank.

use std::fmt::Write;
use std::ops::Range;

use smallvec::SmallVec;

use super::cut::Cut;
use super::dims::{Dims, wrap_dim};
use super::placement::{Owner, Part, Parts, Placement, Reduce};
use super::ranges::{Ranges, count};

/// Where every element of a tensor is placed on a mesh. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// The global shape.
    pub shape: Dims,
    /// The size of each mesh axis.
    pub mesh: SmallVec<[usize; 4]>,
    pub parts: Parts,
}

impl Layout {
    pub(crate) fn replicated(shape: &[i64], mesh: &[usize]) -> Self {
        Self { shape: shape.into(), mesh: mesh.into(), parts: mesh.iter().map(|_| Part::Replicate).collect() }
    }

    /// Puts the parts in canonical form, in which `Partial` on an axis of one rank is `Replicate`. Every cut must fit
    /// its dim.
    pub(crate) fn new(shape: &[i64], mesh: &[usize], parts: impl IntoIterator<Item = Part>) -> Self {
        let mut layout = Self::replicated(shape, mesh);
        for (axis, part) in parts.into_iter().enumerate() {
            layout.parts[axis] = match part {
                Part::Cut(cut) => Part::Cut(layout.canonical(axis, cut)),
                Part::Partial(_) if mesh[axis] == 1 => Part::Replicate,
                other => other,
            };
        }
        layout
    }

    pub(crate) fn from_placements(shape: &[i64], mesh: &[usize], placements: &[Placement]) -> Result<Self, String> {
        if placements.len() != mesh.len() {
            return Err(format!("{placements:?} does not give one placement for each of {} mesh axes", mesh.len()));
        }
        let dim_of = |dim| match shape.len() {
            0 => Err("a 0-dim tensor cannot be sharded".to_owned()),
            ndim => wrap_dim(dim, ndim),
        };
        let fitting = |cut: Cut, dim: i64| {
            let (size, Cut { outer, extent, .. }) = (shape[cut.dim], cut);
            let problem = || format!("dim {dim} has size {size}, which is no multiple of {outer} x {extent}");
            cut.fits(size).then_some(Part::Cut(cut)).ok_or_else(problem)
        };
        let part = |(placement, &ranks): (&Placement, &usize)| match *placement {
            Placement::Replicate => Ok(Part::Replicate),
            Placement::At(member) if member < ranks => Ok(Part::At(Owner::at(member))),
            Placement::At(member) => Err(format!("At({member}) names no rank of an axis that has {ranks}")),
            Placement::Partial(op) => Ok(Part::Partial(op)),
            Placement::Shard(dim) => dim_of(dim).map(|dim| Part::Cut(Cut::plain(dim, shape[dim]))),
            Placement::Blocks { dim, outer, extent } => fitting(Cut::new(dim_of(dim)?, outer, extent), dim),
            Placement::Fused { dim, shares, extent } => {
                let sizes = Vec::from_iter(shares.into_iter().filter(|&share| share > 0).map(i64::from));
                fitting(Cut::of_sections(dim_of(dim)?, &sizes, extent).ok_or("all shares are 0")?, dim)
            }
        };
        Ok(Self::new(shape, mesh, placements.iter().zip(mesh).map(part).collect::<Result<Parts, _>>()?))
    }

    pub(crate) fn placements(&self) -> Vec<Placement> {
        let placement = |(axis, part): (usize, &Part)| match *part {
            Part::Replicate => Placement::Replicate,
            Part::Partial(op) => Placement::Partial(op),
            Part::At(owner) => Placement::At(owner.member),
            Part::Cut(cut) if cut == self.canonical(axis, Cut::plain(cut.dim, self.shape[cut.dim])) => {
                Placement::Shard(cut.dim as i64)
            }
            Part::Cut(cut) => cut.into(),
        };
        self.parts.iter().enumerate().map(placement).collect()
    }

    /// This layout with each axis's part replaced.
    pub(crate) fn map(&self, mut f: impl FnMut(usize, Part) -> Part) -> Self {
        Self::new(&self.shape, &self.mesh, self.parts.iter().enumerate().map(|(axis, &part)| f(axis, part)))
    }

    /// This layout once its pending reductions are done.
    pub(crate) fn reduced(&self) -> Self {
        self.map(|_, part| if part.partial().is_some() { Part::Replicate } else { part })
    }

    /// The axes that split the tensor, with their cuts. A cut by an axis of one rank splits nothing and is left out.
    pub(crate) fn cuts(&self) -> impl Iterator<Item = (usize, Cut)> + '_ {
        let splitting = |(axis, part): (usize, &Part)| Some((axis, part.cut().filter(|_| self.mesh[axis] > 1)?));
        self.parts.iter().enumerate().filter_map(splitting)
    }

    /// The axes that split `dim`.
    pub(crate) fn axes_cutting(&self, dim: usize) -> impl Iterator<Item = usize> + '_ {
        self.cuts().filter(move |(_, cut)| cut.dim == dim).map(|(axis, _)| axis)
    }

    pub(crate) fn partials(&self) -> impl Iterator<Item = (usize, Reduce)> + '_ {
        self.parts.iter().enumerate().filter_map(|(axis, part)| Some((axis, part.partial()?)))
    }

    /// The axes along which one rank of several holds the tensor.
    pub(crate) fn owners(&self) -> impl Iterator<Item = (usize, Owner)> + '_ {
        let alone = |(axis, part): (usize, &Part)| Some((axis, part.owner().filter(|_| self.mesh[axis] > 1)?));
        self.parts.iter().enumerate().filter_map(alone)
    }

    /// Whether another rank owns the tensor, so that the rank at `coords` holds none of it.
    ///
    /// Every dim of an absent rank's local tensor has the size 0. A 0-dim local tensor has one meaningless element.
    pub(crate) fn is_absent(&self, coords: &[usize]) -> bool {
        self.owners().any(|(axis, owner)| owner.member != coords[axis])
    }

    /// The layout of a tensor of `shape` that has this layout's owners, and is replicated along all other axes.
    pub(crate) fn whole_with_owners(&self, shape: &[i64]) -> Self {
        Self::new(shape, &self.mesh, self.parts.iter().map(|part| part.gathered()))
    }

    /// This layout with the owners of `other` on the axes that have none here.
    pub(crate) fn or_owned_as(&self, other: &Self) -> Self {
        self.map(|axis, part| part.owner().or(other.parts[axis].owner()).map_or(part, Part::At))
    }

    /// Whether the pending reductions differ in kind, so that their order matters.
    pub(crate) fn is_mixed(&self) -> bool {
        Reduce::differ(self.partials().map(|(_, op)| op))
    }

    pub(crate) fn is_split(&self) -> bool {
        self.cuts().next().is_some()
    }

    /// Whether some rank lacks some of the tensor's elements.
    pub(crate) fn is_distributed(&self) -> bool {
        self.is_split() || self.owners().next().is_some()
    }

    /// Whether every rank holds all of the tensor's values, with no reduction pending.
    pub(crate) fn is_whole(&self) -> bool {
        !self.is_distributed() && self.partials().next().is_none()
    }

    /// The layout that this tensor's gradient should get, given that the gradient is `now` in another.
    ///
    /// The gradient takes the tensor's cuts and owners. Along an axis that replicates the tensor, the gradient keeps
    /// its own owner, and `Partial(Sum)` stays, so that one reduction also serves the gradients that are added later.
    pub(crate) fn for_gradient(&self, now: &Self) -> Self {
        self.map(|axis, part| match (part, now.parts[axis]) {
            (Part::Cut(_) | Part::At(_), _) => part,
            (Part::Replicate, kept @ (Part::Partial(Reduce::Sum) | Part::At(_))) => kept,
            _ => Part::Replicate,
        })
    }

    /// As [`for_gradient`](Self::for_gradient), for a leaf. Along an axis that replicates the leaf, a gradient that has
    /// an owner becomes `Partial(Sum)`.
    pub(crate) fn for_leaf_gradient(&self, now: &Self) -> Self {
        let is_term = |axis: usize, part: Part| part.owner().is_some() && self.parts[axis].owner().is_none();
        self.for_gradient(now).map(|axis, part| if is_term(axis, part) { Part::Partial(Reduce::Sum) } else { part })
    }

    /// The indices along `dim` that the rank at `coords` holds, in order.
    pub(crate) fn owned(&self, dim: usize, coords: &[usize]) -> Ranges {
        if self.is_absent(coords) {
            return Ranges::new();
        }
        let size = self.shape[dim];
        let all = std::iter::once(0..size).filter(|all: &Range<i64>| !all.is_empty()).collect();
        let cuts = self.cuts().filter(|(_, cut)| cut.dim == dim);
        cuts.fold(all, |held, (axis, cut)| cut.share_of(&held, size, self.mesh[axis], coords[axis]))
    }

    /// What each member of `axis` [owns](Self::owned), in the group of the rank at `coords`.
    pub(crate) fn owned_along(&self, axis: usize, dim: usize, coords: &[usize]) -> Vec<Ranges> {
        let of = |member| self.owned(dim, &[&coords[..axis], &[member], &coords[axis + 1..]].concat());
        (0..self.mesh[axis]).map(of).collect()
    }

    pub(crate) fn local_shape(&self, coords: &[usize]) -> Dims {
        (0..self.shape.len()).map(|dim| count(&self.owned(dim, coords))).collect()
    }

    /// The number of elements in the largest shard, which is that of the first rank that is not absent.
    pub(crate) fn largest_shard(&self) -> i64 {
        self.local_shape(&self.first_coords()).iter().product()
    }

    /// The coordinates of the first rank that is not absent.
    pub(crate) fn first_coords(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.owner().map_or(0, |owner| owner.member)).collect()
    }

    /// The coordinates of every rank, in rank order.
    pub(crate) fn all_coords(&self) -> Vec<Vec<usize>> {
        self.mesh.iter().fold(vec![vec![]], |all, &size| {
            all.iter().flat_map(|coords| (0..size).map(move |i| [&coords[..], &[i]].concat())).collect()
        })
    }

    /// The layout in one line, as in `f32[8@dp, 2304@tp(3x2)] Partial(Sum)@sp`.
    pub(crate) fn describe(&self, dtype: &str, axes: &[String]) -> String {
        let mut dims: Vec<String> = self.shape.iter().map(i64::to_string).collect();
        let mut suffix = String::new();
        for ((placement, part), name) in self.placements().iter().zip(&self.parts).zip(axes) {
            let _ = match (placement, part) {
                (Placement::Blocks { outer, extent, .. }, Part::Cut(cut)) => {
                    write!(dims[cut.dim], "@{name}({outer}x{extent})")
                }
                (Placement::Fused { shares, extent, .. }, Part::Cut(cut)) => {
                    let shares = Vec::from_iter(shares.iter().filter(|&&share| share > 0).map(u16::to_string));
                    write!(dims[cut.dim], "@{name}({}x{extent})", shares.join(":"))
                }
                (_, Part::Cut(cut)) => write!(dims[cut.dim], "@{name}"),
                (_, Part::Partial(op)) => write!(suffix, " Partial({op:?})@{name}"),
                (_, Part::At(owner)) => write!(suffix, " At({})@{name}", owner.member),
                (_, Part::Replicate) => Ok(()),
            };
        }
        format!("{dtype}[{}]{suffix}", dims.join(", "))
    }

    /// The simplest cut that leaves each rank what `cut` does, given the axes before `axis`.
    fn canonical(&self, axis: usize, cut: Cut) -> Cut {
        let earlier = self.cuts().filter(|(before, other)| *before < axis && other.dim == cut.dim);
        let earlier: SmallVec<[(Cut, usize); 2]> = earlier.map(|(before, other)| (other, self.mesh[before])).collect();
        cut.simplified(&earlier, self.mesh[axis])
    }
}
