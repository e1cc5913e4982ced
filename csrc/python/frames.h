// Converts Python arrays, on either device, to frames.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "lcsdk/preprocess.h"
#include "python/bindings.h"

namespace lcsdk::python {

constexpr int host_device = -1;

// Left, top, right and bottom; none means the entire frame.
using Corners = std::optional<std::array<int, 4>>;

// A uint8 array. A 2-D one is read as having one channel.
struct ArrayView {
  const uint8_t* data;
  int device;  // a CUDA device index, or host_device
  int64_t shape[3] = {0, 0, 1}, strides[3] = {0, 0, 1};

  Plane get_plane() const { return {data, strides[0], strides[1]}; }
};

struct FrameView {
  Frame frame;
  int device;
};

// `image` is a NumPy array, a CudaArray, or a tuple of them with one per plane. `pixels` is a
// format with optional suffixes, such as "nv12:bt709". Throws if they do not match.
FrameView read_frame(py::handle image, std::string_view pixels);

// As above, for an `image` whose planes have already been read.
FrameView read_frame(py::handle image, const ArrayView* planes, size_t plane_count,
                     std::string_view pixels);

Box read_box(const Corners& corners, const Frame& frame);

}  // namespace lcsdk::python
