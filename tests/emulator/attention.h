// CUDA's three attention kernels, in the forms that libtorch's source gives their operands and results.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "device.h"

namespace emulator::attention {

using Mask = std::optional<Tensor>;
using Scale = std::optional<double>;
using Nine = std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>;

// Results lie in memory as [batch, seq, heads, ..].
inline Tensor heads_inside(const Tensor& tensor) { return tensor.transpose(1, 2).contiguous().transpose(1, 2); }

inline Tensor wide(const Tensor& tensor) { return host(tensor).to(at::kFloat); }

// One call's operands, in f32 and with a key and a value for each head of the query.
struct Call {
  Call(std::string_view op, const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask, double dropout, bool causal, Scale scale)
      : launch(op, query), like(query), groups(key.size(1)), dropout(dropout), scale(scale.value_or(1 / std::sqrt(query.size(3)))) {
    for (const Tensor& operand : {query, key, value}) {
      TORCH_CHECK(operand.numel() > 0 && operand.stride(3) == 1, op, ": an operand is empty, or its rows have gaps");
      TORCH_CHECK(operand.device() == query.device() && operand.dtype() == query.dtype(), op, ": the operands' devices or dtypes differ");
    }
    const auto repeated = [&](const Tensor& it) { return wide(it).repeat_interleave(query.size(1) / groups, 1); };
    q = wide(query), k = repeated(key), v = repeated(value);
    scores = q.matmul(k.mT()) * this->scale;
    if (mask && mask->defined()) scores = scores + wide(*mask);
    if (causal) scores = scores.masked_fill(at::ones({q.size(2), k.size(2)}, at::kBool).triu(1), -INFINITY);
  }

  // As in the real kernels, the mask follows from the seed and the position in this call.
  Tensor kept(int64_t seed) const {
    if (dropout == 0) return at::ones({});
    return at::rand(scores.sizes(), at::detail::createCPUGenerator(seed)).ge(dropout) / (1 - dropout);
  }

  Tensor result(const Tensor& values) const { return seen_on(like.device(), heads_inside(values.to(like.scalar_type()))); }
  Tensor weights(const Tensor& logsumexp) const { return (scores - logsumexp.unsqueeze(3)).exp().nan_to_num(0); }

  // The output and the logsumexp. With dropout it writes its seed into `state`, and else leaves that unset.
  std::tuple<Tensor, Tensor> forward(const Tensor& state) const {
    auto* seed = static_cast<int64_t*>(host(state).data_ptr());
    if (dropout > 0) *seed = at::randint(INT64_MAX, {}, generator(), at::kLong).item<int64_t>();
    const auto logsumexp = scores.logsumexp(3);
    return {result((weights(logsumexp) * kept(*seed)).matmul(v)), seen_on(like.device(), logsumexp)};
  }

  // The gradients of the query, the key, the value and the mask.
  std::array<Tensor, 4> backward(const Tensor& grad, const Tensor& out, const Tensor& logsumexp, const Tensor& state) const {
    const auto p = weights(host(logsumexp).flatten(2).narrow(2, 0, q.size(2)));
    const auto keep = kept(*static_cast<int64_t*>(host(state).data_ptr())), upstream = wide(grad);
    const auto slopes = p * (upstream.matmul(v.mT()) * keep - (upstream * wide(out)).sum(3, true));
    const auto grouped = [&](const Tensor& it) { return result(it.unflatten(1, {groups, -1}).sum(2)); };
    return {result(slopes.matmul(k) * scale), grouped(slopes.mT().matmul(q) * scale), grouped((p * keep).mT().matmul(upstream)), slopes};
  }

  Launch launch;
  Tensor like, q, k, v, scores;
  int64_t groups;
  double dropout, scale;
};

// Its random state is uint64, which tch's Kind lacks.
inline Nine flash(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal, bool, Scale scale) {
  const auto options = q.options().dtype(at::kUInt64);
  const auto state = at::empty({2}, options);
  auto [out, logsumexp] = Call("flash", q, k, v, {}, dropout, causal, scale).forward(state);
  return {out, logsumexp, {}, {}, q.size(2), k.size(2), state, at::empty({}, options), at::empty({0}, q.options())};
}

inline std::tuple<Tensor, Tensor, Tensor> flash_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                                                         const Tensor& logsumexp, const Tensor&, const Tensor&, c10::SymInt, c10::SymInt, double dropout,
                                                         bool causal, const Tensor& state, const Tensor&, Scale scale) {
  TORCH_CHECK(state.scalar_type() == at::kUInt64 && state.is_cuda(), "flash_backward: the random state is not the forward's");
  auto [dq, dk, dv, _] = Call("flash_backward", q, k, v, {}, dropout, causal, scale).backward(grad, out, logsumexp, state);
  return {dq, dk, dv};
}

