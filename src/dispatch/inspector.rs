//! Lets a thread observe and steer its own calls. The validator does, to try every choice that a rule offers.

use super::operands::Operands;
use crate::context::Mode;
use crate::ops::OpSpec;
use crate::rules::Rule;
use crate::rules::engine::{Choice, Engine};

pub(crate) trait Inspector {
    /// Sees each call that is off the fast path.
    fn observe(&self, spec: &OpSpec, operands: &Operands);
    /// The rule to decide by, given the table's.
    fn rule(&self, rule: Rule) -> Rule;
    /// The choice to take, given the engine's.
    fn choose(&self, op: &str, engine: &Engine, cheapest: Choice) -> Choice;
}

pub(crate) struct Inspecting(pub &'static dyn Inspector);

impl Mode for Inspecting {}
