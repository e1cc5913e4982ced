"""Adapter for the API differences of TensorRT 8.6, 10 and 11 and TensorRT for RTX.

TensorRT reports a failure by returning False or None, and its reason to a logger.
"""

from __future__ import annotations  # not every release has every type

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from lcsdk.concurrency.fork_handlers import leak_reference
from lcsdk.errors import DeviceError, EngineError
from lcsdk.graph.definition import INPUT
from lcsdk.jetson import is_jetson

T = TypeVar("T")

_MIN_VERSION = (8, 6)
_TURING = (7, 5)
_UNSUPPORTED_BY_RTX = {(9, 0)}
# The default is all device memory, which a Jetson shares with the system. Classifiers need less.
_MAX_WORKSPACE_BYTES = 1 << 30


def _import_tensorrt() -> ModuleType:
    reason = "it is not installed"
    for name in "tensorrt", "tensorrt_rtx":
        try:
            module = import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != name:
                reason = str(error)
            continue
        if hasattr(module, "Builder"):  # its type stubs alone import too
            return module
    hint = (
        "Run `sudo apt install nvidia-jetpack`, and use a virtual environment made with "
        "--system-site-packages"
        if is_jetson()
        else "Run `pip install tensorrt`"
    )
    raise DeviceError(f"TensorRT cannot be imported: {reason}. {hint}")


if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = _import_tensorrt()


def _is_rtx() -> bool:
    return str(trt.__name__) == "tensorrt_rtx"


def _get_release() -> tuple[int, ...]:
    return tuple(map(int, trt.__version__.split(".")[:2]))


def get_version() -> str:
    return f"TensorRT{' for RTX' * _is_rtx()} {trt.__version__}"


def is_strongly_typed() -> bool:
    """Return whether the graph must encode the precision, since the builder has no flag."""
    return _is_rtx() or _get_release() >= (11,)


def check_gpu_support(gpu_name: str, capability: tuple[int, int]) -> None:
    """Raise `DeviceError` for a GPU on which this TensorRT would fail only after a long build."""
    if _is_rtx() and capability in _UNSUPPORTED_BY_RTX:
        raise DeviceError(
            f"{get_version()} does not support {gpu_name} (sm_{capability[0]}{capability[1]}). "
            "Run `pip install tensorrt`"
        )


if not _is_rtx() and _get_release() < _MIN_VERSION:
    raise DeviceError(f"{get_version()} is too old: lcsdk needs 8.6 or newer")


class _Logger(trt.ILogger):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=4)
        self._debug = logging.getLogger("lcsdk").debug
        self._error = int(trt.ILogger.Severity.ERROR)

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self._debug("TensorRT: %s", msg)
        if int(severity) <= self._error:
            self.errors.append(msg)

    def require(self, value: T, action: str, cls: type[DeviceError] = DeviceError) -> T:
        message = " ".join(self.errors)
        self.errors.clear()
        if value is None or value is False:
            # If the application created a logger first, that one received the message.
            raise cls(f"{get_version()} cannot {action}: {message or 'no error was logged'}")
        return value


