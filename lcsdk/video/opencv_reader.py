"""Reads a local camera or a GStreamer pipeline with OpenCV."""

from typing import Any

from lcsdk.adapters.opencv import import_opencv
from lcsdk.errors import SourceError
from lcsdk.video.reader import FrameLayout, Plane, write_planes

_FINITE_PIPELINE_MARKERS = ("filesrc", "file://", "num-buffers=")


class OpenCvReader:
    def __init__(self, target: str | int, is_pipeline: bool) -> None:
        self._cv2 = cv2 = import_opencv()
        backend = cv2.CAP_GSTREAMER if is_pipeline else cv2.CAP_V4L2
        if not cv2.videoio_registry.hasBackend(backend):
            if is_pipeline:
                raise SourceError(
                    "this OpenCV was built without GStreamer, as PyPI's are. Use the system's "
                    "(JetPack's, or apt install python3-opencv), from an environment created with "
                    "--system-site-packages"
                )
            backend = cv2.CAP_ANY
        self._capture = cv2.VideoCapture(target, backend)
        if not self.grab_frame():
            self.close()
            raise SourceError(
                "the pipeline outputs no frame"
                if is_pipeline
                else "it outputs no frame; it may be in use, or not be a camera"
            )
        self.live = not (is_pipeline and any(m in str(target) for m in _FINITE_PIPELINE_MARKERS))
        self.fps: float = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_count: float = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self._shape: tuple[int, ...] = ()

    def grab_frame(self) -> bool:
        return bool(self._capture.grab())

    def get_timestamp(self) -> float:
        return float(self._capture.get(self._cv2.CAP_PROP_POS_MSEC)) / 1000

    def write_frame(self, buffer: memoryview) -> FrameLayout:
        import numpy as np  # OpenCV has loaded it

        view: Any = np.ndarray(self._shape, np.uint8, buffer) if self._shape else None
        succeeded, image = self._capture.retrieve(view)
        if not succeeded:
            raise SourceError("OpenCV cannot decode its frame")
        if image.dtype != np.uint8:
            raise SourceError(f"its frames are {image.dtype}; they must be uint8")
        if image is not view:  # OpenCV reallocates for a new frame size
            self._layout = write_planes(buffer, [Plane(image.data, image.shape)], None)
            self._shape = image.shape
        return self._layout

    def close(self) -> None:
        self._capture.release()
