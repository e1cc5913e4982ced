"""The DeepStream and Triton exports. Neither runs here: the tests read the files as they would."""

import configparser
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import lcsdk
from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.cli import main
from lcsdk.graph import editing
from lcsdk.graph.definition import LOGITS
from lcsdk.images.decoding import load_frame
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import Roi
from lcsdk.models.export import export_onnx
from lcsdk.models.export_deepstream import compute_source_crop, export_deepstream
from lcsdk.models.export_pixels import build_pixel_graph, format_label_file
from lcsdk.models.export_triton import export_triton, get_triton_name
from lcsdk.models.load import load_model
from lcsdk.scoring.decision import ALL_SCORES
from tests.support import requirements, synthetic, training_data

HEIGHT, WIDTH = 24, 32
# The model's input: recipe, layout, channel count, dtype and batch size.
VARIANTS = {
    "imagenet": ("imagenet,fit=stretch", "nchw", 3, np.float32, "N"),
    "bgr-nhwc": ("caffe", "nhwc", 3, np.float32, "N"),
    "gray": ("inception", "nchw", 1, np.float32, "N"),
    "uint8": ("raw,fit=pad", "nhwc", 3, np.uint8, "N"),
    "float16": ("unit", "nchw", 3, np.float16, "N"),
    "fixed-batch": ("unit", "nchw", 3, np.float32, 2),
}


def create_rgb_images():
    scenes = [scene[::2, ::2] for scene in synthetic.create_scenes(22)]
    return np.stack([*scenes, np.zeros_like(scenes[0]), np.full_like(scenes[0], 255)])


def create_recognizer(directory, recipe, layout, channel_count, dtype, batch_size):
    """Return a seeded linear classifier whose threshold accepts about half of the images."""

    def add_logits(editor, image):
        pixels = (
            editor.add_node("Transpose", image, perm=(0, 3, 1, 2)) if layout == "nhwc" else image
        )
        pixels = editor.add_node("Cast", pixels, to=TensorProto.FLOAT)
        cells = editor.add_node("AveragePool", pixels, kernel_shape=[8, 8], strides=[8, 8])
        weight = np.random.default_rng(0).normal(size=(channel_count * 12, 5))
        weight = editor.add_constant(weight - weight.mean(axis=0), np.float32)
        return editor.add_node("MatMul", editor.add_node("Flatten", cells), weight)

    dims = (channel_count, HEIGHT, WIDTH) if layout == "nchw" else (HEIGHT, WIDTH, channel_count)
    graph = synthetic.build_model(add_logits, (batch_size, *dims), dtype)
    path = synthetic.save_model(graph, directory / "model.onnx")
    settings = {"device": "cpu", "preprocess": recipe, "score": "exp"}
    with lcsdk.Recognizer(path, **settings) as recognizer:
        scores = lcsdk.cognizance(recognizer.logits(create_rgb_images(), pixels="rgb"))
    return lcsdk.Recognizer(path, threshold=float(np.median(scores[:22])), **settings)


@pytest.fixture(scope="module", params=VARIANTS)
def recognizer(request, tmp_path_factory):
    with create_recognizer(tmp_path_factory.mktemp("model"), *VARIANTS[request.param]) as opened:
        yield opened


def run_graph(graph, inputs, batch_size=None):
    """Return each output, by name."""
    onnx.checker.check_model(graph, full_check=True)
    session = onnx_runtime.open_session(graph, optimize=True)
    batches = np.split(inputs, len(inputs) // (batch_size or len(inputs)))
    columns = zip(*(session.run(None, {"image": batch}) for batch in batches), strict=True)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.concatenate, columns), strict=True))


def read_nvinfer_config(files):
    parser = configparser.ConfigParser()
    parser.read_string(files["config_infer.txt"].decode())
    return parser["property"]


