"""Resolves the source of a model or an encoder: a local path, or `hf://owner/name`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from modot_jax.errors import InputError

HUB_PREFIX = "hf://"
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?")


def resolve_source(source: str | os.PathLike[str], *file_sets: Sequence[str]) -> Path:
    """Returns an existing local path. Only `hf://owner/name` accesses the Hugging Face hub.

    `hf://owner/name@revision` selects a branch, tag or commit.
    For a hub repository, it returns the directory of the first of `file_sets` that is available.
    """
    source = os.fspath(source)
    if source.startswith(HUB_PREFIX):
        if not _REPOSITORY_ID.fullmatch(source.removeprefix(HUB_PREFIX)):
            raise InputError(f"A hub repository must be {HUB_PREFIX}owner/name, not {source}.")
        return _download_first_available(source, file_sets)
    path = Path(source).expanduser()
    if not path.exists():
        hint = f" For the Hugging Face hub repository of that name, use {HUB_PREFIX}{source}."
        raise InputError(
            f"The path {path} does not exist.{hint if _REPOSITORY_ID.fullmatch(source) else ''}"
        )
    return path


def _download_first_available(source: str, file_sets: Sequence[Sequence[str]]) -> Path:
    from huggingface_hub.errors import EntryNotFoundError  # Slow to import.

    errors: list[Exception] = []
    for file_names in file_sets:
        try:
            return _download_files(source.removeprefix(HUB_PREFIX), file_names)
        except Exception as error:  # The HTTP and Xet clients' errors have no common base class.
            errors.append(error)
            if not isinstance(error, EntryNotFoundError):
                break
    raise InputError(
        f"Cannot download {source}: {type(errors[-1]).__name__}: {errors[-1]}\n"
        "Check the name and the connection and retry, or pass the path of a local copy."
    ) from errors[-1]


def _download_files(repository_id: str, file_names: Sequence[str]) -> Path:
    """Returns the snapshot directory. All files come from one commit."""
    from huggingface_hub import hf_hub_download

    repository_id, _, revision = repository_id.partition("@")
    directory = Path(
        hf_hub_download(repository_id, file_names[0], revision=revision or None)
    ).parent
    for name in file_names[1:]:
        hf_hub_download(repository_id, name, revision=directory.name)
    return directory
