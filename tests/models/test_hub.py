"""Hub names, model directories and configuration files, for models that have an ONNX file."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from huggingface_hub import HfApi, hf_hub_download

import lcsdk
from lcsdk.cli import main
from lcsdk.errors import ModelError, SettingError
from lcsdk.graph.editing import make_value_info
from lcsdk.images.dataset import read_image_directory
from lcsdk.models import download, hub, hub_conversion
from lcsdk.models.load import load_model
from tests.support import synthetic

FRAMES = [synthetic.create_frame(color) for color in synthetic.COLORS]
CONFIG = {"model_type": "vit", "id2label": {"2": "blue", "0": "red", "1": "green"}}
PREPROCESSOR = {"size": 16, "do_normalize": False}
RULE = {"device": "cpu", "score": "exp", "threshold": 4}
COMMIT = "c" * 40


def write_model_directory(directory, onnx_file="onnx/model.onnx", **save_options):
    (directory / onnx_file).parent.mkdir(parents=True, exist_ok=True)
    model = synthetic.build_color_model(shape=("N", "C", "H", "W"))
    onnx.save(model, directory / onnx_file, **save_options)
    (directory / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    (directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return directory


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the files in `server.root` as the repository shop/colors."""

    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        self.server.requests.append(path)
        files = {str(p.relative_to(root)): p for p in root.rglob("*") if p.is_file()}
        if path.startswith("/api/models/shop/colors"):
            siblings = [{"rfilename": n, "size": p.stat().st_size} for n, p in files.items()]
            body = json.dumps({"id": "shop/colors", "sha": COMMIT, "siblings": siblings}).encode()
        elif file := files.get(path.removeprefix(f"/shop/colors/resolve/{COMMIT}/")):
            body = file.read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.root, server.requests = write_model_directory(tmp_path / "repository"), []
    server.endpoint = endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    client = download._import_hub_client()
    monkeypatch.setattr(client, "model_info", HfApi(endpoint).model_info)
    monkeypatch.setattr(
        client, "hf_hub_download", lambda *a, **k: hf_hub_download(*a, **k, endpoint=endpoint)
    )
    monkeypatch.setenv("LCSDK_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


def assert_classifies_colors(source, **options):
    results = lcsdk.Recognizer(source, **RULE, **options).batch(FRAMES)
    assert tuple(result.label for result in results) == synthetic.COLORS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf:a/b-1.5", ("a/b-1.5", None, "main")),
        ("HF:a/b/onnx/c.onnx@refs/pr/1", ("a/b", "onnx/c.onnx", "refs/pr/1")),
        ("timm:resnet18.a1_in1k@refs/pr/1", ("timm/resnet18.a1_in1k", None, "refs/pr/1")),
        ("timm:timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", None, "main")),
    ],
)
def test_hub_name_is_parsed(name, expected):
    assert hub.parse_hub_name(name) == expected


@pytest.mark.parametrize("name", ["hf:", "hf:a", "hf:a/b/../c.onnx", "hf:a/b@", "timm:resnet18"])
def test_invalid_hub_name_is_rejected_with_example(name):
    with pytest.raises(SettingError, match=r"timm:resnet18\.a1_in1k"):
        hub.parse_hub_name(name)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("model.safetensors onnx/model_int8.onnx onnx/model.onnx", "onnx/model.onnx"),
        ("onnx/model.onnx onnx/text_model.onnx onnx/vision_model.onnx", "onnx/vision_model.onnx"),
        ("decided.onnx model.safetensors", "model.safetensors"),
        ("Best.ONNX best.pt", "Best.ONNX"),
    ],
)
def test_model_file_is_selected(files, expected):
    assert hub.select_model_file(files.split()) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.onnx b.onnx", r"several ONNX files \(a.onnx, b.onnx\)"),
        ("config.json pytorch_model.bin", "never loads a pickle such as pytorch_model.bin"),
        ("model.safetensors.index.json", "sharded"),
        ("cat.jpg", "no ONNX file and no model.safetensors"),
        ("model.safetensors", "no config.json"),
    ],
)
def test_unusable_directory_error_names_cause(tmp_path, files, message):
    for name in files.split():
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("source", ["", "onnx/model.onnx"])
def test_configuration_files_supply_labels_recipe_and_size(tmp_path, source):
    assert_classifies_colors(write_model_directory(tmp_path) / source)
    assert load_model(tmp_path / source, tmp_path).preprocess == lcsdk.Preprocess(16)


