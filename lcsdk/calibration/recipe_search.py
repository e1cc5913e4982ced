"""Search for the preprocessing recipe that a model was trained with."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk.backends.base import Settings
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.calibration.dataset import CalibrationSample, SampleReader
from lcsdk.calibration.label_check import describe_better_order, is_near_chance
from lcsdk.calibration.split import MIN_TUNING_COUNT
from lcsdk.errors import SettingError
from lcsdk.graph.definition import Signature
from lcsdk.images.preprocess import IMAGENET_CROP_FRACTION, RECIPES, Preprocess
from lcsdk.models.model import Model, adapt_recipe
from lcsdk.scoring.decision import cognizance

# Every recipe runs on the first samples, and only the finalists on the rest.
_FIRST_ROUND_SAMPLE_COUNT, _MAX_SAMPLE_COUNT, _FINALIST_COUNT = 32, 150, 6
_GRAY_RECIPES = Preprocess(mean=0.449, std=0.226), Preprocess(mean=0.1307, std=0.3081)  # MNIST's
_MIN_COUNT_FOR_TIES = 96  # with this many samples, statistically tied recipes are equivalent
_MIN_LOG_PROBABILITY = -30  # so that one mislabeled image cannot dominate
# Log-probability alone rewards inputs that are too large, which only saturate the logits. Label
# smoothing penalizes confidence beyond a probability of about 1 - _LABEL_SMOOTHING.
_LABEL_SMOOTHING = 0.001


class RecipeTrial(NamedTuple):
    recipe: Preprocess
    objective_value: float
    """The true class's smoothed mean log-probability; without labels, the mutual information."""
    accuracy: float | None


class _RecipeRun(NamedTuple):
    recipe: Preprocess
    log_p: NDArray[np.float64]


def find_recipe(
    model: Model, settings: Settings, samples: Sequence[CalibrationSample], reader: SampleReader
) -> list[RecipeTrial]:
    """Return the finalists, best first. Raise `SettingError` if the best is ambiguous."""
    recipes = list_candidate_recipes(model.graph.signature)
    if len(recipes) == 1:
        return [RecipeTrial(recipes[0], 0, None)]
    samples = ([sample for sample in samples if sample.label is not None] or samples)[
        :_MAX_SAMPLE_COUNT
    ]
    labels = [sample.label for sample in samples if sample.label is not None]
    true_classes = np.array(labels) if len(labels) == len(samples) else None
    with closing(CpuBackend(replace(model, preprocess=recipes[0]), settings)) as backend:
        runs = _run_recipes(backend, recipes, samples[:_FIRST_ROUND_SAMPLE_COUNT], reader)
        # On images of the model's own aspect ratio, the full crop repeats the stretch.
        runs = [a for n, a in enumerate(runs) if not any(_is_repeat(a, b) for b in runs[:n])]
        first_classes = None if true_classes is None else true_classes[:_FIRST_ROUND_SAMPLE_COUNT]
        runs = sorted(runs, key=lambda run: -_summarize_run(run, first_classes).objective_value)[
            :_FINALIST_COUNT
        ]
        if true_classes is not None and len(samples) > _FIRST_ROUND_SAMPLE_COUNT:
            second_runs = _run_recipes(
                backend, [run.recipe for run in runs], samples[_FIRST_ROUND_SAMPLE_COUNT:], reader
            )
            pairs = zip(runs, second_runs, strict=True)
            runs = [_RecipeRun(a.recipe, np.concatenate([a.log_p, b.log_p])) for a, b in pairs]
            runs.sort(key=lambda run: -_summarize_run(run, true_classes).objective_value)
    trials = [_summarize_run(run, true_classes) for run in runs]
    if reason := _describe_ambiguity(runs, true_classes, model.labels):
        raise SettingError(
            f"cannot tell how {model.name} was preprocessed, because {reason}. Give preprocess= "
            f"(--preprocess) as it was trained. The best candidates:\n{format_trials(trials)}"
        )
    return trials


def list_candidate_recipes(signature: Signature) -> list[Preprocess]:
    collected = []
    for base in (*RECIPES.values(), *(_GRAY_RECIPES if signature.channels == 1 else ())):
        for order in "rgb", "bgr":
            for fit, fraction in ("stretch", 1), ("crop", IMAGENET_CROP_FRACTION), ("crop", 1):
                with suppress(SettingError):  # it does not suit the graph's channels or type
                    recipe = replace(base, order=order, fit=fit, crop_fraction=fraction)
                    collected.append(adapt_recipe(recipe, signature))
    return list(dict.fromkeys(collected))


