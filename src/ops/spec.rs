//! Joins an op's entry with what follows from its schema and its name.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::elementwise::pointwise;
use super::entry::{
    Entry, Kernel, LabelledReplacement, Multiplications, Override, Quirks, Replacement, RuleFn, functional_name,
};
use super::loss;
use super::table::TABLE;
use crate::Result;
use crate::ffi::{Op, Overridden, Parameter, Type, Values};
use crate::fingerprint::hash;

/// How a call that is not all replicated gets its results.
pub(crate) enum How {
    Rule(RuleFn),
    Decompose,
    /// The op is an `out=` form of this functional op.
    Out(&'static Op),
    /// The op is the in-place form of this view.
    Reshaping(&'static Op),
    NoRule,
}

/// All that dispatch knows of one overload of an op.
pub(crate) struct OpSpec {
    pub op: &'static Op,
    /// A hash of the op's name, which is the same in every process.
    pub hash: u64,
    pub how: How,
    /// Whether the program registered the rule.
    pub registered: bool,
    pub kernel: Option<Kernel>,
    pub overrider: Option<Override>,
    pub intercept: Option<LabelledReplacement>,
    pub rewrite: Option<Replacement>,
    pub faster: Option<Replacement>,
    pub fake: Option<Replacement>,
    pub multiplications: Option<Multiplications>,
    /// `view` and `shaped_by_data` are also set where the schema says so.
    pub quirks: Quirks,
    /// The positions of the tensor parameters, and whether each is written.
    pub tensors: Vec<(usize, bool)>,
    /// The positions of the parameters for the random generator, and for the device and the sizes of the result.
    pub generator: Option<usize>,
    pub device: Option<usize>,
    pub size: Option<usize>,
    /// Per result, the position of the written argument that the op returns as that result, if any.
    pub returned: Vec<Option<usize>>,
    /// Whether the op may change the shape or strides of what it writes.
    pub resizes: bool,
    /// Set once libtorch has reported that the op has no meta kernel. Asking again would take milliseconds.
    pub lacks_meta_kernel: Cell<bool>,
}

impl OpSpec {
    pub(crate) fn of(op: &'static Op) -> Self {
        let entry = TABLE.read().get(op).cloned().unwrap_or_default();
        // An `out=` form is handled through its functional form, and a composite through the ops that it decomposes
        // into.
        let direct = !op.has_outs() && !op.composite;
        let quirks = if op.has_outs() { Quirks::default() } else { entry.quirks };
        let written = |it: &Parameter| it.written || entry.quirks.also_writes.contains(&it.name.as_str());
        let tensors = op.arguments.iter().enumerate().filter(|(_, it)| it.ty == Type::Tensor);
        let source = |result: &Parameter| {
            op.arguments.iter().position(|it| result.written && it.written && it.alias == result.alias)
        };
        Self {
            op,
            hash: hash((&op.name, &op.overload)),
            how: how(op, &entry),
            registered: entry.registered,
            kernel: entry.kernel,
            overrider: entry.overrider.or_else(|| loss::override_by_registry(op)),
            intercept: entry.intercept.filter(|_| direct),
            rewrite: entry.rewrite.filter(|_| direct),
            faster: entry.faster,
            fake: entry.fake,
            multiplications: entry.multiplications,
            quirks: Quirks {
                view: op.view || quirks.view,
                divides: op.pointwise || quirks.divides,
                shaped_by_data: op.shaped_by_data || quirks.shaped_by_data,
                ..quirks
            },
            tensors: tensors.map(|(index, it)| (index, written(it))).collect(),
            generator: op.position("generator"),
            device: op.position("device"),
            size: op.position("size"),
            returned: op.returns.iter().map(source).collect(),
            resizes: op.reshapes_in_place || op.has_outs() || quirks.resizes_target && op.arguments[0].written,
            lacks_meta_kernel: Cell::new(false),
        }
    }

    /// The name by which users and the registry know the op.
    pub(crate) fn name(&self) -> &'static str {
        self.quirks.known_as.unwrap_or(&self.op.name)
    }

    /// Calls the op on plain tensors in place of its operands: copies, slices or probes.
    pub(crate) fn call_plain(&self, mut arguments: Values) -> Result<Values> {
        if let Some(arrange) = self.quirks.arrange {
            arrange(self.op, &mut arguments)?;
        }
        self.op.call(arguments)
    }

    /// Whether a call that moves no data is just the plain op on the local tensors, and writes at most the values of its
    /// first operand.
    fn allows_fast_path(&self) -> bool {
        let Self { op, quirks, .. } = self;
        let by_rule = matches!(self.how, How::Rule(_)) && self.intercept.is_none() && self.rewrite.is_none();
        let is_special = op.random || op.composite || self.resizes || quirks.shaped_by_data;
        let has_odd_operands = quirks.reaches_storage.is_some()
            || quirks.arrange.is_some()
            || !(quirks.uninitialized.is_empty()
                && quirks.ignores_in_training.is_empty()
                && quirks.also_writes.is_empty());
        let writes_only_first = self.tensors.iter().all(|&(position, written)| position == 0 || !written);
        op.is_builtin() && by_rule && !is_special && !has_odd_operands && writes_only_first
    }

    /// Whether the operands may be sent to one stage before the op runs. The op must only read the operands that it
    /// does not write, so that copies can replace them.
    pub(crate) fn colocates(&self) -> bool {
        let is_one_call = matches!(self.how, How::Rule(_) | How::NoRule | How::Out(_)) && !self.is_composite_out();
        let computes = matches!(self.overrider, Some(Override::Compute(_)));
        (is_one_call || computes || self.quirks.colocates) && !self.quirks.view && self.quirks.reaches_storage.is_none()
    }

    /// Whether the op only makes or writes tensors, in shapes that do not depend on any values.
    pub(crate) fn is_shaped_by_arguments(&self) -> bool {
        let Self { op, quirks, .. } = self;
        let gives_tensors = !op.returns.is_empty() && op.returns.iter().all(|it| it.ty == Type::Tensor);
        let is_special =
            op.random || quirks.shaped_by_data || self.resizes || quirks.view || quirks.reaches_storage.is_some();
        op.is_builtin() && gives_tensors && !is_special
    }

    /// Whether this is a composite `out=` op, which dispatch handles above autograd.
    pub(crate) fn is_composite_out(&self) -> bool {
        self.resizes && is_composite_out(self.op)
    }

    /// Whether the table has its own way to run the op on shards.
    pub(crate) fn is_covered(&self) -> bool {
        matches!(self.how, How::Rule(_)) || self.intercept.is_some() || self.rewrite.is_some()
    }
}

fn is_composite_out(op: &Op) -> bool {
    op.composite && op.has_outs() && op.is_builtin() && !op.name.ends_with("_backward")
}

/// The overload of `name` that takes just these parameters.
fn twin<'a>(name: &str, parameters: impl Iterator<Item = &'a Parameter> + Clone) -> Option<&'static Op> {
    let key = |it: &'a Parameter| (&it.name, &it.spelling);
    Op::named(name).iter().copied().find(|op| op.arguments.iter().map(key).eq(parameters.clone().map(key)))
}

