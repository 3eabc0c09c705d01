"""Runs a model on a dataset split, and scores all of its stages in one pass."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from modot_jax import visualization
from modot_jax.config.schema import EvaluationConfig
from modot_jax.data.dataset import PLAUSIBLE_MEDIAN_METERS, Dataset, Sample
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.errors import InputError
from modot_jax.evaluation.accumulator import CANNY_ON_DEPTH, aggregate_scores
from modot_jax.evaluation.baselines import score_baselines
from modot_jax.evaluation.protocols import Protocol, get_published_metrics, is_scale_invariant
from modot_jax.evaluation.scoring import (
    ImageScore,
    convert_predicted_depth,
    detect_depth_edges,
    score_image,
)
from modot_jax.geometry import DepthFormat
from modot_jax.inference.forward import DensePrediction, ModelRunner
from modot_jax.inference.options import can_sharpen_depth, should_sharpen_depth
from modot_jax.inference.postprocessing import apply_fov_correction
from modot_jax.inference.predictor import Prediction
from modot_jax.inference.preprocessing import (
    ExifCamera,
    ResolvedCamera,
    get_training_resolution,
    resolve_camera,
    select_network_size,
)
from modot_jax.io.intrinsics import ImageSize
from modot_jax.io.resize import resize_image
from modot_jax.io.safe_write import remove_own_file
from modot_jax.parallel import map_in_threads
from modot_jax.reports.result import EvaluationResult
from modot_jax.weights.model_io import Model, ModelMetadata, TrainingImages

_log = logging.getLogger(__name__)

_MILLIMETERS_PER_METER = 1000
_PREVIEW_SAMPLE_COUNT = 5
_CHECKED_SAMPLE_COUNT = 5
_READER_THREAD_COUNT = 4


class SampleSelection(NamedTuple):
    """The samples to score, and how many of the model's training samples the split had."""

    dataset: Dataset
    excluded_count: int  # Training samples that were removed from `dataset`.
    included_count: int  # Training samples that remain in it.


class _NetworkInput(NamedTuple):
    sample: Sample
    camera: ResolvedCamera
    network_size: ImageSize


def evaluate_model(
    model: Model,
    dataset: Dataset,
    settings: EvaluationConfig,
    *,
    name: str = "model",
    train_dataset: Dataset | None = None,
    save_directory: Path | None = None,
    quiet: bool = False,
) -> EvaluationResult:
    """Scores each stage of `model` on the samples that `select_scored_samples` selects.

    Args:
        name: The label of the result in reports.
        train_dataset: If given, the baselines are scored too.
        save_directory: If given, each prediction is written to STAGE/NAME.npz in it.
        quiet: Omits the progress bar, the example images and the preview image.

    Raises:
        InputError: If `settings` do not apply to the dataset, or the depth is not finite.
    """
    dataset, excluded_count, included_count = select_scored_samples(dataset, model.training_hashes)
    dataset, metadata = dataset.skip_extra_roles(), model.metadata
    if metadata.architecture.ablation.tasks == "boundaries":
        _check_boundary_only_evaluation(dataset, save_directory)
        dataset = dataclasses.replace(dataset, has_depth=False)
    if not can_sharpen_depth(metadata):
        # Not an error, since a sweep over `tasks` shares its evaluation settings.
        settings = dataclasses.replace(settings, sharpen=False)
    protocol = _resolve_protocol(settings, dataset, metadata.depth, metadata.training_images)
    preview_indices = set(() if quiet else dataset.get_evenly_spaced_indices(_PREVIEW_SAMPLE_COUNT))
    preview_rows = []

    def generate_scores() -> Iterator[dict[str, ImageScore]]:
        score_stages = functools.partial(_score_stages, protocol, metadata, save_directory)
        predictions = _predict_samples(model, protocol)
        for index, scores in enumerate(map_in_threads(score_stages, predictions)):
            if index in preview_indices:
                final = scores.get("refiner", scores["stage1"])
                targets = final.sample.image, final.sample.depth, final.sample.boundary
                preview_rows.append(
                    visualization.make_comparison_panels(*targets, final.depth, final.boundary)
                )
            yield scores

    result = aggregate_scores(
        name, protocol, generate_scores(), not quiet, None if quiet else "evaluate"
    )
    if save_directory and "refiner" not in metadata.stages:
        _remove_stale_predictions(save_directory / "refiner", result)
    baselines = {}
    if train_dataset is not None:
        baselines = score_baselines(train_dataset.skip_extra_roles(), protocol)
    published = get_published_metrics(protocol)
    return dataclasses.replace(
        result,
        rows=result.rows | baselines,
        published_metrics={stage: published[stage] for stage in published if stage in result.rows},
        preview_image=visualization.make_image_grid(preview_rows) if preview_rows else None,
        excluded_training_count=excluded_count,
        included_training_count=included_count,
    )


