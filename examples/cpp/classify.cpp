// Decides each 640 x 480 BGR frame on standard input, and prints its index, score and known.
#include <lcsdk/decide.h>
#include <lcsdk/preprocess.h>

#include <cstdio>
#include <vector>

#include "model.h"

int main() {
  std::vector<uint8_t> pixels(640 * 480 * 3);
  const auto frame = lcsdk::Frame::packed(pixels.data(), lcsdk::Pixels::bgr, 640, 480);
  lcsdk::Recipe recipe{input_size, input_size};
  recipe.scale = 1 / 255.0f;
  const lcsdk::Rule rule{lcsdk::Score::exp, /*threshold=*/4.0, /*masking=*/false, {}};

  float input[3 * input_size * input_size], logits[class_count];
  while (std::fread(pixels.data(), pixels.size(), 1, stdin) == 1) {
    lcsdk::cpu::preprocess(frame, lcsdk::Box::around(frame), recipe, input);
    run_model(input, logits);
    int64_t index;
    double score;
    bool known;
    const auto row = lcsdk::Matrix::dense(logits, lcsdk::DType::float32, 1, class_count);
    lcsdk::cpu::decide(row, rule, {&index, &score, &known});
    std::printf("%d %.6f %d\n", int(index), score, known);
  }
}
