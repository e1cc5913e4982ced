"""The installed C++ package, used as docs/cpp.md says.

The tests are in one file so that one worker compiles the package once. Those of `lcsdk::Recognizer`
need LCSDK_TEST_CPP_PREFIX: the directory in which its dependencies are installed.
"""

import json
import os
import random
import shutil
import struct
import subprocess
import zipfile
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

import lcsdk
from lcsdk.graph.embedding import build_vit_backbone
from lcsdk.images.regions import Roi
from lcsdk.models.model import Model
from lcsdk.scoring.decision import SCORES
from lcsdk.training import workflow
from tests.gpu import device, emulator
from tests.gpu.emulator import ROOT
from tests.native import runtime
from tests.native.runtime import ModelError, assert_results_match, mutations
from tests.support import quantized_models, requirements, synthetic, training_data

FRAMES = [
    synthetic.create_frame(name, 480, 640, n) for n, name in enumerate((*synthetic.COLORS, "gray"))
]


SCENES = [*synthetic.create_scenes(9, 5000), synthetic.create_scene("gray", 1)]
SCENES.append(np.full_like(SCENES[0], (0, 0, 255)))  # blank
# At the color model's input size: the CPU and CUDA kernels round some resized pixels differently.
SMALL_SCENES = [scene[::3, ::4].copy() for scene in SCENES]
DEPENDENCY_PREFIX = os.environ.get("LCSDK_TEST_CPP_PREFIX", "")
FUZZ_CASE_COUNT = int(os.environ.get("LCSDK_TEST_FUZZ_CASES", 80))


def run_cmake(*arguments):
    process = subprocess.run(
        [requirements.require_program("cmake"), *map(str, arguments)], capture_output=True
    )
    assert process.returncode == 0, (process.stdout + process.stderr).decode()


@pytest.fixture(scope="module")
def prefix_option(tmp_path_factory):
    """The CMake option that finds an installed and then moved lcsdk, and its dependencies."""
    requirements.require_program("c++")
    build, prefix = (tmp_path_factory.mktemp(name) for name in ("build", "prefix"))
    one_architecture = ["-DCMAKE_CUDA_ARCHITECTURES=87"] if device.SKIP_REASON else []
    run_cmake(
        "-S", ROOT, "-B", build, f"-DCMAKE_PREFIX_PATH={DEPENDENCY_PREFIX}", *one_architecture
    )
    run_cmake("--build", build, "--parallel", 4)
    run_cmake("--install", build, "--prefix", prefix)
    moved = prefix.rename(prefix.with_name("moved"))
    return f"-DCMAKE_PREFIX_PATH={moved};{DEPENDENCY_PREFIX}"


@pytest.fixture(scope="module")
def examples(prefix_option, tmp_path_factory):
    directory = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "examples/cpp", directory / "source")
    run_cmake("-S", source, "-B", directory, prefix_option)
    run_cmake("--build", directory)
    return directory


def run_example(*command):
    return subprocess.run(command, input=np.array(FRAMES).tobytes(), capture_output=True)


def assert_matches_python(process, color_recognizer, tolerance):
    assert process.returncode == 0, process.stderr
    expected = [
        (result.index, result.score, result.known) for result in color_recognizer.batch(FRAMES)
    ]
    actual = np.loadtxt(process.stdout.splitlines())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert actual[:, 2].tolist() == [1, 1, 1, 0]


def test_example_matches_python(examples, color_recognizer):
    assert_matches_python(run_example(examples / "classify"), color_recognizer, 1e-4)


@pytest.mark.parametrize("name", ["classify_cuda", "classify_executor"])
def test_cuda_example_links_and_runs_if_gpu_exists(examples, color_recognizer, name):
    requirements.require_program("nvcc")
    process = run_example(examples / name)
    if device.SKIP_REASON:
        assert process.returncode == 1
        assert b"CUDA" in process.stderr
    else:
        assert_matches_python(process, color_recognizer, 1e-3)


@pytest.fixture(scope="module")
def runtime_dependencies():
    if not DEPENDENCY_PREFIX:
        requirements.skip_or_fail("requires LCSDK_TEST_CPP_PREFIX, as CONTRIBUTING.md describes")


