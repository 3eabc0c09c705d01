"""Outputs of the authors' PyTorch code for generated weights. README.md describes the files."""

import csv
import functools
import zlib
from pathlib import Path

import numpy as np

from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.weights.convert_modot import convert_state_dict

REFERENCE_DIRECTORY = Path(__file__).parent
MAX_DEPTH = 10.0


def load_arrays(name):
    """Returns the arrays of `name`.npz by key."""
    return dict(np.load(REFERENCE_DIRECTORY / f"{name}.npz"))


def read_weight_table(encoder):
    """Returns the name, shape, dtype and value range of each state-dict entry."""
    with (REFERENCE_DIRECTORY / f"weights_{encoder}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        row["shape"] = tuple(int(size) for size in row["shape"].split("x") if size.isdigit())
    return rows


def generate_state_dict(encoder):
    """Returns the generated weights, with the tensor names of the authors' refiner checkpoints."""
    tensors = {}
    for row in read_weight_table(encoder):
        if row["dtype"] == "int64":
            value = np.zeros(row["shape"], np.int64)
        else:
            low, high = float(row["low"]), float(row["high"])
            generator = np.random.RandomState(zlib.crc32(row["name"].encode()))
            value = (low + (high - low) * generator.random_sample(row["shape"])).astype(np.float32)
        prefix = "module.init_model.module." if row["part"] == "stage1" else "module."
        tensors[prefix + row["name"]] = value
    return tensors


@functools.lru_cache(maxsize=1)
def load_model(encoder):
    """Returns the generated weights as a converted model. It is cached, so do not modify it."""
    return convert_state_dict(generate_state_dict(encoder), PAPER_DATASETS["nyud"], "the reference")


def compute_relative_error(actual, expected):
    """Returns max |actual - expected| / max |expected|. The shapes must be equal."""
    assert np.shape(actual) == np.shape(expected)
    return np.abs(np.asarray(actual, np.float64) - expected).max() / np.abs(expected).max()
