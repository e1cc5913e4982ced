// A graph as Python compiled it for the CPU: ONNX segments, with native layers between them.
#pragma once

#include <functional>

#include "cpu/layers.h"
#include "runtime/model.h"

namespace lcsdk::runtime {

struct NativeLayer {
  std::vector<int64_t> input_shape, output_shape;                           // of one frame
  std::function<void(const float* input, float* output, int threads)> run;  // one frame
};

struct Program {
  Recipe recipe;  // writes the first segment's input
  std::vector<std::string> segments;
  std::vector<NativeLayer> layers;  // one between each two segments
  std::string head;  // a trained head, from the last segment's features to the logits; or empty
  std::vector<cpu::DenseLayer> stack;         // follows the last segment, if it is not empty
  std::vector<std::shared_ptr<void>> arrays;  // own the weights of `layers` and `stack`
};

// Whether the bundle has an int8 program of the version that `read_int8_program` reads.
bool has_int8_program(const Archive& archive);

// Both throw std::invalid_argument if the bundle is invalid.
Program read_int8_program(Archive& archive, const Model& model);
Program read_float_program(Archive& archive, const Model& model);

}  // namespace lcsdk::runtime