def select_scored_samples(dataset: Dataset, training_hashes: Set[str]) -> SampleSelection:
    """Removes the model's training samples from `dataset`, unless its split is "train" or "all".

    A split that has only training samples measures the training error: it is kept, and renamed to
    "train".
    """
    if not training_hashes:
        return SampleSelection(dataset, 0, 0)
    hashes = zip(dataset.refs, compute_sample_hashes(dataset), strict=True)
    held_out = [ref for ref, sample_hash in hashes if sample_hash not in training_hashes]
    training_count = len(dataset) - len(held_out)
    if dataset.split.partition(" ")[0] in ("train", "all"):
        return SampleSelection(dataset, 0, training_count)
    if not held_out:
        return SampleSelection(dataclasses.replace(dataset, split="train"), 0, training_count)
    return SampleSelection(dataclasses.replace(dataset, refs=held_out), training_count, 0)


def check_evaluation_config(
    dataset: Dataset,
    settings: EvaluationConfig,
    depth_format: DepthFormat,
    training_images: TrainingImages,
) -> None:
    """Scores constant depth on a few samples, to raise evaluation errors before training."""
    settings = dataclasses.replace(settings, sharpness=False, ibims_metrics=False)
    protocol = _resolve_protocol(settings, dataset, depth_format, training_images)
    for index in dataset.get_evenly_spaced_indices(_CHECKED_SAMPLE_COUNT):
        sample = dataset[index]
        _get_network_size(protocol, training_images, sample)
        constant = np.ones_like(sample.depth)
        depth, _ = convert_predicted_depth(protocol, sample, constant, depth_format.kind)
        score_image(protocol, sample, depth, None)


def check_target_unit(
    dataset: Dataset, settings: EvaluationConfig, metadata: ModelMetadata
) -> None:
    """Raises `InputError` if unaligned metric ground truth is wrong by a factor of about 1000.

    The median depth of a few samples must be both implausible for a scene and inconsistent with
    the model's depth range. The predictions are not used, so an inaccurate model is accepted.
    """
    predicts_meters = (
        metadata.depth.is_metric and metadata.architecture.ablation.tasks != "boundaries"
    )
    if not (predicts_meters and dataset.has_depth and dataset.is_metric):
        return
    if settings.factor or is_scale_invariant(settings):
        return
    dataset = dataset.skip_extra_roles()
    indices = dataset.get_evenly_spaced_indices(_CHECKED_SAMPLE_COUNT)
    depth_maps = (dataset[index].depth for index in indices)
    if not (medians := [np.median(depth[depth > 0]) for depth in depth_maps if depth.any()]):
        return
    median, max_depth = float(np.median(medians)), metadata.depth.output_range[1]
    min_median, max_median = PLAUSIBLE_MEDIAN_METERS
    if median > max(max_median, max_depth):
        advice = "If it is in millimetres, convert floating-point files to metres, or set"
    elif median < min(min_median, max_depth / _MILLIMETERS_PER_METER):
        advice = "If it is in metres and was read as millimetres, correct"
    else:
        return
    raise InputError(
        f"The ground truth of split {dataset.split} has a median depth of {median:.4g} m, and the "
        f"model's maximum depth is {max_depth:.4g} m, so the units differ. {advice} "
        "data.png_units_per_metre. If the unit is correct, pass --factor 1."
    )


def _check_boundary_only_evaluation(dataset: Dataset, save_directory: Path | None) -> None:
    if save_directory:
        raise InputError(
            f'--save {save_directory} requires depth, but a model with tasks="boundaries" has no '
            "depth branch. Omit --save."
        )
    if not dataset.has_boundaries:
        raise InputError(
            f'A model with tasks="boundaries" has no depth branch, and split {dataset.split} has '
            "no boundary labels. Generate them with `modot data label`."
        )


