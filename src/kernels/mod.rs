//! Ops that need their offset or a collective of their own.

pub(crate) mod loss;
