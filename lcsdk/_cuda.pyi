from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lcsdk._native import Recipe, Rule
from lcsdk.cuda.array import CudaArray

_Description: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any], int]
_Frame: TypeAlias = tuple[Any, str, tuple[int, int, int, int] | None]

ARCHITECTURES: str
CUDA_VERSION: int

class Executor:
    def __init__(
        self,
        *,
        recipe: Recipe,
        rule: Rule,
        tables: Tables | None,
        input_address: int,
        logits: CudaArray,
        features: CudaArray | None,
        batch_sizes: Sequence[int],
        enqueue_engine: Callable[[int], object],
        stream: int = 0,
        upload_stream: int = 0,
        allocate: Callable[[int, bool], int] | None = None,
        free: Callable[[int], object] | None = None,
        use_graphs: bool = True,
        threads: int = 0,
    ) -> None: ...
    @property
    def capture_error(self) -> str: ...
    def decide(self, frames: Sequence[_Frame], /) -> list[tuple[int, float, bool, bool]]: ...
    def decide_arrays(
        self, images: tuple[Any, ...], pixels: str | None, /
    ) -> list[tuple[int, float, bool, bool]] | None: ...
    def compute_outputs(
        self, frames: Sequence[_Frame], /
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.float32]]: ...
    def close(self) -> None: ...

class Memory:
    is_exported: bool
    def __init__(self, device: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...

class Tables:
    def __init__(
        self,
        class_count: int,
        feature_count: int,
        neighbour_count: int,
        addresses: Sequence[int],
        parts: Sequence[tuple[float, float]],
        /,
    ) -> None: ...

def copy_memory(device: int, to: int, source: int, size: int, /) -> None: ...
def get_device_index(address: int, /) -> int: ...
def synchronize_stream(device: int, stream: int | None, /) -> None: ...
def read_dlpack(capsule: object, /) -> _Description: ...
def read_exchange_api(array: object, table: object, /) -> _Description | None: ...
def make_dlpack(array: CudaArray, /) -> object: ...
def decide(
    logits: CudaArray,
    threshold: float,
    score: str,
    features: CudaArray | None,
    tables: Tables | None,
    device: int,
    out: Sequence[int],
    /,
) -> None: ...
