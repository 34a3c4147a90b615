// Runs the later part of a backward pass, and leaves the rest for another. `ffi/autograd.rs` is the other side.

#include "shim.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/tensor.h>

namespace {

using torch::autograd::Edge;

template <class Derived, class... Arguments>
auto new_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<decltype(Edge::function), std::shared_ptr<Node>>) {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

// The root of the rest. It hands its gradients on, since autograd adds in place only to those that nothing else holds.
struct Resume final : Node {
  explicit Resume(edge_list&& edges) : Node(UINT64_MAX, std::move(edges)), gradients(num_outputs()) {}
  variable_list apply(variable_list&&) override { return std::move(gradients); }
  variable_list gradients;
};

// Stands in for a node of the rest, so that autograd sums and checks that node's gradients when it otherwise would.
struct Stash final : Node {
  Stash(const Node& original, Tensor* slots) : Node(original.sequence_nr()), slots(slots) {
    for (size_t i = 0; i < original.num_inputs(); ++i) {
      // The metadata has constant members, and so cannot be assigned.
      auto* metadata = &mutable_input_metadata(add_input_metadata(undefined_input()));
      std::destroy_at(metadata);
      std::construct_at(metadata, original.input_metadata(i));
    }
  }
  variable_list apply(variable_list&& gradients) override {
    std::move(gradients.begin(), gradients.end(), slots);
    return {};
  }
  Tensor* slots;
};

}  // namespace

extern "C" {

uint64_t dt_next_sequence_number() noexcept { return at::sequence_number::peek(); }

bool dt_split_backward(const Tensor* root, uint64_t boundary, const Tensor* rest, bool* has_run) noexcept {
  return guarded([&] {
    const auto nodes = graph_of(*root);
    std::unordered_set<Node*> left;
    for (auto* node : nodes) {
      if (node->sequence_nr() < boundary) left.insert(node);
      if (!left.count(node)) continue;
      for (const auto& edge : node->next_edges()) left.insert(edge.function.get());
    }
    *has_run = !nodes.empty() && !left.count(nodes.front());
    if (!*has_run) return;

    std::vector<Edge*> crossing;
    std::unordered_map<Node*, size_t> first_slot;
    edge_list inputs;
    // Backward would drop these before their edges are put back.
    std::vector<decltype(Edge::function)> wrapped;
    for (auto* node : nodes) {
      if (left.count(node)) continue;
      // A write through a view wraps the op's own node, whose edges from the second on must equal the wrapper's.
      const auto* write = dynamic_cast<torch::autograd::CopySlices*>(node);
      if (write) wrapped.push_back(write->fn);
      for (size_t index = 0; index < node->num_outputs(); ++index) {
        auto& edge = node->next_edges()[index];
        if (!edge.is_valid() || !left.count(edge.function.get())) continue;
        crossing.push_back(&edge);
        if (write && write->fn && index > 0) crossing.push_back(&write->fn->next_edges()[index]);
        if (!first_slot.emplace(edge.function.get(), inputs.size()).second) continue;
        for (uint32_t i = 0; i < edge.function->num_inputs(); ++i) inputs.emplace_back(edge.function, i);
      }
    }
    const auto resume = new_node<Resume>(std::move(inputs));
    std::unordered_map<Node*, decltype(Edge::function)> stashes;
    for (const auto& [node, slot] : first_slot) stashes[node] = new_node<Stash>(*node, &resume->gradients[slot]);

    // A node that saves nothing may serve later passes too, so its edges are put back.
    std::vector<decltype(Edge::function)> others;
    for (auto* edge : crossing) others.push_back(stashes[edge->function.get()]);
    const auto swap_edges = [&] {
      for (size_t i = 0; i < crossing.size(); ++i) std::swap(crossing[i]->function, others[i]);
    };
    swap_edges();
    const auto restore = c10::make_scope_exit(swap_edges);
    root->backward();
    Tensor output = *rest;
    torch::autograd::create_gradient_edge(output, resume);
  });
}

}  // extern "C"
