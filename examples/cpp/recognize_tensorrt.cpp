// recognize.cpp on a GPU, with a TensorRT 10 plan that trtexec built from the bundle's graph.onnx.
// This file has not been compiled against TensorRT's headers, and has not been run.
#include <NvInferRuntime.h>
#include <lcsdk/recognizer.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <map>

class TensorRtEngine : public lcsdk::Engine, private nvinfer1::ILogger {
 public:
  explicit TensorRtEngine(std::string plan_path) : plan_path_(std::move(plan_path)) {}

  void bind_tensors(const lcsdk::EngineBindings& bindings) override {
    std::ifstream file(plan_path_, std::ios::binary);
    require_success(file.is_open(), "open " + plan_path_);
    const std::string plan(std::istreambuf_iterator<char>(file), {});
    runtime_.reset(nvinfer1::createInferRuntime(*this));
    require_success(runtime_ != nullptr, "create a runtime");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    require_success(engine_ != nullptr, "load " + plan_path_);
    for (const int batch_size : bindings.batch_sizes) create_context(bindings, batch_size);
  }

  void enqueue(int batch_size, cudaStream_t stream) override {
    require_success(contexts_.at(batch_size)->enqueueV3(stream), "enqueue inference");
  }

 private:
  // One context per batch size, because a captured CUDA graph depends on its context's shapes.
  void create_context(const lcsdk::EngineBindings& bindings, int batch_size) {
    auto& context = contexts_[batch_size];
    context.reset(engine_->createExecutionContext());
    require_success(context != nullptr, "create a context");
    const lcsdk::Recipe& recipe = bindings.recipe;
    const int channel_count = recipe.get_channel_count();
    const nvinfer1::Dims4 shape =
        recipe.layout == lcsdk::Layout::nchw
            ? nvinfer1::Dims4(batch_size, channel_count, recipe.height, recipe.width)
            : nvinfer1::Dims4(batch_size, recipe.height, recipe.width, channel_count);
    require_success(context->setInputShape(bindings.input_name, shape) &&
                        context->setTensorAddress(bindings.input_name, bindings.input),
                    "bind an input of batch size " + std::to_string(batch_size));
    const auto bind_output = [&](const char* name, float* address, int column_count) {
      // A plan of another model must not write past the end of a tensor.
      const nvinfer1::Dims actual = context->getTensorShape(name);
      require_success(actual.nbDims == 2 && actual.d[1] == column_count &&
                          context->setTensorAddress(name, address),
                      std::string("bind ") + name);
    };
    bind_output(bindings.logits_name, bindings.logits, bindings.class_count);
    if (bindings.features) {
      bind_output(bindings.features_name, bindings.features, bindings.feature_count);
    }
  }

  static void require_success(bool success, const std::string& action) {
    if (!success) throw std::runtime_error("TensorRT cannot " + action);
  }

  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }

  std::string plan_path_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::map<int, std::unique_ptr<nvinfer1::IExecutionContext>> contexts_;
};

int main(int argc, char** argv) try {
  if (argc != 5) {
    throw std::invalid_argument("usage: recognize_tensorrt BUNDLE PLAN WIDTH HEIGHT < frames");
  }
  TensorRtEngine engine(argv[2]);
  lcsdk::RecognizerOptions options;
  options.precision = lcsdk::Precision::fp16;
  auto recognizer = lcsdk::Recognizer::load(argv[1], engine, options);

  const int width = std::stoi(argv[3]), height = std::stoi(argv[4]);
  std::vector<uint8_t> pixels(size_t(3) * width * height);
  const auto frame = lcsdk::Frame::packed(pixels.data(), lcsdk::Pixels::bgr, width, height);
  while (std::cin.read(reinterpret_cast<char*>(pixels.data()), pixels.size())) {
    const lcsdk::Result result = recognizer.classify_frame(frame);
    std::cout << (result.known ? result.label : "unknown") << '\t' << result.score << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
