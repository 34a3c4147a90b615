// Tells Rust of the calls that change or read autograd's state and are no ops. `ffi/observer.rs` is the other side.
//
// A function that the program defines is linked in place of a shared library's function of the same name.

#include "shim.h"

#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/version.h>

using namespace dtensor;
using torch::autograd::edge_list;
using torch::autograd::variable_list;

namespace {

void announce(AutogradEvent event, const c10::TensorImpl* impl = nullptr) {
  if (!this_thread.observer || this_thread.on_local_tensors) [[likely]] return;
  const Tensor tensor = impl ? Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(const_cast<c10::TensorImpl*>(impl))) : Tensor();
  checked(this_thread.observer(event, &tensor));
}

}  // namespace

const Tensor& c10::TensorImpl::grad() const {
  static auto* const original = shadowed<const Tensor&(const TensorImpl*)>("_ZNK3c1010TensorImpl4gradEv");
  announce(AutogradEvent::Gradient);
  return original(this);
}

Tensor& c10::TensorImpl::mutable_grad() {
  static auto* const original = shadowed<Tensor&(TensorImpl*)>("_ZN3c1010TensorImpl12mutable_gradEv");
  announce(AutogradEvent::Gradient);
  return original(this);
}

void c10::TensorImpl::set_requires_grad(bool wanted) {
  static auto* const original = shadowed<void(TensorImpl*, bool)>("_ZN3c1010TensorImpl17set_requires_gradEb");
  // A plain tensor without autograd's metadata has never been a leaf of a graph.
  if ((autograd_meta() || payload_of(*this)) && wanted != requires_grad()) announce(AutogradEvent::RequiresGrad, this);
  original(this, wanted);
}

void at::TensorBase::set_data(const TensorBase& data) const {
  static auto* const original = shadowed<void(const TensorBase*, const TensorBase&)>("_ZNK2at10TensorBase8set_dataERKS0_");
  if (defined()) announce(AutogradEvent::SetData, unsafeGetTensorImpl());
  original(this, data);
}

torch::autograd::Edge torch::autograd::impl::gradient_edge(const Tensor& tensor) {
  static auto* const original = shadowed<Edge(const Tensor&)>("_ZN5torch8autograd4impl13gradient_edgeERKN2at6TensorE");
  if (payload_of(*tensor.unsafeGetTensorImpl())) announce(AutogradEvent::Edge, tensor.unsafeGetTensorImpl());
  return original(tensor);
}

#define DTENSOR_EXECUTE "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
#if TORCH_VERSION_MINOR >= 16
variable_list torch::autograd::Engine::execute(const edge_list& roots, const variable_list& grads, bool keep, bool create, bool accumulate, const edge_list& outputs, bool explicit_only) {
  static auto* const original = shadowed<variable_list(Engine*, const edge_list&, const variable_list&, bool, bool, bool, const edge_list&, bool)>(DTENSOR_EXECUTE "b");
  announce(AutogradEvent::Backward);
  return original(this, roots, grads, keep, create, accumulate, outputs, explicit_only);
}
#else
variable_list torch::autograd::Engine::execute(const edge_list& roots, const variable_list& grads, bool keep, bool create, bool accumulate, const edge_list& outputs) {
  static auto* const original = shadowed<variable_list(Engine*, const edge_list&, const variable_list&, bool, bool, bool, const edge_list&)>(DTENSOR_EXECUTE);
  announce(AutogradEvent::Backward);
  return original(this, roots, grads, keep, create, accumulate, outputs);
}
#endif

extern "C" {

// Sets this thread's observer, or clears it with null. Returns the old one.
Observer dt_observe(Observer observer) noexcept {
  c10::impl::tls_set_dispatch_key_included(kTop, observer || this_thread.is_tracing);
  return std::exchange(this_thread.observer, observer);
}

bool dt_is_observed() noexcept { return this_thread.observer; }

at::ThreadLocalState* dt_settings_new() noexcept { return new at::ThreadLocalState; }
void dt_settings_drop(at::ThreadLocalState* settings) noexcept { delete settings; }

// Calls `run` under these settings, with no observer and outside any handler.
bool dt_with_settings(const at::ThreadLocalState* settings, void* state, Outcome (*run)(void*)) noexcept {
  return guarded([&] {
    const at::ThreadLocalStateGuard guard(*settings);
    const auto restore = c10::make_scope_exit([observer = std::exchange(this_thread.observer, nullptr), is_local = std::exchange(this_thread.on_local_tensors, false)] {
      this_thread.observer = observer;
      this_thread.on_local_tensors = is_local;
    });
    checked(run(state));
  });
}

}  // extern "C"
