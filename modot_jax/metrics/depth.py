"""The standard depth errors and the ordinal error, over pixels with positive target depth."""

import math

import numpy as np

from modot_jax.metrics.validation import check_shape

Metrics = dict[str, float]

# At this size, a block's temporary arrays fit in the CPU cache and its float32 sums are accurate.
_BLOCK_PIXELS = 1 << 16


def depth_metrics(predicted: np.ndarray, target: np.ndarray) -> Metrics:
    """Returns abs_rel, sq_rel, rmse, rmse_log, log10, silog and delta1 to delta3 of (H, W) depth.

    `rmse` and `sq_rel` are in the unit of the depth. `predicted` must be positive and finite at
    valid pixels. Returns {} if no pixel is valid. Raises InputError for mismatched shapes.
    """
    check_shape(predicted, target)
    predicted, target = predicted.ravel(), target.ravel()
    block_sums = []
    for start in range(0, target.size, _BLOCK_PIXELS):
        block = slice(start, start + _BLOCK_PIXELS)
        valid = target[block] > 0
        if valid.all():
            block_sums.append(_sum_errors(predicted[block], target[block]))
        elif valid.any():
            block_sums.append(_sum_errors(predicted[block][valid], target[block][valid]))
    if not block_sums:
        return {}

    sums = {name: np.array([row[name] for row in block_sums], np.float64) for name in block_sums[0]}
    pixel_counts = sums["pixel_count"]
    means = {name: float(values.sum() / pixel_counts.sum()) for name, values in sums.items()}
    between_block_variance = np.average(
        (sums["log"] / pixel_counts - means["log"]) ** 2, weights=pixel_counts
    )
    log_variance = means["centered_log_squared"] + float(between_block_variance)
    return {
        "abs_rel": means["abs_rel"],
        "sq_rel": means["sq_rel"],
        "rmse": math.sqrt(means["squared"]),
        "rmse_log": math.sqrt(log_variance + means["log"] ** 2),
        "log10": means["abs_log"] / math.log(10),
        "silog": 100 * math.sqrt(log_variance),
        **{name: means[name] for name in ("delta1", "delta2", "delta3")},
    }


def ordinal_error(
    predicted: np.ndarray,
    target: np.ndarray,
    pair_count: int = 50_000,
    target_tolerance: float = 0.03,
    predicted_tolerance: float = 0.03,
    seed: int = 0,
) -> float:
    """Returns the percentage of random valid pixel pairs with the wrong ordinal relation.

    The relation is nearer, equal or farther. Two depths are equal if their ratio is below
    1 + tolerance. Returns NaN if no pixel is valid. Raises InputError for mismatched shapes.
    """
    check_shape(predicted, target)
    valid_indices = np.flatnonzero(target > 0)
    if not valid_indices.size:
        return math.nan
    generator = np.random.default_rng(seed)
    pairs = valid_indices[generator.integers(valid_indices.size, size=(2, pair_count))]
    predicted_order = _compare_depths(predicted.ravel()[pairs], predicted_tolerance)
    target_order = _compare_depths(target.ravel()[pairs], target_tolerance)
    return 100 * float(np.mean(predicted_order != target_order))


def _sum_errors(predicted: np.ndarray, target: np.ndarray) -> dict[str, float]:
    error = np.abs(predicted - target)
    relative_error = error / target
    ratio = predicted / target
    log_error = np.log(ratio)
    log_sum = log_error.sum()
    max_ratio = np.maximum(ratio, target / predicted)
    return {
        "pixel_count": target.size,
        "abs_rel": relative_error.sum(),
        "sq_rel": (relative_error * error).sum(),
        "squared": np.square(error).sum(),
        "log": log_sum,
        "abs_log": np.abs(log_error).sum(),
        # Centered, because E[x²] - E[x]² cancels catastrophically if only the scale is wrong.
        "centered_log_squared": np.square(log_error - log_sum / target.size).sum(),
        **{f"delta{power}": int(np.count_nonzero(max_ratio < 1.25**power)) for power in (1, 2, 3)},
    }


def _compare_depths(pairs: np.ndarray, tolerance: float) -> np.ndarray:
    """For (2, N) depths, returns 1 where the first is farther, -1 where it is nearer, else 0."""
    first, second = pairs.astype(np.float64)
    return (first >= second * (1 + tolerance)).astype(np.int8) - (second >= first * (1 + tolerance))
