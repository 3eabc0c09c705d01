"""Boundary labels from three sources: occlusions, segment contours, and Canny edges of depth.

Depth is (H, W), and is missing where it is not positive and finite. Such pixels are holes.
"""

import dataclasses
import math
from typing import Self

import numpy as np
from skimage.feature import canny

from modot_jax.errors import InputError
from modot_jax.geometry import Camera, DepthKind
from modot_jax.labeling.discontinuities import (
    OcclusionRelations,
    compute_inverse_depth,
    detect_discontinuities,
    encode_relations,
)

_MIN_DISCONTINUITY_METERS = 0.02
_ASSUMED_MEDIAN_METERS = 3.0  # Relative depth is assumed to have the median of an indoor scene.
_CANNY_THRESHOLDS = (0.05, 0.15)  # From the MoDOT paper, for depth normalized to [0, 1].


@dataclasses.dataclass(frozen=True)
class Labels:
    """The boundary labels of one image."""

    boundary: np.ndarray  # (H, W) bool, on the occluder's side. False outside `valid_mask`.
    valid_mask: np.ndarray  # (H, W) bool. False at holes and their 8-neighbors.
    relations: OcclusionRelations = dataclasses.field(repr=False)

    @classmethod
    def from_relations(cls, relations: OcclusionRelations, depth: np.ndarray) -> Self:
        """Labels the occluders that are not adjacent to a NaN in the (H, W) `depth`."""
        valid_mask = ~_dilate_mask(np.isnan(depth))
        return cls(relations.get_occluder_mask() & valid_mask, valid_mask, relations)

    def compute_orientation(self) -> np.ndarray:
        """Returns the (H, W) float32 boundary direction that has the occluder on its left.

        Angles are radians in (-pi, pi], with x to the right and y down, as in P2ORM. Non-boundary
        pixels are 0.
        """
        # After padding the image by one pixel, [row, column] is the pair that ends at that pixel.
        down = np.pad(np.pad(self.relations.down, ((2, 2), (0, 0))), ((0, 0), (1, 1)), "edge")
        right = np.pad(np.pad(self.relations.right, ((0, 0), (2, 2))), ((1, 1), (0, 0)), "edge")
        rows, columns = (index + 1 for index in np.nonzero(self.boundary))

        def get_vertical_relation(dy: int, dx: int) -> np.ndarray:
            return dy * down[rows + (dy > 0), columns + dx]

        def get_horizontal_relation(dy: int, dx: int) -> np.ndarray:
            return dx * right[rows + dy, columns + (dx > 0)]

        x = np.subtract(get_horizontal_relation(0, 1), get_horizontal_relation(0, -1), dtype=float)
        y = np.subtract(get_vertical_relation(1, 0), get_vertical_relation(-1, 0), dtype=float)
        diagonal_x, diagonal_y = np.zeros((2, len(rows)), int)
        for dy, dx in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            # A diagonal relation is the sign of the sum along both axial paths to that neighbor.
            vertical_first = get_vertical_relation(dy, 0) + get_horizontal_relation(dy, dx)
            horizontal_first = get_horizontal_relation(0, dx) + get_vertical_relation(dy, dx)
            relation = np.sign(vertical_first + horizontal_first)
            diagonal_x += dx * relation
            diagonal_y += dy * relation
        x = np.clip(x + diagonal_x * math.sqrt(0.5), -1, 1)
        y = np.clip(y + diagonal_y * math.sqrt(0.5), -1, 1)

        radians = np.arctan2(y, x) - np.pi / 2
        radians[radians <= -np.pi] += 2 * np.pi
        orientation = np.zeros(self.boundary.shape, np.float32)
        orientation[self.boundary] = np.where((x == 0) & (y == 0), 0, radians)
        return orientation


