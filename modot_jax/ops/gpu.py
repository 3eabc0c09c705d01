"""GPU implementations that minimize kernel launches and memory traffic.

Convolution: cuDNN and cuBLAS, except for float32 layers with one output channel. Attention: either
cuDNN's fused kernel, or two batched matmuls and a softmax. Normalization: sums that read the same
arrays are one reduction. Each pass reads its inputs through a separate barrier, since XLA otherwise
stores a float32 map to share it between the passes.
"""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from modot_jax.ops import primitives
from modot_jax.ops.backend import get_backend
from modot_jax.ops.primitives import NORM_EPSILON, einsum
from modot_jax.ops.windows import WindowGrid

_SLOT_MULTIPLE = 8  # Tensor cores need rows aligned to 16 bytes.
_EXTRA_SLOT_LOGIT = -1e4
_Arrays = tuple[Array, ...]
_PIXEL_AXES = (0, 1, 2)
_MAX_SMALL_PIXEL_COUNT = 1 << 16
_MIN_PARTIAL_SUM_COUNT = 4096


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """The GPU's implementation of `ops.convolve`."""
    if not get_backend().has_bfloat16_matmul:
        kernel = kernel.astype(jnp.float32)
    if kernel.shape[-1] == 1 and stride == 1 and kernel.dtype == jnp.float32:
        return _convolve_to_one_channel(x, kernel[..., 0])[..., None].astype(x.dtype)
    if kernel.shape[:2] != (1, 1):
        kernel = _keep_gradient_layout(kernel)
    return primitives.convolve(x, kernel, stride)


