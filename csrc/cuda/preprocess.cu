// The preprocessing kernel on a GPU. A block makes a few rows of the output, a thread one column.
//
// The block first blends the source rows into shared memory, and each thread then blends its
// columns from there. So the frame is read in contiguous segments and only about twice, which
// matters most on a Jetson, whose GPU does not cache mapped memory.
#include <cuda_fp16.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/color.h"
#include "common/contrast.h"
#include "common/geometry.h"
#include "cuda/row_blend.h"
#include "cuda/runtime.h"
#include "cuda/thread_group.h"

namespace lcsdk::cuda {
namespace {

constexpr int max_batch_size = 65535;
// A block's setup and contrast reduction cost more than a row. So it takes several rows, as long
// as enough blocks remain to fill a large GPU.
constexpr int max_rows_per_block = block_size / max_grid_size, min_block_count = 512;

struct BlockSums {
  unsigned cells[max_rows_per_block][max_grid_size], moments[4];
  bool is_last_block;
};

static_assert(max_grid_size == warp_size &&
              sizeof(ContrastAccumulator::cells) == 4 * max_cell_count);

// A FrameCrop with its geometry. Shared memory allows no constructors, so it is held as bytes.
struct Source {
  Frame frame;
  Box box;
  Geometry geometry;
};

template <bool IsBicubic>
LCSDK_KERNEL_INLINE float get_tap_weight(Taps taps, int tap) {
  return IsBicubic ? taps.get_cubic_weight(tap) : taps.get_weight(tap);
}

template <bool IsBicubic>
LCSDK_KERNEL_INLINE float sum_weights(Taps taps) {
  float total = 0;
#pragma unroll 1
  for (int t = 0; t < taps.count; ++t) total += get_tap_weight<IsBicubic>(taps, t);
  return total;
}

// The taps of one output row or column, and the reciprocal of their weights' sum. All are 0 in the
// padding.
struct NormalizedTaps {
  Taps taps;
  float gain;
};

template <bool IsBicubic>
LCSDK_KERNEL_INLINE NormalizedTaps compute_normalized_taps(const Axis& axis, Filter filter,
                                                           int output) {
  if (output < axis.begin || output >= axis.end) return {};
  const Taps taps = compute_taps(axis, filter, output);
  return {taps, 1 / sum_weights<IsBicubic>(taps)};
}

// What a block reads: the taps of its rows and columns, and the box's columns from `left` to
// `right`.
struct BlockWindow {
  NormalizedTaps rows[max_rows_per_block], columns[block_size];
  int left, right;
  SegmentFormat format;
};

template <bool IsBicubic>
LCSDK_KERNEL_INLINE void compute_block_window(const Source& source, Filter filter, int first_y,
                                              BlockWindow& window) {
  const Geometry& geometry = source.geometry;
  window.columns[threadIdx.x] = compute_normalized_taps<IsBicubic>(
      geometry.x, filter, int(blockIdx.x * block_size + threadIdx.x));
  if (threadIdx.x < max_rows_per_block) {
    window.rows[threadIdx.x] =
        compute_normalized_taps<IsBicubic>(geometry.y, filter, first_y + int(threadIdx.x));
  }
  if (threadIdx.x != warp_size) return;  // another warp, so that both run at once
  const int begin = select_max(int(blockIdx.x) * block_size, geometry.x.begin);
  const int end = select_min(int(blockIdx.x + 1) * block_size, geometry.x.end);
  window.left = window.right = 0;
  if (begin >= end) return;
  const Taps last = compute_taps(geometry.x, filter, end - 1);
  window.left = compute_taps(geometry.x, filter, begin).first;
  window.right = last.first + last.count;
  window.format = choose_segment_format(source.frame, source.box.left + window.left,
                                        source.box.left + window.right);
}

// Blends `rows`, which are in frame coordinates, and returns the weighted sum of this thread's
// columns. Every thread of the block must call it.
template <bool IsBicubic, bool ReadsWords>
LCSDK_KERNEL_INLINE Color<float> blend_window(const Source& source, const BlockWindow& window,
                                              Taps rows, RowSegment& segment) {
  Color<float> sum{};
  for (int left = window.left; left < window.right; left += segment_pixels) {
    const int width = select_min(int(segment_pixels), window.right - left);
    if constexpr (ReadsWords) {
      blend_words(source.frame, window.format, rows, source.box.left + left, width, segment);
    } else {
      blend_pixels(source.frame, rows, source.box.left + left, width, segment);
    }
    __syncthreads();
    const Taps columns = window.columns[threadIdx.x].taps;
    const int start = select_max(0, left - columns.first);
    const int stop = select_min(columns.count, left + width - columns.first);
    const int step = window.format.step;
    const Color<int> channel = window.format.channel;
    int offset = (columns.first + start - left) * step;
#pragma unroll 1
    for (int t = start; t < stop; ++t, offset += step) {
      const float* pixel = segment.values + offset;
      add_weighted(sum, {pixel[channel.red], pixel[channel.green], pixel[channel.blue]},
                   get_tap_weight<IsBicubic>(columns, t));
    }
    __syncthreads();
  }
  return sum;
}

// Every thread of the block must call it. Padding is black.
template <bool IsBicubic, bool ReadsWords>
LCSDK_KERNEL_INLINE Color<float> resample(const Source& source, const BlockWindow& window, int row,
                                          RowSegment& segment) {
  const NormalizedTaps& columns = window.columns[threadIdx.x];
  Taps rows = window.rows[row].taps;
  if (rows.count == 0) return {};
  rows.first += source.box.top;
  Color<float> sum{};
  if constexpr (IsBicubic) {
    // A cubic overshoots, and Pillow clips each horizontally resized row to 8 bits.
#pragma unroll 1
    for (int t = 0; t < rows.count; ++t) {
      const Color<float> color =
          blend_window<true, ReadsWords>(source, window, {rows.first + t, 1, 0, 0}, segment);
      add_weighted(
          sum,
          {round_to_uint8(color.red * columns.gain), round_to_uint8(color.green * columns.gain),
           round_to_uint8(color.blue * columns.gain)},
          rows.get_cubic_weight(t));
    }
  } else {
    sum = blend_window<false, ReadsWords>(source, window, rows, segment);
  }
  const float gain = window.rows[row].gain * (IsBicubic ? 1 : columns.gain);
  return {sum.red * gain, sum.green * gain, sum.blue * gain};
}

// The recipe's output, as kernel parameters, which occupy no registers. Strides count elements.
struct Output {
  void* data;
  int64_t image_stride;
  int channel_stride, pixel_stride;
  Normalizer normalizers[3];
};

Output describe_output(const Recipe& recipe, void* data) {
  const int plane = recipe.width * recipe.height, channel_count = recipe.get_channel_count();
  const bool is_planar = recipe.layout == Layout::nchw;
  Output output{data,
                int64_t(plane) * channel_count,
                is_planar ? plane : 1,
                is_planar ? 1 : channel_count,
                {}};
  for (int c = 0; c < channel_count; ++c) output.normalizers[c] = get_normalizer(recipe, c);
  return output;
}

template <class Element, class Convert>
LCSDK_KERNEL_INLINE void write_elements(const float (&values)[3], int channel_count,
                                        const Output& out, int pixel, Convert convert) {
  Element* image = static_cast<Element*>(out.data) + blockIdx.z * out.image_stride;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float value = fmaf(values[c], out.normalizers[c].gain, out.normalizers[c].offset);
    if (c < channel_count)
      image[pixel * out.pixel_stride + c * out.channel_stride] = convert(value);
  }
}

LCSDK_KERNEL_INLINE void write_pixel(const float (&values)[3], const Recipe& recipe,
                                     const Output& out, int pixel) {
  const int channel_count = recipe.get_channel_count();
  if (recipe.dtype == DType::float32) {
    write_elements<float>(values, channel_count, out, pixel, [](float value) { return value; });
  } else if (recipe.dtype == DType::float16) {
    write_elements<__half>(values, channel_count, out, pixel,
                           [](float value) { return __float2half_rn(value); });
  } else {
    write_elements<uint8_t>(values, channel_count, out, pixel,
                            [](float value) { return uint8_t(clip_to_uint8(value + 0.5f)); });
  }
}

// One thread's sums over its pixels. A warp's channel sums fit in 16 bits, so two share a word.
struct ThreadSums {
  unsigned channels_0_and_1 = 0, channel_2 = 0, squares = 0;

