"""Call counts and injected failures, which need the fake driver and the fake TensorRT."""

import gc
import sys

import numpy as np
import pytest

import lcsdk
from lcsdk.errors import DeviceError
from tests.gpu import device, emulator
from tests.gpu.emulator import count_calls, inject_failure
from tests.support import synthetic

if not emulator.ACTIVE:
    pytest.skip("test_emulated.py runs these on the emulated GPU", allow_module_level=True)

RED = synthetic.create_frame("red")
ALLOCATORS = "cuMemAlloc_v2", "cuMemHostAlloc", "cudaMallocFromPoolAsync"


def test_frame_takes_one_graph_launch_and_no_allocation(open_color_recognizer):
    counter_names = "cudaGraphLaunch", "launch", "cudaStreamBeginCapture", "pageable up", "down"
    with (
        open_color_recognizer() as gpu,
        count_calls(*counter_names, *ALLOCATORS, "pinned up") as calls,
    ):
        sizes = 32, 320, 96, 640
        assert [gpu(synthetic.create_frame("blue", size, size)).label for size in sizes] == [
            "blue"
        ] * 4
    assert calls.pop("pinned up") == sum(3 * size * size for size in sizes)
    assert calls == dict.fromkeys(calls, 0) | {"cudaGraphLaunch": 4}


def test_every_batch_size_uses_a_graph_captured_at_start(open_color_recognizer):
    counter_names = "cudaGraphLaunch", "cudaStreamBeginCapture", "launch"
    with open_color_recognizer() as gpu, count_calls(*counter_names) as calls:
        for count in 1, 2, 3, 13, 32, 33:
            assert [result.label for result in gpu.batch([RED] * count)] == ["red"] * count
    assert calls == {"cudaGraphLaunch": 7, "cudaStreamBeginCapture": 0, "launch": 0}


def test_next_batch_is_uploaded_before_waiting_for_the_running_one(
    open_color_recognizer, fake_tensorrt, monkeypatch
):
    frames, uploaded_bytes = [synthetic.create_frame("red", 32, 32, n) for n in range(34)], []
    compute_outputs = fake_tensorrt._compute

    def record_and_compute(*arguments):
        uploaded_bytes.append(emulator.get_counter("pinned up"))
        compute_outputs(*arguments)

    with open_color_recognizer() as gpu:
        monkeypatch.setattr(fake_tensorrt, "_compute", record_and_compute)
        start = emulator.get_counter("pinned up")
        gpu.batch(frames)
    # The emulated stream runs the first batch only when the executor waits for it.
    assert uploaded_bytes == [start + 34 * frames[0].nbytes] * 2


def test_out_of_memory_for_a_large_frame_is_an_error_and_recoverable(open_color_recognizer):
    large = np.tile(synthetic.create_frame("blue"), (40, 40, 1))
    with open_color_recognizer() as gpu:
        with (
            inject_failure("cuMemAlloc_v2", 2),
            pytest.raises(lcsdk.Error, match="emulated error 2"),
        ):
            gpu(large)
        assert gpu(RED).label == "red"


def test_second_gpu_creates_no_context_on_the_first(start_script):
    process = start_script("""
from tests.gpu import device, emulator
assert open_recognizer("cuda:1")(red).label == "red"
logits = device.ArrayInterfaceWrapper(device.upload_array(red[0] / 2, 1))
assert lcsdk.decide(logits, 0).index.device == 1
print(emulator.get_counter("context 0"), emulator.get_counter("context 1") > 0)
""")
    output, errors = process.communicate(timeout=300)
    assert output == "0 True\n", errors


@pytest.mark.parametrize(
    ("failure", "message"), [("bad shape", "inconsistent"), ("bad profile", "select the profile")]
)
def test_tensorrt_exceptions_become_device_errors(
    open_color_recognizer, fake_tensorrt, tmp_path, failure, message
):
    fake_tensorrt.injected_failures.add(failure)
    with pytest.raises(DeviceError, match=message):
        open_color_recognizer(cache_dir=tmp_path)


def test_regions_upload_their_bounding_box_once(open_color_recognizer):
    frame = np.tile(synthetic.create_frame("green", 50, 50), (6, 8, 1))
    boxes = [(100 + n, 50, 149 + n, 150) for n in range(16)]
    with (
        open_color_recognizer() as gpu,
        count_calls("pinned up", "cudaMemcpyAsync", "launch") as calls,
    ):
        assert {result.label for result in gpu.regions(frame, boxes)} == {"green"}
    assert calls == {"pinned up": 64 * 100 * 3, "cudaMemcpyAsync": 1, "launch": 0}


