#include "device.hpp"

#include <algorithm>
#include <stdexcept>

namespace usmpool_torch {

Device::Device(int index, const std::string& config) : index_(index) {
  std::string number = std::to_string(index);
  std::string settings = "provider=cuda:" + number + ";name=torch" + number + ";";
  // PyTorch copies between a plug-in's devices with cudaMemcpyAsync, which handles mapped memory only
  // between peers.
  if (!all_devices_are_peers()) settings += "params.virtual_memory=false;";
  check(usmpool_pool_open((settings + config).c_str(), &pool_));
  whole_device_ = adopt(nullptr, USMPOOL_STREAM_TRANSIENT);
}

usmpool_stream* Device::adopt(CudaStream stream, uint32_t flags) {
  usmpool_stream* adopted;
  check(usmpool_stream_adopt(pool_, stream, flags, &adopted));
  return adopted;
}

usmpool_stream* Device::exact(CudaStream stream) {
  std::lock_guard lock(mutex_);
  usmpool_stream*& adopted = exact_streams_[stream];
  if (!adopted) adopted = adopt(stream, 0);
  return adopted;
}

// The stream on which blocks of `stream` are allocated and freed. The pool records events on it long
// after the free, by when an external stream may have been destroyed.
usmpool_stream* Device::home(CudaStream stream) {
  usmpool_stream*& adopted = home_streams_[stream];
  if (!adopted) {
    adopted = is_permanent(index_, stream) ? exact(stream) : adopt(stream, USMPOOL_STREAM_TRANSIENT);
  }
  return adopted;
}

void* Device::allocate(size_t size, CudaStream stream) {
  std::lock_guard lock(mutex_);
  usmpool_stream* adopted = home(stream);
  bool captured = join_capture(stream, adopted);
  void* block;
  check(usmpool_allocate_on(pool_, size, 0, adopted, &block));
  if (captured) captured_blocks_.insert(block);
  return block;
}

void Device::free(void* block, CudaStream stream) {
  std::lock_guard lock(mutex_);
  usmpool_stream* adopted = home(stream);
  bool was_captured = !captured_blocks_.empty() && captured_blocks_.erase(block);
  // A graph's blocks are used on whichever stream replays it, not on the one that captured it.
  if (!join_capture(stream, adopted) && was_captured) adopted = whole_device_;
  check(usmpool_free_on(pool_, block, adopted));
}

void Device::record_use(void* block, CudaStream stream, usmpool_stream* adopted) {
  std::lock_guard lock(mutex_);
  join_capture(stream, adopted);
  check(usmpool_record_use(pool_, block, adopted));
}

void Device::empty_cache() {
  std::lock_guard lock(mutex_);
  join_capture(nullptr, whole_device_);
  if (capture_is_open()) return;
  // Trimming leaves what pending work may use, where PyTorch's own allocator waits for it.
  check(usmpool_stream_synchronize(whole_device_));
  check(usmpool_ctl_run(pool_, "trim", nullptr, nullptr));
}

void Device::Recording::join(usmpool_stream* stream) {
  if (joined.count(stream)) return;
  check(usmpool_capture_begin(capture, stream));
  joined.insert(stream);
}

void Device::Recording::close() {
  if (!joined.empty()) check(usmpool_capture_end(capture));
  joined.clear();
}

// Adds `stream` to the capture that it takes part in, if there is one, and says whether there is.
//
// PyTorch never ends a capture that fails, and its filter then outlives the graph that it points to.
// So a scope is open only while the driver is capturing, and in the moment before it starts.
bool Device::join_capture(CudaStream stream, usmpool_stream* adopted) {
  for (Recording& recording : recordings_) {
    if (is_capturing(recording.origin)) {
      recording.join(home(recording.origin));
      if (!stream || !recording.filter(stream)) continue;
      recording.join(adopted);
      return true;
    }
    if (recording.thread == std::this_thread::get_id()) recording.close();
  }
  release_dead_captures();
  return false;
}

bool Device::capture_is_open() const {
  auto is_open = [](const Recording& recording) { return !recording.joined.empty(); };
  return std::any_of(recordings_.begin(), recordings_.end(), is_open);
}

void Device::begin_capture(GraphPoolId id, CaptureFilter filter) {
  std::lock_guard lock(mutex_);
  join_capture(nullptr, whole_device_);
  std::erase_if(recordings_, [](const Recording& failed) { return failed.joined.empty(); });
  for (const Recording& recording : recordings_) {
    if (recording.id == id) throw std::runtime_error("usmpool: a graph is already being captured into this pool");
  }
  GraphPool& graph_pool = graph_pools_[id];
  if (!graph_pool.capture) check(usmpool_capture_new(pool_, &graph_pool.capture));
  Recording recording{id, graph_pool.capture, std::move(filter), current_stream(index_), std::this_thread::get_id(), {}};
  recording.join(home(recording.origin));
  recordings_.push_back(std::move(recording));
  graph_pool.graphs++;
}

void Device::end_capture(GraphPoolId id) {
  std::lock_guard lock(mutex_);
  for (Recording& recording : recordings_) {
    if (recording.id == id) recording.close();
  }
  std::erase_if(recordings_, [&](const Recording& recording) { return recording.id == id; });
  release_dead_captures();
}

void Device::release_graph(GraphPoolId id) {
  std::lock_guard lock(mutex_);
  auto graph_pool = graph_pools_.find(id);
  if (graph_pool == graph_pools_.end() || --graph_pool->second.graphs > 0) return;
  dead_captures_.push_back(graph_pool->second.capture);
  graph_pools_.erase(graph_pool);
  end_capture(id);
}

// A destroyed graph may still be running, and waiting for it would break a capture in progress.
void Device::release_dead_captures() {
  if (dead_captures_.empty() || capture_is_open()) return;
  check(usmpool_stream_synchronize(whole_device_));
  for (usmpool_capture* capture : std::exchange(dead_captures_, {})) usmpool_capture_release(capture);
}

}  // namespace usmpool_torch
