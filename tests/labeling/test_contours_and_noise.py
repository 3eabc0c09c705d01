"""Tests segment contours, depth edges, orientations and the noise score."""

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.labelling import score_labels
from modot_jax.labeling import (
    MAX_NOISE_SCORE,
    compute_noise_score,
    label_contours,
    label_depth_edges,
    label_occlusions,
)
from tests.labeling.scenes import CAMERA, SHAPE, make_box_scene, make_plane


def test_contours_label_nearer_pixel():
    depth, outline = make_box_scene()
    ids = np.where(depth == 2, -1, 7)
    assert np.array_equal(label_contours(ids, depth, "planar", CAMERA).boundary, outline)


def test_instances_add_contours_on_continuous_depth():
    floor, _ = make_plane((0, 1, 0.6), 3)
    instances = np.indices(SHAPE)[0] >= 50
    boundary = label_occlusions(floor, "planar", CAMERA, instances=instances).boundary
    assert boundary[50].all() and boundary.sum() == SHAPE[1]


@pytest.mark.parametrize("kind", ["planar", "ray"])
def test_depth_edges_label_nearer_pixel(kind):
    depth, outline = make_box_scene()
    boundary = label_depth_edges(CAMERA.convert_depth(depth, "planar", kind), kind, CAMERA).boundary
    assert score_labels(boundary, outline) > 0.99 and not (boundary & ~outline).any()


@pytest.mark.parametrize("octant", range(-3, 5))
def test_orientation_has_occluder_on_left(octant):
    radians = octant * np.pi / 4
    y, x = np.indices(SHAPE) - np.array([48.2, 64.1])[:, None, None]
    is_left = x * np.sin(radians) - y * np.cos(radians) > 0
    labels = label_occlusions(np.where(is_left, 2.0, 3.0), "planar", CAMERA)
    orientation = labels.compute_orientation()
    assert orientation.dtype == np.float32 and not orientation[~labels.boundary].any()
    interior_angles = orientation[1:-1, 1:-1][labels.boundary[1:-1, 1:-1]]
    assert len(interior_angles) > 90 and np.allclose(interior_angles, radians)


def test_noise_score_is_zero_for_curves():
    y, x = np.indices(SHAPE)
    for curves in (x < 0, make_box_scene()[1], y % 3 == 0, (x + y) % 4 == 0):
        assert compute_noise_score(curves) == 0


@pytest.mark.parametrize("density", [0.02, 0.2, 0.6])
def test_noise_score_is_high_for_speckle(generator, density):
    assert compute_noise_score(generator.random(SHAPE) < density) > 0.9


def test_noise_score_depends_on_foliage_area(generator):
    wall, _ = make_plane((0.3, 0.2, 1), 4)
    foliage_mask = ndimage.gaussian_filter(generator.normal(size=SHAPE), 0.7) > 0.3
    for region, is_noisy in ((np.s_[:], True), (np.s_[:30], False)):
        depth = wall.copy()
        depth[region, region][foliage_mask[region, region]] = 2
        assert (
            compute_noise_score(label_occlusions(depth, "planar", CAMERA).boundary)
            > MAX_NOISE_SCORE
        ) == is_noisy
