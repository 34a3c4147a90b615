//! The table's entries. An entry holds everything that the crate knows about an op beyond its schema.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tch::Tensor;

use super::site::KernelCall;
use crate::Result;
use crate::ffi::{Op, Value, Values, values};
use crate::rules::Algebra;
use crate::rules::{Call, Rule};
use crate::tensor::Sharded;
use crate::tensor::deferred::Filler;
use crate::trace::Label;

/// The rule for one call of an op, or `None` if a call with these arguments must take the fallback.
pub(crate) type RuleFn = Arc<dyn Fn(&Call) -> Option<Rule> + Send + Sync>;
/// Gives this rank's part of each result, in any dtype and strides.
pub(crate) type Kernel = fn(&mut KernelCall) -> Result<Vec<Tensor>>;
/// Computes a call's results by calling other ops on its global tensors, or returns `None` to let the call go on as
/// usual.
pub(crate) type Replacement = fn(&'static Op, &[Value]) -> Result<Option<Values>>;
/// As [`Replacement`], with the call's label for the DTensors and collectives that it makes itself.
pub(crate) type LabelledReplacement = fn(&'static Op, &[Value], &Label) -> Result<Option<Values>>;
/// About how many multiplications a call takes, from its arguments and the shapes of the operands that it reads.
pub(crate) type Multiplications = fn(&Op, &[Value], &[&[i64]]) -> f64;
/// Whether a call with these arguments reaches past this operand into its storage.
pub(crate) type StorageTest = fn(&[Value], &Sharded) -> bool;
/// Replaces plain arguments with equal ones that the op's kernel accepts.
pub(crate) type Arrangement = fn(&Op, &mut [Value]) -> Result<()>;

#[derive(Clone, Default)]
pub(crate) struct Entry {
    pub rule: Option<RuleFn>,
    /// Runs in place of the plain op where the rule says so.
    pub kernel: Option<Kernel>,
    /// Whether the program registered the rule, which the validator has therefore not checked.
    pub registered: bool,
    /// libtorch decomposes the op into others that have rules.
    pub decomposes: bool,
    /// The rule holds although the op is a composite, if a call gets below autograd in one piece.
    pub stays_whole: bool,
    /// Handles a call above autograd.
    pub overrider: Option<Override>,
    /// Handles a call below autograd, before its stale or lazy operands are refilled.
    pub intercept: Option<LabelledReplacement>,
    /// Handles a call below autograd whose operands are up to date and not all replicated.
    pub rewrite: Option<Replacement>,
    /// Handles a call on plain CPU tensors, local ones included, for which libtorch would choose a slow kernel.
    pub faster: Option<Replacement>,
    /// Gives the results in fake mode, for an op that has no meta kernel and would take too long to run once.
    pub fake: Option<Replacement>,
    pub multiplications: Option<Multiplications>,
    pub quirks: Quirks,
}

#[derive(Clone, Copy)]
pub(crate) enum Override {
    /// Gives the op another backward. The override gets only the calls whose first argument needs a gradient.
    Backward(LabelledReplacement),
    /// Computes the results from local tensors.
    Compute(LabelledReplacement),
    /// Only calls other ops on the global tensors.
    Redirect(Replacement),
}

/// What is true of an op and not in its schema.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quirks {
    /// The name by which the loss registry and errors know the op.
    pub known_as: Option<&'static str>,
    /// The results share the memory of the first operand.
    pub view: bool,
    /// The op is a view that flips the conjugate bit.
    pub conjugates: bool,
    /// The op is a view that flips the negative bit.
    pub negates: bool,
    /// The op writes these parameters, although its schema does not say so.
    pub also_writes: &'static [&'static str],
    /// The in-place form resizes its target, although its schema does not say so.
    pub resizes_target: bool,
    /// The op does not read these parameters if its argument `train` is set.
    pub ignores_in_training: &'static [&'static str],
    /// The shapes of the results can depend on the operands' values.
    pub shaped_by_data: bool,
    /// libtorch wrongly tags the op as pointwise.
    pub not_pointwise: bool,
    pub algebra: Algebra,
    /// The op concatenates its operands along an existing dim.
    pub concatenates: bool,
    /// The op is a convolution, whose kernel takes long to set up.
    pub convolves: bool,
    /// The op copies one operand into another.
    pub assigns: bool,
    /// The op's operands are sent to one stage before libtorch decomposes it. Otherwise each piece would send its own
    /// view or cast of them.
    pub colocates: bool,
    /// The op divides, so a probe must be filled with ones, not zeros.
    pub divides: bool,
    /// The op can be the first by which tch's `Display` reaches data on other ranks.
    pub prints: bool,
    /// It passes its first operand on to other ops, with the dtype or the shape of its second.
    pub takes_form_of_second: bool,
    /// The op can give the host the values of a GPU's tensor. All others that do so call one of these.
    pub reads_to_host: bool,
    /// The op is a factory that `deferred` can postpone. The filler is the in-place op that gives it its values later.
    pub filler: Option<Filler>,
    /// On a deferred tensor the op can be recorded to run later, as pointwise ops can.
    pub is_deferrable: bool,
    pub reaches_storage: Option<StorageTest>,
    /// Restores an operand's memory layout that the op's kernel needs, and that a copy or a probe may have lost.
    pub arrange: Option<Arrangement>,
    /// Parameters that hold uninitialized memory, and so differ by rank.
    pub uninitialized: &'static [&'static str],
}

