"""Lazy import of `CudaArray`, so that a start on the CPU loads nothing of CUDA."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lcsdk.cuda.array import CudaArray


@cache
def load_cuda_array_class() -> "type[CudaArray]":
    """Import `CudaArray`, which loads the CUDA runtime."""
    from lcsdk.cuda.array import CudaArray

    return CudaArray
