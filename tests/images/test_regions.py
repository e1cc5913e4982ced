import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk
from lcsdk.adapters import onnx_runtime
from tests.support import camera_frames, synthetic

FRAME = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)


def generate_interval(size):
    starts = st.floats(-20, size - 1)
    return starts.flatmap(lambda a: st.tuples(st.just(a), st.floats(max(a, 0) + 1.5, size + 20)))


boxes = st.tuples(generate_interval(80), generate_interval(60)).map(
    lambda xy: (xy[0][0], xy[1][0], xy[0][1], xy[1][1])
)


def classify_crop(recognizer, frame, box):
    x1, y1, x2, y2 = (max(0, round(corner)) for corner in box)
    return recognizer(frame[y1:y2, x1:x2].copy())


@given(st.lists(boxes, max_size=70))
def test_region_result_equals_crop_result(color_recognizer, selected_boxes):
    for result, box in zip(
        color_recognizer.regions(FRAME, selected_boxes), selected_boxes, strict=True
    ):
        expected = classify_crop(color_recognizer, FRAME, box)
        assert result.score == pytest.approx(expected.score, abs=1e-5)
        assert result.blank == expected.blank


def test_resnet_regions_match_single_calls(resnet18):
    frame = camera_frames.create_camera_frame("720p")
    selected_boxes = [(50 * n, 20 * n, 50 * n + 500.4, 20 * n + 450) for n in range(16)]
    for result, box in zip(resnet18.regions(frame, selected_boxes), selected_boxes, strict=True):
        expected = classify_crop(resnet18, frame, box)
        assert (result.index, result.known) == (expected.index, expected.known)
        assert result.score == pytest.approx(expected.score, abs=1e-3)


def test_regions_take_one_engine_call(color_recognizer, monkeypatch):
    session_class = onnx_runtime.import_onnxruntime().InferenceSession
    batch_sizes, run_session = [], session_class.run_with_iobinding

    def record_batch_size(session, binding):
        run_session(session, binding)
        batch_sizes.append(binding.get_outputs()[0].shape()[0])

    frames, decide = [], color_recognizer._backend.decide
    monkeypatch.setattr(session_class, "run_with_iobinding", record_batch_size)
    monkeypatch.setattr(
        color_recognizer._backend, "decide", lambda batch: frames.extend(batch) or decide(batch)
    )
    color_recognizer.regions(FRAME, [(n, n, 40, 40) for n in range(16)])
    assert batch_sizes == [16]
    assert [frame.array is FRAME for frame in frames] == [True] * 16


@pytest.mark.parametrize("convert", [np.array, np.float16, iter, lambda b: list(np.int32(b))])
def test_regions_accept_any_box_container(color_recognizer, convert):
    frame = np.hstack(
        [
            synthetic.create_frame("red"),
            synthetic.create_frame("gray"),
            synthetic.create_frame("blue"),
        ]
    )
    selected_boxes = convert([(-5, -5, 64, 99), (64, 0, 128, 48), (128, 0, 999, 48)])
    assert [result.label for result in color_recognizer.regions(frame, selected_boxes)] == [
        "red",
        None,
        "blue",
    ]


def test_no_boxes_give_no_results(color_recognizer):
    assert (
        color_recognizer.regions(FRAME, [])
        == color_recognizer.regions(FRAME, np.empty((0, 4)))
        == []
    )


@pytest.mark.parametrize(
    "box", [(5, 5, 5, 9), (9, 5, 5, 9), (80, 0, 90, 9), (-9, -9, 0, 0), (0, 0, np.nan, 9)]
)
def test_empty_box_error_names_box(color_recognizer, box):
    (expected,) = color_recognizer.regions(FRAME, [(0, 0, 9, 9)])
    results = color_recognizer.regions(FRAME, [(0, 0, 9, 9), box, (0, 0, 9, 9), box])
    assert results[::2] == [expected] * 2 and not results[3].known
    assert re.match(rf"box 1, \({box[0]}, .* is empty", results[1].error)
    assert "is empty" in color_recognizer.regions(FRAME, [box])[0].error


@pytest.mark.parametrize("box", [(0.1, 0.2, 0.8, 0.9), (1, 2, 3), None, ("a", 0, 9, 9)])
def test_malformed_box_fails_alone(color_recognizer, box):
    results = color_recognizer.regions(FRAME, [box, (0, 0, 9, 9)])
    assert (results[0].error[:5], results[1].error) == ("box 0", None)


def test_regions_accept_detector_output(color_recognizer):
    rows = np.float32([(0, 0, 30, 30, 0.9, 2), (20, 10, 70.2, 50, 0.4, 0)])
    expected = color_recognizer.regions(FRAME, rows[:, :4])
    for detections in rows, rows[:, :5], SimpleNamespace(xyxy=rows[:, :4]):
        assert color_recognizer.regions(FRAME, detections) == expected


@pytest.mark.parametrize("box", [(0.1, 0.2, 0.8, 0.9), (-0.02, 0.1, 1.01, 0.9)])
def test_normalized_box_is_rejected(color_recognizer, box):
    with pytest.raises(lcsdk.Error, match=r"box 0, .*fractions"):
        color_recognizer.regions(FRAME, [box])


@pytest.mark.parametrize(
    "invalid_boxes", [(0, 0, 9, 9), np.ones((3, 85)), [(0, 0, 9), (1,)], None, 3]
)
def test_malformed_boxes_are_rejected(color_recognizer, invalid_boxes):
    with pytest.raises(lcsdk.Error, match="rows of"):
        color_recognizer.regions(FRAME, invalid_boxes)


def test_concurrent_region_calls_match_serial_results(color_recognizer):
    jobs = [[(n, 0, n + 9 + k, 30) for k in range(n % 5 + 1)] for n in range(64)]
    expected = [color_recognizer.regions(FRAME, job) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(lambda job: color_recognizer.regions(FRAME, job), jobs * 5))
            == expected * 5
        )
