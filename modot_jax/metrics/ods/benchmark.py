"""Match counts of one image at each threshold, and their reduction to ODS, OIS, AP and R50.

Counts have four columns: matched target, all target, matched predicted and all predicted pixels.
The BSDS benchmark calls them cntR, sumR, cntP and sumP.
"""

import math
from collections.abc import Sequence

import numpy as np

from modot_jax.errors import InputError
from modot_jax.metrics.boundary import compute_f_score, compute_fraction
from modot_jax.metrics.depth import Metrics
from modot_jax.metrics.ods.matching import (
    Matcher,
    PixelIndex,
    compute_disk_half_widths,
    select_min_cost_pixels,
)
from modot_jax.metrics.ods.thinning import apply_triangle_filter, suppress_non_maxima, thin_mask
from modot_jax.metrics.validation import check_shape, convert_to_mask

_INTERPOLATION_WEIGHTS = np.linspace(0, 1, 100)
_RECALL_GRID = np.arange(101) / 100


def count_matches(
    probability: np.ndarray,
    targets: Sequence[np.ndarray],
    *,
    variant: str = "classic",
    suppress: bool = True,
    max_distance: float = 0.0075,
    threshold_count: int = 99,
    known: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the (threshold_count, 4) int64 match counts of one image.

    Args:
        probability: (H, W) boundary probabilities in [0, 1].
        targets: One (H, W) mask per annotator.
        variant: "classic", or "authors", which does not smooth, round or thin, and predicts no
            pixels at thresholds <= 0.5.
        suppress: Whether to apply non-maximum suppression, which needs at least 2x2 pixels.
        max_distance: The matching radius, as a fraction of the image diagonal.
        threshold_count: The number of evenly spaced thresholds in (0, 1).
        known: (H, W) mask of the pixels to score, in both the prediction and the targets.

    Raises:
        InputError: An argument is out of range, contains NaN, or has the wrong shape.
    """
    _check_options(variant, max_distance)
    thresholds = make_thresholds(threshold_count)
    probability = _validate_probability(probability)
    target_masks = [
        _validate_mask(probability, target, f"targets[{index}]")
        for index, target in enumerate(targets)
    ]
    if not target_masks:
        raise InputError("targets is empty. Pass the boundary mask of at least one annotator.")
    if known is not None:
        known = _validate_mask(probability, known, "known")
        target_masks = [mask & known for mask in target_masks]
    is_classic = variant == "classic"
    if suppress:
        probability = _apply_suppression(probability, is_classic)

    half_widths = compute_disk_half_widths(max_distance * math.hypot(*probability.shape))
    matchers = [Matcher(mask, half_widths) for mask in target_masks]
    counts = np.zeros((threshold_count, 4), np.int64)
    counts[:, 1] = sum(matcher.rows.size for matcher in matchers)
    last_pixel_count, last_counts = 0, (0, 0, 0)
    # Descending thresholds mostly add pixels, so each matcher reuses most of its previous pairs.
    for index in np.flatnonzero(thresholds > (0 if is_classic else 0.5))[::-1]:
        # Compare in float32, where 51 / 255 equals 0.2 whatever the dtype of the input.
        mask = probability >= np.float32(thresholds[index])
        if (pixel_count := int(np.count_nonzero(mask))) != last_pixel_count:
            mask = thin_mask(mask) if is_classic else mask
            predicted = PixelIndex.from_mask(mask if known is None else mask & known)
            last_pixel_count = pixel_count
            last_counts = _count_matched_pixels(predicted, matchers, half_widths)
        counts[index, [0, 2, 3]] = last_counts
    return counts


def make_thresholds(threshold_count: int) -> np.ndarray:
    """Returns evenly spaced thresholds in (0, 1), such as 0.01 to 0.99 for a count of 99.

    Raises InputError if `threshold_count` is below 1.
    """
    if threshold_count < 1:
        raise InputError(f"threshold_count must be at least 1, not {threshold_count}.")
    return np.arange(1, threshold_count + 1) / (threshold_count + 1)


def best_counts(counts: np.ndarray) -> np.ndarray:
    """Returns the row of one image's (T, 4) counts with the max F-score.

    A tie selects the lowest threshold.
    """
    return counts[np.argmax(compute_f_score(*compute_precision_recall(counts)))]


def summarise(summed_counts: np.ndarray, summed_best_counts: np.ndarray) -> Metrics:
    """Returns "ods", "ods_threshold", "ois", "ap" and "r50" of a dataset.

    The inputs are the sums over images of the (T, 4) `count_matches` and the (4,) `best_counts`.
    """
    precision, recall = compute_precision_recall(summed_counts)
    f_scores = compute_f_score(_interpolate_curve(precision), _interpolate_curve(recall))
    best_index = np.argmax(f_scores)
    thresholds = _interpolate_curve(make_thresholds(len(summed_counts)))
    return {
        "ods": float(f_scores[best_index]),
        "ods_threshold": float(thresholds[best_index]),
        "ois": float(compute_f_score(*compute_precision_recall(summed_best_counts))),
        "ap": _compute_average_precision(precision, recall),
        "r50": _compute_r50(precision, recall),
    }


def compute_precision_recall(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (T,) precision and recall for (T, 4) counts. A zero denominator gives 0."""
    matched_target, target, matched_predicted, predicted = counts.T
    return compute_fraction(matched_predicted, predicted), compute_fraction(matched_target, target)


def _count_matched_pixels(
    predicted: PixelIndex, matchers: Sequence[Matcher], half_widths: np.ndarray
) -> tuple[int, int, int]:
    """Returns the counts of matched target, matched predicted and all predicted pixels."""
    matchings = [matcher.match_pixels(predicted) for matcher in matchers]
    pair_count = sum(int(np.count_nonzero(matching.target_match >= 0)) for matching in matchings)
    if len(matchers) == 1:
        return pair_count, pair_count, predicted.rows.size
    is_matched = np.zeros(predicted.rows.size, bool)
    for matcher, matching in zip(matchers, matchings, strict=True):
        is_matched |= select_min_cost_pixels(matcher, matching, predicted, half_widths)
    return pair_count, int(np.count_nonzero(is_matched)), is_matched.size


def _apply_suppression(probability: np.ndarray, is_classic: bool) -> np.ndarray:
    if min(probability.shape) < 2:
        raise InputError(
            f"probability has shape {probability.shape}, but non-maximum suppression needs at "
            "least 2x2 pixels. Pass suppress=False."
        )
    if not is_classic:
        return suppress_non_maxima(probability)
    # The classic toolchain stores the suppressed map as an 8-bit image.
    return np.floor(255 * suppress_non_maxima(apply_triangle_filter(probability, 1)) + 0.5) / 255


def _check_options(variant: str, max_distance: float) -> None:
    if variant not in ("classic", "authors"):
        raise InputError(f"Unknown ODS variant={variant!r}. Use classic or authors.")
    if not 0 <= max_distance <= 1:
        raise InputError(
            f"max_distance={max_distance} is outside [0, 1]. Pass a fraction of the image "
            "diagonal, such as 0.0075."
        )


def _validate_probability(probability: np.ndarray) -> np.ndarray:
    """Returns `probability` as a contiguous float32 array."""
    probability = np.asarray(probability)
    if probability.ndim != 2 or not probability.size:
        raise InputError(
            f"probability has shape {probability.shape}. Pass a non-empty (height, width) array."
        )
    min_value, max_value = float(probability.min()), float(probability.max())
    if math.isnan(min_value):
        raise InputError(
            f"probability contains {np.isnan(probability).sum()} NaN values. Replace them with "
            "values in [0, 1]."
        )
    if min_value < 0 or max_value > 1:
        raise InputError(
            f"probability must be in [0, 1], but has range [{min_value:.8g}, {max_value:.8g}]. "
            "Divide 8-bit values by 255, or apply a sigmoid to logits."
        )
    return np.ascontiguousarray(probability, np.float32)


def _validate_mask(probability: np.ndarray, values: np.ndarray, name: str) -> np.ndarray:
    mask = convert_to_mask(values, name)
    check_shape(probability, mask, name)
    return mask


def _interpolate_curve(values: np.ndarray) -> np.ndarray:
    """Returns 100 points per threshold interval. Equal endpoints give exact ties."""
    increments = np.diff(values, append=values[-1])
    return (values[:, None] + increments[:, None] * _INTERPOLATION_WEIGHTS).ravel()


def _compute_average_precision(precision: np.ndarray, recall: np.ndarray) -> float:
    # Each distinct recall uses the precision at its lowest threshold.
    recalls, first_indices = np.unique(recall, return_index=True)
    if recalls.size < 2:
        return 0.0
    samples = np.interp(_RECALL_GRID, recalls, precision[first_indices], left=0, right=0)
    return float(samples.sum() / 100)  # The BSDS benchmark sums 101 samples and divides by 100.


def _compute_r50(precision: np.ndarray, recall: np.ndarray) -> float:
    """Returns the recall at precision 0.5, or 0 if precision is always below 0.5."""
    precisions, first_indices = np.unique(precision, return_index=True)
    return float(np.interp(0.5, precisions, recall[first_indices], right=0))
