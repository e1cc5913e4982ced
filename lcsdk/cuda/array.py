"""Zero-copy views of GPU memory, exchanged through DLPack and the CUDA array interface."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lcsdk.cuda.detection import DLPACK_CUDA, require_kernels
from lcsdk.errors import InputError

require_kernels()

from lcsdk import _cuda  # noqa: E402

DEFAULT_STREAM = 1  # CUDA's own handle for the legacy default stream, which both protocols use


@dataclass(slots=True, eq=False)
class CudaArray:
    """An array in GPU memory. No write to it is pending, so any stream may read it.

    Use it through `torch.from_dlpack` or `cupy.asarray`; `numpy.asarray` copies it to the host.
    """

    address: int = field(repr=False)
    shape: tuple[int, ...]
    strides: tuple[int, ...] = field(repr=False)
    dtype: np.dtype[Any]
    device: int
    owner: object = field(repr=False)
    """Keeps the memory alive."""

    @classmethod
    def wrap_array(cls, source: Any) -> "CudaArray":
        """Return a view of `source`, after waiting for the pending work on its stream."""
        if isinstance(source, cls):
            return source
        try:
            table = getattr(type(source), "__dlpack_c_exchange_api__", None)
            if table is not None and (description := _cuda.read_exchange_api(source, table)):
                return cls(*description, source)
            if getattr(source, "requires_grad", False):
                source = source.detach()
            # DLPack comes first, since PyTorch's array interface does not name its stream.
            if hasattr(source, "__dlpack__"):
                return cls._import_dlpack(source)
        except (BufferError, RuntimeError) as error:
            # PyTorch raises BufferError on any GPU but its current one.
            if not hasattr(source, "__cuda_array_interface__"):
                raise InputError(f"cannot read the CUDA array: {error}") from error
        return cls._import_array_interface(source)

    @classmethod
    def _import_dlpack(cls, source: Any) -> "CudaArray":
        stream: int | None = DEFAULT_STREAM
        try:
            capsule = source.__dlpack__(stream=stream)
        except (NotImplementedError, TypeError):
            # PyAV cannot order its decoder's work on a stream, so wait for the entire device.
            stream, capsule = None, source.__dlpack__()
        array = cls(*_cuda.read_dlpack(capsule), capsule)
        _cuda.synchronize_stream(array.device, stream)
        return array

    @classmethod
    def _import_array_interface(cls, source: Any) -> "CudaArray":
        interface = source.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise InputError("a CUDA array with a mask cannot be read: fill it first")
        address, shape = int(interface["data"][0]), tuple(map(int, interface["shape"]))
        dtype, device = np.dtype(interface["typestr"]), _cuda.get_device_index(address)
        if "stream" not in interface:
            _cuda.synchronize_stream(device, None)  # any stream may still be writing it
        elif interface["stream"] is not None:
            _cuda.synchronize_stream(device, interface["stream"])
        strides = interface.get("strides") or compute_dense_strides(shape, dtype)
        return cls(address, shape, tuple(strides), dtype, device, source)

    @classmethod
    def upload(cls, values: NDArray[Any], device: int) -> "CudaArray":
        dense = np.ascontiguousarray(values)
        memory = _cuda.Memory(device, dense.nbytes)
        _cuda.copy_memory(device, memory.address, dense.ctypes.data, dense.nbytes)
        strides = compute_dense_strides(dense.shape, dense.dtype)
        return cls(memory.address, dense.shape, strides, dense.dtype, device, memory)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def copy(self) -> "CudaArray":
        offset, size = self._get_extent()
        memory = _cuda.Memory(self.device, size)
        _cuda.copy_memory(self.device, memory.address, self.address - offset, size)
        return replace(self, address=memory.address + offset, owner=memory)

    def transpose(self, *axes: int) -> "CudaArray":
        shape, strides = (
            tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=strides)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("copy=False is not possible: a CUDA array must be copied to the host")
        offset, size = self._get_extent()
        host = np.empty(size, np.uint8)
        _cuda.copy_memory(self.device, host.ctypes.data, self.address - offset, size)
        strides = self.strides if size else None
        return np.asarray(np.ndarray(self.shape, self.dtype, host, offset, strides), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._mark_exported()
        dense = self.strides == compute_dense_strides(self.shape, self.dtype)
        return {
            "version": 3,
            "data": (self.address if self.nbytes else 0, False),
            "shape": self.shape,
            "strides": None if dense else self.strides,
            "typestr": self.dtype.str,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on cuda:{self.device}; numpy.asarray copies it")
        exported = self.copy() if copy else self
        exported._mark_exported()
        return _cuda.make_dlpack(exported)

    def _mark_exported(self) -> None:
        """The consumer's streams may read the memory after its last reference is gone."""
        if isinstance(self.owner, _cuda.Memory):
            self.owner.is_exported = True

    def _get_extent(self) -> tuple[int, int]:
        """Return the offset of `address` from the lowest byte, and the total span in bytes."""
        if not self.nbytes:
            return 0, 0
        spans = [
            (length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        return -sum(min(span, 0) for span in spans), sum(map(abs, spans)) + self.dtype.itemsize


def compute_dense_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
