"""Convolution, with dense layers as the 1x1 case. It accounts for nearly all FLOPs."""

import functools

import jax
from jax import Array

from modot_jax.ops import cpu, gpu, primitives
from modot_jax.ops.backend import select_implementation


@functools.partial(jax.jit, static_argnames="stride")
def convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolves a (B, H, W, I) map with a (height, width, I, O) kernel of odd size.

    Pads with zeros, multiplies in the dtype of `kernel`, and returns the dtype of `x`.
    """
    implementation = select_implementation(primitives.convolve, cpu=cpu.convolve, gpu=gpu.convolve)
    return implementation(x, kernel, stride)
