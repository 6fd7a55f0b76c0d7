#include "device.hpp"

#include <algorithm>
#include <stdexcept>

namespace usmpool_torch {

Device::Device(int index, const std::string& config) : index_(index) {
  std::string number = std::to_string(index);
  std::string settings = "provider=cuda:" + number + ";name=torch" + number + ";";
  // PyTorch copies between a plug-in's devices with cudaMemcpyAsync, which handles mapped memory
  // only between peers.
  if (!all_devices_are_peers()) settings += "params.virtual_memory=false;";
  check(usmpool_pool_open((settings + config).c_str(), &pool_));
  check(usmpool_pool_set_tag(pool_, tag()));
  whole_device_ = adopt(nullptr, USMPOOL_STREAM_TRANSIENT);
}

Device::SharedStream Device::adopt(CudaStream stream, uint32_t flags) {
  usmpool_stream* adopted;
  check(usmpool_stream_adopt(pool_, stream, flags, &adopted));
  return {adopted, usmpool_stream_release};
}

usmpool_stream* Device::exact(CudaStream stream) {
  std::lock_guard lock(mutex_);
  SharedStream& adopted = exact_streams_[stream];
  if (!adopted) adopted = adopt(stream, 0);
  return adopted.get();
}

// An external stream may be destroyed with work still queued, and a new one may get its handle.
const Device::Home& Device::home(CudaStream stream) {
  Home& home = homes_[stream];
  if (home.permanent) return home;
  if (!home.stream && is_permanent(index_, stream)) {
    exact(stream);
    return home = {exact_streams_[stream], true};
  }
  unsigned long long id = is_capturing(stream) ? home.id : stream_id(stream);
  if (!home.stream || id != home.id) home = {adopt(stream, USMPOOL_STREAM_TRANSIENT), false, id};
  return home;
}

void* Device::allocate(size_t size, CudaStream stream) {
  std::lock_guard lock(mutex_);
  follow_driver();
  const Home& on = home(stream);
  std::optional<GraphPoolId> graph_pool = join_capture(stream, on.stream.get());
  void* block;
  check(usmpool_allocate_on(pool_, size, 0, on.stream.get(), &block));
  if (graph_pool || !on.permanent) origins_[block] = {on.stream, graph_pool};
  return block;
}

void Device::free(void* block, CudaStream stream) {
  std::lock_guard lock(mutex_);
  follow_driver();
  auto origin = origins_.extract(block);
  if (!origin) return check(usmpool_free_on(pool_, block, home(stream).stream.get()));
  // After its capture, a graph's block is used on whichever stream replays the graph.
  auto& [allocated_on, graph_pool] = origin.mapped();
  bool replayed = graph_pool && !capture_is_open(graph_pool);
  check(usmpool_free_on(pool_, block, (replayed ? whole_device_ : allocated_on).get()));
}

void Device::empty_cache() {
  std::lock_guard lock(mutex_);
  follow_driver();
  if (capture_is_open()) return;
  // Trimming leaves what pending work may use, where PyTorch's own allocator waits for it.
  check(usmpool_stream_synchronize(whole_device_.get()));
  check(usmpool_ctl_run(pool_, "trim", nullptr, nullptr));
}

void Device::Recording::join(usmpool_stream* stream) {
  check(usmpool_capture_begin(capture, stream));
  open = true;
}

void Device::Recording::close() {
  if (std::exchange(open, false)) check(usmpool_capture_end(capture));
}

// Adds `stream` to the capture that it takes part in, if there is one.
std::optional<GraphPoolId> Device::join_capture(CudaStream stream, usmpool_stream* adopted) {
  for (Recording& recording : recordings_) {
    if (is_capturing(recording.first_stream) && recording.filter(stream)) {
      recording.join(adopted);
      return recording.id;
    }
  }
  return {};
}

// PyTorch never ends a capture that fails, and its filter then outlives the graph that it points
// to. So a scope is open only while the driver is capturing, and in the moment before it starts.
void Device::follow_driver() {
  for (Recording& recording : recordings_) {
    if (is_capturing(recording.first_stream)) {
      if (!recording.open) recording.join(home(recording.first_stream).stream.get());
    } else if (recording.thread == std::this_thread::get_id()) {
      recording.close();
    }
  }
  release_dead_captures();
}

bool Device::capture_is_open(std::optional<GraphPoolId> id) const {
  return std::ranges::any_of(recordings_, [&](const Recording& recording) {
    return recording.open && (!id || recording.id == id);
  });
}

void Device::begin_capture(GraphPoolId id, CaptureFilter filter) {
  std::lock_guard lock(mutex_);
  follow_driver();
  std::erase_if(recordings_, [](const Recording& recording) { return !recording.open; });
  if (capture_is_open(id))
    throw std::runtime_error("usmpool: a graph is already being captured into this pool");
  GraphPool& graph_pool = graph_pools_[id];
  if (!graph_pool.capture) check(usmpool_capture_new(pool_, &graph_pool.capture));
  Recording recording{id, graph_pool.capture, std::move(filter), current_stream(index_)};
  recording.join(home(recording.first_stream).stream.get());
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
  check(usmpool_stream_synchronize(whole_device_.get()));
  for (usmpool_capture* capture : std::exchange(dead_captures_, {}))
    usmpool_capture_release(capture);
}

}  // namespace usmpool_torch
