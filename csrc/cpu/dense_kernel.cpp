// The sparse dense-layer kernel for one instruction set.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

// Weight rows read together. Several streams saturate memory, and the sums are stored less often.
constexpr int group_size = 8;

LCSDK_INLINE FloatVector load_weights(const float* source) { return load<FloatVector>(source); }

// Without the intrinsic, GCC widens the bytes one at a time.
LCSDK_INLINE FloatVector load_weights(const int8_t* source) {
#if defined(__AVX512F__)
  const auto words = _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source));
#elif defined(__AVX2__)
  const auto words =
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#else
  const auto words =
      Vector<int32_t>(load<uint32_t>(source) * WordVector{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
  return __builtin_convertvector(Vector<int32_t>(words), FloatVector);
}

template <class Weight>
struct Group {
  const Weight* rows[group_size];
  float inputs[group_size];
};

// Gathers the next non-zero inputs, starting at `input_index`. NaN is non-zero, so it propagates. A
// partial group is padded with zeros. Returns false if the group is empty.
template <class Weight>
LCSDK_INLINE bool gather_nonzero_inputs(const DenseLayer& layer, const float* input,
                                        int& input_index, int end, Group<Weight>& next) {
  const Weight* weight = static_cast<const Weight*>(layer.weight);
  int count = 0;
  for (; input_index < end && count < group_size; ++input_index) {
    next.rows[count] = weight + int64_t(input_index) * layer.output_count;
    next.inputs[count] = input[input_index];
    count += input[input_index] != 0;
  }
  for (int n = count; n < group_size; ++n) {
    next.rows[n] = count ? next.rows[0] : weight;
    next.inputs[n] = 0;
  }
  return count > 0;
}

template <class Weight>
void sum_rows(const DenseLayer& layer, const float* input, int input_index, int end, float* sums) {
  const int output_count = layer.output_count;
  __builtin_memset(sums, 0, size_t(output_count) * sizeof(float));
  Group<Weight> next;
  for (bool has_more = gather_nonzero_inputs(layer, input, input_index, end, next); has_more;) {
    const Group<Weight> current = next;
    has_more = gather_nonzero_inputs(layer, input, input_index, end, next);
    int o = 0;
    for (; o + lane_count <= output_count; o += lane_count) {
      FloatVector sum = load<FloatVector>(sums + o);
#pragma GCC unroll 8
      for (int n = 0; n < group_size; ++n) {
        // A hardware prefetcher cannot predict the next group's rows.
        if (o * sizeof(Weight) % 64 == 0) __builtin_prefetch(next.rows[n] + o, 0, 2);
        sum += load_weights(current.rows[n] + o) * current.inputs[n];
      }
      store(sums + o, sum);
    }
    for (; o < output_count; ++o) {
      for (int n = 0; n < group_size; ++n) sums[o] += float(current.rows[n][o]) * current.inputs[n];
    }
  }
}

}  // namespace

void accumulate_dense_rows(const DenseLayer& layer, const float* input, int begin, int end,
                           float* sums) {
  if (layer.scale) return sum_rows<int8_t>(layer, input, begin, end, sums);
  sum_rows<float>(layer, input, begin, end, sums);
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
