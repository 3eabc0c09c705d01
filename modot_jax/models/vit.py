"""The DINOv2 encoder (Oquab et al., 2024): a vision transformer with patches of 14 pixels."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.interfaces import Encoder
from modot_jax.models.layers import Dense, LayerNorm, PatchEmbedding
from modot_jax.models.variables import ONES, ZEROS, Initializer, declare_variable

PATCH_SIZE = 14
POSITION_GRID_SIDE = 37  # Patches per side of the 518x518 images of pretraining.
_HEAD_FEATURES = 64
_NORM_EPSILON = 1e-6
_NORMAL = Initializer("normal", 0.02)


class TransformerBlock(nn.Module):
    """Global attention and an MLP, each on a pre-normalized residual branch with LayerScale."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps (B, 1, tokens, C) to the same shape."""
        batch_size, _, token_count, features = x.shape

        def apply_dense(y: Array, output_features: int, name: str) -> Array:
            return Dense(output_features, True, self.dtype, _NORMAL, ZEROS, name=name)(y)

        def add_branch(x: Array, branch: Array, name: str) -> Array:
            scale = declare_variable(self, name, ONES, (features,))
            return ops.add_residual(x, (branch * scale).astype(x.dtype))

        y = apply_dense(LayerNorm(_NORM_EPSILON, name="attention_norm")(x), 3 * features, "qkv")
        y = ops.global_attention(y.reshape(batch_size, token_count, 3, -1, _HEAD_FEATURES))
        x = add_branch(x, apply_dense(y.reshape(x.shape), features, "project"), "attention_scale")
        y = apply_dense(LayerNorm(_NORM_EPSILON, name="mlp_norm")(x), 4 * features, "mlp_in")
        return add_branch(x, apply_dense(ops.gelu(y), features, "mlp_out"), "mlp_scale")


class DINOv2(Encoder):
    """Returns the patch tokens after each group of `encoder_depths` blocks, with the final norm.

    It has no stochastic depth, and ignores `max_drop_rate`.
    """

    strides = (PATCH_SIZE,) * 4
    size_multiple = PATCH_SIZE
    input_mean = (0.485, 0.456, 0.406)  # ImageNet statistics.
    input_std = (0.229, 0.224, 0.225)
    # Its features are nearly invariant to zoom: docs/indoor.md has the measurement.
    needs_fov_correction = False
    weights_format = "dinov2"

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> list[Array]:
        features = self.config.encoder_features
        patches = PatchEmbedding(features, PATCH_SIZE, self.dtype, name="embedding")(images)
        batch_size, height, width, _ = patches.shape
        class_token = declare_variable(self, "class_token", _NORMAL, (features,))
        table_shape = 1 + POSITION_GRID_SIDE**2, features  # The class token's position is first.
        positions = declare_variable(self, "position_embedding", _NORMAL, table_shape)
        grid = positions[1:].reshape(POSITION_GRID_SIDE, POSITION_GRID_SIDE, features)
        grid = jax.image.resize(grid, (height, width, features), "cubic-pytorch", antialias=False)
        tokens = [
            jnp.broadcast_to(class_token + positions[0], (batch_size, 1, 1, features)),
            (patches + grid).reshape(batch_size, 1, -1, features),
        ]
        x = jnp.concatenate(tokens, axis=2).astype(patches.dtype)

        output_norm = LayerNorm(_NORM_EPSILON, name="output_norm")
        feature_maps, first_block = [], 0
        for depth in self.config.encoder_depths:
            for index in range(first_block, first_block + depth):
                x = TransformerBlock(self.dtype, name=f"block{index}")(x)
            feature_maps.append(output_norm(x[:, :, 1:].reshape(patches.shape)))
            first_block += depth
        return feature_maps
