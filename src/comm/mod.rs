//! Collectives.

pub(crate) mod public {}
