import csv

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto

import lcsdk
from lcsdk.cli import main
from lcsdk.errors import ModelError
from lcsdk.graph import editing
from lcsdk.images.samples import SAMPLES
from lcsdk.models.onnx_import import import_onnx
from tests.support import synthetic
from tests.support.synthetic import add_color_logits, create_frame

FRAMES = [create_frame(color, seed=n) for n, color in enumerate((*synthetic.COLORS, "gray"))]

THIRD_PARTY_MODELS = [
    ("traffic_signs/gtsrb_model.onnx", "unit", "labels.txt", "top1_gtsrb_model", True),
    ("hemlock_cherry/onnx12.onnx", "raw,order=bgr", None, "top1_onnx12", True),
    ("mnist/mnist.onnx", "unit", "labels.txt", "top1_mnist", True),
    ("mnist/mnist_fp16.onnx", "unit", "labels.txt", "top1_mnist_fp16", True),
    ("waste/model.onnx", "imagenet,fit=stretch", "model_info.json", "top1_model", True),
    ("waste/model_int8.onnx", "imagenet,fit=stretch", "model_info.json", "top1_model_int8", False),
    (
        "text_direction/ch_ppocr_mobile_v2.0_cls_infer.onnx",
        "inception,order=bgr,size=48x192",
        "labels.txt",
        "top1_cls",
        True,
    ),
]


@pytest.mark.parametrize(("file", "recipe", "labels", "column", "has_head"), THIRD_PARTY_MODELS)
def test_third_party_model_matches_expected_labels(
    data_directory, file, recipe, labels, column, has_head
):
    path = data_directory / "data/models" / file
    labels = labels and path.parent / labels
    recognizer = lcsdk.Recognizer(path, preprocess=recipe, labels=labels, score="exp", threshold=0)
    rows = list(csv.DictReader((path.parent / "expected.csv").read_text().splitlines()))
    samples = [path.parent / "samples" / row["sample"] for row in rows]
    results = recognizer.batch(samples)
    mismatch_count = sum(r.closest != row[column] for r, row in zip(results, rows, strict=True))
    assert mismatch_count <= (1 if "int8" in file else 0)  # int8 rounding depends on the CPU
    assert recognizer.model.graph.signature.batch_size is None
    assert (recognizer.model.graph.head is not None) == has_head
    assert [r.score for r in results] == pytest.approx([recognizer(s).score for s in samples], 1e-2)


def compute_logits(model, tmp_path, preprocess="unit"):
    path = synthetic.save_model(model, tmp_path / "model.onnx")
    return lcsdk.Recognizer(path, device="cpu", preprocess=preprocess).logits(FRAMES)


def add_decomposed_softmax(editor, x):
    powers = editor.add_node(
        "Exp", editor.add_node("Sub", x, editor.add_node("ReduceMax", x, axes=[1]))
    )
    return editor.add_node(
        "Div", powers, editor.add_node("ReduceSum", powers, editor.add_constant([1]))
    )


def add_zip_map(editor, x):
    name = editor.add_node(
        "ZipMap", editor.add_node("Softmax", x), classlabels_strings=synthetic.COLORS
    )
    editor.graph.node[-1].domain = "ai.onnx.ml"
    return name


POSTPROCESSORS = {
    "softmax": lambda e, x: e.add_node("Softmax", x),
    "log softmax": lambda e, x: e.add_node("LogSoftmax", x),
    "log of softmax": lambda e, x: e.add_node("Log", e.add_node("Softmax", x)),
    "twice": lambda e, x: e.add_node("Softmax", e.add_node("Softmax", x)),
    "percent": lambda e, x: e.add_node(
        "Mul", e.add_node("Softmax", x), e.add_constant(100, np.float32)
    ),
    "argmax": lambda e, x: e.add_node("ArgMax", x, axis=1),
    "sigmoids": lambda e, x: e.add_node("Sigmoid", x),
    "reshaped": lambda e, x: e.add_node(
        "Softmax", e.add_node("Reshape", x, e.add_constant([-1, 3, 1, 1])), axis=1
    ),
    "squeezed": lambda e, x: e.add_node("Squeeze", x),
    "decomposed": add_decomposed_softmax,
    "zip map": add_zip_map,
    "both": lambda e, x: [e.add_node("Softmax", x), e.add_node("ArgMax", x, axis=1), x],
    "with features": lambda e, x: [e.graph.node[-1].input[0], x],
}


