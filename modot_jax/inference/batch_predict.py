"""The pipeline of `modot predict`: threads read images and write files while the network runs."""

import dataclasses
import errno
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.inference import writers
from modot_jax.inference.forward import DensePrediction
from modot_jax.inference.options import PredictOptions
from modot_jax.inference.predictor import Prediction, Predictor
from modot_jax.inference.preprocessing import PreprocessedImage, preprocess_image
from modot_jax.inference.writers import FORMAT_DIRECTORIES, OutputConfig
from modot_jax.io.filesystem import split_suffix, walk_files
from modot_jax.io.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, read_image
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import check_replaceable, hash_file, is_own_file
from modot_jax.parallel import map_in_threads

_log = logging.getLogger(__name__)

_MAX_THREADS = 8
# Larger images are written one at a time, because writing needs 30 to 60 bytes per pixel.
_MAX_CONCURRENT_WRITE_PIXELS = 30_000_000
# Errors caused by one image's name. Any other error, such as a full disk, stops the batch.
_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL, errno.ENOENT)


class _WriteJob(NamedTuple):
    name: Path  # Relative to the output directory.
    input_path: Path
    image: PreprocessedImage
    maps: DensePrediction


def find_input_images(inputs: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Returns the path of each image in the files and directories of `inputs`, by output name.

    A name is relative to its input directory or, if two names collide, to the common parent.
    Raises `InputError` if an input is missing or in an output subdirectory, or if no image exists.
    """
    format_directories = {
        (output_directory / name).resolve() for name in FORMAT_DIRECTORIES.values()
    } - {output_directory.resolve()}
    excluded = {output_directory.resolve(), *format_directories}
    entries: list[tuple[Path, Path, Path]] = []  # (name, path, base directory of the name).
    # Unlike `Path.resolve`, `abspath` does not follow symbolic links.
    for source in (Path(os.path.abspath(path)) for path in inputs):  # noqa: PTH100
        if not source.exists():
            raise InputError(f"The input {source} does not exist. Check the path.")
        if any(source.resolve().is_relative_to(directory) for directory in format_directories):
            raise InputError(
                f"The input {source} is in an output subdirectory of {output_directory}. "
                "Choose another --output."
            )
        if source.is_dir():
            paths = _list_images(source, excluded)
            entries += [(path.relative_to(source), path, source) for path in paths]
        else:
            entries.append((Path(source.name), source, source.parent))
    if not entries:
        raise InputError(
            f"No images were found in {format_truncated_list(inputs)}. Pass files that end in "
            f"{' '.join(sorted(IMAGE_SUFFIXES))}, or directories that contain them."
        )

    # Names are case-folded, because some file systems are case-insensitive.
    base_by_name: dict[str, Path] = {}
    if all(
        base_by_name.setdefault(str(name).casefold(), base) == base for name, _, base in entries
    ):
        return {name: path for name, path, _ in entries}
    common_parent = Path(os.path.commonpath([base for *_, base in entries]))
    _log.info("Some images have the same name, so output paths are relative to %s.", common_parent)
    return {path.relative_to(common_parent): path for _, path, _ in entries}


def _list_images(directory: Path, excluded: set[Path]) -> list[Path]:
    """Includes images of unsupported formats, so that the reader reports each as an error."""
    parts = {path: split_suffix(path) for path in walk_files(directory, excluded)}
    stems = {stem for stem, suffix in parts.values() if suffix in IMAGE_SUFFIXES}
    paths, skipped_suffixes = [], set()
    for path, (stem, suffix) in parts.items():
        if suffix in IMAGE_SUFFIXES or (suffix in UNSUPPORTED_IMAGE_SUFFIXES and stem not in stems):
            paths.append(directory / path)
        elif suffix not in ("", ".npz"):
            skipped_suffixes.add(suffix)
    if skipped_suffixes:
        suffixes = format_truncated_list(sorted(skipped_suffixes))
        _log.info("Skipping the files in %s that end in %s.", directory, suffixes)
    return sorted(paths)


def check_skipped_images(inputs: Sequence[Path], output_directory: Path) -> None:
    """Raises `InputError` if `find_input_images` would skip images that modot did not write."""
    input_paths, output_directory = [path.resolve() for path in inputs], output_directory.resolve()
    if output_directory in input_paths:
        skipped_directories = [output_directory / name for name in FORMAT_DIRECTORIES.values()]
    elif any(output_directory.is_relative_to(path) for path in input_paths):
        skipped_directories = [output_directory]
    else:
        return
    skipped_images = [
        path
        for directory in skipped_directories
        for path in sorted(directory / name for name in walk_files(directory))
        if path.suffix.lower() in IMAGE_SUFFIXES and not is_own_file(path)
    ]
    if skipped_images:
        raise InputError(
            f"These images are in an output directory, and would be skipped: "
            f"{format_truncated_list(skipped_images)}. "
            "Move them, or choose an --output outside the inputs."
        )


def predict_to_files(
    predictor: Predictor,
    image_paths: dict[Path, Path],
    options: PredictOptions,
    output_config: OutputConfig,
) -> list[Path]:
    """Writes the output files of each image in `image_paths`, the result of `find_input_images`.

    An image that cannot be read, or whose output path is unusable, is logged and skipped. Returns
    the paths of those images. Raises `InputError` if the depth is not finite, or if a boundary
    format is requested from a depth-only model.
    """
    boundary_formats = output_config.formats & {"boundary_png", "thin_png"}
    if boundary_formats and not predictor.metadata.trained_heads.boundary:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in sorted(boundary_formats))
        raise InputError(f"The model predicts only depth, and has no boundaries. Omit {flags}.")
    failed_paths = []
    names_by_camera: dict[str, list[Path]] = {}
    removed_fractions: dict[Path, float] = {}  # The flying pixels' fraction of each point cloud.

    def report_failure(path: Path, error: Exception) -> None:
        _log.error("%s", error if str(path) in str(error) else f"{path}: {error}")
        failed_paths.append(path)

    def read_input(name: Path) -> PreprocessedImage | Exception:
        try:
            check_replaceable(output_config.get_paths(name).values())
            return preprocess_image(image_paths[name], predictor.metadata, options)
        except (InputError, OSError) as error:
            return error

    def run_write_job(job: _WriteJob) -> None:
        try:
            removed_count = _write_outputs(predictor, options, output_config, job)
            removed_fractions[job.name] = removed_count / math.prod(job.image.original_size)
        except OSError as error:
            if error.errno not in _PATH_ERRNOS:
                raise
            report_failure(job.input_path, error)

    def generate_write_jobs() -> Iterator[_WriteJob]:
        images = map_in_threads(read_input, image_paths, _MAX_THREADS)
        pairs = zip(image_paths.items(), images, strict=True)
        for (name, path), image in ProgressBar(
            pairs, "predict", len(image_paths), unit="image", disable=len(image_paths) < 2
        ):
            if isinstance(image, Exception):
                report_failure(path, image)
                continue
            camera_summary = image.resolved_camera.format_summary(image.original_size)
            names_by_camera.setdefault(camera_summary, []).append(name)
            job = _WriteJob(name, path, image, predictor.run_network([image], options)[0])
            if math.prod(image.original_size) > _MAX_CONCURRENT_WRITE_PIXELS:
                run_write_job(job)
            else:
                yield job

    for _ in map_in_threads(run_write_job, generate_write_jobs(), _MAX_THREADS):
        pass
    for camera_summary, names in names_by_camera.items():
        _log.info("%s: %s", format_truncated_list(names, 2), camera_summary)
    uses_filter = "ply" in output_config.formats and not output_config.keep_flying_pixels
    if uses_filter and removed_fractions:
        _log_removed_fractions(removed_fractions)
    return failed_paths


def _log_removed_fractions(fractions: dict[Path, float]) -> None:
    name = max(sorted(fractions), key=fractions.__getitem__)
    summary = f"{fractions[name]:.1%} of the points of {name}"
    if len(fractions) > 1:
        mean = sum(fractions.values()) / len(fractions)
        summary = f"{mean:.1%} of the points on average, and at most {summary}"
    _log.info("The flying-pixel filter removed %s. --keep-floating disables it.", summary)


def _save_prediction(prediction: Prediction, output_config: OutputConfig, name: Path) -> None:
    """Writes the .npz file. If its contents change, deletes stale outputs in other formats."""
    paths = output_config.get_paths(name)
    all_formats = dataclasses.replace(output_config, formats=frozenset(FORMAT_DIRECTORIES))
    other_paths = set(all_formats.get_paths(name).values()) - set(paths.values())
    earlier_paths = sorted(filter(is_own_file, other_paths)) if paths["npz"].exists() else []
    earlier_digest = hash_file(paths["npz"]) if earlier_paths else None
    prediction.save(paths["npz"])
    if earlier_paths and hash_file(paths["npz"]) != earlier_digest:
        for path in earlier_paths:
            path.unlink()
        _log.info(
            "Deleted the outputs of another prediction: %s.", format_truncated_list(earlier_paths)
        )


def _write_outputs(
    predictor: Predictor, options: PredictOptions, output_config: OutputConfig, job: _WriteJob
) -> int:
    """Returns the number of flying pixels removed from the point cloud, or 0 without one."""
    maps = job.maps
    if not np.isfinite(maps.depth).all():
        raise InputError(
            f"The model predicts NaN or infinite depth for {job.input_path}. Check its weights."
        )
    if output_config.clip_depth:
        maps = maps._replace(depth=np.clip(maps.depth, *predictor.metadata.depth.output_range))
    prediction = predictor.postprocess_maps(job.image, maps, options)
    paths = output_config.get_paths(job.name)
    _save_prediction(prediction, output_config, job.name)
    if "preview" in paths:
        writers.write_preview(paths["preview"], prediction, job.image.pixels)
    if "depth_png" in paths:
        writers.write_depth_png(paths["depth_png"], prediction, output_config.depth_scale)
    if "boundary_png" in paths and prediction.boundary is not None:
        writers.write_boundary_png(paths["boundary_png"], prediction.boundary)
    if "thin_png" in paths and prediction.boundary is not None:
        writers.write_thin_png(paths["thin_png"], prediction.boundary)
    if "ply" not in paths:
        return 0
    image = read_image(job.input_path)
    return writers.write_ply(paths["ply"], prediction, image, output_config.keep_flying_pixels)
