//! Chooses the layouts in which a call runs, from global facts alone, so that every rank chooses alike.
//!
//! Per mesh axis the candidates are few: all replicated, a cut that some operand already has, or a linear set whose
//! members are all already Partial. With more freedom the engine would scatter and gather around each layer, where
//! two all-reduces per block are enough. If an operand has an owner, the only candidate is to run at an owner.

use super::call::{Call, OperandFacts, OutputFacts};
use super::rule::{DimLabel, KernelKind, Rule, When, nth};
use crate::layout::{Axes, Cut, Layout, Owner, Part, Reduce, Step};

/// One way to run a call.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    /// Per operand, the layout that the op is to see.
    pub inputs: Vec<Layout>,
    pub outputs: Vec<Layout>,
    /// The axes whose cut came from FSDP-sharded operands. The results are FSDP-sharded along them too.
    pub fsdp_axes: Axes,
    /// The axes along which only the first rank may add the addend.
    pub once: Vec<usize>,
    pub kernel: Option<KernelKind>,
    /// The axes whose cuts make the kernel necessary. The kernel's collectives run along them.
    pub crossing: Vec<usize>,
    /// Whether the op writes to a moved copy of an operand, which is then stored back.
    pub writes_back: bool,
}

impl Choice {
    /// Whether the call runs at other ranks than the one at `coords`.
    pub(crate) fn is_absent(&self, coords: &[usize]) -> bool {
        self.inputs.iter().chain(&self.outputs).any(|layout| layout.is_absent(coords))
    }
}

/// What one mesh axis does in a call. The three flags say whether the axis goes into [`Choice`]'s `fsdp_axes`, `once`
/// and `crossing`.
#[derive(Clone, Default, PartialEq)]
struct Candidate {
    inputs: Vec<Part>,
    outputs: Vec<Part>,
    is_fsdp: bool,
    once: bool,
    crosses: bool,
}

/// A rule applied to the shapes of one call.
pub(crate) struct Engine<'a> {
    pub rule: &'a Rule,
    pub call: &'a Call<'a>,
    pub outputs: &'a [OutputFacts],
    /// The operands' labels, then the results'.
    labels: Vec<Vec<Option<DimLabel>>>,
}

impl<'a> Engine<'a> {
    /// `None` if the rule's patterns do not fit. A dim of size 1 that broadcasts loses its label.
    pub(crate) fn new(rule: &'a Rule, call: &'a Call<'a>, outputs: &'a [OutputFacts]) -> Option<Self> {
        let inputs = call.operands.iter().map(|operand| rule.input_labels(operand.slot, operand.layout.shape.len()));
        let labels = inputs.chain(outputs.iter().map(|output| rule.output_labels(output.slot, output.shape.len())));
        let mut engine = Self { rule, call, outputs, labels: labels.collect::<Option<_>>()? };
        let dims =
            || (0..engine.labels.len()).flat_map(|tensor| engine.labels[tensor].iter().zip(engine.shape(tensor)));
        let broadcasts = |label: DimLabel, size: i64| {
            size <= 1
                && engine.alignment(label).is_none()
                && dims().any(|(other, &most)| *other == Some(label) && most > size)
        };
        let kept = |tensor: usize| {
            let dims = engine.labels[tensor].iter().zip(engine.shape(tensor));
            dims.map(|(label, &size)| label.filter(|&label| !broadcasts(label, size))).collect()
        };
        engine.labels = (0..engine.labels.len()).map(kept).collect();
        Some(engine)
    }

    /// Every valid choice. An operand that the op writes keeps its layout, unless no choice allows that.
    pub(crate) fn choices(&self) -> Vec<Choice> {
        let axes = 0..self.call.operands[0].layout.mesh.len();
        let combinations = axes.fold(vec![vec![]], |all: Vec<Vec<Candidate>>, axis| {
            let candidates = self.candidates(axis);
            let longer = |prefix: &Vec<Candidate>, last: &Candidate| [&prefix[..], std::slice::from_ref(last)].concat();
            all.iter().flat_map(|prefix| candidates.iter().map(move |last| longer(prefix, last))).collect()
        });
        let all = combinations.iter().filter_map(|candidates| self.combine(candidates));
        let (staying, moving): (Vec<Choice>, _) = all.partition(|choice| !choice.writes_back);
        if staying.is_empty() { moving } else { staying }
    }

