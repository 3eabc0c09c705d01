"""The Swin Transformer encoder, and its block, which the CRF stages use too."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.interfaces import Encoder
from modot_jax.models.layers import (
    Dense,
    LayerNorm,
    PatchEmbedding,
    apply_convolution,
    declare_kernel_and_bias,
)
from modot_jax.models.spatial import pad_to_multiple, split_into_patches
from modot_jax.models.variables import ZEROS, Initializer, declare_variable

WINDOW_SIZE = 7
BIAS_TABLE_SIDE = 2 * WINDOW_SIZE - 1  # The distinct offsets between two positions on one axis.
_HEAD_FEATURES = 32
_PATCH_SIZE = 4
_NORMAL = Initializer("normal", 0.02)


class QKVProjection(nn.Module):
    """Projects to `count` maps of the input's shape, and returns the biases separately."""

    count: int
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> tuple[list[Array], list[Array]]:
        shape: Any = x.shape[-1], self.count * x.shape[-1]
        kernel, bias = declare_kernel_and_bias(
            self, shape, self.dtype, True, self.kernel_init, self.bias_init
        )
        assert bias is not None
        y = apply_convolution(x, kernel[None, None], None)
        return jnp.split(y, self.count, axis=-1), jnp.split(bias, self.count)


class WindowAttention(nn.Module):
    shifted: bool
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array, values: Array | None) -> Array:
        """Attends over `values`, or over values projected from `x` if that is None."""
        features, options = x.shape[-1], _get_dense_options(self)
        maps, biases = QKVProjection(3 if values is None else 2, name="project_in", **options)(x)
        table_shape = BIAS_TABLE_SIDE**2, features // _HEAD_FEATURES
        table = declare_variable(self, "position_bias", _NORMAL, table_shape)
        # The authors pad before the projection, so padded keys and values also include the bias.
        # The key bias cancels in the softmax, and the value bias can be added after attention.
        query, key = ops.add_bias(maps[0], biases[0]), maps[1]
        if values is None:
            y = ops.add_bias(
                ops.window_attention(query, key, maps[2], table, self.shifted), biases[2]
            )
        else:
            y = ops.window_attention(query, key, values, table, self.shifted)
        return Dense(features, name="project_out", **options)(y)


class SwinBlock(nn.Module):
    """Window attention and an MLP, each on a pre-normalized residual branch."""

    shifted: bool
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(
        self, x: Array, values: Array | None = None, drop_path_masks: Array | None = None
    ) -> Array:
        """`drop_path_masks`, (2, B), scales each sample's attention branch and MLP branch."""

        def add_branch(x: Array, branch: Array, index: int) -> Array:
            if drop_path_masks is not None:
                branch *= drop_path_masks[index, :, None, None, None].astype(branch.dtype)
            return ops.add_residual(x, branch)

        features, options = x.shape[-1], _get_dense_options(self)
        attention = WindowAttention(self.shifted, name="attention", **options)
        x = add_branch(x, attention(LayerNorm(name="attention_norm")(x), values), 0)
        y = Dense(4 * features, name="mlp_in", **options)(LayerNorm(name="mlp_norm")(x))
        return add_branch(x, Dense(features, name="mlp_out", **options)(ops.gelu(y)), 1)


def _get_dense_options(module: WindowAttention | SwinBlock) -> dict[str, Any]:
    return {"dtype": module.dtype, "kernel_init": module.kernel_init, "bias_init": module.bias_init}


class PatchMerging(nn.Module):
    """Halves the height and width, rounding up, and doubles the channel count."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        patches = split_into_patches(pad_to_multiple(x, 2), 2).swapaxes(3, 4)  # Column-major.
        y = LayerNorm(name="norm")(patches.reshape(*patches.shape[:3], -1))
        return Dense(2 * x.shape[-1], False, self.dtype, _NORMAL, name="project")(y)


class SwinTransformer(Encoder):
    """In training, a `max_drop_rate` above 0 needs the `drop_path` random stream."""

    strides = (4, 8, 16, 32)
    size_multiple = _PATCH_SIZE
    input_mean = (0.485, 0.456, 0.406)  # ImageNet statistics.
    input_std = (0.229, 0.224, 0.225)
    weights_format = "swin"

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> list[Array]:
        depths = self.config.encoder_depths
        masks: list[Any] = [None] * sum(depths)
        if train and self.max_drop_rate:
            key = self.make_rng("drop_path")
            masks = list(sample_drop_path_masks(key, sum(depths), len(images), self.max_drop_rate))
        block = functools.partial(SwinBlock, dtype=self.dtype, kernel_init=_NORMAL, bias_init=ZEROS)

        x = PatchEmbedding(self.config.encoder_features, _PATCH_SIZE, self.dtype, name="embedding")(
            images
        )
        x = LayerNorm(name="embedding_norm")(x)
        feature_maps = []
        for stage, depth in enumerate(depths):
            if stage:
                x = PatchMerging(self.dtype, name=f"merge{stage - 1}")(x)
            for index in range(depth):
                x = block(index % 2 == 1, name=f"stage{stage}_block{index}")(x, None, masks.pop(0))
            feature_maps.append(LayerNorm(name=f"output_norm{stage}")(x))
        return feature_maps


def sample_drop_path_masks(
    key: Array, block_count: int, batch_size: int, max_drop_rate: float
) -> Array:
    """Stochastic depth, (blocks, 2, B): 0 for a dropped branch, else 1 / its keep probability."""
    keep_rate = 1 - np.linspace(0, max_drop_rate, block_count, dtype=np.float32)[:, None, None]
    is_kept = jax.random.uniform(key, (block_count, 2, batch_size)) < keep_rate
    return ops.insert_fusion_barrier(jnp.where(is_kept, 1 / keep_rate, 0))
