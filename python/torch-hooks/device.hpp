// One device's pool, with PyTorch's streams and graphs mapped onto usmpool's streams and captures.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "host.hpp"

namespace usmpool_torch {

// c10::MempoolId_t. Graphs that share memory have the same one.
using GraphPoolId = std::pair<unsigned long long, unsigned long long>;

// Says whether a stream takes part in a capture.
using CaptureFilter = std::function<bool(CudaStream)>;

// It is never destroyed, since tensors are freed until the process ends.
class Device {
 public:
  Device(int index, const std::string& config);

  usmpool_pool* pool() const { return pool_; }
  uint64_t tag() const { return reinterpret_cast<uintptr_t>(this); }

  // The stream whose events follow exactly the work of `stream`, which is this device's.
  usmpool_stream* exact(CudaStream stream);

  void* allocate(size_t size, CudaStream stream);
  void free(void* block, CudaStream stream);
  void empty_cache();

  void begin_capture(GraphPoolId id, CaptureFilter filter);
  void end_capture(GraphPoolId id);
  void release_graph(GraphPoolId id);

 private:
  using SharedStream = std::shared_ptr<usmpool_stream>;

  // The stream on which the blocks of a CUDA stream are allocated and freed.
  struct Home {
    SharedStream stream;
    bool permanent = false;
    unsigned long long id = 0;
  };

  // Kept for the blocks of graphs and of external streams: PyTorch's arguments say too little to
  // free them.
  struct Origin {
    SharedStream stream;
    std::optional<GraphPoolId> graph_pool;
  };

  struct GraphPool {
    usmpool_capture* capture = nullptr;
    int graphs = 0;
  };

  // A capture that PyTorch has begun and not ended.
  struct Recording {
    GraphPoolId id;
    usmpool_capture* capture;
    CaptureFilter filter;
    CudaStream first_stream;
    std::thread::id thread = std::this_thread::get_id();
    bool open = false;

    void join(usmpool_stream* stream);
    void close();
  };

  SharedStream adopt(CudaStream stream, uint32_t flags);
  const Home& home(CudaStream stream);
  std::optional<GraphPoolId> join_capture(CudaStream stream, usmpool_stream* adopted);
  void follow_driver();
  bool capture_is_open(std::optional<GraphPoolId> id = {}) const;
  void release_dead_captures();

  const int index_;
  usmpool_pool* pool_;
  SharedStream whole_device_;

  std::recursive_mutex mutex_;
  std::unordered_map<CudaStream, SharedStream> exact_streams_;
  std::unordered_map<CudaStream, Home> homes_;
  std::unordered_map<void*, Origin> origins_;
  std::map<GraphPoolId, GraphPool> graph_pools_;
  std::vector<Recording> recordings_;
  std::vector<usmpool_capture*> dead_captures_;
};

}  // namespace usmpool_torch
