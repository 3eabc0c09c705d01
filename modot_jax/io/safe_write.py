"""Atomic writes that replace only unmodified files that modot wrote.

Each output directory has a hidden manifest. Each of its lines is a JSON array of a file's SHA-256,
name and kind. Lines are only appended, so several processes can share a manifest, and an
interrupted write invalidates no earlier entry.

A `kind` separates outputs whose path the user chooses freely from all others: a file is replaced
only by one of the same kind, so `--json` cannot replace a `model.json` that modot wrote.
"""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import signal
import stat
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from modot_jax.errors import InputError, format_truncated_list

_log = logging.getLogger(__name__)
# The kind of the entry that records `register_unrecorded_files` as complete.
_ADOPTED_KIND = "adopted"
MANIFEST_FILE = ".modot-manifest"
_APPEND_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
_HOST_ID = zlib.crc32(os.fsencode(platform.node()))
_TEMPORARY_NAME = re.compile(r"\.partial-(?:(?P<host>\d+)-)?(?P<pid>\d{1,9})-\d+(?:\.\w+)?")
_MAX_TEMPORARY_AGE_SECONDS = 24 * 3600
_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextlib.contextmanager
def write_atomically(path: Path, kind: str = "") -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block succeeds.

    Raises `InputError` if `path` exists and was modified or not written by modot.
    """
    with stage_file(path) as temporary_path:
        yield temporary_path
        digest = hash_file(temporary_path)
        if conflict := _find_conflict(path, kind, digest):
            raise _make_conflict_error([conflict])
        # Recorded before the rename, so that a crash between the two leaves no unrecorded file.
        if not (path.exists() and is_recorded(path, digest, kind)):
            record_file(path, digest, kind)


def write_text(path: Path, text: str, kind: str = "") -> None:
    """Writes UTF-8 `text` with `write_atomically`, which may raise `InputError`."""
    with write_atomically(path, kind) as temporary_path:
        # A file name in `text` that is not valid Unicode is written with escapes.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, values: object, kind: str = "") -> None:
    """Writes `values` as indented JSON with `write_atomically`, which may raise `InputError`."""
    write_text(path, json.dumps(values, indent=2) + "\n", kind)


def check_replaceable(paths: Iterable[Path], kind: str = "") -> None:
    """Raises `InputError` if `write_atomically` would reject any of `paths`."""
    if conflicts := [conflict for path in paths if (conflict := _find_conflict(path, kind))]:
        raise _make_conflict_error(list(dict.fromkeys(conflicts)))


def remove_own_file(path: Path) -> None:
    """Deletes `path` only if `write_atomically` could replace it."""
    if not _find_conflict(path, ""):
        path.unlink(missing_ok=True)


def register_unrecorded_files(directory: Path, paths: Iterable[Path]) -> None:
    """Makes `paths` replaceable, once, in a `directory` that modot is known to have created.

    Version 0.1.0 wrote no manifest, and `cp DIRECTORY/*` copies none. A file without a manifest
    entry has no checksum, so it is first linked or copied to a backup directory.
    """
    if is_recorded(directory / MANIFEST_FILE, "", _ADOPTED_KIND):
        return
    regular_files = (path for path in paths if path.is_file() and not path.is_symlink())
    if unrecorded_paths := [path for path in regular_files if not is_own_file(path)]:
        backup_directory = directory / f"backup_{time.strftime('%Y%m%dT%H%M%S')}"
        backup_directory.mkdir()
        for path in unrecorded_paths:
            _link_or_copy(path, backup_directory / path.relative_to(directory))
            record_file(path, hash_file(path))
        _log.info("Backed up the outputs without a manifest entry to %s.", backup_directory)
    record_file(directory / MANIFEST_FILE, "", _ADOPTED_KIND)


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copy2(source, destination)


def _find_conflict(path: Path, kind: str, new_digest: str | None = None) -> str | None:
    """Returns `path` with the reason why it must not be replaced, or None."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        parent = next(parent for parent in path.parents if os.path.lexists(parent))
        return f"{parent} (not a directory)"
    if stat.S_ISLNK(status.st_mode):
        return f"{path} (a symbolic link)"
    if not stat.S_ISREG(status.st_mode):
        return f"{path} ({'a directory' if path.is_dir() else 'not a regular file'})"
    if not status.st_mode & stat.S_IWUSR:
        return f"{path} (read-only)"
    if not status.st_size:  # An empty file, such as one from `mktemp`, is replaceable.
        return None
    digest = hash_file(path)
    if digest == new_digest or is_recorded(path, digest, kind):
        return None
    return f"{path} (modified, or not written by this command)"


