"""`modot data label`: computes boundary labels from depth, for the "folder" layout."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modot_jax.config.schema import DataConfig, DatasetMetadata, LabelSource
from modot_jax.data.dataset import EXTRA_ROLES, Sample, SampleRef
from modot_jax.data.datasets import folder
from modot_jax.data.datasets.folder_splits import (
    LABEL_DIRECTORIES,
    find_label_files,
    list_split_directories,
    require_directory,
)
from modot_jax.data.relabel import (
    Provenance,
    find_stale_labels,
    get_input_files,
    make_labels,
    record_provenance,
)
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.geometry import DEFAULT_FOV_DEGREES, DepthScale
from modot_jax.io.array_writer import encode_array, write_array
from modot_jax.io.arrays import ARRAY_FORMATS, ARRAY_SUFFIXES
from modot_jax.io.filesystem import find_files_by_stem, sort_naturally
from modot_jax.io.masks import read_mask
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import (
    check_replaceable,
    hash_file,
    is_own_file,
    stage_file,
    write_atomically,
)
from modot_jax.parallel import map_in_threads

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """The flags of `modot data label`."""

    source: LabelSource = "occlusions"
    write_orientation: bool = False
    missing_depth_is_background: bool = False
    overwrite: bool = False


class LabelResult(NamedTuple):
    """The result of `label_dataset`."""

    written_count: int
    skipped_count: int  # Samples whose existing label was kept.
    errors: list[str]  # One for each sample that failed.


class _LabelJob(NamedTuple):
    ref: SampleRef
    output_directory: Path  # The parent of boundaries/.
    existing_boundary_path: str | None  # In `output_directory`.
    existing_unknown_path: str | None  # In `output_directory`.
    dataset_unknown_path: str | None  # In the dataset, if `output_directory` is outside it.


def label_dataset(
    config: DataConfig, output_directory: Path | None, options: LabelOptions
) -> LabelResult:
    """Labels each sample whose label is absent or stale, or all with `options.overwrite`.

    The output has the dataset's subdirectories, under `output_directory` or else `config.root`.
    The error of a single sample is returned, and the other samples are still labeled.

    Raises:
        InputError: If the dataset has no depth files, or an optional input exists for only some
            samples.
    """
    root, metadata = Path(config.root).expanduser(), folder.read_metadata(config)
    jobs = [
        job
        for directory in list_split_directories(root)
        for job in _create_jobs(directory, (output_directory or root) / directory.relative_to(root))
    ]
    stale_labels = {} if options.overwrite else _find_stale_labels(jobs)
    if stale_labels:
        _log.info("Regenerating %d labels whose input files have changed.", len(stale_labels))
    pending_jobs = [
        job
        for job in jobs
        if options.overwrite
        or not job.existing_boundary_path
        or job.existing_boundary_path in stale_labels
    ]
    if pending_jobs:
        _log_camera_and_scale(metadata, pending_jobs)

    def run_job(job: _LabelJob) -> str | None:
        provenance = stale_labels.get(job.existing_boundary_path or "")
        job_options = _restore_options(job, provenance) if provenance else options
        return _label_sample(metadata, job_options, job)

    results = map_in_threads(run_job, pending_jobs)
    pending_count = len(pending_jobs)
    progress = ProgressBar(results, "label", pending_count, unit="sample", disable=not pending_jobs)
    errors = [error for error in progress if error]
    return LabelResult(pending_count - len(errors), len(jobs) - pending_count, errors)


def _log_camera_and_scale(metadata: DatasetMetadata, jobs: list[_LabelJob]) -> None:
    if metadata.intrinsics:
        _log.info("Camera: fx=%g, fy=%g, cx=%g, cy=%g.", *metadata.intrinsics[:4])
    elif metadata.fov_degrees:
        _log.info("Camera: horizontal field of view %g degrees.", metadata.fov_degrees)
    else:
        _log.info(
            "Neither fov_degrees nor intrinsics is set. Assuming a field of view of %g degrees.",
            DEFAULT_FOV_DEGREES,
        )
    if metadata.is_metric and any(_get_depth_scale(metadata, job.ref) != "metric" for job in jobs):
        _log.info("png_units_per_metre is not set. Assuming depth_scale=up_to_scale.")


def _create_jobs(input_directory: Path, output_directory: Path) -> Iterator[_LabelJob]:
    depth_directory = input_directory / "depth"
    require_directory(depth_directory)
    depth_paths = find_files_by_stem(depth_directory, ARRAY_SUFFIXES)
    if not depth_paths:
        raise InputError(f"{depth_directory} has no {ARRAY_FORMATS} file. Add the depth maps.")
    missing_errors: dict[str, str] = {}
    paths_by_role = {"depth": depth_paths} | find_label_files(
        input_directory, ("known", *EXTRA_ROLES), depth_paths, missing_errors
    )
    if missing_errors:
        raise InputError(format_truncated_list(list(missing_errors.values())))

    def find_masks(directory: Path, role: str) -> dict[str, str]:
        return find_files_by_stem(directory / LABEL_DIRECTORIES[role], ARRAY_SUFFIXES)

    boundary_paths = find_masks(output_directory, "boundary")
    unknown_paths = find_masks(output_directory, "unknown")
    is_in_place = input_directory.resolve() == output_directory.resolve()
    dataset_unknown_paths = {} if is_in_place else find_masks(input_directory, "unknown")
    for stem in sort_naturally(depth_paths):
        files = {role: paths[stem] for role, paths in paths_by_role.items() if stem in paths}
        yield _LabelJob(
            SampleRef(stem, files),
            output_directory,
            boundary_paths.get(stem),
            unknown_paths.get(stem),
            dataset_unknown_paths.get(stem),
        )


def _find_stale_labels(jobs: list[_LabelJob]) -> dict[str, Provenance]:
    return find_stale_labels(
        [
            SampleRef(job.ref.name, {**job.ref.files, "boundary": job.existing_boundary_path})
            for job in jobs
            if job.existing_boundary_path
        ]
    )


def _restore_options(job: _LabelJob, provenance: Provenance) -> LabelOptions:
    """Returns the options that a stale label was generated with, for its regeneration."""
    has_orientation = is_own_file(job.output_directory / "orientations" / f"{job.ref.name}.png")
    return LabelOptions(provenance.source, has_orientation, provenance.missing_depth_is_background)


def _get_depth_scale(metadata: DatasetMetadata, ref: SampleRef) -> DepthScale:
    if metadata.is_metric and folder.lacks_scale(metadata, ref.files["depth"]):
        return "up_to_scale"
    return metadata.depth_scale or "metric"


def _label_sample(metadata: DatasetMetadata, options: LabelOptions, job: _LabelJob) -> str | None:
    """Writes the label files of one sample. Returns the error message, or None on success."""
    ref, directory, file_name = job.ref, job.output_directory, f"{job.ref.name}.png"
    boundary_path = Path(
        job.existing_boundary_path or directory / LABEL_DIRECTORIES["boundary"] / file_name
    )
    unknown_path = Path(
        job.existing_unknown_path or directory / LABEL_DIRECTORIES["unknown"] / file_name
    )
    orientation_path = directory / "orientations" / file_name
    try:
        check_replaceable(
            [boundary_path, orientation_path] if options.write_orientation else [boundary_path]
        )
        sample = Sample(ref.name, np.empty(0), **folder.read_labels(metadata, ref, None))
        kind, scale = metadata.depth_kind or "planar", _get_depth_scale(metadata, ref)
        labels = make_labels(
            sample, options.source, kind, scale, options.missing_depth_is_background
        )
        _write_unknown_mask(unknown_path, ~labels.valid_mask, job.dataset_unknown_path)
        if options.write_orientation:
            # Maps angles in [-pi, pi] to pixel values in [0, 255].
            pixel_values = 127.5 * (labels.compute_orientation() / np.pi + 1)
            write_array(orientation_path, pixel_values.astype(np.uint8))
        # Written last, since its existence marks the sample as complete.
        _write_label(boundary_path, labels.boundary, ref, options)
    except InputError as error:
        return str(error)
    return None


def _write_label(path: Path, boundary: np.ndarray, ref: SampleRef, options: LabelOptions) -> None:
    """Writes a label. Its provenance is recorded before the rename, to be crash-safe."""
    input_files = get_input_files(ref, options.source)
    digests = {role: hash_file(Path(input_path)) for role, input_path in input_files.items()}
    with write_atomically(path) as temporary_path:
        encode_array(temporary_path, boundary)
        label_digest = hash_file(temporary_path)
        provenance = Provenance(
            label_digest, digests, options.source, options.missing_depth_is_background
        )
        record_provenance(path.parent, provenance)


def _write_unknown_mask(path: Path, mask: np.ndarray, dataset_mask_path: str | None) -> None:
    """Writes the union of `mask` and the user's mask at `dataset_mask_path`, if there is one.

    A user's file at `path` is never changed: it must already contain that union.
    """
    user_mask = None
    if dataset_mask_path and not is_own_file(Path(dataset_mask_path)):
        user_mask = _read_unknown_mask(Path(dataset_mask_path), mask.shape)
        mask = mask | user_mask
    if path.exists() and not is_own_file(path):
        if pixel_count := np.count_nonzero(mask & ~_read_unknown_mask(path, mask.shape)):
            raise InputError(
                f"{path} was modified or not written by modot, and lacks {pixel_count} pixels "
                "whose label is unknown. Pass --output NEW_DIR to write the union of both there."
            )
    elif user_mask is not None:
        # Not recorded in the manifest: it contains the user's pixels, which --overwrite must keep.
        check_replaceable([path])
        with stage_file(path) as temporary_path:
            encode_array(temporary_path, mask)
    elif mask.any() or path.exists():
        write_array(path, mask)


def _read_unknown_mask(path: Path, depth_shape: tuple[int, ...]) -> np.ndarray:
    if (mask := read_mask(path)).shape != depth_shape:
        raise InputError(
            f"{path} has shape {mask.shape}, but its depth map has {depth_shape}. Resize the mask."
        )
    return mask