    /// The [`best`](Self::best) choice of all. Most calls can run without moving anything, and then no axis needs a search.
    pub(crate) fn cheapest(&self) -> Option<Choice> {
        let operands = &self.call.operands;
        let most_sharded = |axis: usize| {
            let keeps = |(own, wanted): (&OperandFacts, &Part)| {
                [*wanted, Part::Replicate].contains(&own.layout.parts[axis]) || own.layout.mesh[axis] == 1
            };
            let staying = self.candidates(axis).into_iter().filter(|it| operands.iter().zip(&it.inputs).all(keeps));
            staying.min_by_key(|it| it.inputs.iter().filter(|part| **part == Part::Replicate).count())
        };
        let candidates: Option<Vec<Candidate>> = (0..operands[0].layout.mesh.len()).map(most_sharded).collect();
        let choice = candidates.and_then(|it| self.combine(&it));
        choice.filter(|it| !it.writes_back && self.moves(it).next().is_none()).or_else(|| self.best(|_| true))
    }

    /// The cheapest allowed choice: by the number of axes along which it moves data, then by bytes, and then the most sharded.
    pub(crate) fn best(&self, allowed: impl Fn(&Choice) -> bool) -> Option<Choice> {
        let cost = |choice: &Choice| {
            let moves: Vec<(usize, Step)> = self.moves(choice).collect();
            let now: f64 =
                moves.iter().map(|(index, step)| step.cost() * self.call.operands[*index].itemsize as f64).sum();
            let pending = choice.outputs.iter().zip(self.outputs).map(|(layout, output)| {
                layout.steps_to(&layout.reduced()).iter().map(Step::cost).sum::<f64>() * output.itemsize as f64
            });
            let bytes = if moves.is_empty() { 0.0 } else { 1.0 + now + pending.sum::<f64>() };
            let parts = choice.inputs.iter().flat_map(|layout| &layout.parts);
            // FSDP's all-gathers happen in every choice, so they do not count as moving axes. Axes are counted before
            // bytes so that neither those gathers nor a move along one axis can make a move along another axis win.
            let unasked =
                moves.iter().filter(|(index, step)| !self.call.operands[*index].fsdp_axes.contains(step.axis));
            let moving_axes = unasked.map(|(_, step)| step.axis).collect::<Axes>().bits().count_ones();
            (moving_axes, bytes as u128, parts.filter(|part| **part == Part::Replicate).count())
        };
        self.choices().into_iter().filter(allowed).min_by_key(cost)
    }

    /// The collectives that bring the operands into place, each with its operand's index.
    pub(crate) fn moves(&self, choice: &Choice) -> impl Iterator<Item = (usize, Step)> {
        let steps = |(index, (operand, target)): (usize, (&OperandFacts, &Layout))| {
            let reduced = reduced_for(&operand.layout, target);
            let steps = operand.layout.steps_to(&reduced).into_iter().chain(reduced.steps_to(target));
            steps.filter(Step::communicates).map(move |step| (index, step))
        };
        self.call.operands.iter().zip(&choice.inputs).enumerate().flat_map(steps)
    }

    fn shape(&self, tensor: usize) -> &[i64] {
        match self.call.operands.get(tensor) {
            Some(operand) => &operand.layout.shape,
            None => &self.outputs[tensor - self.call.operands.len()].shape,
        }
    }

    /// The number that the period of a cut of `label` must divide, if the rule gives one.
    fn alignment(&self, label: DimLabel) -> Option<i64> {
        self.rule.periodic.iter().find(|(other, _)| *other == label).map(|&(_, alignment)| alignment)
    }

