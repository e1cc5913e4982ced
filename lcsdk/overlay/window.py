"""An OpenCV window that displays the overlay."""

import os
import subprocess
import sys

import numpy as np
from numpy.typing import NDArray

from lcsdk.adapters.opencv import import_opencv
from lcsdk.errors import Error

_WINDOW_NAME = "lcsdk"
_QUIT_KEYS = (ord("q"), 27)
_MAX_INITIAL_SIZE = 1280, 720
_PROBE_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[1:]; import cv2; cv2.namedWindow('{_WINDOW_NAME}')"
)
_FALLBACK_HINT = "Use --save out.mp4 instead"


class Window:
    def __init__(self) -> None:
        """Raise `Error` if no window can be created. The window opens with the first image."""
        if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise Error(f"--show needs a display, and there is none (no DISPLAY). {_FALLBACK_HINT}")
        self._cv2 = import_opencv()
        # Probe in a subprocess, because Qt aborts when it cannot reach the display.
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE_PROGRAM, *sys.path], capture_output=True
        )
        if b"not implemented" in probe.stderr:
            raise Error(
                "--show needs a display, which this headless OpenCV cannot use: replace the "
                f"package opencv-python-headless with opencv-python. Or: {_FALLBACK_HINT.lower()}"
            )
        if probe.returncode:
            reason = probe.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise Error(f"--show cannot open a window on the display ({reason}). {_FALLBACK_HINT}")
        # Load Qt's X11 plugin before PyAV is imported. The two wheels bundle xcb libraries under
        # the same names, and Qt deadlocks with PyAV's.
        self._cv2.namedWindow(_WINDOW_NAME)
        self._cv2.destroyWindow(_WINDOW_NAME)
        self._is_open = False

    def show(self, image: NDArray[np.uint8], seconds: float = 0) -> bool:
        """Display `image` for at least `seconds`. Return False once the window is closed."""
        cv2 = self._cv2
        if not self._is_open:
            self._is_open = True
            height, width = image.shape[:2]
            scale = min(1, _MAX_INITIAL_SIZE[0] / width, _MAX_INITIAL_SIZE[1] / height)
            cv2.namedWindow(_WINDOW_NAME, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
            cv2.resizeWindow(_WINDOW_NAME, round(width * scale), round(height * scale))
        cv2.imshow(_WINDOW_NAME, image)
        return (
            cv2.waitKey(max(1, round(1000 * seconds))) not in _QUIT_KEYS and not self._is_closed()
        )

    def close(self) -> None:
        if self._is_open:
            self._cv2.destroyAllWindows()

    def _is_closed(self) -> bool:
        # GTK does not report visibility, but any property of a closed window is -1 or an error.
        try:
            return bool(self._cv2.getWindowProperty(_WINDOW_NAME, self._cv2.WND_PROP_AUTOSIZE) < 0)
        except self._cv2.error:
            return True
