//! Devices: their memory, their events, and the settings that libtorch keeps for them per thread.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use parking_lot::Mutex;
use tch::{Device, Kind, Tensor};

use super::errors::check;
use super::op::Op;
use super::sys::{TensorPtr, Value};
use crate::Result;
use crate::context::{self, Mode};

unsafe extern "C" {
    safe fn dt_set_gpu(gpu: c_int) -> bool;
    safe fn dt_gpu_memory(gpu: c_int, bytes: &mut usize) -> bool;
    safe fn dt_release_gpu_memory() -> bool;
    safe fn dt_observe_seeds(observer: extern "C" fn(u64));
    safe fn dt_use_own_generator(on: bool);
    safe fn dt_use_autograd_threads(on: bool) -> bool;
    safe fn dt_autocast_dtype(gpu: c_int) -> c_int;
    safe fn dt_set_autocast(gpu: c_int, on: bool);
    safe fn dt_get_autocast_dtype(gpu: c_int) -> c_int;
    safe fn dt_set_autocast_dtype(gpu: c_int, dtype: c_int);
    safe fn dt_cache_autocasts(on: bool) -> bool;
    safe fn dt_cpu_is_amd() -> bool;
    fn dt_onednn_product(a: TensorPtr, b: TensorPtr, out: TensorPtr, add: bool) -> bool;
    fn dt_onednn_linear(out: &mut Value, input: TensorPtr, weight: TensorPtr) -> bool;
    safe fn dt_swap_generator(generator: &Value, gpu: c_int) -> bool;
    safe fn dt_event_record(gpu: c_int, out: &mut *mut c_void) -> bool;
    fn dt_event_query(event: *const c_void, passed: &mut bool) -> bool;
    fn dt_event_drop(event: *mut c_void);
}

/// What a GPU is taken to have if its allocator does not say.
const USUAL_MEMORY: usize = 16 << 30;
/// libtorch's numbers for the two dtypes.
const HALF: c_int = 5;
const BFLOAT16: c_int = 15;

/// A GPU's index, or -1 for the CPU.
fn number(device: Device) -> c_int {
    if let Device::Cuda(index) = device { index as c_int } else { -1 }
}

/// All the memory of a GPU, in bytes.
pub(crate) fn gpu_memory(gpu: Device) -> usize {
    let mut bytes = 0;
    if dt_gpu_memory(number(gpu), &mut bytes) { bytes } else { USUAL_MEMORY }
}

/// Gives back what libtorch has cached of a GPU's memory, as far as it can.
pub(crate) fn release_gpu_memory(device: Device) {
    if device.is_cuda() {
        dt_release_gpu_memory();
    }
}

/// Has each thread that seeds one of libtorch's default generators call `observer`, which must not use that generator.
pub(crate) fn observe_seeds(observer: extern "C" fn(u64)) {
    dt_observe_seeds(observer);
}

/// Runs `f` with a CPU generator that no other thread seeds or draws from, in place of libtorch's default one.
pub(crate) fn with_own_generator<T>(f: impl FnOnce() -> T) -> T {
    dt_use_own_generator(true);
    let _restore = scopeguard::guard((), |()| dt_use_own_generator(false));
    f()
}

/// Runs `f` with `device` as this thread's, and with its backward passes on this thread too.
///
/// Autograd would give them to its one thread for that GPU. That thread knows nothing of this one's scopes, and ranks that
/// share it would wait for each other for ever.
pub(crate) fn working_on<T>(device: Device, f: impl FnOnce() -> T) -> Result<T> {
    check(!device.is_cuda() || dt_set_gpu(number(device)))?;
    let before = dt_use_autograd_threads(false);
    let _restore = scopeguard::guard((), |()| _ = dt_use_autograd_threads(before));
    Ok(f())
}

/// The dtype to which this thread's autocast brings the operands of a product on `device`, if it is on.
pub(crate) fn autocast_kind(device: Device) -> Option<Kind> {
    match dt_autocast_dtype(number(device)) {
        HALF => Some(Kind::Half),
        BFLOAT16 => Some(Kind::BFloat16),
        _ => None,
    }
}

/// Runs `f` with this thread's autocast set to `kind` on the CPU and on GPUs, or off for any dtype but bf16 and f16.
///
/// libtorch's cache of cast variables is off meanwhile: it would not notice an optimizer's step.
pub(crate) fn with_autocast<T>(kind: Kind, f: impl FnOnce() -> T) -> T {
    let exchange = |gpu: c_int, on: bool, dtype: c_int| {
        let before = (gpu, dt_autocast_dtype(gpu) >= 0, dt_get_autocast_dtype(gpu));
        dt_set_autocast(gpu, on);
        dt_set_autocast_dtype(gpu, dtype);
        before
    };
    let (on, dtype) = (is_narrow(kind), if kind == Kind::Half { HALF } else { BFLOAT16 });
    let before = [Device::Cpu, Device::Cuda(0)].map(|device| exchange(number(device), on, dtype));
    let (cached, _mode) = (dt_cache_autocasts(false), context::enter(Autocast(on.then_some(kind))));
    let _restore = scopeguard::guard((), |()| {
        for (gpu, on, dtype) in before {
            exchange(gpu, on, dtype);
        }
        dt_cache_autocasts(cached);
    });
    f()
}

/// The narrow dtype, or `None` where autocast has been turned off.
struct Autocast(Option<Kind>);

