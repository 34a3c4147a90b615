//! What stands in for libtorch's kernels in fake mode: results of the right form, with zeros for values.

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use tch::Tensor;

use super::bounded::Bounded;
use super::cache;
use super::decision::describe;
use super::operands::{Operand, Operands};
use super::shapes::{self, Form, Shapes};
use crate::Result;
use crate::context::{self, Mode};
use crate::ffi::{
    Handler, Info, Meter, Op, Type, Value, Values, View, WeakStorage, Work, deliver, is_fake, is_fake_mode,
    on_local_tensors,
};
use crate::graph::TensorMeta;
use crate::ops::{How, OpSpec};
use crate::rules::Algebra;

/// A call whose operands have no more elements than this really runs, since programs read their counts and flags.
const FEW: usize = 256;

/// Per result, whether it is a list, and its tensors. `None` is an undefined one.
type Forms = Vec<(bool, Vec<Option<TensorMeta>>)>;

/// By the key of a call. All threads share it, since a form may have taken a real run to find.
static FORMS: Lazy<Mutex<Bounded<Forms>>> = Lazy::new(Mutex::default);

/// The calls of the op with this index reach libtorch's kernel.
struct RealKernel(usize);

impl Mode for RealKernel {}

pub(super) struct FakeKernels;

impl Handler for FakeKernels {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        let is_real = context::current::<RealKernel>().is_some_and(|it| it.0 == op.index);
        let Some(meter) = Meter::current().filter(|_| !is_real) else { return Ok(false) };
        let spec = cache::spec(op);
        let operands = Operands::of(&spec, arguments);
        if !operands.iter().all(|it| it.info.is_strided_on_cpu()) {
            return Ok(false);
        }
        meter.usage().work.calls += 1.0;
        if !computes(&spec) {
            return Ok(false);
        }
        add_work(&mut meter.usage().work, &spec, &operands);
        // A model may hold tensors of the program, which must not get values that follow from zeros.
        let is_harmless = |it: &Operand| it.tensor.numel() <= FEW && (!it.written || is_fake(&it.tensor));
        let is_small = operands.iter().all(is_harmless) && !op.random && !spec.quirks.shaped_by_data;
        let awaits_shape = |it: &Operand| op.has_outs() && it.written && it.info.shape() == [0];
        if operands.iter().any(awaits_shape) {
            return Ok(false);
        }
        // Its kernel may refuse zeros, as an integer division does.
        let real = if is_small { with_real_kernel(op, || run(&spec, &operands)).ok() } else { None };
        let written = || spec.returned.iter().map(|index| index.map(|index| arguments[index].clone())).collect();
        // Finding a form may take calls of its own, but only the first time in a process.
        let work = meter.usage().work;
        let results = real.or_else(written).map_or_else(|| fake_results(&spec, &operands), Ok)?;
        meter.usage().work = work;
        for result in results.iter().flat_map(Value::items).filter_map(Value::tensor).filter(|it| is_fake(it)) {
            let (storage, mut usage) = (WeakStorage::of(&result), meter.usage());
            usage.results.push(storage);
            usage.work.bytes += bytes(&result.info());
        }
        Ok(deliver(results, returns))
    }
}

/// Counts a call's multiplications, and the bytes that it reads.
fn add_work(work: &mut Work, spec: &OpSpec, operands: &Operands) {
    let read = || operands.iter().filter(|it| !spec.op.arguments[spec.tensors[it.slot].0].out);
    if let Some(count) = spec.multiplications {
        let count = count(spec.op, operands.arguments, &Vec::from_iter(read().map(|it| it.info.shape())));
        work.multiplications += count;
        if read().any(|it| it.info.itemsize() <= 2) {
            work.narrow_multiplications += count;
        }
    }
    work.convolutions += f64::from(spec.quirks.convolves);
    let unread = usize::from(spec.quirks.algebra == Algebra::Constant || spec.quirks.assigns);
    work.bytes += read().skip(unread).map(|it| bytes(&it.info)).sum::<f64>();
    // The results are counted later, but an op that writes lists returns nothing.
    if spec.op.returns.is_empty() {
        work.bytes += operands.iter().filter(|it| it.written).map(|it| bytes(&it.info)).sum::<f64>();
    }
}

