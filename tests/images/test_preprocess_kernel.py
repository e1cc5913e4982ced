import ctypes
import mmap
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lcsdk
from lcsdk import Preprocess, _native
from lcsdk.images.preprocess import RECIPES
from lcsdk.images.samples import SAMPLES
from tests.gpu import device
from tests.support import reference, requirements
from tests.support.synthetic import create_covered_frame

CHANNEL_COUNTS = {
    "bgr": 3,
    "rgb": 3,
    "bgra": 4,
    "rgba": 4,
    "gray": 1,
    "nv12": 1,
    "i420": 1,
    "yuyv": 2,
    "uyvy": 2,
}
UNNORMALIZED = Preprocess(size=224, scale=1)
CROPPED = replace(UNNORMALIZED, fit="crop", crop_fraction=0.875)


def run_kernel(kernel, frame, pixels, recipe, box=None, layout="nhwc", dtype="float32"):
    channels = 1 if recipe.order == "gray" else 3
    shape = (*recipe.input_size, channels) if layout == "nhwc" else (channels, *recipe.input_size)
    out = np.full(shape, 77, dtype)
    return out, kernel(frame, pixels, box, recipe.to_native(layout, dtype), out)


def run_on_cpu(*arguments, threads=1, **options):
    return run_kernel(lambda *inputs: _native.preprocess(*inputs, threads), *arguments, **options)


@pytest.fixture(params=device.DEVICES + ["cuda-from-host"] * ("cuda" in device.DEVICES))
def run(request):
    """Run on each available instruction set, and on the GPU from device and from host memory."""
    if request.param.startswith("cuda"):
        yield partial(run_kernel, partial(device.run_preprocess, staged=request.param != "cuda"))
    else:
        with device.use_variant(request.param):
            yield run_on_cpu


def create_noise(height, width, pixels="bgr"):
    """Return white noise, in which a misplaced filter tap gives a large error."""
    if pixels in ("nv12", "i420"):
        height = (height + height % 2) * 3 // 2
    if pixels in ("nv12", "i420", "yuyv", "uyvy"):
        width += width % 2
    shape = (
        (height, width, CHANNEL_COUNTS[pixels]) if CHANNEL_COUNTS[pixels] > 1 else (height, width)
    )
    return np.random.default_rng(height + width).integers(0, 256, shape, np.uint8)


def assert_matches_pillow(actual, expected):
    difference = np.abs(actual - expected.astype(np.float32))
    assert difference.max() <= 2
    assert difference.mean() <= 1


@pytest.mark.parametrize("pixels", CHANNEL_COUNTS)
@pytest.mark.parametrize(("height", "width"), [(1080, 1920), (481, 333), (40, 30), (16, 2000)])
def test_resize_matches_pillow(run, pixels, height, width):
    frame = create_noise(height, width, pixels)
    rgb = reference.convert_to_rgb(frame, pixels)
    for recipe in UNNORMALIZED, CROPPED, replace(UNNORMALIZED, fit="pad", order="bgr"):
        assert_matches_pillow(run(frame, pixels, recipe)[0], reference.resize_image(rgb, recipe))


@given(
    source=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    pixels=st.sampled_from(list(CHANNEL_COUNTS)),
    fit=st.sampled_from(["crop", "stretch", "pad"]),
    order=st.sampled_from(["rgb", "bgr", "gray"]),
    corners=st.tuples(*[st.floats(0, 0.99)] * 4),
    filter_name=st.sampled_from(["antialias", "bicubic"]),
)
def test_random_region_matches_pillow(run, source, size, pixels, fit, order, corners, filter_name):
    frame = create_noise(*source, pixels)
    rgb = reference.convert_to_rgb(frame, pixels)
    left, right = sorted(int(fraction * rgb.shape[1]) for fraction in corners[:2])
    top, bottom = sorted(int(fraction * rgb.shape[0]) for fraction in corners[2:])
    recipe = Preprocess(size, fit, 0.9 if fit == "crop" else 1, filter_name, order, scale=1)
    actual, _ = run(frame, pixels, recipe, (left, top, right + 1, bottom + 1))
    assert_matches_pillow(
        actual, reference.resize_image(rgb[top : bottom + 1, left : right + 1], recipe)
    )


@pytest.mark.parametrize("pixels", ["bgr", "rgba", "gray", "nv12"])
@pytest.mark.parametrize(("source", "size"), [((6, 9000), (2, 3)), ((8, 2100), (5, 601))])
def test_wide_frame_matches_pillow(run, pixels, source, size):
    frame = create_noise(*source, pixels)
    rgb = reference.convert_to_rgb(frame, pixels)
    for recipe in Preprocess(size, scale=1), Preprocess(size, "pad", scale=1):
        actual, _ = run(frame, pixels, recipe, (3, 1, source[1], source[0]))
        assert_matches_pillow(actual, reference.resize_image(rgb[1:, 3:], recipe))


