"""Builds the serialized TensorRT engine (plan) of a model in one precision."""

import sys

from lcsdk.adapters import onnx_runtime
from lcsdk.backends.tensorrt import adapter
from lcsdk.backends.tensorrt.adapter import BatchProfile, BuildResult
from lcsdk.graph.definition import Signature
from lcsdk.models.model import Model

# One engine call takes up to this many frames, if their input has no more than this many values.
_MAX_BATCH_SIZE, _MAX_INPUT_ELEMENTS = 32, 8 << 20
_OPT_BATCH_SIZE = 16
# Each gets an execution context and a CUDA graph. A batch is padded to the next size.
_BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24)


def list_profiles(signature: Signature) -> list[BatchProfile]:
    """Return the optimization profiles. Batch size 1 has its own, for kernels tuned to it."""
    if signature.batch_size is not None:
        return []
    element_count = signature.channels * signature.height * signature.width
    max_batch_size = min(_MAX_BATCH_SIZE, _MAX_INPUT_ELEMENTS // element_count)
    return [
        BatchProfile(1, 1, 1),
        *[BatchProfile(2, min(_OPT_BATCH_SIZE, max_batch_size), max_batch_size)]
        * (max_batch_size > 1),
    ]


def list_batch_sizes(signature: Signature) -> list[int]:
    """Return the batch sizes that the engine runs, ascending."""
    if signature.batch_size is not None:
        return [signature.batch_size]
    max_batch_size = list_profiles(signature)[-1].max_batch_size
    return [*(size for size in _BATCH_SIZES if size < max_batch_size), max_batch_size]


def build_plan(
    model: Model, precision: str, timings: bytes = b"", capability: tuple[int, int] | None = None
) -> BuildResult:
    graph, profiles = convert_graph(model, precision), list_profiles(model.graph.signature)
    return adapter.build_engine(
        graph, get_compute_precision(model, precision), profiles, timings, capability
    )


def get_compute_precision(model: Model, precision: str) -> str:
    """Return the effective precision: a float16 graph computes in fp16 even if fp32 is set."""
    return "fp16" if precision == "fp32" and model.graph.signature.dtype == "float16" else precision


def convert_graph(model: Model, precision: str) -> bytes:
    if precision == "int8":
        from lcsdk.graph.quantization import build_symmetric_int8_graph  # onnx is slow to import

        return build_symmetric_int8_graph(model.graph, model.require_ranges())
    graph = model.graph.read()
    if model.graph.signature.dtype == "uint8":
        graph = _convert_input_to_float32(graph)
    return (
        _convert_to_float16(graph) if precision == "fp16" and adapter.is_strongly_typed() else graph
    )


def _convert_input_to_float32(graph: bytes) -> bytes:
    """TensorRT cannot transpose uint8, so preprocessing writes the pixel values as float32."""
    import onnx

    model = onnx.load_from_string(graph)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def _convert_to_float16(graph: bytes) -> bytes:
    """Convert the input and outputs too: the CUDA kernels write and read float16."""
    import onnx

    from lcsdk.graph import editing

    onnx_runtime.import_onnxruntime()
    path = sys.path[:]
    from onnxruntime.transformers.float16 import convert_float_to_float16

    sys.path[:] = path  # that package adds its own directory
    model = onnx.load_from_string(graph)
    # The converter names its casts after nodes, which need not have names.
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"
    model = convert_float_to_float16(model, keep_io_types=False)
    editing.sort_and_prune_graph(model.graph)
    return bytes(model.SerializeToString())
