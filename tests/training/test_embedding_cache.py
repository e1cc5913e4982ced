from lcsdk.training import embedding_cache
from lcsdk.training.embedding_cache import EmbeddingCache


def test_values_persist_and_the_oldest_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_cache, "_MAX_ROW_COUNT", 2)
    EmbeddingCache(tmp_path / "new" / "cache").write_values({b"a": b"1", b"b": b"2", b"c": b"3"})
    cache = EmbeddingCache(tmp_path / "new" / "cache")
    assert cache.read_values([b"a", b"x"]) == {b"a": b"1"}
    cache.evict_oldest()
    assert cache.read_values([b"a", b"b", b"c"]) == {b"b": b"2", b"c": b"3"}


def test_corrupt_file_is_replaced_on_the_next_run(tmp_path, caplog):
    (path := tmp_path / "cache").write_bytes(b"not a database" * 100)
    assert EmbeddingCache(path).read_values([b"a"]) == {}
    assert "not cached" in caplog.text
    EmbeddingCache(path).write_values({b"a": b"1"})
    assert EmbeddingCache(path).read_values([b"a"]) == {b"a": b"1"}


def test_unusable_directory_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = EmbeddingCache(tmp_path / "file" / "cache")
    cache.write_values({b"a": b"1"})
    assert cache.read_values([b"a"]) == {}
    assert len(caplog.records) == 1
