// The bindings of lcsdk._cuda. Addresses and streams cross from Python as integers.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/device_scope.h"
#include "cuda/runtime.h"
#include "python/conversions.h"
#include "python/frames.h"

namespace lcsdk::python {

using Address = uintptr_t;

void export_dlpack(py::module_& module);
void export_executor(py::module_& module);
void export_kernels(py::module_& module);
void export_memory(py::module_& module);

// Local to this module: lcsdk._native exports Statistics itself, with host pointers.
struct DeviceStatistics {
  Statistics statistics;
};

// Another library's uint8 CUDA array, and the stream that may still be writing it.
struct ProducedArray {
  ArrayView view;
  std::optional<cuda::Stream> stream;
};

// These read a frame without creating a Python object. They return nullopt for an array that needs
// lcsdk.cuda.array.CudaArray, which reads every protocol and reports what is invalid.
std::optional<ProducedArray> read_foreign_frame(py::handle array);
std::optional<ProducedArray> read_exchange_frame(py::handle array, const py::capsule& table);

template <class T = void>
T* cast_to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline cuda::Stream cast_to_stream(Address handle) { return cast_to_pointer<CUstream_st>(handle); }

}  // namespace lcsdk::python
