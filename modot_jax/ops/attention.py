"""Multi-head attention: within windows, as in Swin, or over all tokens, as in ViT."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from modot_jax.ops import cpu, gpu
from modot_jax.ops.backend import select_implementation
from modot_jax.ops.primitives import einsum
from modot_jax.ops.windows import WindowGrid, expand_position_bias


@functools.partial(jax.jit, static_argnames="shifted")
def window_attention(
    query: Array, key: Array, value: Array, bias_table: Array, shifted: bool
) -> Array:
    """Attends within the windows of (B, H, W, C) maps, and returns a map of that shape.

    Padded positions are not masked: they are attended to as zero keys and values.

    Args:
        value: May be one row and column larger than `query`; see `WindowGrid.partition_windows`.
        bias_table: ((2 * window_size - 1)**2, heads). It sets the window size and the head count.
        shifted: Whether the windows are offset by half their size.
    """
    window_size = (math.isqrt(len(bias_table)) + 1) // 2
    grid = WindowGrid(query.shape[1], query.shape[2], window_size, shifted)
    attend = select_implementation(
        _compute_window_attention,
        cpu=cpu.compute_window_attention,
        gpu=gpu.compute_window_attention,
    )
    return attend(query, key, value, bias_table, grid)


def _compute_window_attention(
    query: Array, key: Array, value: Array, bias_table: Array, grid: WindowGrid
) -> Array:
    windows = (grid.partition_windows(x) for x in (query, key, value))
    q, k, v = (x.reshape(*x.shape[:3], bias_table.shape[1], -1) for x in windows)
    logits = einsum("bwqhd,bwkhd->bwhqk", q, k) * q.shape[-1] ** -0.5
    logits += expand_position_bias(bias_table, grid.window_size)
    if grid.shifted:
        logits += grid.make_shift_mask()[:, None]
    y = einsum("bwhqk,bwkhd->bwqhd", jax.nn.softmax(logits).astype(v.dtype), v)
    return grid.merge_windows(y.astype(v.dtype))


@jax.jit
def global_attention(qkv: Array) -> Array:
    """Maps (B, tokens, 3, heads, C) queries, keys and values to (B, tokens, heads, C)."""
    return select_implementation(_compute_global_attention, cpu=cpu.compute_global_attention)(qkv)


def _compute_global_attention(qkv: Array) -> Array:
    q, k, v = jnp.unstack(qkv, axis=2)
    logits = einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits).astype(v.dtype), v).astype(v.dtype)
