// Usage: frame_timing lcsdk|dnn|onnxruntime MODEL FRAMES THREADS
// Prints the log-sum-exp of each 1080p BGR frame in the file FRAMES. Then, for each number of
// seconds on standard input, prints the durations of the calls that fit in that time.
#include <lcsdk/recognizer.h>
#include <onnxruntime_cxx_api.h>

#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <opencv2/dnn.hpp>
#include <opencv2/imgproc.hpp>

using Pipeline = std::function<double(const cv::Mat& frame)>;
constexpr int width = 1920, height = 1080, input_size = 224;

// The ImageNet recipe at its cheapest: only the crop is resized, and without antialiasing.
cv::Mat preprocess_with_opencv(const cv::Mat& frame) {
  constexpr int size = height * 7 / 8;
  const cv::Rect crop((width - size) / 2, (height - size) / 2, size, size);
  cv::Mat blob = cv::dnn::blobFromImage(frame(crop), 1 / 255.0, {input_size, input_size},
                                        {123.675, 116.28, 103.53}, /*swapRB=*/true);
  constexpr double deviations[] = {0.229, 0.224, 0.225};
  for (int channel = 0; channel < 3; ++channel) {
    cv::Mat plane(input_size, input_size, CV_32F, blob.ptr(0, channel));
    plane *= 1 / deviations[channel];
  }
  return blob;
}

double compute_log_sum_exp(const float* logits, size_t count) {
  const float max_logit = *std::max_element(logits, logits + count);
  float sum = 0;
  for (size_t n = 0; n < count; ++n) sum += std::exp(logits[n] - max_logit);
  return max_logit + std::log(sum);
}

Pipeline create_lcsdk_pipeline(const std::string& path, int threads) {
  lcsdk::RecognizerOptions options;
  options.threads = threads;
  const auto recognizer =
      std::make_shared<lcsdk::Recognizer>(lcsdk::Recognizer::load(path, options));
  return [=](const cv::Mat& frame) {
    return recognizer
        ->classify_frame(lcsdk::Frame::packed(frame.data, lcsdk::Pixels::bgr, width, height))
        .score;
  };
}

Pipeline create_dnn_pipeline(const std::string& path) {
  return [network = cv::dnn::readNetFromONNX(path)](const cv::Mat& frame) mutable {
    network.setInput(preprocess_with_opencv(frame));
    const cv::Mat logits = network.forward();
    return compute_log_sum_exp(logits.ptr<float>(), logits.total());
  };
}

Pipeline create_onnx_runtime_pipeline(const std::string& path, int threads) {
  static Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads);
  const auto session = std::make_shared<Ort::Session>(environment, path.c_str(), options);
  return [=](const cv::Mat& frame) {
    cv::Mat blob = preprocess_with_opencv(frame);
    const int64_t shape[] = {1, 3, input_size, input_size};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto input = Ort::Value::CreateTensor(memory, blob.ptr<float>(), blob.total(), shape, 4);
    const auto outputs = session->Run({}, &lcsdk::EngineBindings::input_name, &input, 1,
                                      &lcsdk::EngineBindings::logits_name, 1);
    return compute_log_sum_exp(outputs[0].GetTensorData<float>(),
                               outputs[0].GetTensorTypeAndShapeInfo().GetElementCount());
  };
}

int main(int, char** argv) {
  const std::string name = argv[1], path = argv[2];
  const int threads = std::stoi(argv[4]);
  cv::setNumThreads(threads);
  const Pipeline pipeline = name == "lcsdk" ? create_lcsdk_pipeline(path, threads)
                            : name == "dnn" ? create_dnn_pipeline(path)
                                            : create_onnx_runtime_pipeline(path, threads);
  std::vector<cv::Mat> frames;
  std::ifstream file(argv[3], std::ios::binary);
  for (cv::Mat frame(height, width, CV_8UC3); file.read(frame.ptr<char>(), 3 * width * height);) {
    frames.push_back(frame.clone());
    std::cout << pipeline(frame) << ' ';
  }
  std::cout << std::endl;

  size_t call_count = 0;
  for (double remaining; std::cin >> remaining; std::cout << std::endl) {
    for (int n = -2; remaining > 0; ++n) {  // after two warm-up calls, as in lcsdk.timing
      const auto start = std::chrono::steady_clock::now();
      pipeline(frames[call_count++ % frames.size()]);
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      if (n < 0) continue;
      remaining -= elapsed.count();
      std::cout << elapsed.count() << ' ';
    }
  }
}