def test_cuda_inputs_need_no_host_transfer(open_color_recognizer):
    frame, logits = device.upload_array(RED), device.upload_array(np.ones((3, 500), np.float16))
    with (
        open_color_recognizer() as gpu,
        count_calls("pinned up", "pageable up", "down", "launch") as calls,
    ):
        assert gpu(frame, pixels="bgr").label == "red"
        lcsdk.decide(logits, 0)
    assert calls == {"pinned up": 0, "pageable up": 0, "down": 0, "launch": 1}


def test_integrated_gpu_needs_no_copy(open_color_recognizer):
    with open_color_recognizer(device="cuda:1") as jetson:
        with count_calls("cudaMemcpyAsync") as calls:
            assert (jetson.device, jetson(RED).label) == ("cuda:1", "red")
        assert calls == {"cudaMemcpyAsync": 0}
        assert jetson(device.upload_array(RED, 1), pixels="bgr").label == "red"
        with pytest.raises(lcsdk.Error, match="on cuda:0, and the recognizer on cuda:1"):
            jetson(device.upload_array(RED), pixels="bgr")
    assert lcsdk.decide(device.upload_array(np.eye(2), 1), 0).index.device == 1


def test_close_and_garbage_collection_free_all_resources(open_color_recognizer):
    gc.collect()
    graphs = "cudaGraphInstantiateWithFlags", "cudaGraphDestroy"
    with count_calls("allocations", "streams", *graphs) as live_counts:
        closed, dropped = open_color_recognizer(), open_color_recognizer(precision="fp32")
        closed.batch([RED] * 2)
        closed.close()
        del dropped
        gc.collect()
    # Each capture leaves a graph and its executable.
    assert 2 * live_counts.pop(graphs[0]) == live_counts.pop(graphs[1]) > 0
    assert live_counts == {"allocations": 0, "streams": 0}


@pytest.mark.parametrize("version", ["8.6.2", "10.3.0", "11.0.0"])
def test_backend_runs_on_each_tensorrt_release(
    open_color_recognizer, fake_tensorrt, tmp_path, version
):
    fake_tensorrt.set_version(version)
    for precision in "fp16", "fp32", "fp16":
        with open_color_recognizer(cache_dir=tmp_path, precision=precision) as gpu:
            assert gpu.precision == precision
            assert [r.label for r in (gpu(RED), *gpu.batch([RED] * 2))] == ["red"] * 3
    assert fake_tensorrt.builds == [("fp16", b""), ("fp32", b"timed;")]


def test_cache_key_includes_release_and_gpu(open_color_recognizer, fake_tensorrt, tmp_path):
    open_color_recognizer(cache_dir=tmp_path).close()
    open_color_recognizer(cache_dir=tmp_path, device="cuda:1").close()
    fake_tensorrt.set_version("10.13.0")
    open_color_recognizer(cache_dir=tmp_path).close()
    assert fake_tensorrt.builds == [("fp16", b"")] * 3


def test_engine_is_verified_once_per_recipe(
    open_color_recognizer, fake_tensorrt, tmp_path, monkeypatch
):
    from lcsdk.backends.tensorrt import loader

    checked = []
    monkeypatch.setattr(
        loader, "find_cpu_mismatch", lambda _, m, __: checked.append(str(m.preprocess))
    )
    for recipe in "unit", "unit", "inception", "unit":
        open_color_recognizer(cache_dir=tmp_path, preprocess=recipe).close()
    assert [recipe.split(",")[0] for recipe in checked] == ["unit", "inception"]
    assert len(fake_tensorrt.builds) == 1


@pytest.mark.parametrize(
    ("failure", "message"),
    [("fp16 inaccurate", "differ from the CPU's"), ("fp16 overflows", "overflow")],
)
def test_fp16_mismatch_falls_back_to_fp32(
    open_color_recognizer, fake_tensorrt, tmp_path, caplog, failure, message
):
    fake_tensorrt.injected_failures.add(failure)
    for options in {}, {"precision": "fp16"}, {"build": False}:
        caplog.clear()
        with open_color_recognizer(cache_dir=tmp_path, **options) as gpu:
            assert (gpu.precision, gpu(RED).label) == ("fp32", "red")
        assert "using fp32" in caplog.text
        assert message in caplog.text
    assert [precision for precision, _ in fake_tensorrt.builds] == ["fp16", "fp32"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [("wrong", "failed verification"), ("no build", "Could not find any impl")],
)
def test_only_auto_falls_back_and_warns_once(
    open_color_recognizer, fake_tensorrt, tmp_path, caplog, failure, message
):
    fake_tensorrt.injected_failures.add(failure)
    with count_calls("allocations") as live_counts:
        for options in {}, {"device": "auto", "precision": "fp16"}:
            with pytest.raises(lcsdk.Error, match=message):
                open_color_recognizer(cache_dir=tmp_path, **options)
    assert live_counts == {"allocations": 0}
    for _ in range(2):
        with open_color_recognizer(cache_dir=tmp_path, device="auto") as fallback:
            assert (fallback.device, fallback(RED).label) == ("cpu", "red")
    (warning,) = [line for line in caplog.messages if "running on the CPU" in line]
    assert message in warning


