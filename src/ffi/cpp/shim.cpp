// What Rust calls in libtorch. Like all of the shim, it decides nothing. `ffi/sys.rs` declares the other side.

#include "shim.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

using namespace dtensor;
using torch::autograd::variable_list;

namespace {

static_assert(sizeof(IValue) == 16 && alignof(IValue) == 8, "Rust holds an IValue as two words");

enum Tag : int32_t { None, Bool, Int, Double, TensorTag, List, String, Device, Other };

struct Raw {
  int32_t tag;
  int64_t integer;
  double real;
  const void* pointer;
};

struct Info {
  const int64_t* sizes;
  const int64_t* strides;
  size_t ndim;
  int64_t offset;
  const void* payload;
  const void* identity;
  double value;
  int8_t dtype;
  uint8_t itemsize;
  int16_t device;
  bool strided;
  bool number;
  bool lazy;
};

struct Parameter {
  const char* name;
  const char* type;
  int64_t alias;
  bool written;
  bool out;
};

struct Schema {
  const char* name;
  const char* overload;
  const void* identity;
  size_t arguments, returns;
  bool pointwise, random, reshapes_in_place, composite, meta_kernel, shaped_by_data;
};

struct Closure final : torch::CustomClassHolder {
  Closure(void* state, void (*drop)(void*)) : state(state), drop(drop) {}
  ~Closure() override { drop(state); }
  void* state;
  void (*drop)(void*);
};

using Backward = Outcome (*)(void*, const IValue* grad, const IValue* saved, size_t, const bool* needed, size_t, IValue*);

struct Attachment {
  Tensor output;
  variable_list saved;
  c10::intrusive_ptr<Closure> closure;
  Backward backward;
};

// Gives a finished result a backward function that is written in Rust.
struct DTensorFunction : torch::autograd::Function<DTensorFunction> {
  static Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs, Attachment* attachment) {
    context->save_for_backward(attachment->saved);
    context->saved_data["closure"] = IValue::make_capsule(attachment->closure);
    context->saved_data["backward"] = reinterpret_cast<int64_t>(attachment->backward);
    context->saved_data["saves"] = !attachment->saved.empty();
    context->saved_data["inputs"] = static_cast<int64_t>(inputs.size());
    return attachment->output;
  }

  static variable_list backward(torch::autograd::AutogradContext* context, variable_list grads) {
    const size_t inputs = context->saved_data["inputs"].toInt();
    // Like libtorch's own functions, one that saves nothing can serve several backward passes.
    const auto tensors = context->saved_data["saves"].toBool() ? context->get_saved_variables() : variable_list();
    const std::vector<IValue> saved(tensors.begin(), tensors.end());
    c10::SmallVector<bool, 8> needed;
    for (size_t i = 0; i < inputs; ++i) needed.push_back(context->needs_input_grad(i));
    std::vector<IValue> results(inputs + 1);
    const IValue grad(grads[0]);
    auto* state = static_cast<Closure*>(context->saved_data["closure"].toCapsule().get())->state;
    auto backward = reinterpret_cast<Backward>(context->saved_data["backward"].toInt());
    checked(backward(state, &grad, saved.data(), saved.size(), needed.data(), inputs, results.data()));
    return c10::fmap(results, [](const IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); });
  }
};

// For a few words this loop is faster than the call of memcmp that `==` makes.
bool same(at::IntArrayRef a, at::IntArrayRef b) { return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::equal_to()); }

// In spite of its name, this method of libtorch releases nothing.
void forbid_reads(c10::StorageImpl& storage, const char* why) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(why);
}

// libtorch 2.11 has no method that undoes forbid_reads. An explicit instantiation may name its private flag.
void allow_reads(c10::StorageImpl& storage);
template <bool c10::StorageImpl::*forbidden> struct AllowReads {
  friend void allow_reads(c10::StorageImpl& storage) { storage.*forbidden = false; }
};
template struct AllowReads<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

