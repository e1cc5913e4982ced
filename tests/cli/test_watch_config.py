import json

import pytest

from lcsdk.cli.watch_config import parse_source_arguments
from tests.support import video_files


def test_named_sources_are_printed_by_name(invoke_watch, video_path):
    result = invoke_watch(f"gate={video_path}", f"belt 2={video_path}", "--events")
    rows = [row.split(maxsplit=2)[2] for row in result.stdout.splitlines()[1:]]
    descriptions = "a known red appeared", "an unknown appeared", "a known blue appeared"
    for name in "gate", "belt 2":
        assert [r for r in rows if r.startswith(name)] == [f"{name:8}{d}" for d in descriptions]


@pytest.mark.parametrize(
    "source",
    [
        "0",
        "rtsp://127.0.0.1/live?channel=1",
        "127.0.0.1/live?channel=1",
        "v4l2src device=/dev/video0 ! jpegdec",
        "videotestsrc!video/x-raw,width=64",
        "day=1.mp4",
    ],
)
def test_equals_sign_inside_source_is_not_a_name(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day=1.mp4").touch()
    parsed = parse_source_arguments([source, f"cabin={source}"])
    assert [(name, config.source) for name, config in parsed] == [(None, source), ("cabin", source)]


def test_config_sets_options_and_arguments_override_them(invoke_watch, video_path, tmp_path):
    text = f"""
        events = true
        json = true
        hold = 600
        roi = [0, 0, 100, 100]
        keep_unknown = {json.dumps(str(tmp_path / "unknown"))}
        [sources.gate]
        source = {json.dumps(str(video_path))}
        [sources.slow]
        source = {json.dumps(str(video_path))}
        hold = 60
        [sources.outside]
        source = {json.dumps(str(video_path))}
        roi = [400, 0, 500, 100]
    """
    (tmp_path / "site.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    result = invoke_watch("--config", tmp_path / "site.toml", "--hold", 0.5)
    events = video_files.parse_json_lines(result.stdout)
    assert [e["label"] for e in events if e["source"] == "gate"] == ["red", None, "blue"]
    assert [(e["source"], e["event"]) for e in events if e["source"] != "gate"] == [
        ("outside", "fault")
    ]
    assert (result.exit_code, len(list(tmp_path.glob("unknown/*-gate-*.jpg")))) == (1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no source"),
        ("holt = 1", "unknown key 'holt'"),
        ("[sources.a]\nurl = 'hunter2'", "unknown key 'sources.a.url'"),
        ("[sources.a]\nhold = 1", "sources.a has no `source`"),
        ("[sources.a]\nsource = 'a'\nhold = -1", "sources.a.hold must be"),
        ("[sources.a]\nsource = 'a'\nroi = [5, 5, 1, 1]", "sources.a.roi must be"),
        ("[sources.a]\nsource = 'a'\n[sources.a]", "'sources', 'a'"),
        ("[sources.gate]\nsource = 'a'", "duplicate source name 'gate'"),
        ("[[sources]]\nsource = 'a'", "sources must be a table"),
        ("events = 'no'", "events must be true or false"),
        ("mqtt = ['hunter2']", "mqtt must be a string"),
        ("mqtt = 'hunter2\n", "not valid TOML"),
        ("#" * (1 << 20) + "\n", "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_config_error_names_cause(invoke_watch, tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    result = invoke_watch("--config", tmp_path / "site.toml", *["gate=a.mp4"] * bool(text))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert "hunter2" not in result.stderr