@pytest.fixture(scope="module")
def driver_program(runtime_dependencies, prefix_option, pytestconfig, tmp_path_factory):
    build, objects = tmp_path_factory.mktemp("driver"), pytestconfig.cache.mkdir("emulator")
    compiler, pybind11 = (
        requirements.require_program("g++"),
        requirements.require_module("pybind11"),
    )
    emulator.build_emulator(compiler, pybind11.get_include(), objects)
    source = ROOT / "tests/native/runtime"
    run_cmake("-S", source, "-B", build, prefix_option, f"-DEMULATOR_DIRECTORY={objects}")
    run_cmake("--build", build)
    return build / "driver"


@pytest.fixture
def driver(driver_program, tmp_path):
    with closing(runtime.Driver(driver_program, tmp_path)) as driver:
        yield driver


@pytest.fixture(scope="module")
def bundles(color_model_path, tmp_path_factory):
    """Paths by name. "color" has a threshold for every score; the others have native layers."""
    directory = tmp_path_factory.mktemp("bundles")
    network = synthetic.build_small_network(hidden=1100, lrn=True)
    settings = {
        "color": (color_model_path, {"score": "nearest", "labels": ("red", "grün", "青")}),
        "int8": (synthetic.save_model(network, directory / "int8.onnx"), {"precision": "int8"}),
    }
    for name, (path, options) in settings.items():
        with lcsdk.Recognizer(path, device="cpu", preprocess="unit", **options) as recognizer:
            recognizer.calibrate(synthetic.create_scenes(300))
            recognizer.save(directory / f"{name}.lcsdk")
    train_seeded_vit(directory).save(directory / "trained.lcsdk")
    return {name: directory / f"{name}.lcsdk" for name in (*settings, "trained")}


def train_seeded_vit(directory):
    """Return a recognizer with a background class, in int8 on the encoder kernel."""
    weights = training_data.create_vit_weights(width=64, depth=2)
    graph = build_vit_backbone(weights, 48, [0.5] * 3, [0.5] * 3)
    backbone = Model("seeded", graph, (), lcsdk.Preprocess(48, filter="bicubic", mean=0.5, std=0.5))
    images = training_data.write_classes(directory / "images", "Apple", "Lemon")
    background = training_data.write_images(directory / "background", "Tray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflow, "_select_backbone", lambda *_: backbone)
        patch.setattr(workflow, "has_int8_encoder", lambda *_: True)
        return lcsdk.train(images, background=background, device="cpu")


def open_in_python(path, **options):
    return lcsdk.Recognizer(path, device="cpu", threads=1, **options)


def edit_manifest(path, output_path, edit):
    manifest, members = mutations.read_bundle(path)
    edit(manifest)
    output_path.write_bytes(mutations.pack_bundle(manifest, members))
    return output_path


def test_recognizer_example_matches_python(runtime_dependencies, examples):
    path = ROOT / "tests/bundles/release1.lcsdk"
    process = run_example(examples / "recognize", path, "640", "480")
    labels, scores = zip(*map(str.split, process.stdout.decode().splitlines()), strict=True)
    expected = open_in_python(path).batch(FRAMES)
    assert list(labels) == [result.label or "unknown" for result in expected]
    assert list(map(float, scores)) == pytest.approx([r.score for r in expected], 1e-4)
    process = run_example(examples / "recognize", "absent.lcsdk", "640", "480")
    assert process.stderr == b"cannot read absent.lcsdk: No such file or directory\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/bundles/*.lcsdk")), ids=lambda p: p.name)
def test_released_bundle_matches_python(driver, path):
    loaded = driver.load_bundle(path)
    expected = open_in_python(path, precision=loaded.precision)
    assert loaded.threshold == expected.threshold
    # A bundle that was written before int8 programs runs in fp32, and says so.
    assert bool(loaded.fallback_reason) == (loaded.precision != open_in_python(path).precision)
    assert_results_match(driver.classify_frames(SCENES), expected.batch(SCENES))


@pytest.mark.parametrize("form", quantized_models.FORMS, ids=str)
def test_quantized_graph_matches_python(driver, tmp_path, form):
    path = quantized_models.save_quantized_model(tmp_path, *form)
    recognizer, frames = (
        lcsdk.Recognizer(path, **quantized_models.SETTINGS),
        quantized_models.FRAMES,
    )
    recognizer.save(tmp_path / "a.lcsdk")
    driver.load_bundle(tmp_path / "a.lcsdk")
    # Two releases of ONNX Runtime can round differently, by a quantization step.
    scores = [float(row.split("|")[4]) for row in driver.classify_frames(frames)]
    assert scores == pytest.approx([result.score for result in recognizer.batch(frames)], rel=0.02)