using WeakImpl = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using Hook = Outcome (*)(const Tensor* leaf, const Tensor* grad, bool shared, IValue* out);

// Unlike a hook from Tensor::register_hook, this hook can keep the gradient and pass on none.
struct GradHook final : torch::autograd::FunctionPreHook {
  GradHook(const Tensor& leaf, Hook hook) : leaf(leaf.getIntrusivePtr()), hook(hook) {}
  variable_list operator()(const variable_list& grads) override {
    const Tensor alive(leaf.lock());
    if (!alive.defined() || !grads[0].defined()) return grads;
    IValue out;
    checked(hook(&alive, &grads[0], grads[0].use_count() > 1, &out));
    return {out.isTensor() ? out.toTensor() : Tensor()};
  }
  WeakImpl leaf;
  Hook hook;
};

// libtorch's own add_hook allows a leaf only one hook.
void add_leaf_hook(const Tensor& leaf, std::unique_ptr<torch::autograd::FunctionPreHook> hook) {
  torch::autograd::impl::materialize_autograd_meta(leaf)->hooks_.push_back(std::move(hook));
}

// A hook that changes no gradient. It only ties the lifetime of a Rust value to the leaf's.
struct OwningHook final : torch::autograd::FunctionPreHook {
  OwningHook(void* state, void (*drop)(void*)) : owned(state, drop) {}
  variable_list operator()(const variable_list& grads) override { return grads; }
  std::shared_ptr<void> owned;
};

// Frees a thread's objects and spares when the thread exits.
struct ThreadCleanup {
  ~ThreadCleanup() {
    this_thread.is_exiting = true;
    destroy_spare_wrappers();
    free_spare_blocks();
    delete std::exchange(this_thread.objects, nullptr);
  }
};

}  // namespace

void dtensor::set_up_thread() {
  this_thread.objects = new ThreadObjects;
  // A call from a destructor that runs after the cleanup gets new objects, which are leaked.
  if (this_thread.is_exiting) return;
  static thread_local ThreadCleanup cleanup;
  this_thread.room_for_spares = 1024;
}

void dtensor::record_exception() noexcept {
  auto& message = thread_objects().message;
  this_thread.unimplemented = false;
  try {
    throw;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    this_thread.unimplemented = dynamic_cast<const c10::NotImplementedError*>(&error);
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "libtorch threw an exception that is no std::exception";
  }
}

