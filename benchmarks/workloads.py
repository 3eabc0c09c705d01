"""Configs, random weights and inputs, and traced programs. Timings do not depend on the values."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.runner import REPOSITORY, Shape
from modot_jax.config import Config, load_config
from modot_jax.data.augmentation import sample_color_jitter
from modot_jax.data.dataset import Batch
from modot_jax.inference.forward import create_network, trace_forward
from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.modot import MoDOT, cast_weights, get_stage_specs
from modot_jax.models.variables import Variables, create_abstract_variables, initialize_variables
from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.training.sharding import DataParallelSharding
from modot_jax.training.train_step import (
    StepInputs,
    TrainStepConfig,
    cast_compute_params,
    create_step_config,
    create_step_inputs,
    create_train_state,
)
from modot_jax.weights.model_io import Model, ModelMetadata, TrainedHeads, TrainingImages

CONFIG_DIRECTORY = REPOSITORY / "configs"
# Disabling LLVM's optimization shortens compilation, and changes no buffer or collective.
UNOPTIMIZED_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}


def load_preset(name: str, overrides: dict[str, Any]) -> Config:
    """Loads configs/`name`.py. `overrides` maps dotted field names to values."""
    return load_config(
        CONFIG_DIRECTORY / f"{name}.py", {key: str(value) for key, value in overrides.items()}
    )


def create_random_model(
    size: str, with_refiner: bool, training_shape: Shape = (768, 1024)
) -> Model:
    """Returns an initialized model with OB-Hypersim's depth format."""
    specs = get_stage_specs(MoDOT(ARCHITECTURES[size], with_refiner=with_refiner))
    weights = {stage: initialize_variables(x, 0) for stage, x in specs.items()}
    return Model(_create_metadata(size, with_refiner, training_shape), weights)


def create_random_batch(batch_size: int, shape: Shape) -> Batch:
    """Returns uniform noise, with depth in [0.5, 3) and 5% boundary pixels."""
    generator, label_shape = np.random.default_rng(0), (batch_size, *shape)
    return Batch(
        generator.integers(256, size=(*label_shape, 3), dtype=np.uint8),
        np.stack([sample_color_jitter(generator) for _ in range(batch_size)]),
        generator.uniform(0.5, 3, label_shape).astype(np.float32),
        generator.random(label_shape) < 0.05,
        np.ones(label_shape, bool),
    )


def create_step(
    config: Config, stage: str, frozen_weights: Any
) -> tuple[TrainStepConfig, StepInputs]:
    """Returns the static config and the runtime inputs of a step of "stage1" or "stage2"."""
    architecture, max_depth = config.model.architecture, config.model.max_depth or 10
    step_config = create_step_config(config, stage, architecture, max_depth, with_boundaries=True)
    return step_config, create_step_inputs(config, stage, 1000, frozen_weights)


def trace_step(
    config: Config, stage: str, shape: Shape, sharding: DataParallelSharding
) -> jax.stages.Traced:
    """Traces the step of `modot train` with abstract weights, so that none are allocated."""
    step_config, inputs = create_step(config, stage, {})
    weights = _create_abstract_weights(step_config.model)
    variables = weights.pop(step_config.model.stages[-1])
    state = jax.eval_shape(functools.partial(create_train_state, step_config), variables)
    cast = functools.partial(cast_compute_params, step_config)
    state = state._replace(compute_params=jax.eval_shape(cast, variables["params"]))
    frozen_weights = jax.eval_shape(functools.partial(cast_weights, step_config.model), weights)
    batch = create_random_batch(getattr(config, stage).batch_size, shape)
    return sharding.trace_step(
        step_config, state, inputs._replace(frozen_weights=frozen_weights), batch
    )


def trace_inference(
    size: str,
    precision: str,
    shape: Shape,
    stages: tuple[str, ...],
    sharding: DataParallelSharding,
) -> jax.stages.Traced:
    """Traces the forward pass that returns the outputs of `stages` for one image."""
    metadata = _create_metadata(size, "refiner" in stages)
    network = create_network(metadata, precision)
    weights = jax.eval_shape(
        functools.partial(cast_weights, network), _create_abstract_weights(network)
    )
    return trace_forward(
        metadata, precision, stages, weights, create_random_batch(1, shape).image, sharding.mesh
    )


def _create_abstract_weights(model: MoDOT) -> dict[str, Variables]:
    return {stage: create_abstract_variables(x) for stage, x in get_stage_specs(model).items()}


def _create_metadata(
    size: str, with_refiner: bool, training_shape: Shape = (768, 1024)
) -> ModelMetadata:
    depth, images = PAPER_DATASETS["ob_hypersim"].depth, TrainingImages(*training_shape, 60.0)
    return ModelMetadata(ARCHITECTURES[size], depth, TrainedHeads(True, with_refiner), images)
