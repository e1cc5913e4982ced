#include "lcsdk/executor.h"

#include <algorithm>
#include <optional>

#include "cuda/device_scope.h"
#include "executor/cuda_graph.h"
#include "executor/frame_uploader.h"

namespace lcsdk::cuda {
namespace {

std::shared_ptr<void> allocate_with_runtime(size_t byte_count, MemoryKind kind) {
  void* memory = nullptr;
  if (kind == MemoryKind::device) {
    check_status(cudaMalloc(&memory, byte_count), "allocate device memory");
    return {memory, cudaFree};
  }
  check_status(cudaHostAlloc(&memory, byte_count, cudaHostAllocMapped), "allocate pinned memory");
  return {memory, cudaFreeHost};
}

void check_config(const ExecutorConfig& config) {
  const std::vector<int>& sizes = config.batch_sizes;
  if (sizes.empty() || sizes.front() < 1 || !std::is_sorted(sizes.begin(), sizes.end())) {
    std::string values;
    for (const int size : sizes) values += (values.empty() ? "" : ", ") + std::to_string(size);
    throw std::invalid_argument("batch_sizes must be non-empty, positive and ascending; got {" +
                                values + "}");
  }
  if (!config.input || !config.logits.data) {
    throw std::invalid_argument("input and logits must point to the engine's tensors");
  }
}

}  // namespace

class Executor::Implementation {
 public:
  Implementation(ExecutorConfig config, EnqueueEngine enqueue_engine)
      : config_(std::move(config)), enqueue_engine_(std::move(enqueue_engine)) {
    config_.rule.masking = false;  // -inf from an engine is an overflow
    if (!config_.allocator) config_.allocator = allocate_with_runtime;
    if (!config_.stream) config_.stream = create_stream();
    if (!config_.upload_stream) config_.upload_stream = create_stream();
    int is_integrated = 0;
    check_status(cudaDeviceGetAttribute(&is_integrated, cudaDevAttrIntegrated, config_.device),
                 "query the device");
    uploader_.emplace(config_.recipe, config_.allocator, is_integrated, config_.threads);
    allocate_buffers();
    synchronize_after_error([this] { capture_graphs(); });
  }

  void classify_frames(const InputFrame* frames, size_t frame_count, const BatchOutputs& out) {
    for (size_t i = 0; i < frame_count; ++i) check(frames[i].frame, frames[i].box, config_.recipe);
    synchronize_after_error([&] { run_batches(frames, frame_count, out); });
  }

  int get_device() const { return config_.device; }
  const std::string& get_capture_error() const { return capture_error_; }

 private:
  Stream create_stream() {
    Stream stream = nullptr;
    check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    resources_.emplace_back(stream, cudaStreamDestroy);
    return stream;
  }

  template <class T>
  void allocate_array(T*& array, MemoryKind kind) {
    resources_.push_back(config_.allocator(sizeof(T) * size_t(config_.batch_sizes.back()), kind));
    array = static_cast<T*>(resources_.back().get());
  }

  void allocate_buffers() {
    // The kernels access these few bytes in place, so the graphs need no copy nodes.
    allocate_array(crops_, MemoryKind::pinned);
    allocate_array(decisions_.index, MemoryKind::pinned);
    allocate_array(decisions_.score, MemoryKind::pinned);
    allocate_array(decisions_.known, MemoryKind::pinned);
    allocate_array(decisions_.blank, MemoryKind::pinned);
    allocate_array(device_crops_, MemoryKind::device);
    allocate_array(contrast_.values, MemoryKind::device);
    allocate_array(contrast_.accumulators, MemoryKind::device);
  }

  // Enqueued work reads the caller's frames, and buffers that the next call overwrites.
  template <class Action>
  void synchronize_after_error(Action action) {
    try {
      action();
    } catch (...) {
      cudaStreamSynchronize(config_.upload_stream);
      cudaStreamSynchronize(config_.stream);
      throw;
    }
  }

  void capture_graphs() {
    const size_t capacity = size_t(config_.batch_sizes.back());
    check_status(cudaMemsetAsync(contrast_.accumulators, 0, capacity * sizeof(ContrastAccumulator),
                                 config_.stream),
                 "clear memory");
    graphs_.resize(config_.batch_sizes.size());
    if (!config_.use_graphs) return;
    check_status(
        cudaMemsetAsync(config_.input, 0, capacity * size_t(config_.recipe.get_byte_count()),
                        config_.stream),
        "clear memory");
    for (size_t i = 0; i < graphs_.size(); ++i) {
      const int batch_size = config_.batch_sizes[i];
      // An engine may allocate in its first run, which a capture does not allow.
      enqueue_engine_(batch_size, config_.stream);
      check_status(cudaStreamSynchronize(config_.stream), "run the engine");
      try {
        graphs_[i] = capture_graph(config_.stream, [&] { enqueue_batch(batch_size); });
      } catch (const Error& error) {
        capture_error_ = error.what();
      }
    }
  }

