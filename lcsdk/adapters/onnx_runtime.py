"""Lazy import of `onnxruntime` with telemetry disabled, and `InferenceSession` creation."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from lcsdk import _native
from lcsdk.errors import DeviceError, ModelError, StorageError
from lcsdk.jetson import is_jetson

# Single-frame latency does not improve with more threads.
_MAX_DEFAULT_THREADS = 8
_MIN_VERSION_FOR_OFFLINE_CORES = (1, 27)


def get_default_thread_count() -> int:
    return min(_native.count_available_cores(), _MAX_DEFAULT_THREADS)


def check_offline_cores(path: Path = Path("/sys/devices/system/cpu/offline")) -> None:
    """Raise `DeviceError` where importing ONNX Runtime would abort the process."""
    from importlib import metadata  # slow to import

    offline_cores = path.read_text().strip() if path.exists() else ""
    if not offline_cores:
        return
    # A Jetson's own build is named onnxruntime-gpu.
    version = metadata.version(metadata.packages_distributions()["onnxruntime"][0])
    if tuple(map(int, version.split(".")[:2])) < _MIN_VERSION_FOR_OFFLINE_CORES:
        raise DeviceError(
            f"this power mode has taken the CPU cores {offline_cores} offline, on which ONNX "
            f"Runtime {version} aborts. Select a mode with all cores (`sudo nvpmodel -m 0`; "
            "`nvpmodel -q` shows the current one), or install onnxruntime 1.27 or newer"
        )


@cache
def import_onnxruntime() -> Any:
    if is_jetson():
        check_offline_cores()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the application imported it first
    return onnxruntime


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # its exceptions have no common base class
        raise ModelError(f"ONNX Runtime cannot run the graph: {error}") from error


def open_session(graph: bytes, threads: int | None = None, optimize: bool = True) -> Any:
    level = "ORT_ENABLE_ALL" if optimize else "ORT_DISABLE_ALL"
    return _create_session(graph, threads or get_default_thread_count(), level)


def optimize_graph(graph: bytes, portable: bool) -> bytes:
    """Return the optimized `graph`: in standard operators if `portable`, else for this CPU only."""
    import tempfile  # slow to import

    with tempfile.TemporaryDirectory(prefix="lcsdk-") as directory:
        path = Path(directory, "graph.onnx")
        try:
            _create_session(graph, 1, "ORT_ENABLE_BASIC" if portable else "ORT_ENABLE_ALL", path)
        except ModelError as error:
            if "serialization failed" not in str(error):
                raise
            raise StorageError(
                f"cannot compile the model in {tempfile.gettempdir()}, which may be full: free "
                "space there, or set TMPDIR to another directory"
            ) from error
        return path.read_bytes()


def _create_session(graph: bytes, threads: int, level: str, output_path: Path | None = None) -> Any:
    """With `output_path`, the session only writes the optimized graph there."""
    onnxruntime = import_onnxruntime()

    def create_with_setting(key: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.log_severity_level = 4  # failures are reported as exceptions
        # Otherwise its worker threads busy-wait between camera frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(key, "1")
        if output_path:
            options.optimized_model_filepath = str(output_path)
            options.add_session_config_entry("session.disable_prepacking", "1")
        return onnxruntime.InferenceSession(
            graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    # Without VNNI, x86 saturates on products of uint8 and int8, which changes a quantized graph's
    # predictions. The first setting converts the weights to uint8 there, and fails on some graphs
    # with int8 activations. Those cannot saturate if their Q/DQ nodes are left unfused.
    with suppress(Exception):  # any other cause is raised again below
        return create_with_setting("session.x64quantprecision")
    with translate_errors():
        return create_with_setting("session.disable_quant_qdq")
