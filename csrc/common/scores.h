// The arithmetic of every score, shared by the CPU and CUDA kernels.
//
// Each device supplies a Row type, which implements the loops:
//   Row::Real       float or double
//   size()          the element count
//   find_argmax()   the largest element that is not NaN, and its lowest index (0 if there is none)
//   sum<T>(skipped_index, term, operands...)
//                   the sum of term(row[i], operands[i]...) in type T, over i != skipped_index
//   max<T>(...)     likewise, the maximum
//   find_max_dot(vectors, vector_count)
//                   the largest dot product with a row of the dense matrix `vectors`
//   Row::exp(x)     for x <= 0; NaN for NaN; 0 for -inf, or in float at most 1e-37
// A term receives scalars on a GPU and vectors on a CPU, so it may use only operators of both.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

#include "common/portable.h"
#include "lcsdk/decide.h"

namespace lcsdk {

struct ArgMax {
  double value;
  int index;
};

constexpr int no_skipped_index = -1;

namespace scores {

constexpr int gen_class_count = 100;
constexpr double gen_power = 0.1;
// The tenth root is sensitive to masses that underflow in float, so smaller ones use double.
constexpr double min_float_mass = 1e-30;
constexpr double scale_percentile = 0.85;

template <class Row, class Predicate>
LCSDK_KERNEL_INLINE double count_if(const Row& row, int skipped_index, Predicate predicate) {
  return row.template sum<typename Row::Real>(skipped_index, [=](auto a) {
    const decltype(a) zero{};
    return predicate(a) ? zero + 1 : zero;
  });
}

template <class Row>
LCSDK_KERNEL_INLINE double count_masked_classes(const Row& logits) {
  return count_if(logits, no_skipped_index, [](auto a) { return a == -INFINITY; });
}

// Maps floats to integers of the same order, and back: it is its own inverse.
template <class Key>
LCSDK_INLINE Key convert_to_ordered_key(Key bits) {
  return bits < 0 ? bits ^ Key(~std::make_unsigned_t<Key>(0) >> 1) : bits;
}

// Returns the sum of `term` over the k largest elements. Bisecting for the cutoff needs only
// counts, which vectorize; a selection algorithm would need scratch memory and branches.
template <class Row, class Term>
LCSDK_KERNEL_INLINE double sum_top_k(const Row& row, int skipped_index, int k, Term term) {
  using Real = typename Row::Real;
  using Key = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  if (k >= row.size() - (skipped_index != no_skipped_index))
    return row.template sum<Real>(skipped_index, term);

  Key low = convert_to_ordered_key(bit_cast<Key>(Real(-INFINITY))),
      high = convert_to_ordered_key(bit_cast<Key>(Real(INFINITY)));
  Real cutoff;
  double above_count;
  for (;;) {
    const Key middle = (low & high) + ((low ^ high) >> 1);
    cutoff = bit_cast<Real>(convert_to_ordered_key(middle));
    above_count = count_if(row, skipped_index, [=](auto a) { return a > cutoff; });
    if (above_count == k || low >= high) break;
    if (above_count > k) low = middle + 1;
    if (above_count < k) high = middle;
  }
  const double total = row.template sum<Real>(
      skipped_index, [=](auto a) { return a > cutoff ? term(a) : decltype(a){}; });
  if (above_count == k) return total;
  const double tied_sum = row.template sum<Real>(
      skipped_index, [=](auto a) { return a == cutoff ? term(a) : decltype(a){}; });
  return total + tied_sum * (k - above_count) /
                     count_if(row, skipped_index, [=](auto a) { return a == cutoff; });
}

// Returns the sum of exp(logit - max_logit) over all classes except the argmax. Omitting its term
// of 1 preserves the order of confident predictions, whose full sums would all round to 1.
template <class Real, class Row>
LCSDK_KERNEL_INLINE double sum_non_max_exp(const Row& logits, ArgMax argmax) {
  const Real max_logit = Real(argmax.value);
  return logits.template sum<Real>(argmax.index, [=](auto a) { return Row::exp(a - max_logit); });
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_log_sum_exp(const Row& logits, ArgMax argmax) {
  return argmax.value + log(1 + sum_non_max_exp<typename Row::Real>(logits, argmax));
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_softmax(const Row& logits, ArgMax argmax) {
  return 1 / (1 + sum_non_max_exp<typename Row::Real>(logits, argmax));
}

template <class V>
static LCSDK_KERNEL_INLINE V compute_cubic_term(V logit) {
  return logit == -double(INFINITY) ? V{} : logit * logit * logit;
}

// In double, because cubes of both signs cancel.
template <class Row>
LCSDK_KERNEL_INLINE double compute_cubic(const Row& logits) {
  return logits.template sum<double>(no_skipped_index,
                                     [](auto a) { return compute_cubic_term(a); });
}

// Returns log(1 - p) for p <= 0.5, from the series of atanh; the error is below 1e-8.
template <class Real, class V>
static LCSDK_KERNEL_INLINE V compute_log_complement(V p) {
  const V s = p / (2 - p);
  V series{};
  for (int n = 15; n > 0; n -= 2) series = series * (s * s) + Real(1) / Real(n);
  return -2 * s * series;
}

// Returns (p * (1 - p))^gen_power for p <= 0.5. `Math` supplies exp, as a Row does.
template <class Math, class Real, class V>
static LCSDK_KERNEL_INLINE V compute_gen_term(V log_p) {
  return Math::exp(Real(gen_power) * (log_p + compute_log_complement<Real>(Math::exp(log_p))));
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_gen(const Row& logits, ArgMax argmax) {
  using Real = typename Row::Real;
  double non_max_mass = sum_non_max_exp<Real>(logits, argmax);
  if (non_max_mass < min_float_mass) non_max_mass = sum_non_max_exp<double>(logits, argmax);
  const Real max_logit = Real(argmax.value), log_total = Real(log1p(non_max_mass));
  const double non_max_sum = sum_top_k(logits, argmax.index, gen_class_count - 1, [=](auto a) {
    return compute_gen_term<Row, Real>((a - max_logit) - log_total);
  });
  return -(pow(non_max_mass / ((1 + non_max_mass) * (1 + non_max_mass)), gen_power) + non_max_sum);
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_scale(const Row& logits, const Row& features,
                                         const Statistics& statistics) {
  using Real = typename Row::Real;
  const auto apply_relu = [](auto f) { return select_max(f, decltype(f){}); };
  const int top_count =
      select_max(1, features.size() - int(rint(scale_percentile * features.size())));
  const double activation_sum = features.template sum<Real>(no_skipped_index, apply_relu);
  const double ratio = activation_sum == 0 ? 1
                                           : activation_sum / sum_top_k(features, no_skipped_index,
                                                                        top_count, apply_relu);
  const Real gain = Real(exp(ratio));

  const auto rescale_logit = [=](auto a, auto b) { return gain * (a - b) + b; };
  const Real max_logit =
      Real(logits.template max<Real>(no_skipped_index, rescale_logit, statistics.bias));
  const auto compute_mass = [=](auto a, auto b) {
    return Row::exp(rescale_logit(a, b) - max_logit);
  };
  return max_logit +
         log(logits.template sum<Real>(no_skipped_index, compute_mass, statistics.bias));
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_fdbd(const Row& logits, ArgMax argmax, const Row& features,
                                        const Statistics& statistics) {
  using Real = typename Row::Real;
  const Real max_logit = Real(argmax.value);
  const double boundary_distance_sum = logits.template sum<Real>(
      argmax.index,
      [=](auto a, auto inverse) {
        return a == -INFINITY ? decltype(a){} : (max_logit - a) * inverse;
      },
      statistics.inverse_distances + int64_t(argmax.index) * logits.size());
  const double other_class_count =
      select_max(logits.size() - 1 - count_masked_classes(logits), 1.0);
  const double squared_mean_distance = features.template sum<Real>(
      no_skipped_index, [](auto f, auto mean) { return (f - mean) * (f - mean); },
      statistics.feature_mean);
  return boundary_distance_sum / other_class_count / sqrt(select_max(squared_mean_distance, 1e-24));
}

template <class Row>
LCSDK_KERNEL_INLINE double compute_max_cosine(const Row& features, const Statistics& statistics) {
  using Real = typename Row::Real;
  const double max_product =
      features.find_max_dot(statistics.neighbours, statistics.neighbour_count);
  const double squared_norm =
      features.template sum<Real>(no_skipped_index, [](auto f) { return f * f; });
  return max_product / sqrt(select_max(squared_norm, 1e-24));
}

LCSDK_INLINE double standardize(double value, Standardizer standardizer) {
  return (value - standardizer.mean) / standardizer.deviation;
}

template <Score S, class Row>
LCSDK_KERNEL_INLINE double compute_score(const Row& logits, ArgMax argmax, const Row& features,
                                         const Statistics& statistics) {
  if constexpr (S == Score::exp) {
    return compute_log_sum_exp(logits, argmax);
  } else if constexpr (S == Score::cubic) {
    return compute_cubic(logits);
  } else if constexpr (S == Score::softmax) {
    return compute_softmax(logits, argmax);
  } else if constexpr (S == Score::gen) {
    return compute_gen(logits, argmax);
  } else if constexpr (S == Score::max) {
    // The argmax skips NaN, which must still reach the score.
    return argmax.value + logits.template sum<typename Row::Real>(
                              no_skipped_index, [](auto a) { return a == a ? decltype(a){} : a; });
  } else {
    // x - x is 0 if x is finite, and NaN otherwise.
    const double nan_if_non_finite =
        features.template sum<typename Row::Real>(no_skipped_index, [](auto f) { return f - f; });
    if constexpr (S == Score::scale) {
      return nan_if_non_finite + compute_scale(logits, features, statistics);
    } else if constexpr (S == Score::fdbd) {
      return nan_if_non_finite + compute_fdbd(logits, argmax, features, statistics);
    } else if constexpr (S == Score::blend) {
      return nan_if_non_finite +
             standardize(compute_scale(logits, features, statistics), statistics.scale) +
             standardize(compute_fdbd(logits, argmax, features, statistics), statistics.fdbd);
    } else {
      return nan_if_non_finite + standardize(compute_log_sum_exp(logits, argmax), statistics.exp) +
             standardize(compute_max_cosine(features, statistics), statistics.cosine);
    }
  }
}

LCSDK_INLINE bool is_finite(double x) { return fabs(x) < double(INFINITY); }

}  // namespace scores

struct RowDecision {
  int index;
  double score;
  bool known;
};

template <Score S, class Row>
LCSDK_KERNEL_INLINE RowDecision decide_row(const Row& logits, const Row& features,
                                           const Rule& rule) {
  const ArgMax argmax = logits.find_argmax();
  const double score = scores::compute_score<S>(logits, argmax, features, rule.statistics);
  const bool is_valid = scores::is_finite(argmax.value) && scores::is_finite(score) &&
                        (rule.masking || scores::count_masked_classes(logits) == 0);
  return {argmax.index, is_valid ? score : double(NAN), is_valid && score >= rule.threshold};
}

// Applies the background and blank checks, and stores the result in row `row` of `out`.
LCSDK_INLINE void write_decision(const RowDecision& decision, const Rule& rule,
                                 const float* contrast, const Decisions& out, int64_t row) {
  const bool background = decision.known && decision.index == rule.background_index;
  const bool blank = !background && contrast && !(contrast[row] >= rule.min_contrast);
  out.index[row] = decision.index;
  out.score[row] = decision.score;
  out.known[row] = decision.known && !blank && !background;
  if (out.blank) out.blank[row] = blank;
}

constexpr bool needs_features(Score score) { return score >= Score::scale; }

// Calls action(std::integral_constant<Score, score>), so that each score gets a loop of its own.
template <Score First = Score::exp, class Action>
void dispatch_score(Score score, Action action) {
  if (score == First) return action(std::integral_constant<Score, First>{});
  if constexpr (First != Score::nearest)
    dispatch_score<static_cast<Score>(int(First) + 1)>(score, action);
}

}  // namespace lcsdk