@pytest.mark.parametrize("engine", ["", 0], ids=["cpu", "emulated"])
def test_every_score_matches_python(driver, bundles, engine):
    for score in SCORES:
        recognizer = open_in_python(bundles["color"], score=score)
        loaded = driver.load_bundle(bundles["color"], score=score, batch=4, engine=engine)
        assert loaded.threshold == recognizer.threshold
        expected = recognizer.batch(SMALL_SCENES)
        assert {result.known for result in expected} == {True, False}
        assert expected[-1].blank
        assert_results_match(driver.classify_frames(SMALL_SCENES), expected, 1e-3)


def test_every_pixel_format_matches_python(driver, bundles):
    recognizer, generator = open_in_python(bundles["color"]), np.random.default_rng(0)
    driver.load_bundle(bundles["color"])
    channel_counts = 3, 3, 4, 4, 1, 1, 1, 2, 2
    for pixels, channel_count in zip(runtime.PIXELS, channel_counts, strict=True):
        frames = list(generator.integers(0, 256, (2, 36, 40, channel_count), np.uint8).squeeze())
        expected = recognizer.batch(frames, pixels=pixels)
        assert_results_match(driver.classify_frames(frames, pixels), expected)


@pytest.mark.parametrize("mode", ["single", "batch", "threads"])
def test_call_forms_match_python(driver, bundles, mode):
    driver.load_bundle(bundles["color"])
    expected = open_in_python(bundles["color"]).batch(SCENES * 7)
    assert_results_match(driver.classify_frames(SCENES * 7, mode=mode), expected)


@pytest.mark.parametrize(
    ("shape", "dtype", "recipe"),
    [
        ((3, 3, 16, 16), np.float32, "imagenet,filter=bicubic,size=16"),
        (("N", 12, 20, 3), np.uint8, "raw,fit=pad,filter=nearest,order=bgr"),
        (("N", 1, 20, 12), np.float16, "inception,filter=linear"),
    ],
)
def test_graph_signatures_and_recipes_match_python(driver, tmp_path, shape, dtype, recipe):
    def build_graph(editor, image):
        values = editor.add_node("Flatten", editor.add_node("Cast", image, to=1))
        weight = np.random.default_rng(0).normal(0, 0.01, (np.prod(shape[1:]), 5))
        return editor.add_node("MatMul", values, editor.add_constant(weight, np.float32))

    path = synthetic.save_model(
        synthetic.build_model(build_graph, shape, dtype), tmp_path / "a.onnx"
    )
    recognizer = open_in_python(path, preprocess=recipe, score="exp", threshold=2)
    recognizer.save(tmp_path / "a.lcsdk")
    driver.load_bundle(tmp_path / "a.lcsdk")
    assert_results_match(driver.classify_frames(SCENES), recognizer.batch(SCENES))


def test_regions_are_clipped_as_in_python(driver, bundles):
    frame = np.hstack(SCENES[:3])
    boxes = [(-5, -5, 64, 99), (64, 0, 128, 48), (150, 10, 2**31 - 1, 11)]
    driver.load_bundle(bundles["color"])
    expected = open_in_python(bundles["color"]).regions(frame, boxes)
    assert_results_match(driver.classify_frames([frame], boxes=boxes), expected)
    with pytest.raises(ValueError, match="box 1 holds no pixel of the 192 x 48 frame"):
        driver.classify_frames([frame], boxes=[boxes[0], (192, 0, 200, 9)])


def test_stored_roi_scales_as_in_python(driver, bundles, tmp_path):
    model = replace(open_in_python(bundles["color"]).model, roi=Roi((5, 3, 45, 33), (64, 48)))
    recognizer = open_in_python(model)
    recognizer.save(tmp_path / "roi.lcsdk")
    driver.load_bundle(tmp_path / "roi.lcsdk")
    for height, width in (48, 64), (24, 32), (3, 4), (481, 640), (48, 48):
        frames = [np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)]
        assert_results_match(driver.classify_frames(frames), recognizer.batch(frames))
    with pytest.raises(ValueError, match=r"64 x 48 .* 48 x 48 .* aspect ratio"):
        driver.classify_frames(frames, mode="single")
    boxes = [(0, 0, 48, 48)]
    expected = recognizer.regions(frames[0], boxes)
    assert_results_match(driver.classify_frames(frames, boxes=boxes), expected)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_non_finite_logit_gives_error_result(driver, tmp_path, non_finite):
    def build_graph(editor, image):
        offset = editor.add_constant([0, 0, non_finite], np.float32)
        return editor.add_node("Add", synthetic.add_color_logits(editor, image), offset)

    path = synthetic.save_model(synthetic.build_model(build_graph), tmp_path / "a.onnx")
    open_in_python(path, **synthetic.COLOR_SETTINGS).save(tmp_path / "a.lcsdk")
    driver.load_bundle(tmp_path / "a.lcsdk")
    (row,) = driver.classify_frames(SCENES[:1])
    assert row == "0|||-1|nan|0|0|-1|the model gave non-finite logits (NaN or infinity)"