def test_nv12_and_linear_agree_with_opencv(run):
    cv2 = requirements.require_module("cv2")
    frame = create_noise(360, 642, "nv12")
    rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    assert_matches_pillow(run(frame, "nv12", CROPPED)[0], reference.resize_image(rgb, CROPPED))
    for size in (100, 131), (500, 700):
        actual, _ = run(rgb, "rgb", Preprocess(size, filter="linear", scale=1))
        assert np.abs(actual - cv2.resize(rgb, size[::-1])).max() <= 1


@pytest.mark.parametrize("suffix", ["", ":bt709", ":full", ":bt709:full", ":full:bt709"])
@pytest.mark.parametrize("name", ["nv12", "i420", "yuyv", "uyvy"])
def test_yuv_matrix_and_range_match_the_standards(run, name, suffix):
    frame = create_noise(12, 140, name)
    actual, _ = run(frame, name + suffix, Preprocess((12, 140), scale=1))
    assert np.abs(actual - reference.convert_to_rgb(frame, name + suffix)).max() <= 1


@pytest.mark.parametrize("pixels", ["nv12", "i420:bt709", "yuyv:full", "uyvy:bt709:full"])
def test_yuv_conversion_is_identical_on_every_device(run, pixels):
    frame, recipe = create_noise(12, 140, pixels[:4]), Preprocess((12, 140), scale=1)
    actual, _ = run(frame, pixels, recipe)
    with device.use_variant(_native.list_variants()[-1]):
        assert np.array_equal(actual, run_on_cpu(frame, pixels, recipe)[0])


@pytest.mark.parametrize("name", ["nv12", "i420", "yuyv", "uyvy"])
@pytest.mark.parametrize("height", [90, 24, 13, 12])  # 5 to 34 vertical taps
def test_yuv_resize_has_no_bias_against_rgb(run, name, height):
    frame, recipe = create_noise(200, 140, name), Preprocess((height, 140), scale=1)
    rgb = reference.convert_to_rgb(frame, name + ":bt709")
    difference = run(frame, name + ":bt709", recipe)[0] - run(rgb, "rgb", recipe)[0]
    assert np.abs(difference).max() <= 1
    assert abs(difference.mean()) <= 0.03


@pytest.mark.parametrize("name", ["i420", "yuyv", "uyvy"])
def test_yuv_layouts_match_opencv(run, name):
    cv2, frame = requirements.require_module("cv2"), create_noise(12, 140, name)
    expected = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{name.upper()}"))
    assert np.abs(run(frame, name, Preprocess((12, 140), scale=1))[0] - expected).max() <= 1


@given(
    size=st.tuples(st.integers(2, 40), st.integers(2, 150)),
    layout=st.sampled_from(["nv12", "flat nv12", "4:2:0", "4:2:2", "4:4:0", "4:4:4"]),
    origin=st.tuples(st.floats(0, 0.9), st.floats(0, 0.9)),
)
def test_padded_planes_match_reference(run, size, layout, origin):
    (height, width), random = size, np.random.default_rng(size)

    def create_plane(row_count, column_count, *channels):
        shape = row_count, column_count + random.integers(9), *channels
        return random.integers(0, 256, shape, np.uint8)[:, :column_count]

    row_count = height if layout in ("4:2:2", "4:4:4") else (height + 1) // 2
    column_count = width if layout in ("4:4:0", "4:4:4") else (width + 1) // 2
    shapes = {"nv12": [(column_count, 2)], "flat nv12": [(2 * column_count,)]}
    chroma = [create_plane(row_count, *s) for s in shapes.get(layout, [(column_count,)] * 2)]
    planes, pixels = (create_plane(*size), *chroma), "nv12" if layout in shapes else "i420"
    left, top = int(origin[0] * width), int(origin[1] * height)
    recipe = Preprocess((9, 31), scale=1)
    expected = reference.resize_image(reference.convert_to_rgb(planes, pixels)[top:, left:], recipe)
    assert_matches_pillow(run(planes, pixels, recipe, (left, top, width, height))[0], expected)