  void enqueue_batch(int batch_size) {
    copy_crops(crops_, device_crops_, batch_size, config_.stream);
    preprocess(device_crops_, batch_size, config_.recipe, config_.input, config_.stream, contrast_);
    enqueue_engine_(batch_size, config_.stream);
    Matrix logits = config_.logits, features = config_.features;
    logits.row_count = features.row_count = batch_size;
    decide(logits, config_.rule, decisions_, config_.stream, features, contrast_.values);
  }

  size_t choose_frame_count(const InputFrame* frames, size_t remaining_count) {
    const std::vector<int>& sizes = config_.batch_sizes;
    const size_t limit = std::min(remaining_count, size_t(sizes.back()));
    const size_t count = limit == 1 ? 1 : uploader_->plan_upload(frames, limit);
    if (count == remaining_count) return count;
    // Another batch follows anyway, so this one need not be padded.
    const auto larger_size = std::upper_bound(sizes.begin(), sizes.end(), int(count));
    return larger_size == sizes.begin() ? count : size_t(larger_size[-1]);
  }

  void run_batches(const InputFrame* frames, size_t frame_count, const BatchOutputs& out) {
    size_t first = 0, running_count = 0;
    for (int buffer_index = 0; first < frame_count; buffer_index ^= 1) {
      const size_t count = choose_frame_count(frames + first, frame_count - first);
      const Stream stream = running_count ? config_.upload_stream : config_.stream;
      const std::vector<FrameCrop>& crops =
          uploader_->upload_frames(frames + first, count, buffer_index, stream);
      if (running_count) {
        collect_outputs(first - running_count, running_count, out);
        check_status(cudaStreamSynchronize(stream), "upload a frame");
      }
      launch_batch(crops);
      first += running_count = count;
    }
    if (running_count) collect_outputs(first - running_count, running_count, out);
  }

  void launch_batch(const std::vector<FrameCrop>& crops) {
    const std::vector<int>& sizes = config_.batch_sizes;
    const auto batch_size = std::lower_bound(sizes.begin(), sizes.end(), int(crops.size()));
    std::fill(std::copy(crops.begin(), crops.end(), crops_), crops_ + *batch_size, crops.back());
    const GraphExecutable& graph = graphs_[size_t(batch_size - sizes.begin())];
    if (!graph) return enqueue_batch(*batch_size);
    check_status(cudaGraphLaunch(graph.get(), config_.stream), "launch a graph");
  }

  // Waits for the running batch, and writes it to `out` from row `first` on.
  void collect_outputs(size_t first, size_t count, const BatchOutputs& out) {
    const auto download_rows = [&](void* destination, const void* source, size_t row_bytes) {
      if (!destination || row_bytes == 0) return;
      check_status(cudaMemcpyAsync(static_cast<char*>(destination) + first * row_bytes, source,
                                   count * row_bytes, cudaMemcpyDeviceToHost, config_.stream),
                   "download the engine's outputs");
    };
    download_rows(out.logits, config_.logits.data, size_t(config_.logits.row_stride));
    download_rows(out.features, config_.features.data, size_t(config_.features.row_stride));
    download_rows(out.contrast, contrast_.values, sizeof(float));
    check_status(cudaStreamSynchronize(config_.stream), "classify a batch");
    std::copy_n(decisions_.index, count, out.decisions.index + first);
    std::copy_n(decisions_.score, count, out.decisions.score + first);
    std::copy_n(decisions_.known, count, out.decisions.known + first);
    if (out.decisions.blank) std::copy_n(decisions_.blank, count, out.decisions.blank + first);
  }

  ExecutorConfig config_;
  EnqueueEngine enqueue_engine_;
  std::vector<std::shared_ptr<void>> resources_;
  std::optional<FrameUploader> uploader_;
  FrameCrop *crops_ = nullptr, *device_crops_ = nullptr;
  Decisions decisions_;
  ContrastBuffers contrast_;
  std::vector<GraphExecutable> graphs_;  // one per batch size; null for plain launches
  std::string capture_error_;
};

Executor::Executor(ExecutorConfig config, EnqueueEngine enqueue_engine) {
  check_config(config);
  const DeviceScope scope(config.device);
  implementation_ = std::make_unique<Implementation>(std::move(config), std::move(enqueue_engine));
}

Executor::Executor(ExecutorConfig config, Engine& engine)
    : Executor(std::move(config),
               [&engine](int batch_size, Stream stream) { engine.enqueue(batch_size, stream); }) {}

Executor::~Executor() {
  try {
    const DeviceScope scope(implementation_->get_device());
    implementation_.reset();
  } catch (const Error&) {
    // The context is lost, and its resources with it. The threads still have to be joined.
  }
}

void Executor::classify_frames(const InputFrame* frames, size_t frame_count,
                               const BatchOutputs& out) {
  const DeviceScope scope(implementation_->get_device());
  implementation_->classify_frames(frames, frame_count, out);
}

const std::string& Executor::get_capture_error() const {
  return implementation_->get_capture_error();
}

}  // namespace lcsdk::cuda
