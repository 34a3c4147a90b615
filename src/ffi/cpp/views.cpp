// Has autograd redo the views of wrappers op by op. Left alone it uses as_strided, which hides which dim is which.

#include "shim.h"

#include <ATen/ops/detach_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/view_ops.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

using namespace dtensor;
using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;

namespace {

// Null unless autograd takes the tensor for a view.
ViewInfo* view_info_of(const Tensor& tensor) {
  const auto* meta = tensor.defined() ? torch::autograd::impl::get_view_autograd_meta(tensor) : nullptr;
  return meta && meta->has_bw_view() ? const_cast<ViewInfo*>(&meta->get_backward_view()) : nullptr;
}

// Null unless autograd would redo the tensor op by op.
ViewInfo* replay_of(const Tensor& tensor) {
  auto* info = view_info_of(tensor);
  return info && info->has_view_fn() ? info : nullptr;
}

// The reverse function, from a view to its base, serves only Python's tracers, and would keep every view in between alive.
Tensor not_reversed(const Tensor&) { TORCH_CHECK(false, "a view of a DTensor cannot be reversed"); }

// The first op of a replay. It restores the base's old sizes and strides, which an in-place reshape such as t_ may have changed.
template <class View>
struct FromBase final : ViewFunc {
  FromBase(View view, at::IntArrayRef sizes, at::IntArrayRef strides) : view(std::move(view)), sizes(sizes), strides(strides) {}

  Tensor operator()(const Tensor& base) const override {
    return view(base.sizes().equals(sizes) && base.strides().equals(strides) ? base : base.as_strided(sizes, strides));
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>, std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<FromBase>(view, sizes, strides);
  }

  View view;
  at::DimVector sizes, strides;
};

template <class View>
void replay_from_base(ViewInfo& info, View view) {
  info.view_fn_ = std::make_unique<FromBase<View>>(std::move(view), info.base_.sizes(), info.base_.strides());
  info.rev_view_fn_ = not_reversed;
}

// The ops that lead from a base to a view. A view of that view shares them, where libtorch would copy them all.
struct Shared final : ViewFunc {
  // Replaying and freeing recurse this deep. A longer chain starts again from as_strided.
  static constexpr size_t kDeepest = 1024;

  Shared(std::shared_ptr<const ViewFunc> view, size_t depth) : view(std::move(view)), depth(depth) {}

  Tensor operator()(const Tensor& base) const override { return (*view)(base); }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>, std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<Shared>(view, depth);
  }

  std::shared_ptr<const ViewFunc> view;
  size_t depth;
};

size_t depth_of(const Tensor& tensor) {
  const auto* replay = replay_of(tensor);
  const auto* shared = replay ? dynamic_cast<const Shared*>(replay->view_fn_.get()) : nullptr;
  return shared ? shared->depth : 0;
}

// Runs `make`, which returns a view of `self` or an undefined tensor.
template <class Make>
Tensor replayed(const Tensor& self, Make make) {
  struct Guard {
    Guard() { state.set_view_replay_enabled(true); }
    ~Guard() { state.set_view_replay_enabled(before); }
    c10::AutogradState& state = c10::AutogradState::get_tls_state();
    const bool before = state.get_view_replay_enabled();
  } guard;
  Tensor view = make();
  auto* replay = replay_of(view);
  if (!replay) return view;
  if (replay->base_.is_same(self)) {
    replay_from_base(*replay, [view = std::shared_ptr<const ViewFunc>(std::move(replay->view_fn_))](const Tensor& base) { return (*view)(base); });
  } else if (const size_t depth = depth_of(self) + 1; depth <= Shared::kDeepest) {
    replay->view_fn_ = std::make_unique<Shared>(std::move(replay->view_fn_), depth);
    replay->rev_view_fn_ = not_reversed;
  } else {
    replay->view_fn_ = nullptr;
    replay->rev_view_fn_ = nullptr;
  }
  return view;
}

void boxed(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const IValue self = *(stack->end() - op.schema().arguments().size());
  replayed(self.toTensor(), [&] {
    op.redispatchBoxed(keys & kBelowHigh, stack);
    // Autograd redoes no piece of a split.
    return stack->back().isTensor() ? stack->back().toTensor() : Tensor();
  });
}

// An argument that outlives its call.
template <class T>
T owned(T argument) { return argument; }

template <class T>
c10::SmallVector<T, 5> owned(c10::ArrayRef<T> list) { return {list.begin(), list.end()}; }

template <class Op, class Signature = typename Op::schema>
struct Unboxed;

template <class Op, class... Rest>
struct Unboxed<Op, Tensor(const Tensor&, Rest...)> {
  static Tensor call(DispatchKeySet keys, const Tensor& self, Rest... rest) {
    const auto make = [&] { return Op::redispatch(keys & kBelowHigh, self, rest...); };
    if (view_info_of(self)) return replayed(self, make);
    // A base's own view is the commonest. libtorch's record of it would take five allocations, and this takes one.
    Tensor view = make();
    if (auto* info = view_info_of(view)) {
      replay_from_base(*info, [... arguments = owned(rest)](const Tensor& base) { return Op::call(base, arguments...); });
    }
    return view;
  }
};

// The kernel for a view, which is unboxed if it is one of `Ops`.
template <class... Ops>
torch::CppFunction replaying_kernel_for(const c10::OperatorName& op) {
  auto kernel = torch::CppFunction::makeFromBoxedFunction<&boxed>();
  ((op.name == Ops::name && op.overload_name == Ops::overload_name ? void(kernel = torch::CppFunction(TORCH_FN(Unboxed<Ops>::call))) : void()), ...);
  return kernel;
}

}  // namespace

extern "C" {

// Each op must take a tensor first, and return views of it.
bool dt_install_views(const OperatorHandle* const* views, size_t count) noexcept {
  using namespace at::_ops;
  return guarded([&] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", kHigh, __FILE__, __LINE__);
    for (size_t i = 0; i < count; ++i) {
      const auto& name = views[i]->operator_name();
      library->impl(c10::toString(name).c_str(), replaying_kernel_for<view, expand, t, transpose_int, permute, slice_Tensor, select_int, detach>(name));
    }
  });
}

// Turns `tensor` into `source` in place. Its autograd state and version stay.
bool dt_adopt(const Tensor* tensor, const Tensor* source) noexcept {
  return guarded([&] {
    tensor->unsafeGetTensorImpl()->shallow_copy_from(source->getIntrusivePtr());
    // If the tensor is a view, replaying its ops no longer gives its data.
    if (auto* replay = replay_of(*tensor)) {
      replay->view_fn_ = nullptr;
      replay->rev_view_fn_ = nullptr;
    }
  });
}

}  // extern "C"
