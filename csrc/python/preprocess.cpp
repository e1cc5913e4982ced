#include "lcsdk/preprocess.h"

#include <pybind11/native_enum.h>

#include <algorithm>
#include <array>
#include <optional>

#include "python/bindings.h"
#include "python/frames.h"

namespace lcsdk::python {
namespace {

using Triple = std::array<float, 3>;

Recipe create_recipe(int width, int height, Fit fit, double crop_fraction, Filter filter,
                     Order order, float scale, Triple mean, Triple deviation, Layout layout,
                     DType dtype) {
  Recipe recipe{width, height, fit, crop_fraction, filter, order, scale, {}, {}, layout, dtype};
  std::copy(mean.begin(), mean.end(), recipe.mean);
  std::copy(deviation.begin(), deviation.end(), recipe.deviation);
  return recipe;
}

float preprocess(const py::handle& image, std::string_view pixels, const Corners& corners,
                 const Recipe& recipe, py::array& out, int threads) {
  const FrameView view = read_frame(image, pixels);
  if (view.device != host_device) {
    throw std::invalid_argument("the frame must be in host memory; got a frame on cuda:" +
                                std::to_string(view.device));
  }
  DType dtype;
  if (!read_dtype(out.dtype(), dtype) || dtype != recipe.dtype ||
      out.nbytes() != recipe.get_byte_count() || !(out.flags() & py::array::c_style)) {
    throw std::invalid_argument("out must be contiguous, with the recipe's dtype and " +
                                std::to_string(recipe.get_byte_count()) + " bytes; got " +
                                describe_array(out));
  }
  void* destination = out.mutable_data();
  const py::gil_scoped_release gil_release;
  return cpu::preprocess(view.frame, read_box(corners, view.frame), recipe, destination, threads);
}

}  // namespace

void export_preprocess(py::module_& module) {
  py::native_enum<DType>(module, "DType", "enum.Enum")
      .value("uint8", DType::uint8)
      .value("float16", DType::float16)
      .value("float32", DType::float32)
      .value("float64", DType::float64)
      .finalize();
  py::native_enum<Fit>(module, "Fit", "enum.Enum")
      .value("crop", Fit::crop)
      .value("stretch", Fit::stretch)
      .value("pad", Fit::pad)
      .finalize();
  py::native_enum<Filter>(module, "Filter", "enum.Enum")
      .value("antialias", Filter::antialias)
      .value("linear", Filter::linear)
      .value("nearest", Filter::nearest)
      .value("bicubic", Filter::bicubic)
      .finalize();
  py::native_enum<Order>(module, "Order", "enum.Enum")
      .value("rgb", Order::rgb)
      .value("bgr", Order::bgr)
      .value("gray", Order::gray)
      .finalize();
  py::native_enum<Layout>(module, "Layout", "enum.Enum")
      .value("nchw", Layout::nchw)
      .value("nhwc", Layout::nhwc)
      .finalize();
  py::class_<Recipe>(module, "Recipe")
      .def(py::init(&create_recipe), py::arg("width"), py::arg("height"), py::arg("fit"),
           py::arg("crop_fraction"), py::arg("filter"), py::arg("order"), py::arg("scale"),
           py::arg("mean"), py::arg("deviation"), py::arg("layout"), py::arg("dtype"));
  module.attr("MAX_FRAME_DIMENSION") = max_frame_dimension;
  module.attr("MAX_INPUT_DIMENSION") = max_input_dimension;
  module.attr("MIN_CONTRAST") = default_min_contrast;
  module.def("get_frame_size", [](const py::handle& image, std::string_view pixels) {
    const Frame frame = read_frame(image, pixels).frame;
    return std::pair(frame.width, frame.height);
  });
  module.def("preprocess", preprocess);
}

}  // namespace lcsdk::python
