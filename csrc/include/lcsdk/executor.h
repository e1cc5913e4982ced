// Frames to decisions on a GPU: upload, preprocessing, inference and decision in one call.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lcsdk/cuda.h"
#include "lcsdk/engine.h"

namespace lcsdk::cuda {

enum class MemoryKind { device, pinned };  // pinned memory must be mapped, at the same address

// Throws if it cannot allocate. The pointer's deleter frees the memory.
using Allocator = std::function<std::shared_ptr<void>(size_t byte_count, MemoryKind kind)>;
using EnqueueEngine = std::function<void(int batch_size, Stream stream)>;

struct ExecutorConfig {
  int device = 0;
  Recipe recipe;
  Rule rule;  // with its statistics in device memory
  // The engine's tensors in device memory, allocated for the largest batch size. The matrices are
  // dense, and their `rows` is ignored. `features` may be empty unless the score needs it.
  void* input = nullptr;
  Matrix logits, features;
  // Ascending. Each gets one CUDA graph, and a batch is padded to the next one.
  std::vector<int> batch_sizes = {1};
  // Non-blocking streams that nothing else uses, and an allocator. Each defaults to the runtime's.
  Stream stream = nullptr, upload_stream = nullptr;
  Allocator allocator;
  bool use_graphs = true;
  int threads = 0;  // an upper limit for copying host frames; 0 means the available cores
};

struct InputFrame {
  Frame frame;
  Box box;
  bool on_device = false;  // if so it is read in place, and must be completely written
};

// One element or row per frame, in host memory. Only the first three arrays are required.
struct BatchOutputs {
  Decisions decisions;
  void *logits = nullptr, *features = nullptr;  // dense, in the engine's types
  float* contrast = nullptr;
};

// Calls on one executor must not overlap; separate executors run concurrently. It uses the device's
// primary context, and leaves the calling thread's current device unchanged.
class Executor {
 public:
  // Runs and captures every batch size of `config`. Nothing is captured later, because a capture
  // makes other threads' device-wide synchronization fail. Throws std::invalid_argument for an
  // invalid `config`, and Error if a CUDA call fails.
  Executor(ExecutorConfig config, EnqueueEngine enqueue_engine);
  Executor(ExecutorConfig config, Engine& engine);  // `engine` must outlive the executor
  ~Executor();

  // Classifies `frame_count` frames, and returns when `out` is complete. Consecutive boxes of one
  // frame share an upload. It allocates device memory only for a larger upload than any before.
  // Throws std::invalid_argument if `check` rejects a frame, and Error if a CUDA call fails.
  void classify_frames(const InputFrame* frames, size_t frame_count, const BatchOutputs& out);

  // Returns the reason why a batch size uses plain launches and no graph; empty if none does.
  const std::string& get_capture_error() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace lcsdk::cuda
