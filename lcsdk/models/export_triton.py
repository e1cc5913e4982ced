"""Exports a model for Triton Inference Server's ONNX Runtime backend."""

import json
import re
from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto

from lcsdk.models.export_pixels import (
    CLASSES,
    LABEL_FILE_NAME,
    build_pixel_graph,
    format_label_file,
)
from lcsdk.models.model import Model

_MAX_BATCH_SIZE = 32
_DATA_TYPES: dict[int, str] = {
    TensorProto.BOOL: "TYPE_BOOL",
    TensorProto.UINT8: "TYPE_UINT8",
    TensorProto.INT64: "TYPE_INT64",
    TensorProto.FLOAT: "TYPE_FP32",
}


def get_triton_name(model_source: str) -> str:
    """Return the stem of `model_source`, restricted to what is safe in a path and in a URL."""
    stem = re.sub(r"\.(onnx|lcsdk)$", "", Path(model_source).name, flags=re.IGNORECASE)
    return re.sub(r"[^\w-]+", "_", stem, flags=re.ASCII).strip("_-") or "model"


def export_triton(model: Model) -> dict[str, bytes]:
    """Return the files of the model's directory in a model repository, by relative path."""
    # uint8 pixels are a quarter of the network traffic of a float32 tensor.
    exported = build_pixel_graph(model, np.uint8, "nhwc", classes_only=False)
    is_batched = model.graph.signature.batch_size is None
    # There is no `name`: Triton then takes the directory's, so the directory can be renamed.
    lines = [
        "# Written by lcsdk export.",
        'backend: "onnxruntime"',
        f"max_batch_size: {_MAX_BATCH_SIZE if is_batched else 0}",
        *["dynamic_batching {}"] * is_batched,
        *(_format_tensor("input", tensor, is_batched) for tensor in exported.graph.input),
        *(_format_tensor("output", tensor, is_batched) for tensor in exported.graph.output),
        *(
            _format_parameter(entry.key, entry.value)
            for entry in exported.metadata_props
            if entry.key != "labels"
        ),
    ]
    return {
        "1/model.onnx": exported.SerializeToString(),
        LABEL_FILE_NAME: format_label_file(model.labels, "\n"),
        "config.pbtxt": "".join(f"{line}\n" for line in lines).encode(),
    }


def _format_parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value)} }} }}'


def _format_tensor(field: str, tensor: ValueInfoProto, is_batched: bool) -> str:
    """With `max_batch_size` above 0, `dims` omits the batch dimension."""
    tensor_type = tensor.type.tensor_type
    dims = [dim.dim_value for dim in tensor_type.shape.dim][is_batched:]
    labels = f' label_filename: "{LABEL_FILE_NAME}"' if tensor.name == CLASSES else ""
    data_type = _DATA_TYPES[tensor_type.elem_type]
    return f'{field} {{ name: "{tensor.name}" data_type: {data_type} dims: {dims}{labels} }}'
