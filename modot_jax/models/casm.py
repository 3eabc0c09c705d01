"""CASM, the Cross-Attention Strip Module, which exchanges depth and boundary features."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.config import CasmVariant
from modot_jax.models.layers import Conv, ConvBatchNorm

_GATE_REDUCTION = 16
_MIN_HIDDEN_FEATURES = 4  # The paper's minimum. With fewer, all ReLUs may be inactive.


class ChannelAttention(nn.Module):
    """Channel gates, in float32: each gate value multiplies every pixel of its channel."""

    reduction: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Returns float32 (B, 1, 1, C) gates in 0..1."""
        batch_size, _, _, features = x.shape
        pixels = x.reshape(batch_size, 1, -1, features)
        pooled = [ops.reduce_max(pixels, 2), pixels.mean(2, jnp.float32, keepdims=True)]
        hidden_features = max(features // self.reduction, _MIN_HIDDEN_FEATURES)
        y = Conv(hidden_features, use_bias=False, name="squeeze")(jnp.concatenate(pooled, axis=2))
        y = Conv(features, use_bias=False, name="excite")(nn.relu(y))
        return ops.sigmoid(y.sum(2, keepdims=True))


class SpatialAttention(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Returns float32 (B, H, W, 1) gates in 0..1."""
        pooled = jnp.concatenate([ops.reduce_max(x, 3), x.mean(3, keepdims=True)], axis=3)
        return ops.sigmoid(Conv(1, (5, 5), name="conv")(pooled))


def apply_gate(x: Array, gate: Array) -> Array:
    """Returns `x + x * gate` in the dtype of `x`. The gate's gradient is summed in float32."""
    return (x * (1 + gate)).astype(x.dtype)


class Strip(nn.Module):
    kernel_size: tuple[int, int]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        conv = functools.partial(
            ConvBatchNorm, x.shape[-1], self.kernel_size, use_bias=True, dtype=self.dtype
        )
        x = conv(name="first")(x, train=train)
        return conv(relu=False, name="second")(x, train=train)


class StripFusion(nn.Module):
    """The paper's MSS-Fuse: parallel strip convolutions of two lengths and a square convolution."""

    with_square: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        def apply_strips(length: int) -> Array:
            horizontal = Strip((1, length), self.dtype, name=f"across{length}")(x, train=train)
            vertical = Strip((length, 1), self.dtype, name=f"down{length}")(x, train=train)
            return nn.relu(horizontal + vertical)

        conv = functools.partial(ConvBatchNorm, x.shape[-1], dtype=self.dtype)
        branches = [apply_strips(7), apply_strips(11)]
        if self.with_square:
            branches.insert(1, conv((3, 3), use_bias=True, name="square")(x, train=train))
        return conv(name="fuse")(jnp.concatenate(branches, axis=-1), train=train)


class CASM(nn.Module):
    variant: CasmVariant = "whole"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, boundary: Array, depth: Array, *, train: bool) -> tuple[Array, Array]:
        """Returns new (boundary, depth) features of the same shape."""
        new_boundary = self._gate_channels(boundary, depth, "gate_from_depth")
        new_depth = self._gate_channels(depth, boundary, "gate_from_boundary")
        if self.variant == "spatial_gate":
            new_boundary += (boundary * SpatialAttention(name="spatial_gate")(depth)).astype(
                boundary.dtype
            )
        if self.variant == "gates_in_series":
            boundary, depth = new_boundary, new_depth
        if self.variant != "no_strips":
            mix = Conv(depth.shape[-1], dtype=self.dtype, name="mix")
            strips = StripFusion(self.variant != "no_square", self.dtype, name="strips")
            new_depth += strips(mix(jnp.concatenate([boundary, depth], axis=-1)), train=train)
        return new_boundary, new_depth

    @nn.nowrap
    def _gate_channels(self, x: Array, source: Array, name: str) -> Array:
        if self.variant in ("no_gates", f"no_{name}"):
            return x
        return apply_gate(x, ChannelAttention(_GATE_REDUCTION, name=name)(source))
