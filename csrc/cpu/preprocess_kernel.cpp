// The preprocessing kernel for one instruction set.
//
// The vertical pass comes first, since it reads contiguous bytes in every format. The band is then
// transposed, so that a vector holds one column: the horizontal pass, channel selection and
// normalization need no shuffles. A final transpose gives the output layout.
#include "cpu/half.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/yuv_converter.h"

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

// The rounding errors of more taps would add up to a visible fraction of a pixel value.
constexpr int max_fixed_point_taps = 32;

// Byte `byte_index` of every four. Masks and shifts are fast on every instruction set; widening is
// not.
LCSDK_INLINE FloatVector extract_byte(WordVector words, int byte_index) {
  return __builtin_convertvector(Vector<int32_t>((words >> (8 * byte_index)) & 0xff), FloatVector);
}

// The last vector of a row overlaps the previous one, so no load passes the end.
LCSDK_INLINE int clamp_vector_start(int offset, int bytes) {
  return select_min(offset, bytes - vector_bytes);
}

// Calls action(stride), with common strides as compile-time constants so that its loop vectorizes.
template <class Action>
LCSDK_INLINE void dispatch_stride(int64_t stride, Action action) {
  if (stride == 1) return action(std::integral_constant<int, 1>{});
  if (stride == 2) return action(std::integral_constant<int, 2>{});
  if (stride == 4) return action(std::integral_constant<int, 4>{});
  action(stride);
}

void gather_bytes(const uint8_t* __restrict source, int64_t stride, int count,
                  uint8_t* __restrict destination) {
  dispatch_stride(stride, [=](auto step) {
    for (int64_t i = 0; i < count; ++i) destination[i] = source[i * step];
  });
}

void interleave_chroma(const uint8_t* __restrict u, const uint8_t* __restrict v, int64_t stride,
                       int count, uint8_t* __restrict destination) {
  dispatch_stride(stride, [=](auto step) {
    for (int64_t i = 0; i < count; ++i) {
      destination[2 * i] = u[i * step];
      destination[2 * i + 1] = v[i * step];
    }
  });
}

template <int Parity>
struct Deinterleave {
  static constexpr int get_lane(int i) { return 2 * i + Parity; }
};

// Writes source row `row` to `destination` as planes of red, green and blue.
void convert_yuv_row(const YuvPlanes& planes, const YuvConverter converter, const RowFormat format,
                     int row, uint8_t* destination) {
  const int chroma_x = format.left >> planes.shift_x, chroma_y = row >> planes.shift_y;
  const uint8_t* y = get_sample_address(planes.y, format.left, row);
  const uint8_t* u = get_sample_address(planes.u, chroma_x, chroma_y);
  const uint8_t* v = get_sample_address(planes.v, chroma_x, chroma_y);
  const int64_t luma_stride = planes.y.pixel_stride, chroma_stride = planes.u.pixel_stride;
  const int width = format.width;
  const Color<int> plane = format.channel;
  const auto load_pairs = [](const uint8_t* source) {
    return split_bytes(load<Uint16Vector>(source));
  };
  const auto convert_subsampled = [&](int x, SamplePairs luma, Uint16Vector cb,
                                      Uint16Vector cr) __attribute__((always_inline)) {
    converter.convert_vector(luma, {cb, cb}, {cr, cr}, destination + x, plane);
  };
  const auto for_each_vector = [&](auto action) __attribute__((always_inline)) {
    for (int offset = 0; offset < width; offset += vector_bytes)
      action(clamp_vector_start(offset, width));
  };

  if (planes.shift_x && width >= vector_bytes && width % 2 == 0) {
    if (luma_stride == 1 && chroma_stride == 2 && v == u + 1) {  // nv12
      return for_each_vector([&](int x) {
        const SamplePairs chroma = load_pairs(u + x);
        convert_subsampled(x, load_pairs(y + x), chroma.even, chroma.odd);
      });
    }
    if (luma_stride == 1 && chroma_stride == 1) {  // i420
      return for_each_vector([&](int x) {
        convert_subsampled(x, load_pairs(y + x), load_widened(u + x / 2) << 8,
                           load_widened(v + x / 2) << 8);
      });
    }
    if (luma_stride == 2 && chroma_stride == 4 && v == u + 2 && (u == y + 1 || y == u + 1)) {
      const bool is_yuyv = u == y + 1;
      const uint8_t* pixels = is_yuyv ? y : u;
      return for_each_vector([&](int x) {
        const auto low = load<Uint16Vector>(pixels + 2 * x),
                   high = load<Uint16Vector>(pixels + 2 * x + vector_bytes);
        const SamplePairs first = split_bytes(shuffle<Deinterleave<0>>(low, high));
        const SamplePairs second = split_bytes(shuffle<Deinterleave<1>>(low, high));
        if (is_yuyv) return convert_subsampled(x, {first.even, second.even}, first.odd, second.odd);
        convert_subsampled(x, {first.odd, second.odd}, first.even, second.even);
      });
    }
  }
  // Other layouts are copied into the output planes, and converted in place.
  const uint8_t *red = destination + plane.red, *green = destination + plane.green;
  gather_bytes(y, luma_stride, width, destination + plane.red);
  if (planes.shift_x) {
    interleave_chroma(u, v, chroma_stride, (width + 1) / 2, destination + plane.green);
    for (int x = 0; x < width; x += vector_bytes) {
      const SamplePairs chroma = load_pairs(green + x);
      convert_subsampled(x, load_pairs(red + x), chroma.even, chroma.odd);
    }
    return;
  }
  gather_bytes(u, chroma_stride, width, destination + plane.green);
  gather_bytes(v, chroma_stride, width, destination + plane.blue);
  for (int x = 0; x < width; x += vector_bytes) {
    converter.convert_vector(load_pairs(red + x), load_pairs(green + x),
                             load_pairs(destination + plane.blue + x), destination + x, plane);
  }
}

