// A stack of pre-norm transformer blocks, with int8 linear layers and float32 attention.
//
// Activations are quantized per token at run time, so a result depends on no other image, and on
// neither the thread count nor a calibrated range.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lcsdk::cpu {

// Every linear layer is a (width, width) matrix. A block has, in order: query, key, value and
// projection, then an expansion and a contraction for each `width` hidden units of its MLP. Square
// matrices fit the cache, and give each group of hidden units its own quantization scale.
struct Encoder {
  static constexpr int head_width = 64, attention_matrix_count = 4;
  // Weights are packed as (width / 16, width / 64, 16, 16, 4). Element [p][g][i][o][k] connects
  // input 64 * g + 16 * k + i to output 16 * p + o. They must be greater than -128.
  static constexpr int panel_width = 16;
  // Per matrix, one row of `width` floats for each of these. With u = input * gain + shift,
  // output = (u @ weight) * scale + bias; `column_sum` is the sum of a weight column times `scale`.
  // Matrices that share an input use the gain and shift of the first.
  enum Parameter { gain, shift, scale, column_sum, bias, parameter_count };

  int block_count, matrices_per_block, width, token_count;
  int output_token_count;  // the last block computes only these first tokens
  float epsilon;           // of the layer normalizations
  const int8_t* weights;
  const float* parameters;
  const float* mask;  // (token_count, token_count), added to the attention scores
};

// The instruction sets that this CPU can run an encoder with, fastest first.
std::vector<std::string> list_encoder_variants();

// From (token_count, width) `input` to (output_token_count, width) `output`. An empty `variant`
// means the fastest; 0 `threads` means the available cores.
void run_encoder(const Encoder& encoder, const float* input, float* output, int threads = 0,
                 const std::string& variant = "");

}  // namespace lcsdk::cpu
