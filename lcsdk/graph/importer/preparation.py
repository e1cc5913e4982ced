"""Converts an exported ONNX classifier to a canonical `Graph`."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto

from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, LOGITS, Graph, Signature
from lcsdk.graph.editing import GraphEditor
from lcsdk.graph.importer import inputs, outputs, probing, quantized, reading, selection

_MIN_OPSET = 9  # TensorRT's limit; ONNX Runtime's is 7


def prepare_graph(
    model: ModelProto,
    size: tuple[int, int] | None = None,
    output_name: str | None = None,
    has_labels: Callable[[int], bool] = lambda _: False,
) -> Graph:
    """Modifies `model`. `has_labels(count)` is True if exactly `count` labels are available."""
    if output_name is not None:
        selection.remove_other_outputs(model.graph, output_name)
    reading.canonicalize_model(model)
    quantized.prepare_int8_constants(model)
    original_names = {new: old for old, new in reading.rename_reserved_tensors(model.graph).items()}
    image = inputs.replace_input(model, size)
    candidates = [
        entry._replace(output_name=original_names.get(entry.output_name, entry.output_name))
        for entry in outputs.list_candidates(model.graph)
    ]
    selected = selection.select_output(
        model.graph,
        candidates,
        lambda names: _measure_shapes(model, image, names),
        image.exported_batch_size,
        has_labels,
    )
    logits = outputs.expose_logits(model.graph, selected)
    linear = outputs.find_linear_layer(model.graph, logits)

    model = _expose_tensors(model, [logits, *([linear.features, linear.weight] if linear else [])])
    exposed_names = [output.name for output in model.graph.output]
    probe = probing.probe_graph(model, image, linear)

    editor = GraphEditor(model.graph)
    feature_count = probe.head.weight.shape[1] if probe.head else 0
    declared = []
    for name, source, width in zip(
        (LOGITS, FEATURES), exposed_names, (probe.class_count, feature_count), strict=False
    ):
        if width:
            editor.add_node(
                "Reshape", source, editor.add_constant([-1, width], np.int64), output=name
            )
            declared.append(
                editing.make_value_info(name, np.float32, [probe.batch_size or "N", width])
            )
    _set_outputs(model, declared)
    signature = Signature(
        image.dtype,
        image.layout,
        image.channels,
        *image.size,
        probe.class_count,
        feature_count,
        probe.batch_size,
    )
    serialized = editing.upgrade_opset(model, _MIN_OPSET).SerializeToString()
    return Graph.from_bytes(serialized, signature, probe.head)


def _expose_tensors(model: ModelProto, names: list[str]) -> ModelProto:
    """Make `names`, as float32, the outputs of `model`. Return it in an opset that can run."""
    editor = GraphEditor(model.graph)
    casts = [editor.add_node("Cast", name, to=TensorProto.FLOAT) for name in names]
    _set_outputs(model, [editing.make_value_info(name, np.float32, None) for name in casts])
    return editing.upgrade_opset(model, _MIN_OPSET) if editing.get_opset(model) < 7 else model


def _measure_shapes(
    model: ModelProto, image: inputs.ImageInput, names: list[str]
) -> list[tuple[int, ...]]:
    return probing.measure_shapes(_expose_tensors(deepcopy(model), names), image)


def _set_outputs(model: ModelProto, declared: list[ValueInfoProto]) -> None:
    editing.set_repeated_field(model.graph.output, declared)
    editing.sort_and_prune_graph(model.graph)
    used_domains = {node.domain for node in model.graph.node} | {"", "ai.onnx"}
    if not model.functions:
        editing.set_repeated_field(
            model.opset_import, [e for e in model.opset_import if e.domain in used_domains]
        )
