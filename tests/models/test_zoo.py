import hashlib
import http.server
import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import lcsdk
from lcsdk.adapters import onnx_runtime
from lcsdk.calibration import scoring
from lcsdk.diagnostics.synthetic_models import build_seeded_alexnet_onnx, generate_sample_crops
from lcsdk.images.dataset import find_images, read_image_directory
from lcsdk.images.samples import SAMPLES
from lcsdk.models import zoo
from tests.support import reference, requirements, synthetic


def test_resnet18_accepts_sample_objects_and_rejects_textures(resnet18):
    labels = {path.stem: resnet18(path).label for path in find_images(SAMPLES)}
    assert "cat" in labels.pop("cat")
    assert labels.pop("coffee") == "espresso"
    assert set(labels.values()) == {None}


def test_shipped_thresholds_hold_on_imagenet(resnet18, data_directory):
    known = read_image_directory(data_directory / "data/imagenet/known", resnet18.labels)
    unknown = list(find_images(data_directory / "data/imagenet/unknown"))[::4]
    known_outputs, unknown_outputs = (
        resnet18.compute_outputs(p)[0] for p in (known.paths, unknown)
    )
    assert np.mean(known_outputs.logits.argmax(axis=1) == known.classes) > 0.8
    calibration = resnet18.model.get_calibration(resnet18.precision)
    assert len(calibration.thresholds) == 7
    for score, threshold in calibration.thresholds.items():
        known_scores, unknown_scores = (
            scoring.compute_scores(o, score, calibration.statistics)
            for o in (known_outputs, unknown_outputs)
        )
        assert np.mean(known_scores < threshold) <= 0.05
        assert scoring.compute_auroc(known_scores, unknown_scores) > 0.7


@pytest.mark.parametrize("recipe", [None, "imagenet,order=bgr"])
def test_blank_frame_is_never_known(resnet18, recipe):
    noise = np.random.default_rng(0).integers(0, 16, (480, 640, 3), np.uint8)
    solid_frames = [np.full_like(noise, color) for color in (0, 255, (0, 200, 0))]
    rule = {"score": "exp", "threshold": -100, "preprocess": recipe}
    lenient = lcsdk.Recognizer(resnet18.model, device="cpu", **rule)
    assert [(r.known, r.blank) for r in lenient.batch([*solid_frames, noise])] == [
        (False, True)
    ] * 4


def test_each_score_uses_its_own_threshold(resnet18):
    exp_recognizer = lcsdk.Recognizer("ResNet18", device="cpu", score="exp")
    assert (resnet18.score, exp_recognizer.score) == ("blend", "exp")
    assert 9 < exp_recognizer.threshold < 13


def test_cached_model_opens_no_socket(resnet18, tmp_path):
    trace = tmp_path / "trace"
    strace_command = (
        requirements.require_program("strace"),
        "-f",
        "-o",
        trace,
        "-e",
        "trace=socket,execve",
    )
    environment = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k}
    command = *strace_command, sys.executable, "-m", "lcsdk", "predict", "--device", "cpu"
    subprocess.run(command, check=True, cwd=tmp_path, env=environment)
    assert "execve" in trace.read_text()
    assert "AF_INET" not in trace.read_text()


