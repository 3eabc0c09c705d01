"""Compiling the step, and sharding it over several processes."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.workloads import create_step, load_preset
from modot_jax.training.sharding import DataParallelSharding
from modot_jax.training.train_step import create_step_inputs
from tests.training.processes import create_environment, find_free_address
from tests.training.stub_model import (
    INPUTS,
    create_batch,
    create_config_and_variables,
    run_train_steps,
)


def test_schedule_and_seed_do_not_recompile():
    def create_config_and_inputs(**overrides):
        config = load_preset("demo", {"stage1.batch_size": 1, **overrides})
        step_config, _ = create_step(config, "stage1", {})
        return step_config, create_step_inputs(config, "stage1", config.stage1.horizon, {})

    first_config, first_inputs = create_config_and_inputs(
        **{"seed": 0, "stage1.learning_rate": 0.1, "stage1.horizon": 10}
    )
    second_config, second_inputs = create_config_and_inputs(
        **{"seed": 1, "stage1.learning_rate": 0.5, "stage1.horizon": 99}
    )
    assert first_config == second_config
    assert first_inputs.key_data.tolist() != second_inputs.key_data.tolist()

    config, variables = create_config_and_variables()
    sharding, batch = DataParallelSharding.from_batch_size(1), create_batch(0)
    state = sharding.create_initial_state(config, variables)
    program = sharding.compile_step(config, state, first_inputs, batch)
    assert sharding.compile_step(config, state, second_inputs, batch) is program
    warmup_steps = int(second_inputs.schedule.warmup_steps)
    learning_rate = program(state, second_inputs, batch)[1].scalars["learning_rate"]
    assert learning_rate == pytest.approx(0.5 / (warmup_steps + 1))


@pytest.mark.integration
def test_two_processes_match_one_device():
    command = [sys.executable, "-m", "tests.training.stub_model", find_free_address()]
    with (
        subprocess.Popen(
            [*command, "0"], env=create_environment(3), stdout=subprocess.PIPE
        ) as first,
        subprocess.Popen(
            [*command, "1"], env=create_environment(3), stdout=subprocess.PIPE
        ) as second,
    ):
        outputs = [process.communicate()[0].splitlines()[-1] for process in (first, second)]
    unsplit, accumulated = run_train_steps(False, 1), run_train_steps(False, 2)
    for output in outputs:
        np.testing.assert_allclose(
            json.loads(output), [unsplit, unsplit, accumulated, unsplit, accumulated], rtol=1e-5
        )


@pytest.mark.parametrize("microbatches", [1, 2])
def test_compute_params_do_not_change_updates(microbatches):
    config, variables = create_config_and_variables(microbatches, "bfloat16")
    sharding, batch = DataParallelSharding.from_batch_size(1), create_batch(0, 1)
    uncached = sharding.create_initial_state(config, variables)
    cached = sharding.add_compute_params(config, sharding.create_initial_state(config, variables))
    for _ in range(3):
        uncached, cached = (
            sharding.compile_step(config, state, INPUTS, batch)(state, INPUTS, batch)[0]
            for state in (uncached, cached)
        )
    kernel = cached.variables["params"]["mix"]["kernel"]
    np.testing.assert_array_equal(cached.compute_params["mix/kernel"], kernel.astype("bfloat16"))
    assert np.abs(kernel - variables["params"]["mix"]["kernel"]).max() > 1e-3
    np.testing.assert_allclose(kernel, uncached.variables["params"]["mix"]["kernel"], atol=1e-4)
