//! The tensors among a call's arguments.

use std::ops::Deref;

use smallvec::SmallVec;
use tch::Tensor;

use crate::ffi::{self, Info, Op, Parameter, TensorRef, Type, Value, Values, View};
use crate::layout::{Layout, Part};
use crate::ops::OpSpec;
use crate::tensor::{Shard, Sharded, dtype_name, same_mesh};
use crate::{Mesh, Result};

/// Arguments, each with the tensor that it must become once nothing borrows from it.
pub(super) type Adoptions = Vec<(Tensor, Tensor)>;

pub(crate) struct Operand<'a> {
    /// Which tensor parameter it was passed for, and its position if that is a list.
    pub slot: usize,
    pub item: usize,
    pub written: bool,
    pub value: &'a Value,
    pub tensor: TensorRef<'a>,
    pub info: Info<'a>,
    /// `None` for a plain tensor.
    pub shard: Option<&'a Shard>,
}

impl Operand<'_> {
    pub(crate) fn layout(&self, mesh: &Mesh) -> Layout {
        self.layout_on(mesh.sizes())
    }

    /// For a mesh with these sizes.
    pub(super) fn layout_on(&self, mesh: &[usize]) -> Layout {
        let shape = self.info.shape();
        self.shard.map_or_else(|| Layout::replicated(shape, mesh), |shard| shard.layout(shape))
    }

    #[inline]
    pub(crate) fn local(&self) -> &Value {
        self.shard.map_or(self.value, |shard| &shard.local)
    }

    /// Whether the op writes to a broadcast tensor. Some ops refuse that, and only the op can tell.
    pub(crate) fn overwrites_itself(&self) -> bool {
        self.written
            && self.info.shape().iter().zip(self.info.strides()).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    pub(super) fn is_view(&self) -> bool {
        self.shard.is_some_and(Shard::is_view)
    }

    pub(crate) fn sharded(&self) -> Option<Sharded> {
        Sharded::from_info(&self.info)
    }

    pub(crate) fn describe(&self, mesh: &Mesh) -> String {
        self.layout(mesh).describe(&dtype_name(&self.tensor), mesh.names())
    }
}

/// Makes the deferred tensors among a call's arguments real.
pub(super) fn realize_all(arguments: &[Value]) -> Result<()> {
    for tensor in arguments.iter().flat_map(Value::items).filter_map(Value::tensor) {
        ffi::realize(&tensor)?;
    }
    Ok(())
}

pub(crate) struct Operands<'a> {
    pub arguments: &'a [Value],
    list: SmallVec<[Operand<'a>; 4]>,
}

impl<'a> Deref for Operands<'a> {
    type Target = [Operand<'a>];

    fn deref(&self) -> &Self::Target {
        &self.list
    }
}

impl<'a> Operands<'a> {
    #[inline(always)]
    pub(crate) fn of(spec: &OpSpec, arguments: &'a [Value]) -> Self {
        let mut list = SmallVec::new();
        for (slot, &(index, written)) in spec.tensors.iter().enumerate() {
            let mut add = |item, value, tensor: TensorRef<'a>| {
                let info = tensor.info();
                list.push(Operand { slot, item, written, value, tensor, info, shard: info.payload() });
            };
            match arguments[index].view() {
                View::Tensor(tensor) => add(0, &arguments[index], tensor),
                View::List(items) => {
                    for (item, value) in items.iter().enumerate() {
                        if let Some(tensor) = value.tensor() {
                            add(item, value, tensor);
                        }
                    }
                }
                _ => {}
            }
        }
        Self { arguments, list }
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &'a Shard> + '_ {
        self.iter().filter_map(|operand| operand.shard)
    }

    /// The one mesh of the DTensors, if there are any.
    #[inline]
    pub(crate) fn mesh(&self, op: &Op) -> Result<Option<&'a Mesh>> {
        let mut meshes = self.shards().map(|shard| &shard.sharding.mesh);
        let Some(first) = meshes.next() else { return Ok(None) };
        for mesh in meshes {
            same_mesh(&op.name, first, mesh)?;
        }
        Ok(Some(first))
    }

