// libtorch's thread pool and CPU allocator. `ffi/sys.rs` declares the other side.

#include "shim.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

namespace {

struct BlockAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::impl::tls_is_dispatch_key_included(dtensor::kFakeMode) ? take_fake(bytes) : bytes >= threshold ? take(bytes) : nullptr;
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

extern "C" {

bool dt_parallel_for(int64_t count, int64_t grain, const void* state, void (*body)(const void*, int64_t, int64_t)) noexcept {
  return dtensor::guarded([&] { at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { body(state, begin, end); }); });
}

// Sends CPU allocations of `threshold` bytes or more to `take`, and all in fake mode to `take_fake`. `give` must free blocks of any
// origin.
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
