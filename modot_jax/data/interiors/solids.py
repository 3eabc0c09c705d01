"""Ray casting against convex solids, accelerated by a bounding volume hierarchy (BVH)."""

import dataclasses
import enum
import functools
import math

import numba
import numpy as np

_Vector = tuple[float, float, float]
_Index = int | np.uint32  # Numba skips the negative-index check for unsigned integers.
_compile = numba.njit(nogil=True, cache=True, error_model="numpy")
_inline = numba.njit(inline="always", error_model="numpy")


class Shape(enum.IntEnum):
    """A unit primitive that spans -1..1 on every axis. A cylinder's axis is y."""

    BOX = 0
    CYLINDER = 1
    SPHERE = 2


_BOX, _CYLINDER, _SPHERE = map(int, Shape)


@dataclasses.dataclass(frozen=True)
class Solids:
    """N scaled and rotated primitives. Solid 0 is the room: a box that contains all ray origins."""

    shapes: np.ndarray  # (N,) `Shape` values.
    centers: np.ndarray  # (N, 3) meters.
    half_sizes: np.ndarray  # (N, 3) meters.
    axes: np.ndarray  # (N, 3, 3): each row is a local axis in world coordinates.

    def cast_rays(
        self, origins: np.ndarray, directions: np.ndarray, max_distances: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (R,) distances in meters to the first hits, and the (R,) solid indices.

        `origins` is (3,) or (R, 3), and `directions` is (R, 3) unit vectors. A solid that contains
        a ray's origin is ignored, except the room. A ray with no hit within its entry of the (R,)
        `max_distances` returns that distance and the index -1.
        """
        if max_distances is None:
            max_distances = np.full(len(directions), np.inf)
        arrays = (np.atleast_2d(origins), directions, max_distances)
        return _cast_rays(*self._hierarchy, *(np.ascontiguousarray(a, float) for a in arrays))

    def compute_normals(self, points: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Returns (R, 3) unit world normals at (R, 3) `points` on the solids with (R,) `indices`.

        The normals of the room point inward.
        """
        return _compute_normals(self._hierarchy[0], points, indices)

    @functools.cached_property
    def _hierarchy(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns (N, 13) world-to-unit matrices, centers and shapes, and BVH bounds and links."""
        to_unit = (self.axes / self.half_sizes[:, :, None]).reshape(-1, 9)
        table = np.column_stack([to_unit, self.centers, self.shapes]).astype(float)
        x, y, z = np.abs(self.axes * self.half_sizes[:, :, None]).transpose(1, 0, 2)
        shapes = self.shapes[:, None]
        extents = 1e-9 + np.select(
            [shapes == _BOX, shapes == _CYLINDER],
            [x + y + z, np.hypot(x, z) + y],
            np.sqrt(x**2 + y**2 + z**2),
        )
        return table, *_build_hierarchy(np.hstack([self.centers - extents, self.centers + extents]))


@_compile
def _accumulate_costs(boxes: np.ndarray, indices: np.ndarray, union: np.ndarray) -> np.ndarray:
    """Returns each `indices` prefix's SAH cost (area x count). Writes their bounds to `union`."""
    costs = np.empty(len(indices))
    union[:3], union[3:] = np.inf, -np.inf
    for position, index in enumerate(indices):
        for axis in range(3):
            union[axis] = min(union[axis], boxes[index, axis])
            union[axis + 3] = max(union[axis + 3], boxes[index, axis + 3])
        x, y, z = union[3] - union[0], union[4] - union[1], union[5] - union[2]
        costs[position] = (x * y + y * z + z * x) * (position + 1)
    return costs


@_compile
def _build_hierarchy(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Builds a BVH over the (N, 6) `boxes` after the first, with the surface area heuristic.

    Returns (M, 6) node bounds and (M,) links. A link is the index of the first of two adjacent
    children, or the negated solid index in a leaf.
    """
    order = np.arange(1, len(boxes))
    bounds = np.empty((max(2 * len(order) - 1, 0), 6))
    links = np.empty(len(bounds), np.int32)
    pending, node_count = [(0, 0, len(order))], 1
    while len(order) and len(pending):
        node, start, stop = pending.pop()
        indices, best_cost, split = order[start:stop].copy(), np.inf, start + 1
        if len(indices) == 1:
            _accumulate_costs(boxes, indices, bounds[node])
            links[node] = -indices[0]
            continue
        for axis in range(3):
            keys = np.array([boxes[index, axis] + boxes[index, axis + 3] for index in indices])
            indices = indices[np.argsort(keys)]
            left = _accumulate_costs(boxes, indices, bounds[node])
            right = _accumulate_costs(boxes, indices[::-1].copy(), bounds[node])
            costs = left[:-1] + right[-2::-1]
            if costs.min() < best_cost:
                best_cost, split = costs.min(), start + 1 + int(costs.argmin())
                for position, index in enumerate(indices):
                    order[start + position] = index
        links[node] = node_count
        pending.append((node_count, start, split))
        pending.append((node_count + 1, split, stop))
        node_count += 2
    return bounds, links


@_inline
def _transform_to_unit(table: np.ndarray, index: _Index, x: float, y: float, z: float) -> _Vector:
    return (
        table[index, 0] * x + table[index, 1] * y + table[index, 2] * z,
        table[index, 3] * x + table[index, 4] * y + table[index, 5] * z,
        table[index, 6] * x + table[index, 7] * y + table[index, 8] * z,
    )


@_compile
def _intersect_primitive(shape: float, start: _Vector, step: _Vector) -> tuple[float, float]:
    """Returns the entry and exit distances in unit coordinates. A miss has entry > exit."""
    near, far = -np.inf, np.inf
    if shape != _BOX:
        y, step_y = (start[1], step[1]) if shape == _SPHERE else (0.0, 0.0)
        a = max(step[0] ** 2 + step_y**2 + step[2] ** 2, 1e-30)
        b = start[0] * step[0] + y * step_y + start[2] * step[2]
        discriminant = b * b - a * (start[0] ** 2 + y**2 + start[2] ** 2 - 1)
        if discriminant < 0:
            return np.inf, -np.inf
        root = math.sqrt(discriminant)
        near, far = (-b - root) / a, (-b + root) / a
    for axis in range(3):
        if shape == _BOX or (shape == _CYLINDER and axis == 1):
            inverse = 1 / step[axis]
            first, second = (-1 - start[axis]) * inverse, (1 - start[axis]) * inverse
            near, far = max(near, min(first, second)), min(far, max(first, second))
    return near, far


@_inline
def _intersect_solid(
    table: np.ndarray, index: _Index, origin: _Vector, direction: _Vector
) -> tuple[float, float]:
    x, y, z = origin
    start = _transform_to_unit(
        table, index, x - table[index, 9], y - table[index, 10], z - table[index, 11]
    )
    step = _transform_to_unit(table, index, direction[0], direction[1], direction[2])
    return _intersect_primitive(table[index, 12], start, step)


@_inline
def _intersect_bounds(bounds: np.ndarray, node: _Index, origin: _Vector, inverse: _Vector) -> float:
    """Returns the distance at which a ray enters the node's box, or infinity on a miss."""
    x0, x1 = (bounds[node, 0] - origin[0]) * inverse[0], (bounds[node, 3] - origin[0]) * inverse[0]
    y0, y1 = (bounds[node, 1] - origin[1]) * inverse[1], (bounds[node, 4] - origin[1]) * inverse[1]
    z0, z1 = (bounds[node, 2] - origin[2]) * inverse[2], (bounds[node, 5] - origin[2]) * inverse[2]
    near = max(max(min(x0, x1), min(y0, y1)), max(min(z0, z1), 0.0))
    far = min(min(max(x0, x1), max(y0, y1)), max(z0, z1))
    return near if near <= far else np.inf


@_compile
def _cast_rays(
    table: np.ndarray,
    bounds: np.ndarray,
    links: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
    max_distances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    distances, indices = np.empty(len(directions)), np.empty(len(directions), np.int32)
    stack_links, stack_distances = np.empty(len(table), np.int32), np.empty(len(table))
    for ray in range(len(directions)):
        row = ray if len(origins) > 1 else 0
        origin = (origins[row, 0], origins[row, 1], origins[row, 2])
        direction = (directions[ray, 0], directions[ray, 1], directions[ray, 2])
        inverse = (1 / direction[0], 1 / direction[1], 1 / direction[2])
        distance, index = _intersect_solid(table, 0, origin, direction)[1], 0
        if distance > max_distances[ray]:
            distance, index = max_distances[ray], -1
        stack_size = 0
        if len(links):
            stack_links[0], stack_distances[0], stack_size = links[0], 0.0, 1
        while stack_size:
            stack_size -= 1
            link, entry = stack_links[stack_size], stack_distances[stack_size]
            while link > 0 and entry < distance:
                left = _intersect_bounds(bounds, np.uint32(link), origin, inverse)
                right = _intersect_bounds(bounds, np.uint32(link + 1), origin, inverse)
                is_right_first = right < left
                if max(left, right) < distance:
                    stack_links[stack_size] = links[link + 1 - is_right_first]
                    stack_distances[stack_size] = max(left, right)
                    stack_size += 1
                link, entry = links[link + is_right_first], min(left, right)
            if entry < distance:
                near, far = _intersect_solid(table, np.uint32(-link), origin, direction)
                if 0 < near <= far and near < distance:
                    distance, index = near, -link
        distances[ray], indices[ray] = distance, index
    return distances, indices


@_compile
def _compute_normals(table: np.ndarray, points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    normals = np.empty((len(points), 3))
    for ray, index in enumerate(indices):
        x, y, z = points[ray, 0], points[ray, 1], points[ray, 2]
        x, y, z = _transform_to_unit(
            table, index, x - table[index, 9], y - table[index, 10], z - table[index, 11]
        )
        if table[index, 12] == _CYLINDER:
            x, y, z = (0.0, y, 0.0) if y * y > x * x + z * z else (x, 0.0, z)
        elif table[index, 12] == _BOX:
            if abs(x) >= max(abs(y), abs(z)):
                y = z = 0.0
            else:
                x, y, z = (0.0, y, 0.0) if abs(y) >= abs(z) else (0.0, 0.0, z)
        for axis in range(3):
            normals[ray, axis] = (
                x * table[index, axis] + y * table[index, axis + 3] + z * table[index, axis + 6]
            )
        length = math.sqrt(normals[ray, 0] ** 2 + normals[ray, 1] ** 2 + normals[ray, 2] ** 2)
        for axis in range(3):
            normals[ray, axis] /= length if index else -length
    return normals
