"""The TensorRT baselines: a typical inference script, and the engine alone in a CUDA graph.

Both run the same engine that lcsdk built. Call them inside `with baseline.gpu:`.
"""

import ctypes

import cv2
import numpy as np
import pycuda.driver as pycuda

from lcsdk.backends.tensorrt.gpu import open_gpu
from lcsdk.backends.tensorrt.loader import create_engine_cache
from lcsdk.backends.tensorrt.session import EngineSession
from lcsdk.graph.definition import INPUT, LOGITS
from tests.support.camera_frames import get_resized_size

_DRIVER = ctypes.CDLL("libcuda.so.1")


def call_driver(name, *arguments):
    if status := getattr(_DRIVER, name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


class TensorRTBaseline:
    def __init__(self, cache_directory, model):
        self.recipe, self.gpu = model.preprocess, open_gpu(0)
        mean, std = (np.float32(x).reshape(3, 1, 1) for x in (self.recipe.mean, self.recipe.std))
        self.gain, self.offset = self.recipe.scale / std, -mean / std
        plan = create_engine_cache(self.gpu, cache_directory, model, "fp16").read_plan()
        self.session = EngineSession(self.gpu)
        self.session.load_engine(plan.data, model.graph.signature)
        self.tensors, self.stream = self.session.tensors, self.session.streams[0]
        with self.gpu:
            self.host = {
                name: pycuda.pagelocked_empty(tensor.shape[1:], tensor.dtype)
                for name, tensor in self.tensors.items()
            }
            image = self.tensors[INPUT]
            values = np.random.default_rng(0).standard_normal(image.shape).astype(image.dtype)
            pycuda.memcpy_htod(image.address, values)  # zeros would run faster than real inputs

    def resize_frame(self, frame):
        height, width = get_resized_size(self.recipe, frame.shape)
        return cv2.resize(frame, (width, height), interpolation=cv2.INTER_LINEAR)

    def run_script(self, frame):
        """Run OpenCV, upload, engine, download and NumPy, with preallocated pinned buffers."""
        resized = self.resize_frame(frame)
        top, left = (round((size - 224) / 2) for size in resized.shape[:2])
        planes = resized[top : top + 224, left : left + 224].transpose(2, 0, 1)
        planes = planes[:: -1 if self.recipe.order == "rgb" else 1].astype(np.float32, order="C")
        planes *= self.gain
        np.add(planes, self.offset, out=self.host[INPUT])
        pycuda.memcpy_htod_async(self.tensors[INPUT].address, self.host[INPUT], self.stream)
        self.session.executions[1].enqueue()
        pycuda.memcpy_dtoh_async(self.host[LOGITS], self.tensors[LOGITS].address, self.stream)
        self.stream.synchronize()
        logits = self.host[LOGITS].astype(np.float32)
        index = logits.argmax()
        return index, logits[index] + np.log(np.exp(logits - logits[index]).sum())

    def capture_engine(self, batch_size):
        """Return a function that launches the engine's CUDA graph and waits for it."""
        execution, stream = self.session.executions[batch_size], ctypes.c_void_p(self.stream.handle)
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        execution.enqueue()
        self.stream.synchronize()
        call_driver("cuStreamBeginCapture_v2", stream, 1)
        execution.enqueue()
        call_driver("cuStreamEndCapture", stream, ctypes.byref(graph))
        call_driver(
            "cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64()
        )
        launch, synchronize = _DRIVER.cuGraphLaunch, _DRIVER.cuStreamSynchronize

        def run_engine():
            assert not (launch(executable, stream) or synchronize(stream))

        return run_engine

    def close(self):
        with self.gpu:
            del self.host, self.stream
        self.session.close()
