// What the files of the shim share.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

namespace dtensor {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;

// The only place that names the keys. A wrapper has kLow and kHigh, and kTop if it has an owner. Every call has kLast.
//
// Between autograd and the back ends, only Fake has no fallback in libtorch_cpu. From 2.16 on libtorch_python registers one, and
// libtorch_cpu treats tensors with this key apart in `data`, `set_data`, `to_dense` and its kernels for views. It allows for
// tensors that have the key and no FakeTensorMode, as ours; tests/core/semantics.rs checks those places.
constexpr DispatchKey kLow = DispatchKey::Fake;
constexpr DispatchKey kHigh = DispatchKey::DeferredInit;
constexpr DispatchKey kTop = DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr DispatchKey kLast = DispatchKey::BackendSelect;
// No tensor has this key; a thread has it while in fake mode. It comes after the four above.
constexpr DispatchKey kFakeMode = DispatchKey::CustomRNGKeyId;
constexpr DispatchKeySet kBelowTop(DispatchKeySet::FULL_AFTER, kTop);
constexpr DispatchKeySet kBelowHigh(DispatchKeySet::FULL_AFTER, kHigh);
constexpr DispatchKeySet kBelowLast(DispatchKeySet::FULL_AFTER, kLast);
constexpr DispatchKeySet kBelowFakeMode(DispatchKeySet::FULL_AFTER, kFakeMode);

// A Rust value and the function that drops it.
struct Payload {
  alignas(16) unsigned char bytes[80];
  void (*drop)(void*);
};

struct Meta final : c10::BackendMeta {
  ~Meta() override { clear(); }
  void clear() {
    if (auto drop = std::exchange(payload.drop, nullptr)) drop(payload.bytes);
  }
  Payload payload{};
};

// Null for a tensor that is no wrapper.
inline const void* payload_of(const c10::TensorImpl& impl) {
  return impl.key_set().has(kHigh) ? static_cast<const Meta*>(const_cast<c10::TensorImpl&>(impl).get_backend_meta())->payload.bytes : nullptr;
}

// Whether libtorch defines the op by other ops, except on CUDA, which has one kernel for it.
inline bool is_fused_on_cuda(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) && op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU);
}

// False for an undefined tensor too.
inline bool is_strided(const c10::TensorImpl& impl) {
  return impl.key_set().has_all(DispatchKeySet(DispatchKey::Dense)) && !impl.is_nested() && !impl.is_mkldnn();
}

inline int16_t device_number(c10::Device device) {
  return static_cast<int16_t>(static_cast<int>(device.type()) << 8 | static_cast<uint8_t>(device.index()));
}

// The value of a tensor that libtorch made of a number; NaN for a complex one.
inline double number(const Tensor& tensor) {
  switch (tensor.is_cpu() ? tensor.scalar_type() : at::ScalarType::Undefined) {
    case at::kDouble: return *static_cast<const double*>(tensor.const_data_ptr());
    case at::kLong: return static_cast<double>(*static_cast<const int64_t*>(tensor.const_data_ptr()));
    default: return NAN;
  }
}

// A shared library's function that the shim has replaced with one of the same name.
template <class Function>
Function* shadowed(const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol));
}

enum Outcome : int32_t { Done, Passed, Failed };

enum class AutogradEvent : int32_t { Gradient, Backward, RequiresGrad, SetData, Edge };
using Observer = Outcome (*)(AutogradEvent, const Tensor*);

// The parts of a thread's state that have destructors.
struct ThreadObjects {
  // The message of the error that this thread caught last.
  std::string message;
  // An empty stack for the next boxed call, which saves an allocation.
  torch::jit::Stack spare_stack;
  // If defined, this thread draws from it in place of libtorch's default CPU generator.
  at::Generator generator;
};

// Small blocks have 64, 128, 256 or more bytes, up to 64 KiB. Few sizes also let a tensor that grows, such as a key/value cache, reuse
// its blocks. With a new size each time, malloc's heap would grow for ever.
constexpr size_t kSmallestBlock = 64, kSmallSizes = 11;

// Each block holds the address of the next.
struct SpareBlocks {
  void* first;
  size_t count;
};

// All that the shim keeps per thread. It has no destructor, so an access needs no check for initialisation, and stays valid
// while other thread-locals are destroyed: those may still drop tensors and call ops.
struct ThreadState {
  // True while the low handler runs, so that this thread's plain tensors are the local tensors of DTensors.
  bool on_local_tensors = false;
  // True if the last error said that libtorch lacks a kernel.
  bool unimplemented = false;
  bool is_exiting = false;
  // Either of these two gives all of this thread's ops the top key.
  bool is_tracing = false;
  Observer observer = nullptr;
  // A linked list of dropped wrappers that await reuse, and how many more it takes.
  c10::TensorImpl* spare_wrappers = nullptr;
  size_t room_for_spares = 0;
  // Freed small blocks of local tensors, as a list for each size.
  SpareBlocks spare_blocks[kSmallSizes] = {};
  // Null until `thread_objects` is first called.
  ThreadObjects* objects = nullptr;
};
inline constinit thread_local ThreadState this_thread;

// Creates this thread's objects and gives it room for spare wrappers. Both are freed when the thread exits.
[[gnu::noinline]] void set_up_thread();
void destroy_spare_wrappers();
void free_spare_blocks();

inline ThreadObjects& thread_objects() {
  if (!this_thread.objects) [[unlikely]] set_up_thread();
  return *this_thread.objects;
}

// Makes the exception that is being handled this thread's last error.
[[gnu::noinline]] void record_exception() noexcept;

// Returns false if `body` throws, and leaves the message for `dt_message`.
//
// No exception may reach Rust, so every function that Rust calls is `noexcept`; a test in `ffi/errors.rs` checks the exported
// ones. Whatever can throw runs in here. Only a failed allocation of a few bytes aborts, as it does in Rust.
template <class F>
bool guarded(F&& body) noexcept {
  try {
    body();
    return true;
  } catch (...) {
    record_exception();
    return false;
  }
}

// Throws if a Rust callback has failed. A runtime_error carries no C++ stack, so users read Rust's message alone.
inline Outcome checked(Outcome outcome) {
  if (outcome == Failed) [[unlikely]] throw std::runtime_error(thread_objects().message);
  return outcome;
}

// While this guard lives, ops bypass autograd, autocast and any scope that forces the low or the top key, as a handler's ops on local
// tensors must.
class OnLocalTensors {
 public:
  OnLocalTensors() {
    constexpr auto above = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    constexpr DispatchKeySet forced({kLow, kTop});
    auto local = c10::impl::tls_local_dispatch_key_set();
    if (!local.included_.has_any(forced) && local.excluded_.isSupersetOf(above)) return;
    local.included_ = local.included_ - forced;
    local.excluded_ = local.excluded_ | above;
    guard_.emplace(local);
  }
  ~OnLocalTensors() { this_thread.on_local_tensors = outer_; }

 private:
  const bool outer_ = std::exchange(this_thread.on_local_tensors, true);
  std::optional<c10::impl::ForceDispatchKeyGuard> guard_;
};

}  // namespace dtensor
