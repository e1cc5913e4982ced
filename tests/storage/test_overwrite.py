import os
import stat
import zipfile
from functools import partial
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import lcsdk
from lcsdk.cli import main
from lcsdk.cli.overwrite import check_command_output
from lcsdk.evaluation.report import write_report
from lcsdk.evaluation.study import run_study
from lcsdk.storage.filesystem import replace_atomically, write_atomically
from lcsdk.storage.overwrite import check_output
from tests.support import synthetic


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working and home directory, with a model, its external weights, labels and images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(
        synthetic.build_color_model(),
        "model.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=0,
    )
    Path("labels.txt").write_text("\n".join(synthetic.COLORS))
    Path("notes.txt").write_text("unrelated")
    for color in (*synthetic.COLORS, "gray"):
        directory = Path("unknown") if color == "gray" else Path("known", color)
        directory.mkdir(parents=True)
        for seed in range(4):
            Image.fromarray(synthetic.create_scene(color, seed)[..., ::-1]).save(
                directory / f"{seed}.png"
            )


def run_command(command, output, *flags):
    arguments = {
        "export": ["export", "-o"],
        "evaluate": ["evaluate", "--known", "known", "--unknown", "unknown", "--report"],
    }[command]
    model_flags = "--model", "~/model.onnx", "--labels", "labels.txt", "--device", "cpu"
    return CliRunner().invoke(
        main, [*arguments, output, *model_flags, *synthetic.COLOR_FLAGS, *flags]
    )


@pytest.mark.parametrize(
    ("command", "output"),
    [
        *(("export", name) for name in ("model.onnx", "weights.bin", "~/labels.txt")),
        *(("evaluate", name) for name in ("weights.bin", "known/red/1.png", "unknown/0.png")),
    ],
)
def test_command_never_replaces_an_input(command, output):
    content = Path(output).expanduser().read_bytes()
    result = run_command(command, output, "--overwrite")
    assert result.exit_code == 2
    assert "would destroy an input" in result.output
    assert Path(output).expanduser().read_bytes() == content


@pytest.mark.parametrize(("command", "other"), [("export", "evaluate"), ("evaluate", "export")])
def test_command_replaces_only_its_own_kind_by_default(command, other):
    assert "--overwrite" in run_command(command, "notes.txt").output
    assert Path("notes.txt").read_text() == "unrelated"
    assert run_command(command, "notes.txt", "--overwrite").exit_code == 0
    assert run_command(command, "notes.txt").exit_code == 0
    assert run_command(other, "notes.txt").exit_code == 2


@pytest.mark.parametrize(
    "source",
    [
        "~/in put.mp4",
        "symlink.mp4",
        "hardlink.mp4",
        "file://{cwd}/in%20put.mp4",
        "FILE://localhost{cwd}/in put.mp4",
        'filesrc location="in put.mp4" ! decodebin',
        "uridecodebin uri=file://{cwd}/symlink.mp4 ! videoconvert",
        "known",
    ],
)
def test_input_is_recognized_under_any_name(source):
    Path("in put.mp4").write_text("video")
    for link in "symlink.mp4", "known/red/link.png":
        Path(link).symlink_to(Path("in put.mp4").absolute())
    os.link("in put.mp4", "hardlink.mp4")
    inputs = [None, "0", "x" * 5000, source.format(cwd=Path.cwd())]
    with pytest.raises(lcsdk.Error, match="would destroy an input"):
        check_command_output("in put.mp4", None, inputs=inputs, overwrite=True)
    check_command_output("notes.txt", None, inputs=inputs, overwrite=True)


def test_bundle_is_recognized_by_content_and_replaced_in_place(color_recognizer):
    color_recognizer.save("renamed.bin")
    check_command_output("renamed.bin", "bundle", model="renamed.bin")
    with pytest.raises(lcsdk.Error, match="would destroy an input"):
        check_command_output("renamed.bin", "export", model="renamed.bin", overwrite=True)
    with zipfile.ZipFile("other.lcsdk", "w") as archive:
        archive.writestr("manifest.json", "{}")
    with pytest.raises(lcsdk.Error, match="not an lcsdk bundle"):
        check_output("other.lcsdk", "bundle")


def test_saved_images_never_replace_input_images():
    Path("earlier/fooling/0").mkdir(parents=True)
    Path("unknown/0.png").rename("earlier/fooling/0/00000.png")
    Path("unknown/link").symlink_to("../earlier")
    result = run_command("evaluate", "report.html", "--fooling", "1", "--save-images", "earlier")
    assert result.exit_code == 2
    assert "earlier/fooling holds an input (unknown/link/fooling/0/00000.png)" in result.output


@pytest.mark.parametrize("kind", ["bundle", "report"])
def test_python_call_replaces_only_its_own_kind_by_default(color_recognizer, kind):
    is_report = kind == "report"
    write = (
        partial(write_report, run_study(color_recognizer, "known", "unknown"))
        if is_report
        else color_recognizer.save
    )
    with pytest.raises(lcsdk.Error, match=f"not an lcsdk {kind}"):
        write("notes.txt")
    assert Path("notes.txt").read_text() == "unrelated"
    write("notes.txt", overwrite=True)
    write("notes.txt")


def test_empty_file_is_replaced():
    Path("from_mktemp").touch()
    assert run_command("export", "from_mktemp").exit_code == 0


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o664])
def test_atomic_write_keeps_mode(mode):
    Path("notes.txt").chmod(mode)
    with replace_atomically("notes.txt") as temporary_path:
        temporary_path.write_text("new")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(Path("notes.txt").stat().st_mode) == mode


@pytest.mark.parametrize(("name", "expected"), [("~/new", "new"), ("~no such user",) * 2])
def test_atomic_write_creates_file_with_default_mode(name, expected):
    write_atomically(name, b"new")
    assert Path(expected).stat().st_mode == Path("notes.txt").stat().st_mode
