// The GPU's two Rows (see common/scores.h).
#pragma once

#include <cuda_fp16.h>

#include "common/scores.h"
#include "cuda/thread_group.h"

namespace lcsdk::cuda {

struct Exponential {
  static LCSDK_KERNEL_INLINE float exp(float x) { return __expf(x); }
  static LCSDK_KERNEL_INLINE double exp(double x) { return ::exp(x); }
};

LCSDK_KERNEL_INLINE float promote(__half value) { return __half2float(value); }
LCSDK_KERNEL_INLINE float promote(float value) { return value; }
LCSDK_KERNEL_INLINE double promote(double value) { return value; }

// A thread group holds the row in registers: memory is read once, with all loads in flight.
// A thread takes RunLength consecutive elements at a time; the row's length is a multiple of that.
template <int SlotCount, int RunLength>
class RegisterRow : public Exponential {
 public:
  using Real = float;

  // The row is dense float16 or float32, with at most SlotCount elements per thread.
  LCSDK_KERNEL_INLINE RegisterRow(const Matrix& matrix, int64_t row, int group_size,
                                  int thread_rank)
      : size_(int(matrix.column_count)), group_size_(group_size), thread_rank_(thread_rank) {
    run_count_ = int(unsigned(size_ / RunLength - thread_rank + group_size - 1) / group_size);
    const void* start = static_cast<const char*>(matrix.data) + row * matrix.row_stride;
    if (matrix.dtype == DType::float16) {
      load(static_cast<const __half*>(start));
    } else {
      load(static_cast<const float*>(start));
    }
  }

  LCSDK_KERNEL_INLINE int size() const { return size_; }

  LCSDK_KERNEL_INLINE ArgMax find_argmax() const {
    float max_value = -INFINITY;
    int max_slot = 0;
#pragma unroll
    for (int s = 0; s < SlotCount; ++s) {
      if (values_[s] > max_value) max_value = values_[s], max_slot = s;
    }
    const int index = max_value > -INFINITY ? get_index(max_slot) : 0;
    const auto best = reduce_group_inline(Candidate<float>{max_value, index}, Max{}, group_size_);
    return {best.value, best.index};
  }

  template <class T, class Term>
  LCSDK_KERNEL_INLINE double sum(int skipped_index, Term term) const {
    const int skipped_slot = find_slot(skipped_index);
    T total = 0;
#pragma unroll
    for (int s = 0; s < SlotCount; ++s) {
      const T value = term(T(values_[s]));
      total += is_in_row(s) && s != skipped_slot ? value : 0;
    }
    return reduce_group_inline(total, Add{}, group_size_);
  }

 private:
  LCSDK_KERNEL_INLINE int get_index(int slot) const {
    return (slot / RunLength * group_size_ + thread_rank_) * RunLength + slot % RunLength;
  }

  // Returns -1 for an element that another thread holds, or a negative index.
  LCSDK_KERNEL_INLINE int find_slot(int index) const {
    const unsigned run = unsigned(index) / RunLength, round = run / unsigned(group_size_);
    const bool is_held = index >= 0 && int(run - round * group_size_) == thread_rank_;
    return is_held ? int(round) * RunLength + index % RunLength : -1;
  }

  // Slots are compared, not indices: the compiler would keep each index in a register, and spill.
  LCSDK_KERNEL_INLINE bool is_in_row(int slot) const { return slot / RunLength < run_count_; }

  template <class Stored>
  LCSDK_KERNEL_INLINE void load(const Stored* source) {
    struct alignas(sizeof(Stored) * RunLength) Run {
      Stored elements[RunLength];
    };
    if (RunLength > 1 && reinterpret_cast<uintptr_t>(source) % sizeof(Run) == 0) {
#pragma unroll
      for (int s = 0; s < SlotCount; s += RunLength) {
        Run run{};
        if (is_in_row(s)) run = *reinterpret_cast<const Run*>(source + get_index(s));
#pragma unroll
        for (int i = 0; i < RunLength; ++i) {
          values_[s + i] = is_in_row(s) ? promote(run.elements[i]) : -INFINITY;
        }
      }
      return;
    }
#pragma unroll
    for (int s = 0; s < SlotCount; ++s) {
      values_[s] = is_in_row(s) ? promote(source[get_index(s)]) : -INFINITY;
    }
  }

  int size_, group_size_, thread_rank_, run_count_;
  float values_[SlotCount];
};

// A thread group reads a row of any length, type and stride in place; later passes hit the cache.
template <class R>
class MemoryRow : public Exponential {
 public:
  using Real = R;

