// libtorch's stores and network back ends, for c10d.rs. Each function that can fail returns null or a message to free.
#define USE_C10D_GLOO

#include "shim.h"

#include <c10/util/Logging.h>
#include <c10/util/env.h>

#include <cstring>
#include <mutex>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Millis = std::chrono::milliseconds;

// These are in nccl.cpp. Without that file they are null, unless a library that is loaded with the program has them.
#ifndef DTENSOR_NCCL
#define MAY_BE_ABSENT [[gnu::weak]]
#else
#define MAY_BE_ABSENT
#endif
MAY_BE_ABSENT void dtensor_check_nccl();
MAY_BE_ABSENT Backend dtensor_make_nccl(const Store& store, const char* name, int rank, int size, int gpu, Millis timeout);

namespace {

template <class F>
char* attempt(F f) noexcept {
  return dtensor::guarded(f) ? nullptr : strdup(dtensor::thread_objects().message.c_str());
}

// A TCP store logs a stack for each error that it also throws, and warns of any address that has no name. libtorch has
// one log level, so this raises it for the length of a store call, unless the user has lowered it.
template <class F>
char* quietly(F f) noexcept {
  constexpr int kWarnings = 1, kErrors = 2;
  static std::mutex mutex;
  static int calls = 0;
  static bool raised = false;
  if (std::lock_guard lock(mutex); calls++ == 0 && (raised = FLAGS_caffe2_log_level == kWarnings)) {
    FLAGS_caffe2_log_level = kErrors;
  }
  char* error = attempt(f);
  if (std::lock_guard lock(mutex); --calls == 0 && raised) FLAGS_caffe2_log_level = kWarnings;
  return error;
}

// A back end blocks its store while it connects, so it gets a connection of its own. A file store's clone forgets the timeout.
Store scoped(const Store& store, const char* name, int64_t timeout) {
  auto own = store->clone();
  own->setTimeout(Millis(timeout));
  return c10::make_intrusive<c10d::PrefixStore>(name, own);
}

// The other side of `reduction` in c10d.rs.
c10d::ReduceOp reduction(int op) { return std::array{c10d::ReduceOp::SUM, c10d::ReduceOp::MAX, c10d::ReduceOp::MIN}[op]; }

}  // namespace

