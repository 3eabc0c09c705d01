"""Per-pixel depth losses. Arrays are (B, H, W). `target` is valid where finite and positive."""

import jax
import jax.numpy as jnp
from jax import Array

_VARIANCE_FOCUS = 0.85
_MIN_SQUARED_LOSS = 1e-13  # The square root has no finite gradient at zero.
_MIN_PREDICTION = 1e-12  # A saturated sigmoid rounds to zero, whose logarithm is -inf.
_GRADIENT_SCALE_COUNT = 4
_AFFINE_GRADIENT_WEIGHT = 0.5
_MIN_DISPERSION = 1e-5  # For values with mean 1, a smaller deviation is rounding error.


def compute_silog_loss(predicted: Array, target: Array) -> Array:
    """Returns the paper's SILog loss. Despite its name, it retains 15% of a squared scale error."""
    error, valid = _compute_log_error(predicted, target)
    count = jnp.maximum(valid.sum(), 1)
    squared = jnp.square(error).sum() / count - _VARIANCE_FOCUS * jnp.square(error.sum() / count)
    return jnp.sqrt(jnp.maximum(squared, _MIN_SQUARED_LOSS))


def compute_scale_invariant_loss(predicted: Array, target: Array) -> Array:
    """Returns the standard deviation of each image's log error, averaged over labeled images."""
    error, valid = _compute_log_error(predicted, target)
    variance = _compute_image_mean(jnp.square(error - _compute_image_mean(error, valid)), valid)
    std = jnp.sqrt(jnp.maximum(variance, _MIN_SQUARED_LOSS))
    return std.sum() / jnp.maximum(valid.any(axis=(1, 2)).sum(), 1)


def compute_affine_invariant_loss(predicted: Array, target: Array) -> Array:
    """Returns MiDaS's loss (Ranftl et al., 2020), on disparity aligned by scale and shift."""
    disparity, target_disparity, valid = _normalize_disparities(predicted, target)
    # If the scale could be negative, a prediction with reversed depth order would have zero loss.
    covariance = jnp.abs(_compute_image_mean(disparity * target_disparity, valid))
    variance = _compute_image_mean(jnp.square(disparity), valid)
    scale = covariance / jnp.where(variance > _MIN_DISPERSION**2, variance, jnp.inf)
    error = scale * disparity - target_disparity
    squared_loss = jnp.square(error).sum() / (2 * jnp.maximum(valid.sum(), 1))
    gradient_loss = compute_gradient_matching_loss(predicted, target, in_disparity=True)
    return squared_loss + _AFFINE_GRADIENT_WEIGHT * gradient_loss


def compute_gradient_matching_loss(
    predicted: Array, target: Array, in_disparity: bool = False
) -> Array:
    """Returns the mean absolute spatial gradient of the error, summed over four scales.

    The error is in log depth or, with `in_disparity`, between disparities that are scaled to the
    same mean absolute deviation.
    """
    if not in_disparity:
        return _sum_error_gradients(*_compute_log_error(predicted, target))
    # The scale is not a least-squares fit, which a network can drive to zero by predicting a
    # constant map with one outlier.
    disparity, target_disparity, valid = _normalize_disparities(predicted, target)
    mean_abs_deviation = _compute_image_mean(jnp.abs(disparity), valid)
    target_mean_abs_deviation = _compute_image_mean(jnp.abs(target_disparity), valid)
    scale = target_mean_abs_deviation / jnp.where(
        mean_abs_deviation > _MIN_DISPERSION, mean_abs_deviation, jnp.inf
    )
    return _sum_error_gradients(scale * disparity - target_disparity, valid)


def is_labeled(target: Array) -> Array:
    """Returns the mask of the finite, positive values of `target`."""
    return jnp.isfinite(target) & (target > 0)


def compute_log_depth(predicted: Array) -> Array:
    """Returns the natural logarithm, clamped so that it is finite at 0."""
    return jnp.log(jnp.maximum(predicted, _MIN_PREDICTION))


def _compute_log_error(predicted: Array, target: Array) -> tuple[Array, Array]:
    """Returns the log error, which is 0 at unlabeled pixels, and the mask of labeled pixels."""
    valid = is_labeled(target)
    # Invalid targets are replaced before the logarithm: masking afterwards gives NaN gradients.
    error = compute_log_depth(predicted) - jnp.log(jnp.where(valid, target, 1))
    return jnp.where(valid, error, 0), valid


def _normalize_disparities(predicted: Array, target: Array) -> tuple[Array, Array, Array]:
    """Returns the zero-mean predicted and target disparities, and the mask of labeled pixels.

    In each image, the prediction is divided by its mean, and the target by its range.
    """
    valid = is_labeled(target)
    target_disparity = 1 / jnp.where(valid, target, 1)
    maximum = target_disparity.max((1, 2), keepdims=True, where=valid, initial=0)
    span = maximum - target_disparity.min((1, 2), keepdims=True, where=valid, initial=jnp.inf)
    centered = target_disparity - _compute_image_mean(target_disparity, valid)
    target_disparity = centered / jnp.where(span > 0, span, jnp.inf)

    disparity = 1 / jnp.maximum(predicted, _MIN_PREDICTION)
    disparity = disparity / jnp.where(span >= 0, _compute_image_mean(disparity, valid), 1) - 1
    return jnp.where(valid, disparity, 0), jnp.where(valid, target_disparity, 0), valid


def _sum_error_gradients(error: Array, valid: Array) -> Array:
    total = jnp.zeros(())
    for _ in range(_GRADIENT_SCALE_COUNT):
        gradient_y = jnp.abs(jnp.diff(error, axis=1)) * (valid[:, 1:] & valid[:, :-1])
        gradient_x = jnp.abs(jnp.diff(error, axis=2)) * (valid[:, :, 1:] & valid[:, :, :-1])
        total += (gradient_y.sum() + gradient_x.sum()) / jnp.maximum(valid.sum(), 1)
        error, valid = error[:, ::2, ::2], valid[:, ::2, ::2]
    return total


def _compute_image_mean(values: Array, valid: Array) -> Array:
    """Returns the (B, 1, 1) means over valid pixels, with 0 for an image that has none."""
    count = jnp.maximum(valid.sum((1, 2), keepdims=True), 1)
    return jnp.where(valid, values, 0).sum((1, 2), keepdims=True) / count


def align_target_scale(predicted: Array, target: Array, has_unknown_scale: Array) -> Array:
    """Scales `target` to the mean log depth of `predicted`, where `has_unknown_scale` is True.

    Maps are (B, H, W), and `has_unknown_scale` is (B,). Any loss on the result is invariant to the
    label scale of those images.
    """
    error, valid = _compute_log_error(jax.lax.stop_gradient(predicted), target)
    factor = jnp.exp(_compute_image_mean(error, valid))
    return jnp.where(has_unknown_scale[:, None, None], factor * target, target)
