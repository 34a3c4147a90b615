// Makes a CPU-only libtorch offer CUDA devices, backed by host memory and the CPU's kernels. `scripts/test` builds it, and
// loads it with LD_PRELOAD.
//
// - Real: `cuda:N` tensors and their dispatch keys, autocast, autograd's threads, and attention's composite.
// - Modelled from libtorch's and NCCL's source: the check that operands share a device; which ops wait for the device; the
//   operands, results and alignment of the three attention kernels; the fused recurrent cells; and c10d's NCCL back end, whose
//   collectives return at once and never complete while a member is missing. That is the back end of libtorch 2.15 and earlier,
//   not 2.16's `nccl2`.
// - Absent: CUDA's kernels, streams and atomics; NCCL itself; speed.
//
// It is one translation unit, because libtorch's headers take most of the time to compile.

#include "attention.h"
#include "device.h"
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
