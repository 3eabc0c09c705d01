"""Malformed checkpoints and model directories, read in a subprocess with memory and CPU limits."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np

from tests.factories import TensorView, write_pth

READER_SCRIPT = """
import resource, sys, time
from pathlib import Path
from modot_jax import InputError
from modot_jax.weights.model_io import read_model
from modot_jax.weights.torch_format import read_pth
import psutil

read_model(sys.argv[2])
limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        (read_model if path.is_dir() else read_pth)(path)
        print("read", path.name)
    except InputError as error:
        assert len(str(error)) < 5000 and not isinstance(error.__cause__, MemoryError), path
"""


def list_readable_files(directory, ray_model):
    """Returns the names in `directory` that load. The others must raise `InputError`."""
    command = [sys.executable, "-c", READER_SCRIPT, directory, ray_model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line.removeprefix("read ") for line in result.stdout.splitlines()]


def test_malformed_checkpoints_are_rejected(tmp_path, ray_model):
    set_item_opcodes = pickle.NONE + pickle.SETITEM
    pickles = {
        "deep key": pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 1_000_000 + set_item_opcodes,
        "doubling key": pickle.EMPTY_DICT + pickle.NONE + b"q\0h\0\x86" * 100 + set_item_opcodes,
        "deep lists": pickle.EMPTY_LIST * 500_000 + pickle.APPEND * 499_999,
        "huge memo": pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
        "huge text": pickle.BINUNICODE8 + (2**40).to_bytes(8, "little"),
        "oversized": pickle.NONE * 5_000_000,
        "runs code": f"cos\nmkdir\nV{tmp_path}/executed\n\x85R".encode(),
    }
    for name, contents in pickles.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/data.pkl", contents + pickle.STOP)
    with zipfile.ZipFile(tmp_path / "zip bomb", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1_000_000))
    write_pth(
        tmp_path / "broadcast",
        {"a": TensorView(np.ones(9999, np.float32), 0, (9999,) * 3, (0,) * 3)},
    )
    valid_bytes = write_pth(tmp_path / "valid", {"a": np.ones(1, np.float32)}).read_bytes()
    for length in range(0, len(valid_bytes), 17):
        (tmp_path / f"truncated at {length}").write_bytes(valid_bytes[:length])
    assert list_readable_files(tmp_path, ray_model) == ["valid"]
    assert not (tmp_path / "executed").exists()


def test_fuzzed_model_directory_loads_only_if_valid(tmp_path, ray_model, generator):
    text, weights_path = (ray_model / "model.json").read_text(), ray_model / "weights.safetensors"

    def write_model_directory(name, model_json=text):
        """Returns the path of the weights file, which is a symbolic link."""
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.json").write_text(model_json)
        (tmp_path / name / weights_path.name).symlink_to(weights_path)
        return tmp_path / name / weights_path.name

    for group, fields in json.loads(text).items():
        for field in fields if isinstance(fields, dict) else ():
            for index, value in enumerate([-1, 10**400, 1e9, "x", [10**9] * 4, {}]):
                changed = json.loads(text)
                changed[group][field] = value
                is_valid = value == 1e9 and field in ("max_depth", "metres_per_unit")
                is_valid |= value == {} and field == "design"  # Every field has a default.
                write_model_directory(f"{'valid ' * is_valid}{field} {index}", json.dumps(changed))
    write_model_directory("nested", "[" * 50_000)
    write_model_directory("long", text + " " * 1_000_000)

    header_bytes = weights_path.read_bytes()[:20_000]  # The safetensors header is longer.
    for index in range(12):
        path, corrupted = write_model_directory(f"header {index}"), bytearray(header_bytes)
        path.unlink()
        offset = generator.integers(8 if index < 3 else len(header_bytes))
        corrupted[offset] ^= 1 << generator.integers(7)
        with shutil.copyfile(weights_path, path).open("r+b") as file:
            file.write(corrupted)
    for name, size in (("truncated", 1000), ("sparse", 20 << 30)):
        (path := write_model_directory(name)).unlink()
        os.truncate(shutil.copyfile(weights_path, path), size)
    assert list_readable_files(tmp_path, ray_model) == [
        "valid design 5",
        "valid max_depth 2",
        "valid metres_per_unit 2",
    ]
