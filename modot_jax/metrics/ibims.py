"""The depth boundary, planarity and directed depth errors of iBims-1 (Koch et al., 2018).

Maps are (H, W). The error functions raise InputError for mismatched shapes, or NaN in a mask.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree
from skimage.feature import canny

from modot_jax.geometry import Camera
from modot_jax.metrics.depth import Metrics
from modot_jax.metrics.validation import check_shape, convert_to_mask

_MAX_EDGE_DISTANCE_PX = 10.0
_MIN_PLANE_FRACTION = 0.05
_REFERENCE_DEPTH_METERS = 3.0


def depth_edges(depth: np.ndarray, thresholds: tuple[float, float] = (0.15, 0.3)) -> np.ndarray:
    """Returns the (H, W) bool Canny edges of depth normalized to [0, 1].

    `thresholds` are absolute gradient magnitudes. Zero and non-finite depth is missing.
    """
    valid = np.isfinite(depth) & (depth != 0)
    values = depth[valid]
    if not values.size or values.min() == values.max():
        return np.zeros(depth.shape, bool)
    # As in Koch et al.'s script, the blur propagates NaN, so missing depth has no edge around it.
    shifted = np.where(valid, depth - values.min(), np.nan).astype(np.float32, copy=False)
    return canny(shifted / np.nanmax(shifted), math.sqrt(2), *thresholds)


def compute_boundary_errors(predicted: np.ndarray, target_edges: np.ndarray) -> Metrics:
    """Returns "dbe_accuracy" and "dbe_completeness" of `predicted` depth's edges, in pixels.

    Returns {} if `target_edges` is empty.
    """
    target_edges = convert_to_mask(target_edges, "target_edges")
    check_shape(predicted, target_edges, "target_edges")
    if not target_edges.any():
        return {}
    detected, target = np.argwhere(depth_edges(predicted)), np.argwhere(target_edges)
    distances_px = _compute_nearest_distances(detected, target)
    in_range = distances_px < _MAX_EDGE_DISTANCE_PX
    if not in_range.any():
        return {"dbe_accuracy": _MAX_EDGE_DISTANCE_PX, "dbe_completeness": _MAX_EDGE_DISTANCE_PX}
    symmetric_px = np.concatenate([distances_px, _compute_nearest_distances(target, detected)])
    return {
        "dbe_accuracy": float(distances_px[in_range].mean()),
        "dbe_completeness": float(symmetric_px.mean()),
    }


def compute_planarity_errors(
    predicted: np.ndarray,
    target: np.ndarray,
    camera: Camera,
    planes: Sequence[tuple[np.ndarray, np.ndarray]],
) -> list[Metrics]:
    """Returns "pe_flatness_cm" and "pe_orientation_degrees" for each plane.

    Both maps are planar depth, and `target` is in metres. A plane is an (H, W) mask and a unit
    normal in camera coordinates. It is skipped if its valid pixels cover under 5% of the image.
    """
    check_shape(predicted, target)
    rays, valid, errors = camera.compute_rays(*target.shape), target > 0, []
    for index, (mask, target_normal) in enumerate(planes):
        name = f"planes[{index}]"
        mask = convert_to_mask(mask, name)
        check_shape(predicted, mask, name)
        mask = mask & valid
        if np.count_nonzero(mask) / mask.size < _MIN_PLANE_FRACTION:
            continue
        depth = predicted[mask].astype(np.float64)
        points_meters = rays[:, mask] * (depth * (np.median(target[mask]) / np.median(depth)))
        variances, axes = np.linalg.eigh(np.cov(points_meters, bias=True))
        normal = axes[:, 0]
        sine, cosine = np.linalg.norm(np.cross(normal, target_normal)), abs(normal @ target_normal)
        errors.append(
            {
                "pe_flatness_cm": 100 * math.sqrt(max(variances[0], 0)),
                "pe_orientation_degrees": math.degrees(math.atan2(sine, cosine)),
            }
        )
    return errors


def compute_directed_errors(predicted: np.ndarray, target: np.ndarray) -> Metrics:
    """Returns the fractions of valid pixels on the correct side of 3 m, too near, and too far.

    Both maps are in metres. Returns {} if no pixel is valid.
    """
    check_shape(predicted, target)
    valid = target > 0
    if not valid.any():
        return {}
    predicted_is_far = predicted[valid] > _REFERENCE_DEPTH_METERS
    target_is_far = target[valid] > _REFERENCE_DEPTH_METERS
    return {
        "dde_correct": float(np.mean(predicted_is_far == target_is_far)),
        "dde_too_near": float(np.mean(target_is_far & ~predicted_is_far)),
        "dde_too_far": float(np.mean(predicted_is_far & ~target_is_far)),
    }


def _compute_nearest_distances(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each source's distance to its nearest target, clipped to `_MAX_EDGE_DISTANCE_PX`."""
    distances, _ = KDTree(targets).query(sources, distance_upper_bound=_MAX_EDGE_DISTANCE_PX)
    return np.minimum(distances, _MAX_EDGE_DISTANCE_PX)