extern "C" {

// Errors

const char* dt_message() noexcept { return thread_objects().message.c_str(); }
bool dt_was_unimplemented() noexcept { return this_thread.unimplemented; }
void dt_set_message(const char* text, size_t length) noexcept { thread_objects().message.assign(text, length); }

// Values

void dt_value_read(const IValue* value, Raw* raw) noexcept {
  if (value->isTensor()) {
    *raw = {value->toTensor().defined() ? TensorTag : None, 0, 0, &value->toTensor()};
  } else if (value->isInt()) {
    *raw = {Int, value->toInt()};
  } else if (value->isNone()) {
    *raw = {None};
  } else if (value->isBool()) {
    *raw = {Bool, value->toBool()};
  } else if (value->isDouble()) {
    *raw = {Double, 0, value->toDouble()};
  } else if (value->isList()) {
    *raw = {List, static_cast<int64_t>(value->toListRef().size()), 0, value->toListRef().data()};
  } else if (value->isString()) {
    *raw = {String, static_cast<int64_t>(value->toStringRef().size()), 0, value->toStringRef().data()};
  } else if (value->isDevice()) {
    *raw = {Device, device_number(value->toDevice())};
  } else {
    *raw = {Other};
  }
}

bool dt_value_is_strided(const IValue* value) noexcept { return value->isTensor() && is_strided(*value->unsafeToTensorImpl()); }

void dt_value_new(IValue* out, const Raw* raw) noexcept {
  switch (raw->tag) {
    case Bool: new (out) IValue(raw->integer != 0); break;
    case Int: new (out) IValue(raw->integer); break;
    case Double: new (out) IValue(raw->real); break;
    case TensorTag: new (out) IValue(*static_cast<const Tensor*>(raw->pointer)); break;
    case List: new (out) IValue(at::IntArrayRef(static_cast<const int64_t*>(raw->pointer), raw->integer)); break;
    case String: new (out) IValue(std::string(static_cast<const char*>(raw->pointer), raw->integer)); break;
    case Device: new (out) IValue(c10::Device(raw->integer ? c10::kCPU : c10::kMeta)); break;
    default: new (out) IValue();
  }
}

void dt_value_clone(IValue* out, const IValue* value) noexcept { new (out) IValue(*value); }
void dt_value_drop(IValue* value) noexcept { value->~IValue(); }

// A list with the element type of `like`, or of tensors.
void dt_value_list(IValue* out, const IValue* like, const IValue* items, size_t count) noexcept {
  c10::impl::GenericList list(like ? like->toList().elementType() : c10::TypePtr(c10::TensorType::get()));
  list.reserve(count);
  for (size_t i = 0; i < count; ++i) list.push_back(items[i]);
  new (out) IValue(std::move(list));
}

bool dt_generator(IValue* out, const Tensor* like, uint64_t seed) noexcept {
  return guarded([&] {
    auto generator = at::globalContext().defaultGenerator(like->device()).clone();
    generator.set_current_seed(seed);
    *out = generator;
  });
}

// Ops

const OperatorHandle* dt_op_keep(const OperatorHandle* op) noexcept { return new OperatorHandle(*op); }

void dt_op_each(void* state, void (*visit)(void*, const OperatorHandle*)) noexcept {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (auto op = dispatcher.findSchema(name)) visit(state, &*op);
  }
}

void dt_op_schema(const OperatorHandle* op, Schema* out) noexcept {
  const auto& schema = op->schema();
  *out = {schema.name().c_str(), schema.overload_name().c_str(), &schema, schema.arguments().size(), schema.returns().size(),
          op->hasTag(at::Tag::pointwise), op->hasTag(at::Tag::nondeterministic_seeded), op->hasTag(at::Tag::inplace_view),
          op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) && !is_fused_on_cuda(*op), op->hasKernelForDispatchKey(DispatchKey::Meta),
          op->hasTag(at::Tag::dynamic_output_shape)};
}

// The type's text lasts until this thread's next call into the shim.
void dt_op_parameter(const OperatorHandle* op, bool returned, size_t index, Parameter* out) noexcept {
  const auto& argument = (returned ? op->schema().returns() : op->schema().arguments())[index];
  const c10::AliasInfo* alias = argument.alias_info();
  const bool written = alias && alias->isWrite();
  if (alias && !alias->containedTypes().empty()) alias = &alias->containedTypes()[0];
  const bool named = alias && !alias->beforeSets().empty();
  const auto& type = thread_objects().message = argument.type()->str();
  *out = {argument.name().c_str(), type.c_str(), named ? static_cast<int64_t>(c10::unique_t(*alias->beforeSets().begin())) : -1,
          written || (alias && alias->isWrite()), argument.is_out()};
}

// With `decompose`, runs the op's definition in terms of other ops.
bool dt_op_call(const OperatorHandle* op, bool decompose, const IValue* const* arguments, size_t count, IValue* returns) noexcept {
  auto& spare = thread_objects().spare_stack;
  torch::jit::Stack stack = std::move(spare);
  const bool ok = guarded([&] {
    for (size_t i = 0; i < count; ++i) stack.push_back(*arguments[i]);
    if (decompose) {
      const auto keys = {DispatchKey::CompositeImplicitAutograd, DispatchKey::CompositeExplicitAutograd,
                         DispatchKey::CompositeExplicitAutogradNonFunctional};
      const auto key = std::find_if(keys.begin(), keys.end(), [&](auto key) { return op->hasKernelForDispatchKey(key); });
      TORCH_CHECK(key != keys.end(), op->schema().name(), " is no composite");
      op->callBoxedForDispatchKey(*key, stack);
    } else {
      op->callBoxed(stack);
    }
    std::move(stack.begin(), stack.end(), returns);
  });
  stack.clear();
  spare = std::move(stack);
  return ok;
}

