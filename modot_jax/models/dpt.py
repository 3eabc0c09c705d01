"""A compact decoder for a vision transformer, in the style of DPT (Ranftl et al., 2021).

Nearly all of its parameters are at the encoder's stride of 14. CASM exchanges depth and boundary
features at stride 7. A low-channel image branch at stride 2 localizes the edges of both outputs.
"""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.casm import CASM
from modot_jax.models.interfaces import Decoder, Features, Outputs
from modot_jax.models.layers import Conv, ConvBatchNorm, LayerNorm, PatchEmbedding
from modot_jax.models.spatial import pad_to_multiple, pixel_shuffle, upsample_bilinear
from modot_jax.models.variables import ZEROS, Initializer
from modot_jax.models.vit import PATCH_SIZE, DINOv2

_TRUNK_BLOCK_COUNT = 3
_NEIGHBOR_RADII = (2, 4)  # In stride-2 pixels. The radii span the blur of the coarse depth.
_NEIGHBOR_OFFSETS = [
    (dy * radius, dx * radius)
    for radius in _NEIGHBOR_RADII
    for dy, dx in ((-1, 0), (1, 0), (0, -1), (0, 1))
]
# The center's softmax weight at zero logits, relative to 1 per neighbor. The initial output is thus
# close to bilinear upsampling.
_CENTER_WEIGHT = 8.0
_MAX_LOGIT = 30.0
_DEPTH_LOGIT_OFFSET = -1.0  # The initial depth is 27% of `max_depth`, a typical indoor value.


class ResidualBlock(nn.Module):
    """A residual block of a 3x3 and a 1x1 convolution, initialized to the identity."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = _apply_conv_relu(x, x.shape[-1], 3, self.dtype, "hidden")
        project = Conv(x.shape[-1], (1, 1), False, self.dtype, ZEROS, name="project")
        return ops.add_residual(x, project(y))


class Trunk(nn.Module):
    """Fuses the encoder's maps, and adds the image-level context that determines metric scale."""

    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = LayerNorm(name="norm")(Conv(self.features, dtype=self.dtype, name="fuse")(x))
        context = nn.relu(x).mean((1, 2), jnp.float32, keepdims=True)
        x += Conv(self.features, kernel_init=ZEROS, name="context")(context).astype(x.dtype)
        for index in range(_TRUNK_BLOCK_COUNT):
            x = ResidualBlock(self.dtype, name=f"block{index}")(x)
        return x


