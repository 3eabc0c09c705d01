"""Resolves the split lists of published datasets to the files under their root directory."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import NoSuchSplitError, SampleRef
from modot_jax.errors import InputError
from modot_jax.io.arrays import ARRAY_SUFFIXES
from modot_jax.io.filesystem import DirectoryCache
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.lists import check_unique_names, read_list

AUTHORS_REPOSITORY = "https://github.com/xul-ops/MoDOT"
_ALTERNATIVE_SUFFIXES = {"image": IMAGE_SUFFIXES, "boundary": ARRAY_SUFFIXES}


def get_root_directory(config: DataConfig) -> Path:
    """Returns `data.root`, with `~` expanded."""
    return Path(config.root).expanduser()


def read_split_lines(
    config: DataConfig, split: str, **official_lists: Callable[[], list[str]] | None
) -> list[str]:
    """Returns the lines of `data.SPLIT_list` if it is set, or else of the official list.

    `official_lists` maps each split of the dataset to a function that returns its lines, or to None
    if the config must name the MoDOT authors' list. Raises `NoSuchSplitError` if `split` has no
    list, and `InputError` if its list is missing, empty or has duplicates.
    """
    path = config.get_split_list(split)
    if path is None and split not in official_lists:
        raise NoSuchSplitError(
            f"The {config.layout} layout has no {split} split, unless data.{split}_list names one."
        )
    if path is None and (read_official_list := official_lists[split]):
        if not (lines := read_official_list()):
            raise InputError(
                f"Found no {config.layout} {split} samples under data.root={config.root}."
            )
        return lines
    if path is None or not path.is_file():
        raise (InputError if path else NoSuchSplitError)(
            f"There is no {split} list{f' at {path}' if path else ''}. Copy the data_splits "
            f"directory of {AUTHORS_REPOSITORY} to data/splits/, or set data.{split}_list."
        )
    lines = read_list(path)
    if split != "train":  # A training list may repeat a line to oversample it.
        check_unique_names(lines, path)
    return lines


def resolve_sample_refs(
    root: Path,
    lines: Iterable[str],
    locate_sample: Callable[[str], SampleRef | None],
    optional_roles: Collection[str] = (),
) -> tuple[list[SampleRef], list[str]]:
    """Returns a `SampleRef` for each line, and an error message for each missing file.

    `locate_sample` returns paths relative to `root`, or None to skip a line, and raises
    `ValueError` for a malformed line. Files of `optional_roles` are omitted if they are missing.
    """
    directory_cache, prefix = DirectoryCache(), f"{root}/"
    refs, errors = [], []
    for line in lines:
        try:
            ref = locate_sample(line.replace("\\", "/"))
        except ValueError as error:
            raise InputError(f"The split list does not match data.layout: {error}.") from error
        if ref is None:
            continue
        files = {}
        for role, path in ref.files.items():
            if existing_path := directory_cache.find_file(
                prefix + path, _ALTERNATIVE_SUFFIXES.get(role, ())
            ):
                files[role] = existing_path
            elif role not in optional_roles:
                files[role] = prefix + path
                errors.append(f"{prefix}{path} is missing.")
        refs.append(SampleRef(ref.name, files, ref.row))
    if not refs:
        raise InputError(f"The split list names no usable sample under {root}. Add at least one.")
    return refs, errors
