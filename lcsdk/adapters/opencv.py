"""Lazy import of OpenCV, for local cameras, GStreamer pipelines and the window."""

from typing import Any

from lcsdk.errors import SourceError


def import_opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        if "libGL" in str(error) or "libglib" in str(error) or "libxcb" in str(error):
            advice = (
                "Install its libraries (apt install libgl1 libglib2.0-0) or, if you need no "
                "window, replace the package opencv-python with opencv-python-headless"
            )
        else:
            advice = (
                "Install it: pip install opencv-python. On a Jetson use JetPack's own, from an "
                "environment created with --system-site-packages"
            )
        raise SourceError(
            f"cameras, pipelines and --show need OpenCV, which failed to import ({error}). {advice}"
        ) from error
    return cv2
