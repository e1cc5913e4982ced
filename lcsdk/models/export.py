"""Exports a model with its decision rule in standard ONNX operators, for other runtimes.

This is the only implementation of the scores besides the kernels; the tests compare the two.
"""

import json
from dataclasses import asdict

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from lcsdk._version import __version__
from lcsdk.errors import ModelError
from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS
from lcsdk.graph.node_builder import NodeBuilder
from lcsdk.models.export_contrast import add_contrast
from lcsdk.models.model import Model
from lcsdk.scoring.feature_statistics import SCORE_COMPONENTS, Statistics

_MIN_IR_VERSION = 8  # the first with local functions
_LAYOUT_OPERATORS = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def export_onnx(model: Model) -> ModelProto:
    """Return the float graph from the preprocessed `image` to `index`, `score` and `known`.

    A model with a background has a fourth output, `background`.
    """
    recipe, rule, signature = (
        model.require_preprocess(),
        model.require_rule("fp32"),
        model.graph.signature,
    )
    exported = editing.upgrade_opset(onnx.load_from_string(model.graph.read()), 13)
    graph = exported.graph
    if custom_operators := {
        node.op_type for node in graph.node if node.domain not in ("", "ai.onnx")
    }:
        raise ModelError(
            f"{model.name} uses operators that are not standard "
            f"({', '.join(sorted(custom_operators))}): "
            "calibrate and export its float original"
        )
    editing.rename_tensors(graph, {"image", "index", "score", "known", "background"})

    ops = _ScoreBuilder(exported, model)
    unchecked_score = ops.add_score(rule.score, rule.statistics)
    is_finite = ops("And", ops.add_finite_check(LOGITS), ops.add_finite_check(unchecked_score))
    if rule.statistics is not None:
        is_finite = ops("And", is_finite, ops.add_finite_check(FEATURES))
    score = ops("Where", is_finite, unchecked_score, np.nan)
    known = ops("And", is_finite, ops("GreaterOrEqual", unchecked_score, rule.threshold))
    extra_results = []
    if model.has_background:
        is_last = ops("Equal", ops.top_index, ops.add_int64_constant(model.background_index))
        extra_results.append(("background", ops("And", known, is_last), bool))
        known = ops("And", known, ops("Not", is_last))
    contrast = add_contrast(ops, signature, recipe)
    known = ops("And", known, ops("GreaterOrEqual", contrast, rule.min_contrast))

    editor, batch = ops.editor, signature.batch_size or "N"
    results = (
        ("index", ops.top_index, np.int64),
        ("score", score, np.float32),
        ("known", known, bool),
        *extra_results,
    )
    for name, source, _ in results:
        editor.add_node("Reshape", source, editor.add_constant([-1], np.int64), output=name)
    editing.set_repeated_field(
        graph.output, [editing.make_value_info(n, t, [batch]) for n, _, t in results]
    )
    editor.add_node("Cast", "image", output=INPUT, to=_select_input_type(graph))
    graph.input[0].name = "image"
    editing.sort_and_prune_graph(graph)
    # Triton and JetPack bundle runtimes that reject a newer IR version, even if it is not needed.
    min_ir_version = helper.find_min_ir_version_for(exported.opset_import, ignore_unknown=True)
    exported.ir_version = max(_MIN_IR_VERSION, min_ir_version)
    exported.producer_name, exported.producer_version = "lcsdk", __version__
    metadata = {
        "labels": json.dumps(model.labels),
        "preprocess": str(recipe),
        "score": rule.score,
        "threshold": repr(rule.threshold),
    }
    if model.roi is not None:
        metadata["roi"] = json.dumps(asdict(model.roi))
    helper.set_model_props(exported, metadata)
    return exported


def _select_input_type(graph: GraphProto) -> int:
    """Return the type to compute `INPUT` in: its own, or float32 in place of uint8 if possible.

    TensorRT has uint8 only as a network input that is cast at once.
    """
    input_type: int = graph.input[0].type.tensor_type.elem_type
    if input_type != TensorProto.UINT8:
        return input_type
    consumers = editing.map_consumers(graph)
    nodes = [*consumers[INPUT]]
    for node in nodes:
        if node.op_type in _LAYOUT_OPERATORS:
            nodes += consumers[node.output[0]]
        elif node.op_type not in ("Cast", "Shape"):
            return input_type
    del graph.value_info[:]
    return TensorProto.FLOAT


