"""Converted models and parsed recipes, compared with timm and Transformers themselves."""

import importlib.util
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk.errors import ModelError
from lcsdk.images.samples import SAMPLES
from lcsdk.models import hub_config, hub_conversion
from lcsdk.models.load import load_model
from tests.support import reference, requirements

STUB_DIRECTORY = Path(__file__).parents[1] / "support/torchvision_stub"
# Square, so that no crop has a half-pixel offset, which Transformers and timm round differently.
IMAGES = [Image.open(SAMPLES / name).resize((300, 300)) for name in ("cat.jpg", "coffee.jpg")]
LABELS = dict(enumerate(["apple", "pear", "lime"]))
VIT_OPTIONS = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.1,
}


@pytest.fixture(scope="module")
def torch():
    for name in "torch", "torchvision", "timm", "transformers":
        if importlib.util.find_spec(name) is None:
            requirements.skip_or_fail(f"requires the package {name}")
    importlib.import_module("tests.support.torchvision_stub.sitecustomize")
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def timm(torch):
    return importlib.import_module("timm")


@pytest.fixture
def transformers(torch):
    return importlib.import_module("transformers")


@pytest.fixture
def conversions(torch, monkeypatch, tmp_path):
    """Convert in this process, to import the libraries only once. Returns the list of jobs."""
    from lcsdk.graph.importer.pytorch_export import run_job

    jobs = []

    def run_in_process(command, **_):
        jobs.append(json.loads(command[3]))
        try:
            run_job(jobs[-1])
        except SystemExit:
            return subprocess.CompletedProcess(command, 1)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(torch, "load", torch.load)  # restored after `run_job` replaces it
    monkeypatch.setattr(hub_conversion, "run", run_in_process)
    monkeypatch.setenv("LCSDK_CACHE", str(tmp_path / "cache"))
    return jobs


def save_vit(transformers, directory, class_name="ViTForImageClassification", **options):
    config = transformers.ViTConfig(id2label=LABELS, **VIT_OPTIONS)
    model = getattr(transformers, class_name)(config, **options).eval()
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.5, 0.7])
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model(**processor(IMAGES, return_tensors="pt"))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_outputs_match(model, expected):
    """The tolerance covers rounding to 8 bits, in which the resize implementations differ."""
    actual, expected = lcsdk.Recognizer(model, device="cpu").logits(IMAGES), expected.detach()
    assert np.abs(actual - expected.numpy()).max() <= 0.01 * float(expected.abs().max())


def compute_timm_logits(torch, timm, model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.eval()(torch.stack([transform(image) for image in IMAGES]))


def test_real_timm_model_matches_timm(torch, timm, monkeypatch, tmp_path):
    """The only test that uses the real hub and the child process."""
    monkeypatch.setenv("PYTHONPATH", str(STUB_DIRECTORY), prepend=os.pathsep)
    try:
        model = load_model("timm:resnet18.a1_in1k", tmp_path)
    except ModelError as error:
        if "cannot download" not in str(error):
            raise
        requirements.skip_or_fail(str(error))
    assert str(model.preprocess) == "imagenet,size=224x224,crop_fraction=0.95,filter=bicubic"
    assert (model.graph.signature.feature_count, model.graph.signature.batch_size) == (512, None)
    timm_model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", True, cache_dir=tmp_path)
    assert_outputs_match(model, compute_timm_logits(torch, timm, timm_model))
    assert lcsdk.Recognizer(model, score="exp", threshold=-99)(IMAGES[1]).label == "espresso"


def test_timm_directory_matches_timm(torch, timm, conversions, tmp_path):
    timm_model = timm.create_model("test_vit", num_classes=3)
    config = {"label_names": ["n0", "n1", "n2"], "label_descriptions": {"n1": "pear"}}
    timm.models.save_for_hf(timm_model, tmp_path / "m", config, safe_serialization=True)
    assert_outputs_match(tmp_path / "m", compute_timm_logits(torch, timm, timm_model))
    resized = load_model(tmp_path / "m", tmp_path, preprocess="size=64")
    assert (resized.labels, resized.preprocess.size) == (("n0", "pear", "n2"), (64, 64))


def test_transformers_directory_matches_and_converts_once_per_content(
    transformers, conversions, tmp_path
):
    expected = save_vit(transformers, tmp_path / "m").logits
    assert_outputs_match(tmp_path / "m", expected)
    recognizer = lcsdk.Recognizer((tmp_path / "m").rename(tmp_path / "moved"), device="cpu")
    assert (recognizer.labels, len(conversions)) == (tuple(LABELS.values()), 1)
    assert recognizer.model.graph.signature.feature_count == 32
    assert_outputs_match(tmp_path / "moved", save_vit(transformers, tmp_path / "moved").logits)
    assert len(conversions) == 2


@pytest.mark.parametrize("has_pooler", [True, False])
def test_base_model_gives_its_embedding(transformers, conversions, tmp_path, has_pooler):
    outputs = save_vit(transformers, tmp_path / "m", "ViTModel", add_pooling_layer=has_pooler)
    with pytest.raises(ModelError, match="embedding model"):
        load_model(tmp_path / "m", tmp_path)
    expected = outputs.pooler_output if has_pooler else outputs.last_hidden_state[:, 0]
    assert_outputs_match(load_model(tmp_path / "m", tmp_path, allow_embedding=True), expected)


def test_timm_model_fine_tuned_in_transformers_matches(transformers, timm, conversions, tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet", num_classes=3), tmp_path / "base")
    config = transformers.TimmWrapperConfig.from_pretrained(tmp_path / "base")
    config.id2label = LABELS
    model = transformers.TimmWrapperForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "m")
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "m")(IMAGES)
    assert_outputs_match(tmp_path / "m", model(**inputs).logits)
    assert lcsdk.Recognizer(tmp_path / "m").labels == tuple(LABELS.values())


