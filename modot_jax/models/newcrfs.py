"""The paper's decoder: NeWCRFs' pyramid pooling and CRF stages, joined to the boundary branch."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.boundary_decoder import BoundaryDecoder, ImagePath
from modot_jax.models.casm import CASM
from modot_jax.models.interfaces import Decoder, Features, Outputs
from modot_jax.models.layers import Conv, ConvBatchNorm, GroupNorm, LayerNorm
from modot_jax.models.spatial import crop_center, pixel_shuffle, upsample_bilinear
from modot_jax.models.swin import SwinBlock
from modot_jax.models.variables import Initializer


class PyramidPooling(nn.Module):
    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        def make_he_normal(kernel_area: int) -> Initializer:
            return Initializer("normal", (2 / (kernel_area * self.features)) ** 0.5)

        maps = [x]
        for index, bins in enumerate((1, 2, 3, 6)):
            # Computed in float32: the first GroupNorm has only two values per group, which
            # amplifies rounding errors.
            pooled = ops.adaptive_average_pool(x.astype(jnp.float32), bins)
            project = Conv(
                self.features, use_bias=False, kernel_init=make_he_normal(1), name=f"project{index}"
            )
            y = nn.relu(GroupNorm(group_size=2, name=f"norm{index}")(project(pooled)))
            maps.append(ops.resize_bilinear(y, x.shape[1], x.shape[2]).astype(x.dtype))
        fuse = ConvBatchNorm(
            self.features, (3, 3), dtype=self.dtype, kernel_init=make_he_normal(9), name="fuse"
        )
        return fuse(jnp.concatenate(maps, axis=-1), train=train)


class CRFStage(nn.Module):
    """Propagates a coarser prediction between positions whose encoder features are similar."""

    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, prediction: Array) -> Array:
        def project_features(y: Array, name: str) -> Array:
            if y.shape[-1] == self.features:
                return y
            return Conv(self.features, (3, 3), dtype=self.dtype, name=name)(y)

        x = project_features(x, "project_features")
        values = project_features(prediction, "project_prediction")
        for index in range(2):
            x = SwinBlock(index == 1, self.dtype, name=f"block{index}")(x, values)
        return LayerNorm(name="norm")(x)


class NeWCRFsDecoder(Decoder):
    """Four levels from coarse to fine, each a CRF stage and a CASM, and then the two heads.

    The heads compute in float32: bfloat16 would quantize depth to steps of 0.4% or more.
    """

    input_strides = (4, 8, 16, 32)
    output_stride = 4

    @nn.compact
    def __call__(
        self, images: Array, feature_maps: Sequence[Array], *, train: bool
    ) -> tuple[Outputs, Features | None]:
        depth_features, boundary_maps = self._decode_levels(feature_maps, train)
        depth = None
        if depth_features is not None:
            fraction = nn.sigmoid(Conv(1, (3, 3), name="depth_head")(depth_features))
            fraction = upsample_bilinear(fraction, self.output_stride)
            depth = crop_center(fraction, *images.shape[1:3])[..., 0] * self.max_depth
        if not self.with_boundaries:
            return Outputs(depth, ()), None

        image_path = ImagePath(*self.config.image_path_features, self.dtype, name="image_path")
        boundary_features, logits = BoundaryDecoder(self.dtype, name="boundary_decoder")(
            [*boundary_maps, image_path(images, train=train)], train=train
        )
        features = None if depth_features is None else Features(depth_features, boundary_features)
        return Outputs(depth, tuple(logits)), features

    @nn.nowrap
    def _decode_levels(
        self, feature_maps: Sequence[Array], train: bool
    ) -> tuple[Array | None, list[Array]]:
        """Returns the finest depth features, and each level's boundary features."""
        ablation, depth, boundary_maps = self.config.ablation, None, []
        if ablation.tasks != "boundaries":
            pyramid = PyramidPooling(self.config.pyramid_features, self.dtype, name="pyramid")
            depth = pyramid(feature_maps[-1], train=train)
        for level, x in enumerate(reversed(feature_maps)):
            features, factor = self.config.decoder_features[level], 1 if x is feature_maps[0] else 2
            if depth is not None:
                depth = CRFStage(features, self.dtype, name=f"crf{level}")(x, depth)
                depth = pixel_shuffle(depth) if factor == 2 else depth
            if not (self.with_boundaries or ablation.has_casm):
                continue
            # A 1x1 convolution commutes with resizing, so it runs first, on fewer pixels.
            skip = ConvBatchNorm(features // factor**2, dtype=self.dtype, name=f"skip{level}")
            upsample = functools.partial(upsample_bilinear, factor=factor)
            boundary = skip(x, train=train, resize=upsample)
            if ablation.has_casm and depth is not None:
                casm = CASM(ablation.casm, self.dtype, name=f"casm{level}")
                boundary, depth = casm(boundary, depth, train=train)
            boundary_maps.append(boundary)
        return depth, boundary_maps
