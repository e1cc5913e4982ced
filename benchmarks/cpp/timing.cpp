// Prints the median seconds of each kernel's call, after checking its output.
#include <lcsdk/decide.h>
#include <lcsdk/preprocess.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <vector>

template <class Call>
double measure_median_seconds(int repeat_count, Call call) {
  std::vector<double> times(101);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int n = 0; n < repeat_count; ++n) call();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           repeat_count;
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

int main() {
  using namespace lcsdk;
  for (const int class_count : {2, 1000, 21843}) {
    const std::vector<float> logits(class_count, 1);
    const Matrix row = Matrix::dense(logits.data(), DType::float32, 1, class_count);
    int64_t index;
    double score;
    bool known;
    const auto call = [&] { cpu::decide(row, Rule{}, {&index, &score, &known}); };
    call();
    if (!(std::fabs(score - 1 - std::log(class_count)) < 1e-5)) return 1;
    std::printf("decide, K = %d %g\n", class_count, measure_median_seconds(100, call));
  }
  for (const auto& [width, height] : {std::pair{320, 240}, {1920, 1080}, {3840, 2160}}) {
    const std::vector<uint8_t> pixels(3 * width * height, 128);
    std::vector<float> input(3 * 224 * 224);
    for (const Pixels format : {Pixels::bgr, Pixels::nv12}) {
      const Frame frame = Frame::packed(pixels.data(), format, width, height);
      const Recipe recipe{224, 224, Fit::crop, 0.875};
      const auto call = [&] { cpu::preprocess(frame, Box::around(frame), recipe, input.data()); };
      call();
      if (input.back() != (format == Pixels::bgr ? 128 : 130)) return 1;
      std::printf("preprocess, %d x %d %s %g\n", width, height,
                  format == Pixels::bgr ? "BGR" : "NV12", measure_median_seconds(1, call));
    }
  }
}
