"""Reuses large pixel buffers. For 12 megapixels, page faults take nearly as long as decoding.

Huge pages would also avoid the faults, but a virtual machine can be slow to supply them.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

# malloc itself reuses smaller buffers.
_MIN_BYTES, _MAX_BYTES, _MAX_BUFFER_COUNT = 16 << 20, 100 << 20, 4
# Only the arrays refer to the pool, so it is freed with the last of them.
_pools: "weakref.WeakValueDictionary[None, deque[bytearray]]" = weakref.WeakValueDictionary()


def allocate_pixels(*shape: int) -> NDArray[np.uint8]:
    """Return an uninitialized array. Its memory is reused after it and its views are deleted."""
    pool, byte_count = _pools.setdefault(None, deque(maxlen=_MAX_BUFFER_COUNT)), math.prod(shape)
    buffer = bytearray()
    if byte_count >= _MIN_BYTES:
        with suppress(IndexError):
            buffer = pool.pop()
    if len(buffer) < byte_count:
        buffer = bytearray(byte_count)
    array: NDArray[np.uint8] = np.ndarray(shape, np.uint8, buffer)
    weakref.finalize(array, _release_buffer, pool, buffer)
    return array


def _release_buffer(pool: "deque[bytearray]", buffer: bytearray) -> None:
    if _MIN_BYTES <= len(buffer) <= _MAX_BYTES:
        pool.append(buffer)
