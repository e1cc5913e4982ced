"""`Graph` and `Signature`: the canonical form of a classifier that every backend runs."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lcsdk.array_types import Float32Array
from lcsdk.errors import ModelError

INPUT = "lcsdk_image"
LOGITS = "lcsdk_logits"  # float32, (N, classes)
FEATURES = "lcsdk_features"  # float32, (N, features); only where `feature_count` is not 0

MAX_GRAPH_BYTES = 2**31 - 1  # protobuf's own limit
MAX_BATCH_PIXELS = 2**26
MAX_OUTPUTS = 2**22
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Signature:
    dtype: str
    """Input type: "uint8", "float16" or "float32"."""
    layout: str
    """"nchw" or "nhwc"."""
    channels: int
    height: int
    width: int
    class_count: int
    feature_count: int
    """0 unless the graph has a last linear layer or a trained head."""
    batch_size: int | None
    """The fixed batch size, or None if it is dynamic."""

    def __post_init__(self) -> None:
        batch = 1 if self.batch_size is None else self.batch_size
        sizes = (
            self.channels,
            self.height,
            self.width,
            self.class_count,
            self.feature_count + 1,
            batch,
        )
        if (
            self.dtype not in ("uint8", "float16", "float32")
            or self.layout not in ("nchw", "nhwc")
            or self.channels not in (1, 3)
            or not all(type(size) is int and size >= 1 for size in sizes)
            or batch * self.height * self.width > MAX_BATCH_PIXELS
            or batch * max(self.class_count, self.feature_count) > MAX_OUTPUTS
        ):
            raise ModelError(f"lcsdk cannot run a graph with {self}")

    @property
    def input_size(self) -> tuple[int, int]:
        return self.height, self.width

    def get_input_shape(self, batch: Any) -> tuple[Any, ...]:
        if self.layout == "nchw":
            return batch, self.channels, self.height, self.width
        return batch, self.height, self.width, self.channels


class Head(NamedTuple):
    """The last linear layer: logits = features @ weight.T + bias."""

    weight: Float32Array
    bias: Float32Array


@dataclass(frozen=True, eq=False)
class Graph:
    signature: Signature
    head: Head | None
    digest: str
    """SHA-256 of the serialized graph: the cache key of its programs and engines."""
    read: Callable[[], bytes]
    """Returns the serialized graph. Lazy, since a start from a cached engine does not need it."""
    backbone_size: int = 0
    """With a trained head, the leading bytes that form a graph whose only output is `FEATURES`."""
    backbone_digest: str = ""

    @classmethod
    def from_bytes(
        cls, serialized: bytes, signature: Signature, head: Head | None, backbone_size: int = 0
    ) -> "Graph":
        digest = hashlib.sha256(memoryview(serialized)[:backbone_size])
        backbone_digest = digest.hexdigest() if backbone_size else ""
        digest.update(memoryview(serialized)[backbone_size:])
        read = _InMemoryReader(serialized)
        return cls(signature, head, digest.hexdigest(), read, backbone_size, backbone_digest)

    def get_backbone(self) -> "Graph":
        """Return this graph without its trained head. Only the CPU backend runs it."""
        signature = replace(self.signature, class_count=1)
        return Graph(
            signature, None, self.backbone_digest, lambda: self.read()[: self.backbone_size]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Include the bytes: a worker process may run on a host without these files.
        return Graph.from_bytes, (self.read(), self.signature, self.head, self.backbone_size)


@dataclass(frozen=True, repr=False)
class _InMemoryReader:
    serialized: bytes

    def __call__(self) -> bytes:
        return self.serialized