@pytest.mark.parametrize("ending", POSTPROCESSORS)
def test_logits_are_recovered_before_postprocessing(color_recognizer, tmp_path, ending):
    model = synthetic.build_model(
        lambda editor, image: POSTPROCESSORS[ending](editor, add_color_logits(editor, image))
    )
    np.testing.assert_allclose(
        compute_logits(model, tmp_path), color_recognizer.logits(FRAMES), atol=1e-5
    )
    head = import_onnx(tmp_path / "model.onnx").graph.head
    np.testing.assert_allclose(head.weight, synthetic.COLOR_WEIGHT)
    np.testing.assert_allclose(head.bias, synthetic.COLOR_BIAS, atol=1e-4)


def test_input_layout_and_dtype_are_inferred(color_recognizer, tmp_path):
    def build_keras_style(editor, image):
        return add_color_logits(editor, editor.add_node("Transpose", image, perm=[0, 3, 1, 2]))

    def build_with_cast(editor, image):
        floats = editor.add_node("Cast", image, to=TensorProto.FLOAT)
        return add_color_logits(
            editor, editor.add_node("Div", floats, editor.add_constant(255, np.float32))
        )

    expected = color_recognizer.logits(FRAMES)
    actual = [compute_logits(synthetic.build_model(build_keras_style, ("N", 16, 16, 3)), tmp_path)]
    for dtype in np.uint8, np.float16, np.float64:
        actual.append(
            compute_logits(synthetic.build_model(build_with_cast, dtype=dtype), tmp_path, "raw")
        )
    actual.append(
        compute_logits(
            synthetic.build_color_model(shape=("N", 3, "H", "W")), tmp_path, "unit,size=16"
        )
    )
    np.testing.assert_allclose(actual, [expected] * len(actual), atol=1e-4)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("can_be_dynamic", [True, False])
def test_fixed_batch_size_becomes_dynamic_if_possible(
    color_recognizer, tmp_path, batch, can_be_dynamic
):
    def build(editor, image):
        if not can_be_dynamic:
            image = editor.add_node("Reshape", image, editor.add_constant([batch * 3, 256]))
            image = editor.add_node("Reshape", image, editor.add_constant([-1, 3, 16, 16]))
        flat = editor.add_node("Reshape", image, editor.add_constant([batch, -1]))
        return add_color_logits(
            editor, editor.add_node("Reshape", flat, editor.add_constant([batch, 3, 16, 16]))
        )

    actual = compute_logits(synthetic.build_model(build, (batch, 3, 16, 16)), tmp_path)
    np.testing.assert_allclose(actual, color_recognizer.logits(FRAMES), atol=1e-5)
    assert import_onnx(tmp_path / "model.onnx").graph.signature.batch_size == (
        None if can_be_dynamic else batch
    )


@pytest.mark.parametrize("opset", [6, 7, 11, 21])
def test_logits_are_independent_of_opset(color_recognizer, tmp_path, opset):
    model = synthetic.build_color_model(opset=opset, shape=(1, 3, 16, 16))
    if opset == 6:
        model.graph.node[-1].attribute.append(onnx.helper.make_attribute("broadcast", 1))
    np.testing.assert_allclose(
        compute_logits(model, tmp_path), color_recognizer.logits(FRAMES), atol=1e-5
    )


@pytest.mark.parametrize("value", ["{0: 'red', 1: 'green', 2: 'blue'}", "red, green, blue", None])
def test_embedded_labels_are_read(tmp_path, value):
    model = synthetic.build_model(lambda e, x: add_zip_map(e, add_color_logits(e, x)))
    if value:
        model = synthetic.build_color_model()
        onnx.helper.set_model_props(model, {"names": value})
    assert import_onnx(synthetic.save_model(model, tmp_path / "m.onnx")).labels == synthetic.COLORS


