// What a Recognizer runs frames on, and the steps of loading that every backend shares.
#pragma once

#include "lcsdk/executor.h"
#include "runtime/program.h"

namespace lcsdk::runtime {

using cuda::BatchOutputs;
using cuda::InputFrame;

// As cuda::Executor, with float32 logits and features. Calls must not overlap.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual void classify_frames(const InputFrame* frames, size_t count, const BatchOutputs& out) = 0;
};

struct LoadedModel {
  Model model;
  Precision precision;
  Calibration calibration;
  std::unique_ptr<Backend> backend;
  std::string fallback_reason;
};

// `options` has a positive thread count and the batch size to allocate. The statistics of `rule`
// must outlive the backend. Throws ModelError if ONNX Runtime cannot run `program`.
std::unique_ptr<Backend> open_cpu_backend(Program program, const Model& model, const Rule& rule,
                                          const RecognizerOptions& options);

using OpenBackend = std::function<std::unique_ptr<Backend>(Program program, const Model& model,
                                                           const Calibration& calibration,
                                                           const RecognizerOptions& options)>;

// Reads and verifies the bundle at `path`. `open_engine` is empty for the CPU.
LoadedModel load_model(const std::string& path, RecognizerOptions options,
                       const OpenBackend& open_engine = {});

}  // namespace lcsdk::runtime