impl Mode for Autocast {}

/// The narrow dtype of the innermost [`with_autocast`]. Unlike [`autocast_kind`], it also shows inside a handler.
pub(crate) fn autocast_scope() -> Option<Kind> {
    context::current::<Autocast>()?.0
}

/// Whether it is one of the two dtypes to which autocast narrows.
pub(crate) fn is_narrow(kind: Kind) -> bool {
    matches!(kind, Kind::BFloat16 | Kind::Half)
}

pub(crate) fn cpu_is_amd() -> bool {
    dt_cpu_is_amd()
}

/// Writes or adds the product of two matrices, or batches of them, to a contiguous `out`. All are plain, on the CPU and in
/// one dtype. It needs AVX-512.
pub(crate) fn onednn_product(a: &Tensor, b: &Tensor, out: &Tensor, add: bool) -> Result<()> {
    // SAFETY: live tensors. oneDNN checks that their shapes fit.
    check(unsafe { dt_onednn_product(a.as_ptr(), b.as_ptr(), out.as_ptr(), add) })
}

/// `input` times the transpose of `weight`, by oneDNN on any CPU. It copies an `input` that is not contiguous.
pub(crate) fn onednn_linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let mut out = Value::none();
    // SAFETY: live tensors.
    check(unsafe { dt_onednn_linear(&mut out, input.as_ptr(), weight.as_ptr()) })?;
    Ok(out.to_tensor().unwrap_or_default())
}

/// `tensor` as autocast would give it to a product. It leaves f64 alone, and all that is no float.
pub(crate) fn autocast_operand(tensor: &Tensor) -> Result<Tensor> {
    match autocast_kind(tensor.device()) {
        Some(kind) if tensor.f_is_floating_point()? && tensor.f_kind()? != Kind::Double => Ok(tensor.f_to_kind(kind)?),
        _ => Ok(tensor.shallow_clone()),
    }
}

/// Runs `f`, which chooses its dtypes itself, with autocast off on `device`.
pub(crate) fn without_autocast<T>(device: Device, f: impl FnOnce() -> T) -> T {
    let before = autocast_kind(device).is_some();
    dt_set_autocast(number(device), false);
    let _restore = scopeguard::guard((), |()| dt_set_autocast(number(device), before));
    f()
}

/// Runs `f`, whose kernels take no generator, with the default one of the device of `like` started from `seed`. Afterwards
/// that is as it was. The ranks of one process share it, so they take turns, and `f` must not communicate.
pub(crate) fn seeded<T>(like: &Tensor, seed: u64, f: impl FnOnce() -> Result<T>) -> Result<T> {
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, generator, device) = (TURN.lock(), Value::generator(like, seed)?, number(like.device()));
    check(dt_swap_generator(&generator, device))?;
    let _restore = scopeguard::guard((), |()| _ = dt_swap_generator(&generator, device));
    f()
}

/// A tensor of the CPU on `device`. Unlike `to_device`, this does not wait for the work that a GPU has been given.
pub(crate) fn upload(tensor: &Tensor, device: Device) -> Result<Tensor> {
    if !device.is_cuda() || tensor.device() != Device::Cpu {
        return Ok(tensor.f_to_device(device)?);
    }
    // libtorch keeps pinned memory until the copy is done.
    let pinned = Op::call_named("_pin_memory", [tensor.into(), Value::none()])?[0].to_tensor().unwrap_or_default();
    Ok(pinned.f_to_device_(device, tensor.f_kind()?, true, false)?)
}

/// The mode of a thread that is in [`download`].
struct Downloading;

impl Mode for Downloading {}

pub(crate) fn is_downloading() -> bool {
    context::current::<Downloading>().is_some()
}

/// Starts to copy a GPU's tensor to the host, with each broadcast dim once. The copy may be read once the event has passed.
pub(crate) fn download(tensor: &Tensor) -> Result<(Tensor, Event)> {
    let (shape, strides) = (tensor.size(), tensor.stride());
    let once =
        Vec::from_iter(shape.iter().zip(&strides).map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }));
    let _mode = context::enter(Downloading);
    super::eagerly(|| {
        // tch's own call would need a name for the dtype. libtorch gives a copy that does not block pinned memory.
        let (source, none) = (tensor.f_as_strided(once, &strides, None)?, Value::none);
        let arguments = [source.into(), none(), none(), Value::cpu_device(), none(), true.into(), none()];
        let copy = Op::call_named("_to_copy", arguments)?[0].to_tensor().unwrap_or_default();
        Ok((copy.f_expand(&shape, false)?, Event::now(tensor.device())?))
    })
}

/// A point in the work that a GPU has been given.
pub(crate) struct Event(*mut c_void);

// SAFETY: any thread may query or destroy an event.
unsafe impl Send for Event {}

impl Event {
    /// The end of this thread's work so far.
    pub(crate) fn now(gpu: Device) -> Result<Self> {
        let mut event = null_mut();
        check(dt_event_record(number(gpu), &mut event)).map(|()| Self(event))
    }

    /// Does not wait.
    pub(crate) fn has_passed(&self) -> Result<bool> {
        let mut passed = false;
        // SAFETY: the event lives until this is dropped.
        check(unsafe { dt_event_query(self.0, &mut passed) }).map(|()| passed)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        unsafe { dt_event_drop(self.0) }
    }
}
