// The transformer encoder kernel for one instruction set.
#include "cpu/encoder_kernel.h"

#include "cpu/exp.h"
#include "cpu/int8_dot.h"

#define LCSDK_UNROLL _Pragma("GCC unroll 8")

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

constexpr int tile_rows = encoder_tile_rows, head_width = Encoder::head_width;
// A tile's accumulators and operands fill the 32 or 16 vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int tile_vectors = 4;
#else
constexpr int tile_vectors = 2;
#endif
constexpr int tile_columns = tile_vectors * lane_count;

LCSDK_INLINE float sum_lanes(FloatVector x) {
  return reduce_lanes(x, [](FloatVector a, FloatVector b) { return a + b; });
}

LCSDK_INLINE float max_lanes(FloatVector x) {
  return reduce_lanes(x, [](FloatVector a, FloatVector b) { return select_max(a, b); });
}

// GELU(x) = max(x, 0) - t * Phi(-t) with t = |x|. The polynomial is a least-squares fit of the
// second term on [0, 4], within 2.3e-4, and 0 at both ends.
LCSDK_INLINE FloatVector compute_gelu(FloatVector x) {
  const FloatVector t = select_min(select_max(x, -x), splat<FloatVector>(4));
  FloatVector p = (-0.000656153351f * t + 0.0101301017f) * t - 0.0588585144f;
  p = (((p * t + 0.143972718f) * t - 0.0492291861f) * t - 0.385892141f) * t + 0.499141284f;
  return select_max(x, FloatVector{}) - p * t;
}

// Calls finish(row, column, sums) for each vector of the product of `tile_rows` rows of `a` with
// `Vectors` vectors of columns of `b`, from `column` on.
template <int Vectors, class Finish>
LCSDK_INLINE void multiply_float_tile(const float* a, int a_stride, const float* b, int b_stride,
                                      int depth, int column, Finish finish) {
  FloatVector sums[tile_rows][Vectors] = {};
  for (b += column; depth > 0; --depth, ++a, b += b_stride) {
    FloatVector values[Vectors];
    LCSDK_UNROLL for (int v = 0; v < Vectors; ++v) {
      values[v] = load<FloatVector>(b + v * lane_count);
    }
    LCSDK_UNROLL for (int r = 0; r < tile_rows; ++r) {
      LCSDK_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += values[v] * a[r * a_stride];
    }
  }
  LCSDK_UNROLL for (int r = 0; r < tile_rows; ++r) {
    LCSDK_UNROLL for (int v = 0; v < Vectors; ++v) finish(r, column + v * lane_count, sums[r][v]);
  }
}

// Replaces `scores` by their unnormalized softmax, and returns the normalizing factor.
LCSDK_INLINE float exponentiate_row(float* scores, int count) {
  FloatVector peaks = load<FloatVector>(scores), sums = {};
  for (int k = 0; k < count; k += lane_count) {
    peaks = select_max(peaks, load<FloatVector>(scores + k));
  }
  const float peak = max_lanes(peaks);
  for (int k = 0; k < count; k += lane_count) {
    // The floor keeps the products with the values normal: subnormal ones are slow.
    const FloatVector power =
        compute_exp(select_max(load<FloatVector>(scores + k) - peak, splat<FloatVector>(-40)));
    store(scores + k, power);
    sums += power;
  }
  return 1 / sum_lanes(sums);
}

// The operations on one range of rows. Matrices are numbered through all blocks.
struct RowRange {
  const Encoder& encoder;
  const EncoderState& state;
  const EncoderScratch& scratch;
  const int begin, row_count, width = encoder.width;
  float* const tokens = state.tokens + int64_t(begin) * width;

  const float* get_parameter(int matrix, Encoder::Parameter parameter) const {
    return encoder.parameters + (int64_t(matrix) * Encoder::parameter_count + parameter) * width;
  }

  uint8_t* get_quantized(int slot) const {
    return reinterpret_cast<uint8_t*>(scratch.quantized[slot]);
  }

