// The network layers that lcsdk runs faster than ONNX Runtime does.
#pragma once

#include <cstdint>

namespace lcsdk::cpu {

// output = (input @ weight) * scale + bias, then max(output, 0) if `relu`.
struct DenseLayer {
  int input_count = 0, output_count = 0;
  const void* weight = nullptr;  // inputs x outputs: int8 with a scale, and float32 without
  const float* scale = nullptr;
  const float* bias = nullptr;
  bool relu = false;
};

// Runs a stack of layers for one image, reading only the weights of non-zero inputs. After a ReLU
// most inputs are zero, and at batch size 1 a dense layer is limited by memory bandwidth.
//
// Layer i reads activations[i] and writes activations[i + 1]. The result is the same for any
// number of threads; 0 means the cores that this process may use.
void run_dense_layers(const DenseLayer* layers, int layer_count, float* const* activations,
                      int threads = 0);

// ONNX's local response normalization with a beta of 0.75, for the NHWC layout.
struct LrnParameters {
  static constexpr int min_channel_count = 16, max_channel_count = 1024, max_size = 31;

  int channel_count, size;
  float alpha, bias;

  bool is_supported() const {
    return channel_count >= min_channel_count && channel_count <= max_channel_count && size >= 1 &&
           size <= max_size && alpha >= 0 && bias >= 1e-30f;
  }
};

void apply_lrn(const LrnParameters& lrn, const float* input, int64_t pixel_count, float* output);

}  // namespace lcsdk::cpu
