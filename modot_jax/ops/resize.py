"""Bilinear resizing and adaptive average pooling of (B, H, W, C) maps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from modot_jax.ops.backend import insert_cpu_barrier, select_implementation
from modot_jax.ops.primitives import einsum


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def resize_bilinear(x: Array, height: int, width: int, align_corners: bool = False) -> Array:
    """Resizes like PyTorch's `interpolate`: clamped at the edges, and without antialiasing."""
    interpolate = select_implementation(
        _interpolate_by_matmul, cpu=_interpolate_by_gather, gpu=_interpolate_by_gather
    )
    x = interpolate(insert_cpu_barrier(x), 2, x.shape[2], width, align_corners)
    x = interpolate(insert_cpu_barrier(x), 1, x.shape[1], height, align_corners)
    return insert_cpu_barrier(x)


def adaptive_average_pool(x: Array, bins: int) -> Array:
    """Averages to (B, bins, bins, C). Bins overlap where they do not divide a side."""
    for axis in (1, 2):
        edges = np.arange(bins + 1)[:, None] * x.shape[axis] / bins
        cells = np.arange(x.shape[axis])
        is_inside = (cells >= np.floor(edges[:-1])) & (cells < np.ceil(edges[1:]))
        x = _multiply_along_axis(x, axis, is_inside / is_inside.sum(axis=1, keepdims=True))
    return x


def _multiply_along_axis(x: Array, axis: int, matrix: np.ndarray) -> Array:
    """Applies an (output length, input length) matrix along axis 1 or 2."""
    subscripts = "uh,bhwc->buwc" if axis == 1 else "vw,bhwc->bhvc"
    return einsum(subscripts, jnp.asarray(matrix, x.dtype), x).astype(x.dtype)


def _get_sample_positions(input_size: int, output_size: int, align_corners: bool) -> np.ndarray:
    if align_corners:
        return np.linspace(0, input_size - 1, output_size)
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    return np.clip(centers, 0, input_size - 1)


def _make_interpolation_matrix(
    input_size: int, output_size: int, align_corners: bool
) -> np.ndarray:
    positions = _get_sample_positions(input_size, output_size, align_corners)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(input_size)), 0)


def _interpolate_by_matmul(
    x: Array, axis: int, input_size: int, output_size: int, align_corners: bool
) -> Array:
    matrix = _make_interpolation_matrix(input_size, output_size, align_corners)
    return _multiply_along_axis(x.astype(jnp.float32), axis, matrix).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _interpolate_by_gather(
    x: Array, axis: int, input_size: int, output_size: int, align_corners: bool
) -> Array:
    positions = _get_sample_positions(input_size, output_size, align_corners)
    low, high = (
        jnp.take(x, indices.astype(np.int32), axis, mode="clip").astype(jnp.float32)
        for indices in (np.floor(positions), np.ceil(positions))
    )
    fraction = (positions % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    return (low + fraction * (high - low)).astype(x.dtype)


def _compute_interpolation_grad(
    axis: int, input_size: int, output_size: int, align_corners: bool, _: None, cotangent: Array
) -> tuple[Array]:
    """Computes the gradient by matmul, since the gather's default VJP is a slow scatter."""
    matrix = _make_interpolation_matrix(input_size, output_size, align_corners)
    return (_multiply_along_axis(cotangent, axis, matrix.T),)


_interpolate_by_gather.defvjp(
    lambda *arguments: (_interpolate_by_gather(*arguments), None), _compute_interpolation_grad
)