  LCSDK_KERNEL_INLINE MemoryRow(const Matrix& matrix, int64_t row, int group_size)
      : data_(static_cast<const char*>(matrix.data) + row * matrix.row_stride),
        stride_(matrix.column_stride),
        dtype_(matrix.dtype),
        size_(int(matrix.column_count)),
        group_size_(group_size),
        thread_rank_(int(threadIdx.x) & (group_size - 1)) {}

  LCSDK_KERNEL_INLINE int size() const { return size_; }

  LCSDK_KERNEL_INLINE ArgMax find_argmax() const {
    const Candidate<R> local = dtype_ == DType::float32   ? find_local_argmax<float>()
                               : dtype_ == DType::float16 ? find_local_argmax<__half>()
                                                          : find_local_argmax<double>();
    const Candidate<R> best = reduce_group(local, Max{}, group_size_);
    return {best.value, best.index};
  }

  template <class T, class Term, class... Operands>
  LCSDK_KERNEL_INLINE double sum(int skipped_index, Term term, const Operands*... operands) const {
    return reduce(T(0), Add{}, skipped_index, term, operands...);
  }

  template <class T, class Term, class... Operands>
  LCSDK_KERNEL_INLINE double max(int skipped_index, Term term, const Operands*... operands) const {
    return reduce(T(-INFINITY), Max{}, skipped_index, term, operands...);
  }

  // Each warp takes several vectors at a time, so that the latencies of their loads overlap.
  LCSDK_KERNEL_INLINE double find_max_dot(const float* vectors, int64_t vector_count) const {
    const int lane_count = select_min(group_size_, int(warp_size));
    const int step = group_size_ / lane_count * vectors_per_warp;
    R max_dot = -INFINITY;
#pragma unroll 1
    for (int64_t n = thread_rank_ / lane_count * vectors_per_warp; n < vector_count; n += step) {
      R dots[vectors_per_warp] = {};
#pragma unroll 2
      for (int i = thread_rank_ & (lane_count - 1); i < size_; i += lane_count) {
        float operands[vectors_per_warp];
#pragma unroll
        for (int j = 0; j < vectors_per_warp; ++j) {
          operands[j] = vectors[select_min(n + j, vector_count - 1) * size_ + i];
        }
        const R value = load_element(i);
#pragma unroll
        for (int j = 0; j < vectors_per_warp; ++j) dots[j] += value * operands[j];
      }
#pragma unroll
      for (const R dot : dots) max_dot = select_max(max_dot, reduce_lanes(dot, Add{}, lane_count));
    }
    return reduce_group(double(max_dot), Max{}, group_size_);
  }

 private:
  // Long float sums lose precision, so each run of this length is added to a double.
  static constexpr int max_float_run = 32;
  static constexpr int vectors_per_warp = 16;

  template <class Stored>
  LCSDK_KERNEL_INLINE R load_stored(int i) const {
    return R(promote(*reinterpret_cast<const Stored*>(data_ + i * stride_)));
  }

  LCSDK_KERNEL_INLINE R load_element(int i) const {
    if (dtype_ == DType::float32) return load_stored<float>(i);
    return dtype_ == DType::float16 ? load_stored<__half>(i) : load_stored<double>(i);
  }

  // Only this pass is bound by memory latency, so only it is unrolled.
  template <class Stored>
  LCSDK_KERNEL_INLINE Candidate<R> find_local_argmax() const {
    Candidate<R> best{R(-INFINITY), 0};
#pragma unroll 4
    for (int i = thread_rank_; i < size_; i += group_size_) {
      const R value = load_stored<Stored>(i);
      if (value > best.value) best = {value, i};
    }
    return best;
  }

  template <class T, class Op, class Term, class... Operands>
  LCSDK_KERNEL_INLINE double reduce(T identity, Op op, int skipped_index, Term term,
                                    const Operands*... operands) const {
    double total = identity;
#pragma unroll 1
    for (int i = thread_rank_; i < size_;) {
      const int stop = select_min(size_, i + max_float_run * group_size_);
      T part = identity;
#pragma unroll 1
      for (; i < stop; i += group_size_) {
        const T value = term(T(load_element(i)), T(operands[i])...);
        part = op(part, i == skipped_index ? identity : value);
      }
      total = op(total, double(part));
    }
    return reduce_group(total, op, group_size_);
  }

  const char* data_;
  int64_t stride_;
  DType dtype_;
  int size_, group_size_, thread_rank_;
};

}  // namespace lcsdk::cuda
