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

// The only place that names the keys. A wrapper has the first two, and the third if one rank holds it. Every call has the last.
//
// Between autograd and the back ends, only Fake has no fallback in libtorch_cpu. From 2.16 on libtorch_python registers one, and
// libtorch_cpu treats tensors with this key apart in `data`, `set_data`, `to_dense` and its kernels for views. It allows for
// tensors that have the key and no FakeTensorMode, as ours; tests/core/semantics.rs checks those places.
constexpr DispatchKey kLow = DispatchKey::Fake;
constexpr DispatchKey kHigh = DispatchKey::DeferredInit;
constexpr DispatchKey kTop = DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr DispatchKey kLast = DispatchKey::BackendSelect;
// Only a thread has this one, during a dry run. It comes after all of those.
constexpr DispatchKey kDry = DispatchKey::CustomRNGKeyId;
constexpr DispatchKeySet kBelowTop(DispatchKeySet::FULL_AFTER, kTop);
constexpr DispatchKeySet kBelowHigh(DispatchKeySet::FULL_AFTER, kHigh);
constexpr DispatchKeySet kBelowLast(DispatchKeySet::FULL_AFTER, kLast);
constexpr DispatchKeySet kBelowDry(DispatchKeySet::FULL_AFTER, kDry);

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

// The error that this thread caught last, and whether it said that libtorch lacks a kernel.
inline thread_local std::string message;
inline thread_local bool unimplemented;

template <class F>
bool guarded(F&& body) noexcept {
  try {
    body();
    return true;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    unimplemented = dynamic_cast<const c10::NotImplementedError*>(&error);
  } catch (const std::exception& error) {
    message = error.what();
    unimplemented = false;
  }
  return false;
}

// A runtime_error carries no C++ stack, so users read Rust's message alone.
inline Outcome checked(Outcome outcome) {
  if (outcome == Failed) throw std::runtime_error(message);
  return outcome;
}

// Whether the low handler is running on this thread, so that its plain tensors are the parts of DTensors.
inline thread_local bool on_local_tensors;

// What a handler calls on local tensors must meet neither autograd, autocast, nor a scope that forces the low key.
class OnLocalTensors {
 public:
  OnLocalTensors() {
    constexpr auto above = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    auto local = c10::impl::tls_local_dispatch_key_set();
    if (!local.included_.has(kLow) && local.excluded_.isSupersetOf(above)) return;
    local.included_ = local.included_.remove(kLow);
    local.excluded_ = local.excluded_ | above;
    guard_.emplace(local);
  }
  ~OnLocalTensors() { on_local_tensors = outer_; }

 private:
  const bool outer_ = std::exchange(on_local_tensors, true);
  std::optional<c10::impl::ForceDispatchKeyGuard> guard_;
};

}  // namespace dtensor
