// The decision kernel for rows with few classes, for one instruction set.
//
// Such a row would leave most lanes of a vector idle, so each lane holds one row instead. The
// formulas are those of common/scores.h. A partial vector is padded and runs the same instructions,
// so a row's score depends on neither its index nor the other rows.
#include "common/scores.h"
#include "cpu/exp.h"
#include "cpu/half.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

static_assert(max_narrow_column_count <= scores::gen_class_count,
              "gen would need a top-k selection");

static_assert(int(Score::scale) == 5, "compute_scores must handle every score of logits");

using DoubleVector = Vector<double>;
constexpr int tile_rows = 32;

// Consecutive rows of logits, transposed, and the intermediate results of each row.
template <class Real>
struct alignas(vector_bytes) Tile {
  Real columns[max_narrow_column_count][tile_rows];
  Real max_logit[tile_rows], argmax[tile_rows], nan_if_invalid[tile_rows];
  Real non_max_mass[tile_rows], log_total[tile_rows], non_max_sum[tile_rows];
  double score[tile_rows];
  int column_count;
  int padded_row_count;  // a multiple of the lane count

  // Calls action(row) with the first row of each vector of type V.
  template <class V, class Action>
  LCSDK_INLINE void for_each_vector(Action action) const {
    for (int row = 0; row < padded_row_count; row += lane_count_of<V>) action(row);
  }

  // Returns the sum of term(logit - max_logit) over all classes except the argmax.
  template <class V, class Term>
  LCSDK_INLINE V sum_non_max(int row, Term term) const {
    const V maximum = load_converted<V>(max_logit + row), index = load_converted<V>(argmax + row);
    V sum{}, column_index{};
    for (int c = 0; c < column_count; ++c, column_index += 1) {
      const V value = term(load_converted<V>(columns[c] + row) - maximum);
      sum += column_index == index ? V{} : value;
    }
    return sum;
  }
};

template <class Stored>
LCSDK_INLINE void gather_columns(const Matrix matrix, const char* source, int row_count,
                                 int padded_row_count, Stored (*__restrict columns)[tile_rows]) {
  for (int c = 0; c < matrix.column_count; ++c, source += matrix.column_stride) {
    if (row_count == 1) {
      // Padding with copies makes this a vector store, which the next load need not wait for.
      const Stored logit = load<Stored>(source);
      for (int r = 0; r < padded_row_count; ++r) columns[c][r] = logit;
      continue;
    }
    if (row_count < padded_row_count) __builtin_memset(columns[c], 0, sizeof(columns[c]));
#pragma GCC unroll 8
    for (int r = 0; r < row_count; ++r)
      columns[c][r] = load<Stored>(source + r * matrix.row_stride);
  }
}

// Columns are read across rows, in an order that hardware prefetchers do not follow.
LCSDK_INLINE void prefetch_next_tile(const Matrix& matrix, const char* source) {
  if (matrix.row_stride > max_narrow_column_count * int64_t(sizeof(double))) return;
  const int64_t tile_bytes = tile_rows * matrix.row_stride;
  for (int64_t offset = tile_bytes; offset < 2 * tile_bytes; offset += 64) {
    // As an integer, since the address may lie past the array; a prefetch never faults.
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(source) + uintptr_t(offset)), 0, 2);
  }
}

// A constant stride lets the compiler deinterleave with fewer shuffles than a transpose takes.
template <int ColumnCount>
LCSDK_INLINE void deinterleave_tile(const float* __restrict source,
                                    float (*__restrict columns)[tile_rows]) {
  for (int r = 0; r < tile_rows; ++r) {
    for (int c = 0; c < ColumnCount; ++c) columns[c][r] = source[r * ColumnCount + c];
  }
}

