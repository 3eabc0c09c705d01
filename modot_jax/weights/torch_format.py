"""Reads and writes the `torch.save` format without PyTorch.

The file is a zip archive. NAME/data.pkl is a pickle that describes the tensors, and NAME/data/KEY
contains the bytes of each storage. The reader interprets the pickle's opcodes as data, and imports
and calls nothing. It hashes only strings and integers, so its time and memory are proportional to
the file size.
"""

import functools
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from modot_jax.errors import InputError


class _Global(NamedTuple):
    """A pickled reference to a class or function, which is not imported."""

    module: str
    name: str


class _Call(NamedTuple):
    """A pickled function call, which is not executed."""

    function: _Global
    arguments: Any


class _PersistentId(NamedTuple):
    """A pickled reference to a storage outside the pickle."""

    value: Any


_REBUILD_TENSOR = _Global("torch._utils", "_rebuild_tensor_v2")
_ORDERED_DICT = _Global("collections", "OrderedDict")
_DTYPE_BY_STORAGE: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_STORAGE_BY_DTYPE = {np.dtype(dtype): name for name, dtype in _DTYPE_BY_STORAGE.items()}
_MAX_PICKLE_BYTES = 4 << 20  # The large model with its optimizer state needs less than 1 MB.
_MAX_TENSOR_RANK = 8

_LITERAL_OPCODES = frozenset({
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE",
    "BINBYTES", "SHORT_BINBYTES",
})  # fmt: skip
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The other container opcodes pop every item after the last MARK.
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_RESAVE_HINT = "If you trust the file, load it in PyTorch and save only its state dict"


def read_pth(path: Path) -> dict[str, np.ndarray]:
    """Returns the state dict: the "model" or "state_dict" entry, or else the top-level dict.

    The arrays are read-only. Raises `InputError` if the file is corrupt, has the format from
    before PyTorch 1.6, or references any class or function but those of tensors and `OrderedDict`.
    """
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a complete PyTorch zip file. If it is truncated, download it again. If "
            "it has the format from before PyTorch 1.6, load it in PyTorch and save it again."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path.stat().st_size)
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        raise InputError(f"Cannot read {path}: {str(error)[:400]}. {_RESAVE_HINT}.") from error


def _read_archive(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, np.ndarray]:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("the zip archive has no data.pkl, so torch.save did not write it")
    # PyTorch never compresses entries. Rejecting them bounds memory use by the file size.
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise ValueError("the zip archive has compressed entries")
    declared_bytes = sum(max(entry.file_size, entry.compress_size) for entry in entries.values())
    if declared_bytes > file_bytes:
        raise ValueError(f"its entries declare {declared_bytes} bytes, but it has {file_bytes}")
    if (pickle_bytes := entries["data.pkl"].file_size) > _MAX_PICKLE_BYTES:
        raise ValueError(f"data.pkl has {pickle_bytes} bytes, and the limit is {_MAX_PICKLE_BYTES}")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise ValueError("its byteorder is not little-endian")

    contents = _parse_pickle(archive.read(entries["data.pkl"]))
    if isinstance(contents, dict):
        contents = contents.get("model", contents.get("state_dict", contents))
    if not isinstance(contents, dict) or not all(
        isinstance(name, str) and isinstance(value, _Call) and value.function == _REBUILD_TENSOR
        for name, value in contents.items()
    ):
        raise ValueError('it has no state dict at the top level, under "model" or "state_dict"')
    read_storage = functools.cache(lambda key: archive.read(entries[f"data/{key}"]))
    return {name: _rebuild_tensor(call.arguments, read_storage) for name, call in contents.items()}


