// Lets Rust redirect the files that tch's writers create. `ffi/writers.rs` is the other side, and gives the reasons.
//
// A function that the program defines is linked in place of a shared library's function of the same name.

#include "shim.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/serialize/output-archive.h>

#include <atomic>
#include <cstring>
#include <fstream>

using namespace dtensor;

namespace {

using Write = bool (*)(const void* state, const char* path);

// `open` and `close` return false to leave the call to the C library.
struct Writers {
  bool (*open)(const char* path, int flags, int* result);
  bool (*close)(int fd, int* result);
  void (*write_failed)(int fd);
  void (*read_refused)();
  void (*op_failed)();
  Outcome (*replace)(const char* path, const void* state, Write write);
};
std::atomic<const Writers*> writers;

// Notes a failed write in place of reporting it. libtorch would throw from a destructor, and so abort.
struct ArchiveFile final : std::filebuf {
  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    if (!error && std::filebuf::xsputn(bytes, count) != count) error = errno ? errno : EIO;
    return count;
  }
  int error = 0;
};

template <class Save>
void save_archive(const std::string& path, const Save& save) {
  const Write write = [](const void* state, const char* path) {
    return guarded([&] {
      ArchiveFile file;
      TORCH_CHECK(file.open(path, std::ios::out | std::ios::binary), "cannot open ", path, ": ", strerror(errno));
      std::ostream stream(&file);
      (*static_cast<const Save*>(state))(stream);
      TORCH_CHECK(!file.error && file.close(), "cannot write ", path, ": ", strerror(file.error ? file.error : errno));
    });
  };
  const Writers* rust = writers;
  checked(rust ? rust->replace(path.c_str(), &save, write) : write(&save, path.c_str()) ? Done : Failed);
}

}  // namespace

// `Tensor::save`, `Tensor::save_multi` and `VarStore::save` end here.
void torch::serialize::OutputArchive::save_to(const std::string& path) {
  save_archive(path, [&](std::ostream& stream) { save_to(stream); });
}

// And `CModule::save` here.
void torch::jit::Module::save(const std::string& path, const ExtraFilesMap& extra) const {
  save_archive(path, [&](std::ostream& stream) { save(stream, extra); });
}

void dtensor::report_failed_op() {
  if (const Writers* rust = writers) rust->op_failed();
}

void c10::StorageImpl::throw_data_ptr_access_error() const {
  static auto* const original = shadowed<void(const StorageImpl*)>("_ZNK3c1011StorageImpl27throw_data_ptr_access_errorEv");
  if (const Writers* rust = writers) rust->read_refused();
  original(this);
  std::terminate();
}

extern "C" {

void dt_install_writers(const Writers* given) { writers = given; }

// Rust's `File` calls these three. They are hidden, so that shared libraries go on calling the C library's.
[[gnu::visibility("hidden")]] int dt_open(const char* path, int flags, mode_t mode) __asm__("open64");
[[gnu::visibility("hidden")]] ssize_t dt_write(int fd, const void* bytes, size_t count) __asm__("write");
[[gnu::visibility("hidden")]] int dt_close(int fd) __asm__("close");

int dt_open(const char* path, int flags, mode_t mode) {
  static auto* const original = shadowed<int(const char*, int, ...)>("open64");
  const Writers* rust = writers;
  int result;
  return rust && rust->open(path, flags, &result) ? result : original(path, flags, mode);
}

ssize_t dt_write(int fd, const void* bytes, size_t count) {
  static auto* const original = shadowed<ssize_t(int, const void*, size_t)>("write");
  const ssize_t written = original(fd, bytes, count);
  if (const Writers* rust = writers; rust && written < 0 && errno != EINTR && errno != EAGAIN) {
    const int cause = errno;
    rust->write_failed(fd);
    errno = cause;
  }
  return written;
}

int dt_close(int fd) {
  static auto* const original = shadowed<int(int)>("close");
  const Writers* rust = writers;
  int result;
  return rust && rust->close(fd, &result) ? result : original(fd);
}

}  // extern "C"
