"""Decodes images concurrently with inference, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing

from PIL import Image

from lcsdk.concurrency.thread_pool import ThreadPool
from lcsdk.errors import ImageError, InputError
from lcsdk.images.decoding import ImageLike, needs_decoding
from lcsdk.images.frame import Frame

FrameOrError = Frame | ImageError

MIN_BATCH_SIZE = 8
_MAX_BATCH_BYTES = 64 << 20


def is_batch_full(image_count: int, byte_count: int, thread_count: int = 1) -> bool:
    """Whether `image_count` images of `byte_count` total bytes complete a batch."""
    return image_count >= max(MIN_BATCH_SIZE, thread_count) or byte_count >= _MAX_BATCH_BYTES


def require_image_iterable(images: object) -> None:
    if (
        needs_decoding(images)
        or isinstance(images, Image.Image)
        or not isinstance(images, Iterable)
    ):
        raise InputError(f"expected a list of images; got one {type(images).__name__}")
    if len(shape := tuple(getattr(images, "shape", ()))) == 3 and shape[2] in (1, 3, 4):
        raise InputError(f"expected a list of images; got one frame of shape {shape}")


def load_batches(
    images: Iterable[ImageLike],
    load: Callable[[ImageLike], Frame],
    thread_count: int,
    is_slow: Callable[[ImageLike], bool] = needs_decoding,
    batch_size: int = 1,
) -> Iterator[list[FrameOrError]]:
    """Yield batches of frames in input order, with an `ImageError` for each unreadable image."""
    require_image_iterable(images)
    batch: list[FrameOrError] = []
    byte_count = 0
    for loaded in _prefetch_frames(images, load, thread_count, is_slow):
        batch.append(loaded)
        byte_count += loaded.array.nbytes if isinstance(loaded, Frame) else 0
        if is_batch_full(len(batch), byte_count, max(thread_count, batch_size)):
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _prefetch_frames(
    images: Iterable[ImageLike],
    load: Callable[[ImageLike], Frame],
    thread_count: int,
    is_slow: Callable[[ImageLike], bool],
) -> Iterator[FrameOrError]:
    def try_load(image: ImageLike) -> FrameOrError:
        try:
            return load(image)
        except ImageError as error:
            return ImageError(*error.args)  # without the traceback, which holds the pixels

    def get_result(item: FrameOrError | Future[FrameOrError]) -> FrameOrError:
        return item.result() if isinstance(item, Future) else item

    # A generator may fill the same array again before the batch that holds it has run.
    reuses_arrays = isinstance(images, Iterator)
    pending: deque[FrameOrError | Future[FrameOrError]] = deque()
    with closing(ThreadPool(thread_count, "lcsdk-decode")) as pool:
        for image in images:
            if is_slow(image):
                pending.append(pool.submit(try_load, image))
            else:
                loaded = try_load(image)
                pending.append(
                    loaded.copy() if reuses_arrays and isinstance(loaded, Frame) else loaded
                )
            while pending and (
                len(pending) > 2 * thread_count or not isinstance(pending[0], Future)
            ):
                yield get_result(pending.popleft())
        while pending:
            yield get_result(pending.popleft())
