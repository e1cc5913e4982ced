"""The GPU backend through the public API: on a real GPU, or emulated with a fake TensorRT."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import lcsdk
from lcsdk.models.model import Calibration
from lcsdk.scoring.decision import SCORES
from tests.gpu import device, emulator, model_variants
from tests.support import requirements, synthetic
from tests.support.training_data import create_image

device.require_gpu()

NAMES = ("red", "green", "gray", "blue")
FRAMES = [synthetic.create_frame(NAMES[n % 4], 40 + 7 * n, 64 + 3 * n, n) for n in range(40)]


def assert_results_close(actual, expected, tolerance=0.02):
    assert [(r.label, r.error) for r in actual] == [(r.label, r.error) for r in expected]
    scores = ([result.score for result in results] for results in (actual, expected))
    np.testing.assert_allclose(*scores, tolerance, tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_decisions_match_cpu(open_color_recognizer, color_recognizer, precision, caplog):
    expected = color_recognizer.batch(FRAMES)
    assert {result.label for result in expected} == {*synthetic.COLORS, None}
    with open_color_recognizer(precision=precision) as gpu:
        assert (gpu.device, gpu.precision) == ("cuda:0", precision)
        assert_results_close([gpu(frame) for frame in FRAMES[:8]], expected[:8])
        assert_results_close(gpu.batch(FRAMES), expected)
        for count in 3, 3, 3, 3, 2, 1, 5, 3:
            assert_results_close(gpu.batch(FRAMES[count : 2 * count]), expected[count : 2 * count])
        np.testing.assert_allclose(
            gpu.logits(FRAMES[:5]), color_recognizer.logits(FRAMES[:5]), atol=0.02
        )
    assert "plain launches" not in caplog.text


@pytest.mark.parametrize("score", SCORES)
def test_score_matches_cpu(gpu_backend_available, color_recognizer, engine_cache_directory, score):
    outputs, _ = color_recognizer.compute_outputs(FRAMES[:8])
    statistics = lcsdk.Statistics.fit(
        outputs.logits, outputs.features, *color_recognizer.model.graph.head
    )
    statistics = replace(statistics, parts=np.tile([0.5, 2.0], (4, 1)))
    model = replace(
        color_recognizer.model, calibrations={"fp32": Calibration(score, {score: -9}, statistics)}
    )
    frames = [frame for n, frame in enumerate(FRAMES[8:16]) if NAMES[n % 4] != "gray"]
    with (
        lcsdk.Recognizer(model, device="cpu") as cpu,
        lcsdk.Recognizer(
            model, device="cuda", precision="fp32", cache_dir=engine_cache_directory
        ) as gpu,
    ):
        assert_results_close(gpu.batch(frames), cpu.batch(frames), 2e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trained_model_matches_cpu(gpu_backend_available, engine_cache_directory, precision):
    path = emulator.ROOT / "tests" / "bundles" / "format3.lcsdk"
    images = [create_image(kind, 1000) for kind in ("Apple", "Pear", "Table", "Stone")]
    options = {"precision": precision, "cache_dir": engine_cache_directory}
    with (
        lcsdk.Recognizer(path, device="cpu") as cpu,
        lcsdk.Recognizer(path, device="cuda", **options) as gpu,
    ):
        assert gpu.precision == precision
        results = gpu.batch(images)
        assert [result.outcome for result in results] == ["known", "known", "background", "unknown"]
        assert_results_close(results, cpu.batch(images))
        np.testing.assert_allclose(gpu.embed(images), cpu.embed(images), atol=0.005)


def test_regions_views_and_formats_match_cpu(open_color_recognizer, color_recognizer):
    frame = np.hstack([synthetic.create_frame(name, 90, 70) for name in NAMES])
    boxes = [(70 * (n % 4) + n, n, 70 * (n % 4) + 50.5, 80) for n in range(40)]
    nv12 = np.random.default_rng(0).integers(200, 256, (90, 50), np.uint8)
    large = np.tile(synthetic.create_frame("blue"), (40, 30, 1))  # the staging memory must grow
    with open_color_recognizer() as gpu:
        assert_results_close(gpu.regions(frame, boxes), color_recognizer.regions(frame, boxes))
        for image, pixels in (
            (np.asfortranarray(frame[:, :70]), "bgr"),
            (frame[::-1, 70:140:2], "rgb"),
            (np.dstack([frame, frame[..., 0]])[:, 210:], "bgra"),
            (nv12, "nv12"),
            (large, "bgr"),
            (frame[:1, :1], "bgr"),
        ):
            assert_results_close(
                [gpu(image, pixels=pixels)], [color_recognizer(image, pixels=pixels)]
            )


def test_planes_and_channels_first_frames_are_read_in_place(
    open_color_recognizer, color_recognizer
):
    random = np.random.default_rng(0)
    luma, chroma = (
        synthetic.create_frame("gray")[..., 0] - 120,
        random.integers(0, 30, (24, 32, 2), np.uint8),
    )
    expected = color_recognizer((luma, chroma), pixels="nv12:bt709")
    with open_color_recognizer() as gpu:
        for planes in (
            (luma, chroma),
            [device.DlpackWrapper(device.upload_array(p)) for p in (luma, chroma)],
        ):
            assert_results_close([gpu(planes, pixels="nv12:bt709")], [expected])
        channels_first = device.upload_array(FRAMES[0].transpose(2, 0, 1).copy())
        assert gpu(device.DlpackWrapper(channels_first), pixels="bgr").label == "red"
        with pytest.raises(lcsdk.Error, match="one device"):
            gpu((luma, device.upload_array(chroma)), pixels="nv12")
    assert expected.label == "green"


def test_int8_requires_and_uses_its_own_calibration(
    gpu_backend_available, engine_cache_directory, tmp_path
):
    path = synthetic.save_model(
        synthetic.build_small_network(size=16, kernel=3, stride=1), tmp_path / "network.onnx"
    )
    images, options = (
        synthetic.create_scenes(300),
        {"precision": "int8", "cache_dir": engine_cache_directory},
    )
    with lcsdk.Recognizer(path, device="cpu", preprocess="unit", score="exp", **options) as cpu:
        cpu.calibrate(images)
        assert cpu.precision == "int8"
    with lcsdk.Recognizer(cpu.model, device="cuda", score="exp", **options) as gpu:
        with pytest.raises(lcsdk.Error, match="calibrate --device cuda --precision int8"):
            gpu(images[0])
        report = gpu.calibrate(images)
        gpu.save(tmp_path / "network.lcsdk")
    with lcsdk.Recognizer(tmp_path / "network.lcsdk", device="cuda", **options) as gpu:
        scores = np.array([result.score for result in gpu.batch(images)])
        assert (gpu.precision, gpu.threshold) == ("int8", report.threshold)
        # The threshold is one calibration image's score on this very engine.
        assert np.abs(scores - gpu.threshold).min() < 1e-4
        assert np.mean(scores < gpu.threshold) <= 0.05


def test_blank_frame_is_never_known(
    gpu_backend_available, color_recognizer, engine_cache_directory
):
    with lcsdk.Recognizer(
        color_recognizer.model, device="cuda", cache_dir=engine_cache_directory
    ) as gpu:
        assert gpu(synthetic.create_covered_frame("timestamp")).blank
        textured, blank = gpu.batch([FRAMES[0], np.full((30, 30, 3), (0, 0, 255), np.uint8)])
    assert (textured.label, blank.label, blank.closest, blank.blank) == ("red", None, "red", True)


@pytest.mark.parametrize("protocol", [device.DlpackWrapper, device.ArrayInterfaceWrapper])
def test_cuda_frames_match_host_frames(open_color_recognizer, color_recognizer, protocol):
    frames, expected = (
        [protocol(device.upload_array(f)) for f in FRAMES[:4]],
        color_recognizer.batch(FRAMES[:4]),
    )
    with open_color_recognizer() as gpu:
        for recognizer in gpu, color_recognizer:
            assert_results_close([recognizer(frame, pixels="bgr") for frame in frames], expected)
        assert_results_close(gpu.batch([frames[0], FRAMES[1], *frames[2:]], pixels="bgr"), expected)
        assert_results_close(gpu.batch(iter(frames), pixels="bgr"), expected)
        assert gpu.regions(frames[0], [(3, 3, 30, 30)], pixels="rgb")[0].label == "blue"
        with pytest.raises(lcsdk.Error, match="give pixels="):
            gpu(frames[0])
        with pytest.raises(lcsdk.Error, match="uint8"):
            gpu(protocol(device.upload_array(np.zeros((4, 4, 3), np.float32))), pixels="rgb")


def test_frame_stream_is_synchronized(open_color_recognizer):
    with open_color_recognizer() as gpu, device.create_stream() as stream:
        frame = device.upload_array(FRAMES[0])
        device.enqueue_delayed_fill(frame, 200, stream)
        assert not gpu(device.ArrayInterfaceWrapper(frame, stream=stream), pixels="bgr").known


@pytest.mark.parametrize(
    ("build_network", "recipe"), [*zip(model_variants.MODEL_BUILDERS, ["unit", "raw"], strict=True)]
)
def test_fixed_batch_and_uint8_models_match_cpu(
    open_color_recognizer, color_recognizer, tmp_path, build_network, recipe
):
    with open_color_recognizer(
        synthetic.save_model(build_network(), tmp_path / "model.onnx"), preprocess=recipe
    ) as gpu:
        for count in 1, 3, 7, 2:
            assert_results_close(gpu.batch(FRAMES[:count]), color_recognizer.batch(FRAMES[:count]))


def test_non_finite_logit_is_an_error(open_color_recognizer, tmp_path):
    def add_log_means(editor, image):
        return editor.add_node(
            "Log", editor.add_node("Flatten", editor.add_node("GlobalAveragePool", image))
        )

    model = synthetic.build_model(
        lambda e, x: e.add_node("Mul", add_log_means(e, x), e.add_constant(-2, np.float32))
    )
    with open_color_recognizer(
        synthetic.save_model(model, tmp_path / "log.onnx"), precision="fp32"
    ) as gpu:
        black, finite = gpu.batch([np.zeros((8, 8, 3), np.uint8), FRAMES[0]])
    assert (black.known, finite.error) == (False, None)
    assert "non-finite" in black.error


@pytest.mark.parametrize("name", ["alexnet", "resnet18"])
def test_seeded_networks_match_cpu(gpu_backend_available, engine_cache_directory, name):
    from lcsdk.diagnostics import synthetic_models
    from lcsdk.images.samples import SAMPLES
    from tests.support import seeded_resnet

    if emulator.ACTIVE and name == "alexnet":
        pytest.skip("needs a real GPU: its 240 MB are too slow under the sanitizers")
    model = (
        synthetic_models.build_seeded_alexnet()
        if name == "alexnet"
        else seeded_resnet.build_seeded_resnet18()
    )
    image_paths = sorted(SAMPLES.glob("*.jpg"))
    with (
        lcsdk.Recognizer(model, device="cpu", cache_dir=engine_cache_directory) as cpu,
        lcsdk.Recognizer(model, cache_dir=engine_cache_directory) as gpu,
    ):
        assert (gpu.device, gpu.precision) == ("cuda:0", "fp16")
        assert_results_close(gpu.batch(image_paths), cpu.batch(image_paths))


def test_recognizer_is_usable_and_closable_from_any_thread(open_color_recognizer, color_recognizer):
    with ThreadPoolExecutor(4) as pool:
        gpu, other = (
            pool.submit(open_color_recognizer).result(),
            open_color_recognizer(precision="fp32"),
        )
        actual = list(pool.map(lambda n: (gpu, other)[n % 3 == 0](FRAMES[n]), range(24)))
        pool.submit(other.close).result()
    assert_results_close(actual, color_recognizer.batch(FRAMES[:24]))
    gpu.close()
    gpu.close()
    with pytest.raises(lcsdk.Error, match="closed"):
        gpu(FRAMES[0])


def test_process_exits_cleanly_during_daemon_thread_call(start_script):
    process = start_script("""
