"""Reads text files that list one sample name per line."""

import collections
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.decoding import wrap_read_errors


def read_list(path: Path) -> list[str]:
    """Returns the non-empty lines, stripped. Raises `InputError` if there are none."""
    from bs4.dammit import UnicodeDammit

    with wrap_read_errors(path):  # A byte order mark takes precedence over `user_encodings`.
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    entries = [line.strip() for line in (text or "").splitlines() if line.strip()]
    if not entries:
        raise InputError(f"The list {path} is empty. Write one sample name per line.")
    return entries


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC, with forward slashes and no leading "./", for comparison."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def check_unique_names(names: Iterable[str], source: object) -> None:
    """Raises `InputError`, which names `source`, if a name occurs twice."""
    if duplicates := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(
            f"{source} has these samples more than once: {format_truncated_list(duplicates)}. "
            "Remove the duplicates."
        )
