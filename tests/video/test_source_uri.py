from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk.streaming import SourceError
from lcsdk.video.redaction import redact_message, redact_source
from lcsdk.video.source_uri import parse_source


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@127.0.0.1:554/live",
        "rtsp:/admin:{}@127.0.0.1/live",
        "rtsp://me@home:{}@127.0.0.1/live",
        "http://127.0.0.1/video.cgi?psw={0}&p={0}&sig={0}",
        "http://127.0.0.1/video.cgi?{0}&a={0}",
        "souphttpsrc location=http://127.0.0.1/live?p={} ! jpegdec",
        'souphttpsrc location="http://127.0.0.1/live?p={}" ! jpegdec',
        "rtsp://127.0.0.1/user=admin_password={}",
        "rtspsrc location=rtsp://admin:{}@127.0.0.1/live ! decodebin",
        "rtspsrc location=rtsp://127.0.0.1/live user-pw={} ! decodebin",
    ],
)
def test_password_is_masked_in_every_position(template):
    assert redact_source(template.format("hunter2")) == template.format("***")


def test_url_without_secrets_is_unchanged():
    assert redact_source("rtsp://127.0.0.1:554/cam/1") == "rtsp://127.0.0.1:554/cam/1"


@given(
    st.sampled_from(["http://127.0.0.1", "http://127.0.0.1:80/a", "rtsp://u:p@[::1]:554/a"]),
    st.lists(st.text("XYZ@/:#?=;+%! '\"", min_size=1), min_size=1, max_size=3),
    st.booleans(),
)
def test_every_query_value_is_masked(base_url, values, encoded):
    query = "&".join(f"k={quote(value, safe='') if encoded else value}" for value in values)
    url = f"{base_url}?{query}"
    assert not set("XYZ") & set(redact_source(url))
    message = f"cannot open '{url}': {' and '.join(values)} were rejected"
    assert not set("XYZ") & set(redact_message(message, url))


def test_query_of_redirect_target_is_masked():
    message = "Opening http://127.0.0.1/b?sig=hunter2 failed"
    expected = "Opening http://127.0.0.1/b?sig=*** failed"
    assert redact_message(message, "http://127.0.0.1/a?channel=1") == expected


@pytest.mark.parametrize(
    "source", ["127.0.0.1/my camera?p=a hunter2", "file:///absent.mp4?p=a%26hunter2%3Db"]
)
def test_query_of_missing_file_is_masked(source):
    with pytest.raises(SourceError, match=r"\?p=\*\*\*: No such file"):
        parse_source(source)


@given(st.text("XYZ@/:#?&%! $\\(", min_size=1), st.booleans())
def test_every_password_substring_is_masked(password, encoded):
    url = f"rtsp://admin:{quote(password, safe='') if encoded else password}@127.0.0.1/live"
    assert redact_source(url) == "rtsp://admin:***@127.0.0.1/live"
    message = f"cannot reach {url} as {password} nor tcp://admin:{password.split('/')[0]} at all"
    assert not set("XYZ") & set(redact_message(message, url))


def test_short_password_is_not_masked_inside_words():
    assert (
        redact_message("Connection refused: e", "rtsp://a:e@127.0.0.1") == "Connection refused: ***"
    )


def test_parse_source_detects_kind(video_path):
    assert (
        parse_source(f"file://{video_path}")
        == parse_source(video_path)
        == (str(video_path), "file", str(video_path))
    )
    assert parse_source(" RTSP://127.0.0.1/a\n").target == "rtsp://127.0.0.1/a"
    assert parse_source("csi://1").target.startswith("nvarguscamerasrc sensor-id=1 ! ")
    assert "appsink" in parse_source("videotestsrc ! videoflip").target
    for pipeline in "v4l2src device=/dev/video0 ! appsink", "videotestsrc!appsink":
        assert parse_source(pipeline) == (pipeline, "pipeline", pipeline)