def classify_as_nvinfer(files, images):
    """Return the label that nvinfer's stock classifier parser would attach to each RGB image."""
    config = read_nvinfer_config(files)
    assert (config["network-type"], config["model-color-format"]) == ("1", "0")
    inputs = np.float32(images.transpose(0, 3, 1, 2) * config.getfloat("net-scale-factor"))
    assert config["infer-dims"] == ";".join(map(str, inputs.shape[1:]))
    (output,) = run_graph(files[config["onnx-file"]], inputs, config.getint("batch-size")).values()
    assert output.dtype == np.float32
    (line,) = filter(None, files[config["labelfile-path"]].decode().split("\n"))
    labels = line.split(";")
    assert output.shape == (len(images), len(labels))
    assert ((output > config.getfloat("classifier-threshold")).sum(axis=1) == 1).all()
    return [labels[index] for index in output.argmax(axis=1)]


def parse_triton_config(files):
    schema = requirements.require_module("tritonclient.grpc.model_config_pb2")
    return text_format.Parse(files["config.pbtxt"], schema.ModelConfig())


def test_deepstream_labels_equal_recognizer_results(recognizer):
    images = create_rgb_images()
    expected = [result.label or "unknown" for result in recognizer.batch(images, pixels="rgb")]
    assert len(set(expected)) >= 3
    assert expected[-2:] == ["unknown"] * 2
    files = export_deepstream(recognizer.model)
    assert classify_as_nvinfer(files, images) == expected
    config, is_padded = read_nvinfer_config(files), recognizer.preprocess.fit == "pad"
    assert config.getboolean("maintain-aspect-ratio") == is_padded
    assert config.getboolean("symmetric-padding") == is_padded


def test_triton_outputs_equal_recognizer_results(recognizer):
    images, batch_size = create_rgb_images(), recognizer.model.graph.signature.batch_size
    results = recognizer.batch(images, pixels="rgb")
    outputs = run_graph(export_triton(recognizer.model)["1/model.onnx"], images, batch_size)
    assert outputs["known"].tolist() == [[result.known] for result in results]
    assert outputs["index"][:22].tolist() == [[result.index] for result in results[:22]]
    assert outputs["score"][:, 0] == pytest.approx([result.score for result in results], 1e-2, 1e-2)
    assert outputs["classes"].argmax(axis=1).tolist() == [
        r.index if r.known else 5 for r in results
    ]


def test_triton_config_matches_schema_and_graph(recognizer):
    files = export_triton(recognizer.model)
    config, graph = parse_triton_config(files), onnx.load_from_string(files["1/model.onnx"]).graph
    is_batched = recognizer.model.graph.signature.batch_size is None
    assert config.backend == "onnxruntime"
    assert config.HasField("dynamic_batching") == (config.max_batch_size > 0) == is_batched
    assert config.parameters["preprocess"].string_value == str(recognizer.preprocess)
    data_types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    tensors = zip([*config.input, *config.output], [*graph.input, *graph.output], strict=True)
    for declared, actual in tensors:
        tensor_type = actual.type.tensor_type
        type_name = TensorProto.DataType.Name(tensor_type.elem_type).replace("FLOAT", "FP32")
        assert (declared.name, data_types[declared.data_type].name) == (
            actual.name,
            f"TYPE_{type_name}",
        )
        assert declared.dims, "Triton rejects empty dims"
        assert [0] * is_batched + [*declared.dims] == [d.dim_value for d in tensor_type.shape.dim]
    (labeled,) = (output for output in config.output if output.label_filename)
    assert files[labeled.label_filename].decode().splitlines() == [*"01234", "unknown"]
    assert labeled.dims[-1] == 6


def list_exported_graphs(model):
    deepstream_files = export_deepstream(model)
    return [
        export_onnx(model).SerializeToString(),
        deepstream_files[read_nvinfer_config(deepstream_files)["onnx-file"]],
        export_triton(model)["1/model.onnx"],
    ]


def build_tensorrt_plan(graph, model):
    requirements.require_module("tensorrt_rtx")
    from lcsdk.backends.tensorrt import adapter

    profiles = [] if model.graph.signature.batch_size else [adapter.BatchProfile(1, 4, 32)]
    return adapter.build_engine(graph, "fp32", profiles).plan


def test_tensorrt_builds_every_format(recognizer):
    for graph in list_exported_graphs(recognizer.model):
        assert build_tensorrt_plan(graph, recognizer.model)


