// The decision kernel for one instruction set.
#include "cpu/half.h"
#include "cpu/kernels.h"
#include "cpu/vector_row.h"

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

// The prefetch distance, which covers the memory latency.
constexpr int64_t prefetch_bytes = 8192;

template <class Real, class Stored>
LCSDK_INLINE Real load_element(const char* source) {
  const Stored value = load<Stored>(source);
  if constexpr (std::is_same_v<Stored, Float16>) {
    return convert_from_float16(value);
  } else {
    return Real(value);
  }
}

template <class Stored, class Real>
void gather_tile(const Matrix matrix, const char* source, int row_count, Real* __restrict tile) {
  const int64_t column_count = matrix.column_count;
  if (matrix.column_stride == sizeof(Stored)) {
    for (int r = 0; r < row_count; ++r, source += matrix.row_stride, tile += column_count) {
      for (int64_t c = 0; c < column_count; ++c)
        tile[c] = load_element<Real, Stored>(source + c * sizeof(Stored));
    }
    return;
  }
  for (int64_t c = 0; c < column_count; ++c, source += matrix.column_stride) {
    for (int r = 0; r < row_count; ++r) {
      tile[r * column_count + c] = load_element<Real, Stored>(source + r * matrix.row_stride);
    }
  }
}

// Consecutive rows of a matrix, each a contiguous array of Real.
template <class Real>
struct Tile {
  const char* data;
  int64_t stride;
  int column_count;

  Tile(const Matrix& matrix, bool in_place, int64_t first, int row_count, Real* buffer)
      : data(static_cast<const char*>(matrix.data) + first * matrix.row_stride),
        stride(matrix.row_stride),
        column_count(int(matrix.column_count)) {
    if (in_place) return;
    if (matrix.dtype == DType::float16) gather_tile<Float16>(matrix, data, row_count, buffer);
    if (matrix.dtype == DType::float32) gather_tile<float>(matrix, data, row_count, buffer);
    if (matrix.dtype == DType::float64) gather_tile<double>(matrix, data, row_count, buffer);
    data = reinterpret_cast<const char*>(buffer);
    stride = column_count * int64_t(sizeof(Real));
  }

  LCSDK_INLINE VectorRow<Real> get_row(int r) const {
    const char* start = data + r * stride;
    // As an integer, since the address may lie past the array; a prefetch never faults.
    const uintptr_t prefetch_address = uintptr_t(start) + uintptr_t(stride + prefetch_bytes);
    return {reinterpret_cast<const Real*>(start), column_count,
            reinterpret_cast<void*>(prefetch_address)};
  }
};

template <Score S, class Real>
void decide_tiles(const DecideJob& job, int64_t begin, int64_t end, Real* buffer) {
  for (int64_t first = begin; first < end; first += job.tile_rows) {
    const int row_count = int(select_min<int64_t>(job.tile_rows, end - first));
    const Tile<Real> logits(job.logits, job.logits_in_place, first, row_count, buffer);
    const Tile<Real> features(
        job.features, job.features_in_place, first, row_count,
        job.features_in_place ? buffer : buffer + row_count * job.logits.column_count);
    for (int r = 0; r < row_count; ++r) {
      const RowDecision decision = decide_row<S>(logits.get_row(r), features.get_row(r), job.rule);
      write_decision(decision, job.rule, job.contrast, job.out, first + r);
    }
  }
}

}  // namespace

void decide_rows(const DecideJob& job, int64_t begin, int64_t end, void* tile) {
  dispatch_score(job.rule.score, [&](auto score) {
    constexpr Score S = decltype(score)::value;
    if (job.in_double) return decide_tiles<S>(job, begin, end, static_cast<double*>(tile));
    decide_tiles<S>(job, begin, end, static_cast<float*>(tile));
  });
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
