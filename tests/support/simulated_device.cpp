// Two devices in host memory, on torch's PrivateUse1 slot. simulated_device.py builds and loads it.
//
// Operators run on the CPU at once. What is simulated is when their results may be read. Work on a
// busy stream gets a tick of that stream's clock, and is finished only when the host has waited for
// that tick. Until then the host does not see its copies, and other streams do not see its writes.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

// Python reads and writes these through ctypes.
extern "C" {
std::atomic<long> sim_copies_down, sim_copies_up, sim_waits, sim_races, sim_strays;
std::atomic<bool> sim_without_float64, sim_capturing;
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2, kStreams = 8, kQueues = kDevices * kStreams;
// As a float, NaN.
constexpr int kGarbage = 0xFF;

thread_local DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kDevices> current_streams{};
thread_local bool in_operator = false;

// ---- Streams ----

// For each stream of each device, the last tick that something comes after.
using Clock = std::array<long, kQueues>;

struct Tick {
  int queue = 0;
  long number = 0;
  bool within(const Clock& clock) const { return number <= clock[queue]; }
};

struct Work {
  Tick tick;
  std::function<void()> finish;
};

struct Block {
  size_t bytes;
  Tick written;
};

struct State {
  // Never call torch or drop a tensor while holding it: either may need the GIL.
  std::mutex mutex;
  std::array<Clock, kQueues> clocks{};
  Clock finished{};
  std::list<Work> unfinished;
  std::chrono::steady_clock::time_point busy_until;
  std::map<const void*, Block> on_device, pinned;
};
// Never destroyed, since tensors are still freed while the process exits.
State& state = *new State;

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }
int queue_of(const Stream& stream) { return stream.device_index() * kStreams + stream.id(); }
int queue_of(Device device) { return index_of(device) * kStreams + current_streams[index_of(device)]; }

Clock clock_of(int queue) {
  std::lock_guard lock(state.mutex);
  return state.clocks[queue];
}

void advance(Clock& clock, const Clock& other) {
  for (int queue = 0; queue < kQueues; ++queue) clock[queue] = std::max(clock[queue], other[queue]);
}

void order_after(int queue, const Clock& clock) {
  std::lock_guard lock(state.mutex);
  advance(state.clocks[queue], clock);
}

bool is_finished(const Clock& clock) {
  return std::equal(clock.begin(), clock.end(), state.finished.begin(), std::less_equal());
}

Tick enqueue(int queue, std::function<void()> finish) {
  std::lock_guard lock(state.mutex);
  if (is_finished(state.clocks[queue])) {
    finish();
    return {};
  }
  Tick tick{queue, ++state.clocks[queue][queue]};
  state.unfinished.push_back({tick, std::move(finish)});
  return tick;
}

void finish_until(const Clock& clock) {
  std::list<Work> dropped;
  std::lock_guard lock(state.mutex);
  for (auto next = state.unfinished.begin(); next != state.unfinished.end();) {
    auto work = next++;
    if (!work->tick.within(clock)) continue;
    work->finish();
    dropped.splice(dropped.end(), state.unfinished, work);
  }
  advance(state.finished, clock);
}

void wait_for(const Clock& clock) {
  ++sim_waits;
  finish_until(clock);
}

// Polling never waits, so for it alone a stream stops being busy as time passes.
bool poll(const Clock& clock) {
  {
    std::lock_guard lock(state.mutex);
    if (std::chrono::steady_clock::now() < state.busy_until) return is_finished(clock);
  }
  finish_until(clock);
  return true;
}

// An event is the clock of its stream when it was recorded.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kType, index_of(device)), id);
  }
  static Clock clock(void* event) { return event ? *static_cast<Clock*>(event) : Clock{}; }

  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(Device to) const noexcept override { current_device = index_of(to); }
  void setDevice(Device to) const override {
    TORCH_CHECK(to.index() < kDevices, "there is no device ", to);
    uncheckedSetDevice(to);
  }
  Device exchangeDevice(Device to) const override {
    Device from = getDevice();
    setDevice(to);
    return from;
  }

  Stream getStream(Device on) const override { return stream(on, current_streams[index_of(on)]); }
  Stream getDefaultStream(Device on) const override { return stream(on, 0); }
  // From a pool, as CUDA's are.
  Stream getNewStream(Device on, int) const override {
    static std::atomic<int> made;
    return stream(on, 1 + made++ % (kStreams - 1));
  }
  Stream getStreamFromGlobalPool(Device on, bool) const override { return getNewStream(on, 0); }
  Stream exchangeStream(Stream to) const override {
    return stream(to.device(), std::exchange(current_streams[to.device_index()], to.id()));
  }
  bool queryStream(const Stream& of) const override { return poll(clock_of(queue_of(of))); }
  void synchronizeStream(const Stream& of) const override { wait_for(clock_of(queue_of(of))); }
  // Not marked `override`: older versions of torch do not ask.
  bool isStreamCapturing(const Stream&) const { return sim_capturing; }
  void synchronizeDevice(DeviceIndex index) const override {
    Clock all{};
    for (int id = 0; id < kStreams; ++id)
      advance(all, clock_of(queue_of(stream(Device(kType, index), id))));
    wait_for(all);
  }

  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = clock_of(queue_of(on));
  }
  void block(void* event, const Stream& on) const override { order_after(queue_of(on), clock(event)); }
  bool queryEvent(void* event) const override { return poll(clock(event)); }
  void synchronizeEvent(void* event) const override { wait_for(clock(event)); }
  void destroyEvent(void* event, DeviceIndex index) const noexcept override {
    // CUDA would now open a context on this thread's own device.
    if (index != current_device) ++sim_strays;
    delete static_cast<Clock*>(event);
  }
};

