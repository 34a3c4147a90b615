// Gives the GPU every kernel that the CPU has, with CUDA's checks of the operands' devices.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace emulator::kernels {

using c10::IValue;
using Names = std::set<std::string>;

template <class F>
IValue each_tensor(const IValue& value, F&& f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, each_tensor(list.get(i), f));
  return list;
}

// Whether the host needs the operand's values, for the op's result or for its shape.
inline bool reads(const std::string& op, const std::string& parameter, const Tensor& operand) {
  static const Names always = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "repeat_interleave"};
  return always.count(op) || (parameter == "indices" && operand.scalar_type() == at::kBool) ||
         (parameter == "value" && op.starts_with("masked_fill"));
}

// How often a kernel passes over an operand: once to read it or to write it, and twice for both.
inline int passes(const std::string& op, const c10::Argument& parameter) {
  static const Names sparse = {"gather", "scatter_", "scatter_add_", "index_select"}, overwrite = {"copy_", "fill_", "zero_"};
  if (parameter.name() == "self" && sparse.count(op)) return 0;
  return parameter.alias_info() && parameter.alias_info()->isWrite() && !parameter.is_out() && !overwrite.count(op) ? 2 : 1;
}

inline void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(6);
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;
  auto arguments = stack->end() - schema.arguments().size();
  // A copy between the host and a GPU waits for all that the GPU has been given, unless it is told not to.
  const bool copies = name == "copy_";
  bool waits = false, crosses = false;
  int64_t bytes = 0;
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const auto& parameter = schema.arguments()[i].name();
    if (arguments[i].isDevice() && arguments[i].toDevice().is_cuda()) {
      device = gpu(arguments[i].toDevice());
      arguments[i] = Device(c10::kCPU);
    }
    if (parameter == "generator" && arguments[i].isNone()) arguments[i] = generator();
    arguments[i] = each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) {
        bool written = schema.arguments()[i].alias_info() && schema.arguments()[i].alias_info()->isWrite();
        bool index = parameter == "indices" && name.find("index") != std::string::npos;
        bool number = tensor.dim() == 0 && !written && !copies;
        TORCH_CHECK(copies || index || number, name, ": `", parameter, "` is on the CPU, and others on a GPU");
        if (!written && !number) note("upload ", tensor.nbytes());
        if (written) note("download ", tensor.nbytes());
        crosses |= !number;
        return tensor;
      }
      TORCH_CHECK(copies || !device || device == tensor.device(), name, ": operands are on different GPUs");
      device = device.value_or(tensor.device());
      waits |= reads(name, parameter, tensor);
      bytes += passes(name, schema.arguments()[i]) * bytes_of(tensor);
      for (auto& [original, alias] : aliases)
        if (original.is_same(tensor)) return alias;
      return aliases.emplace_back(tensor, host(tensor)).second;
    });
  }
  if (waits || (crosses && !(copies && arguments[2].toBool()))) wait_for_device(name);
  {
    Launch launch(name, aliases.empty() ? Tensor() : aliases[0].first);
    op.callBoxed(stack);
  }
  for (auto& [original, alias] : aliases) {
    if (alias.storage().data() != original.storage().data())  // An `out=` tensor has grown.
      original.unsafeGetTensorImpl()->set_storage_keep_dtype(seen_on(original.device(), alias).storage());
    if (alias.sizes() != original.sizes() || alias.strides() != original.strides())
      original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++) {
    *result = each_tensor(*result, [&](const Tensor& tensor) {
      for (auto& [original, alias] : aliases)
        if (alias.is_same(tensor)) return original;
      if (copies) return tensor;
      bytes += bytes_of(tensor);
      return seen_on(gpu(device), tensor);
    });
  }
  note("bytes ", bytes);
}

// For kernels that touch only sizes and strides, or that allocate through the tensor's own allocator.
inline void as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.callBoxedForDispatchKey(DispatchKey::CPU, *stack); }

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>, std::optional<Device> device,
                    std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(gpu(device));
  return at::detail::empty_generic(size, &memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(gpu(device));
  return at::detail::empty_strided_generic(size, strides, &memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline Tensor masked_scale(const Tensor& x, const Tensor& mask, double scale) { return x * mask * scale; }

// Unlike the CPU's, these two take f16 and give f32.
template <Tensor (*op)(const Tensor&, int64_t, bool)>
Tensor softmax(const Tensor& x, int64_t dim, bool half_to_float) {
  Launch launch("softmax", x);
  note("bytes ", bytes_of(x) * (half_to_float ? 3 : 2));
  return seen_on(x.device(), op(half_to_float ? host(x).to(at::kFloat) : host(x), dim, false));
}

template <Tensor (*op)(const Tensor&, const Tensor&, int64_t, at::ScalarType)>
Tensor softmax_backward(const Tensor& grad, const Tensor& output, int64_t dim, at::ScalarType input) {
  Launch launch("softmax_backward", grad);
  return seen_on(grad.device(), op(host(grad), host(output), dim, grad.scalar_type()).to(input));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  static const Names metadata = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "set_", "is_set_to"};
  // These have no kernel of the CPU's own. They would go on to ops that only CUDA has, or to one kernel per tensor.
  static const Names composed = {"copy_", "conj_physical_", "convolution", "convolution_backward",
                                 "split_with_sizes_copy.out", "_foreach_norm.Scalar", "_foreach_mul_.Tensor"};
  Names done;
  const auto own = [&](const char* name, auto kernel) { library.impl(name, kernel), done.insert(name); };
  own("empty.memory_format", empty);
  own("empty_strided", empty_strided);
  own("_masked_scale", masked_scale);
  own("_softmax", softmax<at::_softmax>);
  own("_log_softmax", softmax<at::_log_softmax>);
  own("_softmax_backward_data", softmax_backward<at::_softmax_backward_data>);
  own("_log_softmax_backward_data", softmax_backward<at::_log_softmax_backward_data>);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    auto base = name.name.substr(6), full = name.overload_name.empty() ? base : base + "." + name.overload_name;
    auto op = c10::Dispatcher::singleton().findOp(name);
    if (done.count(full) || !(composed.count(full) || op->hasKernelForDispatchKey(DispatchKey::CPU))) continue;
    library.impl(full.c_str(), metadata.count(base) ? torch::CppFunction::makeFromBoxedFunction<as_it_is>()
                                                    : torch::CppFunction::makeFromBoxedFunction<on_the_cpu>());
  }
}

}  // namespace emulator::kernels
