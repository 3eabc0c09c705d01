"""Scores saved predictions, and rejects those whose polarity or unit contradicts the target."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from modot_jax.config.schema import EvaluationConfig
from modot_jax.data.dataset import Dataset, Sample
from modot_jax.errors import InputError
from modot_jax.evaluation.accumulator import aggregate_scores
from modot_jax.evaluation.prediction_files import (
    FileFormat,
    ProbabilityReader,
    match_predictions,
    read_depth,
)
from modot_jax.evaluation.protocols import Protocol, is_scale_invariant
from modot_jax.evaluation.scoring import (
    ImageScore,
    convert_predicted_depth,
    detect_depth_edges,
    score_image,
)
from modot_jax.io.lists import check_unique_names
from modot_jax.parallel import map_in_threads
from modot_jax.reports.result import SAVED_PREDICTIONS, EvaluationResult

ScoringTask = Literal["depth", "boundaries", "depth_edges"]

_SAMPLED_PIXEL_COUNT = 1024
_MIN_PIXEL_COUNT = 16
_MIN_RANK_CORRELATION = -0.5
_MAX_SCALE_RATIO = 30.0


class _DepthAgreement(NamedTuple):
    rank_correlation: float
    scale_ratio: float  # The predicted median divided by the target median.


def score_saved_predictions(
    directory: Path,
    file_format: FileFormat,
    task: ScoringTask,
    dataset: Dataset,
    settings: EvaluationConfig,
    with_examples: bool,
) -> EvaluationResult:
    """Scores the files in `directory` against the samples of `dataset` with the same names.

    The task "depth_edges" scores the Canny edges of predicted depth as boundaries. Raises
    `InputError` if a prediction is missing, or has the wrong shape, unit or polarity.
    """
    if not (dataset.has_depth if task == "depth" else dataset.has_boundaries):
        raise InputError(
            f"data.layout={dataset.layout} has no {'depth' if task == 'depth' else 'boundary'} "
            f"labels in split {dataset.split}. Select a dataset that has them."
        )
    dataset = dataclasses.replace(dataset.skip_extra_roles(), has_depth=task == "depth")
    names = [ref.name for ref in dataset.refs]
    check_unique_names(names, f"The {dataset.split} split")
    paths = list(match_predictions(directory, names, file_format.name_suffix).values())
    if task == "depth":
        return _score_depth_files(directory, paths, file_format, dataset, settings, with_examples)

    protocol = Protocol.from_config(settings, dataset, None, "metres", has_target_unit=True)
    reader = ProbabilityReader(paths, file_format.inverted)

    def score_file(index: int) -> dict[str, ImageScore]:
        sample, path = dataset[index], paths[index]
        if task == "boundaries":
            boundary = reader.read_probability(path)
        else:
            depth = read_depth(path, file_format).values
            if file_format.inverted:
                _check_nonzero_disparity(depth, path)
            _check_shape(depth, sample, path)
            boundary = detect_depth_edges(protocol, depth)
        _check_shape(boundary, sample, path)
        return {SAVED_PREDICTIONS: score_image(protocol, sample, None, boundary)}

    scores = map_in_threads(score_file, range(len(dataset)))
    return aggregate_scores(str(directory), protocol, scores, with_examples)


def _score_depth_files(
    directory: Path,
    paths: Sequence[Path],
    file_format: FileFormat,
    dataset: Dataset,
    settings: EvaluationConfig,
    with_examples: bool,
) -> EvaluationResult:
    first = read_depth(paths[0], file_format)
    is_rescaled = settings.factor or is_scale_invariant(settings)
    if not (first.unit == "metres" or is_rescaled or first.has_stored_unit):
        raise InputError(
            f"{paths[0]} contains integers without a scale. For millimetres, pass --depth-scale "
            "1000. For relative depth, pass --align."
        )
    protocol = Protocol.from_config(settings, dataset, None, first.unit, first.has_target_unit)
    alignment = protocol.settings.alignment
    agreements: list[_DepthAgreement] = []

    def score_file(index: int) -> dict[str, ImageScore]:
        sample, path = dataset[index], paths[index]
        saved = read_depth(path, file_format)
        _check_shape(saved.values, sample, path)
        if file_format.inverted and alignment != "disparity":
            _check_nonzero_disparity(saved.values[sample.depth > 0], path)
        if saved.unit != first.unit:
            raise InputError(
                f"{path} has the unit {saved.unit!r}, but {paths[0]} has {first.unit!r}. Save all "
                "predictions in one unit."
            )
        sample = dataclasses.replace(sample, camera=sample.camera or saved.camera)
        kind = saved.kind or dataset.depth_kind
        depth, _ = convert_predicted_depth(protocol, sample, saved.values, kind)
        if agreement := _measure_agreement(depth, sample.depth):
            agreements.append(agreement)
        return {SAVED_PREDICTIONS: score_image(protocol, sample, depth, None)}

    scores = map_in_threads(score_file, range(len(dataset)))
    result = aggregate_scores(str(directory), protocol, scores, with_examples)
    if agreements and not first.has_stored_unit:
        _check_polarity(agreements, directory, file_format.inverted)
    if agreements and alignment == "none":
        _check_unit(agreements, directory)
    return result


def _check_shape(values: np.ndarray, sample: Sample, path: Path) -> None:
    if values.shape != sample.depth.shape:
        raise InputError(
            f"{path} has shape {values.shape}, but its ground truth has shape "
            f"{sample.depth.shape}. Resize the prediction."
        )


def _check_nonzero_disparity(depth: np.ndarray, path: Path) -> None:
    if pixel_count := np.count_nonzero(np.isinf(depth)):
        raise InputError(
            f"{path} has a disparity of 0 at {pixel_count} pixels, which --invert converts to "
            "infinite depth. Score disparity of unknown shift with `score depth --align disparity`."
        )


def _measure_agreement(predicted: np.ndarray, target: np.ndarray) -> _DepthAgreement | None:
    """Returns None if fewer than `_MIN_PIXEL_COUNT` pixels are valid."""
    indices = np.flatnonzero((target > 0) & ~np.isnan(predicted))
    if len(indices) < _MIN_PIXEL_COUNT:
        return None
    indices = np.random.default_rng(0).choice(indices, _SAMPLED_PIXEL_COUNT)
    predicted, target = predicted.ravel()[indices], target.ravel()[indices]
    ranks = [np.unique(values, return_inverse=True)[1] for values in (predicted, target)]
    correlation = np.corrcoef(np.stack(ranks)).flat[1] if all(rank.any() for rank in ranks) else 0
    return _DepthAgreement(float(correlation), float(np.median(predicted) / np.median(target)))


def _check_polarity(agreements: Sequence[_DepthAgreement], directory: Path, inverted: bool) -> None:
    correlation = statistics.median(agreement.rank_correlation for agreement in agreements)
    if correlation < _MIN_RANK_CORRELATION:
        advice = "are depth, omit --invert" if inverted else "are disparity, pass --invert"
        raise InputError(
            f"The predictions in {directory} are inverted: their median rank correlation with the "
            f"ground truth is {correlation:.2f}. If they {advice}. If the ground truth is "
            'disparity, set its depth_scale to "affine_disparity".'
        )


def _check_unit(agreements: Sequence[_DepthAgreement], directory: Path) -> None:
    ratio = statistics.median(agreement.scale_ratio for agreement in agreements)
    if not 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO:
        flag = "--prediction-scale" if ratio > 1 else "--truth-scale"
        raise InputError(
            f"The predictions in {directory} are {ratio:.3g} times the ground truth, so the units "
            f"differ. For millimetres, pass {flag} 1000. For relative depth, pass --align."
        )
