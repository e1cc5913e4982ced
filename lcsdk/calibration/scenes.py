"""Groups images by scene: the false-reject guarantee counts independent scenes, not files."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lcsdk.array_types import Float32Array
from lcsdk.backends.base import Outputs

THUMBNAIL_SIZE = 48
# Thumbnails are aligned at full size and compared in cells of this many pixels squared, which
# tolerates subpixel shifts and a few degrees of rotation.
_CELL_SIZE = 3
_MAX_SHIFT = THUMBNAIL_SIZE // 5
_MIN_OVERLAP = 0.5
_CANDIDATE_COUNT = 4
_BLOCK_ROWS = 256
# The largest RMS difference of two views of one scene, as a fraction of their contrast. An object
# on a plain background, such as a printed digit, has little detail to identify a scene, so it
# must match more closely once it is shifted.
_UNSHIFTED_TOLERANCE, _TEXTURED_TOLERANCE, _PLAIN_TOLERANCE = 0.35, 0.5, 0.15
_MIN_TEXTURED_FRACTION = 0.5
_NOISE_LEVEL = 1.0
# The alignment of views within this multiple of the tolerance is refined.
_REFINEMENT_FACTOR, _MAX_ITERATIONS = 2, 8
_MIN_IMPROVEMENT = 0.1  # the fraction of the distance that an iteration must explain

# Features show one scene, from any angle, within this fraction of the median distance between two
# images of one class. Fewer features than `_MIN_FEATURE_COUNT` do not identify a scene.
_FEATURE_TOLERANCE = 0.75
_MIN_FEATURE_COUNT = 32

Thumbnail = NDArray[np.uint8]
"""RGB, `THUMBNAIL_SIZE` pixels square."""


def find_repeated_views(thumbnails: Sequence[Thumbnail]) -> set[int]:
    """Return the indices of all but the first image of each scene."""
    if len(thumbnails) < 2:
        return set()
    cells = np.array([_average_cells(thumbnail) for thumbnail in thumbnails])
    points = cells.reshape(len(cells), -1) / np.sqrt(cells[0].size)
    # Exposure varies between a camera's frames, so brightness does not count; color does.
    points -= points.mean(axis=1, keepdims=True)
    pairs = np.random.default_rng(0).integers(len(points), size=(2, 2000))
    median_distance = np.median(np.linalg.norm(points[pairs[0]] - points[pairs[1]], axis=1))
    # The median distance keeps small objects on one fixed background apart.
    contrasts = np.minimum(np.sqrt(cells.var(axis=(1, 2)).mean(axis=1)), median_distance)

    max_distances = np.maximum(_NOISE_LEVEL, _UNSHIFTED_TOLERANCE * contrasts)
    indices = _select_distinct_points(points.astype(np.float64), max_distances)
    is_textured = np.array([_is_textured(cells[index]) for index in indices])
    tolerances = np.where(is_textured, _TEXTURED_TOLERANCE, _PLAIN_TOLERANCE)
    selected = _select_distinct_views(
        [thumbnails[index] for index in indices], tolerances * contrasts[indices], is_textured
    )
    return set(range(len(thumbnails))) - set(indices[selected].tolist())


def count_scenes(outputs: Outputs) -> int:
    """Estimate from the model's features how many independent scenes the images show."""
    if outputs.features.shape[1] < _MIN_FEATURE_COUNT:
        return len(outputs.features)
    norms = np.linalg.norm(outputs.features, axis=1, keepdims=True)
    points, classes = outputs.features / np.maximum(norms, 1e-12), outputs.logits.argmax(axis=1)
    groups = [points[classes == index].astype(np.float64) for index in np.unique(classes)]
    samples = [group[:100] for group in groups]
    cosines = np.concatenate([(x @ x.T)[np.triu_indices(len(x), 1)] for x in samples])
    if not len(cosines):
        return len(points)
    max_distance = _FEATURE_TOLERANCE * np.sqrt(max(0, 2 - 2 * np.median(cosines)))
    return sum(len(_select_distinct_points(x, np.full(len(x), max_distance))) for x in groups)


def _select_distinct_points(
    points: NDArray[np.floating], max_distances: NDArray[np.floating]
) -> NDArray[np.intp]:
    """Return the indices of the `points` that are not within `max_distances` of a selected one."""
    squares, selected = (points**2).sum(axis=1), np.zeros(len(points), bool)
    for start in range(0, len(points), _BLOCK_ROWS):
        rows, end = slice(start, start + _BLOCK_ROWS), start + _BLOCK_ROWS
        distances = squares[rows, None] + squares[:end] - 2 * points[rows] @ points[:end].T
        close = distances < np.minimum(max_distances[rows, None], max_distances[:end]) ** 2
        for index, neighbors in enumerate(close, start):
            selected[index] = not (neighbors & selected[:end]).any()
    return np.flatnonzero(selected)