@pytest.mark.parametrize("precision", ["automatic", "fp32"])
def test_native_layers_match_python(driver, bundles, precision):
    program = mutations.read_bundle(bundles["int8"])[0]["program"]
    assert (len(program["layers"]), len(program["stack"])) == (1, 3)
    recognizer = open_in_python(bundles["int8"], precision="fp32" if precision == "fp32" else None)
    loaded = driver.load_bundle(bundles["int8"], precision)
    assert loaded == (precision.replace("automatic", "int8"), recognizer.threshold, "")
    assert_results_match(driver.classify_frames(SCENES), recognizer.batch(SCENES), 1e-3)


@pytest.mark.parametrize(("precision", "engine"), [("int8", ""), ("fp32", ""), ("fp32", 0)])
def test_trained_bundle_matches_python(driver, bundles, precision, engine):
    kinds = "Apple", "Lemon", "Tray", "Stone"
    frames = [np.asarray(x) for kind in kinds for x in training_data.create_images(kind, 3)]
    expected = open_in_python(bundles["trained"], precision=precision).batch(frames, pixels="rgb")
    assert {(r.known, r.background) for r in expected} == {(1, 0), (0, 1), (0, 0)}
    driver.load_bundle(bundles["trained"], precision, engine=engine)
    assert_results_match(driver.classify_frames(frames, "rgb"), expected, 1e-2)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda m: m.pop("program"), "no int8 program"),
        (lambda m: m["program"].update(version=99), "no int8 program"),
        (lambda m: m["program"].update(input_quantization=[1, 0]), "reference scores"),
    ],
)
def test_unusable_int8_program_falls_back_to_fp32(driver, bundles, tmp_path, edit, reason):
    path = edit_manifest(bundles["int8"], tmp_path / "a.lcsdk", edit)
    loaded = driver.load_bundle(path)
    assert loaded[:2] == ("fp32", open_in_python(path, precision="fp32").threshold)
    assert reason in loaded.fallback_reason
    with pytest.raises(ModelError, match=reason):
        driver.load_bundle(path, "int8")


@pytest.mark.parametrize("name", ["color", "int8", "trained"])
@pytest.mark.parametrize("mode", ["single", "batch"])
def test_classification_does_not_allocate(driver, bundles, name, mode):
    driver.load_bundle(bundles[name])
    driver.classify_frames(FRAMES, mode=mode)
    assert driver.allocation_count > 0  # the kernels' scratch memory grows once
    driver.classify_frames(FRAMES, mode=mode)
    assert driver.allocation_count == 0


def test_emulated_engine_reads_device_frames_and_is_verified(driver, bundles):
    path = bundles["color"]
    assert driver.load_bundle(path, "fp16", engine=0).precision == "fp16"
    expected = open_in_python(path).batch(SMALL_SCENES)
    assert_results_match(driver.classify_frames(SMALL_SCENES, mode="device"), expected, 1e-3)
    with pytest.raises(ModelError, match="reference scores have an RMS error"):
        driver.load_bundle(path, engine=3)
    driver.load_bundle(path)
    with pytest.raises(ValueError, match="requires an Engine"):
        driver.classify_frames(SCENES, mode="device")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "requires its `score`"),
        ({"score": "exp", "threshold": "nan"}, "must be finite"),
        ({"score": "nearest"}, "no threshold .* choose from blend, cubic"),
        ({"score": "nearest", "threshold": 0}, "not fitted for the score 'nearest'"),
        ({"precision": "fp16"}, "fp32 or int8"),
        ({"precision": "int8", "engine": 0}, "fp32 or fp16"),
        ({"batch": 0}, "`max_batch_size` must be from 1"),
        ({"threads": -1}, "`threads` must be from 0"),
    ],
)
def test_invalid_option_is_rejected(driver, options, message):
    with pytest.raises(ValueError, match=message):
        driver.load_bundle(ROOT / "tests/bundles/release1.lcsdk", **options)


