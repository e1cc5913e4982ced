// Plans a frame's resize and distributes its bands of rows among threads.
#include <cstdlib>

#include "common/parallel.h"
#include "cpu/kernels.h"

namespace lcsdk::cpu {
namespace {

constexpr int64_t min_work_per_thread = 1 << 21;  // source bytes
constexpr int64_t cache_line = 64;

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// The normalized filters of one axis. Padding has no taps.
class FilterTable {
 public:
  // The view is valid until the next call, which reuses the memory.
  Filters compute_filters(const Axis& axis, Filter filter, int output_count, int origin) {
    const int stride = int(2 * get_filter_radius(axis, filter)) + 2;
    first_.assign(size_t(output_count), 0);
    count_.assign(size_t(output_count), 0);
    weights_.assign(size_t(output_count) * size_t(stride), 0);
    for (int i = axis.begin; i < axis.end; ++i) {
      const Taps taps = compute_taps(axis, filter, i);
      first_[size_t(i)] = origin + taps.first;
      count_[size_t(i)] = taps.count;
      float* weights = &weights_[size_t(i) * size_t(stride)];
      float total = 0;
      for (int t = 0; t < taps.count; ++t) {
        weights[t] = filter == Filter::bicubic ? taps.get_cubic_weight(t) : taps.get_weight(t);
        total += weights[t];
      }
      for (int t = 0; t < taps.count; ++t) weights[t] /= total;
    }
    return {first_.data(), count_.data(), weights_.data(), stride};
  }

 private:
  std::vector<int> first_, count_;
  std::vector<float> weights_;
};

RowFormat choose_row_format(const Frame& frame, int left, int right, int vector_bytes) {
  if (is_yuv(frame.pixels)) {
    left -= left % 2;
    right = std::min(right + right % 2, frame.width);
  } else {
    const Color<int> channel = get_channel_offsets(frame.pixels);
    const int64_t pixel_bytes = frame.pixels == Pixels::gray ? 1 : 3;
    const bool is_interleaved = frame.pixel_stride >= pixel_bytes && frame.pixel_stride <= 4 &&
                                (pixel_bytes == 1 || std::llabs(frame.channel_stride) == 1);
    const int64_t bytes = (right - left - 1) * frame.pixel_stride + pixel_bytes;
    if (is_interleaved && bytes >= vector_bytes) {
      // A view with reversed channels starts at its pixels' last byte.
      const auto get_offset = [&](int c) {
        return pixel_bytes == 3 && frame.channel_stride < 0 ? 2 - c : c;
      };
      const Color<int> offsets{get_offset(channel.red), get_offset(channel.green),
                               get_offset(channel.blue)};
      return {true, left, right - left, int(bytes), int(frame.pixel_stride), offsets};
    }
  }
  const int plane = int(round_up(right - left, vector_bytes));
  if (frame.pixels == Pixels::gray) return {false, left, right - left, plane, 1, {0, 0, 0}};
  return {false, left, right - left, 3 * plane, 1, {0, plane, 2 * plane}};
}

// Reused across calls: page faults on new memory would cost as much as the resize.
uint8_t* reserve_scratch_memory(int64_t bytes) {
  thread_local std::vector<uint8_t> memory;
  if (int64_t(memory.size()) < bytes + cache_line) memory.resize(size_t(bytes + cache_line));
  return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % cache_line;
}

float measure_contrast(const ContrastSums* sums, int worker_count, const Geometry& geometry,
                       int channel_count) {
  const GridAxis x(geometry.x), y(geometry.y);
  ContrastSums total = sums[0];
  for (int worker = 1; worker < worker_count; ++worker) {
    for (int c = 0; c < 3; ++c) total.moments.sum[c] += sums[worker].moments.sum[c];
    total.moments.squares += sums[worker].moments.squares;
    for (int i = 0; i < max_cell_count; ++i) total.cells[i] += sums[worker].cells[i];
  }
  float means[max_cell_count], widths[max_grid_size], vote_sum = 0;
  for (int column = 0; column < x.cell_count; ++column) {
    widths[column] = float(x.get_cell_size(column));
  }
  for (int row = 0; row < y.cell_count; ++row) {
    const float scale = float(luma_scale * y.get_cell_size(row));
    for (int column = 0, i = row * max_grid_size; column < x.cell_count; ++column, ++i) {
      means[i] = float(int32_t(total.cells[i])) / (scale * widths[column]);
    }
  }
  for (int row = 0; row < y.cell_count; ++row) {
    vote_sum += get_row_vote(means, max_grid_size, row, x, y);
  }
  return compute_contrast(total.moments, vote_sum, x, y, channel_count);
}

// Resizes one axis. `origin` is the frame coordinate of the axis's source pixel 0.
struct AxisResize {
  Axis axis;
  Filter filter;
  int origin;

