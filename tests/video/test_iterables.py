import itertools
import threading
import time
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk.streaming import Live
from tests.support import synthetic, video_files

RED, BLUE = synthetic.create_frame("red"), synthetic.create_frame("blue")


def test_generator_can_reuse_its_buffer(color_recognizer):
    def generate_frames():
        buffer = np.empty_like(RED)
        for image in [RED, BLUE] * 20:
            buffer[:] = image
            yield buffer

    updates = list(color_recognizer.stream(generate_frames()))
    assert [result.label for _, result in updates] == ["red", "blue"] * 20
    np.testing.assert_array_equal([frame for frame, _ in updates], [RED, BLUE] * 20)


def test_prefetch_is_bounded(color_recognizer):
    fetched = []
    with color_recognizer.stream(fetched.append(n) or RED for n in itertools.count()) as stream:
        next(stream)
        video_files.wait_until(lambda: len(fetched) > 1)
        time.sleep(0.1)
        assert len(fetched) <= 3
    assert "lcsdk-generate_frames" not in [thread.name for thread in threading.enumerate()]


def test_paths_and_pil_images_yield_bgr_despite_unreadable_file(color_recognizer, tmp_path):
    image = Image.fromarray(RED[..., ::-1])
    image.save(tmp_path / "red.png")
    first, unreadable, last = color_recognizer.stream(
        [image, tmp_path / "absent.png", tmp_path / "red.png"]
    )
    np.testing.assert_array_equal([first[0], last[0]], [RED, RED])
    assert (first[1].label, last[1].label, unreadable[1].known, unreadable[1].frame) == (
        "red",
        "red",
        False,
        1,
    )
    assert "absent.png" in unreadable[1].error
    ((gray, _),) = color_recognizer.stream([image.convert("L")])
    np.testing.assert_array_equal(gray, image.convert("L").convert("RGB"))


def test_stream_applies_pixels_and_roi(color_recognizer):
    two_colors = np.hstack([RED, BLUE])
    ((frame, result),) = color_recognizer.stream([two_colors], pixels="rgb", roi=(64, 0, 128, 48))
    assert frame.shape == two_colors.shape
    assert result.score == color_recognizer(BLUE, pixels="rgb").score
    with pytest.raises(lcsdk.Error, match="128 x 48 frame"):
        list(color_recognizer.stream([two_colors], roi=(200, 0, 300, 48)))


def test_iterable_exception_propagates(color_recognizer):
    def generate_frames():
        yield RED
        raise EOFError("driver error")

    stream = color_recognizer.stream(generate_frames())
    assert next(stream)[1].label == "red"
    with pytest.raises(EOFError, match="driver"):
        next(stream)


def test_live_iterable_yields_latest_frame(color_recognizer):
    exhausted = threading.Event()

    def generate_frames():
        yield from [RED] * 9 + [BLUE]
        exhausted.set()

    with color_recognizer.stream(Live(generate_frames())) as stream:
        assert exhausted.wait(30)
        assert [(result.frame, result.label) for _, result in stream] == [(9, "blue")]
    assert stream.dropped == 9


def test_stalled_iterable_reports_outage(color_recognizer):
    status_reported, sequence = threading.Event(), []

    def generate_frames():
        yield RED
        status_reported.wait(30)
        yield BLUE

    def on_status(status):
        sequence.append(status.connected)
        status_reported.set()

    for _, result in color_recognizer.stream(generate_frames(), timeout=0.5, on_status=on_status):
        sequence.append(result.label)
    assert sequence == ["red", False, True, "blue"]


def test_slow_consumer_causes_no_outage(color_recognizer):
    changes = []
    for _ in color_recognizer.stream([RED] * 4, timeout=0.1, on_status=changes.append):
        time.sleep(0.15)
    assert changes == []


def test_stream_memory_is_constant(color_recognizer):
    with color_recognizer.stream(itertools.cycle([RED, BLUE])) as stream:
        tracker, sizes = lcsdk.streaming.EventTracker(), []
        tracemalloc.start()
        for _ in range(2):
            for update in itertools.islice(stream, 2000):
                tracker.update(update)
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 4 * RED.nbytes
