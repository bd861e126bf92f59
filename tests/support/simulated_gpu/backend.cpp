// The simulated GPU as a backend of torch, so that torch's own streams, events, futures and
// autograd engine run on it. An operator is the CPU's, queued on the current stream.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include "streams.h"

namespace simulated {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
constexpr auto KIND = c10::DeviceType::PrivateUse1;

int index_of(Device device) {
  TORCH_CHECK(device.index() < DEVICES, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

Stream& queue_of(const c10::Stream& stream) { return stream_of(stream.device_index(), stream.id()); }

Place end_of(const c10::Stream& stream) {
  Guard guard(lock);
  return queue_of(stream).end();
}

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(KIND, current_device); }
  // As with CUDA 12, choosing a device opens a context on it, and going back to one does not.
  void setDevice(Device device) const override {
    Guard guard(lock);
    current_stream(current_device = index_of(device));
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  c10::Stream numbered(Device device, int64_t id) const {
    return c10::Stream(c10::Stream::UNSAFE, Device(KIND, index_of(device)), id);
  }
  // torch's first question about CUDA's streams opens a context, too.
  c10::Stream getStream(Device on) const override {
    if (!controls.contexts) go_back();
    return numbered(on, current_ids[index_of(on)]);
  }
  c10::Stream getDefaultStream(Device device) const override { return numbered(device, 0); }
  c10::Stream getNewStream(Device device, int) const override {
    static std::atomic<int64_t> last = 0;
    return numbered(device, ++last);
  }
  c10::Stream getStreamFromGlobalPool(Device on, bool) const override { return getNewStream(on, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return numbered(stream.device(), std::exchange(current_ids[stream.device_index()], stream.id()));
  }
  // torch's CUDA events go back to the thread's device in the way that does open one.
  void go_back() const { setDevice(getDevice()); }
  void record(void** event, const c10::Stream& on, DeviceIndex, c10::EventFlag) const override {
    go_back();
    if (!*event) *event = new Place;
    *static_cast<Place*>(*event) = end_of(on);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    go_back();
    delete static_cast<Place*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    Guard guard(lock);
    go_back();
    if (event) queue_of(stream).steps.push_back({nullptr, *static_cast<Place*>(event), {}});
  }
  // The first query of an event runs nothing.
  bool queryEvent(void* event) const override {
    Guard guard(lock);
    Place& place = *static_cast<Place*>(event);
    bool may_run = std::exchange(place.was_polled, true) && !controls.is_frozen;
    return may_run ? reach(place) : has_passed(place);
  }
  bool queryStream(const c10::Stream& stream) const override {
    Guard guard(lock);
    return reach(end_of(stream));
  }
  void synchronizeEvent(void* event) const override {
    if (event) await(*static_cast<Place*>(event));
  }
  void synchronizeStream(const c10::Stream& stream) const override { await(end_of(stream)); }
  void synchronizeDevice(DeviceIndex device) const override {
    std::vector<Place> ends;
    {
      Guard guard(lock);
      for (auto& [key, stream] : streams)
        if (key.first == device) ends.push_back(stream.end());
    }
    for (auto& end : ends) await(end);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    Guard guard(lock);
    auto block = block_at(data.get());
    if (block && block->home != &queue_of(stream)) block->users.insert(&queue_of(stream));
  }
} runtime;

void check_room(size_t size) {
  TORCH_CHECK_WITH(OutOfMemoryError, int64_t(size) <= controls.largest_on_device,
                   "out of memory. Tried to allocate ", size, " bytes on sim:", current_device);
}

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Guard guard(lock);
    check_room(size);
    if (!size) return {nullptr, runtime.getDevice()};
    void* data = simulated::allocate(size, &current_stream(current_device));
    return {controls.is_reachable ? data : on_device(data), data, release, runtime.getDevice()};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Guard guard(lock);
    TORCH_CHECK(int64_t(size) <= controls.largest_pinned, "CUDA error: out of memory");
    if (!size) return {nullptr, Device(c10::kCPU)};
    if (!controls.contexts) current_stream(current_device);
    void* data = simulated::allocate(size, nullptr);
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_memory;

void resize_bytes(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard on(storage.device());
  Guard guard(lock);
  c10::DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes()))
    current_stream(current_device).add([to = block_at(fresh.get()), kept,
                                        from = block_at(storage.data())] {
      std::memcpy(to->data, from->data, kept);
    });
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.unsafeGetStorageImpl()->set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return controls.contexts >> device & 1; }
  bool isPinnedPtr(const void* data) const override { return block_at(data) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_bytes(storage, size);
  }
};

