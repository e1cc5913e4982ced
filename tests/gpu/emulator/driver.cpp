// A fake libcuda: the driver's functions that pycuda calls, and the runtime's that lcsdk calls.
#include <cstdio>

#include "state.h"

using namespace emulator;

#define ENTER() REQUIRE(record_call(__func__))
#define ENTER_IN_CONTEXT() \
  ENTER();                 \
  if (context_stack.empty()) return cudaErrorDeviceUninitialized

namespace {

template <class T>
cudaError_t write_output(T* destination, T value) {
  *destination = value;
  return cudaSuccess;
}

int device_handles[device_count] = {0, 1};  // their addresses serve as contexts and pools

}  // namespace

extern "C" {

long emulator_get(const char* name) {
  const Lock lock(state.mutex);
  state.values["pushed"] = long(context_stack.size());
  state.values["device"] = get_current_device();
  state.values["capturing"] = capturing_stream != nullptr;
  state.values["allocations"] = long(state.allocations.size());
  state.values["streams"] = long(state.streams.size());
  return state.values[name];
}

void emulator_set(const char* name, long value) {
  const Lock lock(state.mutex);
  state.values[name] = value;
}

int emulator_holds(const void* memory, size_t size) {
  const Allocation entry = find_allocation(memory, size);
  return entry.type == cudaMemoryTypeDevice && entry.device == get_current_device();
}

cudaError_t cuInit(unsigned) { return record_call(__func__); }
cudaError_t cuDriverGetVersion(int* version) { return write_output(version, CUDART_VERSION); }
cudaError_t cuDeviceGetCount(int* count) { return write_output(count, device_count); }
cudaError_t cuGetErrorString(cudaError_t status, const char** message) {
  return write_output(message, cudaGetErrorString(status));
}

cudaError_t cuDeviceGet(int* device, int ordinal) {
  return ordinal < device_count ? write_output(device, ordinal) : cudaErrorInvalidDevice;
}

cudaError_t cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size_t(size), "Emulated GPU %d", device);
  return cudaSuccess;
}

cudaError_t cuDeviceComputeCapability(int* major, int* minor, int) {
  *major = 8, *minor = 7;
  return cudaSuccess;
}

// Device 1 shares the host's memory, as a Jetson's does.
cudaError_t cuDeviceGetAttribute(int* value, int attribute, int device) {
  return attribute == cudaDevAttrIntegrated ? write_output(value, device) : cudaErrorInvalidValue;
}

cudaError_t cuDeviceTotalMem_v2(size_t* size, int) { return write_output(size, size_t(8) << 30); }

cudaError_t cuPointerGetAttribute(int* device, int, const void* memory) {
  const Allocation allocation = find_allocation(memory, 1);
  return allocation.size ? write_output(device, allocation.device) : cudaErrorInvalidValue;
}

cudaError_t cuDevicePrimaryCtxRetain(int** context, int device) {
  ENTER();
  record_call(device ? "context 1" : "context 0");
  return write_output(context, &device_handles[device]);
}

cudaError_t cuCtxPushCurrent_v2(int* context) {
  ENTER();
  context_stack.push_back(*context);
  return cudaSuccess;
}

cudaError_t cuCtxPopCurrent_v2(int** context) {
  ENTER_IN_CONTEXT();
  if (context) *context = &device_handles[context_stack.back()];
  context_stack.pop_back();
  return cudaSuccess;
}

cudaError_t cuMemAlloc_v2(void** memory, size_t size) {
  ENTER_IN_CONTEXT();
  return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cuMemHostAlloc(void** memory, size_t size, unsigned) {
  ENTER_IN_CONTEXT();
  return allocate(memory, size, cudaMemoryTypeHost);
}

cudaError_t cuMemFree_v2(void* memory) {
  ENTER_IN_CONTEXT();
  return free_allocation(memory);
}

cudaError_t cuMemFreeHost(void* memory) { return cuMemFree_v2(memory); }

cudaError_t cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) {
  ENTER_IN_CONTEXT();
  return find_allocation(host, 1).type == cudaMemoryTypeHost ? write_output(device, host)
                                                             : cudaErrorInvalidValue;
}

cudaError_t cuMemcpyHtoDAsync_v2(void* destination, const void* source_address, size_t size,
                                 cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  return copy(destination, source_address, size, cudaMemcpyHostToDevice, stream);
}

