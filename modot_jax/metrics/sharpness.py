"""Sharpness of predicted depth at the target's discontinuities: boundary F1 and flying pixels."""

import numpy as np

from modot_jax.metrics.alignment import align
from modot_jax.metrics.boundary import compute_f_score, compute_fraction
from modot_jax.metrics.validation import check_shape

_OCCLUSION_RATIOS = np.linspace(1.05, 1.25, 10).tolist()
_WINDOW_PX = 7
_DISCONTINUITY_RATIO = 1.1
_SURFACE_TOLERANCE = 0.03


def boundary_f1(predicted: np.ndarray, target: np.ndarray) -> float:
    """Returns Depth Pro's scale-invariant boundary F1 (Bochkovskii et al., 2024), in [0, 1].

    Both maps are (H, W) depth, not inverse depth. Neighbor pairs that include an invalid pixel are
    excluded. Raises InputError for mismatched shapes.
    """
    check_shape(predicted, target)
    valid = target > 0
    direction_counts = []
    for first, second in ((np.s_[:, :-1], np.s_[:, 1:]), (np.s_[:-1], np.s_[1:])):
        both_valid = valid[first] & valid[second]
        for near, far in ((first, second), (second, first)):
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                ratios = predicted[far] / predicted[near], target[far] / target[near]
            direction_counts.append(_count_occlusions(*ratios, both_valid))
    true_positives, predicted_count, target_count = np.stack(direction_counts, axis=1)
    precision = compute_fraction(true_positives, predicted_count).mean(axis=0)
    recall = compute_fraction(true_positives, target_count).mean(axis=0)
    return float(np.average(compute_f_score(precision, recall), weights=_OCCLUSION_RATIOS))


def floating_points(predicted: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (H, W) bool masks of the valid pixels at a discontinuity, and the flying pixels.

    A pixel at a discontinuity is flying if its median-aligned prediction is between the min and max
    target depth of its 7x7 window, and more than 3% from every target depth in that window.
    Raises InputError for mismatched shapes.
    """
    aligned, valid = align(predicted, target, "median"), target > 0
    padded = np.pad(np.where(valid, target, np.nan), _WINDOW_PX // 2, constant_values=np.nan)
    min_depth, max_depth = _reduce_windows(np.fmin, padded), _reduce_windows(np.fmax, padded)
    at_discontinuity = valid & (max_depth > _DISCONTINUITY_RATIO * min_depth)

    # Most pixels match their own target depth, so only the remainder need a window search.
    is_flying = at_discontinuity & (aligned > min_depth) & (aligned < max_depth)
    is_flying &= ~_is_on_surface(aligned, target)
    rows, columns = np.nonzero(is_flying)
    depth, window_starts = aligned[rows, columns], rows * padded.shape[1] + columns
    on_surface = np.zeros(depth.shape, bool)
    for dy, dx in np.ndindex(_WINDOW_PX, _WINDOW_PX):
        offset = dy * padded.shape[1] + dx
        on_surface |= _is_on_surface(depth, padded.ravel()[offset:][window_starts])
    is_flying[rows, columns] = ~on_surface
    return at_discontinuity, is_flying


def _is_on_surface(depth: np.ndarray, surface_depth: np.ndarray) -> np.ndarray:
    return np.abs(depth - surface_depth) <= _SURFACE_TOLERANCE * surface_depth


def _count_occlusions(
    predicted_ratio: np.ndarray, target_ratio: np.ndarray, valid: np.ndarray
) -> np.ndarray:
    """Returns (3, 10) true positive, predicted and target counts at `_OCCLUSION_RATIOS`."""
    min_ratio = _OCCLUSION_RATIOS[0]
    indices = np.flatnonzero(valid & ((predicted_ratio > min_ratio) | (target_ratio > min_ratio)))
    predicted, target = predicted_ratio.ravel()[indices], target_ratio.ravel()[indices]
    return np.array(
        [
            [np.count_nonzero(ratios > threshold) for threshold in _OCCLUSION_RATIOS]
            for ratios in (np.minimum(predicted, target), predicted, target)
        ]
    )


def _reduce_windows(reducer: np.ufunc, padded: np.ndarray) -> np.ndarray:
    """Applies a min or max `reducer` to each 7x7 window, through windows of 2, 4 and 7 pixels."""
    for shift in (1, 2, 3):
        padded = reducer(padded[:-shift], padded[shift:])
        padded = reducer(padded[:, :-shift], padded[:, shift:])
    return padded
