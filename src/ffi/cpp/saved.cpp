// Lets Rust hold what autograd saves for backward. `ffi/saved.rs` is the other side.

#include "shim.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

using namespace dtensor;
using torch::autograd::Engine;
using torch::autograd::variable_list;

namespace {

struct Saver {
  // Done if this thread's tensors are to be packed, and otherwise Passed.
  Outcome (*is_active)();
  Outcome (*pack)(const Tensor* tensor, void** state);
  Outcome (*unpack)(const void* state, IValue* out);
  void (*drop)(void* state);
};
Saver saver;

struct Saved final : torch::autograd::SavedVariableHooks {
  ~Saved() override {
    if (state) saver.drop(state);
  }
  void call_pack_hook(const Tensor& tensor) override { checked(saver.pack(&tensor, &state)); }
  Tensor call_unpack_hook() override {
    const OnLocalTensors guard;
    IValue out;
    checked(saver.unpack(state, &out));
    return std::move(out).toTensor();
  }
  void* state = nullptr;
};

// Only the first engine of a process to run a backward pass gets threads for the GPUs, so libtorch's own runs them all. The
// parameters of `execute` differ between versions of libtorch, and are taken from its declaration.
template <class Execute>
struct DelegatingEngine;

template <class... Parameters>
struct DelegatingEngine<variable_list (Engine::*)(Parameters...)> : Engine {
  variable_list execute(Parameters... arguments) override { return get_base_engine().execute(arguments...); }
};

// Autograd asks its engine for the hooks of each tensor that it saves. That is how Python supplies them too.
struct SavingEngine final : DelegatingEngine<decltype(&Engine::execute)> {
  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return checked(saver.is_active()) == Done ? std::make_unique<Saved>() : nullptr;
  }
};

}  // namespace

extern "C" bool dt_install_saver(const Saver* given) noexcept {
  return guarded([&] {
    TORCH_CHECK(&Engine::get_default_engine() == &Engine::get_base_engine(),
                "recomputation needs libtorch's own autograd engine, and another library, such as Python's torch, has replaced it");
    saver = *given;
    static auto* engine = new SavingEngine;
    torch::autograd::set_default_engine_stub([]() -> Engine& { return *engine; });
  });
}
