// The element types of matrices and model inputs.
#pragma once

#include <cstdint>

namespace lcsdk {

enum class DType { uint8, float16, float32, float64 };

// Returns the size of one element in bytes.
constexpr int64_t get_element_size(DType dtype) {
  return dtype == DType::uint8 ? 1 : dtype == DType::float16 ? 2 : dtype == DType::float32 ? 4 : 8;
}

}  // namespace lcsdk
