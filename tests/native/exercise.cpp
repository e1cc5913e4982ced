// Runs seeded jobs of irregular sizes through every CPU kernel, in exactly sized buffers, and
// writes each instruction set's outputs to a file named after it.
#include <cmath>
#include <fstream>
#include <random>
#include <stdexcept>
#include <vector>

#include "cpu/encoder.h"
#include "cpu/half.h"
#include "cpu/layers.h"
#include "lcsdk/cpu.h"
#include "lcsdk/decide.h"
#include "lcsdk/preprocess.h"

using namespace lcsdk;

namespace {

// Only the engine's raw output is the same in every standard library.
std::mt19937 engine;
int draw_below(int limit) { return int(engine() % unsigned(limit)); }
int draw_size(int limit) { return 1 + draw_below(1 + draw_below(limit)); }
float draw_uniform() { return float(draw_below(2001) - 1000) / 1000; }

std::vector<float> draw_floats(int count) {
  std::vector<float> values(static_cast<size_t>(count));
  for (float& value : values) value = draw_uniform();
  return values;
}

std::ofstream output_file;
void record_output(double value, double tolerance) {
  const double pair[] = {value, tolerance};
  output_file.write(reinterpret_cast<const char*>(pair), sizeof(pair));
}

void exercise_decide() {
  const int row_count = draw_below(draw_below(4) ? 20 : 70), class_count = draw_size(400),
            width = draw_size(150);
  const DType dtype = DType(1 + draw_below(3));
  std::vector<char> memory(size_t(row_count * class_count * get_element_size(dtype)));
  for (int i = 0; i < row_count * class_count; ++i) {
    const float non_finite_values[] = {NAN, INFINITY, -INFINITY, -INFINITY};
    const float value = draw_below(2000) ? 9 * draw_uniform() : non_finite_values[draw_below(4)];
    if (dtype == DType::float16)
      reinterpret_cast<cpu::Float16*>(memory.data())[i] = cpu::convert_to_float16(value);
    if (dtype == DType::float32) reinterpret_cast<float*>(memory.data())[i] = value;
    if (dtype == DType::float64) reinterpret_cast<double*>(memory.data())[i] = value;
  }
  Matrix logits = Matrix::dense(memory.data(), dtype, row_count, class_count);
  if (draw_below(3) == 0)
    logits = {memory.data(),
              dtype,
              row_count,
              class_count,
              get_element_size(dtype),
              row_count * get_element_size(dtype)};

  const auto features = draw_floats(row_count * width), bias = draw_floats(class_count),
             mean = draw_floats(width);
  const auto distances = draw_floats(class_count * class_count),
             neighbours = draw_floats(3 * width);
  Rule rule{Score(draw_below(9)), 0, draw_below(2) == 0, {}};
  rule.statistics = {
      class_count, width, 3,  bias.data(), distances.data(), mean.data(), neighbours.data(),
      {},          {},    {}, {}};
  std::vector<int64_t> index(static_cast<size_t>(row_count));
  std::vector<double> score(index.size());
  bool known[70];
  cpu::decide(logits, rule, {index.data(), score.data(), known},
              Matrix::dense(features.data(), DType::float32, row_count, width));
  for (size_t r = 0; r < index.size(); ++r) {
    record_output(double(index[r]), 0);
    record_output(score[r], 1e-4 * (1 + std::fabs(score[r])));
  }
}

void exercise_preprocess() {
  const Pixels pixels = Pixels(draw_below(9));
  const int unit = is_yuv(pixels) ? 2 : 1, channel_count = get_channel_count(pixels);
  const int width = unit * draw_size(300), height = unit * draw_size(120);
  const int row_count = is_yuv(pixels) && channel_count == 1 ? height / 2 * 3 : height;
  std::vector<uint8_t> memory(size_t(row_count * width * channel_count));
  for (uint8_t& byte : memory) byte = uint8_t(draw_below(256));
  Frame frame = Frame::packed(memory.data(), pixels, width, height);
  frame.matrix = ColorMatrix(draw_below(2));
  frame.full_range = draw_below(2);
  if (unit == 1 && draw_below(3) == 0) {
    frame.data += (width - 1) * frame.pixel_stride;
    frame.pixel_stride *= -1;
  }
  Box box = Box::around(frame);
  if (draw_below(2)) {
    box = {draw_below(width), draw_below(height), 0, 0};
    box.width = 1 + draw_below(width - box.left);
    box.height = 1 + draw_below(height - box.top);
  }
  Recipe recipe{draw_size(70), draw_size(70),         Fit(draw_below(3)),
                0.875,         Filter(draw_below(4)), Order(draw_below(3))};
  recipe.layout = Layout(draw_below(2));
  recipe.dtype = DType(draw_below(3));
  std::vector<uint8_t> out(static_cast<size_t>(recipe.get_byte_count()));
  record_output(cpu::preprocess(frame, box, recipe, out.data()), 1);
  for (int64_t i = 0; i < recipe.get_byte_count() / get_element_size(recipe.dtype); ++i) {
    const double pixel_value =
        recipe.dtype == DType::uint8 ? out[size_t(i)]
        : recipe.dtype == DType::float16
            ? cpu::convert_from_float16(reinterpret_cast<cpu::Float16*>(out.data())[i])
            : reinterpret_cast<float*>(out.data())[i];
    record_output(pixel_value, 1);
  }
}

void exercise_layers() {
  const int input_count = draw_size(99), output_count = draw_size(99);
  auto input = draw_floats(input_count), output = draw_floats(output_count);
  for (float& value : input) value = std::fmax(value, 0.0f);
  const auto weight = draw_floats(input_count * output_count), scale = draw_floats(output_count),
             bias = draw_floats(output_count);
  std::vector<int8_t> bytes(weight.size());
  for (int8_t& byte : bytes) byte = int8_t(draw_below(255) - 127);
  cpu::DenseLayer layer{input_count, output_count, weight.data(), nullptr, bias.data(), true};
  if (draw_below(2))
    layer = {input_count, output_count, bytes.data(), scale.data(), bias.data(), false};
  float* const activations[] = {input.data(), output.data()};
  cpu::run_dense_layers(&layer, 1, activations);
  for (const float value : output) record_output(value, 1e-3);

  const cpu::LrnParameters lrn{15 + draw_size(99), draw_size(9), 0.5f, 1};
  const int pixels = draw_size(9);
  input = draw_floats(pixels * lrn.channel_count);
  output = draw_floats(pixels * lrn.channel_count);
  cpu::apply_lrn(lrn, input.data(), pixels, output.data());
  for (const float value : output) record_output(value, 1e-5);
}

// The encoder has its own variants, so this compares them, and records the baseline's output.
void exercise_encoder() {
  using cpu::Encoder;
  const int width = 64 * draw_size(2), token_count = draw_size(70), matrix_count = 2 * 6;
  const int output_token_count = draw_size(token_count);
  std::vector<int8_t> weights(size_t(matrix_count * width * width));
  for (int8_t& weight : weights) weight = int8_t(draw_below(255) - 127);
  auto parameters = draw_floats(matrix_count * Encoder::parameter_count * width);
  for (int matrix = 0; matrix < matrix_count; ++matrix) {
    float* row = &parameters[size_t(matrix * Encoder::parameter_count * width)];
    std::fill_n(row + Encoder::scale * width, width, 1e-3f);
    std::fill_n(row + Encoder::column_sum * width, width, 0.0f);
    for (int i = 0; i < width * width; ++i) {
      const int column = i / (16 * width) * 16 + i / 4 % 16;
      row[Encoder::column_sum * width + column] += 1e-3f * weights[matrix * width * width + i];
    }
  }
  const auto mask = draw_floats(token_count * token_count),
             input = draw_floats(token_count * width);
  const Encoder encoder{2,
                        matrix_count / 2,
                        width,
                        token_count,
                        output_token_count,
                        1e-6f,
                        weights.data(),
                        parameters.data(),
                        mask.data()};
  std::vector<float> expected(size_t(output_token_count * width)), actual = expected;
  cpu::run_encoder(encoder, input.data(), expected.data(), 1, "baseline");
  constexpr float tolerance = 0.1f;  // a value may round to the next int8 step
  for (const std::string& variant : cpu::list_encoder_variants()) {
    cpu::run_encoder(encoder, input.data(), actual.data(), 3, variant);
    for (size_t i = 0; i < actual.size(); ++i) {
      if (!(std::fabs(actual[i] - expected[i]) <= tolerance)) throw std::logic_error(variant);
    }
  }
  for (const float value : expected) record_output(value, tolerance);
}

}  // namespace

int main() {
  for (const std::string& variant : cpu::list_variants()) {
    cpu::set_variant(variant);
    engine.seed(0);
    output_file = std::ofstream(variant, std::ios::binary);
    for (int job = 0; job < 600; ++job) {
      exercise_decide();
      exercise_preprocess();
      exercise_layers();
      if (job % 100 == 0) exercise_encoder();
    }
  }
  output_file.close();
}
