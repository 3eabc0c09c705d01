"""Compares five training steps of each stage with the authors' code."""

import jax
import numpy as np
import pytest

from modot_jax.config.schema import LossConfig
from modot_jax.data.augmentation import NO_COLOR_JITTER
from modot_jax.data.dataset import Batch
from modot_jax.losses.registry import Objective
from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.modot import MoDOT
from modot_jax.models.variables import flatten_variables
from modot_jax.ops.backend import use_backend
from modot_jax.training.optimizer import create_schedule
from modot_jax.training.sharding import DataParallelSharding
from modot_jax.training.train_step import StepInputs, TrainStepConfig
from modot_jax.weights.torch_names import get_torch_name
from tests import reference
from tests.backends import BACKENDS, get_backend_params

# The reference file, learning rate, boundary weights, and the tolerance after the first step.
STAGES = {
    "stage1": ("train_stage1_tiny", 3e-5, (0.1, 0.3, 0.3, 0.5, 2.3), 1e-2),
    "refiner": ("train_stage2_tiny", 3e-4, (1.0,), 1e-3),
}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("stage", "backend"), [*get_backend_params("stage1"), *get_backend_params("refiner")]
)
def test_five_steps_match_reference(stage, backend):
    file_name, learning_rate, boundary_weights, later_tolerance = STAGES[stage]
    expected = reference.load_arrays(file_name)
    weights = reference.load_model("tiny").weights
    model = MoDOT(ARCHITECTURES["tiny"], reference.MAX_DEPTH, with_refiner=stage == "refiner")
    objective = Objective(LossConfig(), boundary_weights)
    config, sharding = TrainStepConfig(model, objective), DataParallelSharding.from_batch_size(2)
    labels = expected["depth"], expected["boundary"], np.ones_like(expected["boundary"])
    batch = Batch(expected["image"], np.stack([NO_COLOR_JITTER] * 2), *labels)
    frozen = {"stage1": weights["stage1"]} if stage == "refiner" else {}
    inputs = StepInputs(create_schedule(learning_rate, 5), np.zeros(2, np.uint32), frozen)
    with use_backend(BACKENDS[backend]):
        inputs = sharding.replicate_inputs(config, inputs)
        state = sharding.create_initial_state(config, weights[stage])
        run_step = sharding.trace_step(config, state, inputs, batch).lower().compile()

    for step, losses in enumerate(expected["losses"]):
        state, report = run_step(state, inputs, batch)
        actual = [report.scalars[f"loss/{name}"] for name in ("depth", "boundary", "constraint")]
        print(f"step {step} losses {np.abs(np.array(actual) / losses - 1).max():.1e}")
        np.testing.assert_allclose(actual, losses, rtol=later_tolerance if step else 1e-5)
        if step == 0:
            check_first_step(stage, state, report, expected)


def check_first_step(stage, state, report, expected):
    assert reference.compute_relative_error(report.depth, expected["predicted_depth"][0]) < 1e-4
    probability = 1 / (1 + np.exp(-expected["boundary_logits"][0]))
    assert reference.compute_relative_error(report.boundary, probability) < 1e-4

    # Unless it was clipped, the gradient is ten times Adam's first moment after one step.
    assert report.scalars["gradient_norm"] < 100
    moments = flatten_variables({"params": jax.device_get(state.opt_state[0].mu)})
    norms = {get_torch_name(stage, path): 10 * np.linalg.norm(x) for path, x in moments.items()}
    expected_norms = dict(zip(expected["gradient_names"], expected["gradient_norms"], strict=True))
    assert norms.keys() == expected_norms.keys()
    errors = {
        name: abs(norms[name] / norm - 1) for name, norm in expected_norms.items() if norm > 1e-6
    }
    print(f"gradient norms {max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error < 1e-2}

    statistics = flatten_variables({"batch_stats": jax.device_get(state.variables["batch_stats"])})
    means = {get_torch_name(stage, path): value.mean() for path, value in statistics.items()}
    actual = [means[name] for name in expected["statistic_names"]]
    np.testing.assert_allclose(actual, expected["statistic_means"], atol=1e-5, rtol=0)
