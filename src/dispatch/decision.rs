//! Works out, once per distinct call, all that running it needs.

use std::rc::Rc;
use std::sync::Arc;

use tch::Kind;

use super::inspector::Inspecting;
use super::operands::{Operand, Operands};
use super::rule_check;
use super::shapes::{self, Form, Shapes};
use crate::ffi::autograd::in_backward;
use crate::ffi::{Geometry, Template, Type, Value, View, is_float_dtype};
use crate::layout::{Axes, Dims, Layout, Part, Step};
use crate::ops::{How, OpSpec};
use crate::rules::engine::{Choice, Engine, reduced_for};
use crate::rules::refusal::{Names, Refusal};
use crate::rules::{Arg, Call, KernelKind, Number, OperandFacts, OutputFacts, Rule, sig};
use crate::scopes::Move;
use crate::tensor::{Pending, Sharding};
use crate::{Mesh, Result, context};

/// libtorch's number for f16.
pub(super) const HALF: i8 = 5;

pub(super) struct Decision {
    pub route: Route,
    /// What the call does that a scope may refuse.
    pub moves: Vec<(Move, Refusal)>,
    /// Whether operands are gathered because no rule applies.
    pub falls_back: bool,
    /// False where a rule may have failed on the value of a number, so that the next call deserves its own try.
    pub lasts: bool,
}

pub(super) enum Route {
    Local(Rc<LocalRun>),
    /// No rule applies, so every rank runs the op on whole operands.
    Unsharded,
}

/// How to run a call on local tensors.
pub(super) struct LocalRun {
    pub choice: Choice,
    pub inputs: Vec<Input>,
    /// Arguments that hold sizes, as this rank needs them.
    pub sizes: Vec<(usize, Value)>,
    pub outputs: Vec<Output>,
    pub forms: Vec<Form>,
    /// Whether this rank holds nothing to compute on. Many kernels refuse that, so none is called.
    pub idle: bool,
    /// The rule by which an idle rank tries each call's numbers on a probe, so that it fails when the others do.
    pub probe: Option<Rule>,
    /// Whether the call runs at other ranks. An absent rank is idle, whatever the op's kernel does.
    pub is_absent: bool,
    /// Whether nothing has validated the rule, so that the results' shapes must be checked.
    pub is_unproven: bool,
    /// Whether the plain op runs on the local tensors as they are.
    pub direct: bool,
    /// Whether the op runs in f32 on operands in f16, because it makes or passes on [wide terms](crate::tensor::Shard::wide_terms).
    pub widens: bool,
    /// As [`Decision::communicates`].
    communicates: bool,
}

/// A call that moves nothing, and so can run without being boxed.
pub(super) struct FastPath {
    /// `None` if all operands are replicated.
    pub run: Option<Rc<LocalRun>>,
    /// The [hash of the call's options](super::labels::hash_options).
    pub options: u64,
    /// The argument that holds sizes, as this rank needs it.
    pub sizes: Option<(usize, Dims)>,
}

/// How to bring an operand into place.
pub(super) struct Input {
    /// The axes whose pending reductions are done first, in place.
    pub reduce: Axes,
    pub steps: Vec<Step>,
    /// An addend that another rank adds.
    pub zeroed: bool,
}

/// How to wrap a local result.
pub(super) struct Output {
    pub slot: usize,
    pub template: Template,
    pub local: Geometry,
    /// The dtype in which the result is computed. `None` where tch has no name for it.
    pub kind: Option<Kind>,
    /// Whether the result is then rounded to f16.
    pub narrows: bool,
    /// libtorch's number for the result's dtype.
    pub dtype: i8,
    pub sharding: Arc<Sharding>,
    pub pending: Pending,
    /// A single number is reduced at once, so that one rank alone can read it.
    pub reduce: bool,
    /// For the same reason, the owner of a row broadcasts a single number.
    pub broadcast: bool,
    pub is_view: bool,
}

/// What a rule may know of a scalar argument, or of a tensor that libtorch made of one.
pub(super) fn number(value: &Value) -> Number {
    Number::of(match value.view() {
        View::Tensor(tensor) => tensor.info().number(),
        _ => value.float(),
    })
}

impl Decision {
    /// Whether any rank communicates, other than to reduce an operand or to gather FSDP-sharded variables.
    pub(super) fn communicates(&self) -> bool {
        match &self.route {
            Route::Local(run) => run.communicates,
            Route::Unsharded => !self.moves.is_empty(),
        }
    }

