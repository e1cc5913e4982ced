// Reads what lcsdk/backends/cpu/program_serialization.py writes.
#include "runtime/program.h"

#include <climits>

#include "cpu/encoder.h"

namespace lcsdk::runtime {
namespace {

constexpr int program_version = 1;
constexpr size_t max_layer_count = 64;
constexpr int max_tensor_size = 1 << 24;  // elements per frame

template <class T>
const T* read_weights(Archive& archive, const std::string& name, int64_t count, Program& program) {
  const auto array = std::make_shared<std::vector<T>>(archive.read_array<T>(name, count));
  program.arrays.push_back(array);
  return array->data();
}

NativeLayer read_lrn(const ManifestValue& entry) {
  const auto shape = entry["shape"].get_elements(3, 3);
  const int height = shape[0].get_integer(1, max_tensor_size);
  const int width = shape[1].get_integer(1, max_tensor_size / height);
  const cpu::LrnParameters lrn{shape[2].get_integer(1, max_tensor_size / height / width),
                               entry["size"].get_integer(1, cpu::LrnParameters::max_size),
                               float(entry["alpha"].get_number()),
                               float(entry["bias"].get_number())};
  if (!lrn.is_supported()) entry.throw_mismatch("parameters that the LRN kernel supports");
  const std::vector<int64_t> dimensions{height, width, lrn.channel_count};
  return {dimensions, dimensions, [=](const float* input, float* output, int) {
            cpu::apply_lrn(lrn, input, height * width, output);
          }};
}

NativeLayer read_encoder(Archive& archive, const ManifestValue& entry, const std::string& prefix,
                         Program& program) {
  using cpu::Encoder;
  constexpr int max_dimension = 1 << 12;
  Encoder encoder{};
  encoder.block_count = entry["blocks"].get_integer(1, max_dimension);
  encoder.matrices_per_block =
      entry["matrices"].get_integer(Encoder::attention_matrix_count, max_dimension);
  if (encoder.matrices_per_block % 2) entry["matrices"].throw_mismatch("an even number");
  encoder.width = entry["width"].get_integer(1, max_dimension);
  if (encoder.width % Encoder::head_width) entry["width"].throw_mismatch("a multiple of 64");
  encoder.token_count = entry["tokens"].get_integer(1, max_dimension);
  encoder.output_token_count = entry["output_tokens"].get_integer(1, encoder.token_count);
  encoder.epsilon = float(entry["epsilon"].get_number());
  const int64_t row_count =
      int64_t(encoder.block_count) * encoder.matrices_per_block * encoder.width;
  encoder.weights =
      read_weights<int8_t>(archive, prefix + "weights", row_count * encoder.width, program);
  encoder.parameters = read_weights<float>(archive, prefix + "parameters",
                                           row_count * Encoder::parameter_count, program);
  encoder.mask = read_weights<float>(archive, prefix + "mask",
                                     encoder.token_count * encoder.token_count, program);
  return {{encoder.token_count, encoder.width},
          {encoder.output_token_count, encoder.width},
          [=](const float* input, float* output, int threads) {
            cpu::run_encoder(encoder, input, output, threads);
          }};
}

void read_stack(Archive& archive, const ManifestValue& entries, const Model& model,
                Program& program) {
  const auto layers = entries.get_elements(0, max_layer_count);
  for (size_t index = 0; index < layers.size(); ++index) {
    const ManifestValue &entry = layers[index], inputs = entry["inputs"];
    cpu::DenseLayer layer;
    layer.input_count = inputs.get_integer(1, max_tensor_size);
    layer.output_count = entry["outputs"].get_integer(1, max_tensor_size);
    layer.relu = entry["relu"].get_bool();
    if (index)
      inputs.get_integer(program.stack.back().output_count, program.stack.back().output_count);
    if (index + 1 == layers.size()) {
      inputs.get_integer(model.feature_count, model.feature_count);
      entry["outputs"].get_integer(model.class_count, model.class_count);
    }
    const std::string prefix = "program/stack" + std::to_string(index) + "/";
    layer.weight = read_weights<int8_t>(archive, prefix + "weight",
                                        int64_t(layer.input_count) * layer.output_count, program);
    layer.scale = read_weights<float>(archive, prefix + "scale", layer.output_count, program);
    layer.bias = read_weights<float>(archive, prefix + "bias", layer.output_count, program);
    program.stack.push_back(layer);
  }
}

// The preprocessing kernel quantizes as it normalizes.
void fold_input_quantization(const ManifestValue& entry, Recipe& recipe) {
  const auto parameters = entry.get_elements(2, 2);
  const double scale = parameters[0].get_number(), zero_point = parameters[1].get_integer(0, 255);
  if (!(scale > 0)) parameters[0].throw_mismatch("a number above 0");
  for (int channel = 0; channel < 3; ++channel) {
    const double deviation = recipe.deviation[channel] * scale;
    recipe.mean[channel] = float(recipe.mean[channel] - zero_point * deviation);
    recipe.deviation[channel] = float(deviation);
  }
  recipe.layout = Layout::nhwc;
  recipe.dtype = DType::uint8;
}

}  // namespace

bool has_int8_program(const Archive& archive) {
  const ManifestValue& manifest = archive.get_manifest();
  return manifest.has_key("program") &&
         manifest["program"]["version"].get_integer(1, INT_MAX) == program_version;
}

Program read_int8_program(Archive& archive, const Model& model) {
  const ManifestValue entry = archive.get_manifest()["program"];
  Program program;
  program.recipe = model.recipe;
  if (entry.has_key("input_quantization")) {
    fold_input_quantization(entry["input_quantization"], program.recipe);
  }
  for (const ManifestValue& layer : entry["layers"].get_elements(0, max_layer_count)) {
    enum class LayerType { lrn, encoder };
    const std::string prefix = "program/layer" + std::to_string(program.layers.size()) + "/";
    program.layers.push_back(layer["type"].get_choice<LayerType>({"lrn", "encoder"}) ==
                                     LayerType::lrn
                                 ? read_lrn(layer)
                                 : read_encoder(archive, layer, prefix, program));
  }
  read_stack(archive, entry["stack"], model, program);
  if (archive.has_member("program/head")) program.head = archive.read_member("program/head");
  for (size_t index = 0; index <= program.layers.size(); ++index) {
    program.segments.push_back(archive.read_member("program/segment" + std::to_string(index)));
  }
  return program;
}

Program read_float_program(Archive& archive, const Model& model) {
  Program program;
  program.recipe = model.recipe;
  program.segments.push_back(archive.read_member("graph.onnx"));
  return program;
}

}  // namespace lcsdk::runtime
