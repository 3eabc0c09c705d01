"""The structure-guided ranking loss (Xian et al., CVPR 2020), and its pixel pair samplers.

A sampler takes one (H, W) image and samples `count` pairs with replacement, so shapes are static.
The guided samplers select four points a, b, c, d, and return (a, b), (b, c) and (c, d). Only
(b, c) crosses the contour.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from modot_jax.config.schema import PairsConfig
from modot_jax.losses import Labels
from modot_jax.losses.depth import compute_log_depth, is_labeled

_EQUAL_DEPTH_RATIO = 1.03  # Two depths with a smaller ratio count as equal.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_EDGE_THRESHOLD = 0.1  # As a fraction of the image's maximum gradient magnitude.
_MIN_DISTANCE_PX = 2
_MIN_INSTANCE_AREA = 20  # In pixels.
_MAX_WEIGHTED_AREA = 3000  # In pixels. An instance's sampling weight is its area, clipped to this.
_TANGENT_RADIUS_PX = 2


class Pairs(NamedTuple):
    """Pixel pairs, as (N,) indices into the flattened image."""

    first: Array
    second: Array
    is_valid: Array  # False for all of a sampler's pairs if the image had no candidate pixel.


def compute_ranking_loss(
    predicted: Array, labels: Labels, config: PairsConfig, key: Array
) -> Array:
    """Samples pairs in each image of (B, H, W) `predicted`, and returns their mean loss."""
    keys = jax.random.split(key, len(predicted))
    pairs = jax.vmap(functools.partial(sample_pairs, config))(keys, labels)
    return jax.vmap(compute_pair_loss)(predicted, labels.depth, pairs).mean()


def compute_pair_loss(predicted: Array, target: Array, pairs: Pairs) -> Array:
    """Returns the mean loss of one image's valid pairs. A pair with an unlabeled pixel adds 0."""
    indices = jnp.stack([pairs.first, pairs.second])
    first, second = target.ravel()[indices]
    log_depth = compute_log_depth(predicted.ravel()[indices])
    is_farther = first >= _EQUAL_DEPTH_RATIO * second
    order = is_farther.astype(int) - (second >= _EQUAL_DEPTH_RATIO * first)
    log_ratio = log_depth[0] - log_depth[1]
    loss = jnp.where(order == 0, jnp.square(log_ratio), jax.nn.softplus(-order * log_ratio))
    mask = pairs.is_valid & is_labeled(first) & is_labeled(second)
    return jnp.where(mask, loss, 0).sum() / jnp.maximum(pairs.is_valid.sum(), 1)


def sample_pairs(config: PairsConfig, key: Array, labels: Labels) -> Pairs:
    """Concatenates the pairs of each enabled sampler, for the unbatched `labels` of one image."""
    keys, pairs = jax.random.split(key, 4), []
    if config.random:
        pairs.append(sample_random_pairs(keys[0], is_labeled(labels.depth), config.random))
    if config.edge:
        pairs.append(sample_edge_pairs(keys[1], labels.image, config.edge, config.reach_px))
    if config.instance:
        pairs.append(sample_instance_pairs(keys[2], labels.instances, config.instance))
    if config.boundary:
        boundary = labels.boundary & labels.boundary_valid_mask
        pairs.append(sample_boundary_pairs(keys[3], boundary, config.boundary, config.reach_px))
    return Pairs(*map(jnp.concatenate, zip(*pairs, strict=True)))


def sample_random_pairs(key: Array, valid: Array, count: int) -> Pairs:
    """Samples both pixels of each pair uniformly from those where `valid` is True."""
    first, second = _sample_pixels(key, valid, (2, count))
    return Pairs(first, second, jnp.full(count, valid.any()))


