"""Loads a cached TensorRT engine or builds one, and verifies it against the CPU."""

import logging
import time
from pathlib import Path

from lcsdk.backends.base import Settings
from lcsdk.backends.tensorrt import adapter
from lcsdk.backends.tensorrt.backend import TensorRTBackend
from lcsdk.backends.tensorrt.builder import build_plan
from lcsdk.backends.tensorrt.engine_cache import EngineCache, Plan
from lcsdk.backends.tensorrt.engine_verification import find_cpu_mismatch
from lcsdk.backends.tensorrt.gpu import Gpu, open_gpu
from lcsdk.errors import DeviceError, EngineError, ModelError, NotBuiltError
from lcsdk.models.model import Model

log = logging.getLogger("lcsdk")


def create_engine_cache(gpu: Gpu, directory: Path, model: Model, precision: str) -> EngineCache:
    """Return the cache entry of `model` for this TensorRT release and kind of GPU."""
    # Not the SM count, which changes with a Jetson's power mode. The memory size separates modules
    # that share a name.
    platform = f"{adapter.get_version()} on {gpu.name} {gpu.capability} {gpu.memory_gigabytes}"
    return EngineCache(directory, model, precision, platform)


class EngineLoader:
    def __init__(self, model: Model, settings: Settings, index: int, precision: str) -> None:
        model.require_preprocess()
        gpu = open_gpu(index)
        gpu.require_same_process()
        adapter.check_gpu_support(gpu.name, gpu.capability)
        self._gpu, self._model, self._settings, self._precision = gpu, model, settings, precision
        self._description = f"{precision} engine for {model.name}"
        self._platform = f"{adapter.get_version()} on {gpu.name}"
        self._cache = create_engine_cache(gpu, settings.cache_directory, model, precision)
        self._load_errors: dict[str | None, str] = {}
        """The load error of each cached plan, by checksum; the key is None for a corrupt file."""

    def open_backend(self, cache_rejection: bool = False) -> TensorRTBackend:
        """Return a verified backend. With `cache_rejection`, a failed verification is final."""
        if rejection_reason := self._cache.read_rejection_reason():
            raise DeviceError(rejection_reason)
        backend, plan = self._load_cached_engine() or self._build_engine()
        if self._cache.has_passed(plan):
            return backend
        try:
            if mismatch := find_cpu_mismatch(backend, self._model, self._settings):
                rejection_reason = f"the {self._description} failed verification: {mismatch}"
                if cache_rejection:
                    self._cache.record_verification(plan, rejection_reason)
                raise DeviceError(rejection_reason)
        except BaseException:
            backend.close()
            raise
        self._cache.record_verification(plan, None)
        return backend

    def _load_cached_engine(self) -> tuple[TensorRTBackend, Plan] | None:
        plan = None
        try:
            plan = self._cache.read_plan()
            if plan is not None and plan.checksum not in self._load_errors:
                return self._load_plan(plan)
        except (EngineError, ModelError) as error:
            self._load_errors[plan.checksum if plan else None] = str(error)
        return None

    def _build_engine(self) -> tuple[TensorRTBackend, Plan]:
        if not self._settings.build:
            details = "".join(f" ({error})" for error in self._load_errors.values())
            raise NotBuiltError(
                f"there is no usable {self._description} and {self._platform} in "
                f"{self._cache.directory}{details}, and build=False. Run `lcsdk build` with the "
                "same options, on this device or an identical one"
            )
        with self._cache.acquire_build_lock():
            if loaded := self._load_cached_engine():  # another process built it meanwhile
                return loaded
            for reason in self._load_errors.values():
                log.warning("the cached %s is unusable: %s", self._description, reason)
            log.warning(
                "building the %s with %s. It is done once, and can take minutes",
                self._description,
                self._platform,
            )
            start = time.monotonic()
            with self._gpu:
                timings, capability = self._cache.read_timings(), self._gpu.capability
                build_result = build_plan(self._model, self._precision, timings, capability)
            plan = self._cache.write_plan(*build_result)
            log.info("built it in %.0f s", time.monotonic() - start)
        return self._load_plan(plan)

    def _load_plan(self, plan: Plan) -> tuple[TensorRTBackend, Plan]:
        threads = self._settings.thread_count
        return TensorRTBackend(self._gpu, self._model, self._precision, plan.data, threads), plan