  // Quantizes transform(source) into `row` of buffer `slot`, as the input of `matrix`.
  template <class Transform>
  LCSDK_INLINE void quantize_row(const float* source, Transform transform, int matrix, int slot,
                                 int row) const {
    const float *gain = get_parameter(matrix, Encoder::gain),
                *shift = get_parameter(matrix, Encoder::shift);
    const int n = width;
    float* values = scratch.activations + row * n;
    FloatVector highs = {}, negated_lows = {}, sums = {};
    for (int c = 0; c < n; c += lane_count) {
      const FloatVector u = transform(load<FloatVector>(source + c)) * load<FloatVector>(gain + c) +
                            load<FloatVector>(shift + c);
      store(values + c, u);
      highs = select_max(highs, u);
      negated_lows = select_max(negated_lows, -u);
      sums += u;
    }
    const float low = -max_lanes(negated_lows);
    // The last term is 0, or NaN if any value is not finite. The outputs are then NaN too.
    const float step = select_max(max_lanes(highs) - low, 1e-20f) / 255 + 0 * sum_lanes(sums);
    scratch.row_ranges[slot][2 * row] = step;
    scratch.row_ranges[slot][2 * row + 1] = low - min_activation * step;

    const float inverse_step = 1 / step;
    uint8_t* quantized = get_quantized(slot) + row * n;
    for (int group = 0; group < n; group += 64) {
      for (int i = 0; i < 16; i += lane_count) {
        WordVector bytes = {};
        LCSDK_UNROLL for (int k = 0; k < 4; ++k) {
          const FloatVector u = load<FloatVector>(values + group + 16 * k + i);
          // Adding 2^23 rounds to an integer, and leaves it in the lowest bits.
          bytes |= (bit_cast<WordVector>((u - low) * inverse_step + 0x1p23f) & 255) << 8 * k;
        }
        store(quantized + group + 4 * i, bytes ^ (min_activation ? 0x80808080 : 0));
      }
    }
  }

