// The part of the stand-in accelerator that torch accepts only from C++: memory, views, generators,
// streams and events. Arithmetic and counting are in Python.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

// Python reads and sets these through ctypes.
extern "C" {
bool refuse_float64 = false;
void (*observer)(const char* action, int64_t stream, int64_t event) = nullptr;
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Turns a host address into a device's, or back. A device address points outside the address
// space, so host code that follows one crashes, as it does with a GPU's.
void* flip(const void* address) {
  return address ? reinterpret_cast<void*>(uintptr_t(address) ^ (uintptr_t(1) << 54)) : nullptr;
}

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = c10::alloc_cpu(size);
    return {flip(block), block, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(flip(to), flip(from), size);
  }
};

struct PinnedMemory : c10::Allocator {
  static inline std::mutex lock;
  static inline auto& ends = *new std::map<uintptr_t, uintptr_t>;  // By start. Never destroyed.

  c10::DataPtr allocate(size_t size) override {
    void* block = c10::alloc_cpu(size);
    std::lock_guard held(lock);
    ends[uintptr_t(block)] = uintptr_t(block) + size;
    return {block, block, &release, c10::kCPU};
  }
  static void release(void* block) {
    std::lock_guard held(lock);
    ends.erase(uintptr_t(block));
    c10::free_cpu(block);
  }
  static bool holds(const void* address) {
    std::lock_guard held(lock);
    auto after = ends.upper_bound(uintptr_t(address));
    return after != ends.begin() && uintptr_t(address) < std::prev(after)->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

DeviceMemory device_memory;
PinnedMemory pinned_memory;

struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator() {
    device_ = kDevice;
    key_set_ = kKeys;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<DeviceGenerator>();
  }
};

// Each thread has a current stream. Streams and events are numbers, whose use Python observes.
struct Streams : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;

  static inline thread_local int64_t current = 0;
  static inline std::atomic<int64_t> issued = 0;
  static Stream numbered(int64_t id) { return Stream(Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return kType; }
  Index deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device device) const override {
    setDevice(device);
    return kDevice;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() <= 0, "invalid device ordinal");
  }
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return numbered(current); }
  Stream getDefaultStream(Device) const override { return numbered(0); }
  Stream getNewStream(Device, int) const override { return numbered(++issued); }
  Stream exchangeStream(Stream stream) const override {
    return numbered(std::exchange(current, stream.id()));
  }

  void record(void** event, const Stream& stream, Index, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(int64_t(++issued));
    observer("record", stream.id(), int64_t(*event));
  }
  void block(void* event, const Stream& stream) const override {
    observer("follow", stream.id(), int64_t(event));
  }
  bool queryEvent(void* event) const override {
    observer("query", -1, int64_t(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    observer("query", stream.id(), -1);
    return true;
  }
  void synchronizeEvent(void* event) const override { observer("wait", -1, int64_t(event)); }
  void synchronizeStream(const Stream& stream) const override { observer("wait", stream.id(), -1); }
  void synchronizeDevice(Index) const override { observer("wait", -1, -1); }
};

at::ScalarType allowed(optional<at::ScalarType> given, optional<at::Device> device,
                       optional<bool> pinned) {
  auto dtype = c10::dtype_or_default(given);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(device.value_or(kDevice).index() <= 0, "invalid device ordinal");
  TORCH_CHECK_TYPE(!refuse_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "Cannot convert a tensor to float64: the device does not support it");
  return dtype;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool> pinned,
             optional<at::MemoryFormat> format) {
  auto type = allowed(dtype, device, pinned);
  return at::detail::empty_generic(sizes, &device_memory, kKeys, type, format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool> pinned) {
  auto type = allowed(dtype, device, pinned);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kKeys, type);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const auto& storage = tensor.storage();
  size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (needed > storage.nbytes()) {
    auto larger = device_memory.allocate(needed);
    if (storage.nbytes()) device_memory.copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

// Returns the same memory as a tensor of the other side: the host's for the device's, or back.
Tensor across(const Tensor& tensor) {
  bool to_device = tensor.is_cpu();
  auto* owner = new c10::Storage(tensor.storage());
  auto disown = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr memory(flip(owner->data()), owner, disown, to_device ? kDevice : c10::kCPU);
  c10::Storage storage({}, owner->nbytes(), std::move(memory),
                       to_device ? &device_memory : nullptr, to_device);
  auto keys = to_device ? kKeys : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto other = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  other.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  other._set_conj(tensor.is_conj());
  other._set_neg(tensor.is_neg());
  return other;
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

TORCH_LIBRARY(standin, library) {
  c10::SetAllocator(kType, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("across(Tensor tensor) -> Tensor", &across);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  // These touch no memory, so torch's own serve any device.
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("is_set_to", &at::native::is_set_to);
  library.impl("set_.source_Storage", &at::native::set_);
  library.impl("set_.source_Storage_storage_offset", &at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("unfold", &at::native::unfold);
  library.impl("view", &at::native::view);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("view_as_real", &at::native::view_as_real);
}
