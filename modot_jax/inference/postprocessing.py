"""Operations on the network's maps: flip blending, camera correction, sharpening and filtering.

Sharpening moves each blurred depth discontinuity onto the predicted occlusion boundary. It
extrapolates the surfaces on both sides from outside the blur to the boundary, and each pixel takes
the depth of the surface on its side. Names that end in `_px` are in pixels of the network's input.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

from modot_jax.geometry import DepthKind
from modot_jax.inference.preprocessing import ResolvedCamera
from modot_jax.io.intrinsics import ImageSize
from modot_jax.io.resize import resize_image

# Sharpening.
_SLOPE_BASELINE_PX = 2.0
_RIDGE_EXPONENT = 10  # Predicted boundaries are wide; the exponent isolates the ridge.
# The sharpening strength rises linearly from 0 to 1 over each of these two ranges.
_PROBABILITY_RANGE = (0.5, 0.9)
_LOG_DISCONTINUITY_RANGE = (0.02, 0.04)
_KERNEL_OFFSETS_PX = np.arange(-5, 6, dtype=np.float32)
_GAUSSIAN_KERNEL = np.exp(-0.5 * (_KERNEL_OFFSETS_PX / 1.1) ** 2)
_EPSILON = 1e-20

# The flying-pixel filter.
_WINDOW_RADIUS_STRIDES = 1.5  # In multiples of `output_stride`.
_MIN_BOUNDARY_PROBABILITY = 0.3
_MIN_DISCONTINUITY_RATIO = 1.08
_MIN_SURFACE_GAP_RATIO = 1.025  # Between a flying pixel's depth and that of each surface.
# The depth range within one network pixel, as a fraction of the discontinuity. A floor plane
# adjacent to a discontinuity has a smaller range.
_MIN_LOCAL_RANGE_FRACTION = 0.08
_MAX_REMOVED_FRACTION = 0.099


def blend_flipped_depth(depth: np.ndarray, flipped_depth: np.ndarray) -> np.ndarray:
    """Blends the (H, W) depth of an image and that of its horizontal flip, as the paper does.

    `flipped_depth` is in the flipped orientation. The weights are equal in the center. The left
    5% of the width uses only `flipped_depth`, and the right 5% only `depth`.
    """
    x = np.linspace(0, 1, depth.shape[1], dtype=np.float32)
    left_mask = 1 - np.clip(20 * (x - 0.05), 0, 1)
    weight = (1 - left_mask + left_mask[::-1]) / 2
    return weight * depth + (1 - weight) * flipped_depth[:, ::-1]


def apply_fov_correction(
    depth: np.ndarray, kind: DepthKind, resolved_camera: ResolvedCamera
) -> np.ndarray:
    """Converts (H, W) depth of `kind` from the training camera to `resolved_camera`.

    The correction factor applies to planar depth, so ray depth is converted and converted back.
    """
    camera, factor = resolved_camera.camera, resolved_camera.correction
    if factor == 1:
        return depth
    training_camera = dataclasses.replace(camera, fx=camera.fx / factor, fy=camera.fy / factor)
    planar_depth = training_camera.convert_depth(depth, kind, "planar") * np.float32(factor)
    return camera.convert_depth(planar_depth, "planar", kind)


def sharpen_depth(
    depth: np.ndarray, boundary: np.ndarray, size: ImageSize, output_stride: int
) -> np.ndarray:
    """Resizes (H, W) `depth` to `size`, with one-pixel discontinuities at the boundaries.

    `boundary` has (H, W) probabilities. A discontinuity is assumed to be blurred over
    `output_stride` pixels on each side. Away from boundaries, the result is a bilinear resize.
    """
    near_depth, far_depth, edge_distance_px = (
        resize_image(np.asarray(x), size) for x in estimate_surfaces(depth, boundary, output_stride)
    )
    return np.where(edge_distance_px > 0, far_depth, near_depth)


@jax.jit
def estimate_surfaces(depth: Array, boundary: Array, blur_px: int) -> tuple[Array, Array, Array]:
    """Returns the near surface's depth, the far surface's, and the distance to the discontinuity.

    All arrays are (H, W). The distance is in pixels, and is positive on the far side.
    """
    log_depth = jnp.log(jnp.maximum(depth, _EPSILON))
    weights = boundary**_RIDGE_EXPONENT + _EPSILON
    gradient = _compute_first_moments(log_depth)
    weight_sum = _filter_separable(weights, _GAUSSIAN_KERNEL, _GAUSSIAN_KERNEL)
    direction = gradient / (jnp.linalg.norm(gradient, axis=0) + _EPSILON)
    # A boundary marks the nearer pixel, so the discontinuity is half a pixel beyond the ridge.
    edge_distance_px = -(_compute_first_moments(weights) * direction).sum(0) / weight_sum - 0.5
    near_offset = -_compute_surface_offset(-log_depth, -direction, blur_px + edge_distance_px)
    far_offset = _compute_surface_offset(log_depth, direction, blur_px - edge_distance_px)
    ridge_probability = (
        _filter_separable(weights * boundary, _GAUSSIAN_KERNEL, _GAUSSIAN_KERNEL) / weight_sum
    )
    strength = _normalize_to_range(ridge_probability, *_PROBABILITY_RANGE)
    strength *= _normalize_to_range(far_offset - near_offset, *_LOG_DISCONTINUITY_RANGE)
    near_depth = depth * jnp.exp(strength * near_offset)
    far_depth = depth * jnp.exp(strength * far_offset)
    return near_depth, far_depth, edge_distance_px


def _compute_surface_offset(values: Array, direction: Array, distance_px: Array) -> Array:
    """Extrapolates the surface at `distance_px` along `direction` back to each pixel.

    Returns its nonnegative offset from `values`, which is 0 where `values` is linear.
    """
    grid = jnp.indices(values.shape, jnp.float32)

    def sample_values(offset_px: Array) -> Array:
        return map_coordinates(values, list(grid + offset_px * direction), 1, "nearest")

    distance_px = jnp.maximum(distance_px, 0)
    difference = sample_values(distance_px + _SLOPE_BASELINE_PX) - sample_values(distance_px)
    slope = jnp.maximum(difference, 0) / _SLOPE_BASELINE_PX
    # The midpoint sample handles objects that are thinner than `distance_px`.
    surface = jnp.maximum(sample_values(distance_px), sample_values(distance_px / 2))
    return jnp.maximum(surface - slope * distance_px - values, 0)


def _compute_first_moments(values: Array) -> Array:
    """Returns (2, H, W): the vertical and horizontal first moments in a Gaussian window."""
    moment_kernel = _GAUSSIAN_KERNEL * _KERNEL_OFFSETS_PX
    vertical = _filter_separable(values, moment_kernel, _GAUSSIAN_KERNEL)
    horizontal = _filter_separable(values, _GAUSSIAN_KERNEL, moment_kernel)
    return jnp.stack([vertical, horizontal])


def _filter_separable(values: Array, kernel_y: np.ndarray, kernel_x: np.ndarray) -> Array:
    (height, width), padded = values.shape, jnp.pad(values, len(kernel_y) // 2, "edge")
    padded = jnp.asarray(sum(tap * padded[i : i + height] for i, tap in enumerate(kernel_y)))
    return jnp.asarray(sum(tap * padded[:, i : i + width] for i, tap in enumerate(kernel_x)))


def _normalize_to_range(values: Array, low: float, high: float) -> Array:
    return jnp.clip((values - low) / (high - low), 0, 1)


def find_flying_pixels(
    depth: np.ndarray, boundary: np.ndarray | None, network_size: ImageSize, output_stride: int
) -> np.ndarray:
    """Returns an (H, W) mask of the pixels whose planar `depth` lies between two surfaces.

    They lie on the steep part of a discontinuity that is near a `boundary` or, if that is None, of
    any discontinuity. At a small `network_size`, most pixels qualify. The mask is then limited to
    `_MAX_REMOVED_FRACTION` of the pixels: those farthest in depth from both neighbors.
    """
    from scipy import ndimage  # Slow to import.

    scales = [
        max(side / network_side, 1)
        for side, network_side in zip(depth.shape, network_size, strict=True)
    ]
    local_window, window = (
        [2 * math.ceil(radius_px * scale) + 1 for scale in scales]
        for radius_px in (1, _WINDOW_RADIUS_STRIDES * output_stride)
    )
    near, far = ndimage.minimum_filter(depth, window), ndimage.maximum_filter(depth, window)
    is_flying = (depth > near * _MIN_SURFACE_GAP_RATIO) & (depth * _MIN_SURFACE_GAP_RATIO < far)
    is_flying &= far > near * _MIN_DISCONTINUITY_RATIO
    local_min = ndimage.minimum_filter(depth, local_window)
    local_max = ndimage.maximum_filter(depth, local_window)
    is_flying &= local_max - local_min > _MIN_LOCAL_RANGE_FRACTION * (far - near)
    if boundary is not None:
        is_flying &= ndimage.maximum_filter(boundary >= _MIN_BOUNDARY_PROBABILITY, window)
    excess_count = np.count_nonzero(is_flying) - int(_MAX_REMOVED_FRACTION * depth.size)
    if excess_count > 0:
        values = depth[is_flying]
        gaps = np.minimum(values / local_min[is_flying], local_max[is_flying] / values)
        kept_indices = np.argpartition(gaps, excess_count - 1)[:excess_count]
        is_flying.flat[np.flatnonzero(is_flying)[kept_indices]] = False
    return is_flying
