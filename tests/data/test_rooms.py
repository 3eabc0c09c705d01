"""Tests the synthetic renderer on scenes with analytic depth, normals and boundaries."""

import numpy as np
import pytest

from modot_jax.data.synthetic.render import render_scene
from modot_jax.data.synthetic.scene import Scene
from modot_jax.data.synthetic.solids import Shape, Solids
from tests.factories import render_test_room


def render_solids(generator, *solids):
    """Renders `solids` from a camera 1.4 m above the floor that faces a wall 6 m away."""
    shapes, centers, half_sizes = zip((Shape.BOX, (0, 10, 0), (20, 10, 6)), *solids, strict=True)
    ids = np.arange(len(shapes))
    rotations = np.tile(np.eye(3), (len(ids), 1, 1))
    geometry = Solids(
        np.array(shapes), np.array(centers, float), np.array(half_sizes, float), rotations
    )
    scene = Scene(geometry, ids, 2 * ids, np.array([0, 1.4, 0]), np.eye(3), np.array([1, 2.5, 0]))
    return render_scene("scene", scene, 61, 81, generator)


def test_empty_room_has_no_boundary(generator):
    sample = render_solids(generator)
    assert not sample.boundary.any()
    np.testing.assert_allclose(sample.depth[:40], 6, rtol=1e-6)
    assert sample.depth[-1, 0] == pytest.approx(1.4 * sample.camera.fy / 30)
    np.testing.assert_allclose(sample.normals[[0, -1], 0], [[0, 0, 1], [0, 1, 0]])


def test_box_boundary_excludes_floor_contact(generator):
    sample = render_solids(generator, (Shape.BOX, (0, 1, -4.5), (1, 1, 0.5)))
    rows, columns = np.nonzero(sample.instances == 1)
    top, bottom, left, right = rows.min(), rows.max(), columns.min(), columns.max()
    assert right - 40 == int(sample.camera.fx / 4)
    np.testing.assert_allclose(sample.depth[rows, columns], 4, rtol=1e-6)
    expected = np.zeros_like(sample.boundary)
    expected[top, left:right] = expected[top : bottom + 1, [left, right]] = True
    np.testing.assert_array_equal(sample.boundary[:bottom], expected[:bottom])
    assert not sample.boundary[bottom:, left + 1 : right].any()


@pytest.mark.parametrize("shape", [Shape.SPHERE, Shape.CYLINDER])
def test_curved_solid_has_radial_normals(generator, shape):
    sample = render_solids(generator, (shape, (0, 1.4, -4), (1, 1, 1)))
    x = (np.arange(81) - 40) / sample.camera.fx * sample.depth[30]
    on_solid = sample.instances[30] == 1
    radial = np.stack([x, 0 * x, 4 - sample.depth[30]], axis=1)[on_solid]
    assert on_solid.sum() == 2 * int(sample.camera.fx / 15**0.5) + 1
    np.testing.assert_allclose(sample.normals[30, on_solid], radial, atol=1e-5)


def test_rooms_are_deterministic_and_self_occluding():
    np.testing.assert_array_equal(render_test_room(3).image, render_test_room(3).image)
    self_occlusion_count = 0
    for index in range(5):
        sample = render_test_room(index, (96, 128))
        ids = np.pad(sample.instances, 1, "edge")
        neighbor_ids = np.stack([ids[:-2, 1:-1], ids[2:, 1:-1], ids[1:-1, :-2], ids[1:-1, 2:]])
        self_occlusion_count += (sample.boundary & (neighbor_ids == sample.instances).all(0)).sum()
        assert 0.3 < sample.depth.min() < sample.depth.max() < 11
    assert self_occlusion_count > 100
