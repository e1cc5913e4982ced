import gc

import numpy as np

from lcsdk.images import buffer_pool
from lcsdk.images.buffer_pool import allocate_pixels

SHAPE = 2048, 2048, 4


def test_buffer_is_reused_only_after_its_last_view_is_deleted():
    view = allocate_pixels(*SHAPE)[5:][::2]
    view[:] = 7
    other = allocate_pixels(*SHAPE)
    assert not np.shares_memory(view, other)
    del view
    assert allocate_pixels(*SHAPE)[5, 0, 0] == 7


def test_pool_is_freed_with_the_last_array():
    array = allocate_pixels(*SHAPE)
    assert buffer_pool._pools
    del array
    gc.collect()
    assert not buffer_pool._pools
