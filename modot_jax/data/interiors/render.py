"""Renders an anti-aliased image, and exact labels at its pixel centers."""

from collections.abc import Sequence

import numpy as np

from modot_jax.data.dataset import Sample
from modot_jax.data.interiors import shading
from modot_jax.data.interiors.scene import Scene, sample_scene
from modot_jax.data.interiors.shading import RayHits, normalize_rows
from modot_jax.geometry import Camera

_BISECTION_COUNT = 8
_MIN_DISCONTINUITY_METERS = 0.02
# A rotated grid of (column, row) offsets, in pixels.
_SUBPIXEL_OFFSETS = np.array([(-3, -1), (1, -3), (3, 1), (-1, 3)]) / 8


def render_interior(name: str, seed: Sequence[int], height: int, width: int) -> Sample:
    """Renders the random interior that `seed` determines; `render_scene` describes the result.

    Depth is at most 10 m. The geometry does not depend on `height` and `width`.
    """
    generator = np.random.default_rng(seed)
    return render_scene(name, sample_scene(generator), height, width, generator)


def render_scene(
    name: str, scene: Scene, height: int, width: int, generator: np.random.Generator
) -> Sample:
    """Renders `scene`, with lighting and sensor parameters from `generator`.

    The sample has an (H, W, 3) uint8 image, (H, W) planar depth in meters, (H, W) boundaries and
    instances, (H, W, 3) unit normals in camera coordinates, and the camera.
    """
    camera = Camera.from_fov(scene.fov_degrees, height, width)
    rows, columns = np.indices((height, width)).reshape(2, -1)
    hits = _cast_camera_rays(scene, camera, columns, rows)
    pixels = np.arange(height * width).reshape(height, width)
    pairs = np.stack([np.append(pixels[:, :-1], pixels[:-1]), np.append(pixels[:, 1:], pixels[1:])])
    pairs = pairs[:, hits.indices[pairs[0]] != hits.indices[pairs[1]]]

    lighting = shading.sample_lighting(generator)
    visibility = shading.compute_visibility(scene, hits, height, width, generator)
    radiance = shading.shade_hits(scene, hits, visibility, lighting, camera.fx)
    edges = np.flatnonzero(np.bincount(pairs.ravel()))
    x, y = (
        (np.stack([columns[edges], rows[edges]], 1)[:, None] + _SUBPIXEL_OFFSETS).reshape(-1, 2).T
    )
    subpixel_hits = _cast_camera_rays(scene, camera, x, y)
    # A subsample reuses the visibility of an adjacent pixel on the same solid, if there is one.
    sources = edges.repeat(len(_SUBPIXEL_OFFSETS))
    for round_y, round_x in (
        (np.floor, np.floor),
        (np.floor, np.ceil),
        (np.ceil, np.floor),
        (np.ceil, np.ceil),
    ):
        neighbors = (round_y(y).clip(0, height - 1) * width + round_x(x).clip(0, width - 1)).astype(
            int
        )
        sources = np.where(hits.indices[sources] == subpixel_hits.indices, sources, neighbors)
    subsamples = shading.shade_hits(scene, subpixel_hits, visibility[sources], lighting, camera.fx)
    total = subsamples.reshape(-1, len(_SUBPIXEL_OFFSETS), 3).sum(1)
    radiance[edges] = (radiance[edges] + total) / (len(_SUBPIXEL_OFFSETS) + 1)

    depth = -hits.distances * (hits.directions @ scene.camera_axes[2])
    return Sample(
        name,
        image=shading.simulate_sensor(radiance.reshape(height, width, 3), generator),
        depth=depth.reshape(height, width).astype(np.float32),
        boundary=_find_boundaries(scene, hits, pairs).reshape(height, width),
        normals=(hits.normals @ scene.camera_axes.T).reshape(height, width, 3).astype(np.float32),
        instances=scene.instances[hits.indices].reshape(height, width),
        camera=camera,
    )


def _cast_camera_rays(
    scene: Scene, camera: Camera, columns: np.ndarray, rows: np.ndarray
) -> RayHits:
    pixels = np.stack([columns, rows, np.ones(len(rows))], 1)
    directions = normalize_rows(pixels @ (camera.pixel_to_ray.T @ scene.camera_axes))
    distances, indices = scene.solids.cast_rays(scene.camera_position, directions)
    points = scene.camera_position + distances[:, None] * directions
    normals = scene.solids.compute_normals(points, indices)
    return RayHits(directions, distances, indices, points, normals)


def _find_boundaries(scene: Scene, hits: RayHits, pairs: np.ndarray) -> np.ndarray:
    """Returns an (R,) mask of the nearer pixel of each discontinuous pair in (2, P) `pairs`.

    A convex solid cannot occlude itself, so `pairs` lists only 4-neighbors on different solids.
    """
    first, second = pairs
    is_discontinuous, has_third_solid = _bisect_edges(scene, hits, first, second)
    # With only two solids between the pixels, the reverse search finds the same transition.
    retry = has_third_solid & ~is_discontinuous
    is_discontinuous[retry] = _bisect_edges(scene, hits, second[retry], first[retry])[0]
    nearer = np.where(hits.distances[first] < hits.distances[second], first, second)
    boundary = np.zeros(len(hits.indices), bool)
    boundary[nearer[is_discontinuous]] = True
    return boundary


def _bisect_edges(
    scene: Scene, hits: RayHits, start: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Locates the edge of each `start` pixel's solid, by bisection toward its `end` pixel.

    Returns two (P,) masks: whether the distance is discontinuous there, unlike at a crease or a
    contact, and whether a ray hit a solid of neither pixel.
    """
    inside, outside = hits.directions[start], hits.directions[end]
    inside_distances, outside_distances = hits.distances[start], hits.distances[end]
    start_indices, end_indices = hits.indices[start], hits.indices[end]
    has_third_solid = np.zeros(len(start), bool)
    for _ in range(_BISECTION_COUNT):
        middle = normalize_rows(inside + outside)
        distances, indices = scene.solids.cast_rays(scene.camera_position, middle)
        is_inside = indices == start_indices
        has_third_solid |= ~is_inside & (indices != end_indices)
        inside = np.where(is_inside[:, None], middle, inside)
        outside = np.where(is_inside[:, None], outside, middle)
        inside_distances = np.where(is_inside, distances, inside_distances)
        outside_distances = np.where(is_inside, outside_distances, distances)
    return np.abs(outside_distances - inside_distances) > _MIN_DISCONTINUITY_METERS, has_third_solid
