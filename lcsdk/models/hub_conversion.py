"""Converts safetensors weights to ONNX in a child process.

The application's process then never imports PyTorch, and holds none of its memory.
"""

import json
import logging
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, run

from lcsdk.errors import ModelError
from lcsdk.models.hub_config import CONFIG_FILE, HubConfig

log = logging.getLogger("lcsdk")

WEIGHTS_FILE = "model.safetensors"
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; import json; "
    "from lcsdk.graph.importer.pytorch_export import run_job; run_job(json.loads(sys.argv[1]))"
)
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def check_convertible(config: HubConfig, size: tuple[int, int] | None) -> tuple[int, int]:
    """Return the input size to export at. Raise `ModelError` if a conversion cannot succeed."""
    architecture = config.architecture
    if architecture is None:
        raise ModelError(f"it has no ONNX file, and no {CONFIG_FILE} that names an architecture")
    if not (config.is_timm or re.search("Model(WithProjection)?$|ImageClassif", architecture)):
        raise ModelError(
            f"it is a {architecture}; expected an image classifier or an image embedding model"
        )
    if not (size := size or config.input_size):
        raise ModelError(
            f"it is a {architecture} with no usable image preprocessing. If it takes images, give "
            "their size: preprocess='imagenet,size=224' (--preprocess), for example"
        )
    packages = "torch", "timm" if config.is_timm else "transformers"
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ModelError(
            f"it has no ONNX file, and its conversion requires {' and '.join(missing)}: "
            "pip install 'lcsdk[hub]'. Or calibrate it on another machine, and deploy the bundle"
        )
    return size


def convert_to_onnx(source: Path, size: tuple[int, int], work_directory: Path) -> Path:
    """Export the model in the directory `source`. Return the new file, in `work_directory`."""
    # The libraries see these two files only, so they can find neither code nor a pickle.
    directory = work_directory.resolve() / "conversion"
    directory.mkdir()
    (directory / WEIGHTS_FILE).symlink_to((source / WEIGHTS_FILE).resolve())
    config = json.loads((source / CONFIG_FILE).read_bytes())  # accepts a BOM, unlike the libraries
    (directory / CONFIG_FILE).write_text(json.dumps(config))
    output_path, error_path = directory / "model.onnx", directory / "error.txt"
    job = {
        "directory": directory,
        "size": size,
        "output_path": output_path,
        "error_path": error_path,
    }
    log.info("converting %s to ONNX; the result is cached", WEIGHTS_FILE)
    process = run(
        [sys.executable, "-c", _PROGRAM, json.dumps(job, default=str), *map(str, sys.path)],
        env=os.environ | _ENVIRONMENT,
        stdin=DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    log.debug("output of the conversion: %s", process.stderr)
    if process.returncode == 0:
        return output_path
    if error_path.exists():
        reason = " ".join(error_path.read_text(encoding="utf-8").split())
    elif process.returncode < 0:
        reason = f"signal {-process.returncode} ended it, possibly for lack of memory"
    else:
        reason = process.stderr.strip().rpartition("\n")[2]
    raise ModelError(f"the conversion to ONNX at {size[0]}x{size[1]} failed: {reason:.500}")
