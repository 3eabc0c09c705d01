"""The "folder" layout: directories of images and labels, matched by file stem."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from modot_jax.config.schema import DataConfig, DatasetMetadata
from modot_jax.data import sample_files
from modot_jax.data.dataset import SPLITS, Dataset, Sample, SampleRef
from modot_jax.data.datasets.folder_splits import (
    LABEL_DIRECTORIES,
    list_split_directories,
    select_split_samples,
)
from modot_jax.data.relabel import describe_stale_labels
from modot_jax.data.sample_files import convert_disparity_to_depth, read_disparity
from modot_jax.errors import InputError
from modot_jax.io import masks, serialization
from modot_jax.io.arrays import ARRAY_SUFFIXES
from modot_jax.io.depth import read_depth, requires_scale, stores_integers
from modot_jax.io.filesystem import find_files_by_stem

METADATA_FILE = "dataset.json"
_LABEL_READERS = {
    "boundary": masks.read_boundary,
    "known": masks.read_mask,
    "unknown": masks.read_mask,
    "normals": masks.read_normals,
    "instances": masks.read_ids,
    "semantics": masks.read_ids,
}


def open_split(config: DataConfig, split: str) -> Dataset:
    """Opens a split. Missing files, stale labels and depth scale errors go to `Dataset.errors`."""
    root = Path(config.root).expanduser()
    split, refs, errors = select_split_samples(root, split, config)
    errors = errors or describe_stale_labels(refs)
    metadata = read_metadata(config)
    scale = metadata.depth_scale or "metric"
    depth_files = [ref.files["depth"] for ref in refs]
    unscaled_paths = (path for path in depth_files if lacks_scale(metadata, path))
    if metadata.is_metric and (unscaled_path := next(unscaled_paths, None)):
        errors.append(
            f"The scale of {unscaled_path} is not specified. For millimetres, pass "
            '--config.data.png_units_per_metre=1000, or write {"png_units_per_metre": 1000} to '
            f'{root / METADATA_FILE}. For relative depth, set depth_scale to "up_to_scale".'
        )
        scale = "up_to_scale"
    if metadata.png_units_per_metre and not has_integer_depth_files(depth_files):
        other_paths = (
            path
            for directory in list_split_directories(root)
            for path in find_files_by_stem(directory / "depth", ARRAY_SUFFIXES).values()
        )
        if not has_integer_depth_files(other_paths):
            errors.append(describe_unused_scale(metadata, root))
    return Dataset(
        split,
        refs,
        functools.partial(read_sample, metadata, scale == "metric"),
        scale,
        metadata.depth_kind or "planar",
        has_boundaries="boundary" in refs[0].files,
        errors=errors,
    )


def read_metadata(config: DataConfig) -> DatasetMetadata:
    """Returns the contents of dataset.json, overridden by the fields that `config` sets.

    Raises `InputError` if a dataset.json is invalid or misplaced, or conflicts with another.
    """
    root = Path(os.path.abspath(Path(config.root).expanduser()))  # noqa: PTH100 (keeps symlinks)
    first_directory, *other_directories = directories = list_split_directories(root)
    stored, *other_stored = map(_read_directory_metadata, directories)
    for directory, other in zip(other_directories, other_stored, strict=True):
        if other != stored:
            raise InputError(
                f"{first_directory} and {directory} differ in their {METADATA_FILE}, but all "
                f"splits must have the same metadata. Keep one, as {root / METADATA_FILE}."
            )
    if config.fov_degrees or config.intrinsics:
        stored = dataclasses.replace(stored, fov_degrees=None, intrinsics=None)
    if config.png_units_per_metre:
        stored = dataclasses.replace(stored, depth_scale=None)
    if not config.is_metric:
        stored = dataclasses.replace(stored, png_units_per_metre=None)
    overrides = {name: getattr(config, name) for name in vars(stored)}
    return dataclasses.replace(
        stored, **{name: value for name, value in overrides.items() if value is not None}
    )


def lacks_scale(metadata: DatasetMetadata, depth_file: str) -> bool:
    """Returns whether `depth_file` needs `png_units_per_metre`, and `metadata` has none."""
    return metadata.png_units_per_metre is None and requires_scale(depth_file)


def has_integer_depth_files(depth_files: Iterable[str]) -> bool:
    """Returns whether any file stores integers. Opens only the first file of each suffix."""
    first_by_suffix: dict[str, str] = {}
    for path in depth_files:
        first_by_suffix.setdefault(path.rpartition(".")[2], path)
    return any(stores_integers(Path(path)) for path in first_by_suffix.values())


def describe_unused_scale(metadata: DatasetMetadata, root: Path) -> str:
    """Returns the error message for `png_units_per_metre` with floating-point depth files."""
    return (
        f"png_units_per_metre={metadata.png_units_per_metre:g} applies to integer files, but the "
        f"depth in {root} is floating-point, which is read as metres. Remove the setting, and "
        "convert the files if they have another unit."
    )


def read_labels(metadata: DatasetMetadata, ref: SampleRef, image: None = None) -> dict[str, Any]:
    """Returns the label fields of `Sample`, for a sample that has no image file."""
    is_metric = metadata.is_metric and not lacks_scale(metadata, ref.files["depth"])
    fields = vars(read_sample(metadata, is_metric, ref, size_role="depth"))
    return {name: value for name, value in fields.items() if name not in ("name", "image")}


def read_sample(
    metadata: DatasetMetadata,
    is_metric: bool,
    ref: SampleRef,
    scale: float | None = None,
    size_role: Literal["image", "depth"] = "image",
) -> Sample:
    """Reads one sample. Pixels outside its masks/ file have no depth and no boundary label.

    `scale` is in units per meter, and applies to any type of depth file. Raises `ShapeError` if a
    label's size differs from that of the `size_role` file.
    """
    is_disparity = metadata.depth_scale == "affine_disparity"
    read_scaled_depth = functools.partial(
        read_depth,
        integer_scale=metadata.png_units_per_metre,
        scale=scale,
        is_metric=is_metric,
        kind=metadata.depth_kind or "planar",
    )
    image, labels, orientation, exif_camera = sample_files.read_aligned_arrays(
        ref.files, depth=read_disparity if is_disparity else read_scaled_depth, **_LABEL_READERS
    )
    reference = image if size_role == "image" else np.broadcast_to(0, (*labels["depth"].shape, 3))
    sample_files.check_sizes({**ref.files, "image": ref.files[size_role]}, reference, **labels)
    depth = labels.pop("depth")
    if is_disparity:
        depth = convert_disparity_to_depth(depth, labels.get("known"))
    elif "known" in labels:
        depth = depth * labels["known"]
    if "unknown" in labels:
        labels["known"] = ~labels.pop("unknown") & labels.get("known", True)
    camera = sample_files.get_oriented_camera(metadata.get_camera, depth.shape, orientation)
    valid_mask = labels.pop("known", None)
    return Sample(
        ref.name,
        image,
        depth,
        boundary_valid_mask=valid_mask,
        camera=camera,
        exif_camera=None if camera else exif_camera,
        **labels,
    )


def _read_directory_metadata(directory: Path) -> DatasetMetadata:
    """Merges the dataset.json of `directory` with its parent's, if it is a split directory."""
    for name in ("images", *LABEL_DIRECTORIES.values()):
        if (misplaced := directory / name / METADATA_FILE).exists():
            raise InputError(f"{misplaced} is not read there. Move it to {directory}.")
    parents = [directory.parent] if directory.name in SPLITS else []
    paths = [path for parent in (*parents, directory) if (path := _find_metadata_file(parent))]
    values: dict[str, Any] = {}
    metadata = DatasetMetadata()
    for path in paths:
        file_values = serialization.read_json(path)
        if keys := [
            key for key in file_values if key in values and values[key] != file_values[key]
        ]:
            raise InputError(
                f"{paths[0]} and {path} disagree on {', '.join(keys)}. Keep one value."
            )
        values |= file_values
        metadata = serialization.parse_record(DatasetMetadata, values, str(path))
    return metadata


def _find_metadata_file(directory: Path) -> Path | None:
    paths = sorted(directory.glob(METADATA_FILE, case_sensitive=False))
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both describe the dataset. Remove one.")
    return paths[0] if paths else None
