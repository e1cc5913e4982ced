import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lcsdk.storage.artifact_cache import ArtifactCache


def serialize(writer, content):
    writer.add_member("content", content)
    return {}


def load(cache, key, build):
    path = cache.get_path(key, ".entry")
    return cache.load_or_build(path, build, serialize, lambda reader: reader.read_member("content"))


def test_hit_neither_builds_nor_imports_filelock_nor_writes(tmp_path, monkeypatch):
    cache = ArtifactCache(tmp_path)
    assert load(cache, "a", lambda: b"first") == b"first"
    path = cache.get_path("a", ".entry")
    os.utime(path, (0, 0))
    monkeypatch.setitem(sys.modules, "filelock", None)
    assert load(cache, "a", pytest.fail) == b"first"
    assert path.stat().st_mtime == 0


def test_corrupt_entry_is_rebuilt_with_warning(tmp_path, caplog):
    cache = ArtifactCache(tmp_path)
    load(cache, "a", lambda: b"first")
    assert not caplog.text
    path = cache.get_path("a", ".entry")
    path.write_bytes(path.read_bytes().replace(b"first", b"fxrst"))
    assert load(cache, "a", lambda: b"second") == b"second"
    assert "rebuilding" in caplog.text
    assert load(cache, "a", pytest.fail) == b"second"


def test_concurrent_misses_build_once(tmp_path):
    builds = []

    def build():
        builds.append(None)
        time.sleep(0.1)
        return b"content"

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: load(ArtifactCache(tmp_path), "a", build), range(3)))
    assert (results, len(builds)) == ([b"content"] * 3, 1)


def test_least_recently_used_entry_is_evicted(tmp_path):
    cache = ArtifactCache(tmp_path, max_bytes=25_000)
    for timestamp, key in enumerate("ab"):
        load(cache, key, lambda: bytes(10_000))
        os.utime(cache.get_path(key, ".entry"), (timestamp, timestamp))
    load(cache, "a", pytest.fail)
    load(cache, "c", lambda: bytes(10_000))
    assert [cache.get_path(key, ".entry").exists() for key in "abc"] == [True, False, True]
    load(cache, "d", lambda: bytes(30_000))
    assert list(tmp_path.glob("*.entry")) == [cache.get_path("d", ".entry")]


@pytest.mark.parametrize("name", ["file", "file/cache"])
def test_unwritable_directory_returns_artifact_with_warning(tmp_path, name, caplog):
    (tmp_path / "file").touch()
    assert load(ArtifactCache(tmp_path / name), "a", lambda: b"content") == b"content"
    assert "not cached" in caplog.text
