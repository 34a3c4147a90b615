// The only file that needs CUDA's headers. build.rs compiles it when libtorch has CUDA.
#define USE_C10D_NCCL

// libtorch 2.16 replaces the back end with a new one, which has the same constructor and options.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using c10d::nccl2::ProcessGroupNCCL;
#endif

using Options = ProcessGroupNCCL::Options;

// Throws unless this file's nccl.h agrees with libtorch's on the size of `ncclConfig_t`, which grows with NCCL's releases.
// The options hold one, so libtorch's constructor would write past the memory that we give it. It notes its own size there.
void dtensor_check_nccl() {
  static const size_t theirs = [] {
    alignas(Options) static unsigned char room[sizeof(Options) + 4096];
    return (new (room) Options)->config.size;
  }();
  TORCH_CHECK(theirs == sizeof(ncclConfig_t), "this program was built with the nccl.h of NCCL ", NCCL_MAJOR, ".", NCCL_MINOR,
              ", and libtorch with another; set CUDA_HOME to a folder whose include/nccl.h is libtorch's, and build again");
}

c10::intrusive_ptr<c10d::Backend> dtensor_make_nccl(const c10::intrusive_ptr<c10d::Store>& store, const char* name,
                                                    int rank, int size, int gpu, std::chrono::milliseconds timeout) {
  // Otherwise this thread would also open a context on the first GPU.
  c10::cuda::set_device(gpu);
  auto options = Options::create();
  options->timeout = timeout;
  options->group_name = name;
  return c10::make_intrusive<ProcessGroupNCCL>(store, rank, size, options);
}
