#include "cpu/encoder.h"

#include "python/bindings.h"

namespace lcsdk::python {
namespace {

using cpu::Encoder;
using Float32Array = py::array_t<float, py::array::c_style>;

// Keeps the int32 sums of int8 products and the kernel's int indices from overflowing.
constexpr py::ssize_t max_dimension = 1 << 14;

void require_shape(const char* name, const py::array& array, std::vector<py::ssize_t> expected) {
  if (std::vector(array.shape(), array.shape() + array.ndim()) != expected) {
    throw std::invalid_argument(py::str("the encoder's {} must have the shape {}; got {}")
                                    .format(name, expected, describe_array(array)));
  }
}

void run_encoder(const py::array_t<int8_t, py::array::c_style>& weights,
                 const Float32Array& parameters, const Float32Array& mask, float epsilon,
                 const Float32Array& input, Float32Array& output, int threads,
                 const std::string& variant) {
  // `shape` throws for a missing axis.
  const py::ssize_t block_count = weights.shape(0), matrix_count = weights.shape(1),
                    token_count = input.shape(0), width = input.shape(1),
                    output_token_count = output.shape(0);
  if (weights.size() == 0 || matrix_count < Encoder::attention_matrix_count || matrix_count % 2 ||
      width % Encoder::head_width || output_token_count < 1 || output_token_count > token_count ||
      std::max({block_count, matrix_count, token_count, width}) > max_dimension) {
    throw std::invalid_argument("unsupported encoder: the weights are " + describe_array(weights) +
                                ", the input is " + describe_array(input) + " and the output is " +
                                describe_array(output));
  }
  require_shape("weights", weights, {block_count, matrix_count, width * width});
  require_shape("parameters", parameters,
                {block_count, matrix_count, Encoder::parameter_count, width});
  require_shape("mask", mask, {token_count, token_count});
  require_shape("input", input, {token_count, width});
  require_shape("output", output, {output_token_count, width});
  const Encoder encoder{int(block_count), int(matrix_count),       int(width),
                        int(token_count), int(output_token_count), epsilon,
                        weights.data(),   parameters.data(),       mask.data()};
  float* destination = output.mutable_data();
  const py::gil_scoped_release gil_release;
  cpu::run_encoder(encoder, input.data(), destination, threads, variant);
}

}  // namespace

void export_encoder(py::module_& module) {
  module.def("list_encoder_variants", cpu::list_encoder_variants);
  module.def("run_encoder", run_encoder, py::arg("weights").noconvert(),
             py::arg("parameters").noconvert(), py::arg("mask").noconvert(), py::arg("epsilon"),
             py::arg("input").noconvert(), py::arg("output").noconvert(), py::arg("threads"),
             py::arg("variant") = "");
}

}  // namespace lcsdk::python