def test_tensorrt_builds_every_score(tmp_path):
    path = synthetic.save_model(synthetic.build_small_network(130), tmp_path / "model.onnx")
    with lcsdk.Recognizer(path, device="cpu", preprocess="imagenet", score="nearest") as calibrated:
        calibrated.calibrate(synthetic.create_scenes(100), false_reject=0.4)
    for score in ALL_SCORES:
        model = load_model(calibrated.model, tmp_path, score=score, threshold=0)
        assert build_tensorrt_plan(export_onnx(model).SerializeToString(), model)


def test_trained_model_exports_background_apart_from_unknown(tmp_path):
    backbone = synthetic.save_model(training_data.build_embedding_model(), tmp_path / "cells.onnx")
    with lcsdk.train(
        training_data.write_classes(tmp_path / "images", "a;b", "Lemon", "Pear"),
        background=training_data.write_images(tmp_path / "empty", "tray"),
        backbone=backbone,
        preprocess="unit",
        device="cpu",
    ) as trained:
        kinds = "a;b", "Pear", "tray", "shoe"
        images = np.stack([training_data.create_image(kind, 0, noise=5) for kind in kinds])[
            :, ::2, ::2
        ]
        results, model = trained.batch(images, pixels="rgb"), trained.model
    assert [result.label for result in results] == ["a;b", "Pear", None, None]
    labels = classify_as_nvinfer(export_deepstream(model), images)
    assert labels == ["a\\u003bb", "Pear", "(background)", "unknown"]
    files = export_triton(model)
    background = run_graph(files["1/model.onnx"], images)["background"][:, 0]
    assert background.tolist() == [result.background for result in results] == [0, 0, 1, 0]
    assert all(build_tensorrt_plan(graph, model) for graph in list_exported_graphs(model))
    assert parse_triton_config(files).output[-1].name == "background"


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_constant_gives_unknown_after_folding(color_recognizer, value):
    calibration = replace(color_recognizer.model.calibrations["fp32"], thresholds={"exp": -1e30})
    model = replace(color_recognizer.model, calibrations={"fp32": calibration})
    exported = build_pixel_graph(model, np.float32, "nchw", classes_only=True)
    images = np.random.default_rng(0).uniform(0, 255, (2, 3, 16, 16)).astype(np.float32)
    assert not run_graph(exported.SerializeToString(), images)["classes"][:, -1].any()

    editor = editing.GraphEditor(exported.graph)
    editor.detach_output(producer := editing.map_producers(exported.graph)[LOGITS])
    factors = (editor.add_constant(row, np.float32) for row in ([0, value, 0], [1, 1, 1]))
    editor.add_node("Add", producer.output[0], editor.add_node("Mul", *factors), output=LOGITS)
    editing.sort_and_prune_graph(exported.graph)
    assert run_graph(exported.SerializeToString(), images)["classes"].tolist() == [[0, 0, 0, 1]] * 2


@given(st.lists(st.text(st.characters() | st.sampled_from(";\n\r\0\ud800")), min_size=1))
def test_any_label_keeps_its_index(labels):
    (line,) = format_label_file(labels, ";").decode().splitlines()
    for names in line.split(";"), format_label_file(labels, "\n").decode().splitlines():
        assert len(names) == len(labels) + 1
        for name, label in zip(names, labels, strict=False):
            assert name == label or ";" in label or not label.isprintable()


def test_label_file_escapes_separators_and_keeps_unknown_distinct():
    labels = ["a;b", "c\nd", "Unknown", "มะนาว"]
    assert format_label_file(labels, ";").decode() == (
        "a\\u003bb;c\\u000ad;Unknown;มะนาว;unknown (rejected)\n"
    )
    assert format_label_file(labels, "\n").startswith(b"a;b\nc\\u000ad\n")


@pytest.mark.parametrize(
    ("source", "expected"),
    [("a/my shop.LCSDK", "my_shop"), ("timm:resnet18.a1", "timm_resnet18_a1"), ("..", "model")],
)
def test_triton_name_is_one_safe_path_component(source, expected):
    assert get_triton_name(source) == expected


