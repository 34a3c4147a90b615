//! How the model has read a unit in earlier passes: the prefetch order, and the dtypes to gather in.

use std::sync::Weak;

use tch::Kind;

/// `U` is the type of a unit.
pub(super) struct AccessPattern<U> {
    /// Whether the model goes on reading the unit after it has read each variable once.
    pub is_reread: bool,
    /// The prefetch order, in forward and in backward: the unit that first followed this one. `None` until this one is read.
    pub next: [Option<Weak<U>>; 2],
    /// The autocast under which `kinds` was learned.
    scope: Option<Kind>,
    kinds: Vec<GatherKind>,
}

/// The dtype in which an f32 variable is gathered.
#[derive(Clone, Copy, PartialEq)]
enum GatherKind {
    /// The variable has not been read under this autocast.
    Unknown,
    /// As it was last read: cast to a narrow dtype, or as it is.
    Last(Option<Kind>),
    /// In f32, since an op once needed more than the narrow dtype that had been gathered.
    Wide,
}

impl<U> AccessPattern<U> {
    pub(super) fn new(variables: usize) -> Self {
        Self { is_reread: false, next: [None, None], scope: None, kinds: vec![GatherKind::Unknown; variables] }
    }

    /// Forgets what was learned under another autocast.
    pub(super) fn set_autocast(&mut self, scope: Option<Kind>) {
        if std::mem::replace(&mut self.scope, scope) != scope {
            self.kinds.fill(GatherKind::Unknown);
        }
    }

    pub(super) fn note_read(&mut self, variable: usize, narrow: Option<Kind>) {
        if self.kinds[variable] != GatherKind::Wide {
            self.kinds[variable] = GatherKind::Last(narrow);
        }
    }

    pub(super) fn note_too_narrow(&mut self, variable: usize) {
        // Without autocast the casts were the program's own, and it may have stopped making all of them.
        if self.scope.is_none() {
            for kind in self.kinds.iter_mut().filter(|it| **it != GatherKind::Wide) {
                *kind = GatherKind::Unknown;
            }
        }
        self.kinds[variable] = GatherKind::Wide;
    }

    /// The narrow dtype to gather a variable in. At first, matrices are taken to be for products.
    pub(super) fn narrow(&self, variable: usize, ndim: usize) -> Option<Kind> {
        match self.kinds[variable] {
            GatherKind::Unknown => self.scope.filter(|_| ndim >= 2),
            GatherKind::Last(narrow) => narrow,
            GatherKind::Wide => None,
        }
    }
}
