"""A fake TensorRT on the fake driver. It computes with ONNX Runtime and validates API usage.

It fails as TensorRT does, by returning False or None. Misuse that TensorRT would not report, but
that would cause a crash or a wrong result, is recorded in `violations`.
"""

import ctypes
import json
import os
import sys
import time
import weakref
from enum import IntEnum
from types import SimpleNamespace

import numpy as np

from lcsdk.adapters import onnx_runtime
from tests.gpu import emulator

Dims = tuple
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
PreviewFeature = IntEnum("PreviewFeature", "PROFILE_SHARING_0806")
ExecutionContextAllocationStrategy = IntEnum("Strategy", "STATIC USER_MANAGED")
ACTIVATION_BYTES = 4096
float32, float16, uint8 = "tensor(float)", "tensor(float16)", "tensor(uint8)"
_DTYPES = {float32: np.float32, float16: np.float16, uint8: np.uint8}

violations = []
builds = []
"""The precision and the timings that each build was given."""
injected_failures = set()
"""Set by tests: "fp16 inaccurate", "fp16 overflows", "wrong", "no build", "no load",
"no capture", "bad shape", "bad profile"."""
_loggers = []
_steps = []


def set_version(version):
    """Emulate the flags of one release."""
    global __version__, BuilderFlag, NetworkDefinitionCreationFlag, _major
    __version__, _major = version, int(version.split(".")[0])
    BuilderFlag = IntEnum("BuilderFlag", ["TF32", *(["FP16", "INT8"] if _major < 11 else [])])
    names = {8: "EXPLICIT_BATCH", 10: "EXPLICIT_BATCH STRONGLY_TYPED", 11: "STRONGLY_TYPED"}
    NetworkDefinitionCreationFlag = IntEnum("Flag", names[_major], start=0)


set_version("10.3.0")


def _expect(condition, rule):
    if not condition:
        violations.append(rule)
        print(f"the fake TensorRT was misused: {rule}", file=sys.stderr)


def _expect_context(device=None):
    _expect(emulator.get_counter("pushed"), "a call with no context pushed")
    _expect(device in (None, emulator.get_counter("device")), "a call in another device's context")


def _log_failure(message, return_value=False):
    _loggers[0].log(ILogger.Severity.ERROR, message)
    return return_value


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def __init__(self):
        _loggers.append(self)


class Builder:
    def __init__(self, logger):
        _expect_context()

    def create_network(self, flags):
        if flags != {8: 1, 10: 0, 11: 1}[_major]:
            return _log_failure(f"unexpected network flags {flags}", None)
        return SimpleNamespace(num_inputs=0)

    def create_builder_config(self):
        return _Config()

    def create_optimization_profile(self):
        def set_shape(name, *shapes):
            if "bad shape" in injected_failures:
                raise RuntimeError("Shape provided for min is inconsistent with other shapes.")
            vars(profile).update(name=name, shapes=shapes)

        profile = SimpleNamespace(set_shape=set_shape)
        return profile

    def build_serialized_network(self, network, config):
        _expect_context()
        _expect(BuilderFlag.TF32 not in config.flags, "TF32 is left on")
        _expect(
            config.pool_limits.get(MemoryPoolType.WORKSPACE, 9e9) <= 1 << 30, "no workspace limit"
        )
        image = network.get_input(0)
        for profile in config.profiles:
            min_shape, opt_shape, max_shape = profile.shapes
            fits = all(shape[1:] == image.shape[1:] for shape in profile.shapes)
            if not (
                profile.name == image.name
                and fits
                and 1 <= min_shape[0] <= opt_shape[0] <= max_shape[0]
            ):
                return _log_failure("a profile does not suit the input", None)
        if "no build" in injected_failures or bool(config.profiles) != (image.shape[0] == -1):
            return _log_failure("Could not find any implementation for a node", None)
        flagged = [flag.name.lower() for flag in config.flags]
        precision = flagged[0] if flagged else "fp16" if image.type == float16 else "fp32"
        builds.append((precision, config.timings))
        time.sleep(float(os.environ.get("FAKE_TENSORRT_BUILD_SECONDS", 0)))
        ranges = [(p.shapes[0][0], p.shapes[2][0]) for p in config.profiles]
        shares_profiles = _major > 8 or PreviewFeature.PROFILE_SHARING_0806 in config.previews
        header = [__version__, precision, ranges or [(image.shape[0],) * 2], shares_profiles]
        return json.dumps(header).encode() + b"\n" + network.graph


