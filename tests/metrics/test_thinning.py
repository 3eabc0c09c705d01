import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, map_coordinates
from skimage import morphology

from modot_jax.metrics.ods.thinning import apply_triangle_filter, suppress_non_maxima, thin_mask


@pytest.mark.parametrize("width", [1, 2, 9, 63, 64, 65, 127, 128, 200])
def test_thinning_matches_scikit_image(width):
    generator = np.random.default_rng(width)
    for height in (1, 2, 7, 40):
        noise = generator.random((height, width))
        masks = [noise < density for density in (0, 0.3, 0.6, 0.9, 1)]
        for mask in (*masks, gaussian_filter(noise, 3) > 0.5, (noise < 0.7).T):
            assert np.array_equal(thin_mask(mask), morphology.thin(mask))


def test_triangle_filter_reflects_at_border():
    corner_impulse = np.zeros((3, 3), np.float32)
    corner_impulse[0, 0] = 16
    assert np.array_equal(apply_triangle_filter(corner_impulse, 1), np.outer([3, 1, 0], [3, 1, 0]))
    center_impulse = np.pad(np.float32([[625]]), 4)
    np.testing.assert_allclose(
        apply_triangle_filter(center_impulse, 4)[0], [1, 2, 3, 4, 5, 4, 3, 2, 1], rtol=1e-6
    )


@pytest.mark.parametrize("shape", [(2, 2), (7, 30), (50, 60)])
def test_suppression_matches_angle_based_reference(shape, generator):
    probability = gaussian_filter(generator.random(shape, np.float32), 1)
    grad_y, grad_x = np.gradient(apply_triangle_filter(probability, 4))
    (grad_yy, grad_xy), grad_xx = np.gradient(grad_y), np.gradient(grad_x, axis=1)
    angle = np.arctan(grad_yy * np.sign(-grad_xy) / (grad_xx + 1e-5)) % np.pi
    sizes = np.reshape(shape, (2, 1, 1))
    expected, positions = probability.copy(), np.indices(shape)
    for sign in (1, -1):
        coordinates = np.clip(
            positions + sign * np.array([np.sin(angle), np.cos(angle)]), 0, sizes - 1.001
        )
        expected[1.01 * probability < map_coordinates(probability, coordinates, order=1)] = 0
    border_distance = np.minimum(positions, sizes - 1 - positions)
    expected *= np.minimum(border_distance / min(5, min(shape) // 2), 1).prod(axis=0)
    np.testing.assert_allclose(suppress_non_maxima(probability), expected, rtol=1e-6)


def test_suppression_keeps_only_ridge_maxima():
    y, x = np.indices((40, 60))
    ridge_offset = x - 20 - 0.4 * y
    maxima = suppress_non_maxima(np.exp(-(ridge_offset**2) / 8).astype(np.float32)) > 0.1
    assert maxima[5:-5].any(axis=1).all()
    assert abs(ridge_offset[5:-5][maxima[5:-5]]).max() < 1
