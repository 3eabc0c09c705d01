"""Reads named arrays from .safetensors and .pth files, and computes their checksum.

The checksum detects corruption, not tampering.
"""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from modot_jax.errors import InputError
from modot_jax.parallel import map_in_threads
from modot_jax.weights.torch_format import read_pth

_MAX_FILE_BYTES = 8e9  # A checkpoint of the large network with its optimizer state has 3.4 GB.
_ALIGNMENT_BYTES = 64
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16,
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Reads a .safetensors file, or a PyTorch checkpoint if `path` has any other suffix.

    Raises:
        InputError: If the file is missing, larger than 8 GB or malformed.
    """
    _check_file(path)
    return read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_pth(path)


def read_safetensors_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata of the header, or {}. Raises `InputError` for an unreadable file."""
    _check_file(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise _create_read_error(path, error) from error


def read_safetensors(
    path: Path,
    check_tensors: Callable[[dict[str, np.ndarray]], None] = lambda _: None,
    expected_checksum: str | None = None,
) -> dict[str, np.ndarray]:
    """Reads all tensors in parallel, into arrays that JAX can use on a CPU without a copy.

    The safetensors library only validates the header: its reader copies each array twice, on one
    core. `check_tensors` is called with the uninitialized arrays, to check shapes and dtypes.

    Raises:
        InputError: If the file is unreadable, or `compute_checksum` of its tensors differs from
            `expected_checksum`.
    """
    _check_file(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            tensors = {
                name: _allocate_aligned(x.get_shape(), np.dtype(_SAFETENSORS_DTYPES[x.get_dtype()]))
                for name, x in slices.items()
            }
        check_tensors(tensors)
        # The format stores the tensors contiguously, up to the end of the file.
        byte_counts = [values.nbytes for values in tensors.values()]
        offsets = itertools.accumulate(byte_counts, initial=path.stat().st_size - sum(byte_counts))
        jobs = zip(tensors.values(), offsets, strict=False)
        crc32s = map_in_threads(functools.partial(_read_into_array, path), jobs, max_threads=4)
        checksum = _combine_crc32s(dict(zip(tensors, crc32s, strict=True)))
    except InputError:
        raise
    except (KeyError, OSError, ValueError, safetensors.SafetensorError) as error:
        raise _create_read_error(path, error) from error
    if expected_checksum not in (None, checksum):
        raise InputError(
            f"{path} is corrupt: its checksum is {checksum}, and its header states "
            f"{expected_checksum}. Download or copy the file again."
        )
    return tensors


def compute_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    """Returns 16 hexadecimal digits that depend on the names and bytes, but not on their order."""
    return _combine_crc32s({name: compute_crc32(values) for name, values in tensors.items()})


def compute_crc32(values: np.ndarray) -> int:
    """Equals `zlib.crc32` of the array's bytes, at over ten times its speed."""
    from imagecodecs import deflate_crc32

    return deflate_crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8))


def _combine_crc32s(crc32_by_name: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(crc32_by_name.items())).encode()).hexdigest()[:16]


def _create_read_error(path: Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot read {path}: {str(error)[:400]}. Check that it is a complete safetensors file."
    )


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path of the weights.")
    if (byte_count := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {byte_count / 1e9:.1f} GB, and the limit is {_MAX_FILE_BYTES / 1e9:g} GB. "
            "Check that it contains the weights of a MoDOT network."
        )


def _allocate_aligned(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialized array with the alignment that XLA:CPU needs for zero-copy use."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def _read_into_array(path: Path, job: tuple[np.ndarray, int]) -> int:
    """Fills the array of `job` from its byte offset in `path`, and returns the array's CRC-32."""
    values, offset = job
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
            raise OSError("the file was truncated while it was being read")
    return compute_crc32(values)
