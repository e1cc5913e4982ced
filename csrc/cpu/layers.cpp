// Launches the layers' kernels. A dense stack starts its threads once for all of its layers.
#include "cpu/layers.h"

#include <stdexcept>

#include "common/parallel.h"
#include "cpu/kernels.h"

namespace lcsdk::cpu {
namespace {

// Each task sums complete rows of weights, since sequential reads are fastest. `part_count` is
// fixed, so the order of additions is independent of the thread count.
constexpr int part_count = 8;
constexpr int64_t min_work_per_thread = 1 << 21;  // weights

void reduce_partial_sums(const DenseLayer& layer, const float* partial, int64_t stride,
                         float* output) {
  std::copy(partial, partial + layer.output_count, output);
  for (int part = 1; part < part_count; ++part) {
    for (int o = 0; o < layer.output_count; ++o) output[o] += partial[part * stride + o];
  }
  for (int o = 0; o < layer.output_count; ++o) {
    const float value = output[o] * (layer.scale ? layer.scale[o] : 1) + layer.bias[o];
    output[o] = layer.relu ? select_max(value, 0.0f) : value;
  }
}

}  // namespace

void run_dense_layers(const DenseLayer* layers, int layer_count, float* const* activations,
                      int threads) {
  int64_t weight_count = 0, max_output_count = 0;
  for (int i = 0; i < layer_count; ++i) {
    if (i > 0 && layers[i].input_count != layers[i - 1].output_count) {
      throw std::invalid_argument("dense layer " + std::to_string(i) + " has " +
                                  std::to_string(layers[i].input_count) + " inputs, expected " +
                                  std::to_string(layers[i - 1].output_count));
    }
    weight_count += int64_t(layers[i].input_count) * layers[i].output_count;
    max_output_count = std::max<int64_t>(max_output_count, layers[i].output_count);
  }
  thread_local std::vector<float> memory;
  memory.resize(size_t(max_output_count * part_count));
  float* const partial = memory.data();

  const Kernels& kernels = get_kernels();
  std::atomic<int> finished_task_count{0}, finished_layer_count{0};
  const int worker_count = choose_worker_count(
      std::min<int64_t>(part_count, weight_count / min_work_per_thread), threads);
  parallel_for(int64_t(layer_count) * part_count, worker_count, [&](int64_t task, int) {
    const int layer_index = int(task / part_count), part = int(task % part_count);
    // Tasks start in order, so the wait is for one that is already running.
    while (finished_layer_count.load() < layer_index) std::this_thread::yield();
    const DenseLayer& layer = layers[layer_index];
    const auto get_part_begin = [&](int n) {
      return int(int64_t(layer.input_count) * n / part_count);
    };
    kernels.accumulate_dense(layer, activations[layer_index], get_part_begin(part),
                             get_part_begin(part + 1), partial + part * max_output_count);
    if (++finished_task_count % part_count == 0) {
      reduce_partial_sums(layer, partial, max_output_count, activations[layer_index + 1]);
      ++finished_layer_count;
    }
  });
}

void apply_lrn(const LrnParameters& lrn, const float* input, int64_t pixel_count, float* output) {
  if (!lrn.is_supported()) {
    throw std::invalid_argument(
        "the LRN kernel requires 16 to 1024 channels, a size of 1 to 31, alpha >= 0 and bias >= "
        "1e-30; got " +
        std::to_string(lrn.channel_count) + " channels, size=" + std::to_string(lrn.size) +
        ", alpha=" + std::to_string(lrn.alpha) + " and bias=" + std::to_string(lrn.bias));
  }
  get_kernels().apply_lrn(lrn, input, pixel_count, output);
}

}  // namespace lcsdk::cpu
