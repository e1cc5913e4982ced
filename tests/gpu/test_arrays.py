"""CUDA arrays in and out, and graph capture. These need a GPU, but neither pycuda nor TensorRT."""

import gc
import weakref
from contextlib import closing

import numpy as np
import pytest

import lcsdk
from lcsdk import Preprocess
from lcsdk.images.frame import Frame
from tests.gpu import device, emulator
from tests.gpu.device import ArrayInterfaceWrapper, DlpackWrapper, upload_array
from tests.support import reference, requirements

device.require_gpu()

from lcsdk import _cuda  # noqa: E402
from lcsdk.cuda.array import CudaArray  # noqa: E402

LOGITS = np.random.default_rng(0).normal(size=(6, 200)).astype(np.float32)


@pytest.mark.parametrize("protocol", [DlpackWrapper, ArrayInterfaceWrapper])
def test_views_are_wrapped_without_copy(protocol):
    for view in LOGITS, LOGITS[::-2, 3:], LOGITS.T, LOGITS[:0]:
        array = upload_array(view)
        wrapped = CudaArray.wrap_array(protocol(array))
        assert (wrapped.address, wrapped.shape, wrapped.dtype) == (
            array.address,
            view.shape,
            view.dtype,
        )
        assert np.array_equal(wrapped, view)
        assert np.array_equal(wrapped.copy(), view)


def test_decisions_stay_on_the_gpu():
    decision = lcsdk.decide(ArrayInterfaceWrapper(upload_array(LOGITS)), 5.8)
    expected = lcsdk.decide(LOGITS, 5.8)
    assert 0 < expected.known.sum() < len(LOGITS)
    for name in "index", "score", "known":
        actual = getattr(decision, name)
        assert actual.__dlpack_device__() == (2, 0)
        for protocol in DlpackWrapper, ArrayInterfaceWrapper:
            values = np.asarray(CudaArray.wrap_array(protocol(actual)))
            assert values.dtype == getattr(expected, name).dtype
            np.testing.assert_allclose(values, getattr(expected, name), 1e-6)


def test_dlpack_capsule_owns_memory_until_deleted():
    array = CudaArray.upload(LOGITS, 0)
    memory, capsule = weakref.ref(array.owner), array.__dlpack__()
    del array
    gc.collect()
    assert memory() is not None
    del capsule
    assert memory() is None


def test_capsule_layout_matches_numpy():
    for view in LOGITS[::2, 1:], np.zeros((2, 3, 4), np.uint8), np.ones(3, np.float16):
        actual = _cuda.read_dlpack(view.__dlpack__())
        assert actual[:4] == (view.ctypes.data, view.shape, view.strides, view.dtype)


@pytest.mark.parametrize("has_stream", [True, False])
def test_array_interface_synchronizes_producer_stream(has_stream):
    array = upload_array(LOGITS)
    with device.create_stream() as stream:
        device.enqueue_delayed_fill(array, 0, stream)
        source = ArrayInterfaceWrapper(array, stream=stream)
        if not has_stream:
            del source.__cuda_array_interface__["stream"]
        np.testing.assert_allclose(lcsdk.cognizance(source), np.log(200), 1e-6)


def test_dlpack_import_passes_stream_to_producer():
    array, requested_streams = upload_array(LOGITS), []
    source = DlpackWrapper(array)

    def export(stream):
        requested_streams.append(stream)
        device.enqueue_delayed_fill(array, 0, stream)
        return array.__dlpack__()

    source.__dlpack__ = export
    with device.create_stream() as other_stream:
        wrapped, host = CudaArray.wrap_array(source), np.ones_like(LOGITS)
        arguments = host.ctypes.data, wrapped.address, host.nbytes, other_stream
        device.call_driver("cuMemcpyDtoHAsync_v2", *arguments)
    assert requested_streams == [1]
    assert not host.any()


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ({"typestr": "<i4"}, {}, "float32.*int32"),
        ({"shape": (200,)}, {}, r"add \[None\]"),
        ({"shape": ()}, {}, "a row for each image"),
        ({"shape": (2, 50), "strides": (402, 4)}, {}, "aligned"),
        ({"data": (LOGITS.ctypes.data, False)}, {}, "no GPU can reach"),
        ({"mask": object()}, {}, "mask"),
        ({}, {"threshold": None}, "must be a number"),
        ({}, {"score": "blend"}, "features"),
        ({}, {"features": LOGITS}, "features must be there too"),
    ],
)
def test_invalid_array_error_names_the_cause(entries, options, message):
    with pytest.raises(lcsdk.Error, match=message):
        lcsdk.decide(
            ArrayInterfaceWrapper(upload_array(LOGITS), **entries), **{"threshold": 0, **options}
        )


