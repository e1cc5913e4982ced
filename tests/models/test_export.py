import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import lcsdk
from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.cli import main
from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS, Signature
from lcsdk.graph.editing import upgrade_opset
from lcsdk.graph.node_builder import NodeBuilder
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import Roi
from lcsdk.images.samples import SAMPLES
from lcsdk.models.export import export_onnx
from lcsdk.models.export_contrast import add_contrast
from lcsdk.scoring.decision import SCORES
from tests.support import requirements, synthetic


def assert_same_decisions(exported, recognizer, images):
    onnx.checker.check_model(exported, full_check=True)
    signature = recognizer.model.graph.signature
    inputs = np.empty(signature.get_input_shape(len(images)), np.float32)
    for image, row in zip(images, inputs, strict=True):
        _native.preprocess(
            *load_frame(image), recognizer.preprocess.to_native("nchw", "float32"), row, 1
        )
    session = onnx_runtime.open_session(exported.SerializeToString())
    index, score, known = session.run(["index", "score", "known"], {"image": inputs})
    results = recognizer.batch(images)
    assert index.tolist() == [result.index for result in results]
    assert score.tolist() == pytest.approx([result.score for result in results], 1e-3, 1e-3)
    assert known.tolist() == [result.known for result in results]
    assert 0 < known.sum() < len(known)

    inputs[0, 0, 0, 0], inputs[1] = np.nan, np.nan
    assert not session.run(["known"], {"image": inputs})[0][:2].any()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("classes", "opset"), [(2, 13), (130, 18)])
def test_every_score_matches_kernels(tmp_path, score, classes, opset):
    path = synthetic.save_model(
        upgrade_opset(synthetic.build_small_network(classes), opset), tmp_path / "m.onnx"
    )
    recognizer = lcsdk.Recognizer(path, device="cpu", preprocess="imagenet", score=score)
    recognizer.calibrate(synthetic.create_scenes(100), false_reject=0.4)
    blanks = [np.full((48, 64, 3), color, np.uint8) for color in (0, 255, (0, 200, 0))]
    assert_same_decisions(
        export_onnx(recognizer.model), recognizer, synthetic.create_scenes(30, 500) + blanks
    )


def test_command_writes_equivalent_graph(run_cli, resnet18, tmp_path):
    assert run_cli("export", "-o", tmp_path / "out.onnx").returncode == 0
    with pytest.raises(lcsdk.Error, match="give lcsdk the bundle"):
        lcsdk.Recognizer(tmp_path / "out.onnx")
    fp32_recognizer = lcsdk.Recognizer(resnet18.model, device="cpu", precision="fp32")
    assert_same_decisions(
        onnx.load(tmp_path / "out.onnx"), fp32_recognizer, list(find_images(SAMPLES))
    )


@pytest.fixture(scope="module", params=["exp", "softmax", "nearest"])
def unguarded_model(request, color_model_path):
    """The threshold rejects nothing, so only the finiteness and blank checks can."""
    recognizer = lcsdk.Recognizer(
        color_model_path, device="cpu", preprocess="unit", score=request.param
    )
    recognizer.calibrate(synthetic.create_scenes(100), false_reject=0.4)
    calibration = replace(recognizer.model.calibrations["fp32"], thresholds={request.param: -1e30})
    return replace(recognizer.model, calibrations={"fp32": calibration}, min_contrast=0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_tensor_is_never_known_after_optimization(unguarded_model, value):
    exported = export_onnx(unguarded_model)
    assert not any(n.op_type == "Sub" and len(set(n.input)) == 1 for n in exported.graph.node)
    # Corrupt one element of the second row, in the last tensor that the score reads.
    tensor_name = FEATURES if unguarded_model.get_rule("fp32").statistics else LOGITS
    editor = editing.GraphEditor(exported.graph)
    producer = editing.map_producers(exported.graph)[tensor_name]
    editor.detach_output(producer)
    offsets = editor.add_constant([[0, 0, 0], [0, value, 0]], np.float32)
    editor.add_node("Add", producer.output[0], offsets, output=tensor_name)
    editing.sort_and_prune_graph(exported.graph)
    session = onnx_runtime.open_session(exported.SerializeToString(), optimize=True)
    images = np.random.default_rng(0).random((2, 3, 16, 16), np.float32)
    score, known = session.run(["score", "known"], {"image": images})
    assert known.tolist() == [True, False]
    assert np.isnan(score).tolist() == [False, True]


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_tensorrt_parses_export(unguarded_model, fit):
    model = replace(unguarded_model, preprocess=replace(unguarded_model.preprocess, fit=fit))
    tensorrt = requirements.require_module("tensorrt_rtx")
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(0)
    parser = tensorrt.OnnxParser(network, logger)
    assert parser.parse(export_onnx(model).SerializeToString()), parser.get_error(0)
    assert [network.get_output(n).name for n in range(3)] == ["index", "score", "known"]


def test_command_records_and_prints_roi(color_recognizer, tmp_path, monkeypatch):
    assert "roi" not in {entry.key for entry in export_onnx(color_recognizer.model).metadata_props}
    model = replace(color_recognizer.model, roi=Roi((5, 10, 45, 40), (64, 48)))
    monkeypatch.setattr("lcsdk.cli.export.load_model", lambda *_, **__: model)
    result = CliRunner().invoke(main, ["export", "-o", str(tmp_path / "out.onnx")])
    assert "cropped to the ROI 5,10,45,40 of a 64 x 48 frame" in result.output
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "out.onnx").metadata_props}
    assert json.loads(metadata["roi"]) == {"box": [5, 10, 45, 40], "frame_size": [64, 48]}