    pub(super) fn new(spec: &OpSpec, operands: &Operands, mesh: &Mesh) -> Result<Self> {
        let call = describe(spec, operands, mesh.sizes());
        let mut lasts = true;
        if let How::Rule(rule) = &spec.how
            && operands.iter().all(|operand| operand.info.is_strided() && !operand.overwrites_itself())
        {
            let rule = rule(&call);
            lasts = rule.is_none() || !operands.has_numbers(spec);
            let decision = match rule {
                Some(rule) => Self::by_rule(spec, operands, mesh, &call, rule)?,
                None => shapes::check(spec, operands).map(|()| None)?,
            };
            if let Some(decision) = decision {
                return Ok(decision);
            }
        }
        let names = names(operands, mesh);
        let refusal = |axis_of: fn(&Layout) -> Option<usize>| {
            call.operands.iter().enumerate().find_map(|(index, OperandFacts { layout, .. })| {
                let fact =
                    format!("{}, no sharding rule covers this call", names.fact(index, layout, axis_of(layout)?));
                Some((Move::Fallback, names.refusal(&fact, index, &Layout::replicated(&layout.shape, &layout.mesh))))
            })
        };
        let of_shards = refusal(|it| it.cuts().map(|(axis, _)| axis).chain(it.partials().map(|(axis, _)| axis)).next());
        if let Some(mut decision) = Self::on_one_stage(spec, operands, mesh, &call) {
            (decision.falls_back, decision.lasts) = (of_shards.is_some(), lasts);
            decision.moves.splice(..0, of_shards);
            return Ok(decision);
        }
        let refusal = of_shards.or_else(|| refusal(|it| it.owners().map(|(axis, _)| axis).next()));
        let gather = call.operands.iter().enumerate().find_map(|(index, OperandFacts { layout, fsdp_axes, .. })| {
            let words = ["because no sharding rule covers this call", "Give the op one with register_rule"];
            names.gather(index, [layout, &Layout::replicated(&layout.shape, &layout.mesh)], *fsdp_axes, words)
        });
        let falls_back = refusal.is_some();
        let moves = refusal.into_iter().chain(gather.map(|it| (Move::Gather, it))).collect();
        Ok(Self { route: Route::Unsharded, moves, falls_back, lasts })
    }

    /// A stage can run any op on its own, if the other stages can tell the results' shapes.
    fn on_one_stage(spec: &OpSpec, operands: &Operands, mesh: &Mesh, call: &Call) -> Option<Self> {
        let has_stage = |layout: &Layout| layout.owners().any(|(_, owner)| owner.is_stage);
        let are_plain = operands.iter().all(|operand| operand.info.is_strided() && !operand.overwrites_itself());
        if !(call.operands.iter().any(|it| has_stage(&it.layout)) && are_plain && spec.is_shaped_by_arguments()) {
            return None;
        }
        // A probe may be refused where the real values would not be.
        let mut decision = Self::by_rule(spec, operands, mesh, call, sig("~ -> ~")).ok()??;
        let Route::Local(run) = &mut decision.route else { return None };
        Rc::get_mut(run)?.is_unproven = true;
        has_stage(&run.choice.inputs[0]).then_some(decision)
    }

    fn by_rule(spec: &OpSpec, operands: &Operands, mesh: &Mesh, call: &Call, rule: Rule) -> Result<Option<Self>> {
        let inspector = context::current::<Inspecting>().map(|it| it.0);
        let rule = &if let Some(inspector) = inspector { inspector.rule(rule) } else { rule };
        let Some(shapes) = shapes::infer(spec, operands, rule)? else { return Ok(None) };
        // Some in-place ops broadcast their target by resizing it.
        if call.in_place && shapes.outputs.first().is_some_and(|output| output.shape[..] != *call.shape()) {
            return Ok(None);
        }
        let Some(engine) = Engine::new(rule, call, &shapes.outputs) else { return Ok(None) };
        let Some(choice) = engine.cheapest() else { return Ok(None) };
        let choice =
            if let Some(inspector) = inspector { inspector.choose(&spec.op.name, &engine, choice) } else { choice };
        if choice.kernel.is_some() && shapes.details.iter().any(|(_, kind)| kind.is_none()) {
            return Ok(None);
        }
        let some_idle = || choice.inputs[0].all_coords().iter().any(|coords| is_idle(rule, &choice, coords));
        if shapes::shrinks(spec, rule) && some_idle() && !shapes::accepted(spec, operands, rule) {
            return Ok(None);
        }
        if spec.registered {
            rule_check::check(spec, operands, rule, &choice)?;
        }
        let is_quiet = choice.kernel.is_none() && !rule.alike && engine.moves(&choice).next().is_none();
        let moves = if is_quiet && choice.crossing.is_empty() {
            Vec::new()
        } else {
            moves(&engine, &choice, &names(operands, mesh))
        };
        let mut run = LocalRun::new(spec, mesh, call, rule, choice, shapes);
        // A stage's error ends the job, so the other stages spend no time on finding it too.
        let is_other_stage =
            run.choice.inputs[0].owners().any(|(axis, it)| it.is_stage && it.member != mesh.coords()[axis]);
        run.probe =
            (run.idle && !is_other_stage && shapes::can_check_numbers(spec, operands, rule)).then(|| rule.clone());
        Ok(Some(Self { route: Route::Local(Rc::new(run)), moves, falls_back: false, lasts: true }))
    }
}

