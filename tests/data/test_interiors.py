"""Checks the interior renderer against analytic scenes and the solids' implicit equations."""

import dataclasses

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from modot_jax.data.interiors import render_interior, shading
from modot_jax.data.interiors.materials import Material
from modot_jax.data.interiors.render import render_scene
from modot_jax.data.interiors.scene import Scene, sample_scene
from modot_jax.data.interiors.solids import Shape, Solids

SIZE = 64
FOCAL_PX = 32  # A field of view of 90 degrees.
RAY_X, RAY_Y = np.meshgrid(*[(np.arange(SIZE) - (SIZE - 1) / 2) / FOCAL_PX] * 2)


def render_solids(*parts):
    """Renders black (shape, center, half_size) parts from the center of a white 8 m cube."""
    shapes, centers, half_sizes = map(
        np.array, zip((Shape.BOX, (0, 0, 0), (4, 4, 4)), *parts, strict=True)
    )
    solids = Solids(shapes, centers, half_sizes, np.tile(np.eye(3), (len(shapes), 1, 1)))
    black, white = Material((0.0,) * 3, (0.0,) * 3), Material((1.0,) * 3, (1.0,) * 3)
    materials = (white, *[black] * len(parts))
    instances = np.arange(len(shapes), dtype=np.int32)
    scene = Scene(solids, instances, materials, np.zeros(3), np.eye(3), 90, np.zeros(3))
    return render_scene("analytic", scene, SIZE, SIZE, np.random.default_rng(0))


def compute_inner_contour(mask):
    return mask & ~ndimage.binary_erosion(mask, border_value=1)


def evaluate_implicit_function(solids, points):
    """Returns (R, N) values that are 1 on each solid's surface and below 1 inside it."""
    local = np.einsum("nij,rnj->rni", solids.axes, points[:, None] - solids.centers)
    x, y, z = np.abs(local / solids.half_sizes).transpose(2, 0, 1)
    by_shape = np.max([x, y, z], 0), np.maximum(np.hypot(x, z), y), np.sqrt(x**2 + y**2 + z**2)
    return np.choose(solids.shapes, by_shape)


def test_empty_room_has_planar_depth_and_no_boundary():
    sample = render_solids()
    np.testing.assert_allclose(sample.depth, 4, rtol=1e-6)
    np.testing.assert_allclose(sample.normals - (0, 0, 1), 0, atol=1e-6)
    assert not sample.boundary.any()


def test_sphere_matches_its_equation():
    sample = render_solids((Shape.SPHERE, (0, 0, -2), (1, 1, 1)))
    squared_lengths = 1 + RAY_X**2 + RAY_Y**2
    mask = squared_lengths < 4 / 3
    depth = (2 - np.sqrt(4 - 3 * squared_lengths[mask])) / squared_lengths[mask]
    normals = np.stack([RAY_X[mask] * depth, -RAY_Y[mask] * depth, 2 - depth], 1)
    np.testing.assert_array_equal(sample.instances, mask)
    np.testing.assert_allclose(sample.depth[mask], depth, rtol=1e-6)
    np.testing.assert_allclose(sample.normals[mask], normals, atol=1e-6)
    np.testing.assert_array_equal(sample.boundary, compute_inner_contour(mask))


@pytest.mark.parametrize(("thickness", "is_boundary"), [(0.015, False), (0.025, True)])
def test_boundary_threshold_is_two_centimeters(thickness, is_boundary):
    sample = render_solids((Shape.BOX, (0, 0, -4), (1, 1, thickness)))
    contour = compute_inner_contour(sample.instances == 1)
    assert contour.any()
    np.testing.assert_array_equal(sample.boundary, contour & is_boundary)


