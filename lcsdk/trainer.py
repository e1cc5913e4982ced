"""The public entry point of training."""

from collections.abc import Sequence

from lcsdk.backends.base import Settings
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import BoxLike
from lcsdk.models.model import Model
from lcsdk.recognizer import Recognizer
from lcsdk.storage.filesystem import StrPath, get_cache_directory
from lcsdk.training.workflow import train_model


def train(
    images: StrPath | None = None,
    unknown: StrPath | None = None,
    background: StrPath | None = None,
    backbone: StrPath | None = None,
    model: StrPath | Model | Recognizer | None = None,
    false_reject: float | None = None,
    confidence: float | None = None,
    *,
    remove_classes: str | Sequence[str] = (),
    roi: BoxLike | None = None,
    preprocess: str | Preprocess | None = None,
    output_name: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    cache_dir: StrPath | None = None,
) -> Recognizer:
    """Train a recognizer on directories of images, or update a trained one. It runs on the CPU.

    Args:
        images: A directory with a subdirectory of 10 or more images for each class. In an update,
            a class that the model has needs only one.
        unknown: A directory of images that must be rejected.
        background: A directory of images of the empty scene.
        backbone: "vit-small" (the default), "vit-tiny", "dinov2-small", or any other model.
        model: A trained bundle or recognizer to start from. It is not modified, and its images
            are not needed.
        false_reject: The largest fraction of known images that should be rejected. By default,
            that of `model`, or 0.05.
        confidence: That `false_reject` holds. By default, that of `model`, or 0.95.
        remove_classes: The labels to remove from `model`, before any images are added.
        roi: The region (x1, y1, x2, y2) of the first image to train on. It is stored in the model,
            and applies to every image.
        preprocess: The recipe of an ONNX `backbone`.
        output_name: The output to use, if an ONNX `backbone` has several.
        device: Where the returned recognizer runs.
        threads: As for `Recognizer`.
        cache_dir: As for `Recognizer`. It also holds the embeddings of the image files.

    Returns:
        The recognizer, with its `training_report`. Its engine opens at the first use, so `save`
        needs none.

    Raises:
        InputError: A directory is missing, a class has too few images, or one image is in two
            classes. An unreadable image is only skipped and reported.
        ModelError: `model` or `backbone` cannot be loaded, or `model` was not made by training.
        SettingError: An argument is invalid, or `backbone` is not that of `model`.
    """
    settings = Settings(get_cache_directory(cache_dir), device, threads=threads)
    trained, report = train_model(
        settings,
        images,
        unknown,
        background,
        backbone,
        model.model if isinstance(model, Recognizer) else model,
        false_reject,
        confidence,
        [remove_classes] if isinstance(remove_classes, str) else remove_classes,
        roi,
        preprocess,
        output_name,
    )
    return Recognizer._create_trained(trained, settings, report)
