"""The backend against TensorRT's type stubs."""

import ast
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from tests.gpu.emulator import ROOT
from tests.support import requirements

CONFIG = """
[mypy]
strict = True
follow_imports = silent
[mypy-onnxruntime.*,pycuda.*]
ignore_missing_imports = True
[mypy-tensorrt.*,tensorrt_bindings.*]
ignore_errors = True
"""


def fix_stub(stub):
    """As published, a few signatures are not Python, and the data type `bool` hides Python's."""

    def fix_signature(match):
        try:
            ast.parse(f"{match[0]} ...")
        except SyntaxError:
            return f"def {match[1]}(self, *args, **kwargs):"
        return match[0]

    return re.sub(r"(?m)^bool: DataType.*", "", re.sub(r"(?m)def (\w+)\(.*:$", fix_signature, stub))


@pytest.fixture
def run_mypy(tmp_path):
    requirements.require_module("mypy")
    try:
        files = metadata.files("tensorrt-stubs")
    except metadata.PackageNotFoundError:
        requirements.skip_or_fail("needs the package tensorrt-stubs")
    for file in files:
        if file.suffix == ".pyi":
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(fix_stub(file.read_text()))
    (tmp_path / "mypy.ini").write_text(CONFIG)

    def run(*targets):
        options = "--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path / "cache"
        command = [sys.executable, "-m", "mypy", *options, *targets]
        environment = os.environ | {"MYPYPATH": str(tmp_path)}
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)

    return run


def test_backend_type_checks_against_tensorrt_stubs(run_mypy):
    process = run_mypy("lcsdk/backends/tensorrt")
    assert process.returncode == 0, process.stdout
    misuse = "import tensorrt as trt\ntrt.Builder(trt.Logger()).create_network('explicit')"
    assert "arg-type" in run_mypy("-c", misuse).stdout
