"""The pycuda wrapper for a GPU's primary context and its allocations."""

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk.concurrency.fork_handlers import leak_reference
from lcsdk.cuda.driver import FORK_ERROR_HINT
from lcsdk.errors import DeviceError

try:
    import pycuda.driver as pycuda
    from pycuda import VERSION_TEXT
except ImportError as error:
    raise DeviceError(
        f"pycuda cannot be imported ({error}). Run `pip install pycuda`, with nvcc on the path"
    ) from error

# The default stream neither waits for such a stream nor disturbs its capture.
_NON_BLOCKING = 1


class Gpu:
    """`with gpu:` pushes its context in this thread. Create, use and free its objects there."""

    def __init__(self, index: int) -> None:
        pycuda.init()
        device = pycuda.Device(index)
        self.index = index
        self.name: str = device.name()
        self.capability: tuple[int, int] = device.compute_capability()
        self.memory_gigabytes: int = round(device.total_memory() / 2**30)
        self._process_id = os.getpid()
        # The primary context is the one that PyTorch and TensorRT use. pycuda's destructor would
        # detach it as if it were its own.
        self._context = device.retain_primary_context()
        leak_reference(self._context)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process_id

    def require_same_process(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"this process was forked from one that used the GPU. {FORK_ERROR_HINT}"
            )

    def __enter__(self) -> None:
        self.require_same_process()
        try:
            self._context.push()
        except pycuda.Error as error:
            raise self._translate_error(error) from error

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._context.pop()
        except pycuda.Error as pop_error:
            raise self._translate_error(error or pop_error) from pop_error
        if isinstance(error, pycuda.Error):
            raise self._translate_error(error) from error

    def create_stream(self) -> Any:
        return pycuda.Stream(_NON_BLOCKING)

    def _translate_error(self, error: BaseException) -> DeviceError:
        return DeviceError(f"CUDA failed on cuda:{self.index}: {error}")


class Allocations:
    """Memory on one GPU, owned by address. Thread-safe."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._owners: dict[int, Any] = {}

    def allocate(self, byte_count: int, pinned: bool = False) -> int:
        """Return an address that is aligned to 256 bytes, as TensorRT requires."""
        with self._gpu:
            if pinned:
                flags = pycuda.host_alloc_flags.DEVICEMAP
                owner = pycuda.pagelocked_empty(byte_count, np.uint8, mem_flags=flags)
                address = int(owner.ctypes.data)
            else:
                owner = pycuda.mem_alloc(max(byte_count, 1))
                address = int(owner)
            self._owners[address] = owner
        return address

    def upload_array(self, values: NDArray[Any], stream: Any) -> int:
        """Return the address of a dense copy of `values` on the GPU."""
        dense = np.ascontiguousarray(values)  # pycuda would ignore any other order
        address = self.allocate(dense.nbytes)
        with self._gpu:
            pycuda.memcpy_htod_async(address, dense, stream)
            stream.synchronize()
        return address

    def free(self, address: int) -> None:
        with self._gpu:
            del self._owners[address]

    def free_all(self) -> None:
        with self._gpu:
            self._owners.clear()


@cache
def open_gpu(index: int) -> Gpu:
    try:
        return Gpu(index)
    except pycuda.Error as error:
        raise DeviceError(f"cannot open cuda:{index}: {error}") from error


def describe_gpus(count: int) -> str:
    """Describe the first `count` GPUs, without creating a context on any."""
    try:
        pycuda.init()
        devices = [pycuda.Device(index) for index in range(count)]
        names = ["{} (sm_{}{})".format(d.name(), *d.compute_capability()) for d in devices]
        major, minor = divmod(pycuda.get_driver_version() // 10, 100)
    except pycuda.Error as error:
        raise DeviceError(f"pycuda cannot query the devices: {error}") from error
    return f"{', '.join(names)}; a driver for CUDA {major}.{minor}; pycuda {VERSION_TEXT}"
