// Makes wrappers. `ffi/wrapper.rs` is the other side.

#include "shim.h"

using namespace dtensor;

namespace {

struct Geometry {
  const int64_t* sizes;
  const int64_t* strides;
  size_t ndim;
  int64_t offset;
};

// A wrapper takes four allocations, so each thread keeps some that have been dropped, and reuses them.
//
// The class overrides nothing that ops see: a plain TensorImpl that takes over a wrapper's metadata is a wrapper too.
class Wrapper final : public c10::TensorImpl {
 public:
  // Takes over the payload, unless it throws.
  static Tensor make(TensorImpl& local, c10::Storage storage, const TensorImpl& model, const Payload& payload, bool top) {
    // The meta bit makes backward formulas treat the wrapper as a subclass, which they never write into a plain tensor.
    auto keys = local.key_set() | DispatchKeySet({kLow, kHigh}) | DispatchKeySet(c10::BackendComponent::MetaBit);
    if (top) keys = keys.add(kTop);
    // For an inference tensor only libtorch's constructor knows the keys, and whether to count writes.
    Wrapper* wrapper = local.is_inference() ? nullptr : take_spare();
    if (wrapper) {
      wrapper->revive(std::move(storage), keys, local.dtype());
    } else {
      wrapper = new Wrapper(std::move(storage), keys, local.dtype());
    }
    Tensor tensor(c10::intrusive_ptr<TensorImpl, c10::UndefinedTensorImpl>::unsafe_steal_from_new(wrapper));
    wrapper->copy_geometry(model);
    wrapper->meta()->payload = payload;
    return tensor;
  }

  static void destroy_spares() {
    while (auto* wrapper = take_spare()) destroy(wrapper);
    this_thread.room_for_spares = 0;
  }

  void operator delete(Wrapper* wrapper, std::destroying_delete_t) {
    // Emptying one wrapper can drop others, so the room is read last.
    if (!wrapper->empty() || this_thread.room_for_spares == 0) return destroy(wrapper);
    wrapper->next_ = std::exchange(this_thread.spare_wrappers, wrapper);
    --this_thread.room_for_spares;
  }
  // For a constructor that throws.
  void operator delete(void* memory) { ::operator delete(memory); }

 private:
  Wrapper(c10::Storage&& storage, DispatchKeySet keys, caffe2::TypeMeta dtype) : TensorImpl(std::move(storage), keys, dtype) {
    // This gives the thread room for spares.
    thread_objects();
    set_backend_meta(c10::make_intrusive<Meta>());
  }

  static Wrapper* take_spare() {
    auto* spare = static_cast<Wrapper*>(this_thread.spare_wrappers);
    if (!spare) return nullptr;
    ++this_thread.room_for_spares;
    this_thread.spare_wrappers = spare->next_;
    return spare;
  }

  static void destroy(Wrapper* wrapper) {
    wrapper->~Wrapper();
    ::operator delete(wrapper);
  }

  Meta* meta() { return static_cast<Meta*>(extra_meta_->backend_meta_.get()); }

  // Releases all that the wrapper holds. False if the wrapper cannot be reused: it has become a plain tensor, or a copy shares
  // its payload.
  bool empty() {
    if (!key_set_.has(kHigh)) return false;
    if (autograd_meta()) set_autograd_meta(nullptr);
    if (extra_meta_->backend_meta_.use_count() != 1) return false;
    storage_ = {};
    if (!version_counter_.unique()) version_counter_ = {};
    meta()->clear();
    return true;
  }

  void revive(c10::Storage&& storage, DispatchKeySet keys, caffe2::TypeMeta dtype) {
    device_opt_ = storage.device();
    storage_ = std::move(storage);
    key_set_ = keys;
    data_type_ = dtype;
    is_wrapped_number_ = false;
    allow_tensor_metadata_change_ = true;
    if (version_counter_.enabled()) {
      version_counter_.set_version(0);
    } else {
      version_counter_ = c10::VariableVersion(0);
    }
  }

