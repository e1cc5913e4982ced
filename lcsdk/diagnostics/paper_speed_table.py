"""The paper's speed table (Table 5), measured on this machine."""

import math
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lcsdk.cuda.lazy_import import load_cuda_array_class
from lcsdk.diagnostics import reference_openmax
from lcsdk.diagnostics.synthetic_models import TRAINED_DENSITY, build_seeded_alexnet
from lcsdk.images.samples import SAMPLES
from lcsdk.models.model import Model
from lcsdk.openmax.estimator import OpenMax
from lcsdk.recognizer import Recognizer
from lcsdk.scoring.decision import cognizance
from lcsdk.storage.filesystem import StrPath, get_cache_directory
from lcsdk.timing import format_duration, time_interleaved

CLASS_COUNT = 1000
CROP_COUNT = 10
BATCH_SIZE = 256
IMAGENET_IMAGE_COUNT = 1_281_167
FIT_SIZES = (2000, 8000)

# Classes are fitted one by one, so a few classes with many samples represent ImageNet better than
# 1000 with few samples would, in the same memory.
_FIT_CLASSES = 20
_REFERENCE, _TUNED = "OpenMax, as the reference", "OpenMax, tuned"
_FORMS = {"exponential cognizance": "exp", "cubic cognizance": "cubic"}
# Seconds, and those in AlexNet classifications, as printed.
_PUBLISHED_FIT = 4.1e4, 5.5e5
_PUBLISHED = {
    (_REFERENCE, CROP_COUNT, 1): (1.03, 13.7),
    ("exponential cognizance", 1, 1): (7.2e-5, 9.6e-4),
    ("cubic cognizance", 1, 1): (9.3e-5, 1.2e-3),
}


@dataclass(frozen=True)
class ImageTime:
    method: str
    crops: int
    batch: int
    seconds: float
    """For each image."""
    relative: float
    """In AlexNet classifications."""
    published_seconds: float | None = None
    published_relative: float | None = None


@dataclass(frozen=True)
class FitTime:
    method: str
    crops: int
    images: int
    extrapolated: bool
    seconds: float
    relative: float
    published_seconds: float | None = None
    published_relative: float | None = None


@dataclass(frozen=True)
class SpeedTable:
    model: str
    device: str
    alexnet_seconds: float
    per_image: list[ImageTime]
    fitting: list[FitTime]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def format_text(self) -> str:
        exp = {row.batch: row.seconds for row in self.per_image if _FORMS.get(row.method) == "exp"}
        times = "time", "relative", "paper's time", "paper's relative"
        return "\n".join(
            [
                f"Relative times are in classifications by {self.model}: "
                f"{format_duration(self.alexnet_seconds)} each, on {self.device} in fp32 at "
                f"batch 1. The methods are called from Python, on {CLASS_COUNT} synthetic logits, "
                "in host memory unless the row says CUDA.",
                *_format_heading("per image", "crops", "batch", *times, "times exponential"),
                *(
                    _format_row(
                        r.method,
                        r.crops,
                        r.batch,
                        *_format_times(r),
                        f"{r.seconds / exp[r.batch]:,.1f}",
                    )
                    for r in self.per_image
                ),
                *_format_heading("fitting", "crops", "images", *times),
                *(
                    _format_row(
                        r.method,
                        r.crops,
                        f"{r.images:,}" + " (extrapolated)" * r.extrapolated,
                        *_format_times(r),
                    )
                    for r in self.fitting
                ),
                "",
                f"Fits start from logits, of {_FIT_CLASSES} classes. Extrapolated figures were not "
                "run: they are the larger fit's time, scaled by the number of images.",
            ]
        )


def measure_speed_table(
    *, device: str = "auto", threads: int | None = None, cache_dir: StrPath | None = None
) -> SpeedTable:
    with Image.open(SAMPLES / "cat.jpg") as image:
        frame = np.array(image.resize((224, 224)))
    calls = _create_image_calls(threads)
    with Recognizer(
        _select_alexnet(cache_dir),
        device=device,
        precision="fp32",
        threads=threads,
        cache_dir=cache_dir,
    ) as alexnet:
        if alexnet.device != "cpu":
            calls |= _create_cuda_calls(int(alexnet.device.partition(":")[2]))
        implementations = {str(key): call for key, call in calls.items()}
        timings = time_interleaved(
            {"alexnet": partial(alexnet, frame, pixels="rgb"), **implementations}, 0.5
        )
        name, selected_device = alexnet.model.name, alexnet.device
    unit = timings["alexnet"].median
    per_image = []
    for key in calls:
        seconds = timings[str(key)].median / key[2]
        per_image.append(ImageTime(*key, seconds, seconds / unit, *_PUBLISHED.get(key, ())))
    return SpeedTable(name, selected_device, unit, per_image, _measure_fit_times(unit))


