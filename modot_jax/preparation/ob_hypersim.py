"""`modot data build-ob-hypersim`: converts raw Hypersim to the "ob_hypersim" layout.

The boundary labels are computed by `modot_jax.labeling`. An interrupted build can be resumed.
"""

import contextlib
import csv
import dataclasses
import functools
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modot_jax import labeling
from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import SPLITS, Sample, SampleRef
from modot_jax.data.datasets.hypersim import (
    CAMERAS_FILE,
    REBUILT_MARKER_FILE,
    locate_ob_hypersim_sample,
    require_metadata,
)
from modot_jax.data.relabel import make_labels
from modot_jax.data.splits import open_available_splits, open_split, open_split_unchecked
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.array_writer import write_array
from modot_jax.io.filesystem import DirectoryCache
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import (
    check_replaceable,
    is_empty_directory,
    remove_own_file,
    write_atomically,
    write_text,
)
from modot_jax.io.serialization import get_field_values, get_stored_values
from modot_jax.parallel import map_in_processes
from modot_jax.preparation.check import is_blank_image

_log = logging.getLogger(__name__)

# Part of the stored format: a directory is resumed only if its marker file starts with this text.
NOTICE = (
    "These boundary labels were made by modot-jax from public Hypersim. They are not the MoDOT "
    "authors' labels, so scores on them are not the paper's protocol."
)
_MIN_VALID_DEPTH_FRACTION = 0.1
_JOURNAL_FILE = "hypersim/frames.jsonl"


class SampleQuality(NamedTuple):
    """The measurements that decide whether a sample is included in its split list."""

    name: str
    valid_depth_fraction: float = 0.0
    is_blank: bool = False
    noise_score: float = 0.0  # From `labeling.compute_noise_score`.
    has_instances: bool = False
    error: str | None = None  # The message, if the source files are unreadable.

    @property
    def drop_reason(self) -> str | None:
        """The "reason" column of dropped.csv, or None if the sample is usable."""
        if self.error:
            return "unreadable"
        if self.valid_depth_fraction < _MIN_VALID_DEPTH_FRACTION:
            return "no geometry"
        if self.is_blank:
            return "blank render"
        return "noisy labels" if self.noise_score > labeling.MAX_NOISE_SCORE else None


# Stored key to attribute of `SampleQuality`, for frames.jsonl and dropped.csv.
_JOURNAL_KEYS = {
    "line": "name",
    "geometry_share": "valid_depth_fraction",
    "is_blank": "is_blank",
    "label_noise": "noise_score",
    "has_instances": "has_instances",
    "error": "error",
}
_DROPPED_COLUMNS = {
    "frame": "name",
    "reason": "drop_reason",
    "geometry_share": "valid_depth_fraction",
    "label_noise": "noise_score",
    "error": "error",
}


class BuildResult(NamedTuple):
    """The result of `build_ob_hypersim`."""

    split_sizes: dict[str, int]
    dropped_samples: list[SampleQuality]


def build_ob_hypersim(
    config: DataConfig, output_directory: Path, process_count: int
) -> BuildResult:
    """Writes the samples and the split lists under `output_directory`/hypersim.

    If `config` has split lists, every listed sample is included. Otherwise Hypersim's official
    splits are used, without the samples that have a `drop_reason`.

    Raises:
        InputError: If a listed sample is unreadable, or the directory has files that this command
            did not write.
    """
    listed_splits = [split for split in SPLITS if config.get_split_list(split)]
    if listed_splits:
        splits = {split: open_split(config, split) for split in listed_splits}
    else:
        splits = open_available_splits(config, open_split_unchecked)
    _prepare_output_directory(output_directory)
    directory = output_directory / "hypersim"
    with write_atomically(directory / CAMERAS_FILE) as temporary_path:
        shutil.copyfile(require_metadata(config, CAMERAS_FILE), temporary_path)

    refs = {ref.name: ref for dataset in splits.values() for ref in dataset.refs}
    read_sample = next(iter(splits.values())).read
    qualities = _build_samples(read_sample, refs, output_directory, process_count)
    if listed_splits and (errors := [quality.error for quality in qualities if quality.error]):
        raise InputError(
            f"{len(errors)} listed samples are unreadable. Restore their files, or remove them "
            f"from the split lists: {format_truncated_list(errors, 100)}"
        )
    if no_instance_count := sum(not (x.has_instances or x.error) for x in qualities):
        _log.warning(
            "%d samples have no semantic_instance file, so their instance contours are empty.",
            no_instance_count,
        )

    dropped_samples = [] if listed_splits else [x for x in qualities if x.drop_reason]
    _write_dropped_csv(directory / "dropped.csv", dropped_samples)
    dropped_names, split_sizes = {quality.name for quality in dropped_samples}, {}
    for split, dataset in splits.items():
        names = [ref.name for ref in dataset.refs if ref.name not in dropped_names]
        split_sizes[split] = len(names)
        _write_split_list(directory / f"{split}.txt", names)
    return BuildResult(split_sizes, dropped_samples)