// Tensors

// A tensor whose metadata libtorch refuses to give, such as one with symbolic sizes, reads as not strided and on no device.
void dt_info(const Tensor* tensor, Info* out) noexcept {
  const auto& impl = *tensor->unsafeGetTensorImpl();
  try {
    const bool strided = is_strided(impl);
    const auto sizes = strided ? impl.sizes() : at::IntArrayRef();
    *out = {sizes.data(), strided ? impl.strides().data() : nullptr, sizes.size(), strided ? impl.storage_offset() : 0,
            payload_of(impl), &impl, impl.is_wrapped_number() ? number(*tensor) : NAN, static_cast<int8_t>(impl.dtype().toScalarType()),
            static_cast<uint8_t>(impl.dtype().itemsize()), device_number(impl.device()), strided, impl.is_wrapped_number(),
            impl.is_neg() || impl.is_conj() || impl._is_zerotensor()};
  } catch (...) {
    *out = {.payload = payload_of(impl), .identity = &impl, .value = NAN, .dtype = static_cast<int8_t>(at::ScalarType::Undefined), .device = -1};
  }
}

bool dt_has_strides(const IValue* tensor, const int64_t* strides, size_t ndim, int64_t offset) noexcept {
  if (!tensor->isTensor()) return false;
  const auto& impl = *tensor->unsafeToTensorImpl();
  try {
    return is_strided(impl) && impl.storage_offset() == offset && same(impl.strides(), {strides, ndim});
  } catch (...) {
    // Symbolic strides equal no numbers.
    return false;
  }
}

// A detached alias of `tensor`, which shares the version counter of `counter` if that is given.
bool dt_alias(IValue* out, const Tensor* tensor, const Tensor* counter) noexcept {
  return guarded([&] {
    const bool shared = counter && !counter->is_inference();
    const auto version = shared ? counter->unsafeGetTensorImpl()->version_counter() : c10::VariableVersion(0);
    *out = Tensor(tensor->unsafeGetTensorImpl()->shallow_copy_and_detach(version, true));
  });
}

// Zero for a tensor that counts no writes. An inference tensor stays without a counter when it is given other data.
int64_t dt_version(const Tensor* tensor) noexcept {
  const auto& counter = tensor->unsafeGetTensorImpl()->version_counter();
  return tensor->is_inference() || !counter.enabled() ? 0 : counter.current_version();
}

// The first element of a strided CPU tensor. Null if it has no memory that may be read.
const void* dt_host_memory(const Tensor* tensor) noexcept {
  const void* start = nullptr;
  if (tensor->is_cpu() && is_strided(*tensor->unsafeGetTensorImpl())) guarded([&] { start = tensor->const_data_ptr(); });
  return start;
}

// A tensor of the same geometry on the meta device.
bool dt_meta(IValue* out, const Tensor* tensor) noexcept {
  return guarded([&] {
    const int64_t room = tensor->storage().nbytes() / tensor->itemsize();
    Tensor meta = at::detail::empty_meta({room}, tensor->scalar_type());
    meta.unsafeGetTensorImpl()->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
    new (out) IValue(std::move(meta));
  });
}

// Storages

bool dt_storage_new(IValue* out, const IValue* like, size_t elements, const char* why) noexcept {
  return guarded([&] {
    const Tensor& tensor = like->toTensor();
    const c10::Device device = tensor.device();
    auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), elements * tensor.itemsize(), c10::DataPtr(nullptr, device), nullptr, false);
    forbid_reads(*storage, why);
    new (out) IValue(c10::Storage(std::move(storage)));
  });
}

