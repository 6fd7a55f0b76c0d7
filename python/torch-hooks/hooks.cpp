// The functions that PyTorch's CUDAPluggableAllocator calls. Their signatures are those to which
// torch/csrc/cuda/Module.cpp casts them. Errors leave as C++ exceptions: PyTorch never checks for
// null.

#include <array>
#include <atomic>
#include <stdexcept>

#include "device.hpp"

using namespace usmpool_torch;

namespace {

// PyTorch's device index is a signed byte. Nothing here has a destructor to run at exit.
std::array<std::atomic<Device*>, 128> devices;
std::mutex opening;
const std::string* config;

template <class Visit>
void for_each_open_device(Visit visit) {
  for (auto& slot : devices) {
    if (Device* device = slot.load(std::memory_order_acquire)) visit(*device);
  }
}

// A device's pool opens on first use, so that no other device gets a context.
Device& device_at(int index) {
  std::atomic<Device*>& slot = devices.at(index);
  if (Device* device = slot.load(std::memory_order_acquire)) return *device;
  std::lock_guard lock(opening);
  if (Device* device = slot.load()) return *device;
  Device* device = new Device(index, *config);
  // PyTorch's own peer access does not extend to mapped memory, and it has no hook to say when it
  // is needed.
  if (all_devices_are_peers()) {
    for_each_open_device([&](Device& other) {
      check(usmpool_pool_allow_peer(device->pool(), other.pool()));
      check(usmpool_pool_allow_peer(other.pool(), device->pool()));
    });
  }
  slot.store(device, std::memory_order_release);
  return *device;
}

// For hooks that run in destructors, where an exception would end the process. What can fail there
// is a driver that is lost or shut down: the memory stays reserved, and PyTorch's next call reports
// the loss.
template <class Body>
void in_destructor(Body body) noexcept {
  try {
    body();
  } catch (const std::exception&) {
  }
}

// For calls from Python. Returns null, or a message that lasts until the thread's next call.
template <class Body>
const char* from_python(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* usmpool_torch_load(const char* torch_library, const char* settings) {
  return from_python([&] {
    load_host(torch_library);
    delete std::exchange(config, new std::string(settings));
  });
}

const char* usmpool_torch_pool(int device, usmpool_pool** pool) {
  return from_python([&] { *pool = device_at(device).pool(); });
}

// Empty tensors have no memory, as under PyTorch's own allocator.
void* usmpool_torch_allocate(size_t size, int device, CudaStream stream) {
  return size ? device_at(device).allocate(size, stream) : nullptr;
}

// `stream` is the one that the block was allocated on.
void usmpool_torch_free(void* block, size_t, int device, CudaStream stream) noexcept {
  if (block) in_destructor([&] { device_at(device).free(block, stream); });
}

// PyTorch passes any tensor's memory, others' too, and names neither its device nor the stream's.
void usmpool_torch_record_stream(void* pointer, CudaStream stream) {
  uint64_t tag;
  if (usmpool_owner_tag(pointer, &tag) != USMPOOL_OK) return;
  for_each_open_device([&](Device& owner) {
    if (owner.tag() != tag) return;
    auto record = [&](Device& user) {
      usmpool_status status = usmpool_record_use(owner.pool(), pointer, user.exact(stream));
      if (status != USMPOOL_INVALID_POINTER) check(status);
    };
    // Null is the default stream of every device.
    stream ? record(device_at(device_of(stream))) : for_each_open_device(record);
  });
}

void usmpool_torch_empty_cache() {
  for_each_open_device([](Device& device) { device.empty_cache(); });
}

void usmpool_torch_set_memory_fraction(double fraction, int device) {
  std::string limit =
      fraction < 1 ? std::to_string(size_t(fraction * total_memory(device))) : "none";
  check(usmpool_ctl_set(device_at(device).pool(), "limit", limit.c_str()));
}

void usmpool_torch_begin_capture(int device, GraphPoolId id, CaptureFilter filter) {
  device_at(device).begin_capture(id, std::move(filter));
}

void usmpool_torch_end_capture(int device, GraphPoolId id) { device_at(device).end_capture(id); }

void usmpool_torch_release_graph(int device, GraphPoolId id) noexcept {
  in_destructor([&] { device_at(device).release_graph(id); });
}
}
#pragma GCC visibility pop
