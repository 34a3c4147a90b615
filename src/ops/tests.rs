//! Checks the table against libtorch, and against the lists of ops in the C++ shim.

use super::{OpSpec, builtin, overridden, with_fast_paths};
use crate::ffi::Op;

/// The ops among the template arguments that follow `start`, where `add__Tensor` is `add_.Tensor`.
fn listed(source: &str, start: &str) -> Vec<&'static Op> {
    let list = source.rsplit(start).next().unwrap().split('>').next().unwrap();
    let find = |word: &str| {
        let word = word.trim().trim_start_matches("at::_ops::");
        let is_it =
            |op: &&Op| word == format!("{}_{}", op.name, op.overload) || word == op.name && op.overload.is_empty();
        Op::all().find(is_it).unwrap_or_else(|| panic!("libtorch has no op {word:?}"))
    };
    list.split(',').map(find).collect()
}

#[test]
fn the_table_allows_every_fast_path_of_the_shim() {
    let ops = listed(include_str!("../ffi/cpp/unboxed.cpp"), " install<");
    let allowed = with_fast_paths();
    assert!(ops.len() > 30);
    for op in ops {
        assert!(allowed.iter().any(|(it, _)| it.index == op.index), "{}.{}", op.name, op.overload);
    }
}

#[test]
fn the_shim_skips_only_overrides_that_give_a_backward() {
    for op in listed(include_str!("../ffi/cpp/keys.cpp"), "kernel_for<") {
        assert!(overridden().iter().any(|it| it.op.index == op.index && it.backward_only), "{}", op.name);
    }
}

#[test]
fn the_shim_screens_only_ops_with_faster_kernels() {
    for op in listed(include_str!("../ffi/cpp/keys.cpp"), "last_kernel_of<") {
        assert!(OpSpec::of(op).faster.is_some(), "{}", op.name);
    }
}

#[test]
fn the_shim_replays_only_views() {
    for op in listed(include_str!("../ffi/cpp/views.cpp"), "kernel_for<") {
        assert!(op.view && OpSpec::of(op).is_covered(), "{}", op.name);
    }
}

#[test]
fn every_override_reaches_one_op_once() {
    let mut installed: Vec<usize> = overridden().iter().map(|it| it.op.index).collect();
    installed.sort_unstable();
    assert!(installed.is_sorted_by(|a, b| a < b), "an op is overridden twice");
    for (name, _) in builtin().entries().filter(|(_, entry)| entry.overrider.is_some()) {
        let mut overloads = Op::named(name.split('.').next().unwrap()).iter();
        assert!(overloads.any(|op| installed.contains(&op.index)), "{name}");
    }
}
