//! What a fingerprint leaves out.

/// The plain GPU tensors that went into a replicated DTensor, and that the ranks do not compare yet, since a rank may be computing
/// alone. It is the number of a set in the rank's log of inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Unshared(pub u64);

impl Unshared {
    pub(crate) const NONE: Self = Self(0);
}
