#include "cuda/device_scope.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "cuda/runtime.h"

namespace lcsdk::cuda {
namespace {

// Loaded at run time, so that the library also links and loads without a driver. The driver's
// status codes have the runtime's values.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  cudaError_t (*initialize)(unsigned);
  cudaError_t (*retain_context)(void**, int);
  cudaError_t (*push_context)(void*);
  cudaError_t (*pop_context)(void**);
  cudaError_t (*get_pointer_attribute)(void*, int, const void*);

  Driver() {
    if (!library) throw Error("CUDA cannot start: the NVIDIA driver (libcuda.so.1) is missing");
    load_symbol(initialize, "cuInit");
    load_symbol(retain_context, "cuDevicePrimaryCtxRetain");
    load_symbol(push_context, "cuCtxPushCurrent_v2");
    load_symbol(pop_context, "cuCtxPopCurrent_v2");
    load_symbol(get_pointer_attribute, "cuPointerGetAttribute");
    check_status(initialize(0), "start");
  }

  template <class Function>
  void load_symbol(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (!function) throw Error(std::string("CUDA cannot start: the driver lacks ") + name);
  }
};

const Driver& get_driver() {
  static const Driver driver;
  return driver;
}

// Retained until the process ends, as the runtime's own reference is.
void* get_primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, void*>;  // arrays may be freed after static objects
  const std::lock_guard lock(mutex);
  void*& context = contexts[device];
  if (!context) check_status(get_driver().retain_context(&context, device), "open the device");
  return context;
}

}  // namespace

DeviceScope::DeviceScope(int device) {
  check_status(get_driver().push_context(get_primary_context(device)), "select the device");
}

// The pop fails only for an invalid context, which every later call reports.
DeviceScope::~DeviceScope() {
  void* context;
  get_driver().pop_context(&context);
}

int find_pointer_device(const void* pointer) {
  constexpr int device_ordinal_attribute = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
  int device = -1;
  const cudaError_t status =
      get_driver().get_pointer_attribute(&device, device_ordinal_attribute, pointer);
  if (status == cudaErrorInvalidValue) return -1;
  check_status(status, "find an array's device");
  return device;
}

}  // namespace lcsdk::cuda
