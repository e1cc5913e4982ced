// Reductions over a thread group: a power of two of adjacent lanes in one warp, or an entire block.
//
// Every thread receives a bit-identical result, because the scores branch on it.
#pragma once

#include <cuda_runtime.h>

#include "common/portable.h"

namespace lcsdk::cuda {

constexpr int warp_size = 32, block_size = 256, max_block_size = 1024;

template <class T>
struct Candidate {
  T value;
  int index;
};

template <class T>
LCSDK_KERNEL_INLINE T shuffle_xor(unsigned lane_mask, T value, int distance) {
  return __shfl_xor_sync(lane_mask, value, distance);
}

template <class T>
LCSDK_KERNEL_INLINE Candidate<T> shuffle_xor(unsigned lane_mask, Candidate<T> local, int distance) {
  return {shuffle_xor(lane_mask, local.value, distance),
          shuffle_xor(lane_mask, local.index, distance)};
}

// get_identity returns a value that leaves unchanged a reduction which includes `value`.
struct Add {
  template <class T>
  LCSDK_KERNEL_INLINE T get_identity(T) const {
    return 0;
  }

  template <class T>
  LCSDK_KERNEL_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  LCSDK_KERNEL_INLINE T get_identity(T value) const {
    return value;
  }

  template <class T>
  LCSDK_KERNEL_INLINE T operator()(T a, T b) const {
    return select_max(a, b);
  }

  template <class T>
  LCSDK_KERNEL_INLINE Candidate<T> operator()(Candidate<T> a, Candidate<T> b) const {
    return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a;
  }
};

// Groups within a warp can diverge, so each mask includes only the lanes of its group.
template <class T, class Op>
LCSDK_KERNEL_INLINE T reduce_lanes(T value, Op op, int lane_count = warp_size) {
  const unsigned first = threadIdx.x % warp_size & ~unsigned(lane_count - 1);
  const unsigned lane_mask = ~0u >> (warp_size - lane_count) << first;
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
    value = op(value, shuffle_xor(lane_mask, value, distance));
  }
  return value;
}

template <class T, class Op>
LCSDK_KERNEL_INLINE T reduce_group_inline(T value, Op op, int group_size) {
  if (group_size < warp_size) return reduce_lanes(value, op, group_size);
  value = reduce_lanes(value, op);
  if (group_size == warp_size) return value;
  __shared__ T warp_results[max_block_size / warp_size];
  if (threadIdx.x % warp_size == 0) warp_results[threadIdx.x / warp_size] = value;
  __syncthreads();
  const int lane = int(threadIdx.x % warp_size);
  value = lane < group_size / warp_size ? warp_results[lane] : op.get_identity(value);
  __syncthreads();
  return reduce_lanes(value, op);
}

// Not inlined: there are about 100 call sites, which are compiled for each architecture.
template <class T, class Op>
__device__ __noinline__ T reduce_group(T value, Op op, int group_size) {
  return reduce_group_inline(value, op, group_size);
}

}  // namespace lcsdk::cuda
