// What libtorch knows of a device, through interfaces that need none of CUDA's headers. `ffi/devices.rs` is the other side.

#include "shim.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <torch/cuda.h>

#include <atomic>

using namespace dtensor;

#ifdef DTENSOR_CUDA
// libtorch_cuda registers itself when it is loaded, and a linker drops a library of which the program names nothing.
namespace at::cuda {
int warp_size();
}
[[gnu::used, gnu::retain]] static auto* const keeps_cuda = &at::cuda::warp_size;
#endif

// libtorch exports this, and does not ship its header with every version.
namespace at::native {
void mkldnn_matmul(const Tensor& mat1, const Tensor& mat2, const Tensor& result, float beta, float alpha);
}

namespace {

// Rust gives a GPU's index, or -1 for the CPU.
c10::Device device(int gpu) { return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu); }

std::atomic<void (*)(uint64_t)> seed_observer;

void report_seed(uint64_t seed) {
  if (auto* observer = seed_observer.load()) observer(seed);
}

}  // namespace

// libtorch finds its default generator through this function, which the program's definition replaces.
const at::Generator& at::detail::getDefaultCPUGenerator() {
  static auto* const original = shadowed<const at::Generator&()>("_ZN2at6detail22getDefaultCPUGeneratorEv");
  const auto* objects = this_thread.objects;
  return objects && objects->generator.defined() ? objects->generator : original();
}

// `tch::manual_seed` ends in the method with this symbol. Defining it by its C++ name would define the class's vtable too.
void seed_cpu_generator(at::CPUGeneratorImpl* generator, uint64_t seed) __asm__("_ZN2at16CPUGeneratorImpl16set_current_seedEm");
void seed_cpu_generator(at::CPUGeneratorImpl* generator, uint64_t seed) {
  static auto* const original = shadowed<void(at::CPUGeneratorImpl*, uint64_t)>("_ZN2at16CPUGeneratorImpl16set_current_seedEm");
  original(generator, seed);
  if (generator == at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl()) report_seed(seed);
}

// tch's `Cuda::manual_seed` and `Cuda::manual_seed_all`, which do nothing without a GPU.
void torch::cuda::manual_seed(uint64_t seed) {
  shadowed<void(uint64_t)>("_ZN5torch4cuda11manual_seedEm")(seed);
  if (is_available()) report_seed(seed);
}

void torch::cuda::manual_seed_all(uint64_t seed) {
  shadowed<void(uint64_t)>("_ZN5torch4cuda15manual_seed_allEm")(seed);
  if (is_available()) report_seed(seed);
}

extern "C" {

void dt_observe_seeds(void (*observer)(uint64_t)) noexcept { seed_observer = observer; }

void dt_use_own_generator(bool on) noexcept { thread_objects().generator = on ? at::detail::createCPUGenerator() : at::Generator(); }

bool dt_release_gpu_memory() noexcept {
  return guarded([] { c10::getDeviceAllocator(c10::kCUDA)->emptyCache(); });
}

bool dt_set_gpu(int gpu) noexcept {
  return guarded([&] {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device(gpu));
  });
}

bool dt_gpu_memory(int gpu, size_t* bytes) noexcept {
  return guarded([&] {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    *bytes = c10::getDeviceAllocator(c10::kCUDA)->getMemoryInfo(gpu).second;
  });
}

// Whether the backward passes that this thread starts may use autograd's threads. Returns the old setting.
bool dt_use_autograd_threads(bool on) noexcept {
  auto& state = c10::AutogradState::get_tls_state();
  const bool before = state.get_multithreading_enabled();
  state.set_multithreading_enabled(on);
  return before;
}

// The dtype to which this thread's autocast brings products on the device, or -1.
int dt_autocast_dtype(int gpu) noexcept {
  const auto type = device(gpu).type();
  return at::autocast::is_autocast_enabled(type) ? static_cast<int>(at::autocast::get_autocast_dtype(type)) : -1;
}

void dt_set_autocast(int gpu, bool on) noexcept { at::autocast::set_autocast_enabled(device(gpu).type(), on); }

void dt_set_autocast_dtype(int gpu, int dtype) noexcept { at::autocast::set_autocast_dtype(device(gpu).type(), static_cast<at::ScalarType>(dtype)); }
int dt_get_autocast_dtype(int gpu) noexcept { return static_cast<int>(at::autocast::get_autocast_dtype(device(gpu).type())); }

// Whether this thread's autocast keeps its casts of variables. Returns the old setting.
bool dt_cache_autocasts(bool on) noexcept {
  const bool before = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(on);
  return before;
}

bool dt_cpu_is_amd() noexcept {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool dt_onednn_product(const Tensor* a, const Tensor* b, const Tensor* out, bool add) noexcept {
  return guarded([&] { at::native::mkldnn_matmul(*a, *b, *out, add, 1); });
}

bool dt_onednn_linear(IValue* out, const Tensor* input, const Tensor* weight) noexcept {
  return guarded([&] {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
    torch::jit::Stack stack{*input, *weight, IValue(), "none", c10::List<std::optional<at::Scalar>>(), IValue()};
    op.callBoxed(stack);
    *out = stack[0];
  });
}

// Exchanges the states of a generator and of its device's default one.
bool dt_swap_generator(const IValue* value, int gpu) noexcept {
  return guarded([&] {
    auto given = value->toGenerator(), own = at::globalContext().defaultGenerator(device(gpu));
    std::lock_guard lock(own.mutex());
    const auto state = own.get_state();
    own.set_state(given.get_state());
    given.set_state(state);
  });
}

bool dt_event_record(int gpu, c10::Event** out) noexcept {
  return guarded([&] {
    auto event = std::make_unique<c10::Event>(c10::kCUDA);
    event->record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device(gpu)));
    *out = event.release();
  });
}

bool dt_event_query(const c10::Event* event, bool* passed) noexcept {
  return guarded([&] {
    const c10::DeviceGuard guard(event->device());
    *passed = event->query();
  });
}

void dt_event_drop(c10::Event* event) noexcept { delete event; }

}  // extern "C"
