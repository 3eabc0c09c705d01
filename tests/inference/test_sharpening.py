"""Sharpening of depth discontinuities along predicted boundaries."""

import numpy as np
import pytest
from scipy import ndimage

import modot_jax
from modot_jax.inference.options import should_sharpen_depth
from modot_jax.inference.postprocessing import sharpen_depth
from modot_jax.io.resize import resize_image
from modot_jax.metrics.sharpness import boundary_f1, floating_points
from tests.factories import IMAGE_SIZE, create_random_model, render_test_room, run_cli, save_array


def make_disk_scene(scale=1):
    """Returns the depth and boundary mask of a disk in front of a constant-depth background."""
    y, x = (np.indices(np.multiply(IMAGE_SIZE, scale)) + 0.5) / scale
    is_inside = np.hypot(y - 16, x - 23) < 9
    return np.where(is_inside, 2, 4).astype("f4"), is_inside & ~ndimage.binary_erosion(is_inside)


def simulate_prediction(depth, boundary):
    downsampled = depth.reshape(8, 4, 12, 4).mean((1, 3))
    dilated = np.maximum(0.97 * boundary, 0.6 * ndimage.binary_dilation(boundary))
    return resize_image(downsampled, IMAGE_SIZE), dilated.astype("f4")


@pytest.mark.parametrize("scale", [1, 5])
def test_sharpening_restores_discontinuity(scale):
    target, (depth, boundary) = make_disk_scene(scale)[0], simulate_prediction(*make_disk_scene())
    bilinear, actual = (
        resize_image(depth, target.shape),
        sharpen_depth(depth, boundary, target.shape, 4),
    )
    assert np.abs(actual - target).mean() < 0.5 * np.abs(bilinear - target).mean()
    assert boundary_f1(actual, target) > boundary_f1(bilinear, target) + 0.2
    assert (
        floating_points(actual, target)[1].sum() < 0.7 * floating_points(bilinear, target)[1].sum()
    )


def test_sharpening_requires_boundary_and_discontinuity():
    depth, boundary = simulate_prediction(*make_disk_scene())
    np.testing.assert_array_equal(
        sharpen_depth(depth, 0.4 * boundary, (64, 96), 4), resize_image(depth, (64, 96))
    )
    y, x = np.indices(IMAGE_SIZE, "f4")
    smooth_depth = np.exp(0.03 * x + 0.01 * y)
    np.testing.assert_allclose(
        sharpen_depth(smooth_depth, boundary, IMAGE_SIZE, 4)[6:-6], smooth_depth[6:-6], rtol=1e-5
    )


def test_sharpening_preserves_depth_range(generator):
    for depth, boundary in generator.random((10, 2, *IMAGE_SIZE), "f4"):
        actual = sharpen_depth(depth, boundary, IMAGE_SIZE, 4)
        assert depth.min() * 0.999 <= actual.min() and actual.max() <= depth.max() * 1.001
    assert sharpen_depth(*np.ones((2, 1, 1), "f4"), (1, 1), 4) == 1


def test_predictor_and_command_sharpen_by_default(ray_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modot_jax.inference.forward.sharpen_depth", lambda depth, *_: 0 * depth - 1
    )
    predictor, image_path = (
        modot_jax.load(ray_model),
        save_array(tmp_path / "in/a.png", render_test_room().image),
    )
    assert predictor(image_path, sharpen=False).depth.min() > 0 > predictor(image_path).depth.max()

    def is_sharpened(*flags):
        output = tmp_path / "out"
        assert (
            run_cli("predict", ray_model, image_path, "--output", output, "--no-preview", *flags)
            == 0
        )
        return np.load(output / "a.png.npz")["depth"].max() < 0

    assert is_sharpened() and is_sharpened("--protocol=paper", "--sharpen")
    assert not is_sharpened("--no-sharpen") and not is_sharpened("--protocol=paper")


def test_default_skips_depth_only_and_upsampler_models():
    with_upsampler = create_random_model(upsampler=True).metadata
    assert should_sharpen_depth(with_upsampler, "stage1", None) and not should_sharpen_depth(
        with_upsampler, "refiner", None
    )
    depth_only = create_random_model(boundary=False, refiner=False).metadata
    assert not should_sharpen_depth(depth_only, "stage1", None)
