#include "cpu/layers.h"

#include <optional>
#include <tuple>

#include "python/bindings.h"

namespace lcsdk::python {
namespace {

using cpu::DenseLayer;
using Float32Array = py::array_t<float, py::array::c_style>;
using Int8Array = py::array_t<int8_t, py::array::c_style>;
// Weight, scale, bias and whether a ReLU follows.
using Layer = std::tuple<py::array, std::optional<Float32Array>, Float32Array, bool>;

DenseLayer read_layer(const Layer& layer, const Float32Array& input, const Float32Array& output) {
  const auto& [weight, scale, bias, relu] = layer;
  const py::ssize_t input_count = input.size(), output_count = output.size();
  if (!(scale ? Int8Array::check_(weight) : Float32Array::check_(weight)) || weight.ndim() != 2 ||
      weight.shape(0) != input_count || weight.shape(1) != output_count ||
      bias.size() != output_count || (scale && scale->size() != output_count) ||
      std::max(input_count, output_count) > 1 << 30) {
    throw std::invalid_argument("a dense layer's weight, scale or bias does not match its " +
                                std::to_string(input_count) + " inputs and " +
                                std::to_string(output_count) + " outputs; the weight is " +
                                describe_array(weight));
  }
  return {int(input_count), int(output_count),
          weight.data(),    scale ? scale->data() : nullptr,
          bias.data(),      relu};
}

void run_dense_layers(const std::vector<Layer>& stack, std::vector<Float32Array> activations,
                      int threads) {
  if (activations.size() != stack.size() + 1) {
    throw std::invalid_argument("activations must have " + std::to_string(stack.size() + 1) +
                                " arrays; got " + std::to_string(activations.size()));
  }
  std::vector<DenseLayer> layers;
  for (size_t i = 0; i < stack.size(); ++i) {
    layers.push_back(read_layer(stack[i], activations[i], activations[i + 1]));
  }
  std::vector<float*> pointers;
  for (Float32Array& activation : activations) pointers.push_back(activation.mutable_data());
  const py::gil_scoped_release gil_release;
  cpu::run_dense_layers(layers.data(), int(layers.size()), pointers.data(), threads);
}

void apply_lrn(const Float32Array& input, Float32Array& output, int size, float alpha, float bias) {
  if (input.ndim() != 4 || input.size() == 0 || output.size() != input.size()) {
    throw std::invalid_argument(
        "LRN requires a non-empty (N, H, W, C) input and an output of the same size; got " +
        describe_array(input));
  }
  const py::ssize_t channel_count = input.shape(3), pixel_count = input.size() / channel_count;
  const cpu::LrnParameters lrn{int(std::min<py::ssize_t>(channel_count, 1 << 30)), size, alpha,
                               bias};
  float* destination = output.mutable_data();
  const py::gil_scoped_release gil_release;
  cpu::apply_lrn(lrn, input.data(), pixel_count, destination);
}

}  // namespace

void export_layers(py::module_& module) {
  module.def("supports_lrn", [](int channel_count, int size, float alpha, float bias) {
    return cpu::LrnParameters{channel_count, size, alpha, bias}.is_supported();
  });
  module.def("apply_lrn", apply_lrn, py::arg("input").noconvert(), py::arg("output").noconvert(),
             py::arg("size"), py::arg("alpha"), py::arg("bias"));
  module.def("run_dense_stack", run_dense_layers, py::arg("layers").noconvert(),
             py::arg("activations").noconvert(), py::arg("threads"));
}

}  // namespace lcsdk::python
