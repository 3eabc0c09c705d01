"""Opens a directory of ground-truth depth or boundary files as a `Dataset`."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Literal

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import SPLITS, Dataset, Sample, SampleRef
from modot_jax.data.datasets import folder
from modot_jax.data.datasets.folder_splits import (
    LABEL_DIRECTORIES,
    check_directory_names,
    find_label_files,
    select_listed_samples,
)
from modot_jax.data.relabel import describe_stale_labels
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.arrays import ARRAY_SUFFIXES, read_mat
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.filesystem import find_files_by_stem, sort_naturally
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.masks import read_boundary, read_mask

_log = logging.getLogger(__name__)

LabelRole = Literal["depth", "boundary"]
_MASK_ROLES = ("known", "unknown")


def open_ground_truth(
    directory: Path,
    role: LabelRole,
    config: DataConfig,
    allow_unscaled: bool,
    integer_scale: float | None = None,
    scale: float | None = None,
) -> Dataset:
    """Opens the label files under `directory`.

    If it is a folder dataset, the dataset's label directory, or a subdirectory of that, then the
    dataset's masks, images and dataset.json apply.

    Args:
        allow_unscaled: Reads integer depth without a scale as "up_to_scale".
        integer_scale: Units per metre of integer depth files.
        scale: Units per metre of depth files of any dtype.

    Raises:
        InputError: If labels or masks are missing, or the scale is missing or contradictory.
    """
    if (directory / LABEL_DIRECTORIES[role]).is_dir():
        directory = directory / LABEL_DIRECTORIES[role]
    suffixes = ARRAY_SUFFIXES | ({".mat"} if role == "boundary" else set())
    paths = find_files_by_stem(directory, suffixes)
    if not paths:
        raise InputError(
            f"--truth {directory} has no file with one of the suffixes "
            f"{' '.join(sorted(suffixes))}. Check the path."
        )
    refs = [SampleRef(name, {role: paths[name]}) for name in sort_naturally(paths)]
    refs = select_listed_samples(refs, config.get_split_list("test"), "test")
    root = absolute_directory = Path(os.path.abspath(directory))  # noqa: PTH100 (keeps symlinks)
    if label_directory := _find_label_directory(absolute_directory, role):
        root = label_directory.parent
        prefix = "".join(f"{x}/" for x in absolute_directory.relative_to(label_directory).parts)
        refs = _add_dataset_files(root, prefix, refs)
        if role == "boundary":
            _check_label_provenance(root, prefix, refs)
    has_integers = role == "depth" and folder.has_integer_depth_files(paths.values())
    config = _apply_scale_options(config, integer_scale if has_integers else None, scale)
    metadata = folder.read_metadata(dataclasses.replace(config, root=str(root)))
    for metadata_path in _list_metadata_files(root):
        _log.info("Applying %s.", metadata_path)

    depth_scale = metadata.depth_scale or "metric"
    if role == "depth" and metadata.is_metric and not scale:
        if metadata.png_units_per_metre and not has_integers:
            raise InputError(folder.describe_unused_scale(metadata, directory))
        if any(folder.lacks_scale(metadata, ref.files[role]) for ref in refs):
            if not allow_unscaled:
                raise InputError(
                    f"The integer depth files in {directory} have no scale. For millimetres, "
                    "pass --depth-scale 1000."
                )
            depth_scale = "up_to_scale"
    read_depth_sample = functools.partial(
        folder.read_sample, metadata, depth_scale == "metric", scale=scale, size_role="depth"
    )
    return Dataset(
        str(directory),
        refs,
        read_depth_sample if role == "depth" else _read_boundary_sample,
        depth_scale,
        metadata.depth_kind or "planar",
        has_boundaries=role == "boundary",
        has_depth=role == "depth",
    )


def _find_label_directory(directory: Path, role: LabelRole) -> Path | None:
    """Returns the depth/ or boundaries/ directory of the dataset that contains `directory`."""
    name = LABEL_DIRECTORIES[role]
    if directory.name.lower() == name:
        return directory
    ancestor = next((path for path in directory.parents if path.name.lower() == name), None)
    if ancestor is None or (directory / folder.METADATA_FILE).exists():
        return None
    # An unrelated ancestor may have the same name, so require a second directory or file of the
    # layout.
    root = ancestor.parent
    siblings = ("images", *(other for other in LABEL_DIRECTORIES.values() if other != name))
    is_dataset = _list_metadata_files(root) or any((root / other).is_dir() for other in siblings)
    return ancestor if is_dataset else None


def _list_metadata_files(root: Path) -> list[Path]:
    directories = [root.parent, root] if root.name in SPLITS else [root]
    return [
        path
        for directory in directories
        for path in directory.glob(folder.METADATA_FILE, case_sensitive=False)
    ]


def _apply_scale_options(
    config: DataConfig, integer_scale: float | None, scale: float | None
) -> DataConfig:
    if (scale or integer_scale) and not config.is_metric:
        flag = "--truth-scale" if scale else "--depth-scale"
        raise InputError(
            f"{flag}={scale or integer_scale:g} requires metric ground truth, but "
            f"data.depth_scale={config.depth_scale}. Omit {flag}, or set data.depth_scale=metric."
        )
    if scale:
        return dataclasses.replace(config, png_units_per_metre=None, depth_scale="metric")
    if not integer_scale:
        return config
    if integer_scale < 1:
        raise InputError(
            f"--depth-scale must be at least 1, not {integer_scale:g}. For millimetres, pass 1000."
        )
    return dataclasses.replace(config, png_units_per_metre=integer_scale)


def _add_dataset_files(root: Path, prefix: str, refs: list[SampleRef]) -> list[SampleRef]:
    """Adds the masks and the images, which provide the orientation and the report's examples.

    `prefix + ref.name` is the name of a sample in the dataset at `root`.
    """
    check_directory_names(root)
    errors: dict[str, str] = {}
    masks = find_label_files(root, _MASK_ROLES, {prefix + ref.name for ref in refs}, errors)
    if errors:
        raise InputError(format_truncated_list(list(errors.values())))
    for role in masks:
        _log.info("Applying the masks in %s.", root / LABEL_DIRECTORIES[role])
    images = find_files_by_stem(root / "images", IMAGE_SUFFIXES, allow_other_formats=True)
    for role, paths in {"image": images, **masks}.items():
        refs = [_add_file(ref, role, paths.get(prefix + ref.name)) for ref in refs]
    return refs


def _add_file(ref: SampleRef, role: str, path: str | None) -> SampleRef:
    return ref._replace(files={**ref.files, role: path}) if path else ref


def _check_label_provenance(root: Path, prefix: str, refs: list[SampleRef]) -> None:
    """Rejects generated boundary labels whose depth file has changed."""
    depth_paths = find_files_by_stem(root / "depth", ARRAY_SUFFIXES, allow_other_formats=True)
    refs_with_depth = [
        SampleRef(name, {**ref.files, "depth": depth_paths[name]})
        for ref in refs
        if (name := prefix + ref.name) in depth_paths
    ]
    if errors := describe_stale_labels(refs_with_depth):
        raise InputError(errors[0])


def _read_boundary_sample(ref: SampleRef) -> Sample:
    image, labels, *_ = sample_files.read_aligned_arrays(
        ref.files, boundary=_read_annotations, **dict.fromkeys(_MASK_ROLES, read_mask)
    )
    annotations = np.ascontiguousarray(np.moveaxis(labels.pop("boundary"), -1, 0))
    shape, valid_mask = annotations.shape[1:], None
    for role, mask in labels.items():
        if mask.shape != shape:
            raise InputError(
                f"{ref.files[role]} has shape {mask.shape}, but {ref.files['boundary']} has shape "
                f"{shape}. Resize the mask."
            )
        is_valid = mask if role == "known" else ~mask
        valid_mask = is_valid if valid_mask is None else is_valid & valid_mask
    depth, boundary = np.zeros(shape, np.float32), np.logical_or.reduce(annotations)
    return Sample(ref.name, image, depth, boundary, valid_mask, annotators=annotations)


def _read_annotations(path: Path) -> np.ndarray:
    """Returns (H, W, N) bool. N is 1, except for the MATLAB files of BSDS."""
    if path.suffix.lower() != ".mat":
        return read_boundary(path)[..., None]
    annotations = read_mat(path, "groundTruth")
    with wrap_read_errors(path):
        return np.dstack([entry["Boundaries"] > 0 for entry in np.atleast_1d(annotations)])
