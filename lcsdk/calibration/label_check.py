"""Compares the model's predictions with the classes that the directories name."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lcsdk.errors import InputError
from lcsdk.models.class_names import format_names

Indices = NDArray[np.int_]

_MIN_LEAD_OVER_CHANCE = 0.2  # as a fraction of the distance from chance to 100%
_MIN_STANDARD_ERRORS = 3
# Another order must be right this many times as often on the images that it relabels, so that a
# weak model's confusion of two classes is not taken for a wrong order.
_MIN_IMPROVEMENT_FACTOR = 3
_MIN_IMAGES_PER_REASSIGNMENT = 3


def check_labels(predicted: Indices, expected: Indices, labels: Sequence[str]) -> None:
    """Raise `InputError` if accuracy is near chance, or far higher in another label order."""
    accuracy = np.mean(predicted == expected)
    measured = f"the accuracy on the {len(expected)} labeled images is {accuracy:.1%}"
    if other_order := describe_better_order(predicted, expected, labels):
        raise InputError(f"{measured}. {other_order}")
    if is_near_chance(predicted, expected, len(labels)):
        chance = _compute_chance(predicted, expected, len(labels))
        raise InputError(
            f"{measured}, and chance gives {chance:.1%}. Check that preprocess= (--preprocess) is "
            "the training recipe, that labels= (--labels) is in the order of the model's outputs, "
            "and that each subdirectory holds the class that its name or index denotes"
        )


def is_near_chance(predicted: Indices, expected: Indices, class_count: int) -> bool:
    chance = _compute_chance(predicted, expected, class_count)
    return bool(np.mean(predicted == expected) <= chance + _MIN_LEAD_OVER_CHANCE * (1 - chance))


def describe_better_order(
    predicted: Indices, expected: Indices, labels: Sequence[str]
) -> str | None:
    """Describe an order of `labels` that fits the predictions far better; None if there is none."""
    orders = _list_common_orders(labels)
    orders["in another order"] = _fit_order(predicted, expected, len(labels))
    # The fitted order has seen these images, so each class that it moves costs one of them.
    penalties = dict.fromkeys(orders, 0)
    moved_classes = orders["in another order"][expected] != expected
    penalties["in another order"] = len(set(expected[moved_classes].tolist()))
    correct = {name: np.sum(order[expected] == predicted) for name, order in orders.items()}
    name = max(orders, key=lambda name: correct[name] - penalties[name])
    order = orders[name]

    relabeled = order[expected] != expected
    before = np.sum(relabeled & (predicted == expected))
    after = np.sum(relabeled & (predicted == order[expected])) - penalties[name]
    if not (
        after > max(_MIN_IMPROVEMENT_FACTOR * before, relabeled.sum() / 2)
        and after - before > _MIN_STANDARD_ERRORS * math.sqrt(after + before)
    ):
        return None
    moved = sorted(set(expected[relabeled].tolist()))
    moves = [f"{labels[index]!r} is output {order[index]}, not {index}" for index in moved[:3]]
    return (
        f"It is {correct[name] / len(expected):.1%} if the model's outputs are {name}: "
        f"{format_names([labels[index] for index in np.argsort(order)])} ({'; '.join(moves)}). "
        "Give labels= (--labels) in the order of the model's outputs, and name each subdirectory "
        "by its label"
    )


def _compute_chance(predicted: Indices, expected: Indices, class_count: int) -> float:
    """Return the accuracy of the same predictions in random order, but at most one half.

    With one dominant class, that accuracy would be as high as a good model's.
    """
    predicted_counts, expected_counts = (
        np.bincount(indices, minlength=class_count) for indices in (predicted, expected)
    )
    if class_count == 1:
        return 0
    if np.count_nonzero(expected_counts) == 1:
        return 1 / class_count
    return min(0.5, float(predicted_counts @ expected_counts) / len(expected) ** 2)


def _list_common_orders(labels: Sequence[str]) -> dict[str, Indices]:
    """Return, by description, each label's output index in the orders that training tools use."""
    indices = np.arange(len(labels))
    return {
        "sorted as text": np.argsort(np.argsort(labels)),
        "sorted by their indices as text": np.argsort(np.argsort(indices.astype(str))),
        "shifted up by one": np.roll(indices, -1),
        "shifted down by one": np.roll(indices, 1),
    }


def _fit_order(predicted: Indices, expected: Indices, class_count: int) -> Indices:
    """Return each label's output index, assigned greedily from the confusion matrix."""
    order, is_used = np.full(class_count, -1), np.zeros(class_count, bool)
    confusion = Counter(zip(expected.tolist(), predicted.tolist(), strict=True))
    frequent = [pair for pair, n in confusion.most_common() if n >= _MIN_IMAGES_PER_REASSIGNMENT]
    for label, output in [*frequent, *((index, index) for index in range(class_count))]:
        if order[label] < 0 and not is_used[output]:
            order[label], is_used[output] = output, True
    order[order < 0] = np.flatnonzero(~is_used)
    return order
