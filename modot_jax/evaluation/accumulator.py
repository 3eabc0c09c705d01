"""Aggregates per-image scores into an `EvaluationResult`, without retaining their arrays."""

import base64
import collections
import hashlib
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from modot_jax import visualization
from modot_jax.data.dataset import Sample
from modot_jax.errors import InputError
from modot_jax.evaluation.protocols import Protocol
from modot_jax.evaluation.scoring import ImageScore
from modot_jax.io.progress import ProgressBar
from modot_jax.metrics import ods
from modot_jax.metrics.depth import Metrics
from modot_jax.reports.result import EvaluationResult, Example, Scores

CANNY_ON_DEPTH = "canny_on_depth"  # The row for the edges of a model's depth.
_RESAMPLE_COUNT = 1000
_INTERVAL_PERCENTILES = (2.5, 97.5)
_EXAMPLE_COUNT = 3
_PANEL_WIDTH = 256
_RMS_METRICS = ("rmse", "rmse_log", "rmse_model_units")  # If weighted, their squares are averaged.


def aggregate_scores(
    name: str,
    protocol: Protocol,
    scores: Iterable[Mapping[str, ImageScore]],
    with_examples: bool,
    progress_label: str | None = "score",
) -> EvaluationResult:
    """Consumes `scores`, which yields for each image its scores by table row.

    A `progress_label` of None hides the progress bar. Raises `InputError` if no image has a metric.
    """
    dataset = protocol.dataset
    accumulators: dict[str, MetricAccumulator] = {}
    image_counts: collections.Counter[str] = collections.Counter()  # By metric.
    digests = _DigestAccumulator(protocol)
    for scores_by_row in ProgressBar(
        scores, progress_label, len(dataset), unit="image", disable=not progress_label
    ):
        for row, score in scores_by_row.items():
            if row not in accumulators:
                accumulators[row] = MetricAccumulator(with_examples and row != CANNY_ON_DEPTH)
            accumulators[row].add_score(score)
        digests.add_sample(next(iter(scores_by_row.values())).sample)
        image_counts.update({key for score in scores_by_row.values() for key in score.metrics})
    if not image_counts:
        raise InputError(
            f"None of the {len(dataset)} images of split {dataset.split} has a valid label. Check "
            f"the labels, their masks, and evaluation.depth_range={protocol.settings.depth_range}."
        )
    depth_count, boundary_count = image_counts["abs_rel"], image_counts["f_score"]
    return EvaluationResult(
        name=name,
        split=dataset.split,
        image_count=len(dataset),
        missing_depth_count=len(dataset) - depth_count if dataset.has_depth else 0,
        missing_boundary_count=len(dataset) - boundary_count if boundary_count else 0,
        protocol=protocol.serialize_settings(),
        protocol_description=protocol.describe_settings(depth_count > 0, boundary_count > 0),
        rows={row: accumulator.compute_scores() for row, accumulator in accumulators.items()},
        data_digests=digests.compute_digests(),
    )


