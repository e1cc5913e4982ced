// The interface between the encoder's launcher and its kernel, which is compiled once per int8
// instruction set.
#pragma once

#include "cpu/encoder.h"

namespace lcsdk::cpu {

constexpr int encoder_tile_rows = 6;

// Memory shared by all threads. Its rows are tokens, padded with finite values to `row_count`.
struct EncoderState {
  int row_count;  // a multiple of `encoder_tile_rows`, and at least `key_count`
  int key_count;  // the token count, rounded up to a multiple of 16
  float* tokens;  // (row_count, width): the residual stream
  float* mask;    // (row_count, key_count); padding keys are masked
  // (3, heads, row_count, head_width). Blocks alternate between the two, so that a thread may start
  // the next block while others still read this one's keys and values.
  float* projections[2];
};

// One thread's memory, for as many rows as a task has.
struct EncoderScratch {
  float* activations;      // (rows, width)
  float* quantized[2];     // (rows, width) bytes
  float* row_ranges[2];    // (rows, 2): value = integer * row_range[0] + row_range[1]
  float* transposed_keys;  // (head_width, key_count)
  float* scores;           // (encoder_tile_rows, key_count)
};

// For the rows from `begin` to `end`, which are multiples of `encoder_tile_rows`: finishes block
// `phase` - 1, then computes the queries, keys and values of block `phase`, if those blocks exist.
using EncoderKernel = void(const Encoder& encoder, const EncoderState& state,
                           const EncoderScratch& scratch, int phase, int begin, int end);

}  // namespace lcsdk::cpu
