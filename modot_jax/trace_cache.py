"""A disk cache for traced programs, keyed by their inputs and the source code."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.export
import platformdirs

from modot_jax.io.safe_write import stage_file
from modot_jax.ops.backend import get_backend
from modot_jax.registry import ENCODERS, LOSSES

_MAX_FILES = 100  # Each file has up to 10 MB.
_DIGEST_BYTES = 32
_TRACING_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


def get_cache_directory() -> Path:
    """Returns modot-jax's per-user cache directory, which may not exist yet."""
    return platformdirs.user_cache_path("modot-jax")


def get_or_compute(key: object, compute: Callable[[], bytes]) -> bytes:
    """Returns the result of `compute`, cached on disk across processes.

    The entry is identified by `repr(key)`, the active backend, JAX's options and the code.
    """
    if not jax.config.values["jax_enable_compilation_cache"] or _has_custom_code():
        return compute()
    options = [jax.config.values[name] for name in _TRACING_OPTIONS]
    identity = repr((key, get_backend(), options, jax.default_backend(), _get_code_version()))
    path = get_cache_directory() / "traced" / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(value := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            path.touch()
            return value
    value = compute()
    with contextlib.suppress(OSError):  # A failed write only causes a later cache miss.
        with stage_file(path) as partial:
            partial.write_bytes(hashlib.sha256(value).digest() + value)
        for old in sorted(path.parent.iterdir(), key=lambda p: -p.stat().st_mtime)[_MAX_FILES:]:
            old.unlink()
    return value


def _has_custom_code() -> bool:
    """Returns whether a custom loss or encoder is registered, which disables the trace cache.

    Custom code may depend on any module or file, so no key identifies its trace. JAX's compilation
    cache still applies, since its key is the traced program.
    """
    return bool(LOSSES.custom or ENCODERS.custom)


@functools.cache
def _get_code_version() -> tuple[str, ...]:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest(), *map(metadata.version, ("jax", "jaxlib", "flax", "optax"))


def load_or_trace(key: object, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Returns `function` for these argument shapes, loaded from the trace cache or traced.

    Only the CPU's programs are cached, since `jax.export` rejects calls to cuDNN's attention.
    The result of `function` may contain only arrays, tuples and dicts.
    """
    if get_backend().platform != "cpu" or _has_custom_code():
        return function
    leaves, structure = jax.tree.flatten(get_abstract_arrays(arguments))

    def export_program() -> bytes:
        flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
        return bytes(jax.export.export(flat)(*leaves).serialize())

    program = jax.export.deserialize(
        bytearray(get_or_compute((key, structure, leaves), export_program))
    )
    return lambda *arguments: program.call(*jax.tree.leaves(arguments))


def get_abstract_arrays(arrays: Any) -> Any:
    """Returns the tree with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
