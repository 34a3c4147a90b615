//! The process's table: the families' entries, and the rules that the program has registered.

use std::sync::atomic::{AtomicU64, Ordering};

use once_cell::sync::Lazy;
use parking_lot::RwLock;

use super::entry::Table;
use super::{
    attention, convolution, elementwise, embedding, indexing, loss, masks, norms, products, queries, random, recurrent,
    reductions, scan, selection, sizes, softmax, sort, storage, views,
};
use crate::ffi::Op;
use crate::{Error, Result, Rule};

pub(super) static TABLE: Lazy<RwLock<Table>> = Lazy::new(|| RwLock::new(builtin()));
static GENERATION: AtomicU64 = AtomicU64::new(0);

pub(crate) fn builtin() -> Table {
    let families = [
        attention::register,
        convolution::register,
        elementwise::register,
        embedding::register,
        indexing::register,
        loss::register,
        masks::register,
        norms::register,
        products::register,
        queries::register,
        random::register,
        recurrent::register,
        reductions::register,
        scan::register,
        selection::register,
        sizes::register,
        softmax::register,
        sort::register,
        storage::register,
        views::register,
    ];
    let mut table = Table::default();
    for register in families {
        register(&mut table);
    }
    table
}

/// Counts the changes to the table, so that threads know when to drop what they have cached.
#[inline]
pub(crate) fn generation() -> u64 {
    GENERATION.load(Ordering::Acquire)
}

/// Gives an op a sharding rule for the whole process, in place of any that it has.
///
/// `op` is libtorch's name for the op, as a trace or the log shows it for a fallback: `"renorm"` for every overload, in
/// place too, or `"median.dim"` for one. Every rank must register the same rules. The op then runs unchanged on local
/// tensors, so the rule must be correct. Each new kind of call tries it on small made-up operands, and a rule that
/// gives other values or shapes than the whole is an error. For ops that the crate rewrites itself,
/// such as `nonzero` and `nll_loss_forward`, the rewrite is still tried first.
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
    if overloads.iter().all(|op| op.composite || op.has_outs()) {
        let problem =
            format!("libtorch takes {op:?} apart before a rule could apply; trace() names the ops that fall back");
        return Err(Error::invalid("register_rule", problem));
    }
    TABLE.write().set_rule(full_name, rule);
    GENERATION.fetch_add(1, Ordering::Release);
    Ok(())
}
