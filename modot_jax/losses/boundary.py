"""Losses that use boundary labels.

All arrays are (B, H, W). Each loss is a mean over the batch's pixels where `valid_mask` is True.
"""

import jax
import jax.numpy as jnp
from jax import Array

_EXTRA_BACKGROUND_WEIGHT = 1.1  # In the authors' code, though not in their paper.
_RELATIVE_TOLERANCE = 1e-6  # A few float32 ULPs.


def compute_balanced_cross_entropy(
    logits: Array, boundary: Array, valid_mask: Array, background_weight: float
) -> Array:
    """Returns the cross-entropy, with each class weighted by the other's fraction of the pixels.

    `background_weight` is the paper's lambda.
    """
    boundary_fraction = _compute_masked_mean(boundary, valid_mask)
    positive_loss = (1 - boundary_fraction) * jax.nn.softplus(-logits)
    negative_weight = _EXTRA_BACKGROUND_WEIGHT * background_weight * boundary_fraction
    negative_loss = negative_weight * jax.nn.softplus(logits)
    return _compute_masked_mean(jnp.where(boundary, positive_loss, negative_loss), valid_mask)


def compute_obdc_loss(depth: Array, boundary: Array, valid_mask: Array) -> Array:
    """Returns OBDCL, which penalizes a depth difference below 1 model unit across a boundary."""
    above, below, left, right = _get_neighbors(depth)
    vertical, horizontal = _compute_difference(below, above), _compute_difference(right, left)
    difference = jnp.minimum(jnp.minimum(vertical, horizontal), 1)
    return _compute_masked_mean(boundary * (1 - difference), valid_mask)


def compute_smoothness_loss(depth: Array, boundary: Array, valid_mask: Array) -> Array:
    """Penalizes the depth differences between each non-boundary pixel and its four neighbors."""
    differences = sum(_compute_difference(depth, neighbor) for neighbor in _get_neighbors(depth))
    return _compute_masked_mean(~boundary * differences, valid_mask)


def _compute_masked_mean(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0).sum(dtype=jnp.float32) / jnp.maximum(mask.sum(), 1)


def _get_neighbors(depth: Array) -> tuple[Array, Array, Array, Array]:
    """Returns each pixel's upper, lower, left and right neighbor, with zero padding."""
    padded = jnp.pad(depth, ((0, 0), (1, 1), (1, 1)))
    return padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]


def _compute_difference(first: Array, second: Array) -> Array:
    """Returns |first - second|, with zero value and gradient where it is within rounding error.

    Upsampled depth repeats at the image border. XLA's fused arithmetic leaves a rounding error
    there whose sign differs between uses, which would add several percent of gradient noise.
    """
    difference = first - second
    return jnp.where(jnp.abs(difference) > _RELATIVE_TOLERANCE * first, jnp.abs(difference), 0)
