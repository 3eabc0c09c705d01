"""The second stage (the paper's SSR), which refines both maps from stage one's features."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.casm import CASM
from modot_jax.models.interfaces import Features, Outputs
from modot_jax.models.layers import Conv, ConvBatchNorm
from modot_jax.models.spatial import crop_center, upsample_bilinear

# Bilinear upsampling blurs a discontinuity over four pixels, so these offsets sample both surfaces.
_UPSAMPLER_RADII = (2, 4)
_UPSAMPLER_OFFSETS = [(0, 0)] + [
    (dy * radius, dx * radius)
    for radius in _UPSAMPLER_RADII
    for dy in (-1, 0, 1)
    for dx in (-1, 0, 1)
    if dy or dx
]
_UPSAMPLER_FEATURES = 24
_DIFFERENCE_GAIN = 10.0  # Scales a typical depth difference to the magnitude of the other features.


class Bottleneck(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        conv, features = functools.partial(ConvBatchNorm, dtype=self.dtype), x.shape[-1]
        y = conv(features // 4, name="layer1")(x, train=train)
        y = conv(features // 4, (3, 3), name="layer2")(y, train=train)
        return nn.relu(x + conv(features, relu=False, name="layer3")(y, train=train))


class LearnedUpsampler(nn.Module):
    """Computes each pixel as a convex combination of neighboring depths. Not in the paper."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, blurred: Array, guide: Array, *, train: bool) -> Array:
        """Refines a bilinearly upsampled (B, H, W, 1) map, guided by (B, H, W, C) features."""
        height, width, margin = *blurred.shape[1:3], max(_UPSAMPLER_RADII)
        padded = jnp.pad(blurred, ((0, 0), (margin, margin), (margin, margin), (0, 0)), "edge")
        neighbors = [
            padded[:, margin + dy :, margin + dx :][:, :height, :width]
            for dy, dx in _UPSAMPLER_OFFSETS
        ]
        differences = jnp.concatenate(neighbors, axis=-1) - blurred
        contrast = jnp.tanh(_DIFFERENCE_GAIN * differences).astype(guide.dtype)
        x = jnp.concatenate([guide, contrast], axis=-1)
        for index in range(2):
            conv = ConvBatchNorm(
                _UPSAMPLER_FEATURES, (3, 3), dtype=self.dtype, name=f"layer{index}"
            )
            x = conv(x, train=train)
        logits = Conv(len(_UPSAMPLER_OFFSETS), dtype=self.dtype, name="choice")(x)
        weights = nn.softmax(logits.astype(jnp.float32))
        return blurred + (weights * differences).sum(axis=-1, keepdims=True)


class Refiner(nn.Module):
    max_depth: float  # In model units.
    learned_upsampler: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, inputs: Features, *, train: bool) -> Outputs:
        _, height, width, features = inputs.boundary.shape
        shrink = functools.partial(ConvBatchNorm, features, stride=2, dtype=self.dtype)
        boundary = shrink((3, 3), name="shrink0")(inputs.boundary, train=train)
        boundary = shrink(name="shrink1")(boundary, train=train)
        depth = Conv(features, dtype=self.dtype, name="narrow")(inputs.depth)
        boundary, casm_depth = CASM(dtype=self.dtype, name="casm")(boundary, depth, train=train)

        depth = Bottleneck(self.dtype, name="depth_bottleneck")(depth + casm_depth, train=train)
        depth_logits = ops.resize_bilinear(Conv(1, name="depth_head")(depth), height, width)
        if self.learned_upsampler:
            upsampler = LearnedUpsampler(self.dtype, name="upsampler")
            depth_logits = upsampler(depth_logits, inputs.boundary, train=train)

        boundary = inputs.boundary + crop_center(upsample_bilinear(boundary, 4), height, width)
        boundary = Bottleneck(self.dtype, name="boundary_bottleneck")(boundary, train=train)
        logits = Conv(1, name="boundary_head")(boundary)
        return Outputs(nn.sigmoid(depth_logits)[..., 0] * self.max_depth, (logits[..., 0],))
