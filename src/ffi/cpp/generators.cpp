// Gives a thread a generator of its own for a while. `ffi/generators.rs` is the other side.

#include "shim.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <cstring>

using namespace dtensor;

extern "C" {

// Leaves the generator that the thread had in `outer`, which is None for libtorch's default one.
void dt_enter_generator(IValue* outer, uint64_t seed) noexcept {
  auto before = std::exchange(thread_objects().generator, at::detail::createCPUGenerator(seed));
  if (before.defined()) *outer = std::move(before);
}

void dt_leave_generator(const IValue* outer) noexcept { thread_objects().generator = outer->isGenerator() ? outer->toGenerator() : at::Generator(); }

// Whether the generator of the CPU, or of the device of `like`, has moved since it was seeded.
bool dt_has_drawn(const Tensor* like, bool* out) noexcept {
  return guarded([&] {
    const auto& generator = at::globalContext().defaultGenerator(like ? like->device() : c10::Device(c10::kCPU));
    auto unused = generator.clone();
    unused.set_current_seed(generator.current_seed());
    const Tensor now = generator.get_state(), then = unused.get_state();
    *out = std::memcmp(now.const_data_ptr(), then.const_data_ptr(), now.nbytes()) != 0;
  });
}

}  // extern "C"
