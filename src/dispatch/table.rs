//! What the table says of each of libtorch's ops.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use once_cell::sync::Lazy;
use parking_lot::RwLock;

use super::{loss, registry, rewrites};
use crate::ffi::{Op, Parameter, Type, Value, Values};
use crate::rules::{self, Entry, Rule, RuleFn, Table};
use crate::{Error, Result};

static TABLE: Lazy<RwLock<Table>> = Lazy::new(|| RwLock::new(Table::builtin()));
/// Counts the changes to the table, so that threads know when to drop what they have cached.
pub(super) static GENERATION: AtomicU64 = AtomicU64::new(0);

/// The ops by which tch's `Display` first reaches other ranks' data. Only these pay for a look up the stack.
const USED_IN_PRINTING: &str = "view _reshape_alias _unsafe_view slice select cat stack copy_ eq ne abs _to_copy";

/// Takes a call before any rule does, or passes with `None`.
pub(super) type Intercept = fn(&'static Op, &[Value]) -> Result<Option<Values>>;

pub(super) enum How {
    Rule(RuleFn),
    Decompose,
    /// An `out=` form of this op.
    Out(&'static Op),
    /// The in-place form of this view.
    Reshaping(&'static Op),
    Whole,
}

/// An op and all that dispatch works out from its name and schema.
pub(super) struct Target {
    pub op: &'static Op,
    /// The name by which users and the registry know it.
    pub platform_name: &'static str,
    pub how: How,
    pub intercept: Option<Intercept>,
    /// Takes a call whose operands are ready and not all replicated.
    pub rewrite: Option<Intercept>,
    /// The positions of the tensor parameters, and whether each is written.
    pub tensors: Vec<(usize, bool)>,
    /// Per result, the position of the written argument that it is.
    pub returned: Vec<Option<usize>>,
    /// Whether the op may change the shape or strides of what it writes.
    pub resizes: bool,
    pub used_in_printing: bool,
    /// Set once libtorch has said so, which takes it milliseconds.
    pub lacks_meta_kernel: Cell<bool>,
}

impl Target {
    pub(super) fn new(op: &'static Op) -> Self {
        // These write their running statistics, and their schemas do not say so.
        let statistic = |it: &Parameter| op.name.ends_with("_batch_norm") && it.name.starts_with("running_");
        let tensors = op.arguments.iter().enumerate().filter(|(_, it)| it.ty == Type::Tensor);
        let source = |result: &Parameter| {
            op.arguments.iter().position(|it| result.written && it.written && it.alias == result.alias)
        };
        Self {
            op,
            platform_name: registry::platform_name(&op.name),
            how: how(op),
            intercept: loss::intercept(op),
            rewrite: rewrites::find(op),
            tensors: tensors.map(|(index, it)| (index, it.written || statistic(it))).collect(),
            returned: op.returns.iter().map(source).collect(),
            used_in_printing: USED_IN_PRINTING.split(' ').any(|name| name == op.name),
            lacks_meta_kernel: Cell::new(false),
            resizes: op.reshapes_in_place || op.arguments.iter().any(|it| it.out),
        }
    }
}

/// The overload of `name` that takes just these parameters.
fn twin<'a>(name: &str, parameters: impl Iterator<Item = &'a Parameter> + Clone) -> Option<&'static Op> {
    let key = |it: &'a Parameter| (&it.name, &it.spelling);
    Op::named(name).iter().copied().find(|op| op.arguments.iter().map(key).eq(parameters.clone().map(key)))
}

fn how(op: &'static Op) -> How {
    let name = rules::functional_name(&op.name);
    // These work through lists of tensors, one op for each.
    if name.starts_with("_foreach_") || name.starts_with("unsafe_split") && op.returns.is_empty() {
        return How::Decompose;
    }
    if op.arguments.iter().any(|it| it.out) {
        let functional = twin(name, op.arguments.iter().filter(|it| !it.out));
        let fits = |it: &&Op| it.returns.len() == op.returns.len() && !it.returns.iter().any(|result| result.written);
        return functional.filter(fits).map_or(How::Whole, How::Out);
    }
    if op.reshapes_in_place {
        return twin(name, op.arguments.iter()).filter(|it| it.view).map_or(How::Whole, How::Reshaping);
    }
    // libtorch tags only some overloads of a pointwise op, and also tags two that compare whole tensors or draw.
    let pointwise = || Op::named(name).iter().any(|it| it.pointwise && !it.composite) && !op.random && name != "equal";
    let copies_view = || name.strip_suffix("_copy").is_some_and(|view| Op::named(view).iter().any(|it| it.view));
    match TABLE.read().get(&op.name, &op.overload) {
        _ if op.composite && !name.ends_with("_backward") => How::Decompose,
        Some(Entry::Rule(rule)) => How::Rule(rule.clone()),
        Some(Entry::Decompose) => How::Decompose,
        None if pointwise() || op.pointwise && op.composite => How::Rule(Arc::new(rules::pointwise)),
        None if op.composite || copies_view() => How::Decompose,
        None => How::Whole,
    }
}

/// Gives an op a sharding rule for the whole process, in place of any that it has.
///
/// `op` is libtorch's name for it, as a trace or the log shows for a fallback: `"renorm"` for every overload, in place
/// too, or `"median.dim"` for one. Every rank must register the same rules. The op then runs as it is on local
/// tensors, so the rule must be true of it; nothing checks that. Ops that the crate takes apart itself, such as
/// `nonzero` and `nll_loss_forward`, still try that first.
///
/// ```
/// use tch_dtensor::{Rule, register_rule};
///
/// // Distances between rows: both sets of rows may be sharded, the features may not.
/// register_rule("_cdist_forward", Rule::new("* p _, * r _ -> * p r")?)?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn register_rule(op: &str, rule: Rule) -> Result<()> {
    let full_name = op.trim_start_matches("aten::");
    let overloads = match full_name.strip_suffix(".default") {
        None if !full_name.contains('.') => Op::named(full_name).to_vec(),
        name => Op::find(name.unwrap_or(full_name)).into_iter().collect(),
    };
    if overloads.is_empty() {
        return Err(Error::invalid("register_rule", format!("libtorch has no op {op:?}")));
    }
    if overloads.iter().all(|op| op.composite || op.arguments.iter().any(|it| it.out)) {
        let problem =
            format!("libtorch takes {op:?} apart before a rule could apply; trace() names the ops that fall back");
        return Err(Error::invalid("register_rule", problem));
    }
    TABLE.write().rule(full_name, move |_| rule.clone());
    GENERATION.fetch_add(1, Ordering::Release);
    Ok(())
}

/// The names of the ops that have a sharding rule, sorted. In-place, `out=` and `_foreach_` forms follow from them.
pub fn ops_with_rules() -> Vec<String> {
    let covered =
        |op: &&'static Op| matches!(how(op), How::Rule(_)) || rewrites::find(op).or(loss::intercept(op)).is_some();
    let ruled = Op::all().filter(|op| op.arguments.iter().any(|it| it.ty == Type::Tensor)).filter(covered);
    let names: std::collections::BTreeSet<&str> = ruled.map(|op| rules::functional_name(&op.name)).collect();
    names.into_iter().map(str::to_owned).collect()
}
