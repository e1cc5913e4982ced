// Reads and creates DLPack capsules, in the unversioned format that every library supports.
#include <memory>

#include "python/cuda/bindings.h"

namespace lcsdk::python {
namespace {

constexpr const char* unconsumed_capsule_name = "dltensor";
constexpr int32_t cuda_device = 2;

// The layout of the standard's DLManagedTensor. Strides count elements.
struct Tensor {
  char* data;
  int32_t device_type, device, rank;
  uint8_t kind, bits;
  uint16_t lane_count;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void* context;
  void (*deleter)(Tensor*);
};

// NumPy's letter for each of DLPack's type codes, with ? where it has no such type.
constexpr std::string_view numpy_kinds = "iuf??cb";

// The layout of the standard's DLPackExchangeAPI, major version 1.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void *previous_api, *allocate, *export_managed, *import_managed;
  int (*export_view)(void* object, Tensor* view);  // writes the fields before `context`
  int (*get_current_stream)(int32_t device_type, int32_t device, void** stream);
};

// Returns the address, shape, strides, dtype and device.
py::tuple describe_tensor(const Tensor* tensor) {
  const char kind = tensor->kind < numpy_kinds.size() ? numpy_kinds[tensor->kind] : '?';
  if (kind == '?' || tensor->lane_count != 1 || tensor->bits % 8) {
    throw std::invalid_argument(
        "lcsdk cannot read this array's type, such as bfloat16 or float8: convert it to float32");
  }
  const int element_size = tensor->bits / 8;
  py::tuple shape(tensor->rank), strides(tensor->rank);
  for (int64_t i = tensor->rank - 1, dense_stride = 1; i >= 0; dense_stride *= tensor->shape[i--]) {
    shape[i] = tensor->shape[i];
    strides[i] = (tensor->strides ? tensor->strides[i] : dense_stride) * element_size;
  }
  return py::make_tuple(reinterpret_cast<Address>(tensor->data) + tensor->byte_offset, shape,
                        strides, py::dtype(kind + std::to_string(element_size)), tensor->device);
}

// The capsule stays unconsumed, so it frees the tensor when its last reference is dropped.
py::tuple read_dlpack(const py::capsule& capsule) {
  const auto* tensor =
      static_cast<Tensor*>(PyCapsule_GetPointer(capsule.ptr(), unconsumed_capsule_name));
  if (!tensor) throw py::error_already_set();
  return describe_tensor(tensor);
}

// Reads an array through its type's C function table, which is 10 times faster than PyTorch's
// __dlpack__. Returns false if the table is not usable, or the array is not on a GPU.
bool read_exchange_view(py::handle array, const py::capsule& table, Tensor& tensor, void*& stream) {
  const auto* api = table.get_pointer<const ExchangeApi>();
  if (api->major_version != 1 || !api->export_view) return false;
  if (api->export_view(array.ptr(), &tensor)) throw py::error_already_set();
  if (tensor.device_type != cuda_device) return false;
  if (api->get_current_stream(cuda_device, tensor.device, &stream)) throw py::error_already_set();
  return true;
}

// Waits for the current stream of the array's library. None if read_exchange_view fails.
py::object read_exchange_api(py::handle array, const py::capsule& table) {
  Tensor tensor{};
  void* stream = nullptr;
  if (!read_exchange_view(array, table, tensor, stream)) return py::none();
  py::object description = describe_tensor(&tensor);
  const py::gil_scoped_release gil_release;
  const cuda::DeviceScope scope(tensor.device);
  cuda::check_status(cudaStreamSynchronize(static_cast<cuda::Stream>(stream)), "synchronize");
  return description;
}

struct Export {
  Tensor tensor;
  std::vector<int64_t> shape, strides;
  py::object array;
};

// The consumer may call it from any thread, and even after Python has ended.
void delete_export(Tensor* tensor) {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil_acquire;
  delete static_cast<Export*>(tensor->context);
}

void delete_unless_consumed(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, unconsumed_capsule_name)) return;
  const py::error_scope error_scope;
  delete_export(static_cast<Tensor*>(PyCapsule_GetPointer(capsule, unconsumed_capsule_name)));
}

py::object create_dlpack(const py::object& array) {
  const auto dtype = array.attr("dtype").cast<py::dtype>();
  auto exported = std::make_unique<Export>();
  exported->array = array;
  exported->shape = array.attr("shape").cast<std::vector<int64_t>>();
  exported->strides = array.attr("strides").cast<std::vector<int64_t>>();
  for (int64_t& stride : exported->strides) stride /= dtype.itemsize();
  exported->tensor = {cast_to_pointer<char>(array.attr("address").cast<Address>()),
                      cuda_device,
                      array.attr("device").cast<int32_t>(),
                      int32_t(exported->shape.size()),
                      uint8_t(numpy_kinds.find(dtype.kind())),
                      uint8_t(8 * dtype.itemsize()),
                      1,
                      exported->shape.data(),
                      exported->strides.data(),
                      0,
                      exported.get(),
                      delete_export};
  PyObject* capsule =
      PyCapsule_New(&exported->tensor, unconsumed_capsule_name, delete_unless_consumed);
  if (!capsule) throw py::error_already_set();
  exported.release();
  return py::reinterpret_steal<py::object>(capsule);
}

}  // namespace

std::optional<ProducedArray> read_exchange_frame(py::handle array, const py::capsule& table) {
  Tensor tensor{};
  void* stream = nullptr;
  if (!read_exchange_view(array, table, tensor, stream)) return std::nullopt;
  const bool is_uint8 = tensor.kind == numpy_kinds.find('u') && tensor.bits == 8;
  if (!is_uint8 || tensor.rank < 2 || tensor.rank > 3 || !tensor.strides) return std::nullopt;
  ArrayView view{reinterpret_cast<uint8_t*>(tensor.data + tensor.byte_offset), tensor.device};
  std::copy_n(tensor.shape, tensor.rank, view.shape);
  std::copy_n(tensor.strides, tensor.rank, view.strides);
  return ProducedArray{view, static_cast<cuda::Stream>(stream)};
}

void export_dlpack(py::module_& module) {
  module.def("read_dlpack", read_dlpack);
  module.def("read_exchange_api", read_exchange_api);
  module.def("make_dlpack", create_dlpack);
}

}  // namespace lcsdk::python
