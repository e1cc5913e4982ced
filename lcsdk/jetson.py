"""Detection of NVIDIA Jetson modules."""

import platform


def is_jetson() -> bool:
    return "tegra" in platform.release()
