"""Detects CUDA arrays and the compiled kernels. Importing it loads nothing of CUDA."""

from importlib import import_module
from typing import Any

from lcsdk.errors import DeviceError

DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


def is_cuda_array(value: Any) -> bool:
    if getattr(value, "is_cuda", None) is True:  # PyTorch's __dlpack_device__ takes microseconds
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def require_kernels() -> None:
    try:
        import_module("lcsdk._cuda")
    except ModuleNotFoundError:
        raise DeviceError(
            "this lcsdk was built without its CUDA kernels. Install the CUDA toolkit, 12 or newer, "
            'and run `LCSDK_CUDA=ON pip install ".[gpu]"` in its source directory'
        ) from None
    except ImportError as error:
        raise DeviceError(f"lcsdk's CUDA kernels do not load; build it again: {error}") from error