  int get_source_begin() const { return origin + compute_taps(axis, filter, axis.begin).first; }

  int get_source_end() const {
    const Taps last = compute_taps(axis, filter, axis.end - 1);
    return origin + last.first + last.count;
  }
};

// Copies the pixels from `begin` to `end` of an axis unchanged.
AxisResize create_identity_resize(int begin, int end, int origin) {
  return {{end, 1, 0, begin, end}, Filter::nearest, origin};
}

// Writes the output of `recipe`, with `horizontal` and `vertical` as its resize. Returns the
// contrast.
float resize_frame(const Frame& frame, const AxisResize& horizontal, const AxisResize& vertical,
                   const Recipe& recipe, void* out, int threads) {
  const Kernels& kernels = get_kernels();
  const int lane_count = kernels.lane_count, vector_bytes = 4 * lane_count;
  const Geometry geometry{horizontal.axis, vertical.axis};
  const Axis& y = geometry.y;

  const RowFormat format = choose_row_format(frame, horizontal.get_source_begin(),
                                             horizontal.get_source_end(), vector_bytes);
  thread_local FilterTable column_table, row_table;
  const Filters columns = column_table.compute_filters(geometry.x, horizontal.filter, recipe.width,
                                                       horizontal.origin - format.left);
  const Filters rows =
      row_table.compute_filters(y, vertical.filter, recipe.height, vertical.origin);
  const PreprocessJob job{frame, recipe, geometry, format, columns, rows, out};

  const int64_t band_count = (recipe.height + lane_count - 1) / lane_count;
  const int64_t source_bytes = int64_t((y.end - y.begin) * y.step) * format.bytes;
  const int worker_count =
      choose_worker_count(std::min(band_count, source_bytes / min_work_per_thread), threads);

  // An odd number of cache lines, so that a band's rows do not compete for the same cache sets.
  const int64_t pitch =
      round_up(std::max(format.bytes, recipe.width * recipe.get_channel_count()), vector_bytes) |
      16;
  const int64_t band_bytes = pitch * lane_count * int64_t(sizeof(float));
  const int64_t source_rows =
      std::min<int64_t>(y.source_size, int64_t(lane_count * y.step) + job.rows.stride + 1);
  const int64_t worker_bytes =
      3 * band_bytes + (format.in_place ? 0 : round_up(source_rows * format.bytes, cache_line));
  uint8_t* memory = reserve_scratch_memory(worker_bytes * worker_count);

  thread_local std::vector<ContrastSums> sum_memory;
  sum_memory.assign(size_t(worker_count), {});
  ContrastSums* const sums = sum_memory.data();
  parallel_for(band_count, worker_count, [&](int64_t band, int worker) {
    uint8_t* worker_memory = memory + worker_bytes * worker;
    const auto get_band = [&](int n) {
      return reinterpret_cast<float*>(worker_memory + n * band_bytes);
    };
    const BandScratch scratch{worker_memory + 3 * band_bytes, get_band(0), get_band(1), get_band(2),
                              pitch};
    kernels.preprocess(job, int(band) * lane_count, scratch, sums[worker]);
  });
  return measure_contrast(sums, worker_count, geometry, recipe.get_channel_count());
}

// A cubic overshoots, and Pillow clips to 8 bits between its horizontal and vertical passes. The
// kernel's fused passes would differ from it at sharp edges, so they run separately here.
float resize_in_two_passes(const Frame& frame, const AxisResize& horizontal,
                           const AxisResize& vertical, const Recipe& recipe, void* out,
                           int threads) {
  const int top = vertical.get_source_begin(), height = vertical.get_source_end() - top;
  Recipe first_pass{recipe.width, height};
  first_pass.layout = Layout::nhwc;
  first_pass.dtype = DType::uint8;
  thread_local std::vector<uint8_t> pixels;
  pixels.resize(std::max(pixels.size(), size_t(first_pass.get_byte_count())));
  resize_frame(frame, horizontal, create_identity_resize(0, height, top), first_pass, pixels.data(),
               threads);
  return resize_frame(Frame::packed(pixels.data(), Pixels::rgb, recipe.width, height),
                      create_identity_resize(horizontal.axis.begin, horizontal.axis.end, 0),
                      {vertical.axis, vertical.filter, vertical.origin - top}, recipe, out,
                      threads);
}

}  // namespace

float preprocess(const Frame& frame, const Box& box, const Recipe& recipe, void* out, int threads) {
  check(frame, box, recipe);
  const Geometry geometry = compute_geometry(box, recipe);
  const auto resize = recipe.filter == Filter::bicubic ? resize_in_two_passes : resize_frame;
  return resize(frame, {geometry.x, recipe.filter, box.left}, {geometry.y, recipe.filter, box.top},
                recipe, out, threads);
}

}  // namespace lcsdk::cpu
