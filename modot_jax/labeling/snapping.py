"""Aligns a sensor's depth discontinuities with the contours of a segmentation.

A depth sensor's edges are blurred and offset by several pixels. Segment contours are localized
accurately, but only some of them are occlusions. Combining the two gives sharp depth labels and
occlusion boundaries.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

_EDGE_ERROR_FRACTION = 0.0125  # Of the image's short side: 6 pixels at the Kinect's height of 480.
_MIN_LOG_DISCONTINUITY = 0.06
_MAX_CONTACT_LOG_DIFFERENCE = 0.03


class SnappedLabels(NamedTuple):
    """The (H, W) depth and boundary labels from `snap_depth_to_segments`."""

    depth: np.ndarray  # float32; 0 where there is no reliable label.
    boundary: np.ndarray  # bool: the nearer pixel of each occluding pair of 4-neighbors.
    boundary_valid_mask: np.ndarray  # bool


def snap_depth_to_segments(depth: np.ndarray, segment_ids: np.ndarray) -> SnappedLabels:
    """Returns labels from (H, W) `depth`, which is 0 where missing, and (H, W) segment ids.

    Id 0 is unlabeled. A contour is a boundary if the depth of its two segments differs by over 6%,
    and a non-boundary if by under 3%. The boundary label is invalid between these thresholds. Both
    labels are invalid near a depth discontinuity that has no contour.
    """
    radius = max(_EDGE_ERROR_FRACTION * min(depth.shape), 1)
    segment_ids = _fill_narrow_gaps(segment_ids, radius / 2)
    contour_distance = _compute_distance(_mark_pairs(segment_ids, np.not_equal))
    log_depth = np.log(np.where(depth > 0, depth, np.nan))
    interior = np.where(contour_distance >= radius, log_depth, np.nan)
    extended = _extend_segments(interior, segment_ids, 3 * radius)
    # A segment without interior pixels uses the sensor depth for the occlusion test.
    estimate = np.where(np.isnan(extended), log_depth, extended)
    pairs = np.stack([segment_ids, estimate], -1)
    boundary = _mark_pairs(pairs, _is_occluding)
    boundary_distance = _compute_distance(boundary)

    size = 2 * round(radius / 2) + 1
    smooth = np.nan_to_num(np.where(boundary_distance < radius, estimate, log_depth))
    detail = smooth - ndimage.gaussian_filter(smooth, radius)  # Zero on a slanted plane.
    # Thresholding only the gradient of `detail` would select a wide band around each boundary.
    ranges = [ndimage.morphological_gradient(x, size) for x in (smooth, detail)]
    is_steep = np.minimum(*ranges) > _MIN_LOG_DISCONTINUITY
    is_unexplained = _compute_distance(is_steep & (boundary_distance > radius)) <= radius / 2
    snapped = np.where(boundary_distance < radius, extended, log_depth)
    snapped[is_unexplained] = np.nan
    is_small_discontinuity = _mark_pairs(
        pairs, functools.partial(_is_occluding, min_log_difference=_MAX_CONTACT_LOG_DIFFERENCE)
    )
    is_ambiguous = _compute_distance(is_small_discontinuity) <= radius / 2
    is_ambiguous |= is_unexplained | np.isnan(log_depth)
    is_valid = (boundary_distance <= radius / 2 + 1) | ~is_ambiguous
    # Registration leaves a blank image border, which is a separate segment.
    margin = round(2 * radius)
    is_valid &= np.pad(np.ones(np.subtract(depth.shape, 2 * margin).clip(0), bool), margin)
    boundary &= is_valid
    return SnappedLabels(np.nan_to_num(np.exp(snapped)).astype(np.float32), boundary, is_valid)


def _is_occluding(
    pixel: np.ndarray, neighbor: np.ndarray, min_log_difference: float = _MIN_LOG_DISCONTINUITY
) -> np.ndarray:
    """Returns where `pixel` occludes `neighbor`. Both are (..., 2): segment id and log depth."""
    difference = neighbor - pixel
    return (difference[..., 0] != 0) & (difference[..., 1] > min_log_difference)


def _mark_pairs(
    values: np.ndarray, predicate: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns the (H, W) pixels for which `predicate(pixel, neighbor)` holds for a 4-neighbor."""
    mask = np.zeros(values.shape[:2], bool)
    for first, second in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        mask[first] |= predicate(values[first], values[second])
        mask[second] |= predicate(values[second], values[first])
    return mask


def _compute_distance(mask: np.ndarray) -> np.ndarray:
    """Returns each pixel's distance to `mask`, which is infinite if `mask` is empty."""
    return ndimage.distance_transform_edt(~mask) if mask.any() else np.full(mask.shape, np.inf)


def _fill_narrow_gaps(segment_ids: np.ndarray, max_half_width: float) -> np.ndarray:
    """Fills the narrow unlabeled gaps between annotated polygons with the nearest segment id."""
    distance, nearest = ndimage.distance_transform_edt(segment_ids == 0, return_indices=True)
    is_wide = _compute_distance(distance > max_half_width) <= max_half_width + 1
    return np.where(is_wide, segment_ids, segment_ids[tuple(nearest)])


def _extend_segments(
    values: np.ndarray, segment_ids: np.ndarray, max_distance: float
) -> np.ndarray:
    """Replaces each NaN by the nearest value of its own segment within `max_distance` pixels."""
    extended = values.copy()
    indices = np.unique(segment_ids, return_inverse=True)[1] + 1
    for index, box in enumerate(ndimage.find_objects(indices), start=1):
        is_inside = indices[box] == index
        if (is_source := is_inside & ~np.isnan(values[box])).any():
            distance, nearest = ndimage.distance_transform_edt(~is_source, return_indices=True)
            is_target = is_inside & (distance <= max_distance)
            extended[box][is_target] = values[box][tuple(nearest)][is_target]
    return extended