Tensor empty_on(std::optional<Device> device, std::optional<c10::ScalarType> dtype, auto make) {
  c10::DeviceGuard on(Device(KIND, index_of(device.value_or(Device(KIND)))));
  return make(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  return empty_on(device, dtype, [&](auto keys, auto type) {
    return at::detail::empty_generic(size, &device_memory, keys, type, format);
  });
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  return empty_on(device, dtype, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(size, stride, &device_memory, keys, type);
  });
}

void fit_storage(const Tensor& self) {
  size_t needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(),
                                                   self.storage_offset());
  if (self.numel() && needed > self.storage().nbytes()) resize_bytes(self.storage(), needed);
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size, std::optional<c10::MemoryFormat>) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  fit_storage(self);
  return self;
}

Tensor& set(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
            c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "the storage is on another device");
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  fit_storage(self);
  return self;
}

// A CPU tensor on the same bytes. It keeps them valid, but not from being poisoned.
Tensor alias(const Tensor& tensor) {
  const void* data = tensor.storage().data();
  TORCH_CHECK(data || !tensor.numel(), "the tensor's storage has been freed");
  using Hold = std::shared_ptr<Block>;
  c10::DataPtr held(on_host(data), new Hold(block_at(data)),
                    [](void* hold) { delete static_cast<Hold*>(hold); }, Device(c10::kCPU));
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(held)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  made._set_conj(tensor.is_conj());
  made._set_neg(tensor.is_neg());
  return made;
}

struct OnlyKernels : c10::impl::ForceDispatchKeyGuard {
  OnlyKernels()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set |
                                  c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  // Between host and device, CUDA takes memory for a copy of what does not lie alike on both.
  if (from.is_cpu() != to.is_cpu() && !(from.is_contiguous() && to.is_contiguous()) &&
      !(from.strides() == to.strides() && to.is_non_overlapping_and_dense()))
    check_room((to.is_cpu() ? from : to).nbytes());
  Place end;
  {
    Guard guard(lock);
    controls.copies_to_host += to.is_cpu();
    controls.copies_to_device += from.is_cpu();
    Stream& stream = current_stream((from.is_cpu() ? to : from).device().index());
    Stream& other = current_stream((to.is_cpu() ? from : to).device().index());
    stream.steps.push_back({[from = alias(from), to = alias(to)] {
      OnlyKernels only;
      to.copy_(from);
    }, other.end(), {}});
    other.steps.push_back({nullptr, end = stream.end(), {}});
  }
  const Tensor& host = to.is_cpu() ? to : from;
  if (host.is_cpu() && !(non_blocking && block_at(host.storage().data()))) await(end);
  return to;
}

