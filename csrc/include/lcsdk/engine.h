// The interface between lcsdk and the inference engine that runs a model on a GPU.
#pragma once

#include <stdexcept>
#include <string_view>
#include <vector>

#include "lcsdk/preprocess.h"

struct CUstream_st;

namespace lcsdk {

// A bundle's graph, and the dense tensors in device memory that a Recognizer allocated for it.
struct EngineBindings {
  static constexpr const char *input_name = "lcsdk_image", *logits_name = "lcsdk_logits",
                              *features_name = "lcsdk_features";

  std::string_view graph;        // the serialized ONNX model; valid only during `bind_tensors`
  Recipe recipe;                 // has the input's size, layout and dtype
  std::vector<int> batch_sizes;  // ascending; the tensors have rows for the largest
  int class_count = 0, feature_count = 0;
  void* input = nullptr;
  float *logits = nullptr, *features = nullptr;  // `features` is null if `feature_count` is 0
};

class Engine {
 public:
  virtual ~Engine() = default;

  // Prepares to run `bindings.graph` between its tensors, and throws if it cannot. Recognizer::load
  // calls it once, with the device's primary context current. An Executor never calls it.
  virtual void bind_tensors(const EngineBindings& /*bindings*/) {
    throw std::invalid_argument("the engine of a Recognizer must override Engine::bind_tensors");
  }

  // Enqueues inference of the first `batch_size` rows of the input tensor on `stream`, and throws
  // if it cannot. The tensors are those of `bind_tensors`, or of the ExecutorConfig.
  //
  // It is called once per batch size outside a graph capture, and then once inside it. The captured
  // work must stay valid while other batch sizes run: with TensorRT, use one context for each.
  virtual void enqueue(int batch_size, CUstream_st* stream) = 0;
};

}  // namespace lcsdk