def _remove_stale_predictions(directory: Path, result: EvaluationResult) -> None:
    """Deletes the files that an earlier model's stage saved in `directory` for these samples."""
    paths = (directory / f"{name}.npz" for name in result.sample_names)
    stale_paths = [path for path in paths if path.exists()]
    for path in stale_paths:
        remove_own_file(path)
    if removed_count := sum(not path.exists() for path in stale_paths):
        _log.info("Removed %d predictions of an earlier model from %s.", removed_count, directory)
    if any(directory.rglob("*.npz")):
        _log.warning("The model has no refiner, so the files in %s are not its output.", directory)


def _resolve_protocol(
    settings: EvaluationConfig,
    dataset: Dataset,
    depth_format: DepthFormat,
    training_images: TrainingImages,
) -> Protocol:
    protocol = Protocol.from_config(settings, dataset, depth_format, depth_format.output_unit)
    resolution = protocol.settings.resolution or get_training_resolution(training_images)
    return protocol.replace_settings(resolution=resolution)


def _get_network_size(
    protocol: Protocol, training_images: TrainingImages, sample: Sample
) -> ImageSize:
    resolution = protocol.settings.resolution or "native"
    try:
        return select_network_size(sample.depth.shape, training_images, resolution)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def _read_input(protocol: Protocol, metadata: ModelMetadata, index: int) -> _NetworkInput:
    """Returns a sample with its network size and camera. `sample.camera` overrides EXIF."""
    sample, training_images = protocol.dataset[index], metadata.training_images
    needs_camera = protocol.corrects_fov and training_images.fov_degrees
    exif_camera = ExifCamera(sample.exif_camera) if needs_camera else None
    resolved = resolve_camera(sample.depth.shape, metadata, sample.camera, exif_camera)
    if not protocol.corrects_fov:
        resolved = resolved._replace(correction=1.0)
    return _NetworkInput(sample, resolved, _get_network_size(protocol, training_images, sample))


def _predict_samples(
    model: Model, protocol: Protocol
) -> Iterator[tuple[_NetworkInput, dict[str, DensePrediction]]]:
    """Batches consecutive images of equal size, and shards each batch over the devices."""
    settings, devices = protocol.settings, jax.local_devices()
    batch_size = settings.batch_size or len(devices)
    runner = ModelRunner(model, settings.precision, devices[:batch_size])
    read_input = functools.partial(_read_input, protocol, model.metadata)
    inputs = map_in_threads(read_input, range(len(protocol.dataset)), _READER_THREAD_COUNT)
    for size, group in itertools.groupby(inputs, lambda item: item.network_size):
        for batch in itertools.batched(group, batch_size):
            images = np.stack([resize_image(item.sample.image, size) for item in batch])
            predictions = runner.predict_batch(
                images, runner.stages, bool(settings.flip), batch_size
            )
            yield from zip(batch, predictions, strict=True)


def _score_stages(
    protocol: Protocol,
    metadata: ModelMetadata,
    save_directory: Path | None,
    input_and_outputs: tuple[_NetworkInput, dict[str, DensePrediction]],
) -> dict[str, ImageScore]:
    (sample, resolved, network_size), outputs = input_and_outputs
    scores = {}
    for stage, output in outputs.items():
        sharpen = should_sharpen_depth(metadata, stage, protocol.settings.sharpen)
        depth, boundary = output.resize_maps(sample.depth.shape, metadata.output_stride, sharpen)
        if depth is not None:
            if not np.isfinite(depth).all():
                raise InputError(
                    f"The model's {stage} gives NaN or infinite depth for {sample.name} in "
                    f"{protocol.settings.precision}. Check that its weights are finite."
                )
            depth = apply_fov_correction(depth, metadata.depth.kind, resolved)
            depth, kind = convert_predicted_depth(protocol, sample, depth, metadata.depth.kind)
        scores[stage] = score_image(protocol, sample, depth, boundary)
        if save_directory:
            prediction = Prediction(
                depth, boundary, metadata.depth.output_unit, kind,
                resolved.camera, resolved.source, network_size, resolved.correction,
            )  # fmt: skip
            path = save_directory / stage / f"{sample.name}.npz"
            prediction.save(path, alignment=protocol.settings.alignment)
    needs_edges = protocol.settings.baselines or boundary is None
    if needs_edges and depth is not None and sample.boundary is not None:
        # A binary edge map has no precision-recall curve, so ODS is disabled.
        scores[CANNY_ON_DEPTH] = score_image(
            protocol.replace_settings(ods=False), sample, None, detect_depth_edges(protocol, depth)
        )
    return scores
