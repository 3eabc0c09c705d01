"""Detects depth discontinuities, as occlusion relations between 4-neighbors.

Sharp depth uses P2ORM's tests on pixel pairs (Qiu et al., 2020). Blurred or noisy depth spreads a
discontinuity into a ramp, where no single pair is an outlier. There, the steepest line of the ramp
is located as in Canny's detector, and the surfaces on both sides are extrapolated to that line.

The tests run on inverse depth, in which a plane is a linear function of the pixel coordinates. A
pixel's 3D point is `pixel_to_ray @ (column, row, 1)` divided by its inverse depth, so inverse depth
is 1 / planar depth for an untilted camera. Maps are (H, W) float32, with NaN at holes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from modot_jax.geometry import Camera, DepthKind
from modot_jax.labeling.noise import (
    estimate_edge_blur,
    estimate_relative_quantization,
    estimate_sensor_noise,
)

_MAX_SHARP_BLUR = 0.15  # Depth with a larger `estimate_edge_blur` uses the ramp tests.

# The assumed error of a tangent plane is this fraction of its slope, so it is largest at grazing
# angles.
_RELATIVE_SLOPE_ERROR = 0.25
# Quantization can change a pair's difference by the sum of both pixels' errors, which must stay
# below the threshold.
_ERROR_MARGIN = 1.2
# The low hysteresis threshold, relative to the high one. Without it, quantization fragments curves.
_SHARP_WEAK_FACTOR = 0.6
# A sharp curve needs max(2, min(H, W) // _SIDE_PIXELS_PER_STRONG_PIXEL) strong pixels.
_SIDE_PIXELS_PER_STRONG_PIXEL = 128

_RAMP_SIGMA_PX = 1.2
_RAMP_RADII_PX = (2.5, 5.0)  # For thin objects and for wide ramps.
_RAMP_MIN_RELATIVE_SIZE = 0.02  # Sensor and inpainting artifacts are smaller.
# A blurred curve needs `_RAMP_MIN_STRONG_PIXELS` pixels above this multiple of the threshold.
_RAMP_STRONG_FACTOR = 2.5
_RAMP_MIN_STRONG_PIXELS = 10


class OcclusionRelations(NamedTuple):
    """Per 4-neighbor pair: 1 if the first pixel occludes the second, -1 if the reverse, else 0."""

    down: np.ndarray  # (H - 1, W) int8
    right: np.ndarray  # (H, W - 1) int8

    def get_occluder_mask(self) -> np.ndarray:
        """Returns the (H, W) bool mask of the pixels that occlude a neighbor."""
        mask = np.zeros((len(self.right), self.down.shape[1]), bool)
        for view, pairs in ((mask, self.down), (mask.T, self.right.T)):
            view[:-1] |= pairs > 0
            view[1:] |= pairs < 0
        return mask

    def select_occluders(self, mask: np.ndarray) -> Self:
        """Returns only the relations whose occluder is in the (H, W) bool `mask`."""
        down = self.down * ((self.down > 0) & mask[:-1] | (self.down < 0) & mask[1:])
        right = self.right * ((self.right > 0) & mask[:, :-1] | (self.right < 0) & mask[:, 1:])
        return type(self)(down, right)

    def merge_relations(self, other: Self) -> Self:
        """Returns these relations, with those of `other` at the pairs where these are 0."""
        return type(self)(*(a + b * (a == 0) for a, b in zip(self, other, strict=True)))


def encode_relations(first_occludes: np.ndarray, second_occludes: np.ndarray) -> np.ndarray:
    """Combines two bool masks over pixel pairs into int8 relations: 1, -1 or 0."""
    return first_occludes.view(np.int8) - second_occludes.view(np.int8)


def compute_inverse_depth(depth: np.ndarray, kind: DepthKind, camera: Camera) -> np.ndarray:
    """Converts (H, W) planar or ray depth to inverse depth, as the module docstring defines it."""
    x, y, z = camera.pixel_to_ray.tolist()
    if kind == "planar":
        return _evaluate_on_grid([-value for value in z], depth.shape) / depth
    squared_length = sum(np.square(_evaluate_on_grid(axis, depth.shape)) for axis in (x, y, z))
    return np.sqrt(squared_length) / depth


def detect_discontinuities(
    depth: np.ndarray,
    inverse_depth: np.ndarray,
    camera: Camera,
    normals: np.ndarray | None,
    min_size: float,
) -> OcclusionRelations:
    """Returns the relations across discontinuities larger than `min_size`, in the unit of `depth`.

    The estimated quantization and sensor noise raise the threshold. Only the tests for sharp depth
    use the (H, W, 3) `normals`.
    """
    min_gap = inverse_depth * (min_size / depth)
    quantization = inverse_depth * estimate_relative_quantization(depth)
    noise = estimate_sensor_noise(inverse_depth, quantization)
    error = quantization / 2 + noise
    if noise or estimate_edge_blur(inverse_depth) > _MAX_SHARP_BLUR:
        return _detect_blurred_discontinuities(inverse_depth, min_gap, error)
    slopes = None if normals is None else _compute_tangent_slopes(inverse_depth, normals, camera)
    return _detect_sharp_discontinuities(inverse_depth, min_gap, error, slopes)


def _evaluate_on_grid(
    coefficients: Sequence[float | np.ndarray], shape: Sequence[int]
) -> np.ndarray:
    """Returns `coefficients @ (column, row, 1)` at each pixel. A coefficient may be (H, W)."""
    per_column, per_row, origin = coefficients
    rows, columns = (np.arange(size, dtype=np.float32) for size in shape)
    return (origin + per_row * rows[:, None]) + per_column * columns


def _compute_tangent_slopes(
    inverse_depth: np.ndarray, normals: np.ndarray, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the change in inverse depth per row and per column on each pixel's tangent plane.

    A normal's sign and length cancel. The slopes are not finite where it is zero or NaN.
    """
    x, y, z = np.ascontiguousarray(np.moveaxis(normals, 2, 0), np.float32)
    with np.errstate(all="ignore"):
        per_column, per_row, origin = (
            a * x + b * y + c * z for a, b, c in camera.pixel_to_ray.T.tolist()
        )
        scale = inverse_depth / _evaluate_on_grid((per_column, per_row, origin), x.shape)
        return per_row * scale, per_column * scale


