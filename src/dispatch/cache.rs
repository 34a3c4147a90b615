//! Each thread's decisions, keyed by all that a rule can read.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::bounded::Bounded;
use super::decision::{Decision, FastPath, joins_in_backward, number};
use super::operands::Operands;
use crate::ffi::{Op, Type, Value, View};
use crate::ops::{self, OpSpec};
use crate::{Mesh, Result};

#[derive(Default)]
struct Cache {
    generation: u64,
    /// By [`Op::index`].
    specs: Vec<Option<Rc<OpSpec>>>,
    decisions: Bounded<Rc<Decision>>,
    fast_paths: Bounded<Option<Rc<FastPath>>>,
    key: Vec<i64>,
}

impl Cache {
    /// Forgets all that an earlier table said.
    #[inline]
    fn refresh(&mut self) {
        let generation = ops::generation();
        if self.generation != generation {
            *self = Self { generation, ..Self::default() };
        }
    }
}

thread_local!(static CACHE: RefCell<Cache> = RefCell::default());

#[inline]
pub(super) fn spec(op: &'static Op) -> Rc<OpSpec> {
    CACHE.with_borrow_mut(|cache| {
        cache.refresh();
        if cache.specs.len() <= op.index {
            cache.specs.resize(op.index + 1, None);
        }
        cache.specs[op.index].get_or_insert_with(|| Rc::new(OpSpec::of(op))).clone()
    })
}

#[inline]
pub(super) fn decision(spec: &OpSpec, operands: &Operands, mesh: &Mesh) -> Result<Rc<Decision>> {
    let found = CACHE.with_borrow_mut(|cache| {
        write_key(&mut cache.key, spec, operands);
        cache.decisions.get(&cache.key).ok_or_else(|| Arc::from(&cache.key[..]))
    });
    found.or_else(|key| {
        let decision = Rc::new(Decision::new(spec, operands, mesh)?);
        if decision.lasts {
            CACHE.with_borrow_mut(|cache| cache.decisions.insert(key, decision.clone()));
        }
        Ok(decision)
    })
}

/// The fast path that `find` gave, or now gives, for this key.
#[inline]
pub(super) fn fast_path(key: &[i64], find: impl FnOnce() -> Result<Option<FastPath>>) -> Result<Option<Rc<FastPath>>> {
    let known = CACHE.with_borrow_mut(|cache| {
        cache.refresh();
        cache.fast_paths.get(key)
    });
    if let Some(known) = known {
        return Ok(known);
    }
    let found = find()?.map(Rc::new);
    CACHE.with_borrow_mut(|cache| cache.fast_paths.insert(key.into(), found.clone()));
    Ok(found)
}

/// Empties this thread's cache, whose decisions keep their meshes alive.
pub(crate) fn forget() {
    drop(CACHE.take());
}

/// Has this thread decide its next calls anew, so that an inspector sees them.
#[cfg(test)]
pub(crate) fn forget_decisions() {
    CACHE.with_borrow_mut(|cache| (cache.decisions, cache.fast_paths) = Default::default());
}

/// Every part starts with its kind or its length, so no two calls give the same words.
#[inline]
pub(super) fn write_key(key: &mut Vec<i64>, spec: &OpSpec, operands: &Operands) {
    key.clear();
    key.push((spec.op.index << 32 | operands.len() << 1 | usize::from(joins_in_backward(spec))) as i64);
    for operand in operands.iter() {
        let info = &operand.info;
        let value = if info.is_number() { 2 + number(operand.value) as i64 } else { info.is_strided().into() };
        let kind = value << 24 | i64::from(info.device() as u16) << 8 | i64::from(info.dtype() as u8);
        key.extend([
            (operand.item << 16 | operand.slot) as i64,
            (info.shape().len() as i64) << 32 | kind,
            // Only a view's result depends on where its operand begins.
            if spec.quirks.view { info.offset() } else { 0 },
        ]);
        for (&size, &stride) in info.shape().iter().zip(info.strides()) {
            key.extend([size, stride]);
        }
        key.extend(operand.shard.map_or([-1, 0], |shard| [shard.sharding.id, shard.pending().0 as i64]));
    }
    for (value, parameter) in operands.arguments.iter().zip(&spec.op.arguments) {
        if parameter.ty != Type::Tensor {
            write_value(key, value, parameter.ty == Type::Number);
        }
    }
}

/// Of a number that is data, only its type and what a rule may know go in.
fn write_value(key: &mut Vec<i64>, value: &Value, data: bool) {
    let word = |plain: i64| if data { number(value) as i64 } else { plain };
    match value.view() {
        View::None => key.push(0),
        View::Bool(flag) => key.extend([1, word(flag.into())]),
        View::Int(integer) => key.extend([2, word(integer)]),
        View::Double(real) => key.extend([3, word(real.to_bits() as i64)]),
        View::Device(device) => key.extend([4, device]),
        View::Str(text) => key.extend([5, text.len() as i64].into_iter().chain(text.bytes().map(i64::from))),
        View::List(items) => {
            key.extend([6, items.len() as i64]);
            for item in items {
                write_value(key, item, data);
            }
        }
        View::Tensor(_) | View::Other => key.push(7),
    }
}
