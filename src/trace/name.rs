//! The variable by which messages and traces name a tensor.

use std::fmt;

use once_cell::sync::Lazy;
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

/// Interns the variables' names, for the life of the process.
#[derive(Default)]
struct Texts {
    by_number: Vec<&'static str>,
    numbers: FxHashMap<&'static str, u32>,
}

static TEXTS: Lazy<RwLock<Texts>> = Lazy::new(RwLock::default);

/// The index of a variable's interned name, and in the two lowest bits how the tensor relates to that variable. The
/// index differs between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Name(pub u32);

const RELATION: u32 = 3;
const DERIVED: u32 = 1;
const GRADIENT: u32 = 2;
/// The variable itself, or a view or a cast of it.
const ITSELF: u32 = 3;

impl Name {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn variable(text: &str) -> Self {
        let mut texts = TEXTS.write();
        if !texts.numbers.contains_key(text) {
            let (text, number): (&'static str, _) = (String::leak(text.into()), texts.by_number.len() as u32);
            texts.by_number.push(text);
            texts.numbers.insert(text, number);
        }
        Self(texts.numbers[text] << 2 | ITSELF)
    }

    pub(crate) fn text(self) -> Option<&'static str> {
        (self != Self::NONE).then(|| TEXTS.read().by_number[(self.0 >> 2) as usize])
    }

    pub(crate) fn is_variable(self) -> bool {
        self.0 & RELATION == ITSELF
    }

    #[inline]
    pub(crate) fn is_gradient(self) -> bool {
        self.0 & RELATION == GRADIENT
    }

    #[inline]
    fn related(self, relation: u32) -> Self {
        if self == Self::NONE { self } else { Self(self.0 & !RELATION | relation) }
    }

    pub(crate) fn gradient(self) -> Self {
        self.related(GRADIENT)
    }

    #[inline]
    pub(crate) fn derived(self) -> Self {
        self.related(DERIVED)
    }

    /// The name of a copy. A copy of a variable is only derived from it, but a copy of a gradient is still the
    /// gradient.
    #[inline]
    pub(crate) fn copied(self) -> Self {
        if self.is_gradient() { self } else { self.derived() }
    }

    /// The name with the closer relation to its variable; `self` on a tie.
    #[inline]
    pub(crate) fn or_nearer(self, other: Self) -> Self {
        if other.0 & RELATION > self.0 & RELATION { other } else { self }
    }

    /// `w` for that variable and `w.grad` for its gradient, as traces show them.
    pub(crate) fn in_trace(self) -> Option<String> {
        let suffix = if self.is_gradient() { ".grad" } else { "" };
        self.text().filter(|_| self.0 & RELATION != DERIVED).map(|text| format!("{text}{suffix}"))
    }
}

/// Words that follow a collective's description, with a space before them; none for a tensor without a name.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.text(), self.0 & RELATION) {
            (None, _) => Ok(()),
            (Some(text), ITSELF) => write!(f, " for variable {text:?}"),
            (Some(text), GRADIENT) => write!(f, " for the gradient of variable {text:?}"),
            (Some(text), _) => write!(f, " for a tensor computed from variable {text:?}"),
        }
    }
}
