"""The GPU that tests run on, real or emulated, and arrays on it as other libraries export them."""

import ctypes
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

import lcsdk
from lcsdk.cuda.detection import require_kernels
from lcsdk.cuda.driver import count_gpus
from lcsdk.images.frame import Frame


def _get_skip_reason():
    try:
        count_gpus()
        require_kernels()
    except lcsdk.Error as error:
        return f"needs a GPU (test_emulated.py runs this on an emulated one): {error}"
    return None


SKIP_REASON = _get_skip_reason()
DEVICES = [*lcsdk._native.list_variants(), *([] if SKIP_REASON else ["cuda"])]


def require_gpu():
    """Skip the calling module if there is no GPU."""
    if SKIP_REASON:
        pytest.skip(SKIP_REASON, allow_module_level=True)


@contextmanager
def use_variant(name):
    lcsdk._native.set_variant(name)
    yield
    lcsdk._native.set_variant(lcsdk._native.list_variants()[0])


def upload_array(array, device=0):
    """Upload `array` with the same strides, into an allocation with no padding."""
    from lcsdk.cuda.array import CudaArray

    view = CudaArray(0, array.shape, array.strides, array.dtype, device, None)
    offset, size = view._get_extent()
    span = np.frombuffer(ctypes.string_at(array.ctypes.data - offset, size), np.uint8)
    memory = CudaArray.upload(span, device)
    return replace(view, address=memory.address + offset, owner=memory)


class ArrayInterfaceWrapper:
    """Exposes an array through __cuda_array_interface__ alone."""

    def __init__(self, array, **entries):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | entries


class DlpackWrapper:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def run_decide(logits, threshold, score="exp", features=None, **options):
    """Run lcsdk.decide on the GPU, from and to NumPy."""
    features = None if features is None else ArrayInterfaceWrapper(upload_array(features))
    decision = lcsdk.decide(
        DlpackWrapper(upload_array(logits)), threshold, score, features=features, **options
    )
    return lcsdk.Decision(*map(np.asarray, (decision.index, decision.score, decision.known)))


def create_executor(recipe, input_array, logits, **options):
    """Return an executor with no engine, which decides on whatever `logits` holds."""
    from lcsdk import _cuda

    defaults = {"batch_sizes": [1], "enqueue_engine": lambda _: None, "threads": 3}
    return _cuda.Executor(
        recipe=recipe,
        rule=lcsdk._native.Rule("exp", 0, lcsdk._native.MIN_CONTRAST, None),
        tables=None,
        input_address=input_array.address,
        logits=logits,
        features=None,
        **defaults | options,
    )


def run_preprocess(frame, pixels, box, recipe, out, staged):
    """Run the preprocessing kernel on a GPU frame, or on one that is `staged` from the host."""
    if not staged:
        frame = tuple(map(upload_array, frame)) if isinstance(frame, tuple) else upload_array(frame)
    result, logits = upload_array(out), upload_array(np.zeros((1, 1), np.float32))
    with closing(create_executor(recipe, result, logits, use_graphs=False)) as executor:
        *_, contrast = executor.compute_outputs([Frame(frame, pixels, box)])
    out[:] = result
    return contrast.item()


def call_driver(name, *arguments):
    converted_arguments = [
        ctypes.c_size_t(value) if isinstance(value, int) else value for value in arguments
    ]
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*converted_arguments) == 0, name


@contextmanager
def create_stream():
    """Yield a non-blocking stream, with device 0's context current."""
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    call_driver("cuInit", 0)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call_driver("cuCtxPushCurrent_v2", context)
    call_driver("cuStreamCreate", ctypes.byref(stream), 1)
    try:
        yield stream.value
    finally:
        call_driver("cuStreamSynchronize", stream)
        call_driver("cuStreamDestroy_v2", stream)
        call_driver("cuCtxPopCurrent_v2", ctypes.byref(context))


def enqueue_delayed_fill(array, byte, stream):
    """Enqueue a 50 ms sleep on `stream`, then a fill of `array` with `byte`."""
    call_driver("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, 50_000)
    call_driver("cuMemsetD8Async", array.address, byte, array.nbytes, stream)
