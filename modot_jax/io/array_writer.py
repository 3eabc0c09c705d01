"""Writes arrays as .npy or image files."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modot_jax.io.safe_write import write_atomically


def write_array(path: Path, values: np.ndarray, **options: Any) -> None:
    """Writes `values` atomically, in the format of `encode_array`."""
    with write_atomically(path) as temporary_path:
        encode_array(temporary_path, values, **options)


def encode_array(path: Path, values: np.ndarray, **options: Any) -> None:
    """Writes an .npy or image file, selected by the suffix of `path`. Passes `options` to Pillow.

    In an image file, a boolean array becomes 0 and 255.
    """
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    else:
        pixels = values.view(np.uint8) * np.uint8(255) if values.dtype == bool else values
        Image.fromarray(pixels).save(path, None, **{"compress_level": 1} | options)
