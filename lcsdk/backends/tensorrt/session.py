"""A TensorRT engine with its tensors and executions, passed to the native executor."""

import logging
import math
from typing import Any

from lcsdk import _cuda
from lcsdk.backends.base import convert_rule
from lcsdk.backends.tensorrt import adapter
from lcsdk.backends.tensorrt.builder import list_batch_sizes
from lcsdk.backends.tensorrt.gpu import Allocations, Gpu
from lcsdk.cuda.array import CudaArray, compute_dense_strides
from lcsdk.errors import EngineError
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS, Signature
from lcsdk.models.model import Model, Rule
from lcsdk.scoring.cuda_decision import upload_tables

log = logging.getLogger("lcsdk")


class EngineSession:
    """Owns an engine's GPU resources. Call `load_engine` first, and `close` even if that fails."""

    def __init__(self, gpu: Gpu) -> None:
        self.executions: dict[int, adapter.Execution] = {}
        """By batch size."""
        self.tensors: dict[str, CudaArray] = {}
        self.streams: list[Any] = []
        """The engine's stream, and one for uploads."""
        self._gpu, self._allocations = gpu, Allocations(gpu)
        self._engine: adapter.Engine | None = None
        self._executor: _cuda.Executor | None = None

    def load_engine(self, plan: bytes, signature: Signature) -> None:
        """Deserialize `plan`, and create an execution for each batch size."""
        batch_sizes = list_batch_sizes(signature)
        with self._gpu:
            self.streams += self._gpu.create_stream(), self._gpu.create_stream()
            self._engine = adapter.Engine(plan)
            _check_tensor_shapes(self._engine.tensors, signature)
            for name, (row, dtype) in self._engine.tensors.items():
                shape = (batch_sizes[-1], *row)
                address = self._allocations.allocate(math.prod(shape) * dtype.itemsize)
                strides = compute_dense_strides(shape, dtype)
                self.tensors[name] = CudaArray(
                    address, shape, strides, dtype, self._gpu.index, None
                )
            addresses = {name: tensor.address for name, tensor in self.tensors.items()}
            # One stream runs all executions, so they can share their activations.
            activation_address = self._allocations.allocate(self._engine.activation_bytes)
            for batch_size in batch_sizes:
                self.executions[batch_size] = self._engine.create_execution(
                    int(batch_size > batch_sizes[0]),
                    addresses,
                    activation_address,
                    signature.get_input_shape(batch_size),
                    self.streams[0].handle,
                )

    def create_executor(self, model: Model, rule: Rule, thread_count: int) -> _cuda.Executor:
        """Capture the CUDA graphs. The executor is valid until `close`."""
        executions, allocations, tables = self.executions, self._allocations, None
        if rule.statistics is not None:
            tables = upload_tables(
                rule.statistics, lambda array: allocations.upload_array(array, self.streams[0])
            )
        with self._gpu:
            is_capturable = all(execution.is_capturable() for execution in executions.values())
        layout, image = model.graph.signature.layout, self.tensors[INPUT]
        self._executor = _cuda.Executor(
            recipe=model.require_preprocess().to_native(layout, image.dtype.name),
            rule=convert_rule(rule),
            tables=tables,
            input_address=image.address,
            logits=self.tensors[LOGITS],
            features=self.tensors.get(FEATURES),
            batch_sizes=list(executions),
            enqueue_engine=lambda batch_size: executions[batch_size].enqueue(),
            stream=self.streams[0].handle,
            upload_stream=self.streams[1].handle,
            allocate=allocations.allocate,
            free=allocations.free,
            use_graphs=is_capturable,
            threads=thread_count,
        )
        reason = self._executor.capture_error if is_capturable else "TensorRT cannot capture it"
        if reason:
            log.warning("using plain launches, which are slower than a CUDA graph: %s", reason)
        return self._executor

    def close(self) -> None:
        """Free, in order: graphs, executions, the engine, memory and streams."""
        with self._gpu:
            if self._executor is not None:
                self._executor.close()
            if self._engine is not None:
                self._engine.close()
            self._allocations.free_all()
            self.streams.clear()


def _check_tensor_shapes(tensors: dict[str, adapter.TensorInfo], signature: Signature) -> None:
    expected = {INPUT: signature.get_input_shape(1)[1:], LOGITS: (signature.class_count,)}
    expected |= {FEATURES: (signature.feature_count,)} if signature.feature_count else {}
    if (actual := {name: tensor.row_shape for name, tensor in tensors.items()}) != expected:
        raise EngineError(f"the engine's tensors are {actual}, and the model's {expected}")
