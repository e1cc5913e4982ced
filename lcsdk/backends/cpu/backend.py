"""The CPU backend: native preprocessing, ONNX Runtime inference and the native decision kernel."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from lcsdk import _native
from lcsdk.backends.base import Outputs, RowDecision, Settings, convert_rule
from lcsdk.backends.cpu.engine import Engine
from lcsdk.backends.cpu.program_cache import load_program
from lcsdk.backends.cpu.sessions import SessionPool
from lcsdk.concurrency.thread_pool import ThreadPool
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import MIN_BATCH_SIZE
from lcsdk.images.preprocess import Preprocess
from lcsdk.models.model import Model

T = TypeVar("T")
ResultReader = Callable[[Engine, list[float]], T]
"""Reads the results from an engine, given the contrasts of the frames that it has run."""

# With a smaller input, inference may take less time than starting a thread.
_MIN_PIXELS_FOR_WORKERS = 96 * 96


class CpuBackend:
    device = "cpu"

    def __init__(self, model: Model, settings: Settings, precision: str = "fp32") -> None:
        self.precision, self._model = precision, model
        self._thread_count = settings.thread_count
        self.calibration_key, self.batch_size = (
            self.precision,
            max(MIN_BATCH_SIZE, self._thread_count),
        )
        rule = model.get_rule(self.precision)
        self.threshold = rule.threshold if rule else np.nan
        # With 1,000 classes, the tables of a feature score take half as long as the engine.
        with closing(ThreadPool(1, "lcsdk-rule")) as pool:
            native_rule = pool.submit(convert_rule, rule) if rule else None
            self._open_engine(settings.cache_directory)
            self._rule = native_rule.result() if native_rule else None

    def _open_engine(self, cache_directory: Path) -> None:
        recipe, self._signature = self._model.require_preprocess(), self._model.graph.signature
        self._program = load_program(self._model, self.precision, cache_directory)
        self._input_quantization = self._program.input_quantization
        if self._input_quantization is not None:
            self._signature = replace(self._signature, layout="nhwc", dtype="uint8")
        self.set_recipe(recipe)
        self._engine = Engine(SessionPool(self._program, self._thread_count), self._signature)
        self._worker_engines: list[Engine] = []

    def set_recipe(self, recipe: Preprocess) -> None:
        """Replace the recipe, keeping the engine. `recipe` must have the graph's input shape."""
        if self._input_quantization is not None:
            scale, zero_point = self._input_quantization
            std = np.asarray(recipe.std) * scale
            recipe = replace(
                recipe, mean=(recipe.mean - zero_point * std).tolist(), std=std.tolist()
            )
        self._recipe = recipe.to_native(self._signature.layout, self._signature.dtype)

    def decide(self, frames: Sequence[Frame]) -> list[RowDecision]:
        return [
            decision
            for part in self._distribute_frames(frames, self._apply_rule)
            for decision in part
        ]

    def decide_arrays(self, images: tuple[object, ...], pixels: str | None) -> None:
        """Wrapping frames costs nothing beside this engine's time."""

    def get_stage_functions(self, frame: Frame) -> dict[str, Callable[[], object]]:
        """Return the stages of `decide` for `frame`, in order, for timing."""
        return {
            "preprocess": lambda: self._preprocess_frames(self._engine, [frame]),
            "engine": lambda: self._engine.run(1),
            "decide": lambda: self._apply_rule(self._engine, [0]),
        }

    def compute_outputs(self, frames: Sequence[Frame]) -> Outputs:
        return Outputs.concatenate(self._distribute_frames(frames, _copy_outputs))

    def close(self) -> None:
        for name in "_engine", "_worker_engines", "_program":
            self.__dict__.pop(name, None)

    def _distribute_frames(self, frames: Sequence[Frame], read_results: ResultReader[T]) -> list[T]:
        """Give each worker thread its own frames and engine.

        Threads that split one frame synchronize at every layer and stall if one is preempted.
        """
        signature, chunk_size = self._signature, len(frames) // self._thread_count
        if (
            chunk_size < (signature.batch_size or 1)
            or self._thread_count == 1
            or signature.height * signature.width < _MIN_PIXELS_FOR_WORKERS
        ):
            return self._run_frames(self._engine, frames, read_results)
        if not self._worker_engines:
            sessions = SessionPool(self._program, 1)
            self._worker_engines = [Engine(sessions, signature) for _ in range(self._thread_count)]

        def run_worker(index: int) -> list[T]:
            chunk = frames[index * chunk_size : (index + 1) * chunk_size]
            return self._run_frames(self._worker_engines[index], chunk, read_results)

        with closing(ThreadPool(self._thread_count - 1, "lcsdk-worker")) as pool:
            futures = [pool.submit(run_worker, n) for n in range(1, self._thread_count)]
            parts = run_worker(0) + [part for future in futures for part in future.result()]
        return parts + self._run_frames(
            self._engine, frames[chunk_size * self._thread_count :], read_results
        )

    def _run_frames(
        self, engine: Engine, frames: Sequence[Frame], read_results: ResultReader[T]
    ) -> list[T]:
        """Return the result of `read_results` for each engine call."""
        parts = []
        for start in range(0, len(frames), len(engine.slots)):
            contrasts = self._preprocess_frames(engine, frames[start : start + len(engine.slots)])
            engine.run(len(contrasts))
            parts.append(read_results(engine, contrasts))
        return parts

    def _preprocess_frames(self, engine: Engine, frames: Sequence[Frame]) -> list[float]:
        return [
            _native.preprocess(*frame.to_host(), self._recipe, slot, engine.threads)
            for frame, slot in zip(frames, engine.slots, strict=False)
        ]

    def _apply_rule(self, engine: Engine, contrasts: list[float]) -> list[RowDecision]:
        frame_count = len(contrasts)
        rule = self._rule or convert_rule(self._model.require_rule(self.precision))
        logits, features = engine.logits[:frame_count], engine.features[:frame_count]
        return _native.decide_frames(logits, features, contrasts, rule)


def _copy_outputs(engine: Engine, contrasts: list[float]) -> Outputs:
    frame_count = len(contrasts)
    return Outputs(
        engine.logits[:frame_count].copy(),
        engine.features[:frame_count].copy(),
        np.array(contrasts, np.float32),
    )
