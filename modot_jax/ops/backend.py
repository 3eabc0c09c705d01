"""Chooses the implementation of each operation, and XLA's options, for a platform."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from numpy._core._multiarray_umath import __cpu_features__

Platform = Literal["reference", "cpu", "gpu", "tpu"]
Attention = Literal["xla", "cudnn"]

CPU_HAS_BFLOAT16: bool = __cpu_features__.get("AVX512BF16", False)


@dataclasses.dataclass(frozen=True)
class Backend:
    """The settings, other than its arguments, that determine an operation's traced program.

    Attributes:
        platform: Selects the implementations. Each also runs on devices of other platforms.
            A TPU uses the reference operations, which need no gathers.
        has_bfloat16_matmul: Whether the processor supports it natively. If not, matmuls are
            float32, which is faster than emulating them.
        attention: The GPU's window attention in bfloat16.
        has_multiple_devices: Whether a batch may be sharded, so that its sums are collectives.
    """

    platform: Platform
    has_bfloat16_matmul: bool = True
    attention: Attention = "xla"
    has_multiple_devices: bool = False


# JAX includes a user context in the key of each of its caches.
_active_backend = jax.make_user_context(default_value=None)


def use_backend(backend: Backend) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which this thread traces operations for `backend`."""
    return _active_backend(backend)


def get_backend() -> Backend:
    """Returns the backend of the enclosing `use_backend`, or else that of JAX's default device."""
    return _active_backend.value or detect_backend()


@functools.cache
def detect_backend() -> Backend:
    """Returns the fastest backend for JAX's default device."""
    match jax.default_backend():
        case "cpu":
            return Backend("cpu", CPU_HAS_BFLOAT16)
        case "gpu":
            is_before_ampere = re.fullmatch(r"[1-7]\.\d", jax.local_devices()[0].compute_capability)
            return Backend("gpu", not is_before_ampere, has_multiple_devices=jax.device_count() > 1)
        case "tpu":
            return Backend("tpu")
    return Backend("reference")


def select_implementation(
    reference: Callable[..., Any], **by_platform: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns the active platform's entry of `by_platform`, or `reference` if it has none."""
    return by_platform.get(get_backend().platform, reference)


def get_activation_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the feature map dtype between layers whose matmuls use `dtype`.

    A CPU emulates all bfloat16 arithmetic except matmuls, so its maps stay float32.
    """
    backend = get_backend()
    is_native = backend.has_bfloat16_matmul and backend.platform != "cpu"
    return jnp.dtype(dtype if is_native else jnp.float32)


def get_compiler_options() -> dict[str, Any]:
    """Returns the options for the outermost `jax.jit`. They affect only speed and rounding."""
    match get_backend().platform:
        case "cpu":
            return {
                # This pass removes fusion barriers.
                "xla_disable_hlo_passes": "cse_barrier_expander",
                "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            }
        case "gpu":
            return {
                # cuBLAS fuses the bias and the residual into the matmul, and needs no kernel
                # compilation.
                "xla_gpu_enable_triton_gemm": False,
                # cuDNN's legacy API also fuses the bias and ReLU, and compiles much faster than its
                # graph API.
                "xla_gpu_experimental_enable_conv_fusion": False,
                # Otherwise XLA stores some bfloat16 maps as float32, to skip their rounding.
                "xla_allow_excess_precision": False,
            }
    return {}


def insert_fusion_barrier[Tree](values: Tree) -> Tree:
    """Makes XLA write these arrays, and their gradients, to memory once.

    On CPUs and GPUs, XLA otherwise repeats their computation in each kernel that reads them.
    """
    is_needed = get_backend().platform in ("cpu", "gpu")
    return jax.lax.optimization_barrier(values) if is_needed else values


def insert_cpu_barrier[Tree](values: Tree) -> Tree:
    """Inserts a fusion barrier only on CPUs, where XLA does not vectorize large fused loops."""
    return insert_fusion_barrier(values) if get_backend().platform == "cpu" else values
