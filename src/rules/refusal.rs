//! Describes the moves that a choice makes, for the error with which a scope refuses them.

use super::engine::{Choice, Engine};
use super::rule::KernelKind;
use crate::layout::{Axes, Layout, Part};

/// Why a call would move data, and what to call first.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The layout that causes the move, as [`Names::fact`] describes it.
    pub fact: String,
    pub remedy: String,
}

/// Names the operands and mesh axes of a call.
pub(crate) struct Names<'a> {
    /// Each operand's layout in one line.
    pub operands: Vec<String>,
    pub axes: &'a [String],
}

impl Names<'_> {
    /// Says what `axis` does to an operand, as in `dim 1 of f32[8, 16@tp] is split over "tp"`.
    pub(crate) fn fact(&self, operand: usize, layout: &Layout, axis: usize) -> String {
        let (tensor, name) = (&self.operands[operand], &self.axes[axis]);
        match layout.parts[axis] {
            Part::Cut(cut) => format!("dim {} of {tensor} is split over {name:?}", cut.dim),
            Part::Partial(_) => format!("{tensor} is Partial over {name:?}"),
            Part::At(owner) => format!("{tensor} is placed on rank {} of {name:?}", owner.member),
            Part::Replicate => format!("{tensor} is replicated over {name:?}"),
        }
    }

    /// The refusal, if the steps from `layout` to `target` gather the operand along an axis that is not one of its
    /// `fsdp_axes`. `why` gives the reason for the gather, and `instead` what would avoid it.
    pub(crate) fn gather(
        &self,
        operand: usize,
        [layout, target]: [&Layout; 2],
        fsdp_axes: Axes,
        [why, instead]: [&str; 2],
    ) -> Option<Refusal> {
        let step = layout.steps_to(target).into_iter().find(|step| step.gathers() && !fsdp_axes.contains(step.axis))?;
        let fact = format!("{}, but is gathered {why}", self.fact(operand, layout, step.axis));
        let remedy =
            format!("{instead}, or ask for the gather with redistribute(&{:?})", target.reduced().placements());
        Some(Refusal { fact, remedy })
    }

    pub(crate) fn refusal(&self, fact: &str, operand: usize, target: &Layout) -> Refusal {
        let which = if self.operands.len() > 1 { format!(" on {}", self.operands[operand]) } else { String::new() };
        Refusal { fact: fact.into(), remedy: format!("Call redistribute(&{:?}){which} first", target.placements()) }
    }
}

impl Engine<'_> {
    /// The refusal for the choice's first gather, if it makes one. FSDP's all-gathers do not count.
    pub(crate) fn gather(&self, choice: &Choice, names: &Names) -> Option<Refusal> {
        let first = &self.call.operands[0];
        let words = match first.layout.cuts().next() {
            _ if self.call.view => {
                ["for a view that cuts through its shards", "Shard another dim, or between heads with .heads(n)"]
            }
            None if first.written => [
                "to be written into a tensor that is not split",
                "Make that tensor with zeros_like or new_zeros of a sharded one",
            ],
            _ => ["because the op cannot run on that split", "Shard another dim"],
        };
        let mut operands = self.call.operands.iter().zip(&choice.inputs).enumerate();
        operands.find_map(|(index, (it, target))| names.gather(index, [&it.layout, target], it.fsdp_axes, words))
    }

    /// The refusal for the choice's first move that the program did not ask for, if it makes one.
    pub(crate) fn refusal(&self, choice: &Choice, names: &Names) -> Option<Refusal> {
        let operands = &self.call.operands;
        let scalar = self.outputs.iter().all(|output| output.shape.iter().product::<i64>() == 1);
        let exchanges = |choice: &Choice| match choice.kernel {
            Some(KernelKind::Reducing) => !scalar,
            kernel => kernel == Some(KernelKind::Exchanging),
        };
        // The remedy names a layout in which the call moves nothing at all.
        let quiet = if exchanges(choice) { self.best(|choice| !exchanges(choice)) } else { None };
        let quiet = quiet.as_ref().unwrap_or(choice);
        // The plan asked for FSDP's all-gathers.
        if let Some((index, step)) =
            self.moves(quiet).find(|(index, step)| !operands[*index].fsdp_axes.contains(step.axis))
        {
            return Some(names.refusal(
                &names.fact(index, &operands[index].layout, step.axis),
                index,
                &quiet.inputs[index],
            ));
        }
        let first = &operands[0].layout;
        if exchanges(quiet) {
            let unsplit = first.map(|axis, part| if quiet.crossing.contains(&axis) { Part::Replicate } else { part });
            return Some(names.refusal(&names.fact(0, first, quiet.crossing[0]), 0, &unsplit));
        }
        let differs = |layout: &Layout| !layout.cuts().eq(first.cuts());
        let index = operands.iter().position(|operand| self.rule.alike && differs(&operand.layout))?;
        let fact = format!("the layouts of {} and {} differ", names.operands[0], names.operands[index]);
        Some(names.refusal(&fact, index, first))
    }
}
