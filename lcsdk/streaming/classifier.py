"""The interfaces that a stream requires. `Recognizer` and `DriftMonitor` implement them."""

from collections.abc import Iterable
from typing import Protocol

from lcsdk.images.decoding import ImageLike
from lcsdk.images.regions import BoxLike, Roi
from lcsdk.result import DriftCause, DriftReport, Result


class SupportsRoi(Protocol):
    @property
    def roi(self) -> Roi | None: ...


class SupportsDrift(Protocol):
    @property
    def causes(self) -> tuple[DriftCause, ...]: ...

    @property
    def needs_sample(self) -> bool: ...

    def add_result(self, result: Result) -> DriftReport | None: ...


class BatchClassifier(Protocol):
    @property
    def model(self) -> SupportsRoi: ...

    @property
    def threshold(self) -> float: ...

    def __call__(self, image: ImageLike) -> Result: ...

    def batch(self, images: Iterable[ImageLike]) -> list[Result]: ...

    def regions(self, frame: ImageLike, boxes: Iterable[BoxLike]) -> list[Result]: ...