def test_arguments_override_configuration_files(tmp_path):
    write_model_directory(tmp_path, "m.onnx")
    model = load_model(tmp_path / "m.onnx", tmp_path, labels=list("abc"), preprocess="raw")
    assert (model.labels, str(model.preprocess)) == (tuple("abc"), "raw,size=16x16")
    assert load_model(tmp_path, tmp_path, preprocess="size=8").preprocess == lcsdk.Preprocess(8)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[1]",
        '{"architecture": "mine", "labels": ["x", "y", "z"], "size": 16}',
        '{"id2label": {"0": "a", "1": "b"}, "image_processor_type": "OwnImageProcessor"}',
        '{"id2label": 3, "image_processor_type": "ViTImageProcessor", "image_std": 0}',
        '{"architecture": "a", "pretrained_cfg": null, "image_processor_type": 1}',
    ],
)
def test_unrelated_or_invalid_configuration_is_ignored(tmp_path, content):
    path = synthetic.save_model(synthetic.build_color_model(), tmp_path / "m.onnx")
    for name in "config.json", "preprocessor_config.json":
        (tmp_path / name).write_text(content)
    model = load_model(path, tmp_path)
    assert (model.labels, model.preprocess) == (("0", "1", "2"), None)


@pytest.mark.parametrize("name", ["config.json", "onnx/model.onnx"])
def test_export_never_replaces_a_file_of_the_model_directory(tmp_path, name):
    original = (write_model_directory(tmp_path) / name).read_bytes()
    flags = "--model", tmp_path, "--score", "exp", "--threshold", 4, "--overwrite"
    result = CliRunner().invoke(main, ["export", *map(str, flags), "-o", str(tmp_path / name)])
    assert "would destroy an input" in result.output
    assert (tmp_path / name).read_bytes() == original


def test_repository_is_downloaded_once_and_only_its_model_files(mock_hub, tmp_path):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    write_model_directory(mock_hub.root, **options)
    for name in "model.safetensors", "pytorch_model.bin", "modeling.py", "onnx/model_int8.onnx":
        (mock_hub.root / name).touch()
    assert_classifies_colors("hf:shop/colors")
    downloads = {path.partition(f"{COMMIT}/")[2] for path in mock_hub.requests[1:]}
    assert downloads == {
        "config.json",
        "preprocessor_config.json",
        "onnx/model.onnx",
        "onnx/weights",
    }
    assert [path.suffix for path in (tmp_path / "cache/hub").glob("[!.]*")] == [".graph"]
    assert not list((tmp_path / "cache/hub").glob(".download*"))

    mock_hub.requests.clear()
    assert_classifies_colors("hf:shop/colors")
    assert_classifies_colors("hf:shop/colors", preprocess="unit,size=16")
    assert not mock_hub.requests
    assert load_model(
        "hf:shop/colors", tmp_path / "cache", preprocess="size=8"
    ).preprocess.size == (8, 8)


def test_cached_start_imports_neither_hub_client_nor_onnx(mock_hub, tmp_path):
    assert_classifies_colors("hf:shop/colors")
    script = (
        "import lcsdk, sys; lcsdk.Recognizer('hf:shop/colors', device='cpu');"
        "print({'huggingface_hub', 'onnx', 'filelock', 'torch'} & set(sys.modules))"
    )
    environment = os.environ | {"HF_ENDPOINT": mock_hub.endpoint}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output == b"set()\n"


def test_corrupt_cached_graph_is_downloaded_again(mock_hub, tmp_path):
    expected = load_model("hf:shop/colors", tmp_path).graph.read()
    (path,) = tmp_path.glob("hub/*.graph")
    path.write_bytes(path.read_bytes().replace(b"GlobalAveragePool", b"GlobalAveragePooL"))
    assert load_model("hf:shop/colors", tmp_path).graph.read() == expected


