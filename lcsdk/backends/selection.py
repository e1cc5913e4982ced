"""All device and precision policy: defaults, fallbacks and their order."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from lcsdk.backends.base import Backend, Settings
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.backends.verification import find_reference_mismatch
from lcsdk.cuda.driver import NoGpuError, count_gpus
from lcsdk.errors import DeviceError, NotBuiltError, SettingError
from lcsdk.models.model import Model

T = TypeVar("T")
log = logging.getLogger("lcsdk")


def open_verified_backend(model: Model, settings: Settings) -> Backend:
    """Return a backend that reproduces the reference scores of `model`.

    Fall back to fp32 on a mismatch; raise `DeviceError` if fp32 also fails.
    """
    backend = open_backend(model, settings)
    if (mismatch := find_reference_mismatch(backend, model)) is None:
        return backend
    backend.close()
    if backend.precision == "fp32":
        raise DeviceError(
            f"{mismatch}, so its threshold does not hold here. Run `lcsdk doctor`, or calibrate "
            "its ONNX file on this device"
        )
    log.warning("%s; using fp32", mismatch)
    return open_verified_backend(model, replace(settings, precision="fp32"))


def open_backend(model: Model, settings: Settings) -> Backend:
    """Return a backend on the first device that works, without checking the reference scores."""
    open_device = partial(_open_device, model, settings)
    backend, gpu_error = open_first_device(open_device, settings.device, settings.precision)
    if gpu_error is not None and not isinstance(gpu_error, NoGpuError):
        _log_warning_once(f"running on the CPU although there is a GPU: {gpu_error}")
    return backend


def list_device_candidates(device: str, precision: str | None) -> list[str]:
    """Return the devices to try, in order."""
    if device != "auto":
        return [device]
    return {"fp16": ["cuda"], "int8": ["cpu"]}.get(precision or "", ["cuda", "cpu"])


def open_first_device(
    open_device: Callable[[str], T], device: str, precision: str | None
) -> tuple[T, DeviceError | None]:
    """Return `open_device` of the first candidate that works, and the error of the one before."""
    preferred, *fallbacks = list_device_candidates(device, precision)
    try:
        return open_device(preferred), None
    except DeviceError as error:
        if not fallbacks or isinstance(error, NotBuiltError):
            raise
        return open_device(fallbacks[0]), error.with_traceback(None)


def select_build_device(device: str, precision: str | None) -> str:
    """Return the device to build for. A GPU that fails is an error here, not a fallback."""

    def require_driver(candidate: str) -> str:
        if candidate != "cpu":
            count_gpus()
        return candidate

    selected, gpu_error = open_first_device(require_driver, device, precision)
    if isinstance(gpu_error, NoGpuError):
        log.info("preparing the model for the CPU, since %s", gpu_error)
    elif gpu_error is not None:
        raise gpu_error
    return selected


def select_calibration_precision(device: str, requested_precision: str | None) -> str:
    """Return the precision that calibration tries after fp32."""
    return requested_precision or ("int8" if device == "cpu" else "fp16")


def select_uncalibrated_precision(requested_precision: str | None) -> str | None:
    """Return the precision for a model that has no int8 ranges."""
    return None if requested_precision == "int8" else requested_precision


def has_int8_encoder(backbone_name: str, device: str) -> bool:
    """Return whether a model that was trained on `backbone_name` can run in int8 on `device`."""
    from lcsdk.models.backbones import BACKBONES  # not needed to open a model

    return device == "cpu" and backbone_name in BACKBONES


def require_gpu_path(device: str = "cuda") -> int:
    """Return the GPU index, or raise a `DeviceError` that names the missing component."""
    index, gpu_count = int(device.partition(":")[2] or 0), count_gpus()
    if index >= gpu_count:
        raise DeviceError(f"there is no {device}: the last GPU here is cuda:{gpu_count - 1}")
    # Each import raises such an error, and all are slow.
    import lcsdk.backends.tensorrt.adapter
    import lcsdk.backends.tensorrt.gpu
    import lcsdk.cuda.array  # noqa: F401

    return index


def _open_device(model: Model, settings: Settings, device: str) -> Backend:
    if device != "cpu":
        return _open_gpu(model, settings, require_gpu_path(device))
    if settings.precision == "fp16":
        raise SettingError("precision='fp16' needs a GPU; device='cpu' accepts 'fp32' or 'int8'")
    default_precision = "int8" if model.get_rule("int8") else "fp32"
    return CpuBackend(model, settings, settings.precision or default_precision)


def _open_gpu(model: Model, settings: Settings, index: int) -> Backend:
    from lcsdk.backends.tensorrt.loader import EngineLoader

    loader = partial(EngineLoader, model, settings, index)
    if settings.precision not in (None, "fp16"):
        return loader(settings.precision).open_backend()
    # fp16 has a fallback, so its rejection is cached; other precisions are verified again.
    fp16_loader = loader("fp16")
    try:
        return fp16_loader.open_backend(cache_rejection=True)
    except DeviceError as error:
        if isinstance(error, NotBuiltError) and settings.precision:
            raise
        reason = str(error)
    backend = loader("fp32").open_backend()
    log.warning("using fp32, since %s", reason)
    return backend


@cache
def _log_warning_once(message: str) -> None:
    log.warning("%s", message)
