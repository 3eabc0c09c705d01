"""Padding, cropping and rearranging of (B, H, W, C) maps."""

import jax.numpy as jnp
from jax import Array

from modot_jax import ops


def upsample_bilinear(x: Array, factor: int, align_corners: bool = False) -> Array:
    """Upsamples the height and width by `factor`."""
    if factor == 1:
        return x
    return ops.resize_bilinear(x, x.shape[1] * factor, x.shape[2] * factor, align_corners)


def crop_center(x: Array, height: int, width: int) -> Array:
    """Returns a center crop. An odd excess row or column is removed at the bottom or right."""
    top, left = (x.shape[1] - height) // 2, (x.shape[2] - width) // 2
    return x[:, top : top + height, left : left + width]


def pad_to_multiple(x: Array, multiple: int) -> Array:
    """Adds zeros at the bottom and right."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple), (0, -x.shape[2] % multiple), (0, 0)))


def pixel_shuffle(x: Array) -> Array:
    """Upsamples by 2: channel 4c + 2i + j becomes channel c at offset (row i, column j)."""
    batch_size, height, width, _ = x.shape
    x = x.reshape(batch_size, height, width, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch_size, 2 * height, 2 * width, -1)


def split_into_patches(x: Array, size: int) -> Array:
    """Returns (B, H / size, W / size, size, size, C). `size` must divide both sides."""
    batch_size, height, width, features = x.shape
    return x.reshape(batch_size, height // size, size, width // size, size, features).swapaxes(2, 3)
