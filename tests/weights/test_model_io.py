import dataclasses
import json
import zlib

import numpy as np
import pytest
import safetensors.numpy

from modot_jax.errors import InputError
from modot_jax.weights.model_io import read_model, write_model
from modot_jax.weights.tensor_io import compute_crc32
from tests.factories import assert_same_weights, create_random_model
from tests.formats import extract_sample, read_weights


@pytest.mark.parametrize(("boundary", "refiner"), [(True, True), (True, False), (False, False)])
def test_model_round_trips(tmp_path, boundary, refiner):
    model = create_random_model(boundary=boundary, refiner=refiner)
    write_model(model, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "model.json",
        "weights.safetensors",
    ]
    actual = read_model(tmp_path)
    assert actual.metadata == model.metadata
    assert_same_weights(actual.weights, model.weights)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 99}, "newer modot-jax"),
        ({"trained_heads": {"boundary": True, "refiner": True}}, "Missing: refiner/"),
        (
            {"trained_heads": {"boundary": False, "refiner": True}},
            "refiner=True requires boundary=True",
        ),
        ({"depth": {"kind": "planar"}}, "max_depth"),
    ],
)
def test_read_model_rejects_invalid_metadata(tmp_path, overrides, message):
    write_model(create_random_model(refiner=False), tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(InputError, match=message):
        read_model(tmp_path)


def test_read_model_rejects_work_directory(tmp_path):
    write_model(create_random_model(), tmp_path / "model")
    with pytest.raises(InputError, match="is a work directory"):
        read_model(tmp_path)


def test_read_model_rejects_float16_weights(tmp_path):
    write_model(create_random_model(), tmp_path)
    tensors = {name: values.astype(np.float16) for name, values in read_weights(tmp_path).items()}
    safetensors.numpy.save_file(tensors, tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match=r"only float32 tensors, but \S+ is float16"):
        read_model(tmp_path)


def test_read_model_rejects_truncated_weights(tmp_path):
    write_model(create_random_model(), tmp_path)
    path = tmp_path / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(InputError, match=r"Cannot read.*weights\.safetensors"):
        read_model(tmp_path)


def test_crc32_equals_zlib(generator):
    values = generator.random((3, 500), np.float32).T
    assert compute_crc32(values) == zlib.crc32(values.tobytes())


@pytest.mark.parametrize("offset", [-1, -100_001])
def test_read_model_rejects_one_flipped_bit(tmp_path, offset):
    write_model(create_random_model(), tmp_path)
    path = tmp_path / "weights.safetensors"
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 1
    path.write_bytes(contents)
    with pytest.raises(InputError, match=r"weights\.safetensors is corrupt: its checksum"):
        read_model(tmp_path)


def test_read_model_rejects_zero_filled_weights_without_checksum(tmp_path):
    path = extract_sample("model_2", tmp_path) / "weights.safetensors"
    contents = path.read_bytes()
    path.write_bytes(contents[: len(contents) // 2].ljust(len(contents), b"\0"))
    with pytest.raises(InputError, match="kernels are all zeros"):
        read_model(tmp_path)


def test_training_hashes_round_trip_without_growing_model_json(tmp_path):
    hashes = frozenset(f"{index:016x}" for index in range(30_000))
    write_model(dataclasses.replace(create_random_model(), training_hashes=hashes), tmp_path)
    assert read_model(tmp_path).remove_refiner().training_hashes == hashes
    assert (tmp_path / "model.json").stat().st_size < 2000
