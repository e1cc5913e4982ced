import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support import synthetic


@pytest.fixture
def flags(color_model_path):
    return "--model", str(color_model_path), "--device", "cpu", *synthetic.COLOR_FLAGS


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "more").mkdir()
    for color, name in ("red", "a.PNG"), ("gray", "b.png"), ("blue", "more/c.png"):
        Image.fromarray(synthetic.create_frame(color)[..., ::-1]).save(tmp_path / name)
    return tmp_path


def test_predict_defaults_to_sample_images(run_cli, resnet18):
    process_result = run_cli("predict")
    assert process_result.returncode == 0
    rows = {line.split()[-1]: line.split() for line in process_result.stdout.splitlines()[1:]}
    assert rows["coffee.jpg"][:2] == ["known", "espresso"]
    assert rows["gravel.jpg"][0] == "unknown"


def test_json_records_have_documented_keys(run_cli, flags, image_directory):
    process_result = run_cli("predict", image_directory, "--json", *flags)
    records = [json.loads(line) for line in process_result.stdout.splitlines()]
    assert process_result.returncode == 0
    assert list(records[0]) == [
        "source",
        "known",
        "label",
        "closest",
        "index",
        "score",
        "threshold",
        "background",
        "p_value",
    ]
    assert [(r["source"], r["label"]) for r in records] == [
        (str(image_directory / "a.PNG"), "0"),
        (str(image_directory / "b.png"), None),
        (str(image_directory / "more/c.png"), "2"),
    ]


def test_predict_reports_failures_and_continues(run_cli, flags, image_directory):
    (image_directory / "aa.jpg").write_text("not an image")
    (image_directory / "empty").mkdir()
    paths = image_directory / "gone.jpg", image_directory / "empty", image_directory
    process_result = run_cli("predict", *paths, "--json", *flags)
    records = [json.loads(line) for line in process_result.stdout.splitlines()]
    assert process_result.returncode == 1
    assert [list(r) for r in records if "known" not in r] == [["source", "error"]] * 3
    assert len(records) == 6
    assert "aa.jpg: it is not a JPEG" in run_cli("predict", *paths, *flags).stderr


def test_control_characters_in_file_name_are_escaped(run_cli, flags, image_directory):
    (image_directory / "b.png").rename(image_directory / os.fsdecode(b"b\nknown \x1b[2J\xff.png"))
    process_result = run_cli("predict", image_directory, *flags)
    assert (process_result.returncode, len(process_result.stdout.splitlines())) == (0, 4)
    assert "\x1b" not in process_result.stdout


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--threshold", "3"], 2), (["--preprocess", "x"], 2), (["--nope"], 2), (["--model", "x"], 1)],
)
def test_invalid_option_exits_without_traceback(run_cli, arguments, status):
    process_result = run_cli("predict", *arguments)
    assert (process_result.returncode, process_result.stdout) == (status, "")
    assert "Error" in process_result.stderr
    assert "Traceback" not in process_result.stderr


@pytest.mark.parametrize("ending", ["closed pipe", "Ctrl-C"])
def test_interrupted_run_exits_without_traceback(flags, image_directory, ending):
    for n in range(5000):
        os.link(image_directory / "a.PNG", image_directory / f"{n}.png")
    command = sys.executable, "-m", "lcsdk", "predict", image_directory, *flags
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=image_directory
    )
    process.stdout.readline()
    if ending == "Ctrl-C":
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    process.stdout.close()
    assert len(process.stderr.read().splitlines()) == 1
    assert process.wait(10) == (130 if ending == "Ctrl-C" else 1)


def test_full_disk_error_names_cause(flags, image_directory):
    # -B: under the file size limit below, Python would leave truncated bytecode files.
    command = [sys.executable, "-B", "-m", "lcsdk", "predict", *flags, image_directory]
    with Path("/dev/full").open("w") as full:
        process_result = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=image_directory
        )
    assert process_result.returncode == 1
    assert process_result.stderr.endswith("No space left on device\n")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command += "--cache-dir", image_directory / "empty"
    process_result = subprocess.run(
        command, capture_output=True, text=True, cwd=image_directory, preexec_fn=limit_file_size
    )
    assert (process_result.returncode, "set TMPDIR" in process_result.stderr) == (1, True)


@pytest.mark.parametrize(
    "command",
    [
        ("calibrate", "--known", ".", "-o"),
        ("evaluate", "--known", ".", "--unknown", ".", "--report"),
        ("export", "-o"),
        ("watch", "clip.mp4", "--save"),
    ],
    ids=lambda command: command[0],
)
def test_output_path_is_validated_before_inference(run_cli, flags, color_model_path, command):
    for output, message in (
        (color_model_path, "would destroy an input"),
        (color_model_path / "a", "cannot write"),
    ):
        assert message in run_cli(*command, output, *flags[:2]).stderr


def test_bench_times_each_stage(run_cli, flags):
    seconds = json.loads(run_cli("bench", "--frame", "320x240", "--json", *flags).stdout)["seconds"]
    assert list(seconds)[:4] == ["preprocess", "engine", "decide", "whole call"]
    assert all(0 < timing["median"] <= timing["p99"] for timing in seconds.values())


def test_every_command_has_help(run_cli):
    listed = run_cli("--help").stdout.split("Commands:")[1]
    commands = [line.split()[0] for line in listed.strip().splitlines()]
    assert len(commands) == 11
    assert all("--model" in run_cli(command, "--help").stdout for command in commands)


def test_closed_stdout_error_names_cause(run_cli):
    process_result = run_cli("predict", preexec_fn=lambda: os.close(1))
    assert process_result.returncode == 1
    assert process_result.stderr.startswith("Error: standard output is closed")
