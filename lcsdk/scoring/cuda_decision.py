"""`lcsdk.decide` for arrays on a GPU."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lcsdk import _cuda
from lcsdk.array_types import Float32Array
from lcsdk.cuda.array import CudaArray
from lcsdk.cuda.detection import is_cuda_array
from lcsdk.errors import InputError
from lcsdk.scoring.feature_statistics import Statistics

_INDEX, _SCORE, _KNOWN = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)

# Tables by device index, with the arrays that own their memory.
_device_tables: WeakKeyDictionary[Statistics, dict[int, tuple[_cuda.Tables, list[CudaArray]]]]
_device_tables = WeakKeyDictionary()


def decide_on_cuda(
    logits: Any, threshold: float, score: str, features: Any, statistics: Statistics | None
) -> tuple[CudaArray, CudaArray, CudaArray]:
    logits = CudaArray.wrap_array(logits)
    device, shape = logits.device, logits.shape[:1]
    if features is not None:
        features = CudaArray.wrap_array(features) if is_cuda_array(features) else None
        if features is None or features.device != device:
            raise InputError(f"the logits are on cuda:{device}, so the features must be there too")
    tables = None if statistics is None else _get_device_tables(device, statistics)

    row_count = shape[0] if shape else 0
    # The three arrays are 256-byte aligned, which satisfies every array library.
    array_stride = (8 * row_count + 255) & -256
    memory = _cuda.Memory(device, 2 * array_stride + row_count)
    start = memory.address
    addresses = start, start + array_stride, start + 2 * array_stride
    _cuda.decide(logits, threshold, score, features, tables, device, addresses)
    return (
        CudaArray(addresses[0], shape, (8,), _INDEX, device, memory),
        CudaArray(addresses[1], shape, (8,), _SCORE, device, memory),
        CudaArray(addresses[2], shape, (1,), _KNOWN, device, memory),
    )


def upload_tables(statistics: Statistics, upload: Callable[[Float32Array], int]) -> _cuda.Tables:
    """Upload `statistics`. `upload` returns the address of a device copy that it keeps alive."""
    statistics.native  # noqa: B018  (validates the table shapes)
    neighbours = statistics.neighbours
    arrays = statistics.bias, statistics.inverse_distances, statistics.feature_mean, neighbours
    class_count, feature_count = statistics.weight.shape
    return _cuda.Tables(
        class_count,
        feature_count,
        0 if neighbours is None else len(neighbours),
        [0 if array is None else upload(array) for array in arrays],
        statistics.parts.tolist(),
    )


def _get_device_tables(device: int, statistics: Statistics) -> _cuda.Tables:
    by_device = _device_tables.setdefault(statistics, {})
    if device not in by_device:
        copies: list[CudaArray] = []

        def upload(array: Float32Array) -> int:
            copies.append(CudaArray.upload(array, device))
            return copies[-1].address

        # setdefault: another thread's kernel may already be reading its own upload.
        by_device.setdefault(device, (upload_tables(statistics, upload), copies))
    return by_device[device][0]
