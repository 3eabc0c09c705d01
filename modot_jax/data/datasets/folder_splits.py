"""Matches the files of the "folder" layout by stem, and assigns its samples to splits."""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import SPLITS, NoSuchSplitError, SampleRef
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.arrays import ARRAY_SUFFIXES
from modot_jax.io.filesystem import (
    DATA_SUFFIXES,
    find_files_by_stem,
    sort_naturally,
    split_suffix,
    walk_files,
)
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.lists import check_unique_names, normalize_name, read_list

LABEL_DIRECTORIES = {
    "depth": "depth",
    "boundary": "boundaries",
    "known": "masks",
    "unknown": "unknown",
    "normals": "normals",
    "instances": "instances",
    "semantics": "semantics",
}
# Common aliases of each directory name, matched case-insensitively.
_ALTERNATIVE_NAMES = {
    "boundaries": ("boundary",),
    "masks": ("mask", "valid", "valid_mask", "valid_masks"),
    "unknown": ("unknowns",),
    "normals": ("normal",),
    "instances": ("instance", "instance_masks"),
    "semantics": ("semantic",),
    "train": ("training",),
    "val": ("valid", "validation"),
    "test": ("testing", "eval"),
}
_HELD_OUT_FRACTION = 0.1


def list_split_directories(root: Path) -> list[Path]:
    """Returns the directories with images/ and depth/. Rejects any that would be ignored."""
    directories = [root / name for name in SPLITS if (root / name).is_dir()]
    for name in ("images", *LABEL_DIRECTORIES.values()) if directories else ():
        if _contains_data_files(root / name):
            raise InputError(
                f"{root / name}/ is not read, since {directories[0]}/ exists. Move its files into "
                "the split directories."
            )
    for directory in (root, *directories):
        check_directory_names(directory)
    return directories or [root]


def check_directory_names(directory: Path) -> None:
    """Rejects a subdirectory whose name is an alias or case variant of a layout directory."""
    for child in sorted(directory.glob("*/")):
        for name, alternatives in _ALTERNATIVE_NAMES.items():
            expected = directory / name
            if expected.is_dir():
                is_misnamed = child.name.lower() == name and not child.samefile(expected)
            else:
                is_misnamed = child.name.lower() in (name, *alternatives)
            is_split = is_misnamed and (child / "images").is_dir()
            if is_misnamed and is_split == (name in SPLITS) and _contains_data_files(child):
                raise InputError(f"{child}/ is not read. Rename it to {name}/, or move it away.")


def find_label_files(
    directory: Path, roles: Iterable[str], stems: Collection[str], missing_files: dict[str, str]
) -> dict[str, dict[str, str]]:
    """Returns the paths by role and stem. Adds a message to `missing_files` for each absent label.

    A label directory that is in use must cover all `stems`, except for unknown/.
    """
    paths_by_role = {}
    for role in roles:
        label_directory = directory / LABEL_DIRECTORIES[role]
        paths = find_files_by_stem(label_directory, ARRAY_SUFFIXES)
        if role == "unknown":
            _check_unknown_masks(
                directory, {stem: path for stem, path in paths.items() if stem not in stems}
            )
        elif paths or role == "depth":
            for stem in sorted(set(stems) - paths.keys()):
                paths[stem] = f"{label_directory}/{stem}.npy"
                missing_files[paths[stem]] = f"{label_directory}/{stem}.png or .npy is missing."
        if paths:
            paths_by_role[role] = paths
    return paths_by_role


def select_listed_samples(
    refs: Sequence[SampleRef], list_path: Path | None, split: str
) -> list[SampleRef]:
    """Returns the samples that a list names, with or without a suffix, in the list's order."""
    if list_path is None:
        return list(refs)
    by_name = {normalize_name(ref.name): ref for ref in refs}
    names = []
    for name in map(normalize_name, read_list(list_path)):
        stem, suffix = split_suffix(name)
        names.append(stem if name not in by_name and suffix in DATA_SUFFIXES else name)
    if absent_names := [name for name in names if name not in by_name]:
        raise InputError(
            f"{list_path} names {len(absent_names)} absent images: "
            f"{format_truncated_list(absent_names, 100)}. Add them, or remove them from the list."
        )
    if split != "train":  # A training list may repeat a name to oversample it.
        check_unique_names(names, list_path)
    return [by_name[name] for name in names]