def format_trials(trials: Sequence[RecipeTrial]) -> str:
    names = [str(replace(trial.recipe, size=None)) for trial in trials]
    width = max(map(len, names)) + 2
    is_labeled = trials[0].accuracy is not None
    heading = "right  log p(true class)" if is_labeled else "separation (a weak hint)"
    rows = (
        f"{t.accuracy:>5.0%}  {t.objective_value:.3f}" if is_labeled else f"{t.objective_value:.3f}"
        for t in trials
    )
    lines = (f"  {name:<{width}}{row}" for name, row in zip(names, rows, strict=True))
    return "\n".join([f"  {'recipe':<{width}}{heading}", *lines])


def _run_recipes(
    backend: CpuBackend,
    recipes: list[Preprocess],
    samples: Sequence[CalibrationSample],
    reader: SampleReader,
) -> list[_RecipeRun]:
    logits: list[list[NDArray[np.float32]]] = [[] for _ in recipes]
    for frames in reader.load_valid_frames(samples, "trying recipes"):
        for recipe, collected in zip(recipes, logits, strict=True):
            backend.set_recipe(recipe)
            collected.append(backend.compute_outputs(frames).logits)
    joined = map(np.concatenate, logits)
    log_p = (np.nan_to_num(a - cognizance(a)[:, None], nan=-1e9, neginf=-1e9) for a in joined)
    return list(map(_RecipeRun, recipes, log_p))


def _is_repeat(run: _RecipeRun, earlier: _RecipeRun) -> bool:
    same_values = replace(run.recipe, fit="stretch", crop_fraction=1) == earlier.recipe
    return same_values and np.array_equal(run.log_p, earlier.log_p)


def _compute_sample_objectives(
    run: _RecipeRun, true_classes: NDArray[np.int_]
) -> NDArray[np.float64]:
    log_p = np.maximum(run.log_p[np.arange(len(true_classes)), true_classes], _MIN_LOG_PROBABILITY)
    return np.asarray(log_p + _LABEL_SMOOTHING * run.log_p.mean(axis=1))


def _summarize_run(run: _RecipeRun, true_classes: NDArray[np.int_] | None) -> RecipeTrial:
    if true_classes is not None:
        accuracy = np.mean(run.log_p.argmax(axis=1) == true_classes)
        return RecipeTrial(
            run.recipe, float(_compute_sample_objectives(run, true_classes).mean()), float(accuracy)
        )
    # Mutual information between image and class: confidence alone would favor a saturated model.
    log_p = np.maximum(run.log_p, _MIN_LOG_PROBABILITY)
    p = np.exp(log_p)
    information = (p * (log_p - np.log(p.mean(axis=0)))).sum(axis=1).mean()
    return RecipeTrial(run.recipe, float(information), None)


def _describe_ambiguity(
    runs: list[_RecipeRun], true_classes: NDArray[np.int_] | None, labels: Sequence[str]
) -> str | None:
    if true_classes is None:
        return "the images are not in one subdirectory per class"
    if len(true_classes) < MIN_TUNING_COUNT:
        return f"{len(true_classes)} images are too few (300 are enough for every step)"
    best, count = runs[0], len(true_classes)
    predicted = best.log_p.argmax(axis=1)
    if is_near_chance(predicted, true_classes, len(labels)):
        # The ranking by the wrong labels is meaningless, so any of the runs may reveal the order.
        orders = (
            describe_better_order(run.log_p.argmax(axis=1), true_classes, labels) for run in runs
        )
        cause = next(filter(None, orders), "Check that the labels are in the model's order")
        accuracy = np.mean(predicted == true_classes)
        return f"no recipe does clearly better than chance: the accuracy is {accuracy:.1%}. {cause}"
    if count >= _MIN_COUNT_FOR_TIES:
        return None
    uncropped = [replace(run.recipe, fit="stretch", crop_fraction=1) for run in runs]
    for other_run, recipe in zip(runs, uncropped, strict=True):
        margin = _compute_sample_objectives(best, true_classes) - _compute_sample_objectives(
            other_run, true_classes
        )
        if recipe != uncropped[0] and margin.mean() <= 2 * margin.std() / np.sqrt(count):
            return "the scenes are too few to separate the tied candidates (300 are enough)"
    return None