@pytest.mark.parametrize("roi", [None, Roi((300, 100, 800, 1000), (1920, 1080))])
def test_advised_crop_is_what_the_kernel_reads(tmp_path, roi):
    recipe, graph = (
        Preprocess(224, "crop", 0.8, scale=1),
        synthetic.build_color_model(shape=("N", 3, 224, 224)),
    )
    path = synthetic.save_model(graph, tmp_path / "model.onnx")
    model = replace(
        load_model(path, tmp_path, preprocess=recipe, score="exp", threshold=0), roi=roi
    )
    left, top, width, height = compute_source_crop(model, 1920, 1080)
    assert (
        f"src-crop={left}:{top}:{width}:{height}"
        in export_deepstream(model)["config_infer.txt"].decode()
    )
    y, x = np.mgrid[:1080, :1920]
    image = np.uint8(np.stack([x / 8, y / 5, x * 0], axis=2))
    frame = load_frame(image, "rgb")
    expected, actual = np.empty((2, 224, 224, 3), np.float32)
    _native.preprocess(
        *(roi.crop_frame(frame) if roi else frame), recipe.to_native("nhwc", "float32"), expected, 1
    )
    cropped = load_frame(image[top : top + height, left : left + width], "rgb")
    _native.preprocess(*cropped, Preprocess(224, scale=1).to_native("nhwc", "float32"), actual, 1)
    np.testing.assert_allclose(actual, expected, atol=2)


@pytest.fixture
def export(color_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(export_format, *flags):
        arguments = ["export", "--model", str(color_model_path), *synthetic.COLOR_FLAGS]
        return CliRunner().invoke(
            main, [*arguments, "--format", export_format, "-o", "out", *flags]
        )

    return run


def read_files(directory="out"):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_new_threshold_renames_deepstream_engine_and_removes_old_graph(export):
    assert export("deepstream").exit_code == 0
    before = read_nvinfer_config(read_files())
    assert export("deepstream", "--threshold", "5").exit_code == 0
    after = read_nvinfer_config(files := read_files())
    assert after["model-engine-file"] != before["model-engine-file"]
    assert set(files) == {after["onnx-file"], "labels.txt", "config_infer.txt", "lcsdk.sha256"}


def test_triton_repository_keeps_other_models(export, color_model_path):
    Path("out/other").mkdir(parents=True)
    Path("out/other/config.pbtxt").write_text("unrelated")
    assert export("triton").exit_code == 0
    names = "1/model.onnx", "config.pbtxt", "labels.txt", "lcsdk.sha256"
    expected = {"other/config.pbtxt", *(f"{color_model_path.stem}/{name}" for name in names)}
    assert set(read_files()) == expected


def test_edited_file_is_replaced_only_with_overwrite(export):
    export("deepstream")
    with Path("out/config_infer.txt").open("a") as config:
        config.write("interval=2\n")
    before = read_files()
    assert "--overwrite" in export("deepstream", "--threshold", "5").output
    assert read_files() == before
    assert export("deepstream", "--threshold", "5", "--overwrite").exit_code == 0
    assert b"interval" not in read_files()["config_infer.txt"]


def test_export_never_replaces_its_label_file(export):
    Path("out").mkdir()
    Path("out/labels.txt").write_text("a\nb\nc\n")
    result = export("deepstream", "--labels", "out/labels.txt", "--overwrite")
    assert "would destroy an input" in result.output
    assert read_files() == {"labels.txt": b"a\nb\nc\n"}


def test_directory_format_rejects_file_as_output(export):
    Path("out").write_text("unrelated")
    for export_format in "deepstream", "triton":
        assert export(export_format, "--overwrite").exit_code != 0
    assert Path("out").read_text() == "unrelated"


@pytest.mark.parametrize(
    ("filter_name", "expected"), [("nearest", 0), ("linear", 1), ("antialias", 3), ("bicubic", 3)]
)
def test_deepstream_config_maps_every_filter(color_model_path, tmp_path, filter_name, expected):
    recipe = f"unit,filter={filter_name}"
    model = load_model(color_model_path, tmp_path, preprocess=recipe, score="exp", threshold=0)
    assert read_nvinfer_config(export_deepstream(model)).getint("scaling-filter") == expected
