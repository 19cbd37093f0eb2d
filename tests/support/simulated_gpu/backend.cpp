// Replaces torch's CUDA back end with one whose memory is the host's and whose kernels are the CPU's.
//
// Everything above the back end is torch's own: the tensors are plain ones, and autocast, autograd's device thread and
// every branch on `is_cuda` behave as they do on a GPU. device.py builds this file and supplies `torch.cuda`.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>

using namespace c10;
using at::Tensor;

// Python reads and writes this. Keep it in step with `State` in device.py.
struct State {
  int64_t device_count, total_bytes, allowed_bytes, other_bytes, used_bytes, reserved_bytes, peak_bytes;
  void (*on_event)(const char* kind, const char* detail);
};
State state;

static std::recursive_mutex state_mutex;
static std::map<const char*, size_t> pinned_blocks;
static std::optional<at::Generator> device_generator;
static thread_local DeviceIndex current_device = 0;
static thread_local StreamId current_stream = 0;

static void report(const char* kind, const std::string& detail) {
  if (state.on_event) state.on_event(kind, detail.c_str());
}

// Memory

struct Block {
  DataPtr host_memory;
  int64_t bytes;
};

static void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard lock(state_mutex);
  state.used_bytes -= block->bytes;
}

// Counts host memory as the device's. As with the caching allocator, freed bytes stay reserved for this process.
static DataPtr adopt(DataPtr host_memory, size_t size, Device device) {
  std::lock_guard lock(state_mutex);
  int64_t bytes = (size + 511) / 512 * 512;
  int64_t used = state.used_bytes + bytes;
  bool fits = used <= state.reserved_bytes || used <= std::min(state.allowed_bytes, state.total_bytes - state.other_bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. The simulated GPU cannot give ", bytes, " bytes.");
  state.used_bytes = used;
  state.reserved_bytes = std::max(state.reserved_bytes, used);
  state.peak_bytes = std::max(state.peak_bytes, used);
  void* address = host_memory.get();
  return {address, new Block{std::move(host_memory), bytes}, free_block, device};
}

struct SimulatedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    return adopt(GetCPUAllocator()->allocate(size), size, Device(kCUDA, current_device));
  }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
} device_allocator;

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    char* address = static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64));
    std::lock_guard lock(state_mutex);
    pinned_blocks[address] = size;
    return {address, address, release, Device(kCPU)};
  }
  static void release(void* address) {
    std::lock_guard lock(state_mutex);
    pinned_blocks.erase(static_cast<char*>(address));
    std::free(address);
  }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
} pinned_allocator;

static bool is_pinned(const void* address) {
  std::lock_guard lock(state_mutex);
  return pinned_blocks.count(static_cast<const char*>(address));
}

// Devices and streams. All work is done at once, so there is nothing to wait for.

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override { return {kCUDA, std::exchange(current_device, device.index())}; }
  Stream getStream(Device device) const noexcept override { return stream(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, 1); }
  Stream exchangeStream(Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_stream, next.id()));
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override { report("wait", "synchronize"); }
  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, device.has_index() ? device.index() : current_device), id);
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  std::string showConfig() const override { return ""; }
  bool hasCUDA() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return state.device_count; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

// Kernels

static Tensor tensor_on(Storage storage, DispatchKey key, const Tensor& layout) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), layout.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(), layout.storage_offset());
  return tensor;
}

