// The kernels at the dispatch keys, by which libtorch calls Rust. `ffi/keys.rs` is the other side.

#include "shim.h"

#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cumsum_ops.h>
#include <ATen/ops/max_ops.h>
#include <ATen/ops/min_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

using namespace dtensor;

namespace {

using Handler = Outcome (*)(const OperatorHandle*, const void* identity, IValue* arguments, IValue* returns);
Handler low_handler, high_handler, top_handler, last_handler, fake_handler;
using ResultHandler = Outcome (*)(const OperatorHandle*, const void* identity, IValue* returns);
ResultHandler after_top_handler;

bool handled(Handler handler, const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t arguments = schema.arguments().size();
  c10::SmallVector<IValue, 4> returns(schema.returns().size());
  if (checked(handler(&op, &schema, stack->data() + stack->size() - arguments, returns.data())) == Passed) return false;
  torch::jit::drop(*stack, arguments);
  for (auto& value : returns) stack->push_back(std::move(value));
  return true;
}

void low_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const OnLocalTensors guard;
  if (!handled(low_handler, op, stack)) op.callBoxed(stack);
}

// The ops that the low handler calls are already below autograd, and so below the handlers above it.
bool is_below_autograd() { return c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality); }

void high_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (is_below_autograd() || !handled(high_handler, op, stack)) op.redispatchBoxed(keys & kBelowHigh, stack);
}

bool is_tracing() { return this_thread.is_tracing && c10::impl::tls_is_dispatch_key_included(kTop); }

// tch calls its factories below autograd, and a trace must record those too.
void top_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (is_below_autograd() && !is_tracing()) return op.redispatchBoxed(keys & kBelowTop, stack);
  if (handled(top_handler, op, stack)) return;
  op.redispatchBoxed(keys & kBelowTop, stack);
  const size_t count = op.schema().returns().size();
  IValue* returns = stack->data() + stack->size() - count;
  if (count > 0 && returns->isTensor() && returns->toTensor().key_set().has(kTop) && returns->toTensor().numel() == 1) {
    checked(after_top_handler(&op, &op.schema(), returns));
  }
}

struct Overridden {
  const OperatorHandle* op;
  bool backward_only;
};

// The kernel of an override that only supplies a backward. A call that needs no gradient skips it without being boxed.
template <class Op, class Signature = typename Op::schema>
struct BackwardOnly;

template <class Op, class Result, class... Rest>
struct BackwardOnly<Op, Result(const Tensor&, Rest...)> {
  static Result call(DispatchKeySet keys, const Tensor& self, Rest... rest) {
    if (!self.requires_grad()) return Op::redispatch(keys & kBelowHigh, self, rest...);
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    const auto boxed = c10::BoxedKernel::makeFromFunction<&high_kernel>();
    return c10::impl::BoxedKernelWrapper<Result(const Tensor&, Rest...)>::call(boxed, op, keys, self, rest...);
  }
};

// The kernel for an override, which is unboxed if the table allows that and the op is one of `Ops`.
template <class... Ops>
torch::CppFunction kernel_for(const Overridden& overridden) {
  auto kernel = torch::CppFunction::makeFromBoxedFunction<&high_kernel>();
  const auto& name = overridden.op->operator_name();
  if (overridden.backward_only) {
    ((name.name == Ops::name && name.overload_name == Ops::overload_name ? void(kernel = torch::CppFunction(TORCH_FN(BackwardOnly<Ops>::call))) : void()), ...);
  }
  return kernel;
}

void last_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!handled(last_handler, op, stack)) op.redispatchBoxed(keys & kBelowLast, stack);
}

void fake_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!handled(fake_handler, op, stack)) op.redispatchBoxed(keys & kBelowFakeMode, stack);
}

void composite_kernel(const OperatorHandle& op, torch::jit::Stack* stack) { op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack); }

// Adds a key to all of this thread's ops, or removes the key. Returns the old setting.
bool include(DispatchKey key, bool on) {
  const bool before = c10::impl::tls_is_dispatch_key_included(key);
  c10::impl::tls_set_dispatch_key_included(key, on);
  return before;
}

int64_t fewest_elements;
int64_t elements(const Tensor& tensor) { return tensor.numel(); }
int64_t elements(const at::Scalar&) { return 0; }

// Lets a product pass the last key unboxed if it is small, or is on plain tensors with elements of more than two bytes.
template <class Op, class Signature = typename Op::schema>
struct Screened;

