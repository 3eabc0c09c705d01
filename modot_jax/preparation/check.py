"""`modot data check`: reads every sample of a dataset, and reports all errors in one pass."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modot_jax import visualization
from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import PLAUSIBLE_MEDIAN_METERS, Dataset, SampleRef
from modot_jax.data.datasets.folder_splits import list_split_directories
from modot_jax.data.registry import DATASETS
from modot_jax.data.splits import open_available_splits, open_split_unchecked, resolve_split_overlap
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.arrays import ARRAY_SUFFIXES, read_array, read_hdf5
from modot_jax.io.decoding import ShapeError
from modot_jax.io.filesystem import find_files_by_stem
from modot_jax.io.images import IMAGE_SUFFIXES, open_image
from modot_jax.io.intrinsics import CameraError, describe_camera
from modot_jax.io.progress import ProgressBar
from modot_jax.parallel import map_in_threads

_MIN_PIXEL_VALUE_RANGE = 4  # Between the 1st and the 99th percentile of an 8-bit channel.
_CONTACT_SHEET_SAMPLE_COUNT = 12
_MAX_LISTED_VALUES = 4  # Distinct image sizes, and distinct cameras, in the summary of a split.
_DECODERS_BY_SUFFIX = dict.fromkeys(IMAGE_SUFFIXES, open_image) | {
    ".npy": read_array,
    ".hdf5": read_hdf5,
}


class _SampleStatistics(NamedTuple):
    size_text: str
    camera_text: str
    valid_fraction: float
    min_depth: float  # The three depths are NaN if no pixel is valid.
    median_depth: float
    max_depth: float
    boundary_fraction: float  # NaN if the sample has no boundary label.
    unknown_fraction: float


@dataclasses.dataclass(frozen=True)
class ValidationReport:
    """The result of `check_dataset`."""

    errors: list[str]  # Each starts with its category, such as "missing:".
    summary_lines: list[str]
    contact_sheet: np.ndarray | None  # (H, W, 3) uint8; None if no sample is readable.

    def format_error_counts(self) -> str:
        """Returns the number of errors in each category, such as "2 missing, 1 blank"."""
        counts = Counter(error.partition(":")[0] for error in self.errors)
        return ", ".join(f"{count} {category}" for category, count in counts.items())


def check_dataset(config: DataConfig) -> ValidationReport:
    """Reads every sample of every split, and collects the errors instead of raising them.

    Raises:
        InputError: If the dataset cannot be opened.
    """
    datasets = _open_splits(config)
    errors, summary_lines, panel_rows = [], [], []
    for dataset in datasets:
        errors += [f"{'missing' if 'missing.' in x else 'unclear'}: {x}" for x in dataset.errors]
        statistics, readable_indices = [], []
        results = map_in_threads(functools.partial(_inspect_sample, dataset), range(len(dataset)))
        for index, (sample_errors, sample_statistics) in enumerate(
            ProgressBar(results, "check", len(dataset), unit="sample")
        ):
            errors += sample_errors
            if sample_statistics:
                statistics.append(sample_statistics)
                readable_indices.append(index)
        summary_lines += _format_split_summary(dataset, statistics)
        row_count = _CONTACT_SHEET_SAMPLE_COUNT // len(datasets)
        stride = max(len(readable_indices) // row_count, 1)
        for index in readable_indices[::stride][:row_count]:
            sample = dataset[index]
            panel_rows.append(
                visualization.make_label_panels(
                    sample.image, sample.depth, sample.boundary, sample.boundary_valid_mask
                )
            )
    errors += _list_overlap_errors(config)
    if DATASETS[config.layout].has_label_directories:
        errors += _list_unpaired_depth_errors(config)
    return ValidationReport(
        list(dict.fromkeys(errors)),
        summary_lines,
        visualization.make_image_grid(panel_rows) if panel_rows else None,
    )


def is_blank_image(image: np.ndarray) -> bool:
    """Returns True if an (H, W, 3) uint8 image is constant, apart from 2% of outlier pixels."""
    stride = max(min(image.shape[:2]) // 128, 1)
    low, high = np.percentile(image[::stride, ::stride].reshape(-1, 3), (1, 99), axis=0)
    return bool((high - low).max() < _MIN_PIXEL_VALUE_RANGE)


def _open_splits(config: DataConfig) -> list[Dataset]:
    if DATASETS[config.layout].has_all_split:
        return [open_split_unchecked(config, "all")]
    return list(open_available_splits(config, open_split_unchecked).values())


def _list_unpaired_depth_errors(config: DataConfig) -> list[str]:
    errors = []
    for directory in list_split_directories(Path(config.root).expanduser()):
        image_paths = find_files_by_stem(directory / "images", IMAGE_SUFFIXES)
        depth_paths = find_files_by_stem(directory / "depth", ARRAY_SUFFIXES)
        errors += [
            f"missing: {path} has no image. Add the image, or remove the depth file."
            for stem, path in depth_paths.items()
            if stem not in image_paths
        ]
    return errors


def _list_overlap_errors(config: DataConfig) -> list[str]:
    try:
        train, test = (open_split_unchecked(config, split) for split in ("train", "test"))
    except InputError as error:
        return [f"unclear: {error}"] if config.train_list or config.test_list else []
    try:
        is_disjoint = resolve_split_overlap(test, train, config.layout) is test
    except OSError:
        return []  # `_inspect_sample` has already reported the unreadable file.
    except InputError as error:
        return [f"shared: {error}"]
    if is_disjoint:
        return []
    return [f"shared: all {len(test)} test samples are in the train split. Use disjoint splits."]


def _inspect_sample(dataset: Dataset, index: int) -> tuple[list[str], _SampleStatistics | None]:
    """Returns the errors of one sample, and its statistics if it is readable."""
    ref = dataset.refs[index]
    try:
        sample = dataset[index]
    except CameraError as error:
        return [f"camera: {error}"], None
    except InputError as error:
        return _diagnose_read_error(ref, error), None
    valid_depth = sample.depth[sample.depth > 0]
    min_depth, median_depth, max_depth = (
        np.percentile(valid_depth, (0, 50, 100)) if valid_depth.size else [np.nan] * 3
    )
    valid_mask = sample.boundary_valid_mask
    statistics = _SampleStatistics(
        "{} x {}".format(*sample.depth.shape),
        describe_camera(sample.camera, sample.depth.shape) if sample.camera else "not specified",
        valid_depth.size / sample.depth.size,
        min_depth,
        median_depth,
        max_depth,
        np.nan if sample.boundary is None else sample.boundary.mean(),
        0 if valid_mask is None else 1 - valid_mask.mean(),
    )
    return list(_find_content_errors(dataset, ref, sample.image, statistics)), statistics


def _find_content_errors(
    dataset: Dataset, ref: SampleRef, image: np.ndarray, statistics: _SampleStatistics
) -> Iterator[str]:
    image_name, depth_name, boundary_name = (
        ref.files.get(role, ref.name) if ref.row is None else ref.name
        for role in ("image", "depth", "boundary")
    )
    if is_blank_image(image):
        yield f"blank: {image_name} is black or constant. Remove the sample."
    if dataset.has_depth and not statistics.valid_fraction:
        yield f"empty: {depth_name} has no valid depth. Remove the sample."
    median_depth = statistics.median_depth
    min_median, max_median = PLAUSIBLE_MEDIAN_METERS
    scale_error = f"scale: {depth_name} has a median depth of {median_depth:.4g} m."
    if dataset.is_metric and median_depth > max_median:
        yield f"{scale_error} Check whether millimetres or centimetres are read as metres."
    if dataset.is_metric and median_depth < min_median:
        yield f"{scale_error} Check whether metres are read as millimetres."
    if statistics.boundary_fraction > 0.5:
        yield (
            f"inverted: {statistics.boundary_fraction:.0%} of the pixels of {boundary_name} are "
            "boundary. Store boundaries as nonzero pixels on a zero background."
        )


def _diagnose_read_error(ref: SampleRef, error: InputError) -> list[str]:
    """Decodes each file of the sample separately, since a reader stops at its first error."""
    paths = [Path(path) for path in ref.files.values()] if ref.row is None else []
    existing_paths = [path for path in paths if path.exists()]
    errors = [message for path in existing_paths for message in _find_file_errors(path)]
    errors += [
        f"missing: {path} is a broken symbolic link. Restore its target."
        for path in set(paths) - set(existing_paths)
        if path.is_symlink()
    ]
    if errors or len(existing_paths) < len(paths):
        return errors
    return [f"{'mis-sized' if isinstance(error, ShapeError) else 'corrupt'}: {error}"]


def _find_file_errors(path: Path) -> Iterator[str]:
    if not path.stat().st_size:
        yield f"empty: {path} has 0 bytes. Download or copy the file again."
    elif decode_file := _DECODERS_BY_SUFFIX.get(path.suffix.lower()):
        try:
            decode_file(path)
        except InputError as error:
            yield f"corrupt: {error}"


def _format_split_summary(dataset: Dataset, statistics: list[_SampleStatistics]) -> list[str]:
    lines = [f"Split {dataset.split}: {len(statistics)} of {len(dataset)} samples are readable."]
    if not statistics:
        return lines
    sizes, cameras, *numeric_columns = zip(*statistics, strict=True)
    (
        valid_fractions,
        min_depths,
        median_depths,
        max_depths,
        boundary_fractions,
        unknown_fractions,
    ) = np.array(numeric_columns, float)
    size_texts = [f"{size} ({count})" for size, count in Counter(sizes).most_common()]
    lines.append(f"  sizes: {format_truncated_list(size_texts, _MAX_LISTED_VALUES)}")
    camera_lines = [f"  camera: {x} ({count})" for x, count in Counter(cameras).most_common()]
    lines += camera_lines[:_MAX_LISTED_VALUES]
    if len(camera_lines) > _MAX_LISTED_VALUES:
        lines.append(f"  and {len(camera_lines) - _MAX_LISTED_VALUES} other cameras")
    if valid_fractions.any():
        unit = "m" if dataset.is_metric else "(relative)"
        lines.append(
            f"  {dataset.depth_kind} depth: {np.nanmin(min_depths):.4g} to "
            f"{np.nanmax(max_depths):.4g} {unit}, median {np.nanmedian(median_depths):.4g}; "
            f"{valid_fractions.mean():.1%} of the pixels are valid"
        )
    if not np.isnan(boundary_fractions).all():
        lines.append(
            f"  boundaries: {np.nanmean(boundary_fractions):.2%} of the pixels, "
            f"{unknown_fractions.mean():.2%} unknown; "
            f"{np.count_nonzero(boundary_fractions == 0)} samples have no boundary pixel"
        )
    return lines
