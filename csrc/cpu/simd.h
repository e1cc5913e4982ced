// Vectors as wide as this translation unit's instruction set, through GCC's and Clang's extensions.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "common/portable.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace lcsdk::cpu::LCSDK_VARIANT {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};

template <class T, int Lanes = vector_bytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::type;

template <class V>
using Element = std::decay_t<decltype(V{}[0])>;

template <class V>
constexpr int lane_count_of = sizeof(V) / sizeof(Element<V>);

// Integers with V's lanes: what a comparison of two Vs gives.
template <class V>
using IndexVector = decltype(V{} < V{});

using FloatVector = Vector<float>;
using WordVector = Vector<uint32_t>;
constexpr int lane_count = lane_count_of<FloatVector>;

template <class V>
LCSDK_INLINE V load(const void* source) {
  V vector;
  __builtin_memcpy(&vector, source, sizeof(V));
  return vector;
}

template <class V, class T>
LCSDK_INLINE V load_converted(const T* source) {
  return __builtin_convertvector(load<Vector<T, lane_count_of<V>>>(source), V);
}

template <class V>
LCSDK_INLINE void store(void* destination, V vector) {
  __builtin_memcpy(destination, &vector, sizeof(V));
}

// Subtracting zero keeps every value, -0 included, so the compiler drops it.
template <class V, class T>
LCSDK_INLINE V splat(T value) {
  return Element<V>(value) - V{};
}

#ifdef __SSE2__
// The same as the portable one, in one instruction where GCC would compare and blend.
#if defined(__AVX512F__)
LCSDK_INLINE FloatVector select_max(FloatVector a, FloatVector b) {
  return _mm512_maskz_max_ps(0xffff, b, a);
}
#elif defined(__AVX2__)
LCSDK_INLINE FloatVector select_max(FloatVector a, FloatVector b) { return _mm256_max_ps(b, a); }
#else
LCSDK_INLINE FloatVector select_max(FloatVector a, FloatVector b) { return _mm_max_ps(b, a); }
#endif
using lcsdk::select_max;
#endif

template <class V, int... Lane>
LCSDK_INLINE V iota(std::integer_sequence<int, Lane...>) {
  return V{Lane...};
}

template <class V>
LCSDK_INLINE V iota() {
  return iota<V>(std::make_integer_sequence<int, lane_count_of<V>>{});
}

// Lane i of the result is lane Selector::get_lane(i) of a followed by b.
template <class Selector, class V, int... Lane>
LCSDK_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Selector::get_lane(Lane)...);
#else
  return __builtin_shuffle(a, b, IndexVector<V>{Selector::get_lane(Lane)...});
#endif
}

template <class Selector, class V>
LCSDK_INLINE V shuffle(V a, V b) {
  return shuffle<Selector>(a, b, std::make_integer_sequence<int, lane_count_of<V>>{});
}

template <int Distance>
struct Butterfly {
  static constexpr int get_lane(int i) { return i ^ Distance; }
};

template <class V, class Op, int Distance = lane_count_of<V> / 2>
LCSDK_INLINE Element<V> reduce_lanes(V vector, Op op) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    return reduce_lanes<V, Op, Distance / 2>(
        op(vector, shuffle<Butterfly<Distance>>(vector, vector)), op);
  }
}

template <int Float16>
struct Zip {
  static constexpr int get_lane(int i) {
    return (i % 2) * lane_count + Float16 * lane_count / 2 + i / 2;
  }
};

// Transposes a square of floats whose rows have the given strides, in floats.
LCSDK_INLINE void transpose(const float* source, int64_t source_stride, float* destination,
                            int64_t destination_stride) {
  FloatVector rows[lane_count];
#pragma GCC unroll 16
  for (int i = 0; i < lane_count; ++i) rows[i] = load<FloatVector>(source + i * source_stride);
#pragma GCC unroll 4
  for (int round = 1; round < lane_count; round *= 2) {
    FloatVector zipped[lane_count];
#pragma GCC unroll 8
    for (int i = 0; i < lane_count / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + lane_count / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(rows[i], rows[i + lane_count / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lane_count; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < lane_count; ++i) store(destination + i * destination_stride, rows[i]);
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
