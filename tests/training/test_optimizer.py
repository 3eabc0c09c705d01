"""The learning-rate schedule and gradient clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from modot_jax.ops.backend import use_backend
from modot_jax.training.optimizer import (
    compute_learning_rate,
    create_schedule,
    init_opt_state,
    update_params,
)
from tests.backends import BACKENDS

SCHEDULE = create_schedule(learning_rate=1.0, horizon=100)


def test_learning_rate_decays_until_horizon():
    learning_rates = [compute_learning_rate(SCHEDULE, step) for step in (0, 50, 100, 150)]
    assert learning_rates == pytest.approx([1, 0.1 + 0.9 * 0.5**0.9, 0.1, 0.1])


@pytest.mark.parametrize("horizon", [3, 5, 7, 1000, 50_000])
def test_jitted_learning_rate_is_finite_past_horizon(horizon):
    steps = np.int32([horizon, horizon + 1])
    learning_rates = jax.jit(compute_learning_rate)(create_schedule(1.0, horizon), steps)
    np.testing.assert_allclose(learning_rates, 0.1, 1e-6)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("scale", "expected"), [(1000, [60, 80]), (1, [3, 4])])
def test_gradients_are_clipped_by_global_norm(backend, scale, expected):
    large = jnp.full((100, 100), 4.0 * scale / 100)
    gradients = {"small": jnp.array([3.0 * scale]), "large": large}
    with use_backend(BACKENDS[backend]):
        _, (moments, _), norm, is_finite = update_params(
            SCHEDULE, gradients, init_opt_state(gradients), gradients, 0.0
        )
    clipped = [10 * np.linalg.norm(moments.mu[name]) for name in ("small", "large")]
    np.testing.assert_allclose([*clipped, norm], [*expected, 5 * scale], 1e-4)
    assert is_finite


def test_learning_rate_warms_up_linearly():
    schedule = SCHEDULE._replace(warmup_steps=3)
    ratios = [
        compute_learning_rate(schedule, i) / compute_learning_rate(SCHEDULE, i) for i in range(5)
    ]
    assert ratios == pytest.approx([0.25, 0.5, 0.75, 1, 1])