def select_split_samples(
    root: Path, split: str, config: DataConfig
) -> tuple[str, list[SampleRef], list[str]]:
    """Returns the actual name of `split`, its samples, and an error for each missing file.

    Without test/, the test split is val/, or else the last 10% of the samples, and is named
    accordingly. Raises `NoSuchSplitError` if the split cannot be formed.
    """
    directories = list_split_directories(root)
    missing_files: dict[str, str] = {}
    if split == "all":
        refs = [
            ref._replace(name=f"{directory.name}/{ref.name}") if len(directories) > 1 else ref
            for directory in directories
            for ref in _find_samples(directory, missing_files)
        ]
    elif split != "train" and root / split in directories:
        refs = select_listed_samples(
            _find_samples(root / split, missing_files), config.get_split_list(split), split
        )
    elif split == "test" and root / "val" in directories:
        refs = select_listed_samples(
            _find_samples(root / "val", missing_files), config.get_split_list(split), split
        )
        split = "val"
    elif split == "val" and not config.val_list:
        raise NoSuchSplitError(f"There is no directory {root / split}, and no data.val_list.")
    else:
        pool_directory = root if directories == [root] else root / "train"
        if not pool_directory.is_dir() and pool_directory != root:
            raise NoSuchSplitError(f"The {split} split needs the directory {pool_directory}.")
        has_test = len(directories) > 1
        pool_splits = [] if root / "val" in directories else ["train", "val"]
        other_splits = [name for name in (pool_splits if has_test else SPLITS) if name != split]
        split, refs = _select_from_pool(
            _find_samples(pool_directory, missing_files), split, config, other_splits, has_test
        )
    paths = (path for ref in refs for path in ref.files.values()) if missing_files else ()
    return split, refs, [missing_files[path] for path in paths if path in missing_files]


def _select_from_pool(
    pool: list[SampleRef], split: str, config: DataConfig, other_splits: list[str], has_test: bool
) -> tuple[str, list[SampleRef]]:
    """Selects the samples of `split` from a `pool` that it shares with `other_splits`."""
    if list_path := config.get_split_list(split):
        return split, select_listed_samples(pool, list_path, split)
    lists = {
        other_split: path
        for other_split in other_splits
        if (path := config.get_split_list(other_split))
    }
    reserved_names = {
        ref.name
        for other_split, path in lists.items()
        for ref in select_listed_samples(pool, path, other_split)
    }
    selected = [ref for ref in pool if ref.name not in reserved_names]
    if not (has_test or config.train_list or config.test_list):
        # A contiguous block, since adjacent video frames are near-duplicates.
        count = len(selected)
        split_index = count - math.ceil(count * _HELD_OUT_FRACTION)
        selected = selected[:split_index] if split == "train" else selected[split_index:]
        split = split if split == "train" else f"held-out (the last {len(selected)} of {count})"
    if not selected:
        raise InputError(
            f"None of the {len(pool)} samples in {config.root} remains for the {split} split. "
            "Add samples, or shorten the other split lists."
        )
    return split, selected


def require_directory(directory: Path) -> None:
    """Raises `InputError`, which describes the layout, unless `directory` exists."""
    if not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}. data.root must contain images/ and depth/, either "
            "directly or under train/, val/ and test/. See docs/data.md."
        )


def _find_samples(directory: Path, missing_files: dict[str, str]) -> list[SampleRef]:
    """Also adds a message to `missing_files` for each absent label, keyed by its expected path."""
    for required in ("images", "depth"):
        require_directory(directory / required)
    images = find_files_by_stem(directory / "images", IMAGE_SUFFIXES)
    if not images:
        raise InputError(f"{directory / 'images'} contains no images. Check data.root.")
    roles = {"image": images} | find_label_files(
        directory, LABEL_DIRECTORIES, images, missing_files
    )
    return [
        SampleRef(stem, {role: paths[stem] for role, paths in roles.items() if stem in paths})
        for stem in sort_naturally(images)
    ]


def _check_unknown_masks(directory: Path, unmatched: dict[str, str]) -> None:
    """Rejects masks in unknown/ that match no sample, which would otherwise be ignored."""
    stems = {
        split_suffix(path)[0]
        for name in (("images", "depth", "boundaries") if unmatched else ())
        for path in walk_files(directory / name)
    }
    if orphans := sorted(path for stem, path in unmatched.items() if stem not in stems):
        raise InputError(
            f"These masks match no sample by name: {format_truncated_list(orphans)}. Rename or "
            "remove them."
        )


def _contains_data_files(directory: Path) -> bool:
    return any(split_suffix(path)[1] in DATA_SUFFIXES for path in walk_files(directory))
