import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image

import lcsdk
from lcsdk.adapters import onnx_runtime
from lcsdk.evaluation.attacks import generation
from lcsdk.evaluation.study import run_study
from lcsdk.graph.definition import INPUT, LOGITS
from lcsdk.images.samples import SAMPLES
from tests.support import requirements, synthetic

X = "the image"
SHAPE = (2, 4, 7, 6)


def create_floats(*shape):
    return np.random.default_rng(len(shape)).uniform(0.5, 2, shape).astype(np.float32)


def create_ints(*values):
    return np.array(values, np.int64)


def create_case(op, *inputs, opset=20, **attributes):
    """An input that is itself a tuple is another node."""
    return op, inputs or (X,), attributes, opset


POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
POSITIVE = create_case("Abs")
CASES = [
    *map(
        create_case, ["Abs", "Dropout", "Elu", "Erf", "Exp", "Flatten", "Gelu", "GlobalAveragePool"]
    ),
    *map(
        create_case, ["GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Neg"]
    ),
    *map(
        create_case, ["Reciprocal", "Relu", "Sigmoid", "Softmax", "Softplus", "Tanh", "Transpose"]
    ),
    *(
        create_case(op, X, create_floats(6))
        for op in ["Add", "Div", "Max", "Min", "Mul", "PRelu", "Sub", "Sum"]
    ),
    *(create_case(op, POSITIVE) for op in ["Ceil", "Floor", "Log", "Sqrt"]),
    *(
        create_case(f"Reduce{kind}", X, create_ints(1, -1), keepdims=0)
        for kind in ["L2", "Max", "Mean", "Sum"]
    ),
    *(
        create_case(op, **POOL, **window)
        for op in ["AveragePool", "MaxPool"]
        for window in (
            {"pads": [1, 0, 0, 1]},
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER"},
            {"pads": [1, 1, 0, 0], "ceil_mode": 1},
        )
    ),
    create_case("AveragePool", **POOL, pads=[1, 1, 1, 1], count_include_pad=1),
    create_case(
        "BatchNormalization",
        X,
        create_floats(4),
        -create_floats(4),
        create_floats(4) / 3,
        create_floats(4),
        epsilon=0.1,
    ),
    create_case(
        "Cast",
        create_case("Div", create_case("Shape", start=1), create_ints(-2)),
        to=TensorProto.FLOAT,
    ),
    create_case(
        "Cast", create_case("Mod", create_case("Shape"), create_ints(4)), to=TensorProto.FLOAT
    ),
    create_case("Clip", min=-0.5, max=1.0, opset=9),
    create_case("Clip", X, "", np.float32(0.5)),
    create_case("Concat", X, POSITIVE, axis=-2),
    create_case(
        "Add", X, create_case("Constant", None, value=numpy_helper.from_array(create_floats(6)))
    ),
    create_case(
        "ConstantOfShape", create_case("Shape"), value=numpy_helper.from_array(create_floats(1))
    ),
    create_case(
        "Conv",
        X,
        create_floats(6, 2, 3, 3),
        create_floats(6),
        group=2,
        pads=[2, 0, 1, 1],
        dilations=[2, 1],
    ),
    create_case("Conv", X, create_floats(3, 4, 2, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    create_case(
        "DequantizeLinear",
        create_case("QuantizeLinear", X, create_floats(4) / 100, np.int8([1, -9, 0, 4])),
        create_floats(4),
        np.int8([1, -9, 0, 4]),
    ),
    create_case("Expand", X, create_ints(3, 1, 1, 1, 1)),
    create_case("Gather", X, create_ints([0, -1], [2, 2]), axis=2),
    create_case("Gelu", approximate="tanh"),
    create_case(
        "Gemm",
        create_case("Flatten"),
        create_floats(3, 168),
        create_floats(3),
        transB=1,
        alpha=0.5,
        beta=2.0,
    ),
    create_case("InstanceNormalization", X, create_floats(4), -create_floats(4)),
    create_case("LRN", size=3, alpha=0.5, bias=2.0),
    create_case("LayerNormalization", X, create_floats(7, 6), create_floats(7, 6), axis=2),
    create_case("MatMul", X, create_floats(6, 2)),
    create_case("Pad", pads=[0, 0, 1, 2, 0, 1, 0, 3], value=2.0, opset=9),
    create_case("Pad", X, create_ints(1, 2, 3, 0), "", create_ints(2, 3), mode="reflect"),
    create_case("Pow", X, np.float32(2)),
    create_case("ReduceMean", axes=[2, 3], opset=13),
    create_case("Reshape", X, create_ints(0, -1, 3)),
    create_case(
        "Slice",
        X,
        create_ints(1, -1),
        create_ints(2**62, -(2**62)),
        create_ints(1, 3),
        create_ints(2, -1),
    ),
    create_case("Slice", starts=[0, 1], ends=[1, 3], opset=9),
    create_case("Softmax", axis=2, opset=11),
    create_case("Split", X, create_ints(4), axis=1),
    create_case("Squeeze", create_case("Unsqueeze", X, create_ints(-1, 1)), create_ints(1)),
    create_case("Transpose", perm=[0, 2, 3, 1]),
    *(
        create_case("Where", create_case(op, X, POSITIVE), X, create_floats(6))
        for op in ["Equal", "Greater", "Less"]
    ),
]


@pytest.fixture(scope="module")
def torch():
    return requirements.require_module("torch")


def create_torch_graph(model):
    from lcsdk.evaluation.attacks.torch_graph import TorchGraph

    return TorchGraph(model)


def build_operator_model(test_case):
    def add_nodes(editor, node, output=None):
        if isinstance(node, str):
            return INPUT if node == X else ""
        if not isinstance(node, tuple):
            return editor.add_constant(node)
        op, inputs, attributes, _ = node
        sources = [add_nodes(editor, source) for source in inputs if source is not None]
        return editor.add_node(op, *sources, output=output, **attributes)

    model = synthetic.build_model(
        lambda editor, _: add_nodes(editor, test_case, LOGITS), SHAPE, opset=test_case[3]
    )
    model.graph.input[0].name = INPUT
    graph = SimpleNamespace(
        read=model.SerializeToString, signature=SimpleNamespace(batch_size=None)
    )
    return SimpleNamespace(name="synthetic", graph=graph)


@pytest.mark.parametrize("test_case", CASES, ids=lambda test_case: test_case[0])
def test_operator_matches_onnx_runtime(torch, test_case):
    model = build_operator_model(test_case)
    image = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    (expected,) = onnx_runtime.open_session(model.graph.read(), 1, False).run(None, {INPUT: image})
    actual = create_torch_graph(model)(torch.from_numpy(image)).numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_every_operator_has_a_case(torch):
    from lcsdk.evaluation.attacks.operators import OPERATORS

    def list_operators(node):
        return {node[0]}.union(
            *(list_operators(part) for part in node[1] if isinstance(part, tuple))
        )

    assert set().union(*map(list_operators, CASES)) == set(OPERATORS)


def test_unsupported_operator_raises_with_its_name(torch):
    with pytest.raises(lcsdk.Error, match="not supported: Cos, Sin"):
        create_torch_graph(build_operator_model(create_case("Sin", create_case("Cos"))))
    with pytest.raises(lcsdk.Error, match="the operator AveragePool is not supported"):
        create_torch_graph(
            build_operator_model(create_case("AveragePool", **POOL, dilations=[2, 2]))
        )(torch.ones(SHAPE))


def assert_targets_reached(recognizer, directory, count):
    saved = sorted(directory.rglob("*.png"))
    assert len(saved) == count
    logits = recognizer.logits(saved)
    assert logits.argmax(axis=1).tolist() == [int(path.parent.name) for path in saved]
    assert (lcsdk.cognizance(logits, "softmax") >= 0.9).all()


@pytest.mark.parametrize(
    ("path", "recipe"),
    [
        ("traffic_signs/gtsrb_model.onnx", "unit"),
        ("hemlock_cherry/onnx12.onnx", "raw,order=bgr"),
        ("mnist/mnist.onnx", "unit,fit=crop,crop_fraction=0.85"),
        ("mnist/mnist_fp16.onnx", "unit,fit=pad,filter=nearest"),
        ("waste/model.onnx", "imagenet"),
        ("text_direction/ch_ppocr_mobile_v2.0_cls_infer.onnx", "inception,order=bgr,size=48x192"),
    ],
)
def test_saved_fooling_images_reach_target_on_third_party_models(
    torch, data_directory, tmp_path, path, recipe
):
    with lcsdk.Recognizer(
        data_directory / "data/models" / path, preprocess=recipe, device="cpu"
    ) as model:
        optimizer, random = generation.create_attack_optimizer(model), np.random.default_rng(0)
        generation.save_attack_images(
            generation.generate_fooling_images(optimizer, 2, 2, random), tmp_path
        )
        assert_targets_reached(model, tmp_path, 2)


def test_quantized_model_raises_with_its_operators(torch, data_directory):
    path = data_directory / "data/models/waste/model_int8.onnx"
    with (
        lcsdk.Recognizer(path, preprocess="imagenet", device="cpu") as model,
        pytest.raises(lcsdk.Error, match=r"QLinearConv.* before it was quantized"),
    ):
        generation.create_attack_optimizer(model)


def test_adversarial_image_reaches_target_with_small_change(torch, resnet18, tmp_path):
    optimizer = generation.create_attack_optimizer(resnet18)
    original = optimizer.load_resized_image(SAMPLES / "cat.jpg")
    (adversarial,) = optimizer.optimize_images([original], [404], 1)
    assert 0 < np.abs(adversarial.astype(int) - original).mean() < 3
    generation.save_attack_images([generation.AttackImage(adversarial, 404)], tmp_path)
    assert_targets_reached(resnet18, tmp_path, 1)


def test_command_generates_saves_and_detects_attack_images(
    torch, run_cli, color_recognizer, color_model_path, dataset_directories, tmp_path
):
    process = run_cli(
        *(
            "evaluate",
            "--model",
            color_model_path,
            "--device",
            "cpu",
            *synthetic.COLOR_FLAGS,
            "--json",
        ),
        *(
            "--known",
            dataset_directories[0],
            "--unknown",
            dataset_directories[1],
            "--fooling",
            9,
            "--adversarial",
            10,
        ),
        *("--save-images", tmp_path, "--report", tmp_path / "report.html"),
    )
    assert process.returncode == 0, process.stderr
    assert_targets_reached(color_recognizer, tmp_path / "fooling", 9)
    assert_targets_reached(color_recognizer, tmp_path / "adversarial", 10)
    assert [len(list(f.iterdir())) for f in (tmp_path / "fooling").iterdir()] == [3, 3, 3]
    with Image.open(next(tmp_path.glob("fooling/*/*.png"))) as saved:
        assert saved.mode == "RGB"
    document = json.loads(process.stdout)
    assert document["detection"]["adversarial"]["correct"]["exp"]["auroc"] > 0.9
    assert document["cases"][0]["fooling"] == round(0.3 * document["cases"][0]["known"])
    assert "Finding adversarial images" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_unconverged_images_are_omitted_and_counted(torch, dataset_directories, tmp_path):
    def add_scaled_logits(editor, image):
        return editor.add_node(
            "Mul", synthetic.add_color_logits(editor, image), editor.add_constant(0.01, "f4")
        )

    path = synthetic.save_model(
        synthetic.build_model(add_scaled_logits, (1, 3, 16, 16)), tmp_path / "scaled.onnx"
    )
    with lcsdk.Recognizer(path, preprocess="unit", device="cpu") as recognizer:
        study = run_study(recognizer, *dataset_directories, fooling=2)
    assert any(note.startswith("2 of the 2 fooling images never reached") for note in study.notes)
    assert not study.detection


def test_missing_pytorch_raises_with_install_command(
    color_recognizer, dataset_directories, monkeypatch
):
    monkeypatch.delitem(sys.modules, "lcsdk.evaluation.attacks.optimizer", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run_study(color_recognizer, *dataset_directories).cases
    with pytest.raises(lcsdk.Error, match="pip install torch"):
        run_study(color_recognizer, *dataset_directories, fooling=1)
