"""Process-wide JAX performance settings. The command line applies them; imports do not."""

import ctypes
import functools
import mmap
import os
import platform

import jax

from modot_jax.trace_cache import get_cache_directory

_CACHE_BYTES = 2 << 30
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# From glibc's headers.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MADV_HUGEPAGE = 14


@functools.cache
def configure_runtime(preallocate_gpu_memory: bool = True) -> None:
    """Enables the compilation cache, unless the user has configured one, and tunes the allocator.

    The tuning has its full effect only if JAX has not yet initialized a backend.
    """
    # With async dispatch, scratch memory comes from a thread arena that is trimmed on each call.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not preallocate_gpu_memory:
        # Must precede the calls below, which initialize the backend.
        _start_without_preallocation()
    _configure_compilation_cache()
    if libc := _load_glibc():
        # XLA allocates scratch memory on each call. A single untrimmed heap avoids repeated page
        # faults, which cost up to a third of the run time. XLA's worker threads keep separate
        # arenas, since sharing one slows a small step by 20%.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _request_huge_pages(libc)


def _configure_compilation_cache() -> None:
    # cuDNN's attention registers a partitioning callback, whose address differs in each process.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        # XLA shards GPU autotuning over the processes, and only process 0 writes the cache. After a
        # cache hit in one process, the others would deadlock waiting for its shard.
        jax.config.update("jax_compilation_cache_dir", None)
    elif jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def _start_without_preallocation() -> None:
    """Starts JAX so that it allocates GPU memory on demand instead of preallocating 75%."""
    if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ):
        os.environ[_PREALLOCATE] = "false"
        try:
            jax.devices()
        finally:
            del os.environ[_PREALLOCATE]  # Training subprocesses must not inherit this value.


def release_free_memory() -> None:
    """Returns freed heap memory to the operating system, for example after compilation."""
    if libc := _load_glibc():
        libc.malloc_trim(0)
        _request_huge_pages(libc)


def _request_huge_pages(libc: ctypes.CDLL) -> None:
    """Extends the heap's virtual address range, and marks it with MADV_HUGEPAGE."""
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def _load_glibc() -> ctypes.CDLL | None:
    uses_glibc = platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if uses_glibc and jax.default_backend() == "cpu" else None
