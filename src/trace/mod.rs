//! The record of collectives and fallbacks.

pub(crate) mod public {}
