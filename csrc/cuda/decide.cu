// The CUDA decision kernel: one thread group per row.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "cuda/rows.h"
#include "cuda/runtime.h"

namespace lcsdk::cuda {
namespace {

// Registers per thread that hold a row. Short rows would leave most of a larger number empty. Long
// rows take small blocks, so that one block on a multiprocessor can load while another computes.
constexpr int short_slot_count = 8, medium_slot_count = 32, long_slot_count = 48;
constexpr int max_short_columns = 64, max_register_block_size = 512;
constexpr int vector_length = 4;
constexpr int elements_per_lane = 8, max_warp_columns = 1024;

LCSDK_KERNEL_INLINE int64_t get_row_index(int group_size) {
  return (int64_t(blockIdx.x) * block_size + threadIdx.x) >> (__ffs(group_size) - 1);
}

// A group of more than a warp is an entire block. FixedGroupSize, unless 0, is `group_size` as a
// constant, which turns the loads' offsets into immediates.
template <Score S, int SlotCount, int RunLength = 1, int FixedGroupSize = 0>
__global__ void __launch_bounds__(max_register_block_size, 2)
    decide_in_registers(const Matrix logits, const Rule rule, const float* contrast,
                        const Decisions out, int group_size) {
  if (FixedGroupSize) group_size = FixedGroupSize;
  const bool is_block = group_size > warp_size;
  const int64_t row = is_block ? blockIdx.x : get_row_index(group_size);
  const int thread_rank = int(threadIdx.x) & (is_block ? -1 : group_size - 1);
  if (row >= logits.row_count) return;
  const RegisterRow<SlotCount, RunLength> values(logits, row, group_size, thread_rank);
  const RowDecision decision = decide_row<S>(values, values, rule);
  if (thread_rank == 0) write_decision(decision, rule, contrast, out, row);
}

template <Score S, class Real>
__global__ void __launch_bounds__(block_size)
    decide_in_memory(const Matrix logits, const Matrix features, const Rule rule,
                     const float* contrast, const Decisions out, int group_size) {
  const int64_t row = get_row_index(group_size);
  if (row >= logits.row_count) return;
  const MemoryRow<Real> values(logits, row, group_size), feature_values(features, row, group_size);
  const RowDecision decision = decide_row<S>(values, feature_values, rule);
  if ((threadIdx.x & (group_size - 1)) == 0) write_decision(decision, rule, contrast, out, row);
}

// Does not depend on the row count, so that a row's score is the same in any batch.
int choose_group_size(int64_t element_count) {
  if (element_count > max_warp_columns) return block_size;
  int lane_count = 1;
  while (lane_count < warp_size && lane_count * elements_per_lane < element_count) lane_count *= 2;
  return lane_count;
}

dim3 compute_grid_size(int64_t row_count, int group_size) {
  return dim3(unsigned((row_count * group_size + block_size - 1) / block_size));
}

bool fits_registers(const Matrix& logits) {
  return logits.dtype != DType::float64 && logits.column_stride == get_element_size(logits.dtype) &&
         logits.column_count <= long_slot_count * max_register_block_size;
}

template <Score S>
void launch_in_registers(const Matrix& logits, const Rule& rule, const float* contrast,
                         const Decisions& out, Stream stream) {
  const int64_t column_count = logits.column_count;
  const bool is_short = column_count <= max_short_columns;
  const bool is_long = column_count > medium_slot_count * max_register_block_size;
  const int slot_count = is_short  ? short_slot_count
                         : is_long ? long_slot_count
                                   : medium_slot_count;
  int group_size = 1;
  while (group_size * slot_count < column_count) group_size += std::min(group_size, int(warp_size));
  auto kernel = decide_in_registers<S, medium_slot_count>;
  if (group_size == warp_size) kernel = decide_in_registers<S, medium_slot_count, 1, warp_size>;
  if (column_count % vector_length == 0) {
    kernel = decide_in_registers<S, medium_slot_count, vector_length>;
  }
  if (is_short) kernel = decide_in_registers<S, short_slot_count>;
  if (is_long) kernel = decide_in_registers<S, long_slot_count, 1, max_register_block_size>;
  if (is_long) group_size = max_register_block_size;
  const bool is_block = group_size > warp_size;
  launch_kernel(
      kernel,
      is_block ? dim3(unsigned(logits.row_count)) : compute_grid_size(logits.row_count, group_size),
      is_block ? group_size : block_size, stream, logits, rule, contrast, out, group_size);
}

// A misaligned load would invalidate the CUDA context.
void check_alignment(const Matrix& matrix, const char* name) {
  const auto bits = reinterpret_cast<uintptr_t>(matrix.data) | uintptr_t(matrix.row_stride) |
                    uintptr_t(matrix.column_stride);
  if (bits % uintptr_t(get_element_size(matrix.dtype))) {
    throw std::invalid_argument(
        std::string(name) + " on a GPU must have an address and strides aligned to " +
        std::to_string(get_element_size(matrix.dtype)) + " bytes; got the strides " +
        std::to_string(matrix.row_stride) + " and " + std::to_string(matrix.column_stride));
  }
}

}  // namespace

void decide(const Matrix& logits, const Rule& rule, const Decisions& out, Stream stream,
            const Matrix& features, const float* contrast) {
  check(logits, features, rule);
  if (logits.row_count == 0) return;
  if (logits.row_count > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("logits on a GPU must have at most 2^31 - 1 rows; got " +
                                std::to_string(logits.row_count));
  }
  const Matrix used_features = needs_features(rule.score) ? features : Matrix{};
  check_alignment(logits, "logits");
  check_alignment(used_features, "features");

  dispatch_score(rule.score, [&](auto score) {
    constexpr Score S = decltype(score)::value;
    // The other scores make many passes, which unrolled would take minutes to compile.
    if constexpr (S == Score::exp || S == Score::softmax || S == Score::cubic) {
      if (fits_registers(logits))
        return launch_in_registers<S>(logits, rule, contrast, out, stream);
    }
    const int64_t feature_pass_count = S == Score::nearest ? rule.statistics.neighbour_count : 1;
    const int group_size =
        choose_group_size(logits.column_count + used_features.column_count * feature_pass_count);
    const auto kernel =
        logits.dtype == DType::float64 ? decide_in_memory<S, double> : decide_in_memory<S, float>;
    launch_kernel(kernel, compute_grid_size(logits.row_count, group_size), block_size, stream,
                  logits, used_features, rule, contrast, out, group_size);
  });
}

}  // namespace lcsdk::cuda