inline const Mask& aligned(const Mask& mask, const Tensor& q) {
  if (!mask || !mask->defined()) return mask;
  TORCH_CHECK(mask->sizes().slice(0, 3) == q.sizes().slice(0, 3) && mask->stride(3) == 1, "the mask has the wrong shape, or gaps in its rows");
  for (int dim = 0; dim < 3; dim++) {
    TORCH_CHECK(q.size(dim) <= 1 || mask->stride(dim) * q.element_size() % 16 == 0, "the mask's rows are not aligned to 16 bytes");
  }
  TORCH_CHECK(mask->storage_offset() * q.element_size() % 16 == 0, "the mask is not aligned to 16 bytes");
  return mask;
}

// Its logsumexp is padded to 32 positions, and its seed and offset are on the CPU.
inline std::tuple<Tensor, Tensor, Tensor, Tensor> efficient(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, bool keep_logsumexp,
                                                            double dropout, bool causal, Scale scale) {
  const auto seed = host(at::empty({}, q.options().dtype(at::kLong)));
  const Call call("efficient", q, k, v, aligned(mask, q), dropout, causal, scale);
  auto [out, logsumexp] = call.forward(seed);
  auto padded = at::zeros({q.size(0), q.size(1), keep_logsumexp ? (q.size(2) + 31) / 32 * 32 : 0});
  if (keep_logsumexp) padded.narrow(2, 0, q.size(2)).copy_(host(logsumexp));
  return {out, seen_on(q.device(), padded), seed, seed.clone()};
}

inline std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                                                                     const Tensor& out, const Tensor& logsumexp, const Tensor& seed, const Tensor&,
                                                                     double dropout, std::array<bool, 4> wanted, bool causal, Scale scale) {
  TORCH_CHECK(dropout == 0 || seed.is_cpu(), "efficient_backward: the seed is not on the CPU");
  const Call call("efficient_backward", q, k, v, aligned(mask, q), dropout, causal, scale);
  auto [dq, dk, dv, slopes] = call.backward(grad, out, logsumexp, seed);
  if (!wanted[3] || !mask.defined()) return {dq, dk, dv, {}};
  const auto padded = at::constant_pad_nd(slopes.to(q.scalar_type()), {0, -k.size(2) & 15});
  return {dq, dk, dv, seen_on(q.device(), padded.narrow(3, 0, k.size(2)))};
}

// Its logsumexp has a fourth dim, and its output lies in memory as the query does.
inline Nine cudnn(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, bool keep_logsumexp, double dropout, bool causal, bool, Scale scale) {
  const auto seed = at::empty({}, q.options().dtype(at::kLong));
  const Call call("cudnn", q, k, v, mask, dropout, causal, scale);
  auto [out, logsumexp] = call.forward(seed);
  if (q.is_contiguous()) out = seen_on(q.device(), host(out).contiguous());
  return {out, keep_logsumexp ? logsumexp.unsqueeze(3) : Tensor(), {}, {}, q.size(2), k.size(2), seed, at::empty_like(seed), {}};
}

inline std::tuple<Tensor, Tensor, Tensor> cudnn_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                                                         const Tensor& logsumexp, const Tensor& seed, const Tensor&, const Tensor& mask, const Tensor&,
                                                         const Tensor&, c10::SymInt, c10::SymInt, double dropout, bool causal, Scale scale) {
  auto [dq, dk, dv, _] = Call("cudnn_backward", q, k, v, mask, dropout, causal, scale).backward(grad, out, logsumexp, seed);
  return {dq, dk, dv};
}

// Real GPUs prefer cuDNN or flash by their model. Here a head's width decides, so that one program reaches both.
inline int64_t choose(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, double, bool, Scale, bool) {
  using Kernel = at::SDPBackend;
  const bool dense = q.stride(-1) == 1 && k.stride(-1) == 1 && v.stride(-1) == 1 && (!mask || mask->stride(-1) == 1);
  if (q.dim() != 4 || !dense || q.scalar_type() == at::kDouble || q.size(0) != k.size(0)) return int64_t(Kernel::math);
  const bool narrow = q.element_size() == 2, whole_words = q.size(3) * q.element_size() % 16 == 0;
  if (narrow && q.size(3) == 64 && !(mask && mask->requires_grad())) return int64_t(Kernel::cudnn_attention);
  if (narrow && !mask) return int64_t(Kernel::flash_attention);
  return int64_t(whole_words ? Kernel::efficient_attention : Kernel::math);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose);
  library.impl("_scaled_dot_product_flash_attention", flash);
  library.impl("_scaled_dot_product_flash_attention_backward", flash_backward);
  library.impl("_scaled_dot_product_efficient_attention", efficient);
  library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward);
  library.impl("_scaled_dot_product_cudnn_attention", cudnn);
  library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward);
}

}  // namespace emulator::attention
