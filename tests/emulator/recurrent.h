// The fused cells that LSTM and GRU use on CUDA alone. A workspace holds the gates that backward needs, side by side.
#pragma once

#include <torch/library.h>

#include "device.h"

namespace emulator::recurrent {

using Optional = std::optional<Tensor>;

inline Tensor plus(const Tensor& tensor, const Optional& other) { return other && other->defined() ? tensor + *other : tensor; }

inline std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, const Tensor& hidden, const Tensor& cell, const Optional& input_bias, const Optional& hidden_bias) {
  const auto gates = (plus(input, input_bias) + plus(hidden, hidden_bias)).chunk(4, 1);
  const auto in = gates[0].sigmoid(), forget = gates[1].sigmoid(), fresh = gates[2].tanh(), out = gates[3].sigmoid();
  const auto next = (forget * cell + in * fresh).contiguous();
  return {(out * next.tanh()).contiguous(), next, at::cat({in, forget, fresh, out}, 1)};
}

inline std::tuple<Tensor, Tensor, Tensor> lstm_backward(const Optional& of_output, const Optional& of_next, const Tensor& cell, const Tensor& next,
                                                        const Tensor& workspace, bool has_bias) {
  const auto gates = workspace.chunk(4, 1);
  const auto &in = gates[0], &forget = gates[1], &fresh = gates[2], &out = gates[3];
  const auto upstream = plus(at::zeros_like(next), of_output), squashed = next.tanh();
  const auto total = plus(at::tanh_backward(upstream * out, squashed), of_next);
  const auto grad = at::cat({at::sigmoid_backward(total * fresh, in), at::sigmoid_backward(total * cell, forget), at::tanh_backward(total * in, fresh),
                             at::sigmoid_backward(upstream * squashed, out)}, 1);
  return {grad, (total * forget).contiguous(), has_bias ? grad.sum(0) : Tensor()};
}

inline std::tuple<Tensor, Tensor> gru(const Tensor& input, const Tensor& hidden, const Tensor& state, const Optional& input_bias, const Optional& hidden_bias) {
  const auto x = plus(input, input_bias).chunk(3, 1), h = plus(hidden, hidden_bias).chunk(3, 1);
  const auto reset = (x[0] + h[0]).sigmoid(), keep = (x[1] + h[1]).sigmoid(), fresh = (x[2] + reset * h[2]).tanh();
  return {(fresh + keep * (state - fresh)).contiguous(), at::cat({reset, keep, fresh, state, h[2]}, 1)};
}

inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_backward(const Tensor& grad, const Tensor& workspace, bool has_bias) {
  const auto parts = workspace.chunk(5, 1);
  const auto &reset = parts[0], &keep = parts[1], &fresh = parts[2], &state = parts[3], &recalled = parts[4];
  const auto of_fresh = at::tanh_backward(grad * (1 - keep), fresh), of_keep = at::sigmoid_backward(grad * (state - fresh), keep);
  const auto of_reset = at::sigmoid_backward(of_fresh * recalled, reset);
  const auto x = at::cat({of_reset, of_keep, of_fresh}, 1), h = at::cat({of_reset, of_keep, of_fresh * reset}, 1);
  return {x, h, (grad * keep).contiguous(), has_bias ? x.sum(0) : Tensor(), has_bias ? h.sum(0) : Tensor()};
}

// cuDNN wants all weights in one buffer, and they become views of that.
inline Tensor flatten_weights(at::TensorList weights, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, bool) {
  at::NoGradGuard no_grad;
  std::vector<Tensor> rows;
  for (const Tensor& weight : weights) rows.push_back(weight.flatten());
  const auto buffer = at::cat(rows);
  int64_t start = 0;
  for (const Tensor& weight : weights) weight.set_(buffer.narrow(0, std::exchange(start, start + weight.numel()), weight.numel()).view_as(weight));
  return buffer;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_cudnn_rnn_flatten_weight", flatten_weights);
  library.impl("_thnn_fused_lstm_cell", lstm);
  library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_backward);
  library.impl("_thnn_fused_gru_cell", gru);
  library.impl("_thnn_fused_gru_cell_backward", gru_backward);
}

}  // namespace emulator::recurrent
