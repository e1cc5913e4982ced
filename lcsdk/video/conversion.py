"""Converts decoded frames to upright, square-pixel, 8-bit images, as YUV planes or as BGR."""

import struct

import av
import av.filter
from av.video.reformatter import ColorRange, ColorTrc

from lcsdk.video.reader import Plane

# Values of FFmpeg's AVColorSpace, which PyAV does not name.
BT709, _UNSPECIFIED, _BT470BG, SMPTE170M = 1, 2, 5, 6
# The color matrices that the kernels implement, with their suffix in `pixels`.
_MATRIX_SUFFIXES = {BT709: ":bt709", _UNSPECIFIED: "", _BT470BG: "", SMPTE170M: ""}
# Keyed by whether the chroma planes are subsampled in height and in width.
PLANAR_FORMATS = {
    (True, True): "yuv420p",
    (False, True): "yuv422p",
    (True, False): "yuv440p",
    (False, False): "yuv444p",
}
_KERNEL_FORMATS = [f"yuv{j}{name[3:]}" for name in PLANAR_FORMATS.values() for j in ("", "j")]
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_Filter = tuple[str, str | None]


class FrameConverter:
    """Uses a filter graph, because only a filter can read a frame's own sample aspect ratio.

    The graph passes a frame that needs no conversion through without a copy.
    """

    def __init__(self, output_bgr: bool, sample_aspect_ratio: float | None) -> None:
        """`sample_aspect_ratio` overrides that of the frames."""
        self._output_bgr, self._sample_aspect_ratio = output_bgr, sample_aspect_ratio
        self._graph_key: tuple[object, ...] = ()

    def convert_frame(self, frame: av.VideoFrame) -> tuple[list[Plane], str]:
        """Return views of the converted planes, and their `pixels` format."""
        geometry = frame.width, frame.height, frame.rotation
        key = *geometry, frame.format.name, frame.colorspace, frame.color_range, frame.color_trc
        if key != self._graph_key:
            self._graph, self._graph_key = self._build_graph(frame), key
        self._graph.vpush(frame)
        output = self._graph.vpull()
        if output.format.name == "bgr24":
            return [Plane(memoryview(output.planes[0]), (output.height, output.width, 3))], "bgr"
        full_range = output.color_range == ColorRange.JPEG or output.format.name.startswith("yuvj")
        suffixes = _MATRIX_SUFFIXES[output.colorspace] + (":full" if full_range else "")
        return [Plane(memoryview(p), (p.height, p.width)) for p in output.planes], f"i420{suffixes}"

    def _build_graph(self, frame: av.VideoFrame) -> av.filter.Graph:
        filters: list[_Filter] = []
        if self._sample_aspect_ratio:
            filters.append(("setsar", f"{self._sample_aspect_ratio}:max=65535"))
        filters += _select_orientation_filters(frame)
        # Scale the axis that was horizontal in the coded frame.
        transposed = any(name == "transpose" for name, _ in filters)
        size = "w=iw:h=round(ih/sar)" if transposed else "w=round(iw*sar):h=ih"
        scale = f"{size}:eval=frame"
        if frame.format.components[0].bits > 8:  # for 8 bits, it would disable the fast path
            scale += ":sws_dither=none"
        is_hdr = frame.color_trc in _HDR_TRANSFERS
        if is_hdr:
            scale += ":out_transfer=bt709:out_primaries=bt709"
        is_yuv = not frame.format.is_rgb and len(frame.format.components) >= 3
        is_planar = is_yuv and frame.colorspace in _MATRIX_SUFFIXES and not is_hdr
        formats = _KERNEL_FORMATS if is_planar and not self._output_bgr else ["bgr24"]
        source = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        chain = [("buffer", source), *filters, ("scale", scale), ("format", "|".join(formats))]
        graph = av.filter.Graph()
        graph.threads = 1  # the other cores run inference
        graph.link_nodes(*(graph.add(*node) for node in chain), graph.add("buffersink")).configure()
        return graph


def _select_orientation_filters(frame: av.VideoFrame) -> list[_Filter]:
    """Return the filters for the frame's display matrix, rounded to a multiple of 90 degrees."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    filters: list[_Filter] = []
    if abs(b) > abs(a):
        filters.append(("transpose", "cclock_flip"))
        a, d = c, b
    # vflip only negates the row stride.
    flips = ("hflip", a), ("vflip", d), ("copy", d)
    return filters + [(name, None) for name, sign in flips if sign < 0]
