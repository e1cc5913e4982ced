"""Counts GPUs through libcuda with ctypes alone, so that startup on the CPU stays fast."""

import ctypes
from pathlib import Path

from lcsdk.errors import DeviceError
from lcsdk.jetson import is_jetson

_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100

FORK_ERROR_HINT = (
    "CUDA does not survive a fork. Start worker processes with "
    "multiprocessing.get_context('spawn'), and create the recognizer inside them"
)


class NoGpuError(DeviceError):
    """The machine has no GPU, as opposed to a GPU that fails."""


def count_gpus() -> int:
    """Return the number of GPUs, at least 1, or raise a `DeviceError` that gives the cause."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        has_gpu = Path("/dev/nvidiactl").exists() or is_jetson()
        raise (DeviceError if has_gpu else NoGpuError)(
            "NVIDIA's driver (libcuda.so.1) is not installed. Install it, or start a container "
            "with --gpus all (--runtime nvidia on a Jetson)"
        ) from None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _STUB_LIBRARY:
        raise NoGpuError("libcuda.so.1 is the toolkit's stub: install NVIDIA's driver")
    if status == _NO_DEVICE or not (status or count.value):
        raise NoGpuError("NVIDIA's driver finds no GPU: check CUDA_VISIBLE_DEVICES")
    if status == _NOT_INITIALIZED:
        raise DeviceError(f"NVIDIA's driver does not start in this process. {FORK_ERROR_HINT}")
    if status:
        raise DeviceError(
            f"NVIDIA's driver does not start (CUDA error {status}). Check that this user may use "
            "the GPU (the group video on a Jetson), and reboot if the driver was just updated"
        )
    return count.value