// ---- Memory ----

template <bool kPinned>
struct Allocator final : c10::Allocator {
  static auto& blocks() { return kPinned ? state.pinned : state.on_device; }
  static void release(void* data) {
    std::lock_guard lock(state.mutex);
    blocks().erase(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::memset(c10::alloc_cpu(bytes + 1), kGarbage, bytes);
    std::lock_guard lock(state.mutex);
    blocks()[data] = {bytes, {}};
    return {data, data, release, kPinned ? Device(at::kCPU) : Device(kType, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
Allocator<false> device_memory;
Allocator<true> pinned_memory;

bool is_pinned(const void* data) {
  std::lock_guard lock(state.mutex);
  auto above = state.pinned.upper_bound(data);
  if (above == state.pinned.begin()) return false;
  auto& [start, block] = *std::prev(above);
  return data <= static_cast<const char*>(start) + block.bytes;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

// ---- Copies ----

// The same memory, seen as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// What a stream finds in a tensor: garbage, if another has yet to write it.
Tensor read(const Tensor& tensor, int queue) {
  if (tensor.is_cpu()) return tensor;
  std::unique_lock lock(state.mutex);
  Tick written = state.on_device.at(tensor.storage().data()).written;
  bool ready = written.within(state.finished) || written.within(state.clocks[queue]);
  lock.unlock();
  if (ready) return host_view(tensor);
  ++sim_races;
  Tensor garbage = host_view(tensor).clone();
  std::memset(garbage.data_ptr(), kGarbage, garbage.nbytes());
  return garbage;
}

void write(const Tensor& tensor, const Tensor& values, int queue) {
  host_view(tensor).copy_(values);
  if (tensor.is_cpu()) return;
  Tick tick = enqueue(queue, [] {});
  std::lock_guard lock(state.mutex);
  state.on_device.at(tensor.storage().data()).written = tick;
}

void copy_down_later(const Tensor& to, Tensor values, int queue) {
  // CUDA applies these flags on the host before the bytes have come, which loses them:
  // https://github.com/pytorch/pytorch/issues/146286
  values._set_conj(false);
  values._set_neg(false);
  Tensor bytes = at::empty_like(to).copy_(values);
  enqueue(queue, [alive = to.storage(), data = to.data_ptr(), bytes] {
    std::memcpy(data, bytes.data_ptr(), bytes.nbytes());
  });
}

void expect_unchanged(const Tensor& from, int queue) {
  std::string bytes(static_cast<const char*>(from.data_ptr()), from.nbytes());
  enqueue(queue, [alive = from.storage(), data = from.data_ptr(), bytes] {
    if (std::memcmp(data, bytes.data(), bytes.size())) ++sim_races;
  });
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  int queue = queue_of(from.is_cpu() ? to.device() : from.device());
  bool down = to.is_cpu() && !in_operator, up = from.is_cpu() && !in_operator;
  const Tensor& host = down ? to : from;
  bool later = (down || up) && non_blocking && host.is_non_overlapping_and_dense() &&
      is_pinned(host.data_ptr());
  sim_copies_down += down;
  sim_copies_up += up;
  if ((down && !later) || (up && !non_blocking)) wait_for(clock_of(queue));
  if (up && later) expect_unchanged(from, queue);
  // A copy between two devices comes after the current stream of each, and before both.
  int target = to.is_cpu() ? queue : queue_of(to.device());
  order_after(queue, clock_of(target));
  if (down && later) {
    copy_down_later(to, read(from, queue), queue);
  } else {
    write(to, read(from, queue), queue);
  }
  order_after(target, clock_of(queue));
  return to;
}

// ---- Operators ----

c10::ScalarType supported(optional<c10::ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK_TYPE(
      !sim_without_float64 || c10::toRealValueType(dtype) != at::kDouble,
      "this device does not support float64");
  return dtype;
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef shape, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &device_memory, kKeys, supported(dtype), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& self, at::IntArrayRef shape, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(self.device());
  return at::native::resize_(self, shape, format);
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  Tensor resized = to.resize_(from.sizes());
  return copy(resized, from, false);
}

at::Scalar item(const Tensor& self) { return self.cpu().item(); }

// Memory is never handed out again while work is unfinished, so there is nothing to record.
void record_stream(Tensor&, Stream) {}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<Tensor> tensors;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    if (argument.isTensorList()) std::ranges::copy(argument.toTensorVector(), back_inserter(tensors));
  }
  std::erase_if(tensors, [](auto& each) { return !each.defined() || (each.is_cpu() && !each.dim()); });
  for (const auto& each : tensors) {
    TORCH_CHECK(
        each.device() == tensors[0].device(), "Expected all tensors to be on the same device, but ",
        op.schema().name(), " got ", tensors[0].device(), " and ", each.device());
  }
  auto leave = c10::make_scope_exit([was = std::exchange(in_operator, true)] { in_operator = was; });
  at::native::cpu_fallback(op, stack);
}

}  // namespace

extern "C" void sim_keep_busy(int milliseconds) {
  int queue = queue_of(Device(kType));
  std::lock_guard lock(state.mutex);
  ++state.clocks[queue][queue];
  state.busy_until = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(kType, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("copy_", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", record_stream);
  // These touch no element, so the CPU's versions serve.
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("unfold", at::native::unfold);
  m.impl("view", at::native::view);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("view_as_real", at::native::view_as_real);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}
