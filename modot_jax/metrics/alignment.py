"""Aligns a prediction of unknown scale, or unknown scale and shift, to the target depth."""

import numpy as np

from modot_jax.errors import InputError
from modot_jax.metrics.validation import check_shape

# A std below this fraction of the mean is float32 rounding error, which a fit must not amplify.
_MIN_RELATIVE_STD = 2e-7


def align(predicted: np.ndarray, target: np.ndarray, method: str) -> np.ndarray:
    """Fits `predicted` on the valid pixels, and returns the full float32 map in the target's unit.

    "median" scales by the ratio of the medians. "depth" is the least-squares scale and shift, and
    can return depth <= 0. "disparity" is the same fit in 1 / depth, and can return +inf. The caller
    must clip those values.

    The scale is never negative: a constant or inverted prediction becomes the best-fit constant.
    If no pixel is valid, the result is a copy of `predicted`.

    Raises InputError for an unknown `method` or mismatched shapes.
    """
    if method not in ("median", "depth", "disparity"):
        raise InputError(f"Unknown alignment method={method!r}. Use median, depth or disparity.")
    check_shape(predicted, target)
    predicted, valid = predicted.astype(np.float32, copy=False), target > 0
    if not valid.any():
        return predicted.copy()
    if method == "median":
        return _scale_by_median(predicted, target, valid)
    if method == "depth":
        return _fit_scale_and_shift(predicted, target, valid).astype(np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        disparity = _fit_scale_and_shift(1 / predicted, 1 / target, valid)
        return np.where(disparity <= 0, np.inf, 1 / disparity).astype(np.float32)


def _scale_by_median(predicted: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    fit_mask = valid & (predicted > 0) & (predicted < np.inf)
    if not fit_mask.any():
        return np.full_like(predicted, _compute_median(target[valid]))
    return predicted * (_compute_median(target[fit_mask]) / _compute_median(predicted[fit_mask]))


def _compute_median(values: np.ndarray) -> float:
    """Partitions `values` in place at one index. `np.median` uses several, and is much slower."""
    middle = values.size // 2
    values.partition(middle)
    lower = values[middle] if values.size % 2 else values[:middle].max()
    return (float(lower) + float(values[middle])) / 2


def _fit_scale_and_shift(source: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Returns scale * `source` + shift, with the least-squares fit for which scale >= 0."""
    fit_mask = valid & np.isfinite(source)
    if not fit_mask.any():
        return np.full(source.shape, target[valid].mean(dtype=np.float64))
    x, y = source[fit_mask].astype(np.float64), target[fit_mask]
    x_mean, y_mean = x.mean(), y.mean(dtype=np.float64)
    x -= x_mean
    variance, covariance = np.mean(x * x), np.mean(x * y)
    if variance <= (_MIN_RELATIVE_STD * x_mean) ** 2 or covariance <= 0:
        return np.full(source.shape, y_mean)
    return (source - x_mean) * (covariance / variance) + y_mean
