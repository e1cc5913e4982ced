"""Lets an image classifier say "I don't know"."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from lcsdk._version import __version__ as __version__

if TYPE_CHECKING:
    from lcsdk.errors import Error
    from lcsdk.evaluation.metrics import evaluate
    from lcsdk.images.preprocess import Preprocess
    from lcsdk.monitoring.drift import DriftMonitor
    from lcsdk.openmax.estimator import OpenMax
    from lcsdk.recognizer import Recognizer
    from lcsdk.result import Result
    from lcsdk.scoring.decision import Decision, cognizance, decide
    from lcsdk.scoring.feature_statistics import Statistics
    from lcsdk.scoring.threshold import find_threshold
    from lcsdk.trainer import train


__all__ = [
    "Decision",
    "DriftMonitor",
    "Error",
    "OpenMax",
    "Preprocess",
    "Recognizer",
    "Result",
    "Statistics",
    "cognizance",
    "decide",
    "evaluate",
    "find_threshold",
    "train",
]

# Inside a checkout this directory shadows the installed package, which has the compiled kernels.
__path__ = pkgutil.extend_path(__path__, __name__)

# Each name is imported on first use, to keep the import time low.
_EXPORT_MODULES = {
    "Decision": "scoring.decision",
    "DriftMonitor": "monitoring.drift",
    "Error": "errors",
    "OpenMax": "openmax.estimator",
    "Preprocess": "images.preprocess",
    "Recognizer": "recognizer",
    "Result": "result",
    "Statistics": "scoring.feature_statistics",
    "cognizance": "scoring.decision",
    "decide": "scoring.decision",
    "evaluate": "evaluation.metrics",
    "find_threshold": "scoring.threshold",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    if name == "streaming":
        return importlib.import_module("lcsdk.streaming")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'lcsdk' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"lcsdk.{_EXPORT_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