def generate_logits(
    count: int, crops: int, classes: int = CLASS_COUNT, seed: int = 0
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return (count, crops, CLASS_COUNT) logits, and their labels among the first `classes`."""
    logits = np.random.default_rng(seed).standard_normal((count, crops, CLASS_COUNT), np.float32)
    labels = np.arange(count) % classes
    logits *= 2
    logits[np.arange(count), :, labels] += 20
    return logits, labels


def _select_alexnet(cache_dir: StrPath | None) -> str | Model:
    """Return the trained AlexNet if it is cached; timing does not justify a 244 MB download."""
    trained = any(get_cache_directory(cache_dir).glob("alexnet-*.graph"))
    return "alexnet" if trained else build_seeded_alexnet(density=TRAINED_DENSITY)


def _create_image_calls(threads: int | None) -> dict[tuple[str, int, int], Callable[[], object]]:
    """Return the functions to time, by method, crop count and batch size."""
    # The tail size changes the fit, but not the time per image.
    logits, labels = generate_logits(4 * CLASS_COUNT, CROP_COUNT)
    ten_crop_openmax, one_crop_openmax = (
        OpenMax.fit(logits, labels, tail=4),
        OpenMax.fit(logits[:, 0], labels, tail=4),
    )
    images, _ = generate_logits(BATCH_SIZE, CROP_COUNT, seed=1)
    center_crops = np.ascontiguousarray(images[:, 0])
    reference = partial(
        reference_openmax.compute_probabilities,
        reference_openmax.convert_openmax(ten_crop_openmax),
        images[0],
    )
    np.testing.assert_allclose(
        reference(), ten_crop_openmax.probabilities(images[:1])[0], atol=1e-6
    )

    calls: dict[tuple[str, int, int], Callable[[], object]] = {
        (_REFERENCE, CROP_COUNT, 1): reference,
        (_TUNED, CROP_COUNT, 1): partial(ten_crop_openmax.probabilities, images[:1]),
    }
    for batch in 1, BATCH_SIZE:
        calls[_TUNED, 1, batch] = partial(one_crop_openmax.probabilities, center_crops[:batch])
        for method, score in _FORMS.items():
            calls[method, 1, batch] = partial(
                cognizance, center_crops[:batch], score, threads=threads
            )
    return calls


def _create_cuda_calls(device: int) -> dict[tuple[str, int, int], Callable[[], object]]:
    """The fused kernel on logits that stay on the GPU, and OpenMax, which must download them."""
    logits, labels = generate_logits(4 * CLASS_COUNT, 1)
    openmax = OpenMax.fit(logits[:, 0], labels, tail=4)
    calls: dict[tuple[str, int, int], Callable[[], object]] = {}

    def download_and_score(array: object) -> object:
        return openmax.probabilities(np.asarray(array))

    for batch in 1, BATCH_SIZE:
        array = load_cuda_array_class().upload(logits[:batch, 0], device)
        calls[f"{_TUNED}, CUDA logits", 1, batch] = partial(download_and_score, array)
        for method, score in _FORMS.items():
            np.testing.assert_allclose(
                cognizance(array, score), cognizance(logits[:batch, 0], score), 1e-5
            )
            calls[f"{method}, CUDA logits", 1, batch] = partial(cognizance, array, score)
    return calls


def _measure_fit_times(unit: float) -> list[FitTime]:
    logits, labels = generate_logits(max(FIT_SIZES), CROP_COUNT, _FIT_CLASSES)
    tuned = partial(OpenMax.fit, partial=True)
    fits: list[tuple[str, int, Callable[..., object], int]] = [
        (_REFERENCE, CROP_COUNT, reference_openmax.fit_classes, 1),
        (_TUNED, CROP_COUNT, tuned, 2),
        (_TUNED, 1, tuned, 5),
    ]
    rows = []
    for method, crops, fit, repeats in fits:
        for size in FIT_SIZES:
            call = partial(fit, logits[:size, :crops], labels[:size])
            seconds = min(timeit.repeat(call, number=1, repeat=repeats))
            rows.append(FitTime(method, crops, size, False, seconds, seconds / unit))
        seconds *= IMAGENET_IMAGE_COUNT / size
        paper = _PUBLISHED_FIT if method == _REFERENCE else ()
        rows.append(
            FitTime(method, crops, IMAGENET_IMAGE_COUNT, True, seconds, seconds / unit, *paper)
        )
    # Cognizance has nothing to fit.
    return rows + [FitTime(method, 1, 0, False, 0, 0, 0, 0) for method in _FORMS]


def _format_times(row: ImageTime | FitTime) -> list[str]:
    def format_time(seconds: float | None) -> str:
        return "" if seconds is None else format_duration(seconds) if seconds else "0"

    def format_ratio(value: float | None) -> str:
        if not value:
            return "" if value is None else "0"
        power = math.floor(math.log10(value))
        return f"{value:.3g}" if 0 <= power <= 2 else f"{value / 10**power:.1f}e{power}"

    return [
        format_time(row.seconds),
        format_ratio(row.relative),
        format_time(row.published_seconds),
        format_ratio(row.published_relative),
    ]


def _format_heading(*columns: str) -> list[str]:
    return ["", _format_row(*columns), _format_row(*["---"] * len(columns))]


def _format_row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
