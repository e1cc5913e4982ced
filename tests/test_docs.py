"""Tests of the code examples, command lines and links in the documentation."""

import re
import shlex
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image

from lcsdk.cli import main
from lcsdk.images.samples import SAMPLES
from tests.support import requirements, synthetic

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lcsdk ")]


@pytest.fixture
def example_directory(tmp_path, monkeypatch, color_model_path, resnet18):
    """Change to a directory with the input files that the examples refer to."""
    cv2 = requirements.require_module("cv2")
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "coffee.jpg", "photo.jpg")
    shutil.copy(color_model_path, "mine.onnx")
    shutil.copytree(SAMPLES, "new-photos")
    Path("labels.txt").write_text("\n".join(synthetic.COLORS))
    for n, frame in enumerate(synthetic.create_scenes(300)):
        (class_directory := Path("photos", synthetic.COLORS[n % 3])).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(frame[..., ::-1]).save(class_directory / f"{n}.png")
    for color in synthetic.COLORS[:2]:
        Path("images", color).mkdir(parents=True)
        for path in sorted(Path("photos", color).iterdir())[:10]:
            shutil.copy(path, Path("images", color))
    video = cv2.VideoWriter("belt.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (600, 400))
    for n in range(10):
        video.write(np.roll(cv2.imread("photo.jpg"), n, axis=1))
    video.release()
    shutil.copy("belt.mp4", "clip.mp4")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, example_directory, capsys):
    namespace = {}
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert capsys.readouterr().out


def test_own_model_commands_write_video_and_onnx(example_directory, run_cli, tmp_path):
    for arguments in extract_commands(ROOT / "docs/own-model.md"):
        process = run_cli(*arguments, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
    assert all(Path(name).stat().st_size for name in ("labeled.mp4", "decided.onnx"))


@parametrize_pages
def test_commands_use_valid_options(page, monkeypatch):
    monkeypatch.chdir(ROOT)  # parsing `--config` reads the file
    for name, *arguments in extract_commands(page):
        command = main.get_command(click.Context(main), name)
        assert command.make_context(name, arguments).params


@parametrize_pages
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