  LCSDK_KERNEL_INLINE void add_pixel(const unsigned (&values)[3]) {
    static_assert(255 * warp_size * max_rows_per_block < 1 << 16);
    channels_0_and_1 += values[0] | values[1] << 16;
    channel_2 += values[2];
    squares += values[0] * values[0] + values[1] * values[1] + values[2] * values[2];
  }
};

// Writes this thread's column of the block's rows, and adds their luma to `sums`.
template <bool IsBicubic, bool ReadsWords>
LCSDK_KERNEL_INLINE ThreadSums write_rows(const Source& source, const BlockWindow& window,
                                          const Recipe& recipe, int first_y, int row_count,
                                          const Output& out, RowSegment& segment, BlockSums& sums) {
  const int x = int(blockIdx.x * block_size + threadIdx.x);
  const int cell_column = GridAxis(source.geometry.x).get_cell(x);
  ThreadSums own_sums;
#pragma unroll 1
  for (int row = 0; row < row_count; ++row) {
    const Color<float> color = resample<IsBicubic, ReadsWords>(source, window, row, segment);
    if (x >= recipe.width) continue;
    float values[3] = {};
    if (recipe.order == Order::gray) {
      values[0] = get_model_channel(color, Order::gray, 0);
    } else {
#pragma unroll
      for (int c = 0; c < 3; ++c) values[c] = get_model_channel(color, recipe.order, c);
    }
    write_pixel(values, recipe, out, (first_y + row) * recipe.width + x);
    const unsigned pixel_values[3] = {unsigned(values[0]), unsigned(values[1]),
                                      unsigned(values[2])};
    own_sums.add_pixel(pixel_values);
    // Padding is 0, and has no cell.
    if (const unsigned luma = get_scaled_luma(pixel_values, recipe.order)) {
      atomicAdd(&sums.cells[row][cell_column], luma);
    }
  }
  return own_sums;
}

// Adds this block's pixels to `accumulator`. The sums are integers, so the order of additions
// changes nothing. Returns true in the block that finishes an image last.
LCSDK_KERNEL_INLINE bool accumulate_contrast(const ThreadSums& own, int first_y,
                                             const Geometry& geometry, BlockSums& sums,
                                             ContrastAccumulator& accumulator) {
  const unsigned pair = reduce_lanes(own.channels_0_and_1, Add{});
  const unsigned warp_sums[4] = {pair & 0xffff, pair >> 16, reduce_lanes(own.channel_2, Add{}),
                                 reduce_lanes(own.squares, Add{})};
  if (threadIdx.x % warp_size == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) atomicAdd(&sums.moments[i], warp_sums[i]);
  }
  __syncthreads();
  const int i = int(threadIdx.x), row = i / max_grid_size, column = i % max_grid_size;
  const unsigned luma = sums.cells[row][column];
  if (luma) {
    const int cell_row = GridAxis(geometry.y).get_cell(first_y + row);
    atomicAdd(&accumulator.cells[cell_row * max_grid_size + column], luma);
  }
  if (i < 4) atomicAdd(i < 3 ? &accumulator.sum[i] : &accumulator.squares, sums.moments[i]);
  if (luma || i < 4) __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    const unsigned last = gridDim.x * gridDim.y - 1;
    sums.is_last_block = atomicInc(&accumulator.finished_block_count, last) == last;
  }
  __syncthreads();
  return sums.is_last_block;
}