def test_host_logits_reject_cuda_features():
    with pytest.raises(lcsdk.Error, match="features must be there too"):
        lcsdk.decide(LOGITS, 0, features=upload_array(LOGITS))


def test_each_graph_serves_frames_of_any_size_and_location():
    """The preprocessed pixels are used as the engine's logits."""
    recipe, logits = Preprocess((4, 5), scale=1 / 16), upload_array(np.zeros((4, 60), np.float32))
    random, native = np.random.default_rng(1), recipe.to_native("nhwc", "float32")
    images = [random.integers(0, 256, (4 + 9 * n, 400 // n, 3), np.uint8) for n in range(1, 12)]
    images[5][:] = 200
    frames = [
        Frame(upload_array(image) if n % 3 else image, "rgb") for n, image in enumerate(images)
    ]
    pixel_values = np.array([reference.resize_image(image, recipe).ravel() for image in images])
    with closing(device.create_executor(native, logits, logits, batch_sizes=[1, 4])) as executor:
        assert not executor.capture_error
        for count in 1, 3, 11, 4, 9:
            _, scores, known, blank = zip(*executor.decide(frames[:count]), strict=True)
            expected = reference.compute_score("exp", pixel_values[:count] / 16)
            np.testing.assert_allclose(scores, expected, atol=1 / 16)
            expected_blank = pixel_values[:count].reshape(-1, 20, 3).var(axis=1).mean(axis=1) < 4
            assert list(blank) == [not flag for flag in known] == expected_blank.tolist()


def test_exception_in_engine_callback_reaches_caller():
    logits = upload_array(np.zeros((1, 3), np.float32))
    native = Preprocess(1).to_native("nhwc", "float32")
    with pytest.raises(ZeroDivisionError):
        device.create_executor(native, logits, logits, enqueue_engine=lambda _: 1 / 0)


def test_producer_that_rejects_stream_argument_is_synchronized():
    """As PyAV's CUDA planes do."""
    array = upload_array(LOGITS)
    source = DlpackWrapper(array)

    def export(*, stream=None):
        if stream is not None:
            raise NotImplementedError("CUDA stream synchronization is not supported")
        return array.__dlpack__()

    source.__dlpack__ = export
    with device.create_stream() as stream:
        device.enqueue_delayed_fill(array, 0, stream)
        np.testing.assert_allclose(lcsdk.cognizance(source), np.log(200), 1e-6)


def test_exported_result_is_not_reused_while_another_stream_reads_it():
    logits, other_logits = upload_array(LOGITS), upload_array(LOGITS + 1)
    copy, scratch = upload_array(np.zeros(len(LOGITS))), upload_array(np.zeros(1))
    scores = lcsdk.cognizance(logits)
    with device.create_stream() as stream:
        device.enqueue_delayed_fill(scratch, 0, stream)
        address = scores.__cuda_array_interface__["data"][0]
        device.call_driver("cuMemcpyDtoDAsync_v2", copy.address, address, copy.nbytes, stream)
        del scores
        lcsdk.cognizance(other_logits)
    np.testing.assert_allclose(copy, lcsdk.cognizance(LOGITS), 1e-6)


@pytest.mark.skipif(emulator.ACTIVE, reason="needs a real GPU")
def test_decide_synchronizes_pytorch_side_stream():
    torch = requirements.require_module("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.randn(4096, 4096, device="cuda", requires_grad=True)
        logits = (weight @ weight @ weight)[:, :1000] / 4096
        decision = lcsdk.decide(logits, 7.4)
        score = torch.from_dlpack(decision.score)
        assert score.is_cuda
        assert torch.allclose(score, torch.logsumexp(logits.double(), 1), atol=1e-4)
        assert torch.equal(torch.as_tensor(decision.index, device="cuda"), logits.argmax(1))
        assert torch.equal(torch.from_dlpack(decision.known), score >= 7.4)
    with pytest.raises(lcsdk.Error, match="bfloat16"):
        lcsdk.decide(logits.bfloat16(), 0)


def create_pixel_executor(recipe, batch_size):
    """Return the logits' memory, and an executor that writes the preprocessed pixels there."""
    logits = upload_array(np.zeros((batch_size, 3 * np.prod(recipe.input_size)), np.float32))
    native = recipe.to_native("nhwc", "float32")
    return logits, device.create_executor(native, logits, logits, batch_sizes=[1, batch_size])


@pytest.mark.parametrize("filter_name", ["antialias", "bicubic"])
def test_blocks_of_several_rows_equal_blocks_of_one(filter_name):
    random = np.random.default_rng(2)
    sizes = (90, 20), (40, 30), (200, 11)
    frames = [Frame(random.integers(0, 256, (*size, 3), np.uint8), "bgr") for size in sizes]
    _memory, executor = create_pixel_executor(
        Preprocess((67, 12), fit="pad", filter=filter_name), 63
    )
    with closing(executor):
        batch_logits, _, batch_contrast = executor.compute_outputs(frames * 21)
        for index, frame in enumerate(frames):
            logits, _, contrast = executor.compute_outputs([frame])
            assert (batch_logits[index::3] == logits).all()
            assert (batch_contrast[index::3] == contrast).all()
    assert batch_contrast.any()


def test_decide_arrays_equals_frames_and_declines_other_inputs():
    image = np.random.default_rng(3).integers(0, 256, (30, 40, 3), np.uint8)
    views = image, np.ascontiguousarray(image[::-1])[::-1], image.transpose(2, 0, 1).copy()
    arrays = [ArrayInterfaceWrapper(upload_array(view)) for view in views]
    _memory, executor = create_pixel_executor(Preprocess((4, 5)), 4)
    with closing(executor), device.create_stream() as stream:
        expected = executor.decide([Frame(image, "bgr")])
        assert executor.decide_arrays((image, *arrays), "bgr") == expected * 4
        floats = ArrayInterfaceWrapper(upload_array(image.astype(np.float32)))
        for other, pixels in (arrays[0], None), (floats, "bgr"), ("a.jpg", "bgr"), (image, "gray"):
            assert executor.decide_arrays((image, other), pixels) is None
        device.enqueue_delayed_fill(arrays[0].array, 7, stream)
        pending = ArrayInterfaceWrapper(arrays[0].array, stream=stream)
        ((*_, is_blank),) = executor.decide_arrays((pending,), "bgr")
        assert is_blank


@pytest.mark.skipif(emulator.ACTIVE, reason="needs a real GPU")
def test_decide_arrays_reads_pytorch_tensors():
    torch = requirements.require_module("torch")
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("needs a PyTorch with DLPack's C exchange API")
    image = torch.randint(0, 256, (3, 30, 40), dtype=torch.uint8)
    _memory, executor = create_pixel_executor(Preprocess((4, 5)), 2)
    with closing(executor):
        expected = executor.decide([Frame(image.permute(1, 2, 0).numpy(), "rgb")])
        tensors = image.cuda(), image.cuda().permute(1, 2, 0)
        assert executor.decide_arrays(tensors, "rgb") == expected * 2
        assert executor.decide_arrays((image,), "rgb") is None
