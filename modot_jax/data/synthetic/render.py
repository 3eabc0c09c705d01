"""Renders a scene, and computes its exact occlusion boundaries from the geometry.

Textures and shadows add image edges that are not occlusion boundaries.
"""

from collections.abc import Sequence

import numpy as np

from modot_jax.data.dataset import Sample
from modot_jax.data.synthetic.scene import Scene, sample_scene
from modot_jax.data.synthetic.solids import normalize_vectors
from modot_jax.geometry import Camera

FOV_DEGREES = 65.0  # Horizontal.
_BISECTION_STEPS = 8
_MIN_DISCONTINUITY_METERS = 0.02

_AMBIENT_INTENSITY = 0.3
_HALF_INTENSITY_DISTANCE_METERS = 3.5
_SHADOW_BIAS_METERS = 1e-3
_DECAL_COUNT = 4


def render_room(name: str, seed: Sequence[int], height: int, width: int) -> Sample:
    """Renders the random scene that `seed` determines. The result is that of `render_scene`."""
    generator = np.random.default_rng(seed)
    return render_scene(name, sample_scene(generator), height, width, generator)


def render_scene(
    name: str, scene: Scene, height: int, width: int, generator: np.random.Generator
) -> Sample:
    """Returns the image, planar depth in metres, boundaries, camera-space normals and instances.

    `generator` samples the textures and the image noise.
    """
    camera = Camera.from_fov(FOV_DEGREES, height, width)
    y, x = np.indices((height, width)).reshape(2, -1)
    rays = np.stack([(x - camera.cx) / camera.fx, (camera.cy - y) / camera.fy, -np.ones_like(x)], 1)
    directions = normalize_vectors(rays @ scene.camera_rotation)
    distances, solid_ids = scene.solids.cast_rays(scene.camera_position, directions)
    points = scene.camera_position + distances[:, None] * directions
    normals = scene.solids.compute_normals(points, solid_ids)
    ray_depth = distances.reshape(height, width).astype(np.float32)
    return Sample(
        name,
        image=_shade_points(scene, points, solid_ids, normals, generator).reshape(height, width, 3),
        depth=camera.convert_depth(ray_depth, "ray", "planar"),
        boundary=_find_occlusions(scene, directions, distances, solid_ids.reshape(height, width)),
        normals=(normals @ scene.camera_rotation.T).reshape(height, width, 3).astype(np.float32),
        instances=scene.instance_ids[solid_ids].reshape(height, width),
        camera=camera,
    )


def _find_occlusions(
    scene: Scene, directions: np.ndarray, distances: np.ndarray, solid_id_map: np.ndarray
) -> np.ndarray:
    """Returns the (H, W) mask of the nearer pixel of each 4-neighbor pair with a discontinuity.

    A convex solid cannot occlude itself, so only pairs with different solid ids are tested. From
    each pixel of a pair, bisection finds the edge of its solid. The distances on both sides of that
    edge distinguish a discontinuity from a contact or a crease, at any surface slope.
    """
    solid_ids = solid_id_map.ravel()
    indices = np.arange(solid_ids.size).reshape(solid_id_map.shape)
    first = np.concatenate([indices[:, :-1].ravel(), indices[:-1].ravel()])
    second = np.concatenate([indices[:, 1:].ravel(), indices[1:].ravel()])
    ids_differ = solid_ids[first] != solid_ids[second]
    pixels = np.concatenate([first[ids_differ], second[ids_differ]])
    neighbors = np.concatenate([second[ids_differ], first[ids_differ]])

    inside, outside = directions[pixels], directions[neighbors]
    inside_distance, outside_distance = distances[pixels], distances[neighbors]
    for _ in range(_BISECTION_STEPS):
        middle = normalize_vectors(inside + outside)
        distance, hit_ids = scene.solids.cast_rays(scene.camera_position, middle)
        is_inside = hit_ids == solid_ids[pixels]
        inside[is_inside], inside_distance[is_inside] = middle[is_inside], distance[is_inside]
        outside[~is_inside], outside_distance[~is_inside] = middle[~is_inside], distance[~is_inside]

    is_discontinuous = np.abs(outside_distance - inside_distance) > _MIN_DISCONTINUITY_METERS
    nearer_pixels = np.where(distances[pixels] < distances[neighbors], pixels, neighbors)
    boundary = np.zeros(solid_ids.size, bool)
    boundary[nearer_pixels[is_discontinuous]] = True
    return boundary.reshape(solid_id_map.shape)


def _shade_points(
    scene: Scene,
    points: np.ndarray,
    solid_ids: np.ndarray,
    normals: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Returns the gamma-encoded uint8 colors of (R, 3) surface points, with Gaussian noise."""
    light_offsets = points - scene.light_position
    distances = np.linalg.norm(light_offsets, axis=1)
    directions = light_offsets / distances[:, None]
    hit_distances, _ = scene.solids.cast_rays(scene.light_position, directions)
    is_lit = hit_distances > distances - _SHADOW_BIAS_METERS
    diffuse = is_lit * np.maximum(-(normals * directions).sum(1), 0)
    ambient = _AMBIENT_INTENSITY * (1 + 0.3 * normals[:, 1])
    intensity = 1.3 * (ambient + diffuse) / (1 + (distances / _HALF_INTENSITY_DISTANCE_METERS) ** 2)
    linear = _sample_albedo(scene, points, solid_ids, normals, generator) * intensity[:, None]
    encoded = 255 * linear ** (1 / 2.2) + generator.normal(0, 1.5, linear.shape)
    return np.clip(encoded, 0, 255).astype(np.uint8)


def _sample_albedo(
    scene: Scene,
    points: np.ndarray,
    solid_ids: np.ndarray,
    normals: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Returns (R, 3) albedo. Each material is uniform, or striped or checkered in two colors."""
    on_floor = (solid_ids == 0) & (normals[:, 1] > 0.5)
    material_ids = np.where(on_floor, 1, scene.material_ids[solid_ids])
    material_count = scene.material_ids.max() + 2
    base_colors = generator.uniform(0.05, 0.95, (material_count, 3))
    base_colors[0] = generator.uniform(0.6, 0.9, 3)
    dark_colors = base_colors * generator.uniform(0.35, 0.8, (material_count, 1))
    frequencies = generator.uniform(3, 7, (material_count, 1))
    cells_per_meter = frequencies * (generator.random((material_count, 3)) < 0.35)
    cells_per_meter[0] = 1.5 * generator.integers(2), 0, 1.5 * generator.integers(2)
    cells_per_meter[1] = 2, 0, 2 * generator.integers(2)

    local_points = scene.solids.compute_local_points(points, solid_ids)
    is_odd_cell = np.floor(local_points * cells_per_meter[material_ids] + 0.37).sum(1) % 2 == 1
    albedo = np.where(is_odd_cell[:, None], dark_colors[material_ids], base_colors[material_ids])

    # Rectangular decals, centered on visible points of solid 0, simulate paintings and rugs.
    room_indices = np.flatnonzero(solid_ids == 0)
    for center in generator.choice(room_indices, _DECAL_COUNT if len(room_indices) else 0):
        in_extent = np.abs(points[room_indices] - points[center]) < generator.uniform(0.2, 0.6, 3)
        in_decal = in_extent.all(1) & (normals[room_indices] @ normals[center] > 0.5)
        albedo[room_indices[in_decal]] = generator.uniform(0.05, 0.95, 3)
    return albedo
