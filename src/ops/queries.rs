//! Ops whose result is not a tensor.

use super::entry::{Table, one, tensors};
use crate::Result;
use crate::ffi::{Op, Value, Values};
use crate::rules::sig;
use crate::tensor::Sharded;

pub(super) fn register(table: &mut Table) {
    table.ops("equal").rewrite(equal).quirk(|it| (it.not_pointwise, it.reads_to_host) = (true, true));
    table.ops("allclose").rewrite(allclose);
    table.ops("is_pinned sparse_dim dense_dim").rewrite(ask_local);
    table.ops("is_set_to").rewrite(is_set_to);
    table.ops("_local_scalar_dense").rule(|_| sig("~ -> ~")).quirk(|it| (it.prints, it.reads_to_host) = (true, true));
    table.ops("is_same_size _is_all_true _is_any_true _assert_tensor_metadata").decompose();
}

fn equal(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [a, b] = tensors(arguments);
    one(a.size() == b.size() && a.f_eq_tensor(&b)?.f_all()?.f_int64_value(&[])? != 0)
}

fn allclose(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [a, b] = tensors(arguments);
    let number = |index: usize| arguments[index].float().unwrap_or(0.0);
    one(a.f_isclose(&b, number(2), number(3), number(4) != 0.0)?.f_all()?.f_int64_value(&[])? != 0)
}

fn ask_local(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [tensor] = tensors(arguments);
    let mut arguments: Values = arguments.iter().cloned().collect();
    let Some(sharded) = Sharded::of(&tensor)? else { return Ok(None) };
    arguments[0] = sharded.shard.local;
    op.call(arguments).map(Some)
}

fn is_set_to(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [a, b] = tensors(arguments).map(|tensor| Sharded::of(&tensor));
    let Some((a, b)) = a?.zip(b?) else { return one(false) };
    match (&a.shard.buffer, &b.shard.buffer) {
        (None, None) => Ok(None),
        _ => one(a.shard.shares_buffer(&b.shard) && a.geometry == b.geometry),
    }
}
