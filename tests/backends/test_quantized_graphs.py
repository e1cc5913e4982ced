"""Graphs that were quantized before lcsdk got them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import lcsdk
from lcsdk import _native
from tests.support import requirements
from tests.support.quantized_models import (
    FORMS,
    FRAMES,
    SETTINGS,
    save_float_model,
    save_quantized_model,
)

SCRIPT = """
import json, sys, lcsdk, numpy
frames = list(numpy.load("frames.npy"))
for path in sys.argv[1:]:
    print(json.dumps(lcsdk.Recognizer(path, device="cpu", threads=1).logits(frames).tolist()))
"""


@pytest.mark.parametrize("cpu", ["native", "without VNNI"])
def test_logits_match_the_float_model(tmp_path, cpu):
    if cpu != "native" and "avx2" not in _native.list_variants():
        pytest.skip("needs an x86 processor")
    # Valgrind's processor has AVX2 and no VNNI.
    runner = [] if cpu == "native" else [requirements.require_program("valgrind"), "--tool=none"]
    expected = lcsdk.Recognizer(save_float_model(tmp_path / "a.onnx"), **SETTINGS).logits(FRAMES)
    bundles = [tmp_path / f"{index}.lcsdk" for index in range(len(FORMS))]
    for form, bundle in zip(FORMS, bundles, strict=True):
        lcsdk.Recognizer(save_quantized_model(tmp_path, *form), **SETTINGS).save(bundle)
    np.save(tmp_path / "frames.npy", FRAMES)
    process = subprocess.run(
        [*runner, sys.executable, "-c", SCRIPT, *bundles],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert process.returncode == 0, process.stderr
    errors = {
        form: np.abs(json.loads(line) - expected).max() / np.abs(expected).max()
        for form, line in zip(FORMS, process.stdout.splitlines(), strict=True)
    }
    assert {form: error for form, error in errors.items() if not error < 0.03} == {}
