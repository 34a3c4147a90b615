// Lets Rust redirect the files that tch's writers create. `ffi/writers.rs` is the other side, and gives the reasons.
//
// A function that the program defines is linked in place of a shared library's function of the same name.

#include "shim.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/serialize/output-archive.h>

#include <cstring>
#include <fstream>

using namespace dtensor;

using Write = bool (*)(const void* state, const char* path);

// `open` and `close` return false to leave the call to the C library.
struct Writers {
  bool (*open)(const char* path, int flags, int* result);
  bool (*close)(int fd, int* result);
  void (*write_failed)(int fd);
  void (*before_rename)();
  Outcome (*replace)(const char* path, const void* state, Write write);
};
extern "C" const Writers dtensor_writers;

namespace {

// Records a failed write and hides it from libtorch, which would throw from a destructor and so abort.
struct ArchiveFile final : std::filebuf {
  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    if (!error && std::filebuf::xsputn(bytes, count) != count) error = errno ? errno : EIO;
    return count;
  }
  int error = 0;
};

template <class Save>
void save_archive(const std::string& path, const Save& save) {
  const Write write = [](const void* state, const char* path) noexcept {
    return guarded([&] {
      ArchiveFile file;
      TORCH_CHECK(file.open(path, std::ios::out | std::ios::binary), "cannot open ", path, ": ", strerror(errno));
      std::ostream stream(&file);
      (*static_cast<const Save*>(state))(stream);
      TORCH_CHECK(!file.error && file.close(), "cannot write ", path, ": ", strerror(file.error ? file.error : errno));
    });
  };
  checked(dtensor_writers.replace(path.c_str(), &save, write));
}

}  // namespace

// `Tensor::save`, `Tensor::save_multi` and `VarStore::save` end here.
void torch::serialize::OutputArchive::save_to(const std::string& path) {
  save_archive(path, [&](std::ostream& stream) { save_to(stream); });
}

// `CModule::save` ends here.
void torch::jit::Module::save(const std::string& path, const ExtraFilesMap& extra) const {
  save_archive(path, [&](std::ostream& stream) { save(stream, extra); });
}

extern "C" {

// Rust's `std::fs` calls these. They are hidden, so that shared libraries go on calling the C library's. None throws, but the first
// three are cancellation points, through which the C library must be able to unwind a thread of C code.
[[gnu::visibility("hidden")]] int dt_open(const char* path, int flags, mode_t mode) noexcept(false) __asm__("open64");
[[gnu::visibility("hidden")]] ssize_t dt_write(int fd, const void* bytes, size_t count) noexcept(false) __asm__("write");
[[gnu::visibility("hidden")]] int dt_close(int fd) noexcept(false) __asm__("close");
[[gnu::visibility("hidden")]] int dt_rename(const char* from, const char* to) noexcept __asm__("rename");

int dt_open(const char* path, int flags, mode_t mode) noexcept(false) {
  static auto* const original = shadowed<int(const char*, int, ...)>("open64");
  int result;
  return dtensor_writers.open(path, flags, &result) ? result : original(path, flags, mode);
}

ssize_t dt_write(int fd, const void* bytes, size_t count) noexcept(false) {
  static auto* const original = shadowed<ssize_t(int, const void*, size_t)>("write");
  const ssize_t written = original(fd, bytes, count);
  if (written < 0 && errno != EINTR && errno != EAGAIN) {
    const int cause = errno;
    dtensor_writers.write_failed(fd);
    errno = cause;
  }
  return written;
}

int dt_close(int fd) noexcept(false) {
  static auto* const original = shadowed<int(int)>("close");
  int result;
  return dtensor_writers.close(fd, &result) ? result : original(fd);
}

int dt_rename(const char* from, const char* to) noexcept {
  static auto* const original = shadowed<int(const char*, const char*)>("rename");
  dtensor_writers.before_rename();
  return original(from, to);
}

}  // extern "C"