def test_missing_weights_are_not_initialized_at_random(transformers, conversions, tmp_path):
    save_vit(transformers, tmp_path / "m", "ViTModel")
    update_json(tmp_path / "m/config.json", architectures=["ViTForImageClassification"])
    with pytest.raises(ModelError, match=r"lacks 2 weights, such as classifier\.bias"):
        lcsdk.Recognizer(tmp_path / "m")


def test_repository_code_is_never_run(transformers, conversions, tmp_path):
    save_vit(transformers, tmp_path / "m")
    (tmp_path / "m/own.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    update_json(tmp_path / "m/config.json", architectures=["OwnModel"], auto_map=auto_map)
    with pytest.raises(ModelError, match="has no model OwnModel"):
        lcsdk.Recognizer(tmp_path / "m")
    assert not (tmp_path / "executed").exists()


def test_export_that_differs_from_pytorch_is_rejected(
    torch, transformers, conversions, tmp_path, monkeypatch
):
    save_vit(transformers, tmp_path / "m")
    export = torch.onnx.export

    def export_with_other_bias(model, *arguments, **options):
        model.model.classifier.bias.data += 1
        export(model, *arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export_with_other_bias)
    with pytest.raises(ModelError, match="differs from PyTorch by 1;"):
        lcsdk.Recognizer(tmp_path / "m")


def test_documented_pytorch_export_matches_pytorch(torch, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-model.md").read_text("utf-8")
    snippet = re.search(r"^```python pytorch\n(.*?)^```", page, re.S | re.M)[1]
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.AdaptiveAvgPool2d(1)
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8, 3))
    monkeypatch.chdir(tmp_path)
    exec(snippet, {"model": model})
    pixels = np.stack([image.resize((224, 224), Image.BILINEAR) for image in IMAGES])
    expected = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    assert_outputs_match(load_model("mine.onnx", tmp_path, preprocess="unit"), expected)


PROCESSOR_CASES = [
    # MobileViT's default crop exceeds its default size; its published models use 288.
    *(
        (name, {"size": 288} if name == "MobileViT" else {})
        for name in hub_config.PROCESSOR_DEFAULTS
    ),
    ("ConvNext", {"size": 224, "crop_pct": 0.9}),
    ("CLIP", {"size": 64, "crop_size": 56}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "image_std": [0.4] * 3}),
    ("ViT", {"size": {"height": 48, "width": 80}, "do_rescale": False, "do_normalize": False}),
]


@pytest.mark.parametrize(("name", "values"), PROCESSOR_CASES)
def test_recipe_matches_image_processor(transformers, tmp_path, name, values):
    stored = {"feature_extractor_type": f"{name}FeatureExtractor", **values}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    # DeiT stretches before it crops, which lcsdk reproduces for square images only.
    image = IMAGES[0] if name == "DeiT" else IMAGES[0].resize((600, 300))
    # DINOv3 has no Pillow implementation, and resizes without rounding to 8 bits.
    suffix, tolerance = ("", 0.01) if name == "DINOv3ViT" else ("Pil", 1e-4)
    processor = getattr(transformers, f"{name}ImageProcessor{suffix}").from_pretrained(tmp_path)
    expected = processor(image, return_tensors="pt").pixel_values.numpy()
    recipe = hub_config.read_hub_config(
        *hub_config.find_config_files(tmp_path / "m.onnx")
    ).preprocess
    assert recipe.size == expected.shape[2:]
    pixels = reference.resize_image(np.asarray(image), recipe)
    actual = ((pixels * recipe.scale - recipe.mean) / recipe.std).transpose(2, 0, 1)
    assert np.abs(actual - expected[0]).max() <= tolerance * np.abs(expected).max()
