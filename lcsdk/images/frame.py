"""`Frame`: an image in host or device memory, with its pixel format and region."""

from typing import Any, NamedTuple

import numpy as np

from lcsdk import _native
from lcsdk.cuda.detection import is_cuda_array
from lcsdk.cuda.lazy_import import load_cuda_array_class
from lcsdk.errors import InputError

_DEFAULT_PIXEL_FORMATS = {1: "gray", 3: "bgr"}


class Planes(tuple[Any, ...]):
    """The planes of one YUV frame, each a NumPy array or a CudaArray."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self)

    def copy(self) -> "Planes":
        return Planes(plane.copy() for plane in self)


class Frame(NamedTuple):
    array: Any
    """uint8: a NumPy array, a CudaArray or `Planes`."""
    pixels: str
    box: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom of the region to classify; None is the entire frame."""

    @classmethod
    def wrap_array(cls, array: Any, pixels: str | None = None) -> "Frame":
        """Validate a NumPy array, or a sequence of YUV planes on either device, without a copy."""
        if isinstance(array, tuple | list):
            if pixels is None:
                raise InputError("a frame given as planes needs pixels='nv12' or pixels='i420'")
            array = Planes(map(_import_plane, array))
        elif pixels is None:
            channel_count = array.shape[2] if array.ndim == 3 else 1
            if channel_count in (2, 4):
                first, second = ("yuyv", "uyvy") if channel_count == 2 else ("bgra", "rgba")
                raise InputError(
                    f"a frame with {channel_count} channels needs pixels={first!r} or "
                    f"pixels={second!r}"
                )
            pixels = _DEFAULT_PIXEL_FORMATS.get(channel_count, "bgr")
        elif str(pixels).startswith("i420"):
            array = np.ascontiguousarray(array)  # or its chroma rows have no constant stride
        _native.get_frame_size(array, str(pixels))
        return cls(array, pixels)

    @classmethod
    def wrap_cuda_array(cls, array: Any, pixels: str | None) -> "Frame":
        """Validate any library's CUDA array, once its stream has finished writing it."""
        if pixels is None:
            raise InputError(
                "a CUDA array has no default pixel format: give pixels='bgr', 'rgb', 'bgra', "
                "'rgba', 'gray', 'nv12', 'i420', 'yuyv' or 'uyvy'"
            )
        view = load_cuda_array_class().wrap_array(array)
        # PyTorch and torchcodec give (3, height, width).
        if len(view.shape) == 3 and view.shape[0] == 3 and view.shape[2] > 4:
            view = view.transpose(1, 2, 0)
        _native.get_frame_size(view, str(pixels))
        return cls(view, pixels)

    @property
    def size(self) -> tuple[int, int]:
        """The entire frame's width and height."""
        return _native.get_frame_size(self.array, self.pixels)

    @property
    def first_plane(self) -> Any:
        """The luma plane of `Planes`, or else the entire array."""
        return self.array[0] if isinstance(self.array, Planes) else self.array

    def copy(self) -> "Frame":
        return self._replace(array=self.array.copy())

    def to_host(self) -> "Frame":
        if isinstance(self.array, np.ndarray):
            return self
        if isinstance(self.array, Planes):
            return self._replace(array=Planes(map(np.asarray, self.array)))
        return self._replace(array=np.asarray(self.array))


def _import_plane(plane: Any) -> Any:
    if isinstance(plane, np.ndarray):
        return plane
    if is_cuda_array(plane):
        return load_cuda_array_class().wrap_array(plane)
    if not hasattr(plane, "__dlpack__"):
        raise InputError(f"each plane of a frame must be an array; got {type(plane).__name__}")
    try:
        return np.from_dlpack(plane)
    except (BufferError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"cannot read a plane of the frame: {error}") from error
