"""Tests the color jitter."""

import numpy as np
import pytest
from skimage.color import hsv2rgb, rgb2hsv

from modot_jax.data.augmentation import NO_COLOR_JITTER, apply_color_jitter, sample_color_jitter


def test_color_jitter_matches_scikit_image(generator):
    images = generator.integers(256, size=(40, 6, 6, 3), dtype=np.uint8)
    images[:, 0, :3] = [[0, 0, 0], [255, 255, 255], [90, 90, 10]]
    jitters = np.stack([NO_COLOR_JITTER] + [sample_color_jitter(generator) for _ in images[1:]])
    for image, jitter, actual in zip(
        images, jitters, apply_color_jitter(images, jitters), strict=True
    ):
        brightness, contrast_before, contrast_after, saturation, hue = jitter.astype(float)
        hsv = rgb2hsv(np.clip(np.clip(image + brightness, 0, 255) * contrast_before, 0, 255) / 255)
        hsv[..., 0] = (hsv[..., 0] + hue / 360) % 1
        hsv[..., 1] = np.minimum(hsv[..., 1] * saturation, 1)
        np.testing.assert_allclose(
            actual, np.clip(hsv2rgb(hsv) * 255 * contrast_after, 0, 255), atol=1e-3
        )


def test_color_jitter_probabilities_and_ranges(generator):
    jitters = np.stack([sample_color_jitter(generator) for _ in range(4000)])
    is_enabled = jitters != NO_COLOR_JITTER
    assert is_enabled.mean(0) == pytest.approx([0.5, 0.25, 0.25, 0.5, 0.5], abs=0.03)
    assert not (is_enabled[:, 1] & is_enabled[:, 2]).any()
    assert jitters.max(0) == pytest.approx([32, 1.5, 1.5, 1.5, 36], rel=0.01)
    assert jitters.min(0) == pytest.approx([-32, 0.5, 0.5, 0.5, -36], rel=0.02)
