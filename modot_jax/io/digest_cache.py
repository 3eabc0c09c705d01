"""SHA-256 digests of input files, cached in the user's cache directory.

An entry is valid while its file has the same path, size, mtime, ctime and inode. The entries are
sharded by parent directory, so a command reads only the shards of its input directories.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import platformdirs

from modot_jax.errors import InputError
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import stage_file
from modot_jax.parallel import map_in_threads

_SHARD_COUNT = 256
_MAX_UNUSED_ENTRIES = 50_000  # Per shard, besides those of the current call.
_FILES_PER_TASK = 32
_BLOCK_BYTES = 1 << 20
_MIN_FILES_FOR_PROGRESS = 1000
# A second write within one timestamp tick (2 s on FAT) would leave the signature unchanged.
_MIN_FILE_AGE_NS = 2_000_000_000


def get_file_digests(paths: Iterable[str]) -> dict[str, str]:
    """Returns the hex digest of each path. Raises `InputError` if a file cannot be read."""
    working_directory = str(Path.cwd())
    keys = {path: os.path.join(working_directory, path) for path in paths}  # noqa: PTH118 (faster)
    keys_by_shard = collections.defaultdict(list)
    for key in dict.fromkeys(keys.values()):
        directory = os.fsencode(key.rpartition(os.sep)[0])
        keys_by_shard[zlib.crc32(directory) % _SHARD_COUNT].append(key)
    shards = {index: _read_shard(index) for index in keys_by_shard}

    try:
        signatures = {key: _get_signature(key) for key in keys.values()}
        digests = {}
        for index, shard_keys in keys_by_shard.items():
            for key in shard_keys:
                signature, _, digest = shards[index].get(key, "").partition("=")
                if signature == signatures[key]:
                    digests[key] = digest
        new_digests = _hash_files([key for key in signatures if key not in digests])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    digests |= new_digests

    for index, shard_keys in keys_by_shard.items():
        if any(key in new_digests and signatures[key] for key in shard_keys):
            entries = {k: f"{signatures[k]}={digests[k]}" for k in shard_keys if signatures[k]}
            _write_shard(index, shards[index], entries)
    return {path: digests[key] for path, key in keys.items()}


def _get_signature(path: str) -> str | None:
    """Returns None if the file changed too recently for its digest to be cached."""
    status = os.stat(path)  # noqa: PTH116 (faster)
    if abs(time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)) < _MIN_FILE_AGE_NS:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _hash_files(paths: Sequence[str]) -> dict[str, str]:
    batches = itertools.batched(paths, _FILES_PER_TASK)
    digests = itertools.chain.from_iterable(map_in_threads(_hash_batch, batches, max_threads=16))
    is_quiet = len(paths) < _MIN_FILES_FOR_PROGRESS
    progress = ProgressBar(digests, "hash", len(paths), unit="file", disable=is_quiet)
    return dict(zip(paths, progress, strict=True))


def _hash_batch(paths: Sequence[str]) -> list[str]:
    digests = []
    for path in paths:
        digest = hashlib.sha256()
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (faster)
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
        digests.append(digest.hexdigest())
    return digests


def _get_shard_path(index: int) -> Path:
    return platformdirs.user_cache_path("modot-jax") / "digests" / f"{index:02x}"


def _read_shard(index: int) -> dict[str, str]:
    """Returns "signature=digest" by absolute path, or {} if the shard is absent or corrupt."""
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = _get_shard_path(index).read_bytes().partition(b"\n")
        if int(checksum) == zlib.crc32(text):
            return json.loads(text)
    return {}


def _write_shard(index: int, stored: dict[str, str], entries: dict[str, str]) -> None:
    """Evicts the oldest entries. Write errors are ignored, since they only cause cache misses."""
    unused = [item for item in stored.items() if item[0] not in entries]
    text = json.dumps(dict(unused[-_MAX_UNUSED_ENTRIES:]) | entries).encode()
    with contextlib.suppress(OSError), stage_file(_get_shard_path(index)) as temporary_path:
        temporary_path.write_bytes(b"%d\n%b" % (zlib.crc32(text), text))