template <class Op, class... Rest>
struct Screened<Op, Tensor(const Tensor&, Rest...)> {
  static Tensor call(DispatchKeySet keys, const Tensor& self, Rest... rest) {
    if (!self.is_cpu() || !(this_thread.on_local_tensors || self.itemsize() == 2) || (self.numel() + ... + elements(rest)) < fewest_elements) {
      return Op::redispatch(keys & kBelowLast, self, rest...);
    }
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    const auto boxed = c10::BoxedKernel::makeFromFunction<&last_kernel>();
    return c10::impl::BoxedKernelWrapper<Tensor(const Tensor&, Rest...)>::call(boxed, op, keys, self, rest...);
  }
};

template <class... Ops>
torch::CppFunction last_kernel_of(const c10::OperatorName& name) {
  auto kernel = torch::CppFunction::makeFromBoxedFunction<&last_kernel>();
  ((name.name == Ops::name && name.overload_name == Ops::overload_name ? void(kernel = torch::CppFunction(TORCH_FN(Screened<Ops>::call))) : void()), ...);
  return kernel;
}

}  // namespace

extern "C" {

bool dt_install_last(Handler handler, const OperatorHandle* const* ops, size_t count, int64_t fewest) noexcept {
  return guarded([&] {
    last_handler = handler;
    fewest_elements = fewest;
    auto* library = new torch::Library(torch::Library::IMPL, "aten", kLast, __FILE__, __LINE__);
    for (size_t i = 0; i < count; ++i) {
      const auto& name = ops[i]->operator_name();
      library->impl(c10::toString(name).c_str(), last_kernel_of<at::_ops::mm, at::_ops::addmm, at::_ops::bmm>(name));
    }
  });
}

bool dt_on_local_tensors() noexcept { return this_thread.on_local_tensors; }

bool dt_install(Handler low, Handler high, Handler top, ResultHandler after_top, const Overridden* overridden, size_t count) noexcept {
  return guarded([&] {
    TORCH_CHECK(!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kLow), "DTensors need libtorch's dispatch key ", kLow,
                ", and another library, such as Python's torch from 2.16 on, has taken it");
    low_handler = low;
    high_handler = high;
    top_handler = top;
    after_top_handler = after_top;
    const auto library = [](const char* space, DispatchKey key) {
      return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
    };
    library("_", kLow)->fallback(torch::CppFunction::makeFromBoxedFunction<&low_kernel>());
    library("_", kHigh)->fallback(torch::CppFunction::makeFallthrough());
    library("_", kTop)->fallback(torch::CppFunction::makeFromBoxedFunction<&top_kernel>());
    auto* overrides = library("aten", kHigh);
    for (size_t i = 0; i < count; ++i) {
      const auto name = c10::toString(overridden[i].op->operator_name());
      overrides->impl(name.c_str(), kernel_for<at::_ops::cumsum, at::_ops::max_dim, at::_ops::min_dim>(overridden[i]));
      // A wrapper has the meta bit, so autograd would take apart what it leaves whole for CUDA. With a meta kernel it does not.
      if (is_fused_on_cuda(*overridden[i].op)) library("aten", DispatchKey::Meta)->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&composite_kernel>());
    }
  });
}

// Whether this thread's ops reach the low key even without a wrapper among their arguments. Returns the old setting.
bool dt_intercept_all(bool on) noexcept { return include(kLow, on); }
// Whether they skip autograd's key.
bool dt_skip_autograd(bool on) noexcept {
  const bool before = is_below_autograd();
  c10::impl::tls_set_dispatch_key_excluded(DispatchKey::AutogradFunctionality, on);
  return before;
}
// Whether they reach the top key, while a forward pass is traced.
bool dt_set_tracing(bool on) noexcept {
  include(kTop, on || this_thread.observer);
  return std::exchange(this_thread.is_tracing, on);
}
bool dt_is_tracing() noexcept { return is_tracing(); }
// The same for fake mode.
bool dt_set_fake_mode(bool on) noexcept { return include(kFakeMode, on); }

// Each op gets a kernel of its own, since a fallback at this key would give way to libtorch's kernels that serve any device.
bool dt_install_fake_mode(Handler handler, const OperatorHandle* const* ops, size_t count) noexcept {
  return guarded([&] {
    fake_handler = handler;
    (new torch::Library(torch::Library::IMPL, "_", kFakeMode, __FILE__, __LINE__))->fallback(torch::CppFunction::makeFallthrough());
    auto* library = new torch::Library(torch::Library::IMPL, "aten", kFakeMode, __FILE__, __LINE__);
    for (size_t i = 0; i < count; ++i) {
      library->impl(c10::toString(ops[i]->operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunction<&fake_kernel>());
    }
  });
}

}  // extern "C"
