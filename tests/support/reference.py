"""Reference implementations of the kernels, in float64 NumPy and Pillow.

As in the formulas of docs/scores.md, `a` is the logits and `f` the features.
"""

import numpy as np
from PIL import Image


def compute_log_sum_exp(a):
    max_logit = a.max(axis=1)
    return max_logit + np.log(np.exp(a - max_logit[:, None]).sum(axis=1))


def compute_gen(a):
    log_p = a - compute_log_sum_exp(a)[:, None]
    p = np.exp(log_p)
    rows, top_index = np.arange(len(a)), a.argmax(axis=1)
    non_max_p = p.copy()
    non_max_p[rows, top_index] = 0
    log_complement = np.log1p(-non_max_p)
    with np.errstate(divide="ignore"):
        log_complement[rows, top_index] = np.log(non_max_p.sum(axis=1))
    terms = np.exp(0.1 * (log_p + log_complement))
    largest = np.argsort(-a, axis=1, kind="stable")[:, :100]
    return -np.take_along_axis(terms, largest, axis=1).sum(axis=1)


def compute_scale(a, f, bias):
    positive = np.maximum(f, 0)
    top_count = max(1, f.shape[1] - round(0.85 * f.shape[1]))
    total, top_sum = positive.sum(axis=1), np.sort(positive, axis=1)[:, -top_count:].sum(axis=1)
    ratio = np.divide(total, top_sum, out=np.ones_like(top_sum), where=top_sum > 0)
    return compute_log_sum_exp(np.exp(ratio)[:, None] * (a - bias) + bias)


def compute_fdbd(a, f, weight, mean):
    values, squared_norms = [], np.einsum("ij,ij->i", weight, weight)
    for logits, features in zip(a, f, strict=True):
        top_index = logits.argmax()
        other_classes = (np.arange(len(logits)) != top_index) & np.isfinite(logits)
        # The expanded square avoids a temporary array of the size of `weight` for each row.
        squared_gaps = squared_norms[top_index] + squared_norms - 2 * (weight @ weight[top_index])
        gaps = np.sqrt(squared_gaps[other_classes])
        distances = (logits[top_index] - logits[other_classes]) / gaps
        values.append(distances.sum() / max(1, len(distances)) / np.linalg.norm(features - mean))
    return np.array(values)


def compute_score(name, logits, features=None, statistics=None):
    a = np.asarray(logits, np.float64)
    if name == "exp":
        return compute_log_sum_exp(a)
    if name == "softmax":
        return np.exp(a.max(axis=1) - compute_log_sum_exp(a))
    if name == "cubic":
        return (np.where(a == -np.inf, 0, a) ** 3).sum(axis=1)
    if name == "max":
        return a.max(axis=1)
    if name == "gen":
        return compute_gen(a)
    f = np.asarray(features, np.float64)
    if name == "scale":
        return compute_scale(a, f, statistics.bias)
    if name == "fdbd":
        return compute_fdbd(a, f, statistics.weight.astype(np.float64), statistics.feature_mean)
    if name == "cosine":
        return (f @ statistics.neighbours.T).max(axis=1) / np.linalg.norm(f, axis=1)
    parts = dict(zip(("scale", "fdbd", "exp", "cosine"), statistics.parts, strict=True))
    pair = ("scale", "fdbd") if name == "blend" else ("exp", "cosine")
    return sum((compute_score(p, a, f, statistics) - parts[p][0]) / parts[p][1] for p in pair)


def split_yuv(frame, name):
    """Return the Y, U and V planes."""
    if isinstance(frame, tuple):
        if name == "i420":
            return frame
        pairs = frame[1].reshape(len(frame[1]), -1, 2)
        return frame[0], pairs[..., 0], pairs[..., 1]
    if name in ("yuyv", "uyvy"):
        luma, chroma = np.moveaxis(frame, 2, 0)[:: 1 if name == "yuyv" else -1]
        return luma, chroma[:, 0::2], chroma[:, 1::2]
    luma, chroma = np.split(frame, [len(frame) // 3 * 2])
    if name == "nv12":
        return luma, chroma[:, 0::2], chroma[:, 1::2]
    return luma, *chroma.reshape(2, len(chroma), -1)


def convert_yuv_to_rgb(frame, pixels):
    """Convert with the exact luma weights of ITU-R BT.601 and BT.709."""
    name, *suffixes = pixels.split(":")
    y, *chroma = (plane.astype(np.float64) for plane in split_yuv(frame, name))
    repeats = [1 if a == b else 2 for a, b in zip(y.shape, chroma[0].shape, strict=True)]
    cb, cr = (
        (plane - 128).repeat(repeats[0], 0).repeat(repeats[1], 1)[: len(y), : y.shape[1]]
        for plane in chroma
    )
    if "full" not in suffixes:
        y, cb, cr = np.maximum(y - 16, 0) * 255 / 219, cb * 255 / 224, cr * 255 / 224
    kr, kb = (0.2126, 0.0722) if "bt709" in suffixes else (0.299, 0.114)
    red, blue = y + 2 * (1 - kr) * cr, y + 2 * (1 - kb) * cb
    green = (y - kr * red - kb * blue) / (1 - kr - kb)
    return np.dstack([plane.round().clip(0, 255).astype(np.uint8) for plane in (red, green, blue)])


def convert_to_rgb(frame, pixels):
    if pixels.startswith(("nv12", "i420", "yuyv", "uyvy")):
        return convert_yuv_to_rgb(frame, pixels)
    if pixels == "gray":
        return np.dstack([frame] * 3)
    return np.ascontiguousarray(frame[..., [2, 1, 0] if pixels.startswith("bgr") else [0, 1, 2]])


def resize_image(rgb, recipe):
    """Return the expected uint8 pixels of `recipe`, as HWC in `recipe.order`."""
    image = Image.fromarray(rgb)
    height, width = recipe.input_size
    target = [width, height]
    if recipe.fit == "crop":
        target = [int(size / recipe.crop_fraction + 1e-6) for size in target]
    is_wider = image.width * target[1] > image.height * target[0]
    if recipe.fit != "stretch":
        free_axis = int(is_wider) if recipe.fit == "pad" else int(not is_wider)
        exact = target[1 - free_axis] * image.size[free_axis] / image.size[1 - free_axis]
        target[free_axis] = max(1, int(exact + (0.5 if recipe.fit == "pad" else 1e-9)))
    method = {"nearest": Image.NEAREST, "bicubic": Image.BICUBIC}.get(recipe.filter, Image.BILINEAR)
    if recipe.filter == "bicubic":
        # Horizontal pass first: recent Pillow versions swap the passes for some tall images.
        image = image.resize((target[0], image.height), method)
    image = image.resize(target, method)
    left, top = (
        round((resized - requested) / 2) if resized >= requested else -((requested - resized) // 2)
        for resized, requested in zip(target, (width, height), strict=True)
    )
    image = image.crop((left, top, left + width, top + height))
    if recipe.order == "gray":
        return np.asarray(image.convert("L"))[..., None]
    return np.asarray(image)[..., :: -1 if recipe.order == "bgr" else 1]
