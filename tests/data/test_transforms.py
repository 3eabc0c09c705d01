"""Tests the resizing of samples and datasets."""

import numpy as np
import pytest
from scipy import ndimage

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_for_training
from modot_jax.data.transforms import fit_size, resize_sample
from tests.factories import render_test_room


def test_resize_sample_matches_low_resolution_render():
    large, small = render_test_room(0, (96, 144)), render_test_room(0, (32, 48))
    resized = resize_sample(large, 32)
    np.testing.assert_allclose(resized.depth, small.depth, rtol=1e-4)
    np.testing.assert_array_equal(resized.instances, small.instances)
    np.testing.assert_allclose(resized.camera.pixel_to_ray, small.camera.pixel_to_ray, atol=1e-9)
    assert ndimage.binary_dilation(resized.boundary)[small.boundary].mean() > 0.95


@pytest.mark.parametrize("short_side", [20, 45, 200])
def test_resize_sample_keeps_curves_connected(short_side):
    sample = render_test_room(0, (96, 144))
    sample.boundary[:] = np.eye(96, 144, 7, bool)
    boundary = resize_sample(sample, short_side).boundary
    assert ndimage.label(boundary, np.ones((3, 3)))[1] == 1 and boundary.any(1).all()
    assert boundary.sum() < 2.5 * short_side


@pytest.mark.parametrize(
    ("size", "max_pixels", "expected"),
    [
        ((3000, 4000), 1_200_000, (948, 1264)),
        ((4000, 3000), 480 * 640, (640, 480)),
        ((1080, 1920), 1_200_000, (821, 1460)),
    ],
)
def test_fit_size_is_largest_within_limit(size, max_pixels, expected):
    assert fit_size(size, max_pixels) == expected


def test_short_side_applies_per_split():
    splits = open_for_training(DataConfig(layout="rooms", short_side=32))
    assert (splits.train[0].image.shape, splits.test[0].image.shape) == ((32, 48, 3), (64, 96, 3))
    splits = open_for_training(DataConfig(layout="rooms", scored_short_side=32))
    assert (splits.train[0].depth.shape, splits.test[0].depth.shape) == ((64, 96), (32, 48))