@pytest.mark.parametrize(
    ("shapes", "pixels", "message"),
    [
        ([(6, 7, 2)], "yuyv", "even width"),
        ([(7, 8)], "i420", r"height \* 3 / 2"),
        ([(6, 8, 3)], "bgr:bt709", "optional suffixes"),
        ([(6, 8)], "nv12:bt2020", "got 'nv12:bt2020'"),
        ([(6, 8), (3, 3, 2)], "nv12", r"got planes of shapes \[\(6, 8\), \(3, 3, 2\)\]"),
        ([(6, 8), (2, 8)], "nv12", "got planes"),
        ([(6, 8), (3, 4), (3, 3)], "i420", "got planes"),
        ([(6, 8), (3, 8)], "i420", "got planes"),
        ([(6, 8), (3, 8)], "gray", "got planes"),
    ],
)
def test_shape_that_contradicts_pixel_format_is_rejected(run, shapes, pixels, message):
    planes = tuple(np.zeros(shape, np.uint8) for shape in shapes)
    with pytest.raises(lcsdk.Error, match=message):
        run(planes if planes[1:] else planes[0], pixels, UNNORMALIZED)


def test_bicubic_clips_channels_before_gray_conversion(run):
    frame = create_noise(9, 9) // 128 * 255
    recipe = Preprocess(20, filter="bicubic", order="gray", scale=1)
    actual, _ = run(frame, "rgb", recipe)
    assert np.abs(actual - reference.resize_image(frame, recipe)).max() <= 2


