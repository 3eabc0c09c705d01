"""Activations, the residual sum and the maximum."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from modot_jax.ops.backend import insert_cpu_barrier, insert_fusion_barrier, select_implementation

_MIN_WIDE_FEATURES = 2048


def relu(x: Array) -> Array:
    """Returns max(x, 0)."""
    return insert_cpu_barrier(jax.nn.relu(x))


def sigmoid(x: Array) -> Array:
    """The logistic function, evaluated once per value even if the result is then broadcast."""
    return insert_fusion_barrier(jax.nn.sigmoid(x))


def add_residual(x: Array, branch: Array) -> Array:
    """Returns `x + branch`, materialized so that later blocks do not recompute earlier sums."""
    return select_implementation(insert_fusion_barrier, gpu=_insert_forward_barrier)(x + branch)


# The gradient has no barrier, so XLA fuses it with the drop-path mask multiplication.
_insert_forward_barrier = jax.custom_vjp(lambda x: jax.lax.optimization_barrier(x))
_insert_forward_barrier.defvjp(
    lambda x: (_insert_forward_barrier(x), None), lambda _, grad: (grad,)
)


def add_bias(x: Array, bias: Array) -> Array:
    """Adds a (C,) bias to a (B, H, W, C) map in its dtype. The gradient is summed in float32."""
    return select_implementation(_add_rounded_bias, gpu=_add_epilogue_bias)(x, bias)


def _add_rounded_bias(x: Array, bias: Array) -> Array:
    return (x + bias.astype(x.dtype).astype(jnp.float32)).astype(x.dtype)


@jax.custom_vjp
def _add_epilogue_bias(x: Array, bias: Array) -> Array:
    """Adds in the dtype of `x`: XLA fuses a bias into the matmul only if their dtypes match."""
    return x + bias.astype(x.dtype)


def _compute_bias_grads(bias: Array, cotangent: Array) -> tuple[Array, Array]:
    terms = cotangent.astype(jnp.float32)
    if len(bias) >= _MIN_WIDE_FEATURES:
        # Reduce per image first, so that XLA fuses the GELU gradient into the reduction.
        terms = jax.lax.optimization_barrier(terms.sum((1, 2), keepdims=True))
    return cotangent, terms.sum((0, 1, 2)).astype(bias.dtype)


_add_epilogue_bias.defvjp(lambda x, bias: (_add_epilogue_bias(x, bias), bias), _compute_bias_grads)


def gelu(x: Array) -> Array:
    """The exact GELU, evaluated in float32."""
    return select_implementation(_compute_gelu, cpu=_recomputing_gelu, gpu=_recomputing_gelu)(x)


def _compute_gelu(x: Array) -> Array:
    """Computes GELU with erf. `jax.nn.gelu` uses erfc, which is several times slower."""
    y = x.astype(jnp.float32)
    return (0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))).astype(x.dtype)


def _compute_gelu_grad(x: Array, cotangent: Array) -> tuple[Array]:
    # The barrier prevents XLA from storing the forward pass's float32 erf for the gradient.
    x, cotangent = jax.lax.optimization_barrier((x, cotangent))
    y = x.astype(jnp.float32)
    slope = 0.5 * (1 + jax.lax.erf(y * 0.5**0.5)) + y * jnp.exp(-0.5 * y * y) * (2 * jnp.pi) ** -0.5
    return ((cotangent * slope).astype(x.dtype),)


_recomputing_gelu = jax.custom_vjp(_compute_gelu)
_recomputing_gelu.defvjp(lambda x: (_compute_gelu(x), x), _compute_gelu_grad)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def reduce_max(x: Array, axis: int) -> Array:
    """Returns the maximum over `axis`, which is kept with length 1.

    `jnp.max` selects the gradient's index by equality, which fails if XLA recomputes `x` with
    different rounding. This function selects it by argmax.
    """
    return x.max(axis, keepdims=True)


@reduce_max.defjvp
def _compute_max_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    is_max = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) == x.argmax(axis, keepdims=True)
    return reduce_max(x, axis), jnp.where(is_max, tangent, 0).sum(axis, keepdims=True)
