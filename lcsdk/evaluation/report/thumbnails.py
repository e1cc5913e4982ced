"""Thumbnails of the most confident errors of each type."""

import base64
import io
from collections.abc import Iterator
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from lcsdk.evaluation.deployment import Deployment
from lcsdk.evaluation.metrics import UNKNOWN
from lcsdk.evaluation.report.markup import render_container, render_heading
from lcsdk.images.decoding import load_frame
from lcsdk.models.model import Model

_MAX_THUMBNAIL_COUNT = 12
_THUMBNAIL_SIZE = 160


def render_worst_errors(deployment: Deployment, model: Model) -> Iterator[str]:
    samples, accepted = deployment.samples, deployment.accepted
    is_misclassified = (samples.truth != UNKNOWN) & (samples.truth != deployment.indices)
    for title, mask, order in (
        ("Unknown images that are accepted", samples.get_group_mask("unknown") & accepted, -1),
        ("Known images that get the wrong class", is_misclassified & accepted, -1),
        ("Known images that are rejected", samples.get_group_mask("known") & ~accepted, 1),
    ):
        if not len(rows := np.flatnonzero(mask)):
            continue
        shown = rows[np.argsort(order * deployment.scores[rows])][:_MAX_THUMBNAIL_COUNT]
        extreme = "highest" if order < 0 else "lowest"
        yield render_heading(title, f"{len(shown)} of {len(rows):,}, {extreme} score first.")
        yield render_container(
            "thumbnails", (_render_card(deployment, model, row) for row in shown)
        )


def _render_card(deployment: Deployment, model: Model, row: int) -> str:
    path, truth = deployment.samples.paths[row], deployment.samples.truth[row]
    verb = "called" if deployment.accepted[row] else "closest"
    lines = [
        *([f"is {model.labels[truth]}"] if truth != UNKNOWN else []),
        f"{verb} {model.labels[deployment.indices[row]]}",
    ]
    score = f"score {deployment.scores[row]:.4g}" + ", blank" * bool(deployment.blank[row])
    # Reports are shared, so they omit the directories above the image's own.
    name = escape(f"{path.parent.name}/{path.name}")
    return (
        f'<figure><img alt="{name}" src="{_encode_thumbnail(path, model)}"><figcaption>'
        + "".join(f'<strong title="{line}">{line}</strong>' for line in map(escape, lines))
        + f'{score}<small title="{name}">{name}</small></figcaption></figure>'
    )


def _encode_thumbnail(path: Path, model: Model) -> str:
    """Return a data URL of the image, or of its ROI."""
    frame = load_frame(path, min_decode_size=None if model.roi else _THUMBNAIL_SIZE)
    image = Image.fromarray(frame.array).convert("RGB")
    if model.roi is not None:
        image = image.crop(model.roi.crop_frame(frame).box)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