def _rebuild_tensor(arguments: Any, read_storage: Callable[[str], bytes]) -> np.ndarray:
    """Returns a view of a storage. The offset and strides in `arguments` count elements."""
    match arguments:
        case (
            _PersistentId(("storage", _Global("torch", storage_type), str(key), _, _)),
            int(offset), tuple(shape), tuple(strides), *_,
        ) if len(shape) == len(strides) <= _MAX_TENSOR_RANK:  # fmt: skip
            dtype, data = np.dtype(_DTYPE_BY_STORAGE[storage_type]), read_storage(key)
        case _:
            raise ValueError(f"a call of {_REBUILD_TENSOR.name} has malformed arguments")
    layout = offset, *shape, *strides
    is_in_bounds = all(type(value) is int and 0 <= value <= len(data) for value in layout)
    if not is_in_bounds or math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError(f"a tensor exceeds the {len(data)} bytes of storage {key}")
    # NumPy rejects strides that address bytes outside the buffer.
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, data, offset * dtype.itemsize, byte_strides)


def _parse_pickle(data: bytes) -> Any:
    """Returns the pickled value, with a dict for an `OrderedDict` and a `_Call` for other calls."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_operands(opcode: str) -> list[Any]:
        start = len(stack) - _OPERAND_COUNTS[opcode] if opcode in _OPERAND_COUNTS else marks.pop()
        operands, stack[start:] = stack[start:], []
        return operands

    for opcode_info, argument, _ in pickletools.genops(data):
        match opcode := opcode_info.name:
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_operands(opcode)))
            case "APPEND" | "APPENDS":
                items = pop_operands(opcode)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_operands(opcode)
                stack[-1].update(zip(map(_validate_key, items[::2]), items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if argument else [stack.pop(-2), stack.pop()]
                stack.append(_validate_global(_Global(*map(_validate_key, parts))))
            case "REDUCE":
                arguments, function = stack.pop(), stack.pop()
                stack.append({} if function == _ORDERED_DICT else _Call(function, arguments))
            case "BINPERSID":
                stack.append(_PersistentId(stack.pop()))
            case "BUILD":  # Discards instance attributes, such as a state dict's `_metadata`.
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"data.pkl has the unsupported opcode {opcode}")
    return stack.pop()


def _validate_key(key: Any) -> Any:
    if type(key) is not str and not (type(key) is int and abs(key) < 2**60):
        raise ValueError(
            f"data.pkl has a key of type {type(key).__name__}; expected a string, or an integer "
            "below 2**60"
        )
    return key


def _validate_global(reference: _Global) -> _Global:
    is_storage = reference.module == "torch" and reference.name in _DTYPE_BY_STORAGE
    if not is_storage and reference not in (_REBUILD_TENSOR, _ORDERED_DICT):
        raise ValueError(
            f"data.pkl references {reference.module}.{reference.name}. Only tensors are accepted, "
            "because other objects can execute code"
        )
    return reference


def write_pth(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes `{"model": tensors}` for `torch.load`. The arrays must be C-contiguous."""
    items = b"".join(
        _encode_literal(name) + _encode_tensor(str(key), tensors[name])
        for key, name in enumerate(tensors)
    )
    state_dict = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    contents = pickle.EMPTY_DICT + _encode_literal("model") + state_dict + pickle.SETITEM
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.PROTO + b"\x02" + contents + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for key, values in enumerate(tensors.values()):
            archive.writestr(f"archive/data/{key}", values.tobytes())


# The pickle is assembled from opcodes, because `pickle.dumps` references only importable classes.
def _encode_tensor(key: str, values: np.ndarray) -> bytes:
    storage = _encode_tuple(
        _encode_literal("storage"),
        _encode_global(_Global("torch", _STORAGE_BY_DTYPE[values.dtype])),
        *map(_encode_literal, (key, "cpu", values.size)),
    )
    strides = tuple(math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim))
    backward_hooks = _encode_global(_ORDERED_DICT) + pickle.EMPTY_TUPLE + pickle.REDUCE
    layout = map(_encode_literal, (0, values.shape, strides, False))
    arguments = _encode_tuple(storage + pickle.BINPERSID, *layout, backward_hooks)
    return _encode_global(_REBUILD_TENSOR) + arguments + pickle.REDUCE


def _encode_literal(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # Without the PROTO and STOP opcodes.


def _encode_global(reference: _Global) -> bytes:
    return pickle.GLOBAL + f"{reference.module}\n{reference.name}\n".encode()


def _encode_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
