"""CPU implementations with custom gradients, optimized for XLA:CPU.

Convolution: XLA's convolution computes only in float32, and its kernel gradient is ten times slower
than its forward pass. A bfloat16 matmul is fast only if the result is float32 and the left operand
is not transposed. XLA also upcasts any bfloat16 array that it copies, so these are copied as
uint16. Attention: each step is a separate loop. Normalization: the gradient stores only the input
map.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

from modot_jax.ops import primitives
from modot_jax.ops.backend import get_backend
from modot_jax.ops.primitives import NORM_EPSILON, einsum, transpose_in_memory
from modot_jax.ops.windows import WindowGrid, expand_position_bias

_BAND_PIXELS = 4096  # The shifted copies of a band of this size fit in the CPU cache.
_NARROW_FEATURES = 16  # XLA selects its fast convolution only above this channel count.
_Axes = tuple[int, ...]
_Triple = tuple[Array, Array, Array]
_Residuals = tuple[Array, Array, Array, Array]


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """The CPU's implementation of `ops.convolve`."""
    if stride > 1:  # A 1x1 convolution on strided im2col patches.
        height, width, _, output_features = kernel.shape
        padded = jnp.pad(x, ((0, 0), (height // 2,) * 2, (width // 2,) * 2, (0, 0)))
        patches = [
            padded[:, i : i + x.shape[1] : stride, j : j + x.shape[2] : stride]
            for i in range(height)
            for j in range(width)
        ]
        x, kernel = jnp.concatenate(patches, -1), kernel.reshape(1, 1, -1, output_features)
    return _convolve_unstrided(x, kernel, _is_bfloat16_faster(kernel))


def _is_bfloat16_faster(kernel: Array) -> bool:
    """Returns False for memory-bound layers with few channels, where the cast is a net cost."""
    height, width, input_features, output_features = kernel.shape
    min_features = 64 if (height == 1) != (width == 1) else 96
    is_wide = min(input_features, output_features) >= min_features
    return kernel.dtype == jnp.bfloat16 and is_wide and get_backend().has_bfloat16_matmul


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_unstrided(x: Array, kernel: Array, use_bfloat16: bool) -> Array:
    return _run_convolution(x, kernel, use_bfloat16)[0]


def _run_convolution(
    x: Array, kernel: Array, use_bfloat16: bool
) -> tuple[Array, tuple[Array, Array]]:
    if not use_bfloat16:
        return optimization_barrier(_convolve_float32(x, kernel)), (x, kernel)
    operand = _round_to_bfloat16(x)
    y = einsum("ni,io->no", _extract_patches(operand, kernel), _reshape_2d(kernel))
    return optimization_barrier(y.astype(x.dtype).reshape(*x.shape[:3], -1)), (operand, kernel)


def _compute_convolution_grads(
    use_bfloat16: bool, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    height, width, input_features, output_features = kernel.shape
    flipped = kernel[::-1, ::-1]
    if use_bfloat16:
        patches = _extract_patches(_round_to_bfloat16(cotangent), kernel)
        by_input = flipped.transpose(2, 0, 1, 3).reshape(input_features, -1)
        x_grad = einsum("no,io->ni", patches, by_input).reshape(x.shape)
        transposed = transpose_in_memory(_reshape_2d(x))
        kernel_grad = einsum("in,no->io", transposed, patches)
        kernel_grad = kernel_grad.reshape(input_features, height, width, output_features)
        kernel_grad = kernel_grad.transpose(1, 2, 0, 3)[::-1, ::-1]
    else:
        cotangent = optimization_barrier(cotangent)
        x_grad = _convolve_float32(cotangent, flipped.swapaxes(2, 3))
        kernel_grad = _compute_kernel_grad_float32(x, cotangent, height, width)
    # Both gradients share one barrier. Otherwise XLA may defer `kernel_grad`, which keeps its
    # operands live.
    x_grad, kernel_grad = optimization_barrier((x_grad, kernel_grad))
    return x_grad.astype(cotangent.dtype), kernel_grad.astype(kernel.dtype)


_convolve_unstrided.defvjp(_run_convolution, _compute_convolution_grads)


def _reshape_2d(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _round_to_bfloat16(x: Array) -> Array:
    """Rounds to nearest even. XLA's own conversion takes twice as long."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    upper = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(jnp.uint16)
    return optimization_barrier(lax.bitcast_convert_type(upper, jnp.bfloat16))


def _extract_patches(x: Array, kernel: Array) -> Array:
    """im2col: returns one row per pixel, with that pixel's receptive field under `kernel`."""
    kernel_height, kernel_width = kernel.shape[:2]
    if kernel_height * kernel_width == 1:
        return _reshape_2d(x)
    batch_size, height, width, features = x.shape
    padding = (0, 0), (kernel_height // 2,) * 2, (kernel_width // 2,) * 2, (0, 0)
    padded = optimization_barrier(jnp.pad(lax.bitcast_convert_type(x, jnp.uint16), padding))
    # Each row of a neighborhood is contiguous in memory, so the gather copies it as one slice.
    first_rows = jnp.arange(batch_size)[:, None, None, None] * padded.shape[1]
    rows = first_rows + jnp.arange(height)[:, None, None] + jnp.arange(kernel_height)
    starts = rows * padded.shape[2] + jnp.arange(width)[:, None]
    slices = lax.gather(
        _reshape_2d(padded),
        optimization_barrier(starts.reshape(-1, 1)),
        lax.GatherDimensionNumbers(
            offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0,)
        ),
        slice_sizes=(kernel_width, features),
        mode="promise_in_bounds",
    )
    patches = optimization_barrier(lax.bitcast_convert_type(slices, x.dtype))
    return patches.reshape(batch_size * height * width, -1)


def _convolve_float32(x: Array, kernel: Array) -> Array:
    x, kernel = optimization_barrier(x), kernel.astype(jnp.float32)
    batch_size, height, width, features = x.shape
    if kernel.shape[:2] == (1, 1):
        y = primitives.convolve(x.reshape(1, 1, -1, features), kernel)
        return y.reshape(batch_size, height, width, -1)
    if kernel.shape[1] == 3 and features == kernel.shape[3] == _NARROW_FEATURES and width % 2 == 0:
        pairs = x.reshape(batch_size, height, width // 2, -1)
        return primitives.convolve(pairs, _expand_to_pixel_pairs(kernel)).reshape(x.shape)
    return primitives.convolve(x, kernel)


def _expand_to_pixel_pairs(kernel: Array) -> Array:
    """Returns the equivalent of a kernel of width 3 for a map whose columns are merged in pairs."""
    height, _, input_features, output_features = kernel.shape
    by_output_pixel = [jnp.pad(kernel, ((0, 0), (1 + i, 2 - i), (0, 0), (0, 0))) for i in range(2)]
    merged = jnp.concatenate(by_output_pixel, axis=-1)
    return merged.reshape(height, 3, 2 * input_features, 2 * output_features)


def _compute_kernel_grad_float32(
    x: Array, cotangent: Array, kernel_height: int, kernel_width: int
) -> Array:
    """Shifts `x` by columns and `cotangent` by rows, which copies far less than im2col."""
    batch_size, height, width, input_features = x.shape
    output_features = cotangent.shape[-1]
    max_rows = max(_BAND_PIXELS // (batch_size * width), 1)
    is_large = batch_size * height * width > 4 * _BAND_PIXELS
    band_height = max(n for n in range(1, max_rows + 1) if height % n == 0) if is_large else height
    row_padding = (0, 0), (kernel_height // 2,) * 2, (0, 0), (0, 0)
    column_padding = (0, 0), (0, 0), (kernel_width // 2,) * 2, (0, 0)
    cotangent = optimization_barrier(jnp.pad(cotangent, row_padding))

    def compute_band_kernel_grad(top: Array | int) -> Array:
        band = lax.dynamic_slice_in_dim(x, top, band_height, axis=1).astype(jnp.float32)
        band = optimization_barrier(jnp.pad(band, column_padding))
        by_column = [band[:, :, j : j + width] for j in range(kernel_width)]
        by_row = [
            lax.dynamic_slice_in_dim(cotangent, top + i, band_height, axis=1)
            for i in range(kernel_height)
        ]
        left, right = (
            _reshape_2d(optimization_barrier(jnp.concatenate(shifts, -1)))
            for shifts in (by_column, by_row)
        )
        left = transpose_in_memory(left)
        return einsum("in,no->io", left, right.astype(jnp.float32))

    if is_large:
        zeros = jnp.zeros((kernel_width * input_features, kernel_height * output_features))
        total = lax.fori_loop(
            0,
            height // band_height,
            lambda i, total: total + compute_band_kernel_grad(i * band_height),
            zeros,
        )
    else:
        total = compute_band_kernel_grad(0)
    total = total.reshape(kernel_width, input_features, kernel_height, output_features)
    return total.transpose(2, 0, 1, 3)[::-1]


def compute_window_attention(
    query: Array, key: Array, value: Array, bias_table: Array, grid: WindowGrid
) -> Array:
    """The CPU's implementation of `ops.window_attention`."""
    batch_size, head_count = len(query), bias_table.shape[1]
    windows = (
        grid.gather_windows(x, head_count) for x in (optimization_barrier(query), key, value)
    )
    q, k, v = (optimization_barrier(x.reshape(-1, *x.shape[2:]).swapaxes(1, 2)) for x in windows)
    bias = optimization_barrier(expand_position_bias(bias_table, grid.window_size))
    mask = jnp.tile(grid.make_shift_mask(), (batch_size, 1, 1)) if grid.shifted else None
    y = _attend_in_windows(q, k, v, bias, mask).swapaxes(1, 2)
    return optimization_barrier(grid.gather_pixels(y.reshape(batch_size, -1, *y.shape[1:])))


@jax.custom_vjp
def _attend_in_windows(q: Array, k: Array, v: Array, bias: Array, mask: Array | None) -> Array:
    """Computes attention on (B * windows, heads, slots, features) arrays."""
    return _run_attention(q, k, v, bias, mask)[0]


def _run_attention(
    q: Array, k: Array, v: Array, bias: Array, mask: Array | None
) -> tuple[Array, _Residuals]:
    logits = optimization_barrier(einsum("whqd,whkd->whqk", q, k)) * q.shape[-1] ** -0.5 + bias
    if mask is not None:
        logits += optimization_barrier(mask)[:, None]
    weights = optimization_barrier(jax.nn.softmax(optimization_barrier(logits)).astype(v.dtype))
    y = einsum("whqk,whkd->whqd", weights, v).astype(v.dtype)
    return optimization_barrier(y), (q, k, v, weights)


def _compute_attention_grads(residuals: _Residuals, cotangent: Array) -> tuple[Array | None, ...]:
    q, k, v, weights = residuals
    cotangent, scale = optimization_barrier(cotangent), q.shape[-1] ** -0.5
    weights_grad = optimization_barrier(einsum("whqd,whkd->whqk", cotangent, v))
    mean_grad = optimization_barrier((weights * weights_grad).sum(-1, keepdims=True))
    logits_grad = optimization_barrier((weights * (weights_grad - mean_grad)).astype(q.dtype))
    by_window = logits_grad.reshape(-1, weights[0].size)
    bias_grad = einsum("n,nx->x", jnp.ones(len(by_window), q.dtype), by_window)
    grads = (
        einsum("whqk,whkd->whqd", logits_grad, k) * scale,
        einsum("whkq,whqd->whkd", transpose_in_memory(logits_grad), q) * scale,
        einsum("whkq,whqd->whkd", transpose_in_memory(weights), cotangent),
    )
    *grads, bias_grad = optimization_barrier((*grads, bias_grad))
    return *(x.astype(q.dtype) for x in grads), bias_grad.reshape(weights.shape[1:]), None


_attend_in_windows.defvjp(_run_attention, _compute_attention_grads)


def compute_global_attention(qkv: Array) -> Array:
    """The CPU's implementation of `ops.global_attention`."""
    q, k, v = optimization_barrier([x.swapaxes(1, 2) for x in jnp.unstack(qkv, axis=2)])
    logits = optimization_barrier(einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k))
    row_max = optimization_barrier(lax.stop_gradient(logits).max(-1, keepdims=True))
    weights = optimization_barrier(jnp.exp(logits - row_max))
    # Dividing by the softmax denominator after the matmul needs fewer divisions.
    row_sum = optimization_barrier(weights.sum(-1, keepdims=True))
    return (optimization_barrier(einsum("bhqk,bhkd->bhqd", weights, v)) / row_sum).swapaxes(1, 2)


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """The CPU's implementation of `ops.layer_norm`."""
    return _normalize_over_axes(x, scale, bias, (x.ndim - 1,), epsilon)[0]


def batch_norm(x: Array, scale: Array, bias: Array, relu: bool) -> _Triple:
    """The CPU's implementation of `ops.batch_norm`."""
    y, mean, variance = _normalize_over_axes(x, scale, bias, (0, 1, 2), NORM_EPSILON)
    return optimization_barrier(jax.nn.relu(y)) if relu else y, mean, variance


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _normalize_over_axes(
    x: Array, scale: Array, bias: Array, axes: _Axes, epsilon: float
) -> _Triple:
    return _run_normalization(x, scale, bias, axes, epsilon)[0]


def _run_normalization(
    x: Array, scale: Array, bias: Array, axes: _Axes, epsilon: float
) -> tuple[_Triple, _Residuals]:
    x = optimization_barrier(x)
    mean = optimization_barrier(x.mean(axes, jnp.float32, keepdims=True))
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    inverse_std = optimization_barrier(jax.lax.rsqrt(variance + epsilon))
    y = (x * inverse_std - mean * inverse_std) * scale + bias
    return (y.astype(x.dtype), mean, variance), (x, mean, variance, scale)


def _compute_normalization_grads(
    axes: _Axes, epsilon: float, residuals: _Residuals, cotangents: _Triple
) -> _Triple:
    x, mean, variance, scale = residuals
    cotangent = optimization_barrier(cotangents[0]).astype(jnp.float32)
    inverse_std = optimization_barrier(jax.lax.rsqrt(variance + epsilon))
    count = math.prod(x.shape[axis] for axis in axes)
    pixel_axes = tuple(range(x.ndim - 1))
    bias_grad = cotangent.sum(pixel_axes)
    if axes == pixel_axes:  # The input and parameter gradients then share two reductions.
        scale_grad = ((cotangent * x).sum(axes) - mean.ravel() * bias_grad) * inverse_std.ravel()
        offset, slope = scale * bias_grad / count, scale * scale_grad / count
    else:
        weighted = cotangent * ((x - mean) * inverse_std)
        scale_grad = weighted.sum(pixel_axes)
        offset, slope = ((v * scale).mean(axes, keepdims=True) for v in (cotangent, weighted))
    offset, slope = optimization_barrier((offset - mean * slope * inverse_std, slope * inverse_std))
    x_grad = (cotangent * scale - offset - x * slope) * inverse_std
    return optimization_barrier((x_grad.astype(x.dtype), scale_grad, bias_grad))


_normalize_over_axes.defvjp(_run_normalization, _compute_normalization_grads)
