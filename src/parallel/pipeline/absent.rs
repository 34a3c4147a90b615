//! Learns what a call gives without making it, by making it on tensors that another rank owns.
//!
//! A rank that is absent from the operands skips all kernels, and still gets one device's shapes, strides, dtypes and errors.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tch::Tensor;

use crate::comm::Waits;
use crate::ffi::autograd::with_unusable_history;
use crate::ffi::{self, Info, Value, Values, View};
use crate::fingerprint::hash;
use crate::graph::CallModes;
use crate::layout::{Axes, Layout, Owner, Part};
use crate::parallel::recompute::Regions;
use crate::tensor::{Memory, Pending, RecordedCall, Shard, Sharded, Sharding, flatten};
use crate::trace::Label;
use crate::{Error, Mesh, Result, World, context};

const OP: &str = "pipeline";

/// A call that has been made with this rank absent.
pub(super) struct AbsentCall {
    /// The stand-ins for its operands.
    operands: Vec<Tensor>,
    pub results: Values,
    /// How many keys it has drawn from the random stream.
    pub draws: u64,
}

/// A step's calls of ops, by all that their results' forms can depend on. Most come again in each layer and micro-batch.
#[derive(Default)]
pub(super) struct AbsentCalls(RefCell<FxHashMap<Key, Rc<AbsentCall>>>);

type Key = (Vec<i64>, CallModes);

impl AbsentCalls {
    /// `None` if the call fails, needs its operands' values, changes their form, or gives anything but dense tensors. `arguments`
    /// are those from which it was recorded.
    pub(super) fn get(
        &self,
        call: &RecordedCall<Tensor>,
        arguments: &[Value],
        world: &World,
    ) -> Result<Option<Rc<AbsentCall>>> {
        let Some(op) = call.callee.op() else { return Ok(AbsentCall::of(call, world)?.map(Rc::new)) };
        let mut key = (vec![op.index as i64], CallModes::current());
        if arguments.iter().try_for_each(|it| write_key(&mut key.0, it)).is_none() {
            return Ok(None);
        }
        if let Some(known) = self.0.borrow().get(&key) {
            return Ok(Some(known.clone()));
        }
        let made = AbsentCall::of(call, world)?.map(Rc::new);
        self.0.borrow_mut().extend(made.clone().map(|it| (key, it)));
        Ok(made)
    }
}

/// `None` for an argument that cannot be compared, such as a generator.
fn write_key(key: &mut Vec<i64>, argument: &Value) -> Option<()> {
    match argument.view() {
        View::None => key.push(0),
        View::Bool(flag) => key.extend([1, flag.into()]),
        View::Int(number) => key.extend([2, number]),
        View::Double(number) => key.extend([3, number.to_bits() as i64]),
        View::Str(text) => key.extend([4, hash(text) as i64]),
        View::Device(device) => key.extend([5, device]),
        View::List(items) => {
            key.extend([6, items.len() as i64]);
            items.iter().try_for_each(|it| write_key(key, it))?;
        }
        View::Tensor(tensor) => {
            let info = is_ordinary(&tensor).then(|| tensor.info())?;
            let flags = [info.is_number(), tensor.requires_grad(), tensor.device().is_cuda()];
            key.extend([7, info.dtype().into(), info.offset(), info.shape().len() as i64]);
            key.extend(flags.map(i64::from).iter().chain(info.shape()).chain(info.strides()));
        }
        View::Other => return None,
    }
    Some(())
}

impl AbsentCall {
    fn of(call: &RecordedCall<Tensor>, world: &World) -> Result<Option<Self>> {
        let mesh = world.fake_pair()?.mesh(&[("stage", 2)])?;
        // The pipeline must not hear of its waits, which fail.
        let _waits = context::enter(Waits::default());
        let made = ffi::unobserved(|| ffi::eagerly(|| Regions::default().enter(|| Self::make(call, &mesh))));
        let Ok(made) = made else { return Ok(None) };

        let form = |it: &Tensor| (Info::of(it).map(|info| (info.geometry(), info.dtype())), it.requires_grad());
        let keeps_forms = call.inputs.iter().zip(&made.operands).all(|(before, after)| form(before) == form(after));
        let (results, is_dense) = (flatten(&made.results), |it: &Value| it.tensor().is_some_and(|it| is_ordinary(&it)));
        let gives_tensors =
            results.iter().any(is_dense) && results.iter().all(|it| is_dense(it) || matches!(it.view(), View::None));
        Ok((keeps_forms && gives_tensors).then_some(made))
    }

    fn make(call: &RecordedCall<Tensor>, mesh: &Mesh) -> Result<Self> {
        let (mut operands, before) = (Vec::new(), mesh.world().stream().lock().offset);
        let results = call.replay(|tensor| {
            operands.push(stand_in(tensor, mesh)?);
            Ok((&operands[operands.len() - 1]).into())
        })?;
        Ok(Self { operands, results, draws: mesh.world().stream().lock().offset - before })
    }

    pub(super) fn writes(&self, operand: usize) -> bool {
        let operand = &self.operands[operand];
        ffi::version(operand) > 0 || memory_of(operand).is_some_and(|it| it.writes() > 0)
    }

    /// The operand that one of the results is, as for an in-place op or a cast that has nothing to do.
    pub(super) fn operand_that_is(&self, result: &Tensor) -> Option<usize> {
        let identity = |tensor: &Tensor| Info::of(tensor).map(|it| it.identity());
        self.operands.iter().position(|it| identity(it) == identity(result))
    }

    /// The operand whose memory one of the results shares.
    pub(super) fn base_of(&self, result: &Tensor) -> Option<usize> {
        let memory = memory_of(result)?;
        self.operands.iter().position(|it| memory_of(it).is_some_and(|it| Arc::ptr_eq(it, memory)))
    }
}

/// Whether a stand-in or a lazy tensor can have its form: it is dense, and not marked as conjugated or negated.
fn is_ordinary(tensor: &Tensor) -> bool {
    Info::of(tensor).is_some_and(|it| it.is_strided() && !it.is_lazy())
}

fn memory_of(tensor: &Tensor) -> Option<&Arc<Memory>> {
    Some(&Info::of(tensor)?.payload::<Shard>()?.memory)
}

/// A tensor of the same form, which the other rank of `mesh` owns.
fn stand_in(tensor: &Tensor, mesh: &Mesh) -> Result<Tensor> {
    let info = Info::of(tensor).filter(Info::is_strided);
    let geometry = info.ok_or_else(|| Error::invalid(OP, "the tensor is not dense"))?.geometry();
    let layout = Layout::replicated(&geometry.shape, mesh.sizes()).map(|_, _| Part::At(Owner::at(1)));
    let local = Tensor::f_zeros(&layout.local_shape(mesh.coords())[..], (tensor.f_kind()?, tensor.device()))?;
    let (sharding, label) = (Sharding::new(mesh, &layout, Axes::NONE), &Label::unchecked(OP));
    let shard = Shard::fresh(local.into(), sharding, Pending::NONE, geometry.elements(), label);
    let stand_in = Sharded { shard, geometry }.into_tensor();
    if tensor.requires_grad() { with_unusable_history(stand_in, "it is a stand-in") } else { Ok(stand_in) }
}
