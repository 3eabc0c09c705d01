"""End-to-end runs and single steps that each compile a distinct program."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import modot_jax
from benchmarks.workloads import UNOPTIMIZED_OPTIONS, create_random_batch
from modot_jax.config.sweeps import read_sweep
from modot_jax.models.modot import get_stage_specs
from modot_jax.models.variables import flatten_variables, initialize_variables
from modot_jax.training.sharding import DataParallelSharding
from modot_jax.training.train_step import create_step_config
from tests.data.helpers import write_hr_wsi
from tests.factories import CONFIG_DIRECTORY, IMAGE_SIZE, render_test_room, run_cli, save_array
from tests.training.processes import ROOMS_OVERRIDES, build_train_arguments, read_logged_scalars
from tests.training.stub_model import INPUTS


@pytest.mark.integration
def test_disparity_labels_give_affine_output(tmp_path, capsys):
    overrides = {
        "model.size": "nano",
        "data.short_side": 16,
        "stage1.steps": 2,
        "stage1.batch_size": 2,
    }
    options = [f"--config.{name}={value}" for name, value in overrides.items()]
    options += [
        f"--config.data.root={write_hr_wsi(tmp_path / 'data')}",
        "--config.precision=float32",
    ]
    assert run_cli("train", "--config=hr_wsi", "--workdir", tmp_path, *options) == 0
    assert (
        read_logged_scalars(tmp_path, "loss/ranking")[2] > 0
        and read_logged_scalars(tmp_path, "loss/gradient")[2] > 0
    )
    protocol = json.loads((tmp_path / "metrics.json").read_text())["protocol"]
    assert [protocol[name] for name in ("model_unit", "alignment", "resolution")] == [
        "affine", "disparity", "working",
    ]  # fmt: skip
    assert 'metres_per_unit": null' in (tmp_path / "model/model.json").read_text()

    image_path, output = save_array(tmp_path / "a.png", render_test_room().image), tmp_path / "out"
    prediction = modot_jax.load(tmp_path / "model")(image_path)
    assert (prediction.unit, prediction.network_size) == ("affine", (16, 24))
    assert (
        run_cli(
            "predict", tmp_path / "model", image_path, "--output", output, "--ply", "--depth-png"
        )
        == 0
    )
    assert "affine, not metric" in capsys.readouterr().out
    assert np.load(output / "a.png.npz")["unit"] == "affine"
    assert b"unit: affine" in (output / "ply/a.png.ply").read_bytes()
    assert json.loads((output / "depth_png/a.png.json").read_text())["unit"] == "affine"


@pytest.mark.slow
def test_boundary_only_model_evaluates_but_does_not_load(tmp_path):
    assert (
        run_cli(*build_train_arguments(tmp_path, ROOMS_OVERRIDES | {"model.tasks": "boundaries"}))
        == 0
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["stage1"].keys() == {"precision", "recall", "f_score"}
    with pytest.raises(modot_jax.InputError, match="no depth branch"):
        modot_jax.load(tmp_path / "model")


def list_distinct_step_configs():
    """Returns the distinct step configs of the built-in variants, on the nano network."""
    steps = {}
    for path in sorted(CONFIG_DIRECTORY.glob("sweeps/*.toml")):
        for name, config in read_sweep(Path(path)).load_configs(Path("demo"), {}).items():
            architecture = dataclasses.replace(config.model, size="nano").architecture
            step_config = create_step_config(
                config, "stage1", architecture, 10.0, architecture.ablation.tasks != "depth"
            )
            steps.setdefault(step_config, f"{path.stem}-{name}")
    return [pytest.param(step_config, id=name) for step_config, name in steps.items()]


@pytest.mark.slow
@pytest.mark.parametrize("step_config", list_distinct_step_configs())
def test_builtin_variant_updates_parameters(step_config):
    specs = get_stage_specs(step_config.model)["stage1"]
    variables, sharding = initialize_variables(specs, 0), DataParallelSharding.from_batch_size(2)
    state, batch = (
        sharding.create_initial_state(step_config, variables),
        create_random_batch(2, IMAGE_SIZE),
    )
    state, report = (
        sharding.trace_step(step_config, state, INPUTS, batch)
        .lower()
        .compile(UNOPTIMIZED_OPTIONS)(state, INPUTS, batch)
    )
    assert np.isfinite(report.scalars["loss/total"]) and not state.skipped_steps
    before, after = (
        flatten_variables(x["params"]) for x in (variables, jax.device_get(state.variables))
    )
    assert np.mean([(before[path] != after[path]).any() for path in before]) > 0.8