void copy_to_planes(const Frame& frame, const RowFormat format, int y, uint8_t* destination) {
  const int64_t stride = frame.pixel_stride;
  const uint8_t* source = frame.data + y * frame.row_stride + format.left * stride;
  if (frame.pixels == Pixels::gray) return gather_bytes(source, stride, format.width, destination);
  const Color<int> channel = get_channel_offsets(frame.pixels);
  const auto copy_channel = [&](int c, int plane) {
    gather_bytes(source + c * frame.channel_stride, stride, format.width, destination + plane);
  };
  copy_channel(channel.red, format.channel.red);
  copy_channel(channel.green, format.channel.green);
  copy_channel(channel.blue, format.channel.blue);
}

// Each byte vector gives four float vectors: vector b holds the bytes at 4 * lane + b.
void blend_rows(const uint8_t* source, int64_t stride, int bytes, const float* weights, int count,
                float* destination) {
  for (int offset = 0; offset < bytes; offset += vector_bytes) {
    const uint8_t* column = source + clamp_vector_start(offset, bytes);
    FloatVector sums[4] = {};
    for (int t = 0; t < count; ++t) {
      const WordVector words = load<WordVector>(column + t * stride);
#pragma GCC unroll 4
      for (int b = 0; b < 4; ++b) sums[b] += extract_byte(words, b) * weights[t];
    }
#pragma GCC unroll 4
    for (int b = 0; b < 4; ++b) store(destination + offset + b * lane_count, sums[b]);
  }
}

// blend_rows in 16-bit fixed point, within 0.15 of its result, for weights from 0 to 1 and rows
// that are padded to entire vectors.
void blend_rows_in_fixed_point(const uint8_t* source, int bytes, const float* weights, int count,
                               float* destination) {
  uint32_t weight_pairs[max_fixed_point_taps];
  for (int t = 0; t < count; ++t) weight_pairs[t] = uint32_t(weights[t] * 65535 + 0.5f) * 0x10001;
  // Each product is truncated by half a unit on average. The bias keeps `odd` from going negative.
  const Uint16Vector bias = splat<Uint16Vector>(count + 1);
  const float mean_error = (0.5f * float(count) + 1) / 256;
  for (int offset = 0; offset < bytes; offset += vector_bytes) {
    Uint16Vector even = bias, odd = bias;
    for (int t = 0; t < count; ++t) {
      const auto pairs = load<Uint16Vector>(source + t * int64_t(bytes) + offset);
      const auto weight = Uint16Vector(splat<WordVector>(weight_pairs[t]));
      even += multiply_high(pairs << 8, weight);
      odd += multiply_high(pairs, weight);
    }
    odd -= even >> 8;  // the even bytes were not masked out above
    const WordVector sums[4] = {WordVector(even) & 0xffff, WordVector(odd) & 0xffff,
                                WordVector(even) >> 16, WordVector(odd) >> 16};
#pragma GCC unroll 4
    for (int b = 0; b < 4; ++b) {
      const auto sum = __builtin_convertvector(Vector<int32_t>(sums[b]), FloatVector);
      store(destination + offset + b * lane_count, sum * (1.0f / 256) - mean_error);
    }
  }
}