// Reads the totals, and zeroes them for the next launch. `means` is scratch memory.
LCSDK_KERNEL_INLINE void finish_contrast(const Geometry& geometry, int channel_count, float* means,
                                         ContrastAccumulator& accumulator, float& contrast) {
  constexpr int row_stride = max_grid_size + 1;  // each row starts in another bank
  const GridAxis x(geometry.x), y(geometry.y);
  __threadfence();
  Moments moments{};
  if (threadIdx.x == 0) {
#pragma unroll
    for (int c = 0; c < 3; ++c) moments.sum[c] = double(atomicExch(&accumulator.sum[c], 0));
    moments.squares = double(atomicExch(&accumulator.squares, 0));
  }
  constexpr int cells_per_thread = max_cell_count / block_size;
  unsigned cells[cells_per_thread];
#pragma unroll
  for (int i = 0; i < cells_per_thread; ++i) {
    cells[i] = atomicExch(&accumulator.cells[i * block_size + threadIdx.x], 0);
  }
  const int column = int(threadIdx.x % max_grid_size), width = x.get_cell_size(column);
#pragma unroll
  for (int i = 0; i < cells_per_thread; ++i) {
    const int row = (i * block_size + int(threadIdx.x)) / max_grid_size;
    const int area = select_max(y.get_cell_size(row) * width, 1);
    means[row * row_stride + column] = float(cells[i]) / float(luma_scale * area);
  }
  __syncthreads();
  if (threadIdx.x >= warp_size) return;
  const float vote_sum =
      reduce_lanes(get_row_vote(means, row_stride, int(threadIdx.x), x, y), Add{});
  if (threadIdx.x == 0) contrast = compute_contrast(moments, vote_sum, x, y, channel_count);
}

