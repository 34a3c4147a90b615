// The only file that needs CUDA's headers. build.rs compiles it when libtorch has CUDA.
#define USE_C10D_NCCL

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

c10::intrusive_ptr<c10d::Backend> dtensor_make_nccl(const c10::intrusive_ptr<c10d::Store>& store, const char* name,
                                                    int rank, int size, int gpu, std::chrono::milliseconds timeout) {
  // Otherwise every rank would also open a context on the first GPU.
  c10::cuda::set_device(gpu);
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  options->group_name = name;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}
