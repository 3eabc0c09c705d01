"""The boundary branch: a full-resolution convolutional image path, and the boundary decoder."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax.models.casm import ChannelAttention, SpatialAttention, apply_gate
from modot_jax.models.layers import Conv, ConvBatchNorm
from modot_jax.models.spatial import crop_center, upsample_bilinear

_STRIDES = (16, 8, 4, 4, 1)  # Decoder input strides: the four levels, then the image path.


class ImagePath(nn.Module):
    """The paper's enhanced image path."""

    hidden_features: int
    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        conv = functools.partial(ConvBatchNorm, dtype=self.dtype)
        x = conv(self.hidden_features, name="layer0")(images, train=train)
        for index in range(1, 7):
            x = conv(self.hidden_features, (3, 3), name=f"layer{index}")(x, train=train)
        x = conv(self.features, name="layer7")(x, train=train)
        gates = (
            ChannelAttention(4, name="channel_gate")(x),
            SpatialAttention(name="spatial_gate")(x),
        )
        gated = jnp.concatenate([apply_gate(x, gate) for gate in gates], axis=-1)
        return conv(self.features, name="fuse")(gated, train=train)


class BoundaryDecoder(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, inputs: Sequence[Array], *, train: bool) -> tuple[Array, list[Array]]:
        """Decodes the four levels, coarse to fine, and then the image path.

        Returns the boundary features and five float32 (B, H, W) logits: four side outputs, then
        the final output.
        """
        conv = functools.partial(ConvBatchNorm, dtype=self.dtype)
        image_size, logits, carry = inputs[-1].shape[1:3], [], None
        for step, x in enumerate(inputs):
            x = conv(x.shape[-1] // 2, name=f"halve{step}")(x, train=train)
            if carry is not None:
                x = jnp.concatenate([x, crop_center(carry, *x.shape[1:3])], axis=-1)
            for index in range(2):
                x = conv(x.shape[-1], (3, 3), name=f"step{step}_layer{index}")(x, train=train)
            if step == len(inputs) - 1:
                break
            side = ConvBatchNorm(1, name=f"side{step}")(x, train=train)
            logits.append(crop_center(upsample_bilinear(side, _STRIDES[step], True), *image_size))
            features, factor = inputs[step + 1].shape[-1] // 2, _STRIDES[step] // _STRIDES[step + 1]
            if factor == 1:
                carry = Conv(features, use_bias=False, dtype=self.dtype, name=f"carry{step}")(x)
            else:
                carry = conv(features, name=f"carry{step}")(x, train=train)
                carry = upsample_bilinear(carry, factor, True)
        y = conv(x.shape[-1], (3, 3), name="last")(x, train=train)
        logits.append(Conv(1, use_bias=False, name="head")(y))
        return x, [output[..., 0] for output in logits]
