import re
import subprocess
import sys
from pathlib import Path

import pytest

from lcsdk.images.samples import SAMPLES
from tests.support import video_files

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    path = EXAMPLES / name
    assert len(path.read_text().splitlines()) < 30
    return subprocess.check_output([sys.executable, path, *arguments], text=True).splitlines()


@pytest.mark.usefixtures("resnet18")
def test_webcam_example_labels_frames(tmp_path):
    still = "-loop", 1, "-i", SAMPLES / "coffee.jpg", "-frames:v", 3, "-s", "600x400"
    video = video_files.run_ffmpeg(*still, tmp_path / "a.mp4")
    assert run_example("webcam.py", video) == ["0 espresso", "1 espresso", "2 espresso"]


@pytest.mark.usefixtures("resnet18")
def test_detector_crops_example_labels_boxes():
    cat, coffee, gravel = run_example("detector_crops.py")
    assert re.fullmatch(r"\(20, 20, 320, 320\) (.* cat|tabby)", cat)
    assert coffee.endswith("espresso")
    assert gravel.endswith("unknown")


def test_streaming_is_an_attribute_of_the_package():
    subprocess.run([sys.executable, "-c", "import lcsdk; lcsdk.streaming.TrackVoter()"], check=True)


def test_own_logits_example_rejects_unknown_inputs():
    known, unknown = (int(line.partition("%")[0]) for line in run_example("own_logits.py"))
    assert known >= 95
    assert unknown <= 5
