"""Plain JAX primitives for the operations. Float32 operands are never rounded to TF32."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

NORM_EPSILON = 1e-5


def einsum(subscripts: str, a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Contracts `a` with `b`. The sum is accumulated in float32, and returned as `dtype`."""
    return jnp.einsum(subscripts, a, b, precision=_get_precision(a), preferred_element_type=dtype)


def convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolves in the dtype of `kernel`, with zero padding. Returns the dtype of `x`."""
    operand, precision = x.astype(kernel.dtype), _get_precision(kernel)
    if kernel.shape[:2] == (1, 1):
        y = jnp.dot(operand[:, ::stride, ::stride], kernel[0, 0], precision=precision)
    else:
        y = lax.conv_general_dilated(
            operand,
            kernel,
            (stride, stride),
            [(side // 2, side // 2) for side in kernel.shape[:2]],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision,
        )
    return y.astype(x.dtype)


def normalize_over_axes(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float = NORM_EPSILON
) -> tuple[Array, Array, Array]:
    """Normalizes over `axes`. Also returns the float32 mean and biased variance."""
    mean = x.mean(axes, jnp.float32, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    y = (x - mean) * lax.rsqrt(variance + epsilon) * scale + bias
    return y.astype(x.dtype), mean, variance


def transpose_in_memory(x: Array) -> Array:
    """Swaps the last two axes by a copy. XLA:CPU's fast matmul needs a row-major left operand."""
    swapped = x.swapaxes(-1, -2)
    # Without the intermediate flattening, XLA would only change the layout annotation.
    return lax.optimization_barrier(swapped.ravel()).reshape(swapped.shape)


def _get_precision(x: Array) -> lax.Precision | None:
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