void resize_vertically(const PreprocessJob& job, int top, const BandScratch& scratch) {
  const Frame& frame = job.frame;
  const RowFormat& format = job.format;
  const int begin = select_max(top, job.geometry.y.begin);
  const int end = select_min(top + lane_count, job.geometry.y.end);
  const bool is_converted = is_yuv(frame.pixels);
  const YuvPlanes planes = is_converted ? get_yuv_planes(frame) : YuvPlanes{};
  const YuvConverter converter(get_yuv_coefficients(frame));
  int copied = 0;
  for (int y = top; y < top + lane_count; ++y) {
    float* destination = scratch.by_row + (y - top) * scratch.pitch;
    if (y < begin || y >= end) {
      __builtin_memset(destination, 0, size_t(scratch.pitch) * sizeof(float));
      continue;
    }
    const int first = job.rows.first[y], count = job.rows.count[y];
    const float* weights = job.rows.weights + int64_t(y) * job.rows.stride;
    if (format.in_place) {
      const int reversed = frame.pixels != Pixels::gray && frame.channel_stride < 0 ? 2 : 0;
      const uint8_t* source =
          frame.data + first * frame.row_stride + (format.left * frame.pixel_stride - reversed);
      blend_rows(source, frame.row_stride, format.bytes, weights, count, destination);
      continue;
    }
    const auto get_copied_row = [&](int row) {
      return scratch.source + int64_t(row - job.rows.first[begin]) * format.bytes;
    };
    for (copied = select_max(copied, first); copied < first + count; ++copied) {
      if (is_converted) {
        convert_yuv_row(planes, converter, format, copied, get_copied_row(copied));
      } else {
        copy_to_planes(frame, format, copied, get_copied_row(copied));
      }
    }
    if (is_converted && count <= max_fixed_point_taps) {
      blend_rows_in_fixed_point(get_copied_row(first), format.bytes, weights, count, destination);
    } else {
      blend_rows(get_copied_row(first), format.bytes, format.bytes, weights, count, destination);
    }
  }
}

// Also restores the byte order that blend_rows deinterleaved.
void transpose_band(int bytes, const BandScratch scratch) {
  for (int offset = 0; offset < bytes; offset += vector_bytes) {
    for (int b = 0; b < 4; ++b) {
      transpose(scratch.by_row + offset + b * lane_count, scratch.pitch,
                scratch.by_column + int64_t(clamp_vector_start(offset, bytes) + b) * lane_count,
                4 * lane_count);
    }
  }
}

// Adds one column of cells to `sums`. Lane i of `luma` belongs to output row top + i.
LCSDK_INLINE void add_to_cells(FloatVector luma, const int* cell_rows, int column,
                               ContrastSums& sums) {
  const auto values = __builtin_convertvector(luma, Vector<int32_t>);
  for (int lane = 0; lane < lane_count; ++lane) {
    sums.cells[cell_rows[lane] * max_grid_size + column] += uint32_t(values[lane]);
  }
}