def set_declared_size(data, name, size):
    """Change the uncompressed size of `name` in the central directory."""
    offset = data.rindex(name.encode()) - 22
    return data[:offset] + struct.pack("<I", size) + data[offset + 4 :]


def test_invalid_bundle_error_names_cause(driver, bundles, tmp_path):
    manifest, members = mutations.read_bundle(bundles["color"])
    data, pack = bundles["color"].read_bytes(), mutations.pack_bundle
    oversized = set_declared_size(data, "graph.onnx", 2**31)
    cases = {
        "truncated or corrupt: Not a zip archive": b"",
        "truncated or corrupt": data[: len(data) // 2],
        "SHA-256 of manifest.json": data.replace(b'"red"', b'"rod"'),
        "SHA-256 of graph.onnx": data.replace(b"lcsdk_logits", b"lcsdk_logitz"),
        "graph.onnx has 2147483648 bytes; the limit": oversized,
        "limit of 4 GB": set_declared_size(oversized, "head/bias", 2**31),
        "manifest.json has 67108865 bytes": set_declared_size(data, "manifest.json", 2**26 + 1),
        "more than the file holds": set_declared_size(data, "graph.onnx", 2**30),
        "ZIP method 12": pack(manifest, members, zipfile.ZIP_BZIP2),
        "limit of 4194304 arrays": pack(b"[" * 5_000_000, members),
        "is an array of 1, expected an object": pack(b"[" * 50_000 + b"]" * 50_000, members),
        "not valid JSON": pack(b"{", members),
        "newer bundle, of format 99.*upgrade lcsdk": pack(manifest | {"version": 99}, members),
        "`labels` is an array of 1, expected an array of 3": pack(
            manifest | {"labels": ["a"]}, members
        ),
        "head/bias has 8 bytes, expected 12": pack(manifest, members | {"head/bias": bytes(8)}),
        "head/bias contains NaN": pack(manifest, members | {"head/bias": b"\xff" * 12}),
        "ONNX Runtime cannot load": pack(manifest, members | {"graph.onnx": b"text"}),
        "reference scores": pack(
            manifest | {"preprocess": manifest["preprocess"] | {"scale": 1}}, members
        ),
    }
    # The graph holds the same weights, and is read before the unused member is verified.
    index = data.rindex(members["head/weight"])
    cases["SHA-256 of head/weight"] = data[:index] + bytes(36) + data[index + 36 :]
    for message, content in cases.items():
        (tmp_path / "a.lcsdk").write_bytes(content)
        with pytest.raises(ModelError, match=f"a.lcsdk.*{message}"):
            driver.load_bundle(tmp_path / "a.lcsdk")
    with pytest.raises(ModelError, match=r"cannot read .* directory"):
        driver.load_bundle(tmp_path)
    (tmp_path / "a.lcsdk").write_bytes(pack(manifest, members, zipfile.ZIP_DEFLATED))
    assert driver.load_bundle(tmp_path / "a.lcsdk").precision == "fp32"


@pytest.mark.parametrize("name", ["color", "int8", "trained"])
def test_fuzzed_bundle_loads_or_throws_model_error(driver, bundles, tmp_path, name):
    manifest, members = mutations.read_bundle(bundles[name])
    manifest["roi"] = {"box": [5, 3, 45, 33], "frame_size": [64, 48]}
    # Without its reference scores, a changed model gets as far as classifying a frame.
    unchecked = json.loads(json.dumps(manifest).replace('"checks"', '"unused"'))
    members.pop("graph.onnx" if name == "int8" else "", None)  # 9 MB that only fp32 reads
    generator, path, loaded_count = random.Random(0), tmp_path / "fuzzed.lcsdk", 0
    for index in range(FUZZ_CASE_COUNT):
        path.write_bytes(
            mutations.mutate_bundle([manifest, unchecked][index % 2], members, generator)
        )
        with suppress(ModelError):
            driver.load_bundle(path)
            assert driver.classify_frames(SCENES[:2])
            loaded_count += 1
    assert 0.05 < loaded_count / FUZZ_CASE_COUNT < 0.7