void record_stream(Tensor& self, c10::Stream stream) {
  runtime.recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

Tensor copy_of_host_argument(const Tensor& tensor) {
  Tensor made = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    made.unsafeGetTensorImpl()->set_wrapped_number(true);
  return made;
}

// torch turns most operators into forms that write to tensors of the right size, and those are
// queued. The others make the host wait for the stream, as CUDA's do when a size depends on data.
void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  OnlyKernels only;
  auto& schema = op.schema();
  std::vector<c10::IValue> given = torch::jit::pop(*stack, schema.arguments().size()), arguments;
  std::vector<std::pair<Tensor, Tensor>> unsized;
  Device device = runtime.getDevice();
  bool can_wait = true;
  for (size_t at = 0; at < given.size(); at++) {
    auto* info = schema.arguments()[at].alias_info();
    arguments.push_back(map_tensors(given[at], [&](const Tensor& tensor) {
      if (tensor.is_cpu()) return copy_of_host_argument(tensor);
      device = tensor.device();
      if (!(info && info->isWrite()) || tensor.numel()) return alias(tensor);
      Tensor grows = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
      return unsized.emplace_back(tensor, grows).second;
    }));
    if (given[at].isDevice()) arguments.back() = Device(c10::kCPU);
  }
  for (auto& result : schema.returns()) can_wait &= result.alias_info() != nullptr;
  auto uploaded = [&](const Tensor& from) {
    return copy(from, empty(from.sizes(), from.scalar_type(), {}, device, {}, {}), false);
  };
  if (can_wait && unsized.empty()) {
    Guard guard(lock);
    current_stream(device.index()).add([op, arguments]() mutable {
      OnlyKernels only;
      op.callBoxed(&arguments);
    });
  } else {
    await(end_of(runtime.getStream(device)));
    op.callBoxed(&arguments);
    for (auto& [tensor, grown] : unsized) copy(grown, resize(tensor, grown.sizes(), {}), false);
  }
  for (size_t at = 0; at < schema.returns().size(); at++) {
    auto* info = schema.returns()[at].alias_info();
    if (!info) stack->push_back(map_tensors(arguments[at], uploaded));
    for (size_t each = 0; info && each < given.size(); each++)
      if (auto* other = schema.arguments()[each].alias_info(); other && *other == *info)
        stack->push_back(given[each]);
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", set);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("_copy_from", copy);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_operator>());
}

// The calls of CUDA's driver that share memory between processes, as cuda.h declares them.
struct IpcHandle { char path[64]; };
thread_local int pushed_contexts = 0;
auto& shared_files = *new std::map<uintptr_t, int>;

int map_file(uintptr_t* address, int file) {
  if (file < 0 || !pushed_contexts) return 201;  // CUDA_ERROR_INVALID_CONTEXT
  void* data = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Guard guard(lock);
  shared_files[*address = reinterpret_cast<uintptr_t>(on_device(data))] = file;
  return 0;
}

extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &runtime, 0; }
int cuCtxPushCurrent_v2(void* context) { return pushed_contexts++, context == &runtime ? 0 : 201; }
int cuCtxPopCurrent_v2(void**) { return pushed_contexts--, 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_INVALID_CONTEXT", 0; }
int cuMemAlloc_v2(uintptr_t* address, size_t size) {
  int file = memfd_create("simulated", MFD_CLOEXEC);
  return ftruncate(file, size) ? 2 : map_file(address, file);
}
int cuIpcGetMemHandle(IpcHandle* handle, uintptr_t address) {
  Guard guard(lock);
  snprintf(handle->path, sizeof handle->path, "/proc/%d/fd/%d", getpid(), shared_files.at(address));
  return 0;
}
int cuIpcOpenMemHandle_v2(uintptr_t* address, IpcHandle handle, unsigned) {
  return map_file(address, controls.refuses_ipc ? -1 : open(handle.path, O_RDWR | O_CLOEXEC));
}
int cuIpcCloseMemHandle(uintptr_t address) {
  for (int device = 0; device < DEVICES; device++) runtime.synchronizeDevice(device);
  Guard guard(lock);
  int file = shared_files.extract(address).mapped();
  return munmap(on_host(reinterpret_cast<void*>(address)), lseek(file, 0, SEEK_END)) | close(file);
}

Controls* simulated_start() {
  c10::impl::registerDeviceGuard(KIND, &runtime);
  c10::SetAllocator(KIND, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return &controls;
}

// Nothing more runs on the current stream until `controls.is_stalled` is cleared.
void simulated_stall() {
  Guard guard(lock);
  controls.is_stalled = true;
  current_stream(current_device).steps.push_back({nullptr, {}, Clock::now() + LONGEST_STALL});
}
}

}  // namespace simulated