class _ScoreBuilder(NodeBuilder):
    """Adds the nodes of each score. A per-image value has the shape (N, 1)."""

    def __init__(self, exported: ModelProto, model: Model) -> None:
        super().__init__(exported)
        self.signature = model.graph.signature
        self.top_index, self.max_logit = self("ArgMax", LOGITS, axis=1), self.add_max(LOGITS)

    def add_sum(self, x: str) -> str:
        return self.add_reduction("ReduceSum", x, 1)

    def add_max(self, x: str) -> str:
        return self.add_reduction("ReduceMax", x, 1)

    def add_finite_check(self, x: str) -> str:
        """Return whether each row is finite. Not by `x - x`, which TensorRT may fold to zero."""
        in_range = self("LessOrEqual", self("Abs", x), np.finfo(np.float32).max)
        row_minimum = self.add_reduction(
            "ReduceMin", self("Cast", in_range, to=TensorProto.FLOAT), 1
        )
        return self("Greater", row_minimum, 0)

    def add_norm(self, x: str) -> str:
        return self("Max", self("Sqrt", self.add_sum(self("Mul", x, x))), 1e-12)

    def add_top_k(self, x: str, count: int) -> str:
        values = self("TopK", x, self.add_int64_constant(count), axis=1)
        self.editor.graph.node[-1].output.append(self.editor.create_name("positions"))
        return values

    def add_log_sum_exp(self, x: str) -> str:
        max_logit = self.add_max(x)
        return self(
            "Add", max_logit, self("Log", self.add_sum(self("Exp", self("Sub", x, max_logit))))
        )

    def add_score(self, name: str, statistics: Statistics | None) -> str:
        if name == "exp":
            return self.add_log_sum_exp(LOGITS)
        if name == "cubic":
            return self.add_sum(self("Mul", LOGITS, self("Mul", LOGITS, LOGITS)))
        if name == "softmax":
            return self.add_max(self("Softmax", LOGITS, axis=1))
        if name == "max":
            return self.max_logit
        if name == "gen":
            return self.add_gen()
        assert statistics is not None
        if name in ("blend", "nearest"):
            parts = SCORE_COMPONENTS[:2] if name == "blend" else SCORE_COMPONENTS[2:]
            return self("Add", *(self.add_standardized_score(part, statistics) for part in parts))
        return {"scale": self.add_scale, "fdbd": self.add_fdbd, "cosine": self.add_cosine}[name](
            statistics
        )

    def add_standardized_score(self, part: str, statistics: Statistics) -> str:
        mean, deviation = statistics.parts[SCORE_COMPONENTS.index(part)]
        return self("Div", self("Sub", self.add_score(part, statistics), mean), deviation)

    def add_gen(self) -> str:
        """Compute 1 - p of the top class from the other classes: in float32 its p is often 1."""
        if self.signature.class_count == 1:
            return self("Mul", LOGITS, 0)
        ordered = self.add_top_k(
            self("Sub", LOGITS, self.max_logit), min(100, self.signature.class_count)
        )
        other_logits = self("Slice", ordered, *map(self.add_int64_constant, (1, 100, 1)))
        classes = self.add_int64_constant(*range(self.signature.class_count))
        others = self("Where", self("Equal", self.top_index, classes), -np.inf, LOGITS)
        log_rest = self("Sub", self.add_log_sum_exp(others), self.max_logit)
        log_total = self("Log", self("Add", self("Exp", log_rest), 1))
        log_p = self("Sub", other_logits, log_total)
        logs = (
            self("Sub", log_rest, self("Mul", log_total, 2)),
            self("Add", log_p, self("Log", self("Sub", 1, self("Exp", log_p)))),
        )
        return self(
            "Neg", self.add_sum(self("Exp", self("Mul", self("Concat", *logs, axis=1), 0.1)))
        )

    def add_scale(self, statistics: Statistics) -> str:
        feature_count, positive = self.signature.feature_count, self("Relu", FEATURES)
        top_sum = self.add_sum(
            self.add_top_k(positive, max(1, feature_count - round(0.85 * feature_count)))
        )
        gain = self("Exp", self("Div", self.add_sum(positive), self("Max", top_sum, 1e-30)))
        sharpened = self("Mul", gain, self("Sub", LOGITS, statistics.bias))
        return self.add_log_sum_exp(self("Add", sharpened, statistics.bias))

    def add_fdbd(self, statistics: Statistics) -> str:
        top_indices = self("Reshape", self.top_index, self.add_int64_constant(-1))
        inverse = self("Gather", statistics.inverse_distances, top_indices, axis=0)
        distance = self.add_sum(self("Mul", self("Sub", self.max_logit, LOGITS), inverse))
        distance_from_mean = self.add_norm(self("Sub", FEATURES, statistics.feature_mean))
        return self(
            "Div", distance, self("Mul", distance_from_mean, max(1, self.signature.class_count - 1))
        )

    def add_cosine(self, statistics: Statistics) -> str:
        assert statistics.neighbours is not None
        products = self("MatMul", FEATURES, statistics.neighbours.T)
        return self("Div", self.add_max(products), self.add_norm(FEATURES))
