import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk.cli.ray_predict import _map_paths
from lcsdk.images.samples import SAMPLES
from tests.support import requirements, synthetic

BUNDLE = Path(__file__).parents[1] / "bundles/format1.lcsdk"


def test_recognizer_is_usable_in_spawned_processes():
    recognizer, frames = lcsdk.Recognizer(BUNDLE, device="cpu"), synthetic.create_scenes(6)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert pool.map(recognizer, frames, 3) == list(map(recognizer, frames))


def test_cpu_recognizer_runs_and_closes_after_fork(tmp_path):
    script = """
import os, sys, threading, time, lcsdk, numpy
recognizer = lcsdk.Recognizer(sys.argv[1], device="cpu", threads=2)
frame = numpy.random.randint(0, 255, (64, 64, 3), "u1")
before = recognizer(frame)
threading.Thread(target=recognizer._lock.acquire).start()  # as during a concurrent call
time.sleep(0.1)
if os.fork() == 0:
    with recognizer:
        sys.exit(recognizer(frame) != before)
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script, BUNDLE], check=True, timeout=60, cwd=tmp_path)


def test_thread_pool_runs_after_main_thread_returns(tmp_path):
    script = """
import sys, threading, time, lcsdk
def run_camera():
    time.sleep(0.2)
    recognizer = lcsdk.Recognizer(sys.argv[1], device="cpu", threads=2, preprocess="unit")
    print(len(recognizer.logits([sys.argv[2]] * 4)))
threading.Thread(target=run_camera).start()
"""
    model = synthetic.save_model(synthetic.build_small_network(size=96), tmp_path / "model.onnx")
    command = sys.executable, "-c", script, model, SAMPLES / "cat.jpg"
    assert subprocess.check_output(command, timeout=60, cwd=tmp_path) == b"4\n"


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory):
    # Even with statistics off, Ray queries cloud metadata services unless a provider is set.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other work on the machine starves them
    # Without clusters Ray binds loopback alone, and does not look for this machine's address.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = requirements.require_module("ray")
    context = ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    address = context.address_info["gcs_address"]
    assert address.startswith("127.0.0.1:")
    yield ray, address
    ray.shutdown()


def test_ray_matches_local_run_despite_killed_worker(cluster, run_cli, tmp_path):
    ray, address = cluster
    for n, frame in enumerate(synthetic.create_scenes(40)):
        Image.fromarray(frame).resize((640, 480)).save(tmp_path / f"{n}.jpg")
    for n in range(40, 4000):
        os.link(tmp_path / f"{n % 40}.jpg", tmp_path / f"{n}.jpg")
    (tmp_path / "broken.jpg").touch()
    arguments = "predict", tmp_path, "--model", BUNDLE, "--device", "cpu", "--json"
    command = sys.executable, "-m", "lcsdk", *arguments, "--ray", address
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        lines = [process.stdout.readline()]
        actors = ray._private.state.actors().values()
        killed_actor = next(
            a for a in actors if "_Worker" in a["ActorClassName"] and a["State"] == "ALIVE"
        )
        os.kill(killed_actor["Pid"], 9)
        lines += process.stdout.readlines()
    assert process.returncode == 1
    assert ray._private.state.actors(killed_actor["ActorID"])["NumRestarts"] == 1

    records, expected = (
        [json.loads(line) for line in text]
        for text in (lines, run_cli(*arguments).stdout.splitlines())
    )
    assert len(records) == 4001
    scores = ([record.pop("score", 0) for record in run] for run in (records, expected))
    np.testing.assert_allclose(*scores, rtol=1e-4, atol=1e-4)
    assert records == expected


def test_ray_workers_get_batch_size_and_dedicated_gpu(tmp_path):
    ray, settings = MagicMock(), SimpleNamespace(cache_directory=tmp_path, build=True)
    ray.cluster_resources.return_value = {"GPU": 2, "CPU": 8}
    recognizer = SimpleNamespace(device="cuda:1", precision="fp16", model=None, _settings=settings)
    list(_map_paths(ray, recognizer, ["a.jpg"], 2, None))
    options = ray.data.from_items().map_batches.call_args.kwargs
    assert (options["num_gpus"], options["batch_size"]) == (1, 64)
    assert options["fn_constructor_args"][1]["device"] == "cuda"
