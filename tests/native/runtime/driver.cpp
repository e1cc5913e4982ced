// Runs one tab-separated command per line on a Recognizer, and prints one line for each. See
// __init__.py. Any exception other than the two documented types ends the process.
#include <cuda_runtime.h>
#include <lcsdk/recognizer.h>
#include <onnxruntime_cxx_api.h>

#include <atomic>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#include "cuda/device_scope.h"

namespace driver {

std::atomic<long> allocation_count{0};

// A fake GPU engine: ONNX Runtime on the CPU, as one kernel of the emulated GPU.
class FakeEngine : public lcsdk::Engine {
 public:
  explicit FakeEngine(float logit_error) : logit_error_(logit_error) {}

  void bind_tensors(const lcsdk::EngineBindings& bindings) override {
    bindings_ = bindings;
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    session_ = Ort::Session(environment_, bindings.graph.data(), bindings.graph.size(), options);
  }

  void enqueue(int batch_size, cudaStream_t stream) override {
    cudaLaunchConfig_t config{};
    config.gridDim = config.blockDim = dim3(1);
    config.stream = stream;
    // An emulated thread's stack is too small for ONNX Runtime.
    emulator::launch(config, [=] { std::thread([=] { run_graph(batch_size); }).join(); });
  }

 private:
  void run_graph(int batch_size) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    const auto wrap_tensor = [&](void* data, std::vector<int64_t> shape) {
      size_t count = 1;
      for (const int64_t size : shape) count *= size_t(size);
      return Ort::Value::CreateTensor(memory, static_cast<float*>(data), count, shape.data(),
                                      shape.size());
    };
    const auto& b = bindings_;
    const Ort::Value input = wrap_tensor(b.input, {batch_size, 3, b.recipe.height, b.recipe.width});
    Ort::Value outputs[] = {wrap_tensor(b.logits, {batch_size, b.class_count}),
                            wrap_tensor(b.features, {batch_size, b.feature_count})};
    const char* names[] = {b.logits_name, b.features_name};
    session_.Run({}, &b.input_name, &input, 1, names, outputs, b.features ? 2 : 1);
    for (int row = 0; row < batch_size; ++row) b.logits[row * b.class_count] += logit_error_;
  }

  float logit_error_;
  lcsdk::EngineBindings bindings_;
  Ort::Env environment_{ORT_LOGGING_LEVEL_FATAL};
  Ort::Session session_{nullptr};
};

using Arguments = std::vector<std::string>;
std::optional<FakeEngine> engine;
std::optional<lcsdk::Recognizer> recognizer;

// Arguments: path, precision, score, threshold, max_batch_size, threads, the engine's logit error.
void load_bundle(const Arguments& arguments, std::ostream& out) {
  lcsdk::RecognizerOptions options;
  options.precision = lcsdk::Precision(std::stoi(arguments[2]));
  if (!arguments[3].empty()) options.score = lcsdk::parse_score(arguments[3]);
  if (!arguments[4].empty()) options.threshold = std::stod(arguments[4]);
  options.max_batch_size = std::stoi(arguments[5]);
  options.threads = std::stoi(arguments[6]);
  recognizer.reset();
  if (arguments[7].empty()) {
    recognizer = lcsdk::Recognizer::load(arguments[1], options);
  } else {
    engine.emplace(std::stof(arguments[7]));
    recognizer = lcsdk::Recognizer::load(arguments[1], *engine, options);
  }
  out << '\t' << int(recognizer->get_precision()) << '\t' << recognizer->get_threshold() << '\t'
      << recognizer->get_fallback_reason();
}

// Arguments: mode, path of the frames, their count, pixel format, width, height, boxes.
void classify_frames(const Arguments& arguments, std::ostream& out) {
  const std::string& mode = arguments[1];
  std::ostringstream content;
  content << std::ifstream(arguments[2], std::ios::binary).rdbuf();
  const std::string pixels = content.str();
  std::shared_ptr<const void> data(pixels.data(), [](const void*) {});
  std::optional<lcsdk::cuda::DeviceScope> scope;
  if (mode == "device") {
    scope.emplace(0);
    void* copy = nullptr;
    cudaMalloc(&copy, pixels.size());
    data.reset(copy, cudaFree);
    cudaMemcpyAsync(copy, pixels.data(), pixels.size(), cudaMemcpyHostToDevice, nullptr);
    cudaStreamSynchronize(nullptr);
  }

  std::vector<int> numbers;
  for (size_t n = 3; n + 1 < arguments.size(); ++n) numbers.push_back(std::stoi(arguments[n]));
  std::vector<lcsdk::Frame> frames;
  for (int n = 0; n < numbers[0]; ++n) {
    const auto* start = static_cast<const uint8_t*>(data.get()) + pixels.size() / numbers[0] * n;
    frames.push_back(
        lcsdk::Frame::packed(start, lcsdk::Pixels(numbers[1]), numbers[2], numbers[3]));
  }
  std::vector<lcsdk::Box> boxes;
  for (size_t n = 4; n < numbers.size(); n += 4) {
    boxes.push_back({numbers[n], numbers[n + 1], numbers[n + 2], numbers[n + 3]});
  }

  std::vector<lcsdk::Result> results(frames.size());
  const auto classify_frame = [&](size_t n) { results[n] = recognizer->classify_frame(frames[n]); };
  const long initial_count = allocation_count;
  if (mode == "single") {
    for (size_t n = 0; n < frames.size(); ++n) classify_frame(n);
  } else if (mode == "threads") {
    std::vector<std::thread> threads;
    for (size_t n = 0; n < frames.size(); ++n) threads.emplace_back(classify_frame, n);
    for (std::thread& thread : threads) thread.join();
  } else if (mode == "regions") {
    results = recognizer->classify_regions(frames[0], boxes);
  } else {
    recognizer->classify_frames(frames.data(), frames.size(), results.data(),
                                mode == "device" ? lcsdk::Memory::device : lcsdk::Memory::host);
  }
  out << '\t' << allocation_count - initial_count;
  for (const lcsdk::Result& r : results) {
    out << '\t' << r.known << '|' << r.label << '|' << r.closest << '|' << r.index << '|' << r.score
        << '|' << r.blank << '|' << r.background << '|' << r.p_value.value_or(-1) << '|' << r.error;
  }
  data.reset();
}

std::string run_command(const Arguments& arguments) try {
  std::ostringstream out;
  out.precision(17);
  (arguments[0] == "load" ? load_bundle : classify_frames)(arguments, out);
  return "ok" + out.str();
} catch (const lcsdk::ModelError& error) {
  return std::string("ModelError\t") + error.what();
} catch (const std::invalid_argument& error) {
  return std::string("invalid_argument\t") + error.what();
}

}  // namespace driver

extern "C" {
void* __real__Znwm(size_t size);
void* __real__Znam(size_t size);
void* __wrap__Znwm(size_t size) { return ++driver::allocation_count, __real__Znwm(size); }
void* __wrap__Znam(size_t size) { return ++driver::allocation_count, __real__Znam(size); }
}

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    driver::Arguments arguments;
    std::istringstream fields(line);
    for (std::string field; std::getline(fields, field, '\t');) arguments.push_back(field);
    std::string reply = driver::run_command(arguments);
    std::replace(reply.begin(), reply.end(), '\n', ' ');
    std::cout << reply << std::endl;
  }
  driver::recognizer.reset();
  driver::engine.reset();
}