def _make_conflict_error(conflicts: list[str]) -> InputError:
    pronoun = "it" if len(conflicts) == 1 else "them"
    return InputError(
        f"Cannot replace {format_truncated_list(conflicts)}. Move or delete {pronoun}, "
        "or choose another output path."
    )


def hash_file(path: Path) -> str:
    """Returns the hex SHA-256 of the file's contents. Raises `OSError` if it is unreadable."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_recorded(path: Path, digest: str, kind: str = "") -> bool:
    """Returns whether modot wrote the contents with this `digest` to `path`, as this `kind`."""
    try:
        return _format_entry(path, digest, kind) in path.with_name(MANIFEST_FILE).read_bytes()
    except OSError:
        return False


def is_own_file(path: Path) -> bool:
    """Returns whether `path` is a regular file that modot wrote, and is unmodified."""
    return path.is_file() and not path.is_symlink() and is_recorded(path, hash_file(path))


def record_file(path: Path, digest: str, kind: str = "") -> None:
    """Appends the `digest` and `kind` of `path` to the manifest in its directory."""
    try:
        descriptor = os.open(path.with_name(MANIFEST_FILE), _APPEND_FLAGS, 0o666)
    except OSError as error:
        # In a shared directory such as /tmp, the manifest may belong to another user. The file is
        # then written without an entry, and is never replaced.
        if error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP):
            return
        raise
    with os.fdopen(descriptor, "wb") as manifest:
        manifest.write(_format_entry(path, digest, kind) + b"\n")


def is_empty_directory(directory: Path) -> bool:
    """Returns whether the directory is empty, ignoring the manifest that `rm DIRECTORY/*` skips."""
    return directory.is_dir() and all(path.name == MANIFEST_FILE for path in directory.iterdir())


def _format_entry(path: Path, digest: str, kind: str) -> bytes:
    return json.dumps([digest, path.name, kind]).encode()


@contextlib.contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    This does not protect an existing file. Outside a cache, use `write_atomically`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphaned_files(path.parent.absolute())
    writer_id = f"{_HOST_ID}-{os.getpid()}-{threading.get_ident()}"
    temporary_path = path.with_name(f".partial-{writer_id}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def list_temporary_files(directory: Path) -> list[Path]:
    """Returns the temporary files that `stage_file` created in `directory`, in any process."""
    return [path for path in directory.glob(".partial-*") if _TEMPORARY_NAME.fullmatch(path.name)]


@contextlib.contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary directory, which becomes `path` if the block succeeds.

    `path` must be absent or empty. The temporary name depends only on `path`, so the next call
    removes the partial output of a killed process.
    """
    path = path.resolve()
    _check_absent_or_empty(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    name_hash = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    temporary_directory = path.with_name(f".partial-{name_hash}")
    with _exit_on_termination(), _lock_output(path, temporary_directory.with_suffix(".lock")):
        shutil.rmtree(temporary_directory, ignore_errors=True)
        try:
            temporary_directory.mkdir()
            yield temporary_directory
            _check_absent_or_empty(path)
            if path.exists():  # A mount point or the working directory cannot be replaced.
                (path / MANIFEST_FILE).unlink(missing_ok=True)
                for child in list(temporary_directory.iterdir()):
                    shutil.move(child, path)
            else:
                temporary_directory.rename(path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def _check_absent_or_empty(path: Path) -> None:
    if path.exists() and not is_empty_directory(path):
        raise InputError(f"{path} exists and is not empty. Choose a new output directory.")


@contextlib.contextmanager
def _lock_output(path: Path, lock_path: Path) -> Iterator[None]:
    import filelock  # Slow to import, and most commands create no directory.

    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}.") from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            lock_path.unlink()


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Converts SIGTERM and SIGHUP to `SystemExit`, so that `finally` blocks run.

    Skips any signal that the host program handles or ignores.
    """

    def raise_system_exit(signal_number: int, _frame: object) -> None:
        raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for signal_number in _TERMINATION_SIGNALS:
            if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, raise_system_exit)
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


@functools.cache  # Lists each directory once per process.
def _remove_orphaned_files(directory: Path) -> None:
    for path in list_temporary_files(directory):
        with contextlib.suppress(OSError):
            is_expired = time.time() - path.stat().st_mtime > _MAX_TEMPORARY_AGE_SECONDS
            if is_expired or _has_writer_exited(path):
                path.unlink()


def _has_writer_exited(temporary_path: Path) -> bool:
    """Returns whether the writing process has exited. False for another host, and on Windows."""
    match = _TEMPORARY_NAME.fullmatch(temporary_path.name)
    if not match or match["host"] != str(_HOST_ID) or os.name != "posix":
        return False
    try:
        os.kill(int(match["pid"]), 0)  # Signal 0 only tests that the process exists.
    except ProcessLookupError:
        return True
    return False
