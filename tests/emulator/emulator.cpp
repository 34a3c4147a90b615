// Makes a CPU-only libtorch offer CUDA devices, backed by host memory and the CPU's kernels. `scripts/test` builds it, and
// loads it with LD_PRELOAD.
//
// - Real: `cuda:N` tensors and their dispatch keys, autocast, autograd's threads, and attention's composite.
// - Modelled from libtorch's and NCCL's source: the check that operands share a device; which ops wait for the device; the bytes
//   that each kernel reads and writes; the operands, results and alignment of the three attention kernels and of grouped products;
//   the fused recurrent cells and RMS norm; cuDNN's flattening of recurrent weights; and c10d's NCCL back end, with a stream for
//   each group. That is the back end of libtorch 2.15 and earlier, not 2.16's `nccl2`.
// - Absent: CUDA's kernels and atomics; NCCL itself; speed.
//
// It is one translation unit, because libtorch's headers take most of the time to compile.

#include "attention.h"
#include "device.h"
#include "fused.h"
#include "kernels.h"
#include "nccl.h"
#include "recurrent.h"

// Starts this thread's journal of what its GPU does.
extern "C" void emulated_begin_journal() { emulator::journal.emplace(); }

// Ends it. The text, with one event on each line, lasts until the thread's next call.
extern "C" const char* emulated_end_journal() {
  static thread_local std::string text;
  text = std::exchange(emulator::journal, std::nullopt).value_or("");
  return text.c_str();
}

// From now on, this process has a failed "assertion" in a kernel, a broken "network", a "connection" that hangs, or no
// "peer access" to the GPUs that it does not see.
extern "C" void emulated_break(const char* part) {
  using namespace emulator;
  const std::map<std::string, Fault> faults = {{"assertion", Fault::kAssertion}, {"network", Fault::kNetwork}, {"connection", Fault::kConnection},
                                               {"peer access", Fault::kPeerAccess}};
  fault = faults.at(part);
  if (fault == Fault::kAssertion) nccl::abort_unless_off("TORCH_NCCL_RETHROW_CUDA_ERRORS");
  if (fault == Fault::kNetwork) nccl::abort_unless_off("TORCH_NCCL_ASYNC_ERROR_HANDLING");
}

// As CUDA's driver has it. A scheduler gives a process some of a machine's GPUs by CUDA_VISIBLE_DEVICES.
extern "C" int cuDeviceGetUuid_v2(char* uuid, int index) {
  std::memset(uuid, emulator::visible_gpus().at(index), 16);
  return 0;
}
