// Ops that are one kernel on CUDA, and that libtorch takes apart on the CPU.
#pragma once

#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "device.h"

namespace emulator::fused {

using Optional = std::optional<Tensor>;

inline Tensor wide(const Tensor& tensor) { return host(tensor).to(at::toOpMathType(tensor.scalar_type())); }

inline Tensor times(const Tensor& tensor, const Optional& weight) { return weight && weight->defined() ? tensor * wide(*weight) : tensor; }

inline std::vector<int64_t> last_dims(size_t count) {
  std::vector<int64_t> dims(count);
  std::iota(dims.begin(), dims.end(), -int64_t(count));
  return dims;
}

inline Tensor like(const Tensor& operand, const Tensor& values) { return seen_on(operand.device(), values.to(operand.scalar_type()).contiguous()); }

inline std::tuple<Tensor, Tensor> rms_norm(const Tensor& x, at::IntArrayRef shape, const Optional& weight, std::optional<double> eps) {
  Launch launch("rms_norm", x);
  const double least = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  const auto inverse = (wide(x).square().mean(last_dims(shape.size()), true) + eps.value_or(least)).rsqrt();
  return {like(x, times(wide(x) * inverse, weight)), seen_on(x.device(), inverse.contiguous())};
}

inline std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& x, at::IntArrayRef shape, const Tensor& inverse,
                                                    const Optional& weight, std::array<bool, 2> wanted) {
  Launch launch("rms_norm_backward", grad);
  const auto normal = wide(x) * host(inverse), upstream = times(wide(grad), weight);
  const auto of_input = (upstream - normal * (upstream * normal).mean(last_dims(shape.size()), true)) * host(inverse);
  return {wanted[0] ? like(x, of_input) : Tensor(), wanted[1] ? like(*weight, (wide(grad) * normal).sum_to_size(shape)) : Tensor()};
}

// `ends` cuts the rows of `a` if `b` is a stack, and else the dim that the product sums over.
inline Tensor grouped_mm(const Tensor& a, const Tensor& b, const Optional& ends, const Optional&, std::optional<at::ScalarType>) {
  Launch launch("grouped_mm", a);
  TORCH_CHECK(a.dim() == 2 && ends && ends->is_cuda() && ends->scalar_type() == at::kInt, "grouped_mm: the offsets must be i32 on the GPU");
  for (const Tensor& operand : {a, b}) {
    const auto [unit, leading] = std::minmax({operand.stride(-1), operand.stride(-2)});
    TORCH_CHECK(operand.scalar_type() == at::kBFloat16 && unit == 1 && leading % 8 == 0, "grouped_mm: it takes bf16 in rows of 16-byte words");
  }
  std::vector<Tensor> products;
  for (int64_t group = 0, start = 0; group < ends->numel(); group++) {
    const auto end = host(*ends)[group].item<int64_t>();
    products.push_back(b.dim() == 3 ? wide(a).slice(0, start, end).mm(wide(b)[group]) : wide(a).slice(1, start, end).mm(wide(b).slice(0, start, end)));
    start = end;
  }
  return like(a, b.dim() == 3 ? at::cat(products) : at::stack(products));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_fused_rms_norm", rms_norm);
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
  library.impl("_grouped_mm", grouped_mm);
}

}  // namespace emulator::fused