idle, busy, started = open_recognizer(), open_recognizer(), threading.Event()
def work():
    try:
        while busy(red).known:
            started.set()
    except lcsdk.Error:
        pass
threading.Thread(target=work, daemon=True).start()
started.wait()
print(idle(red).label)
""")
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, output) == (0, "red\n"), errors
    assert not [line for line in errors.splitlines() if not line.startswith("building")]


def test_use_after_a_fork_is_reported(start_script):
    process = start_script("""
from tests.gpu.device import upload_array
recognizer, logits = open_recognizer(), upload_array(red[0] / 2)
if os.fork() == 0:
    for attempt in (lambda: recognizer(red)), open_recognizer, (lambda: lcsdk.decide(logits, 0)):
        try:
            attempt()
        except lcsdk.Error as error:
            print("spawn" in str(error))
    sys.exit()
print(os.wait()[1], recognizer(red).label)
""")
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, output) == (0, "True\nTrue\nTrue\n0 red\n"), errors
    assert "CUDA" not in errors


def test_two_processes_build_once(start_script, tmp_path):
    processes = [
        start_script(
            "print(open_recognizer()(red).label)", tmp_path, FAKE_TENSORRT_BUILD_SECONDS="1"
        )
        for _ in "ab"
    ]
    outputs, errors = zip(*(process.communicate(timeout=300) for process in processes), strict=True)
    assert outputs == ("red\n", "red\n"), errors
    assert "".join(errors).count("building the fp16 engine") == 1


def test_corrupt_engine_is_rebuilt(open_color_recognizer, tmp_path, caplog):
    open_color_recognizer(cache_dir=tmp_path).close()
    assert "can take minutes" in caplog.text
    (engine,) = tmp_path.rglob("*.engine")
    original_bytes = engine.read_bytes()
    middle = len(original_bytes) * 3 // 4
    for corrupt_bytes in (
        b"",
        original_bytes[:middle],
        original_bytes[:middle] + b"\xff\0\xff" + original_bytes[middle + 3 :],
    ):
        engine.write_bytes(corrupt_bytes)
        with pytest.raises(lcsdk.Error, match="build=False"):
            open_color_recognizer(cache_dir=tmp_path, precision="fp16", build=False)
        caplog.clear()
        with open_color_recognizer(cache_dir=tmp_path) as gpu:
            assert (gpu.precision, gpu(FRAMES[0]).label) == ("fp16", "red")
        assert "is unusable" in caplog.text


def test_copied_cache_is_not_modified(
    open_color_recognizer, run_cli, color_model_path, tmp_path, caplog
):
    with pytest.raises(lcsdk.Error, match="lcsdk build"):
        open_color_recognizer(device="auto", cache_dir=tmp_path / "empty", build=False)
    built = run_cli(
        "build", "--model", color_model_path, *synthetic.COLOR_FLAGS, "--cache-dir", tmp_path / "a"
    )
    assert "is ready for cuda:0 in fp16" in built.stdout, built.stderr
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")

    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}

    before = list_modification_times()
    with caplog.at_level(logging.INFO), open_color_recognizer(cache_dir=copy, build=False) as gpu:
        assert (gpu.precision, gpu(FRAMES[0]).label) == ("fp16", "red")
    assert list_modification_times() == before
    assert not caplog.text


def test_doctor_passes_on_gpu(
    gpu_backend_available, run_cli, color_model_path, engine_cache_directory
):
    model = "--model", color_model_path, *synthetic.COLOR_FLAGS
    process = run_cli(
        "doctor", "--json", "--device", "cuda", "--cache-dir", engine_cache_directory, *model
    )
    report = json.loads(process.stdout)
    assert process.returncode == 0, report
    assert report["path"].startswith("cuda:0 in fp16")
    assert "the CPU's scores" in report["self-test"]
    assert "5 of 5" in report["model"]


def test_invalid_device_index_raises(open_color_recognizer):
    with pytest.raises(lcsdk.Error, match="there is no cuda:99"):
        open_color_recognizer(device="cuda:99")


@pytest.mark.skipif(emulator.ACTIVE, reason="needs a real GPU")
def test_backend_shares_context_with_pytorch(open_color_recognizer):
    torch = requirements.require_module("torch")
    frame = torch.from_numpy(FRAMES[0]).cuda()
    planar = frame.permute(2, 0, 1).contiguous()
    with open_color_recognizer() as gpu:
        assert gpu(frame, pixels="bgr").label == "red"
        assert gpu(planar.flip(0).permute(1, 2, 0), pixels="rgb").label == "red"
    assert int(planar.sum()) == FRAMES[0].sum()
