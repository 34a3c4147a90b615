//! Placements and shard arithmetic.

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