class _Config:
    def __init__(self):
        self.flags, self.profiles, self.timings = {BuilderFlag.TF32}, [], None
        self.set_flag, self.clear_flag = self.flags.add, self.flags.discard
        self.pool_limits, self.previews = {}, {}
        self.set_memory_pool_limit = self.pool_limits.__setitem__
        if _major < 11:
            self.set_preview_feature = self.previews.__setitem__

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return len(self.profiles) - 1

    def create_timing_cache(self, data):
        return SimpleNamespace(data=data, serialize=lambda: data + b"timed;")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache.data
        return True


def _describe_tensors(session):
    return {
        tensor.name: SimpleNamespace(
            name=tensor.name,
            type=tensor.type,
            shape=tuple(size if isinstance(size, int) else -1 for size in tensor.shape),
        )
        for tensor in (*session.get_inputs(), *session.get_outputs())
    }


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse(self, graph):
        if b"Hardmax" in graph:
            self.num_errors, self.get_error = 1, lambda _: "UNSUPPORTED_NODE: Hardmax"
            return False
        image, *_ = _describe_tensors(onnx_runtime.open_session(graph, 1)).values()
        vars(self._network).update(graph=graph, num_inputs=1, get_input=lambda _: image)
        return True


class Runtime:
    def __init__(self, logger):
        _expect_context()
        self._engines = []

    def deserialize_cuda_engine(self, plan):
        header, _, graph = bytes(plan).partition(b"\n")
        version, precision, ranges, shares_profiles = json.loads(header)
        if version != __version__ or ("no load" in injected_failures and not builds):
            return _log_failure("The engine plan file is not compatible with this version", None)
        return _Engine(graph, precision, ranges, shares_profiles, self._engines)

    def __del__(self):
        _expect(not self._engines, "a runtime is destroyed before its engine")


class _Engine:
    def __init__(self, graph, precision, ranges, shares_profiles, siblings):
        session = onnx_runtime.open_session(graph, 1)
        tensors = _describe_tensors(session)
        self.num_io_tensors, self.get_tensor_name = len(tensors), list(tensors).__getitem__
        self.get_tensor_shape = lambda name: tensors[name].shape
        self.get_tensor_dtype = lambda name: tensors[name].type
        # Executions see this, and not the engine, so that they do not keep it alive.
        self._metadata = SimpleNamespace(
            session=session, tensors=tensors, ranges=ranges, used_profiles=[]
        )
        vars(self._metadata).update(
            precision=precision, device=emulator.get_counter("device"), contexts=0
        )
        self._metadata.shares_profiles, self._siblings = shares_profiles, siblings
        siblings.append(id(self))
        setattr(self, "device_memory_size" + "_v2" * (_major > 8), ACTIVATION_BYTES)

    def create_execution_context(self, strategy):
        _expect(_major > 8, "8.6 has no allocation strategies")
        _expect(strategy == ExecutionContextAllocationStrategy.USER_MANAGED, "private activations")
        context = _Execution(self._metadata)
        proxy = weakref.proxy(context)
        context.set_device_memory = lambda address, _: setattr(proxy, "device_memory", address)
        return context

    def create_execution_context_without_device_memory(self):
        _expect(_major == 8, "a deprecated way to create a context")
        return _Execution(self._metadata)

    def __del__(self):
        _expect_context(self._metadata.device)
        _expect(not self._metadata.contexts, "an engine is destroyed before its executions")
        self._siblings.remove(id(self))


