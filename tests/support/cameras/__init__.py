"""RTSP and MJPEG cameras on loopback."""

from tests.support.cameras.camera import MISSING_RTSP_MESSAGE, Camera, has_rtsp, measure_frame_age

__all__ = ["MISSING_RTSP_MESSAGE", "Camera", "has_rtsp", "measure_frame_age"]
