"""The effect of nvinfer's resizing on scores and decisions, measured on the DeepStream export.

DeepStream is not run: OpenCV's filters of the same kinds stand in for its GPU filters.
Usage: python -m benchmarks.deepstream_resize [BUNDLE KNOWN_DIRECTORY UNKNOWN_DIRECTORY]
"""

import sys

import cv2
import numpy as np

import lcsdk
from benchmarks.table import Table
from lcsdk.adapters import onnx_runtime
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.models.export_deepstream import compute_source_crop
from lcsdk.models.export_pixels import IMAGE, build_pixel_graph
from tests.support import data

# By nvinfer's scaling-filter, as nvbufsurftransform.h names them for the GPU.
FILTERS = {
    "0 nearest": cv2.INTER_NEAREST_EXACT,
    "1 bilinear": cv2.INTER_LINEAR,
    "2 cubic": cv2.INTER_CUBIC,
    "3 super-sampling": cv2.INTER_AREA,
    "4 Lanczos": cv2.INTER_LANCZOS4,
}
IMAGE_COUNT = 300
FALSE_REJECT = 0.05


def load_images(directory):
    paths = list(find_images(directory))
    indices = np.random.default_rng(0).permutation(len(paths))[:IMAGE_COUNT]
    return [load_frame(paths[index]).array for index in indices]


def load_video_frames(path, step):
    capture = cv2.VideoCapture(str(path))
    frames = (capture.read()[1] for _ in range(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))))
    return [frame[..., ::-1].copy() for index, frame in enumerate(frames) if index % step == 0]


def compute_exported_score(session, model, image, interpolation, is_cropped):
    if is_cropped:
        left, top, width, height = compute_source_crop(model, *image.shape[1::-1])
        image = image[top : top + height, left : left + width]
    resized = cv2.resize(image, model.preprocess.input_size[::-1], interpolation=interpolation)
    return session.run(["score"], {IMAGE: np.float32(resized.transpose(2, 0, 1)[None])})[0].item()


def print_row(table, name, scores, reference_scores, threshold):
    """Score changes are in standard deviations of the known images' reference scores."""
    (known, unknown, video), (reference_known, _, reference_video) = scores, reference_scores
    actual, expected = (np.concatenate(s[:2]) >= threshold for s in (scores, reference_scores))
    shift = np.quantile(known, FALSE_REJECT) - np.quantile(reference_known, FALSE_REJECT)
    table.print_row(
        name,
        f"{np.mean(known < threshold):.1%}",
        f"{np.mean(unknown >= threshold):.1%}",
        f"{np.mean(actual != expected):.1%}",
        f"{shift / reference_known.std():+.2f}",
        f"{np.sqrt(np.mean((video - reference_video) ** 2)) / reference_known.std():.2f}"
        if len(video)
        else "-",
    )


def main():
    source, *directories = sys.argv[1:] or (
        "resnet18",
        *(data.require_data(f"data/imagenet/{group}") for group in ("known", "unknown")),
    )
    video_path = data.DATA_DIRECTORY / "data/video/cockatoo.mp4"
    video_frames = load_video_frames(video_path, 7) if video_path.exists() else []
    groups = [*map(load_images, directories), video_frames]
    with lcsdk.Recognizer(source, device="cpu", precision="fp32", threads=1) as recognizer:
        model, threshold = recognizer.model, recognizer.threshold
        reference_scores = [
            np.array([result.score for result in recognizer.batch(images, pixels="rgb")])
            for images in groups
        ]
    graph = build_pixel_graph(model, np.float32, "nchw", classes_only=False)
    session = onnx_runtime.open_session(graph.SerializeToString(), 1)
    table = Table(
        f"{model.name} ({model.preprocess})",
        *("resizing", "known rejected", "unknown accepted", "decisions changed"),
        *("threshold shift", "720p video: RMS score change"),
    )
    print_row(table, "lcsdk", reference_scores, reference_scores, threshold)
    methods = [(name, True) for name in FILTERS] + [
        ("3 super-sampling", False),
        ("0 nearest", False),
    ]
    for name, is_cropped in methods:
        scores = [
            np.array(
                [
                    compute_exported_score(session, model, image, FILTERS[name], is_cropped)
                    for image in images
                ]
            )
            for images in groups
        ]
        title = f"{'cropped' if is_cropped else 'stretched'}, {name}"
        print_row(table, title, scores, reference_scores, threshold)


if __name__ == "__main__":
    main()
