"""Ray intersection with convex solids: scaled and rotated unit boxes, cylinders and spheres."""

import dataclasses
import enum

import numpy as np


class Shape(enum.IntEnum):
    """A primitive that spans [-1, 1] on each axis. A cylinder's axis is y."""

    BOX = 0
    CYLINDER = 1
    SPHERE = 2


@dataclasses.dataclass(frozen=True)
class Solids:
    """N solids, in metres. Solid 0 is the room: a box that contains every ray origin."""

    shapes: np.ndarray  # (N,) `Shape` values.
    centers: np.ndarray  # (N, 3)
    half_sizes: np.ndarray  # (N, 3)
    rotations: np.ndarray  # (N, 3, 3): the rows are a solid's local axes in world coordinates.

    def cast_rays(
        self, origin: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (R,) distances and solid ids of the first hits of (R, 3) unit directions."""
        world_to_unit = self.rotations / self.half_sizes[:, :, None]
        local_origins = np.einsum("nij,nj->ni", world_to_unit, origin - self.centers)
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = _intersect_box(local_origins[:1].T, world_to_unit[0] @ directions.T)[1]
            solid_ids = np.zeros(len(directions), np.int32)
            for solid_id, rays in enumerate(self._find_candidate_rays(origin, directions), start=1):
                if len(rays):
                    intersect_shape = _INTERSECTION_BY_SHAPE[self.shapes[solid_id]]
                    local_directions = world_to_unit[solid_id] @ directions[rays].T
                    near, far = intersect_shape(local_origins[solid_id, :, None], local_directions)
                    is_nearest = (near > 0) & (near <= far) & (near < distances[rays])
                    distances[rays[is_nearest]] = near[is_nearest]
                    solid_ids[rays[is_nearest]] = solid_id
        return distances, solid_ids

    def compute_local_points(self, points: np.ndarray, solid_ids: np.ndarray) -> np.ndarray:
        """Returns (R, 3) world points in the local coordinates of their solids, in metres."""
        return np.einsum("rij,rj->ri", self.rotations[solid_ids], points - self.centers[solid_ids])

    def compute_normals(self, points: np.ndarray, solid_ids: np.ndarray) -> np.ndarray:
        """Returns the unit world normals at (R, 3) surface points. Solid 0 faces inward."""
        half_sizes, shapes = self.half_sizes[solid_ids], self.shapes[solid_ids, None]
        unit_points = self.compute_local_points(points, solid_ids) / half_sizes
        is_face_axis = np.arange(3) == np.abs(unit_points).argmax(1)[:, None]
        on_cap = np.abs(unit_points[:, 1:2]) > np.hypot(unit_points[:, :1], unit_points[:, 2:])
        normals = np.select(
            [shapes == Shape.SPHERE, (shapes == Shape.CYLINDER) & ~on_cap],
            [unit_points, unit_points * (1, 0, 1)],
            np.where(is_face_axis, np.sign(unit_points), 0),
        )
        normals = np.einsum("ri,rij->rj", normals / half_sizes, self.rotations[solid_ids])
        normals[solid_ids == 0] *= -1
        return normalize_vectors(normals)

    def _find_candidate_rays(self, origin: np.ndarray, directions: np.ndarray) -> list[np.ndarray]:
        """Returns, for solids 1 to N - 1, the indices of the rays that hit the bounding sphere."""
        offsets = self.centers[1:] - origin
        squared_tangents = np.square(offsets).sum(1) - np.square(self.half_sizes[1:]).sum(1)
        min_projections = np.where(squared_tangents > 0, np.sqrt(np.abs(squared_tangents)), -np.inf)
        return [np.flatnonzero(row) for row in offsets @ directions.T >= min_projections[:, None]]


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scales (R, 3) vectors to unit length."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


# Each function takes a (3, 1) origin and (3, R) directions in the coordinates of the unit shape,
# and returns the (R,) entry and exit distances.
def _intersect_box(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = (-1 - origin) / directions, (1 - origin) / directions
    return np.minimum(lower, upper).max(0), np.maximum(lower, upper).min(0)


def _intersect_sphere(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squared_norm = np.square(directions).sum(0)
    midpoint = -(origin * directions).sum(0) / squared_norm
    # NaN if the ray misses.
    half_chord = np.sqrt(midpoint**2 - (np.square(origin).sum() - 1) / squared_norm)
    return midpoint - half_chord, midpoint + half_chord


def _intersect_cylinder(
    origin: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    side = _intersect_sphere(origin[::2], directions[::2])
    caps = _intersect_box(origin[1:2], directions[1:2])
    return np.maximum(side[0], caps[0]), np.minimum(side[1], caps[1])


_INTERSECTION_BY_SHAPE = {
    Shape.BOX: _intersect_box,
    Shape.CYLINDER: _intersect_cylinder,
    Shape.SPHERE: _intersect_sphere,
}
