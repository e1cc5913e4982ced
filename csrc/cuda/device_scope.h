// Selects a device through the driver API. cudaSetDevice is unsuitable: restoring the thread's
// default device with it would create a context, and use memory, on GPU 0.
#pragma once

namespace lcsdk::cuda {

// Makes the device's primary context current for the lifetime of the object.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();
};

// Returns the device that owns `pointer`, or -1 if CUDA does not know it. Creates no context.
int find_pointer_device(const void* pointer);

}  // namespace lcsdk::cuda
