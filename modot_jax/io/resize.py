"""Resizes NumPy images and maps with Pillow."""

import numpy as np
from PIL import Image


def resize_image(
    values: np.ndarray,
    size: tuple[int, ...],
    resampling: Image.Resampling = Image.Resampling.BILINEAR,
) -> np.ndarray:
    """Resizes an (H, W, 3) uint8 image or an (H, W) float32 map to `size`, (height, width).

    The bilinear filter antialiases when it downsamples. If `values` already has that size, it is
    returned without a copy.
    """
    height, width = size
    if values.shape[:2] == (height, width):
        return values
    return np.array(Image.fromarray(values).resize((width, height), resampling))
