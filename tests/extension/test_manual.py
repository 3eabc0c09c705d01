"""Runs the examples of docs/extending.md, each command in a new process."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.extension.examples import PAGE_TEXT, PYTHON_BLOCKS, REPOSITORY, extract_example

SMALL_RUN_SOURCE = """

get_documented_config = get_config


def get_config():
    config = get_documented_config()
    config.precision = "float32"
    config.data.workers = 1
    config.model.pretrained = "pretrained.npz"
    config.loss.custom.l1.max_error = 2
    config.stage1.steps, config.stage1.batch_size, config.stage2.steps = 2, 2, 0
    config.evaluation.ods = False
    return config
"""
PROCESS_SETTINGS_SCRIPT = """
import logging, os, runpy, signal
import jax

def get_settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(jax.config.values), list(logging.root.handlers), logging.root.level, handlers

expected = get_settings()
runpy.run_path("run.py", run_name="__main__")
actual = get_settings()
assert not [name for name, value in expected[0].items() if actual[0][name] != value]
assert actual[1:] == expected[1:], actual[1:]
"""


def run_python(*arguments, expected_status=0):
    environment = os.environ | {
        "PYTHONPATH": str(REPOSITORY),
        "XDG_CACHE_HOME": str(Path("cache").resolve()),
        "JAX_COMPILATION_CACHE_DIR": str(Path("cache/compiled").resolve()),
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == expected_status, result.stderr
    return result.stdout + result.stderr


def run_modot(arguments, expected_status=0):
    return run_python("-m", "modot_jax", *shlex.split(arguments), expected_status=expected_status)


def test_each_python_block_belongs_to_a_tested_file():
    assert {block.partition("\n")[0] for block in PYTHON_BLOCKS} == {"# my_config.py", "# run.py"}


@pytest.mark.integration
def test_examples_train_resume_evaluate_and_predict(config_path):
    predict, check, train, evaluate = re.findall(r"^modot (.*)$", PAGE_TEXT, re.MULTILINE)
    config_path.write_text(config_path.read_text() + SMALL_RUN_SOURCE)
    np.savez("pretrained.npz", **{"params/conv0/bias": np.full(16, 7.0)})
    Image.new("RGB", (48, 32), "gray").save("image.jpg")

    assert "No problems were found." in run_modot(check)
    assert "Loaded 1 of the encoder's 16 variables" in run_modot(train)
    metadata = json.loads(Path("runs/mine/model/model.json").read_text())
    assert metadata["depth"]["metres_per_unit"] == 1
    assert metadata["network"]["encoder_settings"] == {"features": [16, 32, 64, 128]}

    error = run_modot(f"{train} --config.data.custom.npz.units_per_meter=1001", expected_status=1)
    assert re.search(r"data.custom.npz.units_per_meter was 1000.0, and is now 1001.0", error)

    Path("run.py").write_text(extract_example("run.py").replace("2000", "4"))
    run_python("-c", PROCESS_SETTINGS_SCRIPT)
    steps = {path.name for path in Path("runs/mine/checkpoints/stage1").glob("[0-9]*")}
    assert steps == {"2", "4"}

    run_modot(f"{evaluate} --json scores.json")
    trained, evaluated = (
        json.loads(Path(name).read_text()) for name in ("runs/mine/metrics.json", "scores.json")
    )
    assert evaluated["stage1"] == pytest.approx(trained["stage1"])

    error = run_modot(predict.partition(" --extension")[0], expected_status=1)
    assert "The encoder 'convnet' is not registered" in error and "--extension" in error
    run_modot(predict)
    (prediction_path,) = Path("out").rglob("*.npz")
    with np.load(prediction_path) as prediction:
        assert prediction["unit"] == "metres"
