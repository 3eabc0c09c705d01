"""LayerNorm, BatchNorm and GroupNorm. Statistics are float32; outputs have the input dtype."""

import functools

import jax
from jax import Array

from modot_jax.ops import cpu, gpu
from modot_jax.ops.backend import select_implementation
from modot_jax.ops.primitives import NORM_EPSILON, normalize_over_axes


@functools.partial(jax.jit, static_argnames="epsilon")
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float = NORM_EPSILON) -> Array:
    """Normalizes over the last axis."""
    implementation = select_implementation(
        lambda x, scale, bias, epsilon: normalize_over_axes(x, scale, bias, (-1,), epsilon)[0],
        cpu=cpu.layer_norm,
        gpu=gpu.layer_norm,
    )
    return implementation(x, scale, bias, epsilon)


@functools.partial(jax.jit, static_argnames="relu")
def batch_norm(x: Array, scale: Array, bias: Array, relu: bool) -> tuple[Array, Array, Array]:
    """Normalizes a (B, H, W, C) map with batch statistics, and applies a ReLU if `relu`.

    Also returns the (C,) mean and biased variance, which carry no gradient.
    """
    implementation = select_implementation(_batch_norm, cpu=cpu.batch_norm, gpu=gpu.batch_norm)
    y, mean, variance = implementation(x, scale, bias, relu)
    return y, jax.lax.stop_gradient(mean.ravel()), jax.lax.stop_gradient(variance.ravel())


def group_norm(x: Array, scale: Array, bias: Array, group_size: int) -> Array:
    """Normalizes each image of a (B, H, W, C) map over groups of `group_size` channels."""
    x_groups, scale, bias = (v.reshape(*v.shape[:-1], -1, group_size) for v in (x, scale, bias))
    return normalize_over_axes(x_groups, scale, bias, axes=(1, 2, 4))[0].reshape(x.shape)


def _batch_norm(x: Array, scale: Array, bias: Array, relu: bool) -> tuple[Array, Array, Array]:
    y, mean, variance = normalize_over_axes(x, scale, bias, axes=(0, 1, 2))
    return jax.nn.relu(y) if relu else y, mean, variance
