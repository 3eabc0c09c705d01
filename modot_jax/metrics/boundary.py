"""Exact-pixel boundary metrics, and the F-score. `ods` matches with a distance tolerance."""

import numpy as np

from modot_jax.metrics.depth import Metrics
from modot_jax.metrics.validation import check_shape, convert_to_mask


def boundary_metrics(predicted_mask: np.ndarray, target_mask: np.ndarray) -> Metrics:
    """Returns the exact-pixel "precision", "recall" and "f_score" of two (H, W) masks.

    A zero denominator gives 0. Raises InputError for NaN or mismatched shapes.
    """
    predicted = convert_to_mask(predicted_mask, "predicted_mask")
    target = convert_to_mask(target_mask, "target_mask")
    check_shape(predicted, target, "target_mask")
    true_positives, predicted_count, target_count = (
        int(np.count_nonzero(mask)) for mask in (predicted & target, predicted, target)
    )
    return {
        "precision": true_positives / max(predicted_count, 1),
        "recall": true_positives / max(target_count, 1),
        "f_score": 2 * true_positives / max(predicted_count + target_count, 1),
    }


def compute_f_score(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """Returns the elementwise harmonic mean, or 0 where both inputs are 0."""
    return compute_fraction(2 * precision * recall, precision + recall)


def compute_fraction(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides elementwise. A zero `denominator` is replaced with 1, so 0 / 0 is 0."""
    return numerator / np.where(denominator > 0, denominator, 1)
