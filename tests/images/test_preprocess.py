import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk
from lcsdk import Preprocess
from lcsdk.images.preprocess import RECIPES

positive = st.floats(1e-3, 300)


@st.composite
def recipes(draw):
    fit = draw(st.sampled_from(["crop", "stretch", "pad"]))
    return Preprocess(
        draw(st.none() | st.tuples(st.integers(1, 4096), st.integers(1, 4096))),
        fit,
        draw(st.floats(0.5, 1)) if fit == "crop" else 1,
        draw(st.sampled_from(["antialias", "linear", "nearest", "bicubic"])),
        draw(st.sampled_from(["rgb", "bgr", "gray"])),
        draw(st.just(1 / 255) | positive),
        draw(st.tuples(*[st.floats(-300, 300)] * 3)),
        draw(positive | st.tuples(positive, positive, positive)),
    )


@given(recipes())
def test_recipe_round_trips_through_text(recipe):
    assert Preprocess.parse(str(recipe)) == recipe


def test_named_recipes_print_as_their_names():
    assert [str(recipe) for recipe in RECIPES.values()] == list(RECIPES)


def test_parse_ignores_case_and_whitespace():
    parsed = Preprocess.parse(" ImageNet, order = BGR, size=48X192, fit=pad, scale=1/127.5,")
    assert (parsed.order, parsed.size, parsed.fit, parsed.scale) == (
        "bgr",
        (48, 192),
        "pad",
        1 / 127.5,
    )
    assert parsed.mean == RECIPES["imagenet"].mean


@given(st.text("unit,=:x/.0123456789 sizemanscl-", max_size=25))
def test_parse_returns_recipe_or_raises_lcsdk_error(text):
    try:
        recipe = Preprocess.parse(text)
    except lcsdk.Error as error:
        assert "recipe" in str(error) or "must" in str(error)
    else:
        assert Preprocess.parse(str(recipe)) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("unit,mean=0.4,0.5,0.6", "mean=0.485:0.456:0.406"),
        ("unit,std=0", "above 0"),
        ("unit,mean=1:2", "or three"),
        ("unit,mean=nan", "number"),
        ("unit,crop_fraction=0.9", "fit='crop'"),
        ("unit,size=0", "size"),
        ("unit,filter=lanczos", "antialias, linear, nearest, bicubic"),
    ],
)
def test_invalid_recipe_error_names_cause(text, message):
    with pytest.raises(lcsdk.Error, match=message):
        Preprocess.parse(text)
