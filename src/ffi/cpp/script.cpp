// Notes what a plan needs to know of a TorchScript module's parameters. `ffi/script.rs` is the other side.
//
// A function that the program defines is linked in place of a shared library's function of the same name.

#include "shim.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/serialization/import.h>

#include <mutex>

using namespace dtensor;

namespace {

using torch::jit::GraphFunction;

// The code of each loaded module, by its parameters.
std::mutex scripts_lock;
auto& scripts = *new std::unordered_map<const c10::TensorImpl*, std::weak_ptr<torch::jit::CompilationUnit>>;

// A function that has run keeps its executor, and libtorch has no method that drops it. An explicit instantiation may name the member.
void drop_executors(GraphFunction& function);
template <auto executors> struct DropExecutors {
  friend void drop_executors(GraphFunction& function) { (function.*executors).fill(std::nullopt); }
};
template struct DropExecutors<&GraphFunction::executors_>;

// Gives each parameter its paths as its name, one to a line. A tied parameter has several.
template <class Source>
torch::jit::Module load_and_name(Source& source, std::optional<c10::Device> device, bool load_debug_files) {
  torch::jit::ExtraFilesMap extra;
  auto module = torch::jit::load(source, device, extra, load_debug_files);
  const std::lock_guard lock(scripts_lock);
  std::erase_if(scripts, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [path, parameter] : module.named_parameters()) {
    if (!parameter.defined()) continue;
    torch::autograd::impl::set_name(parameter, parameter.name() + path + '\n');
    scripts[parameter.unsafeGetTensorImpl()] = module._ivalue()->compilation_unit();
  }
  return module;
}

}  // namespace

// The loads of `CModule` and `TrainableCModule` end in these two.
torch::jit::Module torch::jit::load(const std::string& path, std::optional<c10::Device> device, bool load_debug_files) {
  return load_and_name(path, device, load_debug_files);
}

torch::jit::Module torch::jit::load(std::istream& stream, std::optional<c10::Device> device, bool load_debug_files) {
  return load_and_name(stream, device, load_debug_files);
}

extern "C" {

const char* dt_name(const Tensor* tensor) noexcept { return tensor->defined() ? tensor->name().c_str() : ""; }

bool dt_interpret_script(const Tensor* parameter) noexcept {
  return guarded([&] {
    const std::lock_guard lock(scripts_lock);
    const auto found = scripts.find(parameter->unsafeGetTensorImpl());
    const auto code = found == scripts.end() ? nullptr : found->second.lock();
    if (!code) return;
    std::erase_if(scripts, [&](const auto& entry) { return entry.second.lock() == code; });
    for (auto* function : code->get_functions()) {
      auto* graph = torch::jit::tryToGraphFunction(*function);
      if (!graph) continue;
      graph->_set_initial_executor_execution_mode(torch::jit::ExecutorExecutionMode::SIMPLE);
      drop_executors(*graph);
    }
  });
}

}  // extern "C"