/// A broadcast dim counts once.
fn bytes(info: &Info) -> f64 {
    let sizes =
        info.shape().iter().zip(info.strides()).map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
    sizes.product::<i64>() as f64 * info.itemsize() as f64
}

/// Makes a run in fake mode fail if the shapes of this call on DTensors depend on values.
#[inline]
pub(super) fn check_shapes(spec: &OpSpec, operands: &Operands) {
    if spec.quirks.shaped_by_data && is_fake_mode() && needs_values(spec, operands) {
        refuse(spec);
    }
}

/// libtorch says so of indexing too, where it holds only for masks.
fn needs_values(spec: &OpSpec, operands: &Operands) -> bool {
    spec.quirks.shaped_by_data && !matches!(shapes::on_meta(spec, operands), Ok(Some(_)))
}

/// The call itself goes on, since tch would panic at an error.
fn refuse(spec: &OpSpec) {
    if let Some(meter) = Meter::current() {
        meter.usage().needs_values.get_or_insert(spec.name());
    }
}

/// False for an op that changes only metadata, or whose result is no tensor.
fn computes(OpSpec { op, quirks, .. }: &OpSpec) -> bool {
    let is_of_metadata = quirks.view || op.reshapes_in_place || quirks.reaches_storage.is_some();
    !is_of_metadata && op.returns.iter().all(|it| it.ty == Type::Tensor)
}

fn fake_results(spec: &OpSpec, operands: &Operands) -> Result<Values> {
    if needs_values(spec, operands) {
        // The crate's own kernels are right for any values, and so for zeros.
        if !on_local_tensors() {
            refuse(spec);
        }
        return with_real_kernel(spec.op, || run(spec, operands));
    }
    if let Some(fake) = spec.fake
        && let Some(results) = fake(spec.op, operands.arguments)?
    {
        return Ok(results);
    }
    let mut key = Vec::new();
    cache::write_key(&mut key, spec, operands);
    let known = FORMS.lock().get(&key);
    let forms = match known {
        Some(forms) => forms,
        None => {
            let forms = with_real_kernel(spec.op, || forms(spec, operands))?;
            FORMS.lock().insert(key.into(), forms.clone());
            forms
        }
    };
    let result = |(is_list, metas): (bool, Vec<Option<TensorMeta>>)| {
        let tensors = metas.iter().map(|it| it.as_ref().map_or(Ok(Tensor::new()), TensorMeta::make));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        Ok(if is_list { Value::tensor_list(&tensors) } else { (&tensors[0]).into() })
    };
    forms.into_iter().map(result).collect()
}

/// From the meta kernel, or else from a small probe by the op's rule, or else from the real call.
fn forms(spec: &OpSpec, operands: &Operands) -> Result<Forms> {
    let of_result = |it: &Value| {
        let tensors = it.items().iter().map(|it| it.tensor().map(|it| TensorMeta::of(&it.info())));
        (matches!(it.view(), View::List(_)), tensors.collect())
    };
    if let Ok(Some(results)) = shapes::on_meta(spec, operands) {
        return Ok(results.iter().map(of_result).collect());
    }
    let rule = if let How::Rule(rule) = &spec.how { rule(&describe(spec, operands, &[1])) } else { None };
    let Some(Shapes { outputs, details, forms }) = rule.and_then(|it| shapes::infer(spec, operands, &it).ok()?) else {
        return Ok(run(spec, operands)?.iter().map(of_result).collect());
    };
    let of_slot = |(slot, form): (usize, &Form)| {
        let own = outputs.iter().zip(&details).filter(|(it, _)| it.slot == slot);
        let metas = own.map(|(it, (geometry, _))| {
            Some(TensorMeta { geometry: geometry.clone(), dtype: it.dtype, itemsize: it.itemsize })
        });
        if let Form::Constant(constant) = form {
            of_result(constant)
        } else {
            (matches!(form, Form::List), metas.collect())
        }
    };
    Ok(forms.iter().enumerate().map(of_slot).collect())
}

fn run(spec: &OpSpec, operands: &Operands) -> Result<Values> {
    spec.op.call(operands.arguments.iter().cloned().collect())
}

/// Lets the calls of `op` in `f` reach its kernel. The ops that this kernel calls stay fake.
fn with_real_kernel<T>(op: &Op, f: impl FnOnce() -> T) -> T {
    let _mode = context::enter(RealKernel(op.index));
    f()
}