class MetricAccumulator:
    """Accumulates the scores of one stage or baseline.

    Along the first axis of each sum, index 0 is the dataset itself, and the others are Poisson
    bootstrap resamples of its images.
    """

    def __init__(self, with_examples: bool = False) -> None:
        self._with_examples = with_examples
        self._generator = np.random.default_rng(0)
        self._sums: dict[str, Any] = {}
        self._weights: dict[str, Any] = {}
        self._squared_metrics: set[str] = set()
        self._match_counts: Any = 0
        self._best_counts: Any = 0
        self._per_image: list[tuple[str, Metrics]] = []
        self._best: list[Example] = []
        self._worst: list[Example] = []

    def add_score(self, score: ImageScore) -> None:
        """Adds one image to the dataset's sums, and to each resample with a Poisson weight."""
        multiplicities = np.r_[1, self._generator.poisson(size=_RESAMPLE_COUNT)]
        for name, value in score.metrics.items():
            if name in score.weights and name in _RMS_METRICS:
                self._squared_metrics.add(name)
                value **= 2
            weights = multiplicities * score.weights.get(name, 1.0)
            self._sums[name] = self._sums.get(name, 0) + weights * value
            self._weights[name] = self._weights.get(name, 0) + weights
        metrics, counts = score.metrics, score.match_counts
        if counts is not None:
            best_counts = ods.best_counts(counts)
            self._match_counts += multiplicities[:, None, None] * counts
            self._best_counts += multiplicities[:, None] * best_counts
            metrics = metrics | {"best_f_score": ods.summarise(counts, best_counts)["ois"]}
        self._per_image.append((score.sample.name, metrics))
        if self._with_examples:
            self._update_examples(score, metrics)

    def compute_scores(self) -> Scores:
        """Returns the means and, for more than one image, their 95% confidence intervals."""
        values = {}
        for name, total in self._sums.items():
            weights = self._weights[name]
            means = total[weights > 0] / weights[weights > 0]
            values[name] = np.sqrt(means) if name in self._squared_metrics else means
        curve = None
        if np.ndim(self._match_counts):
            is_nonempty = self._match_counts.any(axis=(1, 2))
            is_nonempty[0] = True
            summaries = list(
                map(ods.summarise, self._match_counts[is_nonempty], self._best_counts[is_nonempty])
            )
            for name in summaries[0]:
                values[name] = np.array([summary[name] for summary in summaries])
            curve = [axis.tolist() for axis in ods.compute_precision_recall(self._match_counts[0])]
        intervals = {
            name: np.percentile(resampled[1:], _INTERVAL_PERCENTILES).tolist()
            for name, resampled in values.items()
            if len(self._per_image) > 1 and name != "ods_threshold"
        }
        worst = [example for example in self._worst if example not in self._best]
        metrics = {name: float(resampled[0]) for name, resampled in values.items()}
        return Scores(metrics, intervals, curve, self._per_image, self._best, worst)

    def _update_examples(self, score: ImageScore, metrics: Metrics) -> None:
        """Renders the image if it ranks among the `_EXAMPLE_COUNT` best or worst so far."""
        if score.depth is not None:
            name, error_sign = "abs_rel", 1
        else:
            name, error_sign = "f_score" if score.match_counts is None else "best_f_score", -1
        if name not in metrics:
            return
        jpeg = None
        for examples, sign in ((self._best, error_sign), (self._worst, -error_sign)):
            index = sum(sign * example.value <= sign * metrics[name] for example in examples)
            if index < _EXAMPLE_COUNT:
                jpeg = jpeg or _render_example(score)
                examples.insert(index, Example(score.sample.name, name, metrics[name], jpeg))
                del examples[_EXAMPLE_COUNT:]


def _render_example(score: ImageScore) -> str:
    """Returns the image, target, prediction and error as a base64-encoded JPEG."""
    sample = score.sample
    panels = [("image", sample.image)] if sample.image.size else []
    if score.depth is not None:
        panels += visualization.make_depth_error_panels(sample.depth, score.depth)
    if score.boundary is not None and sample.boundary is not None:
        panels += visualization.make_boundary_error_panels(
            sample.boundary, sample.boundary_valid_mask, score.boundary
        )
    buffer = io.BytesIO()
    grid = visualization.make_image_grid([panels], _PANEL_WIDTH)
    Image.fromarray(grid).save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


class _DigestAccumulator:
    """Hashes the decoded samples, independently of their names, order and file formats."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._digests: dict[str, list[bytes]] = collections.defaultdict(list)

    def add_sample(self, sample: Sample) -> None:
        if sample.image.size:
            self._add_arrays("images", sample.image)
        if self._protocol.dataset.has_depth:
            self._add_arrays("depth", sample.depth)
        if sample.boundary is not None:
            valid_mask = sample.boundary_valid_mask
            if valid_mask is None:
                valid_mask = np.ones_like(sample.boundary)
            self._add_arrays("boundaries", sample.boundary, valid_mask)
        if self._protocol.model_depth:  # Saved predictions may store their own camera.
            camera = sample.camera
            values = [camera.fx, camera.fy, camera.cx, camera.cy, *camera.tilt] if camera else []
            self._add_arrays("cameras", np.array(values, np.float32))

    def compute_digests(self) -> dict[str, str]:
        return {
            component: hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
            for component, digests in self._digests.items()
        }

    def _add_arrays(self, component: str, *arrays: np.ndarray) -> None:
        digest = hashlib.sha256()
        for values in arrays:
            digest.update(repr(values.shape).encode())
            digest.update(np.ascontiguousarray(values).data)
        self._digests[component].append(digest.digest())
