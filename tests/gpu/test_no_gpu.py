"""Behavior and error messages on a machine with no GPU."""

import json
from contextlib import nullcontext
from importlib import metadata

import pytest

import lcsdk
from lcsdk.adapters import onnx_runtime
from lcsdk.cuda.driver import NoGpuError, count_gpus
from lcsdk.diagnostics import self_test
from tests.support import requirements, synthetic


@pytest.fixture
def no_gpu():
    try:
        count_gpus()
    except NoGpuError:
        return
    pytest.skip("needs a machine with no GPU")


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"precision": "fp16"}])
def test_explicit_gpu_request_never_falls_back(no_gpu, color_model_path, options):
    with pytest.raises(lcsdk.Error, match="NVIDIA's driver"):
        lcsdk.Recognizer(color_model_path, **synthetic.COLOR_SETTINGS, **options)


def test_auto_selects_cpu_without_warning(no_gpu, color_model_path, caplog):
    with lcsdk.Recognizer(color_model_path, **synthetic.COLOR_SETTINGS) as recognizer:
        assert recognizer.device == "cpu"
    assert not caplog.text


def test_kernels_import_without_driver(no_gpu):
    assert requirements.require_module("lcsdk._cuda").CUDA_VERSION >= 12000

    class FakeCudaArray:
        @property
        def __cuda_array_interface__(self):
            return {"data": (256, False), "shape": (1, 2), "typestr": "<f4"}

    with pytest.raises(lcsdk.Error, match="CUDA cannot"):
        lcsdk.decide(FakeCudaArray(), 0)


def test_doctor_passes_on_cpu_and_fails_for_cuda(no_gpu, run_cli):
    process = run_cli("doctor", "--json")
    report = json.loads(process.stdout)
    assert process.returncode == 0
    assert report["CPU"].startswith(lcsdk._native.get_variant())
    assert report["path"].startswith("cpu in fp32, since")
    assert report["self-test"].startswith("passed")
    cuda_process = run_cli("doctor", "--device", "cuda")
    assert cuda_process.returncode == 1
    assert "FAILED" in cuda_process.stdout


def test_self_test_detects_swapped_channels(tmp_path):
    swapped = {"preprocess": "unit,order=bgr", "score": "exp", "threshold": 4}
    with lcsdk.Recognizer(self_test.build_color_model(), device="cpu", **swapped) as recognizer:
        errors = self_test.find_self_test_errors(recognizer, tmp_path)
    assert "were classified as ['blue', 'green', 'red', None]" in errors[0]


def test_build_selects_cpu_and_fails_for_cuda(no_gpu, run_cli, color_model_path):
    model = "--model", color_model_path, "--preprocess", "unit"
    assert json.loads(run_cli("build", "--json", *model).stdout)["device"] == "cpu"
    assert run_cli("build", "--device", "cuda", *model).returncode == 1


@pytest.mark.parametrize(
    ("offline_cores", "version", "is_rejected"),
    [("4-5\n", "1.26.0", True), ("4-5\n", "1.27.0", False), ("\n", "1.20.1", False)],
)
def test_offline_cores_raise_instead_of_aborting(
    tmp_path, monkeypatch, offline_cores, version, is_rejected
):
    (path := tmp_path / "offline").write_text(offline_cores)
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"onnxruntime": ["gpu"]})
    monkeypatch.setattr(metadata, "version", {"gpu": version}.get)
    expectation = pytest.raises(lcsdk.Error, match=r"cores 4-5 offline.*nvpmodel")
    with expectation if is_rejected else nullcontext():
        onnx_runtime.check_offline_cores(path)
