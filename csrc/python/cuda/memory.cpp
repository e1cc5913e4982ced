// Memory for users' own arrays, which need neither pycuda nor an engine.
#include <unistd.h>

#include <map>
#include <optional>

#include "python/cuda/bindings.h"

namespace lcsdk::python {
namespace {

using cuda::check_status;

// The default pool releases its memory at every synchronization, and remaps it for the next call.
cudaMemPool_t get_memory_pool(int device) {
  static std::map<int, cudaMemPool_t> pools;  // guarded by the GIL
  if (const auto entry = pools.find(device); entry != pools.end()) return entry->second;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  check_status(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
  uint64_t release_threshold = 64 << 20;
  check_status(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &release_threshold),
               "configure a memory pool");
  return pools[device] = pool;
}

// Another library may still be reading an exported array, on any stream, when its last reference
// goes. Only a device-wide wait proves that it has finished, so such blocks are freed in groups.
struct RetiredBlocks {
  static constexpr size_t max_block_count = 1024, max_byte_count = 64 << 20;

  std::vector<void*> blocks;
  size_t byte_count = 0;
};

RetiredBlocks& get_retired_blocks(int device) {
  static auto& by_device = *new std::map<int, RetiredBlocks>;  // guarded by the GIL
  return by_device[device];
}

void free_retired_blocks(int device) {
  RetiredBlocks& retired = get_retired_blocks(device);
  if (retired.blocks.size() < retired.max_block_count &&
      retired.byte_count < retired.max_byte_count) {
    return;
  }
  const std::vector<void*> blocks = std::exchange(retired, {}).blocks;
  const py::gil_scoped_release gil_release;
  check_status(cudaDeviceSynchronize(), "synchronize");
  for (void* block : blocks) check_status(cudaFreeAsync(block, cudaStreamLegacy), "free memory");
}

// It is allocated and freed in the order of the default stream.
class Memory {
 public:
  Memory(int device, size_t byte_count) : device_(device), byte_count_(byte_count) {
    if (byte_count == 0) return;
    const cuda::DeviceScope scope(device);
    free_retired_blocks(device);
    check_status(
        cudaMallocFromPoolAsync(&data_, byte_count, get_memory_pool(device), cudaStreamLegacy),
        "allocate memory");
  }
  Memory(const Memory&) = delete;

  ~Memory() {
    if (!data_ || owner_pid_ != getpid())
      return;  // a forked child must not free its parent's memory
    if (is_exported) {
      RetiredBlocks& retired = get_retired_blocks(device_);
      retired.blocks.push_back(data_);
      retired.byte_count += byte_count_;
      return;
    }
    try {
      const cuda::DeviceScope scope(device_);
      check_status(cudaFreeAsync(data_, cudaStreamLegacy), "free memory");
    } catch (const cuda::Error& error) {
      const py::error_scope error_scope;
      PyErr_SetString(PyExc_RuntimeError, error.what());
      PyErr_WriteUnraisable(nullptr);
    }
  }

  Address get_address() const { return reinterpret_cast<Address>(data_); }

  bool is_exported = false;

 private:
  int device_;
  size_t byte_count_;
  void* data_ = nullptr;
  pid_t owner_pid_ = getpid();
};

void synchronize(int device, std::optional<Address> stream) {
  const cuda::DeviceScope scope(device);
  check_status(stream ? cudaStreamSynchronize(cast_to_stream(*stream)) : cudaDeviceSynchronize(),
               "synchronize");
}

void copy_memory(int device, Address destination, Address source, size_t byte_count) {
  if (byte_count == 0) return;
  const cuda::DeviceScope scope(device);
  check_status(cudaMemcpyAsync(cast_to_pointer(destination), cast_to_pointer(source), byte_count,
                               cudaMemcpyDefault, cudaStreamLegacy),
               "copy memory");
  check_status(cudaStreamSynchronize(cudaStreamLegacy), "copy memory");
}

int find_device(Address address) {
  if (address == 0) {  // an empty array's
    int current = 0;
    check_status(cudaGetDevice(&current), "find the current device");
    return current;
  }
  const int device = cuda::find_pointer_device(cast_to_pointer(address));
  if (device < 0) {
    throw std::invalid_argument(
        py::str("the array declares CUDA memory, but no GPU can reach its address {:#x}")
            .format(address));
  }
  return device;
}

}  // namespace

void export_memory(py::module_& module) {
  py::class_<Memory>(module, "Memory")
      .def(py::init<int, size_t>())
      .def_readwrite("is_exported", &Memory::is_exported)
      .def_property_readonly("address", &Memory::get_address);
  module.def("synchronize_stream", synchronize, py::call_guard<py::gil_scoped_release>());
  module.def("copy_memory", copy_memory, py::call_guard<py::gil_scoped_release>());
  module.def("get_device_index", find_device);
}

}  // namespace lcsdk::python