fn how(op: &'static Op, entry: &Entry) -> How {
    let name = functional_name(&op.name);
    // These ops loop over lists of tensors, and call one op for each.
    if name.starts_with("_foreach_") || entry.quirks.view && op.returns.is_empty() {
        return How::Decompose;
    }
    if op.has_outs() {
        let functional = twin(name, op.arguments.iter().filter(|it| !it.out));
        let fits = |it: &&Op| it.returns.len() == op.returns.len() && !it.returns.iter().any(|result| result.written);
        return functional.filter(fits).map_or(How::NoRule, How::Out);
    }
    if op.reshapes_in_place {
        return twin(name, op.arguments.iter()).filter(|it| it.view).map_or(How::NoRule, How::Reshaping);
    }
    // libtorch tags only some overloads of a pointwise op.
    let tagged = || Op::named(name).iter().any(|it| it.pointwise && !it.composite);
    let is_pointwise = || op.pointwise && op.composite || tagged() && !op.random && !entry.quirks.not_pointwise;
    let copies_view = || name.strip_suffix("_copy").is_some_and(|view| Op::named(view).iter().any(|it| it.view));
    match &entry.rule {
        Some(rule) if entry.stays_whole => How::Rule(rule.clone()),
        _ if entry.decomposes || op.composite && !name.ends_with("_backward") => How::Decompose,
        Some(rule) => How::Rule(rule.clone()),
        None if is_pointwise() => How::Rule(std::sync::Arc::new(pointwise)),
        None if op.composite || copies_view() => How::Decompose,
        None => How::NoRule,
    }
}

/// The rule of the overload with this full name, such as `max.dim`.
pub(crate) fn rule_of(full_name: &str) -> Option<RuleFn> {
    if let How::Rule(rule) = OpSpec::of(Op::find(full_name)?).how { Some(rule) } else { None }
}

/// The overloads that must stop at the dispatch key above autograd.
pub(crate) fn overridden() -> Vec<Overridden> {
    let named = |(name, entry): (&str, &Entry)| {
        let backward_only = matches!(entry.overrider?, Override::Backward(_));
        Some(Overridden { op: Op::find(name).or_else(|| Op::find(&format!("{name}.Tensor")))?, backward_only })
    };
    let table = TABLE.read();
    let has_none = |op: &Op| table.get(op).is_none_or(|entry| entry.overrider.is_none());
    let by_schema =
        Op::all().filter(|op| (loss::override_by_registry(op).is_some() || is_composite_out(op)) && has_none(op));
    table.entries().filter_map(named).chain(by_schema.map(|op| Overridden { op, backward_only: false })).collect()
}

/// The overloads whose calls may take the fast path.
pub(crate) fn with_fast_paths() -> Vec<(&'static Op, Quirks)> {
    let may_have_rule =
        |op: &&Op| !op.composite && !op.has_outs() && op.arguments.first().is_some_and(|it| it.ty == Type::Tensor);
    Op::all()
        .filter(may_have_rule)
        .map(OpSpec::of)
        .filter(OpSpec::allows_fast_path)
        .map(|it| (it.op, it.quirks))
        .collect()
}

/// The overloads that must stop at the last dispatch key, just before the CPU's kernels.
pub(crate) fn with_faster_kernels() -> Vec<&'static Op> {
    TABLE.read().entries().filter(|(_, entry)| entry.faster.is_some()).filter_map(|(name, _)| Op::find(name)).collect()
}

/// The overloads that must stop there in a job on NCCL.
pub(crate) fn reading_to_host() -> Vec<&'static Op> {
    let table = TABLE.read();
    Op::all().filter(|op| op.is_builtin() && table.get(op).is_some_and(|it| it.quirks.reads_to_host)).collect()
}

/// The names of the ops that have a sharding rule, sorted. In-place, `out=` and `_foreach_` forms follow from them.
pub fn ops_with_rules() -> Vec<String> {
    let covered = |op: &&'static Op| op.arguments.iter().any(|it| it.ty == Type::Tensor) && OpSpec::of(op).is_covered();
    let names: BTreeSet<&str> = Op::all().filter(covered).map(|op| functional_name(&op.name)).collect();
    names.into_iter().map(str::to_owned).collect()
}
