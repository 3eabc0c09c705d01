import hashlib
import os
import time

import pytest

from modot_jax.errors import InputError
from modot_jax.io import digest_cache
from modot_jax.io.digest_cache import get_file_digests


@pytest.fixture
def hashed_paths(monkeypatch, tmp_path):
    """Records the files that are read, with an empty cache that has no minimum file age."""
    paths, hash_batch = [], digest_cache._hash_batch
    monkeypatch.setattr(digest_cache, "_hash_batch", lambda x: paths.extend(x) or hash_batch(x))
    monkeypatch.setattr(digest_cache, "_get_shard_path", lambda _: tmp_path / "cache/shard")
    monkeypatch.setattr(digest_cache, "_MIN_FILE_AGE_NS", 0)
    return paths


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    return tmp_path / "a"


def assert_digest_is_current(path):
    expected = hashlib.sha256(path.read_bytes()).hexdigest()
    assert get_file_digests([str(path)]) == {str(path): expected}


def test_unchanged_file_is_read_once(path, hashed_paths):
    assert_digest_is_current(path)
    assert_digest_is_current(path)
    assert hashed_paths == [str(path)]


def test_edit_that_preserves_size_and_mtime_is_detected(path, hashed_paths):
    assert_digest_is_current(path)
    status = path.stat()
    time.sleep(0.05)
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_digest_is_current(path)


def test_recently_changed_file_is_not_cached(path, hashed_paths, monkeypatch):
    monkeypatch.setattr(digest_cache, "_MIN_FILE_AGE_NS", 10**12)
    assert_digest_is_current(path)
    assert_digest_is_current(path)
    assert len(hashed_paths) == 2


def test_corrupt_cache_is_ignored(path, hashed_paths, tmp_path):
    digest = get_file_digests([str(path)])[str(path)]
    shard = tmp_path / "cache/shard"
    shard.write_text(shard.read_text().replace(digest, digest[::-1]))
    assert_digest_is_current(path)


def test_unwritable_cache_is_ignored(path, hashed_paths, tmp_path):
    (tmp_path / "cache").touch()
    assert_digest_is_current(path)


def test_missing_file_error_includes_path(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        get_file_digests([str(tmp_path / "absent")])
