// The bindings validate and export. They never copy or cast an array: the Python layer does.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "lcsdk/dtype.h"

namespace lcsdk::python {

namespace py = pybind11;

void export_decide(py::module_& module);
void export_encoder(py::module_& module);
void export_layers(py::module_& module);
void export_preprocess(py::module_& module);

// The fields of an lcsdk.cuda.array.CudaArray, which is a dataclass.
struct CudaArrayFields {
  const void* data;
  py::tuple shape, strides;
  py::dtype dtype;
  int device;

  explicit CudaArrayFields(py::handle array) {
    // Interned once: creating five strings per frame would cost more than reading the fields.
    static const py::handle names[] = {
        PyUnicode_InternFromString("address"), PyUnicode_InternFromString("shape"),
        PyUnicode_InternFromString("strides"), PyUnicode_InternFromString("dtype"),
        PyUnicode_InternFromString("device")};
    data = reinterpret_cast<const void*>(array.attr(names[0]).cast<uintptr_t>());
    shape = array.attr(names[1]);
    strides = array.attr(names[2]);
    dtype = array.attr(names[3]);
    device = array.attr(names[4]).cast<int>();
  }
};

inline std::string describe_array(const py::array& array) {
  return py::str("{} of shape {}").format(array.dtype(), array.attr("shape"));
}

// Returns false for an unsupported type or byte order.
inline bool read_dtype(const py::dtype& type, DType& dtype) {
  if (type.byteorder() == '>') return false;
  switch (type.char_()) {
    case 'B': dtype = DType::uint8; return true;
    case 'e': dtype = DType::float16; return true;
    case 'f': dtype = DType::float32; return true;
    case 'd': dtype = DType::float64; return true;
    default: return false;
  }
}

}  // namespace lcsdk::python
