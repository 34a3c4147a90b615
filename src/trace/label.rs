//! What a collective or a new DTensor is for.

use std::sync::Arc;

use super::name::Name;
use crate::ffi::autograd::in_backward;
use crate::fingerprint::{Fingerprint, Unshared};

/// Every collective and every new DTensor takes a label. Traces and errors show it, and the divergence check compares it.
#[derive(Clone)]
pub(crate) struct Label {
    /// The op or function that is running. It is empty for a collective that the program calls itself.
    pub op: &'static str,
    pub name: Name,
    pub fingerprint: Fingerprint,
    pub unshared: Unshared,
    /// Set for the work at the end of a backward pass, which libtorch no longer counts as backward.
    pub ends_backward: bool,
    /// Only filled in while a trace is open.
    pub moved: Option<Arc<Moved>>,
}

impl Label {
    #[inline]
    pub(crate) const fn new(op: &'static str, name: Name, fingerprint: Fingerprint) -> Self {
        Self { op, name, fingerprint, unshared: Unshared::NONE, ends_backward: false, moved: None }
    }

    /// For values that may differ by rank, so that there is nothing to compare.
    pub(crate) const fn unchecked(op: &'static str) -> Self {
        Self::new(op, Name::NONE, Fingerprint::NONE)
    }

    #[must_use]
    pub(crate) fn with_op(&self, op: &'static str) -> Self {
        Self { op, ..self.clone() }
    }

    /// The label of a call's result at `index`.
    #[inline]
    #[must_use]
    pub(crate) fn nth(&self, index: usize) -> Self {
        let fingerprint = if index == 0 { self.fingerprint } else { self.fingerprint.with(index as u64) };
        Self { unshared: self.unshared, ..Self::new(self.op, self.name, fingerprint) }
    }

    pub(crate) fn is_backward(&self) -> bool {
        self.ends_backward || in_backward()
    }
}

/// What a trace says of the tensor that a collective moves; see [`Collective`](super::Collective).
#[derive(Clone, Default)]
pub(crate) struct Moved {
    pub variable: Option<String>,
    pub layouts: Option<(String, String)>,
}

impl Moved {
    pub(crate) fn several(names: impl Iterator<Item = Name>) -> Self {
        Self { variable: Some(Vec::from_iter(names.filter_map(Name::in_trace)).join(", ")), layouts: None }
    }
}