def _apply_hysteresis(weak: np.ndarray, strong: np.ndarray, min_strong_count: int) -> np.ndarray:
    """Returns the 8-connected components of `weak` with at least `min_strong_count` in `strong`."""
    components, count = ndimage.label(weak, np.ones((3, 3)))
    is_kept = np.bincount(components[strong & weak], minlength=count + 1) >= min_strong_count
    result = np.zeros_like(weak)
    result[weak] = is_kept[components[weak]]
    return result


def _detect_sharp_discontinuities(
    inverse_depth: np.ndarray,
    min_gap: np.ndarray,
    error: np.ndarray,
    slopes: tuple[np.ndarray, np.ndarray] | None,
) -> OcclusionRelations:
    """Applies P2ORM's tests. All arguments are in units of inverse depth."""
    row_slopes, column_slopes = (None, None) if slopes is None else (slopes[0], slopes[1].T)
    down = _classify_vertical_pairs(inverse_depth, min_gap, error, row_slopes)
    right = _classify_vertical_pairs(inverse_depth.T, min_gap.T, error.T, column_slopes)
    weak, strong = (OcclusionRelations(a, b.T) for a, b in zip(down, right, strict=True))
    min_strong_count = max(2, min(inverse_depth.shape) // _SIDE_PIXELS_PER_STRONG_PIXEL)
    return weak.select_occluders(
        _apply_hysteresis(weak.get_occluder_mask(), strong.get_occluder_mask(), min_strong_count)
    )


@np.errstate(invalid="ignore", over="ignore")  # A normal perpendicular to its ray has slope inf.
def _classify_vertical_pairs(
    inverse_depth: np.ndarray, min_gap: np.ndarray, error: np.ndarray, slopes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (H - 1, W) weak and strong relations between each pixel and the one below it."""
    difference = inverse_depth[1:] - inverse_depth[:-1]
    sign, magnitude = np.sign(difference), np.abs(difference)

    # Each pixel's slope is a one-sided difference away from the pair, multiplied by `sign`.
    upper_slope, lower_slope = np.full_like(difference, np.nan), np.full_like(difference, np.nan)
    upper_slope[1:], lower_slope[:-1] = difference[:-1] * sign[1:], difference[1:] * sign[:-1]
    if slopes is not None:
        # Normals resolve faces one pixel wide. Smoothed normals can be wrong, so use the max slope.
        upper_slope = np.fmax(upper_slope, slopes[:-1] * sign)
        lower_slope = np.fmax(lower_slope, slopes[1:] * sign)
    max_slope, min_slope = np.fmax(upper_slope, lower_slope), np.fmin(upper_slope, lower_slope)

    pair_error = _ERROR_MARGIN * (error[1:] + error[:-1])
    threshold = np.sqrt(min_gap[1:] * min_gap[:-1]) + pair_error
    # The minimum of the depth difference (order 0) and the distance between the tangent planes
    # along the middle ray (order 1).
    gap = np.minimum(magnitude, magnitude - (max_slope + min_slope) / 2)
    # Order 1: tangent planes that intersect between the two rays form a crease, not an occlusion.
    is_disjoint = magnitude - max_slope > _RELATIVE_SLOPE_ERROR * max_slope + pair_error
    upper_occludes, lower_occludes = is_disjoint & (difference < 0), is_disjoint & (difference > 0)
    weak, strong = gap > _SHARP_WEAK_FACTOR * threshold, gap > threshold
    return (
        encode_relations(weak & upper_occludes, weak & lower_occludes),
        encode_relations(strong & upper_occludes, strong & lower_occludes),
    )


def _detect_blurred_discontinuities(
    inverse_depth: np.ndarray, min_gap: np.ndarray, error: np.ndarray
) -> OcclusionRelations:
    """Applies the ramp tests. All arguments are in units of inverse depth."""
    smoothed = _smooth_valid_pixels(inverse_depth)
    grad_y, grad_x = _compute_gradient(smoothed)
    (grad_yy, grad_xy), (_, grad_xx) = _compute_gradient(grad_y), _compute_gradient(grad_x)
    # The second derivative along the gradient crosses zero where a ramp is steepest.
    curvature = grad_y * (grad_y * grad_yy + 2 * grad_x * grad_xy) + grad_x**2 * grad_xx
    threshold = np.maximum(min_gap, _RAMP_MIN_RELATIVE_SIZE * inverse_depth) + 2 * error
    is_steep = grad_y**2 + grad_x**2 > np.square(threshold / (2 * max(_RAMP_RADII_PX)))
    crossings = OcclusionRelations(
        _find_zero_crossings(smoothed, curvature), _find_zero_crossings(smoothed.T, curvature.T).T
    )

    pixels = np.nonzero(crossings.get_occluder_mask() & is_steep)
    directions = np.stack([grad_y[pixels], grad_x[pixels]])
    directions /= np.hypot(*directions)
    centers = np.stack(pixels) - directions / 2
    gaps = [_measure_gap(smoothed, centers, radius * directions) for radius in _RAMP_RADII_PX]
    # Inpainting leaves false discontinuities along the image border, so require a margin from it.
    border_distance = np.minimum(centers, np.array(inverse_depth.shape)[:, None] - 1 - centers)
    has_margin = (border_distance >= 2 * max(_RAMP_RADII_PX) * np.abs(directions) - 1).all(0)
    strength = np.zeros_like(inverse_depth)
    strength[pixels] = has_margin * np.fmax.reduce(gaps) / threshold[pixels]
    return crossings.select_occluders(
        _apply_hysteresis(strength > 1, strength > _RAMP_STRONG_FACTOR, _RAMP_MIN_STRONG_PIXELS)
    )


def _smooth_valid_pixels(inverse_depth: np.ndarray) -> np.ndarray:
    """Applies a normalized Gaussian convolution. Holes have zero weight, and remain NaN."""
    is_hole = np.isnan(inverse_depth)

    def blur_image(image: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(image, _RAMP_SIGMA_PX, mode="nearest", truncate=2.5)

    if not is_hole.any():
        return blur_image(inverse_depth)
    weights = blur_image((~is_hole).astype(np.float32))
    weights[is_hole] = np.nan
    return blur_image(np.where(is_hole, np.float32(0), inverse_depth)) / weights


def _compute_gradient(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the central differences along y and x, with edge padding."""
    padded = np.pad(image, 1, "edge")
    return (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 2, (padded[1:-1, 2:] - padded[1:-1, :-2]) / 2


def _find_zero_crossings(inverse_depth: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Returns the relations of vertical pairs in which only the nearer pixel has curvature < 0."""
    concave, convex = curvature < 0, curvature >= 0
    return encode_relations(
        concave[:-1] & convex[1:] & (inverse_depth[:-1] > inverse_depth[1:]),
        concave[1:] & convex[:-1] & (inverse_depth[1:] > inverse_depth[:-1]),
    )


def _measure_gap(inverse_depth: np.ndarray, centers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the difference across (2, N) `centers` ± `offsets`, minus the surface slope."""
    outer_far, far, near, outer_near = (
        ndimage.map_coordinates(inverse_depth, centers + factor * offsets, order=1, cval=np.nan)
        for factor in (-2, -1, 1, 2)
    )
    max_slope = np.maximum(np.fmax(outer_near - near, far - outer_far), 0)
    return near - far - 2 * max_slope
