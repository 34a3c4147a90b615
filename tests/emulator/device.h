// The devices themselves: their memory, their queues of collectives, and the hooks by which libtorch finds them.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

namespace emulator {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::Stream;

inline int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : otherwise;
}

// The machine's numbers for this process's GPUs.
inline const std::vector<int>& visible_gpus() {
  static const auto& gpus = *new auto([] {
    std::vector<int> gpus;
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; gpu < setting("EMULATED_GPUS", 2); gpu++) {
      if (!chosen || std::strchr(chosen, '0' + gpu)) gpus.push_back(gpu);
    }
    return gpus;
  }());
  return gpus;
}

inline DeviceIndex device_count() { return visible_gpus().size(); }

inline thread_local DeviceIndex current = 0;
inline thread_local std::optional<std::string> journal;

// An event is `kernel OP SHAPE`, `bytes COUNT` that it reads and writes, `wait OP`, `upload BYTES`, `download BYTES` or `nccl COLLECTIVE`.
template <class... Words>
void note(const Words&... words) {
  if (journal) *journal += c10::str(words..., "\n");
}

inline Device gpu(std::optional<Device> asked = {}) {
  DeviceIndex index = asked && asked->has_index() ? asked->index() : current;
  TORCH_CHECK(index < device_count(), "invalid device ordinal ", int(index));
  return {c10::kCUDA, index};
}

// What a test has broken in this process; see `emulated_break`.
enum class Fault { kNone, kAssertion, kNetwork, kConnection, kPeerAccess };
inline std::atomic<Fault> fault = Fault::kNone;

// A failed assertion in a kernel fails every later call.
inline void check_device() { TORCH_CHECK(fault != Fault::kAssertion, "CUDA error: device-side assert triggered"); }

// The stream of one NCCL group. Its collectives run here, in order, while the host goes on.
class Queue {
 public:
  void push(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    if (pushed_++ == 0) std::thread([this] { serve(); }).detach();
    waiting_.push_back(std::move(work));
    changed_.notify_all();
  }
  uint64_t pushed() { return pushed_; }
  bool has_done(uint64_t count) { return done_ >= count; }
  void wait_for(uint64_t count) {
    if (has_done(count)) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return aborted_ || has_done(count); });
  }
  void abort() {
    std::lock_guard lock(mutex_);
    aborted_ = true;
    changed_.notify_all();
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
      changed_.wait(lock, [&] { return !waiting_.empty(); });
      auto work = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      try {
        work();
      } catch (const std::exception&) {
        // A kernel of NCCL's whose peer is gone never ends.
        return;
      }
      lock.lock();
      done_++;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> waiting_;
  std::atomic<uint64_t> pushed_ = 0, done_ = 0;
  bool aborted_ = false;
};

// For each queue, a number of its collectives.
using Counts = std::map<Queue*, uint64_t>;

// The stream of all other kernels. They run on the host, which must first wait for the collectives that the stream waits for.
class ComputeStream {
 public:
  void wait_for(Queue* queue, uint64_t count) {
    std::lock_guard lock(mutex_);
    awaited_[queue] = std::max(awaited_[queue], count);
  }
  Counts awaited() {
    std::lock_guard lock(mutex_);
    std::erase_if(awaited_, [](const auto& it) { return it.first->has_done(it.second); });
    return awaited_;
  }
  void drain() {
    check_device();
    for (auto [queue, count] : awaited()) queue->wait_for(count);
  }

 private:
  std::mutex mutex_;
  Counts awaited_;
};
inline ComputeStream& compute = *new ComputeStream;

inline bool has_done(const Counts& counts) {
  check_device();
  return std::ranges::all_of(counts, [](const auto& it) { return it.first->has_done(it.second); });
}

inline void wait_for_device(std::string_view why) {
  note("wait ", why);
  compute.drain();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device exchangeDevice(Device to) const override { return {c10::kCUDA, std::exchange(current, gpu(to).index())}; }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device to) const override { exchangeDevice(to); }
  void uncheckedSetDevice(Device to) const noexcept override { current = to.index(); }
  Stream getStream(Device on) const override { return Stream(Stream::DEFAULT, gpu(on)); }
  Stream getDefaultStream(Device on) const override { return getStream(on); }
  Stream exchangeStream(Stream to) const override { return to; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  // An event is what the stream waited for when it was recorded.
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Counts*>(std::exchange(*event, new Counts(compute.awaited())));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Counts*>(event); }
  bool queryEvent(void* event) const override { return !event || has_done(*static_cast<Counts*>(event)); }
  void block(void*, const Stream&) const override {}
  bool queryStream(const Stream&) const override { return has_done(compute.awaited()); }
  void synchronizeStream(const Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct Memory final : c10::DeviceAllocator {
  // New memory holds what differs by thread and by call, as on a GPU, and is NaN in every float type.
  c10::DataPtr allocate(size_t bytes) override {
    static std::atomic<uint8_t> litter;
    auto block = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (bytes > 0) *static_cast<uint8_t*>(std::memset(block.get(), 0xff, bytes)) = 0x81 | litter++ << 1;
    block.unsafe_set_device(gpu());
    return block;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
  // Each GPU has half the memory of the one before, so that ranks which size their work alone disagree.
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const size_t total = setting("EMULATED_GPU_MIB", 16 << 10) << 20 >> index;
    return {total, total};
  }
};
inline Memory& memory = *new Memory;
inline const bool has_allocator = (c10::SetAllocator(c10::kCUDA, &memory), true);

inline const at::Generator& generator() {
  static const auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  return generator;
}

// The same elements, seen from another device.
inline Tensor seen_on(Device device, const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr data(owner->mutable_data(), owner, [](void* it) { delete static_cast<c10::Storage*>(it); }, device);
  c10::Allocator* allocator = device.is_cuda() ? &memory : c10::GetDefaultCPUAllocator();
  c10::Storage storage({}, owner->nbytes(), std::move(data), allocator, true);
  auto key = device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU;
  auto keys = c10::DispatchKeySet(key) | (tensor.key_set() & c10::DispatchKeySet(DispatchKey::ZeroTensor));
  auto seen = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  seen.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  seen._set_conj(tensor.is_conj());
  seen._set_neg(tensor.is_neg());
  return seen;
}

inline Tensor host(const Tensor& tensor) { return seen_on(c10::kCPU, tensor); }

// The bytes of a tensor's elements, with each broadcast dim once.
inline int64_t bytes_of(const Tensor& tensor) {
  int64_t bytes = tensor.element_size();
  for (int dim = 0; dim < tensor.dim(); dim++) bytes *= tensor.stride(dim) == 0 ? std::min<int64_t>(tensor.size(dim), 1) : tensor.size(dim);
  return bytes;
}

// Starts a kernel, which then computes on `host` tensors.
struct Launch {
  Launch(std::string_view op, const Tensor& first) {
    compute.drain();
    if (journal) note("kernel ", op, " ", first.defined() ? first.sizes() : at::IntArrayRef());
  }
  c10::impl::ExcludeDispatchKeyGuard below{c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

}  // namespace emulator

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool hasCuDNN() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return emulator::device_count(); }
  DeviceIndex deviceCount() const override { return emulator::device_count(); }
  DeviceIndex current_device() const override { return emulator::current; }
  DeviceIndex getCurrentDevice() const override { return emulator::current; }
  void deviceSynchronize(DeviceIndex) const override { emulator::wait_for_device("synchronize"); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return emulator::generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