template <bool IsBicubic>
__global__ void __launch_bounds__(block_size, 4)
    preprocess_rows(const FrameCrop* table, const FrameCrop single_crop, const Recipe recipe,
                    int rows_per_block, const Output out, const ContrastBuffers contrast) {
  __shared__ BlockWindow window;
  __shared__ RowSegment segment;
  __shared__ BlockSums sums;
  __shared__ uint64_t source_words[sizeof(Source) / 8];
  Source& source = *reinterpret_cast<Source*>(source_words);
  static_assert(sizeof(FrameCrop) % 8 == 0 && offsetof(Source, geometry) == sizeof(FrameCrop));
  sums.cells[threadIdx.x / max_grid_size][threadIdx.x % max_grid_size] = 0;
  if (threadIdx.x < 4) sums.moments[threadIdx.x] = 0;
  if (table && threadIdx.x < sizeof(FrameCrop) / 8) {
    source_words[threadIdx.x] = reinterpret_cast<const uint64_t*>(table + blockIdx.z)[threadIdx.x];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    if (!table) source.frame = single_crop.frame, source.box = single_crop.box;
    source.geometry = compute_geometry(source.box, recipe);
  }
  __syncthreads();

  const int first_y = int(blockIdx.y) * rows_per_block;
  compute_block_window<IsBicubic>(source, recipe.filter, first_y, window);
  __syncthreads();

  // Two copies of the loop, so that the register spills of one do not slow down the other.
  const int row_count = select_min(rows_per_block, recipe.height - first_y);
  const ThreadSums own_sums = window.format.mode == ReadMode::pixels
                                  ? write_rows<IsBicubic, false>(source, window, recipe, first_y,
                                                                 row_count, out, segment, sums)
                                  : write_rows<IsBicubic, true>(source, window, recipe, first_y,
                                                                row_count, out, segment, sums);
  if (!contrast.values) return;
  ContrastAccumulator& accumulator = contrast.accumulators[blockIdx.z];
  if (accumulate_contrast(own_sums, first_y, source.geometry, sums, accumulator)) {
    finish_contrast(source.geometry, recipe.get_channel_count(), segment.values, accumulator,
                    contrast.values[blockIdx.z]);
  }
}

void launch_preprocess(const FrameCrop* table, const FrameCrop& single_crop, int count,
                       const Recipe& recipe, void* out, Stream stream,
                       const ContrastBuffers& contrast) {
  if (contrast.values && !contrast.accumulators) {
    throw std::invalid_argument(
        "contrast.accumulators is null; contrast.values requires one accumulator per crop");
  }
  const int column_block_count = (recipe.width + block_size - 1) / block_size;
  const int64_t row_count = int64_t(count) * recipe.height * column_block_count;
  const int rows_per_block =
      int(std::clamp<int64_t>(row_count / min_block_count, 1, max_rows_per_block));
  const dim3 blocks(unsigned(column_block_count),
                    unsigned((recipe.height + rows_per_block - 1) / rows_per_block),
                    unsigned(count));
  const auto kernel =
      recipe.filter == Filter::bicubic ? preprocess_rows<true> : preprocess_rows<false>;
  launch_kernel(kernel, blocks, block_size, stream, table, single_crop, recipe, rows_per_block,
                describe_output(recipe, out), contrast);
}

__global__ void copy_words(const uint64_t* source, uint64_t* destination, int word_count) {
  const int i = int(blockIdx.x * block_size + threadIdx.x);
  if (i < word_count) destination[i] = source[i];
}

}  // namespace

void copy_crops(const FrameCrop* source, FrameCrop* destination, int count, Stream stream) {
  const int word_count = count * int(sizeof(FrameCrop) / 8);
  launch_kernel(copy_words, dim3(unsigned(word_count + block_size - 1) / block_size), block_size,
                stream, reinterpret_cast<const uint64_t*>(source),
                reinterpret_cast<uint64_t*>(destination), word_count);
}

void preprocess(const Frame& frame, const Box& box, const Recipe& recipe, void* out, Stream stream,
                const ContrastBuffers& contrast) {
  check(frame, box, recipe);
  launch_preprocess(nullptr, {frame, box}, 1, recipe, out, stream, contrast);
}

void preprocess(const FrameCrop* crops, int count, const Recipe& recipe, void* out, Stream stream,
                const ContrastBuffers& contrast) {
  if (!crops || count < 1 || count > max_batch_size) {
    throw std::invalid_argument("crops must be non-null, and count from 1 to 65535; got count=" +
                                std::to_string(count));
  }
  const uint8_t pixel = 0;
  check(Frame::packed(&pixel, Pixels::gray, 1, 1), {0, 0, 1, 1}, recipe);
  launch_preprocess(crops, {}, count, recipe, out, stream, contrast);
}

}  // namespace lcsdk::cuda