def compute_exported_contrast(frames, recipe, layout="nchw", channels=3):
    """Return the contrast of each RGB frame from the ONNX nodes, and from the kernels."""
    signature = Signature("float32", layout, channels, *recipe.input_size, 2, 0, None)
    model = synthetic.build_model(lambda editor, image: [], signature.get_input_shape("N"))
    ops = NodeBuilder(model)
    ops.editor.add_node("Identity", "image", output=INPUT)
    model.graph.output.append(
        editing.make_value_info(add_contrast(ops, signature, recipe), np.float32, None)
    )
    inputs = np.empty(signature.get_input_shape(len(frames)), np.float32)
    expected = [
        _native.preprocess(*load_frame(frame, "rgb"), recipe.to_native(layout, "float32"), row, 1)
        for frame, row in zip(frames, inputs, strict=True)
    ]
    (actual,) = onnx_runtime.open_session(model.SerializeToString()).run(None, {"image": inputs})
    return actual[:, 0].tolist(), expected


@pytest.fixture(scope="module")
def covered_frames():
    overlays = "timestamp", "two lines", "center", "vertical", "light leak"
    return [synthetic.create_covered_frame(overlay) for overlay in overlays]


@pytest.fixture(scope="module")
def low_contrast_images():
    """Each image from full contrast down to none, which crosses the limit on detail."""
    images = [np.asarray(Image.open(path).convert("RGB")) for path in find_images(SAMPLES)]
    return [image // divisor + 8 for image in images for divisor in (1, 4, 6, 8, 11, 16, 24, 64)]


@pytest.mark.parametrize(
    ("recipe", "layout", "channels"),
    [
        ("imagenet,size=224", "nchw", 3),
        ("caffe,size=45x99", "nhwc", 3),
        ("unit,size=28,order=gray", "nchw", 1),
        ("inception,size=12", "nchw", 3),
        ("unit,size=6", "nchw", 3),
        ("imagenet,size=99,fit=pad", "nchw", 3),
        ("raw,size=30,fit=pad", "nhwc", 3),
    ],
)
def test_contrast_matches_kernels(covered_frames, low_contrast_images, recipe, layout, channels):
    frames = covered_frames + low_contrast_images
    frames += [frame.transpose(1, 0, 2) for frame in frames]
    actual, expected = compute_exported_contrast(frames, Preprocess.parse(recipe), layout, channels)
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_text_on_pure_black_has_no_contrast(covered_frames, fit):
    frames = [np.where(frame > 128, frame, 0) for frame in covered_frames[:4]]
    assert compute_exported_contrast(frames, Preprocess(96, fit)) == ([0] * 4, [0] * 4)


def test_uncalibrated_export_rejects_covered_lens(color_model_path, covered_frames):
    settings = {**synthetic.COLOR_SETTINGS, "threshold": -1e30}
    recognizer = lcsdk.Recognizer(color_model_path, device="cpu", **settings)
    assert all(result.blank for result in recognizer.batch(covered_frames))
    assert_same_decisions(
        export_onnx(recognizer.model), recognizer, synthetic.create_scenes(3) + covered_frames
    )
