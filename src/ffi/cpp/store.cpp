// Offers a store that is written in Rust to c10d. `ffi/store.rs` is the other side.

#include "shim.h"

#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

using namespace dtensor;

namespace {

using Bytes = std::vector<uint8_t>;

// `start` is null for no value.
struct Span {
  const void* start = nullptr;
  size_t length = 0;
};

struct StoreCalls {
  Outcome (*get)(const void* state, const char* key, void* out, void (*assign)(void* out, Span value));
  Outcome (*set)(const void* state, const char* key, Span expected, Span value);
  Outcome (*add)(const void* state, const char* key, int64_t amount, int64_t* sum);
  void (*drop)(void* state);
};

class RustStore final : public c10d::Store {
 public:
  RustStore(void* state, const StoreCalls& calls) : state_(state, calls.drop), calls_(calls) {}

  // The copy shares the connection, which no call blocks.
  c10::intrusive_ptr<Store> clone() override { return c10::make_intrusive<RustStore>(*this); }

  void set(const std::string& key, const Bytes& value) override { checked(calls_.set(state_.get(), key.c_str(), {}, span(value))); }

  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& value) override {
    checked(calls_.set(state_.get(), key.c_str(), span(expected), span(value)));
    return find(key).value_or(expected);
  }

  bool deleteKey(const std::string& key) override {
    const bool existed = find(key).has_value();
    checked(calls_.set(state_.get(), key.c_str(), {}, {}));
    return existed;
  }

  int64_t add(const std::string& key, int64_t amount) override {
    int64_t sum;
    checked(calls_.add(state_.get(), key.c_str(), amount, &sum));
    return sum;
  }

  Bytes get(const std::string& key) override { return await(key, timeout_); }

  bool check(const std::vector<std::string>& keys) override {
    return std::all_of(keys.begin(), keys.end(), [&](const auto& key) { return find(key).has_value(); });
  }

  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) override {
    for (const auto& key : keys) await(key, timeout);
  }

  int64_t getNumKeys() override { C10_THROW_ERROR(NotImplementedError, "this store does not count its keys"); }

 private:
  static Span span(const Bytes& bytes) { return {bytes.empty() ? "" : static_cast<const void*>(bytes.data()), bytes.size()}; }

  std::optional<Bytes> find(const std::string& key) {
    std::optional<Bytes> found;
    checked(calls_.get(state_.get(), key.c_str(), &found, [](void* out, Span value) noexcept {
      const auto* start = static_cast<const uint8_t*>(value.start);
      static_cast<std::optional<Bytes>*>(out)->emplace(start, start + value.length);
    }));
    return found;
  }

  Bytes await(const std::string& key, std::chrono::milliseconds timeout) {
    using Clock = std::chrono::steady_clock;
    for (const auto began = Clock::now();;) {
      if (auto value = find(key)) return std::move(*value);
      const auto waited = Clock::now() - began;
      TORCH_CHECK(timeout == kNoTimeout || waited < timeout, "no rank has set ", key, " in the store");
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 4, std::chrono::milliseconds(100)));
    }
  }

  std::shared_ptr<void> state_;
  StoreCalls calls_;
};

}  // namespace

extern "C" c10::intrusive_ptr<c10d::Store>* dtensor_rust_store(void* state, const StoreCalls* calls) noexcept {
  return new c10::intrusive_ptr<c10d::Store>(c10::make_intrusive<RustStore>(state, *calls));
}