def _select_distinct_views(
    thumbnails: Sequence[Thumbnail],
    max_distances: NDArray[np.floating],
    is_textured: NDArray[np.bool_],
) -> NDArray[np.intp]:
    """As `_select_distinct_points`, after aligning each thumbnail with the most similar one."""
    window = np.outer(*[np.hanning(THUMBNAIL_SIZE) ** 0.5] * 2)
    spectra = np.empty((len(thumbnails), THUMBNAIL_SIZE, THUMBNAIL_SIZE // 2 + 1), np.complex64)
    # The amplitudes of the low frequencies do not change with a shift.
    descriptors = np.empty((len(thumbnails), 24 * 12), np.float32)
    selected = np.zeros(len(thumbnails), bool)
    for start in range(0, len(thumbnails), _BLOCK_ROWS):
        rows, end = slice(start, start + _BLOCK_ROWS), start + _BLOCK_ROWS
        gray = np.array(thumbnails[rows]) @ np.ones(3)
        spectra[rows] = np.fft.rfft2((gray - gray.mean(axis=(1, 2), keepdims=True)) * window)
        amplitudes = np.sqrt(np.abs(spectra[rows, np.r_[-12:12], :12])).reshape(len(gray), -1)
        norms = np.linalg.norm(amplitudes, axis=1, keepdims=True)
        descriptors[rows] = amplitudes / np.maximum(norms, 1e-12)
        for index, similarities in enumerate(descriptors[rows] @ descriptors[:end].T, start):
            candidates = np.flatnonzero(selected[:index])
            if len(candidates) > _CANDIDATE_COUNT:
                order = np.argpartition(similarities[candidates], -_CANDIDATE_COUNT)
                candidates = candidates[order[-_CANDIDATE_COUNT:]]
            if len(candidates):
                best, shift = _find_best_shift(spectra[index], spectra[candidates])
                other = candidates[best]
                max_distance = min(max_distances[index], max_distances[other])
                pair = thumbnails[index], thumbnails[other]
                if _is_same_view(*pair, shift, max_distance, is_textured[index]):
                    continue
            selected[index] = True
    return np.flatnonzero(selected)


def _find_best_shift(
    spectrum: NDArray[np.complex64], candidates: NDArray[np.complex64]
) -> tuple[int, tuple[int, int]]:
    """Return the index of the candidate with the highest phase correlation, and its shift."""
    cross_power = spectrum * candidates.conj()
    # Partial whitening: full whitening would let the noise of a smooth image decide.
    cross_power /= np.abs(cross_power) ** 0.7 + 1e-6
    cross_power /= np.linalg.norm(cross_power, axis=(1, 2), keepdims=True) + 1e-6
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    correlation = np.fft.irfft2(cross_power)[:, shifts[:, None], shifts]
    best, row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    return int(best), (int(shifts[column]), int(shifts[row]))


def _is_same_view(
    first: Thumbnail,
    second: Thumbnail,
    shift: tuple[int, int],
    max_distance: float,
    is_textured: bool,
) -> bool:
    """Whether `first` is `second` moved by about `shift` (x, y), where the two overlap.

    Lucas-Kanade iterations refine the shift and, if `is_textured`, add a rotation and a scale.
    """
    target = _average_cells(second)
    center = THUMBNAIL_SIZE / 2
    y, x = (np.indices(target.shape[:2]) + 0.5) * _CELL_SIZE - center
    parameters = np.array([1.0, 0.0, *shift])
    for _ in range(_MAX_ITERATIONS):
        scale, rotation, shift_x, shift_y = parameters
        linear = np.array([[scale, -rotation], [rotation, scale]])
        offset = center + np.array([shift_x, shift_y]) - linear @ [center, center]
        positions = np.stack([x, y], axis=-1) @ linear.T + [shift_x, shift_y]
        overlap = (np.abs(positions) <= center - _CELL_SIZE / 2).all(axis=-1)
        if overlap.mean() < _MIN_OVERLAP:
            return False
        matrix = np.column_stack([linear, offset]).ravel().tolist()
        warped = Image.fromarray(first).transform(
            first.shape[:2], Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
        )
        difference = (target - _average_cells(np.asarray(warped)))[overlap]
        distance = difference.std()
        if distance < max_distance or distance > _REFINEMENT_FACTOR * max_distance:
            break
        gradient_y, gradient_x = np.gradient(target.mean(axis=2), _CELL_SIZE)
        columns = gradient_x * x + gradient_y * y, gradient_y * x - gradient_x * y
        jacobian = np.stack([*columns, gradient_x, gradient_y], axis=-1)[overlap]
        residual = difference.mean(axis=1) - difference.mean()
        free = slice(0 if is_textured else 2, None)
        step = np.linalg.lstsq(jacobian[:, free], residual, rcond=None)[0]
        if (jacobian[:, free] @ step).std() < _MIN_IMPROVEMENT * distance:
            break
        parameters[free] += step
    return bool(distance < max_distance)


def _average_cells(image: Thumbnail) -> Float32Array:
    return np.asarray(Image.fromarray(image).reduce(_CELL_SIZE), np.float32)


def _is_textured(cells: Float32Array) -> bool:
    """Whether most cells differ from the median color, which is a plain background's."""
    deviations = np.abs(cells - np.median(cells, axis=(0, 1))).max(axis=2)
    return bool(
        np.mean(deviations > 0.1 * deviations.std() + _NOISE_LEVEL) >= _MIN_TEXTURED_FRACTION
    )
