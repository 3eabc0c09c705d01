"""Non-finite steps, gradient accumulation and the EMA, on the stub model."""

import dataclasses

import jax
import numpy as np
import pytest

from modot_jax.ops.backend import use_backend
from modot_jax.training.train_step import create_train_state, train_step
from tests.backends import BACKENDS
from tests.training.stub_model import INPUTS, create_batch, create_config_and_variables


def create_step_and_state(microbatches=1):
    config, variables = create_config_and_variables(microbatches)
    step = jax.jit(lambda state, batch: train_step(config, state, INPUTS, batch))
    return step, create_train_state(config, variables)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_nonfinite_step_is_skipped_and_counted(value, backend):
    (step, state), finite = create_step_and_state(), create_batch(0, 1)
    nonfinite = finite._replace(color_jitter=finite.color_jitter + np.float32(value))
    with use_backend(BACKENDS[backend]):
        state, _ = step(state, finite)
        after, report = step(state, nonfinite)
        resumed, uninterrupted = step(after, finite)[0], step(state, finite)[0]
    np.testing.assert_equal(jax.device_get(after[3:]), jax.device_get(state[3:]))
    assert (after.step, after.skipped_steps) == (2, 1)
    assert report.scalars["consecutive_nonfinite_steps"] == 1
    np.testing.assert_equal(jax.device_get(resumed[3:]), jax.device_get(uninterrupted[3:]))
    assert (resumed.skipped_steps, resumed.consecutive_nonfinite_steps) == (1, 0)


def test_accumulation_averages_microbatch_gradients():
    (single_step, state), (accumulating_step, _) = create_step_and_state(), create_step_and_state(2)
    microbatch_results = [
        single_step(state, create_batch(*indices)) for indices in ((0, 2), (1, 3))
    ]
    new_state, report = accumulating_step(state, create_batch(0, 1, 2, 3))
    expected = jax.tree.map(
        lambda a, b: (a + b) / 2,
        *((s.opt_state[0].mu, r.scalars["loss/total"]) for s, r in microbatch_results),
    )
    actual = new_state.opt_state[0].mu, report.scalars["loss/total"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), actual, expected)


def test_ema_span_grows_with_step():
    config, variables = create_config_and_variables()
    config = dataclasses.replace(config, ema_steps=4)
    step = jax.jit(lambda state: train_step(config, state, INPUTS, create_batch(0, 1))[0])
    first = step(create_train_state(config, variables))
    np.testing.assert_equal(*jax.device_get([first.eval_variables, first.variables]))
    late = step(first._replace(step=first.step + 100))
    expected = jax.tree.map(lambda old, new: 0.75 * old + 0.25 * new, first.ema, late.variables)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), late.ema, expected)
