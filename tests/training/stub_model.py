"""A small network that compiles quickly, for testing the step and its sharding.

As a script, it prints the losses and gradient norms of a few steps on all devices of all processes.
"""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from modot_jax.config.schema import LossConfig
from modot_jax.data.input_pipeline import TrainingTransform
from modot_jax.losses.registry import Objective
from modot_jax.models.interfaces import Outputs
from modot_jax.models.layers import BatchNorm, Conv
from modot_jax.models.modot import MoDOT
from modot_jax.ops.backend import use_backend
from modot_jax.training.optimizer import create_schedule
from modot_jax.training.sharding import DataParallelSharding, initialize_distributed
from modot_jax.training.train_step import StepInputs, TrainStepConfig
from tests.backends import BACKENDS
from tests.factories import IMAGE_SIZE, METRIC_DEPTH, render_test_room

INPUTS = StepInputs(create_schedule(1e-3, 10), np.zeros(2, np.uint32), {})


class StubStage(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images):
        x = Conv(128, name="widen")(BatchNorm(3, name="norm")(images / 255))
        y = Conv(2, name="head")(nn.tanh(Conv(128, dtype=self.dtype, name="mix")(x)))
        return Outputs(jnp.exp(y[..., 0]), (y[..., 1],))


class StubModel(MoDOT):
    stages = ("stage1",)

    def setup(self):
        """Overrides the stages of `MoDOT`, which need a config."""

    @nn.compact
    def __call__(self, images, *, train, feature_maps=None):
        return {"stage1": StubStage(self.dtype, name="stage1")(images)}


def create_config_and_variables(microbatches=1, dtype="float32"):
    config = TrainStepConfig(
        StubModel(config=None, dtype=dtype),
        Objective(LossConfig(depth_weight=1, background_weight=1), (1,)),
        microbatches,
    )
    shapes = jax.eval_shape(StubStage().init, jax.random.key(0), jnp.zeros((1, 2, 2, 3)))
    generator = np.random.default_rng(0)
    return config, jax.tree.map(lambda x: generator.normal(0, 0.2, x.shape).astype("f4"), shapes)


def create_batch(*indices):
    generator = np.random.default_rng(0)
    transform = TrainingTransform(
        IMAGE_SIZE, "planar", METRIC_DEPTH, random_flip=False, color_jitter=False
    )
    return jax.tree.map(
        lambda *x: np.stack(x), *(transform(render_test_room(i), generator) for i in indices)
    )


def run_train_steps(shard_state, microbatches):
    config, variables = create_config_and_variables(microbatches)
    sharding = DataParallelSharding.from_batch_size(8 // microbatches, shard_state)
    state, history = sharding.create_initial_state(config, variables), []
    assert state.variables["params"]["mix"]["kernel"].is_fully_replicated != shard_state
    batch = sharding.shard_batch(
        create_batch(*np.split(np.arange(8), jax.process_count())[jax.process_index()])
    )
    for _ in range(3):
        previous_state = state
        state, report = sharding.compile_step(config, state, INPUTS, batch)(state, INPUTS, batch)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(previous_state)), (
            "state was not donated"
        )
        history += [float(report.scalars[name]) for name in ("loss/total", "gradient_norm")]
    return [
        *history,
        *map(float, sharding.fetch_variables(state.variables)["batch_stats"]["norm"]["variance"]),
    ]


if __name__ == "__main__":
    initialize_distributed(sys.argv[1], 2, int(sys.argv[2]))
    assert [DataParallelSharding.from_batch_size(size).mesh.size for size in (2, 4, 6, 8)] == [
        2,
        4,
        6,
        4,
    ]
    histories = [run_train_steps(False, 1), run_train_steps(True, 1), run_train_steps(True, 2)]
    with use_backend(BACKENDS["gpu"]):
        histories += [run_train_steps(True, 1), run_train_steps(False, 2)]
    print(json.dumps(histories))