def _convolve_to_one_channel(x: Array, kernel: Array) -> Array:
    """Uses fusible element-wise operations, since a cuDNN call would need a copy of `x`."""
    height, width, features = kernel.shape
    if (height, width) == (1, 1):
        return (x * kernel[0, 0]).sum(-1)
    offsets = [(i, j) for i in range(height) for j in range(width)]
    if features < len(offsets):
        return primitives.convolve(x, kernel[..., None])[..., 0]
    y = einsum("bhwc,oc->bhwo", x, kernel.reshape(-1, features))
    padded = jnp.pad(y, ((0, 0), (height // 2,) * 2, (width // 2,) * 2, (0, 0)))
    shifted = [padded[:, i : i + x.shape[1], j : j + x.shape[2]] for i, j in offsets]
    return functools.reduce(jnp.add, [y[..., tap] for tap, y in enumerate(shifted)])


@jax.custom_vjp
def _keep_gradient_layout(kernel: Array) -> Array:
    """An identity function whose gradient is converted from cuDNN's layout to the kernel's.

    Otherwise XLA runs Adam in cuDNN's layout, and copies the kernel and both moments to and from
    that layout.
    """
    return kernel


_keep_gradient_layout.defvjp(
    lambda kernel: (kernel, None),
    lambda _, grad: (jax.lax.optimization_barrier(grad.ravel()).reshape(grad.shape),),
)


def compute_window_attention(
    query: Array, key: Array, value: Array, bias_table: Array, grid: WindowGrid
) -> Array:
    """The GPU's implementation of `ops.window_attention`. cuDNN has no kernel for float32."""
    use_cudnn = get_backend().attention == "cudnn" and query.dtype == jnp.bfloat16
    implementation = attend_with_cudnn if use_cudnn else _attend_with_matmuls
    return implementation(query, key, value, bias_table, grid)


def attend_with_cudnn(
    query: Array, key: Array, value: Array, bias_table: Array, grid: WindowGrid
) -> Array:
    """Calls cuDNN with a bias shared over the batch, the only shape with a cuDNN bias gradient."""
    grid, (q, k, v), bias = _gather_inputs((query, key, value), bias_table, grid)
    # The mask differs per window, so the window axis is folded into the head axis.
    if grid.shifted:
        bias += grid.make_shift_mask()[:, None]
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    shape = (len(q), grid.slot_count, -1, q.shape[-1]) if grid.shifted else (-1, *q.shape[2:])
    y = jax.nn.dot_product_attention(
        q.reshape(shape),
        k.reshape(shape),
        v.reshape(shape),
        bias.astype(q.dtype).reshape(1, -1, grid.slot_count, grid.slot_count),
        implementation="cudnn",
    ).reshape(q.shape)
    return grid.gather_pixels(y.swapaxes(1, 2) if grid.shifted else y)


def _attend_with_matmuls(
    query: Array, key: Array, value: Array, bias_table: Array, grid: WindowGrid
) -> Array:
    grid, windows, bias = _gather_inputs((query, key, value), bias_table, grid)
    q, k, v = optimization_barrier([x.reshape(-1, *x.shape[2:]).swapaxes(1, 2) for x in windows])
    mask = None
    if grid.shifted:
        mask = jnp.tile(grid.make_shift_mask().astype(jnp.int8), (len(query), 1, 1))
    weights = _apply_softmax(
        einsum("whqd,whkd->whqk", q, k, q.dtype), bias, mask, q.shape[-1] ** -0.5
    )
    y = optimization_barrier(einsum("whqk,whkd->whqd", weights, v, v.dtype))
    return grid.gather_pixels(y.swapaxes(1, 2).reshape(windows[0].shape))


def _gather_inputs(
    maps: tuple[Array, ...], bias_table: Array, grid: WindowGrid
) -> tuple[WindowGrid, list[Array], Array]:
    """Returns the grid with an aligned slot count, the input windows, and the position bias."""
    grid = dataclasses.replace(grid, extra_slots=-grid.slot_count % _SLOT_MULTIPLE)
    windows = [grid.gather_windows(x, bias_table.shape[1]) for x in maps]
    return grid, windows, _look_up_bias(bias_table, grid)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _look_up_bias(table: Array, grid: WindowGrid) -> Array:
    """Returns the (heads, slots, slots) position bias, which also masks the extra slots' keys."""
    rows = jnp.maximum(_get_table_rows(grid), 0)
    bias = table.T.at[:, rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    is_position = np.arange(grid.slot_count) < grid.window_size**2
    return optimization_barrier(jnp.where(is_position, bias, _EXTRA_SLOT_LOGIT))


def _compute_table_grad(grid: WindowGrid, _: None, cotangent: Array) -> tuple[Array]:
    """Computes the bias table's gradient by matmul, since scatter-add is nondeterministic."""
    one_hot = jax.nn.one_hot(_get_table_rows(grid).ravel(), (2 * grid.window_size - 1) ** 2)
    # XLA merges these matmuls across blocks. The barrier prevents it from deferring the reductions
    # that produce their operands.
    cotangent = optimization_barrier(cotangent).reshape(len(cotangent), -1)
    return (einsum("nr,hn->rh", one_hot, cotangent),)


_look_up_bias.defvjp(lambda table, grid: (_look_up_bias(table, grid), None), _compute_table_grad)


def _get_table_rows(grid: WindowGrid) -> Array:
    """Returns the (slots, slots) rows of the bias table, by query and key; -1 for extra slots."""
    size = grid.window_size
    y, x = jnp.divmod(jnp.arange(size**2), size)
    rows = (y[:, None] - y + size - 1) * (2 * size - 1) + x[:, None] - x + size - 1
    return jnp.pad(rows, (0, grid.extra_slots), constant_values=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _apply_softmax(logits: Array, bias: Array, mask: Array | None, scale: float) -> Array:
    """Applies softmax between barriers, so that XLA emits one kernel without float32 logits."""
    x = optimization_barrier(logits).astype(jnp.float32) * scale + bias
    if mask is not None:
        x += optimization_barrier(mask)[:, None].astype(jnp.float32)
    return optimization_barrier(jax.nn.softmax(x).astype(logits.dtype))


def _compute_softmax_grads(
    scale: float, weights: Array, cotangent: Array
) -> tuple[Array, Array, None]:
    p, g = (x.astype(jnp.float32) for x in optimization_barrier((weights, cotangent)))
    terms = p * g
    # XLA fuses a row reduction with its consumers only if it matches the normalization pattern x -
    # sum(x).
    row_sum = terms - (terms - terms.sum(-1, keepdims=True))
    grad = optimization_barrier(((terms - p * row_sum) * scale).astype(weights.dtype))
    return grad, (grad.astype(jnp.float32) / scale).sum(0), None


_apply_softmax.defvjp(lambda *arguments: (_apply_softmax(*arguments),) * 2, _compute_softmax_grads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """The GPU's implementation of `ops.layer_norm`. XLA compiles the forward pass to one kernel."""
    y = optimization_barrier(x).astype(jnp.float32)
    y -= y.mean(-1, keepdims=True)
    y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    return optimization_barrier((y * scale + bias).astype(x.dtype))


def _compute_layer_norm_grads(epsilon: float, residuals: _Arrays, cotangent: Array) -> _Arrays:
    """Recomputes the statistics, since the fused forward kernel supports only one output."""
    x, scale = residuals
    x, cotangent = optimization_barrier((x, cotangent))
    scaled = cotangent * scale
    mean, variance, offset, covariance = _compute_moments(x, (x.ndim - 1,), scaled)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    slope = covariance * inverse_std**2
    x, cotangent, mean, inverse_std, offset, slope = optimization_barrier(
        (x, cotangent, mean, inverse_std, offset, slope)
    )
    x_grad = (cotangent * scale - offset - (x - mean) * slope) * inverse_std
    x, cotangent, mean, inverse_std = optimization_barrier((x, cotangent, mean, inverse_std))
    terms = cotangent * ((x - mean) * inverse_std), cotangent
    return x_grad.astype(x.dtype), *_sum_over_pixels(terms)


layer_norm.defvjp(
    lambda x, scale, bias, epsilon: (layer_norm(x, scale, bias, epsilon), (x, scale)),
    _compute_layer_norm_grads,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def batch_norm(x: Array, scale: Array, bias: Array, relu: bool) -> _Arrays:
    """The GPU's implementation of `ops.batch_norm`."""
    return _run_batch_norm(x, scale, bias, relu)[0]


def _run_batch_norm(x: Array, scale: Array, bias: Array, relu: bool) -> tuple[_Arrays, _Arrays]:
    x = optimization_barrier(x)
    mean, variance = (moment.ravel() for moment in _compute_moments(x, _PIXEL_AXES))
    inverse_std = jax.lax.rsqrt(variance + NORM_EPSILON)
    y = (x - mean) * (inverse_std * scale) + bias
    y = jnp.maximum(y, 0) if relu else y
    return (y.astype(x.dtype), mean, variance), (x, mean, inverse_std, scale, bias)


def _compute_batch_norm_grads(relu: bool, residuals: _Arrays, cotangents: _Arrays) -> _Arrays:
    x, mean, inverse_std, scale, bias = residuals
    factor, count = inverse_std * scale, x.size // x.shape[-1]

    def center_and_mask(x: Array, cotangent: Array) -> _Arrays:
        is_active = (x - mean) * factor + bias > 0 if relu else True
        return x - mean, jnp.where(is_active, cotangent, 0).astype(jnp.float32)

    inputs = optimization_barrier((x, cotangents[0]))
    centered, masked = center_and_mask(*inputs)
    sums = _sum_over_pixels((masked, masked * centered))
    inputs, (bias_grad, covariance) = optimization_barrier((inputs, sums))
    centered, masked = center_and_mask(*inputs)
    x_grad = (masked - (bias_grad + centered * (covariance * inverse_std**2)) / count) * factor
    return optimization_barrier(x_grad.astype(x.dtype)), covariance * inverse_std, bias_grad


batch_norm.defvjp(_run_batch_norm, _compute_batch_norm_grads)


def _compute_moments(x: Array, axes: tuple[int, ...], other: Array | None = None) -> _Arrays:
    """Returns the mean and variance of `x`, then any `other`'s mean and covariance with `x`.

    For bfloat16, one pass suffices: the float32 cancellation error of E[x²] - E[x]² is below the
    input's precision. A float32 `x` is centered first.
    """
    shift = x.mean(axes, keepdims=True) if x.dtype == jnp.float32 else jnp.zeros(())
    y = x.astype(jnp.float32) - shift
    terms = (y, y * y) if other is None else (y, y * y, other, other * y)
    count = math.prod(x.shape[axis] for axis in axes)
    mean, square, *others = (
        jnp.expand_dims(s, axes) / count for s in _sum_variadic_terms(terms, axes)
    )
    moments = mean + shift, jnp.maximum(square - mean * mean, 0)
    return (*moments, others[0], others[1] - others[0] * mean) if others else moments


def _sum_over_pixels(terms: _Arrays) -> _Arrays:
    """Sums over all axes but the last.

    For a small map, XLA's reduction has too few threads to fuse `terms`, and materializes them.
    Reducing per image or per row first avoids that.
    """
    shape = terms[0].shape
    if math.prod(shape[:-1]) <= _MAX_SMALL_PIXEL_COUNT:
        first_axis = 1 if shape[0] * shape[-1] >= _MIN_PARTIAL_SUM_COUNT else len(shape) - 2
        axes = tuple(range(first_axis, len(shape) - 1))
        terms = optimization_barrier(_sum_variadic_terms(terms, axes))
    return _sum_variadic_terms(terms, tuple(range(terms[0].ndim - 1)))


def _sum_variadic_terms(terms: _Arrays, axes: tuple[int, ...]) -> _Arrays:
    """Sums each of `terms` over `axes` in float32, as one variadic reduction."""
    if 0 in axes and get_backend().has_multiple_devices:
        # XLA partitions a variadic reduction of the batch axis into one all-gather per term.
        return tuple(jnp.stack(_sum_variadic_terms(terms, axes[1:])).sum(1))
    return jax.lax.reduce(
        tuple(x.astype(jnp.float32) for x in terms),
        (np.float32(0),) * len(terms),
        lambda a, b: tuple(map(operator.add, a, b)),
        axes,
    )