def label_occlusions(
    depth: np.ndarray,
    kind: DepthKind,
    camera: Camera,
    *,
    normals: np.ndarray | None = None,
    instances: np.ndarray | None = None,
    is_metric: bool = True,
    missing_depth_is_background: bool = False,
) -> Labels:
    """Labels the pixels that occlude a 4-neighbor.

    Args:
        depth: (H, W), in metres if `is_metric`, and otherwise at any scale.
        normals: (H, W, 3) in camera coordinates, of any sign and length. Where a normal is absent,
            zero or NaN, the slope comes from `depth` only.
        instances: (H, W) instance ids, whose contours are also labeled.
        missing_depth_is_background: Treats holes as infinitely far, so every pixel is valid.

    Raises:
        InputError: An array has the wrong shape.
    """
    depth = _set_holes_to_nan(depth)
    _check_shape("normals", normals, (*depth.shape, 3))
    _check_shape("instances", instances, depth.shape)
    is_hole = np.isnan(depth)
    inverse_depth = compute_inverse_depth(depth, kind, camera)
    min_size = _MIN_DISCONTINUITY_METERS
    if not is_metric and len(values := depth[~is_hole]):
        min_size *= float(np.median(values)) / _ASSUMED_MEDIAN_METERS
    relations = detect_discontinuities(depth, inverse_depth, camera, normals, min_size)
    if missing_depth_is_background:
        relations = relations.merge_relations(_find_contours(is_hole, inverse_depth))
    if instances is not None:
        relations = relations.merge_relations(_find_contours(instances, inverse_depth))
    if missing_depth_is_background:
        return Labels(relations.get_occluder_mask() & ~is_hole, np.ones_like(is_hole), relations)
    return Labels.from_relations(relations, depth)


def label_contours(ids: np.ndarray, depth: np.ndarray, kind: DepthKind, camera: Camera) -> Labels:
    """Labels the nearer pixel of each 4-neighbor pair whose (H, W) `ids` differ.

    Raises InputError if an array has the wrong shape.
    """
    depth = _set_holes_to_nan(depth)
    _check_shape("ids", ids, depth.shape)
    relations = _find_contours(ids, compute_inverse_depth(depth, kind, camera))
    return Labels.from_relations(relations, depth)


def label_depth_edges(depth: np.ndarray, kind: DepthKind, camera: Camera) -> Labels:
    """Labels the Canny edges of planar depth normalized to [0, 1], moved to the nearer pixel.

    Raises InputError unless `depth` is a non-empty (H, W) array.
    """
    depth = camera.convert_depth(_set_holes_to_nan(depth), kind, "planar")
    normalized = np.nan_to_num(depth - np.fmin.reduce(depth, None))
    normalized /= normalized.max() or 1
    low, high = _CANNY_THRESHOLDS
    edges = canny(normalized, low_threshold=low, high_threshold=high, mask=~np.isnan(depth))
    rows, columns = np.nonzero(edges)

    # Canny excludes the image border, so each edge pixel is in four pairs. Label the pair with the
    # largest depth difference.
    differences = np.diff(normalized, axis=0), np.diff(normalized, axis=1)
    pairs = [(0, rows - 1, columns), (0, rows, columns), (1, rows, columns - 1), (1, rows, columns)]
    largest = np.argmax([np.abs(differences[axis][y, x]) for axis, y, x in pairs], axis=0)
    relations = OcclusionRelations(*(np.zeros(values.shape, np.int8) for values in differences))
    for index, (axis, y, x) in enumerate(pairs):
        selected = y[largest == index], x[largest == index]
        relations[axis][selected] = np.sign(differences[axis][selected])
    return Labels.from_relations(relations, depth)


def _find_contours(ids: np.ndarray, inverse_depth: np.ndarray) -> OcclusionRelations:
    def compare_rows(ids: np.ndarray, inverse_depth: np.ndarray) -> np.ndarray:
        ids_differ, first_is_nearer = ids[:-1] != ids[1:], inverse_depth[:-1] >= inverse_depth[1:]
        return encode_relations(ids_differ & first_is_nearer, ids_differ & ~first_is_nearer)

    inverse_depth = np.fmax(inverse_depth, 0)  # Missing depth becomes inverse depth 0.
    down, right = compare_rows(ids, inverse_depth), compare_rows(ids.T, inverse_depth.T).T
    return OcclusionRelations(down, right)


def _set_holes_to_nan(depth: np.ndarray) -> np.ndarray:
    """Returns float32 depth with NaN at holes, so that every comparison with a hole is False."""
    if depth.ndim != 2 or not depth.size:
        raise InputError(f"depth has shape {depth.shape}. Pass a non-empty (height, width) array.")
    depth = np.ascontiguousarray(depth, np.float32)
    return np.where((depth > 0) & (depth < np.inf), depth, np.float32(np.nan))


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    """Dilates an (H, W) bool mask with a 3x3 kernel."""
    padded = np.pad(mask, 1)
    vertical = padded[:-2] | padded[1:-1] | padded[2:]
    return vertical[:, :-2] | vertical[:, 1:-1] | vertical[:, 2:]


def _check_shape(name: str, array: np.ndarray | None, expected: tuple[int, ...]) -> None:
    if array is not None and array.shape != expected:
        raise InputError(
            f"{name} has shape {array.shape}, which does not match depth. Pass shape {expected}."
        )