// Resizes the storage and returns true, if nothing else holds the storage and `like` is a tensor on the same device.
bool dt_storage_reuse(const IValue* storage, const IValue* like, size_t elements) noexcept {
  auto* impl = static_cast<c10::StorageImpl*>(const_cast<void*>(storage->internalToPointer()));
  try {
    const Tensor& tensor = like->toTensor();
    if (c10::raw::intrusive_ptr::use_count(impl) != 1 || impl->device() != tensor.device()) return false;
    impl->set_nbytes(elements * tensor.itemsize());
    return true;
  } catch (...) {
    return false;
  }
}

void dt_storage_forbid(const IValue* storage, const char* why) noexcept { forbid_reads(*storage->toStorage().unsafeGetStorageImpl(), why); }

// Lets readers of the data pointer see the memory of `local`, which must then stay where it is.
bool dt_storage_expose(const IValue* storage, const Tensor* local) noexcept {
  return guarded([&] {
    // These calls can throw, so they come before any change.
    auto* impl = storage->toStorage().unsafeGetStorageImpl();
    const c10::Device device = local->device();
    void* memory = local->storage().mutable_data();

    auto* owner = new c10::Storage(local->storage());
    owner->unsafeGetStorageImpl()->set_resizable(false);
    allow_reads(*impl);
    impl->set_nbytes(owner->nbytes());
    impl->set_data_ptr_noswap({memory, owner, [](void* owner) { delete static_cast<c10::Storage*>(owner); }, device});
  });
}

// Frees the memory of a plain tensor and of all its views. Reading them then fails with `why`.
bool dt_memory_free(const Tensor* tensor, const char* why) noexcept {
  return guarded([&] {
    auto* impl = tensor->storage().unsafeGetStorageImpl();
    impl->set_data_ptr_noswap({nullptr, impl->device()});
    forbid_reads(*impl, why);
  });
}

// Undoes dt_memory_free. The new memory is uninitialised.
bool dt_memory_restore(const Tensor* tensor) noexcept {
  return guarded([&] {
    auto* impl = tensor->storage().unsafeGetStorageImpl();
    TORCH_CHECK(impl->allocator(), "the tensor's memory cannot be restored, since libtorch did not allocate it");
    const c10::DeviceGuard guard(tensor->device());
    auto memory = impl->allocator()->allocate(impl->nbytes());
    allow_reads(*impl);
    impl->set_data_ptr_noswap(std::move(memory));
  });
}

WeakImpl* dt_weak_new(const Tensor* tensor) noexcept { return new WeakImpl(tensor->getIntrusivePtr()); }
void dt_weak_get(IValue* out, const WeakImpl* weak) noexcept { new (out) IValue(Tensor(weak->lock())); }
void dt_weak_drop(WeakImpl* weak) noexcept { delete weak; }

// A weak reference to the storage of a strided tensor.
bool dt_weak_storage_new(c10::StorageImpl** out, const Tensor* tensor) noexcept {
  return guarded([&] { *out = tensor->storage().getWeakStorageImpl().release(); });
}

void dt_weak_storage_drop(c10::StorageImpl* weak) noexcept { c10::raw::weak_intrusive_ptr::decref(weak); }

// True if some tensor still holds the storage. If `why` is given, reading the storage fails with that message from now on.
bool dt_weak_storage_forbid(c10::StorageImpl* weak, const char* why) noexcept {
  const auto storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim(c10::raw::weak_intrusive_ptr::lock(weak));
  if (storage && why) forbid_reads(*storage, why);
  return storage.defined();
}

void dt_weak_storage_allow(c10::StorageImpl* weak) noexcept {
  const auto storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim(c10::raw::weak_intrusive_ptr::lock(weak));
  if (!storage) return;
  allow_reads(*storage);
  // Setting the pointer makes the storage look at its flags again.
  auto memory = std::move(storage->_mutable_data_ptr_no_checks());
  storage->set_data_ptr_noswap(std::move(memory));
}

// Autograd

int dt_backward_pass() noexcept { return torch::autograd::get_current_graph_task_id(); }
bool dt_grad_enabled() noexcept { return c10::GradMode::is_enabled(); }

