"""The GPU backend: one native call per batch, from any thread, and deterministic cleanup."""

import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from lcsdk.backends.base import Outputs, RowDecision
from lcsdk.backends.tensorrt.gpu import Gpu
from lcsdk.backends.tensorrt.session import EngineSession
from lcsdk.concurrency.fork_handlers import leak_reference
from lcsdk.images.frame import Frame
from lcsdk.models.model import Model, Rule, get_calibration_key

# For a model that is still to be calibrated, of which only the outputs are read.
_NO_RULE = Rule("exp", math.inf)


class TensorRTBackend:
    batch_size = 128
    """Several engine batches, so that uploads overlap with inference."""

    def __init__(self, gpu: Gpu, model: Model, precision: str, plan: bytes, threads: int) -> None:
        self.device, self.precision = f"cuda:{gpu.index}", precision
        self.calibration_key = get_calibration_key(precision, self.device)
        self.rule = model.get_rule(self.calibration_key)
        self.threshold = self.rule.threshold if self.rule else math.nan
        self._gpu, self._model = gpu, model
        self._lock = threading.Lock()
        session = EngineSession(gpu)
        # It also runs when the backend is collected, and at exit while CUDA still works.
        self._finalizer = weakref.finalize(self, _close_session, gpu, self._lock, session)
        try:
            session.load_engine(plan, model.graph.signature)
            self._executor = session.create_executor(model, self.rule or _NO_RULE, threads)
            # An invalid engine fails here instead of on the first frame.
            self._executor.decide([Frame(np.zeros((2, 2), np.uint8), "gray")])
        except BaseException:
            self.close()
            raise

    def decide(self, frames: Sequence[Frame]) -> list[RowDecision]:
        if self.rule is None:
            self._model.require_rule(self.calibration_key)
        self._gpu.require_same_process()  # before the lock, which a fork may have copied held
        with self._lock:
            return self._executor.decide(frames)

    def decide_arrays(
        self, images: tuple[object, ...], pixels: str | None
    ) -> list[RowDecision] | None:
        if self.rule is None or self._gpu.is_forked:
            return None  # `decide` raises the error
        with self._lock:
            return self._executor.decide_arrays(images, pixels)

    def compute_outputs(self, frames: Sequence[Frame]) -> Outputs:
        self._gpu.require_same_process()
        with self._lock:
            columns = self._executor.compute_outputs(frames)
        return Outputs(*(np.asarray(column, np.float32) for column in columns))

    def close(self) -> None:
        self._finalizer()


def _close_session(gpu: Gpu, lock: threading.Lock, session: EngineSession) -> None:
    if gpu.is_forked:
        leak_reference(session)  # its objects are the parent's, and their destructors would abort
        return
    with lock:  # waits for a daemon thread's call
        session.close()