extern "C" {

// torchrun's agent serves this kind of store. Only a test that stands in for the agent passes `serve`.
char* dtensor_tcp_store(const char* host, uint16_t port, bool serve, int64_t to_connect, int64_t timeout, Store** out) noexcept {
  return quietly([&] {
    const c10d::TCPStoreOptions options{.port = port, .isServer = serve, .waitWorkers = false, .timeout = Millis(to_connect)};
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
    (**out)->setTimeout(Millis(timeout));
  });
}

char* dtensor_file_store(const char* path, int64_t timeout, Store** out) noexcept {
  return attempt([&] {
    *out = new Store(c10::make_intrusive<c10d::FileStore>(path, /*numWorkers=*/-1));
    (**out)->setTimeout(Millis(timeout));
  });
}

char* dtensor_store_set(const Store* store, const char* key, const char* value, bool replace) noexcept {
  return quietly([&] { replace ? (*store)->set(key, std::string(value)) : void((*store)->compareSet(key, "", value)); });
}

// Leaves `out` alone if the key is absent.
char* dtensor_store_get(const Store* store, const char* key, char** out) noexcept {
  return quietly([&] {
    if ((*store)->check({key})) *out = strdup((*store)->get_to_str(key).c_str());
  });
}

char* dtensor_store_increment(const Store* store, const char* key, int64_t* out) noexcept {
  return quietly([&] { *out = (*store)->add(key, 1); });
}

char* dtensor_gloo(const Store* store, const char* name, int rank, int size, const char* via, bool via_interface,
                   int64_t timeout, Backend** out) noexcept {
  return quietly([&] {
    using Gloo = c10d::ProcessGroupGloo;
    auto options = Gloo::Options::create(Millis(timeout));
    options->devices = {via_interface ? Gloo::createDeviceForInterface(via) : Gloo::createDeviceForHostname(via)};
    options->threads = 1;
    *out = new Backend(c10::make_intrusive<Gloo>(scoped(*store, name, timeout), rank, size, options));
  });
}

char* dtensor_nccl_usable() noexcept {
  return attempt([] {
    TORCH_CHECK(dtensor_check_nccl, "this program was built without NCCL; set CUDA_HOME and build again");
    dtensor_check_nccl();
    // Otherwise libtorch's own watchdog aborts the process on a fault, before ours can name the rank. torchrun sets the first to 1.
    static std::once_flag once;
    std::call_once(once, [] {
      for (const char* name : {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_RETHROW_CUDA_ERRORS"}) c10::utils::set_env(name, "0");
    });
  });
}

// Left alone, NCCL would connect in its first collective, where nothing could interrupt it.
char* dtensor_nccl(const Store* store, const char* name, int rank, int size, int gpu, int64_t timeout, Backend** out) noexcept {
  if (char* error = dtensor_nccl_usable()) return error;
  return attempt([&] {
    auto backend = dtensor_make_nccl(scoped(*store, name, timeout), name, rank, size, gpu, Millis(timeout));
    backend->eagerConnectSingleDevice(c10::Device(c10::kCUDA, gpu));
    *out = new Backend(std::move(backend));
  });
}

char* dtensor_all_reduce(const Backend* backend, const at::Tensor* tensor, int op, Work** out) noexcept {
  return attempt([&] {
    std::vector tensors{*tensor};
    *out = new Work((*backend)->allreduce(tensors, {.reduceOp = reduction(op)}));
  });
}

char* dtensor_reduce_scatter(const Backend* backend, const at::Tensor* input, const at::Tensor* output, int op, Work** out) noexcept {
  return attempt([&] {
    at::Tensor from = *input, to = *output;
    *out = new Work((*backend)->_reduce_scatter_base(to, from, {.reduceOp = reduction(op)}));
  });
}

char* dtensor_broadcast(const Backend* backend, const at::Tensor* tensor, int64_t root, Work** out) noexcept {
  return attempt([&] {
    std::vector tensors{*tensor};
    *out = new Work((*backend)->broadcast(tensors, {.rootRank = root}));
  });
}

char* dtensor_all_gather(const Backend* backend, const at::Tensor* input, const at::Tensor* output, Work** out) noexcept {
  return attempt([&] {
    at::Tensor from = *input, to = *output;
    *out = new Work((*backend)->_allgather_base(to, from));
  });
}

char* dtensor_all_to_all(const Backend* backend, size_t size, const at::Tensor* input, const int64_t* send,
                         const at::Tensor* output, const int64_t* receive, Work** out) noexcept {
  return attempt([&] {
    at::Tensor from = *input, to = *output;
    std::vector<int64_t> sent(send, send + size), received(receive, receive + size);
    *out = new Work((*backend)->alltoall_base(to, from, received, sent));
  });
}

char* dtensor_work_wait(const Work* work, int64_t limit, bool* done) noexcept {
  return attempt([&] {
    try {
      *done = (*work)->wait(Millis(limit));
    } catch (const std::exception&) {
      // Passing the limit throws too. Only completed work can have failed, and then it throws again.
      if (limit == 0) throw;
      *done = (*work)->isCompleted() && (*work)->wait();
    }
  });
}

bool dtensor_work_is_completed(const Work* work) noexcept {
  bool is_completed = false;
  dtensor::guarded([&] { is_completed = (*work)->isCompleted(); });
  return is_completed;
}

// c10d's timeout is no error here, since its clock runs on while the job is suspended.
char* dtensor_backend_check(const Backend* backend) noexcept {
  return attempt([&] {
    const auto error = (*backend)->getError();
    TORCH_CHECK(error == c10d::ErrorType::SUCCESS || error == c10d::ErrorType::TIMEOUT,
                "NCCL reports an error of the network or of a GPU; NCCL_DEBUG=WARN prints its cause");
  });
}

void dtensor_store_free(Store* store) noexcept { delete store; }
void dtensor_work_free(Work* work) noexcept { delete work; }

char* dtensor_backend_abort(const Backend* backend) noexcept {
  return attempt([&] { (*backend)->abort(); });
}

void dtensor_backend_free(Backend* backend) noexcept {
  free(attempt([&] { (*backend)->shutdown(); }));
  delete backend;
}

}  // extern "C"
