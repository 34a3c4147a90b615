//! What one mesh axis does to a tensor, as users write it and in canonical form.

use smallvec::SmallVec;

use super::cut::Cut;

/// How the ranks' values combine into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// The greatest; NaN wins.
    Max,
    /// The least; NaN wins.
    Min,
}

impl Reduce {
    /// Whether the reductions are not all of one kind.
    pub(crate) fn differ(mut ops: impl Iterator<Item = Self>) -> bool {
        ops.next().is_some_and(|first| ops.any(|op| op != first))
    }
}

/// How a tensor is placed along one mesh axis.
///
/// Where several axes cut one dim, a later axis cuts what the earlier ones left on the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank holds the same values.
    Replicate,
    /// This dim is split into ceiling-sized chunks, as `Tensor::chunk` does. The last ranks may get nothing.
    Shard(i64),
    /// The general shard: `dim` is read as `outer x extent x rest`, and `extent` is split as in `Shard`.
    ///
    /// Twelve heads, each kept on one rank, are `outer: 1, extent: 12`; a fused query, key and value is
    /// `outer: 3, extent: 12`.
    Blocks {
        /// The dim to cut.
        dim: i64,
        /// The number of equal parts that are each cut alike.
        outer: i64,
        /// The number of units in each part. A unit is never divided among ranks.
        extent: i64,
    },
    /// As `Blocks`, for up to four parts of unequal sizes.
    ///
    /// A fused query, key and value of 4, 2 and 2 heads is `shares: [2, 1, 1, 0], extent: 2`.
    Fused {
        /// The dim to cut.
        dim: i64,
        /// The proportions of the parts, followed by zeros.
        shares: [u16; 4],
        /// The number of units in each part.
        extent: i64,
    },
    /// Every rank holds a term, and the tensor is their reduction. Several such axes reduce in mesh order.
    Partial(Reduce),
    /// The rank at this coordinate holds everything, as a pipeline's stage does. The others hold no elements.
    At(usize),
}

impl From<Cut> for Placement {
    fn from(cut @ Cut { dim, outer, extent, shares }: Cut) -> Self {
        let dim = dim as i64;
        if cut.has_equal_sections() { Self::Blocks { dim, outer, extent } } else { Self::Fused { dim, shares, extent } }
    }
}

/// A [`Placement`] in canonical form, so that equal parts mean equal shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Replicate,
    Cut(Cut),
    Partial(Reduce),
    At(Owner),
}

/// The one member of an axis that holds a tensor. A call whose operands have different owners runs at the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Owner {
    /// True if the program placed the tensor there. False if the tensor was computed from a row in the member's shard,
    /// such as `stack.get(3)`.
    pub is_stage: bool,
    /// Which of the member's stages it is, as in Megatron's model chunks. It only puts owners in order, and moves no data.
    pub chunk: usize,
    pub member: usize,
}

impl Owner {
    /// The member in whose shard a row is.
    pub(crate) fn of_row(member: usize) -> Self {
        Self { is_stage: false, chunk: 0, member }
    }

    /// The owner that `At(member)` names.
    pub(crate) fn at(member: usize) -> Self {
        Self { is_stage: true, chunk: 0, member }
    }

    /// The members of an axis of `ranks` take the stages in turn.
    pub(crate) fn of_stage(stage: usize, ranks: usize) -> Self {
        Self { is_stage: true, chunk: stage / ranks, member: stage % ranks }
    }

    pub(crate) fn stage(self, ranks: usize) -> usize {
        self.chunk * ranks + self.member
    }
}

impl Part {
    pub(crate) fn cut(self) -> Option<Cut> {
        if let Part::Cut(cut) = self { Some(cut) } else { None }
    }

    pub(crate) fn partial(self) -> Option<Reduce> {
        if let Part::Partial(op) = self { Some(op) } else { None }
    }

    pub(crate) fn owner(self) -> Option<Owner> {
        if let Part::At(owner) = self { Some(owner) } else { None }
    }

    /// This part after gathering and reducing: `At` stays, and all others become `Replicate`.
    pub(crate) fn gathered(self) -> Self {
        self.owner().map_or(Self::Replicate, Self::At)
    }
}

/// One [`Part`] per mesh axis.
pub(crate) type Parts = SmallVec<[Part; 4]>;