template <class Real>
void load_tile(const DecideJob& job, int64_t first_row, int row_count, Tile<Real>& tile) {
  const Matrix& matrix = job.logits;
  const char* source = static_cast<const char*>(matrix.data) + first_row * matrix.row_stride;
  const int column_count = tile.column_count = int(matrix.column_count);
  const int padded_row_count = tile.padded_row_count = (row_count + lane_count - 1) & -lane_count;
  prefetch_next_tile(matrix, source);
  if constexpr (std::is_same_v<Real, float>) {
    if (matrix.dtype == DType::float16) {
      Float16 stored[max_narrow_column_count][tile_rows];
      gather_columns(matrix, source, row_count, tile_rows, stored);
      for (int c = 0; c < column_count; ++c) {
        for (int r = 0; r < tile_rows; ++r) tile.columns[c][r] = convert_from_float16(stored[c][r]);
      }
      return;
    }
    const bool is_dense =
        job.logits_in_place && matrix.row_stride == column_count * int64_t(sizeof(float));
    if (is_dense && row_count == tile_rows) {
      const auto* logits = reinterpret_cast<const float*>(source);
      if (column_count == 2) return deinterleave_tile<2>(logits, tile.columns);
      if (column_count == 3) return deinterleave_tile<3>(logits, tile.columns);
    }
    // A row shorter than a vector is loaded with the start of the following rows, if they exist.
    const bool has_following_rows =
        is_dense && first_row + row_count + lane_count <= matrix.row_count;
    if (job.logits_in_place && row_count == padded_row_count &&
        (column_count >= lane_count || has_following_rows)) {
      const int64_t stride = matrix.row_stride / int64_t(sizeof(float));
      for (int r = 0; r < row_count; r += lane_count) {
        for (int offset = 0; offset < column_count; offset += lane_count) {
          const int c = select_min(offset, select_max(column_count - lane_count, 0));
          transpose(reinterpret_cast<const float*>(source) + (r * stride + c), stride,
                    tile.columns[c] + r, tile_rows);
        }
      }
      return;
    }
  }
  gather_columns(matrix, source, row_count, padded_row_count, tile.columns);
}

template <class Real>
LCSDK_INLINE void find_argmax(bool masking, Tile<Real>& tile) {
  using V = Vector<Real>;
  tile.template for_each_vector<V>([&](int row) {
    V maximum = splat<V>(-INFINITY), minimum = splat<V>(INFINITY), index{};
    V column_index = splat<V>(tile.column_count - 1);
    // Backwards, so that a tie ends on the lowest index. NaN fails every comparison.
    for (int c = tile.column_count - 1; c >= 0; --c, column_index -= 1) {
      const V logit = load<V>(tile.columns[c] + row);
      index = logit >= maximum ? column_index : index;
      maximum = select_max(maximum, logit);
      minimum = select_min(minimum, logit);
    }
    store(tile.max_logit + row, maximum);
    store(tile.nan_if_invalid + row, (maximum - maximum) + (masking ? V{} : minimum - minimum));
    store(tile.argmax + row, index);
  });
}

// Returns log(x) for normal x > 0. NaN stays NaN.
template <class V>
LCSDK_INLINE V compute_log(V x) {
  using E = Element<V>;
  using Word = std::conditional_t<sizeof(E) == 4, uint32_t, uint64_t>;
  constexpr int fraction_bits = sizeof(E) == 4 ? 23 : 52, bias = sizeof(E) == 4 ? 127 : 1023;
  constexpr E integer_offset = E(Word(1) << fraction_bits);
  // Splits x into 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
  const Word min_mantissa = bit_cast<Word>(E(M_SQRT1_2));
  const auto bits = bit_cast<Vector<Word>>(x) + (bit_cast<Word>(E(1)) - min_mantissa);
  const V exponent =
      bit_cast<V>(bits >> fraction_bits | bit_cast<Word>(integer_offset)) - (integer_offset + bias);
  const V mantissa = bit_cast<V>((bits & ((Word(1) << fraction_bits) - 1)) + min_mantissa);
  // The series of atanh, to the precision of E.
  const V s = (mantissa - 1) / (mantissa + 1);
  V series = x - x;
#pragma GCC unroll 10
  for (int n = sizeof(E) == 4 ? 9 : 19; n > 0; n -= 2) series = series * (s * s) + E(2.0 / n);
  return exponent * E(M_LN2) + s * series;
}

// Returns log(1 + x) for x >= 0. The second term restores what the addition rounds off.
template <class V>
LCSDK_INLINE V compute_log1p(V x) {
  const V total = 1 + x;
  return compute_log(total) + (x - (total - 1)) / total;
}

template <class Real>
LCSDK_INLINE void compute_cubic(Tile<Real>& tile) {
  tile.template for_each_vector<DoubleVector>([&](int row) {
    DoubleVector sum{};
    for (int c = 0; c < tile.column_count; ++c) {
      sum += scores::compute_cubic_term(load_converted<DoubleVector>(tile.columns[c] + row));
    }
    store(tile.score + row, sum);
  });
}