    fn candidates(&self, axis: usize) -> Vec<Candidate> {
        if let Some(candidate) = self.at_owner(axis).or_else(|| self.row_at_owner(axis)) {
            return vec![candidate];
        }
        let operands = &self.call.operands;
        let cuts = || operands.iter().enumerate().filter_map(|(index, it)| Some((index, it.layout.parts[axis].cut()?)));
        let is_fsdp_sharded = |index: usize| operands[index].fsdp_axes.contains(axis);
        let is_one_number = |index: usize| operands[index].layout.shape.iter().all(|&size| size == 1);
        // An FSDP cut only saves memory, so it gives way to the activations' layout. It stays in an optimizer's step,
        // where a variable's only fellow operands are scalars and tensors that are FSDP-sharded too.
        let is_fsdp = (0..operands.len()).all(|index| is_fsdp_sharded(index) || is_one_number(index))
            && cuts().all(|(index, _)| is_fsdp_sharded(index));
        let can_stay = cuts().filter(|&(index, _)| is_fsdp || !is_fsdp_sharded(index) || operands[index].written);
        let cut = can_stay.filter_map(|(index, cut)| Some(Candidate { is_fsdp, ..self.cut(index, cut)? }));
        let linear = self.rule.linear.iter().filter_map(|set| self.linear(axis, set));
        let replicated = Candidate {
            inputs: vec![Part::Replicate; operands.len()],
            outputs: vec![Part::Replicate; self.outputs.len()],
            ..Candidate::default()
        };
        let mut candidates = Vec::new();
        for mut candidate in cut.chain(self.joined(axis)).chain(linear).chain([replicated]) {
            let own = operands[0].layout.parts[axis];
            if self.rule.unread && own.cut().is_none_or(|cut| self.labels[0][cut.dim].is_none()) {
                candidate.inputs[0] = own;
            }
            if !candidates.contains(&candidate) {
                candidates.push(candidate);
            }
        }
        // An axis of one rank moves nothing, whatever the other axes do. So it takes its most sharded candidate at
        // once.
        if operands[0].layout.mesh[axis] == 1 {
            let replicated = |it: &Candidate| it.inputs.iter().filter(|part| part.cut().is_none()).count();
            return Vec::from_iter(candidates.into_iter().min_by_key(replicated));
        }
        candidates
    }

    /// The candidate that runs at the owner of the written operand, or else at the last of the operands' owners.
    fn at_owner(&self, axis: usize) -> Option<Candidate> {
        let operands = &self.call.operands;
        let owner = match operands.iter().find(|it| it.written) {
            Some(written) => written.layout.parts[axis].owner()?,
            // All ranks need a result that is not a tensor.
            None if self.outputs.is_empty() || self.rule.on_all_ranks => return None,
            None => operands.iter().filter_map(|it| it.layout.parts[axis].owner()).max()?,
        };
        // A 0-dim view of an owned row goes to all ranks, so that any rank can then read it without the others.
        if !owner.is_stage && self.call.view && self.outputs.iter().all(|it| it.shape.is_empty()) {
            return None;
        }
        let inputs = vec![Part::At(owner); operands.len()];
        Some(match self.owners_of_gradient(axis, owner) {
            Some(cut) => Candidate { inputs, outputs: vec![Part::Cut(cut)], crosses: true, ..Candidate::default() },
            None => Candidate { inputs, outputs: vec![Part::At(owner); self.outputs.len()], ..Candidate::default() },
        })
    }

    /// The candidate for a view of one row of a `Shard(0)` tensor: the result is placed `At` the rank that has the row.
    fn row_at_owner(&self, axis: usize) -> Option<Candidate> {
        let (row, stack) = (self.rule.row.filter(|_| self.call.view)?, &self.call.operands[0]);
        if !stack.layout.axes_cutting(0).eq([axis]) || stack.fsdp_axes.contains(axis) {
            return None;
        }
        let owner = Owner::of_row(owner_of_row(&stack.layout, axis, row)?);
        let (inputs, outputs) = (vec![stack.layout.parts[axis]], vec![Part::At(owner)]);
        Some(Candidate { inputs, outputs, crosses: true, ..Candidate::default() })
    }

    /// For the backward of a view of one row: the cut `Shard(0)`, if it assigns the row to the `owner` of the row's
    /// gradient.
    fn owners_of_gradient(&self, axis: usize, owner: Owner) -> Option<Cut> {
        let (row, gradient) = (self.rule.row.filter(|_| !self.call.view)?, &self.call.operands[0].layout);
        let (shape, owners) = (self.shape(1), gradient.owners().filter(|(_, it)| !it.is_stage));
        let cut = Cut::new(0, 1, shape[0]);
        let stack = Layout::replicated(shape, &gradient.mesh);
        let stack = stack.map(|other, part| if other == axis { Part::Cut(cut) } else { part });
        (owners.map(|(axis, _)| axis).eq([axis]) && owner_of_row(&stack, axis, row) == Some(owner.member))
            .then_some(cut)
    }