fn names<'a>(operands: &Operands, mesh: &'a Mesh) -> Names<'a> {
    Names { operands: operands.iter().map(|operand| operand.describe(mesh)).collect(), axes: mesh.names() }
}

/// What a choice does that a scope may refuse.
fn moves(engine: &Engine, choice: &Choice, names: &Names) -> Vec<(Move, Refusal)> {
    let mut moves = Vec::new();
    if let Some(&axis) = choice.crossing.first() {
        let index = choice.inputs.iter().position(|layout| layout.parts[axis].cut().is_some()).unwrap_or(0);
        let fact = names.fact(index, &choice.inputs[index], axis);
        moves.push((Move::AcrossShards, Refusal { fact, remedy: String::new() }));
    }
    moves.extend(engine.refusal(choice, names).map(|it| (Move::Operand, it)));
    moves.extend(engine.gather(choice, names).map(|it| (Move::Gather, it)));
    moves
}

/// Whether the rank at `coords` holds none of an operand that has elements.
fn is_idle(rule: &Rule, choice: &Choice, coords: &[usize]) -> bool {
    let lacks = |layout: &Layout| {
        layout.local_shape(coords).iter().zip(&layout.shape).any(|(&held, &size)| held == 0 && size > 0)
    };
    !rule.unread && choice.inputs.iter().any(lacks) || choice.is_absent(coords)
}

/// See [`LocalRun::widens`].
fn widens(spec: &OpSpec, call: &Call, rule: &Rule, choice: &Choice, shapes: &Shapes) -> bool {
    let are_terms = |dtype: i8, layout: &Layout| dtype == HALF && Pending::of(layout).has_sum();
    let reads_terms = call.operands.iter().zip(&choice.inputs).any(|(it, layout)| are_terms(it.dtype, layout));
    let makes_terms = shapes.outputs.iter().zip(&choice.outputs).any(|(it, layout)| are_terms(it.dtype, layout));
    // An op with indices picks its terms, or adds them in f16 on one device too. Widening would copy a whole embedding table.
    let computes = call.operands.iter().all(|it| it.float || it.number.is_some());
    !spec.quirks.view && !rule.unread && (reads_terms || makes_terms && computes)
}

/// Those of an operand's steps that do anything on this rank.
fn own_steps(mut steps: Vec<Step>, is_absent: bool, is_for_view: bool) -> Vec<Step> {
    let is_of_owner = |step: &Step| step.parts().0.owner().or(step.parts().1.owner()).is_some();
    if !is_absent {
        steps.retain(|step| !matches!(step.parts(), (Part::Replicate, Part::At(_))));
    } else if !is_for_view && !steps.iter().any(|step| is_of_owner(step) && step.communicates()) {
        steps.clear();
    }
    steps
}