class ConvexUpsampler(nn.Module):
    """Upsamples depth as a convex combination of neighboring values, which sharpens edges."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, coarse: Array, guide: Array) -> Array:
        """Upsamples a (B, h, w, 1) map to (B, 2H, 2W, 1), guided by (B, H, W, C) features."""
        height, width, margin = *guide.shape[1:3], max(_NEIGHBOR_RADII)
        center = ops.resize_bilinear(coarse, height, width)[..., 0]
        padded = jnp.pad(center, ((0, 0), (margin, margin), (margin, margin)), "edge")
        neighbors = [
            padded[:, margin + dy :, margin + dx :][:, :height, :width]
            for dy, dx in _NEIGHBOR_OFFSETS
        ]
        differences = ops.insert_fusion_barrier(jnp.stack(neighbors) - center)
        contrast = jnp.tanh(10 * differences).transpose(1, 2, 3, 0).astype(guide.dtype)
        x = _apply_conv_relu(jnp.concatenate([guide, contrast], -1), 16, 1, self.dtype, "hidden")
        logits = Conv(4 * len(neighbors), dtype=self.dtype, name="logits")(x)
        # In the layout (neighbor, subpixel, B, H, W), the softmax is element-wise over contiguous
        # maps.
        logits = jnp.moveaxis(logits, -1, 0).reshape(len(neighbors), 4, *center.shape)
        weights = jnp.exp(jnp.minimum(logits.astype(jnp.float32), _MAX_LOGIT))
        weights = ops.insert_fusion_barrier(weights)
        offsets = (weights * differences[:, None]).sum(0) / (weights.sum(0) + _CENTER_WEIGHT)
        upsampled = ops.resize_bilinear(coarse, 2 * height, 2 * width)
        return upsampled + pixel_shuffle(jnp.moveaxis(ops.insert_fusion_barrier(offsets), 0, -1))


def _apply_conv_relu(x: Array, features: int, size: int, dtype: DTypeLike, name: str) -> Array:
    """Applies a convolution and ReLU. BatchNorm is omitted: it would dominate the run time."""
    he_normal = Initializer("normal", (2 / (size**2 * x.shape[-1])) ** 0.5)
    return ops.relu(Conv(features, (size, size), True, dtype, he_normal, name=name)(x))


class DPTDecoder(Decoder):
    """The decoder. `config.decoder_features` are its channels at strides 14, 7, 3.5 and 2."""

    input_strides = DINOv2.strides
    output_stride = 1
    supports_refiner = False

    @nn.compact
    def __call__(
        self, images: Array, feature_maps: Sequence[Array], *, train: bool
    ) -> tuple[Outputs, Features | None]:
        fine_features, dtype = self.config.decoder_features[3], self.dtype
        edges = PatchEmbedding(fine_features, 2, dtype, name="image_embedding")(
            pad_to_multiple(images, PATCH_SIZE)
        )
        edges = _apply_conv_relu(edges, fine_features, 3, dtype, "image_path")
        x, coarse_depth = self._decode_coarse_levels(feature_maps, edges, train)
        y = ops.resize_bilinear(
            Conv(fine_features, dtype=dtype, name="carry")(x), *edges.shape[1:3]
        )
        y = _apply_conv_relu(y + edges, fine_features, 3, dtype, "fine0")
        y = _apply_conv_relu(y, fine_features, 3, dtype, "fine1")

        height, width = images.shape[1:3]
        depth, boundary_logits = None, []
        if self.config.ablation.tasks != "boundaries":
            logits = ConvexUpsampler(dtype, name="upsampler")(coarse_depth, y)
            depth = nn.sigmoid(logits[:, :height, :width, 0] + _DEPTH_LOGIT_OFFSET) * self.max_depth
        if self.with_boundaries:
            logits = pixel_shuffle(Conv(4, name="boundary_head")(y)).astype(jnp.float32)
            boundary_logits.append(logits[:, :height, :width, 0])
        return Outputs(depth, tuple(boundary_logits)), None

    @nn.nowrap
    def _decode_coarse_levels(
        self, feature_maps: Sequence[Array], edges: Array, train: bool
    ) -> tuple[Array, Array]:
        """Returns the features of both tasks, and the one-channel depth logits, at stride 3.5."""
        trunk_features, branch_features, features, _ = self.config.decoder_features
        conv = functools.partial(Conv, dtype=self.dtype)
        trunk = Trunk(trunk_features, self.dtype, name="trunk")(jnp.concatenate(feature_maps, -1))
        # Earlier encoder blocks retain more sub-patch edge localization.
        detail = conv(trunk_features, name="detail")(jnp.concatenate(feature_maps[:3], -1))
        x = jnp.concatenate([trunk, nn.relu(LayerNorm(name="detail_norm")(detail))], -1)
        boundary, depth = (
            pixel_shuffle(conv(4 * branch_features, name=f"{task}_branch")(x))
            for task in ("boundary", "depth")
        )
        if self.config.ablation.has_casm:
            casm = CASM(self.config.ablation.casm, self.dtype, name="casm")
            boundary, depth = casm(boundary, depth, train=train)
        x = jnp.concatenate([boundary, depth], -1)
        x = upsample_bilinear(_apply_conv_relu(x, features, 3, self.dtype, "merge"), 2)
        skip = ConvBatchNorm(features, relu=False, dtype=self.dtype, name="skip")
        x += skip(ops.resize_bilinear(edges, *x.shape[1:3]), train=train)
        x = ResidualBlock(self.dtype, name="refine")(x)
        # Each level adds a residual to the previous level's depth logits.
        head = functools.partial(Conv, 1, use_bias=False, kernel_init=ZEROS)
        logits = ops.resize_bilinear(head(name="trunk_head")(trunk), *x.shape[1:3])
        return x, logits + head(name="depth_head")(x)
