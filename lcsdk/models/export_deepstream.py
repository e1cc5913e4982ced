"""Exports a model as a classifier for DeepStream's Gst-nvinfer element."""

import hashlib
import logging

import numpy as np

from lcsdk.models.export_pixels import LABEL_FILE_NAME, build_pixel_graph, format_label_file
from lcsdk.models.model import Model

log = logging.getLogger("lcsdk")

# NvBufSurfTransform_Inter on the GPU. Super-sampling (3) is the filter that averages all pixels.
_SCALING_FILTERS = {"nearest": 0, "linear": 1, "antialias": 3, "bicubic": 3}
_EXAMPLE_FRAME_SIZE = 1920, 1080

_CONFIG_TEMPLATE = """\
# Written by lcsdk export. Paths are relative to this file.
{crop_comment}[property]
gpu-id=0
gie-unique-id=1
# 1 classifies whole frames. 2 classifies a detector's objects, and needs operate-on-gie-id.
process-mode=1
network-type=1

onnx-file={graph_name}
labelfile-path={label_file_name}
batch-size={batch_size}
# FP32: the scores and the check for NaN can overflow in FP16.
network-mode=0
# nvinfer builds this file at the first start. Its name follows batch-size, gpu-id and network-mode.
model-engine-file={graph_name}_b{batch_size}_gpu0_fp32.engine

# The graph normalizes its input, which is RGB from 0 to 255.
infer-dims=3;{height};{width}
model-color-format=0
net-scale-factor=1.0
maintain-aspect-ratio={is_padded}
symmetric-padding={is_padded}
# The filter closest to the calibrated one. The default, nearest neighbor, shifts the scores.
scaling-compute-hw=1
scaling-filter={scaling_filter}

# The graph applies the calibrated threshold and outputs 0 or 1, so this value tunes nothing.
classifier-threshold=0.5
classifier-async-mode=0
"""


def export_deepstream(model: Model) -> dict[str, bytes]:
    """Return the graph, the label file and the nvinfer configuration, by file name."""
    recipe, signature = model.require_preprocess(), model.graph.signature
    # The stock parser reads every output as float32 class probabilities.
    graph = build_pixel_graph(model, np.float32, "nchw", classes_only=True).SerializeToString()
    # nvinfer reuses an engine file by name alone, which would keep an earlier export's threshold.
    graph_name = f"model-{hashlib.sha256(graph).hexdigest()[:12]}.onnx"
    if crop_advice := _describe_cropping(model):
        log.warning("%s", crop_advice)
    config = _CONFIG_TEMPLATE.format(
        crop_comment=f"# {crop_advice}\n" if crop_advice else "",
        graph_name=graph_name,
        label_file_name=LABEL_FILE_NAME,
        batch_size=signature.batch_size or 1,
        height=signature.height,
        width=signature.width,
        is_padded=int(recipe.fit == "pad"),
        scaling_filter=_SCALING_FILTERS[recipe.filter],
    )
    return {
        graph_name: graph,
        LABEL_FILE_NAME: format_label_file(model.labels, ";"),
        "config_infer.txt": config.encode(),
    }


def compute_source_crop(model: Model, width: int, height: int) -> tuple[int, int, int, int]:
    """Return (left, top, width, height) of what the model sees of a frame, or of its ROI."""
    recipe, signature = model.require_preprocess(), model.graph.signature
    left, top, right, bottom = model.roi.box if model.roi else (0, 0, width, height)
    width, height = right - left, bottom - top
    if recipe.fit != "crop":
        return left, top, width, height
    scale = recipe.crop_fraction * min(width / signature.width, height / signature.height)
    crop_width, crop_height = round(signature.width * scale), round(signature.height * scale)
    left, top = left + (width - crop_width) // 2, top + (height - crop_height) // 2
    return left, top, crop_width, crop_height


def _describe_cropping(model: Model) -> str | None:
    if model.roi is None and model.require_preprocess().fit != "crop":
        return None
    width, height = model.roi.frame_size if model.roi else _EXAMPLE_FRAME_SIZE
    crop = ":".join(map(str, compute_source_crop(model, width, height)))
    return (
        "The threshold holds for a crop of the frame, and nvinfer does not crop. For "
        f"{width} x {height} frames, put `nvvideoconvert src-crop={crop}` before nvstreammux."
    )
