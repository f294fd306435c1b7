from contextlib import closing

import pytest

from kbvqa_hf.utils.cache import SQLiteCache


def test_sqlite_cache_persists_values(tmp_path):
    path = tmp_path / "new" / "cache.sqlite"
    with closing(SQLiteCache(path, "items", "value")) as cache:
        cache.put_many({"text": 1, b"bytes": b"\0"})
    with closing(SQLiteCache(path, "items", "value")) as cache:
        assert cache.get_many(["text", b"bytes", "missing"]) == {"text": 1, b"bytes": b"\0"}


def test_sqlite_cache_bypasses_a_path_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="is not usable"):
        cache = SQLiteCache(tmp_path / "file" / "cache.sqlite", "items", "value")
    with closing(cache):
        cache.put_many({"key": 1})
        assert cache.get_many(["key"]) == {"key": 1}


def test_sqlite_cache_bypasses_a_corrupt_table(tmp_path):
    path = tmp_path / "cache.sqlite"
    with closing(SQLiteCache(path, "items", "value")) as cache:
        cache.put_many({"key": 1})
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))  # The first page holds only the schema.
    with closing(SQLiteCache(path, "items", "value")) as cache, pytest.warns(UserWarning, match="is not usable"):
        assert cache.get_many(["key"]) == {}
