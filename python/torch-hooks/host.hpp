// The few functions of PyTorch and the CUDA driver that the hooks call. They are found by name at
// run time, so that one build needs no headers and serves every version.

#pragma once

#include <usmpool.h>

#include <string>

namespace usmpool_torch {

using CudaStream = void*;

// Finds the functions. `torch_library` is the path of the loaded `torch._C`. Throws if one is
// missing.
void load_host(const char* torch_library);

// Throws the last error unless `status` is USMPOOL_OK: as c10::OutOfMemoryError if memory was
// refused.
void check(usmpool_status status);

CudaStream current_stream(int device);

// Whether `stream` is known to be one that PyTorch made, and so never destroys.
bool is_permanent(int device, CudaStream stream);

bool is_capturing(CudaStream stream);

// A number that no other stream ever has, though another may get its handle. Not during a capture.
unsigned long long stream_id(CudaStream stream);

// The device of a stream that is not a default stream.
int device_of(CudaStream stream);

size_t total_memory(int device);

// Whether each visible device can reach the memory of every other.
bool all_devices_are_peers();

}  // namespace usmpool_torch
