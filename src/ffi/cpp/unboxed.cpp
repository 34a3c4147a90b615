// The fast path: kernels at the low key for the commonest signatures, which hand Rust a call without boxing it. They decide nothing.
// `ffi/unboxed.rs` is the other side.

#include "shim.h"

#include <ATen/Operators.h>
#include <torch/library.h>

using namespace dtensor;

namespace {

constexpr size_t kArguments = 8, kWords = 128;

// What takes an argument's place: a local tensor in an IValue, or a list of sizes. Null leaves the argument.
struct Substitute {
  const void* data;
  size_t length;
};

struct UnboxedCall {
  // By position; null for all but wrappers.
  const void* payloads[kArguments] = {};
  // By position; null for all but plain tensors that do not stand for numbers.
  const Tensor* plain[kArguments] = {};
  size_t position = 0;
  // Every fact of the arguments but the tensors' values and the numbers. More than kWords means that some are missing.
  size_t word_count = 0;
  int64_t words[kWords];
  size_t number_count = 0;
  double numbers[kArguments];
  const void* arguments;
  bool (*run)(const void* arguments, const Substitute*, IValue* results) noexcept;
  bool (*box)(const void* arguments, IValue* out) noexcept;
};

using UnboxedHandler = Outcome (*)(const void* op, UnboxedCall*, IValue* results);
UnboxedHandler handler;

// An op that may take the fast path, and the value that the handler then gets as its first argument.
struct Candidate {
  const OperatorHandle* handle;
  const void* op;
};

void give_up(UnboxedCall& call) { call.word_count = kWords + 1; }

// Describes arguments. Each description ends where its first word says, so no two calls of an op give the same words.
template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
C10_ALWAYS_INLINE void write(UnboxedCall& call, T value) {
  if (call.word_count < kWords) call.words[call.word_count] = static_cast<int64_t>(value);
  ++call.word_count;
}

void write(UnboxedCall& call, double value) { call.numbers[call.number_count++] = value; }
void write(UnboxedCall& call, c10::Device device) { write(call, device_number(device)); }
void write(UnboxedCall& call, const c10::SymInt& value) { value.is_heap_allocated() ? give_up(call) : write(call, value.as_int_unchecked()); }

[[gnu::flatten]] void write(UnboxedCall& call, const at::Scalar& value) {
  if (value.isComplex() || value.isSymbolic()) return give_up(call);
  write(call, value.type());
  write(call, value.toDouble());
}

[[gnu::flatten]] void write(UnboxedCall& call, const Tensor& tensor) {
  if (!tensor.defined()) return write(call, -1);
  const auto& impl = *tensor.unsafeGetTensorImpl();
  call.payloads[call.position] = payload_of(impl);
  if (!call.payloads[call.position] && !impl.is_wrapped_number()) call.plain[call.position] = &tensor;
  if (!is_strided(impl)) return give_up(call);
  const auto sizes = impl.sizes(), strides = impl.strides();
  const size_t start = call.word_count;
  if ((call.word_count += 2 + 2 * sizes.size()) > kWords) return;
  int64_t* word = call.words + start;
  *word++ = sizes.size() << 32 | impl.is_wrapped_number() << 24 | static_cast<uint16_t>(device_number(impl.device())) << 8 |
            static_cast<uint8_t>(impl.dtype().toScalarType());
  *word++ = impl.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    *word++ = sizes[dim];
    *word++ = strides[dim];
  }
  if (impl.is_wrapped_number()) write(call, number(tensor));
}

template <class T>
  requires requires(T list) { list.begin(); }
void write(UnboxedCall& call, const T& list) {
  static_assert(std::is_integral_v<typename T::value_type> || std::is_same_v<typename T::value_type, c10::SymInt>);
  write(call, list.size());
  for (const auto& item : list) write(call, item);
}

template <class T>
  requires requires(T optional) { optional.has_value(); }
void write(UnboxedCall& call, const T& optional) {
  write(call, optional.has_value());
  if (optional.has_value()) write(call, *optional);
}

template <class T>
const T& substituted(const T& argument, Substitute) { return argument; }

C10_ALWAYS_INLINE const Tensor& substituted(const Tensor& argument, Substitute with) {
  return with.data ? static_cast<const IValue*>(with.data)->toTensor() : argument;
}

Tensor& substituted(Tensor& argument, Substitute with) { return const_cast<Tensor&>(substituted(std::as_const(argument), with)); }

std::optional<Tensor> substituted(const std::optional<Tensor>& argument, Substitute with) {
  return with.data ? static_cast<const IValue*>(with.data)->toTensor() : argument;
}

c10::SymIntArrayRef substituted(c10::SymIntArrayRef argument, Substitute with) {
  return with.data ? c10::fromIntArrayRefSlow({static_cast<const int64_t*>(with.data), with.length}) : argument;
}

at::IntArrayRef substituted(at::IntArrayRef argument, Substitute with) {
  return with.data ? at::IntArrayRef(static_cast<const int64_t*>(with.data), with.length) : argument;
}

Tensor taken(IValue& value) { return value.isTensor() ? std::move(value).toTensor() : Tensor(); }

template <class Signature>
struct Kernel;