# TensorRT references the first logger that it is given until the process exits.
_logger = _Logger()
leak_reference(_logger)
_require = _logger.require


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    """Raise `DeviceError` for the few calls that raise instead of returning False."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _logger.errors.append(str(error))
        _require(False, action)


class BatchProfile(NamedTuple):
    """An optimization profile."""

    min_batch_size: int
    opt_batch_size: int
    max_batch_size: int


class BuildResult(NamedTuple):
    plan: bytes
    timings: bytes
    """The serialized timing cache, which speeds up the next build. Empty on RTX."""


def build_engine(
    graph: bytes,
    precision: str,
    profiles: Sequence[BatchProfile],
    timings: bytes = b"",
    capability: tuple[int, int] | None = None,
) -> BuildResult:
    """Build a serialized engine. `profiles` must be empty if `graph` has a fixed batch size."""
    builder = _create_object(trt.Builder)
    network = _require(builder.create_network(_get_network_flags()), "create a network")
    parser = trt.OnnxParser(network, _logger)  # it owns the weights until the build is over
    if not parser.parse(graph) or network.num_inputs != 1:
        _logger.errors.clear()
        message = str(parser.get_error(0)) if parser.num_errors else "it has no input"
        raise DeviceError(f"{get_version()} cannot parse the model: {message}")

    config = _require(builder.create_builder_config(), "configure a build")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _MAX_WORKSPACE_BYTES)
    if not _is_rtx() and _get_release() < (10,):  # later releases always share profiles
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    # TF32 has the mantissa of fp16, and precision="fp32" requests full accuracy.
    config.clear_flag(trt.BuilderFlag.TF32)
    if not is_strongly_typed() and precision != "fp32":
        config.set_flag(trt.BuilderFlag.FP16 if precision == "fp16" else trt.BuilderFlag.INT8)
    # Without it RTX may allocate as it runs, which cannot be captured.
    if (flag := getattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION", None)) is not None:
        config.set_flag(flag)
    image = network.get_input(0)
    for batch_sizes in profiles:
        profile = builder.create_optimization_profile()
        min_shape, opt_shape, max_shape = (
            trt.Dims([count, *_convert_dims(image.shape)[1:]]) for count in batch_sizes
        )
        with _translate_errors(f"accept the batch sizes {tuple(batch_sizes)}"):
            profile.set_shape(image.name, min_shape, opt_shape, max_shape)
        _require(config.add_optimization_profile(profile) >= 0, "accept a batch size")

    cache = None if _is_rtx() else _attach_timing_cache(config, timings)  # RTX times nothing
    if _is_rtx() and capability == _TURING:
        _target_turing(config)
    plan = _require(builder.build_serialized_network(network, config), "build the engine")
    return BuildResult(
        _copy_to_bytes(plan), b"" if cache is None else _copy_to_bytes(cache.serialize())
    )


def _create_object(cls: type[T]) -> T:
    try:
        return cls(_logger)  # type: ignore[call-arg]
    except (RuntimeError, TypeError) as error:  # TypeError: "factory function returned nullptr"
        message = " ".join(_logger.errors) or error
        raise DeviceError(
            f"{get_version()} does not start: {message}. It must be built for a CUDA that the "
            "driver supports: off a Jetson, a CUDA 12 driver needs the package tensorrt-cu12"
        ) from error


def _get_network_flags() -> int:
    # By name: the bits differ from version to version.
    flags = trt.NetworkDefinitionCreationFlag
    if is_strongly_typed():
        return 1 << int(flags.STRONGLY_TYPED)
    return 1 << int(flags.EXPLICIT_BATCH) if _get_release() < (10,) else 0


def _attach_timing_cache(config: trt.IBuilderConfig, timings: bytes) -> trt.ITimingCache:
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):  # another GPU's, or corrupt
        cache = _require(config.create_timing_cache(b""), "create a timing cache")
        _require(config.set_timing_cache(cache, False), "use a timing cache")
    return cache


def _target_turing(config: Any) -> None:
    """RTX builds for Ampere and later by default."""
    config.num_compute_capabilities = 1
    turing = import_module(trt.__name__).ComputeCapability.SM75
    _require(config.set_compute_capability(turing, 0), "build for this GPU")


def _copy_to_bytes(memory: Any) -> bytes:
    return bytes(memoryview(memory))


def _convert_dims(dims: trt.Dims) -> tuple[int, ...]:
    return tuple(dims[axis] for axis in range(len(dims)))


class TensorInfo(NamedTuple):
    row_shape: tuple[int, ...]
    """The shape without the batch dimension."""
    dtype: np.dtype[Any]


class Engine:
    def __init__(self, plan: bytes) -> None:
        self._runtime = _create_object(trt.Runtime)  # it must outlive the engine
        self._configs: list[object] = []  # these must outlive their executions
        self._executions: list[Execution] = []
        self._engine = engine = _require(
            self._runtime.deserialize_cuda_engine(plan), "load the engine", EngineError
        )
        # Not trt.nptype, which in 8.6 uses names that NumPy has since removed.
        dtypes = {trt.float32: "float32", trt.float16: "float16", trt.uint8: "uint8"}
        self.tensors = {
            name: TensorInfo(
                _convert_dims(engine.get_tensor_shape(name))[1:],
                np.dtype(_require(dtypes.get(engine.get_tensor_dtype(name)), f"read {name}")),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        }

    @property
    def activation_bytes(self) -> int:
        """The size of the activation buffer, which all executions share."""
        size = getattr(self._engine, "device_memory_size_v2", None)  # from 10.1
        return int(self._engine.device_memory_size if size is None else size)

    def create_execution(
        self,
        profile: int,
        addresses: dict[str, int],
        activation_address: int,
        input_shape: tuple[int, ...],
        stream: int,
    ) -> Execution:
        """Return an execution of one input shape: a new shape would invalidate its CUDA graph."""
        execution = Execution(
            _require(self._create_context(profile), "create an execution context"), stream
        )
        self._executions.append(execution)  # so that `close` frees it even if the rest fails
        execution.select_profile(profile)
        execution.bind_memory(addresses, activation_address, self.activation_bytes)
        execution.set_input_shape(input_shape)
        return execution

    def close(self) -> None:
        while self._executions:
            self._executions.pop().close()
        self._configs.clear()
        del self._engine
        del self._runtime

    def _create_context(self, profile: int) -> trt.IExecutionContext:
        if not _is_rtx() and _get_release() < (10,):
            return self._engine.create_execution_context_without_device_memory()
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not _is_rtx():
            return self._engine.create_execution_context(user_managed)
        # By default RTX swaps in kernels that it compiles in the background, which a captured graph
        # would miss. Compiling for every batch size would make each start slow.
        strategies = import_module(trt.__name__).DynamicShapesKernelSpecializationStrategy
        config: Any = _require(self._engine.create_runtime_config(), "configure an execution")
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.NONE if profile else strategies.EAGER
        )
        config.set_execution_context_allocation_strategy(user_managed)
        self._configs.append(config)
        return self._engine.create_execution_context(config)


class Execution:
    def __init__(self, context: trt.IExecutionContext, stream: int) -> None:
        self._context, self._stream = context, stream

    def select_profile(self, profile: int) -> None:
        action = f"select the profile {profile}"
        with _translate_errors(action):
            if self._context.active_optimization_profile != profile:
                _require(
                    self._context.set_optimization_profile_async(profile, self._stream), action
                )

    def bind_memory(
        self, addresses: dict[str, int], activation_address: int, activation_bytes: int
    ) -> None:
        if hasattr(self._context, "set_device_memory"):  # from 10.1
            self._context.set_device_memory(activation_address, activation_bytes)
        else:
            self._context.device_memory = activation_address  # type: ignore[attr-defined, unused-ignore]
        for name, address in addresses.items():
            _require(self._context.set_tensor_address(name, address), f"bind {name}")

    def set_input_shape(self, shape: tuple[int, ...]) -> None:
        with _translate_errors(f"take the shape {shape}"):
            _require(self._context.set_input_shape(INPUT, shape), f"take the shape {shape}")

    def enqueue(self) -> None:
        _require(self._context.execute_async_v3(self._stream), "run the engine")

    def is_capturable(self) -> bool:
        query = getattr(self._context, "is_stream_capturable", None)  # only RTX has it
        return query is None or bool(query(self._stream))

    def close(self) -> None:
        del self._context
