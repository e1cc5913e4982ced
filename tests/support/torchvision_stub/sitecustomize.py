"""Declares the two detection operators without which torchvision, and so timm, fails to import.

PyPI's torchvision cannot load its compiled operators beside a CPU-only PyTorch, which CI has. No
test calls them. Child processes run this file when its directory is on PYTHONPATH.
"""

from importlib.metadata import version

if "+cpu" in version("torch") and "+cpu" not in version("torchvision"):
    import torch

    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