def test_int8_score_is_independent_of_vnni(tmp_path):
    if "avx2" not in lcsdk._native.list_variants():
        pytest.skip("needs an x86 processor")
    script = (
        "import lcsdk._native, sys; assert lcsdk._native.get_variant() == 'avx2';"
        "print(lcsdk.Recognizer(sys.argv[1], device='cpu', threads=1)(sys.argv[2]).score)"
    )
    bundle, image_path = Path(__file__).parents[1] / "bundles/format1.lcsdk", SAMPLES / "cat.jpg"
    # Valgrind's processor has AVX2 and no VNNI.
    command = (
        requirements.require_program("valgrind"),
        "-q",
        "--tool=none",
        sys.executable,
        "-c",
        script,
    )
    process = subprocess.run(
        [*command, bundle, image_path], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.returncode == 0 and "using fp32" not in process.stderr, process.stderr
    assert float(process.stdout) == pytest.approx(
        lcsdk.Recognizer(bundle, device="cpu")(image_path).score, 1e-3
    )


def test_alexnet_loads_from_local_weights(tmp_path, monkeypatch):
    """The real topology, with seeded weights instead of the trained ones."""
    published = build_seeded_alexnet_onnx().SerializeToString()
    (tmp_path / "bvlcalexnet-12.onnx").write_bytes(published)
    with pytest.raises(lcsdk.Error, match="SHA-256"):
        lcsdk.Recognizer("alexnet", cache_dir=tmp_path)
    entry = zoo.ENTRIES["alexnet"]
    weights = entry.weights._replace(sha256=hashlib.sha256(published).hexdigest())
    monkeypatch.setitem(zoo.ENTRIES, "alexnet", entry._replace(weights=weights))

    alexnet = lcsdk.Recognizer("alexnet", device="cpu", cache_dir=tmp_path)
    assert (alexnet.score, alexnet.threshold) == ("exp", math.log(590660400))
    assert alexnet.model.graph.signature.batch_size is None
    images = [
        reference.resize_image(reference.convert_to_rgb(*view[:2]), lcsdk.Preprocess(224))
        for view in generate_sample_crops(5)
    ]
    logits = alexnet.logits(images, pixels="rgb")
    assert alexnet(images[0], pixels="rgb").score == pytest.approx(
        lcsdk.cognizance(logits)[0], 1e-5
    )
    session = onnx_runtime.open_session(published)
    for image, row in zip(images, logits, strict=True):
        bgr = (image - np.float32([123.68, 116.779, 103.939]))[..., ::-1]
        log_p = np.log(session.run(None, {"data_0": bgr.transpose(2, 0, 1)[None]})[0][0])
        assert np.abs(row - lcsdk.cognizance(row[None]) - log_p).max() < 1e-4 * np.abs(row).max()
    assert alexnet(np.zeros((99, 99, 3), np.uint8)).blank


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """A mock model hub, which serves one synthetic model as every file."""

    content = synthetic.build_small_network(1000, size=224).SerializeToString()

    def do_HEAD(self):
        self.send_response(403 if self.server.mode == "reject" else 200)
        self.send_header("Content-Length", str(len(self.content)))
        self.send_header("ETag", '"synthetic"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.server.headers_seen.append(dict(self.headers))

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content[:1000])
        self.server.started.set()
        if self.server.mode == "stall":
            self.server.finished.wait(30)
        else:
            self.wfile.write(self.content[1000:])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.mode, server.headers_seen = "serve", []
    server.started, server.finished = threading.Event(), threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    digest = hashlib.sha256(MockHubHandler.content).hexdigest()
    script = (
        "from lcsdk.cli import main; from lcsdk.models import zoo; entry = zoo.ENTRIES['alexnet'];"
        f"weights = entry.weights._replace(sha256='{digest}');"
        "zoo.ENTRIES['alexnet'] = entry._replace(weights=weights); main()"
    )
    endpoint = f"http://127.0.0.1:{server.server_port}"
    environment = os.environ | {
        "HF_ENDPOINT": endpoint,
        "HF_TOKEN": "private",
        "HF_HUB_OFFLINE": "0",
    }

    def start_prediction(cache=tmp_path / "cache", prelude=""):
        command = "predict", "--model", "alexnet", "--device", "cpu", "--cache-dir", cache
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [sys.executable, "-c", prelude + script, *command],
            cwd=tmp_path,
            env=environment,
            **pipes,
        )

    server.start_prediction = start_prediction
    yield server
    server.finished.set()
    server.shutdown()
    server.server_close()


def wait_for_exit(process):
    output = process.communicate(timeout=120)[0]
    assert "Traceback" not in output
    return process.returncode, output


def test_cache_handles_concurrent_downloads_offline_use_and_corruption(hub, tmp_path):
    assert [
        wait_for_exit(process)[0] for process in (hub.start_prediction(), hub.start_prediction())
    ] == [0, 0]
    assert "private" not in str(hub.headers_seen)
    hub.mode = "reject"
    assert wait_for_exit(hub.start_prediction())[0] == 0
    hub.mode = "serve"
    for path in (tmp_path / "cache").rglob("*.*"):
        path.write_bytes(path.read_bytes()[:-100])
    status, output = wait_for_exit(hub.start_prediction())
    assert (status, "rebuilding it" in output) == (0, True)


def test_download_accepts_timeouts_that_mean_unlimited(hub):
    prelude = (
        "import os; os.environ.update("
        "HF_HUB_ETAG_TIMEOUT='1500000000', HF_HUB_DOWNLOAD_TIMEOUT='99999999999');"
    )
    status, output = wait_for_exit(hub.start_prediction(prelude=prelude))
    assert status == 0, output


def test_download_error_names_local_weights_path(hub, tmp_path):
    hub.mode = "reject"
    status, output = wait_for_exit(hub.start_prediction())
    assert status == 1
    assert "403" in output
    assert str(tmp_path / "cache" / "bvlcalexnet-12.onnx") in output


def test_interrupted_download_leaves_no_partial_file(hub, tmp_path):
    hub.mode = "stall"
    process = hub.start_prediction()
    assert hub.started.wait(60)
    time.sleep(0.2)
    process.send_signal(2)
    assert wait_for_exit(process)[0] == 130
    assert {path.name for path in (tmp_path / "cache").iterdir()} <= {".lock"}


@pytest.mark.parametrize("name", ["file", "file/cache"])
def test_unwritable_cache_logs_warning(hub, tmp_path, name):
    (tmp_path / "file").touch()
    status, output = wait_for_exit(hub.start_prediction(tmp_path / name))
    assert (status, "not cached" in output) == (0, True)


def test_full_disk_error_leaves_no_partial_file(hub, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000));"
    status, output = wait_for_exit(hub.start_prediction(prelude=limit))
    assert (status, "File too large" in output) == (1, True)
    assert {path.name for path in (tmp_path / "cache").iterdir()} <= {".lock"}