cudaError_t cuMemcpyDtoHAsync_v2(void* destination, const void* source_address, size_t size,
                                 cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  return copy(destination, source_address, size, cudaMemcpyDeviceToHost, stream);
}

cudaError_t cuMemcpyDtoDAsync_v2(void* destination, const void* source_address, size_t size,
                                 cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  return copy(destination, source_address, size, cudaMemcpyDefault, stream);
}

cudaError_t cuMemsetD8Async(void* destination, unsigned char value, size_t size,
                            cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  return enqueue(stream, [=] { std::memset(destination, value, size); });
}

cudaError_t cuLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  ENTER_IN_CONTEXT();
  return enqueue(stream, [=] { function(argument); });
}

cudaError_t cuStreamCreate(cudaStream_t* stream, unsigned flags) {
  ENTER_IN_CONTEXT();
  if (flags != 1) return cudaErrorInvalidValue;  // only non-blocking streams are emulated
  const Lock lock(state.mutex);
  state.streams.insert(*stream = new CUstream_st);
  (*stream)->device = get_current_device();
  return cudaSuccess;
}

cudaError_t cuStreamDestroy_v2(cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  const Lock lock(state.mutex);
  if (!state.streams.erase(stream)) return cudaErrorInvalidResourceHandle;
  delete stream;
  return cudaSuccess;
}

cudaError_t cuStreamSynchronize(cudaStream_t stream) {
  if (context_stack.empty()) return cudaErrorDeviceUninitialized;
  REQUIRE(drain_stream(stream));
  return record_call(__func__);
}

}  // extern "C"

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  static thread_local char message[32];
  std::snprintf(message, sizeof message, "emulated error %d", int(status));
  return message;
}

cudaError_t cudaGetDevice(int* device) {
  ENTER();
  return write_output(device, get_current_device());
}

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  ENTER_IN_CONTEXT();
  return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) {
  ENTER_IN_CONTEXT();
  return allocate(memory, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* memory) { return cuMemFree_v2(memory); }
cudaError_t cudaFreeHost(void* memory) { return cuMemFree_v2(memory); }

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  return cuMemsetD8Async(destination, uint8_t(value), size, stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cuStreamCreate(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cuStreamDestroy_v2(stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (context_stack.empty()) return cudaErrorDeviceUninitialized;
  REQUIRE(drain_stream(stream));
  return record_call(__func__);
}

cudaError_t cudaDeviceSynchronize() {
  ENTER();
  const auto streams = (Lock(state.mutex), std::set<cudaStream_t>(state.streams));
  for (cudaStream_t stream : streams) {
    if (stream->device == get_current_device()) REQUIRE(drain_stream(stream));
  }
  return drain_stream(cudaStreamLegacy);
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source_address, size_t size,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER();
  return copy(destination, source_address, size, kind, stream);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return write_output(pool, &device_handles[properties->location.id]);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) { return record_call(__func__); }

cudaError_t cudaMallocFromPoolAsync(void** memory, size_t size, cudaMemPool_t pool, cudaStream_t) {
  ENTER();
  if (*pool != get_current_device()) return cudaErrorInvalidDevice;
  return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  ENTER();
  return enqueue(stream, [=] { free_allocation(memory); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
  ENTER_IN_CONTEXT();
  if (is_default(stream) || capturing_stream) return cudaErrorStreamCaptureUnsupported;
  REQUIRE(resolve_stream(stream));
  stream->capture = new CUgraph_st;
  return write_output(&capturing_stream, stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (stream != capturing_stream) return cudaErrorInvalidValue;
  const bool invalidated = stream->invalidated;
  *graph = invalidated ? (delete stream->capture, nullptr) : stream->capture;
  stream->capture = nullptr, stream->invalidated = false, capturing_stream = nullptr;
  return invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  ENTER_IN_CONTEXT();
  return write_output(executable, new CUgraph_st(*graph));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  ENTER_IN_CONTEXT();
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ENTER_IN_CONTEXT();
  for (const auto& step : executable->steps) REQUIRE(enqueue(stream, step));
  return cudaSuccess;
}

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  ENTER();
  const dim3 grid = config.gridDim;
  const unsigned thread_count = config.blockDim.x;
  if (grid.x - 1 >= 0x7fffffff || grid.y - 1 >= 65535 || grid.z - 1 >= 65535 ||
      thread_count - 1 >= 1024 || config.blockDim.y * config.blockDim.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  return enqueue(config.stream, [=] { run_grid(grid, thread_count, kernel); });
}
