"""Decodes large JPEG files at a reduced scale, and again in full where the decision is close."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lcsdk import _native
from lcsdk.backends.base import Outputs, RowDecision, convert_rule
from lcsdk.images.decoding import OVERSAMPLING, load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import load_batches
from lcsdk.models.model import Rule
from lcsdk.storage.filesystem import StrPath

# Bounds on what the reduced scale changes, from the largest change measured on the
# zoo's models: in logits, as a fraction of the top logit's margin over the mean and at least
# `_MIN_LOGIT_ERROR`; and in contrast, as a fraction. A milder reduction would not allow smaller
# bounds: in int8, rounding turns any change of the input into a logit error of nearly this size.
_RELATIVE_LOGIT_ERROR, _MIN_LOGIT_ERROR = 0.06, 0.25
_RELATIVE_CONTRAST_ERROR = 0.25


class ReducedFrame(Frame):
    """A frame with fewer pixels than `source`, which is a file's path or content."""

    source: StrPath | bytes


def read_frame(source: StrPath | bytes, min_size: int | None) -> Frame:
    """Decode `source`; as a `ReducedFrame` if it is a JPEG far larger than `min_size`."""
    # A pipe cannot be read twice. Path.is_file would raise for an overlong name.
    if min_size is None or not (isinstance(source, bytes) or os.path.isfile(source)):  # noqa: PTH113
        return load_frame(source)
    frame = load_frame(source, min_decode_size=min_size)
    width, height = frame.size
    if min(width, height) >= OVERSAMPLING * min_size:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with suppress(OSError), Image.open(file, formats=["JPEG"]) as header:
            if header.width * header.height > width * height:
                frame = ReducedFrame(*frame)
                frame.source = source
    return frame


def compute_outputs(
    run_model: Callable[[Sequence[Frame]], Outputs],
    frames: Sequence[Frame],
    rule: Rule | None,
    thread_count: int,
) -> Outputs:
    """Return outputs that give the classes and decisions of the fully decoded `frames`."""
    outputs = run_model(frames)
    sources = {n: frame.source for n, frame in enumerate(frames) if isinstance(frame, ReducedFrame)}
    if not sources:
        return outputs
    is_close = find_close_decisions(outputs, rule)
    rows = [row for row in sources if is_close[row]]
    for batch in load_batches([sources[row] for row in rows], load_frame, thread_count):
        for frame in batch:
            row = rows.pop(0)
            if isinstance(frame, Frame):  # else the file has changed since it was first read
                for column, exact in zip(outputs, run_model([frame]), strict=True):
                    column[row] = exact[0]
    return outputs


def find_close_decisions(outputs: Outputs, rule: Rule | None) -> NDArray[np.bool_]:
    """For each row, whether a small change of its logits or contrast would change its result."""
    logits = np.nan_to_num(outputs.logits, nan=0, posinf=0, neginf=0)
    centered = logits - logits.mean(axis=1, keepdims=True)
    margin = centered.max(axis=1, keepdims=True)
    error = np.maximum(_RELATIVE_LOGIT_ERROR * margin, _MIN_LOGIT_ERROR)
    is_close: NDArray[np.bool_] = (centered > margin - error).sum(axis=1) > 1
    if rule is None:
        return is_close
    # Each score has its own unit, so the bound on the logits is passed through the score itself.
    scaling = error * centered / np.maximum(margin, _MIN_LOGIT_ERROR)
    for change in scaling, error * (centered == margin):
        lower, upper = (
            [known for _, _, known, _ in apply_rule(rule, outputs._replace(logits=changed))]
            for changed in (logits - change, logits + change)
        )
        is_close |= np.not_equal(lower, upper)
    contrast_error = _RELATIVE_CONTRAST_ERROR * rule.min_contrast
    # Contrast drops to 0 when detail is just short of its limit, so any blank row may be close.
    is_close |= outputs.contrast < rule.min_contrast + contrast_error
    return is_close


def apply_rule(rule: Rule, outputs: Outputs) -> list[RowDecision]:
    logits, features, contrast = outputs
    return _native.decide_frames(logits, features, contrast.tolist(), convert_rule(rule))
