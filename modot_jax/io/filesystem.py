"""Finds files by listing each directory once, which is much faster than one `stat` per file."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.arrays import ARRAY_SUFFIXES
from modot_jax.io.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

# Suffixes of image and array files, as opposed to notes, scripts and calibration files.
DATA_SUFFIXES = (
    ARRAY_SUFFIXES
    | IMAGE_SUFFIXES
    | UNSUPPORTED_IMAGE_SUFFIXES
    | {".dpt", ".h5", ".hdf5", ".mat", ".pbm", ".pnm", ".pt", ".raw"}
)


def walk_files(directory: Path, excluded: Collection[Path] = ()) -> Iterator[str]:
    """Yields the relative POSIX path of each file that is not hidden. Follows symbolic links.

    `excluded` holds resolved subdirectories to skip. An unreadable directory raises `OSError`.
    """

    def walk_directory(current: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        with os.scandir(current) as iterator:
            entries = [entry for entry in iterator if not entry.name.startswith((".", "__MACOSX"))]
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
                continue
            child = Path(entry.path).resolve()
            is_cycle = any(ancestor.is_relative_to(child) for ancestor in ancestors)
            if not is_cycle and child not in excluded:
                yield from walk_directory(child, f"{prefix}{entry.name}/", (*ancestors, child))

    if directory.is_dir():
        yield from walk_directory(directory, "", (directory.resolve(),))


def split_suffix(path: str) -> tuple[str, str]:
    """Returns the path without its suffix, and the suffix in lower case."""
    stem, dot, suffix = path.rpartition(".")
    return (stem, dot + suffix.lower()) if dot and "/" not in suffix else (path, "")


def find_files_by_stem(
    directory: Path, suffixes: Collection[str], allow_other_formats: bool = False
) -> dict[str, str]:
    """Returns the files under `directory`, by their relative path without the suffix.

    Unless `allow_other_formats`, rejects a data file of another format, except if a supported file
    has the same stem, as for a raw image or a preview.
    """
    paths_by_stem: dict[str, str] = {}
    other_formats, prefix = [], f"{directory}/"
    for relative_path in walk_files(directory):
        stem, suffix = split_suffix(relative_path)
        if suffix in suffixes:
            path = prefix + relative_path
            if (duplicate := paths_by_stem.setdefault(stem, path)) is not path:
                raise InputError(f"{duplicate} and {path} share a stem. Remove or rename one.")
        elif suffix in DATA_SUFFIXES and not allow_other_formats:
            other_formats.append((stem, relative_path))
    if unsupported := sorted(
        prefix + path for stem, path in other_formats if stem not in paths_by_stem
    ):
        raise InputError(
            f"Unsupported file format: {format_truncated_list(unsupported)}. "
            f"Convert them to one of {' '.join(sorted(suffixes))}, or move them."
        )
    return paths_by_stem


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sorts runs of digits numerically, so that frame2 precedes frame10."""
    digits = re.compile(r"\d+")
    return sorted(names, key=lambda name: (digits.sub(lambda n: n[0].zfill(20), name), name))


def list_sorted_stems(directory: Path, suffixes: Collection[str]) -> list[str]:
    """Returns the naturally sorted relative paths, without suffix, of files with `suffixes`."""
    return sort_naturally(find_files_by_stem(directory, suffixes, allow_other_formats=True))


def find_first_match(root: Path, *patterns: str) -> Path | None:
    """Returns the first non-hidden path under `root` that matches, trying `patterns` in order."""
    matches = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return next((path for path in matches if not path.name.startswith(".")), None)


class DirectoryCache:
    """Tests for the existence of files, with one cached listing per directory."""

    def __init__(self) -> None:
        self._names_by_directory: dict[str, frozenset[str]] = {}

    def find_file(self, path: str, other_suffixes: Collection[str] = ()) -> str | None:
        """Returns `path`, else a variant with an upper-case or other suffix, or None."""
        directory, _, name = path.rpartition("/")
        if (names := self._names_by_directory.get(directory)) is None:
            try:
                names = frozenset(os.listdir(directory))  # noqa: PTH208 (`Path` is slower)
            except (FileNotFoundError, NotADirectoryError):
                names = frozenset()
            self._names_by_directory[directory] = names
        if name in names:
            return path
        stem, dot, original_suffix = name.rpartition(".")
        for suffix in (dot + original_suffix, *sorted(other_suffixes)) if names else ():
            for candidate in (stem + suffix, stem + suffix.upper()):
                if candidate in names:
                    return f"{directory}/{candidate}"
        return None
