// classify.cpp through the Executor: upload, both kernels and the engine in one CUDA graph.
#include <cuda_runtime.h>
#include <lcsdk/executor.h>

#include <cstdio>
#include <vector>

#include "model.h"

void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw lcsdk::cuda::Error(cudaGetErrorString(status));
}

// Runs the example model on the host, between the two kernels. With TensorRT, `enqueue` is
// context->enqueueV3(stream), and the tensors are in device memory.
struct HostEngine : lcsdk::Engine {
  struct Tensors {
    float input[3 * input_size * input_size], logits[class_count];
  }* tensors = nullptr;

  HostEngine() { check_status(cudaHostAlloc(&tensors, sizeof(Tensors), cudaHostAllocMapped)); }
  ~HostEngine() override { cudaFreeHost(tensors); }

  void enqueue(int /*batch_size*/, cudaStream_t stream) override {
    const auto run_inference = [](void* data) {
      run_model(static_cast<Tensors*>(data)->input, static_cast<Tensors*>(data)->logits);
    };
    check_status(cudaLaunchHostFunc(stream, run_inference, tensors));
  }
};

int main() try {
  HostEngine engine;
  lcsdk::cuda::ExecutorConfig config;
  config.recipe = {input_size, input_size};
  config.recipe.scale = 1 / 255.0f;
  config.rule = {lcsdk::Score::exp, /*threshold=*/4.0, /*masking=*/false, {}};
  config.input = engine.tensors->input;
  config.logits =
      lcsdk::Matrix::dense(engine.tensors->logits, lcsdk::DType::float32, 1, class_count);
  lcsdk::cuda::Executor executor(config, engine);

  std::vector<uint8_t> pixels(640 * 480 * 3);
  const auto frame = lcsdk::Frame::packed(pixels.data(), lcsdk::Pixels::bgr, 640, 480);
  const lcsdk::cuda::InputFrame input{frame, lcsdk::Box::around(frame)};
  while (std::fread(pixels.data(), pixels.size(), 1, stdin) == 1) {
    int64_t index;
    double score;
    bool known;
    executor.classify_frames(&input, 1, {{&index, &score, &known}});
    std::printf("%d %.6f %d\n", int(index), score, known);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
