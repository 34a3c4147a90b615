//! Pending reductions.

use crate::Reduce;
use crate::layout::Layout;

/// The reduction that each mesh axis still owes, in two bits per axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pending(pub u64);

impl Pending {
    pub(crate) const NONE: Self = Self(0);
    const OPS: [Reduce; 3] = [Reduce::Sum, Reduce::Max, Reduce::Min];

    pub(crate) fn of(layout: &Layout) -> Self {
        let code = |op| 1 + Self::OPS.iter().take_while(|&&other| other != op).count() as u64;
        Self(layout.partials().fold(0, |bits, (axis, op)| bits | code(op) << (2 * axis)))
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn has_sum(self) -> bool {
        // A sum's code has its low bit set and its high bit clear.
        self.0 & !(self.0 >> 1) & 0x5555_5555_5555_5555 != 0
    }

    pub(crate) fn on(self, axis: usize) -> Option<Reduce> {
        (self.0 >> (2 * axis) & 3).checked_sub(1).map(|code| Self::OPS[code as usize])
    }
}
