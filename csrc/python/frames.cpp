#include "python/frames.h"

#include <algorithm>

namespace lcsdk::python {
namespace {

struct Format {
  std::string_view name;
  const char* shape;
};

// In the order of Pixels.
constexpr Format formats[] = {
    {"bgr", "(height, width, 3)"},
    {"rgb", "(height, width, 3)"},
    {"bgra", "(height, width, 4)"},
    {"rgba", "(height, width, 4)"},
    {"gray", "(height, width)"},
    {"nv12",
     "(height * 3 / 2, width) with even height and width, or be the planes (luma, chroma) with "
     "chroma of (height / 2, width / 2, 2) or (height / 2, width)"},
    {"i420",
     "(height * 3 / 2, width) with even height and width, or be the planes (y, u, v) with u and v "
     "of (height / 2, width / 2)"},
    {"yuyv", "(height, width, 2) with an even width"},
    {"uyvy", "(height, width, 2) with an even width"},
};

ArrayView read_array(py::handle object) {
  const auto require_uint8 = [&](const py::dtype& dtype, size_t rank) {
    if (dtype.char_() == 'B' && (rank == 2 || rank == 3)) return;
    throw std::invalid_argument(
        py::str("a frame must be a uint8 array of shape (height, width, channels) or "
                "(height, width); got {} of shape {}")
            .format(dtype, object.attr("shape")));
  };
  if (py::isinstance<py::array>(object)) {
    const auto array = py::reinterpret_borrow<py::array>(object);
    require_uint8(array.dtype(), size_t(array.ndim()));
    ArrayView view{static_cast<const uint8_t*>(array.data()), host_device};
    std::copy_n(array.shape(), array.ndim(), view.shape);
    std::copy_n(array.strides(), array.ndim(), view.strides);
    return view;
  }
  const CudaArrayFields fields(object);
  require_uint8(fields.dtype, fields.shape.size());
  ArrayView view{static_cast<const uint8_t*>(fields.data), fields.device};
  for (size_t axis = 0; axis < fields.shape.size(); ++axis) {
    view.shape[axis] = fields.shape[axis].cast<int64_t>();
    view.strides[axis] = fields.strides[axis].cast<int64_t>();
  }
  return view;
}

// Returns a frame that has only its format set.
Frame parse_pixel_format(std::string_view text) {
  Frame frame;
  const std::string_view name = text.substr(0, text.find(':'));
  std::string_view suffixes = text.substr(name.size());
  const auto format = std::find_if(std::begin(formats), std::end(formats),
                                   [&](const Format& entry) { return entry.name == name; });
  frame.pixels = Pixels(format - std::begin(formats));
  const auto consume_suffix = [&](std::string_view suffix) {
    const bool matches = is_yuv(frame.pixels) && suffixes.substr(0, suffix.size()) == suffix;
    if (matches) suffixes.remove_prefix(suffix.size());
    return matches;
  };
  frame.full_range = consume_suffix(":full");
  if (consume_suffix(":bt709")) frame.matrix = ColorMatrix::bt709;
  frame.full_range = frame.full_range || consume_suffix(":full");
  if (format == std::end(formats) || !suffixes.empty()) {
    throw std::invalid_argument(
        "pixels must be bgr, rgb, bgra, rgba or gray, or else nv12, i420, yuyv or uyvy with the "
        "optional suffixes :bt709 and :full; got '" +
        std::string(text) + "'");
  }
  return frame;
}

// These two return false if the shapes do not match the format.
bool set_chroma_planes(Frame& frame, const ArrayView* planes, size_t plane_count) {
  const ArrayView &u = planes[1], &v = planes[plane_count - 1];
  const int64_t half_width = (frame.width + 1) / 2, half_height = (frame.height + 1) / 2;
  frame.u = u.get_plane();
  frame.v = v.get_plane();
  if (frame.pixels == Pixels::nv12 && plane_count == 2) {
    const bool is_flat = u.shape[2] == 1;
    frame.v.data += u.strides[is_flat ? 1 : 2];
    if (is_flat) frame.u.pixel_stride = frame.v.pixel_stride = 2 * u.strides[1];
    return u.shape[0] == half_height && u.shape[2] <= 2 &&
           u.shape[1] * u.shape[2] == 2 * half_width;
  }
  frame.chroma_shift_x = u.shape[1] != frame.width;
  frame.chroma_shift_y = u.shape[0] != frame.height;
  return frame.pixels == Pixels::i420 && plane_count == 3 && u.shape[2] == 1 &&
         std::equal(u.shape, u.shape + 3, v.shape) &&
         (u.shape[0] == half_height || u.shape[0] == frame.height) &&
         (u.shape[1] == half_width || u.shape[1] == frame.width);
}

bool set_packed_chroma(Frame& frame) {
  if (!is_yuv(frame.pixels)) return true;
  if (frame.width % 2) return false;
  if (get_channel_count(frame.pixels) == 2) return true;
  frame.chroma = frame.data + frame.height * frame.row_stride;
  if (frame.pixels == Pixels::i420) {
    // Each array row holds two chroma rows, which have no constant stride unless it is contiguous.
    if (frame.pixel_stride != 1 || frame.row_stride != frame.width) {
      throw std::invalid_argument(
          "an i420 frame in one array must be contiguous; pass a padded one as planes (y, u, v)");
    }
    const Frame packed = Frame::packed(frame.data, frame.pixels, frame.width, frame.height);
    frame.u = packed.u;
    frame.v = packed.v;
  }
  return true;
}

std::string format_shapes(py::handle image) {
  if (!py::isinstance<py::tuple>(image)) {
    return py::str("shape {}").format(py::getattr(image, "shape", py::none()));
  }
  py::list shapes;
  for (const py::handle plane : image) shapes.append(plane.attr("shape"));
  return py::str("planes of shapes {}").format(shapes);
}

[[noreturn]] void throw_shape_error(py::handle image, const Frame& frame) {
  const Format& format = formats[int(frame.pixels)];
  throw std::invalid_argument("a frame with pixels='" + std::string(format.name) +
                              "' must have the shape " + format.shape + "; got " +
                              format_shapes(image));
}

}  // namespace

FrameView read_frame(py::handle image, std::string_view pixels) {
  ArrayView planes[3];
  if (!py::isinstance<py::tuple>(image)) {
    planes[0] = read_array(image);
    return read_frame(image, planes, 1, pixels);
  }
  const size_t plane_count = py::len(image);
  if (plane_count < 2 || plane_count > 3) throw_shape_error(image, parse_pixel_format(pixels));
  for (size_t i = 0; i < plane_count; ++i) {
    planes[i] = read_array(PyTuple_GET_ITEM(image.ptr(), py::ssize_t(i)));
    if (planes[i].device != planes[0].device) {
      throw std::invalid_argument("a frame's planes must all be on one device");
    }
  }
  return read_frame(image, planes, plane_count, pixels);
}

FrameView read_frame(py::handle image, const ArrayView* planes, size_t plane_count,
                     std::string_view pixels) {
  Frame frame = parse_pixel_format(pixels);
  const bool has_planes = plane_count > 1;
  ArrayView first = planes[0];
  // PyTorch and torchcodec give (3, height, width).
  if (first.device != host_device && first.shape[0] == 3 && first.shape[2] > 4) {
    std::rotate(first.shape, first.shape + 1, first.shape + 3);
    std::rotate(first.strides, first.strides + 1, first.strides + 3);
  }
  if (first.shape[2] != get_channel_count(frame.pixels)) throw_shape_error(image, frame);
  const bool holds_chroma_rows = !has_planes && is_yuv(frame.pixels) && first.shape[2] == 1;
  if (holds_chroma_rows && first.shape[0] % 3) throw_shape_error(image, frame);
  const int64_t width = first.shape[1];
  const int64_t height = holds_chroma_rows ? first.shape[0] / 3 * 2 : first.shape[0];
  if (std::min(width, height) < 1 || std::max(width, height) > max_frame_dimension) {
    throw std::invalid_argument("a frame's width and height must be from 1 to " +
                                std::to_string(max_frame_dimension) + " pixels; got " +
                                format_shapes(image));
  }
  frame.data = first.data;
  frame.width = int(width);
  frame.height = int(height);
  frame.row_stride = first.strides[0];
  frame.pixel_stride = first.strides[1];
  frame.channel_stride = first.strides[2];
  if (!(has_planes ? set_chroma_planes(frame, planes, plane_count) : set_packed_chroma(frame))) {
    throw_shape_error(image, frame);
  }
  return {frame, first.device};
}

Box read_box(const Corners& corners, const Frame& frame) {
  if (!corners) return Box::around(frame);
  // Clamped only so that the differences cannot overflow; the launcher rejects what is outside.
  const auto get_coordinate = [&](size_t i) {
    return std::clamp((*corners)[i], -1, max_frame_dimension + 1);
  };
  return {get_coordinate(0), get_coordinate(1), get_coordinate(2) - get_coordinate(0),
          get_coordinate(3) - get_coordinate(1)};
}

}  // namespace lcsdk::python
