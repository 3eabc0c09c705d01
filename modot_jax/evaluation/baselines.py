"""Baselines that need no network: the mean training depth map, and Canny edges of the image."""

import itertools

import numpy as np
from PIL import Image
from skimage.color import rgb2gray
from skimage.feature import canny

from modot_jax.data.dataset import Dataset
from modot_jax.evaluation.accumulator import MetricAccumulator
from modot_jax.evaluation.protocols import Protocol
from modot_jax.evaluation.scoring import score_image
from modot_jax.io.resize import resize_image
from modot_jax.reports.result import Scores

_MAX_TRAINING_SAMPLES = 2000
_CANNY_SIGMAS = (0.5, 1.0, 2.0)
_CANNY_THRESHOLDS = ((0.05, 0.15), (0.15, 0.30), (0.25, 0.50))


def score_baselines(train_dataset: Dataset, protocol: Protocol) -> dict[str, Scores]:
    """Returns the scores by row. Canny uses the parameters with the best F-score on this split."""
    protocol = protocol.replace_settings(ods=False, sharpness=False, ibims_metrics=False)
    mean_depth = _compute_mean_depth(train_dataset)
    depth_accumulator = MetricAccumulator()
    canny_accumulators = {
        parameters: MetricAccumulator()
        for parameters in itertools.product(_CANNY_SIGMAS, _CANNY_THRESHOLDS)
    }
    for index in range(len(protocol.dataset)):
        sample = protocol.dataset[index]
        depth = resize_image(mean_depth, sample.depth.shape, Image.Resampling.NEAREST)
        depth_accumulator.add_score(score_image(protocol, sample, depth, None))
        if sample.boundary is not None:
            gray = rgb2gray(sample.image)
            for (sigma, thresholds), accumulator in canny_accumulators.items():
                edges = canny(gray, sigma, *thresholds)
                accumulator.add_score(score_image(protocol, sample, None, edges))
    rows = {"mean_training_depth": depth_accumulator.compute_scores()}
    candidates = (accumulator.compute_scores() for accumulator in canny_accumulators.values())
    best = max(candidates, key=lambda scores: scores.metrics.get("f_score", 0))
    return rows | ({"canny_on_image": best} if best.metrics else {})


def _compute_mean_depth(dataset: Dataset) -> np.ndarray:
    """Returns the per-pixel mean of valid depth, or the global mean where a pixel has none."""
    shape = dataset[0].depth.shape
    total, count = np.zeros(shape), np.zeros(shape)
    for index in dataset.get_evenly_spaced_indices(_MAX_TRAINING_SAMPLES):
        depth = resize_image(dataset[index].depth, shape, Image.Resampling.NEAREST)
        total += depth
        count += depth > 0
    global_mean = total.sum() / max(count.sum(), 1)
    return np.where(count > 0, total / np.maximum(count, 1), global_mean).astype(np.float32)