// Holds one operator's device tensors, each with the host tensor that stands in for it.
struct Call {
  std::vector<std::pair<Tensor, Tensor>> stand_ins;
  std::optional<Device> device;
  bool has_host_tensor = false;
  bool has_mask = false;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    has_mask |= tensor.scalar_type() == kBool && !stand_ins.empty();
    if (!tensor.is_cuda()) {
      has_host_tensor |= tensor.dim() > 0;
      return tensor;
    }
    device = tensor.device();
    for (auto& [original, stand_in] : stand_ins)
      if (original.is_same(tensor)) return stand_in;
    DataPtr borrowed(tensor.storage().data_ptr().get(), Device(kCPU));
    Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(borrowed), GetCPUAllocator(), true);
    stand_ins.emplace_back(tensor, tensor_on(storage, DispatchKey::CPU, tensor));
    return stand_ins.back().second;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [original, stand_in] : stand_ins) {
      if (stand_in.is_same(tensor)) return original;
      if (stand_in.is_alias_of(tensor)) return tensor_on(original.storage(), DispatchKey::CUDA, tensor);
    }
    if (!device->is_cuda()) return tensor;
    Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), move_memory(tensor), &device_allocator, true);
    return tensor_on(storage, DispatchKey::CUDA, tensor);
  }

  // An operator may have resized the tensors that it writes.
  void copy_layouts_back() {
    for (auto& [original, stand_in] : stand_ins) {
      if (stand_in.storage().nbytes() != original.storage().nbytes()) {
        original.storage().set_data_ptr_noswap(move_memory(stand_in));
        original.storage().set_nbytes(stand_in.storage().nbytes());
      }
      if (stand_in.sizes() != original.sizes() || stand_in.strides() != original.strides())
        original.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
    }
  }

  DataPtr move_memory(const Tensor& tensor) {
    auto keep_alive = [storage = tensor.storage()](void*) {};
    void* address = tensor.storage().data_ptr().get();
    DataPtr memory = InefficientStdFunctionContext::makeDataPtr(address, keep_alive, Device(kCPU));
    return adopt(std::move(memory), tensor.storage().nbytes(), *device);
  }
};

static IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

static void report_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() == from.is_cuda()) return;
  const Tensor& on_host = to.is_cuda() ? from : to;
  bool pinned = is_pinned(on_host.storage().data());
  std::string detail = std::string(to.is_cuda() ? "to device" : "to host") + (pinned ? ", pinned" : ", pageable");
  report("copy", detail + (current_stream ? ", own stream" : ""));
  if (!non_blocking || !pinned) report("wait", "copy " + detail);
}

// Makes the CPU's kernels draw from the device's generator while it exists.
struct DeviceDraws {
  DeviceDraws() { swap_states(); }
  ~DeviceDraws() { swap_states(); }
  static void swap_states() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor host_state = host.get_state();
    host.set_state(device_generator->get_state());
    device_generator->set_state(host_state);
  }
};

static void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  auto arguments = stack->end() - op.schema().arguments().size();
  bool is_copy = name == "aten::copy_";
  bool copies_to_host = is_copy && !arguments[0].toTensor().is_cuda();
  bool is_indexing = name == "aten::index" || name.find("index_put") != std::string::npos;
  if (is_copy) report_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  if (name == "aten::_softmax" || name == "aten::_log_softmax") {
    if (arguments[2].toBool()) arguments[0] = arguments[0].toTensor().to(kFloat);  // Only CUDA widens as it goes.
    arguments[2] = false;
  }

  if (name == "aten::where" && !arguments[0].toTensor().is_cuda()) report("wait", "copy of a condition");

  Call call;
  std::optional<Device> named_device;
  for (auto value = arguments; value != stack->end(); ++value) {
    if (value->isDevice()) named_device = std::exchange(*value, Device(kCPU)).toDevice();
    *value = map_tensors(*value, [&](const Tensor& tensor) { return call.to_host(tensor); });
  }
  bool may_mix = is_copy || is_indexing || name.starts_with("aten::_foreach") || name.starts_with("aten::_ctc");
  TORCH_CHECK(may_mix || named_device || !call.has_host_tensor,
              "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
  if (named_device) call.device = named_device;
  if (copies_to_host) call.device = Device(kCPU);
  if (!call.device || (call.device->is_cuda() && !call.device->has_index())) call.device = Device(kCUDA, current_device);

  bool reads_values = op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (is_indexing ? call.has_mask || call.has_host_tensor : reads_values) report("wait", name);

  {
    impl::ExcludeDispatchKeyGuard below_autograd(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    std::optional<DeviceDraws> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  call.copy_layouts_back();
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); ++value)
    *value = map_tensors(*value, [&](const Tensor& tensor) { return call.to_device(tensor); });
}

extern "C" void install() {
  impl::device_guard_impl_registry[size_t(kCUDA)] = new Guard;
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  SetAllocator(kCUDA, &device_allocator, 255);
  auto* library = new torch::Library(torch::Library::DEF, "simulated_gpu", std::nullopt, __FILE__, __LINE__);
  library->def("use_generator", [](std::optional<at::Generator> generator) { device_generator = generator; });
}

// Makes an operator, such as "aten::add.Tensor", run the CPU's kernel on CUDA tensors.
extern "C" void replace_kernel(const char* name_space, const char* name) {
  auto* library = new torch::Library(torch::Library::IMPL, name_space, DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
