// Conversions of matrices, statistics and exceptions, shared by both extensions.
#pragma once

#include <array>
#include <utility>

#include "lcsdk/cuda.h"
#include "lcsdk/decide.h"
#include "python/bindings.h"

namespace lcsdk::python {

// The mean and standard deviation of scale, fdbd, exp and cosine.
using StandardizerPairs = std::array<std::pair<double, double>, 4>;

// Returns the element type of a matrix, or throws if `array` is not a floating-point matrix.
inline DType check_matrix(py::handle array, const py::dtype& type, size_t rank, const char* name) {
  DType dtype;
  if (rank == 2 && read_dtype(type, dtype) && dtype != DType::uint8) return dtype;
  throw std::invalid_argument(
      py::str("{} must be a float16, float32 or float64 array with a row for each image; got {} "
              "of shape {}{}")
          .format(name, type, array.attr("shape"), rank == 1 ? ". For one image, add [None]" : ""));
}

inline Matrix read_matrix(const py::array& array, const char* name) {
  const DType dtype = check_matrix(array, array.dtype(), size_t(array.ndim()), name);
  return {array.data(), dtype, array.shape(0), array.shape(1), array.strides(0), array.strides(1)};
}

// `array` is a CudaArray; None gives an empty matrix.
inline Matrix read_cuda_matrix(py::handle array, const char* name) {
  if (array.is_none()) return {};
  const CudaArrayFields fields(array);
  const DType dtype = check_matrix(array, fields.dtype, fields.shape.size(), name);
  return {fields.data,
          dtype,
          fields.shape[0].cast<int64_t>(),
          fields.shape[1].cast<int64_t>(),
          fields.strides[0].cast<int64_t>(),
          fields.strides[1].cast<int64_t>()};
}

// `tables` holds bias, inverse_distances, feature_mean and neighbours.
inline Statistics create_statistics(int64_t class_count, int64_t feature_count,
                                    int64_t neighbour_count,
                                    const std::array<const float*, 4>& tables,
                                    const StandardizerPairs& pairs) {
  const auto get_standardizer = [&](size_t i) {
    return Standardizer{pairs[i].first, pairs[i].second};
  };
  return {class_count,         feature_count,       neighbour_count,    tables[0],
          tables[1],           tables[2],           tables[3],          get_standardizer(0),
          get_standardizer(1), get_standardizer(2), get_standardizer(3)};
}

// Translates this extension's C++ exceptions to those of lcsdk.errors.
inline void register_exception_translator() {
  py::register_local_exception_translator([](std::exception_ptr exception) {
    const auto set_error = [](const char* type_name, const std::exception& error) {
      py::set_error(py::module_::import("lcsdk.errors").attr(type_name), error.what());
    };
    try {
      if (exception) std::rethrow_exception(exception);
    } catch (const std::invalid_argument& error) {
      set_error("InputError", error);
    } catch (const cuda::Error& error) {
      set_error("DeviceError", error);
    }
  });
}

}  // namespace lcsdk::python
