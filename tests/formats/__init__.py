"""Samples of each stored format, written by release 0.1.0 (commit af5261c). Never regenerate them.

A new version of a format gets a new archive. Weights equal `make_pattern`, which compresses.

model_2, model_2_upsampler
    Two-stage `nano` models. Each weight is the pattern of its stored path.
packed_2
    One sample without any optional array (train), and one with all of them (test).
dataset
    `modot data render`, with 3 training, 1 validation and 2 test samples. The input of the runs.
run_1_stage1, run_1_stage2, run_1_stage2_ema
    Work directories of `modot train`, stopped by SIGTERM at step 3 of 4 in stage one, or at step 1
    of 2 in stage two. The training step was a stub that set the weights to the pattern of their
    path (twice that if the EMA equals the pattern), and Adam's moments to the pattern of "mu/..."
    and "nu/...". All steps but one count as skipped. The TensorBoard files are omitted.
report_1
    metrics.json and report/ from `modot evaluate`, and score.json from `modot score depth`.
"""

import json
import tarfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy


def make_pattern(name, shape):
    """Returns small positive values that depend on `name` and have a period of seven."""
    period = (zlib.crc32(name.encode()) % 97 + 1 + np.arange(7, dtype=np.float32)) / 8192
    return np.resize(period, shape)


def extract_sample(name, output_directory):
    """Extracts the archive `name` into `output_directory`, and returns that directory."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def read_json(path):
    return json.loads(path.read_text())


def read_weights(model_directory):
    return safetensors.numpy.load_file(model_directory / "weights.safetensors")


def get_key_paths(value, prefix=""):
    """Returns the path of every key in nested JSON objects."""
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}/{key}" for key in value}
    return paths.union(*(get_key_paths(item, f"{prefix}/{key}") for key, item in value.items()))