def test_contact_with_the_floor_is_not_a_boundary():
    floor = (Shape.BOX, (0, -2, 0), (4, 1, 4))
    sample = render_solids(floor, (Shape.BOX, (0, -0.5, -3), (1, 0.7, 0.2)))
    rows = np.flatnonzero(sample.instances[:, SIZE // 2] == 2)
    assert np.flatnonzero(sample.boundary[:, SIZE // 2]).tolist() == [rows[0]]


def test_image_is_antialiased(monkeypatch):
    monkeypatch.setattr(shading, "simulate_sensor", lambda radiance, _: radiance)
    half_size = 8.75 / FOCAL_PX * 2  # The black panel covers 75% of column 40.
    sample = render_solids((Shape.BOX, (0, 0, -2.01), (half_size, half_size, 0.01)))
    inside, edge, outside = sample.image[SIZE // 2, 39:42, 0]
    assert inside == 0
    assert edge / outside == pytest.approx(0.25, abs=0.1)
    assert sample.depth[SIZE // 2, 39:42].tolist() == [2, 2, 4]


def test_cast_rays_returns_the_first_surface():
    generator, count = np.random.default_rng(0), 60
    solids = Solids(
        np.append(Shape.BOX, generator.integers(3, size=count)),
        np.vstack([np.zeros(3), generator.uniform(-3, 3, (count, 3))]),
        np.vstack([np.full(3, 4), generator.uniform(0.05, 0.8, (count, 3))]),
        np.concatenate([[np.eye(3)], Rotation.random(count, rng=generator).as_matrix()]),
    )
    origins = generator.uniform(-3, 3, (300, 3))
    origins = origins[evaluate_implicit_function(solids, origins)[:, 1:].min(1) > 1]
    directions = shading.normalize_rows(generator.normal(size=origins.shape))
    directions[:3] = np.eye(3)
    distances, indices = solids.cast_rays(origins, directions)
    offsets, rays = distances[:, None] * directions, np.arange(len(origins))
    assert set(solids.shapes[indices[indices > 0]]) == set(Shape)
    points = origins + offsets
    np.testing.assert_allclose(evaluate_implicit_function(solids, points)[rays, indices], 1)
    for fraction in np.linspace(0, 0.999, 60):
        assert evaluate_implicit_function(solids, origins + fraction * offsets)[:, 1:].min() > 1

    values = [evaluate_implicit_function(solids, points + step) for step in 1e-7 * np.eye(3)]
    gradients = shading.normalize_rows(np.array(values)[:, rays, indices].T - 1)
    gradients[indices == 0] *= -1
    np.testing.assert_allclose(solids.compute_normals(points, indices), gradients, atol=1e-4)

    limited = solids.cast_rays(origins, directions, np.ones(len(origins)))
    np.testing.assert_array_equal(limited[0], np.minimum(distances, 1))
    np.testing.assert_array_equal(limited[1], np.where(distances > 1, -1, indices))


@pytest.mark.parametrize("seed", range(3))
def test_boundaries_cover_depth_discontinuities(seed):
    sample = render_interior("scene", [seed], 120, 160)
    for depth, boundary in ((sample.depth, sample.boundary), (sample.depth.T, sample.boundary.T)):
        steps = np.abs(np.diff(np.log(depth), axis=0))
        is_discontinuous = steps[1:-1] > 0.1 + 3 * np.maximum(steps[:-2], steps[2:])
        is_labeled = np.where(depth[:-1] < depth[1:], boundary[:-1], boundary[1:])[1:-1]
        assert is_labeled[is_discontinuous].mean() > 0.98
    increase = ndimage.maximum_filter(sample.depth, 3) - sample.depth
    assert (increase[sample.boundary] > 0.01).mean() > 0.98


def test_room_corners_are_within_ten_meters():
    for seed in range(20):
        scene = sample_scene(np.random.default_rng(seed))
        offset = np.abs(scene.camera_position - scene.solids.centers[0])
        assert (offset < scene.solids.half_sizes[0]).all()
        assert np.linalg.norm(offset + scene.solids.half_sizes[0]) <= 10


def test_seed_determines_the_sample():
    first, repeated, other = (render_interior("scene", [7, n], 40, 30) for n in (0, 0, 1))
    np.testing.assert_equal(dataclasses.asdict(first), dataclasses.asdict(repeated))
    assert (first.image.shape, first.image.dtype) == ((40, 30, 3), np.uint8)
    assert not np.array_equal(first.depth, other.depth)