  // As set_sizes_and_strides, but copies numel and the contiguity flags and does not compute them again.
  void copy_geometry(const TensorImpl& model) {
    sizes_and_strides_ = model.*&Wrapper::sizes_and_strides_;
    storage_offset_ = model.*&Wrapper::storage_offset_;
    numel_ = model.*&Wrapper::numel_;
    is_contiguous_ = model.is_contiguous_default(at::MemoryFormat::Contiguous);
    is_channels_last_contiguous_ = model.is_contiguous_default(at::MemoryFormat::ChannelsLast);
    is_channels_last_3d_contiguous_ = model.is_contiguous_default(at::MemoryFormat::ChannelsLast3d);
    is_channels_last_ = model.is_strides_like_default(at::MemoryFormat::ChannelsLast);
    is_channels_last_3d_ = model.is_strides_like_default(at::MemoryFormat::ChannelsLast3d);
    is_non_overlapping_and_dense_ = model.is_non_overlapping_and_dense();
  }

  // The next in the thread's list of spares.
  TensorImpl* next_;
};

// libtorch has no way to take a tensor's autograd metadata from it. An explicit instantiation may name a private member.
using AutogradMetaField = std::unique_ptr<c10::AutogradMetaInterface> c10::TensorImpl::*;
AutogradMetaField autograd_meta_field();

template <AutogradMetaField field>
struct ExposeField {
  friend AutogradMetaField autograd_meta_field() { return field; }
};
template struct ExposeField<&c10::TensorImpl::autograd_meta_>;

}  // namespace

void dtensor::destroy_spare_wrappers() { Wrapper::destroy_spares(); }

extern "C" {

// A tensor that has a geometry and nothing else.
bool dt_template(IValue* out, const Geometry* geometry) noexcept {
  return guarded([&] {
    auto impl = c10::make_intrusive<c10::TensorImpl>(DispatchKeySet(DispatchKey::Meta), caffe2::TypeMeta::Make<uint8_t>(), c10::Device(c10::kMeta));
    impl->set_sizes_and_strides(at::IntArrayRef(geometry->sizes, geometry->ndim), at::IntArrayRef(geometry->strides, geometry->ndim), geometry->offset);
    new (out) IValue(Tensor(std::move(impl)));
  });
}

// A wrapper with the dtype and device of `local`, and its storage and geometry unless others are given.
[[gnu::flatten]] bool dt_wrap(IValue* out, const IValue* local, const IValue* storage, const IValue* model, const Payload* payload, bool top) noexcept {
  return guarded([&] {
    auto& inner = *local->toTensor().unsafeGetTensorImpl();
    new (out) IValue(Wrapper::make(inner, storage ? storage->toStorage() : inner.storage(), model ? *model->unsafeToTensorImpl() : inner, *payload, top));
  });
}

// Gives `tensor` all of `value`, with its place in autograd's graph. If anything else holds that tensor, it becomes a view of it.
bool dt_become(const Tensor* tensor, const IValue* value) noexcept {
  return guarded([&] {
    const Tensor& source = value->toTensor();
    const c10::AutoGradMode differentiable(true);
    const Tensor donor = source.use_count() == 1 ? source : source.alias();
    auto& impl = *tensor->unsafeGetTensorImpl();
    impl.shallow_copy_from(source.getIntrusivePtr());
    impl.set_version_counter(source.unsafeGetTensorImpl()->version_counter());
    impl.set_autograd_meta(std::move(donor.unsafeGetTensorImpl()->*autograd_meta_field()));
  });
}

bool dt_borrows_memory(const Tensor* tensor) noexcept { return !tensor->unsafeGetTensorImpl()->unsafe_storage().allocator(); }

// All bytes of a storage as a tensor, which is undefined if nothing holds the storage.
bool dt_weak_storage_bytes(IValue* out, c10::StorageImpl* weak) noexcept {
  return guarded([&] {
    auto storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim(c10::raw::weak_intrusive_ptr::lock(weak));
    if (!storage) return;
    const int64_t size = storage->nbytes();
    const DispatchKeySet keys(c10::computeDispatchKey(at::kByte, at::kStrided, storage->device()));
    auto bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)), keys, caffe2::TypeMeta::Make<uint8_t>());
    bytes.unsafeGetTensorImpl()->set_sizes_contiguous({size});
    *out = std::move(bytes);
  });
}

size_t dt_storage_users(const Tensor* tensor) noexcept { return tensor->unsafeGetTensorImpl()->unsafe_storage().use_count(); }

// Asking tch for a data pointer would end a lazy clone's sharing.
bool dt_same_memory(const Tensor* a, const Tensor* b) noexcept {
  bool same = false;
  guarded([&] { same = a->storage().data() == b->storage().data(); });
  return same;
}

}  // extern "C"
