"""Predictions of every score, OpenMax and the plain classifier, from one inference pass."""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float64Array, Int64Array
from lcsdk.errors import InputError
from lcsdk.evaluation.metrics import UNKNOWN
from lcsdk.evaluation.samples import Samples
from lcsdk.models.model import Model
from lcsdk.openmax.estimator import OpenMax
from lcsdk.scoring.decision import LOGIT_SCORES, MAX_SCORE, cognizance
from lcsdk.scoring.feature_statistics import Statistics

PLAIN = "plain"
OPENMAX = "openmax"
DETECTOR = "detector"
PAPER_METHODS = (OPENMAX, "exp", "cubic")

_MIN_TAILS_PER_CLASS = 5


class Predictions(NamedTuple):
    """A method's `predicted` and `scores`, as `lcsdk.evaluate` takes them."""

    predicted: Int64Array
    scores: Float64Array


def run_methods(
    test_samples: Samples, fit_samples: Samples, model: Model, tail_size: int, notes: list[str]
) -> dict[str, Predictions]:
    """Fit on `fit_samples` only. A method that cannot be fitted is omitted, with a note."""
    logits, features, _ = test_samples.outputs
    predicted, head = logits.argmax(axis=1), model.graph.head
    logit_scores = (MAX_SCORE, *LOGIT_SCORES) if model.graph.backbone_size else LOGIT_SCORES
    methods = {name: Predictions(predicted, cognizance(logits, name)) for name in logit_scores}
    if head is None:
        if not model.graph.backbone_size:
            notes.append("The feature scores are omitted: the model has no last linear layer.")
    elif len(fit_samples) < 2:
        notes.append("The feature scores are omitted: there are too few images to fit them on.")
    else:
        statistics = Statistics.fit(fit_samples.outputs.logits, fit_samples.outputs.features, *head)
        for name in statistics.scores:
            scores = cognizance(logits, name, features=features, statistics=statistics)
            methods[name] = Predictions(predicted, scores)
    if openmax := _fit_openmax(fit_samples, tail_size, notes):
        methods[OPENMAX] = Predictions(*openmax.predict(logits))
    # With a constant score, the only threshold accepts every sample.
    methods[PLAIN] = Predictions(predicted, np.zeros(len(predicted)))
    # The background is not a class: predicting it rejects the image.
    return {
        name: Predictions(np.where(indices == model.background_index, UNKNOWN, indices), scores)
        for name, (indices, scores) in methods.items()
    }


def _fit_openmax(fit_samples: Samples, tail_size: int, notes: list[str]) -> OpenMax | None:
    if not fit_samples.is_labeled:
        notes.append("OpenMax is omitted: it needs labeled images to fit on.")
        return None
    try:
        openmax = OpenMax.fit(
            fit_samples.outputs.logits, fit_samples.truth, tail_size, partial=True
        )
    except InputError:
        notes.append(
            "OpenMax is omitted: it needs classes with several different, correctly classified "
            "images to fit on."
        )
        return None
    class_count = len(openmax.means)
    images_per_class = len(fit_samples) / class_count
    if openmax.pooled or openmax.unfitted:
        pooled, unfitted = len(openmax.pooled), len(openmax.unfitted)
        notes.append(
            f"OpenMax has too few images for its best result. Of {class_count:,} classes, "
            f"{class_count - pooled - unfitted:,} have the {tail_size} correctly classified images "
            f"that it needs, {pooled:,} use a pooled tail, and {unfitted:,} have none and are "
            "never revised."
        )
    elif images_per_class < _MIN_TAILS_PER_CLASS * tail_size:
        notes.append(
            f"OpenMax has only {images_per_class:.0f} images per class; the paper has 1,281. Its "
            f"tail of {tail_size} covers most of each class, so it rejects many known images; a "
            "shorter --openmax-tail may improve it."
        )
    return openmax