def test_parser_error_includes_tensorrt_message(open_color_recognizer, tmp_path):
    model = synthetic.build_model(
        lambda e, x: synthetic.add_color_logits(e, e.add_node("Hardmax", x, axis=1))
    )
    with pytest.raises(lcsdk.Error, match="cannot parse the model: UNSUPPORTED_NODE: Hardmax"):
        open_color_recognizer(synthetic.save_model(model, tmp_path / "odd.onnx"))


@pytest.mark.parametrize(
    ("missing_modules", "module", "message"),
    [
        (["tensorrt", "tensorrt_rtx"], "lcsdk.backends.tensorrt.adapter", "pip install tensorrt"),
        (["pycuda.driver"], "lcsdk.backends.tensorrt.gpu", "pip install pycuda"),
        (["lcsdk._cuda"], "lcsdk.cuda.array", "LCSDK_CUDA=ON"),
    ],
)
def test_error_names_missing_component(
    open_color_recognizer, monkeypatch, caplog, missing_modules, module, message
):
    monkeypatch.delitem(sys.modules, module)
    for name in missing_modules:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(lcsdk.Error, match=message):
        open_color_recognizer()
    with open_color_recognizer(device="auto") as fallback:
        assert fallback.device == "cpu"
    assert message in caplog.text


@pytest.mark.parametrize(("status", "expects_warning"), [(100, False), (34, False), (803, True)])
def test_auto_warns_unless_no_gpu_exists(open_color_recognizer, caplog, status, expects_warning):
    with inject_failure("cuInit", status), open_color_recognizer(device="auto") as fallback:
        assert fallback.device == "cpu"
    assert ("CUDA error 803" in caplog.text) == bool(caplog.text) == expects_warning


def test_incompatible_engine_is_rebuilt(open_color_recognizer, fake_tensorrt, tmp_path, caplog):
    open_color_recognizer(cache_dir=tmp_path).close()
    fake_tensorrt.builds.clear()
    fake_tensorrt.injected_failures.add("no load")
    with open_color_recognizer(cache_dir=tmp_path) as gpu:
        assert (gpu.precision, gpu(RED).label) == ("fp16", "red")
    assert len(fake_tensorrt.builds) == 1
    assert "is not compatible" in caplog.text


def test_capture_failure_falls_back_to_plain_launches(open_color_recognizer, fake_tensorrt, caplog):
    fake_tensorrt.injected_failures.add("no capture")
    with open_color_recognizer() as gpu, count_calls("launch", "cudaStreamBeginCapture") as calls:
        assert [gpu(RED).label for _ in range(5)] == ["red"] * 5
    assert calls == {"launch": 15, "cudaStreamBeginCapture": 0}
    assert caplog.text.count("plain launches") == 1


@pytest.mark.parametrize(
    "function",
    ["cuCtxPushCurrent_v2", "cudaMemcpyAsync", "cudaGraphLaunch", "cudaStreamSynchronize"],
)
def test_cuda_failure_raises(open_color_recognizer, function):
    with open_color_recognizer() as gpu:
        gpu(synthetic.create_frame("blue"))
        with inject_failure(function, 700), pytest.raises(lcsdk.Error, match="emulated error 700"):
            gpu(RED)
        assert gpu(RED).label == "red"


@pytest.mark.parametrize("function", ["cuMemAlloc_v2", "cuMemHostAlloc", "launch"])
def test_failed_start_leaks_no_resources(open_color_recognizer, fake_tensorrt, function):
    open_color_recognizer().close()
    open_color_recognizer(precision="fp32").close()
    fake_tensorrt.builds.clear()
    gc.collect()
    expectation = pytest.raises(lcsdk.Error, match="emulated error 2")
    with (
        count_calls("allocations", "streams") as live_counts,
        inject_failure(function, 2),
        expectation,
    ):
        open_color_recognizer()
    assert live_counts == {"allocations": 0, "streams": 0}
    assert not fake_tensorrt.builds  # the cached engines are still valid


def test_unwritable_cache_warns_and_fails_build(
    open_color_recognizer, run_cli, color_model_path, tmp_path, caplog
):
    (blocked := tmp_path / "file").touch()
    with open_color_recognizer(cache_dir=blocked) as gpu:
        assert gpu(RED).label == "red"
    assert "cannot write" in caplog.text
    process = run_cli(
        "build", "--model", color_model_path, "--preprocess", "unit", "--cache-dir", blocked
    )
    assert process.returncode == 1
    assert "does not contain it" in process.stderr
