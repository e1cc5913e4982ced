// Copies the pixels that preprocessing reads from host frames to memory that the GPU can read.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "executor/worker_pool.h"
#include "lcsdk/executor.h"

namespace lcsdk::cuda {

class FrameUploader {
 public:
  // An integrated GPU (a Jetson's) reads the pinned staging buffer in place.
  FrameUploader(const Recipe& recipe, Allocator allocator, bool is_integrated, int threads);

  // Returns how many of the frames fit in the preferred size of one upload; at least 1.
  size_t plan_upload(const InputFrame* frames, size_t frame_count);

  // Enqueues the upload on `stream`, and returns the frames as the GPU sees them. They stay valid
  // until the next upload with the same `buffer_index`, which is 0 or 1.
  const std::vector<FrameCrop>& upload_frames(const InputFrame* frames, size_t frame_count,
                                              int buffer_index, Stream stream);

 private:
  struct Span {
    int begin = max_frame_dimension, end = 0;
    int get_size() const { return end - begin; }
  };

  // A rectangle of one source plane, staged with interleaved channels.
  struct Region {
    Plane plane;
    int channel_count;
    int64_t channel_stride;
    Span x, y;
    int64_t offset = 0;  // in the staging buffer

    int64_t get_pitch() const;
    int64_t get_byte_count() const { return get_pitch() * y.get_size(); }
    void copy_row(int row, uint8_t* staging) const;
    Plane get_staged_plane(const uint8_t* staging) const;
  };

  // Consecutive inputs that share one host frame.
  struct Source {
    size_t first_input, input_count;
    Region regions[3];
    int region_count;
  };

  struct Chunk {
    const Region* region;
    int first_row, row_count;
  };

  struct StagingBuffer {
    std::shared_ptr<void> host, device;
    int64_t capacity = 0;
  };

  Source describe_source(const InputFrame* frames, size_t first, size_t frame_count) const;
  void reserve_staging(StagingBuffer& buffer);
  void copy_sources(const StagingBuffer& buffer, Stream stream);

  Recipe recipe_;
  Allocator allocator_;
  bool is_integrated_;
  int threads_;
  StagingBuffer buffers_[2];
  // Members so that a call allocates no host memory either.
  std::vector<Source> sources_;
  int64_t byte_count_ = 0;
  std::vector<Chunk> chunks_;
  std::deque<std::atomic<bool>> is_copied_;
  std::vector<FrameCrop> crops_;
  WorkerPool pool_;
};

}  // namespace lcsdk::cuda
