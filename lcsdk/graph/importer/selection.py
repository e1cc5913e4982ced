"""Selects the graph output that holds the classes, and rejects embedding models."""

import re
from collections.abc import Callable
from contextlib import suppress

from onnx import GraphProto

from lcsdk.errors import EmbeddingModelError, ModelError
from lcsdk.graph import editing
from lcsdk.graph.importer.outputs import OutputCandidate
from lcsdk.graph.importer.probing import count_classes

_EMBEDDING_NAME_PATTERN = re.compile(r"embed|pooler|hidden_state", re.IGNORECASE)
# SqueezeNet's logits are pooled activations too, but a backbone's width is a multiple of this.
_BACKBONE_WIDTH_STEP = 32
_EMBEDDING_ADVICE = "Train a recognizer on it with `lcsdk train IMAGES --backbone MODEL`"


def remove_other_outputs(graph: GraphProto, output_name: str) -> None:
    """Remove every output of `graph` except `output_name`."""
    selected = [output for output in graph.output if output.name == output_name]
    if not selected:
        names = ", ".join(str(output.name) for output in graph.output)
        raise ModelError(f"it has no output {output_name!r} (--output-name); it has {names}")
    editing.set_repeated_field(graph.output, selected[:1])


def select_output(
    graph: GraphProto,
    candidates: list[OutputCandidate],
    measure_shapes: Callable[[list[str]], list[tuple[int, ...]]],
    batch_size: int,
    has_labels: Callable[[int], bool],
) -> OutputCandidate:
    """Return the one candidate that is a classifier's output, or raise `ModelError`."""
    heads = _merge_heads(graph, candidates)
    if not heads:
        raise ModelError("none of its outputs depends on its input, so it is not a classifier")
    if len(heads) == 1 and not _is_embedding(heads[0], _BACKBONE_WIDTH_STEP):
        return heads[0]  # not an embedding at any width, so the graph need not run

    shapes = measure_shapes([head.logits for head in heads])
    widths = {}
    for head, shape in zip(heads, shapes, strict=True):
        with suppress(ModelError):
            widths[head.output_name] = count_classes(shape, batch_size)
    classifier_heads = [
        head
        for head in heads
        if (width := widths.get(head.output_name))
        and (not _is_embedding(head, width) or has_labels(width))
    ]
    if classifier_heads:
        return _select_head(graph, classifier_heads, widths)

    listing = ", ".join(f"{h.output_name} {shape}" for h, shape in zip(heads, shapes, strict=True))
    if any(_is_embedding(head, widths.get(head.output_name, 1)) for head in heads):
        confirmation = ". If it is a classifier, give --labels with one name for each value"
        raise EmbeddingModelError(
            f"it is an embedding model: it outputs features, not class logits, in {listing}. "
            + _EMBEDDING_ADVICE
            + confirmation * bool(widths)
        )
    if len(heads) > 1:
        raise ModelError(
            f"it is not a classifier: no output has one value for each class: {listing}"
        )
    return heads[0]  # probing reports what is wrong with its shape


def _merge_heads(graph: GraphProto, candidates: list[OutputCandidate]) -> list[OutputCandidate]:
    """Return one candidate for each head, such as for its logits, softmax and argmax together."""
    groups: dict[str, list[OutputCandidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.origin, []).append(candidate)
    heads = []
    for group in groups.values():
        names = {entry.logits for entry in group}
        earlier = {name for name in names if name in editing.find_ancestors(graph, names - {name})}
        head = max(
            group,
            key=lambda e: (e.normalizer is not None, _is_named_logits(e), e.logits not in earlier),
        )
        heads.append(head._replace(output_name=max(group, key=_is_named_logits).output_name))
    return heads


def _select_head(
    graph: GraphProto, heads: list[OutputCandidate], widths: dict[str, int]
) -> OutputCandidate:
    def is_hidden_layer(head: OutputCandidate) -> bool:
        # A softmax marks classes, unless it feeds the logits, as attention weights do.
        others = [
            other.origin
            for other in heads
            if other is not head and (_is_named_logits(other) or not _has_softmax(head))
        ]
        return not _is_named_logits(head) and head.origin in editing.find_ancestors(graph, others)

    heads = [head for head in heads if not is_hidden_layer(head)]
    if any(map(_is_named_logits, heads)):
        heads = [head for head in heads if _is_named_logits(head) or _has_softmax(head)]
    if len(heads) > 1:
        listing = ", ".join(f"{h.output_name} ({widths[h.output_name]} values)" for h in heads)
        raise ModelError(
            f"several outputs could hold the classes: {listing}. Choose one with --output-name "
            "(output_name=)"
        )
    return heads[0]


def _is_embedding(head: OutputCandidate, width: int) -> bool:
    if head.normalizer is not None or _is_named_logits(head):
        return False
    return (
        head.is_normalized
        or bool(_EMBEDDING_NAME_PATTERN.search(str(head.output_name)))
        or (head.is_activation and width % _BACKBONE_WIDTH_STEP == 0)
    )


def _is_named_logits(head: OutputCandidate) -> bool:
    return head.output_name.lower() == "logits"


def _has_softmax(head: OutputCandidate) -> bool:
    """Return whether `head` picks one class. A sigmoid also ends heads of tags and boxes."""
    return head.normalizer is not None and "Sigmoid" not in head.normalizer.op_type