    /// The candidate that keeps this cut of this operand: every dim with the same label is cut alike.
    fn cut(&self, operand: usize, cut: Cut) -> Option<Candidate> {
        let label = self.labels[operand][cut.dim]?;
        if self.alignment(label).is_some() && !cut.has_equal_sections() {
            return self.split_sections(cut);
        }
        let period = self.shape(operand)[cut.dim] / cut.outer;
        let operands = self.call.operands.len();
        let part = |tensor: usize| -> Option<Option<Part>> {
            if self.rule.reshape && tensor >= operands {
                return Some(Some(Part::Cut(cut.reshaped(self.shape(0), self.shape(tensor))?)));
            }
            let Some(dim) = self.labels[tensor].iter().position(|other| *other == Some(label)) else {
                return Some(None);
            };
            let size = self.shape(tensor)[dim];
            let outer = match self.alignment(label) {
                Some(alignment) if period > 0 && alignment % period == 0 && size % period == 0 => size / period,
                Some(_) => return None,
                None => cut.outer,
            };
            let cut = Cut { dim, outer, ..cut };
            cut.fits(size).then_some(Some(Part::Cut(cut)))
        };
        let inputs: Vec<Part> =
            (0..operands).map(|tensor| Some(part(tensor)?.unwrap_or(Part::Replicate))).collect::<Option<_>>()?;
        let combined =
            |output: &OutputFacts| nth(&self.rule.combine, output.slot).map_or(Part::Replicate, Part::Partial);
        let output = |(index, output)| part(operands + index)?.or((!self.call.view).then(|| combined(output)));
        let outputs: Vec<Part> = self.outputs.iter().enumerate().map(output).collect::<Option<_>>()?;
        let crosses = match &self.rule.kernel {
            Some((_, When::Cut(labels))) => labels.contains(&label),
            other => other.is_some(),
        };
        let once = outputs.first().is_some_and(|part| part.partial().is_some());
        Some(Candidate { inputs, outputs, once, crosses, is_fsdp: false })
    }

    /// Whether at most one axis splits `dim`. After another axis's cut, a rank's sections need not hold the same units.
    fn is_cut_once(&self, dim: usize) -> bool {
        let axes = self.call.operands.iter().flat_map(|it| it.layout.axes_cutting(dim));
        axes.collect::<Axes>().bits().count_ones() <= 1
    }

    /// For a split or slice of a cut with unequal sections: the candidate that gives each result its own sections.
    fn split_sections(&self, cut: Cut) -> Option<Candidate> {
        let within = |range| cut.within(range, self.shape(0)[cut.dim]).map(Part::Cut);
        let outputs: Vec<Part> = self.rule.slices.iter().map(within).collect::<Option<_>>()?;
        let fits = !outputs.is_empty() && outputs.len() == self.outputs.len() && self.is_cut_once(cut.dim);
        fits.then(|| Candidate { inputs: vec![Part::Cut(cut)], outputs, ..Candidate::default() })
    }

    /// The reverse of [`Self::split_sections`], for `cat`: the candidate whose result has the sections of all operands.
    fn joined(&self, axis: usize) -> Option<Candidate> {
        let &(dim, _) =
            self.rule.periodic.first().filter(|(dim, _)| self.rule.joins_sections && self.is_cut_once(*dim))?;
        let own = |it: &OperandFacts| {
            it.layout.parts[axis].cut().filter(|cut| cut.dim == dim && !it.fsdp_axes.contains(axis))
        };
        let extent = self.call.operands.iter().find_map(own)?.extent;
        let (mut inputs, mut sizes) = (Vec::new(), Vec::new());
        for operand in &self.call.operands {
            let cut = own(operand).filter(|cut| cut.extent == extent).unwrap_or(Cut::new(dim, 1, extent));
            let size = *operand.layout.shape.get(dim).filter(|&&size| cut.fits(size))?;
            inputs.push(Part::Cut(cut));
            sizes.extend(cut.sections(size).map(|section| section.end - section.start));
        }
        let outputs = vec![Part::Cut(Cut::of_sections(dim, &sizes, extent)?)];
        Some(Candidate { inputs, outputs, ..Candidate::default() })
    }

