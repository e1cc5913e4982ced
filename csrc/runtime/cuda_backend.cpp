// Runs an application's Engine on the CUDA executor. No other file refers to this one, so a program
// that never passes an Engine links without CUDA.
#include "cuda/device_scope.h"
#include "cuda/runtime.h"
#include "runtime/implementation.h"

namespace lcsdk::runtime {
namespace {

// Powers of two, so that padding a batch at most doubles it.
std::vector<int> list_batch_sizes(const Model& model, int max_batch_size) {
  std::vector<int> sizes;
  for (int size = 1; !model.fixed_batch_size && size < max_batch_size; size *= 2) {
    sizes.push_back(size);
  }
  sizes.push_back(max_batch_size);
  return sizes;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(Engine& engine, const Program& program, const Model& model,
              const Calibration& calibration, const RecognizerOptions& options)
      : device_(options.device) {
    const cuda::DeviceScope scope(device_);
    const int64_t row_count = options.max_batch_size;
    const EngineBindings bindings{program.segments.front(),
                                  program.recipe,
                                  list_batch_sizes(model, options.max_batch_size),
                                  model.class_count,
                                  model.feature_count,
                                  allocate_array<char>(row_count * program.recipe.get_byte_count()),
                                  allocate_array<float>(row_count * model.class_count),
                                  allocate_array<float>(row_count * model.feature_count)};
    engine.bind_tensors(bindings);

    cuda::ExecutorConfig config;
    config.device = device_;
    config.recipe = bindings.recipe;
    config.rule = calibration.rule;
    const StatisticsTables& tables = *calibration.tables;
    Statistics& statistics = config.rule.statistics;
    statistics.bias = upload_table(tables.bias);
    statistics.inverse_distances = upload_table(tables.inverse_distances);
    statistics.feature_mean = upload_table(tables.feature_mean);
    statistics.neighbours = upload_table(tables.neighbours);
    // The executor's streams do not wait for the default stream.
    cuda::check_status(cudaStreamSynchronize(nullptr), "upload the statistics");
    config.input = bindings.input;
    config.logits = Matrix::dense(bindings.logits, DType::float32, 0, model.class_count);
    config.features = Matrix::dense(bindings.features, DType::float32, 0, model.feature_count);
    config.batch_sizes = bindings.batch_sizes;
    config.threads = options.threads;
    executor_.emplace(std::move(config), engine);
  }

  void classify_frames(const InputFrame* frames, size_t count, const BatchOutputs& out) override {
    executor_->classify_frames(frames, count, out);
  }

 private:
  template <class T>
  T* allocate_array(int64_t count) {
    if (count == 0) return nullptr;
    void* memory = nullptr;
    cuda::check_status(cudaMalloc(&memory, size_t(count) * sizeof(T)), "allocate device memory");
    arrays_.emplace_back(memory, [device = device_](void* array) {
      try {
        const cuda::DeviceScope scope(device);
        cudaFree(array);
      } catch (const cuda::Error&) {
        // The context is lost, and its memory with it.
      }
    });
    return static_cast<T*>(memory);
  }

  const float* upload_table(const std::vector<float>& table) {
    if (table.empty()) return nullptr;
    float* copy = allocate_array<float>(int64_t(table.size()));
    cuda::check_status(cudaMemcpyAsync(copy, table.data(), table.size() * sizeof(float),
                                       cudaMemcpyHostToDevice, nullptr),
                       "upload the statistics");
    return copy;
  }

  const int device_;
  std::vector<std::shared_ptr<void>> arrays_;
  std::optional<cuda::Executor> executor_;
};

}  // namespace
}  // namespace lcsdk::runtime

lcsdk::Recognizer lcsdk::Recognizer::load(const std::string& path, Engine& engine,
                                          const RecognizerOptions& options) {
  const auto open_engine = [&](const auto&... arguments) {
    return std::make_unique<runtime::CudaBackend>(engine, arguments...);
  };
  return Recognizer(
      std::make_unique<Implementation>(runtime::load_model(path, options, open_engine)));
}
