// One device's pool, with PyTorch's streams and graphs mapped onto usmpool's streams and captures.

#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <unordered_set>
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

  // The stream whose events follow exactly the work of `stream`, which is this device's.
  usmpool_stream* exact(CudaStream stream);

  void* allocate(size_t size, CudaStream stream);
  void free(void* block, CudaStream stream);
  void record_use(void* block, CudaStream stream, usmpool_stream* adopted);
  void empty_cache();

  void begin_capture(GraphPoolId id, CaptureFilter filter);
  void end_capture(GraphPoolId id);
  void release_graph(GraphPoolId id);

 private:
  struct GraphPool {
    usmpool_capture* capture = nullptr;
    int graphs = 0;
  };

  // A capture that PyTorch has begun and not ended.
  struct Recording {
    GraphPoolId id;
    usmpool_capture* capture;
    CaptureFilter filter;
    CudaStream origin;
    std::thread::id thread;
    std::unordered_set<usmpool_stream*> joined;  // Empty while the scope is closed.

    void join(usmpool_stream* stream);
    void close();
  };

  usmpool_stream* adopt(CudaStream stream, uint32_t flags);
  usmpool_stream* home(CudaStream stream);
  bool join_capture(CudaStream stream, usmpool_stream* adopted);
  bool capture_is_open() const;
  void release_dead_captures();

  const int index_;
  usmpool_pool* pool_;
  usmpool_stream* whole_device_;

  std::recursive_mutex mutex_;
  std::unordered_map<CudaStream, usmpool_stream*> exact_streams_, home_streams_;
  std::map<GraphPoolId, GraphPool> graph_pools_;
  std::vector<Recording> recordings_;
  std::vector<usmpool_capture*> dead_captures_;
  std::unordered_set<void*> captured_blocks_;
};

}  // namespace usmpool_torch
