// libtorch's thread pool and CPU allocator. `ffi/sys.rs` declares the other side.

#include "shim.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>

using namespace dtensor;

namespace {

// An aligned allocation misses malloc's own cache, and would take a fifth of a small op's time. So each thread keeps up to this many
// blocks of each small size for its next local tensors.
constexpr size_t kMostSpareBlocks = 16;

template <size_t kSize>
void give_small(void* block) {
  auto& spares = this_thread.spare_blocks[kSize];
  // Only a thread that has been set up frees its spares when it exits.
  if (spares.count == kMostSpareBlocks || !this_thread.objects || this_thread.is_exiting) return c10::free_cpu(block);
  *static_cast<void**>(block) = std::exchange(spares.first, block);
  ++spares.count;
}

c10::DataPtr take_small(size_t bytes) {
  static constexpr auto deleters = []<size_t... I>(std::index_sequence<I...>) {
    return std::array<c10::DeleterFnPtr, kSmallSizes>{give_small<I>...};
  }(std::make_index_sequence<kSmallSizes>());
  const size_t size = std::bit_width((bytes - 1) / kSmallestBlock);
  auto& spares = this_thread.spare_blocks[size];
  void* block = spares.first;
  if (block) {
    spares = {*static_cast<void**>(block), spares.count - 1};
  } else {
    block = c10::alloc_cpu(kSmallestBlock << size);
  }
  return {block, block, deleters[size], c10::Device(c10::kCPU)};
}

struct BlockAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const bool is_fake = c10::impl::tls_local_dispatch_key_set().included_.has(kFakeMode);
    const bool is_small = bytes > 0 && bytes < kSmallestBlock << (kSmallSizes - 1);
    if (is_small && !is_fake && this_thread.on_local_tensors && threshold != SIZE_MAX) return take_small(bytes);
    void* block = is_fake ? take_fake(bytes) : bytes >= threshold ? take(bytes) : nullptr;
    return block ? c10::DataPtr(block, block, give, c10::Device(c10::kCPU)) : small->allocate(bytes);
  }
  // oneDNN asks for raw memory and frees it through this, without a DataPtr.
  c10::DeleterFnPtr raw_deleter() const override { return give; }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
  c10::Allocator* small;
  size_t threshold;
  void* (*take)(size_t);
  void* (*take_fake)(size_t);
  c10::DeleterFnPtr give;
};

}  // namespace

void dtensor::free_spare_blocks() {
  for (auto& spares : this_thread.spare_blocks) {
    while (spares.first) c10::free_cpu(std::exchange(spares.first, *static_cast<void**>(spares.first)));
  }
}

extern "C" {

bool dt_parallel_for(int64_t count, int64_t grain, const void* state, void (*body)(const void*, int64_t, int64_t)) noexcept {
  return dtensor::guarded([&] { at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { body(state, begin, end); }); });
}

// Sends CPU allocations of `threshold` bytes or more to `take`, and all in fake mode to `take_fake`. `give` must free blocks of any
// origin. With the greatest `threshold`, no small blocks are kept either.
c10::DeleterFnPtr dt_install_allocator(size_t threshold, void* (*take)(size_t), void* (*take_fake)(size_t), c10::DeleterFnPtr give) noexcept {
  static BlockAllocator allocator;
  allocator.small = c10::GetCPUAllocator();
  allocator.threshold = threshold;
  allocator.take = take;
  allocator.take_fake = take_fake;
  allocator.give = give;
  c10::SetCPUAllocator(&allocator);
  return allocator.small->raw_deleter();
}

}  // extern "C"