impl LocalRun {
    fn new(spec: &OpSpec, mesh: &Mesh, call: &Call, rule: &Rule, choice: Choice, shapes: Shapes) -> Self {
        let (coords, is_absent) = (mesh.coords(), choice.is_absent(mesh.coords()));
        let mut moves_an_operand = false;
        let input = |(operand, wanted): (&OperandFacts, &Layout)| {
            let reduced = reduced_for(&operand.layout, wanted);
            let reduces = operand.layout.partials().filter(|&(axis, _)| reduced.parts[axis].partial().is_none());
            let steps = reduced.steps_to(wanted);
            let is_unasked = |it: &Step| mesh.sizes()[it.axis] > 1 && !operand.fsdp_axes.contains(it.axis);
            moves_an_operand |= steps.iter().any(|it| it.communicates() && is_unasked(it));
            Input {
                reduce: reduces.map(|(axis, _)| axis).collect(),
                // What is written must go back by the same steps.
                steps: if operand.written { steps } else { own_steps(steps, is_absent, call.view) },
                zeroed: rule.addend == Some(operand.slot)
                    && choice.once.iter().any(|&axis| coords[axis] > 0)
                    && !is_absent,
            }
        };
        let widens = widens(spec, call, rule, &choice, &shapes);
        let output =
            |((output, (geometry, kind)), layout): ((&OutputFacts, (Geometry, Option<Kind>)), &Layout)| Output {
                slot: output.slot,
                local: Geometry::dense(&layout.local_shape(coords), &geometry.order()),
                template: Template::from(&if spec.quirks.view { geometry } else { Geometry { offset: 0, ..geometry } }),
                kind: kind.map(|kind| if widens && kind == Kind::Half { Kind::Float } else { kind }),
                narrows: widens && kind == Some(Kind::Half),
                dtype: output.dtype,
                sharding: Sharding::new(mesh, layout, choice.fsdp_axes),
                pending: Pending::of(layout),
                reduce: !rule.stays_partial
                    && layout.partials().next().is_some()
                    && (output.shape.is_empty() || !spec.quirks.view && output.shape.iter().all(|&size| size == 1)),
                broadcast: !(spec.quirks.view || call.in_place)
                    && output.shape.iter().all(|&size| size == 1)
                    && layout.owners().any(|(_, owner)| !owner.is_stage),
                is_view: spec.quirks.view,
            };
        let outputs: Vec<Output> = shapes.outputs.iter().zip(shapes.details).zip(&choice.outputs).map(output).collect();
        // Only the op itself can put a result on another device.
        let must_run = choice.kernel.is_some_and(|kind| kind != KernelKind::Local) || spec.device.is_some();
        let (first, result) = (&choice.inputs[0], outputs.first().map(|output| &output.local));
        let inputs: Vec<Input> = call.operands.iter().zip(&choice.inputs).map(input).collect();
        let idle = is_idle(rule, &choice, coords) && !must_run || is_absent;
        let listed = |operand: &OperandFacts| spec.op.arguments[spec.tensors[operand.slot].0].spelling.contains('[');
        let moved = |input: &Input| input.zeroed || !input.steps.is_empty();
        let is_plain_call = !idle && !widens && choice.kernel.is_none() && spec.quirks.arrange.is_none();
        Self {
            communicates: moves_an_operand
                || matches!(choice.kernel, Some(KernelKind::Reducing | KernelKind::Exchanging))
                || outputs.iter().any(|output| output.reduce || output.broadcast),
            direct: is_plain_call && !inputs.iter().any(moved) && !call.operands.iter().any(listed),
            inputs,
            sizes: shapes::local_sizes(spec, rule, &first.shape, &first.local_shape(coords), result),
            idle,
            is_absent,
            widens,
            is_unproven: spec.registered,
            probe: None,
            forms: shapes.forms,
            outputs,
            choice,
        }
    }
}

#[inline]
pub(super) fn joins_in_backward(spec: &OpSpec) -> bool {
    spec.quirks.concatenates && in_backward()
}

/// The call as rules see it.
pub(super) fn describe<'a>(spec: &'a OpSpec, operands: &Operands, mesh: &[usize]) -> Call<'a> {
    let arguments = operands.arguments.iter().zip(&spec.op.arguments).filter_map(|(value, parameter)| {
        let argument = match (parameter.ty, value.view()) {
            (Type::Tensor, _) | (_, View::None) | (Type::Number, View::List(_)) => None,
            (Type::Number, _) => Some(Arg::Number(number(value))),
            (_, View::List(items)) => items.iter().map(Value::int).collect::<Option<_>>().map(Arg::Ints),
            _ => value.int().map(Arg::Int),
        };
        Some((parameter.name.as_str(), argument?))
    });
    let operand = |operand: &Operand| OperandFacts {
        slot: operand.slot,
        item: operand.item,
        layout: operand.layout_on(mesh),
        fsdp_axes: operand.shard.map_or(Axes::NONE, |shard| shard.sharding.fsdp_axes),
        dtype: operand.info.dtype(),
        itemsize: operand.info.itemsize(),
        float: is_float_dtype(operand.info.dtype().into()),
        mask: matches!(operand.tensor.f_kind(), Ok(Kind::Bool | Kind::Uint8)),
        complex: operand.tensor.f_is_complex().unwrap_or(false),
        number: operand.info.is_number().then(|| number(operand.value)),
        written: operand.written,
    };
    Call {
        args: arguments.collect(),
        operands: operands.iter().map(operand).collect(),
        joins_in_backward: joins_in_backward(spec),
        view: spec.quirks.view,
        in_place: spec.returned.first().is_some_and(Option::is_some),
    }
}
