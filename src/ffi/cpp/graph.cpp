// Shows Rust autograd's graph, in which some nodes have tags. `ffi/autograd.rs` is the other side.

#include "shim.h"

namespace {

using torch::autograd::GraphTask;
using torch::autograd::Node;

// libtorch shows a member of the running pass, and not the pass itself.
const GraphTask* running_task() {
  const auto* member = reinterpret_cast<const char*>(torch::autograd::get_current_graph_task_nodes_in_graph());
  return member ? reinterpret_cast<const GraphTask*>(member - offsetof(GraphTask, nodes_in_graph_)) : nullptr;
}

// The context of a node whose backward is written in Rust, or null.
torch::autograd::AutogradContext* context_of(Node* node) {
  auto* ours = dynamic_cast<torch::autograd::CppNode<DTensorFunction>*>(node);
  return ours ? &ours->ctx_ : nullptr;
}

int64_t tag_of(Node* node) {
  const auto* context = context_of(node);
  return context && context->saved_data.count("tag") ? context->saved_data.at("tag").toInt() : 0;
}

// Each node before those that it leads to, whose topological numbers are smaller.
std::vector<Node*> sorted(const std::unordered_set<Node*>& all) {
  std::vector<Node*> nodes(all.begin(), all.end());
  std::sort(nodes.begin(), nodes.end(), [](Node* a, Node* b) {
    return std::pair(a->topological_nr(), a->sequence_nr()) > std::pair(b->topological_nr(), b->sequence_nr());
  });
  return nodes;
}

// The nodes that the gradient of `output` would pass.
std::vector<Node*> graph_of(const Tensor& output) {
  std::vector<Node*> unvisited{output.grad_fn().get()};
  std::unordered_set<Node*> visited;
  while (!unvisited.empty()) {
    auto* node = unvisited.back();
    unvisited.pop_back();
    if (!node || !visited.insert(node).second) continue;
    for (const auto& edge : node->next_edges()) unvisited.push_back(edge.function.get());
  }
  return sorted(visited);
}

std::vector<Node*> running_graph() {
  const auto* task = running_task();
  TORCH_CHECK(task, "no backward pass is running");
  std::unordered_set<Node*> all(task->graph_roots_.begin(), task->graph_roots_.end());
  all.insert(task->nodes_in_graph_.begin(), task->nodes_in_graph_.end());
  return sorted(all);
}

using Visit = Outcome (*)(void*, const void* node, uint64_t sequence_number, uint64_t tag, const void* const* next, size_t);

}  // namespace

extern "C" {

void dt_set_tag(const Tensor* output, uint64_t tag) noexcept {
  if (auto* context = context_of(torch::autograd::impl::grad_fn_unsafe(*output))) context->saved_data["tag"] = static_cast<int64_t>(tag);
}

bool dt_reaches_untagged_leaf(const Tensor* output, bool* reaches) noexcept {
  return guarded([&] {
    if (!output->defined()) return;
    const auto start = torch::autograd::impl::gradient_edge(*output);
    std::vector<Node*> unvisited{start.function.get()};
    std::unordered_set<Node*> visited;
    while (!unvisited.empty() && !*reaches) {
      auto* node = unvisited.back();
      unvisited.pop_back();
      if (!node || tag_of(node) || !visited.insert(node).second) continue;
      *reaches = node->next_edges().empty();
      for (const auto& edge : node->next_edges()) unvisited.push_back(edge.function.get());
    }
  });
}

const void* dt_running_node() noexcept { return torch::autograd::get_current_node().get(); }

// Without an `output`, it is the graph of the running backward pass.
bool dt_visit_graph(const Tensor* output, void* state, Visit visit) noexcept {
  return guarded([&] {
    std::vector<const void*> next;
    for (auto* node : output ? graph_of(*output) : running_graph()) {
      next.clear();
      for (const auto& edge : node->next_edges()) next.push_back(edge.function.get());
      checked(visit(state, node, node->sequence_nr(), tag_of(node), next.data(), next.size()));
    }
  });
}

}  // extern "C"