  // Quantizes the layer normalization of the tokens into buffer 0, as the input of `matrix`.
  void quantize_tokens(int matrix) const {
    const int n = width;
    for (int row = 0; row < row_count; ++row) {
      const float* x = tokens + row * n;
      FloatVector sums = {}, squares = {};
      for (int c = 0; c < n; c += lane_count) sums += load<FloatVector>(x + c);
      const float mean = sum_lanes(sums) / float(n);
      for (int c = 0; c < n; c += lane_count) {
        const FloatVector centered = load<FloatVector>(x + c) - mean;
        squares += centered * centered;
      }
      const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / float(n) + encoder.epsilon);
      quantize_row(x, [=](FloatVector v) { return (v - mean) * factor; }, matrix, 0, row);
    }
  }

  // Calls finish(row, column, values) for each vector of the output of `matrix` on buffer `slot`.
  template <class Finish>
  void multiply_quantized(int matrix, int slot, Finish finish) const {
    constexpr int panel_width = Encoder::panel_width;
    const int64_t n = width;
    const int8_t* weights = encoder.weights + matrix * n * n;
    const float *scale = get_parameter(matrix, Encoder::scale),
                *column_sum = get_parameter(matrix, Encoder::column_sum),
                *bias = get_parameter(matrix, Encoder::bias);
    // The weights come from memory, so those of the next columns are prefetched at an even rate.
    const int prefetch_step = select_min(64, 4 * tile_columns * tile_rows / row_count + 1);
    for (int column = 0; column < n; column += tile_columns) {
      const int8_t* panel =
          weights + column / panel_width * panel_width * n + column % panel_width * 4;
      auto prefetch_address = uintptr_t(weights) + (column + tile_columns) * n;
      for (int row = 0; row < row_count; row += tile_rows) {
        const uint8_t* a = get_quantized(slot) + row * n;
        const int8_t* b = panel;
        Int32Vector sums[tile_rows][tile_vectors] = {};
        for (const uint8_t* a_end = a + n; a < a_end; a += 4, b += 4 * panel_width) {
          __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 0, 2);
          prefetch_address += prefetch_step;
          Int32Vector values[tile_vectors];
          LCSDK_UNROLL for (int v = 0; v < tile_vectors; ++v) {
            const int c = v * lane_count;
            values[v] =
                load<Int32Vector>(b + c / panel_width * panel_width * n + c % panel_width * 4);
          }
          LCSDK_UNROLL for (int r = 0; r < tile_rows; ++r) {
            const auto activations = splat<Int32Vector>(load<int32_t>(a + r * n));
            LCSDK_UNROLL for (int v = 0; v < tile_vectors; ++v) {
              sums[r][v] = add_dot_products(sums[r][v], activations, values[v]);
            }
          }
        }
        const float* ranges = scratch.row_ranges[slot] + 2 * row;
        LCSDK_UNROLL for (int r = 0; r < tile_rows; ++r) {
          const float step = ranges[2 * r], offset = ranges[2 * r + 1];
          LCSDK_UNROLL for (int v = 0; v < tile_vectors; ++v) {
            const int c = column + v * lane_count;
            const FloatVector products = __builtin_convertvector(sums[r][v], FloatVector) * step;
            finish(row + r, c,
                   products * load<FloatVector>(scale + c) +
                       (load<FloatVector>(column_sum + c) * offset + load<FloatVector>(bias + c)));
          }
        }
      }
    }
  }

  // Adds the output of `matrix` on transform(activations) to the residual stream.
  template <class Transform>
  void add_residual(int matrix, Transform transform) const {
    for (int row = 0; row < row_count; ++row) {
      quantize_row(scratch.activations + row * width, transform, matrix, 1, row);
    }
    multiply_quantized(matrix, 1, [x = tokens, n = width](int row, int column, FloatVector values) {
      store(x + row * n + column, load<FloatVector>(x + row * n + column) + values);
    });
  }

  // `part` is 0 for the queries, 1 for the keys and 2 for the values.
  float* get_projection(int block, int part, int head) const {
    return state.projections[block % 2] +
           int64_t(part * width + head * head_width) * state.row_count;
  }

  void project_tokens(int block) const {
    const int first_matrix = block * encoder.matrices_per_block;
    quantize_tokens(first_matrix);
    for (int part = 0; part < 3; ++part) {
      float* heads = get_projection(block, part, 0) + begin * head_width;
      const int64_t head_rows = state.row_count;
      multiply_quantized(first_matrix + part, 0, [=](int row, unsigned column, FloatVector values) {
        store(heads + (column / head_width * head_rows + row) * head_width + column % head_width,
              values);
      });
    }
  }

  // Writes one head's columns of the activations.
  void attend(int block, int head) const {
    const int key_count = state.key_count, n = width;
    const float *keys = get_projection(block, 1, head), *values = get_projection(block, 2, head);
    float *transposed = scratch.transposed_keys, *scores = scratch.scores;
    for (int k = 0; k < key_count; k += lane_count) {
      for (int c = 0; c < head_width; c += lane_count) {
        transpose(keys + k * head_width + c, head_width, transposed + c * key_count + k, key_count);
      }
    }
    for (int row = 0; row < row_count; row += tile_rows) {
      const float* queries = get_projection(block, 0, head) + (begin + row) * head_width;
      const float* mask = state.mask + int64_t(begin + row) * key_count;
      const auto store_score = [=](int r, int key, FloatVector sums) {
        store(scores + r * key_count + key, sums + load<FloatVector>(mask + r * key_count + key));
      };
      int key = 0;
      for (; key + tile_columns <= key_count; key += tile_columns) {
        multiply_float_tile<tile_vectors>(queries, head_width, transposed, key_count, head_width,
                                          key, store_score);
      }
      for (; key < key_count; key += lane_count) {
        multiply_float_tile<1>(queries, head_width, transposed, key_count, head_width, key,
                               store_score);
      }
      float factors[tile_rows];
      for (int r = 0; r < tile_rows; ++r) {
        factors[r] = exponentiate_row(scores + r * key_count, key_count);
      }
      float* output = scratch.activations + row * n + head * head_width;
      for (int column = 0; column < head_width; column += tile_columns) {
        multiply_float_tile<tile_vectors>(
            scores, key_count, values, head_width, encoder.token_count, column,
            [&](int r, int c, FloatVector sums) { store(output + r * n + c, sums * factors[r]); });
      }
    }
  }

  void finish_block(int block) const {
    for (int head = 0; head < width / head_width; ++head) attend(block, head);
    int matrix = block * encoder.matrices_per_block + Encoder::attention_matrix_count;
    add_residual(matrix - 1, [](FloatVector x) { return x; });
    quantize_tokens(matrix);
    float* const hidden = scratch.activations;
    for (; matrix < (block + 1) * encoder.matrices_per_block; matrix += 2) {
      multiply_quantized(matrix, 0, [hidden, n = width](int row, int column, FloatVector values) {
        store(hidden + row * n + column, values);
      });
      add_residual(matrix + 1, [](FloatVector x) { return compute_gelu(x); });
    }
  }
};

}  // namespace

void run_encoder_phase(const Encoder& encoder, const EncoderState& state,
                       const EncoderScratch& scratch, int phase, int begin, int end) {
  const RowRange rows{encoder, state, scratch, begin, end - begin};
  if (phase > 0) rows.finish_block(phase - 1);
  if (phase < encoder.block_count) rows.project_tokens(phase);
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
