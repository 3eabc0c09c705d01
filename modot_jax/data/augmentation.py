"""Color jitter, whose parameters are sampled by the loader and applied on the device.

Host-to-device transfers thus stay uint8, and the loader avoids a transform that is slower than
decoding.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

# Brightness, contrast before and after the HSV adjustment, saturation, and hue in degrees.
NO_COLOR_JITTER = np.array([0, 1, 1, 1, 0], np.float32)
_MIN_JITTER = (-32, 0.5, 0.5, 0.5, -36)
_MAX_JITTER = (32, 1.5, 1.5, 1.5, 36)


def sample_color_jitter(generator: np.random.Generator) -> np.ndarray:
    """Returns (5,) float32 parameters. Each adjustment is enabled with probability 0.5."""
    brightness, contrast, contrast_first, saturation, hue = generator.random(5) < 0.5
    is_enabled = [
        brightness,
        contrast & contrast_first,
        contrast & ~contrast_first,
        saturation,
        hue,
    ]
    return np.where(
        is_enabled, generator.uniform(_MIN_JITTER, _MAX_JITTER), NO_COLOR_JITTER
    ).astype(np.float32)


def apply_color_jitter(images: Array, parameters: Array) -> Array:
    """Applies (B, 5) `parameters` to (B, H, W, 3) `images`. Returns float32 in [0, 255]."""
    brightness, contrast_before, contrast_after, saturation, hue = parameters.T[
        ..., None, None, None
    ]
    x = jnp.clip(jnp.clip(images + brightness, 0, 255) * contrast_before, 0, 255)
    return jnp.clip(_adjust_hsv(x, saturation, hue) * contrast_after, 0, 255)


def _adjust_hsv(x: Array, saturation_factor: Array, hue_degrees: Array) -> Array:
    red, green, blue = jnp.split(x, 3, axis=-1)
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    divisor = jnp.maximum(chroma, 1e-6)
    hue_sector = jnp.select(
        [(red >= green) & (red >= blue), green >= blue],
        [(green - blue) / divisor, (blue - red) / divisor + 2],
        (red - green) / divisor + 4,
    )
    channel_phase = (hue_sector + hue_degrees / 60 + np.array([5, 3, 1], np.float32)) % 6
    chroma = jnp.minimum(chroma * saturation_factor, value)
    return value - chroma * jnp.clip(jnp.minimum(channel_phase, 4 - channel_phase), 0, 1)