template <class Real>
LCSDK_INLINE void compute_max(Tile<Real>& tile) {
  using V = Vector<Real>;
  // The argmax skips NaN, which must still reach the score.
  tile.template for_each_vector<V>([&](int row) {
    store(tile.non_max_sum + row,
          tile.template sum_non_max<V>(row, [](V x) { return x == x ? V{} : x; }));
  });
  tile.template for_each_vector<DoubleVector>([&](int row) {
    store(tile.score + row, load_converted<DoubleVector>(tile.max_logit + row) +
                                load_converted<DoubleVector>(tile.non_max_sum + row));
  });
}

template <class Real>
LCSDK_INLINE void compute_gen(Tile<Real>& tile) {
  using V = Vector<Real>;
  const auto exp = [](auto x) { return compute_exp(x); };
  tile.template for_each_vector<DoubleVector>([&](int row) {
    DoubleVector mass = load_converted<DoubleVector>(tile.non_max_mass + row);
    const auto underflows = mass < scores::min_float_mass;
    if (reduce_lanes(underflows, [](auto a, auto b) { return a | b; })) {
      mass = underflows ? tile.template sum_non_max<DoubleVector>(row, exp) : mass;
    }
    const DoubleVector log_total = load_converted<DoubleVector>(tile.log_total + row);
    const DoubleVector max_term = exp(scores::gen_power * (compute_log(mass) - 2 * log_total));
    store(tile.score + row, mass == 0 ? DoubleVector{} : max_term);
  });
  tile.template for_each_vector<V>([&](int row) {
    const V log_total = load<V>(tile.log_total + row);
    store(tile.non_max_sum + row, tile.template sum_non_max<V>(row, [=](V shifted_logit) {
      return scores::compute_gen_term<Exponential, Real>(shifted_logit - log_total);
    }));
  });
  tile.template for_each_vector<DoubleVector>([&](int row) {
    store(tile.score + row, -(load<DoubleVector>(tile.score + row) +
                              load_converted<DoubleVector>(tile.non_max_sum + row)));
  });
}

template <class Real>
void compute_scores(Score score, Tile<Real>& tile) {
  using V = Vector<Real>;

  if (score == Score::cubic) return compute_cubic(tile);
  if (score == Score::max) return compute_max(tile);
  tile.template for_each_vector<V>([&](int row) {
    const V mass = tile.template sum_non_max<V>(row, [](V x) { return compute_exp(x); });
    store(tile.non_max_mass + row, mass);
    if (score != Score::softmax) store(tile.log_total + row, compute_log1p(mass));
  });
  if (score == Score::gen) return compute_gen(tile);
  tile.template for_each_vector<DoubleVector>([&](int row) {
    const auto load_row = [=](const Real* values) {
      return load_converted<DoubleVector>(values + row);
    };
    store(tile.score + row, score == Score::softmax
                                ? 1 / (1 + load_row(tile.non_max_mass))
                                : load_row(tile.max_logit) + load_row(tile.log_total));
  });
}

// Sets the score to NaN where decide_row would.
template <class Real>
LCSDK_INLINE void invalidate_scores(Tile<Real>& tile) {
  tile.template for_each_vector<DoubleVector>([&](int row) {
    const DoubleVector score = load<DoubleVector>(tile.score + row);
    const DoubleVector check =
        (score - score) + load_converted<DoubleVector>(tile.nan_if_invalid + row);
    store(tile.score + row, check == 0 ? score : splat<DoubleVector>(NAN));
  });
}

template <class Real>
void decide_tiles(const DecideJob& job, int64_t begin, int64_t end) {
  // Copies, which the compiler knows that the stores below leave unchanged.
  const Rule rule = job.rule;
  const Decisions out = job.out;
  const float* const contrast = job.contrast;
  Tile<Real> tile;
  for (int64_t first = begin; first < end; first += tile_rows) {
    const int row_count = int(select_min<int64_t>(tile_rows, end - first));
    load_tile(job, first, row_count, tile);
    find_argmax(rule.masking, tile);
    compute_scores(rule.score, tile);
    invalidate_scores(tile);
#pragma GCC ivdep
    for (int r = 0; r < row_count; ++r) {
      const RowDecision decision{int(tile.argmax[r]), tile.score[r],
                                 tile.score[r] >= rule.threshold};
      write_decision(decision, rule, contrast, out, first + r);
    }
  }
}

}  // namespace

void decide_narrow_rows(const DecideJob& job, int64_t begin, int64_t end) {
  if (job.in_double) return decide_tiles<double>(job, begin, end);
  decide_tiles<float>(job, begin, end);
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