@pytest.mark.parametrize("fit", ["crop", "stretch", "pad"])
@pytest.mark.parametrize(
    ("source", "size"), [((270, 480), (56, 56)), ((9, 13), (40, 70)), ((24, 2100), (5, 301))]
)
def test_bicubic_matches_pillow_where_it_overshoots(run, source, size, fit):
    recipe = Preprocess(size, fit, filter="bicubic", scale=1)
    block_size = max(1, 2 * source[0] // size[0])
    frame = (create_noise(*source) // 128 * 255).repeat(block_size, 0).repeat(block_size, 1)
    frame = frame[: source[0], : source[1]]
    actual, contrast = run(frame, "rgb", recipe)
    difference = np.abs(actual - reference.resize_image(frame, recipe))
    assert difference.max() <= 2
    assert difference.mean() <= 0.02
    if fit == "stretch":
        assert contrast == pytest.approx(np.sqrt(actual.var(axis=(0, 1), dtype=float).mean()), 1e-5)


def test_nearest_filter_matches_pillow(run):
    frame, recipe = create_noise(301, 77), Preprocess((64, 128), filter="nearest", scale=1)
    assert np.array_equal(run(frame, "rgb", recipe)[0], reference.resize_image(frame, recipe))


@pytest.mark.parametrize("name", RECIPES)
def test_normalization_layout_and_dtype_match_numpy(run, name):
    frame, recipe = create_noise(90, 120), replace(RECIPES[name], size=(37, 53))
    pixel_values, _ = run(frame, "bgr", replace(recipe, scale=1, mean=0, std=1))
    actual, _ = run(frame, "bgr", recipe)
    np.testing.assert_allclose(
        actual, (pixel_values * recipe.scale - recipe.mean) / recipe.std, atol=2e-5
    )
    assert np.array_equal(run(frame, "bgr", recipe, layout="nchw")[0], actual.transpose(2, 0, 1))
    assert np.array_equal(run(frame, "bgr", recipe, dtype="float16")[0], actual.astype(np.float16))
    assert np.abs(run(frame, "bgr", recipe, dtype="uint8")[0] - actual.clip(0, 255)).max() <= 0.5


@pytest.mark.parametrize("scale", [1e-9, 3e-7, 1e-4, 300.0])
def test_float16_rounding_matches_numpy(run, scale):
    ramp = np.arange(256, dtype=np.uint8)[None]
    recipe = Preprocess((1, 256), scale=scale, mean=(0, 100 * scale, 0.3 * scale))
    with np.errstate(over="ignore"):
        expected = run(ramp, "gray", recipe)[0].astype(np.float16)
    assert np.array_equal(run(ramp, "gray", recipe, dtype="float16")[0], expected)


def test_views_equal_their_copies(run):
    frame, bgra, nv12 = (
        create_noise(130, 170),
        create_noise(130, 170, "bgra"),
        create_noise(132, 200, "nv12"),
    )
    planar = np.ascontiguousarray(frame.transpose(2, 0, 1)).transpose(1, 2, 0)
    color_views = [
        frame[9:99, 7:150],
        frame[::-1],
        frame[:, ::-1],
        frame[..., ::-1],
        frame[::2, ::3],
    ]
    color_views += [frame.transpose(1, 0, 2), planar, bgra[..., :3], bgra[..., 2::-1]]
    views = [(view, "bgr") for view in color_views] + [(bgra[..., ::-1], "rgba")]
    views += [(frame[..., 1], "gray"), (nv12[:, :150], "nv12"), (np.asfortranarray(nv12), "nv12")]
    recipe = replace(CROPPED, size=48)
    for view, pixels in views:
        assert np.array_equal(run(view, pixels, recipe)[0], run(view.copy(), pixels, recipe)[0])


@pytest.mark.parametrize("pixels", ["bgr", "gray"])
@pytest.mark.parametrize("width", [1, 2, 3, 37])
def test_unaligned_row_width_matches_pillow(run, pixels, width):
    view, recipe = create_noise(9, 40, pixels)[:, :width], Preprocess((5, 7), scale=1)
    expected = reference.resize_image(reference.convert_to_rgb(view, pixels), recipe)
    assert_matches_pillow(run(view, pixels, recipe)[0], expected)


@pytest.mark.parametrize("layout", ["bgr", "bgra", "gray", "planes"])
@pytest.mark.parametrize("width", [24, 1100])
def test_views_of_word_aligned_rows_match_pillow(run, layout, width):
    pixels, recipe = layout.replace("planes", "bgr"), Preprocess((2, 9), scale=1)
    frame = create_noise(12, width, pixels)
    if layout == "planes":
        frame = np.ascontiguousarray(frame.transpose(2, 0, 1)).transpose(1, 2, 0)
    for view_margin, box_margin in (0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 5):
        view = frame[:, view_margin : width - view_margin]
        right = view.shape[1] - box_margin
        actual, _ = run(view, pixels, recipe, (box_margin, 0, right, 12))
        rgb = reference.convert_to_rgb(view, pixels)[:, box_margin:right]
        assert_matches_pillow(actual, reference.resize_image(rgb, recipe))


def test_contrast_excludes_color_and_padding(run):
    green = np.broadcast_to(np.array([0, 200, 0], np.uint8), (50, 300, 3))
    assert run(green, "bgr", replace(UNNORMALIZED, fit="pad"))[1] == 0
    pixel_values, contrast = run(create_noise(300, 260), "bgr", CROPPED)
    assert contrast == pytest.approx(
        np.sqrt(pixel_values.var(axis=(0, 1), dtype=float).mean()), 1e-5
    )


@pytest.mark.parametrize("size", [16, 30, 96])
@pytest.mark.parametrize("overlay", ["timestamp", "two lines", "center", "vertical", "light leak"])
def test_covered_lens_has_no_contrast_despite_overlay(run, size, overlay):
    frame, recipe = create_covered_frame(overlay), replace(UNNORMALIZED, size=size)
    pixel_values, contrast = run(frame, "bgr", recipe)
    assert pixel_values.std() > 2 * _native.MIN_CONTRAST
    assert contrast == 0


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("size", [16, 30, 96])
def test_small_object_and_dark_scene_keep_contrast(run, size, fit):
    with_object = create_covered_frame("timestamp")
    with_object[160:320, 240:400] = 120
    with Image.open(SAMPLES / "cat.jpg") as image:
        dark = np.asarray(image) // 6
    for frame in with_object, dark:
        assert (
            run(frame, "rgb", replace(UNNORMALIZED, size=size, fit=fit))[1] > _native.MIN_CONTRAST
        )


@pytest.mark.parametrize("pixels", ["bgr", "nv12"])
def test_result_is_independent_of_thread_count(pixels):
    frame = create_noise(2160, 3840, pixels)
    serial, parallel = (run_on_cpu(frame, pixels, CROPPED, threads=n) for n in (1, 5))
    assert np.array_equal(serial[0], parallel[0])
    assert serial[1] == parallel[1]


@pytest.mark.parametrize("pixels", CHANNEL_COUNTS)
@pytest.mark.parametrize("width", [2, 22, 86])
def test_kernel_reads_stay_inside_frame(variant, pixels, width):
    source, page = create_noise(6, width, pixels), mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for guard in 0, 2:
        address = ctypes.c_void_p(memory.ctypes.data + guard * page)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    expected, _ = run_on_cpu(source, pixels, UNNORMALIZED)
    for start in page, 2 * page - source.size:
        frame = memory[start : start + source.size].reshape(source.shape)
        frame[:] = source
        assert np.array_equal(run_on_cpu(frame, pixels, UNNORMALIZED)[0], expected)


@pytest.mark.parametrize("box", [(0, 0, 0, 5), (-1, 0, 5, 5), (0, 0, 11, 5), (5, 5, 2, 2**31 - 1)])
def test_box_outside_frame_is_rejected(run, box):
    with pytest.raises(lcsdk.Error, match="inside its frame"):
        run(create_noise(10, 10), "bgr", UNNORMALIZED, box)