def sample_edge_pairs(key: Array, image: Array, count: int, radius_px: int) -> Pairs:
    """Samples along the Sobel gradient at the edges of an (H, W, 3) image.

    US patent 11,367,206 claims training with these pairs.
    """
    gray = (image * _LUMA_WEIGHTS).sum(-1)
    smoothed_y = gray[:-2] + 2 * gray[1:-1] + gray[2:]
    smoothed_x = gray[:, :-2] + 2 * gray[:, 1:-1] + gray[:, 2:]
    gradient_y = jnp.pad(smoothed_x[2:] - smoothed_x[:-2], 1)
    gradient_x = jnp.pad(smoothed_y[:, 2:] - smoothed_y[:, :-2], 1)
    magnitude = jnp.hypot(gradient_y, gradient_x)
    anchor_key, key = jax.random.split(key)
    is_edge = magnitude >= _EDGE_THRESHOLD * magnitude.max()
    anchors = _sample_pixels(anchor_key, is_edge, (count // 3,))
    angles = jnp.arctan2(gradient_y.ravel()[anchors], gradient_x.ravel()[anchors])
    points = _sample_line_points(key, anchors, angles, magnitude.shape, radius_px)
    return _pair_consecutive_points(points, True)


def sample_boundary_pairs(key: Array, boundary: Array, count: int, radius_px: int) -> Pairs:
    """Samples along the normals of labeled occlusion boundaries, which exclude texture edges."""
    anchor_key, key = jax.random.split(key)
    anchors = _sample_pixels(anchor_key, boundary, (count // 3,))
    angles = _compute_normal_angles(boundary, anchors)
    points = _sample_line_points(key, anchors, angles, boundary.shape, radius_px)
    return _pair_consecutive_points(points, boundary.any())


def sample_instance_pairs(key: Array, instances: Array, count: int) -> Pairs:
    """Samples two points inside an instance, then two outside it. IDs <= 0 are background."""
    pixel_count = instances.size
    ids, order = jax.lax.sort_key_val(instances.ravel(), jnp.arange(pixel_count))
    # After sorting, each instance is one contiguous range of indices.
    starts, stops = (jnp.searchsorted(ids, ids, side) for side in ("left", "right"))
    areas = stops - starts
    is_candidate = (ids > 0) & (areas >= _MIN_INSTANCE_AREA) & (areas < pixel_count)
    weights = is_candidate * jnp.minimum(_MAX_WEIGHTED_AREA / areas, 1)
    keys, shape = jax.random.split(key, 3), (2, count // 3)
    anchors = _sample_pixels(keys[0], weights, shape[1:])
    inside = starts[anchors] + jax.random.randint(keys[1], shape, 0, areas[anchors])
    outside = stops[anchors] + jax.random.randint(keys[2], shape, 0, pixel_count - areas[anchors])
    points = order[jnp.concatenate([inside, outside % pixel_count])]
    return _pair_consecutive_points(points, is_candidate.any())


def _sample_pixels(key: Array, weights: Array, shape: tuple[int, ...]) -> Array:
    """Samples flat indices in proportion to `weights`. If all weights are 0, each index is 0."""
    return jax.random.choice(key, weights.size, shape, p=weights.ravel().astype(jnp.float32))


def _compute_normal_angles(boundary: Array, anchors: Array) -> Array:
    """Returns the normal, in radians, of the principal axis of the boundary around each anchor."""
    radius = _TANGENT_RADIUS_PX
    dy, dx = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1, 1)
    y, x = jnp.divmod(anchors, boundary.shape[1])
    is_boundary = jnp.pad(boundary, radius)[y + radius + dy, x + radius + dx]
    moments = (is_boundary * 2.0 * dy * dx).sum(0), (is_boundary * (dx**2.0 - dy**2)).sum(0)
    return (jnp.arctan2(*moments) + jnp.pi) / 2


def _sample_line_points(
    key: Array, anchors: Array, angles: Array, shape: tuple[int, ...], radius_px: int
) -> Array:
    """Returns (4, N) flat indices, in order along a line through each anchor, two on each side."""
    first, second = jax.random.randint(key, (2, 2, len(anchors)), _MIN_DISTANCE_PX, radius_px + 1)
    inner, outer = jnp.minimum(first, second), jnp.maximum(first, second)
    distances = jnp.stack([-outer[0], -inner[0], inner[1], outer[1]])
    height, width = shape
    y, x = jnp.divmod(anchors, width)
    y += jnp.rint(distances * jnp.sin(angles)).astype(int)
    x += jnp.rint(distances * jnp.cos(angles)).astype(int)
    return y.clip(0, height - 1) * width + x.clip(0, width - 1)


def _pair_consecutive_points(points: Array, is_valid: Array | bool) -> Pairs:
    return Pairs(points[:-1].ravel(), points[1:].ravel(), jnp.full(points[1:].size, is_valid))
