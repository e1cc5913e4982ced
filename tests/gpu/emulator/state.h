// The fake driver's streams, memory and contexts, which its two APIs share.
//
// It is stricter than a GPU where that exposes bugs: a stream does nothing until it is waited for,
// new memory holds NaNs, and freeing memory does not wait for the work that uses it.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cuda_runtime.h"

struct CUgraph_st {
  std::vector<std::function<void()>> steps;
};

struct CUstream_st {
  int device = 0;
  std::deque<std::function<void()>> pending;
  std::mutex drain_mutex;
  cudaGraph_t capture = nullptr;
  bool invalidated = false;
};

namespace emulator {

constexpr int device_count = 2;

struct Allocation {
  size_t size;
  cudaMemoryType type;
  int device;
};

struct State {
  std::recursive_mutex mutex;
  pid_t process = 0;
  std::map<std::string, long> values;  // counts of calls, and the tests' settings
  std::map<const char*, Allocation> allocations;
  std::set<cudaStream_t> streams;
  CUstream_st defaults[device_count];
};

inline State& state = *new State;  // never destroyed: Python frees memory after exit handlers
inline thread_local std::vector<int> context_stack;
inline thread_local int selected_device = 0;
inline thread_local cudaStream_t capturing_stream = nullptr;

using Lock = std::lock_guard<std::recursive_mutex>;

inline int& get_current_device() {
  return context_stack.empty() ? selected_device : context_stack.back();
}

// Counts the call. It fails after a fork, or with the status that a test has set for it.
inline cudaError_t record_call(const char* name) {
  const Lock lock(state.mutex);
  if (!state.process) state.process = getpid();
  if (state.process != getpid()) return cudaErrorInitializationError;
  ++state.values[name];
  return cudaError_t(state.values[std::string("fail ") + name]);
}

#define REQUIRE(status) \
  if (const cudaError_t error = (status)) return error

// For what a thread may not do while it captures.
inline cudaError_t require_no_capture() {
  if (!capturing_stream) return cudaSuccess;
  capturing_stream->invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

inline bool is_default(cudaStream_t stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

inline cudaError_t resolve_stream(cudaStream_t& stream) {
  const Lock lock(state.mutex);
  if (is_default(stream)) {
    stream = &state.defaults[get_current_device()];
    return cudaSuccess;
  }
  const bool usable = state.streams.count(stream) && stream->device == get_current_device();
  return usable ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

inline cudaError_t enqueue(cudaStream_t stream, std::function<void()> step) {
  const Lock lock(state.mutex);
  if (!is_default(stream) && context_stack.empty()) return cudaErrorDeviceUninitialized;
  REQUIRE(resolve_stream(stream));
  if (stream->invalidated) return cudaErrorStreamCaptureInvalidated;
  stream->capture ? stream->capture->steps.push_back(step) : stream->pending.push_back(step);
  return cudaSuccess;
}

inline cudaError_t drain_stream(cudaStream_t stream) {
  REQUIRE(require_no_capture());
  REQUIRE(resolve_stream(stream));
  // The state stays unlocked while a step runs, since the fake engine's steps take the GIL.
  for (const std::lock_guard<std::mutex> drain_lock(stream->drain_mutex);;) {
    std::function<void()> step;
    {
      const Lock lock(state.mutex);
      if (stream->pending.empty()) return cudaSuccess;
      step = std::move(stream->pending.front());
      stream->pending.pop_front();
    }
    step();
  }
}

inline cudaError_t allocate(void** memory, size_t size, cudaMemoryType type) {
  REQUIRE(require_no_capture());
  if (size == 0) return cudaErrorInvalidValue;
  if (posix_memalign(memory, 256, size)) return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xff, size);
  const Lock lock(state.mutex);
  state.allocations[static_cast<char*>(*memory)] = {size, type, get_current_device()};
  return cudaSuccess;
}

inline cudaError_t free_allocation(void* memory) {
  const Lock lock(state.mutex);
  if (!state.allocations.erase(static_cast<char*>(memory))) return cudaErrorInvalidValue;
  std::free(memory);
  return cudaSuccess;
}

// Returns the allocation that contains the `size` bytes at `memory`, or an empty one.
inline Allocation find_allocation(const void* memory, size_t size) {
  const Lock lock(state.mutex);
  const char* start = static_cast<const char*>(memory);
  auto entry = state.allocations.upper_bound(start);
  if (entry == state.allocations.begin()) return {};
  --entry;
  return start + size <= entry->first + entry->second.size ? entry->second : Allocation{};
}

inline cudaError_t copy(void* destination, const void* source_address, size_t size,
                        cudaMemcpyKind kind, cudaStream_t stream) {
  const cudaMemoryType source = find_allocation(source_address, size).type,
                       target = find_allocation(destination, size).type;
  const bool is_upload = target == cudaMemoryTypeDevice,
             is_download = source == cudaMemoryTypeDevice;
  const bool is_valid_kind = kind == cudaMemcpyHostToDevice   ? is_upload && !is_download
                             : kind == cudaMemcpyDeviceToHost ? is_download && !is_upload
                                                              : is_upload || is_download;
  if (!is_valid_kind) return cudaErrorInvalidValue;
  const Lock lock(state.mutex);
  if (!is_download)
    state.values[source == cudaMemoryTypeHost ? "pinned up" : "pageable up"] += long(size);
  if (!is_upload) state.values["down"] += long(size);
  return enqueue(stream, [=] { std::memcpy(destination, source_address, size); });
}

}  // namespace emulator
