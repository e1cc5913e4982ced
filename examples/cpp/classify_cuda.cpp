// classify.cpp with both kernels on a GPU. Managed memory keeps it short.
#include <cuda_runtime.h>
#include <lcsdk/cuda.h>

#include <cstdio>

#include "model.h"

struct Memory {
  uint8_t pixels[640 * 480 * 3];
  float input[3 * input_size * input_size], logits[class_count];
  int64_t index;
  double score;
  bool known;
};

void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw lcsdk::cuda::Error(cudaGetErrorString(status));
}

int main() try {
  Memory* memory;
  cudaStream_t stream;
  check_status(cudaMallocManaged(&memory, sizeof(Memory)));
  check_status(cudaStreamCreate(&stream));
  const auto frame = lcsdk::Frame::packed(memory->pixels, lcsdk::Pixels::bgr, 640, 480);
  const auto row = lcsdk::Matrix::dense(memory->logits, lcsdk::DType::float32, 1, class_count);
  lcsdk::Recipe recipe{input_size, input_size};
  recipe.scale = 1 / 255.0f;
  const lcsdk::Rule rule{lcsdk::Score::exp, /*threshold=*/4.0, /*masking=*/false, {}};

  while (std::fread(memory->pixels, sizeof memory->pixels, 1, stdin) == 1) {
    lcsdk::cuda::preprocess(frame, lcsdk::Box::around(frame), recipe, memory->input, stream);
    check_status(cudaStreamSynchronize(stream));  // an engine on the same stream would need no wait
    run_model(memory->input, memory->logits);
    lcsdk::cuda::decide(row, rule, {&memory->index, &memory->score, &memory->known}, stream);
    check_status(cudaStreamSynchronize(stream));
    std::printf("%d %.6f %d\n", int(memory->index), memory->score, memory->known);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
