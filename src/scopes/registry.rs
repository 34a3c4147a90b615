//! The op names that decide how cross-entropy is routed.
//!
//! An *entry* op on class-sharded logits runs the fused loss. A *decomposed* op is a piece of a loss, which
//! [`loss_parallel`](crate::loss_parallel) refuses along a sharded dim. Names are case-sensitive. The registry is
//! process-wide and thread-safe, and a change applies from the next call.

use std::collections::BTreeSet;

use parking_lot::RwLock;

const ENTRY: [&str; 5] = [
    "cross_entropy",
    "torch_cross_entropy",
    "torch_nn_CrossEntropyLoss",
    "mint_nn_functional_cross_entropy",
    "CrossEntropy",
];

const DECOMPOSED: [&str; 16] = [
    "nll_loss",
    "log_softmax",
    "softmax",
    "torch_nll_loss",
    "torch_log_softmax",
    "torch_softmax",
    "nll_loss_forward",
    "nll_loss_backward",
    "log_softmax_backward",
    "softmax_backward",
    "mint_nn_functional_nll_loss",
    "mint_nn_functional_log_softmax",
    "mint_nn_functional_softmax",
    "NLLLoss",
    "LogSoftmax",
    "Softmax",
];

static ADDED: RwLock<BTreeSet<String>> = RwLock::new(BTreeSet::new());

/// The entry names: the five built in and those added.
pub fn get_loss_parallel_op_names() -> BTreeSet<String> {
    ENTRY.map(String::from).into_iter().chain(ADDED.read().iter().cloned()).collect()
}

/// The sixteen decomposed names.
pub fn get_decomposed_ce_op_names() -> BTreeSet<String> {
    DECOMPOSED.map(String::from).into()
}

/// Whether `name` is an entry name.
pub fn is_loss_parallel_op(name: &str) -> bool {
    ENTRY.contains(&name) || ADDED.read().contains(name)
}

/// Whether `name` is a decomposed name.
pub fn is_decomposed_ce_op(name: &str) -> bool {
    DECOMPOSED.contains(&name)
}

/// Adds entry names.
pub fn register_loss_parallel_op_names(names: &[&str]) {
    ADDED.write().extend(names.iter().map(|&name| name.to_owned()));
}

/// Removes added entry names. The five built in stay, and unknown names are ignored.
pub fn unregister_loss_parallel_op_names(names: &[&str]) {
    ADDED.write().retain(|added| !names.contains(&added.as_str()));
}

/// Removes all added entry names.
pub fn clear_extended_op_names() {
    ADDED.write().clear();
}