    /// The candidate that leaves the members of a linear set Partial, if they all are and the others are replicated.
    fn linear(&self, axis: usize, set: &[usize]) -> Option<Candidate> {
        let member = |operand: &OperandFacts| set.contains(&operand.slot);
        let first = self.call.operands.iter().find(|operand| member(operand))?;
        let part = first.layout.parts[axis];
        let sums = |operand: &OperandFacts| operand.layout.partials().all(|(_, op)| op == Reduce::Sum) && !operand.mask;
        // A cast changes how the terms add up, but a wider float holds each term exactly.
        let holds = |output: &OutputFacts, operand: &OperandFacts| {
            output.dtype == operand.dtype || output.float && operand.float && output.itemsize > operand.itemsize
        };
        let fits = |operand: &OperandFacts| {
            if !member(operand) {
                return operand.layout.parts[axis] == Part::Replicate;
            }
            let exact = self.outputs.iter().all(|output| holds(output, operand));
            operand.layout.parts[axis] == part && exact && (self.rule.rearranges || sums(operand))
        };
        (part.partial().is_some() && self.call.operands.iter().all(fits)).then(|| Candidate {
            inputs: self.call.operands.iter().map(|operand| operand.layout.parts[axis]).collect(),
            outputs: vec![part; self.outputs.len()],
            once: self.rule.addend.is_some_and(|addend| !set.contains(&addend)),
            ..Candidate::default()
        })
    }

    /// The choice that takes one candidate per axis, if the operands can be redistributed to it.
    fn combine(&self, candidates: &[Candidate]) -> Option<Choice> {
        let (operands, mesh) = (&self.call.operands, &self.call.operands[0].layout.mesh);
        let layout = |tensor: usize| {
            let part =
                |it: &Candidate| it.inputs.iter().chain(&it.outputs).nth(tensor).copied().unwrap_or(Part::Replicate);
            Layout::new(self.shape(tensor), mesh, candidates.iter().map(part))
        };
        let mut inputs: Vec<Layout> = (0..self.labels.len()).map(layout).collect();
        let outputs = inputs.split_off(operands.len());
        let mut writes_back = false;
        for (operand, target) in operands.iter().zip(&inputs) {
            let reduced = reduced_for(&operand.layout, target);
            // An operand cannot stay Partial along only some axes if its reductions are of mixed kinds, nor along any
            // if a view must gather it.
            let stays = reduced.steps_to(target).is_empty();
            let cannot_stay_partial = target.partials().next().is_some()
                && (operand.layout.is_mixed() && reduced != operand.layout || self.call.view && !stays);
            if cannot_stay_partial || operand.written && !stays && target.partials().next().is_some() {
                return None;
            }
            writes_back |= operand.written && !stays;
        }
        if self.call.in_place && outputs.first().is_some_and(|output| !inputs[0].steps_to(output).is_empty()) {
            return None;
        }
        let axes = |of: fn(&Candidate) -> bool| (0..mesh.len()).filter(move |&axis| of(&candidates[axis]));
        let crossing: Vec<usize> = axes(|it| it.crosses).filter(|&axis| mesh[axis] > 1).collect();
        let needed = |(_, when): &&(KernelKind, When)| matches!(when, When::Always) || !crossing.is_empty();
        Some(Choice {
            kernel: self.rule.kernel.as_ref().filter(needed).map(|&(kernel, _)| kernel),
            fsdp_axes: axes(|it| it.is_fsdp).collect(),
            once: axes(|it| it.once).collect(),
            inputs,
            outputs,
            crossing,
            writes_back,
        })
    }
}

/// The member of `axis` whose shard has this row. No other axis may cut dim 0.
fn owner_of_row(stack: &Layout, axis: usize, row: i64) -> Option<usize> {
    let shares = stack.owned_along(axis, 0, &stack.first_coords());
    shares.iter().position(|share| share.iter().any(|rows| rows.contains(&row)))
}

/// An operand's layout once the reductions that `target` does not keep have been done in place.
pub(crate) fn reduced_for(layout: &Layout, target: &Layout) -> Layout {
    layout.map(|axis, part| if part.partial().is_some() && target.parts[axis] != part { Part::Replicate } else { part })
}