/// Entries by op name. `sum` stands for all its overloads, in place too; `max.dim` and `max.default` for one.
#[derive(Clone, Default)]
pub(crate) struct Table(FxHashMap<String, Entry>);

impl Table {
    /// Starts an entry for each of the whitespace-separated `names`. A name has one entry.
    pub(super) fn ops(&mut self, names: &str) -> EntryBuilder<'_> {
        let names: Vec<String> = names.split_whitespace().map(str::to_owned).collect();
        for name in &names {
            assert!(self.0.insert(name.clone(), Entry::default()).is_none(), "{name} has two entries");
        }
        EntryBuilder { table: self, names }
    }

    /// Gives `name` this rule, and keeps the rest of its entry.
    pub(super) fn set_rule(&mut self, name: &str, rule: Rule) {
        let (op, overload) = name.split_once('.').map_or((name, None), |(op, overload)| (op, Some(overload)));
        let known = self.find(op, overload).cloned().unwrap_or_default();
        let rule: RuleFn = Arc::new(move |_| Some(rule.clone()));
        self.0.insert(name.into(), Entry { rule: Some(rule), decomposes: false, registered: true, ..known });
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.0.iter().map(|(name, entry)| (name.as_str(), entry))
    }

    /// The entry with the most exact name: `add_.Tensor`, `add_`, `add.Tensor` or `add`.
    pub(super) fn get(&self, op: &Op) -> Option<&Entry> {
        self.find(&op.name, Some(if op.overload.is_empty() { "default" } else { &op.overload }))
    }

    fn find(&self, name: &str, overload: Option<&str>) -> Option<&Entry> {
        let by = |name: &str| overload.and_then(|it| self.0.get(&format!("{name}.{it}"))).or_else(|| self.0.get(name));
        by(name).or_else(|| by(functional_name(name)))
    }
}

/// `add` for `add_`.
pub(crate) fn functional_name(name: &str) -> &str {
    name.strip_suffix('_').filter(|name| !name.ends_with('_')).unwrap_or(name)
}

/// Fills in the entries of some ops; see the fields of [`Entry`].
pub(super) struct EntryBuilder<'a> {
    table: &'a mut Table,
    names: Vec<String>,
}

impl EntryBuilder<'_> {
    pub(super) fn rule<R: Into<Option<Rule>>>(self, rule: impl Fn(&Call) -> R + Send + Sync + 'static) -> Self {
        let rule: RuleFn = Arc::new(move |call| rule(call).into());
        self.set(|entry| entry.rule = Some(rule.clone()))
    }

    pub(super) fn kernel(self, kernel: Kernel) -> Self {
        self.set(|entry| entry.kernel = Some(kernel))
    }

    pub(super) fn decompose(self) -> Self {
        self.set(|entry| entry.decomposes = true)
    }

    /// The override applies to one overload, and not to its in-place form: the overload that the name gives, or the
    /// default, or `Tensor`.
    pub(super) fn above_autograd(self, run: LabelledReplacement) -> Self {
        self.set(|entry| entry.overrider = Some(Override::Compute(run)))
    }

    /// As [`above_autograd`](Self::above_autograd), for an override that only gives the op another backward.
    pub(super) fn own_backward(self, run: LabelledReplacement) -> Self {
        self.set(|entry| entry.overrider = Some(Override::Backward(run)))
    }

    /// As [`above_autograd`](Self::above_autograd), for an override that only calls other ops.
    pub(super) fn redirect(self, run: Replacement) -> Self {
        self.set(|entry| entry.overrider = Some(Override::Redirect(run)))
    }

    /// For a composite op with a rule. `run` may keep a call from being decomposed, since each piece costs a dispatch.
    pub(super) fn whole_in_inference(self, run: Replacement) -> Self {
        self.redirect(run).set(|entry| entry.stays_whole = true)
    }

    pub(super) fn algebra(self, algebra: Algebra) -> Self {
        self.quirk(|it| it.algebra = algebra)
    }

    pub(super) fn intercept(self, intercept: LabelledReplacement) -> Self {
        self.set(|entry| entry.intercept = Some(intercept))
    }

    pub(super) fn rewrite(self, rewrite: Replacement) -> Self {
        self.set(|entry| entry.rewrite = Some(rewrite))
    }

    /// The faster kernel applies to the default overload.
    pub(super) fn faster(self, faster: Replacement) -> Self {
        self.set(|entry| entry.faster = Some(faster))
    }

    pub(super) fn fake(self, fake: Replacement) -> Self {
        self.set(|entry| entry.fake = Some(fake))
    }

    pub(super) fn multiplications(self, count: Multiplications) -> Self {
        self.set(|entry| entry.multiplications = Some(count))
    }

    pub(super) fn quirk(self, set: impl Fn(&mut Quirks)) -> Self {
        self.set(|entry| set(&mut entry.quirks))
    }

    fn set(self, set: impl Fn(&mut Entry)) -> Self {
        for name in &self.names {
            set(self.table.0.get_mut(name).expect("`ops` made it"));
        }
        self
    }
}

/// For [`Multiplications`].
pub(super) fn elements(shape: &[i64]) -> f64 {
    shape.iter().map(|&size| size as f64).product()
}

/// What a [`Replacement`] returns for an op with one result.
pub(super) fn one(result: impl Into<Value>) -> Result<Option<Values>> {
    Ok(Some(values([result])))
}

/// The first arguments, as tensors.
pub(super) fn tensors<const N: usize>(arguments: &[Value]) -> [Tensor; N] {
    std::array::from_fn(|index| arguments[index].to_tensor().unwrap_or_default())
}