// The identity of the leaf that a tensor is, or is a differentiable view of. Null if there is none.
const void* dt_leaf_of(const Tensor* tensor) noexcept {
  const c10::TensorImpl* leaf = nullptr;
  guarded([&] {
    const at::TensorBase& root = tensor->is_leaf() || !tensor->is_view() ? *tensor : tensor->_base();
    if (root.is_leaf()) leaf = root.unsafeGetTensorImpl();
  });
  return leaf;
}

// Walks the graph from `output` as far as the `inputs`. `reached` has a flag for each of those, and a last one for any other leaf.
bool dt_dependence(const Tensor* output, const IValue* inputs, bool* reached) noexcept {
  return guarded([&] {
    using torch::autograd::impl::gradient_edge;
    const auto stops = c10::fmap(inputs->toTensorVector(), [](const Tensor& input) { return gradient_edge(input); });
    torch::autograd::edge_list unvisited{gradient_edge(*output)};
    std::unordered_set<const torch::autograd::Node*> visited;
    while (!unvisited.empty()) {
      const auto edge = std::move(unvisited.back());
      unvisited.pop_back();
      if (!edge.is_valid()) continue;
      if (const auto stop = std::find(stops.begin(), stops.end(), edge); stop != stops.end()) {
        reached[stop - stops.begin()] = true;
      } else if (visited.insert(edge.function.get()).second) {
        const auto& next = edge.function->next_edges();
        reached[stops.size()] |= next.empty();
        unvisited.insert(unvisited.end(), next.begin(), next.end());
      }
    }
  });
}

void dt_set_grad(const Tensor* tensor, const Tensor* grad) noexcept { tensor->mutable_grad() = grad ? *grad : Tensor(); }

bool dt_attach(IValue* output, const IValue* inputs, const IValue* saved, void* state, void (*drop)(void*), Backward backward) noexcept {
  auto closure = c10::make_intrusive<Closure>(state, drop);
  return guarded([&] {
    Attachment attachment{output->toTensor(), saved->toTensorVector(), std::move(closure), backward};
    const auto tensors = inputs->toTensorVector();
    *output = DTensorFunction::apply(at::TensorList(tensors), &attachment);
  });
}

// Passes each gradient of a leaf through `hook`, whether or not the leaf requires one yet.
bool dt_hook_grad(const Tensor* leaf, Hook hook) noexcept {
  return guarded([&] { add_leaf_hook(*leaf, std::make_unique<GradHook>(*leaf, hook)); });
}

// Has a leaf own `state` for as long as it lives, whatever data it is given.
bool dt_keep_with(const Tensor* leaf, void* state, void (*drop)(void*)) noexcept {
  auto owning_hook = std::make_unique<OwningHook>(state, drop);
  return guarded([&] { add_leaf_hook(*leaf, std::move(owning_hook)); });
}

// The state that dt_keep_with gave a tensor first, or null.
const void* dt_kept_with(const Tensor* tensor) noexcept {
  const auto* meta = tensor->defined() ? torch::autograd::impl::get_autograd_meta(*tensor) : nullptr;
  if (!meta) return nullptr;
  for (const auto& hook : meta->hooks_) {
    if (const auto* owning_hook = dynamic_cast<const OwningHook*>(hook.get())) return owning_hook->owned.get();
  }
  return nullptr;
}

// Whether the running backward pass adds to the gradient of every leaf that it reaches, and returns none.
bool dt_backward_accumulates() noexcept {
  const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
  return chosen && chosen->empty();
}

// Has the running backward pass call `run` at its end, unless it fails.
bool dt_after_backward(void* state, void (*drop)(void*), Outcome (*run)(void*)) noexcept {
  const std::shared_ptr<void> owned(state, drop);
  return guarded([&] { torch::autograd::Engine::get_default_engine().queue_callback([owned, run] { checked(run(owned.get())); }); });
}

}  // extern "C"
