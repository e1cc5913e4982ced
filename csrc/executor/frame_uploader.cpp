#include "executor/frame_uploader.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "common/geometry.h"
#include "common/parallel.h"
#include "common/yuv.h"
#include "cuda/runtime.h"

namespace lcsdk::cuda {
namespace {

// The bus transfers some chunks while others are still being copied to pinned memory.
constexpr int64_t chunk_bytes = 128 << 10, min_transfer_bytes = 512 << 10;
constexpr int64_t min_bytes_per_thread = 512 << 10;
constexpr int64_t row_alignment = 32;
// Larger batches are split, so that their uploads overlap with inference.
constexpr int64_t preferred_upload_bytes = 32 << 20;
constexpr int64_t min_staging_bytes = 8 << 20, max_idle_staging_bytes = 128 << 20;

auto get_identity(const Plane& plane) {
  return std::tuple(plane.data, plane.row_stride, plane.pixel_stride);
}

auto get_identity(const InputFrame& input) {
  const Frame& f = input.frame;
  return std::tuple(input.on_device, f.data, f.pixels, f.width, f.height, f.row_stride,
                    f.pixel_stride, f.channel_stride, f.chroma, get_identity(f.u),
                    get_identity(f.v), f.chroma_shift_x, f.chroma_shift_y);
}

// Adds what the resize reads, and one more pixel: a GPU may round a filter's edge the other way.
void extend_span(int& begin, int& end, const Axis& axis, Filter filter, int origin) {
  const Taps first = compute_taps(axis, filter, axis.begin),
             last = compute_taps(axis, filter, axis.end - 1);
  begin = std::min(begin, origin + std::max(first.first - 1, 0));
  end = std::max(end, origin + std::min(last.first + last.count + 1, axis.source_size));
}

}  // namespace

int64_t FrameUploader::Region::get_pitch() const {
  return (int64_t(x.get_size()) * channel_count + row_alignment - 1) & -row_alignment;
}

void FrameUploader::Region::copy_row(int row, uint8_t* staging) const {
  const uint8_t* source = get_sample_address(plane, x.begin, y.begin + row);
  uint8_t* destination = staging + offset + row * get_pitch();
  const int64_t width = x.get_size(), pixel_stride = plane.pixel_stride, step = channel_count;
  if (pixel_stride == step && (step == 1 || channel_stride == 1)) {
    std::memcpy(destination, source, size_t(width * step));
    return;
  }
  for (int64_t c = 0; c < step; ++c, source += channel_stride) {
    for (int64_t i = 0; i < width; ++i) destination[i * step + c] = source[i * pixel_stride];
  }
}

// The plane's origin lies outside the staged rectangle, so that boxes keep their coordinates.
Plane FrameUploader::Region::get_staged_plane(const uint8_t* staging) const {
  const int64_t origin = offset - y.begin * get_pitch() - x.begin * channel_count;
  const uintptr_t address = reinterpret_cast<uintptr_t>(staging) + uintptr_t(origin);
  return {reinterpret_cast<const uint8_t*>(address), get_pitch(), channel_count};
}

FrameUploader::FrameUploader(const Recipe& recipe, Allocator allocator, bool is_integrated,
                             int threads)
    : recipe_(recipe),
      allocator_(std::move(allocator)),
      is_integrated_(is_integrated),
      threads_(threads) {
  reserve_staging(buffers_[0]);
}

FrameUploader::Source FrameUploader::describe_source(const InputFrame* frames, size_t first,
                                                     size_t frame_count) const {
  Span x, y;
  size_t end = first;
  for (; end < frame_count && get_identity(frames[end]) == get_identity(frames[first]); ++end) {
    const Box& box = frames[end].box;
    const Geometry geometry = compute_geometry(box, recipe_);
    extend_span(x.begin, x.end, geometry.x, recipe_.filter, box.left);
    extend_span(y.begin, y.end, geometry.y, recipe_.filter, box.top);
  }
  const Frame& frame = frames[first].frame;
  const int channel_count = get_channel_count(frame.pixels);
  // The kernel reads aligned 4-byte words, and both pixels of a yuyv pair hold chroma.
  x = {x.begin & -4, std::min((x.end + 3) & -4, frame.width)};
  const Plane first_plane{frame.data, frame.row_stride, frame.pixel_stride};
  Source source{first, end - first, {{first_plane, channel_count, frame.channel_stride, x, y}}, 1};
  if (!is_yuv(frame.pixels) || channel_count == 2) return source;

  const YuvPlanes planes = get_yuv_planes(frame);
  x = {x.begin >> planes.shift_x, ((x.end - 1) >> planes.shift_x) + 1};
  y = {y.begin >> planes.shift_y, ((y.end - 1) >> planes.shift_y) + 1};
  const bool is_interleaved =
      planes.v.data == planes.u.data + 1 && planes.v.row_stride == planes.u.row_stride;
  source.regions[source.region_count++] = {planes.u, is_interleaved ? 2 : 1, 1, x, y};
  if (!is_interleaved) source.regions[source.region_count++] = {planes.v, 1, 1, x, y};
  return source;
}

size_t FrameUploader::plan_upload(const InputFrame* frames, size_t frame_count) {
  sources_.clear();
  byte_count_ = 0;
  for (size_t first = 0; first < frame_count;) {
    if (frames[first].on_device) {
      ++first;
      continue;
    }
    Source source = describe_source(frames, first, frame_count);
    int64_t end = byte_count_;
    for (int i = 0; i < source.region_count; ++i) {
      source.regions[i].offset = end;
      end += source.regions[i].get_byte_count();
    }
    if (end > preferred_upload_bytes && !sources_.empty()) return first;
    sources_.push_back(source);
    byte_count_ = end;
    first += source.input_count;
  }
  return frame_count;
}

const std::vector<FrameCrop>& FrameUploader::upload_frames(const InputFrame* frames,
                                                           size_t frame_count, int buffer_index,
                                                           Stream stream) {
  plan_upload(frames, frame_count);
  crops_.clear();
  for (size_t i = 0; i < frame_count; ++i) crops_.push_back({frames[i].frame, frames[i].box});
  if (sources_.empty()) return crops_;

  StagingBuffer& buffer = buffers_[buffer_index];
  reserve_staging(buffer);
  copy_sources(buffer, stream);
  const auto* staging = static_cast<const uint8_t*>(buffer.device.get());
  for (const Source& source : sources_) {
    for (size_t i = 0; i < source.input_count; ++i) {
      Frame& frame = crops_[source.first_input + i].frame;
      if (source.region_count > 1) {
        const YuvPlanes planes = get_yuv_planes(frame);
        frame.chroma_shift_x = uint8_t(planes.shift_x);
        frame.chroma_shift_y = uint8_t(planes.shift_y);
        frame.u = source.regions[1].get_staged_plane(staging);
        frame.v = source.regions[source.region_count - 1].get_staged_plane(staging);
        if (source.region_count == 2) ++frame.v.data;
      }
      const Plane plane = source.regions[0].get_staged_plane(staging);
      frame.data = plane.data;
      frame.row_stride = plane.row_stride;
      frame.pixel_stride = plane.pixel_stride;
      frame.channel_stride = 1;
    }
  }
  return crops_;
}

void FrameUploader::reserve_staging(StagingBuffer& buffer) {
  const int64_t required = std::max(byte_count_, min_staging_bytes);
  const bool is_oversized = buffer.capacity > std::max(max_idle_staging_bytes, 4 * required);
  if (buffer.capacity >= required && !is_oversized) return;
  // Doubling bounds the number of allocations when the size varies, as a detector's boxes do.
  int64_t capacity = min_staging_bytes;
  while (capacity < required) capacity *= 2;
  buffer = {};
  buffer.host = allocator_(size_t(capacity), MemoryKind::pinned);
  buffer.device = is_integrated_ ? buffer.host : allocator_(size_t(capacity), MemoryKind::device);
  buffer.capacity = capacity;
}

void FrameUploader::copy_sources(const StagingBuffer& buffer, Stream stream) {
  chunks_.clear();
  for (const Source& source : sources_) {
    for (int i = 0; i < source.region_count; ++i) {
      const Region& region = source.regions[i];
      const int step = int(chunk_bytes / region.get_pitch()) + 1, height = region.y.get_size();
      for (int row = 0; row < height; row += step) {
        chunks_.push_back({&region, row, std::min(step, height - row)});
      }
    }
  }
  while (is_copied_.size() < chunks_.size()) is_copied_.emplace_back();
  for (size_t i = 0; i < chunks_.size(); ++i) is_copied_[i].store(false, std::memory_order_relaxed);

  auto* host = static_cast<uint8_t*>(buffer.host.get());
  size_t ready_count = 0;
  int64_t ready_bytes = 0, sent_bytes = 0;
  cudaError_t status = cudaSuccess;
  // Chunks lie in order in the staging buffer, so the copied prefix is one transfer.
  const auto send_ready_chunks = [&](int64_t min_bytes) {
    for (; ready_count < chunks_.size() && is_copied_[ready_count]; ++ready_count) {
      ready_bytes += chunks_[ready_count].row_count * chunks_[ready_count].region->get_pitch();
    }
    if (is_integrated_ || status != cudaSuccess || ready_bytes - sent_bytes < min_bytes) return;
    status =
        cudaMemcpyAsync(static_cast<uint8_t*>(buffer.device.get()) + sent_bytes, host + sent_bytes,
                        size_t(ready_bytes - sent_bytes), cudaMemcpyHostToDevice, stream);
    sent_bytes = ready_bytes;
  };
  std::atomic<size_t> next_chunk{0};
  const auto copy_chunks = [&](bool is_caller) {
    for (size_t index; (index = next_chunk++) < chunks_.size();) {
      const Chunk& chunk = chunks_[index];
      for (int i = 0; i < chunk.row_count; ++i) chunk.region->copy_row(chunk.first_row + i, host);
      is_copied_[index] = true;
      if (is_caller) send_ready_chunks(min_transfer_bytes);  // only it has the CUDA context
    }
  };
  const int worker_count = cpu::choose_worker_count(byte_count_ / min_bytes_per_thread, threads_);
  pool_.run_job(worker_count - 1, std::cref(copy_chunks));
  send_ready_chunks(1);
  check_status(status, "upload a frame");
}

}  // namespace lcsdk::cuda
