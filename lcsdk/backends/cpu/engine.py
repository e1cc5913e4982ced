"""Runs a compiled program on buffers that are allocated and bound once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.backends.cpu.program import ACTIVATIONS
from lcsdk.backends.cpu.sessions import BATCHED_STACK, HEAD, SessionPool
from lcsdk.concurrency.fork_handlers import register_fork_handler
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS, Signature

# One call takes up to this many frames, if their input fits in this many bytes.
_MAX_BATCH_SIZE = 64
_MAX_INPUT_BYTES = 64 << 20
# The sparse kernel reads a fraction of the weights per frame. ONNX Runtime reads all of them once
# per batch, at about this cost, in units of one pass over the weights.
_GEMM_COST_PER_BATCH, _GEMM_COST_PER_FRAME = 1.5, 0.1


class Engine:
    def __init__(self, sessions: SessionPool, signature: Signature) -> None:
        """`signature` describes the program's input, which int8 changes."""
        program, self.threads = sessions.program, sessions.threads
        self._sessions, self._program, self._fixed_batch = sessions, program, signature.batch_size
        frame_bytes = np.empty(signature.get_input_shape(1), signature.dtype).nbytes
        capacity = signature.batch_size or max(
            1, min(_MAX_BATCH_SIZE, _MAX_INPUT_BYTES // frame_bytes)
        )
        # Pages that no batch reaches are never touched, and so cost no memory.
        self.input = np.zeros(signature.get_input_shape(capacity), signature.dtype)
        self.slots = list(self.input)
        self._layer_buffers = [
            [np.zeros((capacity, *shape), np.float32) for shape in layer.tensor_shapes]
            for layer in program.layers
        ]
        widths = [len(layer.weight) for layer in program.stack] or [signature.feature_count]
        self._activations = [
            np.zeros((capacity, width), np.float32) for width in (*widths, signature.class_count)
        ]
        self.features, self.logits = self._activations[-2:]
        self._bindings: dict[int, list[tuple[Any, Any]]] = {}
        self._bind_buffers(signature.batch_size or 1)
        # A forked child opens new sessions.
        register_fork_handler(self, lambda engine: engine._bindings.clear())

    def run(self, frame_count: int) -> None:
        """Compute the first `frame_count` rows of `logits` and `features` from those of `input`."""
        batch_size, program = self._fixed_batch or frame_count, self._program
        for index, (session, binding) in enumerate(
            self._bindings.get(batch_size) or self._bind_buffers(batch_size)
        ):
            if index:
                source, target = self._layer_buffers[index - 1]
                layer = program.layers[index - 1]
                layer.run(source[:batch_size], target[:batch_size], self.threads)
            with onnx_runtime.translate_errors():
                session.run_with_iobinding(binding)
        if program.head:
            with onnx_runtime.translate_errors():
                inputs = {FEATURES: self.features[:batch_size]}
                (self.logits[:batch_size],) = self._sessions[HEAD].run(None, inputs)
        elif frame_count > 1 and program.batched_stack and self._is_gemm_faster(frame_count):
            self._run_batched_stack(frame_count)
        elif program.stack:
            for index in range(frame_count):
                _native.run_dense_stack(
                    program.stack, [rows[index] for rows in self._activations], self.threads
                )

    def _is_gemm_faster(self, frame_count: int) -> bool:
        stack_input = self._activations[0][:frame_count]
        sparse_cost = np.count_nonzero(stack_input) / stack_input.shape[1]
        return bool(sparse_cost > _GEMM_COST_PER_BATCH + frame_count * _GEMM_COST_PER_FRAME)

    def _run_batched_stack(self, frame_count: int) -> None:
        session = self._sessions[BATCHED_STACK]
        inputs = {f"weight{index}": layer.weight for index, layer in enumerate(self._program.stack)}
        inputs[ACTIVATIONS] = self._activations[0][:frame_count]
        with onnx_runtime.translate_errors():
            self.logits[:frame_count], self.features[:frame_count] = session.run(None, inputs)

    def _bind_buffers(self, batch_size: int) -> list[tuple[Any, Any]]:
        def describe_buffer(name: str, buffer: NDArray[Any]) -> tuple[Any, ...]:
            return name, "cpu", 0, buffer.dtype, buffer[:batch_size].shape, buffer.ctypes.data

        output_buffers = {
            LOGITS: self.logits,
            FEATURES: self.features,
            ACTIVATIONS: self._activations[0],
        }
        sources = self.input, *(outputs for _, outputs in self._layer_buffers)
        bindings = []
        for index, source in enumerate(sources):
            session = self._sessions[index]
            with onnx_runtime.translate_errors():
                binding = session.io_binding()
                for entry in session.get_inputs():
                    buffer = self.input if entry.name == INPUT else source
                    binding.bind_input(*describe_buffer(entry.name, buffer))
                for output in session.get_outputs():
                    is_last_segment = index == len(self._layer_buffers)
                    buffer = (
                        output_buffers[output.name]
                        if is_last_segment
                        else self._layer_buffers[index][0]
                    )
                    binding.bind_output(*describe_buffer(output.name, buffer))
            bindings.append((session, binding))
        self._bindings[batch_size] = bindings
        return bindings
