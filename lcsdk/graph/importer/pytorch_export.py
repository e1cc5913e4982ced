"""Exports a timm or Transformers model to ONNX. Runs in a child process: see `hub_conversion`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
import torch

from lcsdk.adapters import onnx_runtime

_OPSET = 17  # the newest that TensorRT 8.6 supports
_RELATIVE_TOLERANCE = 1e-3


class _SingleOutput(torch.nn.Module):
    """Selects the logits or the image embedding from the outputs of a Transformers model."""

    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self.has_pooler = model, has_pooler

    def forward(self, images: torch.Tensor) -> Any:
        outputs = getattr(self.model, "get_image_features", self.model)(pixel_values=images)
        if isinstance(outputs, torch.Tensor):
            return outputs
        for name in "logits", "image_embeds":
            if name in outputs:
                return outputs[name]
        if self.has_pooler and "pooler_output" in outputs:
            return outputs.pooler_output.flatten(1)
        states = outputs.last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        return states[:, 0] if has_class_token else states.mean(1)


def _load_transformers_model(directory: Path, config: dict[str, Any]) -> tuple[Any, bool, int]:
    """Return the model, whether it is a classifier, and its channel count."""
    import transformers

    name = config["architectures"][0]
    model_class: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise ValueError(
            f"transformers {transformers.__version__} has no model {name}, and lcsdk never runs a "
            "repository's own code"
        )
    model, loading_info = model_class.from_pretrained(
        directory,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation="eager",  # a configuration can otherwise name a kernel repository
        output_loading_info=True,
    )
    # Transformers initializes missing weights at random. An embedding can do without the pooler.
    is_classifier, missing = "ForImageClassification" in name, sorted(loading_info["missing_keys"])
    if required := [key for key in missing if is_classifier or not key.startswith("pooler.")]:
        raise ValueError(f"model.safetensors lacks {len(required)} weights, such as {required[0]}")
    model.config.return_dict = True
    return _SingleOutput(model, not missing), is_classifier, config.get("num_channels", 3)


def _load_timm_model(
    directory: Path, config: dict[str, Any], size: tuple[int, int]
) -> tuple[Any, bool, int]:
    """Return the model, whether it is a classifier, and its channel count."""
    import timm

    data_config = config.get("pretrained_cfg", config)
    channels, *trained_size = data_config.get("input_size", (3, *size))
    model: Any = timm.create_model(f"local-dir:{directory}", pretrained=True, exportable=True)
    if tuple(trained_size) != size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)  # resamples the position embedding
    return model, model.num_classes > 0, channels


def _list_imagenet_labels(config: dict[str, Any]) -> list[str]:
    """Return the names that timm has for its ImageNet-12k and -21k models, else no names."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if "label_names" in config or config.get("num_classes", 0) <= 1000:
        return []
    if not (subset := infer_imagenet_subset(config)):
        return []
    return [str(text).split(",")[0] for text in ImageNetInfo(subset).label_descriptions()]


def export_model(directory: Path, size: tuple[int, int], output_path: Path) -> None:
    """Export the config.json and model.safetensors in `directory`, and verify the result."""
    config = json.loads((directory / "config.json").read_bytes())
    # A timm model that Transformers fine-tuned has both keys, and the weight names of Transformers.
    is_timm = "architectures" not in config
    model, is_classifier, channels = (
        _load_timm_model(directory, config, size)
        if is_timm
        else _load_transformers_model(directory, config)
    )
    model = model.float().eval()
    generator = torch.Generator().manual_seed(0)
    traced_input, test_input = torch.randn(2, 1, channels, *size, generator=generator)
    output_name = "logits" if is_classifier else "embedding"
    with torch.no_grad():
        expected = model(test_input).numpy()
    export = partial(
        torch.onnx.export,
        model,
        (traced_input,),
        output_path,
        input_names=["image"],
        output_names=[output_name],
    )
    try:
        # The TorchScript exporter is faster, but it is deprecated and lacks some operators.
        dynamic_axes = {"image": {0: "N"}, output_name: {0: "N"}}
        export(dynamic_axes=dynamic_axes, opset_version=_OPSET, dynamo=False)
    except Exception:
        export(dynamo=True, external_data=False)
    exported = onnx.load(output_path)
    session = onnx_runtime.open_session(exported.SerializeToString())
    error = np.abs(session.run(None, {"image": test_input.numpy()})[0] - expected).max()
    if not error <= (tolerance := _RELATIVE_TOLERANCE * np.abs(expected).max()):
        raise ValueError(
            f"the ONNX graph differs from PyTorch by {error:.3g}; the tolerance is {tolerance:.3g}"
        )
    if is_timm and (labels := _list_imagenet_labels(config)):
        onnx.helper.set_model_props(exported, {"labels": json.dumps(labels)})
        onnx.save(exported, output_path)


def _reject_pickle(*_: object, **__: object) -> NoReturn:
    raise ValueError("its configuration refers to a pickle file, which lcsdk never loads")


def run_job(job: dict[str, Any]) -> None:
    """Call `export_model`. On failure, write the reason to the job's `error_path` and exit."""
    torch.load = _reject_pickle
    try:
        export_model(Path(job["directory"]), tuple(job["size"]), Path(job["output_path"]))
    except Exception as error:  # the three libraries share no exception type
        reason = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        reason += ". Run pip install 'lcsdk[hub]'" * isinstance(error, ImportError)
        Path(job["error_path"]).write_text(reason, encoding="utf-8", errors="replace")
        sys.exit(1)
