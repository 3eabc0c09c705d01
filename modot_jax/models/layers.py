"""Layers with variables. Each stores them as float32, and computes matmuls in its `dtype`.

The default initializers match PyTorch's.
"""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.models.spatial import split_into_patches
from modot_jax.models.variables import ONES, ZEROS, Initializer, Shape, declare_variable
from modot_jax.ops.primitives import NORM_EPSILON

_BATCH_NORM_MOMENTUM = 0.1  # The weight of the new batch, as in PyTorch.


def declare_kernel_and_bias(
    module: nn.Module,
    kernel_shape: Shape,
    dtype: DTypeLike,
    use_bias: bool = True,
    kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> tuple[Array, Array | None]:
    """Returns the kernel cast to `dtype`, and the optional bias without a cast."""
    default = Initializer("uniform", math.prod(kernel_shape[:-1]) ** -0.5)
    kernel = declare_variable(module, "kernel", kernel_init or default, kernel_shape, dtype).astype(
        dtype
    )
    if not use_bias:
        return kernel, None
    bias_dtype = ops.get_activation_dtype(dtype)
    return kernel, declare_variable(
        module, "bias", bias_init or default, kernel_shape[-1:], bias_dtype
    )


def apply_convolution(x: Array, kernel: Array, bias: Array | None, stride: int = 1) -> Array:
    """Convolves in the dtype of `kernel`, and adds `bias` if it is not None."""
    y = ops.convolve(x.astype(ops.get_activation_dtype(kernel.dtype)), kernel, stride)
    return y if bias is None else ops.add_bias(y, bias)


class Dense(nn.Module):
    """A linear map of the last axis."""

    features: int
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.features
        kernel, bias = declare_kernel_and_bias(
            self, shape, self.dtype, self.use_bias, self.kernel_init, self.bias_init
        )
        pixels = x if x.ndim == 4 else x.reshape(len(x), 1, -1, x.shape[-1])
        return apply_convolution(pixels, kernel[None, None], bias).reshape(*x.shape[:-1], -1)


class Conv(nn.Module):
    """A zero-padded convolution with an odd kernel height and width."""

    features: int
    kernel_size: tuple[int, int] = (1, 1)
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None

    def __call__(self, x: Array) -> Array:
        return apply_convolution(x, *self.get_parameters(x.shape[-1]))

    @nn.compact
    def get_parameters(self, input_features: int) -> tuple[Array, Array | None]:
        """Returns the (height, width, input_features, features) kernel and any bias."""
        shape = *self.kernel_size, input_features, self.features
        return declare_kernel_and_bias(self, shape, self.dtype, self.use_bias, self.kernel_init)


class PatchEmbedding(nn.Module):
    """A linear map of each non-overlapping patch. `patch_size` must divide the image sides."""

    features: int
    patch_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        shape = self.patch_size, self.patch_size, images.shape[-1], self.features
        kernel, bias = declare_kernel_and_bias(self, shape, self.dtype)
        patches = split_into_patches(images, self.patch_size)
        patches = patches.reshape(*patches.shape[:3], -1)
        return apply_convolution(patches, kernel.reshape(1, 1, -1, self.features), bias)


def _declare_scale_and_bias(module: nn.Module, features: int) -> tuple[Array, Array]:
    return (
        declare_variable(module, "scale", ONES, (features,)),
        declare_variable(module, "bias", ZEROS, (features,)),
    )


class LayerNorm(nn.Module):
    epsilon: float = NORM_EPSILON

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return ops.layer_norm(x, *_declare_scale_and_bias(self, x.shape[-1]), self.epsilon)


class GroupNorm(nn.Module):
    group_size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return ops.group_norm(x, *_declare_scale_and_bias(self, x.shape[-1]), self.group_size)


class BatchNorm(nn.Module):
    """Batch normalization with an unbiased running variance, as in PyTorch and unlike Flax."""

    features: int

    def setup(self) -> None:
        self.scale_and_bias = _declare_scale_and_bias(self, self.features)
        self.running_statistics = tuple(
            declare_variable(self, name, initializer, (self.features,), collection="batch_stats")
            for name, initializer in (("mean", ZEROS), ("variance", ONES))
        )

    def __call__(self, x: Array, input_bias: Array | None = None, relu: bool = False) -> Array:
        """Normalizes `x + input_bias` with batch statistics, and updates the running statistics.

        The bias cancels in the output, so it is only added to the running mean.
        """
        y, mean, variance = ops.batch_norm(x, *self.scale_and_bias, relu)
        count = x.size // self.features
        batch = {
            "mean": mean if input_bias is None else mean + input_bias,
            "variance": variance * (count / max(count - 1, 1)),
        }
        if not self.is_initializing():
            for (name, new), old in zip(batch.items(), self.running_statistics, strict=True):
                self.put_variable("batch_stats", name, old + _BATCH_NORM_MOMENTUM * (new - old))
        return y

    def fold_into_convolution(self, kernel: Array, bias: Array | None) -> tuple[Array, Array]:
        """Returns a convolution's parameters, with the inference-mode normalization folded in."""
        (scale, offset), (mean, variance) = self.scale_and_bias, self.running_statistics
        factor = scale * jax.lax.rsqrt(variance + NORM_EPSILON)
        return kernel * factor, offset + factor * (-mean if bias is None else bias - mean)


class ConvBatchNorm(nn.Module):
    """Convolution, BatchNorm and, if `relu`, ReLU."""

    features: int
    kernel_size: tuple[int, int] = (1, 1)
    stride: int = 1
    use_bias: bool = False
    relu: bool = True
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(
        self, x: Array, *, train: bool, resize: Callable[[Array], Array] = lambda y: y
    ) -> Array:
        """Applies the layers. `resize`, if given, bilinearly resizes the convolution's output."""
        # The parameters are read as float32, so that a folded kernel is rounded only once.
        conv = Conv(
            self.features,
            self.kernel_size,
            self.use_bias,
            kernel_init=self.kernel_init,
            name="conv",
        )
        norm = BatchNorm(self.features, name="norm")
        kernel, bias = conv.get_parameters(x.shape[-1])
        if train:
            y = apply_convolution(x, kernel.astype(self.dtype), None, self.stride)
            return norm(resize(y), bias, self.relu)
        kernel, bias = norm.fold_into_convolution(kernel, bias)
        y = resize(apply_convolution(x, kernel.astype(self.dtype), bias, self.stride))
        return ops.relu(y) if self.relu else y