    #[inline]
    pub(crate) fn replicated(&self) -> bool {
        self.shards().all(Shard::is_replicated)
    }

    /// Whether the call has numbers that are data, of which a cache key holds only the sort.
    pub(crate) fn has_numbers(&self, spec: &OpSpec) -> bool {
        let given = |(value, it): (&Value, &Parameter)| it.ty == Type::Number && !matches!(value.view(), View::None);
        self.iter().any(|operand| operand.info.is_number()) || self.arguments.iter().zip(&spec.op.arguments).any(given)
    }

    /// Whether `operand` must be copied because the op also writes its memory.
    ///
    /// libtorch refuses an overlap only between dense tensors. One device thus accepts two strided views of one
    /// memory, but a rank's parts of them can be dense, and its kernel would refuse those.
    #[inline]
    pub(crate) fn overlaps_target(&self, operand: &Operand) -> bool {
        let overlaps = |target: &Operand| {
            let Some((a, b)) = target.shard.zip(operand.shard).filter(|(a, b)| a.shares_buffer(b)) else {
                return false;
            };
            let dense = |both: [Info; 2]| both.iter().all(|info| info.geometry().is_dense());
            dense([a.local().info(), b.local().info()]) && !dense([target.info, operand.info])
        };
        !operand.written && self.iter().filter(|it| it.written).any(overlaps)
    }

    /// The arguments with each operand replaced by what `replace` makes of it and its index.
    #[inline]
    pub(crate) fn substitute(
        &self,
        spec: &OpSpec,
        mut replace: impl FnMut(usize, &Operand<'a>) -> Result<Value>,
    ) -> Result<Values> {
        let (mut values, mut next) = (Values::new(), 0);
        for (index, argument) in self.arguments.iter().enumerate() {
            let here = |next: usize| self.get(next).filter(|operand| spec.tensors[operand.slot].0 == index);
            match here(next) {
                None => values.push(argument.clone()),
                Some(operand) if std::ptr::eq(operand.value, argument) => {
                    values.push(replace(next, operand)?);
                    next += 1;
                }
                Some(_) => {
                    let mut items: Vec<Value> = argument.items().to_vec();
                    while let Some(operand) = here(next) {
                        items[operand.item] = replace(next, operand)?;
                        next += 1;
                    }
                    values.push(Value::list(Some(argument), &items));
                }
            }
        }
        Ok(values)
    }

    /// For check mode: names an operand that should be equal along an axis and is not.
    ///
    /// Ops on one tensor and copies are left out: one rank may call the first alone, and tch loads variables in an order
    /// that differs by rank.
    pub(crate) fn check_replicas(&self, spec: &OpSpec, mesh: &Mesh) -> Result<()> {
        let read = || self.iter().filter(|operand| !operand.info.is_number() && operand.info.is_strided());
        if read().count() < 2 || spec.quirks.assigns {
            return Ok(());
        }
        for operand in read().filter(|it| !it.written && !it.shard.is_some_and(|shard| shard.sharding.is_absent)) {
            let parameter = &spec.op.arguments[spec.tensors[operand.slot].0].name;
            if spec.quirks.uninitialized.contains(&parameter.as_str()) {
                continue;
            }
            let kind = if operand.shard.is_some() { "replicated" } else { "plain" };
            let what = format!("the {kind} operand `{parameter}` of {}, {}", spec.op.name, operand.describe(mesh));
            let local = operand.local().to_tensor().unwrap_or_default();
            for (axis, _) in operand.layout(mesh).parts.iter().enumerate().filter(|(_, part)| **part == Part::Replicate)
            {
                mesh.group(axis).check_equal(&spec.op.name, &local, &what)?;
            }
        }
        Ok(())
    }
}