class _Execution:
    def __init__(self, engine):
        _expect_context(engine.device)
        self._engine, self._addresses, self._warm = engine, {}, False
        self._state = SimpleNamespace(batch=None)
        self.active_optimization_profile, self.device_memory = -1, 0
        engine.contexts += 1
        if engine.shares_profiles or 0 not in engine.used_profiles:
            self.active_optimization_profile = 0
            engine.used_profiles.append(0)

    def set_optimization_profile_async(self, profile, stream):
        engine = self._engine
        is_in_use = profile in engine.used_profiles and not engine.shares_profiles
        if profile >= len(engine.ranges) or is_in_use or "bad profile" in injected_failures:
            _log_failure(f"profile {profile} is missing or in use")
            del self  # a native method has no frame through which a traceback keeps it alive
            raise RuntimeError("Error in set optimization profile async.")
        self.active_optimization_profile = profile
        engine.used_profiles.append(profile)
        return True

    def set_tensor_address(self, name, address):
        if name not in self._engine.tensors or address % 256:
            return _log_failure(f"{name} is unknown or misaligned")
        self._addresses[name] = address
        return True

    def set_input_shape(self, name, shape):
        min_shape, max_shape = self._engine.ranges[self.active_optimization_profile]
        if (
            shape[1:] != self._engine.tensors[name].shape[1:]
            or not min_shape <= shape[0] <= max_shape
        ):
            return _log_failure(f"{shape} is outside the profile")
        self._state.batch = None  # for the graphs that were captured before
        self._state, self._warm = SimpleNamespace(batch=shape[0]), False
        return True

    def execute_async_v3(self, stream):
        engine, state, driver = self._engine, self._state, emulator.load_driver()
        _expect_context(engine.device)
        _expect(stream > 2, "an execution on the default stream")
        if state.batch is None or self._addresses.keys() != engine.tensors.keys():
            return _log_failure("not all shapes and addresses are set")
        if emulator.get_counter("capturing") and (
            "no capture" in injected_failures or not self._warm
        ):
            driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1))
            return _log_failure("operation not permitted when stream is capturing")
        self._warm = True
        activations = ctypes.c_void_p(self.device_memory), ctypes.c_size_t(ACTIVATION_BYTES)
        _expect(driver.emulator_holds(*activations), "no activation buffer on this device")
        views = {}
        for name, address in self._addresses.items():
            tensor = engine.tensors[name]
            template = np.empty((state.batch, *tensor.shape[1:]), _DTYPES[tensor.type])
            is_device_memory = driver.emulator_holds(
                ctypes.c_void_p(address), ctypes.c_size_t(template.nbytes)
            )
            _expect(is_device_memory, f"{name} does not lie in this device's memory")
            memory = (ctypes.c_char * template.nbytes).from_address(address)
            views[name] = np.ndarray(template.shape, template.dtype, memory)
        _steps.append(ctypes.CFUNCTYPE(None)(lambda: _compute(engine, state, views)))
        return driver.cuLaunchHostFunc(ctypes.c_void_p(stream), _steps[-1], None) == 0

    def __del__(self):
        _expect_context(self._engine.device)
        self._engine.contexts -= 1
        self._state.batch = None


def _compute(engine, state, views):
    _expect(state.batch, "a graph is replayed after its execution was reshaped or destroyed")
    image, *names = engine.tensors
    for name, values in zip(names, engine.session.run(names, {image: views[image]}), strict=True):
        is_fp16 = engine.precision == "fp16"
        if "wrong" in injected_failures or (is_fp16 and "fp16 inaccurate" in injected_failures):
            values = values * 1.05
        if is_fp16 and "fp16 overflows" in injected_failures and views[image].max() >= 1:
            values = values + np.inf
        views[name][:] = values.astype(np.float16) if is_fp16 else values
