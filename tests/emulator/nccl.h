// A stand-in for c10d's NCCL back end, with the habits that a caller has to allow for. Gloo carries its bytes.
//
// It connects in its first collective unless it is told to before. A collective returns at once, and never ends if a
// member stays away or makes another call. A sum rounds after each member's term, and a max or min drops NaN.
#pragma once
#define USE_C10D_GLOO

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "device.h"

namespace emulator::nccl {

using Store = c10::intrusive_ptr<c10d::Store>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Gloo = c10d::ProcessGroupGloo;
using namespace std::chrono_literals;

// Ends a process that exits with a group still open. The real one would then shut down after CUDA has.
struct Census {
  ~Census() {
    if (open == 0) return;
    std::fputs("an NCCL group was still open at exit\n", stderr);
    std::_Exit(70);
  }
  std::atomic<int> open = 0;
};
inline Census census;

struct Enqueued final : c10d::Work {
  Enqueued(Queue* queue) : queue(queue), count(queue->pushed()) {}
  bool isCompleted() override { return has_done({{queue, count}}); }
  bool wait(std::chrono::milliseconds limit) override {
    compute.wait_for(queue, count);
    if (limit != kNoTimeout) wait_for_device("nccl");
    return true;
  }
  Queue* queue;
  uint64_t count;
};

// libtorch's watchdog throws on its own thread when it sees a fault, unless this variable tells it not to.
inline void abort_unless_off(const char* variable) {
  if (setting(variable, 1) != 0) std::abort();
}

inline Tensor bytes(const Tensor& tensor) { return tensor.flatten().view(at::kByte); }

class Group final : public c10d::Backend {
 public:
  Group(Store store, int rank, int size, int gpu) : Backend(rank, size), store_(std::move(store)), device_(c10::kCUDA, gpu) {
    TORCH_CHECK(store_->getTimeout() != c10d::Store::kDefaultTimeout, "the store has not been given the job's timeout");
    census.open++;
  }

  void eagerConnectSingleDevice(Device) override {
    if (gloo_) return;
    auto options = Gloo::Options::create(24h);
    options->devices = {Gloo::createDeviceForHostname("127.0.0.1")};
    gloo_ = c10::make_intrusive<Gloo>(store_, rank_, size_, options);
  }

  Work allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return run("all_reduce", tensors[0], tensors[0], [=, this](Tensor in, Tensor out) { out.copy_(reduced(in, options.reduceOp)); });
  }

  Work _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(input.numel() == output.numel() * size_, "the input must be as large as all members' outputs");
    return run("reduce_scatter", input, output, [=, this](Tensor in, Tensor out) { out.copy_(reduced(in, options.reduceOp).view({size_, -1})[rank_]); });
  }

  Work _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions&) override {
    return run("all_gather", input, output, [this](Tensor in, Tensor out) { out.copy_(gathered(in).flatten()); });
  }

  Work broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return run("broadcast", tensors[0], tensors[0], [=, this](Tensor, Tensor out) {
      std::vector all{bytes(out)};
      gloo_->broadcast(all, options)->wait();
    });
  }

  Work alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent, const c10d::AllToAllOptions&) override {
    return run("all_to_all", input, output, [=, this](Tensor in, Tensor out) mutable { gloo_->alltoall_base(out, in, received, sent)->wait(); });
  }

  c10d::ErrorType getError() override { return fault == Fault::kNetwork ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS; }

  void shutdown() override {
    queue_.wait_for(queue_.pushed());
    census.open--;
  }

  void abort() override {
    queue_.abort();
    census.open--;
  }

 private:
  Work run(const char* name, const Tensor& input, const Tensor& output, std::function<void(Tensor, Tensor)> work) {
    for (const Tensor& tensor : {input, output}) {
      TORCH_CHECK(tensor.device() == device_ && tensor.is_contiguous(), name, ": a tensor is on another device, or not contiguous");
      TORCH_CHECK(tensor.scalar_type() != at::kShort && !tensor.is_complex(), name, ": NCCL lacks this dtype");
    }
    eagerConnectSingleDevice(device_);
    // NCCL connects each algorithm's transports in the call that first uses them.
    while (fault == Fault::kConnection) std::this_thread::sleep_for(1s);
    TORCH_CHECK(fault != Fault::kPeerAccess, "NCCL error: unhandled cuda error");
    note("nccl ", name);
    // Only the parts of an all-to-all may differ by member.
    const int64_t form = std::hash<std::string>()(name) + (name == std::string("all_to_all") ? 0 : input.nbytes());
    queue_.push([=, this, earlier = compute.awaited(), in = host(input), out = host(output), alive = c10::intrusive_ptr<Group>::reclaim_copy(this)] {
      for (auto [queue, count] : earlier) queue->wait_for(count);
      TORCH_CHECK(fault == Fault::kNone && gathered(at::full({1}, form, at::kLong)).eq(form).all().item<bool>());
      work(in, out);
    });
    return c10::make_intrusive<Enqueued>(&queue_);
  }

  Tensor gathered(const Tensor& mine) {
    auto from = bytes(mine), all = at::empty({size_ * from.numel()}, at::kByte);
    gloo_->_allgather_base(all, from)->wait();
    return all.view(mine.scalar_type()).view({size_, -1});
  }

  Tensor reduced(const Tensor& mine, c10d::ReduceOp op) {
    const auto terms = gathered(mine).unbind();
    const auto combine = [&](const Tensor& a, const Tensor& b) { return op == c10d::ReduceOp::SUM ? a + b : op == c10d::ReduceOp::MAX ? a.fmax(b) : a.fmin(b); };
    return std::accumulate(terms.begin() + 1, terms.end(), terms[0], combine);
  }

  Queue& queue_ = *new Queue;
  Store store_;
  Device device_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace emulator::nccl

// A program that was built without NCCL finds these two by their weak declarations in `src/ffi/cpp/c10d.cpp`.
void dtensor_check_nccl() {}

c10::intrusive_ptr<c10d::Backend> dtensor_make_nccl(const emulator::nccl::Store& store, const char*, int rank, int size, int gpu, std::chrono::milliseconds) {
  return c10::make_intrusive<emulator::nccl::Group>(store, rank, size, gpu);
}
