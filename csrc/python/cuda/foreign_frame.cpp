// Reads a frame from another library's CUDA array, in a tenth of the time that Python takes.
#include "python/cuda/bindings.h"

namespace lcsdk::python {
namespace {

// Interned once: creating the strings would cost more than the lookups.
struct Names {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  py::handle exchange_api = intern("__dlpack_c_exchange_api__"),
             array_interface = intern("__cuda_array_interface__"), data = intern("data"),
             mask = intern("mask"), shape = intern("shape"), stream = intern("stream"),
             strides = intern("strides"), typestr = intern("typestr"), uint8 = intern("|u1");
};

std::optional<ProducedArray> read_interface_frame(py::handle interface, const Names& names) {
  const auto get_entry = [&](py::handle key) -> py::handle {
    PyObject* value = PyDict_GetItem(interface.ptr(), key.ptr());
    return value ? value : Py_None;
  };
  // Without the key "stream", as from PyTorch, only DLPack names the stream.
  if (!py::isinstance<py::dict>(interface) ||
      !PyDict_GetItem(interface.ptr(), names.stream.ptr()) || !get_entry(names.mask).is_none() ||
      !get_entry(names.typestr).equal(names.uint8)) {
    return std::nullopt;
  }
  const py::tuple shape = py::reinterpret_borrow<py::object>(get_entry(names.shape));
  const py::tuple data = py::reinterpret_borrow<py::object>(get_entry(names.data));
  const auto* address = cast_to_pointer<const uint8_t>(data[0].cast<Address>());
  if (!address || shape.size() < 2 || shape.size() > 3) return std::nullopt;
  ProducedArray array{{address, cuda::find_pointer_device(address)}, std::nullopt};
  if (array.view.device < 0) return std::nullopt;

  const py::handle strides = get_entry(names.strides), stream = get_entry(names.stream);
  for (int64_t axis = int64_t(shape.size()) - 1, dense_stride = 1; axis >= 0; --axis) {
    array.view.shape[axis] = shape[size_t(axis)].cast<int64_t>();
    array.view.strides[axis] =
        strides.is_none() ? dense_stride : strides[py::int_(axis)].cast<int64_t>();
    dense_stride *= array.view.shape[axis];
  }
  if (!stream.is_none()) array.stream = cast_to_stream(stream.cast<Address>());
  return array;
}

}  // namespace

std::optional<ProducedArray> read_foreign_frame(py::handle array) {
  static const Names names;
  // Unlike getattr, this lookup creates no exception for a missing name.
  if (PyObject* table = _PyType_Lookup(Py_TYPE(array.ptr()), names.exchange_api.ptr())) {
    if (!PyCapsule_CheckExact(table)) return std::nullopt;
    return read_exchange_frame(array, py::reinterpret_borrow<py::capsule>(table));
  }
  return read_interface_frame(py::getattr(array, names.array_interface, py::none()), names);
}

}  // namespace lcsdk::python
