"""The network's primitive operations. All platform dispatch is in this package.

Each operation has a plain JAX reference, which defines its result and supports every JAX
transformation. `backend.select_implementation` replaces it where a platform has a faster
implementation. Feature maps are (B, H, W, C).
"""

from modot_jax.ops.attention import global_attention, window_attention
from modot_jax.ops.backend import get_activation_dtype, insert_fusion_barrier
from modot_jax.ops.convolution import convolve
from modot_jax.ops.normalization import batch_norm, group_norm, layer_norm
from modot_jax.ops.pointwise import add_bias, add_residual, gelu, reduce_max, relu, sigmoid
from modot_jax.ops.resize import adaptive_average_pool, resize_bilinear
from modot_jax.ops.tree import broadcast_like, sum_over_tree

__all__ = [
    "adaptive_average_pool",
    "add_bias",
    "add_residual",
    "batch_norm",
    "broadcast_like",
    "convolve",
    "gelu",
    "get_activation_dtype",
    "global_attention",
    "group_norm",
    "insert_fusion_barrier",
    "layer_norm",
    "reduce_max",
    "relu",
    "resize_bilinear",
    "sigmoid",
    "sum_over_tree",
    "window_attention",
]