template <class Result, class... Args>
struct Kernel<Result(Args...)> {
  static_assert(sizeof...(Args) <= kArguments);
  using Handle = c10::TypedOperatorHandle<Result(Args...)>;
  struct Arguments {
    const Handle& handle;
    DispatchKeySet keys;
    std::tuple<Args&...> values;
  };
  // An in-place op returns its first argument.
  static constexpr bool kInPlace = std::is_reference_v<Result>;
  static constexpr size_t kResults = [] {
    if constexpr (requires { std::tuple_size<Result>::value; }) return std::tuple_size_v<Result>;
    else return size_t{1};
  }();

  static torch::CppFunction of(Candidate candidate) {
    return torch::CppFunction([handle = candidate.handle->typed<Result(Args...)>(), op = candidate.op](DispatchKeySet keys, Args... args) -> Result {
      return call(handle, op, keys, args...);
    });
  }

  static C10_ALWAYS_INLINE Result call(const Handle& handle, const void* op, DispatchKeySet keys, Args&... args) {
    const Arguments arguments{handle, keys, {args...}};
    UnboxedCall call;
    call.arguments = &arguments;
    call.run = run;
    call.box = box;
    ((write(call, args), ++call.position), ...);
    std::array<IValue, kResults> results;
    const OnLocalTensors guard;
    checked(handler(op, &call, results.data()));
    if constexpr (kInPlace) return std::get<0>(arguments.values);
    else return std::apply([](auto&... values) { return Result(taken(values)...); }, results);
  }

  static bool run(const void* arguments, const Substitute* with, IValue* results) noexcept {
    return guarded([&] {
      const auto& given = *static_cast<const Arguments*>(arguments);
      // The local tensors have the keys of their wrappers, except the keys that mark a wrapper.
      const auto keys = (given.keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kLow)).remove_backend(c10::BackendComponent::MetaBit);
      const auto call = [&]<size_t... I>(std::index_sequence<I...>) -> Result {
        return given.handle.redispatch(keys, substituted(std::get<I>(given.values), with[I])...);
      };
      const auto all = std::index_sequence_for<Args...>();
      if constexpr (kInPlace) call(all);
      else if constexpr (kResults == 1) *results = call(all);
      else std::apply([&](auto&&... tensors) { ((*results++ = std::move(tensors)), ...); }, call(all));
    });
  }

  static bool box(const void* arguments, IValue* out) noexcept {
    return guarded([&] {
      std::apply([&](auto&... values) { ((*out++ = IValue(values)), ...); }, static_cast<const Arguments*>(arguments)->values);
    });
  }
};

bool have_same_types(const std::vector<c10::Argument>& a, const std::vector<c10::Argument>& b) {
  const auto is_written = [](const c10::Argument& it) { return it.alias_info() && it.alias_info()->isWrite(); };
  return std::ranges::equal(a, b, [&](auto& a, auto& b) { return *a.real_type() == *b.real_type() && is_written(a) == is_written(b); });
}

// Gives a kernel to each candidate that has the signature of one of `Examples`.
template <class... Examples>
void install(c10::ArrayRef<Candidate> candidates) {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", kLow, __FILE__, __LINE__);
  const std::pair<OperatorHandle, torch::CppFunction (*)(Candidate)> kernels[] = {
      {c10::Dispatcher::singleton().findSchemaOrThrow(Examples::name, Examples::overload_name), Kernel<typename Examples::schema>::of}...};
  for (const Candidate candidate : candidates) {
    const auto& schema = candidate.handle->schema();
    const auto* found = std::ranges::find_if(kernels, [&](const auto& kernel) {
      const auto& example = kernel.first.schema();
      return have_same_types(schema.arguments(), example.arguments()) && have_same_types(schema.returns(), example.returns());
    });
    if (found != std::end(kernels)) library->impl(c10::toString(schema.operator_name()).c_str(), found->second(candidate));
  }
}

bool refuse() noexcept {
  return guarded([] { TORCH_CHECK(false, "the call is only a description"); });
}

}  // namespace

extern "C" {

bool dt_install_unboxed(UnboxedHandler handle, const Candidate* candidates, size_t count) noexcept {
  using namespace at::_ops;
  handler = handle;
  return guarded([&] {
    install<neg, mul_Tensor, mul_Scalar, add_Tensor, add_Scalar, where_self, at::_ops::clamp, gelu, gelu_backward, at::_ops::clone,
            _to_copy, zero_, mul__Tensor, mul__Scalar, add__Tensor, add__Scalar, at::_ops::addcmul, addcmul_, at::_ops::roll, copy_, addmm, sum_dim_IntList, _softmax,
            _softmax_backward_data, cumsum, max_dim, native_layer_norm, native_layer_norm_backward, view, expand, unsqueeze,
            transpose_int, permute, slice_Tensor, select_int>({candidates, count});
  });
}

// Shows `look` the description of a call of `op` on two tensors. Such a call cannot be run or boxed.
bool dt_describe(UnboxedHandler look, const void* op, const Tensor* a, const Tensor* b) noexcept {
  return guarded([&] {
    UnboxedCall call;
    call.run = [](const void*, const Substitute*, IValue*) noexcept { return refuse(); };
    call.box = [](const void*, IValue*) noexcept { return refuse(); };
    for (const Tensor* tensor : {a, b}) {
      write(call, *tensor);
      ++call.position;
    }
    checked(look(op, &call, nullptr));
  });
}

}  // extern "C"
