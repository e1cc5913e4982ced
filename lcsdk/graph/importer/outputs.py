"""Finds a graph's logits, and the linear layer that computes them."""

import re
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto

from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT
from lcsdk.graph.node_builder import NodeBuilder

_HIDDEN_STATE = "last_hidden_state"
_RESHAPE_OPS = {"Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_QDQ_OPS = {"QuantizeLinear", "DequantizeLinear"}
_NORMALIZATION_OPS = {"Softmax", "LogSoftmax", "QLinearSoftmax", "Sigmoid", "QLinearSigmoid"}
_SELECTION_OPS = {"ArgMax", "TopK", "ZipMap"}
# These may follow a normalization or selection operator, but do not identify logits themselves.
_LOOKUP_OPS = {"ArrayFeatureExtractor", "CategoryMapper", "Gather", "LabelEncoder", "ReduceMax"}
_RESCALE_OPS = {"Add", "Clip", "Exp", "Log", "Mul", "Transpose"}
_POSTPROCESSING_OPS = (
    _RESHAPE_OPS | _QDQ_OPS | _NORMALIZATION_OPS | _SELECTION_OPS | _LOOKUP_OPS | _RESCALE_OPS
)
_POOLING_OPS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"}
_ACTIVATION_OPS = {"Clip", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Tanh"}


class LinearLayer(NamedTuple):
    features: str
    weight: str
    classes_first: bool


class OutputCandidate(NamedTuple):
    """A graph output that may hold the classes."""

    output_name: str
    logits: str
    normalizer: NodeProto | None
    """The softmax, sigmoid or argmax that reads `logits`."""
    origin: str
    """`logits` before any reshaping and scaling; equal for all outputs of one head."""
    is_activation: bool
    is_normalized: bool
    """By a layer normalization or to unit length."""


class _BackwardWalker:
    """Traverses a graph backward along the tensors that depend on the image."""

    def __init__(self, graph: GraphProto) -> None:
        self.producers = editing.map_producers(graph)
        self.input_dependent = editing.find_descendants(graph, INPUT)

    def get_op_type(self, name: str) -> str:
        return str(self.producers[name].op_type) if name in self.producers else ""

    def get_source(self, node: NodeProto) -> str | None:
        """Return the only image-dependent input of `node`, ignoring a Reshape's shape input."""
        sources = node.input[:1] if node.op_type in _RESHAPE_OPS | {"Expand"} else node.input
        input_dependent = [name for name in sources if name in self.input_dependent]
        return input_dependent[0] if len(input_dependent) == 1 else None

    def skip_ops(self, name: str, op_types: set[str]) -> str:
        """Return the tensor before the run of `op_types` nodes that ends in `name`."""
        while self.get_op_type(name) in op_types and (
            source := self.get_source(self.producers[name])
        ):
            name = source
        return name

    def is_activation(self, name: str) -> bool:
        """Return whether `name` is a nonlinear activation, pooled or not."""
        name = self.skip_ops(name, _RESHAPE_OPS | _QDQ_OPS | _POOLING_OPS | {"Transpose"})
        # A product of two image-dependent tensors is a decomposed SiLU, GELU or hard swish.
        return self.get_op_type(name) in _ACTIVATION_OPS or (
            self.get_op_type(name) == "Mul"
            and self.get_op_type(self.skip_ops(name, {"Mul"})) == "Mul"
        )

    def is_normalized(self, name: str) -> bool:
        slicing_ops = {"Gather", "Slice", "Transpose", "Add", "Mul"}
        name = self.skip_ops(name, _RESHAPE_OPS | _QDQ_OPS | _POOLING_OPS | slicing_ops)
        if self.get_op_type(name) in ("Div", "Mul"):  # a decomposed normalization
            skipped_ops = _RESHAPE_OPS | {"Add", "Clip", "Div", "Expand", "Max", "Reciprocal"}
            return any(
                self.get_op_type(self.skip_ops(factor, skipped_ops)) in ("Pow", "ReduceL2", "Sqrt")
                for factor in self.producers[name].input
                if factor in self.input_dependent
            )
        return self.get_op_type(name).endswith(
            ("LayerNormalization", "LpNormalization", "RMSNormalization")
        )

    def match_decomposed_softmax(self, node: NodeProto) -> str | None:
        """Return x if `node` is exp(x) / sum(exp(x)) or exp(x - max x) / sum(...)."""
        if node.op_type != "Div" or [self.get_op_type(name) for name in node.input] != [
            "Exp",
            "ReduceSum",
        ]:
            return None
        logits = str(self.producers[node.input[0]].input[0])
        if (
            self.get_op_type(logits) == "Sub"
            and self.get_op_type(self.producers[logits].input[1]) == "ReduceMax"
        ):
            return str(self.producers[logits].input[0])
        return logits


def list_candidates(graph: GraphProto) -> list[OutputCandidate]:
    """Return a candidate for each output that depends on the image."""
    walker = _BackwardWalker(graph)
    candidates = []
    for output in graph.output:
        if output.name in walker.input_dependent:
            logits, normalizer = _trace_logits(output.name, walker)
            origin = walker.skip_ops(logits, _RESHAPE_OPS | _QDQ_OPS | _RESCALE_OPS | {"Div"})
            is_activation = walker.is_activation(logits)
            is_normalized = walker.is_normalized(logits)
            candidates.append(
                OutputCandidate(
                    output.name, logits, normalizer, origin, is_activation, is_normalized
                )
            )
    return candidates


def expose_logits(graph: GraphProto, candidate: OutputCandidate) -> str:
    """Return the name of the candidate's logits, dequantized if its normalizer takes integers."""
    node = candidate.normalizer
    if node is not None and node.op_type.startswith("QLinear"):
        return editing.GraphEditor(graph).add_node("DequantizeLinear", *node.input[:3])
    return candidate.logits


def _trace_logits(output: str, walker: _BackwardWalker) -> tuple[str, NodeProto | None]:
    """Return the earliest normalization or selection node before `output`, and its input."""
    earliest: tuple[str, NodeProto | None] = output, None
    name: str | None = output
    while name in walker.producers:
        node = walker.producers[name]
        if logits := walker.match_decomposed_softmax(node):
            return logits, node
        name = walker.get_source(node) if node.op_type in _POSTPROCESSING_OPS else None
        if name is not None and node.op_type in _NORMALIZATION_OPS | _SELECTION_OPS:
            earliest = name, node
    return earliest


def find_linear_layer(graph: GraphProto, logits: str) -> LinearLayer | None:
    """Return the layer that appears to compute `logits`. `probe_graph` verifies it."""
    walker = _BackwardWalker(graph)
    name: str | None = logits
    while name in walker.producers:
        node = walker.producers[name]
        name = walker.get_source(node)
        if node.op_type in ("Gemm", "MatMul", "Conv") and name == node.input[0]:
            classes_first = node.op_type == "Conv" or bool(editing.get_attribute(node, "transB", 0))
            return LinearLayer(node.input[0], node.input[1], classes_first)
        if node.op_type not in _RESHAPE_OPS | _QDQ_OPS | {"Add"}:
            break
    return None


def pool_hidden_state(model: ModelProto) -> None:
    """If the only output is Transformers' `last_hidden_state`, reduce it to one vector per image.

    That is the class token if the model has one, else the mean over the tokens or the feature map.
    """
    graph = model.graph
    if [output.name for output in graph.output] != [_HIDDEN_STATE]:
        return
    rank = len(graph.output[0].type.tensor_type.shape.dim)
    if rank not in (3, 4):
        return
    ops, states = NodeBuilder(model), editing.rename_tensors(graph, [_HIDDEN_STATE])[_HIDDEN_STATE]
    if rank == 4:
        pooled = ops("GlobalAveragePool", states)
    elif any(re.search("cls_token|class_embedding", str(t.name)) for t in graph.initializer):
        pooled = ops("Gather", states, ops.add_int64_constant(0), axis=1)
    else:
        pooled = ops.add_reduction("ReduceMean", states, 1)
    ops.editor.add_node("Flatten", pooled, output=_HIDDEN_STATE)
    graph.output[0].name = _HIDDEN_STATE
    graph.output[0].type.tensor_type.ClearField("shape")
