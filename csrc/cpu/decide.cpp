// Validates the arguments of `decide` and distributes its rows among threads.
#include <memory>

#include "common/parallel.h"
#include "common/scores.h"
#include "cpu/kernels.h"

namespace lcsdk::cpu {
namespace {

// Work is counted in elements; a row's reductions and logarithm cost about this many.
constexpr int64_t row_cost = 200;
constexpr int64_t narrow_row_cost = 8, narrow_element_cost = 2, narrow_task_rows = 2048;
constexpr int64_t min_work_per_thread = 1 << 19, work_per_task = 1 << 17;
// Sixteen rows use entire cache lines of a column-major array.
constexpr int64_t max_tile_rows = 16, max_tile_elements = 1 << 20;

bool is_readable_in_place(const Matrix& matrix, DType compute_dtype) {
  return matrix.dtype == compute_dtype && matrix.column_stride == get_element_size(compute_dtype) &&
         (reinterpret_cast<uintptr_t>(matrix.data) | uintptr_t(matrix.row_stride)) %
                 uintptr_t(get_element_size(compute_dtype)) ==
             0;
}

// Calls action(begin, end, worker) for ranges of rows that together cover `row_count`.
template <class Action>
void distribute_rows(int64_t row_count, int64_t task_rows, int worker_count, Action action) {
  parallel_for((row_count + task_rows - 1) / task_rows, worker_count,
               [&](int64_t task, int worker) {
                 action(task * task_rows, std::min((task + 1) * task_rows, row_count), worker);
               });
}

// The limits are where both kernels took equal time. They are independent of the row count and the
// strides, so that a row's score is the same in any batch.
bool is_narrow(const Matrix& logits, Score score, int lane_count) {
  const int float32_limit = std::min(6 * lane_count, max_narrow_column_count);
  const int limit = logits.dtype == DType::float32 ? float32_limit : float32_limit / 2;
  return logits.column_count <= limit && !needs_features(score);
}

}  // namespace

void decide(const Matrix& logits, const Rule& rule, const Decisions& out, const Matrix& features,
            int threads, const float* contrast) {
  check(logits, features, rule);
  const DType compute_dtype = logits.dtype == DType::float64 ? DType::float64 : DType::float32;
  const Matrix used_features = needs_features(rule.score) ? features : Matrix{};
  const int64_t column_count = logits.column_count + used_features.column_count;
  const DecideJob job{
      logits,
      used_features,
      rule,
      out,
      contrast,
      compute_dtype == DType::float64,
      is_readable_in_place(logits, compute_dtype),
      used_features.column_count == 0 || is_readable_in_place(used_features, compute_dtype),
      int(std::clamp<int64_t>(max_tile_elements / column_count, 1, max_tile_rows))};

  const Kernels& kernels = get_kernels();
  if (is_narrow(logits, rule.score, kernels.lane_count)) {
    const int64_t work = logits.row_count * (narrow_element_cost * column_count + narrow_row_cost);
    return distribute_rows(
        logits.row_count, narrow_task_rows,
        choose_worker_count(work / min_work_per_thread, threads),
        [&](int64_t begin, int64_t end, int) { kernels.decide_narrow(job, begin, end); });
  }

  const int64_t cost =
      column_count + row_cost + used_features.column_count * rule.statistics.neighbour_count;
  const int worker_count =
      choose_worker_count(logits.row_count * cost / min_work_per_thread, threads);
  const int64_t task_rows = (work_per_task / cost / job.tile_rows + 1) * job.tile_rows;
  const int64_t tile =
      job.logits_in_place && job.features_in_place ? 0 : job.tile_rows * column_count;
  const std::unique_ptr<double[]> tiles(tile ? new double[size_t(tile * worker_count)] : nullptr);

  distribute_rows(logits.row_count, task_rows, worker_count,
                  [&](int64_t begin, int64_t end, int worker) {
                    kernels.decide(job, begin, end, tiles.get() + tile * worker);
                  });
}

}  // namespace lcsdk::cpu