template <Order order>
void resize_horizontally(const PreprocessJob& job, int top, const BandScratch scratch,
                         ContrastSums& sums) {
  constexpr int channel_count = order == Order::gray ? 1 : 3;
  // Floats hold sums of this many squared pixel values exactly.
  constexpr int exact_run = 64;
  const int width = job.recipe.width, step = job.format.step * lane_count;
  const bool is_planar = job.recipe.layout == Layout::nchw;
  const Color<int> channel = job.format.channel;
  const Filters filters = job.columns;
  Normalizer normalizers[channel_count];
  for (int c = 0; c < channel_count; ++c) normalizers[c] = get_normalizer(job.recipe, c);

  // Padding is 0, so it may be added to any cell.
  const GridAxis grid_x(job.geometry.x), grid_y(job.geometry.y);
  int cell_rows[lane_count], cell_column = 0, cell_end = grid_x.get_first_pixel(1);
  for (int lane = 0; lane < lane_count; ++lane) {
    cell_rows[lane] = select_min(select_max(grid_y.get_cell(top + lane), 0), max_grid_size - 1);
  }
  FloatVector luma{};

  for (int run = 0; run < width; run += exact_run) {
    FloatVector channel_sums[channel_count] = {}, squares{};
    for (int x = run; x < select_min(width, run + exact_run); ++x) {
      const float* source = scratch.by_column + int64_t(filters.first[x]) * step;
      const float* weights = filters.weights + int64_t(x) * filters.stride;
      Color<FloatVector> color{};
      for (int t = 0; t < filters.count[x]; ++t, source += step) {
        color.red += load<FloatVector>(source + channel.red * lane_count) * weights[t];
        color.green += load<FloatVector>(source + channel.green * lane_count) * weights[t];
        color.blue += load<FloatVector>(source + channel.blue * lane_count) * weights[t];
      }
      FloatVector values[3] = {};
#pragma GCC unroll 3
      for (int c = 0; c < channel_count; ++c) {
        values[c] = get_model_channel(color, order, c);
        channel_sums[c] += values[c];
        squares += values[c] * values[c];
        store(scratch.resized + (is_planar ? c * width + x : x * channel_count + c) * lane_count,
              values[c] * normalizers[c].gain + normalizers[c].offset);
      }
      luma += get_scaled_luma(values, order);
      if (x + 1 == cell_end && cell_column < grid_x.cell_count) {
        add_to_cells(luma, cell_rows, cell_column++, sums);
        cell_end = grid_x.get_first_pixel(cell_column + 1);
        luma = FloatVector{};
      }
    }
    for (int lane = 0; lane < lane_count; ++lane) {
      for (int c = 0; c < channel_count; ++c) sums.moments.sum[c] += channel_sums[c][lane];
      sums.moments.squares += squares[lane];
    }
  }
}

void write_elements(const float* source, int count, DType dtype, void* out, int64_t offset) {
  if (dtype == DType::float32) {
    __builtin_memcpy(static_cast<float*>(out) + offset, source, size_t(count) * sizeof(float));
  } else if (dtype == DType::float16) {
    Float16* __restrict destination = static_cast<Float16*>(out) + offset;
    for (int i = 0; i < count; ++i) destination[i] = convert_to_float16(source[i]);
  } else {
    uint8_t* __restrict destination = static_cast<uint8_t*>(out) + offset;
    for (int i = 0; i < count; ++i)
      destination[i] = uint8_t(select_min(select_max(int(source[i] + 0.5f), 0), 255));
  }
}

void write_band(const PreprocessJob& job, int top, const BandScratch scratch) {
  const Recipe& recipe = job.recipe;
  const int element_count = recipe.width * (recipe.order == Order::gray ? 1 : 3);
  for (int offset = 0; offset < element_count; offset += lane_count) {
    transpose(scratch.resized + offset * lane_count, lane_count, scratch.by_row + offset,
              scratch.pitch);
  }
  const int run = recipe.layout == Layout::nchw ? recipe.width : element_count;
  for (int plane = 0; plane < element_count / run; ++plane) {
    for (int y = top; y < select_min(top + lane_count, recipe.height); ++y) {
      write_elements(scratch.by_row + (y - top) * scratch.pitch + plane * run, run, recipe.dtype,
                     job.out, (int64_t(plane) * recipe.height + y) * run);
    }
  }
}

}  // namespace

void preprocess_band(const PreprocessJob& job, int top, const BandScratch& scratch,
                     ContrastSums& sums) {
  resize_vertically(job, top, scratch);
  transpose_band(job.format.bytes, scratch);
  if (job.recipe.order == Order::rgb) resize_horizontally<Order::rgb>(job, top, scratch, sums);
  if (job.recipe.order == Order::bgr) resize_horizontally<Order::bgr>(job, top, scratch, sums);
  if (job.recipe.order == Order::gray) resize_horizontally<Order::gray>(job, top, scratch, sums);
  write_band(job, top, scratch);
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