def test_external_weights_outside_model_directory_are_rejected(color_recognizer, tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        synthetic.build_color_model(),
        path,
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    assert np.array_equal(
        lcsdk.Recognizer(path, device="cpu", preprocess="unit").logits(FRAMES),
        color_recognizer.logits(FRAMES),
    )

    (path.parent / "w").rename(tmp_path / "w")
    with pytest.raises(ModelError, match="external weights"):
        import_onnx(path)
    (path.parent / "w").symlink_to(tmp_path / "w")
    with pytest.raises(ModelError, match="outside"):
        import_onnx(path)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside"):
        import_onnx(path)


def add_single_sigmoid(editor, image):
    return editor.add_node(
        "Sigmoid", editor.add_node("ReduceMax", add_color_logits(editor, image), axes=[1])
    )


def add_unrecoverable_softmax(editor, image):
    return editor.add_node("Abs", editor.add_node("Softmax", add_color_logits(editor, image)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (synthetic.build_model(add_single_sigmoid), "single output"),
        (synthetic.build_model(add_unrecoverable_softmax), "logits cannot be recovered"),
        (synthetic.build_model(lambda e, x: e.add_node("Relu", x)), "not a classifier"),
        (
            synthetic.build_model(lambda e, x: e.add_node("Add", x, "loop", output="loop")),
            "computed from itself",
        ),
        (
            synthetic.build_model(lambda e, x: [add_color_logits(e, x), add_color_logits(e, x)]),
            "--output-name",
        ),
        (synthetic.build_model(lambda e, x: e.add_node("Relu", x), ("N", 20)), r"shape \(\?, 20\)"),
        (synthetic.build_model(lambda e, x: e.add_node("Identity", x), dtype=np.int64), "int64"),
        (synthetic.build_model(lambda e, x: e.add_node("NoSuchOperator", x)), "NoSuchOperator"),
        (synthetic.build_color_model(shape=("N", 3, "H", "W")), "size=224x224"),
        (synthetic.build_color_model(shape=(1, 3, 50_000, 50_000)), "limits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_model_error_names_cause(tmp_path, model, message):
    with pytest.raises(ModelError, match=f"m.onnx: .*{message}"):
        import_onnx(synthetic.save_model(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a PyTorch checkpoint", b"\xff" * 99])
def test_non_onnx_file_is_rejected(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="not an ONNX file"):
        lcsdk.Recognizer(tmp_path / "m.onnx")


def test_corrupt_file_loads_or_raises_model_error(tmp_path):
    original, rng = synthetic.build_color_model().SerializeToString(), np.random.default_rng(0)
    rejected_count = 0
    for _ in range(300):
        corrupt = np.frombuffer(original, np.uint8).copy()
        corrupt[rng.integers(len(original), size=2)] = rng.integers(128, size=2)
        (tmp_path / "m.onnx").write_bytes(corrupt.tobytes())
        try:
            import_onnx(tmp_path / "m.onnx")
        except ModelError:
            rejected_count += 1
    assert rejected_count > 100


def build_nhwc_logits(editor, image):
    return add_color_logits(editor, editor.add_node("Transpose", image, perm=[0, 3, 1, 2]))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (add_color_logits, ("batch_size", "num_channels", "height", "width")),
        (add_color_logits, (None,) * 4),
        (add_color_logits, (1, -1, 16, 16)),
        (add_color_logits, None),
        (build_nhwc_logits, ("a", "b", "d", "e")),
        (build_nhwc_logits, ("N", 16, 16, "C")),
    ],
)
def test_dynamic_channel_axis_is_inferred(color_recognizer, tmp_path, build, shape):
    actual = compute_logits(synthetic.build_model(build, shape), tmp_path, "unit,size=16")
    np.testing.assert_allclose(actual, color_recognizer.logits(FRAMES), atol=1e-5)


def add_linear(editor, features, input_width, output_width, output=None):
    weight = np.random.default_rng(output_width).normal(size=(input_width, output_width))
    return editor.add_node(
        "MatMul", features, editor.add_constant(weight, np.float32), output=output
    )


def build_flat_classifier(editor, image):
    return add_linear(editor, editor.add_node("Flatten", image), 64, 5)


@pytest.mark.parametrize("shape", [("N", "C", "H", "W"), ("N", "H", "W")])
def test_dynamic_gray_input_is_inferred(tmp_path, shape):
    path = synthetic.save_model(
        synthetic.build_model(build_flat_classifier, shape), tmp_path / "m.onnx"
    )
    assert import_onnx(path, (8, 8)).graph.signature.get_input_shape(1) == (1, 1, 8, 8)


@pytest.mark.parametrize(("size", "message"), [(8, "runs as both"), (9, r"shape \(1, 3, 9, 9\)")])
def test_dynamic_input_is_rejected_unless_one_layout_runs(tmp_path, size, message):
    path = synthetic.save_model(
        synthetic.build_model(build_flat_classifier, (None,) * 4), tmp_path / "m.onnx"
    )
    with pytest.raises(ModelError, match=message):
        import_onnx(path, (size, size))


def build_two_heads(name, ending, tags_ending, tag_count=5):
    def build(editor, image):
        logits = add_color_logits(editor, image)
        tags = add_linear(editor, editor.graph.node[-1].input[0], 3, tag_count)
        return editor.add_node(tags_ending, tags, output="tags"), editor.add_node(
            ending, logits, output=name
        )

    return synthetic.build_model(build)


@pytest.mark.parametrize(
    "heads",
    [
        ("logits", "Identity", "Sigmoid"),
        ("logits", "Identity", "Identity"),
        ("color", "Identity", "Sigmoid", 1),
        ("color", "Softmax", "LpNormalization"),
    ],
)
def test_only_plausible_head_is_selected(color_recognizer, tmp_path, heads):
    actual = compute_logits(build_two_heads(*heads), tmp_path)
    np.testing.assert_allclose(actual, color_recognizer.logits(FRAMES), atol=1e-5)


@pytest.mark.parametrize(
    "heads",
    [
        ("color", "Identity", "Identity"),
        ("color", "Identity", "Sigmoid"),
        ("color", "Identity", "Softmax"),
        ("color", "Softmax", "Softmax"),
        ("logits", "Identity", "Softmax"),
    ],
)
def test_ambiguous_heads_require_output_name(tmp_path, heads):
    path = synthetic.save_model(build_two_heads(*heads), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=rf"tags \(5 values\), {heads[0]} \(3.*--output-name"):
        import_onnx(path)
    for name, class_count in (heads[0], 3), ("tags", 5):
        assert len(lcsdk.Recognizer(path, device="cpu", output_name=name).labels) == class_count


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict"],
        ["watch", SAMPLES / "cat.jpg"],
        ["calibrate", "--known", SAMPLES, "-o", "out.lcsdk"],
        ["evaluate", "--known", SAMPLES, "--unknown", SAMPLES],
        ["build"],
        ["export", "-o", "out.onnx"],
        ["bench"],
        ["doctor"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_every_command_passes_output_name(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    synthetic.save_model(build_two_heads("color", "Identity", "Identity"), "m.onnx")
    flags = "--model", "m.onnx", "--device", "cpu", "--output-name", "typo"
    result = CliRunner().invoke(main, [*map(str, arguments), *flags])
    assert "no output 'typo' (--output-name); it has tags, color" in " ".join(result.output.split())


def test_output_name_is_rejected_for_bundle(color_recognizer, tmp_path):
    color_recognizer.save(tmp_path / "m.lcsdk")
    with pytest.raises(lcsdk.Error, match="selects an output"):
        lcsdk.Recognizer(tmp_path / "m.lcsdk", output_name="tags")


def add_layer_normalization(editor, x):
    centered = editor.add_node("Sub", x, editor.add_node("ReduceMean", x, axes=[-1]))
    variance = editor.add_node("ReduceMean", editor.add_node("Mul", centered, centered), axes=[-1])
    deviation = editor.add_node(
        "Sqrt", editor.add_node("Add", variance, editor.add_constant(1e-6, np.float32))
    )
    scaled = editor.add_node(
        "Mul", editor.add_node("Div", centered, deviation), editor.add_constant(2, "f4")
    )
    return editor.add_node("Add", scaled, editor.add_constant(1, np.float32))


def add_class_token(editor, tokens):
    return editor.add_node("Gather", tokens, editor.add_constant(0), axis=1)


def add_pooling(editor, tokens):
    return editor.add_node("ReduceMean", tokens, axes=[1], keepdims=0)


EMBEDDINGS = {
    "class token": lambda e, x: add_class_token(e, add_layer_normalization(e, x)),
    "all tokens": add_layer_normalization,
    "both": lambda e, x: [y := add_layer_normalization(e, x), add_class_token(e, y)],
    "fused": lambda e, x: e.add_node(
        "LayerNormalization", add_pooling(e, x), e.add_constant([1] * 64, "f4")
    ),
    "relu": lambda e, x: add_pooling(e, e.add_node("Relu", x)),
    "silu": lambda e, x: add_pooling(e, e.add_node("Mul", x, e.add_node("Sigmoid", x))),
    "unit length": lambda e, x: e.add_node(
        "Div", y := add_pooling(e, x), e.add_node("ReduceL2", y, axes=[1])
    ),
    "projection": lambda e, x: add_linear(e, add_pooling(e, x), 64, 10, "image_embeds"),
}


def save_backbone(build_ending, path, width=64):
    def build(editor, image):
        patches = editor.add_node("Reshape", image, editor.add_constant([-1, 48, 16]))
        return build_ending(editor, add_linear(editor, patches, 16, width))

    return synthetic.save_model(synthetic.build_model(build, opset=17), path)


@pytest.mark.parametrize("ending", EMBEDDINGS)
def test_embedding_model_is_rejected(tmp_path, ending):
    with pytest.raises(ModelError, match="embedding model"):
        import_onnx(save_backbone(EMBEDDINGS[ending], tmp_path / "m.onnx"))


@pytest.mark.parametrize("ending", ["class token", "fused", "relu", "silu", "unit length"])
def test_classifier_on_embedding_is_accepted(tmp_path, ending):
    def build_ending(editor, tokens):
        embedding = EMBEDDINGS[ending](editor, tokens)
        return embedding, add_linear(editor, embedding, 64, 32)

    assert len(import_onnx(save_backbone(build_ending, tmp_path / "m.onnx")).labels) == 32


def test_pooled_activations_are_logits_at_other_widths_or_with_labels(tmp_path):
    assert len(import_onnx(save_backbone(EMBEDDINGS["relu"], tmp_path / "a.onnx", 10)).labels) == 10
    path = save_backbone(EMBEDDINGS["relu"], tmp_path / "b.onnx", 32)
    names = tuple(f"class {index}" for index in range(32))
    assert lcsdk.Recognizer(path, device="cpu", labels=names).labels == names
    with pytest.raises(ModelError, match="embedding model"):
        lcsdk.Recognizer(path, device="cpu", labels=names[:3])


@pytest.mark.parametrize("name", ["lcsdk_features", "lcsdk_logits", "lcsdk_image"])
@pytest.mark.parametrize("role", ["input", "weight", "features", "output"])
def test_tensor_may_have_a_reserved_name(color_recognizer, tmp_path, name, role):
    def build(editor, image):
        names = {key: name if key == role else key for key in ("weight", "features", "output")}
        editor.graph.input[0].name = image = name if role == "input" else image
        weight = onnx.numpy_helper.from_array(synthetic.COLOR_WEIGHT, names["weight"])
        editor.graph.initializer.append(weight)
        editor.add_node(
            "Flatten", editor.add_node("GlobalAveragePool", image), output=names["features"]
        )
        operands = names["features"], names["weight"], editor.add_constant(synthetic.COLOR_BIAS)
        return editor.add_node("Gemm", *operands, output=names["output"], transB=1)

    actual = compute_logits(synthetic.build_model(build), tmp_path)
    np.testing.assert_allclose(actual, color_recognizer.logits(FRAMES), atol=1e-5)


def test_rename_tensors_updates_subgraph_references():
    def build(editor, image):
        nodes = [onnx.helper.make_node("Identity", ["score"], ["inner"])]
        body = onnx.helper.make_graph(
            nodes, "body", [], [editing.make_value_info("inner", "f4", None)]
        )
        editor.add_node("Identity", add_color_logits(editor, image), output="score")
        return editor.add_node("If", editor.add_constant(True), then_branch=body, else_branch=body)

    graph = synthetic.build_model(build).graph
    renamed = editing.rename_tensors(graph, ["score"])
    assert set(editing.iter_inputs(graph.node[-1])) - {graph.node[-1].input[0]} == {
        renamed["score"]
    }


@pytest.fixture
def snapshot(tmp_path):
    """A model with external weights, laid out as the Hugging Face cache does."""
    (blobs := tmp_path / "repository/blobs").mkdir(parents=True)
    (directory := tmp_path / "repository/snapshots/revision").mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "m.onnx_data", "size_threshold": 0}
    onnx.save(synthetic.build_color_model(), directory / "m.onnx", **options)
    for index, name in enumerate(["m.onnx", "m.onnx_data"]):
        (directory / name).rename(blobs / f"digest{index}")
        (directory / name).symlink_to(f"../../blobs/digest{index}")
    return directory


def test_linked_weights_are_loaded(color_recognizer, tmp_path, snapshot):
    (tmp_path / "current.onnx").symlink_to(snapshot / "m.onnx")
    (tmp_path / "m.onnx_data").write_bytes(bytes(100))  # another model's weights
    (tmp_path / "hard").mkdir()
    for name in "m.onnx", "m.onnx_data":
        (tmp_path / "hard" / name).hardlink_to((snapshot / name).resolve())
    for path in snapshot / "m.onnx", tmp_path / "current.onnx", tmp_path / "hard/m.onnx":
        actual = lcsdk.Recognizer(path, device="cpu", preprocess="unit").logits(FRAMES)
        assert np.array_equal(actual, color_recognizer.logits(FRAMES))


def test_truncated_weights_are_rejected(snapshot):
    (snapshot / "m.onnx_data").write_bytes(bytes(40))
    with pytest.raises(ModelError, match=r"m.onnx_data.*has 40 bytes.*needs 12 at offset 36"):
        import_onnx(snapshot / "m.onnx")