def _prepare_output_directory(output_directory: Path) -> None:
    """Writes the marker file into an empty directory, or accepts a directory that has it."""
    directory, marker_path = output_directory / "hypersim", output_directory / REBUILT_MARKER_FILE
    if marker_path.is_file() and marker_path.read_bytes().startswith(NOTICE.encode()):
        return
    if directory.exists() and not is_empty_directory(directory):
        raise InputError(
            f"{directory} has files that this command did not write. Choose another --output."
        )
    directory.mkdir(parents=True, exist_ok=True)
    marker_path.write_text(f"{NOTICE}\nThe images and depth are Hypersim's, under CC BY-SA 3.0.\n")


def _build_samples(
    read_sample: Callable[[SampleRef], Sample],
    refs: dict[str, SampleRef],
    output_directory: Path,
    process_count: int,
) -> list[SampleQuality]:
    """Builds each sample without an output file or journal entry. Returns every `SampleQuality`."""
    journal_path = output_directory / _JOURNAL_FILE
    qualities, directory_cache = _read_journal(journal_path), DirectoryCache()

    def is_complete(ref: SampleRef) -> bool:
        quality = qualities.get(ref.name)
        if quality is None or quality.has_instances != ("instances" in ref.files):
            return False
        relative_paths = locate_ob_hypersim_sample(ref.name).files.values()
        return all(
            directory_cache.find_file(f"{output_directory}/{path}") for path in relative_paths
        )

    pending_refs = [ref for ref in refs.values() if not is_complete(ref)]
    results = map_in_processes(
        functools.partial(_build_sample, read_sample, output_directory),
        pending_refs,
        max(min(process_count, len(pending_refs)), 1),
    )
    with journal_path.open("a", buffering=1) as journal:
        journal.write("\n")  # Terminates a partial line from a killed process.
        for quality in ProgressBar(
            results, "build", len(refs), unit="sample", initial=len(refs) - len(pending_refs)
        ):
            qualities[quality.name] = quality
            if not quality.error:
                journal.write(json.dumps(get_stored_values(quality, _JOURNAL_KEYS)) + "\n")
    return [qualities[name] for name in refs]


def _read_journal(path: Path) -> dict[str, SampleQuality]:
    qualities = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError, KeyError):
            quality = SampleQuality(**get_field_values(json.loads(line), _JOURNAL_KEYS))
            qualities[quality.name] = quality
    return qualities


def _build_sample(
    read_sample: Callable[[SampleRef], Sample], output_directory: Path, ref: SampleRef
) -> SampleQuality:
    input_files = {role: path for role, path in ref.files.items() if role != "semantics"}
    try:
        sample = read_sample(ref._replace(files=input_files))
    except InputError as error:
        return SampleQuality(ref.name, error=str(error))
    compute_labels = functools.partial(
        make_labels, kind="ray", scale="metric", missing_depth_is_background=True
    )
    boundary = compute_labels(dataclasses.replace(sample, instances=None), "occlusions").boundary
    has_instances = sample.instances is not None
    contour = (
        compute_labels(sample, "instances").boundary if has_instances else np.zeros_like(boundary)
    )

    paths = {
        role: output_directory / path
        for role, path in locate_ob_hypersim_sample(ref.name).files.items()
    }
    is_jpeg = ref.files["image"].lower().endswith(".jpg")
    for role in ("image", "depth") if is_jpeg else ("depth",):
        with write_atomically(paths[role]) as temporary_path:
            shutil.copyfile(ref.files[role], temporary_path)
    if not is_jpeg:
        write_array(paths["image"], sample.image, quality=95)
    write_array(paths["boundary"], boundary)
    write_array(paths["contour"], contour)
    return SampleQuality(
        ref.name,
        round(float(np.mean(sample.depth > 0)), 4),
        is_blank_image(sample.image),
        round(labeling.compute_noise_score(boundary), 4),
        has_instances,
    )


def _write_split_list(path: Path, names: list[str]) -> None:
    """Writes one name per line, or removes the file if `names` is empty."""
    if names:
        write_text(path, "".join(f"{name}\n" for name in names))
    else:
        check_replaceable([path])
        remove_own_file(path)


def _write_dropped_csv(path: Path, dropped_samples: list[SampleQuality]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(_DROPPED_COLUMNS))
        writer.writeheader()
        writer.writerows(get_stored_values(x, _DROPPED_COLUMNS) for x in dropped_samples)