def test_file_in_name_selects_among_onnx_files(mock_hub):
    (mock_hub.root / "onnx/model.onnx").rename(mock_hub.root / "onnx/a.onnx")
    (mock_hub.root / "onnx/b.onnx").touch()
    assert_classifies_colors("hf:shop/colors/onnx/a.onnx")
    for suffix, message in [
        ("", "several ONNX files"),
        ("/onnx/b.onnx", "hf:shop/colors/onnx/b.onnx: b.onnx: it is empty"),
        ("/c.onnx", "has no file c.onnx"),
    ]:
        with pytest.raises(ModelError, match=message):
            lcsdk.Recognizer(f"hf:shop/colors{suffix}")


def test_unknown_repository_error_gives_status_and_advice(mock_hub):
    with pytest.raises(ModelError, match=r"shop/typo \(HTTP 404\). Check the name"):
        lcsdk.Recognizer("hf:shop/typo")


@pytest.mark.parametrize(
    ("architecture", "byte_count", "is_installed", "message"),
    [
        ("ViTForImageClassification", 1, False, r"pip install 'lcsdk\[hub\]'"),
        ("DetrForObjectDetection", 1, True, "expected an image classifier"),
        ("ViTModel", 3 << 30, True, "has 3.0 GB; the limit is 2 GB"),
    ],
)
def test_unconvertible_model_is_rejected_before_its_weights_are_downloaded(
    mock_hub, monkeypatch, architecture, byte_count, is_installed, message
):
    (mock_hub.root / "onnx/model.onnx").unlink()
    with (mock_hub.root / "model.safetensors").open("wb") as file:
        file.truncate(byte_count)
    (mock_hub.root / "config.json").write_text(
        json.dumps(CONFIG | {"architectures": [architecture]})
    )
    monkeypatch.setattr(hub_conversion, "find_spec", lambda _: is_installed or None)
    with pytest.raises(ModelError, match=message):
        lcsdk.Recognizer("hf:shop/colors")
    assert not any("safetensors" in path for path in mock_hub.requests)


@pytest.mark.parametrize(
    ("offset_name", "shape", "expected"),
    [
        ("cls_token", (4, 3), [0, 1, 2]),
        ("bias", (4, 3), [4.5, 5.5, 6.5]),
        ("bias", (3, 2, 2), [1.5, 5.5, 9.5]),
    ],
)
def test_last_hidden_state_is_pooled_for_a_backbone(tmp_path, offset_name, shape, expected):
    def build(editor, image):
        offsets = np.arange(12, dtype=np.float32).reshape(shape)
        editor.graph.initializer.append(onnx.numpy_helper.from_array(offsets, offset_name))
        states = editor.add_node("Reshape", image, editor.add_constant([-1, *shape]))
        return editor.add_node("Add", states, offset_name, output="last_hidden_state")

    graph = synthetic.build_model(build, ("N", 3, 2, 2))
    graph.graph.output[0].CopyFrom(make_value_info("last_hidden_state", "f4", ["N", *shape]))
    path = synthetic.save_model(graph, tmp_path / "m.onnx")
    model = load_model(path, tmp_path, preprocess="unit", allow_embedding=True)
    embeddings = lcsdk.Recognizer(model, device="cpu").logits([np.zeros((2, 2, 3), np.uint8)])
    assert embeddings.tolist() == [expected]


def test_class_directory_may_use_first_synonym_of_a_label(tmp_path):
    for name in "Tench", "crane", "bird":
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    labels = "tench, Tinca tinca", "crane, machine", "crane", "bird, small", "bird, large"
    assert read_image_directory(tmp_path, labels).unmatched == ["bird"]
    assert set(read_image_directory(tmp_path, labels).image_classes) == {None, 0, 2}


def test_cached_embedding_model_is_a_backbone_but_not_a_classifier(mock_hub, tmp_path):
    def build(editor, image):
        return editor.add_node("Flatten", image, output="pooler_output")

    synthetic.save_model(synthetic.build_model(build), mock_hub.root / "onnx/model.onnx")
    with pytest.raises(ModelError, match="hf:shop/colors: it is an embedding model"):
        load_model("hf:shop/colors", tmp_path)
    mock_hub.requests.clear()
    model = load_model("hf:shop/colors", tmp_path, allow_embedding=True)
    assert np.shape(lcsdk.Recognizer(model, device="cpu").logits(FRAMES)) == (3, 3 * 16 * 16)
    assert not mock_hub.requests
