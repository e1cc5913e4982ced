// The CPU's Row (see common/scores.h). A row is read from memory once and then stays in cache.
#pragma once

#include "common/scores.h"
#include "cpu/exp.h"
#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {

template <class T>
class VectorRow : public Exponential {
 public:
  using Real = T;

  // Sums prefetch the memory at `prefetch_address`, which a later row reads.
  LCSDK_INLINE VectorRow(const T* data, int size, const void* prefetch_address)
      : data_(data), size_(size), prefetch_address_(static_cast<const char*>(prefetch_address)) {}

  LCSDK_INLINE int size() const { return size_; }

  template <class E, class Term, class... Operands>
  LCSDK_INLINE double sum(int skipped_index, Term term, const Operands*... operands) const {
    return dispatch_width<E>([&](auto zero) __attribute__((always_inline)) {
      return reduce<true>(
          zero, [](auto a, auto b) { return a + b; }, skipped_index, term, operands...);
    });
  }

  template <class E, class Term, class... Operands>
  LCSDK_INLINE double max(int skipped_index, Term term, const Operands*... operands) const {
    return dispatch_width<E>([&](auto zero) __attribute__((always_inline)) {
      return reduce<false>(
          zero - E(INFINITY), [](auto a, auto b) { return select_max(a, b); }, skipped_index, term,
          operands...);
    });
  }

  LCSDK_INLINE double find_max_dot(const float* vectors, int64_t vector_count) const {
    const auto multiply = [](auto a, auto b) { return a * b; };
    double max_dot = -INFINITY;
    for (int64_t n = 0; n < vector_count; ++n) {
      max_dot = select_max(max_dot, sum<T>(no_skipped_index, multiply, vectors + n * size_));
    }
    return max_dot;
  }

  LCSDK_INLINE ArgMax find_argmax() const {
    const ArgMax argmax =
        size_ >= 2 * block_size
            ? find_argmax_by_blocks()
            : dispatch_width<T>([&](auto zero) __attribute__((always_inline)) {
                const T max_value = T(max<T>(no_skipped_index, [](auto a) { return a; }));
                return ArgMax{max_value, find_first_equal(max_value - zero, 0, size_)};
              });
    return {argmax.value, argmax.index < size_ ? argmax.index : 0};
  }

 private:
  // Long float sums lose precision, so each run of this length is added to a double.
  static constexpr int max_float_run = 2048;
  static constexpr int block_size = 4 * lane_count_of<Vector<T>>;

  // Calls `action` with a zero of the widest vector that fits, so no load passes the row's end.
  template <class E, class Action>
  LCSDK_INLINE auto dispatch_width(Action action) const {
    if (size_ >= lane_count_of<Vector<E>>) return action(Vector<E>{});
    if (size_ >= int(16 / sizeof(E))) return action(Vector<E, 16 / sizeof(E)>{});
    return action(Vector<E, 1>{});
  }

  template <bool Prefetch, class V, class Op, class Term, class... Operands>
  LCSDK_INLINE double reduce(V identity, Op op, int skipped_index, Term term,
                             const Operands*... operands) const {
    using I = IndexVector<V>;
    constexpr int width = lane_count_of<V>;
    const auto compute_term = [&](int start, int vector = 0) __attribute__((always_inline)) {
      const int i = start + vector * width;
      if constexpr (Prefetch) __builtin_prefetch(prefetch_address_ + i * sizeof(T), 0, 2);
      const V value = term(load_converted<V>(data_ + i), load_converted<V>(operands + i)...);
      if (__builtin_constant_p(skipped_index) && skipped_index == no_skipped_index) return value;
      return iota<I>() + vector * width == skipped_index - start ? identity : value;
    };
    double total = identity[0];
    for (int i = 0; i < size_;) {
      const int stop = select_min(size_, i + max_float_run);
      V a = identity, b = identity, c = identity, d = identity;
      for (; i + 4 * width <= stop; i += 4 * width) {
        a = op(a, compute_term(i));
        b = op(b, compute_term(i, 1));
        c = op(c, compute_term(i, 2));
        d = op(d, compute_term(i, 3));
      }
      for (; i + width <= stop; i += width) a = op(a, compute_term(i));
      // The last vector overlaps the one before, and drops the lanes already counted.
      if (i < stop)
        b = op(b, iota<I>() >= width - (stop - i) ? compute_term(stop - width) : identity);
      i = stop;
      total = op(total, double(reduce_lanes(op(op(a, b), op(c, d)), op)));
    }
    return total;
  }

  // Records only the block of each lane's maximum, which halves the work; then searches one block.
  LCSDK_INLINE ArgMax find_argmax_by_blocks() const {
    using V = Vector<T>;
    using I = IndexVector<V>;
    V best = splat<V>(-INFINITY);
    I best_blocks{};
    const auto visit_block = [&](int start) __attribute__((always_inline)) {
      V max_value = splat<V>(-INFINITY);
#pragma GCC unroll 4
      for (int i = 0; i < block_size; i += lane_count_of<V>)
        max_value = select_max(max_value, load<V>(data_ + start + i));
      best_blocks = max_value > best ? splat<I>(start) : best_blocks;
      best = select_max(best, max_value);
    };
    for (int start = 0; start < size_ - block_size; start += block_size) visit_block(start);
    visit_block(size_ - block_size);
    const T max_value = reduce_lanes(best, [](auto a, auto b) { return select_max(a, b); });
    return {max_value,
            find_first_equal(splat<V>(max_value),
                             find_min_index(best == max_value ? best_blocks : splat<I>(size_)),
                             block_size)};
  }

  // Returns size_ or more if absent. Iterates backwards, so each lane ends on its lowest match.
  template <class V>
  LCSDK_INLINE int find_first_equal(V value, int start, int count) const {
    using I = IndexVector<V>;
    I indices = splat<I>(size_);
    for (int i = count - lane_count_of<V>; i > 0; i -= lane_count_of<V>) {
      indices = load<V>(data_ + start + i) == value ? iota<I>() + i : indices;
    }
    return start + find_min_index(load<V>(data_ + start) == value ? iota<I>() : indices);
  }

  template <class I>
  static LCSDK_INLINE int find_min_index(I indices) {
    return int(reduce_lanes(indices, [](auto a, auto b) { return select_min(a, b); }));
  }

  const T* data_;
  int size_;
  const char* prefetch_address_;
};

}  // namespace lcsdk::cpu::LCSDK_VARIANT
