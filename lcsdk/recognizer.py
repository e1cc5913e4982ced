"""`Recognizer`: classifies an image as one of a model's classes or as unknown."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.backends.base import Backend, Outputs, RowDecision, Settings
from lcsdk.backends.cpu.program_cache import add_int8_program
from lcsdk.backends.dataset_outputs import compute_dataset_outputs
from lcsdk.backends.reduced_decoding import ReducedFrame, apply_rule, compute_outputs, read_frame
from lcsdk.backends.selection import open_verified_backend
from lcsdk.concurrency.fork_handlers import register_fork_handler
from lcsdk.errors import Error, ImageError, InputError, ModelError, SettingError
from lcsdk.images.decoding import ImageLike, is_path, load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import FrameOrError, load_batches
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import BoxLike, crop_valid_boxes
from lcsdk.images.statistics import compute_statistics, create_thumbnail
from lcsdk.models import zoo
from lcsdk.models.bundle import save_bundle
from lcsdk.models.load import load_model
from lcsdk.models.model import Model, Rule
from lcsdk.monitoring.drift import DriftMonitor, monitored_graph_ids
from lcsdk.result import Result, create_results
from lcsdk.storage.filesystem import StrPath, get_cache_directory

if TYPE_CHECKING:
    from typing_extensions import Self

    from lcsdk.calibration.report import Report
    from lcsdk.streaming import Source, Status, Stream, StreamGroup
    from lcsdk.streaming.stream import Sources
    from lcsdk.training.report import TrainingReport


class Recognizer:
    """A classifier that can say "I don't know". Any number of threads may share one.

    An image is a uint8 array (BGR, as OpenCV returns it, unless `pixels` is given), a PIL image, a
    path or the bytes of an image file. A model that was calibrated with a region of interest
    classifies that region of every image that has no box of its own.

    Args:
        model: A zoo name, an ONNX file or a bundle.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "fp16" or "int8". None selects the fastest verified precision.
        score: The score name. None uses the model's.
        threshold: The minimum score of a known image; requires `score`.
        labels: The class names, or a text, CSV or JSON file of them.
        preprocess: The preprocessing recipe, or its text form.
        output_name: The graph output that holds the logits, if there are several.
        threads: The number of CPU threads. None uses the available cores, up to 8.
        cache_dir: The directory for downloaded models and built engines.
        build: If False, raise instead of building a TensorRT engine that is not cached.

    Raises:
        SettingError: An argument is invalid or conflicts with another.
        ModelError: The model or label file cannot be used.
        DeviceError: The device cannot run the model.
    """

    training_report: "TrainingReport | None" = None
    """What cross-validation measured, if `lcsdk.train` returned this recognizer."""

    def __init__(
        self,
        model: StrPath | Model = zoo.DEFAULT_MODEL,
        *,
        device: str = "auto",
        precision: str | None = None,
        score: str | None = None,
        threshold: float | None = None,
        labels: Sequence[str] | StrPath | None = None,
        preprocess: str | Preprocess | None = None,
        output_name: str | None = None,
        threads: int | None = None,
        cache_dir: StrPath | None = None,
        build: bool = True,
    ) -> None:
        settings = Settings(get_cache_directory(cache_dir), device, precision, threads, build)
        loaded = load_model(
            model,
            settings.cache_directory,
            score=score,
            threshold=threshold,
            labels=labels,
            preprocess=preprocess,
            output_name=output_name,
        )
        self.__setstate__((loaded, settings, score))

    @classmethod
    def _create_trained(cls, model: Model, settings: Settings, report: "TrainingReport") -> "Self":
        """Return a recognizer whose engine opens on first use: on a GPU that takes minutes."""
        recognizer = cls.__new__(cls)
        recognizer._initialize(model, settings, None)
        recognizer.training_report = report
        return recognizer

    def __getstate__(self) -> tuple[Model, Settings, str | None]:
        """Omit the backend: a worker process that receives a recognizer opens its own."""
        self._require_open()
        return self._model, self._settings, self._requested_score

    def __setstate__(self, state: tuple[Model, Settings, str | None]) -> None:
        self._initialize(*state)
        self._backend = self._open_backend(self._model, self._settings)

    def _initialize(self, model: Model, settings: Settings, requested_score: str | None) -> None:
        self._model, self._settings, self._requested_score = model, settings, requested_score
        self._closed = False
        self._backend = None
        self._create_lock()
        register_fork_handler(self, Recognizer._create_lock)

    def __call__(
        self, image: ImageLike, *, pixels: str | None = None, top_k: int | None = None
    ) -> Result:
        """Classify one image.

        Args:
            image: A uint8 array on the host or a GPU, a PIL image, a path or an encoded file.
            pixels: The pixel format of an array, such as "rgb" or "nv12".
            top_k: The number of classes to list in `Result.top_k`.

        Returns:
            The prediction.

        Raises:
            InputError: The array is invalid, or the file cannot be read.
            SettingError: The model has no recipe or threshold, or `top_k` is not positive.
        """
        if top_k is not None:
            return self._rank_classes([self._load_frame(image, pixels)], top_k)[0]
        if results := self._decide_arrays((image,), pixels):
            return results[0]
        frame = self._load_frame(image, pixels)
        return self._decide([frame], type(frame) is ReducedFrame)[0]

    def batch(
        self, images: Iterable[ImageLike], *, pixels: str | None = None, top_k: int | None = None
    ) -> list[Result]:
        """Classify several images.

        Args:
            images: Images of any size, as for a single call.
            pixels: The pixel format of the arrays.
            top_k: As for a single call.

        Returns:
            A result for each image, in order. That of an unreadable file has an `error`.

        Raises:
            InputError: An array is invalid, or `images` is a single image.
        """
        if (
            top_k is None
            and type(images) is list
            and (results := self._decide_arrays(tuple(images), pixels))
        ):
            return results
        return list(self.each(images, pixels=pixels, top_k=top_k))

    def each(
        self, images: Iterable[ImageLike], *, pixels: str | None = None, top_k: int | None = None
    ) -> Iterator[Result]:
        """As `batch`, with the same arguments, but yield results when ready, in bounded memory."""
        threshold = self.threshold
        for batch in self._load_batches(images, pixels):
            frames = [loaded for loaded in batch if isinstance(loaded, Frame)]
            if not frames:
                results: Iterator[Result] = iter(())
            elif top_k is None:
                results = iter(self._decide(frames, ReducedFrame in map(type, frames)))
            else:
                results = iter(self._rank_classes(frames, top_k))
            for loaded in batch:
                yield (
                    next(results)
                    if isinstance(loaded, Frame)
                    else Result.from_error(str(loaded), threshold)
                )

    def regions(
        self, frame: ImageLike, boxes: Iterable[BoxLike], *, pixels: str | None = None
    ) -> list[Result]:
        """Classify regions of one frame, in one engine call.

        Args:
            frame: An image, as for a single call.
            boxes: Rows of (x1, y1, x2, y2) in pixels, which may end with a detector's confidence
                and class, or a `supervision.Detections`. They are clipped to the frame.
            pixels: The pixel format of an array.

        Returns:
            For each box, the result that its crop alone would give. An empty or malformed box
            gets a result with an `error`.

        Raises:
            InputError: `frame` is invalid, or no row of `boxes` has the form of a box in pixels.
        """
        crops, errors = crop_valid_boxes(load_frame(frame, pixels), boxes)
        results = self._decide(crops) if crops else []
        for index in errors:
            results.insert(index, Result.from_error(errors[index], self.threshold))
        return results

    def stream(
        self,
        source: "Source",
        timeout: float = 5,
        reconnect: bool = True,
        on_status: Callable[["Status"], object] | None = None,
        *,
        pixels: str | None = None,
        roi: BoxLike | None = None,
        reuse: bool | None = None,
        freeze_timeout: float | None = None,
        drift: bool = True,
    ) -> "Stream":
        """Classify the frames of a video source.

        Args:
            source: A video file, a camera, a URL or an iterable of frames.
            timeout: Seconds without a frame after which a live source counts as lost.
            reconnect: Whether to reopen a lost source.
            on_status: Called with each change of the source's status.
            pixels: The pixel format of an iterable's frames.
            roi: The region to classify, as (x1, y1, x2, y2). None uses the model's.
            reuse: Whether to repeat the last result while the scene is static. None does so for
                live sources only.
            freeze_timeout: Seconds of identical live frames after which each result is an error.
                None uses `timeout`, and `math.inf` disables the check.
            drift: Whether to run a `DriftMonitor`.

        Returns:
            An iterable of (frame, result), and a context manager.

        Raises:
            SourceError: The source cannot be opened.
        """
        from lcsdk.streaming.options import SourceConfig, StreamOptions
        from lcsdk.streaming.stream import Stream

        options = StreamOptions(timeout, reconnect, pixels, roi, reuse, freeze_timeout)
        create_monitor = self._create_drift_monitor if drift else None
        return Stream(self, [(None, SourceConfig(source))], options, on_status, create_monitor)

    def open_streams(
        self,
        sources: "Sources",
        timeout: float = 5,
        reconnect: bool = True,
        on_status: Callable[["Status"], object] | None = None,
        *,
        pixels: str | None = None,
        roi: BoxLike | None = None,
        reuse: bool | None = None,
        freeze_timeout: float | None = None,
        drift: bool = True,
    ) -> "StreamGroup":
        """Classify the frames of several sources in shared batches.

        Args:
            sources: Up to 64 sources, as a dict by name or as a list. A `SourceConfig` gives one
                its own `roi` and `hold`. The other arguments are those of `stream`.

        Returns:
            An iterable of (frame, result), and a context manager. `result.source` is the name.

        Raises:
            SettingError: A name, an option or the number of sources is invalid.
            SourceError: A file or a device does not exist, or the only source cannot be opened.
        """
        from lcsdk.streaming.options import StreamOptions
        from lcsdk.streaming.stream import StreamGroup, list_sources

        options = StreamOptions(timeout, reconnect, pixels, roi, reuse, freeze_timeout)
        create_monitor = self._create_drift_monitor if drift else None
        return StreamGroup(self, list_sources(sources), options, on_status, create_monitor)

    def logits(self, images: Iterable[ImageLike], *, pixels: str | None = None) -> Float32Array:
        """Compute the model's logits. No threshold is required.

        Args:
            images: Images, as for `batch`.
            pixels: The pixel format of the arrays.

        Returns:
            An (N, K) array. A trained model's background is an additional, last column.

        Raises:
            InputError: An array is invalid, or a file cannot be read.
        """
        return self._require_outputs(images, pixels).logits

    def embed(self, images: Iterable[ImageLike], *, pixels: str | None = None) -> Float32Array:
        """Compute the input of the model's trained head or last linear layer.

        Args:
            images: Images, as for `batch`.
            pixels: The pixel format of the arrays.

        Returns:
            An (N, D) float32 array. A trained model's rows have unit length.

        Raises:
            InputError: An array is invalid, or a file cannot be read.
            ModelError: The graph does not end in a linear layer.
        """
        if not self._model.graph.signature.feature_count:
            raise ModelError(f"{self._model.name} has no embedding: it ends in no linear layer")
        return self._require_outputs(images, pixels).features

    def compute_outputs(
        self, images: Iterable[ImageLike], *, pixels: str | None = None
    ) -> tuple[Outputs, dict[int, ImageError]]:
        """Return the outputs of the readable `images`, and the others' errors by index."""
        signature = self._model.graph.signature
        return compute_dataset_outputs(
            self._compute_outputs, self._load_batches(images, pixels), signature
        )

    def calibrate(
        self,
        known: StrPath | Iterable[Any],
        unknown: StrPath | Iterable[Any] | None = None,
        false_reject: float = 0.05,
        confidence: float = 0.95,
        *,
        pixels: str | None = None,
        roi: BoxLike | None = None,
    ) -> "Report":
        """Set the threshold, after selecting the recipe, score and precision if not given.

        Args:
            known: A directory, or an iterable of images or (frame, boxes) pairs.
            unknown: Optional images of other objects, in the same forms.
            false_reject: The maximum fraction of known images that may be rejected.
            confidence: The probability that `false_reject` holds.
            pixels: The pixel format of the arrays.
            roi: A region that is stored in the model, with the size of the images, and applies to
                every later image.

        Returns:
            A printable report. This recognizer uses the new calibration from now on.

        Raises:
            InputError: The images are too few, or their labels contradict the model.
            SettingError: An argument is out of range, or the recipe cannot be determined.
        """
        from lcsdk.calibration.workflow import calibrate_model

        self._require_open()
        model, report = calibrate_model(
            self._model,
            self._settings,
            known,
            unknown,
            score=self._requested_score,
            false_reject=false_reject,
            confidence=confidence,
            pixels=pixels,
            roi=roi,
        )
        settings = replace(self._settings, precision=report.precision)
        backend = self._open_backend(model, settings)
        with self._lock:
            self.close()
            self._model, self._backend, self._closed = model, backend, False
            if self._settings.precision is not None:
                self._settings = settings  # the requested precision may have been rejected
        return report

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the model, labels, recipe, ROI, score and threshold as one .lcsdk bundle.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file that is not a bundle, or a trained
                bundle with a class that this model lacks.

        Raises:
            SettingError: The model is not calibrated, or `path` may not be replaced.
            StorageError: The file cannot be written.
        """
        add_program = partial(add_int8_program, cache_directory=self._settings.cache_directory)
        save_bundle(self._model, path, overwrite=overwrite, add_program=add_program)

    def clear_roi(self) -> None:
        """Classify whole images from now on, such as crops that were cut out beforehand."""
        with self._lock:
            self._model = replace(self._model, roi=None)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def labels(self) -> tuple[str, ...]:
        return self._model.class_labels

    @property
    def preprocess(self) -> Preprocess | None:
        return self._model.preprocess

    @property
    def device(self) -> str:
        """The device that runs the model: "cpu" or "cuda:N"."""
        return self._get_backend().device

    @property
    def precision(self) -> str:
        return self._get_backend().precision

    @property
    def rule(self) -> Rule:
        """The decision rule that was calibrated for this device and precision."""
        return self._model.require_rule(self._get_backend().calibration_key)

    @property
    def score(self) -> str:
        return self.rule.score

    @property
    def threshold(self) -> float:
        return self.rule.threshold

    def close(self) -> None:
        """Release the engine. Further calls to `close` have no effect."""
        with self._lock:
            self._closed = True
            backend, self._backend = self._backend, None
            if backend is not None:
                backend.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _open_backend(model: Model, settings: Settings) -> Backend | None:
        """Return None for a model that cannot run until it is calibrated."""
        if model.preprocess is None or (settings.precision == "int8" and not model.ranges):
            return None
        return open_verified_backend(model, settings)

    def _create_lock(self) -> None:
        self._lock = threading.RLock()

    def _require_open(self) -> None:
        if self._closed:
            raise Error("this recognizer is closed")

    def _get_backend(self) -> Backend:
        with self._lock:
            if self._backend is None:
                self._require_open()
                self._model.require_preprocess()
                if self._settings.precision == "int8":
                    self._model.require_ranges()
                self._backend = open_verified_backend(self._model, self._settings)
            return self._backend

    def _load_batches(
        self, images: Iterable[ImageLike], pixels: str | None
    ) -> Iterator[list[FrameOrError]]:
        load = partial(self._load_frame, pixels=pixels)
        batch_size = self._get_backend().batch_size
        return load_batches(images, load, self._settings.thread_count, batch_size=batch_size)

    def _load_frame(self, image: ImageLike, pixels: str | None) -> Frame:
        is_file = type(image) is not np.ndarray and is_path(image)
        if is_file or isinstance(image, bytes):  # a bytearray may change before a second decoding
            frame = read_frame(image, self._model.min_decode_size)
        else:
            frame = load_frame(image, pixels)
        roi = self._model.roi
        if roi is None or frame.box is not None:
            return frame
        try:
            return roi.crop_frame(frame)
        except InputError as error:  # as an ImageError, it does not end a batch
            raise ImageError(f"{image if is_file else 'image'}: {error}") from None

    def _compute_outputs(self, frames: Sequence[Frame]) -> Outputs:
        with self._lock:
            backend, thread_count = self._get_backend(), self._settings.thread_count
            rule = self._model.get_rule(backend.calibration_key)
            return compute_outputs(backend.compute_outputs, frames, rule, thread_count)

    def _require_outputs(self, images: Iterable[ImageLike], pixels: str | None) -> Outputs:
        outputs, failures = self.compute_outputs(images, pixels=pixels)
        if failures:
            raise next(iter(failures.values()))
        return outputs

    def _rank_classes(self, frames: Sequence[Frame], top_k: int) -> list[Result]:
        if not isinstance(top_k, Integral) or top_k < 1:
            raise SettingError(f"top_k must be a positive integer; got {top_k!r}")
        with self._lock:
            outputs, labels = self._compute_outputs(frames), self.labels
            results = self._create_results(apply_rule(self.rule, outputs), self._get_backend())
        results = self._add_image_statistics(results, frames)
        logits = outputs.logits[:, : len(labels)]
        rankings = np.argsort(-logits, kind="stable")[:, :top_k]
        return [
            result
            if result.error
            else replace(result, top_k=tuple((labels[i], float(row[i])) for i in ranking))
            for result, row, ranking in zip(results, logits, rankings, strict=True)
        ]

    def _create_drift_monitor(self) -> DriftMonitor:
        return DriftMonitor.from_baseline(self._model.image_statistics)

    def _add_image_statistics(self, results: list[Result], frames: Sequence[Frame]) -> list[Result]:
        if id(self._model.graph) not in monitored_graph_ids:
            return results
        return [
            replace(result, image_statistics=compute_statistics(create_thumbnail(frame)))
            for result, frame in zip(results, frames, strict=True)
        ]

    def _decide_reduced(self, frames: Sequence[Frame]) -> list[RowDecision]:
        return apply_rule(self.rule, self._compute_outputs(frames))

    def _decide_arrays(self, images: tuple[ImageLike, ...], pixels: str | None) -> list[Result]:
        """Return no results unless the backend can read all of `images` as they are."""
        with self._lock:
            backend = self._backend
            if backend is None or self._model.roi is not None:
                return []
            if monitored_graph_ids and id(self._model.graph) in monitored_graph_ids:
                return []
            decisions = backend.decide_arrays(images, pixels)
            return self._create_results(decisions, backend) if decisions else []

    def _decide(self, frames: Sequence[Frame], has_reduced: bool = False) -> list[Result]:
        # On a GPU, each microsecond here is 0.5% of a call.
        with self._lock:
            backend = self._backend or self._get_backend()
            decisions = self._decide_reduced(frames) if has_reduced else backend.decide(frames)
            results = self._create_results(decisions, backend)
        return self._add_image_statistics(results, frames) if monitored_graph_ids else results

    def _create_results(self, decisions: list[RowDecision], backend: Backend) -> list[Result]:
        model = self._model
        calibration = model.get_calibration(backend.calibration_key)
        known_scores = calibration.known_scores if calibration else ()
        return create_results(
            decisions, model.labels, backend.threshold, model.background_index, known_scores
        )
